//! Whether the source still has the history that the queue was read from.
//!
//! A source that is put back to an earlier state can soon write past the link's position, and would then be followed
//! from the middle of another history. That takes a restart of the server. So after each one, the log from the slot
//! to the queue's end is decoded again, and must hold the very transactions that the queue does.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use syncline_common::change::{Event, Record};
use syncline_common::frame::Frame;
use syncline_common::pg::{Wire, catalog};
use syncline_common::{Fault, Position, Result, folder};

use super::decode::{Decoder, Dialect, Stumble};
use super::{Extraction, ranges};

/// Holds the run of the server that the queue was last found to agree with.
const FILE: &str = "source.json";

/// A digest of when and where the transactions of a range committed.
struct Commits {
    range: Range<Position>,
    last: Option<Position>,
    digest: DefaultHasher,
}

impl Commits {
    fn add(&mut self, frame: &Frame) -> Result<()> {
        let body = frame.open()?;
        let (mut records, mut open) = (body.contents()?.1, None);
        while let Some(record) = records.read()? {
            match record {
                Record::Begin(begin) => open = Some(begin),
                // The log is decoded again with no word of two-phase commit.
                Record::Event(event) if matches!(*event, Event::Branch { .. } | Event::RolledBack { .. }) => {}
                Record::Commit { .. } => {}
                _ => {
                    if let Some(begin) =
                        open.take().filter(|begin| self.range.contains(&begin.commit) && Some(begin.commit) > self.last)
                    {
                        self.last = Some(begin.commit);
                        (begin.commit, begin.unix_micros).hash(&mut self.digest);
                    }
                }
            }
        }
        Ok(())
    }
}

pub async fn verify(extraction: &Extraction, wire: &mut Wire, confirmed: Position) -> Result<(), Stumble> {
    let Extraction { shared, queue, dialect } = extraction;
    let (file, instance) = (shared.context.folder.join(FILE), catalog::facts(wire).await?.instance);
    let known: Option<String> = folder::load(&file)?;
    if known.as_ref() == Some(&instance) {
        return Ok(());
    }
    let range = queue.extent().span.map_or(confirmed..confirmed, |(start, through)| start.max(confirmed)..through);
    if known.is_some() && !range.is_empty() {
        let [mut queued, mut logged] =
            [(); 2].map(|()| Commits { range: range.clone(), last: None, digest: DefaultHasher::new() });
        let mut reader = queue.read_after(range.start)?;
        while let Some(frame) = reader.try_next()? {
            queued.add(&frame)?;
        }
        let dialect = Arc::new(Dialect { two_phase: false, ..Dialect::clone(dialect) });
        let end = ranges::End { position: range.end, messages: None };
        wire.start(&ranges::query(&dialect, "peek", &dialect.publication, end)).await?;
        ranges::read(wire, &mut Decoder::new(dialect, range.start), end, async |frame| logged.add(&frame)).await?;
        if queued.digest.finish() != logged.digest.finish() {
            return Err(Fault::Rewound { read: range.end }.into());
        }
    }
    Ok(folder::store(&file, &instance)?)
}
