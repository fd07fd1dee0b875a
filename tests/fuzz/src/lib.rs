//! Each parser as a function of arbitrary bytes. None may panic, hang, or take memory on an input's word.
//!
//! Checksums are added here, as a faulty peer would add them, since a fuzzer would never get past them.

mod seeds;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use bytesize::ByteSize;
use syncline_agent::{Decoder, Dialect};
use syncline_common::change::{Change, Record, Shape};
use syncline_common::codec::{self, Fields};
use syncline_common::definition::Definitions;
use syncline_common::frame::{Frame, Header};
use syncline_common::packing::{self, Packing};
use syncline_common::queue_file::{self, Reader, Section, Tally};
use syncline_common::{Position, Side};
use syncline_routine::protocol::{self, Call, Reply};

pub struct Target {
    pub name: &'static str,
    /// Returns something if the input was taken as sound.
    pub run: fn(&[u8]) -> Option<()>,
    /// Sound inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 6] = [
    Target { name: "pgoutput", run: pgoutput, seeds: seeds::pgoutput },
    Target { name: "frames", run: frames, seeds: seeds::frames },
    Target { name: "queue-files", run: queue_files, seeds: seeds::queue_files },
    Target { name: "operands", run: operands, seeds: seeds::operands },
    Target { name: "definitions", run: definitions, seeds: seeds::definitions },
    Target { name: "routines", run: routines, seeds: seeds::routines },
];

/// A file that this thread's next call with the same name overwrites.
fn file(name: &str, content: &[u8]) -> PathBuf {
    thread_local!(static FOLDER: tempfile::TempDir = tempfile::TempDir::new().unwrap());
    let path = FOLDER.with(|folder| folder.path().join(name));
    std::fs::write(&path, content).unwrap();
    path
}

/// The pieces of an input, each of which follows its 16-bit length.
fn pieces(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut fields = Fields(input);
    std::iter::from_fn(move || fields.u16().and_then(|length| fields.bytes(length.into())).ok())
}

fn sealed(content: &[u8]) -> Vec<u8> {
    [&(content.len() as u32).to_be_bytes()[..], &crc32fast::hash(content).to_be_bytes(), content].concat()
}

fn decode(input: &[u8]) -> Option<Vec<Frame>> {
    static DIALECT: LazyLock<Arc<Dialect>> = LazyLock::new(|| {
        let (link, max_change_size, folder) = ("link".into(), ByteSize(200), std::env::temp_dir());
        Arc::new(Dialect { link, max_change_size, folder, ..Dialect::default() })
    });
    let mut decoder = Decoder::new(DIALECT.clone(), Position(1));
    for message in pieces(input) {
        decoder.feed(message).ok()?;
        while decoder.replay().ok()? {}
    }
    decoder.builder.flush();
    Some(decoder.builder.take())
}

fn pgoutput(input: &[u8]) -> Option<()> {
    let reread = |frame: &Frame| Frame::parse(frame.bytes().clone()).expect("a frame that was built can be read");
    decode(input)?.iter().try_for_each(|frame| walk(&reread(frame)))
}

/// Reads a frame down to its values.
fn walk(frame: &Frame) -> Option<()> {
    let (body, mut values) = (frame.open().ok()?, Vec::new());
    let (shapes, mut records) = body.contents().ok()?;
    let shapes: Vec<Shape> = shapes.into_iter().map(|shape| codec::decode(shape).ok()).collect::<Option<_>>()?;
    while let Some(record) = records.read().ok()? {
        if let Record::Change { shape, change } = record {
            let (Change::Insert { new: row } | Change::Update { new: row, .. } | Change::Delete { old: row }) = change;
            row.split(shapes.get(shape as usize)?.columns.len(), &mut values).ok()?;
        }
    }
    Some(())
}

/// The first byte says whether the rest is all that follows a frame's checksum, or only its body.
fn frames(input: &[u8]) -> Option<()> {
    let content = match input.split_first()? {
        (0, content) => content.into(),
        (_, body) => {
            let header = codec::encode(&Header::default());
            Packing::Quick.pack(body, [&(header.len() as u32).to_be_bytes()[..], &header].concat())
        }
    };
    walk(&Frame::parse(sealed(&content).into()).ok()?)
}

/// The first byte says whether the rest is the file, or its sections.
fn queue_files(input: &[u8]) -> Option<()> {
    let (mut bytes, mut tally) = (queue_file::opening(), Tally::default());
    match input.split_first()? {
        (0, whole) => bytes = whole.into(),
        (_, sections) => {
            bytes.extend(pieces(sections).map(sealed).inspect(|section| tally.add(section)).flatten());
            bytes.extend(Section::End(tally.checksum()).encode());
        }
    }
    let path = file("file.synq", &bytes);
    let (_head, mut reader) = (Reader::verify(&path).ok()?, Reader::open(&path).ok()?);
    while let Some((section, _)) = reader.section().expect("the file has been verified") {
        match section {
            Section::Frame(frame) => walk(&frame)?,
            Section::Rows(rows) => drop(packing::unpack(&rows).ok()?),
            _ => {}
        }
    }
    Some(())
}

fn operands(input: &[u8]) -> Option<()> {
    file("import.env", input);
    definitions(b"[link.a]\nsource = 'host=a'\ntarget = 'host=b'\nimport_env = 'import.env'")
}

/// This takes in patterns and connection strings.
fn definitions(input: &[u8]) -> Option<()> {
    let definitions = Definitions::read(&file("links.toml", input)).ok()?;
    let stored: Definitions = codec::decode(&codec::encode(&definitions)).expect("what is accepted can be stored");
    stored.links.values().try_for_each(|link| link.server(Side::Source).ok().map(drop))
}

/// A worker reads replies, and the front end of a library reads calls.
fn routines(input: &[u8]) -> Option<()> {
    let call = serde_json::from_slice::<Call>(input).map(|call| protocol::line(&call));
    let line = call.or_else(|_| serde_json::from_slice::<Reply>(input).map(|reply| protocol::line(&reply))).ok()?;
    assert_eq!(line.iter().position(|byte| *byte == b'\n'), Some(line.len() - 1), "a message is one line");
    Some(())
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn seeds_are_taken_and_no_slip_in_one_causes_a_panic() {
        let mut random = StdRng::seed_from_u64(1);
        for Target { name, run, seeds } in TARGETS {
            for seed in seeds() {
                assert!(run(&seed).is_some(), "{name}: {}", seed.escape_ascii());
                let mut slip = |at: usize| [&seed[..at], &[random.random()], &seed[at + 1..]].concat();
                let refused = (0..seed.len()).filter(|at| run(&slip(*at)).and(run(&seed[..*at])).is_none()).count();
                assert!(refused > 0, "{name} takes anything");
            }
        }
    }
}
