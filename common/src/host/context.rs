//! What a link's work is given by its node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::watch;

use crate::backoff::Backoff;
use crate::control::Assignment;
use crate::member::Member;
use crate::pg::Server;
use crate::pg::lease::Lease;
use crate::queue::Queue;
use crate::{Fault, Result, Side, blocking, lock};

pub struct Context {
    pub member: Arc<Member>,
    pub side: Side,
    /// The queue's folder.
    pub folder: PathBuf,
    /// The folder that the node's operator lets routines run from.
    pub routines: Option<PathBuf>,
    /// The id, the epoch, the definition and the group's id stay the same for as long as the work runs.
    pub(super) assignment: watch::Sender<Arc<Assignment>>,
    /// What each activity is waiting out.
    pub(super) troubles: Mutex<BTreeMap<&'static str, Fault>>,
    /// The queue that the work has opened, for its metrics.
    pub(super) queue: Mutex<Weak<Queue>>,
    /// What has ended the work.
    pub(super) failure: watch::Sender<Option<Fault>>,
}

impl Context {
    pub fn assignment(&self) -> Arc<Assignment> {
        self.assignment.borrow().clone()
    }

    /// Waits until the assignment satisfies `holds`. May be cancelled.
    pub async fn until(&self, holds: impl Fn(&Assignment) -> bool) -> Arc<Assignment> {
        let mut changes = self.assignment.subscribe();
        changes.wait_for(|assignment| holds(assignment)).await.expect("the context holds the sender").clone()
    }

    /// Waits until the work has ended with a fault. May be cancelled.
    pub async fn failed(&self) -> Fault {
        let found = self.failure.subscribe().wait_for(Option::is_some).await.ok().and_then(|fault| fault.clone());
        found.expect("the context holds the sender")
    }

    pub fn server(&self) -> Result<Server> {
        self.assignment().definition.server(self.side)
    }

    pub fn lease(&self) -> Lease {
        let assignment = self.assignment();
        Lease { side: self.side, link: assignment.id.clone(), epoch: assignment.epoch }
    }

    pub async fn open_queue(&self) -> Result<Arc<Queue>> {
        let (folder, limits) = (self.folder.clone(), self.assignment().definition.queue);
        blocking(move || Queue::open(&folder, limits)).await.inspect(|queue| *lock(&self.queue) = Arc::downgrade(queue))
    }

    pub fn trouble(&self) -> Option<Fault> {
        lock(&self.troubles).values().next().cloned()
    }

    /// Says that an activity works again.
    pub fn recovered(&self, activity: &'static str) {
        if lock(&self.troubles).remove(activity).is_some() {
            tracing::info!("{activity} goes on");
        }
    }

    /// Runs `attempt` again, with back-off, after each fault that passes.
    pub async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        activity: &'static str,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut backoff = Backoff::default();
        loop {
            match attempt().await {
                Err(Fault::Restart(why)) => tracing::debug!("{activity} starts again: {why}"),
                Err(fault) if fault.passes() => {
                    if lock(&self.troubles).insert(activity, fault.clone()).as_ref() != Some(&fault) {
                        tracing::warn!(%fault, "{activity} is interrupted, and will be retried");
                    }
                }
                outcome => {
                    lock(&self.troubles).remove(activity);
                    return outcome;
                }
            }
            backoff.pause().await;
        }
    }

    /// As `persist`, for work that has no end.
    pub async fn keep_on<F: Future<Output = Result<!>>>(
        &self,
        activity: &'static str,
        attempt: impl Fn() -> F,
    ) -> Fault {
        let Err(fault) = self.persist(activity, attempt).await;
        fault
    }
}
