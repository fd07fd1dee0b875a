//! What users define: links and groups, in a TOML file or on the command line.

mod file;
pub mod group;
pub mod import;
mod operands;
mod pattern;
pub mod rule;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

pub use self::file::{Place, nearest, settings};
pub use self::pattern::Pattern;
use crate::change::Name;
use crate::pg::Server;
use crate::pg::conninfo::{Conninfo, variable_name};
use crate::{Fault, Result, Side};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Definitions {
    #[serde(default, rename = "link")]
    pub links: BTreeMap<Label, Link>,
    #[serde(default, rename = "group", skip_serializing_if = "BTreeMap::is_empty")]
    pub groups: BTreeMap<Label, group::Group>,
}

/// The name of a link, a group or a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Label(String);

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        if (1..=63).contains(&text.len()) && text.chars().all(allowed) && !text.starts_with(['-', '.']) {
            Ok(Self(text))
        } else {
            Err("a name is 1 to 63 letters, digits and _ - . and starts with neither - nor .".into())
        }
    }
}

impl std::str::FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_string().try_into()
    }
}

impl std::ops::Deref for Label {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Where a database is. A password that was written into it stays in this process: it is never serialized.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Database {
    written: String,
    pub password: Option<Arc<SecretString>>,
}

/// What a definition has in place of the database at another site, which queue files stand in for.
const FILES: &str = "files";

impl Database {
    pub fn is_files(&self) -> bool {
        self.written == FILES
    }
}

impl PartialEq for Database {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

impl From<Database> for String {
    fn from(database: Database) -> String {
        database.written
    }
}

impl TryFrom<String> for Database {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        if written.trim().eq_ignore_ascii_case(FILES) {
            return Ok(Self { written: FILES.into(), password: None });
        } else if variable_name(written.trim()).is_some() {
            return Ok(Self { written, password: None });
        }
        let mut settings = Conninfo::parse(&written)?;
        let literal = settings.get("password").is_some_and(|password| variable_name(password).is_none());
        let password = literal.then(|| settings.take("password")).flatten().map(|text| Arc::new(text.into()));
        // Only the parsed form is kept: text that sets a password twice would still hold the first.
        let pairs = settings.to_pairs();
        Ok(Self { written: if pairs.is_empty() { "postgres://".into() } else { pairs }, password })
    }
}

/// What the first copy does with a target table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CopyRule {
    /// Copy into a missing or empty table, and refuse any other.
    #[default]
    Empty,
    Replace,
    Append,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct QueueLimits {
    #[serde(serialize_with = "exact_size")]
    pub limit: ByteSize,
    #[serde(with = "humantime_serde")]
    pub retain: Duration,
}

impl Default for QueueLimits {
    fn default() -> Self {
        Self { limit: ByteSize::gib(50), retain: Duration::from_secs(3600) }
    }
}

/// Writes a size for people without rounding it.
fn exact_size<S: serde::Serializer>(size: &ByteSize, serializer: S) -> Result<S::Ok, S::Error> {
    if !serializer.is_human_readable() {
        return size.serialize(serializer);
    }
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let (shift, unit) = units.into_iter().find(|(shift, _)| size.0.trailing_zeros() >= *shift).unwrap_or((0, "B"));
    serializer.collect_str(&format_args!("{}{unit}", size.0 >> shift))
}

/// What import does with a change to the source's schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ddl {
    #[default]
    Apply,
    /// Pause before its transaction, and apply it when told to resume.
    Pause,
    /// Leave the target's schema to its owner.
    Ignore,
}

fn usual_max_change_size() -> ByteSize {
    ByteSize::mib(256)
}

fn usual_max_source_wal() -> ByteSize {
    ByteSize::gib(1)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub source: Database,
    pub target: Database,
    /// None means every user table.
    pub tables: Option<Vec<Pattern>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<Pattern>,
    #[serde(default)]
    pub copy: CopyRule,
    #[serde(default)]
    pub ddl: Ddl,
    /// The nodes that may serve the link. Empty means any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub agents: Vec<Label>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workers: Vec<Label>,
    #[serde(default = "usual_max_source_wal", serialize_with = "exact_size")]
    pub max_source_wal: ByteSize,
    #[serde(default = "usual_max_change_size", serialize_with = "exact_size")]
    pub max_change_size: ByteSize,
    #[serde(default)]
    pub queue: QueueLimits,
    /// A file of operands. It is read with the definition file, and only what it means is stored.
    #[serde(default, skip_serializing)]
    pub import_env: Option<std::path::PathBuf>,
    #[serde(default)]
    pub import: import::Import,
    #[serde(default, rename = "table", skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<rule::Rule>,
}

impl Link {
    pub fn between(source: Database, target: Database) -> Self {
        let (tables, exclude, copy, ddl, agents, workers, queue, import_env, import, rules) = Default::default();
        Self {
            source,
            target,
            tables,
            exclude,
            copy,
            agents,
            workers,
            ddl,
            max_source_wal: usual_max_source_wal(),
            max_change_size: usual_max_change_size(),
            queue,
            import_env,
            import,
            rules,
        }
    }

    /// The link that carries the target's changes back, with no copy.
    pub fn reversed(&self) -> Self {
        let (agents, workers, import, rules) = Default::default();
        let (source, target, ddl) =
            (self.target.clone(), self.source.clone(), if self.ddl == Ddl::Pause { Ddl::Apply } else { self.ddl });
        Self { source, target, copy: CopyRule::None, ddl, agents, workers, import, rules, ..self.clone() }
    }

    pub fn routines(&self) -> std::collections::BTreeSet<&Label> {
        self.rules.iter().filter_map(|rule| rule.routine.as_ref()).collect()
    }

    pub fn database(&self, side: Side) -> &Database {
        match side {
            Side::Source => &self.source,
            Side::Target => &self.target,
        }
    }

    /// Resolves a side on this node.
    pub fn server(&self, side: Side) -> Result<Server> {
        let database = self.database(side);
        if database.is_files() {
            return Err(Fault::Refused(format!(
                "the link's {side} is at another site, and only queue files lead there"
            )));
        }
        Server::resolve(side, &database.written, database.password.clone())
    }

    /// Whether the link covers a relation, given its own name and those of the tables that it belongs to.
    pub fn covers(&self, lineage: &[&Name]) -> bool {
        let any_matches =
            |patterns: &Vec<Pattern>| patterns.iter().any(|pattern| lineage.iter().any(|name| pattern.matches(name)));
        self.tables.as_ref().is_none_or(any_matches) && !any_matches(&self.exclude)
    }
}
