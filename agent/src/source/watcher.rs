//! What the log does not carry by itself. The watcher polls the catalog and the sequences, and writes what has
//! changed to the event table, from where it reaches the worker in order with the rows.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use syncline_common::backoff::Backoff;
use syncline_common::change::{Event, Name, SequenceValue};
use syncline_common::definition::import::Code;
use syncline_common::host::Context;
use syncline_common::pg::catalog::{self, Table};
use syncline_common::pg::{Client, Sql, quote, to_json};
use syncline_common::{Fault, Position, Result};

use super::inventory::Inventory;
use super::{setup, slot};
use crate::Shared;

/// Sequences per statement, well within the server's table of locks.
const SEQUENCES_AT_ONCE: usize = 200;

/// What the worker has been told of a table.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Known {
    tables: Vec<Table>,
    published: bool,
}

#[derive(Default)]
struct Seen {
    fingerprint: Option<String>,
    sequences: Vec<Name>,
    sent: HashMap<Name, SequenceValue>,
}

pub struct Watcher {
    context: Arc<Context>,
    client: Client,
    seen: tokio::sync::Mutex<Seen>,
}

impl Watcher {
    /// The session gives up on a lock long before `deadlock_timeout`. It reads many sequences in one statement, and
    /// must never make an application that is altering two of them the victim of a deadlock.
    pub async fn new(context: Arc<Context>, mut client: Client) -> Result<Self> {
        client.run("SET lock_timeout = '100ms'").await?;
        Ok(Self { context, client, seen: Default::default() })
    }

    /// The session that holds the lease. It is shared, so it takes no explicit transaction.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Sends what has changed in the catalog, and the sequences that have moved. May be cancelled.
    pub async fn look(&self, shared: &Shared) -> Result<()> {
        let (mut seen, mut client) = (self.seen.lock().await, self.client());
        let fingerprint = client.value(include_str!("fingerprint.sql"), &[]).await?;
        if fingerprint != seen.fingerprint {
            let inventory = self.bind(shared, &mut client).await?;
            shared.note("left out", inventory.left_out());
            self.compare(&inventory).await?;
            (seen.fingerprint, seen.sequences) = (fingerprint, inventory.sequences());
        }
        let mut moved = sequence_values(&mut client, &seen.sequences).await?;
        moved.retain(|value| seen.sent.get(&value.name) != Some(value));
        if !moved.is_empty() {
            client.run(&self.raise([Event::Sequences(moved.clone())])).await?;
            seen.sent.extend(moved.into_iter().map(|value| (value.name.clone(), value)));
        }
        Ok(())
    }

    /// Takes stock of the source, and puts in force what the link's rules make of it.
    pub async fn bind(&self, shared: &Shared, client: &mut Client) -> Result<Inventory> {
        let assignment = self.context.assignment();
        let inventory = Inventory::take(client, &assignment.definition, &assignment.id).await?;
        // Its rows would go on being sent as they were, with what the rule is there to leave out.
        let misfit = inventory
            .tables()
            .filter(|table| table.published)
            .find_map(|table| inventory.bindings.misfits.get(&table.id));
        if let Some(unmet) = misfit {
            return Err(Fault::Unmet(vec![unmet.clone()]));
        } else if inventory.bindings.have_changed() {
            let outcome = inventory.bindings.record(client, &assignment.id, &slot::name(&assignment)).await;
            shared.bound.fetch_add(1, Ordering::SeqCst);
            outcome?;
        }
        Ok(inventory)
    }

    /// Reads sequences, however long they stay locked.
    pub async fn read_sequences(&self, sequences: &[Name]) -> Result<Vec<SequenceValue>> {
        let mut backoff = Backoff::default();
        loop {
            match sequence_values(&mut self.client(), sequences).await {
                Err(fault) if fault.sqlstate() == Some("55P03") => backoff.pause().await,
                outcome => return outcome,
            }
        }
    }

    /// Returns a position that covers all that has committed, sequences and schema changes included.
    pub async fn mark(&self, shared: &Shared) -> Result<Position> {
        self.look(shared).await?;
        self.nudge(shared).await
    }

    /// Commits a marker. That flushes the log, and makes the stream pass the returned position at once.
    pub async fn nudge(&self, shared: &Shared) -> Result<Position> {
        let position = self.log_end().await?;
        self.client().run(&self.raise([Event::Marker])).await?;
        shared.marked.send_modify(|marked| *marked = position.max(*marked));
        Ok(position)
    }

    pub async fn log_end(&self) -> Result<Position> {
        self.client().json("SELECT to_json(pg_current_wal_insert_lsn())::text", &[]).await
    }

    /// Raises an event, unless this command has done so before.
    pub async fn raise_once(&self, code: Code, command: u64) -> Result<()> {
        let (link, event) =
            (quote::literal(&self.context.assignment().id), quote::literal(&to_json(&Event::Code(code))));
        let sql = format!(
            "SET LOCAL synchronous_commit = local;
             WITH fresh AS (UPDATE syncline.source_links SET commands = '{command}'::text || commands[:99]
                            WHERE link = {link} AND '{command}' <> ALL (commands) RETURNING link)
             INSERT INTO syncline.events (link, event) SELECT link, {event} FROM fresh; DELETE FROM syncline.events"
        );
        self.client().run(&sql).await
    }

    /// Statements that send events. They wait for the local disk, and for no standby.
    fn raise(&self, events: impl IntoIterator<Item = Event>) -> String {
        let link = quote::literal(&self.context.assignment().id);
        let insert = |event: Event| {
            format!("INSERT INTO syncline.events (link, event) VALUES ({link}, {});", quote::literal(&to_json(&event)))
        };
        let inserts: String = events.into_iter().map(insert).collect();
        format!("SET LOCAL synchronous_commit = local; {inserts} DELETE FROM syncline.events;")
    }

    async fn known(&self) -> Result<BTreeMap<u32, Known>> {
        let sql = "SELECT coalesce(json_object_agg(id, known), '{}')::text FROM syncline.source_tables WHERE link = $1";
        self.client().json(sql, &[&self.context.assignment().id]).await
    }

    fn store(&self, id: u32, known: Option<&Known>) -> String {
        let link = quote::literal(&self.context.assignment().id);
        let insert = known.map_or(String::new(), |known| {
            format!("INSERT INTO syncline.source_tables VALUES ({link}, {id}, {});", quote::literal(&to_json(known)))
        });
        format!("DELETE FROM syncline.source_tables WHERE link = {link} AND id = {id}; {insert}")
    }

    /// Publishes the linked tables, ahead of a snapshot that will describe them to the worker.
    pub async fn publish(&self, shared: &Shared, client: &mut Client) -> Result<()> {
        let (_seen, assignment) = (self.seen.lock().await, self.context.assignment());
        let publication = slot::name(&assignment);
        let inventory = self.bind(shared, client).await?;
        if !inventory.bindings.misfits.is_empty() {
            return Err(Fault::Unmet(inventory.bindings.misfits.into_values().collect()));
        }
        if assignment.established {
            // Publishing a table again would hide that it had been left out for a while.
            self.compare(&inventory).await?;
        }
        setup::publish(client, &inventory, &publication).await?;
        let known = self.known().await?;
        let tables = catalog::describe(client, inventory.tables().map(|table| table.id).collect::<Vec<_>>()).await?;
        let fresh = tables.into_iter().filter(|table| known.get(&table.id).is_none_or(|known| !known.published));
        let statements: String = fresh
            .map(|table| {
                self.store(table.id, Some(&Known { tables: inventory.bindings.describe(table), published: true }))
            })
            .collect();
        client.run(&statements).await
    }

    /// Tells the worker how the linked tables differ from what it was last told, in one transaction with the record.
    async fn compare(&self, inventory: &Inventory) -> Result<()> {
        let (mut client, mut known) = (self.client(), self.known().await?);
        let publication = slot::name(&self.context.assignment());
        let (mut events, mut statements) = (Vec::new(), String::new());
        for table in
            catalog::describe(&mut client, inventory.tables().map(|table| table.id).collect::<Vec<_>>()).await?
        {
            let Some(relation) = inventory.get(table.id) else { continue };
            if relation.published
                && if inventory.bindings.needs_full(table.id) {
                    !relation.full
                } else {
                    relation.has_primary_key || !relation.identified
                }
                && relation.virtual_column.is_none()
            {
                setup::mend_identity(&mut client, relation).await?;
            }
            // No identity can serve such a table, and the source's updates fail for as long as it is published.
            let unfit = relation.virtual_column.is_some() && (relation.full || !relation.identified);
            if relation.published && unfit {
                statements += &format!("ALTER PUBLICATION {publication} DROP TABLE ONLY {};", relation.name.sql());
            }
            let (id, published) = (table.id, relation.published && !unfit);
            let (before, now) = (known.remove(&id), Known { tables: inventory.bindings.describe(table), published });
            let earlier = before.as_ref().map_or(&[][..], |before| &before.tables);
            if before.as_ref().is_some_and(|before| before.published && !published) {
                events.extend(earlier.iter().map(|table| Event::Unpublished { table: table.linked_id() }));
            } else {
                let ended = earlier
                    .iter()
                    .map(Table::linked_id)
                    .filter(|id| now.tables.iter().all(|table| table.linked_id() != *id));
                events.extend(ended.map(|table| Event::Unlinked { table }));
                events.extend(
                    now.tables
                        .iter()
                        .filter(|table| !earlier.contains(table))
                        .map(|table| Event::Defined(table.clone().into())),
                );
            }
            if before.as_ref() != Some(&now) {
                statements += &self.store(id, Some(&now));
            }
        }
        for (id, Known { tables, .. }) in known {
            let relation = inventory.get(id);
            if let Some(relation) = relation.filter(|relation| relation.published) {
                statements += &format!("ALTER PUBLICATION {publication} DROP TABLE ONLY {};", relation.name.sql());
            }
            // Those that are gone come first, since a new table may have taken a name of theirs.
            let gone = |table| if relation.is_some() { Event::Unlinked { table } } else { Event::Dropped { table } };
            events.splice(..0, tables.iter().map(Table::linked_id).map(gone));
            statements += &self.store(id, None);
        }
        if statements.is_empty() {
            return Ok(());
        }
        client.run(&(statements + &self.raise(events))).await
    }
}

async fn sequence_values(client: &mut Client, sequences: &[Name]) -> Result<Vec<SequenceValue>> {
    let mut values = Vec::new();
    for names in sequences.chunks(SEQUENCES_AT_ONCE) {
        let read = |name: &Name| format!("(SELECT json_build_array(last_value, is_called) FROM {})", name.sql());
        let sql = format!("SELECT to_json(ARRAY[{}])::text", quote::join(names.iter().map(read), ","));
        let found: Vec<(i64, bool)> = client.json(&sql, &[]).await.map_err(|fault| match fault.sqlstate() {
            Some("42P01" | "3F000") => Fault::Restart("a sequence was dropped while it was being read".into()),
            _ => fault,
        })?;
        let value =
            |(name, (last_value, is_called)): (&Name, _)| SequenceValue { name: name.clone(), last_value, is_called };
        values.extend(names.iter().zip(found).map(value));
    }
    Ok(values)
}
