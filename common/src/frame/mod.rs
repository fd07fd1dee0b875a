//! Frames: many changes, compressed and checksummed once. The same bytes go into both queues and over the wire.
//!
//! A frame holds either whole transactions or one piece of a single transaction, so dropping an unfinished
//! transaction never splits a frame. It names the shapes of its own tables, and a piece repeats its transaction's
//! `Begin`, so a frame can be read without the frames before it.
//!
//! ```text
//! frame   = length:u32 checksum:u32 header_length:u32 header:MessagePack body:packed  (length: all after checksum)
//! body    = shape_count:u32 (length:u32 shape:MessagePack)* record*
//! ```

mod builder;
mod parked;
#[cfg(test)]
pub(crate) mod tests;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::builder::Builder;
pub use self::parked::Parked;
use crate::change::{Begin, Change, Event, Record, Row};
use crate::codec::{self, Fields, Malformed};
use crate::packing::{self, Packing};
use crate::{Position, Result};

/// The bytes that tell a frame's length.
pub const PREFIX_BYTES: usize = 8;
/// PostgreSQL sends no change over 1 GiB; the rest is room for what shares its frame.
const MAX_BYTES: usize = (1 << 30) + (64 << 20);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// The position that the frames before this one cover.
    pub after: Position,
    /// The position covered once this frame is applied.
    pub through: Position,
    /// Whether the next frame goes on with this one's transaction.
    pub unfinished: bool,
    /// When its first transaction with a change or a user's event committed, if it has one.
    pub unix_micros: Option<i64>,
    /// Whether it holds an event.
    pub events: bool,
    /// Whether it ends with an event about the schema. No frame has one elsewhere.
    pub alters: bool,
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
        if packing::size(fields.0)? > MAX_BYTES {
            return Err(Malformed("a frame's body is over 1 GiB long"));
        }
        let body_start = bytes.len() - fields.0.len();
        Ok(Self { header, bytes, body_start })
    }

    fn seal(header: Header, body: &[u8], packing: Packing) -> Self {
        let mut bytes = vec![0; PREFIX_BYTES];
        put_counted(&mut bytes, &codec::encode(&header));
        let body_start = bytes.len();
        let mut bytes = packing.pack(body, bytes);
        let (prefix, rest) = bytes.split_at_mut(PREFIX_BYTES);
        prefix[..4].copy_from_slice(&(rest.len() as u32).to_be_bytes());
        prefix[4..].copy_from_slice(&crc32fast::hash(rest).to_be_bytes());
        Self { header, bytes: bytes.into(), body_start }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn body_bytes(&self) -> usize {
        packing::size(&self.bytes[self.body_start..]).expect("it was checked when the frame was made")
    }

    pub fn open(&self) -> Result<Body, Malformed> {
        packing::unpack(&self.bytes[self.body_start..]).map(Body)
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
            b'P' => {
                Record::Event(Box::new(Event::Branch { prepared: Position(fields.u64()?), id: fields.text()?.into() }))
            }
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
        Record::Event(event) => match &**event {
            // There may be one in every transaction.
            Event::Branch { id, prepared } => {
                out.extend([b"P", &prepared.0.to_be_bytes()[..], id.as_bytes(), b"\0"].into_iter().flatten())
            }
            event => {
                out.push(b'E');
                put_counted(out, &codec::encode(event));
            }
        },
    }
}
