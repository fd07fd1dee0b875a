//! What a worker is told of a table that a rule shapes. The agent has already named, chosen and added its columns.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::definition::Label;
use crate::definition::rule::{Condition, Mode};

/// Names one source table as it goes into one target table: its object id, under a number for the mapping.
/// A mapping that would give other rows has another number, so its table is copied again.
pub type TableId = u64;

pub fn table_id(object: u32, variant: u32) -> TableId {
    TableId::from(object) | TableId::from(variant) << 32
}

pub fn object_id(table: TableId) -> u32 {
    table as u32
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapped {
    /// Its rule's place in the link's definition.
    pub rule: usize,
    /// The upper half of its id. It is 0 if the table arrives as it would with no rule.
    pub variant: u32,
    pub mode: Mode,
    /// The target's columns by which a row is found. With none, it is found by all of them.
    pub key: Vec<String>,
    /// Whether the source has a unique index within that key.
    pub unique: bool,
    /// As text, by their columns.
    pub constants: BTreeMap<String, String>,
    pub filter: Option<Filter>,
    pub routine: Option<Label>,
}

/// In the stream, each row of a filtered table starts with the values that the condition needs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub condition: Condition,
    /// Their names and types on the source.
    pub columns: Vec<(String, String)>,
}
