//! What a batch is allowed, and what it reports.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use syncline_common::Position;
use syncline_common::definition::import::Code;
use syncline_common::position::Durable;
use syncline_common::report::Counts;
use syncline_common::round::Cut;

use super::Policy;
use crate::routines::Routines;
use crate::schema::{Manner, Remains};

/// What one batch may take, and do.
#[derive(Clone, Default)]
pub struct Bounds {
    /// It ends before the transaction that commits here.
    pub until: Option<Position>,
    pub transactions: Option<NonZeroU64>,
    pub changes: Option<NonZeroU64>,
    pub time: Option<Duration>,
    /// How old a transaction must be.
    pub delay: Option<Duration>,
    pub policy: Policy,
    /// The commits beyond the position that a group has already imported.
    pub imported: BTreeSet<Position>,
    /// It passes over the transactions that this does not cover.
    pub within: Option<Cut>,
    /// Whether a merge table has conflicts as any other does.
    pub strict: bool,
    /// Whether an event about the schema is a barrier.
    pub keeps_tables: bool,
    /// A change of the schema is one if it commits beyond this.
    pub pauses_after: Option<Position>,
    pub manner: Manner,
    /// Whether a copy waits until import has passed what the queue now holds.
    pub defers_copies: bool,
    /// The event that is raised in place of a TRUNCATE that might remove other sources' rows.
    pub on_unsafe_truncate: Option<Code>,
    pub routines: Option<Arc<Routines>>,
}

impl Bounds {
    /// All that the plan of a chunk depends on.
    pub(super) fn for_plan(&self) -> impl PartialEq + use<'_> {
        let Self {
            until,
            transactions,
            changes,
            time,
            delay,
            imported,
            within,
            strict,
            keeps_tables,
            pauses_after,
            policy: _,
            manner: _,
            defers_copies: _,
            on_unsafe_truncate: _,
            routines: _,
        } = self;
        (until, transactions, changes, time, delay, imported, within, strict, keeps_tables, pauses_after)
    }

    pub(super) fn forbids_changes_at(&self, commit: Position) -> bool {
        self.keeps_tables || self.pauses_after.is_some_and(|allowed| commit > allowed)
    }

    #[inline]
    pub(super) fn passes_over(&self, commit: Position) -> bool {
        self.imported.contains(&commit) || self.within.as_ref().is_some_and(|cut| !cut.covers(commit))
    }
}

pub struct Applied {
    pub counts: Counts,
    pub durable: Option<Durable>,
    /// Whether folding failed.
    pub replayed: bool,
    /// Whether the next transaction is not for one import group.
    pub barrier: bool,
    /// Whether it has followed an event about the schema, and what that has left.
    pub amended: bool,
    pub remains: Remains,
}
