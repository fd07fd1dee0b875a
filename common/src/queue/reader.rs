//! Reading a queue from a position.

use std::sync::Arc;

use tokio::sync::watch;

use super::segment::{HEAD_BYTES, Scan};
use super::{Cursor, Extent, Queue, moved};
use crate::change::Record;
use crate::frame::Frame;
use crate::{Position, Result, lock};

pub struct Reader {
    queue: Arc<Queue>,
    changes: watch::Receiver<Extent>,
    scan: Scan,
    /// Frames that lie wholly before this are passed over.
    after: Position,
    /// Whether the frame before the cursor is unfinished.
    inside: bool,
    rewrites: u64,
    losses: u64,
}

impl Queue {
    /// Reads what follows `position`. The first frames may also hold transactions from before it.
    pub fn read_after(self: &Arc<Self>, position: Position) -> Result<Reader> {
        let state = lock(&self.state);
        let segment = state.segments.iter().rfind(|segment| !segment.continues && segment.after <= position);
        let segment = segment.filter(|_| !state.spoilt_tail).ok_or_else(moved)?;
        let earlier = &segment.index[..segment.index.partition_point(|(covered, _)| *covered <= position)];
        let cursor = Cursor { segment: segment.number, offset: earlier.last().map_or(HEAD_BYTES, |(_, at)| *at) };
        let (scan, rewrites, losses) = (Scan::open(&self.folder, cursor), state.rewrites, state.losses);
        drop(state);
        let scan = scan.map_err(|error| self.unreadable(cursor, error))?;
        Ok(Reader {
            queue: self.clone(),
            changes: self.watch(),
            scan,
            after: position,
            inside: false,
            rewrites,
            losses,
        })
    }

    /// When the first of the users' transactions after `position` committed, if the queue holds one.
    pub fn first_commit_after(self: &Arc<Self>, position: Position) -> Option<i64> {
        let mut reader = self.read_after(position).ok()?;
        let first_in = |frame: Frame| {
            if frame.header.unix_micros.is_none() || frame.header.after >= position {
                return frame.header.unix_micros;
            }
            let (body, mut open) = (frame.open().ok()?, None);
            let mut records = body.contents().ok()?.1;
            loop {
                match records.read().ok()?? {
                    Record::Begin(begin) => open = Some(begin).filter(|begin| begin.commit >= position),
                    record if record.is_users() && open.is_some() => return open.map(|begin| begin.unix_micros),
                    _ => {}
                }
            }
        };
        std::iter::from_fn(|| reader.try_next().ok()?).find_map(first_in)
    }
}

impl Reader {
    /// The next frame, if it has been written.
    pub fn try_next(&mut self) -> Result<Option<Frame>> {
        loop {
            self.changes.mark_unchanged();
            let Some(end) = self.locate()? else { return Ok(None) };
            let (cursor, outcome) = (self.scan.cursor, self.scan.frame(end));
            // The read held no lock, so what it saw counts only if the queue was not cut back meanwhile.
            if lock(&self.queue.state).rewrites != self.rewrites {
                return Err(moved());
            }
            let frame = outcome.map_err(|error| self.queue.unreadable(cursor, error))?;
            let header = frame.header;
            let was_inside = std::mem::replace(&mut self.inside, header.unfinished);
            // A piece does not tell where its transaction ends, so pieces are never passed over.
            if was_inside || header.unfinished || header.through > self.after {
                return Ok(Some(frame));
            }
        }
    }

    /// Waits for the next frame. May be cancelled.
    pub async fn next(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.try_next()? {
                return Ok(frame);
            }
            let _ = self.changes.changed().await;
        }
    }

    /// Moves to the segment that holds the next frame, and returns that segment's end.
    fn locate(&mut self) -> Result<Option<u64>> {
        let state = lock(&self.queue.state);
        if state.losses != self.losses {
            return Err(moved());
        } else if state.rewrites != self.rewrites {
            if self.inside {
                return Err(moved());
            }
            self.rewrites = state.rewrites;
            self.scan.forget();
        }
        loop {
            let at = self.scan.cursor;
            let segment = state.segment(at.segment).ok_or_else(moved)?;
            if at.offset < segment.bytes {
                return Ok(Some(segment.bytes));
            } else if state.segment(at.segment + 1).is_none() {
                return Ok(None);
            }
            let next = Cursor { segment: at.segment + 1, offset: HEAD_BYTES };
            self.scan = match Scan::open(&self.queue.folder, next) {
                Ok(scan) => scan,
                Err(error) => {
                    drop(state);
                    return Err(self.queue.unreadable(next, error));
                }
            };
        }
    }
}
