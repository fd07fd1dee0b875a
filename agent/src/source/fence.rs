//! Fencing the source's writers for a cutover.
//!
//! Armed: each writing statement first takes a shared lock, in a trigger. Making a table's trigger waits for whoever
//! has written to it without.
//! Closed: one session holds that lock alone. Every writer has then ended, and new ones wait. It gets there by way of
//! an outer lock, which a transaction that may hold row locks skips: one that is inside may be waiting for those.
//! Sealed: those that wait, and all later ones, get an error.
//!
//! Only the seal lasts. Whatever ends the conversation before it ends the session, so the writers go on, and the
//! agent's poll then takes the triggers away. Import runs as a replica, which fires none of them.

use std::sync::atomic::Ordering;
use std::time::Duration;

use syncline_common::backoff::Backoff;
use syncline_common::pg::lease::Lease;
use syncline_common::pg::{Client, Sql, quote};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result};
use tokio::time::Instant;

use super::inventory::Inventory;
use super::setup::{BRIEF, past_autovacuum};
use crate::Shared;

/// How long a transaction may keep the fence from being armed, or closed.
const PATIENCE: Duration = Duration::from_secs(30);

/// Changes with the schema that the stream has described, but not with a TRUNCATE.
const SCHEMA_DIGEST: &str = "SELECT md5(concat(
    (SELECT string_agg(md5((known - 'file' - 'toast')::text), '' ORDER BY id) FROM syncline.source_tables WHERE link = $1),
    (SELECT string_agg(md5(known::text), '' ORDER BY class, id) FROM syncline.source_objects WHERE link = $1)))";

/// Those of the tables in $1 and above them that lack trigger $2. A statement fires only the triggers of the table it names.
const UNARMED: &str = "WITH RECURSIVE above (id) AS (
        SELECT unnest($1::oid[]) UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = id)
    SELECT to_json(ARRAY(SELECT id::regclass::text FROM above
        WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = id AND tgname = $2::name)))::text";

/// Transactions that have made something in a schema, or altered a table, and that the fence does not hold.
const CHANGING_SCHEMA: &str = "WITH locks AS MATERIALIZED (TABLE pg_locks)
    SELECT coalesce('process ' || pid, 'a prepared transaction') FROM locks
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND granted AND CASE locktype
      WHEN 'object' THEN classid = 'pg_namespace'::regclass AND NOT pg_is_other_temp_schema(objid)
      WHEN 'relation' THEN mode = 'AccessExclusiveLock' AND (SELECT relpersistence = 'p' FROM pg_class WHERE oid = relation) END
    AND virtualtransaction NOT IN (SELECT virtualtransaction FROM locks WHERE locktype = 'advisory' AND NOT granted)
    AND virtualtransaction IN (SELECT virtualtransaction FROM locks WHERE locktype = 'transactionid') LIMIT 1";
const OLDEST_WRITERS: &str = "SELECT string_agg(what, ', ') FROM (
    SELECT format('process %s (role %s)', pid, usename), xact_start FROM pg_stat_activity
    WHERE datname = current_database() AND backend_xid IS NOT NULL
    UNION ALL SELECT format('prepared transaction %s', to_json(gid)), prepared FROM pg_prepared_xacts WHERE database = current_database()
    ORDER BY 2 LIMIT 3) AS open (what)";

/// The function and the sequence. It needs no quoting.
fn name(lease: &Lease) -> String {
    format!("syncline.fence_{}", lease.link)
}

fn trigger(lease: &Lease) -> String {
    format!("syncline_fence_{}", lease.link)
}

/// None if it is not armed. Otherwise what it was sealed with, if it is.
async fn state(client: &mut Client, lease: &Lease) -> Result<Option<Option<Position>>> {
    let sql = "SELECT json_build_array(pg_sequence_last_value(c.oid))::text
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = 'syncline' AND 'syncline.' || relname = $1";
    Ok(client.json::<Option<[Option<u64>; 1]>>(sql, &[&name(lease)]).await?.map(|[value]| value.map(Position)))
}

pub async fn sealed(client: &mut Client, lease: &Lease) -> Result<Option<Position>> {
    Ok(state(client, lease).await?.flatten())
}

/// Runs a statement that writers queue behind while it waits, so it waits briefly, and lets them run in between.
async fn between_writers(client: &mut Client, sql: &str) -> Result<()> {
    let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_secs(1)));
    loop {
        match client.run(&format!("SET LOCAL lock_timeout = '{BRIEF}'; {sql}")).await {
            Err(fault) if !matches!(fault.sqlstate(), Some("55P03" | "40P01")) => return Err(fault),
            Err(_) if began.elapsed() < PATIENCE => backoff.pause().await,
            Err(_) => break,
            Ok(()) => return Ok(()),
        }
    }
    let writers =
        client.value(OLDEST_WRITERS, &[]).await?.map_or(String::new(), |all| format!("; the oldest are {all}"));
    Err(Fault::Refused(format!("a transaction or a vacuum on the source does not end{writers}: end it, and try again")))
}

/// Such a transaction could commit rows that no trigger of the fence has seen.
async fn until_no_schema_change(client: &mut Client, patience: Duration) -> Result<()> {
    let (began, mut backoff) = (Instant::now(), Backoff::up_to(Duration::from_millis(50)));
    while let Some(who) = client.value(CHANGING_SCHEMA, &[]).await? {
        if began.elapsed() > patience {
            return Err(Fault::Refused(format!("{who} is changing the source's schema: let it end, and try again")));
        }
        backoff.pause().await;
    }
    Ok(())
}

async fn arm(shared: &Shared, client: &mut Client) -> Result<()> {
    let (link, lease) = (shared.context.assignment(), shared.context.lease());
    let (fence, trigger) = (name(&lease), trigger(&lease));
    let [outer, inner] = lease.fence_keys();
    let definition = include_str!("fence.sql").replace("{fence}", &fence);
    client.run(&definition.replace("{outer}", &outer).replace("{inner}", &inner)).await?;
    let inventory = Inventory::take(client, &link.definition, &link.id).await?;
    let ids = quote::ids(inventory.tables().map(|table| table.id));
    for table in client.json::<Vec<String>>(UNARMED, &[&ids, &trigger]).await? {
        // Under the trigger's own, weaker lock, a writer that has locked a row would queue behind this statement, which
        // waits for those who want that row.
        let create = format!(
            "LOCK ONLY {table} IN EXCLUSIVE MODE;
             CREATE TRIGGER {trigger} BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {table} FOR EACH STATEMENT EXECUTE FUNCTION {fence}()"
        );
        between_writers(client, &(past_autovacuum(&table) + &create)).await?;
    }
    Ok(())
}

pub async fn serve(shared: &Shared, limit: Duration, Stream { incoming, outgoing }: &mut Stream) -> Result<()> {
    let busy = |_| Fault::Refused("another cutover of the link is under way".into());
    let _turn = tokio::time::timeout(PATIENCE / 3, shared.fencing.lock()).await.map_err(busy)?;
    let (lease, mut client) = (shared.context.lease(), shared.context.server()?.client().await?);
    lease.join(&mut client).await?;
    client.run("SET synchronous_commit = off").await?;
    shared.may_be_fenced.store(true, Ordering::SeqCst);
    let schema = async |client: &mut Client| {
        shared.watcher().await.mark(shared).await?;
        client.value(SCHEMA_DIGEST, &[&lease.link]).await
    };
    until_no_schema_change(&mut client, PATIENCE).await?;
    let before = schema(&mut client).await?;
    arm(shared, &mut client).await?;
    outgoing.send(&()).await?;

    incoming.receive::<()>().await?;
    // The server ends the session by itself, should this node freeze.
    let patience_ms = limit.as_millis().clamp(1, 86_400_000);
    let [outer, inner] = lease.fence_keys();
    // The outer lock ends with the statements, also if the inner one cannot be had.
    let close = format!(
        "SELECT pg_advisory_xact_lock({outer}); SELECT pg_advisory_lock({inner}); SET idle_session_timeout = {patience_ms}"
    );
    between_writers(&mut client, &close).await?;
    let drained = async {
        outgoing.send(&()).await?;
        let position: Position = incoming.receive().await?;

        until_no_schema_change(&mut client, limit / 2).await?;
        Ok::<_, Fault>((position, schema(&mut client).await?))
    };
    let late = |_| Fault::Refused("the target did not catch up within --timeout: try again, or give it longer".into());
    let (position, now) = tokio::time::timeout(limit, drained).await.map_err(late)??;
    if now != before {
        return Err(Fault::Refused("the source's schema changed during the cutover: try again".into()));
    }
    client
        .run(&format!("SET LOCAL synchronous_commit = local; SELECT setval('{}', {})", name(&lease), position.0))
        .await?;
    drop(client);
    outgoing.send(&()).await
}

/// Lets the writers go on. Returns whether there is a fence.
pub async fn unseal(client: &mut Client, lease: &Lease) -> Result<bool> {
    let is_armed = state(client, lease).await?.is_some();
    if is_armed {
        client.run(&format!("SELECT setval('{}', 1, false)", name(lease))).await?;
    }
    Ok(is_armed)
}

/// As `unseal`, and removes the fence. It may be interrupted and run again.
pub async fn lift(client: &mut Client, lease: &Lease) -> Result<bool> {
    if !unseal(client, lease).await? {
        return Ok(false);
    }
    let (fence, trigger) = (name(lease), trigger(lease));

    let armed = "SELECT to_json(ARRAY(SELECT tgrelid::regclass::text FROM pg_trigger WHERE tgname = $1::name))::text";
    for table in client.json::<Vec<String>>(armed, &[&trigger]).await? {
        client.run(&format!("{} DROP TRIGGER IF EXISTS {trigger} ON {table}", past_autovacuum(&table))).await?;
    }
    client.run(&format!("DROP FUNCTION {fence}; DROP SEQUENCE {fence}")).await.map(|()| true)
}

/// Takes away what an interrupted cutover has left, unless that got as far as the seal.
pub async fn tidy(shared: &Shared, client: &mut Client) -> Result<()> {
    let (Ok(_turn), true) = (shared.fencing.try_lock(), shared.may_be_fenced.load(Ordering::SeqCst)) else {
        return Ok(());
    };
    let (lease, link) = (shared.context.lease(), shared.context.assignment());
    match sealed(client, &lease).await? {
        Some(_) => shared.note(
            "fence",
            vec![format!("the source is fenced: `syncline cutover {}` finishes the cutover", link.name)],
        ),
        None => drop(lift(client, &lease).await?),
    }
    shared.may_be_fenced.store(false, Ordering::SeqCst);
    Ok(())
}
