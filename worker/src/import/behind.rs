//! Tables that are copied while the rest are imported.
//!
//! Import skips such a table's changes, and the queue keeps them. Once its copy is done, one transaction applies those
//! between its snapshot and the link's position, and records it as copied at that position.

use std::sync::Arc;

use syncline_common::pg::lease::Lease;
use syncline_common::queue::Queue;
use syncline_common::{Position, Result};

use crate::Shared;
use crate::apply::grouping::Share;
use crate::apply::{Applier, Bounds, Connection};
use crate::target::stored::{self, Stored, StoredTable};

/// The earliest position that a table still needs, which is the link's own for one whose snapshot is yet to be taken.
pub fn needed(stored: &Stored) -> Option<Position> {
    let waiting = stored.tables.values().filter(|table| table.behind || table.snapshot.is_none());
    waiting.map(|table| table.snapshot.into_iter().chain(stored.position).min()).min().flatten()
}

pub async fn catch_up(
    shared: &Shared,
    connection: &mut Connection,
    queue: &Arc<Queue>,
    stored: &mut Stored,
    bounds: Bounds,
) -> Result<()> {
    let (Some((from, position)), Lease { link, .. }) = (needed(stored).zip(stored.position), shared.context.lease())
    else {
        return Ok(());
    };
    let (mut statements, mut behind) = (String::new(), std::collections::BTreeMap::new());
    for (id, table) in stored.tables.iter_mut().filter(|(_, table)| table.behind) {
        table.behind = false;
        behind.insert(*id, StoredTable::clone(table));
        table.snapshot = table.snapshot.max(Some(position));
        statements += &stored::put_table(&link, table);
    }
    let (mut applier, bounds) = (
        Applier::new(shared.context.lease(), behind, queue.clone(), from)?,
        Bounds { until: Some(position), ..bounds },
    );
    applier.share(Share::Behind);
    connection.begin().await?;
    while applier.position() < position {
        applier.ready().await?;
        shared.batch(connection, &mut applier, &bounds, |_, _| String::new()).await?;
    }
    connection.run(&statements).await?;
    connection.end("COMMIT; SET synchronous_commit = off").await
}
