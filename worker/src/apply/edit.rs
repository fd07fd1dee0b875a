//! Passing a batch's changes through their routines, and putting what comes back in their place.

use std::collections::{BTreeMap, VecDeque};

use bumpalo::Bump;
use syncline_common::change::{Change, Form, Name, Row, SentColumn, Shape, Value};
use syncline_common::codec::{self, Malformed};
use syncline_common::definition::Label;
use syncline_common::mapped::TableId;
use syncline_common::pg::Wire;
use syncline_common::pg::types::TEXT;
use syncline_common::{Position, Result};
use syncline_routine::Process;
use syncline_routine::protocol::{self, Call, Op, Text, Verb};

use super::plan::{Found, What};
use super::tables::Resolved;
use crate::routines::Routine;

/// One call carries up to this many changes, or about this many bytes of them.
pub const CALL_CHANGES: usize = 1000;
const CALL_BYTES: usize = 1 << 20;
/// Calls that may await their replies, so that the routine works while the next is being written.
const CALLS_AHEAD: usize = 3;

/// The shapes that routines have made up, by their encodings.
pub type Added = BTreeMap<Vec<u8>, Resolved>;

/// One of the things that take a record's place.
enum Piece<'a> {
    Itself,
    Own(&'a Resolved, Change<'a>),
    Added(Vec<u8>, Change<'a>),
}

/// What routines have made of the records at some places, and of one table in each.
#[derive(Default)]
pub struct Edits<'a>(Vec<(Asked<'a>, Vec<Piece<'a>>)>);

#[derive(Clone, Copy)]
struct Asked<'a> {
    place: usize,
    table: Option<&'a Resolved>,
}

fn shape_of(resolved: &Resolved) -> Option<&Shape> {
    resolved.mapping.as_ref().ok().map(|mapping| &mapping.shape)
}

fn present<'a>(
    shape: &'a Shape,
    row: Row<'a>,
    only_key: bool,
    values: &mut Vec<Value<'a>>,
) -> Result<protocol::Row<'a>, Malformed> {
    row.split(shape.columns.len(), values)?;
    let mut columns = Vec::with_capacity(values.len());
    for (column, value) in shape
        .columns
        .iter()
        .zip(values)
        .filter(|(column, value)| **value != Value::Unchanged && (column.identifies || !only_key))
    {
        let text = value
            .bytes()
            .map(std::str::from_utf8)
            .transpose()
            .map_err(|_| Malformed("a value for a routine is not UTF-8"))?;
        columns.push((column.name.as_str().into(), text.map(Text::from)));
    }
    Ok(protocol::Row(columns))
}

fn question<'a>(
    found: &Found<'a>,
    table: Option<&'a Resolved>,
    position: &'a str,
    values: &mut Vec<Value<'a>>,
) -> Result<protocol::Change<'a>, Malformed> {
    let (op, old, new) = match found.what {
        What::Change(_, Change::Insert { new }) => (Op::Insert, None, Some(new)),
        What::Change(_, Change::Update { old, new }) => (Op::Update, old, Some(new)),
        What::Change(_, Change::Delete { old }) => (Op::Delete, Some(old), None),
        What::Truncate(_) => (Op::Truncate, None, None),
        What::Commit | What::Other => (Op::Commit, None, None),
    };
    let shape = table.and_then(shape_of);
    let mut row = |row: Option<Row<'a>>, only_key| {
        shape.zip(row).map(|(shape, row)| present(shape, row, only_key, values)).transpose()
    };
    let (schema, table) =
        shape.map(|shape| (shape.name.schema.as_str().into(), shape.name.name.as_str().into())).unzip();
    Ok(protocol::Change {
        op,
        position: Some(position.into()),
        schema,
        table,
        old: row(old, true)?,
        new: row(new, false)?,
    })
}

/// The table that a routine's change is for. `own` is that of the change that it was given.
pub fn table_of(process: &Process, change: &protocol::Change<'_>, own: Option<&Name>) -> Result<Name> {
    let schema = change.schema.as_ref().map(|schema| &*schema.0).or(own.map(|own| &*own.schema)).unwrap_or("public");
    match change.table.as_ref().map(|table| &*table.0).or(own.map(|own| &*own.name)) {
        Some(_) if schema == "syncline" || schema.starts_with("pg_") => {
            Err(process.fault(format!("may not write to schema {schema:?}")))
        }
        Some(table) => Ok(Name::new(schema, table)),
        None => Err(process.fault("added a row to a commit, and named no table for it")),
    }
}

/// Makes a routine's change one of the stream's. It comes with its shape if that is not the table's own.
fn adopt<'a>(
    process: &Process,
    change: &protocol::Change<'_>,
    own: Option<&Shape>,
    arena: &'a Bump,
) -> Result<(Option<Shape>, Change<'a>)> {
    let name = table_of(process, change, own.map(|own| &own.name))?;
    let own = own.filter(|own| own.name == name);
    let mut extra: Vec<SentColumn> = Vec::new();
    for (row, identifies) in [(&change.old, own.is_none()), (&change.new, false)] {
        for (Text(column), _) in row.iter().flat_map(|row| &row.0) {
            if !own.iter().flat_map(|own| &own.columns).chain(&extra).any(|known| known.name == *column) {
                extra.push(SentColumn {
                    name: column.to_string(),
                    identifies,
                    form: Form::Text,
                    type_id: TEXT,
                    modifier: -1,
                });
            }
        }
    }
    let made_up = (own.is_none() || !extra.is_empty()).then(|| {
        // No table of the source has the object id 0.
        let table = TableId::from(crc32fast::hash(name.sql().as_bytes())) << 32;
        let mut shape = own.cloned().unwrap_or(Shape { table, name, ..Shape::default() });
        shape.columns.extend(extra);
        shape
    });
    let columns = made_up.as_ref().or(own).map_or(&[][..], |shape| &shape.columns);
    let row = |row: &protocol::Row, missing: Value| {
        let mut bytes = Vec::new();
        for column in columns {
            row.get(&column.name)
                .map_or(missing, |text| text.map_or(Value::Null, |text| Value::Bytes(text.as_bytes())))
                .write(Form::Text, &mut bytes);
        }
        Row(arena.alloc_slice_copy(&bytes))
    };
    let has_key = |row: &protocol::Row| {
        columns.iter().any(|column| column.identifies)
            && columns.iter().all(|column| !column.identifies || row.get(&column.name).is_some())
    };
    let change = match (change.op, &change.old, &change.new) {
        (Op::Insert | Op::Copy, _, Some(new)) => Change::Insert { new: row(new, Value::Null) },
        (Op::Update, old, Some(new)) if has_key(old.as_ref().unwrap_or(new)) => Change::Update { old: old.as_ref().map(|old| row(old, Value::Null)), new: row(new, Value::Unchanged) },
        (Op::Delete, Some(old), _) if has_key(old) => Change::Delete { old: row(old, Value::Null) },
        _ => return Err(process.fault("returned a change that is not an insert with `new`, an update with `new` and its key, or a delete with its key in `old`")),
    };
    Ok((made_up, change))
}

impl<'a> Edits<'a> {
    /// Gives a routine its tables' records, and the commit of each transaction that has some.
    pub async fn ask(
        &mut self,
        (name, routine): (&Label, &mut Routine),
        selected: &[Found<'a>],
        wire: &mut Wire,
        added: &mut Added,
        arena: &'a Bump,
    ) -> Result<()> {
        let (mut calls, mut bytes) = (vec![Vec::new()], 0);
        for (place, found) in selected.iter().enumerate() {
            let is_its =
                |table: &&&Resolved| table.mapped().is_some_and(|mapped| mapped.routine.as_ref() == Some(name));
            let commits = matches!(found.what, What::Commit)
                && routine.open.take().is_some_and(|last| last.commit == found.id.commit);
            for table in found.tables().iter().filter(is_its).map(|table| Some(*table)).chain(commits.then_some(None)) {
                if calls.last().is_some_and(|call| call.len() >= CALL_CHANGES) || bytes >= CALL_BYTES {
                    calls.push(Vec::new());
                    bytes = 0;
                }
                bytes += if let What::Change(_, Change::Insert { new } | Change::Update { new, .. }) = found.what {
                    new.0.len()
                } else {
                    0
                };
                routine.open = table.map(|_| found.id);
                calls.last_mut().expect("there is one").push(Asked { place, table });
            }
        }
        let (process, mut waiting, mut values) = (&mut routine.process, VecDeque::new(), Vec::new());
        let (mut calls, mut position) = (calls.iter().filter(|call| !call.is_empty()), (Position::default(), ""));
        loop {
            for call in calls.by_ref().take(CALLS_AHEAD - waiting.len()) {
                let one = |Asked { place, table }: &Asked<'a>| {
                    let commit = selected[*place].id.commit;
                    if position.0 != commit {
                        position = (commit, arena.alloc_str(&commit.to_string()));
                    }
                    question(&selected[*place], *table, position.1, &mut values)
                };
                process.send(&Call::of(Verb::Edit, call.iter().map(one).collect::<Result<_, _>>()?));
                waiting.push_back(call);
            }
            let Some(call) = waiting.pop_front() else { return Ok(()) };
            let line = process.receive().await?;
            for (asked, changes) in call
                .iter()
                .zip(process.outcomes(&line, call.len())?)
                .filter_map(|(asked, outcome)| Some((*asked, outcome?)))
            {
                let mut pieces = Vec::new();
                for change in changes {
                    pieces.push(
                        match (
                            change
                                .map(|change| adopt(process, &change, asked.table.and_then(shape_of), arena))
                                .transpose()?,
                            asked.table,
                        ) {
                            (Some((None, change)), Some(own)) => Piece::Own(own, change),
                            (Some((Some(shape), change)), _) => {
                                let key = codec::encode(&shape);
                                if !added.contains_key(&key) {
                                    added.insert(key.clone(), Resolved::added(wire, shape).await?);
                                }
                                Piece::Added(key, change)
                            }
                            _ => Piece::Itself,
                        },
                    );
                }
                self.0.push((asked, pieces));
            }
        }
    }

    pub fn apply(mut self, selected: Vec<Found<'a>>, added: &'a Added) -> Vec<Found<'a>> {
        if self.0.is_empty() {
            return selected;
        }
        self.0.sort_by_key(|(asked, _)| asked.place);
        let (mut edits, mut all) = (self.0.into_iter().peekable(), Vec::with_capacity(selected.len()));
        for (place, Found { id, what }) in selected.into_iter().enumerate() {
            let (mut itself, mut after) = (Some(what), Vec::new());
            while let Some((asked, pieces)) = edits.next_if(|(asked, _)| asked.place == place) {
                let kept = pieces.iter().position(|piece| matches!(piece, Piece::Itself));
                match &mut itself {
                    _ if kept.is_some() => {}
                    Some(What::Truncate(tables)) => {
                        tables.retain(|table| asked.table.is_none_or(|own| !std::ptr::eq(*table, own)))
                    }
                    _ => itself = None,
                }
                for (number, piece) in pieces.into_iter().enumerate() {
                    let what = match piece {
                        Piece::Itself => continue,
                        Piece::Own(own, change) => What::Change(own, change),
                        Piece::Added(key, change) => What::Change(&added[&key], change),
                    };
                    if Some(number) < kept { &mut all } else { &mut after }.push(Found { id, what });
                }
            }
            all.extend(itself.map(|what| Found { id, what }).into_iter().chain(after));
        }
        all
    }
}
