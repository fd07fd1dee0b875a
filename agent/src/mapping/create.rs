//! Putting tables of the mapped shape in place of those that `pg_dump` wrote. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::definition::rule::Mode;
use syncline_common::pg::catalog::Table;
use syncline_common::pg::design::PartKind;
use syncline_common::supply::SchemaObject;

/// `objects` come with their ids in `pg_class`, and so does each source table in `reshaped`, with what rules make of it.
/// Those in `left_out` go, with all that depends on them.
pub fn reshape(
    objects: Vec<(SchemaObject, Option<u32>)>,
    reshaped: &BTreeMap<u32, Vec<Table>>,
    left_out: &BTreeSet<u32>,
) -> Vec<SchemaObject> {
    let mut ids = objects.iter().map(|(object, _)| object.id).max().unwrap_or_default() + 1..;
    let (mut all, mut late, mut gone, mut made) = (Vec::new(), Vec::new(), BTreeSet::new(), BTreeSet::new());
    let relations: BTreeSet<u32> =
        objects.iter().filter(|(_, relation)| relation.is_some()).map(|(object, _)| object.id).collect();
    for (object, relation) in objects {
        let source = relation.filter(|_| object.kind == "TABLE").and_then(|id| reshaped.get(&id));
        for table in source.into_iter().flatten().filter(|table| made.insert(&table.name)) {
            let (mut sql, id) = (table.creation(), ids.next().unwrap_or_default());
            let named = SchemaObject {
                schema: table.name.schema.clone(),
                tag: table.name.name.clone(),
                ..SchemaObject::default()
            };
            for part in &table.design.parts {
                let (kind, index) = (
                    if part.kind == PartKind::Constraint { "CONSTRAINT" } else { "INDEX" },
                    part.addition(&table.name),
                );
                // Another source may be merging into the table before this one's copy has ended.
                match table.mode() {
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
                relation: Some(table.name.clone()),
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
