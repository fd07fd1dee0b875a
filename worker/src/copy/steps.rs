//! Which of the source's objects the target needs, and when. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use syncline_common::change::Name;
use syncline_common::pg::quote;
use syncline_common::supply::SchemaObject;

/// What `pg_dump` puts after the rows.
const AFTER_ROWS: [&str; 10] = [
    "INDEX",
    "CONSTRAINT",
    "INDEX ATTACH",
    "CHECK CONSTRAINT",
    "FK CONSTRAINT",
    "TRIGGER",
    "RULE",
    "POLICY",
    "ROW SECURITY",
    "STATISTICS",
];
/// Other objects that are part of a table.
const PARTS: [&str; 5] = ["DEFAULT", "TABLE ATTACH", "SEQUENCE OWNED BY", "SEQUENCE", "COMMENT"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Before the rows, in order.
    Early,
    /// After the rows, side by side.
    Index,
    /// Making constraints of some of those indexes.
    Key,
    Analyze,
    /// Once import has passed every table's snapshot, in order.
    Late,
}

/// What follows if a step fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Need {
    /// The link stops.
    Essential,
    /// `status` names it.
    Wanted,
    Incidental,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub phase: Phase,
    pub need: Need,
    pub object: String,
    /// Whether an object of the same name will do. An index of another table will not.
    pub may_exist: bool,
    /// The table that it creates, and those that it needs.
    pub creates: Option<Name>,
    pub needs: Vec<Name>,
    pub sql: String,
}

pub fn analyze(table: &Name) -> Step {
    Step {
        phase: Phase::Analyze,
        need: Need::Incidental,
        object: format!("statistics of {table}"),
        may_exist: false,
        creates: None,
        needs: Vec::new(),
        sql: format!("ANALYZE {}", table.sql()),
    }
}

pub fn late(object: String, sql: String) -> Step {
    Step { phase: Phase::Late, need: Need::Wanted, object, may_exist: true, creates: None, needs: Vec::new(), sql }
}

/// Checks a foreign key of the target's table of this id, if it is still there by then.
pub fn validation(table: u32, key: &str) -> Step {
    let body = format!(
        "BEGIN EXECUTE coalesce((SELECT pg_catalog.format('ALTER TABLE %s VALIDATE CONSTRAINT %I', conrelid::pg_catalog.regclass, conname)
         FROM pg_catalog.pg_constraint WHERE conrelid = {table} AND conname = {}), ''); END",
        quote::literal(key)
    );
    late(format!("a valid foreign key {}", quote::shown(key)), format!("DO {}", quote::literal(&body)))
}

/// A table that the target already has is the user's own design, so it gets none of its source's indexes,
/// constraints or triggers.
pub fn plan(objects: &[SchemaObject], exists: impl Fn(&Name) -> bool) -> Vec<Step> {
    let by_id: BTreeMap<u32, &SchemaObject> = objects.iter().map(|object| (object.id, object)).collect();
    let present = |object: &SchemaObject| object.relation.as_ref().is_some_and(&exists);
    let attachments = objects.iter().filter(|object| object.kind == "TABLE ATTACH");
    let attached: BTreeSet<u32> = attachments.flat_map(|object| object.depends_on.iter().copied()).collect();

    let (mut steps, mut created, mut postponed, mut after_rows) = (Vec::new(), BTreeSet::new(), BTreeSet::new(), false);
    for object in objects {
        let kind = object.kind.as_str();
        after_rows |= AFTER_ROWS.contains(&kind);
        let depends_on = || object.depends_on.iter().filter_map(|id| by_id.get(id).copied());
        let tables: Vec<_> =
            depends_on().filter(|other| other.relation.is_some() && other.kind != "SEQUENCE").collect();
        let is_part =
            (AFTER_ROWS.contains(&kind) || PARTS.contains(&kind)) && !(kind == "SEQUENCE" && tables.is_empty());
        let wanted = match (is_part, tables.is_empty()) {
            (true, false) => tables.iter().any(|table| created.contains(&table.id)),
            (true, true) => depends_on().any(|other| created.contains(&other.id)),
            (false, _) => true,
        };
        if !wanted || (present(object) && !is_part) {
            continue;
        }
        created.insert(object.id);
        let independent = !object.depends_on.iter().any(|id| postponed.contains(id));
        let phase = match kind {
            _ if !after_rows => Phase::Early,
            "INDEX" | "CONSTRAINT" if independent => Phase::Index,
            _ => Phase::Late,
        };
        postponed.extend((phase == Phase::Late).then_some(object.id));
        let need = match kind {
            "COMMENT" => Need::Incidental,
            "TABLE" if object.linked => Need::Essential,
            "CONSTRAINT" | "TABLE ATTACH" if tables.iter().any(|table| table.linked) => Need::Essential,
            _ => Need::Wanted,
        };
        let place = if object.schema == "-" { String::new() } else { format!("{}.", object.schema) };
        let name = quote::one_line(&format!("{} {place}{}", kind.to_lowercase(), object.tag));
        // A partition that is attached to a parent with indexes gets its own at once.
        let may_exist = !is_part || tables.iter().any(|table| attached.contains(&table.id));
        let creates = object.relation.clone().filter(|_| kind == "TABLE");
        let needs = tables.iter().filter_map(|table| table.relation.clone()).collect();
        let step = Step { phase, need, object: name, may_exist, creates, needs, sql: without_replica_firing(object) };
        let is_plain = !may_exist && tables.iter().all(|table| !table.sql.contains("\nPARTITION BY "));
        match index_then_key(&step.sql).filter(|_| phase == Phase::Index && is_plain) {
            Some([index, key]) => {
                steps.extend([Step { sql: index, ..step.clone() }, Step { phase: Phase::Key, sql: key, ..step }])
            }
            None => steps.push(step),
        }
    }
    steps
}

/// Adding a key locks its table against all else, where indexes can be built side by side. So one that is as plain as
/// most is added in two steps.
fn index_then_key(sql: &str) -> Option<[String; 2]> {
    static PLAIN: LazyLock<Regex> = LazyLock::new(|| {
        let name = r#"(?:\w+|"\w+")"#;
        let key = format!(r"ADD CONSTRAINT ({name}) (PRIMARY KEY|UNIQUE) (\({name}(?:, {name})*\))");
        Regex::new(&format!(r"^\s*ALTER TABLE ONLY ({name}\.{name})\s+{key};\s*$")).expect("the pattern is sound")
    });
    let (_, [table, name, kind, columns]) = PLAIN.captures(sql)?.extract();
    Some([
        format!("CREATE UNIQUE INDEX {name} ON {table} {columns}"),
        format!("ALTER TABLE ONLY {table} ADD CONSTRAINT {name} {kind} USING INDEX {name}"),
    ])
}

/// The steps for tables that an earlier attempt did not get to create. The source may have changed since, so these
/// are planned afresh.
pub fn of_uncreated_tables(steps: &BTreeMap<i32, Step>) -> Vec<i32> {
    let uncreated: BTreeSet<&Name> = steps.values().filter_map(|step| step.creates.as_ref()).collect();
    let concerned = |step: &Step| step.creates.is_some() || step.needs.iter().any(|name| uncreated.contains(name));
    steps.iter().filter(|(_, step)| concerned(step)).map(|(number, _)| *number).collect()
}

/// What a trigger or a rule did on the source arrives as rows, so it must not fire on import as well.
fn without_replica_firing(object: &SchemaObject) -> String {
    let firing = [" ENABLE ALWAYS ", " ENABLE REPLICA "];
    match object.sql.rsplit_once("\nALTER TABLE ") {
        Some((creation, last))
            if ["TRIGGER", "RULE"].contains(&&*object.kind) && firing.iter().any(|f| last.contains(f)) =>
        {
            creation.into()
        }
        _ => object.sql.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schema() -> Vec<SchemaObject> {
        let objects: [(&str, &str, &[u32]); 10] = [
            ("TYPE", "mood", &[]),
            ("FUNCTION", "unrelated", &[]),
            ("TABLE", "old", &[]),
            ("TABLE", "new", &[0]),
            ("SEQUENCE", "old_id_seq", &[2]),
            ("DEFAULT", "old id", &[4, 2]),
            ("CONSTRAINT", "new new_pkey", &[3]),
            ("INDEX", "old_index", &[2]),
            ("TRIGGER", "new audit", &[3]),
            ("FK CONSTRAINT", "new fk", &[2, 3]),
        ];
        let object = |(id, (kind, tag, depends_on)): (u32, (&str, &str, &[u32]))| {
            let relation = ["TABLE", "SEQUENCE"].contains(&kind).then(|| Name::new("s", tag));
            let sql = "CREATE;\nALTER TABLE s.new ENABLE ALWAYS TRIGGER audit;\n".into();
            let (kind, tag, schema, linked) = (kind.into(), tag.into(), "s".into(), relation.is_some());
            SchemaObject { id, kind, schema, tag, relation, linked, depends_on: depends_on.into(), sql }
        };
        (0..).zip(objects).map(object).collect()
    }

    #[test]
    fn only_a_plain_key_is_added_in_two_steps() {
        let dumped = |key: &str| format!("ALTER TABLE ONLY s.\"T\"\n    ADD CONSTRAINT k {key};\n");
        let steps = [
            "CREATE UNIQUE INDEX k ON s.\"T\" (a, \"order\")",
            "ALTER TABLE ONLY s.\"T\" ADD CONSTRAINT k PRIMARY KEY USING INDEX k",
        ];
        assert_eq!(index_then_key(&dumped("PRIMARY KEY (a, \"order\")")).unwrap(), steps);
        for key in ["UNIQUE (a) DEFERRABLE", "UNIQUE NULLS NOT DISTINCT (a)", "PRIMARY KEY (a, b WITHOUT OVERLAPS)"] {
            assert_eq!(index_then_key(&dumped(key)), None);
        }
    }

    #[test]
    fn an_existing_table_is_left_as_it_is() {
        let steps = plan(&schema(), |name| name.name == "old");
        let expected = [
            ("type s.mood", Phase::Early, Need::Wanted),
            ("function s.unrelated", Phase::Early, Need::Wanted),
            ("table s.new", Phase::Early, Need::Essential),
            ("constraint s.new new_pkey", Phase::Index, Need::Essential),
            ("trigger s.new audit", Phase::Late, Need::Wanted),
            ("fk constraint s.new fk", Phase::Late, Need::Wanted),
        ];
        assert_eq!(steps.iter().map(|step| (&*step.object, step.phase, step.need)).collect::<Vec<_>>(), expected);
        assert_eq!(steps[4].sql, "CREATE;");
    }
}
