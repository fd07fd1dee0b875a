//! Only one node at a time works on a link's side.
//!
//! The link's row in the `syncline` schema holds the newest placement epoch. Every session that works for the link
//! holds a shared advisory lock. A node that takes over raises the epoch and ends every session that holds the
//! lock, so a frozen or killed node keeps no row lock and no slot. A session that starts later finds the higher
//! epoch, and gives up before it does anything.

use super::{Sql, quote};
use crate::{Fault, Result, Side};

/// The version of the `syncline` schema on either side.
pub const FORMAT: u32 = 1;
/// The first half of every advisory lock's key.
const LOCK_CLASS: i32 = 0x5379_6e63;

#[derive(Clone, Debug)]
pub struct Lease {
    pub side: Side,
    pub link: String,
    pub epoch: u64,
}

impl Lease {
    fn table(&self) -> String {
        format!("syncline.{}_links", self.side)
    }

    fn lock_key(&self) -> u32 {
        crc32fast::hash(format!("{} {}", self.side, self.link).as_bytes()) >> 1 | 1
    }

    /// The epoch in the link's row, if the database has one.
    pub async fn stored_epoch(&self, session: &mut impl Sql) -> Result<Option<u64>> {
        let table = self.table();
        if session.value(&format!("SELECT to_regclass('{table}')::text"), &[]).await?.is_none() {
            return Ok(None);
        }
        let sql = format!(
            "SELECT json_build_array(format, epoch)::text FROM {table} WHERE link = {}",
            quote::literal(&self.link)
        );
        match session.json::<Option<(u32, u64)>>(&sql, &[]).await? {
            Some((found, _)) if found != FORMAT => Err(Fault::NewerSchema { side: self.side, found }),
            stored => Ok(stored.map(|(_, epoch)| epoch)),
        }
    }

    /// The ids of the links that a database knows on one side.
    pub async fn links(session: &mut impl Sql, side: Side) -> Result<Vec<String>> {
        let table = format!("syncline.{side}_links");
        match session.json(&format!("SELECT coalesce(json_agg(link), '[]')::text FROM {table}"), &[]).await {
            // There is no such table, or it is another role's.
            Err(fault) if matches!(fault.sqlstate(), Some("42P01" | "3F000" | "42501")) => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    /// Makes this the link's only session. Returns whether the database has a row for the link.
    pub async fn take(&self, session: &mut impl Sql) -> Result<bool> {
        if self.stored_epoch(session).await?.is_some_and(|stored| stored > self.epoch) {
            return Err(Fault::Superseded(self.side));
        }
        // Once before, so that no row lock holds up the update, and once after, for whoever started in between.
        self.end_other_sessions(session).await?;
        let stored = self.stored_epoch(session).await?;
        if stored.is_some_and(|stored| stored < self.epoch) {
            let (table, epoch, link) = (self.table(), self.epoch, quote::literal(&self.link));
            let raise = format!("UPDATE {table} SET epoch = {epoch} WHERE link = {link} AND epoch < {epoch}");
            session
                .run(&format!("SET LOCAL lock_timeout = '2s'; SET LOCAL synchronous_commit = local; {raise}"))
                .await?;
            self.end_other_sessions(session).await?;
        }
        self.join(session).await?;
        Ok(stored.is_some())
    }

    /// Marks a further session as the link's.
    pub async fn join(&self, session: &mut impl Sql) -> Result<()> {
        self.mark(session).await?;
        match self.stored_epoch(session).await? {
            Some(stored) if stored != self.epoch => Err(Fault::Superseded(self.side)),
            _ => Ok(()),
        }
    }

    async fn mark(&self, session: &mut impl Sql) -> Result<()> {
        session.run(&format!("SELECT pg_advisory_lock_shared({LOCK_CLASS}, {})", self.lock_key())).await
    }

    /// The keys of the two advisory locks that the source's writers share during a cutover.
    pub fn fence_keys(&self) -> [String; 2] {
        let key = |which| Self { link: format!("{} at its {which} fence", self.link), ..self.clone() }.lock_key();
        ["outer", "inner"].map(|which| format!("{LOCK_CLASS}, {}", key(which)))
    }

    /// Makes this the only session that works for the link's group, whoever holds the lease.
    pub async fn displace(&self, session: &mut impl Sql) -> Result<()> {
        let group = Self { link: format!("{} in its group", self.link), ..self.clone() };
        group.mark(session).await?;
        group.end_other_sessions(session).await
    }

    /// A query for the `pid` of every session that works for the link.
    pub fn sessions(&self) -> String {
        format!(
            "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = {LOCK_CLASS} AND objid = {}
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
            self.lock_key()
        )
    }

    async fn end_other_sessions(&self, session: &mut impl Sql) -> Result<()> {
        let sql = format!(
            "SELECT count(pg_terminate_backend(pid))::text FROM ({}) AS all_sessions WHERE pid <> pg_backend_pid()",
            self.sessions()
        );
        let mut backoff = crate::backoff::Backoff::up_to(std::time::Duration::from_millis(100));
        while session.json::<u64>(&sql, &[]).await? > 0 {
            backoff.pause().await;
        }
        Ok(())
    }

    /// Creates this side's tables with `definitions`, unless another link has, and adds the link's row.
    /// The session must be in a transaction.
    pub async fn enrol(&self, session: &mut impl Sql, definitions: &str) -> Result<()> {
        let table = self.table();
        self.lock_schema(session).await?;
        if session.value("SELECT to_regnamespace('syncline')::text", &[]).await?.is_none() {
            session.run("CREATE SCHEMA syncline").await?;
        }
        if session.value(&format!("SELECT to_regclass('{table}')::text"), &[]).await?.is_none() {
            session.run(definitions).await?;
        }
        let values = format!("{}, {FORMAT}, {}", quote::literal(&self.link), self.epoch);
        session
            .run(&format!("INSERT INTO {table} (link, format, epoch) VALUES ({values}) ON CONFLICT DO NOTHING"))
            .await
    }

    /// Removes the link's row. If it was the last, runs `removal`, and drops the schema once nothing else is in it.
    /// The session must be in a transaction.
    pub async fn withdraw(&self, session: &mut impl Sql, removal: &str) -> Result<()> {
        let table = self.table();
        self.lock_schema(session).await?;
        session.run(&format!("DELETE FROM {table} WHERE link = {}", quote::literal(&self.link))).await?;
        if session.value(&format!("SELECT link FROM {table} LIMIT 1"), &[]).await?.is_none() {
            session.run(removal).await?;
            self.drop_empty_schema(session).await?;
        }
        Ok(())
    }

    pub async fn drop_empty_schema(&self, session: &mut impl Sql) -> Result<()> {
        let drop = "DROP SCHEMA IF EXISTS syncline; EXCEPTION WHEN dependent_objects_still_exist THEN NULL;";
        session.run(&format!("DO $$ BEGIN PERFORM pg_advisory_xact_lock({LOCK_CLASS}, 0); {drop} END $$")).await
    }

    /// Waits for other links to finish creating their tables here, and makes them wait until the session ends.
    pub async fn take_turn(&self, session: &mut impl Sql) -> Result<()> {
        session.run(&format!("SELECT pg_advisory_lock({LOCK_CLASS}, 2)")).await
    }

    /// Keeps other links from changing the `syncline` schema until the transaction ends.
    pub async fn lock_schema(&self, session: &mut impl Sql) -> Result<()> {
        session.run(&format!("SELECT pg_advisory_xact_lock({LOCK_CLASS}, 0)")).await
    }
}
