//! The one decoder: pgoutput's messages in, frames out. Both gears feed it.
//!
//! A group's member is also sent prepared transactions. Their rows are parked, and go into the frames at COMMIT PREPARED,
//! so the stream stays in commit order and never holds anything that is not committed.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytesize::ByteSize;
use foldhash::HashMap;
use syncline_common::change::{Begin, Change, Event, Form, Name, Record, Row, SentColumn, Shape, Value};
use syncline_common::codec::{self, Fields, Malformed};
use syncline_common::frame::{Builder, Parked};
use syncline_common::pg::types::Types;
use syncline_common::pg::{EPOCH_MICROS, Message, quote};
use syncline_common::{Fault, Position, Side};

use super::oversize;
use crate::mapping::notice::Notice;
use crate::mapping::recipe::Shaper;
use crate::mapping::record::Timeline;

/// What to ask pgoutput for. It has one switch for all columns, so one type that cannot travel in binary means text.
#[derive(Clone, Default)]
pub struct Dialect {
    pub link: String,
    pub publication: String,
    pub binary: bool,
    pub types: Types,
    pub max_change_size: ByteSize,
    /// Asking for this changes a slot for good, so it is asked only of temporary copies. Such a copy sends whatever was
    /// prepared before its start once that is committed, so the link's own slot need not be held back for it.
    pub two_phase: bool,
    /// Where large prepared transactions are parked.
    pub folder: PathBuf,
    pub timeline: Arc<Timeline>,
    /// How often tables had been bound when that was read, and how often they have been by now.
    pub bound: (u64, Arc<AtomicU64>),
}

impl Dialect {
    pub fn confirm(&self) -> Result<(), Stumble> {
        if self.bound.0 == self.bound.1.load(Ordering::SeqCst) { Ok(()) } else { Err(Stumble::Rebound) }
    }

    /// pgoutput's options, each as `write` puts its name and its value.
    pub fn options(&self, write: impl Fn(&str, &str) -> String) -> String {
        let (version, binary) = (if self.two_phase { "3" } else { "1" }, self.binary.to_string());
        let options = [("proto_version", version), ("publication_names", &self.publication), ("binary", &binary)];
        let options = options.into_iter().chain(self.two_phase.then_some(("two_phase", "on")));
        quote::join(options.map(|(name, value)| write(name, value)), ", ")
    }
}

#[derive(Debug, PartialEq)]
pub enum Stumble {
    /// A column's type was not known when the dialect was chosen.
    NewType(u32),
    /// A table has been bound to a rule since then.
    Rebound,
    Fault(Box<Fault>),
}

impl<T: Into<Fault>> From<T> for Stumble {
    fn from(fault: T) -> Self {
        Self::Fault(Box::new(fault.into()))
    }
}

enum Relation {
    Table(Arc<[u8]>),
    Events,
}

pub struct Decoder {
    pub builder: Builder,
    dialect: Arc<Dialect>,
    shaper: Shaper,
    relations: HashMap<u32, Relation>,
    /// Inside a transaction that the starting position already covers.
    skipping: bool,
    /// Where the present transaction is committed or prepared.
    commit: Position,
    /// Prepared transactions by their xids, each with the position of its PREPARE.
    parked: HashMap<u32, (Position, Parked)>,
    /// The one that is being sent.
    preparing: Option<Parked>,
    /// The one that is being replayed, and the end of its commit.
    committing: Option<(Parked, Position)>,
}

impl Decoder {
    pub fn new(dialect: Arc<Dialect>, after: Position) -> Self {
        let (relations, skipping, parked, preparing, committing) = Default::default();
        let shaper = Shaper::new(dialect.timeline.clone(), dialect.binary);
        Self {
            builder: Builder::new(after),
            dialect,
            shaper,
            relations,
            skipping,
            commit: after,
            parked,
            preparing,
            committing,
        }
    }

    /// Goes on with another stretch of the same slot.
    pub fn restart_at(&mut self, after: Position) {
        self.builder = Builder::new(after);
    }

    /// Version 18 only warns of a missing publication, and then sends nothing.
    pub fn notice(&self, notice: &Message<'_>) -> Result<(), Stumble> {
        let fault = notice.fault(Side::Source);
        if fault.sqlstate() == Some("55000") && fault.to_string().contains(&self.dialect.publication) {
            return Err(Fault::PublicationLost(self.dialect.publication.clone()).into());
        }
        Ok(())
    }

    /// `replay` must come after each message.
    #[inline]
    pub fn feed(&mut self, message: &[u8]) -> Result<(), Stumble> {
        // A notice about a table gives an event for each of its targets.
        let (mut fields, mut further) = (Fields(message), Vec::new().into_iter());
        let (shapes, record): (Cow<[Arc<[u8]>]>, _) = match fields.u8()? {
            b'B' => {
                let commit = Position(fields.u64()?);
                (self.skipping, self.commit) = (commit < self.builder.position(), commit);
                let unix_micros = (fields.u64()? as i64).saturating_add(EPOCH_MICROS);
                (Cow::default(), Record::Begin(Begin { commit, unix_micros }))
            }
            b'C' => {
                fields.bytes(9)?;
                (Cow::default(), Record::Commit { end: Position(fields.u64()?) })
            }
            b'R' => return self.relation(fields),
            tag @ (b'b' | b'P' | b'K' | b'r') => return self.phase(tag, fields),
            // Origins and type names are of no use here. Version 18 may abort a stream that it never started.
            b'O' | b'Y' | b'A' => return Ok(()),
            _ if self.skipping => return Ok(()),
            tag @ (b'I' | b'U' | b'D') => {
                let (table, change) = (fields.u32()?, change(tag, &mut fields)?);
                match (self.relations.get(&table).ok_or(UNDESCRIBED)?, change) {
                    (Relation::Table(shape), change) => {
                        if message.len() as u64 > self.dialect.max_change_size.0 {
                            oversize::judge(shape, change, self.dialect.max_change_size)?;
                        }
                        (std::slice::from_ref(shape).into(), Record::Change { shape: 0, change })
                    }
                    (Relation::Events, Change::Insert { new }) => {
                        further = self.events(new)?.into_iter();
                        let Some(event) = further.next() else { return Ok(()) };
                        (Cow::default(), Record::Event(event.into()))
                    }
                    (Relation::Events, _) => return Ok(()),
                }
            }
            b'T' => {
                let (count, _options, mut shapes) = (fields.u32()?, fields.u8()?, Vec::new());
                for _ in 0..count {
                    if let Relation::Table(shape) = self.relations.get(&fields.u32()?).ok_or(UNDESCRIBED)? {
                        shapes.push(shape.clone());
                    }
                }
                let places = (0..shapes.len() as u32).collect();
                (shapes.into(), Record::Truncate { shapes: places })
            }
            _ => return Err(Malformed("pgoutput sent a message of no known kind").into()),
        };
        let mut pass = |record| match &mut self.preparing {
            Some(parked) => parked.push(&shapes, record, &self.dialect.folder).map_err(Stumble::from),
            None if self.skipping => Ok(()),
            None => Ok(self.shaper.push(&mut self.builder, &shapes, record)?),
        };
        pass(record)?;
        further.try_for_each(|event| pass(Record::Event(event.into())))
    }

    /// A message of two-phase commit. A transaction with no changes may be committed without ever having been sent.
    fn phase(&mut self, tag: u8, mut fields: Fields<'_>) -> Result<(), Stumble> {
        if tag == b'b' {
            (self.preparing, self.skipping, self.commit) = (Some(Parked::default()), false, Position(fields.u64()?));
            return Ok(());
        }
        let (_flags, start, end) = (fields.u8()?, Position(fields.u64()?), Position(fields.u64()?));
        if tag == b'r' {
            fields.u64()?;
        }
        let (unix_micros, xid) = ((fields.u64()? as i64).saturating_add(EPOCH_MICROS), fields.u32()?);
        if tag == b'P' {
            self.parked.insert(xid, (start, self.preparing.take().unwrap_or_default()));
            return Ok(());
        }
        let ((prepared, parked), id) = (self.parked.remove(&xid).unwrap_or_default(), fields.text()?.into());
        let (commit, event, parked) = match tag {
            b'K' => (start, Event::Branch { id, prepared }, parked),
            // It is not told where a rollback's record starts.
            _ => (Position(end.0.saturating_sub(1)), Event::RolledBack { id }, Parked::default()),
        };
        if commit >= self.builder.position() {
            self.shaper.push(&mut self.builder, &[], Record::Begin(Begin { commit, unix_micros }))?;
            self.builder.push(&Record::Event(event.into()))?;
            self.committing = Some((parked, end));
        }
        Ok(())
    }

    /// Goes on with a prepared transaction that has just been committed. Returns whether it must be called again,
    /// after the builder's frames have been taken.
    #[inline]
    pub fn replay(&mut self) -> Result<bool, Stumble> {
        let Some((parked, end)) = &mut self.committing else { return Ok(false) };
        if !parked.replay(&self.dialect.folder, |shapes, record| self.shaper.push(&mut self.builder, shapes, record))? {
            self.builder.push(&Record::Commit { end: *end })?;
            self.committing = None;
        }
        Ok(self.committing.is_some())
    }

    fn events(&self, row: Row<'_>) -> Result<Vec<Event>, Stumble> {
        let mut values = Vec::new();
        row.split(3, &mut values)?;
        if values[1] != Value::Bytes(self.dialect.link.as_bytes()) {
            return Ok(Vec::new());
        }
        let notice: Notice = serde_json::from_slice(values[2].bytes().unwrap_or_default())
            .map_err(|_| Malformed("a row in syncline.events is no event"))?;
        if !matches!(notice, Notice::Event(_)) {
            self.dialect.confirm()?;
        }
        Ok(notice.events(&self.dialect.timeline, self.commit))
    }

    fn relation(&mut self, mut fields: Fields<'_>) -> Result<(), Stumble> {
        let (table, name) = (fields.u32()?, Name::new(fields.text()?, fields.text()?));
        if name == Name::new("syncline", "events") {
            self.relations.insert(table, Relation::Events);
            return Ok(());
        }
        self.dialect.confirm()?;
        let mut shape = Shape { table: table.into(), name, full_identity: fields.u8()? == b'f', ..Shape::default() };
        for _ in 0..fields.u16()? {
            let (identifies, name) = (fields.u8()? & 1 == 1, fields.text()?.into());
            let (type_id, modifier) = (fields.u32()?, fields.u32()? as i32);
            let form = match self.dialect.binary {
                true => Form::Binary(self.dialect.types.binary_as(type_id).ok_or(Stumble::NewType(type_id))?),
                false => Form::Text,
            };
            shape.columns.push(SentColumn { name, identifies, form, type_id, modifier });
        }
        let encoded = codec::encode(&shape).into();
        self.shaper.learn(&encoded, shape);
        self.relations.insert(table, Relation::Table(encoded));
        Ok(())
    }
}

const UNDESCRIBED: Malformed = Malformed("pgoutput sent a change to a table that it had not described");

/// Rows keep pgoutput's own form. Only an old row is walked, to find where the new one starts.
#[inline]
fn change<'a>(tag: u8, fields: &mut Fields<'a>) -> Result<Change<'a>, Malformed> {
    let (which, count) = (fields.u8()?, fields.u16()?);
    let rest = Row(fields.0);
    Ok(match (tag, which) {
        (b'I', b'N') => Change::Insert { new: rest },
        (b'U', b'N') => Change::Update { old: None, new: rest },
        (b'D', b'K' | b'O') => Change::Delete { old: rest },
        (b'U', b'K' | b'O') => {
            (0..count).try_for_each(|_| Value::read(fields).map(drop))?;
            let old = Row(&rest.0[..rest.0.len() - fields.0.len()]);
            fields.bytes(3)?;
            Change::Update { old: Some(old), new: Row(fields.0) }
        }
        _ => return Err(Malformed("pgoutput sent a row of no known kind")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELATION: &[u8] = b"R\0\0\0\x07public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff";
    const MOVE: &[u8] = b"U\0\0\0\x07K\0\x01t\0\0\0\x011N\0\x01t\0\0\0\x012";

    fn decoder(binary: bool) -> Decoder {
        let dialect = Dialect { binary, folder: std::env::temp_dir(), ..Dialect::default() };
        Decoder::new(Arc::new(dialect), Position(100))
    }

    fn transaction(commit: u64) -> [Vec<u8>; 4] {
        let begin = [b"B", &commit.to_be_bytes()[..], &[0; 12]].concat();
        let end = [b"C\0", &commit.to_be_bytes()[..], &(commit + 8).to_be_bytes(), &[0; 8]].concat();
        [begin, RELATION.into(), MOVE.into(), end]
    }

    #[test]
    fn a_transaction_that_the_position_covers_is_dropped() {
        let mut decoder = decoder(false);
        [99, 100, 100].into_iter().flat_map(transaction).for_each(|message| decoder.feed(&message).unwrap());
        decoder.builder.flush();
        let body = decoder.builder.take()[0].open().unwrap();
        let mut records = body.contents().unwrap().1;
        let change = Change::Update { old: Some(Row(b"t\0\0\0\x011")), new: Row(b"t\0\0\0\x012") };
        let begin = Begin { commit: Position(100), unix_micros: EPOCH_MICROS };
        let expected =
            [Record::Begin(begin), Record::Change { shape: 0, change }, Record::Commit { end: Position(108) }];
        assert_eq!(std::iter::from_fn(|| records.read().unwrap()).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_prepared_transaction_of_any_length_takes_its_place_at_its_commit() {
        const CHANGES: usize = 40_000;
        let phase =
            |tag: &[u8], at: u64| [tag, b"\0", &at.to_be_bytes(), &(at + 8).to_be_bytes(), &[0; 12], b"x\0"].concat();
        let (mut decoder, mut frames) = (decoder(false), Vec::new());
        let prepare =
            [phase(b"b", 50), RELATION.into()].into_iter().chain(vec![MOVE.to_vec(); CHANGES]).chain([phase(b"P", 50)]);
        for message in prepare.chain(transaction(200)).chain([phase(b"K", 300)]) {
            decoder.feed(&message).unwrap();
            while decoder.replay().unwrap() {
                frames.extend(decoder.builder.take());
            }
        }
        let rest = decoder.builder.take();
        assert!(rest.len() <= 2, "it was not replayed in pieces");
        let (mut commit, mut seen) = (0, std::collections::BTreeMap::<u64, (usize, Vec<Event>)>::new());
        for body in frames.iter().chain(&rest).map(|frame| frame.open().unwrap()) {
            let mut records = body.contents().unwrap().1;
            while let Some(record) = records.read().unwrap() {
                match record {
                    Record::Begin(begin) => commit = begin.commit.0,
                    Record::Change { .. } => seen.entry(commit).or_default().0 += 1,
                    Record::Event(event) => seen.entry(commit).or_default().1.push(*event),
                    _ => {}
                }
            }
        }
        let branch = Event::Branch { id: "x".into(), prepared: Position(50) };
        assert_eq!(Vec::from_iter(seen), [(200, (1, vec![])), (300, (CHANGES, vec![branch]))]);
    }

    #[test]
    fn an_unknown_type_is_never_taken_in_binary() {
        assert_eq!(decoder(true).feed(RELATION), Err(Stumble::NewType(23)));
    }

    #[test]
    fn a_description_that_is_cut_short_is_refused() {
        assert!((0..RELATION.len()).all(|length| decoder(false).feed(&RELATION[..length]).is_err()));
    }
}
