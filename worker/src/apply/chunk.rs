//! Taking frames from the queue, as many at a time as memory allows.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use syncline_common::change::Record;
use syncline_common::frame::{Body, Frame};
use syncline_common::queue::{Queue, Reader};
use syncline_common::report::Counts;
use syncline_common::{Position, Result};

/// A chunk's changes take about this much memory, and the statements made of them as much again.
const CHUNK_BYTES: usize = 28 << 20;
/// While the rest of a long transaction is on its way, this much is worth applying already.
const EARLY_BYTES: usize = 2 << 20;
/// What a frame costs beyond its body, so that a chunk of tiny frames is bounded too.
const FRAME_BYTES: usize = 128;

const FIRST_BYTES: usize = 1 << 20;
const INSERT_BYTES: usize = 4 << 20;
/// Opening this much again costs next to nothing.
const CHEAP_BYTES: usize = 4 << 10;

fn cost(frame: &Frame) -> usize {
    frame.body_bytes() + FRAME_BYTES
}

#[derive(Default)]
pub struct Chunk {
    pub frames: Vec<(Frame, Body)>,
    pub bytes: usize,
    /// Whether it ended for its size, so that more is likely to be waiting.
    pub is_full: bool,
}

impl Chunk {
    pub fn unfinished(&self) -> bool {
        self.frames.last().is_some_and(|(frame, _)| frame.header.unfinished)
    }

    pub fn shapes(&self) -> Result<BTreeSet<&[u8]>> {
        let mut all = BTreeSet::new();
        for (_, body) in &self.frames {
            all.extend(body.contents()?.0);
        }
        Ok(all)
    }
}

pub struct Feed {
    pub queue: Arc<Queue>,
    reader: Reader,
    /// Where it was last told to start.
    start: Position,
    /// Frames that have been read, and come next.
    held: VecDeque<Frame>,
    /// How much the next chunk takes, and the most that any does.
    appetite_bytes: usize,
    most_bytes: usize,
    /// How much chunks have taken since the appetite was last adapted.
    taken_bytes: usize,
}

impl Feed {
    pub fn after(queue: Arc<Queue>, position: Position) -> Result<Self> {
        Ok(Self {
            reader: queue.read_after(position)?,
            queue,
            start: position,
            held: VecDeque::new(),
            appetite_bytes: FIRST_BYTES,
            most_bytes: CHUNK_BYTES,
            taken_bytes: 0,
        })
    }

    pub fn rewind(&mut self, position: Position) -> Result<()> {
        self.held.clear();
        self.start = position;
        self.queue.read_after(position).map(|reader| self.reader = reader)
    }

    /// Tells it that this many feeds read the queue at once.
    pub fn share_memory(&mut self, feeds: usize) {
        self.most_bytes = CHUNK_BYTES.min(2 * CHUNK_BYTES / feeds);
    }

    /// Takes back the frames that a batch did not finish. If a cap cut it short, the next chunk is no larger than it
    /// needs to be: most of a large one would be opened again for every batch.
    pub fn give_back(&mut self, chunk: Chunk, from: Option<usize>) {
        let Some(from) = from else { return };
        self.appetite_bytes = chunk.frames[..from].iter().map(|(frame, _)| cost(frame)).sum::<usize>().max(CHEAP_BYTES);
        self.hold(chunk, from);
    }

    /// Has a chunk's frames come next, from this one on.
    pub fn hold(&mut self, chunk: Chunk, from: usize) {
        chunk.frames.into_iter().skip(from).rev().for_each(|(frame, _)| self.held.push_front(frame));
    }

    /// Lets chunks grow, as long as a batch stays well within `cap`.
    pub fn adapt(&mut self, took: Duration, cap: Option<Duration>, counts: Counts) {
        // Updates and deletes gain from folding many at once. Inserts do not, and small chunks stay in the cache.
        let most_bytes =
            if counts.inserts > 8 * (counts.updates + counts.deletes) { INSERT_BYTES } else { CHUNK_BYTES };
        self.appetite_bytes = match (cap, std::mem::take(&mut self.taken_bytes)) {
            (Some(_), 0) => self.appetite_bytes,
            (Some(cap), taken_bytes) => (taken_bytes as f64 * (cap / 2).div_duration_f64(took).min(2.0)) as usize,
            (None, _) => self.appetite_bytes * 4,
        }
        .clamp(1, most_bytes.min(self.most_bytes));
    }

    /// Waits until there is a frame. May be cancelled.
    pub async fn ready(&mut self) -> Result<()> {
        if self.held.is_empty() {
            self.held.push_back(self.reader.next().await?);
        }
        Ok(())
    }

    /// A reader may start some way back, and cannot tell whether a piece's transaction is done with. A chunk that ended
    /// with such a transaction would make no headway.
    fn is_past(&self, frame: &Frame) -> Result<bool> {
        if frame.header.after >= self.start || !frame.header.unfinished {
            return Ok(!frame.header.unfinished && frame.header.through <= self.start);
        }
        let body = frame.open()?;
        Ok(matches!(body.contents()?.1.read()?, Some(Record::Begin(begin)) if begin.commit < self.start))
    }

    /// Whatever is waiting. It waits only inside a transaction. With `continuing`, it starts inside one, and ends with it.
    /// It also ends with an event about the schema.
    pub async fn chunk(&mut self, continuing: bool) -> Result<Chunk> {
        let mut chunk = Chunk::default();
        while self.fill(&mut chunk, continuing)? && chunk.bytes < EARLY_BYTES {
            self.ready().await?;
        }
        Ok(chunk)
    }

    /// As `chunk`, but never waits. Returns whether the queue has run out inside a transaction.
    pub fn fill(&mut self, chunk: &mut Chunk, continuing: bool) -> Result<bool> {
        let mut inside = if chunk.frames.is_empty() { continuing } else { chunk.unfinished() };
        while inside || !continuing {
            chunk.is_full =
                chunk.bytes >= if inside { self.most_bytes } else { self.most_bytes.min(self.appetite_bytes) };
            if chunk.is_full {
                break;
            }
            let Some(frame) = self.held.pop_front().map_or_else(|| self.reader.try_next(), |held| Ok(Some(held)))?
            else {
                return Ok(inside);
            };
            if self.is_past(&frame)? {
                continue;
            }
            // Whole transactions do not wait for one whose end has not arrived.
            let opens_long = frame.header.unfinished && !inside && !chunk.frames.is_empty();
            if opens_long && self.queue.extent().through() <= Some(frame.header.after) {
                self.held.push_front(frame);
                break;
            }
            inside = frame.header.unfinished;
            chunk.bytes += cost(&frame);
            self.taken_bytes += cost(&frame);
            let (body, alters) = (frame.open()?, frame.header.alters);
            chunk.frames.push((frame, body));
            if alters {
                break;
            }
        }
        Ok(false)
    }
}
