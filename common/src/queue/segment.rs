//! A queue's files: numbered segments of frames, and the mark that says how much of them was synced.
//!
//! ```text
//! NNNNNNNNNNNNNNNN.segment = "SYNCLINQ" format:u32 after:u64 continues:u32 previous_bytes:u64 checksum:u32 frame*
//! synced                   = segment:u64 offset:u64 checksum:u32
//! ```

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::BytesMut;

use super::Cursor;
use crate::codec::{Fields, Malformed};
use crate::frame::{Frame, PREFIX_BYTES};
use crate::{Fault, Position, Result};

const MAGIC: &[u8; 8] = b"SYNCLINQ";
const FORMAT: u32 = 1;
pub const HEAD_BYTES: u64 = 36;
const READ_BYTES: u64 = 128 << 10;
/// The index has an entry about this often, which bounds what a seek reads.
const INDEX_BYTES: u64 = 32 << 10;

pub struct Segment {
    pub number: u64,
    /// The position that the segments before it cover.
    pub after: Position,
    /// Whether it starts inside a transaction.
    pub continues: bool,
    /// The length of the segment before it, which shows when that one has lost its end.
    pub previous_bytes: u64,
    pub bytes: u64,
    pub written: SystemTime,
    /// Offsets at which a transaction starts, with the position covered before each.
    pub index: Vec<(Position, u64)>,
}

/// Why a segment cannot be read.
pub enum Unreadable {
    Disk(Fault),
    Content(Malformed),
}

impl From<Malformed> for Unreadable {
    fn from(malformed: Malformed) -> Self {
        Self::Content(malformed)
    }
}

pub fn path(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{number:016}.segment"))
}

/// The numbers of the segments in a folder, in order.
pub fn list(folder: &Path) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(folder).map_err(|error| Fault::disk(folder, error))? {
        let name = entry.map_err(|error| Fault::disk(folder, error))?.file_name();
        numbers.extend(name.to_str().and_then(|name| name.strip_suffix(".segment")?.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

pub fn remove(folder: &Path, number: u64) -> Result<()> {
    let path = path(folder, number);
    fs::remove_file(&path).map_err(|error| Fault::disk(&path, error))
}

fn checksummed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

fn verified(bytes: &[u8]) -> Option<Fields<'_>> {
    let (content, checksum) = bytes.split_last_chunk()?;
    (crc32fast::hash(content) == u32::from_be_bytes(*checksum)).then_some(Fields(content))
}

impl Segment {
    pub fn create(folder: &Path, follows: Cursor, after: Position, continues: bool) -> Result<(Self, File)> {
        let (number, previous_bytes) = (follows.segment + 1, follows.offset);
        let mut head = MAGIC.to_vec();
        head.extend(FORMAT.to_be_bytes());
        head.extend(after.0.to_be_bytes());
        head.extend(u32::from(continues).to_be_bytes());
        head.extend(previous_bytes.to_be_bytes());
        let path = path(folder, number);
        let file = File::create(&path).map_err(|error| Fault::disk(&path, error))?;
        if let Err(error) = file.write_all_at(&checksummed(head), 0) {
            remove(folder, number)?;
            return Err(Fault::disk(&path, error));
        }
        let written = SystemTime::now();
        Ok((Self { number, after, continues, previous_bytes, bytes: HEAD_BYTES, written, index: Vec::new() }, file))
    }

    pub fn read_head(folder: &Path, number: u64) -> Result<Self, Unreadable> {
        let mut scan = Scan::open(folder, Cursor { segment: number, offset: 0 })?;
        let about = scan.file.metadata().map_err(|error| Unreadable::Disk(Fault::disk(&scan.path, error)))?;
        scan.fill(HEAD_BYTES as usize, about.len().min(HEAD_BYTES))?;
        let mut fields = verified(&scan.buffer).ok_or(Malformed("a segment's head does not match its checksum"))?;
        if fields.bytes(MAGIC.len())? != MAGIC || fields.u32()? != FORMAT {
            let cause = "it has a format that this release does not know".into();
            return Err(Unreadable::Disk(Fault::StateDamaged { path: scan.path, cause }));
        }
        let (after, continues, previous_bytes) = (Position(fields.u64()?), fields.u32()? != 0, fields.u64()?);
        let written = about.modified().unwrap_or_else(|_| SystemTime::now());
        Ok(Self { number, after, continues, previous_bytes, bytes: about.len(), written, index: Vec::new() })
    }

    /// Notes that a transaction starts at `offset`.
    pub fn note(&mut self, position: Position, offset: u64) {
        if offset >= self.index.last().map_or(0, |(_, last)| *last) + INDEX_BYTES {
            self.index.push((position, offset));
        }
    }
}

/// Reads one segment's frames in order.
pub struct Scan {
    path: PathBuf,
    file: File,
    /// Where the next frame starts.
    pub cursor: Cursor,
    buffer: BytesMut,
}

impl Scan {
    pub fn open(folder: &Path, cursor: Cursor) -> Result<Self, Unreadable> {
        let path = path(folder, cursor.segment);
        let file = File::open(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Malformed("a segment is missing").into(),
            _ => Unreadable::Disk(Fault::disk(&path, error)),
        })?;
        Ok(Self { path, file, cursor, buffer: BytesMut::new() })
    }

    /// Reads the next frame, which must end at or before offset `end`.
    pub fn frame(&mut self, end: u64) -> Result<Frame, Unreadable> {
        self.fill(PREFIX_BYTES, end)?;
        let length = Frame::length(&self.buffer)?;
        self.fill(length, end)?;
        let frame = Frame::parse(self.buffer.split_to(length).freeze())?;
        self.cursor.offset += length as u64;
        Ok(frame)
    }

    /// Drops what was read ahead, for when the file's end has been rewritten.
    pub fn forget(&mut self) {
        self.buffer.clear();
    }

    fn fill(&mut self, needed: usize, end: u64) -> Result<(), Unreadable> {
        const CUT_SHORT: Unreadable = Unreadable::Content(Malformed("a segment is cut short"));
        let (held, available) = (self.buffer.len(), end.saturating_sub(self.cursor.offset));
        if held >= needed {
            return Ok(());
        } else if needed as u64 > available {
            return Err(CUT_SHORT);
        }
        self.buffer.resize(needed.max(available.min(READ_BYTES) as usize), 0);
        self.file.read_exact_at(&mut self.buffer[held..], self.cursor.offset + held as u64).map_err(|error| {
            self.buffer.truncate(held);
            match error.kind() {
                ErrorKind::UnexpectedEof => CUT_SHORT,
                _ => Unreadable::Disk(Fault::disk(&self.path, error)),
            }
        })
    }
}

/// Records that all before `cursor` is synced. The mark itself need not be: an older one only claims less.
pub fn write_mark(folder: &Path, cursor: Cursor) -> Result<()> {
    let path = folder.join("synced");
    let mark = checksummed([cursor.segment.to_be_bytes(), cursor.offset.to_be_bytes()].concat());
    let file = File::options().write(true).create(true).truncate(false).open(&path);
    file.and_then(|file| file.write_all_at(&mark, 0)).map_err(|error| Fault::disk(&path, error))
}

/// The mark, or the very start if a crash left none that can be read.
pub fn read_mark(folder: &Path) -> Cursor {
    let read = || {
        let bytes = fs::read(folder.join("synced")).ok()?;
        let mut fields = verified(&bytes)?;
        Some(Cursor { segment: fields.u64().ok()?, offset: fields.u64().ok()? })
    };
    read().unwrap_or_default()
}
