//! Commands that become orders to a link's worker, and when each is in force.

use std::time::Duration;

use syncline_common::conflict::{Conflicts, Keep};
use syncline_common::control::{Manner, Order, Stop, When};
use syncline_common::definition::{CopyRule, Label};
use syncline_common::report::{LinkState, LinkStatus};
use syncline_common::supply::{ToAgent, ToWorker};
use syncline_common::{Fault, Position, Result, Side};
use tokio::time::Instant;

use crate::Coordinator;
use crate::cluster::Operation;
use crate::commands::{PATIENCE, POLL};

impl Coordinator {
    async fn link_status(&self, name: &Label) -> Result<LinkStatus> {
        self.confirmed().await?.in_service(name)?;
        self.status().await.links.into_iter().find(|link| link.name == *name).ok_or(Fault::NotLeader)
    }

    /// Gives each link its order in one operation, and waits until all are in force.
    pub(crate) async fn order<F: Future<Output = Result<Order>>>(
        &self,
        command: u64,
        names: &[Label],
        order: impl Fn(Label) -> F,
    ) -> Result<()> {
        let cluster = self.confirmed().await?;
        let (names, mut refusal) = (cluster.named(names)?, None);
        if !cluster.is_done(command) {
            let orders = futures_util::future::join_all(names.iter().cloned().map(order).collect::<Vec<_>>()).await;
            // One link that cannot take its order does not keep the others from theirs.
            let taken = |(name, order): (&Label, Result<Order>)| {
                order.map(|order| (name.clone(), order)).map_err(|fault| refusal = Some(fault)).ok()
            };
            let orders: Vec<_> = names.iter().zip(orders).filter_map(taken).collect();
            if let Some(fault) = refusal.take_if(|fault| fault.passes() || orders.is_empty()) {
                return Err(fault);
            }
            self.propose(Some(command), Operation::Order(orders)).await?;
        }
        self.until_obeyed(&names).await.and(refusal.map_or(Ok(()), Err))
    }

    async fn until_obeyed(&self, names: &[Label]) -> Result<()> {
        let (given, mut troubled) = (self.cluster(), None);
        loop {
            let cluster = self.confirmed().await?;
            let (reports, down) =
                (self.reports(&cluster).await, syncline_common::lock(&self.hearing).liveness(&cluster).down);
            let (mut waiting, mut trouble) = (false, None);
            for (name, link) in cluster.links.iter().filter(|(name, link)| names.contains(name) && !link.retiring) {
                let Some((number, order)) = given.links.get(name).and_then(|then| then.orders.last()) else { continue };
                let (status, worker) = (reports.status(&cluster, name, link), reports.import(link));
                let drains = matches!(order, Order::Stop(Stop::Drained(position)) if *position > Position::default())
                    && !link.running;
                // Whichever worker takes the link up next obeys the order before it imports anything.
                let absent = link.worker.node.is_none_or(|node| down.contains(&node));
                let done = match worker {
                    _ if status.state == LinkState::Stopped
                        && worker.is_some_and(|worker| worker.detail.obeyed >= *number) =>
                    {
                        true
                    }
                    None => absent && !drains,
                    Some(worker)
                        if drains
                            && status.state == LinkState::Failed
                            && (worker.failed || worker.detail.obeyed >= *number) =>
                    {
                        return Err(cannot_drain(name, &status.error.unwrap_or_default()));
                    }
                    Some(worker) if worker.failed => self.has_told(&cluster, given.version),
                    Some(worker) => {
                        worker.detail.obeyed >= *number && (link.running || worker.detail.state == LinkState::Stopped)
                    }
                };
                waiting |= !done;
                trouble = trouble.or(status.error.filter(|_| !done).map(|error| (name, error)));
            }
            if !waiting && self.has_told(&cluster, given.version) {
                return Ok(());
            }
            troubled = trouble.as_ref().and(troubled.or(Some(Instant::now())));
            if let Some((name, error)) = trouble.filter(|_| troubled.is_some_and(|since| since.elapsed() > PATIENCE)) {
                return Err(cannot_drain(name, &error));
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub(crate) async fn stop(&self, name: &Label, manner: Manner) -> Result<Order> {
        Ok(Order::Stop(match manner.when {
            When::Drained => Stop::Drained(self.drain_point(name, manner.reception).await?),
            When::Event => Stop::Event,
            When::Immediate => Stop::Immediate,
            When::Force => Stop::Force,
        }))
    }

    /// Where a plain stop ends. Import that is not running stays where it is.
    async fn drain_point(&self, name: &Label, reception: Option<Duration>) -> Result<Position> {
        let status = self.link_status(name).await?;
        let may_restart =
            self.cluster().links.get(name).is_some_and(|link| link.definition.import.has_restart_events());
        let halted = matches!(status.state, LinkState::Stopped | LinkState::Failed)
            || (status.state == LinkState::Paused && !may_restart);
        let exports = self.cluster().links.get(name).is_some_and(|link| link.definition.target.is_files());
        if status.worker.is_none() || halted || exports {
            return Ok(Position::default());
        }
        let mark = self.ask::<_, Position>(name, Side::Source, ToAgent::Mark);
        let Some(reception) = reception else {
            return match tokio::time::timeout(PATIENCE, mark).await {
                Ok(Err(fault)) if fault == Fault::NotLeader => Err(fault),
                Ok(outcome) => outcome.map_err(|fault| cannot_drain(name, &fault.to_string())),
                Err(_) => Err(cannot_drain(
                    name,
                    &self.link_status(name).await?.error.unwrap_or("its source does not answer".into()),
                )),
            };
        };
        let received = async {
            let Ok(position) = mark.await else { return std::future::pending().await };
            while self.link_status(name).await?.write_position < Some(position) {
                tokio::time::sleep(POLL).await;
            }
            Ok(position)
        };
        match tokio::time::timeout(reception, received).await {
            Ok(outcome) => outcome,
            Err(_) => Ok(self.link_status(name).await?.write_position.unwrap_or_default()),
        }
    }

    /// An order that only a link which is not stopped can take.
    pub(crate) async fn while_running(&self, name: &Label, order: Order) -> Result<Order> {
        if self.link_status(name).await?.state == LinkState::Stopped {
            return Err(Fault::Refused(format!("link {name} is stopped: run `syncline start {name}`")));
        }
        Ok(order)
    }

    pub(crate) async fn resolve(&self, name: &Label, keep: Keep) -> Result<Order> {
        let conflicts: Conflicts = self.ask(name, Side::Target, ToWorker::Conflicts).await?;
        match conflicts.waiting.first() {
            None => Err(Fault::Refused(format!("no conflict has stopped link {name}"))),
            Some(conflict) if keep == Keep::Source && !conflict.is_about_a_row() => Err(Fault::Refused(format!(
                "the target cannot take {conflict}: mend it and run `syncline start {name}`, or skip the change with --keep target"
            ))),
            Some(conflict) => Ok(Order::Resolve(conflict.change, keep)),
        }
    }

    /// Initializing discards what a link has read, so it is refused where that is more than the operator may think.
    pub(crate) async fn check_initial_start(&self, names: &[Label], force: bool) -> Result<()> {
        let cluster = self.cluster();
        let reports = self.reports(&cluster).await;
        let whole = |link: &&Label| {
            cluster
                .group_of(link)
                .is_some_and(|(_, group)| group.definition.links.iter().all(|member| names.contains(member)))
        };
        cluster.refuse_members(&names.iter().filter(|link| !whole(link)).cloned().collect::<Vec<_>>())?;
        for (name, stored) in cluster.links.iter().filter(|(name, _)| names.is_empty() || names.contains(name)) {
            let state = reports.status(&cluster, name, stored).state;
            // The link's whole lag would count log that has not been read.
            let queued_seconds = reports.extraction(stored).and_then(|agent| agent.detail.lag_seconds);
            cluster.in_service(name)?;
            let refusal = if stored.definition.copy == CopyRule::Append {
                format!(
                    "appends, so another copy would double its rows: run `syncline drop {name}`, delete its rows on the target, and define it again"
                )
            } else if stored.retiring || !stored.established {
                continue;
            } else if names.is_empty() && !matches!(state, LinkState::Stopped | LinkState::Failed) {
                "is not stopped: stop every link first, or name those to initialize".into()
            } else if !force && queued_seconds.is_none_or(|lag| lag > 0.0) {
                "may hold changes that are not imported: import them first, or discard them with --force (hdsstart -f)"
                    .into()
            } else {
                continue;
            };
            return Err(Fault::Refused(format!("link {name} {refusal}")));
        }
        Ok(())
    }
}

fn cannot_drain(name: &Label, cause: &str) -> Fault {
    Fault::Refused(format!(
        "link {name} has not stopped as asked: {cause}\n  `syncline stop {name} --when immediate` stops it where it is"
    ))
}
