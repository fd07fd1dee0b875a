//! When to stream and when to read ranges, and how long a range should be. No I/O.
//!
//! The stream costs a system call per message, so it is slow but prompt. A range is read at more than twice the
//! rate, but first rereads the log from the slot's restart point, and the server builds all of it before it sends any.

use std::ops::Range;

use syncline_common::Position;

const MIB: u64 = 1 << 20;
/// Log pages. A range that ends on one, or at the flushed position, ends where the server stops reading.
const PAGE_BYTES: u64 = 8192;
/// Less than this is left to the stream.
const WORTH_BYTES: u64 = 4 * MIB;
/// Ranges start small, so that import starts early, and grow from there.
const FIRST_BYTES: u64 = 4 * MIB;
const USUAL_BYTES: u64 = 40 * MIB;
/// About as many bytes of messages as fit a lane's `work_mem`.
const IN_MEMORY_BYTES: u64 = 32 * MIB;
/// Past this, an old open transaction pins the restart point, and the stream is the cheaper way.
pub const MAX_REREAD_BYTES: u64 = 512 * MIB;
/// Ranges with next to nothing in them, which the restart point does not follow, are inside one huge transaction.
/// If it does follow, they are other databases' log.
const MAX_BARREN_BYTES: u64 = 4 * MIB;
/// Each range would read that transaction again, so one leaps to where it has likely ended.
const LEAP_BYTES: u64 = 1024 * MIB;
/// A leap ends at the first commit past this many messages, so its result is little more than one transaction.
pub const LEAP_MESSAGES: u64 = 2000;

/// Whether ranges pay for a backlog, given how much log lies between the restart point and its start.
pub fn ranges_pay(behind_bytes: u64, reread_bytes: u64) -> bool {
    behind_bytes >= WORTH_BYTES && reread_bytes / 4 <= behind_bytes
}

/// Whether a stream should give way to ranges. It must have shown that the backlog holds many messages.
pub fn stream_is_outrun(behind_bytes: u64, reread_bytes: u64, streamed_bytes: u64, setbacks: u32) -> bool {
    streamed_bytes >= (8 * MIB) << setbacks.min(10)
        && behind_bytes >= 8 * WORTH_BYTES
        && reread_bytes / 2 <= behind_bytes
}

/// Any range but a usual one may have a huge transaction to decode, and is read alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stride {
    Usual,
    Leap,
    /// The range after a leap, which rereads it.
    Landing,
}

/// What a lane found.
#[derive(Clone, Copy, Debug)]
pub struct Yield {
    pub log_bytes: u64,
    pub message_bytes: u64,
    /// The log before it that had to be read again.
    pub reread_bytes: u64,
}

pub struct Planner {
    next: Position,
    size_bytes: u64,
    reread_bytes: u64,
    barren_bytes: u64,
    has_leapt: bool,
}

impl Planner {
    pub fn new(start: Position) -> Self {
        Self { next: start, size_bytes: FIRST_BYTES, reread_bytes: 0, barren_bytes: 0, has_leapt: false }
    }

    pub fn position(&self) -> Position {
        self.next
    }

    /// That of the next range.
    pub fn stride(&self) -> Stride {
        match self.barren_bytes.min(self.reread_bytes) >= MAX_BARREN_BYTES {
            true => Stride::Leap,
            false if self.has_leapt => Stride::Landing,
            false => Stride::Usual,
        }
    }

    /// The next range. It never ends past `flushed`, which must have been read from the server beforehand.
    pub fn range(&mut self, flushed: Position) -> Option<Range<Position>> {
        if self.next >= flushed {
            return None;
        }
        // Ranges shrink towards the end, since nothing else is left to do while the last is imported.
        let closing_bytes = (flushed.bytes_since(self.next) / 3).max(self.reread_bytes).max(2 * FIRST_BYTES);
        let size_bytes = if self.stride() == Stride::Leap { LEAP_BYTES } else { self.size_bytes.min(closing_bytes) };
        let end = Position((self.next.0 + size_bytes) / PAGE_BYTES * PAGE_BYTES);
        // A short remainder is not worth a reread of its own.
        let end = if flushed.bytes_since(end) < size_bytes / 4 { flushed } else { end };
        self.size_bytes = self.size_bytes.max(USUAL_BYTES.min(self.size_bytes * 2));
        Some(std::mem::replace(&mut self.next, end)..end)
    }

    pub fn observe(&mut self, range: &Range<Position>, stride: Stride, mut found: Yield) {
        self.has_leapt = stride == Stride::Leap;
        if self.has_leapt {
            self.next = Position(range.start.0 + found.log_bytes);
            found.reread_bytes += found.log_bytes;
        }
        // A result that outgrows the server's memory goes to its disk, which costs more than a second reread.
        let fitting_bytes =
            (found.log_bytes as f64 * IN_MEMORY_BYTES as f64 / found.message_bytes.max(1) as f64) as u64;
        self.size_bytes =
            self.size_bytes.min(USUAL_BYTES).max(found.reread_bytes).min(fitting_bytes.max(found.reread_bytes / 2));
        self.size_bytes = self.size_bytes.max(FIRST_BYTES);
        let barren = found.message_bytes < found.log_bytes / 200 && !(self.has_leapt && self.next < range.end);
        self.barren_bytes = if barren { self.barren_bytes + found.log_bytes } else { 0 };
        self.reread_bytes = found.reread_bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_join_up_grow_and_end_at_the_flushed_position() {
        let (start, flushed) = (Position(12_345), Position(300 * MIB + 77));
        let mut planner = Planner::new(start);
        let ranges: Vec<_> = std::iter::from_fn(|| planner.range(flushed)).collect();
        assert_eq!((ranges[0].start, ranges.last().unwrap().end), (start, flushed));
        assert!(ranges.windows(2).all(|pair| pair[0].end == pair[1].start && pair[0].end.0 % PAGE_BYTES == 0));
        assert!(ranges[0].end.bytes_since(start) <= FIRST_BYTES && ranges.len() < 20);
    }

    #[test]
    fn a_range_is_as_long_as_its_reread() {
        let mut planner = Planner::new(Position(0));
        planner.observe(
            &Range::default(),
            Stride::Usual,
            Yield { log_bytes: 4 * MIB, message_bytes: MIB, reread_bytes: 100 * MIB },
        );
        assert_eq!(planner.range(Position(1 << 40)), Some(Position(0)..Position(100 * MIB)));
    }

    #[test]
    fn another_databases_log_is_passed_by_ranges() {
        let mut planner = Planner::new(Position(0));
        planner.observe(
            &Range::default(),
            Stride::Usual,
            Yield { log_bytes: 40 * MIB, message_bytes: 0, reread_bytes: 2 * MIB },
        );
        assert_eq!(planner.stride(), Stride::Usual);
    }

    #[test]
    fn one_range_leaps_over_a_huge_transaction() {
        let mut planner = Planner::new(Position(0));
        planner.observe(
            &Range::default(),
            Stride::Usual,
            Yield { log_bytes: 40 * MIB, message_bytes: 0, reread_bytes: 40 * MIB },
        );
        let leap = planner.range(Position(1 << 40)).unwrap();
        assert_eq!(leap, Position(0)..Position(LEAP_BYTES));
        planner.observe(&leap, Stride::Leap, Yield { log_bytes: 99 * MIB, message_bytes: 0, reread_bytes: 40 * MIB });
        assert_eq!((planner.position(), planner.stride()), (Position(99 * MIB), Stride::Landing));
        assert!(!stream_is_outrun(1 << 40, 0, 0, 1));
    }
}
