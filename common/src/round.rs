//! A synchronous group's round: what its manager asks of agents and workers, and the rules that all of them go by.
//!
//! A *branch* is one source's prepared transaction, and a *global transaction* is all branches that share an id.
//! A *site* is the members that share a target database, and so one worker and one transaction.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::definition::Label;
use crate::definition::group::GlobalId;
use crate::{Fault, Position};

/// Past this many branches of one member in one round, only those that the cut needs are reported.
const MAX_REPORTED_BRANCHES: usize = 250_000;

pub type ByMember<T> = BTreeMap<Label, T>;

/// What Raft has decided of a group's rounds. A round is opened only once the one before has ended on every site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// The one round that can still be committed. Numbers never repeat.
    pub open: u64,
    /// The last round that was. It is the sync point's number.
    pub committed: u64,
}

impl Ledger {
    /// Whether a site commits what it has prepared for a round. An outdated ledger may not know, but is never wrong.
    pub fn verdict(self, round: u64) -> Option<bool> {
        (round < self.open).then_some(round == self.committed)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Course {
    Running,
    Paused,
    Stopped,
    Failed { member: Label, fault: Fault },
}

/// A link's place in a group that is not disabled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub group: Label,
    /// Names this life of the group in this cluster.
    pub id: String,
    pub course: Course,
    pub ledger: Ledger,
}

/// A digest of the id that a global transaction's branches share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Global(u64);

impl Global {
    pub fn of(id: &str, pattern: Option<&GlobalId>) -> Self {
        let digest =
            ring::digest::digest(&ring::digest::SHA256, pattern.unwrap_or(GlobalId::usual()).shared(id).as_bytes());
        Self(u64::from_be_bytes(*digest.as_ref().first_chunk().expect("a digest has 32 bytes")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    InDoubt,
    /// Where its PREPARE and its COMMIT PREPARED start in the log.
    Committed {
        prepared: Position,
        at: Position,
    },
    RolledBack,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Branch {
    /// As the application gave it.
    pub id: String,
    pub global: Global,
    pub fate: Fate,
}

/// The branches that ended between a member's last cut and the start of its next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    pub committed: Vec<Global>,
    pub rolled_back: Vec<Branch>,
    /// Whether some that were not `wanted` are left out.
    pub abridged: bool,
    /// Whether an application asked for a sync point in that stretch.
    pub asked: bool,
}

impl Head {
    pub fn add(&mut self, branch: Branch, wanted: &BTreeSet<Global>) {
        if self.committed.len() + self.rolled_back.len() >= MAX_REPORTED_BRANCHES && !wanted.contains(&branch.global) {
            self.abridged = true;
        } else if branch.fate == Fate::RolledBack {
            self.rolled_back.push(branch);
        } else {
            self.committed.push(branch.global);
        }
    }
}

/// What a member's target shows at a sync point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub position: Position,
    /// The commits of branches beyond the position, whose global transactions lie within the sync point.
    pub early: BTreeSet<Position>,
}

impl Cut {
    #[inline]
    pub fn covers(&self, commit: Position) -> bool {
        commit < self.position || self.early.contains(&commit)
    }

    /// A position past all that it covers.
    pub fn reach(&self) -> Position {
        self.early.last().map_or(self.position, |last| Position(last.0 + 1))
    }
}

/// A stretch of a member's stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stretch {
    pub from: Position,
    pub until: Position,
    /// The ids of the branches that are of interest, unless all are.
    pub only: Option<BTreeSet<String>>,
}

/// Each has one answer. What is said by member covers the whole group, and a site takes its own part.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ask {
    /// To an agent: where the source's log ends. A `thorough` look first sends sequences and schema changes.
    Open {
        thorough: bool,
    },
    /// To an agent: which branches are in doubt, and a position past the end of every other.
    Close,
    /// To a site: end all earlier conversations, and whatever they left prepared.
    Settle(Ledger),
    /// Finish the members' first copies. `timed` tells whether the group has a sync interval.
    Ready {
        global_id: Option<GlobalId>,
        two_phase: bool,
        timed: bool,
    },
    /// The branches that ended in these stretches, once they have been received.
    Tail(ByMember<Stretch>),
    Head {
        until: ByMember<Position>,
        wanted: BTreeSet<Global>,
    },
    /// Import up to the cuts in one transaction, and prepare it if the group has other sites.
    Apply {
        round: u64,
        cuts: ByMember<Cut>,
    },
    Commit,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// `looked` is false if a lock kept a thorough look from being taken.
    Opened {
        position: Position,
        looked: bool,
    },
    Closed {
        position: Position,
        in_doubt: BTreeSet<String>,
    },
    /// `database` differs between any two that are running.
    Settled {
        database: String,
    },
    /// `copied` tells that a copy is ahead of the last sync point.
    Ready {
        copied: bool,
    },
    Tail(ByMember<Vec<Branch>>),
    Head(ByMember<Head>),
    Applied,
    /// `copies` tells that a new table must be copied before the next round.
    Committed {
        copies: bool,
    },
    /// Comes unasked between rounds, when something waits beyond the cut. `asked` tells that it is a sync event.
    Waiting {
        asked: bool,
    },
}
