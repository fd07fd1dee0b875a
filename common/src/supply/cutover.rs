//! What passes during `cutover`.

use serde::{Deserialize, Serialize};

use crate::Position;
use crate::change::Name;
use crate::pg::ownership::Owned;

/// What a worker must know of the source, beyond its rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    /// If the source is fenced for good: where the target's log ended then.
    pub sealed: Option<Position>,
    /// What stays behind.
    pub warnings: Vec<String>,
    pub objects: Vec<Owned>,
    /// Those that the link sets.
    pub sequences: Vec<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Readiness {
    pub sealed: Option<Position>,
    pub warnings: Vec<String>,
    /// The target's tables and sequences that the link has nothing to do with.
    pub others: Vec<Name>,
    /// Why no link can lead back, if none can.
    pub irreversible: Option<String>,
}
