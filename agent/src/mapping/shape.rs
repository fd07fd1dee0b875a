//! The table that a binding gives the target. No I/O.

use std::collections::BTreeSet;

use syncline_common::definition::rule::Mode;
use syncline_common::mapped::{TableId, table_id};
use syncline_common::pg::catalog::{Column, Filled, Table};
use syncline_common::pg::design::{ColumnDesign, Design, Part, PartKind};
use syncline_common::pg::quote;

use super::binding::{Index, MAX_COLUMNS, chooses, is_sent, renamed};
use super::{Binding, Slot};

/// How much of a table's name goes into those of its indexes.
const STEM_BYTES: usize = 54;

impl Binding {
    /// The target's columns, given the source's.
    pub fn layout<'a>(&self, columns: impl Iterator<Item = &'a String>) -> Vec<(String, Slot)> {
        let chosen: Vec<(usize, &String)> = columns.enumerate().filter(|(_, name)| chooses(&self.rule, name)).collect();
        let side = |prefix: &str, slot: fn(usize) -> Slot| -> Vec<(String, Slot)> {
            chosen.iter().map(|(at, name)| (format!("{prefix}{}", renamed(&self.rule, name)), slot(*at))).collect()
        };
        let constants =
            self.mapped.constants.iter().map(|(name, value)| (name.clone(), Slot::Constant(value.clone()))).collect();
        if self.rule.mode != Mode::History {
            return [side("", Slot::New), constants].concat();
        }
        let change =
            [("kind", Slot::Kind), ("time", Slot::Time), ("position", Slot::Position), ("number", Slot::Number)];
        [
            change.map(|(name, slot)| (format!("change_{name}"), slot)).into(),
            constants,
            side("old_", Slot::Old),
            side("new_", Slot::New),
        ]
        .concat()
    }

    /// The table as its worker is told of it.
    pub fn describe(&self, table: &Table) -> Table {
        if self.keeps_shape {
            return Table { mapped: Some(self.mapped.clone()), ..table.clone() };
        }
        let (history, mut designs) = (self.rule.mode == Mode::History, Vec::new());
        let column = |(name, slot): (String, Slot)| match (&slot, slot.own_type()) {
            (Slot::New(at) | Slot::Old(at), _) => {
                let source = &table.columns[*at];
                let number =
                    if matches!(slot, Slot::Old(_)) { source.number + MAX_COLUMNS as i16 } else { source.number };
                designs.push(ColumnDesign {
                    number,
                    backfill: table.design_of(source).backfill.clone().filter(|_| !history),
                    ..ColumnDesign::default()
                });
                Column {
                    name,
                    number,
                    not_null: source.not_null && !history,
                    filled: Filled::Plainly,
                    collation: None,
                    ..source.clone()
                }
            }
            (_, own) => {
                let (type_id, declared) = own.unwrap_or_default();
                let declared = self.rule.constants.get(&name).map_or(declared, |constant| constant.declared());
                Column {
                    name,
                    number: -1,
                    type_id,
                    modifier: -1,
                    declared: declared.into(),
                    unbounded: declared.into(),
                    collation: None,
                    filled: Filled::Plainly,
                    not_null: true,
                    version: 0,
                }
            }
        };
        let arrives = |(_, slot): &(String, Slot)| !matches!(slot, Slot::New(at) | Slot::Old(at) if !is_sent(&table.columns[*at], self.sends_stored));
        let columns = self
            .layout(table.columns.iter().map(|column| &column.name))
            .into_iter()
            .filter(arrives)
            .map(column)
            .collect();
        let Design { edition, refilled, unlogged, .. } = table.design;
        let design = Design { edition, refilled, unlogged, columns: designs, parts: self.parts(), ..Design::default() };
        Table {
            name: self.name.clone(),
            ancestry: String::new(),
            columns,
            design,
            mapped: Some(self.mapped.clone()),
            ..table.clone()
        }
    }

    pub fn id_of(&self, table: u32) -> TableId {
        table_id(table, self.mapped.variant)
    }

    /// A column that it needs by name, and that the table no longer has.
    pub fn lost_column(&self, table: &Table) -> Option<&String> {
        let filtered = self.mapped.filter.iter().flat_map(|filter| &filter.columns).map(|(name, _)| name);
        let named = self.rule.columns.iter().flatten().chain(self.rule.rename.keys());
        named.chain(&self.key).chain(filtered).find(|name| table.column(name).is_none())
    }

    /// The key and the indexes of the mapped shape. Every source of one table gives them the same names.
    fn parts(&self) -> Vec<Part> {
        let list = |columns: &[String]| quote::join(columns.iter().map(|name| quote::name(name)), ", ");
        let part = |kind: PartKind, definition: String| {
            let (id, table) = (crc32fast::hash(format!("{} {definition}", self.name).as_bytes()), &self.name.name);
            let name = match kind {
                PartKind::Constraint if table.len() <= STEM_BYTES => format!("{table}_pkey"),
                _ => format!("{}_{id:08x}", &table[..table.floor_char_boundary(STEM_BYTES)]),
            };
            Part { kind, id, name, definition, inherited: false }
        };
        let index = |index: &Index| {
            let kind = if index.unique { PartKind::UniqueIndex } else { PartKind::Index };
            part(kind, format!("USING {} ({})", quote::name(&index.method), list(&index.columns)))
        };
        let key = (!self.mapped.key.is_empty())
            .then(|| part(PartKind::Constraint, format!("PRIMARY KEY ({})", list(&self.mapped.key))));
        let mut seen = BTreeSet::new();
        key.into_iter().chain(self.indexes.iter().map(index)).filter(|part| seen.insert(part.id)).collect()
    }
}
