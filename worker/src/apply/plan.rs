//! From a chunk of frames to a script. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use bumpalo::Bump;
use syncline_common::change::{Begin, Change, Event, Record};
use syncline_common::codec::Malformed;
use syncline_common::conflict::ChangeId;
use syncline_common::definition::import::Code;
use syncline_common::frame::Records;
use syncline_common::mapped::TableId;
use syncline_common::report::Counts;
use syncline_common::{Fault, Position, Result};

use super::chunk::Chunk;
use super::folding::{Care, Folding};
use super::grouping::{Barrier, Share};
use super::mapping::Mapping;
use super::script::{Origin, Script};
use super::tables::{Resolved, Tables};
use super::{Bounds, sequences};
use crate::schema::{Alteration, Remains, rules};
use crate::target::emptying;

/// A chunk smaller than this is replayed, which is as quick.
const LEAST_FOLD_BYTES: usize = 4 << 10;
const NO_SHAPE: Malformed = Malformed("a change names a shape that its frame lacks");

/// Which tables' changes need more care than folding takes.
#[derive(Clone, Debug)]
pub enum Replay {
    Tables(BTreeMap<TableId, Care>),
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
    /// The events of its last transaction.
    pub codes: Vec<Code>,
    /// The event that the last chunk ended with, until it has been followed.
    pub alteration: Option<Alteration>,
    pub remains: Remains,
    /// The frame in which it ends, if that is before the chunk's end.
    pub cut_in: Option<usize>,
    /// When the transaction committed that it had to leave for being too young.
    pub held: Option<i64>,
    /// The last change that was read, whoever applies it.
    pub last: ChangeId,
    /// The source's transactions and changes in it, whoever applies them.
    transactions: u64,
    changes: u64,
    altered: bool,
}

impl Batch {
    pub fn new(position: Position, until: Option<Position>, committed_by: Option<i64>) -> Self {
        Self { position, until, committed_by, ..Self::default() }
    }
}

/// Why a chunk cannot be planned to its end.
pub enum Obstacle {
    /// The transaction that commits here is not for one import group, or changes the schema before it may.
    Barrier(Position),
    Stuck(Box<Stuck>),
}

/// A transaction that cannot be imported.
pub struct Stuck {
    pub commit: Position,
    pub table: Option<TableId>,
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

/// A record, with its tables looked up.
pub struct Found<'a> {
    pub id: ChangeId,
    pub what: What<'a>,
}

pub enum What<'a> {
    Change(&'a Resolved, Change<'a>),
    Truncate(Vec<&'a Resolved>),
    Commit,
    Other,
}

impl<'a> Found<'a> {
    pub fn change(&self) -> Option<(&'a Mapping, Change<'a>)> {
        let What::Change(resolved, change) = self.what else { return None };
        Some((resolved.mapping.as_ref().ok()?, change))
    }

    pub fn tables(&self) -> &[&'a Resolved] {
        match &self.what {
            What::Change(resolved, _) => std::slice::from_ref(resolved),
            What::Truncate(tables) => tables,
            What::Commit | What::Other => &[],
        }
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

impl<'a> Plan<'a> {
    /// Whether a filter or a routine must see the changes, between `select` and `write_selected`.
    pub fn is_edited(&self) -> bool {
        self.shapes.iter().flatten().any(|resolved| resolved.snapshot.is_some() && resolved.is_edited())
    }

    pub fn write(&self, script: &mut Script, batch: &mut Batch) -> Result<(), Obstacle> {
        self.plan(script, batch, None)
    }

    /// As `write`, but returns the changes and commits that the batch takes, and writes only what its events need.
    pub fn select(&self, script: &mut Script, batch: &mut Batch) -> Result<Vec<Found<'a>>, Obstacle> {
        let mut selected = Vec::new();
        self.plan(script, batch, Some(&mut selected)).map(|()| selected)
    }

    /// A statement's origin is its change's place in `selected`.
    pub fn write_selected(
        &self,
        script: &mut Script,
        batch: &mut Batch,
        selected: &[Found<'_>],
    ) -> Result<(), Malformed> {
        let arena = Bump::new();
        let mut folding = Folding::new(script, &arena);
        for (number, found) in selected.iter().enumerate() {
            self.emit(&mut folding, &mut batch.counts, &found.what, Origin::Record(number))?;
        }
        folding.finish()
    }

    fn plan(
        &self,
        script: &mut Script,
        batch: &mut Batch,
        mut selected: Option<&mut Vec<Found<'a>>>,
    ) -> Result<(), Obstacle> {
        let (arena, mut table) = (Bump::new(), None);
        let mut folding = Folding::new(script, &arena);
        match self.walk(&mut folding, &mut selected, batch, &mut table).and_then(|()| Ok(folding.finish()?)) {
            Ok(()) => Ok(()),
            Err(Halt::Barrier) => Err(Obstacle::Barrier(batch.last.commit)),
            Err(Halt::Fault(fault)) => {
                Err(Obstacle::Stuck(Box::new(Stuck { commit: batch.last.commit, table, fault })))
            }
        }
    }

    #[inline]
    fn emit<'b>(
        &self,
        folding: &mut Folding<'b>,
        counts: &mut Counts,
        what: &What<'b>,
        origin: Origin,
    ) -> Result<(), Malformed> {
        match what {
            What::Change(Resolved { table, mapping: Ok(mapping), .. }, change) => {
                let care = match self.replay {
                    Replay::Tables(tables) if self.chunk.bytes >= LEAST_FOLD_BYTES => {
                        tables.get(table).copied().unwrap_or(Care::Fold)
                    }
                    _ => Care::Replay,
                };
                *match change {
                    Change::Insert { .. } => &mut counts.inserts,
                    Change::Update { .. } => &mut counts.updates,
                    Change::Delete { .. } => &mut counts.deletes,
                } += 1;
                folding.change(mapping, *change, care, mapping.merges() && !self.bounds.strict, origin)
            }
            What::Truncate(tables) => {
                let emptied = |resolved: &&'b Resolved| {
                    Some((&self.tables.stored().get(&resolved.table)?.source, &*resolved.mapping.as_ref().ok()?.target))
                };
                let (emptied, script) = (tables.iter().filter_map(emptied).collect::<Vec<_>>(), folding.flushed()?);
                counts.truncates += emptied.len() as u64;
                emptying::own_rows(self.link, &emptied).iter().for_each(|sql| script.once(sql, &[], origin.any()));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Keeps `table` at the one that it is working on.
    fn walk<'b>(
        &self,
        folding: &mut Folding<'b>,
        selected: &mut Option<&mut Vec<Found<'a>>>,
        batch: &mut Batch,
        table: &mut Option<TableId>,
    ) -> Result<(), Halt>
    where
        'a: 'b,
    {
        let (mut number, mut skipping, mut values) = (0, false, Vec::new());
        let mut take = |folding: &mut Folding<'b>, batch: &mut Batch, what: What<'a>, origin| match selected {
            Some(selected) => {
                selected.push(Found { id: batch.last, what });
                Ok(())
            }
            None => self.emit(folding, &mut batch.counts, &what, origin),
        };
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
                        take(folding, batch, What::Change(resolved, change), origin)?;
                    }
                    Record::Truncate { shapes: places } => {
                        self.share.takes(None, commit)?;
                        let mut tables = Vec::new();
                        for place in places {
                            let resolved = shapes.get(place as usize).ok_or(NO_SHAPE)?;
                            if resolved.applies_at(commit) {
                                resolved.mapping.as_ref().map_err(|fault| Halt::Fault(fault.clone()))?;
                                tables.push(&**resolved);
                            }
                        }
                        take(folding, batch, What::Truncate(tables), origin)?;
                    }
                    Record::Event(event) => {
                        *table = event.table();
                        self.event(folding.script, batch, *event)?;
                    }
                    Record::Commit { end } => {
                        take(folding, batch, What::Commit, origin)?;
                        let has_changes = u64::from(batch.last.number > 0);
                        (batch.position, batch.transactions) = (end, batch.transactions + has_changes);
                        batch.changes += batch.last.number;
                        // The first import group counts transactions for all.
                        batch.counts.transactions += has_changes * u64::from(self.share.takes(Some(0), commit)?);
                        // What follows depends on what the events did.
                        if batch.altered || !batch.codes.is_empty() {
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

    fn event(&self, script: &mut Script, batch: &mut Batch, event: Event) -> Result<(), Halt> {
        let commit = batch.last.commit;
        match event {
            _ if matches!(self.share, Share::Behind) => {}
            Event::Marker => batch.marked = true,
            Event::Sequences(values) if self.share.takes(Some(0), commit)? => {
                script.pinned(|script| {
                    script.repeated(sequences::SET, &[&sequences::argument(&values)], Origin::Link.any())
                });
            }
            Event::Sequences(_) | Event::Branch { .. } | Event::RolledBack { .. } => {}
            Event::Code(code) => batch.codes.extend(self.share.takes(None, commit)?.then_some(code)),
            _ if self.bounds.keeps_tables => return Err(Halt::Barrier),
            _ if self.bounds.forbids_changes_at(commit)
                && rules::changes_schema(self.tables.stored(), &event, commit) =>
            {
                return Err(Halt::Barrier);
            }
            _ => {
                self.share.takes(None, commit)?;
                (batch.alteration, batch.altered) = (Some(Alteration { event, commit }), true);
            }
        }
        Ok(())
    }

    /// Every record by its number. `id` is the last change before the chunk.
    pub fn trace(&self, mut id: ChangeId) -> Result<Vec<Found<'a>>> {
        let mut all = Vec::new();
        for ((_, body), shapes) in self.chunk.frames.iter().zip(self.shapes) {
            let mut records = body.contents()?.1;
            while let Some(record) = records.read()? {
                count(&mut id, &record);
                let table = |place: u32| shapes.get(place as usize).map(Arc::as_ref);
                let what = match record {
                    Record::Change { shape, change } => {
                        table(shape).map_or(What::Other, |table| What::Change(table, change))
                    }
                    Record::Truncate { shapes } => What::Truncate(shapes.into_iter().filter_map(table).collect()),
                    _ => What::Other,
                };
                all.push(Found { id, what });
            }
        }
        Ok(all)
    }
}
