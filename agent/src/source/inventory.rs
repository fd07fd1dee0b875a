//! The source's relations, and which of them a link covers.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use syncline_common::Result;
use syncline_common::change::Name;
use syncline_common::control::slot_name;
use syncline_common::definition::Link;
use syncline_common::pg::catalog::{Facts, Table};
use syncline_common::pg::design::Design;
use syncline_common::pg::types::Types;
use syncline_common::pg::{Sql, catalog, quote};
use syncline_common::supply::Offer;

use crate::mapping::record::{self, Bindings};

/// Fills in two conditions on table `c`. `{identified}`: it can be published as it is, without its updates and deletes
/// failing. `{has_primary_key}`: that would hold under the default identity.
pub fn with_identity_tests(sql: &str) -> String {
    let keyed = |identity: &str| format!("(\n{})", include_str!("keyed.sql").replace("{identity}", identity));
    let identified = format!("(c.relreplident = 'f' OR {})", keyed("c.relreplident"));
    sql.replace("{identified}", &identified).replace("{has_primary_key}", &keyed("'d'"))
}

#[derive(Clone, Debug, Deserialize)]
pub struct Relation {
    pub id: u32,
    pub name: Name,
    pub kind: char,
    pub logged: bool,
    /// The table that it is a partition of, or that it numbers.
    pub parent: Option<u32>,
    pub of_extension: bool,
    pub owner: String,
    pub owned: bool,
    pub reachable: bool,
    pub readable: bool,
    /// Whether row security hides rows from this role.
    pub filtered: bool,
    pub forces_row_security: bool,
    pub identified: bool,
    pub full: bool,
    pub has_primary_key: bool,
    pub virtual_column: Option<String>,
    pub published: bool,
    /// Whether the link's patterns take it in. A partitioned table is, if any of its partitions is.
    #[serde(skip)]
    pub covered: bool,
}

impl Relation {
    /// Whether the link carries its rows.
    pub fn linked_table(&self) -> bool {
        self.covered && self.kind == 'r' && self.logged && !self.of_extension
    }

    pub fn linked_sequence(&self) -> bool {
        self.covered && self.kind == 'S' && !self.of_extension
    }
}

pub struct Inventory {
    link: String,
    /// Ordered by id.
    pub relations: Vec<Relation>,
    pub bindings: Bindings,
}

impl Inventory {
    pub async fn take(session: &mut impl Sql, link: &Link, id: &str) -> Result<Self> {
        let sql = with_identity_tests(include_str!("inventory.sql"));
        let mut inventory = Self {
            link: id.into(),
            relations: session.json(&sql, &[&slot_name(id)]).await?,
            bindings: Bindings::default(),
        };
        let mut covered = Vec::new();
        for relation in &inventory.relations {
            let lineage: Vec<&Relation> = inventory.lineage(relation).collect();
            if link.covers(&lineage.iter().map(|relation| &relation.name).collect::<Vec<_>>()) {
                covered
                    .extend(lineage.iter().take(if relation.kind == 'S' { 1 } else { usize::MAX }).map(|one| one.id));
            }
        }
        covered.sort_unstable();
        inventory
            .relations
            .iter_mut()
            .for_each(|relation| relation.covered = covered.binary_search(&relation.id).is_ok());
        let names =
            |table: &Relation| (table.id, inventory.lineage(table).map(|relation| relation.name.clone()).collect());
        let linked = inventory.tables().map(names).collect();
        inventory.bindings = Bindings::find(session, id, &link.rules, linked).await?;
        Ok(inventory)
    }

    /// Each linked table as its worker is told of it, once for each target table. Designs are those that the stream has carried.
    async fn describe(&self, session: &mut impl Sql, has_records: bool) -> Result<Vec<Table>> {
        let mut tables = catalog::describe(session, self.tables().map(|table| table.id).collect::<Vec<_>>()).await?;
        if has_records {
            let sql = "SELECT coalesce(json_object_agg(id, known -> 'design' || jsonb_build_object('edition', edition, 'refilled', refilled)), '{}')::text
                FROM syncline.source_tables WHERE link = $1";
            let mut designs: BTreeMap<u32, Design> = session.json(sql, &[&self.link]).await?;
            tables.iter_mut().for_each(|table| table.design = designs.remove(&table.id).unwrap_or_default());
        }
        Ok(tables.into_iter().flat_map(|table| self.bindings.describe(table)).collect())
    }

    /// The tables that the stream describes, those above first. One that is on record stays so while it is unlogged.
    pub fn described(&self, link: &Link, is_known: impl Fn(u32) -> bool) -> Vec<&Relation> {
        let kept = self.tables().filter(|table| self.bindings.keeps_shape(table.id));
        let above_kept: BTreeSet<u32> = kept.flat_map(|table| self.lineage(table)).map(|table| table.id).collect();
        let has_rule =
            |table| self.lineage(table).any(|one| link.rules.iter().any(|rule| rule.from.matches(&one.name)));
        let mut tables: Vec<&Relation> =
            self.relations.iter().filter(|table| table.covered && !table.of_extension).collect();
        tables.retain(|table| match table.kind {
            'r' => table.logged || is_known(table.id),
            'p' => above_kept.contains(&table.id) || !has_rule(table),
            _ => false,
        });
        tables.sort_by_cached_key(|table| self.lineage(table).count());
        tables
    }

    /// The tables, and the partitioned tables above them, that the target has only in another shape.
    pub fn reshaped(&self) -> BTreeSet<u32> {
        let (kept, mapped): (Vec<_>, Vec<_>) = self.tables().partition(|table| self.bindings.keeps_shape(table.id));
        let [kept, mapped]: [BTreeSet<u32>; 2] = [kept, mapped]
            .map(|tables| tables.into_iter().flat_map(|table| self.lineage(table)).map(|one| one.id).collect());
        &mapped - &kept
    }

    pub fn get(&self, id: u32) -> Option<&Relation> {
        self.relations.binary_search_by_key(&id, |relation| relation.id).ok().map(|at| &self.relations[at])
    }

    fn lineage<'a>(&'a self, relation: &'a Relation) -> impl Iterator<Item = &'a Relation> {
        std::iter::successors(Some(relation), |relation| self.get(relation.parent?))
    }

    pub fn tables(&self) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(|relation| relation.linked_table())
    }

    /// A sequence stays behind with a table that is reshaped.
    pub fn sequences(&self) -> Vec<Name> {
        let reshaped = self.reshaped();
        self.relations
            .iter()
            .filter(|relation| relation.linked_sequence() && relation.readable && relation.reachable)
            .filter(|relation| relation.parent.is_none_or(|table| !reshaped.contains(&table)))
            .map(|relation| relation.name.clone())
            .collect()
    }

    pub async fn offer(&self, session: &mut impl Sql, facts: Facts) -> Result<Offer> {
        let has_records = record::is_readable(session).await?;
        let tables = self.describe(session, has_records).await?;
        let types: Vec<u32> = tables.iter().flat_map(|table| &table.columns).map(|column| column.type_id).collect();
        let (types, sequences) = (Types::load(session, types).await?, self.sequences());
        let mut object_edition = 0;
        if has_records {
            object_edition = session
                .json(
                    "SELECT coalesce(max(edition), 0)::text FROM syncline.source_objects WHERE link = $1",
                    &[&self.link],
                )
                .await?;
        }
        Ok(Offer { object_edition, instance: facts.instance, major: facts.major, types, tables, sequences })
    }

    /// Names what the link's patterns take in, but the log does not carry.
    pub fn left_out(&self, matters: impl Fn(&Relation) -> bool) -> Vec<String> {
        type Test = fn(&Relation) -> bool;
        let kinds: [(&str, Test); 5] = [
            ("sequences that the link's role may not read", |relation| {
                relation.linked_sequence() && !(relation.readable && relation.reachable)
            }),
            ("unlogged tables", |relation| relation.kind == 'r' && !relation.logged),
            ("materialized views", |relation| relation.kind == 'm'),
            ("foreign tables", |relation| relation.kind == 'f'),
            ("extensions' own tables", |relation| relation.kind == 'r' && relation.of_extension),
        ];
        let note = |(what, test): (&str, Test)| {
            let found: Vec<_> = self
                .relations
                .iter()
                .filter(|relation| relation.covered && test(relation) && matters(relation))
                .collect();
            (!found.is_empty()).then(|| format!("{what} are not replicated: {}", some_names(&found)))
        };
        kinds.into_iter().filter_map(note).collect()
    }
}

/// A list of names that stays short.
pub fn some_names(relations: &[&Relation]) -> String {
    const SHOWN: usize = 8;
    let names = quote::join(relations.iter().take(SHOWN).map(|relation| &relation.name), ", ");
    if relations.len() > SHOWN { format!("{names} and {} more", relations.len() - SHOWN) } else { names }
}
