//! The agent's part in telling of schema changes: what no event trigger has told, and what the definition changes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::json;
use syncline_common::Result;
use syncline_common::change::Event;
use syncline_common::control::Assignment;
use syncline_common::definition::Pattern;
use syncline_common::mapped::TableId;
use syncline_common::pg::{Client, Sql, quote, to_json};

use super::inventory::{Inventory, Relation};
use super::{setup, slot};

/// Tables per transaction. A user's statement on one of them may have to wait for it.
const AT_ONCE: usize = 50;

/// What a table's rules make of it.
#[derive(PartialEq, Serialize, Deserialize)]
struct Targets {
    ids: Vec<TableId>,
    checksum: u32,
}

/// The tables on record. It must be read before the inventory that it is compared with, or a table that the event
/// trigger has recorded in between would seem to be gone.
pub struct Known(BTreeMap<u32, Option<Targets>>);

impl Known {
    pub async fn read(client: &mut Client, link: &Assignment) -> Result<Self> {
        let sql =
            "SELECT coalesce(json_object_agg(id, targets), '{}')::text FROM syncline.source_tables WHERE link = $1";
        client.json(sql, &[&link.id]).await.map(Self)
    }
}

/// Lets the event trigger know which new tables are the link's.
pub async fn set_scope(client: &mut Client, link: &Assignment) -> Result<()> {
    let (definition, everything) = (&link.definition, vec![["%"; 2].map(String::from)]);
    let like = |patterns: &Vec<Pattern>| patterns.iter().map(Pattern::like).collect::<Vec<_>>();
    let scope = json!({
        "whole": definition.tables.is_none(),
        "tables": definition.tables.as_ref().map_or(everything, like),
        "exclude": like(&definition.exclude),
        "rules": definition.rules.iter().map(|rule| rule.from.like()).collect::<Vec<_>>(),
    });
    let (scope, link) = (quote::literal(&scope.to_string()), quote::literal(&link.id));
    commit(
        client,
        &format!(
            "UPDATE syncline.source_links SET scope = {scope} WHERE link = {link} AND scope IS DISTINCT FROM {scope}"
        ),
    )
    .await
}

async fn commit(client: &mut Client, statements: &str) -> Result<()> {
    client.run(&format!("SET LOCAL synchronous_commit = local; {statements}")).await
}

/// Tells the worker how the source differs from what it was last told. If `quiet`, that is only recorded.
pub async fn compare(
    client: &mut Client,
    assignment: &Assignment,
    Known(known): Known,
    inventory: &Inventory,
    quiet: bool,
) -> Result<()> {
    let (link, publication) = (quote::literal(&assignment.id), slot::name(assignment));
    let unpublish = |table: &Relation| format!("ALTER PUBLICATION {publication} DROP TABLE ONLY {};", table.name.sql());
    let described = inventory.described(&assignment.definition, |id| known.contains_key(&id));

    // Those that are gone come first, since a new one may have taken a name of theirs.
    let staying: BTreeSet<u32> = described.iter().map(|table| table.id).collect();
    let (unlinked, dropped): (Vec<u32>, Vec<u32>) =
        known.keys().filter(|id| !staying.contains(id)).partition(|id| inventory.get(**id).is_some());
    let leaving: String =
        unlinked.iter().filter_map(|id| inventory.get(*id)).filter(|table| table.published).map(unpublish).collect();
    let forget =
        |ids: Vec<u32>, how: &str| format!("SELECT syncline.forget_tables({link}, '{}', '{how}');", quote::ids(ids));
    let objects = |views: bool| {
        format!(
            "SELECT syncline.notice_object({link}, object, NOT {quiet}) FROM (
                 SELECT own FROM syncline.objects own LEFT JOIN syncline.source_objects told ON (link, told.class, told.id) = ({link}, own.class, own.id)
                 WHERE own.signature IS DISTINCT FROM told.signature AND (kind LIKE '%view') = {views} ORDER BY own.id) AS changed (object)
             WHERE syncline.carries({link}, object);"
        )
    };
    let gone = |views: bool| format!("SELECT syncline.forget_objects({link}, NULL, {views});");
    commit(
        client,
        &[gone(true), leaving, forget(dropped, "missing"), forget(unlinked, "unlinked"), objects(false)].concat(),
    )
    .await?;

    for tables in described.chunks(AT_ONCE) {
        let (mut before, mut after) = (String::new(), String::new());
        for table in tables {
            let unsuited = if inventory.bindings.needs_full(table.id) {
                !table.full
            } else {
                table.has_primary_key || !table.identified
            };
            if table.published && table.virtual_column.is_none() && unsuited {
                setup::mend_identity(client, table).await?;
            } else if table.published && table.virtual_column.is_some() && (table.full || !table.identified) {
                // No identity can serve such a table, and the source's updates fail for as long as it is published.
                before += &unpublish(table);
            }
            let (bindings, this) = (inventory.bindings.of(table.id), format!("(link, id) = ({link}, {})", table.id));
            let now = (!bindings.is_empty()).then(|| Targets {
                ids: bindings.iter().map(|binding| binding.id_of(table.id)).collect(),
                checksum: crc32fast::hash(to_json(bindings).as_bytes()),
            });
            let told = known.get(&table.id);
            if told.unwrap_or(&None) == &now {
                continue;
            }
            let ids = |targets: &Option<Targets>| {
                targets.as_ref().map_or(vec![table.id.into()], |targets| targets.ids.clone())
            };
            before += &format!("UPDATE syncline.source_tables SET signature = NULL WHERE {this};");
            after += &format!(
                "UPDATE syncline.source_tables SET targets = {} WHERE {this};",
                quote::literal(&to_json(&now))
            );
            for table in told.map(ids).into_iter().flatten().filter(|id| !ids(&now).contains(id)) {
                after +=
                    &format!("SELECT syncline.tell({link}, {});", quote::literal(&to_json(&Event::Unlinked { table })));
            }
        }
        let ids = quote::ids(tables.iter().map(|table| table.id));
        commit(client, &format!("{before} SELECT syncline.notice({link}, id, 'found', {quiet}) FROM unnest('{ids}'::oid[]) AS id; {after}")).await?;
    }
    commit(client, &(gone(false) + &objects(true))).await
}
