//! Applying the import queue to the target, a batch at a time.
//!
//! Rows and position share one target transaction, and the position moves only from where this session last left it,
//! under this node's epoch.
//! Crash before commit: neither survives, and the batch is read again.
//! Crash after commit: the stored position filters out the repeat.
//!
//! Ordered replay is the reference. When a folded batch fails, it is rolled back and tried with more care for the
//! failing table, and then with all replayed. Only a failure of that, on tables just looked up, is the source's change
//! failing. The transactions before it are then committed, and import stops exactly there.

mod ahead;
mod alter;
mod bounds;
mod chunk;
mod connection;
pub mod copy_text;
pub mod edit;
mod filter;
mod fold;
mod folding;
pub mod grouping;
mod mapping;
mod plan;
pub mod render;
pub mod script;
pub mod sequences;
mod settle;
pub mod sql;
mod tables;
#[cfg(test)]
mod tests;
mod write;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bumpalo::Bump;
use syncline_common::conflict::{ChangeId, Conflict};
use syncline_common::definition::Label;
use syncline_common::definition::import::Code;
use syncline_common::mapped::TableId;
use syncline_common::monitor::catalog::{BATCH_CHANGES, BATCH_SECONDS};
use syncline_common::pg::Wire;
use syncline_common::pg::lease::Lease;

use syncline_common::position::Durable;
use syncline_common::queue::Queue;
use syncline_common::report::Counts;
use syncline_common::{Fault, Position, Result, Side};

use self::ahead::Ahead;
pub use self::bounds::{Applied, Bounds};
use self::chunk::Feed;
pub use self::connection::Connection;
use self::edit::{Added, Edits};
use self::folding::Care;
use self::grouping::Share;
use self::plan::{Batch, Found, Obstacle, Plan, Replay, Stuck};
use self::script::{Cause, Failure, Origin, Script};
pub use self::settle::Policy;
use self::settle::Unsettled;
use self::tables::Tables;
use crate::schema::Alteration;
use crate::target::emptying;
use crate::target::stored::StoredTable;

/// Commits do not wait for the target's disk, except for one this often, which makes all before it durable.
const DURABLE_INTERVAL: Duration = Duration::from_secs(1);
/// With nothing to import for this long, the last commit is made durable.
const LULL: Duration = Duration::from_millis(100);
/// A table that could not be folded is likely to do the same again, so it gets more care for this long.
const DISTRUST: Duration = Duration::from_secs(10);
/// How many tables may fail in one batch before all are replayed.
const FOLD_RETRIES: usize = 3;

/// Why an attempt at a batch was given up.
enum Setback {
    /// A statement for folded changes to this table failed, which that much care may avoid. With none, the tables were
    /// not as described.
    Folding(Option<(TableId, Care)>),
    Obstacle(Obstacle),
}

pub struct Applier {
    lease: Lease,
    feed: Feed,
    ahead: Option<Ahead>,
    tables: Tables,
    added: Added,
    position: Position,
    share: Share,
    /// The statement that moves the position.
    advance: String,
    /// The tables that get more care for now, each with the time when it failed.
    distrusted: BTreeMap<TableId, (Care, Instant)>,
    /// Whether the last commit is durable, and when one last was.
    durable: (bool, Instant),
    /// When the next transaction will be old enough.
    held_until: Option<SystemTime>,
    always_replay: bool,
}

impl Applier {
    pub fn new(
        lease: Lease,
        tables: BTreeMap<TableId, StoredTable>,
        queue: Arc<Queue>,
        position: Position,
    ) -> Result<Self> {
        let (feed, tables) = (Feed::after(queue, position)?, Tables::new(tables));
        let (added, share, advance, distrusted, held_until, always_replay) = Default::default();
        // What an earlier session committed last may not be durable yet.
        let durable = (false, Instant::now());
        let mut applier = Self {
            lease,
            feed,
            ahead: None,
            tables,
            added,
            position,
            share,
            advance,
            distrusted,
            durable,
            held_until,
            always_replay,
        };
        applier.share(Share::All);
        Ok(applier)
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn stored_tables(&self) -> &BTreeMap<TableId, StoredTable> {
        self.tables.stored()
    }

    /// Whether a table waits for a copy.
    pub fn has_pending(&self) -> bool {
        self.tables.first_due().is_some()
    }

    /// Whether it is time for one.
    pub fn needs_copy(&self) -> bool {
        self.tables.first_due().is_some_and(|due| due <= self.position)
    }

    /// Its import group, if it applies just one.
    pub fn group(&self) -> Option<usize> {
        if let Share::Group(_, number) = self.share { Some(number) } else { None }
    }

    pub fn share(&mut self, share: Share) {
        self.review_ahead(None);
        self.tables.route_by(share.grouping());
        self.feed.share_memory(if let Share::Group(grouping, _) = &share { grouping.names.len() } else { 1 });
        self.share = share;
        let (table, row) = match self.group() {
            Some(number) => ("target_groups", format!("number OPERATOR(pg_catalog.=) {number} AND")),
            None => ("target_links", String::new()),
        };
        let [from, to] = if matches!(self.share, Share::Behind) {
            ["position"; 2]
        } else {
            ["$2::pg_catalog.pg_lsn", "$3::pg_catalog.pg_lsn"]
        };
        self.advance = include_str!("advance.sql")
            .replace("{table}", table)
            .replace("{row}", &row)
            .replace("{from}", from)
            .replace("{to}", to);
    }

    /// For when other sessions have moved the position.
    pub fn go_on_from(&mut self, position: Position, share: Share) -> Result<()> {
        self.share(share);
        (self.position, self.held_until) = (position, None);
        self.feed.rewind(position)
    }

    /// Commits the link's own statements durably.
    pub async fn write(&mut self, connection: &mut Connection, statements: &str) -> Result<Durable> {
        // A transaction that writes nothing would not wait for the disk.
        let touch = format!(
            "UPDATE syncline.target_links SET epoch = epoch WHERE link = {}",
            syncline_common::pg::quote::literal(&self.lease.link)
        );
        connection.run(&format!("{statements} {touch}")).await?;
        self.durable = (true, Instant::now());
        Ok(Durable::after_sync(self.position))
    }

    /// Waits until a batch has something to do. May be cancelled.
    pub async fn ready(&mut self) -> Result<()> {
        if self.ahead.is_some() {
            return Ok(());
        }
        let (held_until, feed) = (self.held_until, &mut self.feed);
        let arrival = async {
            while let Some(left) = held_until.and_then(|due| due.duration_since(SystemTime::now()).ok()) {
                tokio::time::sleep(left.min(DURABLE_INTERVAL)).await;
            }
            feed.ready().await
        };
        if self.durable.0 {
            return arrival.await;
        }
        tokio::time::timeout(LULL, arrival).await.unwrap_or_else(|_| {
            self.durable.1 = self.durable.1.checked_sub(DURABLE_INTERVAL).unwrap_or(self.durable.1);
            Ok(())
        })
    }

    /// Commits the whole transactions that are waiting, if any. `act` is given the events of the last one and its
    /// end, and returns statements to commit with it. Must not be cancelled, unless the applier is dropped.
    pub async fn batch(
        &mut self,
        connection: &mut Connection,
        bounds: &Bounds,
        act: impl FnOnce(&[Code], Position) -> String,
    ) -> Result<Applied> {
        self.review_ahead(connection.is_own().then_some(bounds));
        self.distrusted.retain(|_, (_, failed)| failed.elapsed() < DISTRUST);
        let distrusted = |applier: &Self| {
            Replay::Tables(applier.distrusted.iter().map(|(table, (care, _))| (*table, *care)).collect())
        };
        let mut replay = if self.always_replay { Replay::All } else { distrusted(self) };
        let (mut until, mut barrier, mut failures, mut judging) = (bounds.until, None, 0, false);
        let (mut bounds, mut foreseen, mut raised) = (Cow::Borrowed(bounds), None, None);
        let first_began = Instant::now();
        loop {
            let oldest = bounds.delay.and_then(|delay| std::time::UNIX_EPOCH.elapsed().ok()?.checked_sub(delay));
            let (mut batch, began) =
                (Batch::new(self.position, until, oldest.map(|since| since.as_micros() as i64)), Instant::now());
            batch.codes.extend(raised);
            let outcome = self.attempt(connection, &mut batch, (&replay, judging), &bounds, foreseen.as_ref()).await;
            if !matches!(outcome, Ok(None)) {
                self.tables.undo();
            }
            if outcome.as_ref().is_err_and(|fault| !fault.passes()) {
                // Other import groups go on, and must not meet this one's locks.
                connection.abandon_batch().await?;
            }
            let Some(setback) = outcome? else {
                self.feed.adapt(began.elapsed(), bounds.time, batch.counts);
                self.held_until = batch
                    .held
                    .zip(bounds.delay)
                    .map(|(micros, delay)| std::time::UNIX_EPOCH + Duration::from_micros(micros as u64) + delay);
                if batch.counts.changes() > 0 {
                    BATCH_CHANGES.observe(&[], batch.counts.changes() as f64);
                    BATCH_SECONDS.observe(&[], first_began.elapsed().as_secs_f64());
                }
                let statements = act(&batch.codes, batch.position);
                return self.commit(connection, batch, &statements, failures > 0, barrier).await;
            };
            connection.abandon_batch().await?;
            self.added.clear();
            self.feed.rewind(self.position)?;
            failures += usize::from(!matches!(setback, Setback::Obstacle(Obstacle::Barrier(_))));
            match setback {
                Setback::Folding(failed) => {
                    self.tables.doubt(failed.map(|(table, _)| table));
                    if let Some((table, care)) = failed {
                        let care = if self.distrusted.contains_key(&table) { Care::Replay } else { care };
                        self.distrusted.insert(table, (care, Instant::now()));
                    }
                    replay = if failures > FOLD_RETRIES { Replay::All } else { distrusted(self) };
                }
                Setback::Obstacle(Obstacle::Barrier(commit)) => (until, barrier) = (Some(commit), Some(commit)),
                Setback::Obstacle(Obstacle::Stuck(stuck)) if !judging => {
                    // A conflict in an import group may only mean that a table should no longer be split.
                    self.tables.doubt(stuck.table.filter(|_| self.group().is_none()));
                    (replay, judging) = (Replay::All, true);
                }
                Setback::Obstacle(Obstacle::Stuck(stuck))
                    if stuck.commit > self.position && until != Some(stuck.commit) =>
                {
                    until = Some(stuck.commit);
                }
                Setback::Obstacle(Obstacle::Stuck(stuck)) => match (&stuck.fault, bounds.on_unsafe_truncate) {
                    (Fault::Conflict(conflict), Some(code)) if emptying::is_unsafe(conflict) => {
                        tracing::warn!(table = %conflict.table, "a TRUNCATE is not applied, and event {} is raised: {}", code.0, conflict.cause);
                        bounds.to_mut().policy.skip(conflict.change);
                        (raised, until) = (Some(code), bounds.until);
                    }
                    (Fault::SchemaChanged { .. }, _)
                        if self.group().is_some() || bounds.forbids_changes_at(stuck.commit) =>
                    {
                        (until, barrier) = (Some(stuck.commit), Some(stuck.commit));
                    }
                    _ if foreseen.is_some() => return Err(stuck.fault),
                    // The next batch starts from the new description, and may look ahead again.
                    _ => {
                        (foreseen, until) = (Some(self.foresee(&stuck).await?.ok_or(stuck.fault)?), Some(stuck.commit))
                    }
                },
            }
        }
    }

    /// Runs all of a batch but its commit.
    async fn attempt(
        &mut self,
        connection: &mut Connection,
        batch: &mut Batch,
        (replay, judging): (&Replay, bool),
        bounds: &Bounds,
        foreseen: Option<&Alteration>,
    ) -> Result<Option<Setback>> {
        let settling = judging && bounds.policy.settles_any();
        let mut ahead = self.ahead.take().map(|Ahead { chunk, batch: begun, script, planned, .. }| {
            (*batch, connection.script) = (begun, script);
            (chunk, planned)
        });
        if ahead.is_none() {
            connection.open_batch(settling || foreseen.is_some()).await?;
        }
        if let Some(alteration) = foreseen
            && let Some(obstacle) = self.follow(connection, alteration, bounds, &mut batch.remains).await?
        {
            return Ok(Some(Setback::Obstacle(obstacle)));
        }
        // A routine that has been given part of a transaction is owed its commit, whatever the last chunk holds.
        let (mut continuing, mut owed) = (false, BTreeSet::new());
        loop {
            let (chunk, before, planned) = match ahead.take() {
                Some((chunk, planned)) => (chunk, ChangeId::default(), Some(planned)),
                None => (self.feed.chunk(continuing).await?, batch.last, None),
            };
            self.tables.learn(&mut connection.wire, chunk.shapes()?).await?;
            let (link, tables, share, shapes) =
                (&self.lease.link, &self.tables, &self.share, plan::resolve(&chunk, &self.tables)?);
            let plan = Plan { link, chunk: &chunk, shapes: &shapes, tables, replay, share, bounds };
            let arena = Bump::new();
            let planned = if let Some(planned) = planned {
                planned.map(|()| None)
            } else if plan.is_edited() || !owed.is_empty() {
                plan.select(&mut connection.script, batch).map(Some)
            } else {
                plan.write(&mut connection.script, batch).map(|()| None)
            };
            let mut edited = match planned {
                Ok(Some(selected)) => {
                    Some(edit(&mut connection.wire, selected, bounds, &mut owed, &mut self.added, &arena).await?)
                }
                Ok(None) => None,
                Err(obstacle) => return Ok(Some(Setback::Obstacle(obstacle))),
            };
            edited.iter().try_for_each(|edited| plan.write_selected(&mut connection.script, batch, edited))?;
            let mut trace = || edited.take().map_or_else(|| plan.trace(before), Ok);
            if settling {
                let found = trace()?;
                match settle::run(&mut connection.wire, &mut connection.script, link, &found, &bounds.policy).await? {
                    Ok(settled) => batch.counts.settled += settled,
                    Err(Unsettled::Conflict(conflict)) => return Ok(Some(stuck_at(*conflict, None))),
                    Err(Unsettled::Other(failure)) => {
                        return explain(connection, || Ok(found), failure).await.map(Some);
                    }
                }
            }
            continuing = chunk.unfinished() && batch.cut_in.is_none();
            if !continuing {
                let Counts { transactions, inserts, updates, deletes, truncates, settled } = batch.counts;
                let numbers = [self.lease.epoch, transactions, inserts, updates, deletes, truncates, settled]
                    .map(|n| n.to_string());
                let (from, to) = (self.position.to_string(), batch.position.to_string());
                let parameters: Vec<&str> =
                    [link, &from, &to].into_iter().chain(&numbers).map(String::as_str).collect();
                connection.script.repeated(&self.advance, &parameters, Origin::Link.rows(1));
            }
            let is_timeless = bounds.delay.is_none() && bounds.time.is_none();
            let goes_on = chunk.is_full && !continuing && batch.cut_in.is_none() && batch.codes.is_empty() && !judging;
            let (looks_ahead, mut next) = (goes_on && is_timeless && connection.is_own(), Ok(None));
            let look_ahead = |script: &Script| {
                if looks_ahead {
                    self.feed.adapt(Duration::ZERO, None, batch.counts);
                    next = Ahead::plan(&mut self.feed, &plan, batch.position, script.successor());
                }
            };
            if let Err(failure) = connection.script.run_and(&mut connection.wire, look_ahead).await {
                return explain(connection, trace, failure).await.map(Some);
            }
            self.ahead = next?;
            drop(edited);
            if !continuing {
                self.feed.give_back(chunk, batch.cut_in);
                return Ok(None);
            } else if let Some(alteration) = batch.alteration.take()
                && let Some(obstacle) = self.follow(connection, &alteration, bounds, &mut batch.remains).await?
            {
                return Ok(Some(Setback::Obstacle(obstacle)));
            }
        }
    }

    async fn commit(
        &mut self,
        connection: &mut Connection,
        batch: Batch,
        statements: &str,
        replayed: bool,
        barrier: Option<Position>,
    ) -> Result<Applied> {
        let durably =
            connection.close_batch(statements, batch.marked || self.durable.1.elapsed() >= DURABLE_INTERVAL).await?;
        self.position = batch.position;
        self.durable = (durably, if durably { Instant::now() } else { self.durable.1 });
        let (amended, barrier) = (self.tables.keep(), barrier == Some(self.position));
        let durable = durably.then(|| Durable::after_sync(self.position));
        Ok(Applied { counts: batch.counts, durable, replayed, barrier, amended, remains: batch.remains })
    }
}

/// Passes changes through their filters, and then through their routines.
async fn edit<'a>(
    wire: &mut Wire,
    mut selected: Vec<Found<'a>>,
    bounds: &Bounds,
    names: &mut BTreeSet<Label>,
    added: &'a mut Added,
    arena: &'a Bump,
) -> Result<Vec<Found<'a>>> {
    filter::apply(wire, &mut selected).await?;

    for table in selected.iter().flat_map(Found::tables) {
        let routine = table.mapped().and_then(|mapped| mapped.routine.as_ref());
        names.extend(routine.filter(|name| !names.contains(*name)).cloned());
    }
    let mut edits = Edits::default();
    for name in &*names {
        let missing = || Fault::Routine {
            routine: name.to_string(),
            cause: "cannot edit the changes of a group's member (KFRB03315-E)".into(),
        };
        let mut routine = bounds.routines.as_ref().ok_or_else(missing)?.get(name).await?;
        edits.ask((name, &mut routine), &selected, wire, added, arena).await?;
    }
    Ok(edits.apply(selected, added))
}

fn stuck_at(conflict: Conflict, table: Option<TableId>) -> Setback {
    Setback::Obstacle(Obstacle::Stuck(Box::new(Stuck {
        commit: conflict.change.commit,
        table,
        fault: Fault::Conflict(conflict.into()),
    })))
}

/// Traces a failed statement to its cause. What is no fault of the batch is returned as an error.
async fn explain<'a>(
    connection: &mut Connection,
    trace: impl FnOnce() -> Result<Vec<Found<'a>>>,
    failure: Failure,
) -> Result<Setback> {
    if let Some(number) = failure.record() {
        connection.empty_batch().await?;
        let found = trace()?.swap_remove(number);
        return Ok(stuck_at(
            settle::describe(&mut connection.wire, &found, failure.cause).await?,
            found.tables().first().map(|one| one.table),
        ));
    }
    match (failure.origin, failure.cause) {
        (Origin::Link | Origin::Record(_), Cause::WrongCount(_)) => Err(Fault::Superseded(Side::Target)),
        (Origin::Link | Origin::Record(_), Cause::Fault(fault)) => Err(fault),
        (_, Cause::Fault(fault)) if fault.passes() || fault.sqlstate().is_none() => Err(fault),
        (Origin::Assumptions, _) => Ok(Setback::Folding(None)),
        (Origin::Folded(table), Cause::Fault(fault)) if fault.sqlstate() == Some("23505") => {
            Ok(Setback::Folding(Some((table, Care::FoldInTurn))))
        }
        (Origin::Folded(table), _) => Ok(Setback::Folding(Some((table, Care::Replay)))),
    }
}
