//! Rules, as they apply to the source's tables. All that a rule leaves out stays on this side of the link.

mod binding;
pub mod create;
pub mod notice;
pub mod recipe;
pub mod record;
mod shape;

pub use self::binding::{Binding, Slot};
