//! A coordinator's metrics: its part in Raft and, while it leads, the cluster's status.

use std::time::Duration;

use futures_util::future::BoxFuture;
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant, ServerState};
use syncline_common::definition::Label;
use syncline_common::monitor::catalog::*;
use syncline_common::monitor::{Monitored, Sheet};
use syncline_common::report::{GroupState, GroupStatus, LinkState, LinkStatus};

use crate::cluster::Cluster;
use crate::{Coordinator, QUORUM_PATIENCE};

impl Monitored for Coordinator {
    fn measure<'a>(&'a self, sheet: &'a Sheet) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            use ServerState::{Candidate, Follower, Leader, Learner};
            let raft = self.raft.metrics().borrow_watched().clone();
            self.member.measure(sheet);
            sheet.set(&RAFT_TERM, &[], raft.current_term);
            sheet.set(&RAFT_APPLIED, &[], raft.last_applied.map(|entry| entry.index));
            sheet.set(&RAFT_VOTERS, &[], self.raft.voter_ids().count() as u64);
            let status = if raft.state == Leader { Some(self.status().await) } else { None };
            let status = status.filter(|status| status.leader.is_some());
            // One that has been cut off still takes itself for the leader.
            let state = if raft.state == Leader && status.is_none() { Candidate } else { raft.state };
            sheet.set_state(&RAFT_STATE, &[], &[Leader, Follower, Candidate, Learner], state);
            let Some(status) = status else { return };
            for node in &status.nodes {
                sheet.set(&NODE_UP, &[("node", &node.name), ("role", node.role.word())], node.up);
            }
            let cluster = self.cluster();
            status.links.iter().for_each(|link| measure_link(link, &cluster, sheet));
            status.groups.iter().for_each(|group| measure_group(group, sheet));
        })
    }

    fn obstacle(&self) -> Option<&'static str> {
        let raft = self.raft.metrics().borrow_watched().clone();
        let heard = if raft.state.is_leader() { raft.last_quorum_acked } else { raft.last_leader_contact };
        heard.is_none_or(|at| at.elapsed() > QUORUM_PATIENCE).then_some("no coordinator leads")
    }
}

fn measure_link(link: &LinkStatus, cluster: &Cluster, sheet: &Sheet) {
    use LinkState::{Copying, Failed, Importing, Paused, Starting, Stopped};
    let labels = [("link", &*link.name)];
    sheet.set_state(&LINK_STATE, &labels, &[Starting, Copying, Importing, Paused, Stopped, Failed], link.state);
    sheet.set(&LINK_ERROR, &labels, link.error.is_some());
    sheet.set(&LAG_SECONDS, &labels, link.lag_seconds);
    sheet.set(&LAG_BYTES, &labels, link.lag_bytes);
    sheet.set(&PLANNED_LAG, &labels, planned_lag(cluster, &link.name).map(|lag| lag.as_secs_f64()));
    for (stage, seconds) in link.stage_lag_seconds.iter().flat_map(|shares| shares.each()) {
        sheet.set(&STAGE_SECONDS, &[labels[0], ("stage", stage.word())], seconds);
    }
    for (stage, bytes) in link.stage_lag_bytes.each() {
        sheet.set(&STAGE_BYTES, &[labels[0], ("stage", stage.word())], bytes);
    }
}

/// None for a link that moves only on request, so that no lag is too much.
fn planned_lag(cluster: &Cluster, name: &Label) -> Option<Duration> {
    let link = &cluster.links.get(name)?.definition;
    let group = cluster.group_of(name).map_or(Some(Duration::ZERO), |(_, group)| group.definition.sync_interval.0);
    let waits = [link.import.delay, link.import.send_interval].into_iter().flatten();
    let carried = link.source.is_files() || link.target.is_files();
    group.filter(|_| !carried).map(|interval| waits.fold(interval, Duration::saturating_add))
}

fn measure_group(group: &GroupStatus, sheet: &Sheet) {
    use GroupState::{Disabled, Failed, Paused, Running, Settling, Stopped};
    let labels = [("group", &*group.name)];
    sheet.set_state(&GROUP_STATE, &labels, &[Running, Settling, Paused, Stopped, Failed, Disabled], group.state);
    sheet.set(&SYNC_POINT, &labels, group.sync_point);
    sheet.set(&IN_DOUBT, &labels, group.in_doubt.len() as u64);
    sheet.set(&UNMATCHED, &labels, group.unmatched_branches);
}
