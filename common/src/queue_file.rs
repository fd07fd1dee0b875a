//! Queue files, which carry a link's changes between sites that have no network path.
//!
//! ```text
//! file    = "SYNCLINE QUEUE" version:u16 head (copy (table rows*)*)? frame* end
//! section = length:u32 checksum:u32 kind:u8 payload                             (length: all after checksum)
//! ```
//! The end holds a checksum of all the checksums before it, so no section can be lost or moved.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::codec::{self, Fields, Malformed};
use crate::definition::Label;
use crate::frame::{Frame, PREFIX_BYTES};
use crate::mapped::TableId;
use crate::supply::{SchemaObject, Snapshot};
use crate::{Fault, Position, Result};

const MAGIC: &[u8] = b"SYNCLINE QUEUE";
const VERSION: u16 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Head {
    pub link: Label,
    /// The link's id at the source's site.
    pub origin: String,
    pub number: u64,
    /// It holds all that follows the first position, up to the second.
    pub span: (Position, Position),
    /// Whether it holds a copy of every table.
    pub starts: bool,
}

impl Head {
    pub fn usual_name(&self, number: u64) -> String {
        format!("{}-{number:06}.synq", self.link)
    }
}

/// All that a worker asks for ahead of a copy's rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Copy {
    pub objects: Vec<SchemaObject>,
    pub snapshot: Snapshot,
}

pub enum Section {
    Head(Head),
    Copy(Box<Copy>),
    /// The table whose rows follow, and their columns.
    Table(TableId, Vec<String>),
    /// A packed piece of COPY data, as text.
    Rows(Bytes),
    Frame(Frame),
    End(u32),
}

impl Section {
    pub fn encode(&self) -> Bytes {
        let (kind, payload): (u8, Bytes) = match self {
            Section::Head(head) => (b'H', codec::encode(head).into()),
            Section::Copy(copy) => (b'C', codec::encode(copy).into()),
            Section::Table(table, columns) => (b'T', codec::encode(&(table, columns)).into()),
            Section::Rows(rows) => (b'R', rows.clone()),
            Section::Frame(frame) => (b'F', frame.bytes().clone()),
            Section::End(checksum) => (b'E', codec::encode(checksum).into()),
        };
        let mut bytes = [&(1 + payload.len() as u32).to_be_bytes()[..], &[0; 4], &[kind], &payload].concat();
        let checksum = crc32fast::hash(&bytes[PREFIX_BYTES..]);
        bytes[4..PREFIX_BYTES].copy_from_slice(&checksum.to_be_bytes());
        bytes.into()
    }

    pub fn parse(bytes: &Bytes) -> Result<Self> {
        let mut fields = Fields(bytes);
        let (_length, checksum) = (fields.u32()?, fields.u32()?);
        if checksum != crc32fast::hash(fields.0) {
            return Err(Malformed("a section does not match its checksum").into());
        }
        let (kind, payload) = (fields.u8()?, bytes.slice_ref(fields.0));
        Ok(match kind {
            b'H' => Section::Head(codec::decode(&payload)?),
            b'C' => Section::Copy(codec::decode(&payload)?),
            b'T' => codec::decode(&payload).map(|(table, columns)| Section::Table(table, columns))?,
            b'R' => Section::Rows(payload),
            b'F' => Section::Frame(Frame::parse(payload)?),
            b'E' => Section::End(codec::decode(&payload)?),
            _ => return Err(Malformed("a section is of no known kind").into()),
        })
    }
}

/// What the end of a file must say, given the sections so far.
#[derive(Default)]
pub struct Tally(crc32fast::Hasher);

impl Tally {
    pub fn add(&mut self, section: &[u8]) {
        self.0.update(&section[..PREFIX_BYTES.min(section.len())]);
    }

    pub fn checksum(&self) -> u32 {
        self.0.clone().finalize()
    }
}

pub fn opening() -> Vec<u8> {
    [MAGIC, &VERSION.to_be_bytes()].concat()
}

/// Reads a file, and checks it as it goes. Every call blocks.
pub struct Reader {
    path: PathBuf,
    file: BufReader<File>,
    tally: Tally,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let file =
            File::open(path).map_err(|error| Fault::Refused(format!("cannot read {}: {error}", path.display())))?;
        let mut reader = Self { path: path.into(), file: BufReader::new(file), tally: Tally::default() };
        let mut first = Vec::new();
        reader
            .read(&mut first, MAGIC.len() + 2)
            .or_else(|fault| if MAGIC.starts_with(&first) { Err(fault) } else { Ok(()) })?;
        match first.strip_prefix(MAGIC).and_then(|rest| Fields(rest).u16().ok()) {
            Some(VERSION) => Ok(reader),
            Some(other) => Err(reader.refusal(&format!(
                "has format {other}, which this release does not know: load it with the release that wrote it"
            ))),
            None => Err(reader.refusal("is not a queue file: give one that `syncline queue export` wrote")),
        }
    }

    fn refusal(&self, cause: &str) -> Fault {
        Fault::Refused(format!("{} {cause}", self.path.display()))
    }

    /// Memory follows what the file holds, not what it claims.
    fn read(&mut self, bytes: &mut Vec<u8>, count: usize) -> Result<()> {
        bytes.reserve(count.min(1 << 20));
        match self.file.by_ref().take(count as u64).read_to_end(bytes) {
            Ok(read) if read == count => Ok(()),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
                Err(self.refusal(&format!("cannot be read: {error}")))
            }
            _ => Err(self.refusal("is cut short: carry it over again")),
        }
    }

    /// The next section and its bytes, until the end has been read.
    pub fn section(&mut self) -> Result<Option<(Section, Bytes)>> {
        let mut bytes = Vec::new();
        self.read(&mut bytes, PREFIX_BYTES)?;
        let damaged = |reader: &Self| reader.refusal("is damaged: carry it over again, in binary mode");
        let length = Frame::length(&bytes).map_err(|_| damaged(self))?;
        self.read(&mut bytes, length - PREFIX_BYTES)?;
        let bytes = Bytes::from(bytes);
        match Section::parse(&bytes).map_err(|_| damaged(self))? {
            Section::End(checksum) if checksum == self.tally.checksum() && self.read(&mut Vec::new(), 1).is_err() => {
                Ok(None)
            }
            Section::End(_) => Err(damaged(self)),
            section => {
                self.tally.add(&bytes);
                Ok(Some((section, bytes)))
            }
        }
    }

    /// Reads a whole file, and returns its head if nothing is wrong with it.
    pub fn verify(path: &Path) -> Result<Head> {
        let mut reader = Self::open(path)?;
        let Some((Section::Head(head), _)) = reader.section()? else { return Err(reader.refusal("has no head")) };
        while reader.section()?.is_some() {}
        Ok(head)
    }
}
