//! Which types can travel in binary, and as what.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Sql, quote};
use crate::Result;

pub const TEXT: u32 = 25;
pub const TEXT_ARRAY: u32 = 1009;
/// Object ids below this are the same on every server.
pub const BUILT_IN: u32 = 10_000;
/// Types whose values an index can find again by what they print as: the integers, text, varchar, uuid, date, the
/// timestamps and numeric.
pub const COMPARABLE: [u32; 10] = [20, 21, 23, 25, 1043, 2950, 1082, 1114, 1184, 1700];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Type {
    /// Its qualified name, which implies no length or precision.
    pub sql: String,
    pub kind: char,
    pub domain_of: Option<u32>,
    pub array_of: Option<u32>,
    pub array: Option<u32>,
    /// Whether it is built in, with a binary form that means the same on every server.
    pub portable: bool,
}

/// Types of one database, by id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Types(BTreeMap<u32, Type>);

impl Types {
    pub async fn load(session: &mut impl Sql, ids: impl IntoIterator<Item = u32>) -> Result<Self> {
        let ids: std::collections::BTreeSet<u32> = ids.into_iter().chain([TEXT]).collect();
        session.json(include_str!("types.sql"), &[&quote::ids(ids)]).await
    }

    /// The type under any domains.
    pub fn base(&self, mut id: u32) -> Option<(u32, &Type)> {
        // The bound guards against a peer's map with a cycle in it.
        for _ in 0..=self.0.len() {
            let found = self.0.get(&id)?;
            match found.domain_of {
                Some(under) => id = under,
                None => return Some((id, found)),
            }
        }
        None
    }

    /// The built-in type that has the same binary form as this one, if any has. An enum's is that of text.
    pub fn binary_as(&self, id: u32) -> Option<u32> {
        let scalar = |(id, found): (u32, &Type)| match found {
            Type { kind: 'e', .. } => Some((TEXT, Some(TEXT_ARRAY))),
            Type { portable: true, array_of: None, .. } => Some((id, found.array)),
            _ => None,
        };
        let base = self.base(id)?;
        match base.1.array_of {
            Some(element) => scalar(self.base(element)?)?.1,
            None => Some(scalar(base)?.0),
        }
    }
}
