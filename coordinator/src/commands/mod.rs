//! What the leader does for each command.
//!
//! A command's steps may all be repeated, and its id is stored with the operation that completes it. So a new leader
//! that is sent the same command finishes what is left, and does nothing twice.

mod undo;

use std::time::Duration;

use syncline_common::control::{Command, Lifting, Order};
use syncline_common::definition::Label;
use syncline_common::identity::Role;
use syncline_common::pg::quote;
use syncline_common::round::Course;
use syncline_common::supply::ToAgent;
use syncline_common::{Fault, Result, Side, lock};
use tokio::time::Instant;

use crate::Coordinator;
use crate::cluster::{Cluster, Operation, Steering, role_for};
use crate::placement::may_serve;

pub const POLL: Duration = Duration::from_millis(10);
/// How long a passing fault may hold a command up, before the operator is told of it.
pub const PATIENCE: Duration = Duration::from_secs(15);

impl Coordinator {
    pub(crate) async fn command(&self, id: u64, command: Command) -> Result<()> {
        let one = std::slice::from_ref;
        match &command {
            Command::Start { links } => {
                self.command_links(
                    id,
                    links,
                    |group| async move { self.steer(None, &group, Steering::Start).await },
                    |_| async { Ok(Order::Start) },
                )
                .await
            }
            Command::Stop { links, manner } => {
                let stop_group = |group| async move { self.stop_group(None, &group, *manner).await };
                self.command_links(id, links, stop_group, |name| async move { self.stop(&name, *manner).await }).await
            }
            Command::Group { group, command } => self.group_command(id, group, *command).await,
            Command::Pause { link, at_event } => {
                self.confirmed().await?.refuse_members(one(link))?;
                self.order(id, one(link), |_| self.while_running(link, Order::Pause { at_event: *at_event })).await
            }
            Command::Resume { link, method } => {
                self.confirmed().await?.refuse_members(one(link))?;
                self.order(id, one(link), |_| self.while_running(link, Order::Resume(*method))).await
            }
            Command::Resolve { link, keep } => {
                self.order(id, one(link), |_| self.resolve(link, *keep)).await?;
                match self.cluster().group_of(link) {
                    Some((name, group)) if group.course != Course::Stopped => {
                        self.steer(None, name, Steering::Start).await
                    }
                    _ => Ok(()),
                }
            }
            Command::Event { link, code } => {
                self.ask(link, Side::Source, ToAgent::Raise { code: *code, command: id }).await
            }
            Command::Apply(definitions) => self.change(id, async { Ok(Operation::Apply(definitions.clone())) }).await,
            Command::Initialize { links, force } => {
                let renew = async {
                    let named = self.cluster().named(links)?;
                    self.check_initial_start(links, *force).await?;
                    self.undo(id, &named, |_| false).await.map(|_| Operation::Renew { links: named })
                };
                self.change(id, renew).await
            }
            Command::Reverse { link, name, definition } => {
                let reverse =
                    Operation::Reverse { link: link.clone(), name: name.clone(), definition: definition.clone() };
                self.change(id, async { Ok(reverse) }).await
            }
            Command::Unseal { link } => self.undo_side(link, Side::Source, Lifting::Seal).await,
            Command::CutOver { link, at } => self.change(id, self.cut_over(link, *at)).await,
            Command::Drain { node, draining } => {
                let checked = || if *draining { self.check_drain(&self.cluster(), node) } else { Ok(()) };
                self.change(id, async {
                    checked().map(|()| Operation::Drain { node: node.clone(), draining: *draining })
                })
                .await?;
                self.until_drained(node).await
            }
            Command::Remove { member } => {
                self.change(id, async {
                    self.check_removal(&self.cluster(), member).map(|()| Operation::Remove { member: member.clone() })
                })
                .await?;
                while self.raft.voter_ids().any(|voter| self.cluster().revoked.contains(&voter)) {
                    self.confirmed().await?;
                    tokio::time::sleep(POLL).await;
                }
                Ok(())
            }
        }
    }

    /// Gives the named links an order. With no name, each group is commanded as a whole, and each other link by itself.
    async fn command_links<G: Future<Output = Result<()>>, L: Future<Output = Result<Order>>>(
        &self,
        id: u64,
        names: &[Label],
        to_group: impl Fn(Label) -> G,
        to_link: impl Fn(Label) -> L,
    ) -> Result<()> {
        let cluster = self.confirmed().await?;
        cluster.refuse_members(names)?;
        let groups =
            cluster.groups.iter().filter(|(_, group)| names.is_empty() && group.binds() && !cluster.is_done(id));
        let outcomes =
            futures_util::future::join_all(groups.map(|(name, _)| to_group(name.clone())).collect::<Vec<_>>()).await;
        // One group that cannot take its order does not keep the others from theirs.
        let refusal = outcomes.into_iter().filter_map(Result::err).max_by_key(Fault::passes);
        let mut alone = cluster.named(names)?;
        alone.retain(|name| {
            cluster.group_of(name).is_none() && (names.contains(name) || cluster.in_service(name).is_ok())
        });
        if !alone.is_empty() && !refusal.as_ref().is_some_and(Fault::passes) {
            self.order(id, &alone, to_link).await?;
        }
        refusal.map_or(Ok(()), Err)
    }

    /// Prepares and stores a command's operation, unless that has been done, and waits until the nodes know of it.
    pub(crate) async fn change(&self, id: u64, prepare: impl Future<Output = Result<Operation>>) -> Result<()> {
        if !self.confirmed().await?.is_done(id) {
            self.propose(Some(id), prepare.await?).await?;
        }
        let version = self.cluster().version;
        while !self.has_told(&*self.confirmed().await?, version) {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    pub(crate) fn has_told(&self, cluster: &Cluster, version: u64) -> bool {
        lock(&self.hearing).all_have(cluster, version)
    }

    async fn until_drained(&self, node: &Label) -> Result<()> {
        let (mut left, mut moved) = (usize::MAX, Instant::now());
        loop {
            let cluster = self.confirmed().await?;
            let member = cluster.member(node)?;
            let on_it =
                cluster.links.iter().filter(|(_, link)| [link.agent.node, link.worker.node].contains(&Some(member.id)));
            let names: Vec<&Label> = on_it.map(|(name, _)| name).collect();
            if names.is_empty() || !member.draining {
                return Ok(());
            } else if names.len() < left {
                (left, moved) = (names.len(), Instant::now());
            } else if moved.elapsed() > PATIENCE {
                let names = quote::join(names, ", ");
                return Err(Fault::Refused(format!(
                    "{node} is draining, but its queue is still needed by {names}: each leaves once its import has caught up"
                )));
            }
            tokio::time::sleep(10 * POLL).await;
        }
    }

    fn check_drain(&self, cluster: &Cluster, node: &Label) -> Result<()> {
        let (id, up) = (cluster.member(node)?.id, lock(&self.hearing).liveness(cluster).up);
        for (name, link, side) in
            cluster.links.iter().flat_map(|(name, link)| [Side::Source, Side::Target].map(|side| (name, link, side)))
        {
            let mut others = cluster.members.iter().filter(|(_, other)| other.id != id && up.contains(&other.id));
            if link.seat(side).node == Some(id)
                && !others.any(|(node, other)| {
                    cluster
                        .companions(name, side)
                        .iter()
                        .all(|one| may_serve(&cluster.links[one].definition, side, node, other))
                })
            {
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
}
