//! A link whose two sides are at sites with no network path. At one the agent writes what a worker would have asked
//! for into queue files, and at the other an agent answers a worker from them.

pub mod export;
pub mod load;
mod stored;
