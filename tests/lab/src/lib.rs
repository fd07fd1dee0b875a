//! Throwaway servers, nodes and loads.

mod bank;
mod cluster;
mod http;
mod migrations;
mod net;
mod node;
mod pooler;
mod postgres;
pub mod race;
pub mod relay;
mod shards;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use self::bank::Bank;
pub use self::cluster::{Cluster, free_address};
pub use self::http::{Http, Scrape};
pub use self::migrations::Migrations;
pub use self::net::Net;
pub use self::node::{Node, Outcome, binary, compile, definition, rule};
pub use self::pooler::Pooler;
pub use self::postgres::{DEFINITIONS, Database, Postgres, Session, assert_equal, installations, pair};
pub use self::shards::Shards;

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(90), "it never came about that {what}");
        // Most looks start a process, so a long wait makes fewer.
        std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(30), Duration::from_millis(300)));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Tells the threads of a load to end, also when the test fails.
pub struct Stopper<'a>(pub &'a AtomicBool);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
