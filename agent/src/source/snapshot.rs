//! A snapshot of the source that matches a position in its log.

use syncline_common::codec::Malformed;
use syncline_common::pg::snapshot::begin_at;
use syncline_common::pg::{Client, Sql, Wire, catalog, quote};
use syncline_common::supply::{Size, Snapshot};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result};

use super::inventory::Inventory;
use super::setup;
use super::slot::{self, Reading};
use crate::Shared;

/// Holds a snapshot until the worker lets go of the stream.
pub async fn serve(shared: &Shared, stream: &mut Stream) -> Result<()> {
    let (snapshot, mut holder) = take(shared).await?;
    stream.outgoing.send(&snapshot).await?;
    loop {
        holder.next().await?;
    }
}

/// Sets the source up. The snapshot lasts for as long as the session that comes with it.
pub async fn take(shared: &Shared) -> Result<(Snapshot, Wire)> {
    let (mut client, mut holder) = set_up(shared).await?;
    let (name, position) = make_slot(shared, &mut client, &mut holder).await?;
    let snapshot = describe(shared, client, name, position).await?;
    // Import waits to pass the snapshot before it adds foreign keys, also on a source that is idle.
    shared.watcher().await.nudge(shared).await?;
    Ok((snapshot, holder))
}

pub async fn describe(shared: &Shared, mut client: Client, name: String, position: Position) -> Result<Snapshot> {
    let (watcher, assignment, facts) =
        (shared.watcher().await, shared.context.assignment(), catalog::facts(&mut client).await?);
    client.run(&begin_at(&name)).await?;
    let inventory = Inventory::take(&mut client, &assignment.definition, &assignment.id).await?;
    if inventory.tables().any(|table| !table.published) || inventory.bindings.have_changed() {
        return Err(Fault::Restart("a table was created while the snapshot was being taken".into()));
    }
    let offer = inventory.offer(&mut client, facts).await?;
    client.run("COMMIT").await?;
    let sizes = sizes(&mut client, offer.tables.iter().map(|table| table.id).collect()).await?;
    let sequences = watcher.read_sequences(&offer.sequences).await?;
    Ok(Snapshot { name, position, offer, sizes, sequences })
}

/// Sets a source up again that has lost its part of the link, for a link that is defined to go on regardless.
pub async fn start_afresh(shared: &Shared) -> Result<()> {
    tracing::warn!("the link's slot is gone, and a new one is made: the changes in between are skipped");
    let (mut client, mut holder) = set_up(shared).await?;
    make_slot(shared, &mut client, &mut holder).await.map(drop)
}

/// Publishes the tables. Returns the two sessions that `make_slot` needs.
pub async fn set_up(shared: &Shared) -> Result<(Client, Wire)> {
    let (context, server) = (&shared.context, shared.context.server()?);
    let (mut client, mut holder) = tokio::try_join!(server.client(), server.replication())?;
    context.lease().join(&mut client).await?;
    context.lease().join(&mut holder).await?;
    setup::enrol(&mut client, context).await?;
    shared.watcher().await.publish(shared, &mut client).await?;
    Ok((client, holder))
}

/// Makes the link's slot or, if that exists, a temporary one, and returns its snapshot.
pub async fn make_slot(shared: &Shared, client: &mut Client, holder: &mut Wire) -> Result<(String, Position)> {
    let assignment = shared.context.assignment();
    let (reading, name) = (Reading::take(client, &assignment).await?, slot::name(&assignment));
    let what = match &reading.slot {
        Some(slot::Slot { confirmed: None, holder: Some(abandoned), .. }) => {
            client.run(&format!("SELECT pg_terminate_backend({abandoned}, 5000)")).await?;
            return Err(Fault::Restart("an earlier attempt was still making the slot".into()));
        }
        None if !assignment.source_must_know() => {
            let failover = if catalog::facts(client).await?.major >= 17 { ", FAILOVER" } else { "" };
            format!("{name} LOGICAL pgoutput (SNAPSHOT 'export'{failover})")
        }
        _ => {
            reading.sound(&assignment, None)?;
            let process: u32 = holder.json("SELECT pg_backend_pid()::text", &[]).await?;
            format!("{name}_{process} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'export')")
        }
    };
    let made = holder.row(&format!("CREATE_REPLICATION_SLOT {what}")).await?;
    shared.slot_made.notify_one();
    match &made[..] {
        [_, Some(position), Some(snapshot), ..] => Ok((snapshot.clone(), position.parse().map_err(Fault::Malformed)?)),
        _ => Err(Malformed("a new slot came without a snapshot").into()),
    }
}

async fn sizes(client: &mut Client, tables: Vec<u32>) -> Result<Vec<Size>> {
    let sql = "SELECT coalesce(json_agg(json_build_object(
                 'blocks', coalesce(pg_relation_size(id), 0) / current_setting('block_size')::int,
                 'bytes', coalesce(pg_table_size(id), 0)) ORDER BY place), '[]')::text
               FROM unnest($1::oid[]) WITH ORDINALITY AS given (id, place)";
    client.json(sql, &[&quote::ids(tables)]).await
}
