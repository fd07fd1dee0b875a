//! Keeping Raft's membership equal to the cluster's coordinators. One that joins is a learner until it has caught up.

use std::collections::BTreeSet;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};
use syncline_common::identity::Role;

use crate::Coordinator;

const INTERVAL: Duration = Duration::from_millis(250);

pub async fn keep(coordinator: &Coordinator) -> ! {
    loop {
        let (cluster, metrics) = (coordinator.cluster(), coordinator.raft.metrics().borrow_watched().clone());
        let membership = metrics.membership_config.membership();
        let voters: BTreeSet<_> = membership.voter_ids().collect();
        let caught_up = |id: &u64| {
            let matched = metrics.replication.as_ref().and_then(|all| *all.get(id)?);
            matched.is_some() && matched >= metrics.last_applied
        };
        let coordinators = || cluster.members.values().filter(|member| member.role == Role::Coordinator);
        let wanted: BTreeSet<_> =
            coordinators().map(|member| member.id).filter(|id| voters.contains(id) || caught_up(id)).collect();
        let new = coordinators().find(|member| membership.get_node(&member.id).is_none());
        let gone: BTreeSet<_> = membership.non_write_voter_ids().filter(|id| cluster.revoked.contains(id)).collect();
        let change = match new {
            // A change that an earlier leader left halfway is finished by asking for any.
            _ if wanted != voters || membership.get_joint_config().len() > 1 => {
                Some(ChangeMembers::ReplaceAllVoters(wanted))
            }
            Some(new) => Some(ChangeMembers::AddNodes(
                [(new.id, BasicNode::new(new.address.clone().unwrap_or_default()))].into(),
            )),
            None => (!gone.is_empty()).then_some(ChangeMembers::RemoveNodes(gone)),
        };
        if let Some(change) = change
            && let Err(error) = coordinator.raft.change_membership(change, false).await
        {
            tracing::debug!(%error, "could not change the voters");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
