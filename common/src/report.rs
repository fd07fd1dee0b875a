//! What nodes report, and the status that the leader makes of it. `Status` is what `status --json` prints.

use serde::{Deserialize, Serialize};

use crate::definition::Label;
use crate::definition::import::Method;
use crate::identity::Role;
use crate::{Fault, Position};

/// One node's side of a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reported<T> {
    /// What has stopped it, or what it is waiting out.
    pub fault: Option<Fault>,
    /// Whether that fault has stopped it.
    pub failed: bool,
    pub detail: T,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Gear {
    #[default]
    Stream,
    Ranges,
}

/// An agent's note, on which an alert rests.
pub const ON_ONE_DISK: &str =
    "the retained log has passed max_source_wal, so some changes are now held on one disk only";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Extraction {
    pub gear: Gear,
    /// The end of the source's log.
    pub source_position: Option<Position>,
    /// The end of the extraction queue.
    pub extracted_position: Option<Position>,
    /// The oldest position from which the extraction queue can serve a worker.
    pub oldest_position: Option<Position>,
    /// The source no longer has what lies before this.
    pub slot_position: Option<Position>,
    /// The log that the link's slot keeps on the source.
    pub retained_bytes: Option<u64>,
    pub queue_bytes: u64,
    /// The age, by the source's clock, of the oldest transaction that is not yet applied.
    pub lag_seconds: Option<f64>,
    /// The ids of transactions that have stayed prepared for a while.
    pub in_doubt: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub transactions: u64,
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
    pub truncates: u64,
    /// Of those changes, the conflicts that were skipped or overridden.
    pub settled: u64,
}

impl Counts {
    pub fn changes(&self) -> u64 {
        self.inserts + self.updates + self.deletes + self.truncates
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.transactions += other.transactions;
        self.inserts += other.inserts;
        self.updates += other.updates;
        self.deletes += other.deletes;
        self.truncates += other.truncates;
        self.settled += other.settled;
    }
}

/// The step of a copy that has all its rows and indexes.
pub const CATCHING_UP: &str = "catching up";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CopyProgress {
    pub step: String,
    pub tables: u64,
    pub tables_done: u64,
    /// The size of the tables on the source.
    pub bytes: u64,
    /// An estimate, until a table is done.
    pub bytes_done: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkState {
    #[default]
    Starting,
    Copying,
    Importing,
    Paused,
    Stopped,
    Failed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Import {
    pub method: Option<Method>,
    /// What has stopped import, while reception goes on.
    pub failure: Option<Fault>,
    pub groups: Vec<ImportGroupStatus>,
    /// The number of the last order that is in force.
    pub obeyed: u64,
    pub state: LinkState,
    pub applied: Option<Position>,
    /// The last one that the target has committed, for a member of a group.
    pub sync_point: Option<u64>,
    pub received: Option<Position>,
    /// Whether all that lies between those two is the link's own traffic.
    pub drained: bool,
    pub queue_bytes: u64,
    pub counts: Counts,
    /// What this worker has imported since it took the link on. Nothing resets it.
    pub counts_here: Counts,
    pub changes_per_second: f64,
    /// Batches that had to be replayed in order.
    pub replays: u64,
    pub copy: Option<CopyProgress>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportGroupStatus {
    pub name: String,
    pub position: Position,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub leader: Option<Label>,
    pub nodes: Vec<NodeStatus>,
    /// Those who have logged in.
    pub people: Vec<NodeStatus>,
    pub links: Vec<LinkStatus>,
    pub groups: Vec<GroupStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GroupState {
    Running,
    /// It has been told to pause or stop, and a target may still hold something prepared.
    Settling,
    Paused,
    Stopped,
    Failed,
    Disabled,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupStatus {
    pub name: Label,
    pub state: GroupState,
    pub links: Vec<Label>,
    /// The last one that every target shows.
    pub sync_point: Option<u64>,
    /// The member that the group is waiting for, and for what.
    pub held_by: Option<Label>,
    pub waiting_for: Option<String>,
    pub in_doubt: Vec<InDoubt>,
    /// Committed branches whose id matched no other's.
    pub unmatched_branches: u64,
    pub error: Option<String>,
    pub remedy: Option<String>,
    pub notes: Vec<String>,
}

/// A source's transaction that is prepared, and neither committed nor rolled back.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InDoubt {
    pub link: Label,
    pub id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: Label,
    pub role: Role,
    pub up: bool,
    pub address: Option<String>,
    pub voter: bool,
    pub draining: bool,
    pub links: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Decode,
    Send,
    Import,
}

impl Stage {
    pub fn word(self) -> &'static str {
        ["decode", "send", "import"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ByStage<T> {
    pub decode: T,
    pub send: T,
    pub import: T,
}

impl<T> ByStage<T> {
    pub fn each(self) -> [(Stage, T); 3] {
        [(Stage::Decode, self.decode), (Stage::Send, self.send), (Stage::Import, self.import)]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkStatus {
    pub name: Label,
    pub state: LinkState,
    pub method: Method,
    pub import_groups: Vec<ImportGroupStatus>,
    pub agent: Option<Label>,
    pub worker: Option<Label>,
    pub group: Option<Label>,
    pub slot: String,
    pub gear: Option<Gear>,
    pub source_position: Option<Position>,
    pub extracted_position: Option<Position>,
    /// The end of the import queue.
    pub write_position: Option<Position>,
    /// What the target shows.
    pub read_position: Option<Position>,
    pub lag_seconds: Option<f64>,
    pub lag_bytes: Option<u64>,
    /// Each stage's share of the lag, and the log that waits for it.
    pub stage_lag_seconds: Option<ByStage<f64>>,
    pub stage_lag_bytes: ByStage<Option<u64>>,
    /// The stage with the most log waiting before it.
    pub slowest_stage: Option<Stage>,
    pub retained_bytes: Option<u64>,
    pub extraction_queue_bytes: Option<u64>,
    pub import_queue_bytes: Option<u64>,
    pub counts: Counts,
    pub changes_per_second: f64,
    pub replays: u64,
    pub copy: Option<CopyProgress>,
    pub error: Option<String>,
    pub remedy: Option<String>,
    pub notes: Vec<String>,
}
