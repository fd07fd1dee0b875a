//! Putting tables of the mapped shape in place of those that `pg_dump` wrote. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::definition::rule::Mode;
use syncline_common::pg::catalog::{Column, Filled, Table};
use syncline_common::pg::quote;
use syncline_common::supply::SchemaObject;

use super::Binding;
use super::binding::Index;

/// A table that rules reshape.
pub struct Reshaped<'a> {
    pub table: Table,
    pub bindings: Vec<&'a Binding>,
    pub indexes: Vec<Index>,
}

fn list(columns: &[String]) -> String {
    quote::join(columns.iter().map(|name| quote::name(name)), ", ")
}

/// The statements that make a table, and those that give it its key and its indexes.
fn statements(source: &Reshaped, binding: &Binding, alone: bool, major: u32) -> (String, Vec<(&'static str, String)>) {
    let (table, name, key) = (binding.describe(&source.table), binding.name.sql(), &binding.mapped.key);
    let is_sent = |column: &&Column| !column.generated() || (column.filled == Filled::Stored && major >= 18);
    let columns: Vec<&Column> = table.columns.iter().filter(is_sent).collect();
    let declaration = |column: &&Column| {
        format!("{} {}{}", quote::name(&column.name), column.declared, if column.not_null { " NOT NULL" } else { "" })
    };
    let schema = quote::name(&table.name.schema);
    let ensure = format!(
        "BEGIN IF pg_catalog.to_regnamespace({}) IS NULL THEN CREATE SCHEMA {schema}; END IF; END",
        quote::literal(&schema)
    );
    let create = format!(
        "DO {}; CREATE TABLE {name} ({});",
        quote::literal(&ensure),
        quote::join(columns.iter().map(declaration), ", ")
    );

    let mut indexes: Vec<_> = (!key.is_empty())
        .then(|| ("CONSTRAINT", format!("ALTER TABLE {name} ADD PRIMARY KEY ({});", list(key))))
        .into_iter()
        .collect();
    for index in source.indexes.iter().filter(|_| table.mode() != Mode::History) {
        let Some(carried) = binding.carry(index).filter(|carried| {
            !key.ends_with(carried) && carried.iter().all(|name| columns.iter().any(|column| column.name == *name))
        }) else {
            continue;
        };
        // What is unique on one source need not be among several.
        let unique = if index.unique && table.mode() == Mode::Mirror && alone { "UNIQUE" } else { "" };
        indexes.push((
            "INDEX",
            format!("CREATE {unique} INDEX ON {name} USING {} ({});", quote::name(&index.method), list(&carried)),
        ));
    }
    (create, indexes)
}

/// `objects` come with their ids in `pg_class`. Those in `left_out` go, with all that depends on them.
pub fn reshape(
    objects: Vec<(SchemaObject, Option<u32>)>,
    reshaped: &BTreeMap<u32, Reshaped>,
    left_out: &BTreeSet<u32>,
    major: u32,
) -> Vec<SchemaObject> {
    let mut ids = objects.iter().map(|(object, _)| object.id).max().unwrap_or_default() + 1..;
    let (mut all, mut late, mut gone, mut made) = (Vec::new(), Vec::new(), BTreeSet::new(), BTreeSet::new());
    let mut feeders = BTreeMap::<_, usize>::new();
    reshaped
        .values()
        .flat_map(|source| &source.bindings)
        .for_each(|binding| *feeders.entry(&binding.name).or_default() += 1);
    let relations: BTreeSet<u32> =
        objects.iter().filter(|(_, relation)| relation.is_some()).map(|(object, _)| object.id).collect();
    for (object, relation) in objects {
        let source = relation.filter(|_| object.kind == "TABLE").and_then(|id| reshaped.get(&id));
        for (source, binding) in
            source.iter().flat_map(|source| source.bindings.iter().map(move |binding| (source, binding)))
        {
            if !made.insert(&binding.name) {
                continue;
            }
            let ((mut sql, indexes), id) =
                (statements(source, binding, feeders[&binding.name] == 1, major), ids.next().unwrap_or_default());
            let (schema, tag) = (binding.name.schema.clone(), binding.name.name.clone());
            let named = SchemaObject { schema, tag, ..SchemaObject::default() };
            for (kind, index) in indexes {
                // Another source may be merging into the table before this one's copy has ended.
                match binding.rule.mode {
                    Mode::Merge => sql += &index,
                    _ => late.push(SchemaObject {
                        id: ids.next().unwrap_or_default(),
                        kind: kind.into(),
                        depends_on: vec![id],
                        sql: index,
                        ..named.clone()
                    }),
                }
            }
            let depends_on = object.depends_on.iter().copied().filter(|id| !relations.contains(id)).collect();
            all.push(SchemaObject {
                id,
                kind: "TABLE".into(),
                relation: Some(binding.name.clone()),
                linked: true,
                depends_on,
                sql,
                ..named
            });
        }
        if relation.is_some_and(|id| left_out.contains(&id)) || object.depends_on.iter().any(|id| gone.contains(id)) {
            gone.insert(object.id);
        } else {
            all.push(object);
        }
    }
    all.extend(late);
    all
}
