//! Applying the import queue to the target, a batch at a time.
//!
//! Rows and position share one target transaction, and the position moves only from where this session last left it,
//! under this node's epoch.
//! Crash before commit: neither survives, and the batch is read again.
//! Crash after commit: the stored position filters out the repeat.
//!
//! Ordered replay is the reference. When a folded batch fails, it is rolled back and tried with the failing table
//! replayed, and then with all replayed. Only a failure of that, on tables just looked up, is the source's change
//! failing. The transactions before it are then committed, and import stops exactly there.

mod chunk;
mod fold;
mod mapping;
mod plan;
pub mod script;
pub mod sequences;
mod sql;
mod tables;
#[cfg(test)]
mod tests;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use syncline_common::change::{Change, Record};
use syncline_common::pg::lease::Lease;
use syncline_common::pg::{Sql, Wire, quote};
use syncline_common::position::Durable;
use syncline_common::queue::Queue;
use syncline_common::report::Counts;
use syncline_common::{Fault, Position, Result, Side};

use self::chunk::Feed;
use self::plan::{Batch, Plan, Replay, Stuck};
use self::script::{Cause, Failure, Origin, Script};
use self::tables::{Resolved, Tables};
use crate::target::stored::Stored;

const SETTINGS: &str = "SET session_replication_role = replica; SET synchronous_commit = off;
    SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET max_parallel_workers_per_gather = 0; RESET search_path";
const ADVANCE: &str = include_str!("advance.sql");
/// A table that could not be folded is likely to do the same again, so it is replayed for this long.
const DISTRUST: Duration = Duration::from_secs(10);
/// How many tables may fail in one batch before all are replayed.
const FOLD_RETRIES: usize = 3;

pub struct Applied {
    pub counts: Counts,
    pub durable: Option<Durable>,
    /// Whether folding failed.
    pub replayed: bool,
    /// Whether a table has appeared that must be copied before import goes on.
    pub needs_copy: bool,
}

/// Why an attempt at a batch was given up.
enum Setback {
    /// A statement for folded changes to this table failed, or the tables were not as described.
    Folding(Option<u32>),
    Stuck(Box<Stuck>),
}

pub struct Applier {
    wire: Wire,
    lease: Lease,
    feed: Feed,
    script: Script,
    tables: Tables,
    position: Position,
    /// The tables that are replayed for now, each with the time when it failed.
    distrusted: BTreeMap<u32, Instant>,
    pub always_replay: bool,
}

impl Applier {
    pub async fn new(mut wire: Wire, lease: Lease, stored: Stored, queue: Arc<Queue>) -> Result<Self> {
        wire.run(SETTINGS).await?;
        let (position, tables) = (stored.position.unwrap_or_default(), Tables::new(stored.tables));
        let (feed, (script, distrusted, always_replay)) = (Feed::after(queue, position)?, Default::default());
        Ok(Self { wire, lease, feed, script, tables, position, distrusted, always_replay })
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// Waits until there is something to apply. May be cancelled.
    pub async fn ready(&mut self) -> Result<()> {
        self.feed.ready().await
    }

    /// Commits the whole transactions that are waiting, if any. Must not be cancelled, unless the applier is dropped.
    pub async fn batch(&mut self, durably: bool) -> Result<Applied> {
        self.distrusted.retain(|_, failed| failed.elapsed() < DISTRUST);
        let mut replay =
            if self.always_replay { Replay::All } else { Replay::Tables(self.distrusted.keys().copied().collect()) };
        let (mut until, mut failures, mut judging) = (None, 0, false);
        loop {
            let mut batch = Batch::new(self.position, until);
            let Some(setback) = self.attempt(&mut batch, &replay).await? else {
                return self.commit(batch, durably, failures > 0).await;
            };
            self.script.abandon(&mut self.wire).await?;
            self.feed.rewind(self.position)?;
            failures += 1;
            match setback {
                Setback::Folding(table) => {
                    self.tables.doubt(table);
                    self.distrusted.extend(table.map(|table| (table, Instant::now())));
                    let tables: BTreeSet<u32> = self.distrusted.keys().copied().collect();
                    replay = if failures > FOLD_RETRIES { Replay::All } else { Replay::Tables(tables) };
                }
                Setback::Stuck(stuck) if !judging => {
                    self.tables.doubt(stuck.table);
                    (replay, judging) = (Replay::All, true);
                }
                Setback::Stuck(stuck) if stuck.commit > self.position && until != Some(stuck.commit) => {
                    until = Some(stuck.commit)
                }
                Setback::Stuck(stuck) => return Err(stuck.fault),
            }
        }
    }

    /// Runs all of a batch but its commit.
    async fn attempt(&mut self, batch: &mut Batch, replay: &Replay) -> Result<Option<Setback>> {
        self.script.repeated("BEGIN", &[], Origin::Link.any());
        let mut continuing = false;
        loop {
            let chunk = self.feed.chunk(continuing).await?;
            let (shapes, events) = chunk.subjects()?;
            self.tables.learn(&mut self.wire, shapes, events).await?;
            let shapes = plan::resolve(&chunk, &self.tables)?;
            let plan = Plan { link: &self.lease.link, chunk: &chunk, shapes: &shapes, tables: &self.tables, replay };
            if let Err(stuck) = plan.write(&mut self.script, batch) {
                return Ok(Some(Setback::Stuck(stuck)));
            }
            continuing = chunk.unfinished() && !batch.cut_short;
            if !continuing {
                let Counts { transactions, inserts, updates, deletes, truncates } = batch.counts;
                let numbers =
                    [self.lease.epoch, transactions, inserts, updates, deletes, truncates].map(|n| n.to_string());
                let (from, to) = (self.position.to_string(), batch.position.to_string());
                let parameters: Vec<&str> =
                    [&self.lease.link, &from, &to].into_iter().chain(&numbers).map(String::as_str).collect();
                self.script.repeated(ADVANCE, &parameters, Origin::Link.rows(1));
            }
            if let Err(failure) = self.script.run(&mut self.wire).await {
                return explain(&mut self.wire, &plan, failure).await.map(Some);
            } else if !continuing {
                return Ok(None);
            }
        }
    }

    async fn commit(&mut self, batch: Batch, durably: bool, replayed: bool) -> Result<Applied> {
        let durably = durably || batch.marked;
        self.wire.run(if durably { "SET LOCAL synchronous_commit = on; COMMIT" } else { "COMMIT" }).await?;
        self.position = batch.position;
        if batch.cut_short {
            self.feed.rewind(self.position)?;
        }
        let needs_copy =
            batch.amendments.iter().any(|(_, table)| table.as_ref().is_some_and(|table| table.snapshot.is_none()));
        batch.amendments.into_iter().for_each(|amendment| self.tables.amend(amendment));
        Ok(Applied {
            counts: batch.counts,
            durable: durably.then(|| Durable::after_sync(self.position)),
            replayed,
            needs_copy,
        })
    }
}

/// Traces a failed statement to its cause. What is no fault of the batch is returned as an error.
async fn explain(wire: &mut Wire, plan: &Plan<'_>, failure: Failure) -> Result<Setback> {
    let (number, cause) = match (failure.origin, failure.cause) {
        (_, Cause::Fault(fault)) if fault.passes() || fault.sqlstate().is_none() => return Err(fault),
        (Origin::Link, Cause::Fault(fault)) => return Err(fault),
        (Origin::Link, Cause::WrongCount(_)) => return Err(Fault::Superseded(Side::Target)),
        (Origin::Assumptions, _) => return Ok(Setback::Folding(None)),
        (Origin::Folded(table), _) => return Ok(Setback::Folding(Some(table))),
        (_, Cause::Fault(fault)) if fault.sqlstate() == Some("42501") => return Err(fault),
        (Origin::Record(number), Cause::WrongCount(Some(2..))) => {
            (number, "the target has more than one such row".into())
        }
        (Origin::Record(number), Cause::WrongCount(_)) => (number, "the target has no such row".into()),
        (Origin::Record(number), Cause::Fault(Fault::Database { code, message, .. })) => {
            (number, format!("{message} (SQLSTATE {code})"))
        }
        (Origin::Record(_), Cause::Fault(fault)) => return Err(fault),
    };
    wire.run("ROLLBACK").await?;
    let (commit, record, resolved) = plan.find(number)?;
    let change = match (record, resolved) {
        (Record::Change { change, .. }, Some(resolved)) => describe(wire, resolved, change).await?,
        (Record::Truncate { .. }, _) => "a TRUNCATE".into(),
        _ => "the values of sequences".into(),
    };
    let fault = Fault::Conflict { change, position: commit, cause };
    Ok(Setback::Stuck(Box::new(Stuck { commit, table: resolved.map(|resolved| resolved.table), fault })))
}

async fn describe(wire: &mut Wire, resolved: &Resolved, change: Change<'_>) -> Result<String> {
    let mapping = resolved.mapping.as_ref().map_err(Clone::clone)?;
    let (what, row) = match change {
        Change::Insert { new } => ("the insert of", new),
        Change::Update { old, new } => ("the update of", old.unwrap_or(new)),
        Change::Delete { old } => ("the delete of", old),
    };
    let mut values = Vec::new();
    row.split(mapping.width(), &mut values)?;
    let key: Vec<_> = mapping.key.iter().map(|at| values[*at].bytes()).collect();
    // A key that the target cannot even read may be the very cause.
    let shown = script::ask(wire, &sql::show_key(mapping), &key).await.ok().flatten().unwrap_or("(?)".into());
    let names = quote::join(mapping.key.iter().take(20).map(|at| quote::shown(&mapping.shape.columns[*at].name)), ",");
    Ok(format!("{what} row ({names})={} in table {}", quote::one_line(&shown), mapping.shape.name))
}
