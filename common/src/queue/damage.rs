//! Giving up frames that the disk has spoilt.
//!
//! No more goes than must, since the rest may be the only copy. The queue's writer then starts again, and fetches what
//! is missing from the agent or the slot. If they lack it too, that is a gap like any other, and stops the link.

use std::path::Path;

use super::segment::{self, Unreadable};
use super::{Cursor, Queue, moved};
use crate::codec::Malformed;
use crate::{Fault, Result, lock};

/// Removes the files up to the one with damage at `cursor`.
pub fn remove_through(folder: &Path, cursor: Cursor, Malformed(cause): Malformed) -> Result<()> {
    let Cursor { segment, offset } = cursor;
    tracing::error!(folder = %folder.display(), segment, offset, "a queue is damaged, and is refilled: {cause}");
    segment::list(folder)?.into_iter().filter(|number| *number <= segment).try_for_each(|n| segment::remove(folder, n))
}

impl Queue {
    /// Ends with the next loss of frames from now, after which a writer must start again. May be cancelled.
    pub fn next_loss(&self) -> impl Future<Output = Fault> + use<> {
        let (mut extent, losses) = (self.watch(), self.extent().losses);
        async move {
            let _ = extent.wait_for(|extent| extent.losses != losses).await;
            moved()
        }
    }

    /// Gives up every frame, so that the writer starts again from further back. Blocks.
    pub fn discard(&self) -> Fault {
        let (_upkeep, mut state) = (lock(&self.upkeep), lock(&self.state));
        state.empty();
        state.losses += 1;
        self.publish(&state);
        moved()
    }

    /// What a reader makes of a place that it cannot read. Damage takes its segment with it, and all before. Blocks.
    pub(super) fn unreadable(&self, cursor: Cursor, unreadable: Unreadable) -> Fault {
        let cause = match unreadable {
            Unreadable::Content(cause) => cause,
            Unreadable::Disk(fault) => return fault,
        };
        let (_upkeep, mut state) = (lock(&self.upkeep), lock(&self.state));
        if state.segment(cursor.segment).is_none() {
            return moved();
        }
        let mut last = cursor.segment;
        while state.segment(last + 1).is_some_and(|next| next.continues) {
            last += 1;
        }
        state.segments.retain(|segment| segment.number > last);
        state.bytes = state.segments.iter().map(|segment| segment.bytes).sum();
        if state.segments.is_empty() {
            state.empty();
        }
        state.losses += 1;
        self.publish(&state);
        let removed = remove_through(&self.folder, cursor, cause)
            .and_then(|()| (cursor.segment + 1..=last).try_for_each(|number| segment::remove(&self.folder, number)));
        removed.err().unwrap_or_else(moved)
    }

    /// A failed sync may have dropped the pages, and a second one would report success all the same. So all that was
    /// written since the last good one is given up.
    pub(super) fn doubt_unsynced(&self, fault: Fault) -> Fault {
        tracing::error!(%fault, "a queue could not be synced, and its end is fetched again");
        let mut state = lock(&self.state);
        let (synced, is_held) = (state.synced, state.segment(state.synced.cursor.segment).is_some());
        match &mut state.tail {
            Some((_, whole)) if is_held => (*whole, state.spoilt_tail) = (synced, true),
            _ => state.empty(),
        }
        state.losses += 1;
        self.publish(&state);
        fault
    }
}
