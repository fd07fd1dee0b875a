//! Which rules shape which table, and from which position on.
//!
//! This is kept on the source, so any agent that decodes a stretch of the log shapes it the same way. A table is bound
//! before it is published, and a change is dated while the table's replica identity already suits it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use syncline_common::change::Name;
use syncline_common::definition::rule::Rule;
use syncline_common::fault::Unmet;
use syncline_common::pg::catalog::{self, Table};
use syncline_common::pg::{Client, Sql, quote, to_json};
use syncline_common::{Fault, Position, Result, Side};

use super::Binding;
use super::binding::{Index, Subject};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    /// The names by which rules first found it. They still do after it is renamed, or it would be sent whole.
    lineage: Vec<Name>,
    /// With none, it is sent as it is.
    pub bindings: Vec<Binding>,
}

/// For each table, what holds from each position on, the earliest first.
pub type Timeline = BTreeMap<u32, Vec<(Position, Bound)>>;

/// Whether the source has the links' records, and this role may use them.
pub async fn is_readable(session: &mut impl Sql) -> Result<bool> {
    let readable = "SELECT c.oid::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE (nspname, relname) = ('syncline', 'source_mappings') AND pg_has_role(relowner, 'USAGE')";
    Ok(session.value(readable, &[]).await?.is_some())
}

pub async fn timeline(session: &mut impl Sql, link: &str) -> Result<Timeline> {
    if !is_readable(session).await? {
        return Ok(Timeline::new());
    }
    let sql = "SELECT coalesce(json_object_agg(id, periods), '{}')::text FROM (
        SELECT id, json_agg(json_build_array(since, bound) ORDER BY since) AS periods
        FROM syncline.source_mappings WHERE link = $1 GROUP BY id) AS tables";
    session.json(sql, &[link]).await
}

async fn indexes(session: &mut impl Sql, tables: impl IntoIterator<Item = u32>) -> Result<BTreeMap<u32, Vec<Index>>> {
    session.json(include_str!("indexes.sql"), &[&quote::ids(tables)]).await
}

/// What the rules make of the linked tables now.
#[derive(Default)]
pub struct Bindings {
    now: BTreeMap<u32, Bound>,
    recorded: BTreeMap<u32, Bound>,
    /// The tables that their rules do not fit.
    pub misfits: BTreeMap<u32, Unmet>,
}

impl Bindings {
    /// `linked` has each table's name, and those of the tables that it is a partition of.
    pub async fn find(
        session: &mut impl Sql,
        link: &str,
        rules: &[Rule],
        linked: BTreeMap<u32, Vec<Name>>,
    ) -> Result<Self> {
        let last = |(id, mut periods): (u32, Vec<(Position, Bound)>)| Some((id, periods.pop()?.1));
        let mut found =
            Self { recorded: timeline(session, link).await?.into_iter().filter_map(last).collect(), ..Self::default() };
        let matched = |lineage: &Vec<Name>| rules.iter().any(|rule| lineage.iter().any(|name| rule.from.matches(name)));
        for (id, lineage) in linked {
            let lineage = found.recorded.get(&id).map(|bound| bound.lineage.clone()).filter(matched).unwrap_or(lineage);
            if matched(&lineage) || found.recorded.contains_key(&id) {
                found.now.insert(id, Bound { lineage, bindings: Vec::new() });
            }
        }
        if found.now.is_empty() {
            return Ok(found);
        }
        let ids: Vec<u32> = found.now.keys().copied().collect();
        let (major, indexes) = (catalog::facts(session).await?.major, indexes(session, ids.clone()).await?);
        for table in catalog::describe(session, ids).await? {
            let (Some(bound), Some(indexes)) = (found.now.get_mut(&table.id), indexes.get(&table.id)) else { continue };
            let before = found.recorded.get(&table.id).map_or(&[][..], |bound| &bound.bindings);
            match (Subject { table: &table, lineage: &bound.lineage, indexes, major, before }).bind(rules) {
                Ok(bindings) => bound.bindings = bindings,
                // The table has changed under its rules. Import stops where that matters, if it does.
                Err(unmet)
                    if unmet
                        .place
                        .as_ref()
                        .is_some_and(|place| before.iter().any(|binding| binding.rule == rules[place.rule])) =>
                {
                    bound.bindings = before.into();
                }
                Err(unmet) => drop(found.misfits.insert(table.id, unmet)),
            }
        }
        // What is unique in one source table need not be among several.
        let mut feeders = BTreeMap::<Name, usize>::new();
        found
            .now
            .values()
            .flat_map(|bound| &bound.bindings)
            .for_each(|binding| *feeders.entry(binding.name.clone()).or_default() += 1);
        for binding in
            found.now.values_mut().flat_map(|bound| &mut bound.bindings).filter(|binding| feeders[&binding.name] > 1)
        {
            binding.indexes.iter_mut().for_each(|index| index.unique = false);
        }
        Ok(found)
    }

    pub fn of(&self, table: u32) -> &[Binding] {
        self.now.get(&table).map_or(&[], |bound| &bound.bindings)
    }

    /// Whether the target has the table as the source does, whatever else it has of it.
    pub fn keeps_shape(&self, table: u32) -> bool {
        self.of(table).is_empty() || self.of(table).iter().any(|binding| binding.keeps_shape)
    }

    pub fn needs_full(&self, table: u32) -> bool {
        self.of(table).iter().any(|binding| binding.needs_full)
    }

    /// The table as its worker is told of it, once for each target table.
    pub fn describe(&self, table: Table) -> Vec<Table> {
        match self.of(table.id) {
            [] => vec![table],
            bindings => bindings.iter().map(|binding| binding.describe(&table)).collect(),
        }
    }

    pub fn have_changed(&self) -> bool {
        self.changes().next().is_some()
    }

    fn changes(&self) -> impl Iterator<Item = (&u32, &Bound)> {
        self.now.iter().filter(|(id, bound)| self.recorded.get(id) != Some(bound) && !self.misfits.contains_key(id))
    }

    /// Puts what has changed in force, from the end of the log on. `slot` is the link's.
    pub async fn record(&self, client: &mut Client, link: &str, slot: &str) -> Result<()> {
        let link = quote::literal(link);
        for (id, bound) in self.changes().collect::<Vec<_>>() {
            let (this, full, bound) =
                (format!("link = {link} AND id = {id}"), self.needs_full(*id), quote::literal(&to_json(bound)));
            let sql = format!(
                "SET LOCAL synchronous_commit = local;
                 DELETE FROM syncline.source_mappings WHERE {this} AND since < (
                    SELECT max(since) FROM syncline.source_mappings, pg_replication_slots
                    WHERE {this} AND slot_name = '{slot}' AND since < confirmed_flush_lsn);
                 UPDATE syncline.source_mappings SET needs_full = false WHERE {this};
                 INSERT INTO syncline.source_mappings VALUES ({link}, {id}, '0/0', {full}, {bound});
                 SELECT syncline.mend_identity({id});
                 UPDATE syncline.source_mappings SET since = pg_current_wal_insert_lsn() WHERE {this} AND since = '0/0'"
            );
            client.run(&sql).await?;
        }
        Ok(())
    }

    /// What only the server can say against a table's rules.
    pub async fn probe(&self, client: &mut Client, table: u32, name: &Name) -> Result<Vec<Unmet>> {
        let mut unmet = Vec::new();
        for Binding { mapped, needs_full, .. } in self.of(table) {
            let mut refuse = |key: &str, problem: String| {
                unmet.push(Unmet::in_rule(Side::Source, mapped.rule, key, format!("table {name}: {problem}")))
            };
            let lists = include_str!("publications.sql");
            if *needs_full && let Some(publication) = client.value(lists, &[&table.to_string()]).await? {
                let publication = quote::shown(&publication);
                refuse(
                    "from",
                    format!(
                        "this needs REPLICA IDENTITY FULL, under which the column list, or the unpublished generated columns, of publication {publication} would make updates fail"
                    ),
                );
            }
            let Some(condition) = mapped.filter.as_ref().map(|filter| filter.condition.sql()) else { continue };
            // What an index takes as its condition gives the same answer at any time, and so on either side.
            let body = format!(
                "BEGIN PERFORM FROM ONLY {0} WHERE {condition} LIMIT 0;
                    BEGIN CREATE TEMP TABLE syncline_filter (LIKE {0}); CREATE INDEX ON pg_temp.syncline_filter ((1)) WHERE {condition}; RAISE 'undone';
                    EXCEPTION WHEN insufficient_privilege OR raise_exception THEN NULL; END;
                 END",
                name.sql()
            );
            match client.run(&format!("SET LOCAL search_path TO DEFAULT; DO {}", quote::literal(&body))).await {
                Err(ref fault @ Fault::Database { ref message, .. }) if !fault.passes() => {
                    refuse("where", format!("`where` is refused: {}", message.replace("index predicate", "a filter")));
                }
                outcome => outcome?,
            }
        }
        Ok(unmet)
    }
}
