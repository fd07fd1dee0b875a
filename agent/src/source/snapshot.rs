//! The source's half of a copy: a snapshot that matches a position in the log, and rows read at it.

use bytes::Bytes;
use syncline_common::codec::Malformed;
use syncline_common::host::Context;
use syncline_common::mapped::object_id;
use syncline_common::pg::{Client, Sql, Wire, catalog, quote};
use syncline_common::supply::{self, Part, Size, Snapshot};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result};

use super::inventory::Inventory;
use super::setup;
use super::slot::{self, Reading};
use crate::Shared;
use crate::mapping::record::Timeline;
use crate::mapping::{Binding, Slot, record};

const PIECE_BYTES: usize = 256 << 10;

fn begin_at(snapshot: &str) -> String {
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}", quote::literal(snapshot))
}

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
    let (mut client, holder, (name, position)) = set_up(shared).await?;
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
    drop(client);
    // Import waits to pass the snapshot before it adds foreign keys, also on a source that is idle.
    watcher.nudge(shared).await?;
    Ok((Snapshot { name, position, offer, sizes, sequences }, holder))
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
    shared.watcher().await.publish(shared, &mut client).await?;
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
            let failover = if catalog::facts(client).await?.major >= 17 { ", FAILOVER" } else { "" };
            format!("{name} LOGICAL pgoutput (SNAPSHOT 'export'{failover})")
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
pub async fn copy(context: &Context, snapshot: &str, position: Position, stream: &mut Stream) -> Result<()> {
    let mut copier = Copier::new(context, snapshot, position).await?;
    loop {
        copier.start(stream.incoming.receive().await?).await?;
        while let Some(piece) = copier.piece().await? {
            stream.outgoing.send_raw(piece).await?;
        }
        stream.outgoing.send_raw(Bytes::new()).await?;
    }
}

/// A session that reads one part after another at a snapshot.
pub struct Copier<'a> {
    wire: Wire,
    snapshot: &'a str,
    position: Position,
    publication: String,
    timeline: Timeline,
    ended: bool,
}

impl<'a> Copier<'a> {
    pub async fn new(context: &Context, snapshot: &'a str, position: Position) -> Result<Self> {
        let mut wire = context.server()?.wire().await?;
        context.lease().join(&mut wire).await?;
        wire.run("SET synchronize_seqscans = off; SET max_parallel_workers_per_gather = 0; SET enable_seqscan = off")
            .await?;
        let (publication, timeline) =
            (slot::name(&context.assignment()), record::timeline(&mut wire, &context.assignment().id).await?);
        Ok(Self { wire, snapshot, position, publication, timeline, ended: true })
    }

    pub async fn start(&mut self, part: Part) -> Result<()> {
        let Self { wire, snapshot, position, publication, timeline, .. } = self;
        let table = open(wire, snapshot, publication, &part).await.map_err(|fault| match fault.sqlstate() {
            // The table or its schema is gone, or the snapshot is.
            Some("42P01" | "3F000" | "42704" | "22023" | "55000") => Fault::Restart(fault.to_string()),
            _ => fault,
        })?;
        let bindings = timeline
            .get(&object_id(part.table))
            .and_then(|periods| periods.last())
            .map_or(&[][..], |(_, bound)| &bound.bindings);
        let binding = bindings.iter().find(|binding| u64::from(binding.mapped.variant) == part.table >> 32);
        let columns = match binding {
            Some(binding) => shaped(wire, binding, &part, *position).await?,
            None if bindings.is_empty() && part.table >> 32 == 0 => {
                part.columns.iter().map(|name| quote::name(name)).collect()
            }
            None => return Err(Fault::Restart("a table's mapping has changed since the snapshot".into())),
        };
        let blocks =
            part.blocks.map(|blocks| format!("ctid >= '({},0)' AND ctid < '({},0)'", blocks.start, blocks.end));
        let filter = binding.and_then(|binding| binding.rule.filter.as_ref()).map(|condition| condition.sql());
        let path = if filter.is_some() { "SET LOCAL search_path TO DEFAULT;" } else { "" };
        let (columns, rows) =
            (columns.join(", "), quote::join(blocks.into_iter().chain(filter).chain(["true".into()]), " AND "));
        let format = if part.binary { "binary" } else { "text" };
        wire.start(&format!(
            "{path} COPY (SELECT {columns} FROM ONLY {table} WHERE {rows}) TO STDOUT (FORMAT {format}); COMMIT"
        ))
        .await?;
        self.ended = false;
        Ok(())
    }

    /// The next piece of the part, packed.
    pub async fn piece(&mut self) -> Result<Option<Bytes>> {
        let mut piece = Vec::with_capacity(2 * PIECE_BYTES);
        while !self.ended && piece.len() < PIECE_BYTES {
            match self.wire.take()? {
                Some(message) if message.tag == b'd' => piece.extend_from_slice(message.body),
                Some(message) => self.ended = message.tag == b'Z',
                None => drop(self.wire.fill().await?),
            }
        }
        Ok((!piece.is_empty()).then(|| supply::pack(&piece)))
    }
}

/// Locks the table at the snapshot. One that has been rewritten since would read as empty, and one that has been
/// replaced would read as another. Only the link's own tables are served.
async fn open(wire: &mut Wire, snapshot: &str, publication: &str, part: &Part) -> Result<String> {
    let (id, rewritten) =
        (object_id(part.table), || Fault::Restart("a table was rewritten or dropped after the snapshot".into()));
    let name = format!(
        "{}; SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = {id}",
        begin_at(snapshot)
    );
    let table = wire.value(&name, &[]).await?.ok_or_else(rewritten)?;
    let unchanged = format!(
        "LOCK TABLE ONLY {table} IN ACCESS SHARE MODE;
         SELECT relname::text FROM pg_class c JOIN pg_publication_rel ON prrelid = c.oid JOIN pg_publication p ON p.oid = prpubid
         WHERE c.oid = {id} AND c.oid = to_regclass({}) AND relfilenode = pg_relation_filenode(c.oid) AND pubname = '{publication}'",
        quote::literal(&table)
    );
    wire.value(&unchanged, &[]).await?.map(|_| table).ok_or_else(rewritten)
}

/// What to select for a part of a table that a rule shapes. A history starts with a row of the kind `copy` for each.
async fn shaped(wire: &mut Wire, binding: &Binding, part: &Part, position: Position) -> Result<Vec<String>> {
    let table = catalog::describe(wire, [object_id(part.table)]).await?.pop().unwrap_or_default();
    let layout = binding.layout(table.columns.iter().map(|column| &column.name));
    let value = |name: &String| {
        Ok(
            match &layout
                .iter()
                .find(|(own, _)| own == name)
                .ok_or(Malformed("a copy asks for a column that is not linked"))?
                .1
            {
                Slot::New(at) => quote::name(&table.columns[*at].name),
                Slot::Old(_) => "NULL".into(),
                Slot::Constant(text) => quote::literal(text),
                Slot::Kind => "'copy'".into(),
                Slot::Time => "pg_catalog.now()".into(),
                Slot::Position => format!("'{position}'::pg_catalog.pg_lsn"),
                Slot::Number => "0::pg_catalog.int8".into(),
            },
        )
    };
    part.columns.iter().map(value).collect()
}
