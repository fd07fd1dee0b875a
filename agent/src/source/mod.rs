//! The source database: what it holds, what the link needs of it, and what the link makes there.

pub mod check;
pub mod dump;
mod inventory;
pub mod setup;
pub mod slot;
pub mod snapshot;
pub mod watcher;
