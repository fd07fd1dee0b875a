//! Turning changes into statements: one by one, which is ordered replay, or many at a time.

use std::collections::BTreeMap;

use syncline_common::change::{Change, Row, Value};
use syncline_common::codec::Malformed;

use super::mapping::{Finder, Many, Mapping};
use super::script::{Check, Origin, Script, Statement, array_head, put_value};
use super::{copy_text, sql};

/// Fewer rows than this are not worth a statement for the set.
const LEAST_SET: usize = 6;
const LEAST_COPY: usize = 32;
/// The size of one statement's arrays, and of one piece of a COPY.
const PIECE_BYTES: usize = 512 << 10;
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

const NO_VALUE: Malformed = Malformed("a change lacks a value that is needed to apply it");

/// What a statement does, for telling prepared statements apart.
#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Insert,
    Upsert,
    Update,
    Delete,
}

/// Scratch space, so that no row costs an allocation.
#[derive(Default)]
pub struct Writer<'a> {
    new: Vec<Value<'a>>,
    old: Vec<Value<'a>>,
    set: Vec<usize>,
    nulls: Vec<usize>,
    name: Vec<u8>,
}

fn name_statement(name: &mut Vec<u8>, mapping: &Mapping, verb: Verb, set_wise: bool, lists: [&[usize]; 2]) {
    name.clear();
    name.extend_from_slice(&[0, verb as u8, set_wise.into()]);
    name.extend_from_slice(&mapping.serial.to_be_bytes());
    for list in lists {
        name.extend(list.iter().chain(&[usize::MAX]).flat_map(|at| (*at as u16).to_be_bytes()));
    }
}

fn statement(mapping: &Mapping, verb: Verb, set: &[usize], nulls: &[usize], set_wise: bool) -> Statement {
    match verb {
        Verb::Insert => sql::insert(mapping, set_wise),
        Verb::Upsert => sql::upsert(mapping),
        Verb::Update => sql::update(mapping, set, nulls, set_wise),
        Verb::Delete => sql::delete(mapping, nulls, set_wise),
    }
}

impl<'a> Writer<'a> {
    /// Adds one change as one statement.
    pub fn change(
        &mut self,
        script: &mut Script,
        mapping: &Mapping,
        change: Change<'a>,
        origin: Origin,
    ) -> Result<(), Malformed> {
        let (verb, old, new) = match change {
            Change::Insert { new } => (Verb::Insert, None, Some(new)),
            Change::Update { old, new } => (Verb::Update, Some(old.unwrap_or(new)), Some(new)),
            Change::Delete { old } => (Verb::Delete, Some(old), None),
        };
        self.set.clear();
        if let Some(new) = new {
            new.split(mapping.width(), &mut self.new)?;
            self.set.extend(mapping.written.iter().filter(|at| self.new[**at] != Value::Unchanged));
            if verb == Verb::Insert && self.set.len() != mapping.written.len() {
                return Err(NO_VALUE);
            }
        }
        // A trigger may turn an insert away, so only the other two must find their row.
        self.row(script, mapping, verb, old, if verb == Verb::Insert { origin.any() } else { origin.rows(1) })
    }

    /// As `change`, for a table in which other sources may have added or removed the same row.
    pub fn merge(
        &mut self,
        script: &mut Script,
        mapping: &Mapping,
        change: Change<'a>,
        origin: Origin,
    ) -> Result<(), Malformed> {
        self.set.clear();
        let (old, new) = match change {
            Change::Delete { old } => return self.row(script, mapping, Verb::Delete, Some(old), origin.any()),
            Change::Insert { new } => (None, new),
            Change::Update { old, new } => (old, new),
        };
        new.split(mapping.width(), &mut self.new)?;
        if self.new.contains(&Value::Unchanged) || !matches!(mapping.finder, Finder::Key(_)) {
            return self.change(script, mapping, change, origin);
        }
        old.unwrap_or(new).split(mapping.width(), &mut self.old)?;
        let moves = mapping.key.iter().any(|at| self.old[*at] != self.new[*at]);
        if moves {
            self.row(script, mapping, Verb::Delete, Some(new), origin.any())?;
        }
        self.set.extend_from_slice(&mapping.written);
        if moves {
            self.row(script, mapping, Verb::Update, old, origin.any())?;
        }
        self.row(script, mapping, Verb::Upsert, None, origin.any())
    }

    /// Takes the columns in `set` from `new`, and the key from `old`.
    fn row(
        &mut self,
        script: &mut Script,
        mapping: &Mapping,
        verb: Verb,
        old: Option<Row<'a>>,
        check: Check,
    ) -> Result<(), Malformed> {
        let key = if old.is_some() { &mapping.key[..] } else { &[] };
        self.nulls.clear();
        if let Some(old) = old {
            old.split(mapping.width(), &mut self.old)?;
            // With no identity at all, any row would match.
            if key.iter().any(|at| self.old[*at] == Value::Unchanged)
                || (key.is_empty() && !mapping.shape.full_identity)
            {
                return Err(NO_VALUE);
            }
            self.nulls.extend(mapping.narrowing().iter().filter(|at| self.old[**at] == Value::Null));
        }
        name_statement(&mut self.name, mapping, verb, false, [&self.set, &self.nulls]);
        let values = self.set.iter().map(|at| self.new[*at]).chain(key.iter().map(|at| self.old[*at]));
        let make = || statement(mapping, verb, &self.set, &self.nulls, false);
        script.execute(
            &self.name,
            make,
            self.set.len() + key.len(),
            |out| values.for_each(|value| put_value(out, value.bytes())),
            check,
        );
        Ok(())
    }

    pub fn inserts(&mut self, script: &mut Script, mapping: &Mapping, rows: &[Row<'a>]) -> Result<(), Malformed> {
        let origin = Origin::Folded(mapping.shape.table);
        let Some((sql, binary)) = (rows.len() >= LEAST_COPY).then(|| sql::copy(mapping)).flatten() else {
            return self.set_wise(script, mapping, Verb::Insert, &mapping.written, rows, true);
        };
        script.once(&sql, &[], origin.rows(rows.len()));
        if binary {
            script.copy_data(|out| out.extend_from_slice(COPY_HEADER));
        }
        let (mut rows, mut outcome) = (rows.iter().peekable(), Ok(()));
        while outcome.is_ok() && rows.peek().is_some() {
            script.copy_data(|out| {
                let full = out.len() + PIECE_BYTES;
                while let Some(row) = rows.next_if(|_| outcome.is_ok() && out.len() < full) {
                    outcome = row
                        .split(mapping.width(), &mut self.new)
                        .and_then(|()| copy_row(out, mapping, &self.new, binary));
                }
            });
        }
        script.copy_done();
        outcome
    }

    /// Updates rows in place. `set` names the columns that they all have values for.
    pub fn updates(
        &mut self,
        script: &mut Script,
        mapping: &Mapping,
        set: &[usize],
        rows: &[Row<'a>],
    ) -> Result<(), Malformed> {
        self.set_wise(script, mapping, Verb::Update, set, rows, true)
    }

    /// Rows that are alike must lie together.
    pub fn deletes(&mut self, script: &mut Script, mapping: &Mapping, rows: &[Row<'a>]) -> Result<(), Malformed> {
        if !matches!(mapping.finder, Finder::Image { indexed: true, .. }) {
            return self.set_wise(script, mapping, Verb::Delete, &[], rows, true);
        }
        // One statement finds one row for each image, and has one set of columns that it takes to be null.
        let mut sets = BTreeMap::<(usize, u8), Vec<Row<'a>>>::new();
        for alike in rows.chunk_by(|one, other| one == other) {
            alike[0].split(mapping.width(), &mut self.old)?;
            let nulls =
                mapping.narrowing().iter().fold(0, |bits, at| bits << 1 | u8::from(self.old[*at] == Value::Null));
            alike.iter().enumerate().for_each(|(turn, row)| sets.entry((turn, nulls)).or_default().push(*row));
        }
        sets.values().try_for_each(|rows| self.set_wise(script, mapping, Verb::Delete, &[], rows, true))
    }

    /// Checks that the target has none of these rows' keys.
    pub fn absences(&mut self, script: &mut Script, mapping: &Mapping, rows: &[Row<'a>]) -> Result<(), Malformed> {
        self.set_wise(script, mapping, Verb::Update, &[], rows, false)
    }

    fn set_wise(
        &mut self,
        script: &mut Script,
        mapping: &Mapping,
        verb: Verb,
        set: &[usize],
        rows: &[Row<'a>],
        found: bool,
    ) -> Result<(), Malformed> {
        if rows.is_empty() {
            return Ok(());
        }
        let check = |rows: usize| Origin::Folded(mapping.shape.table).rows(if found { rows } else { 0 });
        let columns: Vec<usize> =
            set.iter().chain(if verb == Verb::Insert { &[][..] } else { &mapping.key }).copied().collect();
        // A set of rows that have no key is found by their places, which partitions share. With no index, each
        // statement reads the whole table.
        let by_image = verb != Verb::Insert && matches!(mapping.finder, Finder::Image { .. });
        let scans = by_image && matches!(mapping.finder, Finder::Image { indexed: false, .. });
        if rows.len() < LEAST_SET || !mapping.takes_arrays(&columns) || (by_image && mapping.target.table.partitioned) {
            self.set.clear();
            self.set.extend_from_slice(set);
            return rows.iter().try_for_each(|row| {
                row.split(mapping.width(), &mut self.new)?;
                if set.iter().any(|at| self.new[*at] == Value::Unchanged) {
                    return Err(NO_VALUE);
                }
                self.row(script, mapping, verb, (verb != Verb::Insert).then_some(*row), check(1))
            });
        }
        rows[0].split(mapping.width(), &mut self.old)?;
        let is_null = |at: &usize| by_image && !scans && self.old[*at] == Value::Null;
        let nulls: Vec<usize> = mapping.narrowing().iter().copied().filter(is_null).collect();
        name_statement(&mut self.name, mapping, verb, true, [set, &nulls]);
        let manys: Vec<&Many> = columns.iter().filter_map(|at| mapping.columns[*at].many.as_ref()).collect();
        let (mut arrays, mut count) = (vec![Vec::new(); columns.len()], 0);
        for (number, row) in rows.iter().enumerate() {
            row.split(mapping.width(), &mut self.new)?;
            for ((array, at), many) in arrays.iter_mut().zip(&columns).zip(&manys) {
                put_element(array, many, needed(self.new[*at])?);
            }
            count += 1;
            if number + 1 == rows.len() || (!scans && arrays.iter().map(Vec::len).sum::<usize>() >= PIECE_BYTES) {
                let parameters = |out: &mut Vec<u8>| {
                    for (array, many) in arrays.iter_mut().zip(&manys) {
                        let head = array_head(many.element_type, count);
                        out.extend_from_slice(&((head.len() + array.len()) as u32).to_be_bytes());
                        out.extend_from_slice(&head);
                        out.append(array);
                    }
                };
                script.execute(
                    &self.name,
                    || statement(mapping, verb, set, &nulls, true),
                    columns.len(),
                    parameters,
                    check(count),
                );
                count = 0;
            }
        }
        Ok(())
    }
}

#[inline]
fn put_element(array: &mut Vec<u8>, many: &Many, value: Option<&[u8]>) {
    let Some((before, after)) = &many.wrapping else { return put_value(array, value) };
    let length = before.len() + 4 + value.map_or(0, <[u8]>::len) + after.len();
    array.extend_from_slice(&(length as u32).to_be_bytes());
    array.extend_from_slice(before);
    put_value(array, value);
    array.extend_from_slice(after);
}

#[inline]
fn needed(value: Value<'_>) -> Result<Option<&[u8]>, Malformed> {
    if value == Value::Unchanged { Err(NO_VALUE) } else { Ok(value.bytes()) }
}

#[inline]
fn copy_row(out: &mut Vec<u8>, mapping: &Mapping, values: &[Value<'_>], binary: bool) -> Result<(), Malformed> {
    if binary {
        out.extend_from_slice(&(mapping.written.len() as u16).to_be_bytes());
        let mut put = |at: &usize| {
            needed(values[*at]).map(|value| put_value(out, mapping.columns[*at].fixed.as_deref().or(value)))
        };
        return mapping.written.iter().try_for_each(&mut put);
    }
    if mapping.written.iter().any(|at| values[*at] == Value::Unchanged) {
        return Err(NO_VALUE);
    }
    copy_text::put_row(out, mapping.written.iter().map(|at| values[*at].bytes()));
    Ok(())
}
