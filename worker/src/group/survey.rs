//! Finding the branches in a stretch of a member's queue.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use syncline_common::change::{Event, Record};
use syncline_common::definition::group::GlobalId;
use syncline_common::definition::import::{Action, Import};
use syncline_common::frame::Frame;
use syncline_common::queue::Queue;
use syncline_common::round::{Branch, Cut, Fate, Global, Head, Stretch};
use syncline_common::{Position, Result};

/// Gives `each` a frame's events, with where their transactions commit.
pub fn events(frame: &Frame, mut each: impl FnMut(Position, Event)) -> Result<()> {
    if frame.header.events {
        let (body, mut commit) = (frame.open()?, Position::default());
        let mut records = body.contents()?.1;
        while let Some(record) = records.read()? {
            match record {
                Record::Begin(begin) => commit = begin.commit,
                Record::Event(event) => each(commit, *event),
                _ => {}
            }
        }
    }
    Ok(())
}

pub struct Survey<'a> {
    pub queue: &'a Arc<Queue>,
    pub global_id: Option<&'a GlobalId>,
}

impl Survey<'_> {
    /// Waits until the queue holds all of a range, whatever its limit, and goes through the events there.
    async fn scan(&self, range: Range<Position>, mut each: impl FnMut(Position, Event)) -> Result<()> {
        let _seeking = (self.queue.extent().through() < Some(range.end)).then(|| self.queue.seek());
        let _ = self.queue.watch().wait_for(|extent| extent.covers(range.start)).await;
        // The reader comes first, since it notices if the queue loses frames.
        let mut reader = self.queue.read_after(range.start)?;
        let _ = self.queue.watch().wait_for(|extent| extent.through() >= Some(range.end)).await;
        while let Some(frame) = reader.try_next()?.filter(|frame| frame.header.after < range.end) {
            events(&frame, |commit, event| {
                if range.contains(&commit) {
                    each(commit, event);
                }
            })?;
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    fn branch(&self, at: Position, event: Event) -> Option<Branch> {
        let (id, fate) = match event {
            Event::Branch { id, prepared } => (id, Fate::Committed { prepared, at }),
            Event::RolledBack { id } => (id, Fate::RolledBack),
            _ => return None,
        };
        Some(Branch { global: Global::of(&id, self.global_id), id, fate })
    }

    pub async fn tail(&self, Stretch { from, until, only }: &Stretch) -> Result<Vec<Branch>> {
        let mut tail = Vec::new();
        let wanted = |branch: &Branch| only.as_ref().is_none_or(|ids| ids.contains(&branch.id));
        self.scan(*from..*until, |at, event| tail.extend(self.branch(at, event).filter(wanted))).await?;
        Ok(tail)
    }

    pub async fn head(&self, last: &Cut, until: Position, wanted: &BTreeSet<Global>, import: &Import) -> Result<Head> {
        let mut head = Head::default();
        let each = |at, event| match event {
            _ if last.covers(at) => {}
            Event::Code(code) => head.asked |= import.on_event.get(&code) == Some(&Action::Sync),
            _ => self.branch(at, event).into_iter().for_each(|branch| head.add(branch, wanted)),
        };
        self.scan(last.position..until, each).await?;
        Ok(head)
    }
}
