//! Planning the next batch of a backlog while the target is still at work on the last.
//!
//! Nothing of it is sent before the last has committed, and it is used only if planning it then would give the same.

use syncline_common::{Position, Result};

use super::chunk::{Chunk, Feed};
use super::plan::{self, Batch, Obstacle, Plan};
use super::script::Script;
use super::{Applier, Bounds};

/// The first chunk of a batch, planned.
pub struct Ahead {
    bounds: Bounds,
    pub chunk: Chunk,
    pub batch: Batch,
    pub script: Script,
    pub planned: Result<(), Obstacle>,
}

impl Ahead {
    /// Plans what follows `position` as `last` was planned, unless that needs the target.
    pub fn plan(feed: &mut Feed, last: &Plan<'_>, position: Position, mut script: Script) -> Result<Option<Self>> {
        let mut chunk = Chunk::default();
        feed.fill(&mut chunk, false)?;
        let is_plain = |shape: &[u8]| last.tables.get(shape).is_some_and(|resolved| !resolved.is_edited());
        if chunk.frames.is_empty() || !chunk.shapes()?.into_iter().all(is_plain) {
            feed.hold(chunk, 0);
            return Ok(None);
        }
        let (shapes, mut batch) = (plan::resolve(&chunk, last.tables)?, Batch::new(position, last.bounds.until, None));
        script.begin();
        let planned = Plan { chunk: &chunk, shapes: &shapes, ..*last }.write(&mut script, &mut batch);
        Ok(Some(Self { bounds: last.bounds.clone(), chunk, batch, script, planned }))
    }
}

impl Applier {
    /// Drops what has been planned ahead, unless that was under these bounds.
    pub(super) fn review_ahead(&mut self, bounds: Option<&Bounds>) {
        let differs = |ahead: &mut Ahead| bounds.is_none_or(|bounds| bounds.for_plan() != ahead.bounds.for_plan());
        if let Some(ahead) = self.ahead.take_if(differs) {
            self.feed.hold(ahead.chunk, 0);
        }
    }
}
