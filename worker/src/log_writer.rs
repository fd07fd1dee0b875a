//! Keeping the target's log writer awake during heavy work.
//!
//! It sleeps until a commit wakes it, or 200 ms have passed. A long transaction that fills the log's buffers sooner
//! must create, write and sync the log's files itself. Empty commits from another session have that done beside it.

use std::time::{Duration, Instant};

use syncline_common::Result;
use syncline_common::pg::Sql;
use syncline_common::report::LinkState;

use crate::Shared;

/// A batch of this many changes suggests a backlog.
pub const HEAVY_CHANGES: u64 = 2000;
const NUDGE_INTERVAL: Duration = Duration::from_millis(20);
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const NUDGE: &str = "SELECT pg_current_xact_id() WHERE pg_current_wal_insert_lsn() - pg_current_wal_lsn() > 1048576";

/// May be cancelled.
pub async fn keep_awake(shared: &Shared) -> ! {
    loop {
        let is_told = tokio::time::timeout(LOOK_INTERVAL, shared.heavy_work.notified()).await.is_ok();
        // It only saves time, so a target with no connection to spare goes without.
        if (is_told || has_worked_for(shared, LOOK_INTERVAL / 2)) && nudge(shared).await.is_err() {
            tokio::time::sleep(5 * LOOK_INTERVAL).await;
        }
    }
}

fn has_worked_for(shared: &Shared, time: Duration) -> bool {
    let progress = shared.progress.borrow();
    let is_copying = progress.state == LinkState::Copying && progress.copy.is_some();
    progress.lock_waits.is_empty() && (is_copying || progress.is_busy_for(time))
}

/// Goes on until there has been no long work for a while.
async fn nudge(shared: &Shared) -> Result<()> {
    let (mut client, mut last_work) = (shared.context.server()?.client().await?, Instant::now());
    client.run("SET synchronous_commit = off").await?;
    while last_work.elapsed() < LOOK_INTERVAL {
        if has_worked_for(shared, NUDGE_INTERVAL) {
            last_work = Instant::now();
            client.run(NUDGE).await?;
        }
        tokio::time::sleep(NUDGE_INTERVAL).await;
    }
    Ok(())
}
