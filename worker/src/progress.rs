//! How far a worker has come, for its own parts and for `status`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use syncline_common::definition::import::Method;
use syncline_common::position::Durable;
use syncline_common::queue::Extent;
use syncline_common::report::{CopyProgress, Counts, Import, ImportGroupStatus, LinkState};
use syncline_common::{Fault, Position};

use crate::apply::grouping::Grouping;

/// Rates are averages over about this long.
const RATE_WINDOW: Duration = Duration::from_secs(3);
const DEADLOCK_SHOWN: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Progress {
    pub state: LinkState,
    /// The target's position, once it has been read.
    pub applied: Option<Position>,
    pub durable: Durable,
    pub sync_point: Option<u64>,
    /// What follows this is needed by a table that is being copied, whatever the link has applied.
    pub held: Option<Position>,
    pub counts: Counts,
    pub replays: u64,
    pub copy: Option<CopyProgress>,
    pub notes: Vec<String>,
    pub method: Option<Method>,
    /// What has stopped import, or some of its groups.
    pub failures: Vec<Fault>,
    pub groups: Vec<ImportGroupStatus>,
    pub grouping: Option<Arc<Grouping>>,
    /// The orders that have come, each with the end of the queue at the time.
    pub heard: BTreeMap<u64, Position>,
    pub obeyed: u64,
    /// Whether a session is importing, so that an order is in force only once that has obeyed it.
    pub attending: bool,
    /// Since when each session has been at its batch, by import group.
    pub busy: BTreeMap<Option<usize>, Instant>,
    pub last_work: Option<Instant>,
    pub lock_waits: Vec<String>,
    pub ignored_event: Option<String>,
    counts_here: Counts,
    deadlock: Option<(Instant, String)>,
    /// Changes committed lately, gathered by tenths of the window.
    recent: VecDeque<(Instant, u64)>,
}

impl Progress {
    pub fn last_heard(&self) -> u64 {
        self.heard.keys().next_back().copied().unwrap_or_default()
    }

    /// The position that the queue must cover.
    pub fn needed(&self) -> Option<Position> {
        self.applied.map(|applied| self.held.map_or(applied, |held| held.min(applied)))
    }

    /// Whether some session has been at its batch for this long.
    pub fn is_busy_for(&self, time: Duration) -> bool {
        self.busy.values().any(|since| since.elapsed() >= time)
    }

    pub fn add_notes(&mut self, notes: Vec<String>) {
        const KEPT: usize = 100;
        self.notes.retain(|note| !notes.contains(note));
        self.notes.extend(notes);
        self.notes.drain(..self.notes.len().saturating_sub(KEPT));
    }

    /// Import is about to be tried again.
    pub fn retry(&mut self) {
        self.state = LinkState::Starting;
        self.failures.clear();
    }

    pub fn session_ended(&mut self, fault: Option<&Fault>) {
        self.attending = false;
        self.busy.clear();
        if let Some(fault) = fault.filter(|fault| fault.sqlstate() == Some("40P01")) {
            self.deadlock = Some((Instant::now(), format!("import was retried after a deadlock, of which {fault}")));
        }
        // The next session meets them again, if they still stand.
        if self.state == LinkState::Failed && fault.is_some_and(Fault::passes) {
            self.retry();
        }
    }

    pub fn committed(&mut self, counts: Counts) {
        let changes = counts.changes();
        self.counts += counts;
        self.counts_here += counts;
        self.last_work = if changes > 0 { Some(Instant::now()) } else { self.last_work };
        match self.recent.back_mut() {
            Some((began, count)) if began.elapsed() < RATE_WINDOW / 10 => *count += changes,
            _ => {
                self.recent.retain(|(began, _)| began.elapsed() < RATE_WINDOW);
                self.recent.push_back((Instant::now(), changes));
            }
        }
    }

    pub fn report(&self, queue: Extent, drained: bool) -> Import {
        let recent = self.recent.iter().filter(|(began, _)| began.elapsed() < RATE_WINDOW);
        let deadlock = self.deadlock.iter().filter(|(at, _)| at.elapsed() < DEADLOCK_SHOWN).map(|(_, note)| note);
        Import {
            state: self.state,
            applied: self.applied,
            sync_point: self.sync_point,
            received: queue.through(),
            drained,
            queue_bytes: queue.bytes,
            counts: self.counts,
            counts_here: self.counts_here,
            changes_per_second: recent.map(|(_, count)| count).sum::<u64>() as f64 / RATE_WINDOW.as_secs_f64(),
            replays: self.replays,
            copy: self.copy.clone(),
            notes: self
                .lock_waits
                .iter()
                .chain(deadlock)
                .chain(&self.ignored_event)
                .chain(&self.notes)
                .cloned()
                .chain(queue.notes("import"))
                .collect(),
            method: self.method,
            failure: self.failures.first().map(Fault::without_rows),
            groups: self.groups.clone(),
            obeyed: if self.attending { self.obeyed } else { self.last_heard() },
        }
    }
}
