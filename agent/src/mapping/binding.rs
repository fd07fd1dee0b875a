//! One rule, fitted to one table. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use syncline_common::Side;
use syncline_common::change::Name;
use syncline_common::definition::nearest;
use syncline_common::definition::rule::{Mode, Rule, unfit_name};
use syncline_common::fault::Unmet;
use syncline_common::mapped::{Filter, Mapped};
use syncline_common::pg::catalog::{Column, Filled, Table};
use syncline_common::pg::types::TEXT;
use syncline_common::pg::{quote, to_json};

/// PostgreSQL's limit.
pub const MAX_COLUMNS: usize = 1600;

/// An index over plain columns, which covers every row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub columns: Vec<String>,
    pub method: String,
    pub unique: bool,
    /// Whether updates and deletes are logged with its columns, once the table is not under FULL.
    pub identifies: bool,
}

/// Where a target column's values come from. Source columns are numbered as they were given to `layout`.
#[derive(Clone, Debug, PartialEq)]
pub enum Slot {
    New(usize),
    Old(usize),
    Constant(String),
    Kind,
    Time,
    Position,
    Number,
}

impl Slot {
    /// The id and the name of its type, unless it takes that from a column.
    pub fn own_type(&self) -> Option<(u32, &'static str)> {
        match self {
            Slot::New(_) | Slot::Old(_) => None,
            Slot::Constant(_) | Slot::Kind => Some((TEXT, "text")),
            Slot::Time => Some((1184, "timestamp with time zone")),
            Slot::Position => Some((3220, "pg_lsn")),
            Slot::Number => Some((20, "bigint")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub rule: Rule,
    pub name: Name,
    pub mapped: Mapped,
    /// The source's columns in the key.
    pub key: Vec<String>,
    /// Whether the target's table is the source's own, so that `pg_dump` can make it.
    pub keeps_shape: bool,
    pub needs_full: bool,
    /// Whether the log carries stored generated columns.
    pub sends_stored: bool,
    /// Those that a table of the mapped shape gets, over its own columns.
    pub indexes: Vec<Index>,
}

/// A table, and what it takes to bind a rule to it.
pub struct Subject<'a> {
    pub table: &'a Table,
    /// Its name, then those of the tables that it is a partition of.
    pub lineage: &'a [Name],
    /// The one that identifies first.
    pub indexes: &'a [Index],
    pub major: u32,
    pub before: &'a [Binding],
}

fn keeps_shape(rule: &Rule, matched: &Name) -> bool {
    let named = rule.to.as_ref().is_none_or(|to| to.fill(matched) == *matched);
    named && rule.mode == Mode::Mirror && rule.columns.is_none() && rule.rename.is_empty() && rule.constants.is_empty()
}

pub fn is_sent(column: &Column, sends_stored: bool) -> bool {
    !column.generated() || (column.filled == Filled::Stored && sends_stored)
}

impl Subject<'_> {
    fn is_sent(&self, column: &Column) -> bool {
        is_sent(column, self.major >= 18)
    }

    /// Of two rules that lead to one target table, the one with no wildcard wins, or else the later.
    pub fn bind(&self, rules: &[Rule]) -> Result<Vec<Binding>, Unmet> {
        let mut chosen = BTreeMap::<Name, (usize, bool)>::new();
        for (number, rule) in rules.iter().enumerate() {
            // A partition goes where the topmost table above it does.
            let Some(matched) = self.lineage.iter().rfind(|name| rule.from.matches(name)) else { continue };
            let keeps = keeps_shape(rule, matched);
            let name = if keeps {
                self.table.name.clone()
            } else {
                rule.to.as_ref().map_or(matched.clone(), |to| to.fill(matched))
            };
            let same_target = |other: usize| {
                let (other, partition) =
                    (&rules[other], self.lineage.iter().rfind(|name| rules[other].from.matches(name)));
                partition.map(|from| other.to.as_ref().map_or(from.clone(), |to| to.fill(from)))
            };
            let rival =
                chosen.iter().find(|(known, (other, _))| **known == name || same_target(*other) == same_target(number));
            match rival.map(|(known, (other, _))| (known.clone(), *other)) {
                Some((_, other)) if rules[other].from.is_exact() && !rule.from.is_exact() => continue,
                Some((known, _)) => drop(chosen.remove(&known)),
                None => {}
            }
            chosen.insert(name, (number, keeps));
        }
        let bind = |(name, (number, keeps)): (Name, (usize, bool))| {
            let unmet = |(key, problem)| {
                Unmet::in_rule(Side::Source, number, key, format!("table {}: {problem}", self.table.name))
            };
            self.one(number, &rules[number], name, keeps).map_err(unmet)
        };
        chosen.into_iter().map(bind).collect()
    }

    fn column(&self, key: &'static str, name: &str) -> Result<&Column, (&'static str, String)> {
        match self.table.column(name) {
            Some(column) if self.is_sent(column) => Ok(column),
            Some(_) => Err((
                key,
                format!("`{key}` names {}, a generated column that the source's log lacks", quote::shown(name)),
            )),
            None => {
                let meant = nearest(name, self.table.columns.iter().map(|column| column.name.as_str()));
                let hint = meant.map_or(String::new(), |meant| format!("; did you mean `{}`?", quote::one_line(meant)));
                Err((key, format!("`{key}` names {}, but it has no such column{hint}", quote::shown(name))))
            }
        }
    }

    /// The source's columns by which a row is found, unless the rule says: its replica identity, or else any key.
    fn usual_key(&self, name: &Name) -> Vec<String> {
        let sound =
            |name: &String| self.table.column(name).is_some_and(|column| column.not_null && self.is_sent(column));
        let mut keys = self
            .indexes
            .iter()
            .filter(|index| index.unique && index.columns.iter().all(sound))
            .map(|index| &index.columns);
        // FULL makes the table forget which index was its identity.
        let kept = self.before.iter().find(|binding| binding.name == *name && binding.rule.key.is_none());
        kept.and_then(|binding| keys.clone().find(|key| **key == binding.key))
            .or(keys.next())
            .cloned()
            .unwrap_or_default()
    }

    fn one(
        &self,
        number: usize,
        rule: &Rule,
        name: Name,
        keeps_shape: bool,
    ) -> Result<Binding, (&'static str, String)> {
        let is_ours = name.schema == "syncline" || name.schema.starts_with("pg_");
        let reserved = is_ours.then(|| format!("schema {} is not for users' tables", quote::shown(&name.schema)));
        unfit_name(&name.schema)
            .or(unfit_name(&name.name))
            .or(reserved)
            .map_or(Ok(()), |problem| Err(("to", problem)))?;
        let named = rule
            .columns
            .iter()
            .flatten()
            .map(|name| ("columns", name))
            .chain(rule.rename.keys().map(|name| ("rename", name)));
        named.into_iter().try_for_each(|(key, name)| self.column(key, name).map(drop))?;

        let given = rule.key.clone().unwrap_or_else(|| match rule.mode {
            Mode::History => Vec::new(),
            Mode::Mirror => self.usual_key(&name),
            Mode::Merge => Some(self.usual_key(&name))
                .filter(|key| !key.is_empty())
                .map(|key| rule.constants.keys().cloned().chain(key).collect())
                .unwrap_or_default(),
        });
        let key: Vec<String> = given
            .iter()
            .filter(|name| {
                !rule.constants.contains_key(*name) || self.table.column(name).is_some_and(|_| chooses(rule, name))
            })
            .cloned()
            .collect();
        for column in &key {
            let shown = quote::shown(column);
            if !self.column("key", column)?.not_null {
                return Err(("key", format!("`key` is not unique while column {shown} may be null: make it NOT NULL")));
            } else if !chooses(rule, column) {
                return Err((
                    "columns",
                    format!("`columns` leaves out {shown}, by which rows are found: add it, or give another `key`"),
                ));
            }
        }
        if key.is_empty() && !given.is_empty() {
            return Err(("key", "`key` is not unique, since it holds only constants".into()));
        }
        let mut filter = rule.filter.clone().map(|condition| Filter { condition, columns: Vec::new() });
        if let Some(Filter { condition, columns }) = &mut filter {
            for name in condition.names().iter().filter(|name| self.table.column(name).is_some()) {
                let column = self.column("where", name)?;
                if condition.names_a_moving_time()
                    && ["date", "time"].iter().any(|kind| column.declared.starts_with(kind))
                {
                    return Err(("where", "`where` must give the same answer at any time: write a fixed date".into()));
                }
                // The column may be widened before the table is bound again.
                columns.push((name.clone(), column.collated(&column.unbounded)));
            }
            if columns.is_empty() {
                return Err(("where", "`where` names none of its columns".into()));
            }
        }

        let mut watched = key.iter().chain(filter.iter().flat_map(|filter| &filter.columns).map(|(name, _)| name));
        let identity = self.indexes.iter().find(|index| index.identifies).map_or(&[][..], |index| &index.columns);
        // A row that enters a filter, or that a merge table lacks, must come with all its large values.
        let needs_whole = self.table.toast.is_some() && (rule.mode == Mode::Merge || filter.is_some());
        let needs_full = key.is_empty() || needs_whole || watched.any(|name| !identity.contains(name));
        let mapped = Mapped {
            rule: number,
            variant: variant(rule, &name, &given, keeps_shape),
            mode: rule.mode,
            unique: key.is_empty()
                || self.indexes.iter().any(|index| index.unique && index.columns.iter().all(|name| key.contains(name))),
            key: given.iter().map(|name| if key.contains(name) { renamed(rule, name) } else { name }.clone()).collect(),
            constants: rule.constants.iter().map(|(name, value)| (name.clone(), value.text())).collect(),
            filter,
            routine: rule.routine.clone(),
        };
        let carry = |index: &Index| {
            let carried = |name: &String| {
                (chooses(rule, name) && self.column("", name).is_ok()).then(|| renamed(rule, name).clone())
            };
            let columns: Vec<String> = index.columns.iter().map(carried).collect::<Option<_>>()?;
            let unique = index.unique && rule.mode == Mode::Mirror;
            (!mapped.key.ends_with(&columns)).then(|| Index {
                columns,
                unique,
                identifies: false,
                method: index.method.clone(),
            })
        };
        let indexes =
            self.indexes.iter().filter(|_| !keeps_shape && rule.mode != Mode::History).filter_map(carry).collect();
        let binding = Binding {
            rule: rule.clone(),
            name,
            mapped,
            key,
            keeps_shape,
            needs_full,
            sends_stored: self.major >= 18,
            indexes,
        };
        let (columns, mut seen) = (binding.describe(self.table).columns, BTreeSet::new());
        let place = if rule.constants.is_empty() { "rename" } else { "constants" };
        if let Some(twice) = columns.iter().find(|column| !seen.insert(&column.name)) {
            Err((place, format!("the target would have two columns named {}: rename one", quote::shown(&twice.name))))
        } else if let Some(problem) = columns.iter().find_map(|column| unfit_name(&column.name)) {
            Err(("rename", format!("{problem}; rename its column")))
        } else if columns.len() > MAX_COLUMNS {
            Err(("columns", format!("the target would have over {MAX_COLUMNS} columns: choose fewer")))
        } else {
            Ok(binding)
        }
    }
}

pub fn chooses(rule: &Rule, column: &str) -> bool {
    rule.columns.as_ref().is_none_or(|chosen| chosen.iter().any(|name| name == column))
}

pub fn renamed<'a>(rule: &'a Rule, column: &'a String) -> &'a String {
    rule.rename.get(column).unwrap_or(column)
}

/// Changes with whatever the rows that are already on the target depend on. A history is never rewritten.
fn variant(rule: &Rule, name: &Name, key: &[String], keeps_shape: bool) -> u32 {
    let tell_rows_apart = |(column, _): &(&String, _)| rule.mode == Mode::Merge || key.contains(column);
    let constants: BTreeMap<_, _> = rule.constants.iter().filter(tell_rows_apart).collect();
    let columns = rule.columns.as_ref().map(BTreeSet::from_iter);
    let essence = match rule.mode {
        Mode::History => to_json(&(name, rule.mode)),
        _ => to_json(&(name, rule.mode, &rule.key, columns, &rule.rename, constants, &rule.filter)),
    };
    if keeps_shape && rule.filter.is_none() { 0 } else { crc32fast::hash(essence.as_bytes()) >> 1 | 1 }
}
