//! What the log does not carry by itself. The watcher polls the catalog and the sequences, and writes what has
//! changed to the event table, from where it reaches the worker in order with the rows.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use syncline_common::backoff::Backoff;
use syncline_common::change::{Event, Name, SequenceValue};
use syncline_common::definition::import::Code;
use syncline_common::host::Context;
use syncline_common::pg::{Client, Sql, catalog, quote, to_json};
use syncline_common::{Fault, Position, Result};

use super::inventory::Inventory;
use super::notices::{self, Known};
use super::{check, sequences, setup, slot};
use crate::Shared;

#[derive(Default)]
struct Seen {
    fingerprint: Option<String>,
    sequences: Vec<Name>,
    sent: HashMap<Name, SequenceValue>,
}

pub struct Watcher {
    context: Arc<Context>,
    client: Client,
    major: u32,
    seen: tokio::sync::Mutex<Seen>,
}

impl Watcher {
    /// The session gives up on a lock long before `deadlock_timeout`. It reads many sequences in one statement, and
    /// must never make an application that is altering two of them the victim of a deadlock.
    pub async fn new(context: Arc<Context>, mut client: Client) -> Result<Self> {
        client.run("SET lock_timeout = '100ms'").await?;
        Ok(Self { context, major: catalog::facts(&mut client).await?.major, client, seen: Default::default() })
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
            let (assignment, known) =
                (self.context.assignment(), Known::read(&mut client, &self.context.assignment()).await?);
            let inventory = self.bind(shared, &mut client).await?;
            notices::compare(&mut client, &assignment, known, &inventory, false).await?;
            // A name may now stand for another sequence.
            *seen = Seen { fingerprint, sequences: inventory.sequences(), sent: HashMap::new() };
            shared.note("left out", inventory.left_out(|_| true));
        }
        shared.note("server", check::standing_notes(&mut client, &self.context.assignment().id).await?);
        let mut moved = sequences::read(&mut client, self.major, &seen.sequences).await?;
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
        notices::set_scope(client, &assignment).await?;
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
            match sequences::read(&mut self.client(), self.major, sequences).await {
                Err(fault) if fault.sqlstate() == Some("55P03") => backoff.pause().await,
                outcome => return outcome,
            }
        }
    }

    /// Returns a position that covers all that has committed, sequences and schema changes included.
    pub async fn mark(&self, shared: &Shared) -> Result<Position> {
        let mut backoff = Backoff::default();
        // A statement that is under way may hold a lock, or drop what is being read.
        while let Err(fault) = self.look(shared).await {
            if !(matches!(fault, Fault::Database { .. } | Fault::Restart(_)) && fault.passes()) {
                return Err(fault);
            }
            backoff.pause().await;
        }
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

    /// Publishes the linked tables, ahead of a snapshot that will describe them to the worker.
    pub async fn publish(&self, shared: &Shared, client: &mut Client) -> Result<()> {
        let (_seen, assignment) = (self.seen.lock().await, self.context.assignment());
        let (known, quiet) =
            (Known::read(client, &assignment).await?, !*shared.extracting.borrow() && !assignment.established);
        let inventory = self.bind(shared, client).await?;
        if !inventory.bindings.misfits.is_empty() {
            return Err(Fault::Unmet(inventory.bindings.misfits.into_values().collect()));
        }
        if quiet {
            setup::publish(client, &inventory, &slot::name(&assignment)).await?;
            return notices::compare(client, &assignment, known, &inventory, true).await;
        }
        // Publishing a table again would hide that it had been left out for a while.
        notices::compare(client, &assignment, known, &inventory, false).await?;
        setup::publish(client, &inventory, &slot::name(&assignment)).await
    }
}
