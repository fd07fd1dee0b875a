//! Opening a queue after any kind of stop.
//!
//! What lies before the mark was synced, so a fault there is damage. What lies after it may be
//! torn anywhere, since a disk writes in any order: it is kept up to the last whole transaction before the first
//! fault. A mark that lags only makes this scan longer.

use std::collections::VecDeque;
use std::path::Path;

use super::segment::{self, HEAD_BYTES, Scan, Segment, Unreadable};
use super::{Cursor, Whole, damage};
use crate::codec::Malformed;
use crate::{Position, Result};

/// Files past the last whole transaction are still to be cut.
pub fn scan(folder: &Path) -> Result<Found> {
    let (mark, mut losses) = (segment::read_mark(folder), 0);
    loop {
        let (numbers, mut found) = (segment::list(folder)?, Found { losses, ..Found::default() });
        let cause = match numbers.iter().try_for_each(|number| found.add(folder, *number, mark)) {
            Err(Unreadable::Disk(fault)) => return Err(fault),
            _ if found.reached >= mark || numbers.is_empty() => return Ok(found),
            Err(Unreadable::Content(cause)) => cause,
            Ok(()) => Malformed("its end is missing"),
        };
        damage::remove_through(folder, found.reached, cause)?;
        losses += 1;
    }
}

#[derive(Default)]
pub struct Found {
    pub segments: VecDeque<Segment>,
    /// The last whole transaction, and the last that the mark covers.
    pub whole: Option<Whole>,
    pub synced: Whole,
    pub losses: u64,
    /// All before this is sound, as far as it was read.
    reached: Cursor,
}

impl Found {
    fn add(&mut self, folder: &Path, number: u64, mark: Cursor) -> Result<(), Unreadable> {
        let previous = self.segments.back().map(|last| (last.number, last.bytes));
        if previous.is_some_and(|(last, _)| last + 1 != number) {
            return Err(Malformed("the next segment is missing").into());
        }
        self.reached = Cursor { segment: number, offset: 0 };
        let mut segment = Segment::read_head(folder, number)?;
        if previous.is_some_and(|(_, bytes)| bytes != segment.previous_bytes) {
            return Err(Malformed("the segment before is cut short").into());
        }
        // The frames of earlier segments are checked when they are read.
        let outcome = if number < mark.segment { Ok(()) } else { self.read_frames(folder, &mut segment, mark) };
        self.segments.push_back(segment);
        outcome
    }

    /// Notes that a transaction ends where it has reached.
    fn pass(&mut self, position: Position, mark: Cursor) {
        let whole = *self.whole.insert(Whole { cursor: self.reached, position });
        if whole.cursor <= mark {
            self.synced = whole;
        }
    }

    fn read_frames(&mut self, folder: &Path, segment: &mut Segment, mark: Cursor) -> Result<(), Unreadable> {
        self.reached.offset = HEAD_BYTES;
        if !segment.continues {
            self.pass(segment.after, mark);
        }
        let mut scan = Scan::open(folder, self.reached)?;
        while self.reached.offset < segment.bytes {
            let header = scan.frame(segment.bytes)?.header;
            self.reached = scan.cursor;
            if !header.unfinished {
                let position = self.whole.map_or(segment.after, |whole| whole.position).max(header.through);
                self.pass(position, mark);
                segment.note(position, self.reached.offset);
            }
        }
        Ok(())
    }
}
