//! A session on the target, which one link's applier has to itself, or which a site's members share.

use std::time::Instant;

use syncline_common::Result;
use syncline_common::monitor::catalog::COMMIT_SECONDS;
use syncline_common::pg::{Sql, Wire};

use super::script::Script;

const SETTINGS: &str = "SET session_replication_role = replica; SET synchronous_commit = off;
    SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET max_parallel_workers_per_gather = 0; RESET search_path";
const PINNED: &str = "SET LOCAL search_path = pg_catalog, pg_temp;";
const DURABLY: &str = "SET LOCAL synchronous_commit = on;";

pub struct Connection {
    pub(super) wire: Wire,
    pub(super) script: Script,
    /// Whether batches are savepoints in a longer transaction.
    nested: bool,
}

impl Connection {
    pub async fn new(mut wire: Wire) -> Result<Self> {
        wire.run(SETTINGS).await?;
        Ok(Self { wire, script: Script::default(), nested: false })
    }

    /// Lends the session out, under the pinned `search_path`.
    pub async fn with_catalog<T>(&mut self, work: impl AsyncFnOnce(&mut Wire) -> Result<T>) -> Result<T> {
        super::tables::with_catalog(&mut self.wire, work).await
    }

    /// Opens a transaction that takes in all batches until `end`.
    pub async fn begin(&mut self) -> Result<()> {
        self.nested = true;
        // For the session, since COMMIT PREPARED is a transaction of its own.
        self.wire.run("BEGIN; SET synchronous_commit = on").await
    }

    /// Runs the link's own statements. A commit among them, or at their end, is durable.
    pub async fn run(&mut self, statements: &str) -> Result<()> {
        self.wire.run(&format!("{PINNED} {DURABLY} {statements}")).await
    }

    /// Ends that transaction. Commits stay durable unless the session is told otherwise.
    pub async fn end(&mut self, statement: &str) -> Result<()> {
        self.nested = false;
        timed(self.wire.run(statement)).await
    }

    /// Unless it must be open `at_once`, a batch is opened by the first statement of its script.
    pub(super) async fn open_batch(&mut self, at_once: bool) -> Result<()> {
        match (self.nested, at_once) {
            (true, _) => self.wire.run("SAVEPOINT batch").await?,
            (false, true) => self.wire.run("BEGIN").await?,
            (false, false) => self.script.begin(),
        }
        Ok(())
    }

    /// Whether it runs only one applier's batches, each as a transaction.
    pub(super) fn is_own(&self) -> bool {
        !self.nested
    }

    /// Undoes a batch that has failed, and leaves an empty one open.
    pub(super) async fn empty_batch(&mut self) -> Result<()> {
        self.wire.run(if self.nested { "ROLLBACK TO batch" } else { "ROLLBACK; BEGIN" }).await
    }

    /// Rolls back, and forgets every statement: after an error the server skips those that were still to be prepared.
    pub(super) async fn abandon_batch(&mut self) -> Result<()> {
        self.script = Script::default();
        let undo = match (self.nested, self.wire.in_transaction()) {
            (true, _) => "ROLLBACK TO batch; RELEASE batch;",
            (false, true) => "ROLLBACK;",
            (false, false) => "",
        };
        self.wire.run(&format!("{undo} DEALLOCATE ALL")).await
    }

    /// Returns whether the batch is durable. One with `statements` always is, unless it is nested.
    pub(super) async fn close_batch(&mut self, statements: &str, durably: bool) -> Result<bool> {
        assert!(!self.nested || statements.is_empty(), "a member's events change nothing");
        let durably = !self.nested && (durably || !statements.is_empty());
        match (durably, self.nested) {
            (true, _) => timed(self.run(&format!("{statements} COMMIT"))).await?,
            (false, false) => timed(self.wire.run("COMMIT")).await?,
            (false, true) => self.wire.run("RELEASE batch").await?,
        }
        Ok(durably)
    }
}

async fn timed(commit: impl Future<Output = Result<()>>) -> Result<()> {
    let began = Instant::now();
    commit.await.inspect(|()| COMMIT_SECONDS.observe(&[], began.elapsed().as_secs_f64()))
}
