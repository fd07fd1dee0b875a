//! What passes during `verify`. `Report` is what `verify --json` prints.

use serde::{Deserialize, Serialize};

use super::Snapshot;
use crate::Position;
use crate::report::LinkState;

/// From an agent that is taking a snapshot for a comparison.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Pinning {
    /// The snapshot will not lie before this, so import may go on up to it.
    Horizon(Position),
    Taken(Position),
    /// It lasts as long as the stream.
    Described(Box<Snapshot>),
}

/// From a worker to the command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Told {
    Step(String),
    /// The link's group must make a sync point.
    NeedsRound,
    Progress {
        bytes: u64,
        bytes_done: u64,
    },
    Compared(Report),
    Repaired,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The source's position at which the tables were compared.
    pub position: Position,
    /// Set if import was not running, so that the target was compared as it stood.
    pub standing: Option<LinkState>,
    pub tables: Vec<TableReport>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
    Equal,
    Different,
    /// It is not meant to equal its source.
    Skipped,
    /// It could not be compared.
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableReport {
    pub table: String,
    pub verdict: Verdict,
    pub note: Option<String>,
    pub source_rows: u64,
    pub target_rows: u64,
    pub missing: u64,
    pub extra: u64,
    pub altered: u64,
    /// Some of the rows that differ, or all if they are few.
    pub rows: Vec<Difference>,
    /// Whether so many differ that a repair copies the table again.
    pub needs_copy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Altered,
    Missing,
    Extra,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Difference {
    pub kind: Kind,
    /// As `(id)=(7)`.
    pub key: String,
}

impl Report {
    pub fn count(&self, verdict: Verdict) -> usize {
        self.tables.iter().filter(|table| table.verdict == verdict).count()
    }
}
