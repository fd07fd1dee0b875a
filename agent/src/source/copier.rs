//! Reading the linked tables at a snapshot: their rows for a copy, and their hashes for a comparison.

use bytes::Bytes;
use syncline_common::codec::Malformed;
use syncline_common::host::Context;
use syncline_common::mapped::{TableId, object_id};
use syncline_common::packing::Packing;
use syncline_common::pg::compare::Question;
use syncline_common::pg::{Sql, Wire, catalog, quote, snapshot, to_json};
use syncline_common::supply::Part;
use syncline_common::transport::Outgoing;
use syncline_common::{Fault, Position, Result};

use super::slot;
use crate::mapping::record::Timeline;
use crate::mapping::{Binding, Slot, record};

const TYPE_NAMES: &str =
    "SELECT coalesce(json_agg(format_type((wanted ->> 0)::oid, (wanted ->> 1)::int) ORDER BY place), '[]')::text
    FROM json_array_elements($1::json) WITH ORDINALITY AS given (wanted, place)";

/// A session that reads one thing after another at a snapshot.
pub struct Copier<'a> {
    wire: Wire,
    snapshot: &'a str,
    position: Position,
    publication: String,
    timeline: Timeline,
}

/// The parts of a query for a table's rows, as the target gets them.
struct Shaped {
    values: Vec<String>,
    table: String,
    filter: Option<String>,
}

impl<'a> Copier<'a> {
    pub async fn new(context: &Context, snapshot: &'a str, position: Position) -> Result<Self> {
        let mut wire = context.server()?.wire().await?;
        context.lease().join(&mut wire).await?;
        let (publication, timeline) =
            (slot::name(&context.assignment()), record::timeline(&mut wire, &context.assignment().id).await?);
        Ok(Self { wire, snapshot, position, publication, timeline })
    }

    async fn begin(&mut self) -> Result<()> {
        self.wire.run(&snapshot::begin_at(self.snapshot)).await.map_err(snapshot::outdated)
    }

    /// Only the link's own tables are served.
    async fn open(&mut self, id: TableId, columns: &[String]) -> Result<Shaped> {
        let (Self { wire, position, publication, timeline, .. }, object) = (self, object_id(id));
        let published = format!(
            "SELECT 'published' FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = {object} AND pubname = '{publication}'"
        );
        wire.value(&published, &[]).await?.ok_or_else(|| Fault::Restart("a table has left the link".into()))?;
        let table = snapshot::open(wire, object).await?;
        let bindings =
            timeline.get(&object).and_then(|periods| periods.last()).map_or(&[][..], |(_, bound)| &bound.bindings);
        let binding = bindings.iter().find(|binding| u64::from(binding.mapped.variant) == id >> 32);
        let values = match binding {
            Some(binding) => shaped(wire, binding, object, columns, *position).await?,
            None if bindings.is_empty() && id >> 32 == 0 => columns.iter().map(|name| quote::name(name)).collect(),
            None => return Err(Fault::Restart("a table's mapping has changed since the snapshot".into())),
        };
        Ok(Shaped { values, table, filter: binding.and_then(|binding| Some(binding.rule.filter.as_ref()?.sql())) })
    }

    pub async fn start(&mut self, part: Part) -> Result<()> {
        self.begin().await?;
        let Shaped { values, table, filter } = self.open(part.table, &part.columns).await?;
        let blocks =
            part.blocks.map(|blocks| format!("ctid >= '({},0)' AND ctid < '({},0)'", blocks.start, blocks.end));
        let path = if filter.is_some() { "SET LOCAL search_path TO DEFAULT;" } else { "" };
        let rows = quote::join(blocks.into_iter().chain(filter).chain(["true".into()]), " AND ");
        let (values, format) = (values.join(", "), if part.binary { "binary" } else { "text" });
        let copy = format!(
            "SET LOCAL synchronize_seqscans = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL enable_seqscan = off;
             {path} COPY (SELECT {values} FROM {table} WHERE {rows}) TO STDOUT (FORMAT {format}); COMMIT"
        );
        self.wire.start(&copy).await
    }

    pub async fn ask(&mut self, Question { tables, comparison, query }: Question) -> Result<()> {
        self.begin().await?;
        let (names, casts): (Vec<_>, Vec<_>) =
            comparison.columns.iter().map(|column| (column.name.clone(), column.cast)).unzip();
        let types: Vec<Option<String>> = self.wire.json(TYPE_NAMES, &[&to_json(&casts)]).await?;
        let convert = |(value, declared): (&String, &Option<String>)| match declared {
            Some(declared) => {
                format!(
                    "(CASE pg_catalog.num_nulls({value}) WHEN 0 THEN pg_catalog.format('%s', {value}) END)::{declared}"
                )
            }
            None => value.clone(),
        };
        let (mut feeders, mut is_filtered) = (Vec::new(), false);
        for id in tables {
            let Shaped { values, table, filter } = self.open(id, &names).await?;
            is_filtered |= filter.is_some();
            let values = quote::join(values.iter().zip(&types).map(convert), ", ");
            feeders.push(format!("SELECT {values} FROM {table} WHERE {}", filter.as_deref().unwrap_or("true")));
        }
        self.wire.start(&comparison.statements(&feeders.join(" UNION ALL "), &query, is_filtered)).await
    }

    /// The next piece of what was started, packed.
    pub async fn piece(&mut self, packing: Packing) -> Result<Option<Bytes>> {
        Ok(self.wire.piece().await.map_err(snapshot::outdated)?.map(|piece| packing.pack(&piece, Vec::new()).into()))
    }

    /// Sends all the pieces, and then an empty message.
    pub async fn send(&mut self, to: &mut Outgoing) -> Result<()> {
        while let Some(piece) = self.piece(to.packing).await? {
            to.send_raw(piece).await?;
        }
        to.send_raw(Bytes::new()).await
    }
}

/// What to select for these columns of a table that a rule shapes. A history starts with a row of the kind `copy` for each.
async fn shaped(
    wire: &mut Wire,
    binding: &Binding,
    table: u32,
    columns: &[String],
    position: Position,
) -> Result<Vec<String>> {
    let table = catalog::describe(wire, [table]).await?.pop().unwrap_or_default();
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
    columns.iter().map(value).collect()
}
