//! Throwaway servers, nodes and loads.

mod bank;
mod cluster;
mod net;
mod node;
mod postgres;
pub mod race;
mod shards;

use std::time::{Duration, Instant};

pub use self::bank::Bank;
pub use self::cluster::{Cluster, free_address};
pub use self::net::Net;
pub use self::node::{Node, Outcome, binary, compile, definition, rule};
pub use self::postgres::{Database, Postgres, Session, assert_equal, installations, pair};

pub use self::shards::Shards;

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(30));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
