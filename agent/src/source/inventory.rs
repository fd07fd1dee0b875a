//! The source's relations, and which of them a link covers.

use serde::Deserialize;
use syncline_common::Result;
use syncline_common::change::Name;
use syncline_common::definition::Link;
use syncline_common::pg::catalog::Facts;
use syncline_common::pg::types::Types;
use syncline_common::pg::{Sql, catalog, quote};
use syncline_common::supply::Offer;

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

/// Ordered by id.
pub struct Inventory(pub Vec<Relation>);

impl Inventory {
    pub async fn take(session: &mut impl Sql, link: &Link, publication: &str) -> Result<Self> {
        let sql = with_identity_tests(include_str!("inventory.sql"));
        let mut inventory = Self(session.json(&sql, &[publication]).await?);
        let mut covered = Vec::new();
        for relation in &inventory.0 {
            let lineage: Vec<&Relation> = inventory.lineage(relation).collect();
            if link.covers(&lineage.iter().map(|relation| &relation.name).collect::<Vec<_>>()) {
                covered
                    .extend(lineage.iter().take(if relation.kind == 'S' { 1 } else { usize::MAX }).map(|one| one.id));
            }
        }
        covered.sort_unstable();
        inventory.0.iter_mut().for_each(|relation| relation.covered = covered.binary_search(&relation.id).is_ok());
        Ok(inventory)
    }

    pub fn get(&self, id: u32) -> Option<&Relation> {
        self.0.binary_search_by_key(&id, |relation| relation.id).ok().map(|at| &self.0[at])
    }

    fn lineage<'a>(&'a self, relation: &'a Relation) -> impl Iterator<Item = &'a Relation> {
        std::iter::successors(Some(relation), |relation| self.get(relation.parent?))
    }

    pub fn tables(&self) -> impl Iterator<Item = &Relation> {
        self.0.iter().filter(|relation| relation.linked_table())
    }

    pub fn sequences(&self) -> Vec<Name> {
        self.0
            .iter()
            .filter(|relation| relation.linked_sequence() && relation.readable && relation.reachable)
            .map(|relation| relation.name.clone())
            .collect()
    }

    pub async fn offer(&self, session: &mut impl Sql, facts: Facts) -> Result<Offer> {
        let tables = catalog::describe(session, self.tables().map(|table| table.id).collect::<Vec<_>>()).await?;
        let types: Vec<u32> = tables.iter().flat_map(|table| &table.columns).map(|column| column.type_id).collect();
        let (types, sequences) = (Types::load(session, types).await?, self.sequences());
        Ok(Offer { instance: facts.instance, major: facts.major, types, tables, sequences })
    }

    /// Names what the link's patterns take in, but the log does not carry.
    pub fn left_out(&self) -> Vec<String> {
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
            let found: Vec<_> = self.0.iter().filter(|relation| relation.covered && test(relation)).collect();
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
