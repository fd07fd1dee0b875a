//! Taking frames from the queue, as many at a time as memory allows.

use std::collections::BTreeSet;
use std::sync::Arc;

use syncline_common::change::Record;
use syncline_common::frame::{Body, Frame, Header};
use syncline_common::queue::{Queue, Reader};
use syncline_common::{Position, Result};

/// A chunk's changes take about this much memory, and the statements made of them as much again.
const CHUNK_BYTES: usize = 28 << 20;
/// While the rest of a long transaction is on its way, this much is worth applying already.
const EARLY_BYTES: usize = 2 << 20;
/// What a frame costs beyond its body, so that a chunk of tiny frames is bounded too.
const FRAME_BYTES: usize = 128;

#[derive(Default)]
pub struct Chunk {
    pub frames: Vec<(Header, Body)>,
    pub bytes: usize,
}

impl Chunk {
    pub fn unfinished(&self) -> bool {
        self.frames.last().is_some_and(|(header, _)| header.unfinished)
    }

    /// The shapes that it uses, and the tables that its events are about.
    pub fn subjects(&self) -> Result<(BTreeSet<&[u8]>, BTreeSet<u32>)> {
        let (mut all, mut tables) = (BTreeSet::new(), BTreeSet::new());
        for (header, body) in &self.frames {
            let (shapes, mut records) = body.contents()?;
            all.extend(shapes);
            while header.events
                && let Some(record) = records.read()?
            {
                tables.extend(if let Record::Event(event) = record { event.table() } else { None });
            }
        }
        Ok((all, tables))
    }
}

pub struct Feed {
    queue: Arc<Queue>,
    reader: Reader,
    held: Option<Frame>,
}

impl Feed {
    pub fn after(queue: Arc<Queue>, position: Position) -> Result<Self> {
        Ok(Self { reader: queue.read_after(position)?, queue, held: None })
    }

    pub fn rewind(&mut self, position: Position) -> Result<()> {
        Self::after(self.queue.clone(), position).map(|feed| *self = feed)
    }

    /// Waits until there is a frame. May be cancelled.
    pub async fn ready(&mut self) -> Result<()> {
        if self.held.is_none() {
            self.held = Some(self.reader.next().await?);
        }
        Ok(())
    }

    /// Whatever is waiting. It waits only inside a transaction. With `continuing`, it starts inside one, and ends with it.
    pub async fn chunk(&mut self, continuing: bool) -> Result<Chunk> {
        let (mut chunk, mut inside) = (Chunk::default(), continuing);
        while chunk.bytes < CHUNK_BYTES && (inside || !continuing) {
            let frame = match self.held.take().map_or_else(|| self.reader.try_next(), |held| Ok(Some(held)))? {
                Some(frame) => frame,
                None if inside && chunk.bytes < EARLY_BYTES => self.reader.next().await?,
                None => break,
            };
            // Whole transactions do not wait for one whose end has not arrived.
            let opens_long = frame.header.unfinished && !inside && !chunk.frames.is_empty();
            if opens_long && self.queue.extent().through() <= Some(frame.header.after) {
                self.held = Some(frame);
                break;
            }
            inside = frame.header.unfinished;
            chunk.bytes += frame.header.body_bytes as usize + FRAME_BYTES;
            chunk.frames.push((frame.header, frame.open()?));
        }
        Ok(chunk)
    }
}
