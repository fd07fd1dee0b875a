//! A group in `status`.

use std::collections::BTreeSet;
use std::time::Duration;

use syncline_common::definition::Label;
use syncline_common::report::{CATCHING_UP, GroupState, GroupStatus, InDoubt};
use syncline_common::round::Course;
use syncline_common::{Fault, Side};

use super::Desks;
use crate::cluster::Cluster;
use crate::cluster::group::{Disabled, Group};
use crate::status::Reports;

/// A shorter wait is just how a round goes.
const HOLD: Duration = Duration::from_millis(500);

pub fn group_status(cluster: &Cluster, reports: &Reports, desks: &Desks, name: &Label, group: &Group) -> GroupStatus {
    let activity = desks.of(name).activity.borrow().clone();
    let members = || group.definition.links.iter().filter_map(|member| Some((member, cluster.links.get(member)?)));
    let (state, failure) = match &group.course {
        _ if !group.binds() => (GroupState::Disabled, None),
        Course::Running => (GroupState::Running, None),
        Course::Failed { member, fault } => (GroupState::Failed, Some(fault.clone().in_link(member))),
        _ if !group.settled => (GroupState::Settling, None),
        Course::Paused => (GroupState::Paused, None),
        Course::Stopped => (GroupState::Stopped, None),
    };
    let troubled = if let Some(Fault::InLink { link, .. }) = &activity.trouble { link.parse().ok() } else { None };
    let mut held = activity.held.filter(|(.., since)| since.elapsed() >= HOLD);
    if let Some((member, ..)) = held.as_mut().filter(|_| activity.held_by_site) {
        // A site answers for all its members, and their reports tell which one it is waiting for.
        let statuses = cluster
            .companions(member, Side::Target)
            .iter()
            .filter_map(|name| Some(reports.status(cluster, name, cluster.links.get(name)?)));
        let slowest = statuses.max_by_key(|link| {
            (
                link.error.is_some(),
                link.copy.as_ref().map(|copy| copy.step != CATCHING_UP),
                link.notes.len(),
                link.lag_bytes,
            )
        });
        *member = slowest.map_or(member.clone(), |link| link.name);
    }
    let mut in_doubt: BTreeSet<InDoubt> = activity.awaited.into_iter().filter(|_| held.is_some()).collect();
    for (member, link) in members() {
        let ids = reports.extraction(link).into_iter().flat_map(|agent| &agent.detail.in_doubt);
        in_doubt.extend(ids.map(|id| InDoubt { link: member.clone(), id: id.clone() }));
    }
    let shown =
        members().map(|(_, link)| reports.import(link).and_then(|worker| worker.detail.sync_point)).min().flatten();
    let decided = (group.aligned && !group.runs()).then_some(group.ledger.committed);
    let notes = [
        (group.disabled == Disabled::FromNextStart, "it is disabled from its next start"),
        (!group.binds(), "its members run alone, until it is initialized"),
        (state == GroupState::Failed && !group.settled, "a target may still hold its last round prepared"),
    ];
    let (fault, (held_by, waiting_for)) =
        (failure.or(activity.trouble), held.map(|(member, what, _)| (member, what.into())).unzip());
    GroupStatus {
        name: name.clone(),
        state,
        links: group.definition.links.clone(),
        sync_point: shown.or(decided).filter(|_| group.binds()),
        held_by: held_by.or(troubled),
        waiting_for,
        in_doubt: in_doubt.into_iter().collect(),
        unmatched_branches: group.unmatched_branches,
        remedy: fault.as_ref().and_then(|fault| fault.remedy_in("LINK", Some(name))),
        error: fault.map(|fault| fault.to_string()),
        notes: notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.into()).collect(),
    }
}
