//! What an agent supplies, and a worker is asked for.

pub mod cutover;
pub mod verify;

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Position;
use crate::change::{Name, SequenceValue};
use crate::definition::import::Code;
use crate::definition::{Link, Pattern};
use crate::fault::Unmet;
use crate::mapped::TableId;
use crate::pg::catalog::Table;
use crate::pg::types::Types;
use crate::position::Durable;
use crate::queue_file::Head;

/// Each variant names the type of its answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// `Offer`. Changes nothing on the source. These three are for a target that stands at the position given.
    Describe(Position),
    /// `Vec<SchemaObject>`. Changes nothing on the source.
    Schema(Position),
    /// `Snapshot`, which lasts as long as the stream. Sets the source up first.
    Snapshot(Position),
    /// Takes one `Part` after another. For each come packed pieces of COPY data, then an empty message.
    Copy { snapshot: String, position: Position },
    /// `()`, then frames for good, while `Ack`s flow back.
    Follow { after: Position, disk: String },
    /// `Position`, which covers all that had committed, and which the stream will soon pass.
    /// After that, only a fault that stops the agent.
    Mark,
    /// Raises an event, once however often the same `command` is sent.
    Raise { code: Code, command: u64 },
    /// The sections of a queue file. Takes `()` once that is stored, and answers `()` once it counts as exported.
    Export { after: Option<Position>, copy: bool },
    /// For each file, by its name and in this order, whether it is new. Then takes the sections of each that is,
    /// and answers `()` for it once that is stored.
    Load(Vec<(String, Head)>),
    /// The source's `DIALECT`. Takes `()` once import is held, and answers with `Pinning`s. With `in_round`, the
    /// snapshot is where the group's next round opens.
    Pin { in_round: bool },
    /// As `Copy`, but takes `Question`s.
    Compare { snapshot: String, position: Position },
    /// `Survey`
    Survey,
    /// `()` once the fence is armed. Takes `()`, and answers `()` once writers wait, which they do for `limit` at most.
    /// Takes the target's `Position`, and answers `()` once they are turned away for good.
    Fence { limit: Duration },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// Takes a `Position`, and answers once the first copy is done and the target shows it.
    /// `bool`, which is false if the link has stopped instead.
    Await,
    /// `Conflicts`
    Conflicts,
    /// `Vec<Waiting>`
    Waiting { limit: usize },
    /// `Told`s, up to `Compared`. With `repairs`, it then takes `()`, and goes on up to `Repaired`.
    Verify { seed: i64, repairs: bool },
    /// `Vec<Name>`, the tables that these patterns match. Takes `()`, and answers `()` once they are due for a copy.
    Recopy(Vec<Pattern>),
    /// `Readiness`. Then each `()` that it takes starts a step, which is answered with `Vec<String>` for preparing the
    /// target, a `Position` for finishing it, and `Vec<String>` for refreshing its views once more.
    /// If the source is fenced already, there is only that last step.
    Cutover,
}

/// A change or an event in the import queue. Rows are JSON objects.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Waiting {
    pub position: Position,
    pub unix_micros: i64,
    pub operation: String,
    pub table: Option<String>,
    pub old: Option<String>,
    pub new: Option<String>,
    pub code: Option<u8>,
}

/// What a link would take from its source.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub instance: String,
    pub major: u32,
    pub tables: Vec<Table>,
    pub types: Types,
    pub sequences: Vec<Name>,
    /// That of the last change to a type or a function.
    pub object_edition: u64,
}

/// A definition that is not yet stored, for a node to check against its database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Examination {
    /// The link's id, if it has one.
    pub id: String,
    pub definition: Link,
    /// For a worker, what the agent has found.
    pub offer: Option<Offer>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Examined {
    pub unmet: Vec<Unmet>,
    pub offer: Option<Offer>,
}

/// One entry of `pg_dump`'s output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SchemaObject {
    pub id: u32,
    /// As `pg_dump` calls it: TABLE, FK CONSTRAINT and so on.
    pub kind: String,
    pub schema: String,
    pub tag: String,
    /// Its exact name, if it is a table, a view or a sequence.
    pub relation: Option<Name>,
    /// Whether it is a table or a sequence that the link fills.
    pub linked: bool,
    pub depends_on: Vec<u32>,
    pub sql: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub name: String,
    /// It shows exactly the transactions that this position covers.
    pub position: Position,
    pub offer: Offer,
    /// The size of each of the offer's tables.
    pub sizes: Vec<Size>,
    /// As they stood just afterwards.
    pub sequences: Vec<SequenceValue>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Size {
    pub blocks: u32,
    pub bytes: u64,
}

/// Some of a table's rows at a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub table: TableId,
    pub columns: Vec<String>,
    pub binary: bool,
    /// None means the whole table.
    pub blocks: Option<Range<u32>>,
}

/// How far a worker has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    /// In its own queue.
    pub synced: Durable,
    /// Visible on the target.
    pub applied: Position,
    /// On the target.
    pub durable: Durable,
    /// Whether import is looking ahead for a restart event.
    pub seeking: bool,
}
