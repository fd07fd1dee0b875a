//! What is compared with what: each target table, or one source's share of it, with the tables that feed it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use syncline_common::pg::types::{BUILT_IN, COMPARABLE, TEXT};

use serde::Deserialize;
use syncline_common::Result;
use syncline_common::definition::rule::Mode;
use syncline_common::definition::{CopyRule, Link};
use syncline_common::mapped::TableId;
use syncline_common::pg::catalog::{Column, Table};
use syncline_common::pg::compare::{Compared, Comparison};
use syncline_common::pg::{Sql, quote};
use syncline_common::supply::verify::{TableReport, Verdict};

use super::pin::Pinned;
use crate::target::emptying;
use crate::target::stored::StoredTable;
use crate::target::table::Target;

/// The type and the modifier under each domain.
const DOMAINS: &str = "WITH RECURSIVE under (domain, id, modifier) AS (
        SELECT oid, typbasetype, typtypmod FROM pg_type WHERE typtype = 'd'
        UNION ALL SELECT domain, typbasetype, greatest(modifier, typtypmod) FROM under JOIN pg_type t ON t.oid = id AND typtype = 'd')
    SELECT coalesce(json_object_agg(domain, json_build_array(id::int8, modifier)), '{}')::text
    FROM under JOIN pg_type t ON t.oid = id AND typtype <> 'd'";

/// Of every link into this database.
const FEEDERS: &str = "SELECT coalesce(json_object_agg(target, feeders), '{}')::text FROM (
    SELECT target::oid, json_agg(json_build_object('link', link, 'id', id, 'constants', coalesce(source -> 'mapped' -> 'constants', '{}')))
    FROM syncline.target_tables WHERE target IS NOT NULL GROUP BY 1) AS fed (target, feeders)";

#[derive(Deserialize)]
struct Feeder {
    link: String,
    id: TableId,
    constants: BTreeMap<String, String>,
}

pub struct Unit {
    pub name: String,
    /// As the source's snapshot describes them.
    pub feeders: Vec<Table>,
    pub bytes: u64,
    pub plan: Result<Plan, (Verdict, &'static str)>,
}

pub struct Plan {
    pub target: Arc<Target>,
    pub comparison: Comparison,
    /// The condition on table `t` that holds for the rows which this is about.
    pub share: String,
    /// Whether others' rows lie among those, so that a row which the source lacks is no difference.
    pub is_mixed: bool,
}

impl Unit {
    pub fn ids(&self) -> Vec<TableId> {
        self.feeders.iter().map(Table::linked_id).collect()
    }

    pub fn report(&self, verdict: Verdict, note: Option<String>) -> TableReport {
        TableReport { table: self.name.clone(), verdict, note, ..TableReport::default() }
    }
}

impl Plan {
    /// What "equal" does not mean for this table.
    pub fn caveat(&self, unit: &Unit) -> Option<String> {
        let is_retyped = |column: &&Compared| {
            let is_sent =
                |table: &Table| table.mapped.as_ref().is_none_or(|mapped| !mapped.constants.contains_key(&column.name));
            column.cast.is_some() && unit.feeders.iter().all(is_sent)
        };
        let retyped = quote::join(
            self.comparison.columns.iter().filter(is_retyped).map(|column| quote::shown(&column.name)),
            ", ",
        );
        let caveats = [
            self.is_mixed.then(|| "it may hold others' rows too, so only the source's were looked for".into()),
            (!retyped.is_empty())
                .then(|| format!("compared after conversion to the target's own type, which may round: {retyped}")),
        ];
        Some(quote::join(caveats.into_iter().flatten(), "; ")).filter(|all| !all.is_empty())
    }

    /// The compared columns of table `t`.
    pub fn values(&self) -> Vec<String> {
        self.comparison.columns.iter().map(|column| format!("t.{}", quote::name(&column.name))).collect()
    }
}

pub async fn list(pinned: &mut Pinned<'_>, (id, link): (&str, &Link), seed: i64) -> Result<Vec<Unit>> {
    let Pinned { wire, stored, source, portable, .. } = pinned;
    let mut families = BTreeMap::<_, (Vec<Table>, u64)>::new();
    for (table, size) in source.offer.tables.iter().zip(&source.sizes) {
        let name = stored.tables.get(&table.linked_id()).map_or(&table.name, |own| &own.source.name);
        let family = families.entry((name, emptying::family(table).1)).or_default();
        family.0.push(table.clone());
        family.1 += size.bytes;
    }
    let targets = Target::load(wire, &families.keys().map(|(name, _)| *name).collect::<Vec<_>>(), Vec::new()).await?;
    let domains: BTreeMap<u32, (u32, i32)> = wire.json(DOMAINS, &[]).await?;
    let fed: BTreeMap<u32, Vec<Feeder>> = wire.json(FEEDERS, &[]).await?;

    let mut units = Vec::new();
    for (((name, share), (feeders, bytes)), target) in families.into_iter().zip(targets) {
        let constants = feeders[0]
            .mapped
            .as_ref()
            .filter(|_| share.is_some())
            .map(|mapped| mapped.constants.clone())
            .unwrap_or_default();
        let plan = comparable(&feeders, &stored.tables, target).map(|target| {
            let ids: BTreeSet<TableId> = feeders.iter().map(Table::linked_id).collect();
            let is_apart = |other: &Feeder| {
                constants.iter().any(|(name, value)| other.constants.get(name).is_some_and(|own| own != value))
            };
            let mut others = fed
                .get(&target.table.id)
                .into_iter()
                .flatten()
                .filter(|other| other.link != id || !ids.contains(&other.id));
            let is_open =
                if feeders[0].mode() == Mode::Merge { share.is_none() } else { link.copy == CopyRule::Append };
            let (is_mixed, comparison) =
                (is_open || !others.all(is_apart), comparison(&feeders, &target, &domains, seed, *portable));
            Plan { target, comparison, share: share.unwrap_or("true".into()), is_mixed }
        });
        let which = quote::join(
            constants.iter().map(|(name, value)| format!(" {}={}", quote::shown(name), quote::one_line(value))),
            "",
        );
        units.push(Unit { name: format!("{name}{which}"), feeders, bytes, plan });
    }
    Ok(units)
}

fn comparable(
    feeders: &[Table],
    stored: &BTreeMap<TableId, StoredTable>,
    target: Option<Arc<Target>>,
) -> Result<Arc<Target>, (Verdict, &'static str)> {
    let target = target.ok_or((Verdict::Unknown, "it is missing on the target"));
    for table in feeders {
        let own = stored.get(&table.linked_id()).filter(|own| own.snapshot.is_some() && !own.behind);
        let lacks = |column: &Column| {
            !column.generated() && target.as_ref().is_ok_and(|target| target.table.column(&column.name).is_none())
        };
        return Err(match own {
            _ if table.mode() == Mode::History => (Verdict::Skipped, "it is a history"),
            _ if table.mapped.as_ref().is_some_and(|mapped| mapped.routine.is_some()) => {
                (Verdict::Skipped, "a routine edits its rows")
            }
            None if target.is_ok() => (Verdict::Unknown, "it is still to be copied"),
            Some(own) if !own.source.has_columns_of(table) => {
                (Verdict::Unknown, "a change of its columns is still to be imported")
            }
            _ if table.columns.iter().any(lacks) => (Verdict::Unknown, "it lacks a column on the target"),
            _ => continue,
        });
    }
    target
}

/// Compares the columns that every feeder has, and that the target does not generate.
fn comparison(
    feeders: &[Table],
    target: &Target,
    domains: &BTreeMap<u32, (u32, i32)>,
    seed: i64,
    portable: bool,
) -> Comparison {
    let mapped = feeders[0].mapped.as_ref();
    let is_constant = |name: &String| {
        feeders.iter().filter_map(|table| table.mapped.as_ref()).any(|mapped| mapped.constants.contains_key(name))
    };
    let owns: Vec<&Column> = target
        .table
        .columns
        .iter()
        .filter(|own| !own.generated() && feeders.iter().all(|table| table.column(&own.name).is_some()))
        .collect();
    let place = |name: &String| owns.iter().position(|own| own.name == *name);
    let unique = || {
        target.keys().find_map(|key| key.into_iter().map(|name| place(name).filter(|at| owns[*at].not_null)).collect())
    };
    let given =
        mapped.filter(|mapped| !mapped.key.is_empty()).and_then(|mapped| mapped.key.iter().map(place).collect());
    let key: Vec<usize> = given.or_else(unique).unwrap_or_default();

    let compared = |(at, own): (usize, &&Column)| {
        let is_same = |table: &Table| table.column(&own.name).is_some_and(|sent| sent.declared == own.declared);
        let (type_id, modifier) = domains.get(&own.type_id).copied().unwrap_or((own.type_id, own.modifier));
        let converted = is_constant(&own.name) || !feeders.iter().all(is_same);
        Compared {
            name: own.name.clone(),
            cast: converted.then_some(if type_id < BUILT_IN { (type_id, modifier) } else { (TEXT, -1) }),
            // A constant that tells no rows apart may have had another value when a row was last written.
            hashed: !is_constant(&own.name) || key.contains(&at),
        }
    };
    let columns: Vec<Compared> = owns.iter().enumerate().map(compared).collect();
    let narrowing =
        key.iter().copied().find(|at| columns[*at].cast.is_none() && COMPARABLE.contains(&owns[*at].type_id));
    Comparison { columns, key, narrowing, seed, portable }
}
