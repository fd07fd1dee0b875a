//! The synchronization manager, which takes each group from one sync point to the next. It runs on the leader.

mod commands;
mod cut;
mod desk;
mod driver;
mod manager;
#[cfg(test)]
mod simulation;
mod status;

pub use self::desk::Desks;
pub use self::driver::keep;
pub use self::status::group_status;
