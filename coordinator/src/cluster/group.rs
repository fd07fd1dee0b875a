//! A synchronous group in the cluster's state. No I/O.
//!
//! Every outcome is one entry, and each names the round that it is about. Whatever ends a round also opens the next,
//! so of a commit, a failure and a stop, only the first can count.

use serde::{Deserialize, Serialize};
use syncline_common::definition::{self, Label};
use syncline_common::round::{Course, Ledger};
use syncline_common::{Fault, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Disabled {
    #[default]
    No,
    FromNextStart,
    Yes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub id: String,
    pub definition: definition::group::Group,
    pub course: Course,
    pub ledger: Ledger,
    /// Whether every site has heard that the group is halted, and holds nothing prepared.
    pub settled: bool,
    /// Whether there has been a sync point since the members' first copies.
    pub aligned: bool,
    /// Whether the operator has been told that the sources disagree, so that the next round lets that pass.
    pub forewarned: bool,
    pub disabled: Disabled,
    /// The members, by the target databases that they have been found to share.
    pub sites: Vec<Vec<Label>>,
    pub unmatched_branches: u64,
}

/// What a manager decides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Decision {
    /// Aborts the round. The next belongs to whoever decided this.
    Abort,
    Commit {
        unmatched_branches: u64,
    },
    Fail {
        member: Label,
        fault: Fault,
    },
    Unite(Vec<Vec<Label>>),
    /// No site holds anything of an earlier round.
    Settled,
}

impl Decision {
    /// Whether agents and workers must be told of it.
    pub fn concerns_nodes(&self) -> bool {
        matches!(self, Decision::Fail { .. } | Decision::Unite(_))
    }
}

impl Group {
    pub fn new(id: String, definition: definition::group::Group) -> Self {
        let (course, ledger, sites) = (Course::Running, Ledger::default(), apart(&definition.links));
        let (settled, aligned, forewarned, disabled, unmatched_branches) = Default::default();
        Self { id, definition, course, ledger, settled, aligned, forewarned, disabled, sites, unmatched_branches }
    }

    /// Whether its members move together.
    pub fn binds(&self) -> bool {
        self.disabled != Disabled::Yes
    }

    pub fn runs(&self) -> bool {
        self.course == Course::Running
    }

    /// A decision that is refused changes nothing.
    pub fn decide(&mut self, round: u64, decision: Decision) -> Result<()> {
        if round != self.ledger.open || self.runs() == (decision == Decision::Settled) {
            return Err(Fault::Restart(format!("round {round} is over")));
        }
        match decision {
            Decision::Settled => self.settled = true,
            Decision::Abort => self.ledger.open += 1,
            Decision::Commit { unmatched_branches } => {
                self.ledger = Ledger { open: round + 1, committed: round };
                (self.aligned, self.forewarned) = (true, false);
                self.unmatched_branches += unmatched_branches;
            }
            Decision::Fail { member, fault } => {
                self.forewarned |= matches!(fault, Fault::Disagreement(_));
                self.steer(Course::Failed { member, fault });
            }
            Decision::Unite(sites) => (self.sites, self.ledger.open) = (sites, round + 1),
        }
        Ok(())
    }

    /// Aborts the open round.
    pub fn steer(&mut self, course: Course) {
        self.settled &= course != Course::Running;
        (self.course, self.ledger.open) = (course, self.ledger.open + 1);
    }

    /// For when the members, or their databases, are no longer the same.
    pub fn regroup(&mut self) {
        (self.sites, self.aligned, self.ledger.open) = (apart(&self.definition.links), false, self.ledger.open + 1);
    }
}

fn apart(members: &[Label]) -> Vec<Vec<Label>> {
    members.iter().map(|member| vec![member.clone()]).collect()
}
