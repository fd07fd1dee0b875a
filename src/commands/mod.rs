//! A module per command.

pub mod apply;
pub mod check;
pub mod demo;
pub mod drop;
pub mod login;
pub mod node;
pub mod run;
pub mod serve;
pub mod start;
pub mod status;
pub mod stop;
pub mod token;
pub mod wait;

use tokio::signal::unix::{SignalKind, signal};

/// Completes on SIGTERM or SIGINT. Both are caught from this call on.
fn told_to_stop() -> impl Future<Output = ()> {
    let [mut terminate, mut interrupt] =
        [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| signal(kind).expect("signals can be caught"));
    async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
