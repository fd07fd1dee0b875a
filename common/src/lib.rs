//! What Syncline's roles share.

pub mod backoff;
pub mod change;
pub mod codec;
pub mod conflict;
pub mod control;
pub mod definition;
pub mod failpoint;
pub mod fault;
pub mod folder;
pub mod frame;
pub mod host;
pub mod identity;
pub mod leader;
pub mod mapped;
pub mod member;
pub mod monitor;
pub mod packing;
pub mod pg;
pub mod position;
pub mod queue;
pub mod queue_file;
pub mod report;
pub mod round;
pub mod supply;
pub mod task;
pub mod transport;

pub use fault::{Fault, Result, Side};
pub use position::Position;
pub use task::blocking;

/// Locks a mutex whose holders leave it consistent at every step, so that one panic does not spread.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The cores that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

/// A time as RFC 3339 writes it, within the years 1970 to 9999.
pub fn time_text(unix_micros: i64) -> String {
    let since = std::time::Duration::from_micros(unix_micros.clamp(0, 253_402_300_799_000_000) as u64);
    humantime::format_rfc3339_micros(std::time::UNIX_EPOCH + since).to_string()
}
