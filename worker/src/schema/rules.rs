//! What a difference between two descriptions of a table means. No I/O.

use std::collections::BTreeMap;

use syncline_common::Position;
use syncline_common::change::{Description, Event, Occasion};
use syncline_common::definition::rule::Mode;
use syncline_common::mapped::TableId;
use syncline_common::pg::catalog::{Column, Table};
use syncline_common::pg::design::{Design, Part};
use syncline_common::pg::quote;

use crate::target::stored::StoredTable;

/// Whether an event that commits here is news, and not part of its table's copy.
pub fn concerns(tables: &BTreeMap<TableId, StoredTable>, event: &Event, commit: Position) -> bool {
    event.table().and_then(|id| tables.get(&id)?.snapshot).is_none_or(|snapshot| commit >= snapshot)
}

/// Whether it is one that `ddl = "pause"` waits before.
pub fn changes_schema(tables: &BTreeMap<TableId, StoredTable>, event: &Event, commit: Position) -> bool {
    let own = event.table().and_then(|id| tables.get(&id)).map(|own| &own.source);
    concerns(tables, event, commit)
        && match event {
            Event::Defined(now) => {
                now.occasion == Occasion::Rewritten
                    || own.or(now.before.as_ref()).is_none_or(|before| differs(before, &now.table))
            }
            Event::Unlinked { .. } | Event::Unpublished { .. } => false,
            _ => true,
        }
}

/// Whether the target needs anything but other rows.
pub fn differs(before: &Table, now: &Table) -> bool {
    let essence = |table: &Table| {
        let mut design = Design { edition: 0, refilled: 0, unlogged: false, ..table.design.clone() };
        design.columns.iter_mut().for_each(|column| column.backfill = None);
        design.parts = design.parts.into_iter().map(|part| Part { id: 0, ..part }).collect();
        design.parts.sort_by(|one, other| one.name.cmp(&other.name));
        (
            table.name.clone(),
            design,
            table.columns.iter().map(|column| Column { version: 0, ..column.clone() }).collect::<Vec<_>>(),
        )
    };
    essence(before) != essence(now)
}

pub fn added<'a>(before: &'a Table, now: &'a Table) -> impl Iterator<Item = &'a Column> {
    now.columns.iter().filter(|column| before.counterpart(column).is_none())
}

/// The columns that may have been given new values, as far as the catalog tells after the event. It says the same of one
/// with a backfill after any rewrite, since that clears the backfill.
fn suspects<'a>(before: &'a Table, now: &'a Table) -> impl Iterator<Item = &'a Column> {
    let rewritten = before.file != now.file && (now.toast.is_none() || before.toast != now.toast);
    before.columns.iter().filter(move |earlier| {
        rewritten && now.counterpart(earlier).is_some_and(|column| column.version != earlier.version)
    })
}

/// Whether the source has values that it has not logged. Once a table has been rewritten, its catalog no longer says
/// what an added column held in the old rows.
pub fn lacks_rows(before: &Table, Description { table: now, occasion, watched, .. }: &Description) -> bool {
    *occasion == Occasion::Rewritten
        || (*occasion == Occasion::Found && !watched && suspects(before, now).next().is_some())
        || (*occasion == Occasion::Found && before.file != now.file && added(before, now).next().is_some())
        || (before.design.unlogged && !now.design.unlogged)
}

/// Whether the target's old rows read another value for an added column than the source's do.
pub fn backfill_differs(actual: &Table, before: &Table, now: &Table) -> bool {
    added(before, now).any(|column| {
        actual
            .column(&column.name)
            .is_some_and(|own| !own.generated() && actual.design_of(own).backfill != now.design_of(column).backfill)
    })
}

pub fn renames_a_column(before: &Table, now: &Table) -> bool {
    now.columns.iter().any(|column| before.counterpart(column).is_some_and(|old| old.name != column.name))
}

/// The columns that rows of `now` would not find on the target.
pub fn missing<'a>(actual: &'a Table, now: &'a Table) -> impl Iterator<Item = String> {
    let lacking = now.columns.iter().filter(|column| !column.generated() && actual.column(&column.name).is_none());
    lacking.map(|column| format!("it has no column {}", quote::shown(&column.name)))
}

/// Says when a pending table is to be copied. An unlogged one has no rows to copy, until it is made logged and so rewritten.
pub fn schedule(record: StoredTable, commit: Position, due: Position) -> Option<StoredTable> {
    match record.snapshot {
        Some(_) => Some(record),
        None if record.source.design.unlogged => {
            record.is_ours().then_some(StoredTable { snapshot: Some(commit), loading: false, ..record })
        }
        None => Some(StoredTable { due: Some(due), ..record }),
    }
}

/// The part of a later description that rows need before it: the columns that it adds.
pub fn foreseen(before: &Table, later: Description) -> Description {
    let (mut table, rewritten) = (before.clone(), lacks_rows(before, &later));
    for column in added(before, &later.table).filter(|column| before.column(&column.name).is_none()) {
        table.columns.push(Column { not_null: false, ..column.clone() });
        table.design.columns.push(later.table.design_of(column).clone());
    }
    Description {
        table,
        occasion: if rewritten { Occasion::Rewritten } else { Occasion::Altered },
        misfit: None,
        ..later
    }
}

/// How a table has changed, if import would have had to know at once: rows may have come between the change and its discovery.
pub fn unfollowable(before: &Table, now: &Table) -> Option<String> {
    if before.name != now.name {
        return Some(format!("was renamed to {}", now.name));
    } else if before.ancestry != now.ancestry {
        return Some("was attached or detached".into());
    }
    before.columns.iter().find_map(|earlier| {
        let name = quote::shown(&earlier.name);
        match now.counterpart(earlier) {
            _ if earlier.number < 0 => None,
            None if now.mode() == Mode::History => None,
            None => Some(format!("lost its column {name}")),
            Some(column) if earlier.name != column.name => {
                Some(format!("had a column renamed to {}", quote::shown(&column.name)))
            }
            Some(column) if (earlier.type_id, earlier.modifier) != (column.type_id, column.modifier) => {
                Some(format!("has a new type for column {name}"))
            }
            Some(_)
                if before.design_of(earlier).backfill.is_none()
                    && suspects(before, now).any(|suspect| suspect == earlier) =>
            {
                Some(format!("was rewritten when column {name} was altered"))
            }
            Some(column) if earlier.generated() != column.generated() => {
                Some(format!("no longer generates column {name}"))
            }
            Some(_) => None,
        }
    })
}
