//! The source database: what it holds, what the link needs of it, and what the link makes there.

pub mod check;
pub mod copier;
pub mod dump;
pub mod fence;
pub mod fork;
mod inventory;
mod notices;
pub mod pin;
mod sequences;
pub mod setup;
pub mod slot;
pub mod snapshot;
pub mod survey;
pub mod watcher;
