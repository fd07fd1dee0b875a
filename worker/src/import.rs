//! One connection to the target: take the lease, copy what is missing, then import batch after batch.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use syncline_common::control::ToCoordinator;
use syncline_common::queue::Queue;
use syncline_common::report::LinkState;
use syncline_common::{Fault, Position, Result, Side};

use crate::apply::Applier;
use crate::target::stored::Stored;
use crate::{Shared, copy};

/// Commits do not wait for the target's disk, except for one this often, which makes all before it durable.
const DURABLE_INTERVAL: Duration = Duration::from_secs(1);
/// With nothing to import for this long, the last commit is made durable.
const LULL: Duration = Duration::from_millis(100);

/// Has the cluster record that both databases know the link, and lets reception start.
pub async fn establish(shared: &Shared, position: Position) -> Result<()> {
    let assignment = shared.context.assignment();
    if !assignment.established {
        shared.context.member.leader.call::<()>(&ToCoordinator::Established { link: assignment.id.clone() }).await?;
    }
    shared.progress.send_modify(|progress| progress.applied = Some(position));
    Ok(())
}

pub async fn session(shared: Arc<Shared>, queue: Arc<Queue>) -> Result<Infallible> {
    let (context, lease) = (&shared.context, shared.context.lease());
    let mut wire = context.server()?.wire().await?;
    let mut stored =
        if lease.take(&mut wire).await? { Stored::load(&mut wire, &lease).await? } else { Stored::default() };
    if stored.position.is_none() && context.assignment().established {
        return Err(Fault::OtherDatabase(Side::Target));
    }
    context.recovered("import");
    if stored.needs_copy() {
        shared.with_agent(copy::run(&shared, stored)).await?;
        stored = Stored::load(&mut wire, &lease).await?;
    }
    let position = stored.position.unwrap_or_default();
    establish(&shared, position).await?;
    let _ = queue.watch().wait_for(|extent| extent.covers(position)).await;

    // Tables that were copied at different snapshots agree only once import has passed them all.
    let mut agreed = Some(stored.tables.values().filter_map(|table| table.snapshot).max().unwrap_or_default());
    let late_steps = !stored.steps.is_empty();
    shared.progress.send_modify(|progress| (progress.counts, progress.notes) = (stored.counts, stored.notes.clone()));
    let mut applier = Applier::new(wire, lease, stored, queue.clone()).await?;
    // What an earlier session committed last may not be durable yet.
    let (mut durable, mut durable_at) = (false, Instant::now());
    loop {
        if agreed.take_if(|agreed| applier.position() >= *agreed).is_some() {
            if late_steps {
                copy::finish(&shared).await?;
            }
            tracing::info!(position = %applier.position(), "importing");
            shared.progress.send_modify(|progress| (progress.state, progress.copy) = (LinkState::Importing, None));
        }
        let busy = match durable {
            true => applier.ready().await.map(|()| true)?,
            false => tokio::time::timeout(LULL, applier.ready()).await.ok().transpose()?.is_some(),
        };
        let done = applier.batch(!busy || durable_at.elapsed() >= DURABLE_INTERVAL).await?;
        durable = done.durable.is_some();
        if let Some(position) = done.durable {
            durable_at = Instant::now();
            queue.release(position);
        }
        shared.progress.send_modify(|progress| {
            progress.applied = Some(applier.position());
            progress.durable = done.durable.unwrap_or(progress.durable);
            progress.counts += done.counts;
            progress.replays += u64::from(done.replayed);
            progress.committed(done.counts.changes());
            progress.state = if done.needs_copy { LinkState::Copying } else { progress.state };
        });
        if done.needs_copy {
            return Err(Fault::Restart("a new table is to be copied".into()));
        }
    }
}
