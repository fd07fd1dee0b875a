//! Asking the nodes how their links are, and making one status of it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use syncline_common::control::Reversal;
use syncline_common::control::{ToNode, slot_name};
use syncline_common::definition::Label;
use syncline_common::identity::MemberId;
use syncline_common::report::{ByStage, Extraction, Import, LinkState, LinkStatus, NodeStatus, Reported, Status};
use syncline_common::round::Course;
use syncline_common::{Fault, Position, Side, lock};

use crate::Coordinator;
use crate::cluster::{Cluster, Link, Member, role_for};
use crate::placement::Mobility;
use crate::sync::group_status;

const REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// A link that is less behind than this counts as caught up.
const CAUGHT_UP_BYTES: u64 = 16 << 20;

/// By node, and by link id.
type ByNode<T> = BTreeMap<MemberId, BTreeMap<String, Reported<T>>>;

pub struct Reports {
    agents: ByNode<Extraction>,
    workers: ByNode<Import>,
    /// By link id.
    lags: BTreeMap<String, ByStage<f64>>,
}

impl Reports {
    fn of(&self, link: &Link) -> (Option<&Reported<Extraction>>, Option<&Reported<Import>>) {
        let agent = link.agent.node.and_then(|node| self.agents.get(&node)?.get(&link.id));
        (agent, link.worker.node.and_then(|node| self.workers.get(&node)?.get(&link.id)))
    }

    pub fn import(&self, link: &Link) -> Option<&Reported<Import>> {
        self.of(link).1
    }

    pub fn extraction(&self, link: &Link) -> Option<&Reported<Extraction>> {
        self.of(link).0
    }

    pub fn has_gap(&self, link: &Link) -> bool {
        self.import(link).is_some_and(|worker| matches!(worker.fault, Some(Fault::Gap { .. })))
    }

    pub fn status(&self, cluster: &Cluster, name: &Label, link: &Link) -> LinkStatus {
        link_status(cluster, self, name, link)
    }

    pub fn mobility(&self, link: &Link, side: Side) -> Mobility {
        let (Some(Reported { detail: agent, .. }), Some(Reported { detail: worker, .. })) = self.of(link) else {
            return if link.established { Mobility::Tied } else { Mobility::Safe };
        };
        let reaches = |from: Option<Position>, needed: Option<Position>| {
            from.zip(needed).is_some_and(|(from, needed)| from <= needed)
        };
        let safe = match side {
            // A new agent starts at the slot, and a new worker at the target's position.
            Side::Source => reaches(agent.slot_position, worker.applied),
            Side::Target => reaches(agent.oldest_position, worker.applied),
        };
        let behind = agent.source_position.zip(worker.applied).map(|(source, applied)| source.bytes_since(applied));
        match worker.state {
            LinkState::Importing if safe && behind.is_some_and(|bytes| bytes < CAUGHT_UP_BYTES) => Mobility::Free,
            _ if safe || !link.established || link.retiring => Mobility::Safe,
            _ => Mobility::Tied,
        }
    }
}

impl Coordinator {
    async fn gather<T: DeserializeOwned>(&self, cluster: &Cluster, side: Side) -> ByNode<T> {
        let down = lock(&self.hearing).liveness(cluster).down;
        let nodes =
            cluster.members.values().filter(|member| member.role == role_for(side) && !down.contains(&member.id));
        let ask = async |member: &Member| {
            let node = cluster.contact(Some(member.id))?;
            let answer =
                tokio::time::timeout(REPORT_TIMEOUT, self.member.endpoint().call(&node, &ToNode::<()>::Report)).await;
            Some((member.id, answer.ok()?.ok()?))
        };
        join_all(nodes.map(ask).collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    pub(crate) async fn reports(&self, cluster: &Cluster) -> Reports {
        let (agents, workers) = tokio::join!(self.gather(cluster, Side::Source), self.gather(cluster, Side::Target));
        let (mut reports, mut trails) = (Reports { agents, workers, lags: BTreeMap::new() }, lock(&self.trails));
        let (mut earlier, now, silent) = (std::mem::take(&mut *trails), Instant::now(), Import::default());
        for link in cluster.links.values() {
            let trail = trails.entry(link.id.clone()).or_insert(earlier.remove(&link.id).unwrap_or_default());
            if let (Some(Reported { detail: agent, .. }), worker) = reports.of(link) {
                let worker = worker.map_or(&silent, |worker| &worker.detail);
                trail.note(agent, worker, now);
                reports.lags.extend(trail.shares(agent, worker, now).map(|shares| (link.id.clone(), shares)));
            }
        }
        reports
    }

    pub async fn status(&self) -> Status {
        let (leads, cluster) = (self.raft.is_leader() && self.confirmed().await.is_ok(), self.cluster());
        let (reports, up) = (self.reports(&cluster).await, lock(&self.hearing).liveness(&cluster).up);
        let voters: Vec<MemberId> = self.raft.voter_ids().collect();
        let node = |(name, member): (&Label, &Member)| NodeStatus {
            name: name.clone(),
            role: member.role,
            up: match member.role {
                syncline_common::identity::Role::Coordinator => {
                    member.id == self.member.identity.id || up.contains(&member.id)
                }
                _ => reports.agents.contains_key(&member.id) || reports.workers.contains_key(&member.id),
            },
            address: member.address.clone(),
            voter: voters.contains(&member.id),
            draining: member.draining,
            links: cluster.load(member.id),
        };
        let (nodes, people) = cluster.members.iter().map(node).partition(|node| node.role.is_node());
        let links = cluster.links.iter().map(|(name, link)| link_status(&cluster, &reports, name, link)).collect();
        let groups = cluster
            .groups
            .iter()
            .map(|(name, group)| group_status(&cluster, &reports, &self.desks, name, group))
            .collect();
        Status { leader: leads.then(|| self.member.name()), nodes, people, links, groups }
    }
}

fn link_status(cluster: &Cluster, reports: &Reports, name: &Label, link: &Link) -> LinkStatus {
    let (agent, worker) = reports.of(link);
    let node = |side: Side| cluster.contact(link.seat(side).node);
    let absence = |side: Side, reported: bool| match node(side) {
        _ if reported => None,
        Some(node) => {
            Some(Fault::Peer { peer: format!("{} {}", role_for(side), node.name), cause: "it does not report".into() })
        }
        None => Some(Fault::Refused(format!("no {} that may serve the link is up", role_for(side)))),
    };
    let sides = [agent.map(|one| (one.failed, &one.fault)), worker.map(|one| (one.failed, &one.fault))];
    let faults =
        |failed: bool| sides.iter().flatten().filter(move |side| side.0 == failed).find_map(|side| side.1.clone());
    let absent = absence(Side::Source, agent.is_some()).or(absence(Side::Target, worker.is_some()));
    let (group, course) = cluster.group_of(name).map(|(group, stored)| (group, &stored.course)).unzip();
    let shared = match group.zip(course) {
        Some((_, Course::Failed { member, fault })) if member == name => Some(fault.clone()),
        Some((group, Course::Failed { member, .. })) => {
            Some(Fault::GroupFailed { group: group.to_string(), member: member.to_string() })
        }
        _ => None,
    };
    let failed = shared.or(faults(true));
    let fault = failed.clone().or(worker.and_then(|worker| worker.detail.failure.clone())).or(absent).or(faults(false));
    let state = match worker {
        _ if link.retiring => LinkState::Stopped,
        _ if failed.is_some() => LinkState::Failed,
        Some(worker) if course == Some(&Course::Paused) && worker.detail.state != LinkState::Copying => {
            LinkState::Paused
        }
        Some(worker) => worker.detail.state,
        None if link.running => LinkState::Starting,
        None => LinkState::Stopped,
    };
    let (extraction, import) = (agent.map(|one| one.detail.clone()), worker.map(|one| one.detail.clone()));
    let (gear, extraction_queue_bytes) = extraction.as_ref().map(|one| (one.gear, one.queue_bytes)).unzip();
    let (import_queue_bytes, extraction, import) =
        (import.as_ref().map(|one| one.queue_bytes), extraction.unwrap_or_default(), import.unwrap_or_default());
    let read_position = if import.drained { import.received } else { import.applied };
    let between = |later: Option<Position>, earlier: Option<Position>| Some(later?.bytes_since(earlier?));
    let waiting = ByStage {
        decode: between(extraction.source_position, extraction.extracted_position),
        send: between(extraction.extracted_position, import.received),
        import: between(import.received, read_position),
    };
    let lag = reports.lags.get(&link.id).copied();
    let slowest = waiting
        .each()
        .into_iter()
        .filter(|(_, bytes)| *bytes >= Some(CAUGHT_UP_BYTES / 16))
        .max_by_key(|(_, bytes)| *bytes);
    let phase = match &link.reversal {
        _ if link.cut_over.is_some() => {
            Some(format!("it has been cut over, and its source is fenced until `syncline drop {name}`"))
        }
        _ if link.retiring => {
            Some(format!("it is partly undone: run `syncline drop {name}` or `syncline start {name} --init`"))
        }
        Some(Reversal { of, from: None }) => Some(format!("it stands by until link {of} is cut over")),
        _ => None,
    };
    LinkStatus {
        name: name.clone(),
        state,
        group: group.cloned(),
        method: import.method.unwrap_or(link.definition.import.method),
        import_groups: import.groups,
        agent: node(Side::Source).map(|node| node.name),
        worker: node(Side::Target).map(|node| node.name),
        slot: slot_name(&link.id),
        gear,
        source_position: extraction.source_position,
        extracted_position: extraction.extracted_position,
        write_position: import.received,
        read_position,
        lag_seconds: lag.map(|lag| lag.decode + lag.send + lag.import),
        lag_bytes: between(extraction.source_position, read_position),
        stage_lag_seconds: lag,
        stage_lag_bytes: waiting,
        slowest_stage: slowest.map(|(stage, _)| stage),
        retained_bytes: extraction.retained_bytes,
        extraction_queue_bytes,
        import_queue_bytes,
        counts: import.counts,
        changes_per_second: import.changes_per_second,
        replays: import.replays,
        copy: import.copy,
        remedy: fault.as_ref().and_then(|fault| fault.remedy_in(name, group.map(|group| &**group))),
        error: fault.map(|fault| fault.to_string()),
        notes: [phase.into_iter().collect(), extraction.notes, import.notes].concat(),
    }
}
