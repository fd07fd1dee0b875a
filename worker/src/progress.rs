//! How far a worker has come, for its own parts and for `status`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use syncline_common::Position;
use syncline_common::position::Durable;
use syncline_common::queue::Extent;
use syncline_common::report::{CopyProgress, Counts, Import, LinkState};

/// Rates are averages over about this long.
const RATE_WINDOW: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Progress {
    pub state: LinkState,
    /// The target's position, once it has been read.
    pub applied: Option<Position>,
    pub durable: Durable,
    pub counts: Counts,
    pub replays: u64,
    pub copy: Option<CopyProgress>,
    pub notes: Vec<String>,
    /// Changes committed lately, gathered by tenths of the window.
    recent: VecDeque<(Instant, u64)>,
}

impl Progress {
    pub fn committed(&mut self, changes: u64) {
        match self.recent.back_mut() {
            Some((began, count)) if began.elapsed() < RATE_WINDOW / 10 => *count += changes,
            _ => {
                self.recent.retain(|(began, _)| began.elapsed() < RATE_WINDOW);
                self.recent.push_back((Instant::now(), changes));
            }
        }
    }

    pub fn report(&self, queue: Extent) -> Import {
        let recent = self.recent.iter().filter(|(began, _)| began.elapsed() < RATE_WINDOW);
        Import {
            state: self.state,
            applied: self.applied,
            received: queue.through(),
            queue_bytes: queue.bytes,
            counts: self.counts,
            changes_per_second: recent.map(|(_, count)| count).sum::<u64>() as f64 / RATE_WINDOW.as_secs_f64(),
            replays: self.replays,
            copy: self.copy.clone(),
            notes: self.notes.clone(),
        }
    }
}
