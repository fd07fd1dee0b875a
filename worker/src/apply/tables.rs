//! What import knows of each table: its record on the target, its description there, and a mapping for each shape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::HashMap;
use syncline_common::change::{Event, Form, Shape};
use syncline_common::mapped::{Mapped, TableId};
use syncline_common::pg::catalog::Table;
use syncline_common::pg::{Sql, Wire, quote};
use syncline_common::{Fault, Position, Result, codec};

use super::grouping::{Grouping, Router};
use super::mapping::Mapping;
use crate::target::stored::{StoredTable, is_loading};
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

/// A change to the link's record of a table. None forgets it.
pub type Amendment = (TableId, Option<StoredTable>);

#[derive(Default)]
pub struct Tables {
    stored: BTreeMap<TableId, StoredTable>,
    shapes: HashMap<Box<[u8]>, Arc<Resolved>>,
    /// Those that events have asked about, by their ids on the source.
    targets: HashMap<TableId, Option<Arc<Target>>>,
    grouping: Option<Arc<Grouping>>,
}

impl Tables {
    pub fn new(stored: BTreeMap<TableId, StoredTable>) -> Self {
        Self { stored, ..Self::default() }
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

    pub fn amend(&mut self, (id, table): Amendment) {
        self.doubt(Some(id));
        match table {
            Some(table) => self.stored.insert(id, table),
            None => self.stored.remove(&id),
        };
    }

    /// Looks up the shapes that are new, and the tables that `events` are about.
    pub async fn learn(&mut self, wire: &mut Wire, shapes: BTreeSet<&[u8]>, events: BTreeSet<TableId>) -> Result<()> {
        let new = shapes.into_iter().filter(|shape| !self.shapes.contains_key(*shape));
        let new: Vec<(&[u8], Shape)> = new.map(|bytes| Ok((bytes, codec::decode(bytes)?))).collect::<Result<_>>()?;
        let ids: BTreeSet<TableId> = new.iter().map(|(_, shape)| shape.table).chain(events).collect();
        let (ids, names): (Vec<TableId>, Vec<_>) =
            ids.iter().filter_map(|id| Some((*id, &self.stored.get(id)?.source.name))).unzip();
        self.targets.clear();
        if !ids.is_empty() {
            let forms = new.iter().flat_map(|(_, shape)| &shape.columns).map(|column| column.form);
            let types = forms.filter_map(|form| if let Form::Binary(id) = form { Some(id) } else { None }).collect();
            let targets = with_catalog(wire, async |wire| Target::load(wire, &names, types).await).await?;
            self.targets.extend(ids.into_iter().zip(targets));
        }
        for (bytes, mut shape) in new {
            let (table, snapshot) = (
                shape.table,
                self.stored.get(&shape.table).filter(|table| !table.behind).and_then(|table| table.snapshot),
            );
            let (router, width) =
                (self.grouping.as_ref().map(|grouping| grouping.router(&shape)), shape.filter_width());
            let for_filter = shape.columns.drain(..width).map(|column| column.form).collect();
            let mut mapping = self.map(shape);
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

    fn map(&self, shape: Shape) -> Result<Mapping> {
        let gone = || Fault::Restart(format!("table {} is missing on the target", shape.name));
        let (stored, target) =
            self.stored.get(&shape.table).zip(self.targets.get(&shape.table).cloned().flatten()).ok_or_else(gone)?;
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
        } else if shape.name != source.name {
            return Err(Fault::SchemaChanged { table, change: format!("was renamed to {}", shape.name) });
        } else if let Some(column) = retyped {
            return Err(Fault::SchemaChanged {
                table,
                change: format!("has a new type for column {}", quote::shown(&column.name)),
            });
        }
        Mapping::new(serial(), shape, target).map_err(|cause| Fault::Mismatch { table, cause })
    }

    /// What follows from an event about a table, which committed at `commit`.
    pub fn judge(&self, event: &Event, commit: Position) -> Result<Option<Amendment>> {
        let Some(id) = event.table() else { return Ok(None) };
        let stored = self.stored.get(&id);
        let Some((stored, snapshot)) = stored.and_then(|stored| Some((stored, stored.snapshot?))) else {
            let pending = |table: &Table| StoredTable::pending(table, is_loading(&self.stored, table));
            return Ok(if let Event::Defined(table) = event { Some((id, Some(pending(table)))) } else { None });
        };
        let table = stored.source.name.to_string();
        let change = match (event, self.targets.get(&id).cloned().flatten()) {
            _ if commit < snapshot => return Ok(None),
            (Event::Unlinked { .. }, _) | (Event::Dropped { .. }, None) => return Ok(Some((id, None))),
            (_, None) => return Err(Fault::Restart(format!("table {table} is missing on the target"))),
            (Event::Defined(now), Some(target)) => match unfollowable(&stored.source, now) {
                Some(change) => change,
                None => {
                    let misfits = target.misfits(now, |column| stored.source.column(&column.name).is_some());
                    // A dropped column stays on record, since the target keeps its old values under that name.
                    let mut source = Table::clone(now);
                    source
                        .columns
                        .extend(stored.source.columns.iter().filter(|old| now.column(&old.name).is_none()).cloned());
                    return match misfits.is_empty() {
                        true => Ok(Some((id, Some(StoredTable { source, ..stored.clone() })))),
                        false => {
                            Err(Fault::Mismatch { table, cause: format!("on the target, {}", misfits.join("; ")) })
                        }
                    };
                }
            },
            (Event::Dropped { .. }, _) => "was dropped".into(),
            _ => "was taken out of the link's publication".into(),
        };
        Err(Fault::SchemaChanged { table, change })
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

/// How a table has changed, if that changed rows without logging them, or what they are called.
fn unfollowable(before: &Table, now: &Table) -> Option<String> {
    if before.name != now.name {
        return Some(format!("was renamed to {}", now.name));
    }
    if before.ancestry != now.ancestry {
        return Some("was attached or detached".into());
    }
    let rewritten = before.file != now.file && (now.toast.is_none() || before.toast != now.toast);
    now.columns.iter().find_map(|column| {
        let (name, earlier) =
            (quote::shown(&column.name), before.columns.iter().find(|earlier| earlier.number == column.number));
        match earlier {
            Some(earlier) if earlier.name != column.name => Some(format!("had a column renamed to {name}")),
            Some(earlier) if (earlier.type_id, earlier.modifier) != (column.type_id, column.modifier) => {
                Some(format!("has a new type for column {name}"))
            }
            Some(earlier) if earlier.version != column.version && rewritten => {
                Some(format!("was rewritten when column {name} was altered"))
            }
            None if column.backfilled || rewritten || before.column(&column.name).is_some() => {
                Some(format!("gained a column {name} whose values are not in the log"))
            }
            _ => None,
        }
    })
}
