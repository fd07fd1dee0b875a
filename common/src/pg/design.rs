//! What it takes to make a table, or another object, like the source's. All SQL in here is the server's own
//! rendering of its catalog, with every name qualified.

use serde::{Deserialize, Serialize};

use super::catalog::{Column, Filled, Table};
use super::quote;
use crate::change::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Design {
    /// Tells this description from the stream's others of the table: where the log ended when it was made.
    pub edition: u64,
    /// The last edition after which its rows had to be copied again.
    pub refilled: u64,
    pub unlogged: bool,
    pub columns: Vec<ColumnDesign>,
    pub partition_key: Option<String>,
    pub partition_of: Option<Parent>,
    pub inherits: Vec<Parent>,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parent {
    pub id: u32,
    pub name: Name,
    pub bound: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnDesign {
    pub number: i16,
    /// Its default, or what it is generated as.
    pub expression: Option<String>,
    /// The options of its identity's sequence.
    pub identity: Option<String>,
    /// The value that it has in rows from before it was added.
    pub backfill: Option<String>,
}

/// In the order in which they are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartKind {
    Constraint,
    UniqueIndex,
    Index,
    ForeignKey,
    Trigger,
    Policy,
    RowSecurity,
    ForcedRowSecurity,
    /// A sequence that goes with a column.
    Ownership,
}

/// Something that belongs to a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub kind: PartKind,
    pub id: u32,
    pub name: String,
    pub definition: String,
    /// Whether it comes and goes with a part of the table's parent.
    pub inherited: bool,
}

impl Part {
    pub fn addition(&self, table: &Name) -> String {
        let (table, name, definition) = (table.sql(), quote::name(&self.name), &self.definition);
        match self.kind {
            PartKind::Constraint | PartKind::ForeignKey => {
                format!("ALTER TABLE {table} ADD CONSTRAINT {name} {definition};")
            }
            PartKind::UniqueIndex => format!("CREATE UNIQUE INDEX {name} ON {table} {definition};"),
            PartKind::Index => format!("CREATE INDEX {name} ON {table} {definition};"),
            PartKind::RowSecurity => format!("ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;"),
            PartKind::ForcedRowSecurity => format!("ALTER TABLE {table} FORCE ROW LEVEL SECURITY;"),
            PartKind::Trigger | PartKind::Policy | PartKind::Ownership => format!("{definition};"),
        }
    }

    /// A key takes along the foreign keys that rest on it.
    pub fn removal(&self, table: &Name) -> String {
        let (beside, table, name) = (Name::new(&table.schema, &self.name).sql(), table.sql(), quote::name(&self.name));
        match self.kind {
            PartKind::Constraint | PartKind::ForeignKey => {
                format!("ALTER TABLE {table} DROP CONSTRAINT IF EXISTS {name} CASCADE;")
            }
            PartKind::UniqueIndex | PartKind::Index => format!("DROP INDEX IF EXISTS {beside} CASCADE;"),
            PartKind::Trigger => format!("DROP TRIGGER IF EXISTS {name} ON {table};"),
            PartKind::Policy => format!("DROP POLICY IF EXISTS {name} ON {table};"),
            PartKind::RowSecurity => format!("ALTER TABLE {table} DISABLE ROW LEVEL SECURITY;"),
            PartKind::ForcedRowSecurity => format!("ALTER TABLE {table} NO FORCE ROW LEVEL SECURITY;"),
            PartKind::Ownership => format!("ALTER SEQUENCE IF EXISTS {beside} OWNED BY NONE;"),
        }
    }
}

/// A statement that makes a schema, and needs no right if that exists.
pub fn schema_creation(schema: &str) -> String {
    let schema = quote::name(schema);
    let body = format!(
        "BEGIN IF pg_catalog.to_regnamespace({}) IS NULL THEN CREATE SCHEMA {schema}; END IF; END",
        quote::literal(&schema)
    );
    format!("DO {};", quote::literal(&body))
}

impl Table {
    pub fn design_of(&self, column: &Column) -> &ColumnDesign {
        static PLAIN: ColumnDesign = ColumnDesign { number: 0, expression: None, identity: None, backfill: None };
        self.design.columns.iter().find(|design| design.number == column.number).unwrap_or(&PLAIN)
    }

    /// The clause that gives a column its values, if it has one.
    pub fn filling_of(&self, column: &Column) -> Option<String> {
        let design = self.design_of(column);
        Some(match (column.filled, &design.identity, &design.expression) {
            (Filled::Identity, Some(options), _) => format!("GENERATED ALWAYS AS IDENTITY ({options})"),
            (_, Some(options), _) => format!("GENERATED BY DEFAULT AS IDENTITY ({options})"),
            (Filled::Stored, _, Some(expression)) => format!("GENERATED ALWAYS AS ({expression}) STORED"),
            (Filled::Virtual, _, Some(expression)) => format!("GENERATED ALWAYS AS ({expression}) VIRTUAL"),
            (_, _, expression) => format!("DEFAULT {}", expression.as_ref()?),
        })
    }

    /// Statements that make it without its parts. A partition gets its parent's columns, and any other child gets them as well as its own.
    pub fn creation(&self) -> String {
        let declaration = |column: &Column| {
            let (filling, required) =
                (self.filling_of(column).unwrap_or_default(), if column.not_null { "NOT NULL" } else { "" });
            format!("{} {} {filling} {required}", quote::name(&column.name), column.full_type())
        };
        let body = match &self.design.partition_of {
            Some(Parent { name, bound, .. }) => {
                format!("PARTITION OF {} {}", name.sql(), bound.as_deref().unwrap_or_default())
            }
            None => format!("({})", quote::join(self.columns.iter().map(declaration), ", ")),
        };
        let key = self.design.partition_key.as_ref().map_or(String::new(), |key| format!("PARTITION BY {key}"));
        let parents = quote::join(self.design.inherits.iter().map(|parent| parent.name.sql()), ", ");
        let parents = if parents.is_empty() { parents } else { format!("INHERITS ({parents})") };
        format!("{} CREATE TABLE {} {body} {parents} {key};", schema_creation(&self.name.schema), self.name.sql())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObjectKind {
    Schema,
    Extension,
    Collation,
    Enum,
    Composite,
    Range,
    Domain,
    Sequence,
    Routine,
    View,
    MaterializedView,
    PartitionedTable,
}

impl ObjectKind {
    /// What ALTER and DROP call it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Schema => "SCHEMA",
            Self::Extension => "EXTENSION",
            Self::Collation => "COLLATION",
            Self::Enum | Self::Composite | Self::Range => "TYPE",
            Self::Domain => "DOMAIN",
            Self::Sequence => "SEQUENCE",
            Self::Routine => "ROUTINE",
            Self::View => "VIEW",
            Self::MaterializedView => "MATERIALIZED VIEW",
            Self::PartitionedTable => "TABLE",
        }
    }
}

/// Something that holds no rows of the link's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub kind: ObjectKind,
    /// How a statement names it.
    pub identity: String,
    pub schema: Option<String>,
    pub name: String,
    /// An identity's sequence has none, since its column makes it.
    pub creation: Option<String>,
    /// Whether it is a sequence that goes with a column.
    #[serde(default)]
    pub owned: bool,
    #[serde(default)]
    pub members: Vec<Member>,
}

/// A label, an attribute, a constraint or a setting of an object, with the clauses of ALTER that give and take it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: u32,
    pub name: String,
    pub addition: Option<String>,
    pub removal: Option<String>,
}
