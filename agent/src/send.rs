//! Sending the extraction queue to the worker, and hearing how far it has come.

use std::sync::Arc;

use syncline_common::definition::import::OnGap;
use syncline_common::frame::Builder;
use syncline_common::queue::{Queue, Reader};
use syncline_common::supply::Ack;
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result, folder, lock};

use crate::Shared;
use crate::source::slot::Reading;

pub async fn follow(shared: &Shared, after: Position, disk: &str, stream: &mut Stream) -> Result<()> {
    *lock(&shared.packing) = stream.outgoing.packing;
    let queue = shared.queue().await;
    if Some(after) > queue.extent().through() {
        // A worker may be ahead of a new agent, but never of the source.
        let reading = Reading::take(&mut shared.watcher().await.client(), &shared.context.assignment()).await?;
        if after > reading.flushed {
            return Err(Fault::Rewound { read: after });
        }
    }
    cross_fork(shared, after).await?;
    let import = &shared.context.assignment().definition.import;
    let mut skipped = Builder::new(after);
    let mut reader = match read_after(shared, &queue, after).await {
        Err(Fault::Gap { oldest, .. }) if import.on_gap == OnGap::Skip => {
            skipped.advance(oldest);
            queue.read_after(oldest)?
        }
        outcome => outcome?,
    };
    let other_disk = disk != folder::disk_of(&shared.context.folder);
    let Stream { outgoing, incoming } = stream;
    outgoing.send(&()).await?;
    let frames = async {
        skipped.flush_progress();
        for frame in skipped.take() {
            tracing::warn!(from = %after, to = %frame.header.through, "skipping changes that the source no longer has");
            outgoing.send_raw(frame.bytes().clone()).await?;
        }
        loop {
            let mut next = Some(reader.next().await?);
            let interval = import.send_interval.zip(next.as_ref()).filter(|(_, frame)| !frame.header.events);
            if let Some((interval, frame)) = interval {
                tokio::time::timeout(interval, until_event(&queue, frame.header.after)).await.unwrap_or(Ok(()))?;
            }
            let gathered = queue.extent().through().unwrap_or_default();
            while let Some(frame) = next {
                cross_fork(shared, after).await?;
                outgoing.send_raw(frame.bytes().clone()).await?;
                next =
                    if frame.header.through < gathered || frame.header.unfinished { reader.try_next()? } else { None };
            }
        }
    };
    let acks = async {
        let mut _seeking;
        loop {
            let ack: Ack = incoming.receive().await?;
            queue.release(ack.durable);
            _seeking = ack.seeking.then(|| queue.seek());
            shared.ack.send_replace((ack, other_disk));
        }
    };
    tokio::select! {
        outcome = frames => outcome,
        outcome = acks => outcome,
    }
}

/// What the queue has lost is decoded again, if the slot still has it.
pub async fn read_after(shared: &Shared, queue: &Arc<Queue>, position: Position) -> Result<Reader> {
    let Some((oldest, _)) = queue.extent().span.filter(|(oldest, _)| *oldest > position) else {
        return queue.read_after(position);
    };
    if !shared.loads() {
        let reading = Reading::take(&mut shared.watcher().await.client(), &shared.context.assignment()).await?;
        if reading.slot.and_then(|slot| slot.confirmed).is_some_and(|confirmed| confirmed <= position) {
            return Err(queue.discard());
        }
    }
    Err(Fault::Gap { needed: position, oldest })
}

/// `after` is where the worker stood when it asked. What it has been sent since, the witness has found in the source's log.
async fn cross_fork(shared: &Shared, after: Position) -> Result<()> {
    let Some(fork) = *lock(&shared.fork) else { return Ok(()) };
    fork.cross(&mut shared.watcher().await.client(), &shared.context.assignment().id, after).await?;
    *lock(&shared.fork) = None;
    Ok(())
}

/// Waits until the queue holds an event after `position`. May be cancelled.
async fn until_event(queue: &Arc<Queue>, position: Position) -> Result<()> {
    let mut reader = queue.read_after(position)?;
    while !reader.next().await?.header.events {
        tokio::task::consume_budget().await;
    }
    Ok(())
}
