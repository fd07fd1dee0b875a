//! Frames: many changes, compressed and checksummed once. The same bytes go into both queues and over the wire.
//!
//! A frame holds either whole transactions or one piece of a single transaction, so dropping an unfinished
//! transaction never splits a frame. It names the shapes of its own tables, and a piece repeats its transaction's
//! `Begin`, so a frame can be read without the frames before it.
//!
//! ```text
//! frame   = length:u32 checksum:u32 header_length:u32 header:MessagePack body:LZ4     (length: all after checksum)
//! body    = shape_count:u32 (length:u32 shape:MessagePack)* record*
//! ```

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::change::{Begin, Change, Record, Row};
use crate::codec::{self, Fields, Malformed};
use crate::{Position, Result};

/// The bytes that tell a frame's length.
pub const PREFIX_BYTES: usize = 8;
/// PostgreSQL sends no change over 1 GiB; the rest is room for what shares its frame.
const MAX_BYTES: usize = (1 << 30) + (64 << 20);
/// The builder cuts a frame at about this size.
const CUT_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// The position that the frames before this one cover.
    pub after: Position,
    /// The position covered once this frame is applied.
    pub through: Position,
    /// Whether the next frame goes on with this one's transaction.
    pub unfinished: bool,
    /// When its first transaction with changes committed, if it has one.
    pub unix_micros: Option<i64>,
    /// Whether it holds an event.
    pub events: bool,
    pub body_bytes: u32,
}

#[derive(Clone, Debug)]
pub struct Frame {
    pub header: Header,
    bytes: Bytes,
    body_start: usize,
}

impl Frame {
    /// The whole length of the frame that starts with `prefix`.
    pub fn length(prefix: &[u8]) -> Result<usize, Malformed> {
        let length = Fields(prefix).u32()? as usize;
        if length > MAX_BYTES { Err(Malformed("a frame is over 1 GiB long")) } else { Ok(PREFIX_BYTES + length) }
    }

    pub fn parse(bytes: Bytes) -> Result<Self, Malformed> {
        let mut fields = Fields(&bytes);
        let (length, checksum) = (fields.u32()?, fields.u32()?);
        if length as usize != fields.0.len() || checksum != crc32fast::hash(fields.0) {
            return Err(Malformed("a frame does not match its checksum"));
        }
        let header: Header =
            codec::decode(fields.counted()?).map_err(|_| Malformed("a frame's header is unreadable"))?;
        // LZ4 cannot shrink by more than 255 to 1, which bounds what a false header can make a reader allocate.
        if header.body_bytes as usize > MAX_BYTES.min(fields.0.len().saturating_mul(255)) {
            return Err(Malformed("a frame's header overstates its body"));
        }
        let body_start = bytes.len() - fields.0.len();
        Ok(Self { header, bytes, body_start })
    }

    fn seal(mut header: Header, body: &[u8]) -> Self {
        header.body_bytes = body.len() as u32;
        let mut bytes = vec![0; PREFIX_BYTES];
        put_counted(&mut bytes, &codec::encode(&header));
        let body_start = bytes.len();
        bytes.resize(body_start + lz4_flex::block::get_maximum_output_size(body.len()), 0);
        let packed = lz4_flex::block::compress_into(body, &mut bytes[body_start..]).expect("the buffer fits any body");
        bytes.truncate(body_start + packed);
        let (prefix, rest) = bytes.split_at_mut(PREFIX_BYTES);
        prefix[..4].copy_from_slice(&(rest.len() as u32).to_be_bytes());
        prefix[4..].copy_from_slice(&crc32fast::hash(rest).to_be_bytes());
        Self { header, bytes: bytes.into(), body_start }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn open(&self) -> Result<Body, Malformed> {
        let bytes = lz4_flex::block::decompress(&self.bytes[self.body_start..], self.header.body_bytes as usize)
            .map_err(|_| Malformed("a frame's body does not decompress"))?;
        Ok(Body(bytes))
    }
}

/// A frame's contents.
pub struct Body(Vec<u8>);

impl Body {
    /// The encoded shapes, and the records that refer to them.
    pub fn contents(&self) -> Result<(Vec<&[u8]>, Records<'_>), Malformed> {
        let mut fields = Fields(&self.0);
        let shapes = (0..fields.u32()?).map(|_| fields.counted()).collect::<Result<_, _>>()?;
        Ok((shapes, Records(fields)))
    }
}

#[derive(Clone)]
pub struct Records<'a>(Fields<'a>);

impl<'a> Records<'a> {
    #[inline]
    pub fn read(&mut self) -> Result<Option<Record<'a>>, Malformed> {
        let fields = &mut self.0;
        let Ok(tag) = fields.u8() else { return Ok(None) };
        Ok(Some(match tag {
            b'B' => Record::Begin(Begin { commit: Position(fields.u64()?), unix_micros: fields.u64()? as i64 }),
            b'C' => Record::Commit { end: Position(fields.u64()?) },
            b'I' | b'U' | b'M' | b'D' => {
                let (shape, first) = (fields.u32()?, Row(fields.counted()?));
                let change = match tag {
                    b'I' => Change::Insert { new: first },
                    b'U' => Change::Update { old: None, new: first },
                    b'M' => Change::Update { old: Some(first), new: Row(fields.counted()?) },
                    _ => Change::Delete { old: first },
                };
                Record::Change { shape, change }
            }
            b'T' => Record::Truncate { shapes: (0..fields.u32()?).map(|_| fields.u32()).collect::<Result<_, _>>()? },
            b'E' => Record::Event(codec::decode(fields.counted()?).map_err(|_| Malformed("an event is unreadable"))?),
            _ => return Err(Malformed("a record is of no known kind")),
        }))
    }
}

#[inline]
fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}

#[inline]
fn put_record(out: &mut Vec<u8>, record: &Record<'_>) {
    match record {
        Record::Begin(begin) => {
            out.push(b'B');
            out.extend_from_slice(&begin.commit.0.to_be_bytes());
            out.extend_from_slice(&begin.unix_micros.to_be_bytes());
        }
        Record::Commit { end } => {
            out.push(b'C');
            out.extend_from_slice(&end.0.to_be_bytes());
        }
        Record::Change { shape, change } => {
            let (tag, first, second) = match *change {
                Change::Insert { new } => (b'I', new, None),
                Change::Update { old: None, new } => (b'U', new, None),
                Change::Update { old: Some(old), new } => (b'M', old, Some(new)),
                Change::Delete { old } => (b'D', old, None),
            };
            out.push(tag);
            out.extend_from_slice(&shape.to_be_bytes());
            put_counted(out, first.0);
            if let Some(second) = second {
                put_counted(out, second.0);
            }
        }
        Record::Truncate { shapes } => {
            out.push(b'T');
            out.extend_from_slice(&(shapes.len() as u32).to_be_bytes());
            out.extend(shapes.iter().flat_map(|shape| shape.to_be_bytes()));
        }
        Record::Event(event) => {
            out.push(b'E');
            put_counted(out, &codec::encode(event));
        }
    }
}

/// The transaction that a builder is in.
struct Open {
    begin: Begin,
    /// Whether a piece of it has been cut already.
    in_pieces: bool,
    changes: bool,
    events: bool,
}

/// Cuts a stream of records into frames.
#[derive(Default)]
pub struct Builder {
    /// Describes `records[..whole_bytes]`, the whole transactions that wait to be cut.
    header: Header,
    records: Vec<u8>,
    whole_bytes: usize,
    open: Option<Open>,
    shapes: Vec<Arc<[u8]>>,
    /// Each shape's place in `shapes`, by its address.
    places: HashMap<usize, u32>,
    body: Vec<u8>,
    ready: Vec<Frame>,
}

impl Builder {
    pub fn new(after: Position) -> Self {
        Self { header: Header { after, through: after, ..Header::default() }, ..Self::default() }
    }

    /// The position that the records so far cover.
    pub fn position(&self) -> Position {
        self.header.through
    }

    /// Whether it is inside a transaction that is too long for one frame.
    pub fn in_pieces(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.in_pieces)
    }

    /// The number by which the next record can name an encoded shape.
    #[inline]
    pub fn place(&mut self, shape: &Arc<[u8]>) -> u32 {
        *self.places.entry(shape.as_ptr().addr()).or_insert_with(|| {
            self.shapes.push(shape.clone());
            self.shapes.len() as u32 - 1
        })
    }

    #[inline]
    pub fn push(&mut self, record: &Record<'_>) -> Result<(), Malformed> {
        put_record(&mut self.records, record);
        match (record, &mut self.open) {
            (Record::Begin(begin), None) => {
                self.open = Some(Open { begin: *begin, in_pieces: false, changes: false, events: false });
            }
            (Record::Begin(_), Some(_)) | (_, None) => return Err(Malformed("transactions are not properly nested")),
            (Record::Commit { end }, Some(open)) => {
                let in_pieces = open.in_pieces;
                if !(open.changes || open.events || in_pieces) {
                    self.records.truncate(self.whole_bytes);
                } else {
                    self.header.unix_micros =
                        self.header.unix_micros.or(open.changes.then_some(open.begin.unix_micros));
                    self.header.events |= open.events;
                    self.whole_bytes = self.records.len();
                }
                self.open = None;
                self.advance(*end);
                if in_pieces || self.whole_bytes >= CUT_BYTES {
                    self.cut(self.header, self.whole_bytes);
                }
            }
            (_, Some(open)) => {
                open.changes |= !matches!(record, Record::Event(_));
                open.events |= matches!(record, Record::Event(_));
                if self.records.len() - self.whole_bytes >= CUT_BYTES {
                    self.cut_piece();
                }
            }
        }
        Ok(())
    }

    /// Notes that nothing more commits before `position`. Has no effect inside a transaction.
    pub fn advance(&mut self, position: Position) {
        if self.open.is_none() {
            self.header.through = self.header.through.max(position);
        }
    }

    /// Cuts the whole transactions that are waiting.
    pub fn flush(&mut self) {
        if self.whole_bytes > 0 {
            self.cut(self.header, self.whole_bytes);
        }
    }

    /// As `flush`, and makes a frame even if it only records progress.
    pub fn flush_progress(&mut self) {
        if self.whole_bytes > 0 || self.header.through > self.header.after {
            self.cut(self.header, self.whole_bytes);
        }
    }

    /// The frames cut so far.
    #[inline]
    pub fn take(&mut self) -> Vec<Frame> {
        std::mem::take(&mut self.ready)
    }

    fn cut_piece(&mut self) {
        self.flush_progress();
        let Some(open) = &mut self.open else { return };
        open.in_pieces = true;
        let (begin, events) = (open.begin, std::mem::take(&mut open.events));
        let header = Header { unfinished: true, unix_micros: Some(begin.unix_micros), events, ..self.header };
        self.cut(header, self.records.len());
        put_record(&mut self.records, &Record::Begin(begin));
    }

    fn cut(&mut self, header: Header, record_bytes: usize) {
        self.body.clear();
        self.body.extend_from_slice(&(self.shapes.len() as u32).to_be_bytes());
        for shape in &self.shapes {
            put_counted(&mut self.body, shape);
        }
        self.body.extend_from_slice(&self.records[..record_bytes]);
        self.ready.push(Frame::seal(header, &self.body));
        self.records.drain(..record_bytes);
        self.whole_bytes = 0;
        self.header = Header { after: header.through, through: header.through, ..Header::default() };
        // Records that stay behind still name shapes by their present places.
        if self.records.is_empty() {
            self.shapes.clear();
            self.places.clear();
        }
        // One very large change must not hold its memory for good.
        self.body.clear();
        self.body.shrink_to(4 * CUT_BYTES);
        self.records.shrink_to(4 * CUT_BYTES);
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Adds a transaction that ends at `end`, with one row of noise for each size.
    pub fn transaction(builder: &mut Builder, end: u64, sizes: &[usize]) {
        let shape: Arc<[u8]> = end.to_be_bytes().into();
        builder.push(&Record::Begin(Begin { commit: Position(end - 1), unix_micros: end as i64 })).unwrap();
        for size in sizes {
            let row: Vec<u8> = (0..*size as u64).map(|at| ((at + end).wrapping_pow(7) >> 17) as u8).collect();
            let shape = builder.place(&shape);
            builder.push(&Record::Change { shape, change: Change::Insert { new: Row(&row) } }).unwrap();
        }
        builder.push(&Record::Commit { end: Position(end) }).unwrap();
    }

    #[test]
    fn a_flipped_bit_is_noticed_anywhere() {
        let mut builder = Builder::new(Position(1));
        transaction(&mut builder, 10, &[40]);
        builder.flush();
        let bytes = builder.take()[0].bytes().to_vec();
        assert!(Frame::parse(bytes.clone().into()).is_ok());
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 4;
            assert!(Frame::parse(damaged.into()).is_err(), "byte {at}");
        }
    }

    #[test]
    fn an_empty_transaction_is_only_progress() {
        let mut builder = Builder::new(Position(1));
        transaction(&mut builder, 10, &[]);
        builder.flush();
        assert!(builder.take().is_empty());
        builder.flush_progress();
        let header = builder.take()[0].header;
        assert_eq!((header.after, header.through, header.unix_micros), (Position(1), Position(10), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_frame_stands_alone(work in prop::collection::vec(prop::collection::vec(0..90_000usize, 1..8), 1..8)) {
            let mut builder = Builder::new(Position(0));
            for (number, sizes) in work.iter().enumerate() {
                transaction(&mut builder, 10 * (number as u64 + 1), sizes);
            }
            builder.flush();
            let (mut found, mut position) = (vec![Vec::new(); work.len()], Position(0));
            for frame in builder.take() {
                let frame = Frame::parse(frame.bytes().clone()).unwrap();
                prop_assert_eq!(frame.header.after, position);
                let body = frame.open().unwrap();
                let (shapes, mut records) = body.contents().unwrap();
                let mut open = None;
                while let Some(record) = records.read().unwrap() {
                    match record {
                        Record::Begin(begin) => open = Some(begin.commit.0 + 1),
                        Record::Change { shape, change: Change::Insert { new } } => {
                            prop_assert_eq!(shapes[shape as usize], open.unwrap().to_be_bytes());
                            found[open.unwrap() as usize / 10 - 1].push(new.0.len());
                        }
                        Record::Commit { end } => (open, position) = (None, end),
                        other => panic!("{other:?}"),
                    }
                }
                prop_assert_eq!(frame.header.unfinished, open.is_some());
                prop_assert_eq!(frame.header.through, position);
                prop_assert!(open.is_none() || frame.header.after == position);
            }
            prop_assert_eq!(found, work);
        }
    }
}
