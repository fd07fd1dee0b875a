//! A snapshot at a position that the worker can stop import at.
//!
//! The position is known only once the snapshot is taken, which waits for the source's open transactions. Import is
//! held from before that, and is told again and again how far it can go without passing the snapshot.

use std::time::Duration;

use syncline_common::pg::snapshot::{begin_at, export};
use syncline_common::pg::{Sql, compare};
use syncline_common::supply::verify::Pinning;
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result, lock};
use tokio::sync::oneshot;

use super::snapshot;
use crate::Shared;

const HORIZON_INTERVAL: Duration = Duration::from_millis(50);

/// Asks for a group's next round. What is sent through it takes the position at which that round is to open.
pub type Opening = oneshot::Sender<oneshot::Sender<Position>>;

pub async fn serve(shared: &Shared, in_round: bool, Stream { incoming, outgoing }: &mut Stream) -> Result<()> {
    shared.queue().await;
    let (watcher, (mut client, mut holder)) = (shared.watcher().await, snapshot::set_up(shared).await?);
    let (mut keeper, maker) =
        (shared.context.server()?.wire().await?, holder.json::<u32>("SELECT pg_backend_pid()::text", &[]).await?);
    outgoing.send(&client.value(compare::DIALECT, &[]).await?).await?;
    incoming.receive::<()>().await?;

    let (wanted, mut opened) = oneshot::channel();
    if in_round {
        *lock(&shared.opening) = Some(wanted);
    }
    let mut horizon;
    let round = loop {
        horizon = watcher.log_end().await?;
        outgoing.send(&Pinning::Horizon(horizon)).await?;
        if !in_round {
            break None;
        } else if let Ok(round) = tokio::time::timeout(HORIZON_INTERVAL, &mut opened).await {
            break round.ok();
        }
    };
    let (name, position) = {
        let mut made = std::pin::pin!(snapshot::make_slot(shared, &mut client, &mut holder));
        let waits = format!("SELECT (cardinality(pg_blocking_pids({maker})) > 0)::text");
        loop {
            if let Ok(made) = tokio::time::timeout(HORIZON_INTERVAL, &mut made).await {
                break made?;
            }
            // The snapshot lies past the end of the transaction that it waits for.
            let end = watcher.log_end().await?;
            if watcher.client().json(&waits, &[]).await? {
                horizon = end;
                outgoing.send(&Pinning::Horizon(horizon)).await?;
            }
        }
    };
    if position < horizon {
        return Err(Fault::Restart("import may have passed the snapshot".into()));
    }
    outgoing.send(&Pinning::Taken(position)).await?;
    round.map(|round| round.send(position));
    watcher.nudge(shared).await?;

    // The slot would keep the source's log for the whole comparison.
    keeper.run(&begin_at(&name)).await?;
    let name = export(&mut keeper).await?;
    drop(holder);
    outgoing.send(&Pinning::Described(snapshot::describe(shared, client, name, position).await?.into())).await?;
    loop {
        keeper.next().await?;
    }
}

/// The position of the snapshot that waits for this round, if one does.
pub async fn for_round(shared: &Shared) -> Option<Position> {
    let (opening, (taken, position)) = (lock(&shared.opening).take()?, oneshot::channel());
    opening.send(taken).ok()?;
    position.await.ok()
}
