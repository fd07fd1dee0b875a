//! A table on the target, with all that import must know of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use syncline_common::Result;
use syncline_common::change::Name;
use syncline_common::pg::catalog::{self, Column, Filled, Table};
use syncline_common::pg::types::Types;
use syncline_common::pg::{Sql, quote};

pub const SIGNATURE: &str = include_str!("signature.sql");

#[derive(Clone, Debug, Deserialize)]
pub struct KeyColumn {
    pub number: i16,
    /// A B-tree's operators, by strategy number.
    pub operators: Option<BTreeMap<u8, String>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Traits {
    pub signature: String,
    /// Its unique indexes that are checked at once, the best first.
    pub keys: Vec<Vec<KeyColumn>>,
    /// The first column of each B-tree.
    pub indexed: Vec<i16>,
    /// The type of its rows, and of an array of them.
    pub row_type: (u32, u32),
    /// Whether triggers or rules fire on import, so that the order of changes can show.
    pub reacts: bool,
    /// Itself and its partitions.
    pub family: Vec<u32>,
    /// Those, and the tables that it is a partition of.
    pub relatives: Vec<u32>,
    pub splittable: bool,
    /// The tables whose foreign keys point at it.
    pub referrers: Vec<u32>,
}

#[derive(Debug)]
pub struct Target {
    pub table: Table,
    pub traits: Traits,
    pub types: Arc<Types>,
}

impl Target {
    /// Each of the tables, where it exists. `more_types` are loaded along with their own.
    /// The session's `search_path` must be the pinned one.
    pub async fn load(session: &mut impl Sql, names: &[&Name], more_types: Vec<u32>) -> Result<Vec<Option<Arc<Self>>>> {
        let tables = catalog::describe_named(session, names).await?;
        let sql = include_str!("traits.sql").replace("{signature}", SIGNATURE);
        let ids = quote::ids(tables.iter().flatten().map(|table| table.id));
        let traits: BTreeMap<u32, Traits> = session.json(&sql, &[&ids]).await?;
        let mut used = more_types;
        used.extend(tables.iter().flatten().flat_map(|table| &table.columns).map(|column| column.type_id));
        let types = Arc::new(Types::load(session, used).await?);
        let target =
            |table: Table| Some(Arc::new(Self { traits: traits.get(&table.id)?.clone(), table, types: types.clone() }));
        Ok(tables.into_iter().map(|table| table.and_then(target)).collect())
    }

    /// The columns of each of its unique keys.
    pub fn keys(&self) -> impl Iterator<Item = Vec<&String>> {
        let name = |part: &KeyColumn| {
            self.table.columns.iter().find(|column| column.number == part.number).map(|column| &column.name)
        };
        self.traits.keys.iter().filter_map(move |key| key.iter().map(name).collect())
    }

    /// The unique key by which rows of `source` are found here, if it has one.
    pub fn key_for(&self, source: &Table) -> Option<Vec<&String>> {
        let key = &source.mapped.as_ref()?.key;
        let usable = |name: &&String| {
            if key.is_empty() {
                self.table.column(name).zip(source.column(name)).is_some_and(|(own, _)| own.not_null)
            } else {
                key.contains(name)
            }
        };
        self.keys().find(|columns| columns.iter().all(usable))
    }

    /// Why the rows of `source` cannot go into this table. `sent` tells which generated columns come with values.
    pub fn misfits(&self, source: &Table, sent: impl Fn(&Column) -> bool) -> Vec<String> {
        let mut misfits = Vec::new();
        for column in &source.columns {
            let name = quote::shown(&column.name);
            match self.table.column(&column.name) {
                None if column.generated() && !sent(column) => {}
                None => misfits.push(format!("it has no column {name}")),
                Some(own) if column.generated() && !own.generated() && !sent(column) => {
                    misfits.push(format!("its column {name} must be generated, since the source does not send it"));
                }
                Some(own) if own.generated() && !column.generated() => {
                    misfits.push(format!("its column {name} is generated, and the source's is not"));
                }
                Some(_) => {}
            }
        }
        let extra = self.table.columns.iter().filter(|own| source.column(&own.name).is_none());
        for own in extra.filter(|own| own.not_null && own.filled == Filled::Plainly) {
            misfits.push(format!("its own column {} is NOT NULL with no default", quote::shown(&own.name)));
        }
        misfits
    }
}
