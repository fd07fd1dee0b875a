//! Running statements that may fail, inside a transaction that must not.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use syncline_common::change::Name;
use syncline_common::definition::rule::Mode;
use syncline_common::definition::{CopyRule, Ddl, Link};
use syncline_common::host::Context;
use syncline_common::mapped::TableId;
use syncline_common::pg::catalog::{self, Table};
use syncline_common::pg::{Sql, quote, to_json};
use syncline_common::{Fault, Result};

use crate::copy::{self, steps};
use crate::target::stored::StoredTable;

const FOREIGN_KEY_VIOLATION: &str = "23503";
const KEPT_NOTES: usize = 20;

/// What a link may do to its target's schema.
#[derive(Clone, Default)]
pub struct Manner {
    pub carries: bool,
    /// Whether all the rows of a table that it mirrors are its own.
    pub owns_rows: bool,
    /// For a group's member, whose rounds take in many of the source's transactions: the way to a second session.
    pub aside: Option<Arc<Context>>,
}

impl Manner {
    pub fn of(link: &Link) -> Self {
        Self { carries: link.ddl != Ddl::Ignore, owns_rows: link.copy != CopyRule::Append, aside: None }
    }
}

/// What editing has left to others.
#[derive(Default)]
pub struct Remains {
    pub notes: Vec<String>,
    /// Whether it has stored late steps.
    pub steps: bool,
}

/// The server's answer to a statement that it will refuse again.
pub(super) struct Refusal {
    code: String,
    pub message: String,
}

/// The session must be in a transaction, under the pinned `search_path`.
pub struct Editor<'a, S> {
    pub(super) session: &'a mut S,
    pub(super) link: &'a str,
    pub(super) tables: &'a BTreeMap<TableId, StoredTable>,
    pub(super) manner: &'a Manner,
    pub(super) remains: &'a mut Remains,
    /// The tables whose rows have given way, by their ids on the target.
    pub(super) emptied: Vec<u32>,
}

impl<'a, S: Sql> Editor<'a, S> {
    pub fn new(
        session: &'a mut S,
        link: &'a str,
        tables: &'a BTreeMap<TableId, StoredTable>,
        manner: &'a Manner,
        remains: &'a mut Remains,
    ) -> Self {
        Self { session, link, tables, manner, remains, emptied: Vec::new() }
    }

    pub(super) async fn describe(&mut self, id: u32) -> Result<Option<Table>> {
        let found: Vec<Table> = self.session.json(&catalog::design_query(), &[&quote::ids([id])]).await?;
        Ok(found.into_iter().next())
    }

    pub(super) async fn find(&mut self, name: &Name) -> Result<Option<Table>> {
        match catalog::find(self.session, &[name]).await?.pop().flatten() {
            Some((id, _)) => self.describe(id).await,
            None => Ok(None),
        }
    }

    pub(super) async fn attempt(&mut self, sql: &str) -> Result<Result<(), Refusal>> {
        self.session.run("SAVEPOINT edit").await?;
        // An index or a check may call a function whose body does not qualify its names.
        let wrapped = format!(
            "SET LOCAL search_path TO DEFAULT; SET LOCAL check_function_bodies = off; {sql}\n; SET LOCAL search_path = pg_catalog, pg_temp; RELEASE edit"
        );
        match self.session.run(&wrapped).await {
            Err(ref fault @ Fault::Database { ref code, ref message, .. }) if !fault.passes() => {
                self.session.run("ROLLBACK TO edit; RELEASE edit").await?;
                Ok(Err(Refusal { code: code.clone(), message: message.clone() }))
            }
            outcome => outcome.map(Ok),
        }
    }

    /// For what import cannot go on without.
    pub(super) async fn must(&mut self, table: &Name, sql: &str) -> Result<()> {
        self.attempt(sql).await?.map_err(|refusal| self.stop(table, refusal))
    }

    pub(super) fn stop(&self, table: &Name, refusal: Refusal) -> Fault {
        // The cause is often an extension or a type that could not be created before it.
        let earlier: String =
            self.remains.notes.iter().take(3).map(|note| format!("\n  before that, {note}")).collect();
        Fault::Alteration { object: format!("table {table}"), cause: refusal.message + &earlier }
    }

    /// For what leaves every row right if it fails. `status` then names it.
    pub(super) async fn wish(&mut self, object: impl Display, sql: &str) -> Result<()> {
        let outcome = self.attempt(sql).await?;
        self.note(object, outcome).await
    }

    pub(super) async fn note(&mut self, object: impl Display, outcome: Result<(), Refusal>) -> Result<()> {
        let Err(refusal) = outcome else { return Ok(()) };
        let note = quote::one_line(&format!("a change of {object} was not carried: {}", refusal.message));
        tracing::warn!("{note}");
        let (link, text) = (quote::literal(self.link), quote::literal(&note));
        let sql = format!(
            "DELETE FROM syncline.target_steps WHERE link = {link} AND (failure = {text} OR number IN (
                 SELECT number FROM syncline.target_steps WHERE link = {link} AND step::text = 'null' ORDER BY number DESC OFFSET {KEPT_NOTES}));
             INSERT INTO syncline.target_steps SELECT {link}, coalesce(max(number), 0) + 1, 'null', {text} FROM syncline.target_steps WHERE link = {link}"
        );
        self.remains.notes.push(note);
        self.session.run(&sql).await
    }

    /// As `attempt`, for a statement on a table that rows may stand in the way of. The rows of tables that wait for a copy
    /// say nothing of the source's, so they give way. If the source has `rewritten` this one, so do those below it.
    pub(super) async fn insist(&mut self, table: u32, sql: &str, rewritten: bool) -> Result<Result<(), Refusal>> {
        let outcome = self.despite_foreign_keys(table, sql).await?;
        if outcome.is_ok() || !self.empty_stale(table, rewritten).await? {
            return Ok(outcome);
        }
        self.despite_foreign_keys(table, sql).await
    }

    /// A new type has the foreign keys on its column checked again, which must wait while one of their tables is stale.
    pub(super) async fn despite_foreign_keys(&mut self, table: u32, sql: &str) -> Result<Result<(), Refusal>> {
        match self.attempt(sql).await? {
            Err(refusal) if refusal.code == FOREIGN_KEY_VIOLATION => {}
            outcome => return Ok(outcome),
        }
        let keys = format!(
            "SELECT coalesce(json_agg(json_build_array(conrelid::int8, conname, format(
                 'ALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %2$I %s NOT VALID', conrelid::regclass, conname, pg_get_constraintdef(oid)))), '[]')::text
             FROM pg_constraint WHERE contype = 'f' AND convalidated AND conparentid = 0 AND {table} IN (conrelid, confrelid)"
        );
        for (own, name, loosening) in self.session.json::<Vec<(u32, String, String)>>(&keys, &[]).await? {
            if self.attempt(&loosening).await?.is_ok() {
                self.later(steps::validation(own, &name)).await?;
            }
        }
        self.attempt(sql).await
    }

    /// Leaves a step for when all tables agree again.
    pub(super) async fn later(&mut self, step: steps::Step) -> Result<()> {
        self.remains.steps = true;
        self.session.run(&copy::store_steps(self.link, &[step])).await
    }

    /// Returns whether there were any.
    async fn empty_stale(&mut self, table: u32, rewritten: bool) -> Result<bool> {
        let ours = self
            .tables
            .values()
            .filter(|own| self.manner.owns_rows && own.is_ours() && own.source.mode() == Mode::Mirror);
        let ours: Vec<_> = ours.filter_map(|own| Some((own.target?, own.snapshot.is_none()))).collect();
        let sql = format!(
            "WITH RECURSIVE below (id, own) AS (
                 VALUES ({table}::oid, true), (pg_partition_root({table}), false)
                 UNION SELECT inhrelid, own FROM below JOIN pg_inherits ON inhparent = id)
             SELECT coalesce(json_object_agg(id, format('DELETE FROM ONLY %s;', id::regclass)), '{{}}')::text
             FROM below JOIN json_array_elements($1::json) AS ours ON (ours ->> 0)::oid = id WHERE (ours ->> 1)::bool OR own AND {rewritten}"
        );
        let stale: BTreeMap<u32, String> = self.session.json(&sql, &[&to_json(&ours)]).await?;
        let emptied = !stale.is_empty() && self.attempt(&quote::join(stale.values(), " ")).await?.is_ok();
        self.emptied.extend(stale.into_keys().filter(|_| emptied));
        Ok(emptied)
    }
}
