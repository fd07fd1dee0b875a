//! What the roles in this process tell whoever monitors it.
//!
//! Most figures are read from the roles when they are asked for, so they cost nothing in between, and those of a link
//! that has moved away are gone at once. Only timings are recorded as they happen, once for a batch or a round.

pub mod catalog;
mod sheet;

use std::sync::{Arc, LazyLock};

use futures_util::future::{BoxFuture, join_all};
use tokio::sync::watch;

pub use self::sheet::{Metric, Recording, Sheet};

/// A role that is being served.
pub trait Monitored: Send + Sync {
    fn measure<'a>(&'a self, sheet: &'a Sheet) -> BoxFuture<'a, ()>;
    /// Why it cannot take part in the cluster for now.
    fn obstacle(&self) -> Option<&'static str>;
}

static ROLES: LazyLock<watch::Sender<Vec<Arc<dyn Monitored>>>> = LazyLock::new(Default::default);

/// Keeps a role monitored until it is dropped.
pub struct Enrolment(Arc<dyn Monitored>);

impl Enrolment {
    pub fn of(role: Arc<dyn Monitored>) -> Self {
        ROLES.send_modify(|roles| roles.push(role.clone()));
        Self(role)
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        ROLES.send_modify(|roles| roles.retain(|role| !Arc::ptr_eq(role, &self.0)));
    }
}

/// Waits until a role is being served. May be cancelled.
pub async fn serving() {
    let _ = ROLES.subscribe().wait_for(|roles| !roles.is_empty()).await;
}

/// Why this process is not ready.
pub fn obstacle() -> Option<&'static str> {
    let roles = ROLES.borrow().clone();
    if roles.is_empty() { Some("it is starting") } else { roles.iter().find_map(|role| role.obstacle()) }
}

/// Has every role add its figures. May be cancelled.
pub async fn measure(sheet: &Sheet) {
    let roles = ROLES.borrow().clone();
    join_all(roles.iter().map(|role| role.measure(sheet))).await;
}
