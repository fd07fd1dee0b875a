//! From a chunk of frames to a script. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bumpalo::Bump;
use syncline_common::change::{Change, Event, Record};
use syncline_common::codec::Malformed;
use syncline_common::pg::{quote, to_json};
use syncline_common::report::Counts;
use syncline_common::{Fault, Position, Result};

use super::chunk::Chunk;
use super::fold::Fold;
use super::mapping::Mapping;
use super::script::{Origin, Script};
use super::sequences;
use super::tables::{Amendment, Resolved, Tables};
use super::write::Writer;
use crate::target::stored;
use crate::target::table::{SIGNATURE, emptying};

/// A chunk smaller than this is replayed, which is as quick.
const LEAST_FOLD_BYTES: usize = 4 << 10;
/// Folding copies a row's large values once for each update that leaves them alone. Past this, the chunk is replayed.
const MAX_MERGED_BYTES: usize = 24 << 20;

/// Which tables' changes are replayed in order. The rest are folded.
#[derive(Clone, Debug)]
pub enum Replay {
    Tables(BTreeSet<u32>),
    All,
}

/// One target transaction, as far as it has been planned.
#[derive(Default)]
pub struct Batch {
    pub position: Position,
    /// It ends before the transaction that commits here.
    pub until: Option<Position>,
    pub counts: Counts,
    /// The changes that had been counted at the last commit. A transaction with none does not count.
    counted: u64,
    /// Whether somebody waits for it.
    pub marked: bool,
    pub amendments: Vec<Amendment>,
    /// Whether it ends before the chunk does.
    pub cut_short: bool,
}

impl Batch {
    pub fn new(position: Position, until: Option<Position>) -> Self {
        Self { position, until, ..Self::default() }
    }
}

/// A transaction that cannot be imported, whatever the target would say.
pub struct Stuck {
    pub commit: Position,
    pub table: Option<u32>,
    pub fault: Fault,
}

/// The shapes of each frame of a chunk.
pub fn resolve(chunk: &Chunk, tables: &Tables) -> Result<Vec<Vec<Arc<Resolved>>>> {
    let resolved = |shape: &&[u8]| tables.get(shape).cloned().expect("the chunk's shapes have been learnt");
    chunk.frames.iter().map(|(_, body)| Ok(body.contents()?.0.iter().map(resolved).collect())).collect()
}

struct Planner<'a> {
    script: &'a mut Script,
    writer: Writer<'a>,
    arena: &'a Bump,
    /// By the table's id on the source.
    folds: foldhash::HashMap<u32, Fold<'a>>,
    /// The signatures that the folded tables were taken to have, by their ids on the target.
    assumed: BTreeMap<u32, &'a str>,
}

pub struct Plan<'a> {
    pub link: &'a str,
    pub chunk: &'a Chunk,
    pub shapes: &'a [Vec<Arc<Resolved>>],
    pub tables: &'a Tables,
    pub replay: &'a Replay,
}

impl Plan<'_> {
    pub fn write(&self, script: &mut Script, batch: &mut Batch) -> Result<(), Box<Stuck>> {
        let arena = Bump::new();
        let (writer, folds, assumed) = Default::default();
        let mut planner = Planner { script, writer, arena: &arena, folds, assumed };
        let (mut commit, mut table) = (batch.position, None);
        let outcome = self.walk(&mut planner, batch, &mut commit, &mut table).and_then(|()| Ok(planner.finish()?));
        outcome.map_err(|fault| Box::new(Stuck { commit, table, fault }))
    }

    /// Keeps `commit` and `table` at the transaction and the table that it is working on.
    fn walk<'a>(
        &'a self,
        planner: &mut Planner<'a>,
        batch: &mut Batch,
        commit: &mut Position,
        table: &mut Option<u32>,
    ) -> Result<()> {
        let (mut number, mut skipping) = (0, false);
        let small = self.chunk.bytes < LEAST_FOLD_BYTES;
        for ((header, body), shapes) in self.chunk.frames.iter().zip(self.shapes) {
            let shape =
                |place: u32| shapes.get(place as usize).ok_or(Malformed("a change names a shape that its frame lacks"));
            let mut records = body.contents()?.1;
            while let Some(record) = records.read()? {
                number += 1;
                match record {
                    Record::Begin(begin) if batch.until.is_some_and(|until| begin.commit >= until) => {
                        (batch.position, batch.cut_short) = (batch.position.max(begin.commit), true);
                        return Ok(());
                    }
                    Record::Begin(begin) => (*commit, skipping) = (begin.commit, begin.commit < batch.position),
                    _ if skipping => {}
                    Record::Change { shape: place, change } => {
                        let resolved = shape(place)?;
                        if resolved.applies_at(*commit) {
                            *table = Some(resolved.table);
                            let mapping = resolved.mapping.as_ref().map_err(Clone::clone)?;
                            let in_order = match self.replay {
                                Replay::Tables(tables) => {
                                    small || (!tables.is_empty() && tables.contains(&resolved.table))
                                }
                                Replay::All => true,
                            };
                            planner.change(mapping, change, in_order, Origin::Record(number))?;
                            *match change {
                                Change::Insert { .. } => &mut batch.counts.inserts,
                                Change::Update { .. } => &mut batch.counts.updates,
                                Change::Delete { .. } => &mut batch.counts.deletes,
                            } += 1;
                        }
                    }
                    Record::Truncate { shapes: places } => {
                        let mut targets = Vec::new();
                        for place in places {
                            let resolved = shape(place)?;
                            if resolved.applies_at(*commit) {
                                targets.push(&*resolved.mapping.as_ref().map_err(Clone::clone)?.target);
                            }
                        }
                        planner.flush_all()?;
                        batch.counts.truncates += targets.len() as u64;
                        emptying(&targets)
                            .iter()
                            .for_each(|sql| planner.script.once(sql, &[], Origin::Record(number).any()));
                    }
                    Record::Event(event) => {
                        *table = event.table();
                        self.event(planner.script, batch, &event, *commit, Origin::Record(number))?;
                    }
                    Record::Commit { end } => {
                        batch.counts.transactions += u64::from(batch.counts.changes() > batch.counted);
                        (batch.position, batch.counted) = (end, batch.counts.changes());
                        // What follows must be read with the tables as they now are.
                        if !batch.amendments.is_empty() {
                            batch.cut_short = true;
                            return Ok(());
                        }
                    }
                }
            }
            batch.position = batch.position.max(header.through);
        }
        Ok(())
    }

    fn event(
        &self,
        script: &mut Script,
        batch: &mut Batch,
        event: &Event,
        commit: Position,
        origin: Origin,
    ) -> Result<()> {
        match event {
            Event::Marker => batch.marked = true,
            Event::Sequences(values) => {
                script.pinned(|script| script.repeated(sequences::SET, &[&sequences::argument(values)], origin.any()))
            }
            _ => {
                let Some((id, table)) = self.tables.judge(event, commit)? else { return Ok(()) };
                let sql = match &table {
                    Some(table) => stored::put_table(self.link, &table.source, table.snapshot, table.loading),
                    None => stored::forget_table(self.link, id),
                };
                script.pinned(|script| script.once(&sql, &[], Origin::Link.any()));
                batch.amendments.push((id, table));
            }
        }
        Ok(())
    }

    /// The record of this number, with its transaction's position and its shape.
    pub fn find(&self, wanted: u32) -> Result<(Position, Record<'_>, Option<&Resolved>)> {
        let (mut number, mut commit) = (0, Position::default());
        for ((_, body), shapes) in self.chunk.frames.iter().zip(self.shapes) {
            let mut records = body.contents()?.1;
            while let Some(record) = records.read()? {
                number += 1;
                match record {
                    Record::Begin(begin) => commit = begin.commit,
                    Record::Change { shape, .. } if number == wanted => {
                        return Ok((commit, record, shapes.get(shape as usize).map(Arc::as_ref)));
                    }
                    _ if number == wanted => return Ok((commit, record, None)),
                    _ => {}
                }
            }
        }
        Err(Malformed("a statement belongs to no record").into())
    }
}

impl<'a> Planner<'a> {
    #[inline]
    fn change(
        &mut self,
        mapping: &'a Mapping,
        change: Change<'a>,
        in_order: bool,
        origin: Origin,
    ) -> Result<(), Malformed> {
        let table = mapping.shape.table;
        if mapping.target.traits.reacts {
            // Its triggers may read any table.
            self.flush_all()?;
        } else if self.arena.allocated_bytes() > MAX_MERGED_BYTES {
            self.flush(table)?;
        } else if !in_order {
            let mut fold = self.folds.entry(table).or_insert_with(|| Fold::new(mapping, self.arena));
            if !std::ptr::eq(fold.mapping, mapping) {
                self.flush(table)?;
                fold = self.folds.entry(table).or_insert_with(|| Fold::new(mapping, self.arena));
            }
            if fold.add(change)? {
                return Ok(());
            }
            self.flush(table)?;
        }
        self.writer.change(self.script, mapping, change, origin)
    }

    fn flush(&mut self, table: u32) -> Result<(), Malformed> {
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
        let tables: BTreeSet<u32> = self.folds.keys().copied().collect();
        tables.into_iter().try_for_each(|table| self.flush(table))?;
        self.folds.shrink_to_fit();
        Ok(())
    }

    /// Folding and binary COPY both rest on a table's description, so that is checked while the table is locked.
    fn finish(&mut self) -> Result<(), Malformed> {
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
