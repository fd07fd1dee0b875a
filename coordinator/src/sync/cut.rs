//! Where each member stops, so that no global transaction is split. No I/O.
//!
//! Each cut starts where the member's log ended when the round opened. A global transaction that has committed within
//! any cut is wholly in: each of its other branches is imported early, and that member's cut rises to the branch's
//! PREPARE, since the branch may rest on anything before that. It held its locks from there on, so nothing later
//! conflicts with it. A cut that rises may take in more commits, so this repeats.
//!
//! It ends, and needs no branch that the survey lacks. Take the instant after every member was opened and before any
//! was closed. No cut starts beyond it. A transaction that had committed somewhere by then was prepared everywhere by
//! then, so no cut rises beyond it either, and each such branch had ended by the close or was in doubt at it.

use std::collections::{BTreeSet, HashMap};

use syncline_common::Position;
use syncline_common::report::InDoubt;
use syncline_common::round::{Branch, ByMember, Cut, Fate, Global, Head};

/// What a round has learnt of one member.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub opened: Position,
    pub head: Head,
    /// The branches that had not ended when it was opened.
    pub tail: Vec<Branch>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub cuts: ByMember<Cut>,
    /// Branches that belong within the cuts, and that must end before those are known.
    pub awaited: Vec<InDoubt>,
    /// Branches that belong within the cuts, but were rolled back.
    pub missing: Vec<InDoubt>,
    pub unmatched_branches: u64,
}

pub fn plan(surveys: &ByMember<Survey>) -> Plan {
    let mut within: BTreeSet<Global> =
        surveys.values().flat_map(|survey| survey.head.committed.iter().copied()).collect();
    let mut positions: Vec<Position> = surveys.values().map(|survey| survey.opened).collect();
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for (survey, position) in surveys.values().zip(&mut positions) {
            for branch in &survey.tail {
                let Fate::Committed { prepared, at } = branch.fate else { continue };
                moved |= at < *position && within.insert(branch.global);
                if prepared > *position && within.contains(&branch.global) {
                    (*position, moved) = (prepared, true);
                }
            }
        }
    }
    let (mut plan, mut branches) = (Plan::default(), HashMap::<Global, u32>::new());
    for ((member, survey), position) in surveys.iter().zip(positions) {
        let mut cut = Cut { position, early: BTreeSet::new() };
        survey.head.committed.iter().for_each(|global| *branches.entry(*global).or_default() += 1);
        for branch in
            survey.tail.iter().chain(&survey.head.rolled_back).filter(|branch| within.contains(&branch.global))
        {
            *branches.entry(branch.global).or_default() += 1;
            let named = || InDoubt { link: member.clone(), id: branch.id.clone() };
            match branch.fate {
                Fate::Committed { at, .. } => cut.early.extend((at >= position).then_some(at)),
                Fate::InDoubt => plan.awaited.push(named()),
                Fate::RolledBack => plan.missing.push(named()),
            }
        }
        plan.cuts.insert(member.clone(), cut);
    }
    if surveys.values().all(|survey| !survey.head.abridged) {
        plan.unmatched_branches = branches.values().filter(|count| **count == 1).count() as u64;
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::tests::label;

    fn branch(id: &str, fate: Fate) -> Branch {
        Branch { id: id.into(), global: Global::of(id, None), fate }
    }

    fn committed(id: &str, prepared: u64, at: u64) -> Branch {
        branch(id, Fate::Committed { prepared: Position(prepared), at: Position(at) })
    }

    /// Both are opened at 10. East has committed x, and one that matches no other, before that.
    fn plan_for(east: Vec<Branch>, west: Vec<Branch>) -> Plan {
        let head = Head { committed: ["x", "lone"].map(|id| Global::of(id, None)).into(), ..Head::default() };
        let survey = |head, tail| Survey { opened: Position(10), head, tail };
        plan(&[(label("east"), survey(head, east)), (label("west"), survey(Head::default(), west))].into())
    }

    #[test]
    fn a_cut_that_rises_takes_in_further_transactions_and_no_others() {
        let plan = plan_for(
            vec![committed("z", 5, 30), committed("y", 14, 31)],
            vec![committed("y", 11, 12), committed("z", 6, 21), committed("x", 13, 22)],
        );
        let cut = |position, early| Cut { position: Position(position), early: [Position(early)].into() };
        assert_eq!(plan.cuts.into_values().collect::<Vec<_>>(), [cut(14, 31), cut(13, 22)]);
        assert_eq!(plan.unmatched_branches, 1);
    }

    #[test]
    fn only_a_branch_that_belongs_within_is_awaited_or_missed() {
        let x = vec![InDoubt { link: label("west"), id: "x".into() }];
        let [waits, misses] = [Fate::InDoubt, Fate::RolledBack]
            .map(|fate| plan_for(Vec::new(), vec![branch("x", fate), branch("w", fate)]));
        assert_eq!((waits.awaited, waits.missing, misses.awaited, misses.missing), (x.clone(), vec![], vec![], x));
    }
}
