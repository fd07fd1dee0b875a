//! From the agent into the import queue.
//!
//! Each connection starts after the queue's last whole transaction, because a new agent cuts its frames differently.
//! If the queue does not cover the target's position, it starts there instead, and the queue is emptied only once
//! the agent has agreed that it can serve that.

use std::sync::Arc;
use std::time::Duration;

use syncline_common::frame::Frame;
use syncline_common::queue::{Extent, Queue};
use syncline_common::supply::{Ack, ToAgent};
use syncline_common::transport::{Incoming, Outgoing, Stream};
use syncline_common::{Fault, Result, blocking, folder};

use crate::Shared;
use crate::progress::Progress;

const ACK_PAUSE: Duration = Duration::from_millis(20);

pub async fn session(shared: &Shared, queue: &Arc<Queue>) -> Result<!> {
    let mut progress = shared.progress.subscribe();
    let uncovered = |progress: &Progress| progress.needed().filter(|needed| !queue.extent().covers(*needed));
    let _ = progress.wait_for(|progress| progress.applied.is_some() || queue.extent().span.is_some()).await;
    let (loss, own) = (queue.next_loss(), queue.clone());
    let (whole, refill) = (blocking(move || own.drop_unfinished()).await?, uncovered(&progress.borrow()));
    let after = refill.or(whole).ok_or_else(behind_target)?;
    let follow = async {
        let disk = folder::disk_of(&shared.context.folder);
        let Stream { mut incoming, mut outgoing } = shared.open(ToAgent::Follow { after, disk }).await?;
        match incoming.receive::<()>().await {
            // After a power cut the target can be ahead of both queues, and then nothing is missing.
            Err(gap @ Fault::Gap { .. }) => {
                let mut progress = shared.progress.subscribe();
                let _ = progress.wait_for(|progress| progress.applied.is_some()).await;
                return Err(if uncovered(&progress.borrow()) == refill { gap } else { behind_target() });
            }
            outcome => outcome?,
        }
        if let Some(position) = refill {
            let own = queue.clone();
            blocking(move || own.restart_at(position)).await?;
        }
        shared.context.recovered("reception");
        tokio::select! {
            outcome = store(&mut incoming, queue) => outcome,
            outcome = acknowledge(shared, &mut outgoing, queue) => outcome,
        }
    };
    tokio::select! {
        outcome = follow => outcome,
        fault = loss => Err(fault),
        _ = progress.wait_for(|progress| uncovered(progress).is_some_and(|needed| Some(needed) != refill)) => Err(behind_target()),
    }
}

fn behind_target() -> Fault {
    Fault::Restart("the queue does not cover the target's position".into())
}

async fn store(incoming: &mut Incoming, queue: &Queue) -> Result<!> {
    loop {
        let frame = Frame::parse(incoming.receive_raw().await?)?;
        if queue.extent().full {
            queue.room().await;
        }
        queue.append(&frame)?;
    }
}

async fn acknowledge(shared: &Shared, outgoing: &mut Outgoing, queue: &Queue) -> Result<!> {
    let (mut progress, mut extent, mut sent) = (shared.progress.subscribe(), queue.watch(), None);
    loop {
        let (applied, durable) = {
            let progress = progress.borrow_and_update();
            (progress.applied.unwrap_or_default(), progress.durable)
        };
        let Extent { synced, sought: seeking, .. } = *extent.borrow_and_update();
        let ack = Ack { synced, applied, durable, seeking };
        if sent.replace(ack) != Some(ack) {
            outgoing.send(&ack).await?;
        }
        tokio::time::sleep(ACK_PAUSE).await;
        tokio::select! {
            _ = progress.changed() => {}
            _ = extent.changed() => {}
        }
    }
}
