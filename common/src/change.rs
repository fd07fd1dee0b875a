//! What travels from a source to a target. Values stay in the bytes that PostgreSQL sent.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Position;
use crate::codec::{Fields, Malformed};
use crate::definition::import::Code;
use crate::mapped::{Filter, Mapped, TableId};
use crate::pg::catalog::Table;
use crate::pg::design::Object;
use crate::pg::quote;

/// The name of a table or a sequence.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name {
    pub schema: String,
    pub name: String,
}

impl Name {
    pub fn new(schema: &str, name: &str) -> Self {
        Self { schema: schema.into(), name: name.into() }
    }

    pub fn sql(&self) -> String {
        format!("{}.{}", quote::name(&self.schema), quote::name(&self.name))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", quote::shown(&self.schema), quote::shown(&self.name))
    }
}

/// How a column's values are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    Text,
    /// The binary form of this built-in type, whose id is the same on every server.
    Binary(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SentColumn {
    pub name: String,
    /// Whether it is part of the replica identity.
    pub identifies: bool,
    pub form: Form,
    pub type_id: u32,
    pub modifier: i32,
}

/// A table's columns, as they were when a change was made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub table: TableId,
    pub name: Name,
    /// Whether updates and deletes carry the whole old row.
    pub full_identity: bool,
    pub columns: Vec<SentColumn>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mapped: Option<Mapped>,
    /// How the source's table has changed, if its mapping no longer fits it. Its rows are then empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub misfit: Option<String>,
}

impl Shape {
    pub fn filter(&self) -> Option<&Filter> {
        self.mapped.as_ref()?.filter.as_ref()
    }

    /// How many values at the start of each row are only there for the filter.
    pub fn filter_width(&self) -> usize {
        self.filter().map_or(0, |filter| filter.columns.len()).min(self.columns.len())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// An out-of-line value that an update left alone, and that PostgreSQL does not send again.
    Unchanged,
    Bytes(&'a [u8]),
}

impl<'a> Value<'a> {
    #[inline]
    pub fn read(fields: &mut Fields<'a>) -> Result<Self, Malformed> {
        match fields.u8()? {
            b'b' | b't' => fields.counted().map(Value::Bytes),
            b'n' => Ok(Value::Null),
            b'u' => Ok(Value::Unchanged),
            _ => Err(Malformed("a value is of no known kind")),
        }
    }

    /// Appends the value just as pgoutput would.
    #[inline]
    pub fn write(self, form: Form, row: &mut Vec<u8>) {
        match self {
            Value::Null => row.push(b'n'),
            Value::Unchanged => row.push(b'u'),
            Value::Bytes(bytes) => {
                row.push(if form == Form::Text { b't' } else { b'b' });
                row.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
                row.extend_from_slice(bytes);
            }
        }
    }

    #[inline]
    pub fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Value::Bytes(bytes) => Some(bytes),
            Value::Null | Value::Unchanged => None,
        }
    }
}

/// One value for each column of a shape, as pgoutput writes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Row<'a>(pub &'a [u8]);

impl<'a> Row<'a> {
    /// Replaces the contents of `values` with exactly `count` values.
    #[inline]
    pub fn split(self, count: usize, values: &mut Vec<Value<'a>>) -> Result<(), Malformed> {
        let rest = self.split_first(count, values)?;
        if rest.is_empty() { Ok(()) } else { Err(Malformed("a row has more values than its table has columns")) }
    }

    /// As `split`, for the first values only. Returns what follows them.
    #[inline]
    pub fn split_first(self, count: usize, values: &mut Vec<Value<'a>>) -> Result<&'a [u8], Malformed> {
        let mut fields = Fields(self.0);
        values.resize(count, Value::Null);
        for value in values {
            *value = Value::read(&mut fields)?;
        }
        Ok(fields.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Insert {
        new: Row<'a>,
    },
    /// `old` comes when the identity changed, or is the whole row, or is stored out of line.
    Update {
        old: Option<Row<'a>>,
        new: Row<'a>,
    },
    Delete {
        old: Row<'a>,
    },
}

impl Change<'_> {
    pub fn word(&self) -> &'static str {
        match self {
            Change::Insert { .. } => "insert",
            Change::Update { .. } => "update",
            Change::Delete { .. } => "delete",
        }
    }
}

/// What opens a transaction, and each further piece of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Begin {
    /// Where its commit record starts.
    pub commit: Position,
    /// When it committed, by the source's clock.
    pub unix_micros: i64,
}

/// A step of the stream. Tables are named by their place among the frame's shapes.
#[derive(Clone, Debug, PartialEq)]
pub enum Record<'a> {
    Begin(Begin),
    Change { shape: u32, change: Change<'a> },
    Truncate { shapes: Vec<u32> },
    Event(Box<Event>),
    Commit { end: Position },
}

impl Record<'_> {
    /// Whether it is something that a user did, and not the link's own traffic.
    #[inline]
    pub fn is_users(&self) -> bool {
        match self {
            Record::Change { .. } | Record::Truncate { .. } => true,
            Record::Event(event) => matches!(**event, Event::Code(_)),
            Record::Begin(_) | Record::Commit { .. } => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceValue {
    pub name: Name,
    pub last_value: i64,
    pub is_called: bool,
}

/// How a table came to be described.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Occasion {
    /// A statement has just made it, and all its rows will be in the log.
    Created,
    /// A statement has just changed it, and left its rows as they were.
    Altered,
    /// A statement has just changed its rows without logging them.
    Rewritten,
    /// The agent came upon it some time after the change.
    Found,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub table: Table,
    pub occasion: Occasion,
    /// Whether the source has the event triggers, which tell of every rewrite that changes values.
    #[serde(default)]
    pub watched: bool,
    /// A partitioned table's last description. Having no rows, it has no record on the target.
    pub before: Option<Table>,
    /// What it depends on, in the order in which to make it.
    pub supports: Vec<Object>,
    /// How it has changed, if its mapping no longer fits it.
    pub misfit: Option<String>,
}

/// A message that travels in order with the rows, through the source's event table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// Somebody waits for the stream to get here.
    Marker,
    /// Raised by `syncline.event`.
    Code(Code),
    /// Opens a transaction that was prepared under this id, at that position. Only a group's members are told.
    Branch {
        id: String,
        prepared: Position,
    },
    /// A prepared transaction has been rolled back.
    RolledBack {
        id: String,
    },
    Sequences(Vec<SequenceValue>),
    /// A table that the link covers has appeared or changed.
    Defined(Box<Description>),
    /// Another object has.
    Object {
        before: Option<Box<Object>>,
        now: Box<Object>,
        /// Set if the change can bear on which rows a table takes.
        edition: Option<u64>,
    },
    /// Objects are gone.
    Removed(Vec<Object>),
    /// A linked table is gone. It is `found` if the agent came upon that later.
    Dropped {
        table: TableId,
        found: bool,
    },
    /// The link's definition no longer covers a table.
    Unlinked {
        table: TableId,
    },
    /// A linked table has left the publication, so some of its changes were not sent.
    Unpublished {
        table: TableId,
    },
}

impl Event {
    /// The id of the table that it is about.
    pub fn table(&self) -> Option<TableId> {
        match self {
            Event::Defined(description) => Some(description.table.linked_id()),
            Event::Dropped { table, .. } | Event::Unlinked { table } | Event::Unpublished { table } => Some(*table),
            _ => None,
        }
    }

    /// Whether it is about the schema, so that the changes after it may need another target than those before.
    pub fn alters(&self) -> bool {
        self.table().is_some() || matches!(self, Event::Object { .. } | Event::Removed(_))
    }
}
