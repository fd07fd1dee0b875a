//! Opening a queue after any kind of stop.
//!
//! What lies before the mark was synced, so a fault there is damage, and is reported. What lies after it may be
//! torn anywhere, since a disk writes in any order: it is kept up to the last whole transaction before the first
//! fault. A mark that lags only makes this scan longer.

use std::collections::VecDeque;
use std::path::Path;

use super::segment::{self, HEAD_BYTES, Scan, Segment, Unreadable};
use super::{Cursor, Whole};
use crate::Result;
use crate::codec::Malformed;

/// The segments that are of use, and the end of their last whole transaction. Files past it are still to be cut.
pub fn scan(folder: &Path) -> Result<(VecDeque<Segment>, Option<Whole>)> {
    let mark = segment::read_mark(folder);
    let mut found = Found { segments: VecDeque::new(), whole: None, reached: Cursor::default() };
    let outcome = segment::list(folder)?.into_iter().try_for_each(|number| found.add(folder, number, mark));
    match outcome {
        Err(Unreadable::Disk(fault)) => Err(fault),
        Err(unreadable) if found.reached < mark => Err(unreadable.at(folder, found.reached)),
        Ok(()) if found.reached < mark && !found.segments.is_empty() => {
            Err(Unreadable::from(Malformed("its end is missing")).at(folder, found.reached))
        }
        _ => Ok((found.segments, found.whole)),
    }
}

struct Found {
    segments: VecDeque<Segment>,
    whole: Option<Whole>,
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
        let outcome = if number < mark.segment { Ok(()) } else { self.read_frames(folder, &mut segment) };
        self.segments.push_back(segment);
        outcome
    }

    fn read_frames(&mut self, folder: &Path, segment: &mut Segment) -> Result<(), Unreadable> {
        self.reached.offset = HEAD_BYTES;
        if !segment.continues {
            self.whole = Some(Whole { cursor: self.reached, position: segment.after });
        }
        let mut scan = Scan::open(folder, self.reached)?;
        while self.reached.offset < segment.bytes {
            let header = scan.frame(segment.bytes)?.header;
            self.reached = scan.cursor;
            if !header.unfinished {
                let position = self.whole.map_or(segment.after, |whole| whole.position).max(header.through);
                self.whole = Some(Whole { cursor: self.reached, position });
                segment.note(position, self.reached.offset);
            }
        }
        Ok(())
    }
}
