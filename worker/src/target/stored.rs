//! What a link keeps in the target's `syncline` schema.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use syncline_common::change::Name;
use syncline_common::mapped::TableId;
use syncline_common::pg::catalog::{self, Table};
use syncline_common::pg::lease::Lease;
use syncline_common::pg::{Sql, quote, to_json};
use syncline_common::report::Counts;
use syncline_common::{Position, Result};

use crate::apply::grouping::Grouping;
use crate::copy::steps::{Phase, Step};
use crate::import::control::Control;

pub const SCHEMA: &str = include_str!("schema.sql");
pub const REMOVAL: &str = "DROP VIEW syncline.sync_points;
    DROP TABLE syncline.conflicts, syncline.target_groups, syncline.target_steps, syncline.target_tables, syncline.target_links";

#[derive(Clone, Debug, Default, Deserialize)]
pub struct StoredTable {
    /// As the source last described it.
    pub source: Table,
    /// The id of the table that it was copied into.
    pub target: Option<u32>,
    pub snapshot: Option<Position>,
    pub loading: bool,
    pub behind: bool,
    pub created: bool,
    pub due: Option<Position>,
    /// What the table that it was copied into was called when this was loaded.
    #[serde(rename = "name")]
    pub target_name: Option<Name>,
}

/// When a pending table is due that the source has changed since: its next event will say, or that of a type.
pub const UNTIL_TOLD: Position = Position(u64::MAX);

impl StoredTable {
    pub fn pending(source: &Table, loading: bool) -> Self {
        Self { source: source.clone(), loading, ..Self::default() }
    }

    pub fn copied(source: &Table, snapshot: Position, behind: bool) -> Self {
        Self { source: source.clone(), snapshot: Some(snapshot), behind, ..Self::default() }
    }

    /// Whether the link may alter the table on the target.
    pub fn is_ours(&self) -> bool {
        self.snapshot.is_some() || self.loading || self.created
    }

    /// Whether it is to be copied now, with import at this position.
    pub fn is_due(&self, position: Position) -> bool {
        self.snapshot.is_none() && self.due.is_none_or(|due| due <= position)
    }

    /// Whether `source` is this same table under another mapping, which has taken this one's place.
    pub fn gives_way_to(&self, source: &Table) -> bool {
        (self.source.id, &self.source.name) == (source.id, &source.name)
            && self.source.linked_id() != source.linked_id()
    }
}

/// Whether the rows that the target holds for `source` are the link's own, and to be replaced by its copy.
pub fn is_loading(tables: &BTreeMap<TableId, StoredTable>, source: &Table) -> bool {
    let has_rows = |own: &StoredTable| own.loading || own.snapshot.is_some();
    tables.get(&source.linked_id()).is_some_and(|own| own.loading && own.source.name == source.name)
        || tables.values().any(|own| own.gives_way_to(source) && has_rows(own))
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Stored {
    pub position: Option<Position>,
    pub sync_point: Option<u64>,
    pub object_edition: u64,
    pub early: BTreeSet<Position>,
    pub control: Option<Control>,
    pub grouping: Option<Grouping>,
    pub group_positions: Vec<Position>,
    group_counts: Vec<Counts>,
    /// The link's and its import groups' together.
    pub counts: Counts,
    /// By their ids on the source.
    pub tables: BTreeMap<TableId, StoredTable>,
    pub steps: BTreeMap<i32, Step>,
    /// The objects that could not be created.
    pub notes: Vec<String>,
}

impl Stored {
    /// A table that has gone from the target, or been replaced there, is returned as one that is still to be copied.
    /// One that has only been renamed there is followed.
    pub async fn load(session: &mut impl Sql, lease: &Lease) -> Result<Self> {
        let stored: Option<Self> = session.json(include_str!("stored.sql"), &[&lease.link]).await?;
        let mut stored = stored.unwrap_or_default();
        stored.group_counts.drain(..).for_each(|counts| stored.counts += counts);
        let found =
            catalog::find(session, &stored.tables.values().map(|table| &table.source.name).collect::<Vec<_>>()).await?;
        for (table, found) in stored.tables.values_mut().zip(found) {
            match (found, &table.target_name) {
                (Some((id, _)), _) if Some(id) == table.target => {}
                (None, Some(name)) if table.is_ours() => table.source.name = name.clone(),
                _ => (table.snapshot, table.loading, table.behind, table.created) = (None, false, false, false),
            }
        }
        Ok(stored)
    }

    /// The target tables that hold a finished copy of some table, other than one that a new mapping in `offered` replaces.
    pub fn filled(&self, offered: &[Table]) -> BTreeSet<&Name> {
        let offered: BTreeSet<TableId> = offered.iter().map(Table::linked_id).collect();
        let stays = |(id, own): &(&TableId, &StoredTable)| own.snapshot.is_some() && offered.contains(id);
        self.tables.iter().filter(stays).map(|(_, own)| &own.source.name).collect()
    }

    pub fn due(&self) -> impl Iterator<Item = &StoredTable> {
        self.tables.values().filter(|table| table.is_due(self.position.unwrap_or_default()))
    }

    pub fn needs_rows(&self) -> bool {
        self.position.is_none() || self.due().next().is_some()
    }

    pub fn needs_copy(&self) -> bool {
        self.needs_rows() || self.steps.values().any(|step| step.phase < Phase::Late)
    }
}

/// A statement that records a table, with its snapshot if it has been copied.
pub fn put_table(
    link: &str,
    StoredTable { source, snapshot, loading, behind, created, due, .. }: &StoredTable,
) -> String {
    let target = quote::literal(&source.name.sql());
    let (link, id, source) = (quote::literal(link), source.linked_id(), quote::literal(&to_json(source)));
    let [snapshot, due] = [snapshot, due].map(|given| given.map_or("NULL".into(), |position| format!("'{position}'")));
    format!(
        "INSERT INTO syncline.target_tables VALUES ({link}, {id}, {source}, to_regclass({target}), {snapshot}, {loading}, {behind}, {created}, {due})
         ON CONFLICT (link, id) DO UPDATE SET (source, target, snapshot, loading, behind, created, due) =
            (excluded.source, excluded.target, excluded.snapshot, excluded.loading, excluded.behind, excluded.created, excluded.due);"
    )
}

pub fn forget_table(link: &str, id: TableId) -> String {
    format!("DELETE FROM syncline.target_tables WHERE link = {} AND id = {id};", quote::literal(link))
}
