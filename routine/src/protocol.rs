//! What crosses a routine's pipes: one JSON object on a line for each call, and one for each reply.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Begin,
    Edit,
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Call<'a> {
    pub call: Verb,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protocol: Option<u32>,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub link: Option<Text<'a>>,
    #[serde(default, borrow, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Change<'a>>,
}

impl<'a> Call<'a> {
    pub fn of(call: Verb, changes: Vec<Change<'a>>) -> Self {
        Self { call, protocol: None, link: None, changes }
    }
}

/// What takes a change's place. None keeps it, and so does None within the list, at that place.
pub type Outcome<'a> = Option<Vec<Option<Change<'a>>>>;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Reply<'a> {
    /// One for each change, unless all are kept.
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub results: Option<Vec<Outcome<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The numbers are those of the C header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    Insert = 1,
    Update,
    Delete,
    Truncate,
    Commit,
    /// A row of the first copy.
    Copy,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change<'a> {
    pub op: Op,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub position: Option<Text<'a>>,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub schema: Option<Text<'a>>,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub table: Option<Text<'a>>,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub old: Option<Row<'a>>,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    pub new: Option<Row<'a>>,
}

/// A string. A routine may give a number or a boolean in its place.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Text<'a>(pub Cow<'a, str>);

impl<'a> From<&'a str> for Text<'a> {
    fn from(text: &'a str) -> Self {
        Self(text.into())
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Text<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Scalar;
        impl<'de> Visitor<'de> for Scalar {
            type Value = Cow<'de, str>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string, a whole number or a boolean")
            }

            fn visit_borrowed_str<E: Error>(self, text: &'de str) -> Result<Self::Value, E> {
                Ok(text.into())
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(text.to_string().into())
            }

            fn visit_bool<E: Error>(self, value: bool) -> Result<Self::Value, E> {
                Ok(value.to_string().into())
            }

            fn visit_i64<E: Error>(self, value: i64) -> Result<Self::Value, E> {
                Ok(value.to_string().into())
            }

            fn visit_u64<E: Error>(self, value: u64) -> Result<Self::Value, E> {
                Ok(value.to_string().into())
            }
        }
        deserializer.deserialize_any(Scalar).map(Text)
    }
}

/// Columns by name, in their order. None is SQL's null.
#[derive(Debug, Default)]
pub struct Row<'a>(pub Vec<(Text<'a>, Option<Text<'a>>)>);

impl<'a> Row<'a> {
    pub fn get(&self, column: &str) -> Option<Option<&str>> {
        self.0.iter().find(|(name, _)| name.0 == column).map(|(_, value)| value.as_ref().map(|text| &*text.0))
    }
}

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Row<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Columns;
        impl<'de> Visitor<'de> for Columns {
            type Value = Row<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object with a value for each column")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut columns = Vec::with_capacity(8);
                while let Some(column) = map.next_entry()? {
                    columns.push(column);
                }
                Ok(Row(columns))
            }
        }
        deserializer.deserialize_map(Columns)
    }
}

pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("the protocol's types always encode");
    line.push(b'\n');
    line
}
