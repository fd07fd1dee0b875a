//! Where a batch meets the schema: following an event, and looking ahead for one that rows have overtaken.

use std::time::Duration;

use syncline_common::change::{Description, Event, Record};
use syncline_common::mapped::TableId;
use syncline_common::pg::Sql;
use syncline_common::queue::Reader;
use syncline_common::{Fault, Position, Result};

use super::plan::{Obstacle, Stuck};
use super::{Applier, Bounds, Connection};
use crate::schema::{self, Alteration, Editor, Remains, rules};

/// How long the agent's poll is given to describe a table.
const PATIENCE: Duration = Duration::from_secs(30);

impl Applier {
    /// The batch must be open. Returns what has stopped it, if that will not pass.
    pub(super) async fn follow(
        &mut self,
        connection: &mut Connection,
        alteration: &Alteration,
        bounds: &Bounds,
        remains: &mut Remains,
    ) -> Result<Option<Obstacle>> {
        let (wire, commit) = (&mut connection.wire, alteration.commit);
        // One copy then serves for all the changes of a backlog.
        let due = self.feed.queue.extent().through().filter(|_| bounds.defers_copies).unwrap_or(commit);
        wire.run("SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL enable_seqscan = on; SET LOCAL enable_bitmapscan = on").await?;
        let mut editor = Editor::new(wire, &self.lease.link, self.tables.stored(), &bounds.manner, remains);
        match schema::follow(&mut editor, alteration, due).await {
            Ok(amendments) => self.tables.amend(amendments),
            Err(fault) if fault.passes() => return Err(fault),
            Err(fault) => return Ok(Some(Obstacle::Stuck(Box::new(Stuck { commit, table: None, fault })))),
        }
        wire.run("SET LOCAL search_path TO DEFAULT; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off")
            .await
            .map(|()| None)
    }

    /// With no event trigger, rows with a new column come before the description that has it.
    pub(super) async fn foresee(&self, stuck: &Stuck) -> Result<Option<Alteration>> {
        let own = stuck
            .table
            .filter(|_| matches!(stuck.fault, Fault::SchemaChanged { .. }))
            .and_then(|id| self.tables.stored().get(&id));
        let Some(before) = own.map(|own| &own.source) else { return Ok(None) };
        let _seeking = self.feed.queue.seek();
        let later =
            next_description(self.feed.queue.read_after(self.position)?, before.linked_id(), stuck.commit).await?;
        let Some(later) = later else { return Ok(None) };
        if let Some(change) = rules::unfollowable(before, &later.table) {
            return Err(Fault::SchemaChanged { table: before.name.to_string(), change });
        }
        let description = rules::foreseen(before, later);
        Ok((description.table.columns != before.columns)
            .then(|| Alteration { event: Event::Defined(description.into()), commit: stuck.commit }))
    }
}

async fn next_description(mut reader: Reader, table: TableId, after: Position) -> Result<Option<Description>> {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    while let Ok(frame) = tokio::time::timeout_at(deadline, reader.next()).await {
        let frame = frame?;
        if !frame.header.alters || frame.header.after < after {
            continue;
        }
        let body = frame.open()?;
        let mut records = body.contents()?.1;
        while let Some(record) = records.read()? {
            if let Record::Event(event) = record
                && event.table() == Some(table)
            {
                return Ok(if let Event::Defined(description) = *event { Some(*description) } else { None });
            }
        }
    }
    Ok(None)
}
