//! Which node serves which link. No I/O.
//!
//! A link leaves a node that is down at once. It leaves one that is up only when nothing would be lost with that
//! node's queue. A group's members that share a target database share a worker, and move together.

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::Side;
use syncline_common::definition::{self, Label};
use syncline_common::identity::MemberId;

use crate::cluster::{Cluster, Link, Member, Move, role_for};

/// A node that is in neither set has not been heard of for long enough to tell.
#[derive(Clone, Debug, Default)]
pub struct Liveness {
    pub up: BTreeSet<MemberId>,
    pub down: BTreeSet<MemberId>,
}

/// How readily a side of a link can leave a node that is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mobility {
    Tied,
    /// Nothing would be lost, but work would be done again.
    Safe,
    Free,
}

pub fn may_serve(link: &definition::Link, side: Side, name: &Label, member: &Member) -> bool {
    let allowed = match side {
        Side::Source => &link.agents,
        Side::Target => &link.workers,
    };
    member.role == role_for(side) && !member.draining && (allowed.is_empty() || allowed.contains(name))
}

/// Load is the number of links on a node.
pub fn place(cluster: &Cluster, liveness: &Liveness, mobility: impl Fn(&Label, Side) -> Mobility) -> Vec<Move> {
    let mut loads: BTreeMap<MemberId, usize> =
        cluster.members.values().map(|one| (one.id, cluster.load(one.id))).collect();
    let (mut moves, mut moved) = (Vec::new(), BTreeSet::new());
    for (name, link, side) in [Side::Source, Side::Target]
        .into_iter()
        .flat_map(|side| cluster.links.iter().map(move |(name, link)| (name, link, side)))
    {
        let together = cluster.companions(name, side);
        if together[0] != *name {
            continue;
        }
        let links = || together.iter().map(|name| (name, &cluster.links[name]));
        let fits =
            |node: &Label, member: &Member| links().all(|(_, link)| may_serve(&link.definition, side, node, member));
        let hosts = |node: MemberId| links().filter(|(_, link)| link.seat(side).node == Some(node)).count();
        let gathered = link.seat(side).node.is_some_and(|node| hosts(node) == together.len());
        let candidates = cluster.members.iter().filter(|(name, one)| liveness.up.contains(&one.id) && fits(name, one));
        // Links that are to be gathered go to where some of them already are.
        let best = candidates.map(|(_, member)| member.id).min_by_key(|id| (!gathered && hosts(*id) == 0, loads[id]));
        let Some(best) = best else { continue };
        // Each side relies on the other's queue while it moves.
        let can = |least: Mobility| {
            let mut moving = links().filter(|(_, link)| link.seat(side).node != Some(best));
            moving.all(|(name, _)| !moved.contains(name) && mobility(name, side) >= least)
        };
        let goes = |link: &Link| match link.seat(side).node.and_then(|id| cluster.by_id(id)) {
            None => true,
            Some((_, member)) if liveness.down.contains(&member.id) => true,
            Some((node, member)) if !gathered || !fits(node, member) => can(Mobility::Safe),
            Some((_, member)) => loads[&member.id] > loads[&best] + together.len() && can(Mobility::Free),
        };
        let going: Vec<_> = links().filter(|(_, link)| link.seat(side).node != Some(best) && goes(link)).collect();
        for (name, seat) in going.into_iter().map(|(name, link)| (name, link.seat(side))) {
            if let Some(load) = seat.node.and_then(|from| loads.get_mut(&from)) {
                *load -= 1;
            }
            loads.entry(best).and_modify(|load| *load += 1);
            moved.insert(name);
            moves.push(Move { link: name.clone(), side, from_epoch: seat.epoch, to: best, back: false });
        }
    }
    moves
}

/// The way back to a node that a link has left, for when it has met a gap: that node's queue may hold what is missing.
pub fn way_back(name: &Label, link: &Link, liveness: &Liveness) -> Option<Move> {
    [Side::Target, Side::Source].into_iter().find_map(|side| {
        let to = link.seat(side).previous.filter(|node| liveness.up.contains(node))?;
        Some(Move { link: name.clone(), side, from_epoch: link.seat(side).epoch, to, back: true })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Operation;
    use crate::cluster::group::Group;
    use crate::cluster::tests::{cluster, label, perform};

    /// Places until nothing moves, and returns the loads of nodes 2 to 5.
    fn settle(cluster: &mut Cluster, up: &[MemberId], down: &[MemberId], mobility: Mobility) -> [usize; 4] {
        let liveness = Liveness { up: up.iter().copied().collect(), down: down.iter().copied().collect() };
        for _ in 0..4 {
            perform(cluster, Operation::Place(place(cluster, &liveness, |_, _| mobility))).unwrap();
        }
        assert_eq!(place(cluster, &liveness, |_, _| mobility), []);
        [2, 3, 4, 5].map(|node| cluster.load(node))
    }

    #[test]
    fn links_leave_a_dead_node_and_return_only_when_they_are_caught_up() {
        let mut cluster = cluster(6);
        assert_eq!(settle(&mut cluster, &[2, 3, 4, 5], &[], Mobility::Tied), [3, 3, 3, 3]);
        assert_eq!(settle(&mut cluster, &[2, 4], &[], Mobility::Free), [3, 3, 3, 3]);
        assert_eq!(settle(&mut cluster, &[2, 4], &[3, 5], Mobility::Tied), [6, 0, 6, 0]);
        assert_eq!(settle(&mut cluster, &[2, 3, 4, 5], &[], Mobility::Safe), [6, 0, 6, 0]);
        assert_eq!(settle(&mut cluster, &[2, 3, 4, 5], &[], Mobility::Free), [3, 3, 3, 3]);
    }

    #[test]
    fn a_link_stays_with_its_last_eligible_node() {
        let mut cluster = cluster(1);
        cluster.links.values_mut().for_each(|link| link.definition.workers = vec![label("w5")]);
        assert_eq!(settle(&mut cluster, &[2, 4, 5], &[], Mobility::Free), [1, 0, 0, 1]);
        assert_eq!(settle(&mut cluster, &[2, 4], &[5], Mobility::Free), [1, 0, 0, 1]);
    }

    #[test]
    fn members_that_share_a_target_are_gathered_on_a_worker_that_all_may_use_and_move_together() {
        let mut cluster = cluster(2);
        assert_eq!(settle(&mut cluster, &[2, 4, 5], &[], Mobility::Tied), [2, 0, 1, 1]);
        let links = vec![label("l0"), label("l1")];
        let definition =
            definition::group::Group { links: links.clone(), sync_interval: Default::default(), global_id: None };
        cluster.groups.insert(label("g"), Group { sites: vec![links], ..Group::new("g".into(), definition) });
        cluster.links.get_mut(&label("l1")).unwrap().definition.workers = vec![label("w5")];
        assert_eq!(settle(&mut cluster, &[2, 4, 5], &[], Mobility::Safe), [2, 0, 0, 2]);
        cluster.links.get_mut(&label("l1")).unwrap().definition.workers.clear();
        assert_eq!(settle(&mut cluster, &[2, 4, 5], &[], Mobility::Free), [2, 0, 0, 2]);
        assert_eq!(settle(&mut cluster, &[2, 4], &[5], Mobility::Tied), [2, 0, 2, 0]);
    }

    #[test]
    fn a_draining_node_keeps_a_link_that_needs_its_queue() {
        let mut cluster = cluster(1);
        settle(&mut cluster, &[2, 4], &[], Mobility::Tied);
        perform(&mut cluster, Operation::Drain { node: label("a2"), draining: true }).unwrap();
        assert_eq!(settle(&mut cluster, &[2, 3, 4], &[], Mobility::Tied), [1, 0, 1, 0]);
        assert_eq!(settle(&mut cluster, &[2, 3, 4], &[], Mobility::Safe), [0, 1, 1, 0]);
    }
}
