//! Everything that a link needs of its source, found at once and without changing anything.

use std::collections::BTreeMap;

use serde::Deserialize;
use syncline_common::control::slot_name;
use syncline_common::definition::{Link, Place};
use syncline_common::fault::Unmet;
use syncline_common::pg::catalog::{self, Facts};
use syncline_common::pg::{Client, Sql, quote};
use syncline_common::supply::Offer;
use syncline_common::{Fault, Result, Side};

use super::inventory::{Inventory, Relation, some_names};

const RESTART: &str = "Then restart the server.";

pub struct Findings {
    pub unmet: Vec<Unmet>,
    /// What the operator should know, though it stops nothing.
    pub notes: Vec<String>,
    pub offer: Offer,
}

impl Findings {
    pub(crate) fn into_offer(self) -> Result<Offer> {
        if self.unmet.is_empty() { Ok(self.offer) } else { Err(Fault::Unmet(self.unmet)) }
    }
}

#[derive(Deserialize)]
struct Settings {
    wal_level: String,
    max_slots: i64,
    free_slots: i64,
    has_slot: bool,
    max_senders: i64,
    free_senders: i64,
    replicates: bool,
    may_publish: bool,
    any_standby_is_synchronous: bool,
    publishes_all: Option<String>,
    large_objects: bool,
    keeps_any_log: bool,
    has_trigger: bool,
    standbys_may_lag: bool,
}

/// `id` is the link's, if it has one yet.
pub async fn check(client: &mut Client, link: &Link, id: &str, grouped: bool) -> Result<Findings> {
    let name = slot_name(id);
    let facts = catalog::facts(client).await?;
    let settings: Settings = client.json(include_str!("settings.sql"), &[&name]).await?;
    let inventory = Inventory::take(client, link, id).await?;
    let mut unmet = facts.unmet(Side::Source);
    unmet.extend(server_unmet(&settings, &facts, grouped));
    unmet.extend(relations_unmet(&inventory, &facts));
    for pattern in link.tables.iter().flatten() {
        if !settings.has_slot && !inventory.relations.iter().any(|relation| pattern.matches(&relation.name)) {
            let advice = "Correct it. Names are folded to lower case unless they are in double quotes.";
            unmet.push(Unmet::with_advice(Side::Source, format!("nothing matches {pattern} in `tables`"), advice));
        }
    }
    for (number, rule) in link.rules.iter().enumerate() {
        let matches =
            |relation: &Relation| relation.covered && "rp".contains(relation.kind) && rule.from.matches(&relation.name);
        let is_bound =
            |table: &Relation| inventory.bindings.of(table.id).iter().any(|binding| binding.mapped.rule == number);
        if !inventory.relations.iter().any(matches) && !inventory.tables().any(is_bound) {
            let problem = format!(
                "no linked table matches {}; names are folded to lower case unless they are in double quotes",
                rule.from
            );
            unmet.push(Unmet::in_rule(Side::Source, number, "from", problem));
        }
    }
    unmet.extend(inventory.bindings.misfits.values().cloned());
    for table in inventory.tables().collect::<Vec<_>>() {
        unmet.extend(inventory.bindings.probe(client, table.id, &table.name).await?);
    }
    let notes = notes(&Settings { has_trigger: settings.has_trigger || facts.superuser, ..settings }, &inventory, link);
    Ok(Findings { unmet, notes, offer: inventory.offer(client, facts).await? })
}

fn server_unmet(settings: &Settings, facts: &Facts, grouped: bool) -> Vec<Unmet> {
    let (role, mut unmet) = (quote::name(&facts.role), Vec::new());
    let mut set = |problem: String, setting: String| {
        unmet.push(Unmet::with_sql(Side::Source, problem, format!("ALTER SYSTEM SET {setting};")).then(RESTART));
    };
    if settings.wal_level != "logical" {
        set(format!("wal_level is {}, and must be logical", settings.wal_level), "wal_level = logical".into());
    }
    // A group's member streams from a copy of its slot, while a second sender moves the slot on.
    let for_copy = i64::from(grouped && !settings.has_slot);
    if settings.free_slots < 1 + for_copy {
        let problem = if settings.free_slots < 1 {
            "no replication slot is free"
        } else {
            "a member of a group needs two free replication slots"
        };
        set(problem.into(), format!("max_replication_slots = {}", settings.max_slots + 10));
    }
    // One sender streams while another holds the first copy's snapshot.
    let senders = for_copy + if settings.has_slot { 1 } else { 2 };
    if settings.free_senders < senders {
        set(
            format!("fewer than {senders} WAL senders are free"),
            format!("max_wal_senders = {}", settings.max_senders + 10),
        );
    }
    if !settings.replicates {
        let problem = format!("role {role} lacks the REPLICATION attribute");
        unmet.push(Unmet::with_sql(Side::Source, problem, format!("ALTER ROLE {role} REPLICATION;")));
    }
    if !settings.may_publish && facts.has_schema {
        unmet.push(facts.needs_create(Side::Source));
    }
    if settings.any_standby_is_synchronous {
        let problem = "synchronous_standby_names holds a *, so the source's commits could wait for Syncline";
        unmet.push(Unmet::with_advice(Side::Source, problem, "List the standbys by name."));
    }
    unmet
}

fn relations_unmet(inventory: &Inventory, facts: &Facts) -> Vec<Unmet> {
    let (role, mut unmet) = (quote::name(&facts.role), Vec::new());
    let (mut by_owner, mut by_schema) = (BTreeMap::<_, Vec<&Relation>>::new(), BTreeMap::<_, Vec<&Relation>>::new());
    for relation in inventory.relations.iter().filter(|relation| relation.linked_table() || relation.linked_sequence())
    {
        if !relation.reachable {
            by_schema.entry(&relation.name.schema).or_default().push(relation);
        }
        if !relation.owned && (relation.linked_table() || !relation.readable) {
            by_owner.entry(&relation.owner).or_default().push(relation);
        } else if !relation.readable {
            let problem = format!("role {role} may not read {}", relation.name);
            unmet.push(Unmet::with_sql(
                Side::Source,
                problem,
                format!("GRANT SELECT ON {} TO {role};", relation.name.sql()),
            ));
        }
    }
    for (owner, relations) in by_owner {
        let (owner, names) = (quote::name(owner), some_names(&relations));
        let problem = format!("role {role} needs the rights of {owner} to publish and read {names}");
        unmet.push(Unmet::with_sql(Side::Source, problem, format!("GRANT {owner} TO {role};")));
    }
    for schema in by_schema.keys().map(|schema| quote::name(schema)) {
        let problem = format!("role {role} may not use schema {schema}");
        unmet.push(Unmet::with_sql(Side::Source, problem, format!("GRANT USAGE ON SCHEMA {schema} TO {role};")));
    }
    let filtered: Vec<_> =
        inventory.tables().filter(|table| table.filtered && (table.owned || table.forces_row_security)).collect();
    if !filtered.is_empty() {
        let problem = format!("row security would hide rows of {} from role {role}", some_names(&filtered));
        unmet.push(Unmet::with_sql(Side::Source, problem, format!("ALTER ROLE {role} BYPASSRLS;")));
    }
    for table in
        inventory.tables().filter(|table| table.full || !table.identified || inventory.bindings.needs_full(table.id))
    {
        if let Some(column) = &table.virtual_column {
            let problem = format!(
                "table {} needs REPLICA IDENTITY FULL, under which its virtual column {} would make updates fail",
                table.name,
                quote::shown(column)
            );
            let advice = "Give it a primary key and REPLICA IDENTITY DEFAULT, or put it in `exclude`.";
            let place = inventory
                .bindings
                .of(table.id)
                .iter()
                .find(|binding| binding.needs_full)
                .map(|binding| Place::new(binding.mapped.rule, "from"));
            unmet.push(Unmet { place, ..Unmet::with_advice(Side::Source, problem, advice) });
        }
    }
    unmet
}

fn notes(settings: &Settings, inventory: &Inventory, link: &Link) -> Vec<String> {
    let mut notes = inventory.left_out(|_| true);
    let keyless: Vec<_> = inventory.tables().filter(|table| !table.identified).collect();
    if !keyless.is_empty() {
        notes.push(format!("tables with no usable key will get REPLICA IDENTITY FULL: {}", some_names(&keyless)));
    }
    let mapped: Vec<_> = inventory
        .tables()
        .filter(|table| table.identified && !table.full && inventory.bindings.needs_full(table.id))
        .collect();
    if !mapped.is_empty() {
        notes.push(format!(
            "tables whose mappings need old values will get REPLICA IDENTITY FULL: {}",
            some_names(&mapped)
        ));
    }
    let idle = link
        .exclude
        .iter()
        .filter(|pattern| !inventory.relations.iter().any(|relation| pattern.matches(&relation.name)));
    notes.extend(idle.map(|pattern| format!("nothing matches {pattern} in `exclude`")));
    if let Some(publication) = &settings.publishes_all {
        notes.push(format!(
            "publication {} is FOR ALL TABLES, so its subscribers must have the tables of the schema syncline too",
            quote::shown(publication)
        ));
    }
    notes.extend(settings.notes());
    notes
}

impl Settings {
    fn notes(&self) -> Vec<String> {
        let notes = [
            (self.large_objects, "large objects are not replicated"),
            (
                self.keeps_any_log,
                "max_slot_wal_keep_size is unlimited, so the source keeps its log for as long as the agent is down",
            ),
            (
                !self.has_trigger,
                "without a superuser's event trigger, most schema changes stop the link, and a table that loses its key is mended only at the next poll",
            ),
            (
                self.standbys_may_lag,
                "synchronized_standby_slots is empty, so the link can get ahead of a standby, and would stop if that were promoted",
            ),
        ];
        notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.into()).collect()
    }
}

/// What `status` says of the source's server.
pub async fn standing_notes(client: &mut Client, id: &str) -> Result<Vec<String>> {
    Ok(client.json::<Settings>(include_str!("settings.sql"), &[&slot_name(id)]).await?.notes())
}
