//! Routines: users' code that edits changes before they are imported. It never runs in a worker's own process.

#[allow(unsafe_code)]
pub mod library;
mod process;
pub mod protocol;

pub use self::process::{Launch, Process};
