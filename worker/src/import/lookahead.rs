//! Looking ahead in the queue for the event that restarts a paused or failed import.

use std::sync::Arc;

use syncline_common::change::{Event, Record};
use syncline_common::definition::import::{Import, Method};
use syncline_common::queue::Queue;
use syncline_common::{Position, Result};

/// A restart event, with its method unless it keeps the present one.
#[derive(Clone, Copy, Debug)]
pub struct Restart(pub Option<Method>);

/// Waits for a restart event beyond `after`. Returns None once there has been none up to `limit`. May be cancelled.
pub async fn restart(
    import: &Import,
    queue: &Arc<Queue>,
    after: Position,
    limit: Option<Position>,
) -> Result<Option<Restart>> {
    if !import.has_restart_events() || limit.is_some_and(|limit| limit <= after) {
        return if limit.is_some() { Ok(None) } else { std::future::pending().await };
    }
    // The event may lie behind more changes than the queues' limit.
    let _seeking = queue.seek();
    let mut reader = queue.read_after(after.max(queue.extent().span.map_or(after, |(start, _)| start)))?;
    loop {
        let frame = reader.next().await?;
        tokio::task::consume_budget().await;
        if frame.header.events {
            let (body, mut counts) = (frame.open()?, false);
            let mut records = body.contents()?.1;
            while let Some(record) = records.read()? {
                match record {
                    Record::Begin(begin) => {
                        counts = begin.commit >= after && limit.is_none_or(|limit| begin.commit < limit)
                    }
                    Record::Event(event) if counts => {
                        if let Event::Code(code) = *event
                            && let Some(method) = import.restarts(code)
                        {
                            tracing::info!(code = code.0, "a restart event has arrived");
                            return Ok(Some(Restart(method)));
                        }
                    }
                    _ => {}
                }
            }
        }
        if limit.is_some_and(|limit| frame.header.through >= limit) {
            return Ok(None);
        }
    }
}
