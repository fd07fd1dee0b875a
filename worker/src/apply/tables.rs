//! What import knows of each table: its record on the target, its description there, and a mapping for each shape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::HashMap;
use syncline_common::change::{Form, Shape};
use syncline_common::mapped::{Mapped, TableId};
use syncline_common::pg::{Sql, Wire, quote};
use syncline_common::{Fault, Position, Result, codec};

use super::grouping::{Grouping, Router};
use super::mapping::Mapping;
use crate::schema::Amendment;
use crate::target::stored::StoredTable;
use crate::target::table::Target;

/// Several links may prepare statements in one session.
fn serial() -> u32 {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

/// What to do with the changes of one shape.
pub struct Resolved {
    pub table: TableId,
    /// Transactions that commit before this are in the table's copy. None means that it has not been copied.
    pub snapshot: Option<Position>,
    /// A fault counts only when a change of this shape is to be applied.
    pub mapping: Result<Mapping>,
    pub router: Option<Router>,
    /// Whether it is split, though it has since gained a unique index or a trigger.
    pub outgrew_its_groups: bool,
    /// The values for its filter, which come before those of `mapping`.
    pub for_filter: Vec<Form>,
}

impl Resolved {
    pub fn mapped(&self) -> Option<&Mapped> {
        self.mapping.as_ref().ok()?.shape.mapped.as_ref()
    }

    /// Whether its changes must pass a filter or a routine.
    pub fn is_edited(&self) -> bool {
        self.mapped().is_some_and(|mapped| mapped.filter.is_some() || mapped.routine.is_some())
    }

    /// For rows that a routine has made up, in a shape of its own.
    pub async fn added(wire: &mut Wire, shape: Shape) -> Result<Self> {
        let target = with_catalog(wire, async |wire| Target::load(wire, &[&shape.name], Vec::new()).await)
            .await?
            .pop()
            .flatten();
        let (table, name) = (shape.table, shape.name.to_string());
        let mapping =
            target.ok_or("it is missing on the target".into()).and_then(|target| Mapping::new(serial(), shape, target));
        let mapping = Ok(mapping.map_err(|cause| Fault::Mismatch { table: name, cause })?);
        Ok(Self { table, snapshot: None, mapping, router: None, outgrew_its_groups: false, for_filter: Vec::new() })
    }

    #[inline]
    pub fn applies_at(&self, commit: Position) -> bool {
        self.snapshot.is_some_and(|snapshot| commit >= snapshot)
    }
}

#[derive(Default)]
pub struct Tables {
    stored: BTreeMap<TableId, StoredTable>,
    shapes: HashMap<Box<[u8]>, Arc<Resolved>>,
    /// What the records were before this batch's events, one entry for each.
    undoing: Vec<Vec<Amendment>>,
    first_due: Option<Position>,
    grouping: Option<Arc<Grouping>>,
}

fn first_due(stored: &BTreeMap<TableId, StoredTable>) -> Option<Position> {
    stored.values().filter(|table| table.snapshot.is_none()).map(|table| table.due.unwrap_or_default()).min()
}

impl Tables {
    pub fn new(stored: BTreeMap<TableId, StoredTable>) -> Self {
        Self { first_due: first_due(&stored), stored, ..Self::default() }
    }

    pub fn stored(&self) -> &BTreeMap<TableId, StoredTable> {
        &self.stored
    }

    pub fn route_by(&mut self, grouping: Option<&Arc<Grouping>>) {
        if self.grouping.as_ref() != grouping {
            self.grouping = grouping.cloned();
            self.doubt(None);
        }
    }

    pub fn get(&self, shape: &[u8]) -> Option<&Arc<Resolved>> {
        self.shapes.get(shape)
    }

    /// Has a table, or all of them, looked up afresh.
    pub fn doubt(&mut self, table: Option<TableId>) {
        self.shapes.retain(|_, resolved| table.is_some_and(|table| resolved.table != table));
    }

    /// It holds until the batch is kept or undone. A change to one table may reach others, so all are looked up afresh.
    pub fn amend(&mut self, amendments: Vec<Amendment>) {
        self.doubt(None);
        let earlier = amendments.into_iter().map(|amendment| self.replace(amendment)).collect();
        self.undoing.push(earlier);
    }

    fn replace(&mut self, (id, table): Amendment) -> Amendment {
        match table {
            Some(table) => (id, self.stored.insert(id, table)),
            None => (id, self.stored.remove(&id)),
        }
    }

    /// Returns whether the batch had followed an event about the schema.
    pub fn keep(&mut self) -> bool {
        let amended = !std::mem::take(&mut self.undoing).is_empty();
        if amended {
            self.first_due = first_due(&self.stored);
        }
        amended
    }

    pub fn undo(&mut self) {
        while let Some(earlier) = self.undoing.pop() {
            self.doubt(None);
            earlier.into_iter().for_each(|earlier| drop(self.replace(earlier)));
        }
    }

    /// When the next copy is due, if any table waits for one.
    pub fn first_due(&self) -> Option<Position> {
        self.first_due
    }

    /// Looks up the shapes that are new.
    pub async fn learn(&mut self, wire: &mut Wire, shapes: BTreeSet<&[u8]>) -> Result<()> {
        let new = shapes.into_iter().filter(|shape| !self.shapes.contains_key(*shape));
        let new: Vec<(&[u8], Shape)> = new.map(|bytes| Ok((bytes, codec::decode(bytes)?))).collect::<Result<_>>()?;
        let ids: BTreeSet<TableId> = new.iter().map(|(_, shape)| shape.table).collect();
        let (ids, names): (Vec<TableId>, Vec<_>) =
            ids.iter().filter_map(|id| Some((*id, &self.stored.get(id)?.source.name))).unzip();
        let mut found = HashMap::<TableId, Option<Arc<Target>>>::default();
        if !ids.is_empty() {
            let forms = new.iter().flat_map(|(_, shape)| &shape.columns).map(|column| column.form);
            let types = forms.filter_map(|form| if let Form::Binary(id) = form { Some(id) } else { None }).collect();
            let targets = with_catalog(wire, async |wire| Target::load(wire, &names, types).await).await?;
            found.extend(ids.into_iter().zip(targets));
        }
        for (bytes, mut shape) in new {
            let (table, snapshot) = (
                shape.table,
                self.stored.get(&shape.table).filter(|table| !table.behind).and_then(|table| table.snapshot),
            );
            let (router, width) =
                (self.grouping.as_ref().map(|grouping| grouping.router(&shape)), shape.filter_width());
            let for_filter = shape.columns.drain(..width).map(|column| column.form).collect();
            let mut mapping = self.map(shape, found.get(&table).cloned().flatten());
            if let Ok(mapping) = &mut mapping {
                fix_constants(wire, mapping).await?;
            }
            let whole =
                mapping.as_ref().is_ok_and(|mapping| !mapping.target.traits.splittable || mapping.target.traits.reacts);
            let outgrew_its_groups = whole && matches!(router, Some(Router::Split { .. }));
            self.shapes.insert(
                bytes.into(),
                Arc::new(Resolved { table, snapshot, mapping, router, outgrew_its_groups, for_filter }),
            );
        }
        Ok(())
    }

    fn map(&self, shape: Shape, target: Option<Arc<Target>>) -> Result<Mapping> {
        let gone = || Fault::Restart(format!("table {} is missing on the target", shape.name));
        let (stored, target) = self.stored.get(&shape.table).zip(target).ok_or_else(gone)?;
        if stored.target.is_some_and(|id| id != target.table.id) {
            return Err(gone());
        }
        let (table, source) = (stored.source.name.to_string(), &stored.source);
        let retyped = shape.columns.iter().find(|sent| {
            source
                .column(&sent.name)
                .is_some_and(|known| (known.type_id, known.modifier) != (sent.type_id, sent.modifier))
        });
        if let Some(change) = shape.misfit {
            return Err(Fault::SchemaChanged { table, change });
        } else if let Some(column) = shape.columns.iter().find(|sent| source.column(&sent.name).is_none()) {
            return Err(Fault::SchemaChanged {
                table,
                change: format!("has a new or renamed column {}", quote::shown(&column.name)),
            });
        } else if let Some(column) = retyped {
            return Err(Fault::SchemaChanged {
                table,
                change: format!("has a new type for column {}", quote::shown(&column.name)),
            });
        }
        Mapping::new(serial(), shape, target).map_err(|cause| Fault::Mismatch { table, cause })
    }
}

/// Constants travel as text, which would keep rows that are otherwise binary from going in by COPY.
async fn fix_constants(wire: &mut Wire, Mapping { shape, columns, target, .. }: &mut Mapping) -> Result<()> {
    let Some(constants) = shape.mapped.as_ref().map(|mapped| &mapped.constants) else { return Ok(()) };
    for (sent, bound) in
        shape.columns.iter().zip(columns).filter(|_| shape.columns.iter().any(|sent| sent.form != Form::Text))
    {
        let is_portable =
            target.table.column(&sent.name).is_some_and(|own| target.types.binary_as(own.type_id).is_some());
        let Some(value) = constants.get(&sent.name).filter(|_| is_portable && !bound.is_array) else { continue };
        // An array's one element follows 24 bytes.
        let bytes = format!("pg_catalog.array_send(ARRAY[{}::{}])", quote::literal(value), bound.base);
        let sql = format!(
            "SELECT pg_catalog.to_json(ARRAY(SELECT pg_catalog.get_byte(b, pg_catalog.generate_series(24, pg_catalog.length(b) - 1)) FROM {bytes} AS b))"
        );
        bound.fixed = wire.json(&sql, &[]).await?;
    }
    Ok(())
}

/// Reads the catalog under the pinned `search_path`, in a session that otherwise has the database's own.
pub async fn with_catalog<T>(wire: &mut Wire, work: impl AsyncFnOnce(&mut Wire) -> Result<T>) -> Result<T> {
    wire.run("SET search_path = pg_catalog, pg_temp").await?;
    let value = work(wire).await?;
    wire.run("RESET search_path").await.map(|()| value)
}
