//! Holding import at a position, or keeping it out, while a command looks at the target or changes it.
//!
//! A hold lives in memory and ends with its command. It promises nothing about another worker, so whoever relies on
//! it also checks the epoch on the target.

use syncline_common::Position;
use tokio::sync::{Mutex, MutexGuard, watch};

#[derive(Clone, Copy, Debug, Default)]
pub struct Limit {
    pub position: Position,
    /// Whether it will not rise again.
    pub exact: bool,
}

#[derive(Default)]
struct State {
    limit: Option<Limit>,
    /// The batches and rounds under way.
    busy: usize,
    evicted: bool,
}

#[derive(Default)]
pub struct Gate {
    state: watch::Sender<State>,
    turn: Mutex<()>,
}

/// Lasts until what was let through has committed.
pub struct Passage<'a> {
    gate: &'a Gate,
    pub until: Option<Position>,
}

pub struct Hold<'a> {
    gate: &'a Gate,
    _turn: MutexGuard<'a, ()>,
}

impl Gate {
    /// Waits until there is no limit, or one that `admits`. May be cancelled.
    pub async fn pass(&self, admits: impl Fn(Limit) -> bool) -> Passage<'_> {
        loop {
            let mut entered = None;
            self.state.send_if_modified(|state| {
                entered = state.limit.is_none_or(&admits).then_some(state.limit);
                state.busy += usize::from(entered.is_some());
                false
            });
            match entered {
                Some(limit) => return Passage { gate: self, until: limit.map(|limit| limit.position) },
                None => self.until(|state| state.limit.is_none_or(&admits)).await,
            }
        }
    }

    /// Returns once nothing is under way, and nothing more can start. May be cancelled.
    pub async fn hold(&self) -> Hold<'_> {
        let hold = Hold { _turn: self.turn.lock().await, gate: self };
        hold.limit(Limit::default());
        self.until(|state| state.busy == 0).await;
        hold
    }

    pub fn is_idle(&self) -> bool {
        self.state.borrow().busy == 0
    }

    /// Waits until import's sessions are kept out, or until they are not. May be cancelled.
    pub async fn until_evicted(&self, evicted: bool) {
        self.until(|state| state.evicted == evicted).await;
    }

    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(holds).await;
    }
}

impl Drop for Passage<'_> {
    fn drop(&mut self) {
        self.gate.state.send_if_modified(|state| {
            state.busy -= 1;
            state.limit.is_some()
        });
    }
}

impl Hold<'_> {
    pub fn limit(&self, limit: Limit) {
        self.gate.state.send_modify(|state| state.limit = Some(limit));
    }

    /// Ends import's sessions, so that the next ones read the link's records afresh.
    pub fn evict(&self) {
        self.gate.state.send_modify(|state| state.evicted = true);
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.gate.state.send_modify(|state| (state.limit, state.evicted) = (None, false));
    }
}
