//! The statements that change a table. Every name and operator is qualified, since the session keeps the database's
//! own `search_path` for its users' functions.
//!
//! A row-wise statement takes values, and a set-wise one takes an array for each. Either takes first the columns
//! that it sets, then the mapping's key.

use syncline_common::pg::catalog::Filled;
use syncline_common::pg::quote::join;

use super::mapping::{Conversion, Finder, Many, Mapping};
use super::script::Statement;
use crate::target::table::KeyColumn;

const EQUALS: &str = "OPERATOR(pg_catalog.=)";

/// Hands out parameters in order.
struct Parameters<'a> {
    mapping: &'a Mapping,
    set_wise: bool,
    types: Vec<u32>,
}

impl<'a> Parameters<'a> {
    fn new(mapping: &'a Mapping, set_wise: bool) -> Self {
        Self { mapping, set_wise, types: Vec::new() }
    }

    /// An expression for the next value of each column.
    fn values(&mut self, columns: &[usize]) -> Vec<String> {
        let value = |at: &usize| {
            let column = &self.mapping.columns[*at];
            let (many, number) = (column.many.as_ref().filter(|_| self.set_wise), self.types.len() + 1);
            self.types.push(many.map_or(column.parameter_type, |many| many.array_type));
            column.value(&match many {
                None => format!("${number}"),
                Some(Many { wrapping: None, .. }) => format!("u.c{number}"),
                Some(_) => format!("(u.c{number}).{}", column.name),
            })
        };
        columns.iter().map(value).collect()
    }

    /// The rows of a set-wise statement, as `u`. In a select list `unnest` streams, where in FROM it would be stored.
    fn rows(&self, keyword: &str) -> String {
        let columns = (1..=self.types.len()).map(|number| format!("pg_catalog.unnest(${number}) AS c{number}"));
        if self.set_wise { format!("{keyword} (SELECT {}) AS u", join(columns, ", ")) } else { String::new() }
    }

    /// The condition that finds the row of the next key. `nulls` are the narrowing columns that are null in it.
    fn find(&mut self, nulls: &[usize]) -> String {
        let (mapping, values) = (self.mapping, self.values(&self.mapping.key));
        let parts = mapping.key.iter().map(|at| &mapping.columns[*at]).zip(&values);
        match &mapping.finder {
            // With a plain equality the planner may scan a table that it believes to be small once per key, and keep
            // that plan when the table has grown. These two forms can only be answered by probing the index.
            Finder::Key(operators) => {
                let conditions = parts.zip(operators).map(|((column, value), operators)| {
                    let operator = |strategy: u8| {
                        operators.as_ref().and_then(|all| all.get(&strategy)).map_or(EQUALS, String::as_str)
                    };
                    let stored = column.stored();
                    match (self.set_wise && operators.is_some(), mapping.key.len()) {
                        (true, 1) => format!("{stored} {} {value} AND {stored} {} {value}", operator(4), operator(2)),
                        (true, _) if !column.is_array => format!("{stored} {} ANY (ARRAY[{value}])", operator(3)),
                        _ => format!("{stored} {} {value}", operator(3)),
                    }
                });
                join(conditions, " AND ")
            }
            Finder::Image { .. } => {
                let (table, matching) = (mapping.target.table.only(), matching(mapping, &values, nulls));
                // Identical rows are interchangeable. Two rows with one key are not, and must show in the count.
                let one = format!("SELECT t.tableoid, t.ctid FROM {table} AS t WHERE {matching} LIMIT 1");
                if mapping.shape.full_identity { format!("(t.tableoid, t.ctid) {EQUALS} ({one})") } else { matching }
            }
        }
    }

    fn statement(self, sql: String) -> Statement {
        Statement { sql, types: self.types }
    }
}

/// The key's columns of a row of `t`, and these values for them, as texts that are equal only if identical.
fn images(mapping: &Mapping, values: &[String]) -> (String, String) {
    let columns = || mapping.key.iter().map(|at| &mapping.columns[*at]);
    let stored = join(columns().map(|column| format!("t.{}", column.name)), ", ");
    let wanted = join(columns().zip(values).map(|(column, value)| format!("({value})::{}", column.declared)), ", ");
    (format!("ROW({stored})::pg_catalog.text"), format!("ROW({wanted})::pg_catalog.text"))
}

/// The condition that a row of `t`, which has no key, holds these values.
fn matching(mapping: &Mapping, values: &[String], nulls: &[usize]) -> String {
    let narrow =
        mapping.key.iter().zip(values).filter(|(at, _)| mapping.narrowing().contains(at)).map(|(at, value)| {
            let test = if nulls.contains(at) { "IS NULL".into() } else { format!("{EQUALS} {value}") };
            format!("{} {test} AND ", mapping.columns[*at].stored())
        });
    let (stored, wanted) = images(mapping, values);
    format!("{}{stored} {EQUALS} (SELECT {wanted})", narrow.collect::<String>())
}

fn insert_into(mapping: &Mapping, names: &str) -> String {
    let columns = if names.is_empty() { String::new() } else { format!("({names}) OVERRIDING SYSTEM VALUE") };
    format!("INSERT INTO {} {columns}", mapping.target.table.name.sql())
}

pub fn insert(mapping: &Mapping, set_wise: bool) -> Statement {
    let mut parameters = Parameters::new(mapping, set_wise);
    let (into, values) = (insert_into(mapping, &mapping.names(&mapping.written)), parameters.values(&mapping.written));
    let sql = format!("{into} SELECT {} {}", values.join(", "), parameters.rows("FROM"));
    parameters.statement(sql)
}

/// What makes an INSERT of these columns update the row that already has its key. The names are quoted.
pub fn on_conflict(key: &[String], columns: &[String]) -> String {
    let assignments =
        join(columns.iter().filter(|name| !key.contains(name)).map(|name| format!("{name} = excluded.{name}")), ", ");
    format!(
        "ON CONFLICT ({}) DO {}",
        key.join(", "),
        if assignments.is_empty() { "NOTHING".into() } else { format!("UPDATE SET {assignments}") }
    )
}

pub fn upsert(mapping: &Mapping) -> Statement {
    let (mut statement, names) = (insert(mapping, false), |columns: &[usize]| {
        columns.iter().map(|at| mapping.columns[*at].name.clone()).collect::<Vec<_>>()
    });
    statement.sql += &on_conflict(&names(&mapping.key), &names(&mapping.written));
    statement
}

/// COPY, with whether it is binary, if all the columns come in one form that it takes.
pub fn copy(mapping: &Mapping) -> Option<(String, bool)> {
    let mut conversions = mapping
        .written
        .iter()
        .map(|at| &mapping.columns[*at])
        .filter(|column| column.fixed.is_none())
        .map(|column| column.conversion);
    let conversion = conversions.next()?;
    let uniform = conversions.all(|other| other == conversion);
    let format = match conversion {
        Conversion::None if uniform => "binary",
        Conversion::FromText if uniform => "text",
        _ => return None,
    };
    let (table, names) = (mapping.target.table.name.sql(), mapping.names(&mapping.written));
    Some((format!("COPY {table} ({names}) FROM STDIN (FORMAT {format})"), format == "binary"))
}

/// With nothing to set, it only counts the rows that it finds.
///
/// An identity column that is generated always cannot be set. Where it has its new value already, the row is
/// updated. Otherwise a row-wise statement deletes and inserts it, and a set-wise one misses it.
pub fn update(mapping: &Mapping, set: &[usize], nulls: &[usize], set_wise: bool) -> Statement {
    let mut parameters = Parameters::new(mapping, set_wise);
    let (table, values) = (mapping.target.table.only(), parameters.values(set));
    let found = parameters.find(nulls);
    let (fixed, free): (Vec<_>, Vec<_>) = set
        .iter()
        .map(|at| &mapping.columns[*at])
        .zip(&values)
        .partition(|(column, _)| column.filled == Filled::Identity);
    let same: String = fixed.iter().map(|(column, value)| format!(" AND t.{} {EQUALS} {value}", column.name)).collect();
    let assignments = join(free.iter().map(|(column, value)| format!("{} = {value}", column.name)), ", ");
    let in_place = match free.is_empty() {
        true => format!("SELECT 1 FROM {table} AS t {} WHERE {found}{same}", parameters.rows(",")),
        false => format!("UPDATE {table} AS t SET {assignments} {} WHERE {found}{same}", parameters.rows("FROM")),
    };
    if fixed.is_empty() || set_wise {
        return parameters.statement(in_place);
    }
    let kept = mapping.target.table.columns.iter().filter(|column| !column.generated());
    let names: Vec<String> = kept.map(|column| syncline_common::pg::quote::name(&column.name)).collect();
    let value = |name: &String| {
        fixed
            .iter()
            .chain(&free)
            .find(|(column, _)| column.name == *name)
            .map_or(format!("gone.{name}"), |(_, value)| value.to_string())
    };
    let (into, values) = (insert_into(mapping, &names.join(", ")), join(names.iter().map(value), ", "));
    let returning = if free.is_empty() { "" } else { "RETURNING 1" };
    parameters.statement(format!(
        "WITH kept AS ({in_place} {returning}),
              gone AS (DELETE FROM {table} AS t WHERE {found} AND NOT (true{same}) RETURNING t.*),
              moved AS ({into} SELECT {values} FROM gone RETURNING 1)
         SELECT FROM kept UNION ALL SELECT FROM moved"
    ))
}

pub fn delete(mapping: &Mapping, nulls: &[usize], set_wise: bool) -> Statement {
    let (mut parameters, table) = (Parameters::new(mapping, set_wise), mapping.target.table.only());
    let Finder::Image { narrowing, indexed } = &mapping.finder else {
        let found = parameters.find(nulls);
        let sql = format!("DELETE FROM {table} AS t {} WHERE {found}", parameters.rows("USING"));
        return parameters.statement(sql);
    };
    if !set_wise {
        let found = parameters.find(nulls);
        return parameters.statement(format!("DELETE FROM {table} AS t WHERE {found}"));
    }
    let values = parameters.values(&mapping.key);
    if *indexed {
        let (one, rows) = (matching(mapping, &values, nulls), parameters.rows("FROM"));
        return parameters.statement(format!(
            "DELETE FROM {table} AS t WHERE t.ctid {EQUALS} ANY (ARRAY(SELECT (SELECT t.ctid FROM {table} AS t WHERE {one} LIMIT 1) {rows}))"
        ));
    }
    // One pass over the table takes, of each image, as many rows as are asked for. IS keeps each IN a hashed
    // lookup, where a join's plan would depend on statistics.
    let ((stored, wanted), rows) = (images(mapping, &values), parameters.rows("FROM"));
    let narrow = mapping.key.iter().zip(&values).filter(|(at, _)| narrowing.contains(at)).map(|(at, value)| {
        format!("({} {EQUALS} ANY (SELECT {value} {rows})) IS NOT FALSE AND ", mapping.columns[*at].stored())
    });
    let narrow: String = narrow.collect();
    parameters.statement(format!(
        "DELETE FROM {table} AS t WHERE t.ctid {EQUALS} ANY (ARRAY(
           SELECT pg_catalog.unnest((pg_catalog.array_agg(place) FILTER (WHERE place IS NOT NULL))
                                    [:pg_catalog.count(*) FILTER (WHERE place IS NULL)])
           FROM (SELECT {wanted}, NULL::pg_catalog.tid {rows}
                 UNION ALL SELECT {stored}, t.ctid FROM {table} AS t
                 WHERE {narrow}({stored} {EQUALS} ANY (SELECT {wanted} {rows})) IS TRUE) AS images (image, place)
           GROUP BY image))"
    ))
}

/// Prints a key for people.
pub fn show_key(mapping: &Mapping) -> Statement {
    let types = mapping.key.iter().map(|at| mapping.columns[*at].parameter_type).collect();
    let values = join((1..=mapping.key.len()).map(|number| format!("${number}")), ", ");
    Statement { sql: format!("SELECT pg_catalog.left(ROW({values})::pg_catalog.text, 500)"), types }
}

#[derive(Clone, Copy)]
pub enum Question {
    /// The change's own row, and those that hold one of its unique values, as JSON.
    Show,
    /// Deletes those others, and tells whether its own row is there.
    Clear,
}

/// Takes the new row's `sent` columns, then the key. With no `nulls`, the change has no row of its own.
pub fn about(mapping: &Mapping, sent: &[usize], nulls: Option<&[usize]>, question: Question) -> Statement {
    let (mut parameters, table) = (Parameters::new(mapping, false), mapping.target.table.only());
    let values = parameters.values(sent);
    let own = parameters.find(nulls.unwrap_or_default());
    let own = if nulls.is_some() { own } else { "false".into() };
    let equal = |part: &KeyColumn| {
        let name = &mapping.target.table.columns.iter().find(|column| column.number == part.number)?.name;
        let (at, value) = sent.iter().zip(&values).find(|(at, _)| mapping.shape.columns[**at].name == *name)?;
        let operator = part.operators.as_ref().and_then(|all| all.get(&3)).map_or(EQUALS, String::as_str);
        Some(format!("{} {operator} {value}", mapping.columns[*at].stored()))
    };
    // One statement for each key, so that each can use its index.
    let keys = mapping.target.traits.keys.iter().filter_map(|key| key.iter().map(equal).collect::<Option<Vec<_>>>());
    let clashes = keys.map(|parts| format!("{} AND ({own}) IS NOT TRUE", parts.join(" AND ")));
    let sql = match question {
        Question::Show => {
            let row = |condition: String| {
                format!("SELECT pg_catalog.to_json(t.*)::pg_catalog.text FROM {table} AS t WHERE {condition}")
            };
            let rows = join([own.clone()].into_iter().chain(clashes).map(row), " UNION ");
            format!(
                "SELECT pg_catalog.concat('[', pg_catalog.string_agg(found, ','), ']') FROM ({rows}) AS rows (found)"
            )
        }
        Question::Clear => {
            let deletes = clashes
                .zip(0..)
                .map(|(condition, number)| format!(", d{number} AS (DELETE FROM {table} AS t WHERE {condition})"));
            format!(
                "WITH own AS (SELECT FROM {table} AS t WHERE {own}) {} SELECT EXISTS (TABLE own)",
                deletes.collect::<String>()
            )
        }
    };
    parameters.statement(sql)
}
