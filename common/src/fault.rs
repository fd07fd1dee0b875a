//! Every way in which Syncline fails, each classified once, with its remedy.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Position;
use crate::conflict::Conflict;
use crate::definition::Place;

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    Source,
    Target,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Side::Source => "source",
            Side::Target => "target",
        })
    }
}

/// A prerequisite that does not hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unmet {
    pub side: Side,
    pub problem: String,
    /// Statements for a superuser, where they mend it.
    pub sql: Option<String>,
    /// What else must be done.
    pub advice: Option<String>,
    /// The part of the definition that is at fault, if one is.
    pub place: Option<Place>,
}

impl Unmet {
    pub fn with_sql(side: Side, problem: impl Into<String>, sql: impl Into<String>) -> Self {
        Self { side, problem: problem.into(), sql: Some(sql.into()), advice: None, place: None }
    }

    pub fn with_advice(side: Side, problem: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { side, problem: problem.into(), sql: None, advice: Some(advice.into()), place: None }
    }

    /// `problem` holds the remedy.
    pub fn in_rule(side: Side, rule: usize, key: &str, problem: impl Into<String>) -> Self {
        Self { side, problem: problem.into(), sql: None, advice: None, place: Some(Place::new(rule, key)) }
    }

    pub fn then(self, advice: &str) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }
}

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.side, self.problem)?;
        self.sql.iter().chain(&self.advice).flat_map(|fix| fix.lines()).try_for_each(|line| write!(f, "\n    {line}"))
    }
}

/// Datareplicator's code for a source that has been initialized without its target.
const SOURCE_INITIALIZED: &str = "KFRB02003-E, detail code 5";

fn other_database(side: Side) -> String {
    let code = if side == Side::Source { format!(" ({SOURCE_INITIALIZED})") } else { String::new() };
    format!("the {side} is not the database that this link was set up on: it has no record of the link{code}")
}

fn list(unmet: &[Unmet]) -> String {
    unmet.iter().map(|one| format!("\n  {one}")).collect()
}

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Fault {
    /// A wrong argument or definition. The text holds the remedy.
    #[error("{0}")]
    Usage(String),
    /// A request that the cluster turns down. The text holds the remedy.
    #[error("{0}")]
    Refused(String),

    #[error("cannot use the {side}'s connection settings: {cause}")]
    Settings { side: Side, cause: String },
    #[error("cannot reach the {side} at {server}: {cause}")]
    Unreachable { side: Side, server: String, cause: String },
    #[error("cannot log in to the {side} at {server}: {cause}")]
    Login { side: Side, server: String, cause: String },
    #[error("cannot log in to the {side} at {server}: {cause}")]
    NoDatabase { side: Side, server: String, cause: String },
    #[error("lost the connection to the {side}: {cause}")]
    Disconnected { side: Side, cause: String },
    #[error("the {side} says: {message} (SQLSTATE {code})")]
    Database { side: Side, code: String, message: String },
    #[error("the link's prerequisites are not met:{}", list(.0))]
    Unmet(Vec<Unmet>),
    #[error("{program} failed: {cause}")]
    Program { program: String, cause: String },

    #[error("{}", other_database(*.0))]
    OtherDatabase(Side),
    #[error("the `syncline` schema on the {side} has format {found}, which this release does not know")]
    NewerSchema { side: Side, found: u32 },
    #[error("another node now serves this link on the {0}")]
    Superseded(Side),
    #[error("replication slot {slot} {cause} ({SOURCE_INITIALIZED})")]
    SlotLost { slot: String, cause: String },
    #[error("publication {0} is missing on the source, so changes are not being logged for the link")]
    PublicationLost(String),
    #[error(
        "the source no longer has the log that the link has read up to {read}: it was restored or replaced, or has failed over to a standby that was behind"
    )]
    Rewound { read: Position },
    #[error(
        "changes after {needed} are needed, but the source and the agent only hold those after {oldest} ({SOURCE_INITIALIZED})"
    )]
    Gap { needed: Position, oldest: Position },
    #[error("table {table} {change} on the source, and the link cannot follow that")]
    SchemaChanged { table: String, change: String },
    #[error("cannot carry a change of {object} to the target: {cause}")]
    Alteration { object: String, cause: String },
    #[error("a change to table {table}, in the row {key}, is {size}, and max_change_size is {limit}")]
    TooLarge { table: String, key: String, size: String, limit: String },
    #[error("cannot import into table {table}: {cause}")]
    Mismatch { table: String, cause: String },
    #[error("cannot create {object} on the target: {cause}")]
    Creation { object: String, cause: String },
    #[error("cannot import {0}")]
    Conflict(Box<Conflict>),
    #[error("routine {routine} {cause}")]
    Routine { routine: String, cause: String },
    #[error("cannot place table {table} in an import group: {cause}")]
    Grouping { table: String, cause: String },
    #[error(
        "the sources disagree: {0} rolled back, though another branch of the same global transaction was committed"
    )]
    Disagreement(String),
    #[error("synchronous group {group} has failed in its member {member} (KFRB03311-E)")]
    GroupFailed { group: String, member: String },
    /// Work that must be done again from its last durable point, through nobody's fault.
    #[error("{0}")]
    Restart(String),

    #[error("cannot use {}: {cause}", path.display())]
    Disk { path: PathBuf, cause: String },
    #[error("{} is unreadable: {cause}", path.display())]
    StateDamaged { path: PathBuf, cause: String },
    #[error("data folder {} is in use by another Syncline process", .0.display())]
    FolderInUse(PathBuf),

    #[error("cannot reach {peer}: {cause}")]
    Peer { peer: String, cause: String },
    #[error("{peer} and this program do not accept each other: {cause}")]
    Untrusted { peer: String, cause: String },
    #[error("this member has been removed from the cluster, and its certificate is revoked")]
    Revoked,
    #[error("the cluster has no leader at the moment")]
    NotLeader,
    #[error("malformed data: {0}")]
    Malformed(String),
    #[error("group {group}: {fault}")]
    InGroup { group: String, fault: Box<Fault> },
    /// A link's failure, as a command meets it.
    #[error("link {link}: {fault}")]
    InLink { link: String, fault: Box<Fault> },
}

/// What to do about a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// It passes by itself.
    Retry,
    /// The link waits for its operator.
    Stop,
    /// The link cannot be served as it is configured, so a process that has nothing else to do exits.
    Refuse,
}

impl Fault {
    pub fn disk(path: &Path, error: impl fmt::Display) -> Self {
        Fault::Disk { path: path.into(), cause: error.to_string() }
    }

    pub fn in_link(self, link: &str) -> Self {
        Fault::InLink { link: link.into(), fault: Box::new(self) }
    }

    pub fn in_group(self, group: &str) -> Self {
        Fault::InGroup { group: group.into(), fault: Box::new(self) }
    }

    /// Without a conflict's rows, which only an admin may see.
    pub fn without_rows(&self) -> Self {
        match self {
            Fault::Conflict(conflict) => {
                Fault::Conflict(Conflict { source_row: None, target_rows: None, ..Conflict::clone(conflict) }.into())
            }
            other => other.clone(),
        }
    }

    /// The SQLSTATE, if a server raised this.
    pub fn sqlstate(&self) -> Option<&str> {
        match self {
            Fault::Database { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether a database cannot be reached, or no longer exists.
    pub fn is_gone(&self) -> bool {
        matches!(self, Fault::Unreachable { .. } | Fault::NoDatabase { .. })
    }

    pub fn passes(&self) -> bool {
        self.recovery() == Recovery::Retry
    }

    pub fn recovery(&self) -> Recovery {
        use Fault::*;
        match self {
            Unreachable { .. } | Disconnected { .. } | Superseded(_) | Restart(_) | Disk { .. } => Recovery::Retry,
            Peer { .. } | NotLeader => Recovery::Retry,
            Database { code, .. } if sqlstate_passes(code) => Recovery::Retry,
            Database { .. } | SlotLost { .. } | PublicationLost(_) | Rewound { .. } | Gap { .. } => Recovery::Stop,
            SchemaChanged { .. } | Mismatch { .. } | Conflict(_) | Grouping { .. } | Malformed(_) => Recovery::Stop,
            Disagreement(_) | GroupFailed { .. } | Routine { .. } | Alteration { .. } | TooLarge { .. } => {
                Recovery::Stop
            }
            Usage(_) | Refused(_) | Settings { .. } | Login { .. } | Unmet(_) | Program { .. } => Recovery::Refuse,
            NoDatabase { .. } => Recovery::Refuse,
            OtherDatabase(_) | NewerSchema { .. } | Creation { .. } | Untrusted { .. } => Recovery::Refuse,
            StateDamaged { .. } | FolderInUse(_) | Revoked => Recovery::Refuse,
            InLink { fault, .. } | InGroup { fault, .. } => fault.recovery(),
        }
    }

    /// What the operator of `link` should do, where the message does not already say.
    pub fn remedy(&self, link: &str) -> Option<String> {
        self.remedy_in(link, None)
    }

    /// The same for a link that may be a member of a group, and is then started with it.
    pub fn remedy_in(&self, link: &str, group: Option<&str>) -> Option<String> {
        use Fault::*;
        let unit = group.map_or(link.into(), |group| format!("--group {group}"));
        let start = format!("`syncline start {unit}`");
        let afresh = format!("`syncline start {unit} --init --force` copies the source again");
        Some(match self {
            Usage(_) | Refused(_) | Superseded(_) | Restart(_) | Unmet(_) => return None,
            Settings { side, .. } => format!("correct the {side}'s URL, or the PG* variable or file that it relies on"),
            Unreachable { .. } | Disconnected { .. } => {
                "check the host and port, and that the server is running".into()
            }
            NoDatabase { .. } => "check the database's name, or create it".into(),
            Login { .. } => "check the user, password, database and sslmode, and the server's pg_hba.conf".into(),
            Database { .. } if self.passes() => return None,
            Database { side, .. } => format!("remove the cause on the {side}, then run {start}"),
            Program { .. } => "install PostgreSQL client programs at least as new as the source where the agent runs, \
                               or create the tables on the target yourself"
                .into(),
            OtherDatabase(side) => {
                format!("point the link at its original {side}, or use another --data-dir for other databases; if it was restored from before the link began, run `syncline drop {link}` and set the link up again")
            }
            NewerSchema { .. } => "run the release of Syncline that wrote it, or a later one".into(),
            SlotLost { .. } | PublicationLost(_) | Rewound { .. } => afresh,
            Gap { .. } => format!("`syncline verify {link} --repair` mends the rows that differ and goes on, or {afresh}"),
            SchemaChanged { .. } => format!("drop the table on the target and run {start}, which copies it afresh"),
            Alteration { .. } => format!("remove the cause, or make the change on the target yourself, then run {start}"),
            TooLarge { .. } => format!("raise max_change_size in the link's definition, then run {start}"),
            Mismatch { .. } => format!("make the target's table fit the source's, then run {start}"),
            Creation { .. } => format!(
                "remove the cause, or create the object yourself, then repeat `syncline run`, or in a cluster {start}"
            ),
            Conflict(_) => format!(
                "see `syncline conflicts {link}`; then run `syncline resolve {link} --keep source|target`, or mend the target and run {start}"
            ),
            Routine { .. } => format!("mend the routine, then run {start}"),
            Grouping { .. } => format!("correct the link's import groups, or run `syncline resume {link} --method transaction`"),
            Disagreement(_) => format!("mend the data on the sources; {start} then imports what each of them has committed"),
            GroupFailed { member, .. } => format!("remove the cause in {member}, then run {start}"),
            Disk { .. } => "check the folder's permissions, and the free space on its disk".into(),
            StateDamaged { .. } => "if its disk is full, make room; otherwise start anew with an empty data folder, in a cluster after `syncline node remove`".into(),
            FolderInUse(_) => "stop that process, or choose another --data-dir".into(),
            Peer { .. } => "check that it is running, and that UDP reaches its port".into(),
            Untrusted { .. } => "join or log in again with a new token, and check the clocks and releases".into(),
            Revoked => "to come back, join or log in with a new token and an empty data folder".into(),
            NotLeader => "start a majority of the coordinators, or see `syncline node recover --help`".into(),
            Malformed(_) => "check that every node runs the same release of Syncline".into(),
            InLink { link, fault } => return fault.remedy_in(link, group),
            InGroup { group, fault } => return fault.remedy_in(link, Some(group)),
        })
    }
}

fn sqlstate_passes(code: &str) -> bool {
    // Classes: connection, transaction rollback, resources, operator intervention, system error.
    let class_passes = ["08", "40", "53", "57", "58"].iter().any(|class| code.starts_with(class));
    // Codes: lock not available, object in use, read-only transaction (a standby, until it is promoted).
    class_passes || matches!(code, "55P03" | "55006" | "25006")
}
