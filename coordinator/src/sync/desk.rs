//! Where commands and `status` meet a group's manager, on the leader.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use syncline_common::definition::Label;
use syncline_common::report::InDoubt;
use syncline_common::{Fault, lock};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;

use super::manager::Want;

/// By the groups' names.
#[derive(Default)]
pub struct Desks(Mutex<BTreeMap<Label, Arc<Desk>>>);

impl Desks {
    pub(super) fn of(&self, group: &Label) -> Arc<Desk> {
        lock(&self.0).entry(group.clone()).or_default().clone()
    }
}

/// What a manager is doing.
#[derive(Clone, Default)]
pub struct Activity {
    /// The member that it is waiting for, for what, and since when.
    pub held: Option<(Label, &'static str, Instant)>,
    /// Whether that member only stands for its site.
    pub held_by_site: bool,
    pub awaited: Vec<InDoubt>,
    /// The round that is being imported or committed.
    pub importing: Option<u64>,
    /// What ended the last attempt, until another has got as far as to be idle or commit.
    pub trouble: Option<Fault>,
}

struct Request {
    want: Want,
    covered: bool,
    done: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Desk {
    requests: Mutex<Vec<Request>>,
    pub requested: Notify,
    pub activity: watch::Sender<Activity>,
}

impl Desk {
    /// Waits for a round that opens after this call. May be cancelled, which takes the request back.
    pub async fn request(&self, want: Want) {
        let (done, served) = oneshot::channel();
        lock(&self.requests).push(Request { want, covered: false, done });
        self.requested.notify_one();
        let _ = served.await;
    }

    pub fn wanted(&self) -> Option<Want> {
        let mut requests = lock(&self.requests);
        requests.retain(|request| !request.done.is_closed());
        requests.iter().map(|request| request.want).max()
    }

    /// A round has opened, for what was `wanted` at the time.
    pub fn opened(&self, wanted: Option<Want>) {
        lock(&self.requests).iter_mut().for_each(|request| request.covered = Some(request.want) <= wanted);
    }

    pub fn served(&self) {
        for request in lock(&self.requests).extract_if(.., |request| request.covered) {
            let _ = request.done.send(());
        }
    }
}
