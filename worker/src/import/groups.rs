//! Method `table`: import groups on connections of their own, each with its own position.
//!
//! The grouping and the positions are stored on the target. The link's own position is never past any group's, and
//! a change has been applied exactly if the link's position or its own group's covers it. So any session can go on
//! after a kill: as the same groups, or as one that applies what each has left, in the source's order. That one
//! session brings all groups to the furthest before the grouping is dissolved, for a barrier, a switch or a new one.

use std::sync::Arc;

use futures_util::future::try_join_all;
use syncline_common::definition::import::Import;
use syncline_common::pg::{Sql, quote, to_json};
use syncline_common::position::Durable;
use syncline_common::queue::Queue;
use syncline_common::report::ImportGroupStatus;
use syncline_common::{Fault, Position, Result, cores};
use tokio_util::sync::CancellationToken;

use crate::Shared;
use crate::apply::grouping::{Grouping, Share};
use crate::apply::{Applier, Bounds, Connection};
use crate::target::stored::Stored;
use crate::target::table::Target;

/// Groups that the target has a record of.
pub struct Formed {
    pub grouping: Arc<Grouping>,
    pub positions: Vec<Position>,
}

impl Formed {
    pub fn furthest(&self) -> Position {
        self.positions.iter().copied().max().unwrap_or_default()
    }

    pub fn show(&self, shared: &Shared, link: Position) {
        let status = |(name, position): (&String, &Position)| ImportGroupStatus {
            name: name.clone(),
            position: link.max(*position),
            error: None,
        };
        let groups = self.grouping.names.iter().zip(&self.positions).map(status).collect();
        shared
            .progress
            .send_modify(|progress| (progress.groups, progress.grouping) = (groups, Some(self.grouping.clone())));
    }
}

pub async fn choose(session: &mut impl Sql, stored: &Stored, import: &Import) -> Result<Arc<Grouping>> {
    let targets =
        Target::load(session, &stored.tables.values().map(|table| &table.source.name).collect::<Vec<_>>(), Vec::new())
            .await?;
    let tables: Vec<_> = stored
        .tables
        .values()
        .zip(&targets)
        .filter_map(|(own, target)| Some((&own.source, target.as_deref()?)))
        .collect();
    let automatic = import.connections.map_or(cores().clamp(2, 8), |count| count.get().into());
    Grouping::choose(&tables, import, automatic).map(Arc::new)
}

/// Statements that record the groups, or bring those that are behind the link's position up to it.
pub fn form(link: &str, grouping: &Grouping) -> String {
    let (link, count, grouping) = (quote::literal(link), grouping.names.len(), quote::literal(&to_json(grouping)));
    format!(
        "UPDATE syncline.target_links SET grouping = {grouping} WHERE link = {link};
         INSERT INTO syncline.target_groups AS own (link, number, epoch, position)
         SELECT link, generate_series(0, {count} - 1), epoch, position FROM syncline.target_links WHERE link = {link}
         ON CONFLICT (link, number) DO UPDATE SET epoch = excluded.epoch, position = greatest(own.position, excluded.position);"
    )
}

/// A statement that brings the link's position up to that of the hindmost group.
pub fn gather(link: &str) -> String {
    let link = quote::literal(link);
    format!(
        "UPDATE syncline.target_links SET position = hindmost
         FROM (SELECT min(position) FROM syncline.target_groups WHERE link = {link}) AS groups (hindmost)
         WHERE link = {link} AND hindmost > position;"
    )
}

/// A statement that forgets groups which the link's position has passed, and keeps their counts.
pub fn dissolve(link: &str) -> String {
    include_str!("dissolve.sql").replace("$1", &quote::literal(link))
}

/// The groups' connections, which are kept from one barrier to the next.
#[derive(Default)]
pub struct Crew(Vec<(Connection, Applier)>);

/// How a group's run ended.
enum End {
    Halted,
    Barrier,
    Failed(Fault),
}

impl Crew {
    /// Runs the groups until each has reached a barrier or the bound, or `halt` is cancelled. One that fails stops
    /// alone. Returns whether they stand at a barrier.
    pub async fn run(
        &mut self,
        (shared, queue): (&Shared, &Arc<Queue>),
        stored: &Stored,
        formed: &mut Formed,
        bounds: &Bounds,
        halt: &CancellationToken,
    ) -> Result<bool> {
        let context = &shared.context;
        while self.0.len() < formed.positions.len() {
            let mut wire = context.server()?.wire().await?;
            context.lease().join(&mut wire).await?;
            let applier = Applier::new(context.lease(), stored.tables.clone(), queue.clone(), formed.furthest())?;
            self.0.push((Connection::new(wire).await?, applier));
        }
        let durable = std::sync::Mutex::new(vec![shared.progress.borrow().durable; formed.positions.len()]);
        let (durable, grouping) = (&durable, &formed.grouping);
        let one = async |number: usize, (connection, applier): &mut (Connection, Applier), position: &mut Position| {
            applier.go_on_from(*position, Share::Group(grouping.clone(), number))?;
            let end = drive(shared, connection, applier, bounds, halt, |applier, made_durable| {
                *position = applier.position();
                let mut durable = syncline_common::lock(durable);
                durable[number] = made_durable.unwrap_or(durable[number]);
                let all_durable = durable.iter().copied().min().unwrap_or_default();
                queue.release(all_durable);
                shared.progress.send_modify(|progress| {
                    progress.groups[number].position = *position;
                    progress.applied = progress.groups.iter().map(|group| group.position).min();
                    progress.durable = all_durable;
                });
            });
            let end = end.await?;
            if let End::Failed(fault) = &end {
                shared.progress.send_modify(|progress| progress.groups[number].error = Some(fault.to_string()));
                super::fail(shared, fault.clone());
            }
            Ok::<_, Fault>(end)
        };
        let ends = try_join_all(
            self.0
                .iter_mut()
                .zip(&mut formed.positions)
                .enumerate()
                .map(|(number, (applier, position))| one(number, applier, position))
                .collect::<Vec<_>>(),
        )
        .await?;
        match ends.iter().find_map(|end| if let End::Failed(fault) = end { Some(fault) } else { None }) {
            Some(fault) => Err(fault.clone()),
            None => Ok(ends.iter().all(|end| matches!(end, End::Barrier))),
        }
    }
}

async fn drive(
    shared: &Shared,
    connection: &mut Connection,
    applier: &mut Applier,
    bounds: &Bounds,
    halt: &CancellationToken,
    mut moved: impl FnMut(&Applier, Option<Durable>),
) -> Result<End> {
    while bounds.until.is_none_or(|until| applier.position() < until) {
        tokio::select! {
            biased;
            () = halt.cancelled() => break,
            ready = applier.ready() => ready?,
        }
        match shared.batch(connection, applier, bounds, |_, _| String::new()).await {
            Ok(done) => {
                moved(applier, done.durable);
                if done.barrier {
                    return Ok(End::Barrier);
                }
            }
            Err(fault) if fault.passes() => return Err(fault),
            Err(fault) => return Ok(End::Failed(fault)),
        }
    }
    Ok(End::Halted)
}
