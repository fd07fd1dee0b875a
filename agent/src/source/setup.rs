//! What a link makes on its source, and how it is undone.
//!
//! The order keeps the source's applications working at every step: a table has a usable replica identity before
//! it is published, and has left the publication before it gets its old identity back.

use syncline_common::control::Lifting;
use syncline_common::host::Context;
use syncline_common::pg::{Client, Sql, catalog, quote};
use syncline_common::{Fault, Result};

use super::fence;
use super::fork::TIMELINE;
use super::inventory::{Inventory, Relation, with_identity_tests};
use super::slot;

/// A request for a strong lock makes the application's statements queue behind it, so it waits only briefly.
pub const BRIEF: &str = "300ms";
/// Tables per transaction, well within the server's table of locks.
const TABLES_AT_ONCE: usize = 200;
/// The functions run in users' sessions too, and must render the catalog the same way in all.
const PINNED: &str = "SET search_path = pg_catalog, pg_temp SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres SET TimeZone = 'UTC'
    SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C' SET standard_conforming_strings = on SET quote_all_identifiers = off
    SET client_min_messages = error SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off SET max_parallel_workers_per_gather = 0";

/// Statements that take a lock which holds up no writer. Outlasting `deadlock_timeout` makes autovacuum give way.
pub fn past_autovacuum(table: &str) -> String {
    format!(
        "SET LOCAL lock_timeout = '3s'; LOCK ONLY {table} IN SHARE UPDATE EXCLUSIVE MODE; SET LOCAL lock_timeout = '{BRIEF}';"
    )
}

fn filled_in(sql: &str) -> String {
    let describe = catalog::design_query().replace("c.oid = ANY ($1::oid[])", "c.oid = table_id");
    with_identity_tests(sql)
        .replace("{pinned}", PINNED)
        .replace("{sequence_options}", catalog::SEQUENCE_OPTIONS)
        .replace("{describe}", &describe)
}

const REMOVAL: &str =
    "DROP FUNCTION IF EXISTS syncline.guard CASCADE; DROP FUNCTION IF EXISTS syncline.attend, syncline.attend_objects;
    DROP FUNCTION syncline.mend_identity, syncline.event, syncline.tell, syncline.matches, syncline.is_published, syncline.signature,
        syncline.lineage, syncline.notice, syncline.forget_objects, syncline.forget_tables;
    DROP VIEW syncline.objects CASCADE;
    DROP TABLE syncline.events, syncline.identities, syncline.source_mappings, syncline.rewrites, syncline.source_objects, syncline.source_tables, syncline.source_links";

/// Creates the link's row and its publication, unless they exist. `client` must be a session of its own.
pub async fn enrol(client: &mut Client, context: &Context) -> Result<()> {
    let (facts, publication) = (catalog::facts(client).await?, slot::name(&context.assignment()));
    if client
        .value("SELECT pubname::text FROM pg_publication WHERE pubname = $1::name", &[&publication])
        .await?
        .is_some()
    {
        return Ok(());
    } else if context.assignment().source_must_know() {
        return Err(Fault::PublicationLost(publication));
    }
    client.run("BEGIN").await?;
    let definitions = [include_str!("schema.sql"), include_str!("objects.sql"), include_str!("notices.sql")];
    context.lease().enrol(client, &filled_in(&definitions.concat())).await?;
    let (id, name) = (quote::literal(&context.assignment().id), quote::literal(&context.assignment().name));
    client
        .run(&format!("UPDATE syncline.source_links SET name = {name}, timeline = {TIMELINE} WHERE link = {id}"))
        .await?;
    // The guard runs as its owner and uses the schema's tables, so no lesser role may own those.
    let owner = "SELECT (rolsuper AND to_regproc('syncline.guard') IS NULL)::text FROM pg_namespace JOIN pg_roles r ON r.oid = nspowner WHERE nspname = 'syncline'";
    if facts.superuser && client.json(owner, &[]).await? {
        client.run(&filled_in(include_str!("guard.sql"))).await?;
    }
    let options = if facts.major >= 18 { "WITH (publish_generated_columns = stored)" } else { "" };
    client.run(&format!("CREATE PUBLICATION {publication} FOR TABLE syncline.events {options}; COMMIT")).await
}

pub async fn mend_identity(client: &mut Client, table: &Relation) -> Result<()> {
    client.run(&past_autovacuum(&table.name.sql())).await.map_err(|fault| while_altering(fault, table))?;
    let sql =
        format!("SELECT syncline.mend_identity({}) WHERE set_config('lock_timeout', '{BRIEF}', true) <> ''", table.id);
    if let Some(identity) = client.value(&sql, &[]).await.map_err(|fault| while_altering(fault, table))? {
        tracing::info!(table = %table.name, "set REPLICA IDENTITY {identity}, to suit the table's keys");
    }
    Ok(())
}

fn while_altering(fault: Fault, table: &Relation) -> Fault {
    match fault {
        Fault::Database { side, code, message } => Fault::Database {
            side,
            code,
            message: format!("{message}, while setting the replica identity of {}", table.name),
        },
        other => other,
    }
}

/// Adds the linked tables that the publication lacks.
pub async fn publish(client: &mut Client, inventory: &Inventory, publication: &str) -> Result<()> {
    for table in inventory.tables().filter(|table| !table.identified).collect::<Vec<_>>() {
        mend_identity(client, table).await?;
    }
    let missing: Vec<_> = inventory.tables().filter(|table| !table.published).map(|table| table.name.sql()).collect();
    for names in missing.chunks(TABLES_AT_ONCE) {
        // This lock does not hold up writers, and outlasting `deadlock_timeout` makes autovacuum give way.
        let add = format!("ALTER PUBLICATION {publication} ADD TABLE ONLY {}", names.join(", ONLY "));
        client.run(&format!("SET LOCAL lock_timeout = '3s'; {add}")).await?;
    }
    Ok(())
}

/// Leaves the source as the link found it. Does no harm if it is interrupted and run again.
pub async fn undo(context: &Context, lifting: Lifting) -> Result<()> {
    let (mut client, lease, name) =
        (context.server()?.client().await?, context.lease(), slot::name(&context.assignment()));
    let enrolled = lease.take(&mut client).await?;
    let drop_slot =
        "SELECT pg_drop_replication_slot(slot_name)::text FROM pg_replication_slots WHERE slot_name = $1::name";
    client.value(drop_slot, &[&name]).await?;
    match lifting {
        Lifting::Seal => drop(fence::unseal(&mut client, &lease).await?),
        Lifting::All if fence::lift(&mut client, &lease).await? => lease.drop_empty_schema(&mut client).await?,
        Lifting::All | Lifting::Nothing => {}
    }
    if !enrolled {
        return Ok(());
    }
    client.run(&format!("DROP PUBLICATION IF EXISTS {name}")).await?;
    for table in ["source_tables", "rewrites", "source_objects", "source_mappings"] {
        client.run(&format!("DELETE FROM syncline.{table} WHERE link = {}", quote::literal(&lease.link))).await?;
    }
    for (table, statements) in client.json::<Vec<(Option<String>, String)>>(include_str!("restorable.sql"), &[]).await?
    {
        client.run(&(table.as_deref().map_or(String::new(), past_autovacuum) + &statements)).await?;
    }
    client.run("BEGIN").await?;
    lease.withdraw(&mut client, REMOVAL).await?;
    client.run("COMMIT").await
}
