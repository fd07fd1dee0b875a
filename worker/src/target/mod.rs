//! The target database: its tables, what the link needs of it, and what the link keeps there.

pub mod check;
pub mod emptying;
mod rules;
pub mod stored;
pub mod table;
