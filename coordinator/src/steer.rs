//! What a leader does unasked: it tells each node its view, hears who is up, and moves links.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use syncline_common::control::{ToCoordinator, ToNode, Whereabouts};
use syncline_common::identity::{MemberId, Role};
use syncline_common::transport::Contact;
use syncline_common::{Result, lock};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::{Cluster, Operation, role_for};
use crate::placement::{self, Liveness, Mobility};
use crate::{Coordinator, sync, voters};

const CALL_INTERVAL: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A node that has not answered for this long is down, and loses its links.
const SILENCE: Duration = Duration::from_secs(4);
/// How often links that could move off a node that is up are asked whether they can.
const BALANCE_INTERVAL: Duration = Duration::from_secs(3);

/// What this leader has heard.
#[derive(Default)]
pub struct Hearing {
    /// When each node last answered, and the version of its view.
    answers: BTreeMap<MemberId, (Instant, u64)>,
    /// Since when each node has been called.
    called: BTreeMap<MemberId, Instant>,
}

impl Hearing {
    pub fn liveness(&self, cluster: &Cluster) -> Liveness {
        let mut liveness = Liveness::default();
        for id in cluster.members.values().map(|member| member.id) {
            if self.answers.get(&id).is_some_and(|(at, _)| at.elapsed() < SILENCE) {
                liveness.up.insert(id);
            } else if self.called.get(&id).is_some_and(|since| since.elapsed() >= SILENCE) {
                liveness.down.insert(id);
            }
        }
        liveness
    }

    /// Whether every agent and worker that is not down has this version in force.
    pub fn all_have(&self, cluster: &Cluster, version: u64) -> bool {
        let down = self.liveness(cluster).down;
        let mut nodes = cluster
            .members
            .values()
            .filter(|one| matches!(one.role, Role::Agent | Role::Worker) && !down.contains(&one.id));
        nodes.all(|node| self.answers.get(&node.id).is_some_and(|(_, has)| *has >= version))
    }
}

impl Coordinator {
    async fn until_leading(&self, leading: bool) {
        let mut metrics = self.raft.server_metrics();
        while metrics.borrow_watched().state.is_leader() != leading {
            if metrics.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Completes when this coordinator no longer leads, or no quorum answers it. May be cancelled.
    pub(crate) async fn deposed(&self) {
        let unconfirmed = async {
            loop {
                tokio::time::sleep(CALL_TIMEOUT).await;
                if self.confirmed().await.is_err() {
                    return;
                }
            }
        };
        tokio::select! {
            () = self.until_leading(false) => {}
            () = unconfirmed => {}
        }
    }
}

pub async fn run(coordinator: &Arc<Coordinator>) -> ! {
    loop {
        coordinator.until_leading(true).await;
        if coordinator.confirmed().await.is_ok() {
            tracing::debug!("this coordinator leads");
            tokio::select! {
                never = lead(coordinator) => never,
                never = voters::keep(coordinator) => never,
                never = sync::keep(coordinator) => never,
                () = coordinator.until_leading(false) => {}
            }
            *lock(&coordinator.hearing) = Hearing::default();
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn lead(coordinator: &Arc<Coordinator>) -> ! {
    let (mut changes, arrived) = (coordinator.cluster.clone(), Arc::new(Notify::new()));
    let mut callers: BTreeMap<MemberId, (Contact, AbortOnDropHandle<!>)> = BTreeMap::new();
    let (mut balanced, mut turned) = (Instant::now(), Instant::now());
    loop {
        let cluster = changes.borrow_and_update().clone();
        callers.retain(|id, (contact, _)| cluster.contact(Some(*id)).as_ref() == Some(contact));
        for (member, contact) in cluster.members.values().filter_map(|one| Some((one, cluster.contact(Some(one.id))?)))
        {
            // After a stall of its own, a leader cannot blame the nodes for their silence.
            if !callers.contains_key(&member.id) || turned.elapsed() > SILENCE / 2 {
                lock(&coordinator.hearing).called.insert(member.id, Instant::now());
            }
            callers.entry(member.id).or_insert_with(|| {
                let calls = keep_calling(coordinator.clone(), contact.clone(), member.role, arrived.clone());
                (contact, AbortOnDropHandle::new(tokio::spawn(calls)))
            });
        }
        let balance = balanced.elapsed() >= BALANCE_INTERVAL;
        balanced = if balance { Instant::now() } else { balanced };
        // If this fails, another leads by now, or the next turn tries again.
        let _ = place(coordinator, &cluster, balance).await;
        turned = Instant::now();
        tokio::select! {
            _ = changes.changed() => {}
            () = arrived.notified() => {}
            () = tokio::time::sleep(CALL_INTERVAL) => {}
        }
    }
}

async fn place(coordinator: &Coordinator, cluster: &Cluster, balance: bool) -> Result<()> {
    let liveness = lock(&coordinator.hearing).liveness(cluster);
    let mut moves = placement::place(cluster, &liveness, |_, _| Mobility::Tied);
    let way_back = |(name, link)| placement::way_back(name, link, &liveness);
    let could_move = || {
        cluster.links.iter().any(|one| way_back(one).is_some())
            || !placement::place(cluster, &liveness, |_, _| Mobility::Free).is_empty()
    };
    if moves.is_empty() && balance && could_move() {
        let reports = coordinator.reports(cluster).await;
        moves = cluster.links.iter().filter(|(_, link)| reports.has_gap(link)).filter_map(way_back).collect();
        if moves.is_empty() {
            moves = placement::place(cluster, &liveness, |name, side| reports.mobility(&cluster.links[name], side));
        }
    }
    if moves.is_empty() {
        return Ok(());
    }
    coordinator.propose(None, Operation::Place(moves.clone())).await?;
    for one in moves.iter().filter(|one| one.from_epoch > 0) {
        let to = cluster.by_id(one.to).map(|(name, _)| &**name);
        tracing::info!(link = %one.link, to, "moved the link to another {}", role_for(one.side));
    }
    Ok(())
}

async fn keep_calling(coordinator: Arc<Coordinator>, node: Contact, role: Role, arrived: Arc<Notify>) -> ! {
    let (mut changes, endpoint, mut has) = (coordinator.cluster.clone(), coordinator.member.endpoint(), 0);
    loop {
        let cluster = changes.borrow_and_update().clone();
        let call = async {
            match role {
                Role::Coordinator if node.id == coordinator.member.identity.id => Ok(u64::MAX),
                Role::Coordinator => {
                    endpoint.call::<Whereabouts>(&node, &ToCoordinator::Locate).await.map(|_| u64::MAX)
                }
                _ => {
                    endpoint
                        .call(&node, &ToNode::<()>::Sync((has < cluster.version).then(|| cluster.view(node.id))))
                        .await
                }
            }
        };
        if let Ok(Ok(version)) = tokio::time::timeout(CALL_TIMEOUT, call).await {
            let before = lock(&coordinator.hearing).answers.insert(node.id, (Instant::now(), version));
            if before.is_none_or(|(at, _)| at.elapsed() >= SILENCE) {
                arrived.notify_one();
            }
            // A node that has restarted without its view is told it at once.
            if std::mem::replace(&mut has, version) > version {
                continue;
            }
        }
        let _ = tokio::time::timeout(CALL_INTERVAL, changes.changed()).await;
    }
}
