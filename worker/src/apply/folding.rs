//! The folds of all tables in a chunk, and when each must be written out. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use bumpalo::Bump;
use syncline_common::change::Change;
use syncline_common::codec::Malformed;
use syncline_common::mapped::TableId;
use syncline_common::pg::{quote, to_json};

use super::fold::Fold;
use super::mapping::Mapping;
use super::script::{Origin, Script};
use super::write::Writer;
use crate::target::table::SIGNATURE;

/// Folding copies a row's large values once for each update that leaves them alone. Past this, the chunk is replayed.
const MAX_MERGED_BYTES: usize = 24 << 20;

/// How much of the source's order a table's changes keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Care {
    Fold,
    /// For a table in which unique values pass from row to row.
    FoldInTurn,
    Replay,
}

pub struct Folding<'a> {
    pub script: &'a mut Script,
    writer: Writer<'a>,
    arena: &'a Bump,
    /// By the table's id on the source.
    folds: foldhash::HashMap<TableId, Fold<'a>>,
    /// The signatures that the folded tables were taken to have, by their ids on the target.
    assumed: BTreeMap<u32, &'a str>,
}

impl<'a> Folding<'a> {
    pub fn new(script: &'a mut Script, arena: &'a Bump) -> Self {
        let (writer, folds, assumed) = Default::default();
        Self { script, writer, arena, folds, assumed }
    }

    /// The script, with all that came before written to it.
    pub fn flushed(&mut self) -> Result<&mut Script, Malformed> {
        self.flush_all().map(|()| &mut *self.script)
    }

    /// A fold takes a merge table for any other. It fails unless that gives the same, and only replay `merges`.
    #[inline]
    pub fn change(
        &mut self,
        mapping: &'a Mapping,
        change: Change<'a>,
        care: Care,
        merges: bool,
        origin: Origin,
    ) -> Result<(), Malformed> {
        let table = mapping.shape.table;
        if mapping.target.traits.reacts {
            // Its triggers may read any table.
            self.flush_all()?;
        } else if self.arena.allocated_bytes() > MAX_MERGED_BYTES {
            self.flush(table)?;
        } else if care != Care::Replay {
            let new = || Fold::new(mapping, self.arena, care == Care::FoldInTurn);
            let mut fold = self.folds.entry(table).or_insert_with(new);
            if !std::ptr::eq(fold.mapping, mapping) {
                let next = new();
                self.flush(table)?;
                fold = self.folds.entry(table).or_insert(next);
            }
            if fold.add(change)? {
                return Ok(());
            }
            self.flush(table)?;
        }
        match merges {
            true => self.writer.merge(self.script, mapping, change, origin),
            false => self.writer.change(self.script, mapping, change, origin),
        }
    }

    fn flush(&mut self, table: TableId) -> Result<(), Malformed> {
        let Some(fold) = self.folds.remove(&table) else { return Ok(()) };
        let (mapping, net, writer, script) = (fold.mapping, fold.finish()?, &mut self.writer, &mut *self.script);
        self.assumed.insert(mapping.target.table.id, &mapping.target.traits.signature);
        writer.absences(script, mapping, &net.absences)?;
        writer.deletes(script, mapping, &net.deletes)?;
        net.moves.into_iter().try_for_each(|change| writer.change(script, mapping, change, Origin::Folded(table)))?;
        net.updates.iter().try_for_each(|(set, rows)| writer.updates(script, mapping, set, rows))?;
        writer.inserts(script, mapping, &net.inserts)
    }

    fn flush_all(&mut self) -> Result<(), Malformed> {
        if self.folds.is_empty() {
            return Ok(());
        }
        let tables: BTreeSet<TableId> = self.folds.keys().copied().collect();
        tables.into_iter().try_for_each(|table| self.flush(table))?;
        self.folds.shrink_to_fit();
        Ok(())
    }

    /// Folding and binary COPY both rest on a table's description, so that is checked while the table is locked.
    pub fn finish(&mut self) -> Result<(), Malformed> {
        self.flush_all()?;
        if !self.assumed.is_empty() {
            let sql = format!(
                "SELECT FROM unnest($1::oid[]) WITH ORDINALITY AS c (oid, place) WHERE $2::jsonb ->> (place::int - 1) = {SIGNATURE}"
            );
            let (ids, signatures) =
                (quote::ids(self.assumed.keys().copied()), to_json(&self.assumed.values().collect::<Vec<_>>()));
            self.script.pinned(|script| {
                script.repeated(&sql, &[&ids, &signatures], Origin::Assumptions.rows(self.assumed.len()))
            });
        }
        Ok(())
    }
}
