//! Sending the extraction queue to the worker, and hearing how far it has come.

use syncline_common::supply::Ack;
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result, folder};

use crate::Shared;
use crate::source::slot::Reading;

pub async fn follow(shared: &Shared, after: Position, disk: &str, stream: &mut Stream) -> Result<()> {
    let queue = shared.queue().await;
    if Some(after) > queue.extent().through() {
        // A worker may be ahead of a new agent, but never of the source.
        let reading = Reading::take(&mut shared.watcher().await.client(), &shared.context.assignment()).await?;
        if after > reading.flushed {
            return Err(Fault::Rewound { end: reading.flushed, read: after });
        }
    }
    let mut reader = queue.read_after(after)?;
    let other_disk = disk != folder::disk_of(&shared.context.folder);
    let Stream { outgoing, incoming } = stream;
    outgoing.send(&()).await?;
    let frames = async {
        loop {
            let frame = reader.next().await?;
            outgoing.send_raw(frame.bytes().clone()).await?;
        }
    };
    let acks = async {
        loop {
            let ack: Ack = incoming.receive().await?;
            queue.release(ack.durable);
            shared.ack.send_replace((ack, other_disk));
        }
    };
    tokio::select! {
        outcome = frames => outcome,
        outcome = acks => outcome,
    }
}
