//! A pipeline of statements, sent in one go, with the row count that each must give.

use std::ops::Range;

use foldhash::HashMap;
use syncline_common::mapped::TableId;
use syncline_common::pg::types::TEXT;
use syncline_common::pg::{Message, Wire};
use syncline_common::{Fault, Result};

pub const COPY_DONE: &[u8] = b"c\0\0\0\x04";
const EXECUTE: &[u8] = b"E\0\0\0\x09\0\0\0\0\0";
const SYNC: &[u8] = b"S\0\0\0\x04";
/// Each prepared statement holds some kilobytes on the server.
const MAX_PREPARED: usize = 4096;
/// Enough for a batch of inserts, so that a backlog of them does not grow the buffer anew each time.
const KEPT_BYTES: usize = 8 << 20;

/// Appends a message of PostgreSQL's protocol.
#[inline]
pub fn message(out: &mut Vec<u8>, tag: u8, body: impl FnOnce(&mut Vec<u8>)) {
    out.push(tag);
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    body(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

/// Appends a value as parameters, arrays and binary COPY all write one.
#[inline]
pub fn put_value(out: &mut Vec<u8>, value: Option<&[u8]>) {
    out.extend_from_slice(&value.map_or(-1, |bytes| bytes.len() as i32).to_be_bytes());
    out.extend_from_slice(value.unwrap_or_default());
}

/// What comes before an array's elements: one dimension, which may hold nulls; their type; their number; the first index.
pub fn array_head(element_type: u32, count: usize) -> [u8; 20] {
    [1, 1, element_type, count as u32, 1].map(u32::to_be_bytes).as_flattened().try_into().expect("it has five fields")
}

#[derive(Default)]
pub struct Statement {
    pub sql: String,
    pub types: Vec<u32>,
}

/// What a statement is for, so that its failure can be traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The link's own bookkeeping.
    Link,
    /// The check that the folded tables are as they were described.
    Assumptions,
    /// Folded changes to the source's table of this id.
    Folded(TableId),
    /// The record with this number in the chunk.
    Record(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Check {
    pub origin: Origin,
    pub rows: Option<u64>,
}

impl Origin {
    pub fn any(self) -> Check {
        Check { origin: self, rows: None }
    }

    pub fn rows(self, rows: usize) -> Check {
        Check { origin: self, rows: Some(rows as u64) }
    }
}

#[derive(Debug)]
pub enum Cause {
    Fault(Fault),
    WrongCount(Option<u64>),
}

#[derive(Debug)]
pub struct Failure {
    pub origin: Origin,
    pub cause: Cause,
}

impl Failure {
    /// The record that the target refused, unless the cause lies elsewhere: in the connection, a lock or a right.
    pub fn record(&self) -> Option<usize> {
        let refused = match &self.cause {
            Cause::Fault(fault) => !fault.passes() && fault.sqlstate().is_some_and(|code| code != "42501"),
            Cause::WrongCount(_) => true,
        };
        if let (Origin::Record(number), true) = (self.origin, refused) { Some(number) } else { None }
    }
}

/// A statement in the script's bytes. It ends where the next starts.
struct Entry {
    check: Check,
    start: usize,
}

#[derive(Default)]
pub struct Script {
    unprepared: bool,
    out: Vec<u8>,
    entries: Vec<Entry>,
    /// The name of each statement that the session has prepared, by what its maker calls it.
    prepared: HashMap<Box<[u8]>, Box<str>>,
}

impl Script {
    /// A script that can run between another's statements.
    pub fn unprepared() -> Self {
        Self { unprepared: true, ..Self::default() }
    }

    /// An empty script that can take this one's place once this one has run.
    pub fn successor(&self) -> Self {
        Self { prepared: self.prepared.clone(), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Adds a statement that is prepared once. `parameters` appends `count` binary values with `put_value`.
    #[inline]
    pub fn execute(
        &mut self,
        key: &[u8],
        make: impl FnOnce() -> Statement,
        count: usize,
        parameters: impl FnOnce(&mut Vec<u8>),
        check: Check,
    ) {
        let start = self.out.len();
        let name = match self.prepared.get(key) {
            Some(name) => name,
            None if self.unprepared || self.prepared.len() >= MAX_PREPARED => {
                parse(&mut self.out, "", &make());
                ""
            }
            None => {
                let name = format!("s{}", self.prepared.len());
                parse(&mut self.out, &name, &make());
                self.prepared.entry(key.into()).or_insert(name.into())
            }
        };
        self.entries.push(Entry { check, start });
        bind(&mut self.out, name, count, parameters);
    }

    /// Adds a prepared statement whose parameters are text.
    pub fn repeated(&mut self, sql: &str, parameters: &[&str], check: Check) {
        let make = || Statement { sql: sql.into(), types: vec![TEXT; parameters.len()] };
        self.execute(sql.as_bytes(), make, parameters.len(), |out| put_texts(out, parameters), check);
    }

    pub fn begin(&mut self) {
        self.repeated("BEGIN", &[], Origin::Link.any());
    }

    /// Adds a statement that is not worth preparing.
    pub fn once(&mut self, sql: &str, parameters: &[&str], check: Check) {
        self.entries.push(Entry { check, start: self.out.len() });
        parse(&mut self.out, "", &Statement { sql: sql.into(), types: vec![TEXT; parameters.len()] });
        bind(&mut self.out, "", parameters.len(), |out| put_texts(out, parameters));
    }

    /// Adds statements that name the catalog without qualifying it.
    pub fn pinned(&mut self, statements: impl FnOnce(&mut Self)) {
        self.repeated("SET LOCAL search_path = pg_catalog, pg_temp", &[], Origin::Link.any());
        statements(self);
        self.repeated("SET LOCAL search_path TO DEFAULT", &[], Origin::Link.any());
    }

    /// Adds a piece of data for the COPY that was added last.
    pub fn copy_data(&mut self, data: impl FnOnce(&mut Vec<u8>)) {
        message(&mut self.out, b'd', data);
    }

    pub fn copy_done(&mut self) {
        self.out.extend_from_slice(COPY_DONE);
    }

    /// Sends the statements, and checks their answers. Must not be cancelled, unless the session is dropped.
    pub async fn run(&mut self, wire: &mut Wire) -> Result<(), Failure> {
        self.run_and(wire, |_| {}).await
    }

    /// As `run`, and does `meanwhile` once all is sent.
    pub async fn run_and(&mut self, wire: &mut Wire, meanwhile: impl FnOnce(&Self)) -> Result<(), Failure> {
        if self.prepared.len() >= MAX_PREPARED {
            self.once("DEALLOCATE ALL", &[], Origin::Link.any());
            self.prepared.clear();
        }
        self.out.extend_from_slice(SYNC);
        let outcome = exchange(wire, &self.out, &self.entries, || meanwhile(self)).await;
        self.clear();
        outcome.map_err(|(_, failure)| failure)
    }

    /// As `run`, for some of the statements, which can then be sent again. A failure comes with its statement's place.
    pub async fn run_part(&self, wire: &mut Wire, part: Range<usize>) -> Result<(), (usize, Failure)> {
        let mut bytes = Vec::new();
        for (at, entry) in part.clone().zip(&self.entries[part.clone()]) {
            let own = &self.out[entry.start..self.entries.get(at + 1).map_or(self.out.len(), |next| next.start)];
            // The server may or may not have got as far as preparing it before.
            if let Some(name) =
                own.strip_prefix(b"P").and_then(|parse| parse.get(4..)?.split_inclusive(|byte| *byte == 0).next())
            {
                message(&mut bytes, b'C', |out| out.extend([b"S", name].concat()));
            }
            bytes.extend_from_slice(own);
        }
        bytes.extend_from_slice(SYNC);
        exchange(wire, &bytes, &self.entries[part.clone()], || {})
            .await
            .map_err(|(at, failure)| (part.start + at, failure))
    }

    pub fn clear(&mut self) {
        self.out.clear();
        self.out.shrink_to(KEPT_BYTES);
        self.entries.clear();
        self.entries.shrink_to(1024);
    }
}

/// A failure comes with the place of its statement among `entries`.
async fn exchange(
    wire: &mut Wire,
    bytes: &[u8],
    entries: &[Entry],
    meanwhile: impl FnOnce(),
) -> Result<(), (usize, Failure)> {
    let (mut done, mut miscounted) = (0, None);
    let check = |answer: Message<'_>| {
        if answer.tag == b'C' && miscounted.is_none() {
            let expected = entries.get(done).and_then(|entry| entry.check.rows);
            miscounted = expected.map(|_| row_count(answer.body)).filter(|found| *found != expected);
            done += usize::from(miscounted.is_none());
        }
        Ok(())
    };
    let outcome = wire.exchange_and(bytes, check, meanwhile).await;
    let origin = entries.get(done).map_or(Origin::Link, |entry| entry.check.origin);
    miscounted
        .map_or(outcome.map_err(Cause::Fault), |found| Err(Cause::WrongCount(found)))
        .map_err(|cause| (done, Failure { origin, cause }))
}

fn put_texts(out: &mut Vec<u8>, texts: &[&str]) {
    texts.iter().for_each(|text| put_value(out, Some(text.as_bytes())));
}

pub fn parse(out: &mut Vec<u8>, name: &str, statement: &Statement) {
    message(out, b'P', |out| {
        out.extend([name.as_bytes(), b"\0", statement.sql.as_bytes(), b"\0"].concat());
        out.extend((statement.types.len() as u16).to_be_bytes());
        out.extend(statement.types.iter().flat_map(|id| id.to_be_bytes()));
    });
}

#[inline]
fn bind(out: &mut Vec<u8>, name: &str, count: usize, parameters: impl FnOnce(&mut Vec<u8>)) {
    message(out, b'B', |out| {
        out.push(0);
        out.extend_from_slice(name.as_bytes());
        // The name's end, then one format for all parameters: binary.
        out.extend_from_slice(&[0, 0, 1, 0, 1]);
        out.extend_from_slice(&(count as u16).to_be_bytes());
        parameters(out);
        out.extend_from_slice(&[0, 0]);
    });
    out.extend_from_slice(EXECUTE);
}

/// The number that ends a command's tag.
fn row_count(tag: &[u8]) -> Option<u64> {
    std::str::from_utf8(tag.strip_suffix(b"\0")?.rsplit(|byte| *byte == b' ').next()?).ok()?.parse().ok()
}

/// The first value that a statement with binary parameters gives.
pub async fn ask(wire: &mut Wire, statement: &Statement, values: &[Option<&[u8]>]) -> Result<Option<String>> {
    let mut out = Vec::new();
    parse(&mut out, "", statement);
    bind(&mut out, "", values.len(), |out| values.iter().for_each(|value| put_value(out, *value)));
    out.extend_from_slice(SYNC);
    Ok(wire.first_row(&out).await?.into_iter().next().flatten())
}
