//! A durable queue of frames, with one writer and any number of readers. Agents and workers each keep one per link.
//!
//! Readers see a frame as soon as it is written, so no sync stands between a commit and its import. Only `sync`
//! makes a `Durable`. A crash loses at most what came after it, which the source or the agent still holds.
//! Frames leave only once they are released, that is, durably applied on the target.
//! A queue is a copy, so what its disk has spoilt is given up and fetched again: see `damage`.

mod damage;
mod reader;
mod recover;
mod segment;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

pub use self::reader::Reader;
use self::segment::{HEAD_BYTES, Segment};
use crate::definition::QueueLimits;
use crate::frame::Frame;
use crate::position::Durable;
use crate::{Fault, Position, Result, blocking, folder, lock};

const SEGMENT_BYTES: u64 = 16 << 20;
/// With less than this free on its disk, a queue keeps to a small limit. It must not take the room that the link's
/// other queue needs to make progress, or that the node's other files do.
const RESERVE_BYTES: u64 = 512 << 20;
const CRAMPED_LIMIT_BYTES: u64 = 8 << 20;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    segment: u64,
    offset: u64,
}

/// The end of the last whole transaction.
#[derive(Clone, Copy, Debug, Default)]
struct Whole {
    cursor: Cursor,
    position: Position,
}

/// A queue at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// It holds all that follows the first position, up to the second. A new queue has no place yet.
    pub span: Option<(Position, Position)>,
    pub synced: Durable,
    pub bytes: u64,
    /// Whether the writer must wait before it starts another transaction.
    pub full: bool,
    /// Whether import is looking for a later frame, so that the limit gives way.
    pub sought: bool,
    /// How often it has given up frames that its disk had spoilt.
    pub losses: u64,
    end: Cursor,
}

impl Extent {
    pub fn through(&self) -> Option<Position> {
        self.span.map(|(_, through)| through)
    }

    /// What `status` says of a queue with this name.
    pub fn notes(&self, name: &str) -> impl Iterator<Item = String> + use<> {
        let full = format!("the {name} queue is at its limit, or its disk is nearly full, so it takes no more for now");
        let damaged = format!("the {name} queue has been damaged, and what it lost is fetched again: check its disk");
        self.full.then_some(full).into_iter().chain((self.losses > 0).then_some(damaged))
    }

    /// Whether a reader can go on from `position`.
    pub fn covers(&self, position: Position) -> bool {
        self.span.is_some_and(|(start, through)| (start..=through).contains(&position))
    }
}

#[derive(Default)]
struct State {
    segments: VecDeque<Segment>,
    bytes: u64,
    /// The last segment, and the last whole transaction, unless the queue has no place yet.
    tail: Option<(File, Whole)>,
    synced: Whole,
    released: Position,
    /// Counts the times that frames were taken off the end, which readers must notice.
    rewrites: u64,
    losses: u64,
    /// Whether what follows the last whole transaction must go before anything is added.
    spoilt_tail: bool,
    /// The disk is nearly full, or the last write failed.
    short_of_room: bool,
    seekers: usize,
}

impl State {
    /// Leaves it with no frames and no place.
    fn empty(&mut self) {
        let Self { rewrites, losses, short_of_room, seekers, .. } = *self;
        *self = Self { rewrites: rewrites + 1, losses, short_of_room, seekers, ..Self::default() };
    }

    fn end(&self) -> Cursor {
        self.segments.back().map_or_else(Cursor::default, |last| Cursor { segment: last.number, offset: last.bytes })
    }

    fn segment(&self, number: u64) -> Option<&Segment> {
        self.segments.get(number.checked_sub(self.segments.front()?.number)? as usize)
    }
}

fn moved() -> Fault {
    Fault::Restart("the queue has changed under its user".into())
}

fn is_nearly_full(folder: &Path) -> bool {
    nix::sys::statvfs::statvfs(folder)
        .is_ok_and(|disk| (disk.blocks_available() as u128 * disk.fragment_size() as u128) < RESERVE_BYTES.into())
}

pub struct Queue {
    folder: PathBuf,
    limits: QueueLimits,
    state: Mutex<State>,
    /// Held while files are synced or removed, so that neither meets a file that the other has changed.
    upkeep: Mutex<()>,
    extent: watch::Sender<Extent>,
    _exclusive: File,
}

pub struct Seeking<'a>(&'a Queue);

impl Drop for Seeking<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.seekers -= 1;
        self.0.publish(&state);
    }
}

impl Queue {
    /// Opens or creates the queue in `folder`, without any unfinished or torn tail.
    /// Blocks, also until an earlier user of the folder has let go of it.
    pub fn open(folder: &Path, limits: QueueLimits) -> Result<Arc<Self>> {
        folder::create(folder)?;
        let _exclusive = File::open(folder).map_err(|error| Fault::disk(folder, error))?;
        _exclusive.lock().map_err(|error| Fault::disk(folder, error))?;
        let recover::Found { segments, whole, synced, losses, .. } = recover::scan(folder)?;
        let short_of_room = is_nearly_full(folder);
        let state = Mutex::new(State { segments, synced, losses, short_of_room, ..State::default() });
        let (upkeep, extent) = Default::default();
        let queue = Self { folder: folder.into(), limits, state, upkeep, extent, _exclusive };
        match whole {
            Some(whole) => queue.cut_back(&mut lock(&queue.state), whole)?,
            None => queue.publish(&lock(&queue.state)),
        }
        Ok(Arc::new(queue))
    }

    pub fn extent(&self) -> Extent {
        *self.extent.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<Extent> {
        self.extent.subscribe()
    }

    /// Empties the queue, and has it go on from `position`. Blocks.
    pub fn restart_at(&self, position: Position) -> Result<()> {
        let _upkeep = lock(&self.upkeep);
        let mut state = lock(&self.state);
        let numbers = segment::list(&self.folder)?;
        let follows = Cursor { segment: numbers.last().copied().unwrap_or(0).max(state.end().segment), offset: 0 };
        state.empty();
        self.publish(&state);
        segment::write_mark(&self.folder, Cursor::default())?;
        if !numbers.is_empty() {
            numbers.into_iter().try_for_each(|number| segment::remove(&self.folder, number))?;
            folder::sync(&self.folder)?;
        }
        let (segment, file) = Segment::create(&self.folder, follows, position, false)?;
        state.bytes = segment.bytes;
        state.segments.push_back(segment);
        state.tail = Some((file, Whole { cursor: state.end(), position }));
        self.publish(&state);
        Ok(())
    }

    /// Drops the pieces of a transaction whose end will not come, and returns the position to go on from. Blocks.
    pub fn drop_unfinished(&self) -> Result<Option<Position>> {
        let ends = |state: &State| state.tail.as_ref().map(|(_, whole)| (*whole, state.end()));
        let _upkeep = ends(&lock(&self.state)).filter(|(whole, end)| whole.cursor != *end).map(|_| lock(&self.upkeep));
        let mut state = lock(&self.state);
        let Some((whole, end)) = ends(&state) else { return Ok(None) };
        if whole.cursor != end {
            self.cut_back(&mut state, whole)?;
        }
        Ok(Some(whole.position))
    }

    fn cut_back(&self, state: &mut State, whole: Whole) -> Result<()> {
        let path = segment::path(&self.folder, whole.cursor.segment);
        let failed = |error| Fault::disk(&path, error);
        let file = File::options().write(true).open(&path).map_err(failed)?;
        state.rewrites += 1;
        let later: Vec<u64> = segment::list(&self.folder)?.into_iter().filter(|n| *n > whole.cursor.segment).collect();
        // These are synced so that, after a crash, old pieces cannot turn up behind new ones.
        if !later.is_empty() {
            later.into_iter().rev().try_for_each(|number| segment::remove(&self.folder, number))?;
            folder::sync(&self.folder)?;
        }
        if file.metadata().map_err(failed)?.len() != whole.cursor.offset {
            file.set_len(whole.cursor.offset).and_then(|()| file.sync_all()).map_err(failed)?;
        }
        state.segments.retain(|segment| segment.number <= whole.cursor.segment);
        if let Some(last) = state.segments.back_mut() {
            last.bytes = whole.cursor.offset;
            last.index.retain(|(_, offset)| *offset <= whole.cursor.offset);
        }
        state.bytes = state.segments.iter().map(|segment| segment.bytes).sum();
        (state.tail, state.spoilt_tail) = (Some((file, whole)), false);
        self.publish(state);
        Ok(())
    }

    /// Adds a frame, whatever the limit: callers wait for `room` between transactions.
    pub fn append(&self, frame: &Frame) -> Result<()> {
        let mut state = lock(&self.state);
        let outcome = self.write(&mut state, frame);
        state.short_of_room |= matches!(outcome, Err(Fault::Disk { .. }));
        self.publish(&state);
        outcome
    }

    fn write(&self, state: &mut State, frame: &Frame) -> Result<()> {
        let (mut end, limit) = (state.end(), self.limit(state));
        let Some((file, whole)) = state.tail.as_mut().filter(|_| !state.spoilt_tail) else { return Err(moved()) };
        if frame.header.after > whole.position {
            return Err(Fault::Gap { needed: whole.position, oldest: frame.header.after });
        }
        // A long transaction's last segment is closed early, since trimming can only stop between transactions.
        let between = whole.cursor == end;
        let ends_run = between && state.segments.back().is_some_and(|last| last.continues);
        if ends_run || end.offset >= SEGMENT_BYTES.min(limit / 8) {
            let (segment, next) = Segment::create(&self.folder, end, whole.position, !between)?;
            (*file, end) = (next, Cursor { segment: segment.number, offset: HEAD_BYTES });
            whole.cursor = if between { end } else { whole.cursor };
            state.bytes += HEAD_BYTES;
            state.segments.push_back(segment);
        }
        if let Err(error) = file.write_all_at(frame.bytes(), end.offset) {
            // Should this fail too, what stays behind is a torn tail like any other.
            let _ = file.set_len(end.offset);
            return Err(Fault::disk(&segment::path(&self.folder, end.segment), error));
        }
        end.offset += frame.bytes().len() as u64;
        state.bytes += frame.bytes().len() as u64;
        let last = state.segments.back_mut().expect("a queue with a tail has a segment");
        (last.bytes, last.written) = (end.offset, std::time::SystemTime::now());
        if !frame.header.unfinished {
            *whole = Whole { cursor: end, position: whole.position.max(frame.header.through) };
            last.note(whole.position, end.offset);
        }
        Ok(())
    }

    /// Waits until the queue is not full. May be cancelled.
    pub async fn room(&self) {
        let _ = self.watch().wait_for(|extent| !extent.full).await;
    }

    /// Allows the frames up to `applied` to be trimmed.
    pub fn release(&self, applied: Durable) {
        let mut state = lock(&self.state);
        state.released = applied.position();
        self.publish(&state);
    }

    /// Lets the limit give way, for as long as import cannot go on without some later frame.
    pub fn seek(&self) -> Seeking<'_> {
        let mut state = lock(&self.state);
        state.seekers += 1;
        self.publish(&state);
        Seeking(self)
    }

    fn limit(&self, state: &State) -> u64 {
        self.limits.limit.as_u64().min(if state.short_of_room { CRAMPED_LIMIT_BYTES } else { u64::MAX })
    }

    fn publish(&self, state: &State) {
        let start = state.segments.iter().find(|segment| !segment.continues).map(|segment| segment.after);
        let whole = state.tail.as_ref().map(|(_, whole)| *whole);
        // The limit gives way inside a transaction, and when all is applied: only later frames can help then.
        let waiting = whole.is_some_and(|whole| whole.cursor == state.end() && whole.position > state.released);
        let extent = Extent {
            span: start.zip(whole.map(|whole| whole.position)),
            synced: Durable::after_sync(state.synced.position),
            bytes: state.bytes,
            sought: state.seekers > 0,
            losses: state.losses,
            full: waiting && state.seekers == 0 && state.bytes >= self.limit(state),
            end: state.end(),
        };
        self.extent.send_if_modified(|old| std::mem::replace(old, extent) != extent);
    }

    /// Makes every whole transaction durable. Blocks.
    pub fn sync(&self) -> Result<()> {
        let _upkeep = lock(&self.upkeep);
        let (whole, from, first) = {
            let state = lock(&self.state);
            let (Some((_, whole)), Some(first)) = (&state.tail, state.segments.front()) else { return Ok(()) };
            if state.spoilt_tail {
                return Err(moved());
            } else if (whole.cursor, whole.position) == (state.synced.cursor, state.synced.position) {
                return Ok(());
            }
            (*whole, state.synced.cursor.segment, first.number)
        };
        for number in from.max(first)..=whole.cursor.segment {
            let path = segment::path(&self.folder, number);
            let file = File::open(&path).map_err(|error| Fault::disk(&path, error))?;
            file.sync_data().map_err(|error| self.doubt_unsynced(Fault::disk(&path, error)))?;
        }
        if from != whole.cursor.segment {
            folder::sync(&self.folder)?;
        }
        segment::write_mark(&self.folder, whole.cursor)?;
        let mut state = lock(&self.state);
        state.synced = whole;
        self.publish(&state);
        Ok(())
    }

    /// Removes released segments that are older than `retain`, or in the way. Blocks.
    pub fn trim(&self) -> Result<()> {
        let _upkeep = lock(&self.upkeep);
        let (mut doomed, short_of_room) = (Vec::new(), is_nearly_full(&self.folder));
        let mut state = lock(&self.state);
        state.short_of_room = short_of_room;
        while let Some(count) = state.segments.iter().skip(1).position(|segment| !segment.continues).map(|at| at + 1) {
            let expired = state.segments[count - 1].written.elapsed().is_ok_and(|age| age >= self.limits.retain);
            let crowded = state.short_of_room || state.bytes >= self.limit(&state) / 4 * 3;
            if state.segments[count].after > state.released || !(expired || crowded) {
                break;
            }
            for segment in state.segments.drain(..count).collect::<Vec<_>>() {
                state.bytes -= segment.bytes;
                doomed.push(segment.number);
            }
        }
        self.publish(&state);
        drop(state);
        doomed.into_iter().try_for_each(|number| segment::remove(&self.folder, number))
    }

    /// Syncs and trims. May be cancelled.
    pub async fn keep(self: Arc<Self>) -> ! {
        loop {
            let pressed = self.extent().full;
            tokio::time::sleep(if pressed { UPKEEP_INTERVAL / 10 } else { UPKEEP_INTERVAL }).await;
            let queue = self.clone();
            match blocking(move || queue.trim().and_then(|()| queue.sync())).await {
                Ok(()) | Err(Fault::Restart(_)) => {}
                Err(fault) => tracing::warn!(%fault, "the queue could not be kept up"),
            }
        }
    }
}
