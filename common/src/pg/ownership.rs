//! Who owns a database's objects, and who may use them.

use serde::{Deserialize, Serialize};

use super::Sql;
use crate::Result;
use crate::change::Name;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Owned {
    /// What ALTER calls it.
    pub word: String,
    /// How a statement names it.
    pub identity: String,
    pub name: Name,
    /// Its id and its kind in `pg_class`, if it is there.
    pub relation: Option<(u32, char)>,
    pub owner: String,
    /// Its owner's are among them.
    pub grants: Vec<Grant>,
    /// Whether it is a materialized view that has been filled.
    pub populated: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    /// None means everybody.
    pub role: Option<String>,
    /// As GRANT lists them. MAINTAIN, which older servers lack, stands alone.
    pub privileges: String,
    pub grantable: bool,
}

/// The users' objects. A schema comes before what is in it, and a table before its sequences.
pub async fn objects(session: &mut impl Sql) -> Result<Vec<Owned>> {
    session.json(include_str!("ownership.sql"), &[]).await
}
