//! Folding a table's changes to one net change per row. No I/O.
//!
//! Applying the net changes in the order of `Net`'s fields must succeed only where replay would, and leave the same
//! rows. So each key's first precondition is checked: a key that was first updated or deleted must be there, and one
//! that was first inserted must not, even if it has since been deleted again. A delete and then an insert stay both,
//! unless an update leaves the very same row.
//! A key change of a row that the target holds stays an UPDATE, in its turn, because its large values are not sent.
//! Whatever does not fit is handed back, to be replayed after what has been folded so far.
//!
//! In key order, an update can take a unique value before another has given it up. A fold that goes *in turn* keeps
//! updates in the source's order, and folds none over a change of such a value. Deletes only give values up, and inserts
//! only take them, so those can still go first and last.

use std::collections::hash_map::Entry as Slot;

use bumpalo::Bump;
use foldhash::HashMap;
use syncline_common::change::{Change, Row, Value};
use syncline_common::codec::Malformed;

use super::mapping::{Finder, Mapping};

/// Rows are in key order, where there is a key.
#[derive(Debug, Default, PartialEq)]
pub struct Net<'a> {
    pub absences: Vec<Row<'a>>,
    pub deletes: Vec<Row<'a>>,
    /// Key changes, and deletes of rows that they moved, in the source's order.
    pub moves: Vec<Change<'a>>,
    /// Grouped by the columns that they set.
    pub updates: Vec<(Vec<usize>, Vec<Row<'a>>)>,
    pub inserts: Vec<Row<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// The target holds the row, and nothing is pending.
    Held,
    Updated,
    Inserted,
    Gone,
}

struct Entry<'a> {
    key: &'a [u8],
    /// The latest values, or at least the key's.
    row: Row<'a>,
    state: State,
    /// Whether it has values that were not sent.
    partial: bool,
    /// The row that the target held under this key at the start is to be deleted.
    deleted: bool,
    /// The key must have been absent at the start, and no move to it will show that.
    unproven: bool,
    /// The row that the target holds under this key gets there by a move.
    moved_in: bool,
}

pub struct Fold<'a> {
    pub mapping: &'a Mapping,
    arena: &'a Bump,
    in_turn: bool,
    entries: Vec<Entry<'a>>,
    /// Built only once a change needs to find a row, so a run of inserts hashes nothing.
    index: HashMap<&'a [u8], u32>,
    indexed: usize,
    moves: Vec<Change<'a>>,
    /// For a table with no key: the rows to delete, and for each pending insert the one before it with the same image.
    deletes: Vec<Row<'a>>,
    twins: Vec<Option<u32>>,
    values: Vec<Value<'a>>,
    earlier: Vec<Value<'a>>,
    bytes: Vec<u8>,
}

impl<'a> Fold<'a> {
    pub fn new(mapping: &'a Mapping, arena: &'a Bump, in_turn: bool) -> Self {
        let (entries, index, indexed, moves, deletes, twins, values, earlier, bytes) = Default::default();
        Self { mapping, arena, in_turn, entries, index, indexed, moves, deletes, twins, values, earlier, bytes }
    }

    /// Returns false, and changes nothing, if the change cannot be folded.
    #[inline]
    pub fn add(&mut self, change: Change<'a>) -> Result<bool, Malformed> {
        match self.mapping.finder {
            Finder::Key(_) => self.add_keyed(change),
            Finder::Image { .. } => self.add_keyless(change),
        }
    }

    /// The row's key, unless part of it is null or was not sent. Leaves the row in `values`.
    #[inline]
    fn key(&mut self, row: Row<'a>) -> Result<Option<&'a [u8]>, Malformed> {
        row.split(self.mapping.width(), &mut self.values)?;
        if let [only] = self.mapping.key[..] {
            return Ok(self.values[only].bytes());
        }
        self.bytes.clear();
        for at in &self.mapping.key {
            let Some(part) = self.values[*at].bytes() else { return Ok(None) };
            self.bytes.extend_from_slice(part);
        }
        // The lengths keep different keys apart. They come last, so that keys sort by their values.
        self.bytes.extend(
            self.mapping
                .key
                .iter()
                .flat_map(|at| (self.values[*at].bytes().unwrap_or_default().len() as u32).to_be_bytes()),
        );
        Ok(Some(self.arena.alloc_slice_copy(&self.bytes)))
    }

    /// Fills in, from `earlier`, the values of `row` that were not sent. Returns it, and whether some are still missing.
    fn complete(
        &mut self,
        row: Row<'a>,
        earlier: Row<'a>,
        only: Option<&[usize]>,
    ) -> Result<(Row<'a>, bool), Malformed> {
        row.split(self.mapping.width(), &mut self.values)?;
        if !self.values.contains(&Value::Unchanged) {
            return Ok((row, false));
        }
        earlier.split(self.mapping.width(), &mut self.earlier)?;
        self.bytes.clear();
        let mut partial = false;
        for (at, column) in self.mapping.columns.iter().enumerate() {
            let wanted = self.values[at] == Value::Unchanged && only.is_none_or(|only| only.contains(&at));
            let value = if wanted { self.earlier[at] } else { self.values[at] };
            partial |= value == Value::Unchanged;
            value.write(column.form, &mut self.bytes);
        }
        Ok((Row(self.arena.alloc_slice_copy(&self.bytes)), partial))
    }

    fn push(&mut self, key: &'a [u8], row: Row<'a>, state: State) {
        let unproven = state != State::Held;
        self.entries.push(Entry { key, row, state, partial: false, deleted: false, unproven, moved_in: false });
    }

    /// The key's entry. One that is new starts in the state that the change presumes.
    #[inline]
    fn entry(&mut self, key: &'a [u8], row: Row<'a>, presumed: State) -> usize {
        match self.index.entry(key) {
            Slot::Occupied(slot) => *slot.get() as usize,
            Slot::Vacant(slot) => {
                slot.insert(self.entries.len() as u32);
                self.push(key, row, presumed);
                self.indexed += 1;
                self.entries.len() - 1
            }
        }
    }

    /// Indexes the inserts that came first. Returns false if two share a key, which only the target can judge.
    fn catch_up(&mut self) -> bool {
        while let Some(entry) = self.entries.get(self.indexed) {
            if *self.index.entry(entry.key).or_insert(self.indexed as u32) != self.indexed as u32 {
                return false;
            }
            self.indexed += 1;
        }
        true
    }

    #[inline]
    fn add_keyed(&mut self, change: Change<'a>) -> Result<bool, Malformed> {
        let (Change::Insert { new: first }
        | Change::Delete { old: first }
        | Change::Update { old: Some(first), .. }
        | Change::Update { old: None, new: first }) = change;
        let Some(key) = self.key(first)? else { return Ok(false) };
        match change {
            Change::Insert { new } if self.indexed == 0 => self.push(key, new, State::Inserted),
            _ if !self.catch_up() => return Ok(false),
            Change::Insert { new } => {
                let at = self.entry(key, new, State::Gone);
                let entry = &mut self.entries[at];
                if entry.state != State::Gone {
                    return Ok(false);
                }
                let replaces = entry.deleted && self.mapping.replaces_by_update && self.moves.is_empty();
                (entry.row, entry.partial, entry.deleted) = (new, false, entry.deleted && !replaces);
                entry.state = if replaces { State::Updated } else { State::Inserted };
            }
            Change::Delete { old } => {
                let at = self.entry(key, old, State::Held);
                let entry = &mut self.entries[at];
                match entry.state {
                    State::Gone => return Ok(false),
                    State::Inserted => {}
                    State::Held | State::Updated if entry.moved_in => self.moves.push(change),
                    State::Held | State::Updated => entry.deleted = true,
                }
                (entry.state, entry.moved_in) = (State::Gone, false);
            }
            Change::Update { old, new } => return self.update(key, old, new),
        }
        Ok(true)
    }

    /// `values` holds the row that `key` came from.
    #[inline]
    fn update(&mut self, key: &'a [u8], old: Option<Row<'a>>, new: Row<'a>) -> Result<bool, Malformed> {
        let (mut new, mut partial, mut new_key) = (new, self.values.contains(&Value::Unchanged), key);
        if let Some(old) = old {
            (new, partial) = self.complete(new, old, Some(&self.mapping.key))?;
            let Some(found) = self.key(new)? else { return Ok(false) };
            new_key = found;
        }
        let occupied = |at: &u32| self.entries[*at as usize].state != State::Gone;
        if new_key != key && self.index.get(new_key).is_some_and(occupied) {
            return Ok(false);
        }
        let from = self.entry(key, old.unwrap_or(new), State::Held);
        let state = self.entries[from].state;
        if state == State::Gone {
            return Ok(false);
        } else if partial && state != State::Held {
            (new, partial) = self.complete(new, self.entries[from].row, None)?;
        }
        if self.in_turn && state != State::Inserted && (new_key != key || self.changes_unique_value(from, new)?) {
            return Ok(false);
        }
        let (mut to, mut state) = (from, if state == State::Inserted { State::Inserted } else { State::Updated });
        if new_key != key {
            (self.entries[from].state, self.entries[from].moved_in) = (State::Gone, false);
            to = self.entry(new_key, new, State::Gone);
            if state == State::Updated {
                self.moves.push(Change::Update { old, new });
                (state, self.entries[to].moved_in, self.entries[to].unproven) = (State::Held, true, false);
            }
        }
        let entry = &mut self.entries[to];
        (entry.row, entry.state, entry.partial) = (new, state, partial);
        Ok(true)
    }

    fn changes_unique_value(&mut self, entry: usize, new: Row<'a>) -> Result<bool, Malformed> {
        let Entry { state: State::Updated, row, .. } = self.entries[entry] else { return Ok(false) };
        row.split(self.mapping.width(), &mut self.earlier)?;
        new.split(self.mapping.width(), &mut self.values)?;
        Ok(self.mapping.unique.iter().any(|at| self.values[*at] != self.earlier[*at]))
    }

    /// A table with no key is a bag of images. An update takes one out and puts another in.
    fn add_keyless(&mut self, change: Change<'a>) -> Result<bool, Malformed> {
        let (old, new) = match change {
            Change::Insert { new } => (None, Some(new)),
            // Where the target has columns of its own, rows that look alike to the source can differ.
            _ if !self.mapping.shape.full_identity || self.mapping.has_extras => return Ok(false),
            Change::Delete { old } => (Some(old), None),
            Change::Update { old: Some(old), new } => (Some(old), Some(self.complete(new, old, None)?.0)),
            Change::Update { old: None, .. } => return Ok(false),
        };
        if let Some(old) = old {
            for (at, entry) in self.entries.iter().enumerate().skip(self.twins.len()) {
                self.twins.push(self.index.insert(entry.row.0, at as u32));
            }
            match self.index.remove(old.0) {
                Some(at) => {
                    self.entries[at as usize].state = State::Gone;
                    self.index.extend(self.twins[at as usize].map(|twin| (old.0, twin)));
                }
                None => self.deletes.push(old),
            }
        }
        if let Some(row) = new {
            let (partial, deleted, unproven, moved_in) = Default::default();
            self.entries.push(Entry { key: &[], row, state: State::Inserted, partial, deleted, unproven, moved_in });
        }
        Ok(true)
    }

    pub fn finish(mut self) -> Result<Net<'a>, Malformed> {
        let mapping = self.mapping;
        // Rows with no key that are alike then lie together.
        self.deletes.sort_unstable_by_key(|row| row.0);
        let mut net = Net { deletes: self.deletes, moves: self.moves, ..Net::default() };
        let mut order: Vec<(u64, u32)> =
            self.entries.iter().zip(0..).map(|(entry, at)| (prefix(entry.key), at)).collect();
        // Defaults of the target's own columns, such as a serial number, can show the order of inserts.
        if matches!(mapping.finder, Finder::Key(_)) && !mapping.has_extras {
            let key = |at: u32| self.entries[at as usize].key;
            order.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| key(a.1).cmp(key(b.1))));
        }
        let mut updated = Vec::new();
        for (at, entry) in order.iter().map(|(_, at)| (*at, &self.entries[*at as usize])) {
            net.deletes.extend(entry.deleted.then_some(entry.row));
            match entry.state {
                State::Inserted => net.inserts.push(entry.row),
                State::Updated => updated.push((at, entry.partial, entry.row)),
                State::Gone if entry.unproven => net.absences.push(entry.row),
                State::Gone | State::Held => {}
            }
        }
        if self.in_turn {
            updated.sort_unstable_by_key(|(at, ..)| *at);
        }
        let settable: Vec<usize> = mapping.written.iter().copied().filter(|at| !mapping.key.contains(at)).collect();
        let (mut sent, mut places) = (Vec::new(), HashMap::<Vec<usize>, usize>::default());
        for (_, partial, row) in updated {
            if partial {
                row.split(mapping.width(), &mut self.values)?;
                sent.clear();
                sent.extend(settable.iter().filter(|at| self.values[**at] != Value::Unchanged));
            }
            let set = if partial { &sent } else { &settable };
            let place = match net.updates.last() {
                Some((last, _)) if last == set => Some(net.updates.len() - 1),
                _ => places.get(set).copied().filter(|_| !self.in_turn),
            };
            match place {
                Some(place) => net.updates[place].1.push(row),
                None => {
                    places.insert(set.clone(), net.updates.len());
                    net.updates.push((set.clone(), vec![row]));
                }
            }
        }
        Ok(net)
    }
}

/// The first bytes of a key, as a number that sorts as they do.
#[inline]
fn prefix(key: &[u8]) -> u64 {
    let mut first = [0; 8];
    let length = key.len().min(8);
    first[..length].copy_from_slice(&key[..length]);
    u64::from_be_bytes(first)
}
