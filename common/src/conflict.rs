//! A change that the target refuses, and how it is settled.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Position;
use crate::definition::import::SqlState;

/// Names a change, however the stream is cut into frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ChangeId {
    /// Where its transaction's commit record starts.
    pub commit: Position,
    /// Its place in that transaction, from 1.
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    Source,
    Target,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conflict {
    pub change: ChangeId,
    /// `insert`, `update`, `delete` or `truncate`.
    pub operation: String,
    pub table: String,
    /// As `(id)=(7)`.
    pub key: Option<String>,
    pub sqlstate: String,
    pub cause: String,
    /// A JSON object.
    pub source_row: Option<String>,
    /// A JSON array of the rows that have the change's key, or one of its unique values.
    pub target_rows: Option<String>,
}

impl Conflict {
    /// Whether the source's side can be made to win.
    pub fn is_about_a_row(&self) -> bool {
        self.key.is_some() && [SqlState::DUPLICATE_KEY, SqlState::MISSING_ROW].contains(&self.sqlstate.as_str())
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Conflict { operation, table, cause, sqlstate, .. } = self;
        let row = self.key.as_ref().map_or(String::new(), |key| format!("row {key} in "));
        write!(
            f,
            "the {operation} of {row}table {table}, in the transaction at {}: {cause} (SQLSTATE {sqlstate})",
            self.change.commit
        )
    }
}

/// What `syncline conflicts` shows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conflicts {
    /// Those that have stopped import, the earliest first.
    pub waiting: Vec<Conflict>,
    /// The latest of those that are kept on the target, each with the side that won.
    pub settled: Vec<(Conflict, Keep)>,
}
