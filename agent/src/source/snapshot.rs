//! The source's half of a copy: a snapshot that matches a position in the log, and rows read at it.

use syncline_common::codec::Malformed;
use syncline_common::host::Context;
use syncline_common::pg::{Client, Sql, Wire, catalog, quote};
use syncline_common::supply::{self, Part, Size, Snapshot};
use syncline_common::transport::{Outgoing, Stream};
use syncline_common::{Fault, Position, Result};

use super::inventory::Inventory;
use super::setup;
use super::slot::{self, Reading};
use crate::Shared;

const PIECE_BYTES: usize = 256 << 10;

fn begin_at(snapshot: &str) -> String {
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}", quote::literal(snapshot))
}

/// Sets the source up, and holds a snapshot until the worker lets go of the stream.
pub async fn export(shared: &Shared, stream: &mut Stream) -> Result<()> {
    let (mut client, mut holder, (name, position)) = set_up(shared).await?;
    let (watcher, assignment, facts) =
        (shared.watcher().await, shared.context.assignment(), catalog::facts(&mut client).await?);
    client.run(&begin_at(&name)).await?;
    let inventory = Inventory::take(&mut client, &assignment.definition, &slot::name(&assignment)).await?;
    if inventory.tables().any(|table| !table.published) {
        return Err(Fault::Restart("a table was created while the snapshot was being taken".into()));
    }
    let offer = inventory.offer(&mut client, facts).await?;
    client.run("COMMIT").await?;
    let sizes = sizes(&mut client, offer.tables.iter().map(|table| table.id).collect()).await?;
    let sequences = watcher.read_sequences(&offer.sequences).await?;
    drop(client);
    // Import waits to pass the snapshot before it adds foreign keys, also on a source that is idle.
    watcher.nudge(shared).await?;
    stream.outgoing.send(&Snapshot { name, position, offer, sizes, sequences }).await?;
    loop {
        holder.next().await?;
    }
}

/// Sets a source up again that has lost its part of the link, for a link that is defined to go on regardless.
pub async fn start_afresh(shared: &Shared) -> Result<()> {
    tracing::warn!("the link's slot is gone, and a new one is made: the changes in between are skipped");
    set_up(shared).await.map(drop)
}

/// Returns the sessions that did it, and the snapshot that the second holds.
async fn set_up(shared: &Shared) -> Result<(Client, Wire, (String, Position))> {
    let (context, server) = (&shared.context, shared.context.server()?);
    let (mut client, mut holder) = tokio::try_join!(server.client(), server.replication())?;
    context.lease().join(&mut client).await?;
    context.lease().join(&mut holder).await?;
    setup::enrol(&mut client, context).await?;
    shared.watcher().await.publish(&mut client).await?;
    let snapshot = make_slot(shared, &mut client, &mut holder).await?;
    shared.slot_made.notify_one();
    Ok((client, holder, snapshot))
}

/// Makes the link's slot or, if that exists, a temporary one, and returns its snapshot.
async fn make_slot(shared: &Shared, client: &mut Client, holder: &mut Wire) -> Result<(String, Position)> {
    let assignment = shared.context.assignment();
    let (reading, name) = (Reading::take(client, &assignment).await?, slot::name(&assignment));
    let what = match &reading.slot {
        Some(slot::Slot { confirmed: None, holder: Some(abandoned), .. }) => {
            client.run(&format!("SELECT pg_terminate_backend({abandoned}, 5000)")).await?;
            return Err(Fault::Restart("an earlier attempt was still making the slot".into()));
        }
        None if !assignment.source_must_know() => {
            format!("{name} LOGICAL pgoutput (SNAPSHOT 'export')")
        }
        _ => {
            reading.sound(&assignment, None)?;
            let process: u32 = holder.json("SELECT pg_backend_pid()::text", &[]).await?;
            format!("{name}_{process} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'export')")
        }
    };
    match &holder.row(&format!("CREATE_REPLICATION_SLOT {what}")).await?[..] {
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

/// Sends each part that the worker asks for.
pub async fn copy(context: &Context, snapshot: &str, stream: &mut Stream) -> Result<()> {
    let mut wire = context.server()?.wire().await?;
    context.lease().join(&mut wire).await?;
    wire.run("SET synchronize_seqscans = off; SET max_parallel_workers_per_gather = 0; SET enable_seqscan = off")
        .await?;
    let publication = slot::name(&context.assignment());
    loop {
        let part: Part = stream.incoming.receive().await?;
        let table = open(&mut wire, snapshot, &publication, &part).await.map_err(|fault| match fault.sqlstate() {
            // The table or its schema is gone, or the snapshot is.
            Some("42P01" | "3F000" | "42704" | "22023" | "55000") => Fault::Restart(fault.to_string()),
            _ => fault,
        })?;
        let blocks = part.blocks.map_or(String::new(), |blocks| {
            format!("WHERE ctid >= '({},0)' AND ctid < '({},0)'", blocks.start, blocks.end)
        });
        let columns = quote::join(part.columns.iter().map(|name| quote::name(name)), ", ");
        let format = if part.binary { "binary" } else { "text" };
        wire.start(&format!("COPY (SELECT {columns} FROM ONLY {table} {blocks}) TO STDOUT (FORMAT {format}); COMMIT"))
            .await?;
        relay(&mut wire, &mut stream.outgoing).await?;
    }
}

/// Locks the table at the snapshot. One that has been rewritten since would read as empty, and one that has been
/// replaced would read as another. Only the link's own tables are served.
async fn open(wire: &mut Wire, snapshot: &str, publication: &str, part: &Part) -> Result<String> {
    let (table, id) = (part.name.sql(), part.table);
    let unchanged = format!(
        "{}; LOCK TABLE ONLY {table} IN ACCESS SHARE MODE;
         SELECT relname::text FROM pg_class c JOIN pg_publication_rel ON prrelid = c.oid JOIN pg_publication p ON p.oid = prpubid
         WHERE c.oid = {id} AND c.oid = to_regclass({}) AND relfilenode = pg_relation_filenode(c.oid) AND pubname = '{publication}'",
        begin_at(snapshot),
        quote::literal(&table)
    );
    match wire.value(&unchanged, &[]).await? {
        Some(_) => Ok(table),
        None => Err(Fault::Restart(format!("table {} was rewritten after the snapshot", part.name))),
    }
}

async fn relay(wire: &mut Wire, outgoing: &mut Outgoing) -> Result<()> {
    let (mut piece, mut ended) = (Vec::new(), false);
    while !ended {
        match wire.take()? {
            Some(message) if message.tag == b'd' => piece.extend_from_slice(message.body),
            Some(message) => ended = message.tag == b'Z',
            None => drop(wire.fill().await?),
        }
        if piece.len() >= PIECE_BYTES || (ended && !piece.is_empty()) {
            outgoing.send_raw(supply::pack(&piece)).await?;
            piece.clear();
        }
    }
    outgoing.send_raw(Default::default()).await
}
