//! What the leader does for each command to a group.

use syncline_common::control::{GroupCommand, Manner, Order, When};
use syncline_common::definition::Label;
use syncline_common::round::Course;
use syncline_common::{Fault, Result};
use tokio::time::Instant;

use super::manager::Want;
use crate::Coordinator;
use crate::cluster::{Cluster, Operation, Steering};
use crate::commands::{PATIENCE, POLL};

/// A branch that stays in doubt for this long is where a stop finds the end of the queue.
const DOUBT_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

impl Cluster {
    /// Refuses a command that names members of a group, which start, stop and pause only together.
    pub fn refuse_members(&self, links: &[Label]) -> Result<()> {
        links.iter().find_map(|link| Some((link, self.group_of(link)?.0))).map_or(Ok(()), |(link, group)| {
            Err(Fault::Refused(format!(
                "link {link} is a member of synchronous group {group}, and takes this command only with it (KFRB03304-E): use --group {group}"
            )))
        })
    }

    /// Why a group makes no sync points, if it makes none.
    fn halt(&self, name: &Label) -> Option<Fault> {
        let refused = |state: &str, remedy: &str| {
            Some(Fault::Refused(format!("group {name} is {state}: run `syncline {remedy} --group {name}`")))
        };
        match self.group(name).map(|group| (group.binds(), &group.course)) {
            Err(fault) => Some(fault),
            Ok((false, _)) => refused("disabled", "start --init"),
            Ok((_, Course::Running)) => None,
            Ok((_, Course::Paused)) => refused("paused", "resume"),
            Ok((_, Course::Stopped)) => refused("stopped", "start"),
            Ok((_, Course::Failed { member, fault })) => Some(fault.clone().in_link(member).in_group(name)),
        }
    }
}

impl Coordinator {
    pub(crate) async fn group_command(&self, id: u64, name: &Label, command: GroupCommand) -> Result<()> {
        let cluster = self.confirmed().await?;
        if cluster.is_done(id) {
            return self.until_settled(name).await;
        }
        let (group, steer) = (cluster.group(name)?, |steering| self.steer(Some(id), name, steering));
        let members = &group.definition.links;
        match command {
            GroupCommand::Sync => {
                self.drain(name, Manner::of(When::Drained), |cause| {
                    format!("group {name} cannot make a sync point: {cause}")
                })
                .await
            }
            GroupCommand::Disable => steer(Steering::Disable).await,
            GroupCommand::Drop => {
                let go_on = group.binds() && group.course != Course::Stopped;
                self.stop_group(None, name, Manner::of(When::Immediate)).await?;
                steer(Steering::Forget { go_on }).await
            }
            GroupCommand::Start if !group.binds() => self.order(id, members, |_| async { Ok(Order::Start) }).await,
            GroupCommand::Stop(manner) if !group.binds() => {
                self.order(id, members, |link| async move { self.stop(&link, manner).await }).await
            }
            GroupCommand::Pause | GroupCommand::Resume if !group.binds() => {
                let order = if matches!(command, GroupCommand::Pause) {
                    Order::Pause { at_event: false }
                } else {
                    Order::Resume(None)
                };
                self.order(id, members, |link| async move { self.while_running(&link, order).await }).await
            }
            GroupCommand::Start if matches!(group.course, Course::Running | Course::Paused) => {
                let hint = if group.runs() {
                    String::new()
                } else {
                    format!(", and paused: run `syncline resume --group {name}`")
                };
                Err(Fault::Refused(format!("the manager of group {name} is already running (KFRB00161-E){hint}")))
            }
            GroupCommand::Start => steer(Steering::Start).await,
            GroupCommand::Stop(manner) => self.stop_group(Some(id), name, manner).await,
            GroupCommand::Pause => {
                self.finish_round(name).await?;
                steer(Steering::Pause).await
            }
            GroupCommand::Resume => steer(Steering::Resume).await,
        }
    }

    /// Stores a command, and waits until it is in force.
    pub(crate) async fn steer(&self, id: Option<u64>, name: &Label, steering: Steering) -> Result<()> {
        self.propose(id, Operation::Steer { group: name.clone(), steering }).await?;
        self.until_settled(name).await
    }

    async fn until_settled(&self, name: &Label) -> Result<()> {
        let (version, began) = (self.cluster().version, Instant::now());
        loop {
            let cluster = self.confirmed().await?;
            if self.has_told(&cluster, version)
                && cluster.groups.get(name).is_none_or(|group| group.runs() || group.settled)
            {
                return Ok(());
            } else if began.elapsed() > PATIENCE {
                let cause = self.setback(name).unwrap_or_default();
                return Err(Fault::Refused(format!(
                    "group {name} has its order, but a target may still hold its last round prepared: {cause}\n  that ends by itself once every target is reached"
                )));
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// What keeps a group from going on, unless it is at work.
    fn setback(&self, name: &Label) -> Option<String> {
        let activity = self.desks.of(name).activity.borrow().clone();
        let doubt = activity
            .awaited
            .first()
            .map(|branch| format!("prepared transaction {:?} of link {} is in doubt", branch.id, branch.link));
        activity.trouble.map(|fault| fault.to_string()).or(doubt)
    }

    /// Waits for a round that opens after this call, for as long as the group runs or its course is one that it `outlasts`.
    async fn request(&self, name: &Label, want: Want, outlasts: impl Fn(&Course) -> bool) -> Result<()> {
        let (desk, mut changes) = (self.desks.of(name), self.cluster.clone());
        let halted = async {
            loop {
                let cluster = changes.borrow_and_update().clone();
                if let Some(fault) = cluster
                    .halt(name)
                    .filter(|_| !cluster.groups.get(name).is_some_and(|group| outlasts(&group.course)))
                {
                    return fault;
                } else if changes.changed().await.is_err() {
                    return Fault::NotLeader;
                }
            }
        };
        tokio::select! {
            biased;
            fault = halted => Err(fault),
            () = desk.request(want) => Ok(()),
            () = self.deposed() => Err(Fault::NotLeader),
        }
    }

    /// Waits until the targets show all that the sources have committed. Returns false if the group stops first.
    pub(crate) async fn wait_for_group(&self, name: &Label) -> Result<bool> {
        match self.request(name, Want::SyncPoint, |course| *course == Course::Paused).await {
            Err(Fault::Refused(_)) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Lets the round that is being imported reach its sync point.
    async fn finish_round(&self, name: &Label) -> Result<()> {
        let mut activity = self.desks.of(name).activity.subscribe();
        let round = activity.borrow().importing;
        tokio::select! {
            _ = async { activity.wait_for(|now| round.is_none() || now.importing != round).await.is_ok() } => Ok(()),
            () = self.deposed() => Err(Fault::NotLeader),
        }
    }

    pub(crate) async fn stop_group(&self, id: Option<u64>, name: &Label, manner: Manner) -> Result<()> {
        if self.cluster().halt(name).is_none() {
            if matches!(manner.when, When::Drained | When::Event) {
                let remedy = format!("`syncline stop --group {name} --when immediate` stops it at its last sync point");
                self.drain(name, manner, |cause| format!("group {name} has not stopped as asked: {cause}\n  {remedy}"))
                    .await?;
            }
            if manner.when != When::Force {
                self.finish_round(name).await?;
            }
        }
        self.steer(id, name, Steering::Stop).await
    }

    /// Waits for a round as a stop in this manner needs it. If something lasting is in its way, that is put as `refusal` says.
    async fn drain(&self, name: &Label, manner: Manner, refusal: impl Fn(&str) -> String) -> Result<()> {
        let want = if manner.syncs && manner.when == When::Drained { Want::SyncPoint } else { Want::Reception };
        let (began, desk) = (Instant::now(), self.desks.of(name));
        let give_up = async {
            let mut troubled = None;
            loop {
                tokio::time::sleep(20 * POLL).await;
                let activity = desk.activity.borrow().clone();
                let held = activity.held.as_ref().map(|(.., since)| since.elapsed()).unwrap_or_default();
                // A source or a target that is down holds a round up without ending it.
                let members = self.status().await.links.into_iter().filter(|link| link.group.as_ref() == Some(name));
                let setback = self.setback(name).or(members.filter_map(|link| link.error).next());
                troubled = setback.as_ref().and(troubled.or(Some(Instant::now())));
                let at_end = want == Want::Reception && !activity.awaited.is_empty() && held > DOUBT_PATIENCE;
                if at_end || manner.reception.is_some_and(|limit| began.elapsed() > limit) {
                    return Ok(());
                } else if let Some(cause) = setback
                    .filter(|_| manner.reception.is_none() && troubled.is_some_and(|since| since.elapsed() > PATIENCE))
                {
                    return Err(Fault::Refused(refusal(&cause)));
                }
            }
        };
        tokio::select! {
            outcome = self.request(name, want, |_| false) => outcome,
            outcome = give_up => outcome,
        }
    }
}
