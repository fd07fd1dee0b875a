//! Everything that a link needs of its target, found at once and without changing anything.

use std::collections::{BTreeMap, BTreeSet};

use std::path::Path;

use serde::Deserialize;
use syncline_common::change::Name;
use syncline_common::definition::rule::Mode;
use syncline_common::definition::{CopyRule, Place};
use syncline_common::fault::Unmet;
use syncline_common::pg::catalog::{self, Facts, Filled, Table};
use syncline_common::pg::{Client, Sql, quote, to_json};
use syncline_common::supply::Offer;
use syncline_common::{Result, Side};

use super::emptying::can_tell_apart;
use super::rules;
use super::stored::{Stored, UNTIL_TOLD, is_loading};
use super::table::Target;

/// Tables per statement, well within the server's table of locks.
const TABLES_AT_ONCE: usize = 200;

#[derive(Default)]
pub struct Findings {
    pub unmet: Vec<Unmet>,
    pub notes: Vec<String>,
    /// Whether tables or sequences are to be created.
    pub missing: bool,
}

#[derive(Deserialize)]
struct Rights {
    kind: Option<char>,
    schema_usable: bool,
    schema_exists: bool,
    may_create: bool,
    may_write: bool,
    unlogged: bool,
    bypasses: bool,
    filtered: bool,
}

/// `link` is the link's id, if it has one yet. With no offer, only the server and the role are checked.
pub async fn check(
    client: &mut Client,
    offer: Option<&Offer>,
    rule: CopyRule,
    link: &str,
    routines: Option<&Path>,
) -> Result<Findings> {
    let facts = catalog::facts(client).await?;
    let mut unmet = facts.unmet(Side::Target);
    if facts.major < syncline_common::pg::OLDEST_MAJOR {
        return Ok(Findings { unmet, ..Findings::default() });
    }
    if !client.json::<bool>("SELECT has_parameter_privilege('session_replication_role', 'SET')::text", &[]).await? {
        let role = quote::name(&facts.role);
        let problem =
            format!("role {role} may not set session_replication_role, which keeps triggers from firing twice");
        unmet.push(Unmet::with_sql(
            Side::Target,
            problem,
            format!("GRANT SET ON PARAMETER session_replication_role TO {role};"),
        ));
    }
    let Some(offer) = offer else { return Ok(Findings { unmet, ..Findings::default() }) };
    if offer.instance == facts.instance {
        unmet.push(Unmet::with_advice(Side::Target, "it is the same database as the source", "Name another database."));
        return Ok(Findings { unmet, ..Findings::default() });
    }
    let has_state = facts.may_keep_state
        && client.value("SELECT to_regclass('syncline.target_tables')::text", &[]).await?.is_some();
    let lease = syncline_common::pg::lease::Lease { side: Side::Target, link: link.into(), epoch: 0 };
    let stored = if has_state { Stored::load(client, &lease).await? } else { Stored::default() };
    let wanted: Vec<&Table> = offer
        .tables
        .iter()
        .filter(|table| {
            stored
                .tables
                .get(&table.linked_id())
                .is_none_or(|own| own.snapshot.is_none() && own.due != Some(UNTIL_TOLD))
        })
        .collect();
    let names: Vec<&Name> = wanted.iter().map(|table| &table.name).chain(&offer.sequences).collect();
    let mut rights: Vec<Rights> = client.json(include_str!("rights.sql"), &[&to_json(&names)]).await?;
    for (table, rights) in wanted.iter().zip(&mut rights).filter(|(_, rights)| rights.kind.is_none()) {
        rights.filtered = table.forces_row_security && !rights.bypasses;
    }
    let mut fixes: BTreeSet<_> = unmet.iter().map(|known| known.sql.clone()).collect();
    for lack in names.iter().zip(&rights).flat_map(|(name, rights)| lacking(name, rights, &facts)) {
        if fixes.insert(lack.sql.clone()) {
            unmet.push(lack);
        }
    }

    let targets = Target::load(client, &names[..wanted.len()], Vec::new()).await?;
    let (mut must_be_empty, filled) = (Vec::new(), stored.filled(&offer.tables));
    for ((source, target), rights) in wanted.iter().zip(&targets).zip(&rights) {
        let misfits = match target {
            Some(target) => target.misfits(source, |column| offer.major >= 18 && column.filled == Filled::Stored),
            None => rights.kind.map(|_| "it is not a table".into()).into_iter().collect(),
        };
        if !misfits.is_empty() {
            let problem = format!("{} does not fit the source's table: {}", source.name, misfits.join("; "));
            unmet.push(Unmet {
                place: place(source),
                ..Unmet::with_advice(Side::Target, problem, "Alter it, or drop it to have it created.")
            });
        }
        let again = is_loading(&stored.tables, source) && target.is_some();
        let keeps_rows = if source.mode() == Mode::Merge { !can_tell_apart(source) } else { rule == CopyRule::Append };
        if again && keeps_rows && source.mode() != Mode::History {
            let problem =
                format!("table {} must be copied again, and its rows cannot be told from other sources'", source.name);
            unmet.push(Unmet {
                place: place(source),
                ..Unmet::with_advice(Side::Target, problem, "Drop it on the target, so that each source copies it afresh, or map it to another table. A merge table with a constant avoids this.")
            });
        }
        let ours = again
            || stored.tables.get(&source.linked_id()).is_some_and(|own| own.created)
            || source.mode() != Mode::Mirror
            || filled.contains(&source.name);
        if rule == CopyRule::Empty && !ours && rights.may_write && rights.schema_usable && !rights.filtered {
            must_be_empty.extend(target.as_ref().map(|target| &target.table));
        }
    }
    unmet.extend(holding_rows(client, &must_be_empty).await?);
    if has_state && rule != CopyRule::Append {
        let mirrors: Vec<&Table> = wanted.iter().copied().filter(|table| table.mode() == Mode::Mirror).collect();
        unmet.extend(claimed(client, link, &mirrors).await?);
    }
    let mapped: Vec<&Table> = offer.tables.iter().filter(|table| table.mapped.is_some()).collect();
    let existing =
        Target::load(client, &mapped.iter().map(|table| &table.name).collect::<Vec<_>>(), Vec::new()).await?;
    for (source, target) in mapped.into_iter().zip(existing) {
        unmet.extend(rules::unmet(client, source, &offer.types, target.as_deref(), routines).await?);
    }
    unmet.dedup();
    let notes =
        wanted.iter().zip(&targets).filter_map(|(source, target)| retyped(source, &target.as_ref()?.table)).collect();
    Ok(Findings { unmet, notes, missing: rights.iter().any(|rights| rights.kind.is_none()) })
}

fn place(source: &Table) -> Option<Place> {
    source.mapped.as_ref().map(|mapped| Place::new(mapped.rule, "to"))
}

fn retyped(source: &Table, target: &Table) -> Option<String> {
    let is_constant = |name: &String| source.mapped.as_ref().is_some_and(|mapped| mapped.constants.contains_key(name));
    let differing = source.columns.iter().filter(|column| !is_constant(&column.name)).filter_map(|column| {
        let own = target.column(&column.name).filter(|own| own.declared != column.declared)?;
        Some(format!("{} from {} to {}", quote::shown(&column.name), column.declared, own.declared))
    });
    let list = quote::one_line(&quote::join(differing, ", "));
    (!list.is_empty()).then(|| format!("table {} converts {list}; a narrower type may round values", source.name))
}

fn lacking(name: &Name, rights: &Rights, facts: &Facts) -> Vec<Unmet> {
    let (role, schema, mut unmet) = (quote::name(&facts.role), quote::name(&name.schema), Vec::new());
    let grant = |what: String, sql: String| Unmet::with_sql(Side::Target, format!("role {role} may not {what}"), sql);
    if !rights.schema_usable {
        unmet.push(grant(format!("use schema {schema}"), format!("GRANT USAGE ON SCHEMA {schema} TO {role};")));
    }
    match rights.kind {
        None if !rights.may_create && !rights.schema_exists => unmet.push(facts.needs_create(Side::Target)),
        None if !rights.may_create => {
            unmet.push(grant(
                format!("create tables in schema {schema}"),
                format!("GRANT CREATE ON SCHEMA {schema} TO {role};"),
            ));
        }
        Some(kind) if !rights.may_write => {
            let what = if kind == 'S' { "SELECT, UPDATE" } else { "SELECT, INSERT, UPDATE, DELETE, TRUNCATE" };
            unmet.push(grant(format!("write to {name}"), format!("GRANT {what} ON {} TO {role};", name.sql())));
        }
        _ => {}
    }
    if rights.filtered {
        unmet.push(grant(format!("pass the row security of {name}"), format!("ALTER ROLE {role} BYPASSRLS;")));
    }
    if rights.unlogged {
        let problem = format!("table {name} is unlogged, so a crash would take its rows but not the link's position");
        unmet.push(Unmet::with_sql(Side::Target, problem, format!("ALTER TABLE {} SET LOGGED;", name.sql())));
    }
    unmet
}

async fn holding_rows(client: &mut Client, tables: &[&Table]) -> Result<Vec<Unmet>> {
    let mut unmet = Vec::new();
    for tables in tables.chunks(TABLES_AT_ONCE) {
        let probes = quote::join(tables.iter().map(|table| format!("EXISTS (SELECT FROM {})", table.only())), ",");
        let holds: Vec<bool> = client.json(&format!("SELECT to_json(ARRAY[{probes}])::text"), &[]).await?;
        unmet.extend(tables.iter().zip(holds).filter(|(_, holds)| *holds).map(|(table, _)| {
            let advice = "Empty it, or set `copy` to \"replace\", \"append\" or \"none\" in a definition file.";
            Unmet::with_advice(Side::Target, format!("table {} already holds rows", table.name), advice)
        }));
    }
    Ok(unmet)
}

/// Two links from one source into one table would apply every change twice.
async fn claimed(client: &mut Client, link: &str, wanted: &[&Table]) -> Result<Vec<Unmet>> {
    let sql = "SELECT coalesce(json_agg(json_build_array(source -> 'name', link)), '[]')::text
               FROM syncline.target_tables WHERE link <> $1";
    let claims: BTreeMap<Name, String> = client.json::<Vec<_>>(sql, &[link]).await?.into_iter().collect();
    let by_link: BTreeMap<&String, &Name> =
        wanted.iter().filter_map(|table| Some((claims.get(&table.name)?, &table.name))).collect();
    let unmet = |(other, name): (&String, &Name)| {
        let advice = format!(
            "If both are to feed it, give it mode = \"merge\" in each.\n\
             If that link is this one under another data folder, run it from there, or drop it there. If that folder is gone, run\n\
             DELETE FROM syncline.target_links WHERE link = {};\nhere, and drop slot and publication syncline_{other} on its source.",
            quote::literal(other)
        );
        Unmet::with_advice(Side::Target, format!("table {name} is fed by another link, {other}"), advice)
    };
    Ok(by_link.into_iter().map(unmet).collect())
}
