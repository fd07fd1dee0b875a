//! Asking a link's nodes, wherever the link is placed, and waiting for it to catch up.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;
use syncline_common::backoff::Backoff;
use syncline_common::control::ToNode;
use syncline_common::definition::Label;
use syncline_common::supply::{ToAgent, ToWorker};
use syncline_common::transport::Contact;
use syncline_common::{Fault, Position, Result, Side};

use crate::Coordinator;
use crate::cluster::{Cluster, role_for};
use crate::commands::PATIENCE;

/// A link's id, its agent and its worker.
type Situation = (String, Option<Contact>, Option<Contact>);

impl Coordinator {
    /// Tries until `attempt` meets no fault that passes, starting again whenever the link moves.
    async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        name: &Label,
        attempt: impl Fn(Situation) -> F,
    ) -> Result<T> {
        let (mut backoff, mut changes) = (Backoff::up_to(Duration::from_millis(500)), self.cluster.clone());
        let situation = |cluster: &Cluster| {
            let link = cluster.links.get(name).filter(|link| !link.retiring)?;
            Some((link.id.clone(), cluster.contact(link.agent.node), cluster.contact(link.worker.node)))
        };
        loop {
            let gone = || Fault::Refused(format!("link {name} is being dropped or initialized"));
            let now = situation(&changes.borrow_and_update()).ok_or_else(gone)?;
            tokio::select! {
                outcome = attempt(now.clone()) => match outcome {
                    Err(fault) if fault.passes() => backoff.pause().await,
                    outcome => return outcome.map_err(|fault| fault.in_link(name)),
                },
                _ = async { changes.wait_for(|cluster| situation(cluster).as_ref() != Some(&now)).await.is_ok() } => {}
                () = self.deposed() => return Err(Fault::NotLeader),
            }
        }
    }

    /// Asks one of a link's nodes.
    pub(crate) async fn ask<R: Serialize + Clone + Sync + Send, T: DeserializeOwned>(
        &self,
        name: &Label,
        side: Side,
        request: R,
    ) -> Result<T> {
        self.confirmed().await?.in_service(name)?;
        let (began, request) = (tokio::time::Instant::now(), &request);
        self.persist(name, |(link, agent, worker)| async move {
            let outcome = match if side == Side::Source { agent } else { worker } {
                Some(node) => {
                    self.member.endpoint().call(&node, &ToNode::Link { link, request: request.clone() }).await
                }
                None => Err(Fault::Restart(format!("it has no {}", role_for(side)))),
            };
            outcome.map_err(|fault| {
                if fault.passes() && began.elapsed() > PATIENCE { Fault::Refused(fault.to_string()) } else { fault }
            })
        })
        .await
    }

    pub(crate) async fn wait(&self, names: &[Label]) -> Result<()> {
        let cluster = self.confirmed().await?;
        if cluster.links.is_empty() {
            return Err(Fault::Restart("the cluster has no link yet".into()));
        }
        let mut links = cluster.named(names)?;
        let groups: BTreeSet<&Label> = links.iter().filter_map(|name| Some(cluster.group_of(name)?.0)).collect();
        // What a target at another site shows is not known here.
        links.retain(|name| cluster.group_of(name).is_none() && !cluster.links[name].definition.target.is_files());
        let judge = |shown: bool, what: &str, name: &Label, option: &str| match shown || names.is_empty() {
            true => Ok(()),
            false => Err(Fault::Refused(format!("{what} {name} is stopped: run `syncline start {option}{name}`"))),
        };
        let link = async |name: &Label| {
            let link = if names.is_empty() { &cluster.links[name] } else { cluster.in_service(name)? };
            let shown =
                link.running && !link.retiring && self.persist(name, |situation| self.pass_mark(situation)).await?;
            judge(shown, "link", name, "")
        };
        let group = async |name: &Label| judge(self.wait_for_group(name).await?, "group", name, "--group ");
        let (links, groups) =
            (links.iter().map(link).collect::<Vec<_>>(), groups.into_iter().map(group).collect::<Vec<_>>());
        tokio::try_join!(try_join_all(links), try_join_all(groups)).map(drop)
    }

    /// Waits until the link's target shows all that its source has committed. Returns false if the link stops first.
    /// Both nodes are listened to throughout, so that the failure of either is heard at once.
    async fn pass_mark(&self, situation: Situation) -> Result<bool> {
        let ((link, Some(agent), Some(worker)), endpoint) = (situation, self.member.endpoint()) else {
            return std::future::pending().await;
        };
        let mut worker = endpoint.open(&worker, &ToNode::Link { link: link.clone(), request: ToWorker::Await }).await?;
        let mark = async {
            let mut agent = endpoint.open(&agent, &ToNode::Link { link, request: ToAgent::Mark }).await?;
            worker.outgoing.send(&agent.incoming.receive::<Position>().await?).await.ok();
            agent.incoming.receive().await
        };
        tokio::select! {
            outcome = worker.incoming.receive() => outcome,
            outcome = mark => outcome,
        }
    }
}
