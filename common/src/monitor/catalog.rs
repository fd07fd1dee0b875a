//! Every metric. Labels hold only the names of links, groups and nodes, and words of Syncline's own.

use super::Metric;

const SECONDS: &[f64] = &[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
const CHANGES: &[f64] = &[1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16_384.0, 65_536.0, 262_144.0, 1_048_576.0];

macro_rules! catalog {
    ($($constant:ident $(in $buckets:ident)? = $name:literal, $help:literal;)*) => {
        $(pub const $constant: Metric =
            Metric { name: concat!("syncline_", $name), help: $help, buckets: catalog!(@buckets $($buckets)?) };)*
        pub const ALL: &[Metric] = &[$($constant),*];
    };
    (@buckets) => { &[] };
    (@buckets $buckets:ident) => { $buckets };
}

catalog! {
    // From every node.
    BUILD = "build_info", "The release that is running.";
    READY = "ready", "Whether the process is in touch with a leader.";
    DISK_AVAILABLE = "disk_available_bytes", "Free room on the data folder's disk.";
    DISK_SIZE = "disk_size_bytes", "The size of the data folder's disk.";
    CERTIFICATE_EXPIRY = "certificate_expiry_timestamp_seconds", "When the node's certificate expires.";
    CERTIFICATE_RENEWAL = "certificate_renewal_timestamp_seconds", "When the node's certificate is due for renewal.";

    // From every coordinator.
    RAFT_STATE = "raft_state", "The coordinator's part in Raft.";
    RAFT_TERM = "raft_term", "The term, which rises with each election.";
    RAFT_APPLIED = "raft_applied_index", "The last entry of Raft's log that the coordinator has applied.";
    RAFT_VOTERS = "raft_voters", "The coordinators that vote.";

    // From the leader.
    NODE_UP = "node_up", "Whether the node answers the leader.";
    LINK_STATE = "link_state", "The link's state.";
    LINK_ERROR = "link_error", "Whether status shows an error for the link, be it one that is being retried.";
    LAG_SECONDS = "link_lag_seconds", "The age of the oldest transaction that the target does not show.";
    LAG_BYTES = "link_lag_bytes", "The source's log that the target does not show.";
    PLANNED_LAG = "link_planned_lag_seconds", "The lag that the link's definition asks for.";
    STAGE_SECONDS = "link_stage_lag_seconds", "The stage's share of the lag.";
    STAGE_BYTES = "link_stage_lag_bytes", "The source's log that waits for the stage.";
    GROUP_STATE = "group_state", "The group's state.";
    SYNC_POINT = "group_sync_point", "The last sync point that every target shows.";
    IN_DOUBT = "group_in_doubt_transactions", "Transactions that have stayed prepared on the group's sources.";
    UNMATCHED = "group_unmatched_branches_total", "Committed branches whose id matched no other's.";
    ROUNDS = "group_rounds_total", "Rounds that this coordinator has led.";
    ROUND_SECONDS in SECONDS = "group_round_duration_seconds", "The time from a round's opening to its decision.";

    // From a link's agent, and from its worker.
    QUEUE_BYTES = "queue_bytes", "The size of the queue, with what it retains.";
    QUEUE_LIMIT = "queue_limit_bytes", "The limit on the queue's size.";
    QUEUE_FULL = "queue_full", "Whether the queue takes no more, for its limit or for lack of disk.";

    // From its agent.
    RETAINED = "source_retained_bytes", "The log that the link's slot keeps on the source.";
    RETAINED_LIMIT = "source_retained_limit_bytes", "The link's max_source_wal.";
    SINGLE_COPY = "link_single_copy", "Whether some changes are held on the agent's disk only.";
    GEAR = "decode_gear", "How the log is being read.";

    // From its worker.
    TRANSACTIONS = "transactions_total", "The source's transactions that have been imported.";
    CHANGES_IMPORTED = "changes_total", "Changes that have been imported.";
    SETTLED = "conflicts_settled_total", "Conflicts that were skipped or overridden.";
    CONFLICT_WAITING = "conflict_waiting", "Whether import has stopped at a conflict.";
    REPLAYS = "replays_total", "Batches that could not be applied set-wise, and were replayed in order.";
    COPY_BYTES = "copy_bytes", "The size of the tables that are being copied.";
    COPY_DONE = "copy_done_bytes", "How much of that has been copied.";

    // From every worker, over all its links.
    BATCH_CHANGES in CHANGES = "batch_changes", "The changes in a batch.";
    BATCH_SECONDS in SECONDS = "batch_duration_seconds", "The time to apply a batch, with retries, up to its commit.";
    COMMIT_SECONDS in SECONDS = "commit_duration_seconds", "The time that the target takes to end a transaction.";
}
