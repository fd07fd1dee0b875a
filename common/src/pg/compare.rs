//! The queries by which two servers compare a table, each hashing its own rows. No I/O.
//!
//! A row is hashed as it prints under the pinned settings, so collations and versions do not matter, and values that
//! are only equal, such as 1.0 and 1.00, are told apart. Buckets are ranges of hashes, which need no index and no order.

use serde::{Deserialize, Serialize};

use super::quote::{self, join};
use crate::mapped::TableId;

/// Servers for which this is equal can use their quick hash function, which depends on encoding and byte order.
pub const DIALECT: &str = "SELECT concat_ws(' ', getdatabaseencoding(), hashtextextended('what a row hashes to', 1))";

const SHOWN_KEY_CHARS: usize = 300;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compared {
    /// As the target has it.
    pub name: String,
    /// The built-in type and the modifier that the source's values are converted to, as import converts them.
    pub cast: Option<(u32, i32)>,
    pub hashed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub columns: Vec<Compared>,
    /// Places in `columns`. With none, a row is its own key.
    pub key: Vec<usize>,
    /// A column of the key whose values can be looked up in an index on either side.
    pub narrowing: Option<usize>,
    pub seed: i64,
    /// Whether the two servers' `DIALECT`s differ.
    pub portable: bool,
}

/// Rows, by the hashes of their keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    pub hashes: Vec<i64>,
    /// All the values that they have in the narrowing column.
    pub values: Option<Vec<String>>,
}

/// A row's bucket is the bits of its hash under `mask`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    /// Each bucket, with the number of its rows and the sum of their hashes.
    Sums { mask: u32 },
    /// The hashes of the key and of the row, in order, for each row in these buckets.
    Hashes { mask: u32, buckets: Vec<u32> },
    /// The hash of each key, the key for people, and its narrowing column.
    Keys(Selection),
    /// The hash of each key, and the row's columns.
    Rows(Selection),
}

/// For the source's tables that feed one table of the target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub tables: Vec<TableId>,
    pub comparison: Comparison,
    pub query: Query,
}

fn array<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let element = |item: T| format!("\"{}\"", item.to_string().replace('\\', "\\\\").replace('"', "\\\""));
    quote::literal(&format!("{{{}}}", join(items.into_iter().map(element), ",")))
}

impl Comparison {
    fn hashed(&self) -> Vec<usize> {
        (0..self.columns.len()).filter(|at| self.columns[*at].hashed).collect()
    }

    pub fn identifying(&self) -> Vec<usize> {
        if self.key.is_empty() { self.hashed() } else { self.key.clone() }
    }

    fn text(places: &[usize], values: &[String]) -> String {
        format!("ROW({})::pg_catalog.text", join(places.iter().filter_map(|at| values.get(*at)), ", "))
    }

    fn hash(&self, places: &[usize], values: &[String]) -> String {
        let (text, seed) = (Self::text(places, values), self.seed);
        if !self.portable {
            return format!("pg_catalog.hashtextextended({text} COLLATE pg_catalog.\"C\", '{seed}')");
        }
        let bytes =
            format!("pg_catalog.convert_to(pg_catalog.concat('{seed}', {text}), pg_catalog.pg_client_encoding())");
        let digest = format!("pg_catalog.sha256({bytes})");
        format!(
            "pg_catalog.concat('x', pg_catalog.left(pg_catalog.encode({digest}, 'hex'), 16))::bit(64)::pg_catalog.int8"
        )
    }

    /// The hash of a row's key. `values` has an expression for each column.
    pub fn key_hash(&self, values: &[String]) -> String {
        self.hash(&self.identifying(), values)
    }

    /// The condition that holds for the selected rows.
    pub fn selects(&self, selection: &Selection, values: &[String]) -> String {
        let narrowing = self.narrowing.and_then(|at| values.get(at)).zip(selection.values.as_ref());
        let narrow = narrowing.map(|(value, all)| format!("{value} OPERATOR(pg_catalog.=) ANY ({}) AND ", array(all)));
        format!("{}{} = ANY ({})", narrow.unwrap_or_default(), self.key_hash(values), array(&selection.hashes))
    }

    /// Statements that answer a query with COPY data, and end the transaction. `rows` selects the columns in order.
    pub fn statements(&self, rows: &str, query: &Query, is_filtered: bool) -> String {
        let values: Vec<String> = (0..self.columns.len()).map(|at| format!("c{at}")).collect();
        let names = if values.is_empty() { String::new() } else { format!("({})", values.join(", ")) };
        let (from, key, row) =
            (format!("FROM ({rows}) AS given {names}"), self.key_hash(&values), self.hash(&self.hashed(), &values));
        let select = match query {
            // OFFSET keeps the hash from being computed for each use. It does not hinder parallel workers.
            Query::Sums { mask } => format!(
                "SELECT h & '{mask}', pg_catalog.count(*), pg_catalog.sum(h) FROM (SELECT {row} {from} OFFSET 0) AS hashes (h) GROUP BY 1"
            ),
            Query::Hashes { mask, buckets } => {
                format!("SELECT {key}, {row} {from} WHERE ({row} & '{mask}') = ANY ({}) ORDER BY 1, 2", array(buckets))
            }
            Query::Keys(selection) => format!(
                "SELECT DISTINCT {key}, pg_catalog.left({}, {SHOWN_KEY_CHARS}) COLLATE pg_catalog.\"C\", {} {from} WHERE {}",
                Self::text(&self.identifying(), &values),
                self.narrowing.and_then(|at| values.get(at)).map_or("NULL", String::as_str),
                self.selects(selection, &values)
            ),
            Query::Rows(selection) => {
                format!("SELECT {key}, given.* {from} WHERE {}", self.selects(selection, &values))
            }
        };
        // A filter may call the users' functions. The path also decides how a `regclass` prints, so both sides set it.
        let path = if is_filtered { "SET LOCAL search_path TO DEFAULT;" } else { "" };
        format!("{path} COPY ({select}) TO STDOUT; COMMIT")
    }
}
