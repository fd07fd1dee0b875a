//! What the leader does for each command.
//!
//! A command's steps may all be repeated, and its id is stored with the operation that completes it. So a new leader
//! that is sent the same command finishes what is left, and does nothing twice.

use std::time::Duration;

use futures_util::future::try_join_all;
use syncline_common::backoff::Backoff;
use syncline_common::control::{Command, ToNode};
use syncline_common::definition::{CopyRule, Label};
use syncline_common::identity::Role;
use syncline_common::report::LinkState;
use syncline_common::supply::{ToAgent, ToWorker};
use syncline_common::transport::Contact;
use syncline_common::{Fault, Position, Result, Side, lock};

use crate::Coordinator;
use crate::cluster::{Cluster, Link, Operation, role_for};
use crate::placement::eligible;

const POLL: Duration = Duration::from_millis(20);
/// How long a passing fault may keep a link from being undone, before the operator is told of it.
const UNDO_PATIENCE: Duration = Duration::from_secs(10);

impl Coordinator {
    pub(crate) async fn command(&self, id: u64, command: Command) -> Result<()> {
        let cluster = self.confirmed().await?;
        if !cluster.is_done(id) {
            let operation = self.prepare(&cluster, command.clone()).await?;
            self.propose(Some(id), operation).await?;
        }
        self.until_in_force(&command).await
    }

    /// Does what must come before a command's own operation.
    async fn prepare(&self, cluster: &Cluster, command: Command) -> Result<Operation> {
        Ok(match command {
            Command::Apply(definitions) => Operation::Apply(definitions),
            Command::Start { links } => Operation::Start { links },
            Command::Stop { links } => {
                let drain = async |name: &Label| match self.catch_up(name).await {
                    // A link that has failed can go no further, and is stopped where it is.
                    Err(Fault::InLink { .. }) => Ok(()),
                    outcome => outcome.map(drop),
                };
                try_join_all(cluster.named(&links)?.iter().map(drain)).await?;
                Operation::Stop { links }
            }
            Command::Initialize { links } => {
                let links = cluster.named(&links)?;
                if let Some(name) = links.iter().find(|name| cluster.links[name].definition.copy == CopyRule::Append) {
                    let remedy =
                        format!("run `syncline drop {name}`, delete its rows on the target, and define it again");
                    return Err(Fault::Refused(format!(
                        "link {name} appends, so another copy would double its rows: {remedy}"
                    )));
                }
                self.undo(&links, false).await?;
                Operation::Renew { links }
            }
            Command::Drop { link, force } => {
                self.undo(std::slice::from_ref(&link), force).await?;
                Operation::Forget { link }
            }
            Command::Drain { node, draining } => {
                if draining {
                    self.check_drain(cluster, &node)?;
                }
                Operation::Drain { node, draining }
            }
            Command::Remove { member } => {
                self.check_removal(cluster, &member)?;
                Operation::Remove { member }
            }
        })
    }

    async fn until_in_force(&self, command: &Command) -> Result<()> {
        let version = self.cluster().version;
        loop {
            let cluster = self.confirmed().await?;
            let told = lock(&self.hearing).all_have(&cluster, version);
            let in_force = match command {
                Command::Stop { links } if told => {
                    let status = self.status().await;
                    let mut named = status.links.iter().filter(|link| links.is_empty() || links.contains(&link.name));
                    named.all(|link| {
                        matches!(link.state, LinkState::Stopped | LinkState::Failed)
                            || cluster.links.get(&link.name).is_none_or(|link| link.running)
                    })
                }
                Command::Drain { node, draining: true } => {
                    cluster.member(node).is_ok_and(|one| !one.draining || cluster.load(one.id) == 0)
                }
                Command::Remove { .. } => told && self.raft.voter_ids().all(|voter| !cluster.revoked.contains(&voter)),
                _ => told,
            };
            if in_force {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn check_drain(&self, cluster: &Cluster, node: &Label) -> Result<()> {
        let (id, up) = (cluster.member(node)?.id, lock(&self.hearing).liveness(cluster).up);
        for (name, link, side) in
            cluster.links.iter().flat_map(|(name, link)| [Side::Source, Side::Target].map(|side| (name, link, side)))
        {
            let mut others = cluster.members.iter().filter(|(_, other)| other.id != id && up.contains(&other.id));
            if link.seat(side).node == Some(id) && !others.any(|(name, other)| eligible(link, side, name, other)) {
                return Err(Fault::Refused(format!(
                    "no other {} is up that may take link {name}: add one first",
                    role_for(side)
                )));
            }
        }
        Ok(())
    }

    fn check_removal(&self, cluster: &Cluster, name: &Label) -> Result<()> {
        let (member, up) = (cluster.member(name)?, lock(&self.hearing).liveness(cluster).up);
        let staying: Vec<_> = self.raft.voter_ids().filter(|voter| *voter != member.id).collect();
        let running = staying.iter().filter(|voter| up.contains(voter)).count();
        if member.role == Role::Coordinator && running * 2 <= staying.len() {
            return Err(Fault::Refused(format!(
                "without {name}, too few coordinators would be up: add one, or first remove a dead one"
            )));
        } else if up.contains(&member.id) && cluster.load(member.id) > 0 {
            return Err(Fault::Refused(format!(
                "{name} still serves links: stop it, or first run `syncline node drain {name}`"
            )));
        }
        Ok(())
    }

    pub(crate) async fn wait(&self, names: &[Label]) -> Result<()> {
        let cluster = self.confirmed().await?;
        if cluster.links.is_empty() {
            return Err(Fault::Restart("the cluster has no link yet".into()));
        }
        if let Some(name) =
            cluster.named(names)?.iter().find(|name| !names.is_empty() && !is_wanted(&cluster.links[name]))
        {
            return Err(Fault::Refused(format!("link {name} is stopped: run `syncline start {name}`")));
        }
        let caught_up = try_join_all(cluster.named(names)?.iter().map(|name| self.catch_up(name))).await?;
        if names.is_empty() || caught_up.iter().all(|done| *done) {
            Ok(())
        } else {
            Err(Fault::Refused("a link was stopped before it had caught up".into()))
        }
    }

    /// Waits until the link's target shows all that its source has committed. Returns false if the link is stopped.
    async fn catch_up(&self, name: &Label) -> Result<bool> {
        let mut backoff = Backoff::up_to(Duration::from_millis(500));
        loop {
            let mut changes = self.cluster.clone();
            let situation = |cluster: &Cluster| {
                let link = cluster.links.get(name).filter(|link| is_wanted(link))?;
                Some((link.id.clone(), cluster.contact(link.agent.node), cluster.contact(link.worker.node)))
            };
            let Some(now) = situation(&changes.borrow_and_update()) else { return Ok(false) };
            let attempt = async {
                match &now {
                    (id, Some(agent), Some(worker)) => self.pass_mark(id, agent, worker).await,
                    _ => std::future::pending().await,
                }
            };
            tokio::select! {
                outcome = attempt => match outcome {
                    Ok(()) => return Ok(true),
                    Err(fault) if fault.passes() => backoff.pause().await,
                    Err(fault) => return Err(fault.in_link(name)),
                },
                _ = async { drop(changes.wait_for(|cluster| situation(cluster).as_ref() != Some(&now)).await) } => {}
                () = self.deposed() => return Err(Fault::NotLeader),
            }
        }
    }

    /// Both nodes are listened to throughout, so that the failure of either is heard at once.
    async fn pass_mark(&self, link: &str, agent: &Contact, worker: &Contact) -> Result<()> {
        let endpoint = self.member.endpoint();
        let mut worker = endpoint.open(worker, &ToNode::Link { link: link.into(), request: ToWorker::Await }).await?;
        let mark = async {
            let mut agent = endpoint.open(agent, &ToNode::Link { link: link.into(), request: ToAgent::Mark }).await?;
            worker.outgoing.send(&agent.incoming.receive::<Position>().await?).await.ok();
            agent.incoming.receive().await
        };
        tokio::select! {
            outcome = worker.incoming.receive() => outcome,
            outcome = mark => outcome,
        }
    }

    /// Ends the links' work, and has their nodes remove what they made in the databases.
    async fn undo(&self, names: &[Label], force: bool) -> Result<()> {
        self.propose(None, Operation::Retire { links: names.into() }).await?;
        for (name, side) in names.iter().flat_map(|name| [(name, Side::Source), (name, Side::Target)]) {
            match self.undo_side(name, side).await {
                Err(fault) if force => tracing::warn!(link = %name, %fault, "the {side} is left as it is"),
                Err(fault) => {
                    let remedy =
                        format!("run the command again, or give that side up with `syncline drop {name} --force`");
                    return Err(Fault::Refused(format!("cannot undo link {name} on its {side}: {fault}\n  {remedy}")));
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    async fn undo_side(&self, name: &Label, side: Side) -> Result<()> {
        let (deadline, mut backoff) = (tokio::time::Instant::now() + UNDO_PATIENCE, Backoff::default());
        loop {
            let cluster = self.cluster();
            // A side that was never placed has made nothing.
            let Some(link) = cluster.links.get(name).filter(|link| link.seat(side).epoch > 0) else { return Ok(()) };
            let outcome = match cluster.contact(link.seat(side).node) {
                Some(node) => self.member.endpoint().call(&node, &ToNode::<()>::Undo { link: link.id.clone() }).await,
                None => Err(Fault::Restart(format!("it has no {}", role_for(side)))),
            };
            match outcome {
                Err(fault) if fault.passes() && tokio::time::Instant::now() < deadline => backoff.pause().await,
                outcome => return outcome,
            }
        }
    }
}

fn is_wanted(link: &Link) -> bool {
    link.running && !link.retiring
}
