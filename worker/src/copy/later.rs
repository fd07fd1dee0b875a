//! Copies after the first. The target's table is as the stream last described it, so it can be filled only from a
//! snapshot in which the source's is the same, and so are its types. Otherwise an event about it is on its way, and the copy waits for that.

use std::collections::BTreeSet;

use syncline_common::definition::rule::Mode;
use syncline_common::host::Context;
use syncline_common::pg::catalog::Table;
use syncline_common::pg::{Client, Sql};
use syncline_common::supply::Offer;
use syncline_common::{Fault, Result};

use crate::schema::{self, Editor, Manner, Remains};
use crate::target::check::check;
use crate::target::emptying;
use crate::target::stored::{self, Stored, StoredTable, UNTIL_TOLD};

/// The record of an offered table, if that can be copied now.
pub fn ready<'a>(stored: &'a Stored, offer: &Offer, offered: &Table) -> Option<&'a StoredTable> {
    let own = stored.tables.get(&offered.linked_id())?;
    let is_same = own.source.design.edition == offered.design.edition && own.source.has_columns_of(offered);
    (is_same && stored.object_edition >= offer.object_edition && own.is_due(stored.position?)).then_some(own)
}

/// Statements that put off the tables which are due, but not ready.
pub fn postponing(link: &str, stored: &Stored, offer: &Offer) -> String {
    let ready: BTreeSet<_> =
        offer.tables.iter().filter(|table| ready(stored, offer, table).is_some()).map(Table::linked_id).collect();
    let changed = stored.due().filter(|own| !ready.contains(&own.source.linked_id()));
    changed.map(|own| stored::put_table(link, &StoredTable { due: Some(UNTIL_TOLD), ..own.clone() })).collect()
}

/// Statements that make pending whatever would lose its rows with those of a table that is due.
fn with_families(link: &str, stored: &Stored) -> String {
    let emptied = stored.due().filter(|own| own.loading && own.source.mode() != Mode::History);
    let emptied: BTreeSet<_> = emptied.map(|own| emptying::family(&own.source)).collect();
    let copied =
        stored.tables.values().filter(|own| own.snapshot.is_some() && emptied.contains(&emptying::family(&own.source)));
    copied.map(|own| stored::put_table(link, &StoredTable::pending(&own.source, true))).collect()
}

/// Checks the target for the tables that are ready, and creates those that it lacks.
pub async fn prepare(context: &Context, client: &mut Client, stored: &Stored, offer: Offer) -> Result<Stored> {
    let (lease, manner) = (context.lease(), Manner::of(&context.assignment().definition));
    client.run(&with_families(&lease.link, stored)).await?;
    let stored = &Stored::load(client, &lease).await?;
    client.run(&postponing(&lease.link, stored, &offer)).await?;
    let wanted: Vec<&Table> =
        offer.tables.iter().filter_map(|table| Some(&ready(stored, &offer, table)?.source)).collect();
    let copied = offer
        .tables
        .iter()
        .filter_map(|table| stored.tables.get(&table.linked_id()).filter(|own| own.snapshot.is_some()));
    let tables = wanted.iter().copied().chain(copied.map(|own| &own.source)).cloned().collect();
    let offer = Offer { tables, sequences: Vec::new(), ..offer };
    let findings =
        check(client, Some(&offer), super::rule(context, stored), &lease.link, context.routines.as_deref()).await?;
    if !findings.unmet.is_empty() {
        return Err(Fault::Unmet(findings.unmet));
    }
    if findings.missing && manner.carries {
        for tables in wanted.chunks(super::TABLES_AT_ONCE) {
            client.run("BEGIN").await?;
            schema::create_missing(
                &mut Editor::new(client, &lease.link, &stored.tables, &manner, &mut Remains::default()),
                tables,
            )
            .await?;
            client.run("COMMIT").await?;
        }
    }
    Stored::load(client, &lease).await
}
