//! From a chunk of frames to a script. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use bumpalo::Bump;
use syncline_common::change::{Begin, Change, Event, Record};
use syncline_common::codec::Malformed;
use syncline_common::conflict::ChangeId;
use syncline_common::definition::import::Code;
use syncline_common::frame::Records;
use syncline_common::report::Counts;
use syncline_common::{Fault, Position, Result};

use super::chunk::Chunk;
use super::folding::Folding;
use super::grouping::{Barrier, Share};
use super::mapping::Mapping;
use super::script::{Origin, Script};
use super::tables::{Amendment, Resolved, Tables};
use super::{Bounds, sequences};
use crate::target::stored;
use crate::target::table::emptying;

/// A chunk smaller than this is replayed, which is as quick.
const LEAST_FOLD_BYTES: usize = 4 << 10;
const NO_SHAPE: Malformed = Malformed("a change names a shape that its frame lacks");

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
    /// It ends before a transaction that committed after this, in microseconds since the Unix epoch.
    pub committed_by: Option<i64>,
    pub counts: Counts,
    /// Whether somebody waits for it.
    pub marked: bool,
    /// The events and amendments of its last transaction.
    pub codes: Vec<Code>,
    pub amendments: Vec<Amendment>,
    /// The frame in which it ends, if that is before the chunk's end.
    pub cut_in: Option<usize>,
    /// When the transaction committed that it had to leave for being too young.
    pub held: Option<i64>,
    /// The last change that was read, whoever applies it.
    pub last: ChangeId,
    /// The source's transactions and changes in it, whoever applies them.
    transactions: u64,
    changes: u64,
}

impl Batch {
    pub fn new(position: Position, until: Option<Position>, committed_by: Option<i64>) -> Self {
        Self { position, until, committed_by, ..Self::default() }
    }
}

/// Why a chunk cannot be planned to its end.
pub enum Obstacle {
    /// The transaction that commits here is not for one import group.
    Barrier(Position),
    Stuck(Box<Stuck>),
}

/// A transaction that cannot be imported.
pub struct Stuck {
    pub commit: Position,
    pub table: Option<u32>,
    pub fault: Fault,
}

enum Halt {
    Barrier,
    Fault(Fault),
}

impl From<Barrier> for Halt {
    fn from(_: Barrier) -> Self {
        Halt::Barrier
    }
}

impl From<Malformed> for Halt {
    fn from(malformed: Malformed) -> Self {
        Halt::Fault(malformed.into())
    }
}

/// A record, traced from its number.
pub struct Found<'a> {
    pub id: ChangeId,
    pub record: Record<'a>,
    pub tables: Vec<&'a Resolved>,
}

impl<'a> Found<'a> {
    pub fn change(&self) -> Option<(&'a Mapping, Change<'a>)> {
        let Record::Change { change, .. } = self.record else { return None };
        Some((self.tables.first()?.mapping.as_ref().ok()?, change))
    }
}

/// The shapes of each frame of a chunk.
pub fn resolve(chunk: &Chunk, tables: &Tables) -> Result<Vec<Vec<Arc<Resolved>>>> {
    let resolved = |shape: &&[u8]| tables.get(shape).cloned().expect("the chunk's shapes have been learnt");
    chunk.frames.iter().map(|(_, body)| Ok(body.contents()?.0.iter().map(resolved).collect())).collect()
}

/// Moves `id` on past a record.
#[inline]
fn count(id: &mut ChangeId, record: &Record<'_>) {
    match record {
        Record::Begin(begin) if begin.commit != id.commit => *id = ChangeId { commit: begin.commit, number: 0 },
        Record::Change { .. } | Record::Truncate { .. } => id.number += 1,
        _ => {}
    }
}

pub struct Plan<'a> {
    pub link: &'a str,
    pub chunk: &'a Chunk,
    pub shapes: &'a [Vec<Arc<Resolved>>],
    pub tables: &'a Tables,
    pub replay: &'a Replay,
    pub share: &'a Share,
    pub bounds: &'a Bounds,
}

impl Plan<'_> {
    pub fn write(&self, script: &mut Script, batch: &mut Batch) -> Result<(), Obstacle> {
        let (arena, mut table) = (Bump::new(), None);
        let mut folding = Folding::new(script, &arena);
        match self.walk(&mut folding, batch, &mut table).and_then(|()| Ok(folding.finish()?)) {
            Ok(()) => Ok(()),
            Err(Halt::Barrier) => Err(Obstacle::Barrier(batch.last.commit)),
            Err(Halt::Fault(fault)) => {
                Err(Obstacle::Stuck(Box::new(Stuck { commit: batch.last.commit, table, fault })))
            }
        }
    }

    /// Keeps `table` at the one that it is working on.
    fn walk<'a>(&'a self, folding: &mut Folding<'a>, batch: &mut Batch, table: &mut Option<u32>) -> Result<(), Halt> {
        let (mut number, mut skipping, mut values) = (0, false, Vec::new());
        let small = self.chunk.bytes < LEAST_FOLD_BYTES;
        for (at, ((frame, body), shapes)) in self.chunk.frames.iter().zip(self.shapes).enumerate() {
            let mut records = body.contents()?.1;
            while let Some(record) = records.read()? {
                let (origin, opens) = (
                    Origin::Record(number),
                    matches!(record, Record::Begin(begin) if begin.commit != batch.last.commit),
                );
                number += 1;
                count(&mut batch.last, &record);
                let commit = batch.last.commit;
                match record {
                    Record::Begin(begin) => {
                        skipping = commit < batch.position;
                        if opens && !skipping && self.ends_before(batch, begin, &records)? {
                            (batch.position, batch.cut_in) = (commit, Some(at));
                            return Ok(());
                        }
                        skipping |= self.bounds.passes_over(commit);
                    }
                    _ if skipping => {}
                    Record::Change { shape, change } => {
                        let resolved = shapes.get(shape as usize).ok_or(NO_SHAPE)?;
                        if !resolved.applies_at(commit)
                            || !self
                                .share
                                .takes(Share::group_of(resolved.router.as_ref(), change, &mut values)?, commit)?
                        {
                            continue;
                        }
                        *table = Some(resolved.table);
                        let mapping = resolved.mapping.as_ref().map_err(|fault| Halt::Fault(fault.clone()))?;
                        if resolved.outgrew_its_groups && matches!(self.share, Share::Group(..)) {
                            return Err(Halt::Fault(Fault::Restart(format!(
                                "table {} can no longer be split",
                                mapping.shape.name
                            ))));
                        }
                        let in_order = match self.replay {
                            Replay::Tables(tables) => small || (!tables.is_empty() && tables.contains(&resolved.table)),
                            Replay::All => true,
                        };
                        folding.change(mapping, change, in_order, origin)?;
                        *match change {
                            Change::Insert { .. } => &mut batch.counts.inserts,
                            Change::Update { .. } => &mut batch.counts.updates,
                            Change::Delete { .. } => &mut batch.counts.deletes,
                        } += 1;
                    }
                    Record::Truncate { shapes: places } => {
                        self.share.takes(None, commit)?;
                        let mut targets = Vec::new();
                        for place in places {
                            let resolved = shapes.get(place as usize).ok_or(NO_SHAPE)?;
                            if resolved.applies_at(commit) {
                                targets.push(
                                    &*resolved.mapping.as_ref().map_err(|fault| Halt::Fault(fault.clone()))?.target,
                                );
                            }
                        }
                        batch.counts.truncates += targets.len() as u64;
                        let script = folding.flushed()?;
                        emptying(&targets).iter().for_each(|sql| script.once(sql, &[], origin.any()));
                    }
                    Record::Event(event) => {
                        *table = event.table();
                        self.event(folding.script, batch, *event, origin)?;
                    }
                    Record::Commit { end } => {
                        let has_changes = u64::from(batch.last.number > 0);
                        (batch.position, batch.transactions) = (end, batch.transactions + has_changes);
                        batch.changes += batch.last.number;
                        // The first import group counts transactions for all.
                        batch.counts.transactions += has_changes * u64::from(self.share.takes(Some(0), commit)?);
                        // What follows depends on what the events did.
                        if !batch.amendments.is_empty() || !batch.codes.is_empty() {
                            batch.cut_in = Some(at);
                            return Ok(());
                        }
                    }
                }
            }
            batch.position = batch.position.max(frame.header.through);
        }
        Ok(())
    }

    /// Whether the batch must end before a transaction, whose records follow. No cap splits one, or refuses the first.
    #[inline]
    fn ends_before(&self, batch: &mut Batch, begin: Begin, records: &Records<'_>) -> Result<bool, Malformed> {
        if batch.until.is_some_and(|until| begin.commit >= until) {
            return Ok(true);
        } else if batch.committed_by.is_some_and(|latest| begin.unix_micros > latest) {
            batch.held = Some(begin.unix_micros);
            return Ok(true);
        } else if self.bounds.transactions.is_some_and(|cap| batch.transactions >= cap.get()) {
            return Ok(true);
        }
        let Some(cap) = self.bounds.changes.filter(|_| batch.transactions > 0) else { return Ok(false) };
        let (mut records, mut ahead) = (records.clone(), batch.last);
        while let Some(record) = records.read()?.filter(|_| batch.changes + ahead.number <= cap.get()) {
            if matches!(record, Record::Commit { .. }) {
                return Ok(false);
            }
            count(&mut ahead, &record);
        }
        Ok(true)
    }

    fn event(&self, script: &mut Script, batch: &mut Batch, event: Event, origin: Origin) -> Result<(), Halt> {
        let commit = batch.last.commit;
        match event {
            Event::Marker => batch.marked = true,
            Event::Sequences(values) if self.share.takes(Some(0), commit)? => {
                script.pinned(|script| script.repeated(sequences::SET, &[&sequences::argument(&values)], origin.any()));
            }
            Event::Sequences(_) | Event::Branch { .. } | Event::RolledBack { .. } => {}
            Event::Code(code) => batch.codes.extend(self.share.takes(None, commit)?.then_some(code)),
            _ => {
                self.share.takes(None, commit)?;
                let Some((id, table)) = self.tables.judge(&event, commit).map_err(Halt::Fault)? else { return Ok(()) };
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

    /// Every record by its number. `id` is the last change before the chunk.
    pub fn trace(&self, mut id: ChangeId) -> Result<Vec<Found<'_>>> {
        let mut all = Vec::new();
        for ((_, body), shapes) in self.chunk.frames.iter().zip(self.shapes) {
            let mut records = body.contents()?.1;
            while let Some(record) = records.read()? {
                count(&mut id, &record);
                let places = match &record {
                    Record::Change { shape, .. } => std::slice::from_ref(shape),
                    Record::Truncate { shapes } => shapes,
                    _ => &[],
                };
                let tables = places.iter().filter_map(|place| shapes.get(*place as usize).map(Arc::as_ref)).collect();
                all.push(Found { id, record, tables });
            }
        }
        Ok(all)
    }
}
