//! Tables, as either side's catalog describes them.

use serde::{Deserialize, Serialize};

use super::design::Design;
use super::{Sql, quote, to_json};
use crate::Result;
use crate::change::Name;
use crate::definition::rule::Mode;
use crate::mapped::{Mapped, TableId, table_id};

/// Where a column's values come from when a statement names none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filled {
    Plainly,
    Default,
    /// `GENERATED ALWAYS AS IDENTITY`, which an UPDATE cannot set.
    Identity,
    Stored,
    Virtual,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub number: i16,
    pub type_id: u32,
    pub modifier: i32,
    /// The type as it was declared, in SQL.
    pub declared: String,
    /// The same with no length or scale.
    pub unbounded: String,
    /// Unless it is that of its type.
    pub collation: Option<String>,
    pub filled: Filled,
    pub not_null: bool,
    /// Changes whenever the column is altered.
    pub version: u32,
}

impl Column {
    /// Its type and its collation, in SQL.
    pub fn full_type(&self) -> String {
        self.collated(&self.declared)
    }

    pub fn collated(&self, sql: &str) -> String {
        self.collation.as_ref().map_or(sql.into(), |collation| format!("{sql} COLLATE {collation}"))
    }

    pub fn generated(&self) -> bool {
        matches!(self.filled, Filled::Stored | Filled::Virtual)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    pub id: u32,
    pub name: Name,
    pub partitioned: bool,
    /// Changes whenever it, or a table above it, is attached or detached.
    pub ancestry: String,
    pub forces_row_security: bool,
    /// Changes whenever the table is rewritten or truncated.
    pub file: u32,
    /// Its table of large values. ALTER TABLE makes a new one when it rewrites; TRUNCATE and VACUUM FULL do not.
    pub toast: Option<u32>,
    pub columns: Vec<Column>,
    /// Empty unless it has been asked for.
    #[serde(default)]
    pub design: Design,
    /// If a rule shapes it, its name and its columns are those that the target gets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mapped: Option<Mapped>,
}

impl Table {
    pub fn linked_id(&self) -> TableId {
        table_id(self.id, self.mapped.as_ref().map_or(0, |mapped| mapped.variant))
    }

    pub fn mode(&self) -> Mode {
        self.mapped.as_ref().map_or(Mode::Mirror, |mapped| mapped.mode)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The same column in this description of the table. A mapping's own columns have no lasting number.
    pub fn counterpart(&self, other: &Column) -> Option<&Column> {
        let same = |own: &&Column| if other.number < 0 { own.name == other.name } else { own.number == other.number };
        self.columns.iter().find(same)
    }

    /// Whether a copy of this table would fit the other's description.
    pub fn has_columns_of(&self, other: &Table) -> bool {
        fn essence(column: &Column) -> impl PartialEq + '_ {
            (&column.name, column.number, column.type_id, column.modifier, column.generated())
        }
        self.columns.iter().map(essence).eq(other.columns.iter().map(essence))
    }

    /// Names the table's own rows in a statement, without those of tables that inherit from it.
    pub fn only(&self) -> String {
        format!("{}{}", if self.partitioned { "" } else { "ONLY " }, self.name.sql())
    }
}

/// The session's `search_path` must be the pinned one.
pub async fn describe(session: &mut impl Sql, ids: impl IntoIterator<Item = u32>) -> Result<Vec<Table>> {
    session.json(&include_str!("tables.sql").replace("{design}", "'{}'::json"), &[&quote::ids(ids)]).await
}

/// The options of the sequence that is the current row of `pg_sequence`.
pub const SEQUENCE_OPTIONS: &str = "format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %sCYCLE',
    seqincrement, seqmin, seqmax, seqstart, seqcache, CASE WHEN NOT seqcycle THEN 'NO ' END)";

/// The query that describes the tables in `$1` with their designs.
pub fn design_query() -> String {
    let design = format!("\n{}", include_str!("design.sql")).replace("{sequence_options}", SEQUENCE_OPTIONS);
    include_str!("tables.sql").replace("{design}", &design)
}

/// The id and kind of each relation in `names`, where it exists.
pub async fn find(session: &mut impl Sql, names: &[&Name]) -> Result<Vec<Option<(u32, char)>>> {
    let sql = "SELECT coalesce(json_agg((
                 SELECT json_build_array(c.oid::int8, c.relkind) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                 WHERE nspname = (wanted ->> 'schema')::name AND relname = (wanted ->> 'name')::name) ORDER BY place), '[]')::text
               FROM json_array_elements($1::json) WITH ORDINALITY AS given (wanted, place)";
    session.json(sql, &[&to_json(names)]).await
}

/// The description of each table in `names`, where it exists.
pub async fn describe_named(session: &mut impl Sql, names: &[&Name]) -> Result<Vec<Option<Table>>> {
    let found = find(session, names).await?;
    let tables =
        describe(session, found.iter().flatten().filter(|(_, kind)| "rp".contains(*kind)).map(|(id, _)| *id)).await?;
    let described =
        |(id, _): (u32, char)| tables.binary_search_by_key(&id, |table| table.id).ok().map(|at| tables[at].clone());
    Ok(found.into_iter().map(|one| one.and_then(described)).collect())
}

/// What a session says of itself and its server.
#[derive(Clone, Debug, Deserialize)]
pub struct Facts {
    pub major: u32,
    pub role: String,
    pub database: String,
    pub superuser: bool,
    /// Differs between any two databases that are running.
    pub instance: String,
    /// Whether the role may create the `syncline` schema, or use the one that is there.
    pub may_keep_state: bool,
    pub has_schema: bool,
}

pub async fn facts(session: &mut impl Sql) -> Result<Facts> {
    let sql = "SELECT json_build_object(
                 'major', current_setting('server_version_num')::int / 10000,
                 'role', current_user,
                 'database', current_database(),
                 'superuser', current_setting('is_superuser')::bool,
                 'instance', concat_ws(' ', system_identifier, pg_postmaster_start_time(), current_database()),
                 'has_schema', to_regnamespace('syncline') IS NOT NULL,
                 'may_keep_state', coalesce(
                   (SELECT pg_has_role(nspowner, 'USAGE') FROM pg_namespace WHERE nspname = 'syncline'),
                   has_database_privilege(current_database(), 'CREATE')))::text
               FROM pg_control_system()";
    session.json(sql, &[]).await
}

impl Facts {
    /// What every link needs of a database, on either side.
    pub fn unmet(&self, side: crate::Side) -> Vec<crate::fault::Unmet> {
        use crate::fault::Unmet;
        let (role, mut unmet) = (quote::name(&self.role), Vec::new());
        if self.major < super::OLDEST_MAJOR {
            let advice = format!("Syncline needs PostgreSQL {} or later.", super::OLDEST_MAJOR);
            unmet.push(Unmet::with_advice(side, format!("the server is PostgreSQL {}", self.major), advice));
        }
        if !self.may_keep_state && self.has_schema {
            let problem = format!("the schema syncline belongs to another role than {role}");
            unmet.push(Unmet::with_advice(side, problem, "Connect as that role, or as a member of it."));
        } else if !self.may_keep_state {
            unmet.push(self.needs_create(side));
        }
        unmet
    }

    pub fn needs_create(&self, side: crate::Side) -> crate::fault::Unmet {
        let (role, database) = (quote::name(&self.role), quote::name(&self.database));
        let problem = format!("role {role} may not create objects in database {database}");
        crate::fault::Unmet::with_sql(side, problem, format!("GRANT CREATE ON DATABASE {database} TO {role};"))
    }
}
