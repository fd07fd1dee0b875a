//! The managers' I/O: a task for each group, and a conversation with each of its agents and sites.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use syncline_common::backoff::Backoff;
use syncline_common::control::ToNode;
use syncline_common::definition::{self, Label};
use syncline_common::monitor::catalog::{ROUND_SECONDS, ROUNDS};
use syncline_common::round::{Answer, Ask, Course};
use syncline_common::transport::{Contact, Stream};
use syncline_common::{Fault, Result, Side, failpoint};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::desk::{Activity, Desk};
use super::manager::{Action, Manager, Peer, Phase};
use crate::Coordinator;
use crate::cluster::group::{Decision, Group};
use crate::cluster::{Cluster, Operation, role_for};
use crate::commands::POLL;

/// Runs a manager for each group, for as long as this coordinator leads. May be cancelled.
pub async fn keep(coordinator: &Arc<Coordinator>) -> ! {
    let (mut changes, mut managers) = (coordinator.cluster.clone(), BTreeMap::new());
    loop {
        let cluster = changes.borrow_and_update().clone();
        managers.retain(|name, _| cluster.groups.contains_key(name));
        for name in cluster.groups.keys() {
            managers.entry(name.clone()).or_insert_with(|| {
                let manage = manage(coordinator.clone(), name.clone());
                AbortOnDropHandle::new(tokio::spawn(manage.instrument(tracing::info_span!("group", %name))))
            });
        }
        if changes.changed().await.is_err() {
            std::future::pending::<!>().await;
        }
    }
}

/// Where a conversation goes: to which node, about which links, under which epochs.
type Line = (Result<Contact>, Vec<(String, u64)>);

/// All that an attempt rests on, and that its own rounds do not change.
#[derive(PartialEq)]
struct Situation {
    id: String,
    definition: definition::group::Group,
    course: Course,
    lines: BTreeMap<Peer, Line>,
}

fn line(cluster: &Cluster, members: &[Label], side: Side) -> Line {
    let links: Vec<_> = members.iter().filter_map(|name| cluster.links.get(name)).collect();
    let node = links.first().and_then(|first| cluster.contact(first.seat(side).node));
    let node = node.ok_or_else(|| Fault::Restart(format!("it has no {}", role_for(side)))).and_then(|node| {
        let apart = "it shares a target database with other members, and needs a worker that may serve them all";
        if links.iter().all(|link| link.seat(side).node == Some(node.id)) {
            Ok(node)
        } else {
            Err(Fault::Restart(apart.into()))
        }
    });
    (node, links.iter().map(|link| (link.id.clone(), link.seat(side).epoch)).collect())
}

impl Situation {
    /// None means that there is nothing to do.
    fn of(cluster: &Cluster, name: &Label) -> Option<Self> {
        let group = cluster.groups.get(name).filter(|group| group.binds() && !group.settled)?;
        let sites = group.sites.iter().map(|site| (Peer::Site(site[0].clone()), line(cluster, site, Side::Target)));
        let members = group.definition.links.iter().filter(|_| group.runs());
        let agents = members
            .map(|member| (Peer::Agent(member.clone()), line(cluster, std::slice::from_ref(member), Side::Source)));
        let lines = sites.chain(agents).collect();
        Some(Self { id: group.id.clone(), definition: group.definition.clone(), course: group.course.clone(), lines })
    }
}

async fn manage(coordinator: Arc<Coordinator>, name: Label) -> ! {
    let (desk, mut changes, mut backoff) =
        (coordinator.desks.of(&name), coordinator.cluster.clone(), Backoff::up_to(Duration::from_secs(1)));
    desk.activity.send_replace(Activity::default());
    loop {
        let cluster = changes.borrow_and_update().clone();
        let situation = Situation::of(&cluster, &name);
        let work = async {
            let Some(situation) = &situation else {
                desk.activity.send_replace(Activity::default());
                return std::future::pending().await;
            };
            // A node that has not heard of a start would still answer with the failure before it.
            while !coordinator.has_told(&cluster, cluster.version) {
                tokio::time::sleep(POLL).await;
            }
            let trouble = attempt(&coordinator, &desk, &name, cluster.groups[&name].clone(), situation).await.err();
            desk.activity.send_modify(|activity| {
                if let Some(fault) = trouble.as_ref().filter(|_| trouble != activity.trouble) {
                    tracing::debug!(%fault, "the group is interrupted, and will be retried");
                }
                *activity = Activity { trouble: trouble.clone(), ..Activity::default() };
            });
            if trouble.is_some() {
                backoff.pause().await;
            }
        };
        tokio::select! {
            () = work => {}
            true = async { changes.wait_for(|now| Situation::of(now, &name) != situation).await.is_ok() } => {
                desk.activity.send_modify(|activity| activity.importing = None);
            }
        }
    }
}

async fn attempt(
    coordinator: &Arc<Coordinator>,
    desk: &Desk,
    name: &str,
    group: Group,
    situation: &Situation,
) -> Result<()> {
    let ((answers, mut inbox), mut conversations, mut lines) =
        (mpsc::unbounded_channel(), JoinSet::new(), BTreeMap::new());
    for (peer, line) in &situation.lines {
        let (asks, asked) = mpsc::unbounded_channel();
        lines.insert(peer, asks);
        conversations.spawn(converse(coordinator.clone(), peer.clone(), line.clone(), asked, answers.clone()));
    }
    let (began, mut manager, mut opened) = (Instant::now(), Manager::new(group), None);
    loop {
        let wanted = desk.wanted();
        manager.review(began.elapsed(), wanted);
        show(desk, &manager);
        let actions = std::mem::take(&mut manager.actions);
        if actions.is_empty() {
            let alarm = manager.alarm();
            tokio::select! {
                Some((peer, answer)) = inbox.recv() => manager.hear(&peer, answer, began.elapsed()),
                () = desk.requested.notified() => {}
                () = tokio::time::sleep_until(began + alarm.unwrap_or_default()), if alarm.is_some() => {}
            }
        }
        for action in actions {
            match action {
                Action::Ask(peer, ask) => drop(lines[&peer].send(ask)),
                Action::Propose(round, decision) => {
                    let commits = matches!(decision, Decision::Commit { .. });
                    let outcome = propose(coordinator, &situation.id, round, decision).await;
                    if let Some(round) = opened.take().filter(|_| commits && outcome.is_ok()) {
                        OpenRound::commit(round);
                    }
                    manager.decided(outcome)
                }
                Action::Opened => {
                    opened = Some(OpenRound { group: name, began: Instant::now(), outcome: "aborted" });
                    desk.opened(wanted)
                }
                Action::Served => desk.served(),
                Action::End(outcome) => return outcome,
            }
        }
    }
}

/// Counts a round, however its attempt ends.
struct OpenRound<'a> {
    group: &'a str,
    began: Instant,
    outcome: &'static str,
}

impl OpenRound<'_> {
    fn commit(mut self) {
        self.outcome = "committed";
        ROUND_SECONDS.observe(&[("group", self.group)], self.began.elapsed().as_secs_f64());
    }
}

impl Drop for OpenRound<'_> {
    fn drop(&mut self) {
        ROUNDS.count(&[("group", self.group), ("outcome", self.outcome)]);
    }
}

async fn propose(coordinator: &Coordinator, group: &str, round: u64, decision: Decision) -> Result<()> {
    let commits = matches!(decision, Decision::Commit { .. });
    if commits {
        failpoint::pass("deciding").await;
    }
    coordinator.propose(None, Operation::Decide { group: group.into(), round, decision }).await?;
    if commits {
        failpoint::pass("decided").await;
    }
    Ok(())
}

async fn converse(
    coordinator: Arc<Coordinator>,
    peer: Peer,
    (node, links): Line,
    mut asks: mpsc::UnboundedReceiver<Ask>,
    answers: mpsc::UnboundedSender<(Peer, Result<Answer>)>,
) {
    let talk = async {
        let request = ToNode::<()>::Converse { links: links.into_iter().map(|(id, _)| id).collect() };
        let Stream { mut outgoing, mut incoming } = coordinator.member.endpoint().open(&node?, &request).await?;
        let tell = async {
            // If the peer no longer listens, it has said why.
            while let Some(ask) = asks.recv().await
                && outgoing.send(&ask).await.is_ok()
            {}
            std::future::pending().await
        };
        let hear = async {
            loop {
                let _ = answers.send((peer.clone(), Ok(incoming.receive().await?)));
            }
        };
        tokio::select! {
            outcome = hear => outcome,
            never = tell => never,
        }
    };
    let Err::<!, Fault>(fault) = talk.await;
    let _ = answers.send((peer, Err(fault)));
}

fn show(desk: &Desk, manager: &Manager) {
    let what = match manager.phase {
        Phase::Settling => "its target to end the last round",
        Phase::Readying => "its first copy, or its lease on the target",
        _ if !manager.awaited.is_empty() => "a prepared transaction on its source to end",
        Phase::Listing | Phase::Opening | Phase::Closing | Phase::Polling => "its source to answer",
        Phase::Tail | Phase::Head | Phase::Fates => "its changes to be received",
        _ => "its target to import",
    };
    let member = manager.awaited.first().map(|branch| &branch.link).or(manager.unanswered.first().map(Peer::member));
    desk.activity.send_modify(|activity| {
        let since = activity
            .held
            .as_ref()
            .filter(|(_, before, _)| *before == what)
            .map_or_else(Instant::now, |(.., since)| *since);
        activity.held = member.map(|member| (member.clone(), what, since));
        activity.held_by_site = manager.awaited.is_empty() && matches!(manager.unanswered.first(), Some(Peer::Site(_)));
        activity.awaited.clone_from(&manager.awaited);
        activity.importing = manager.importing();
        activity.trouble.take_if(|_| matches!(manager.phase, Phase::Idle | Phase::Resting { .. } | Phase::Committing));
    });
}
