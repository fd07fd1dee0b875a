//! Taking a source table's rows out of the target, and no other source's. No I/O.

use std::collections::BTreeSet;

use syncline_common::change::Name;
use syncline_common::conflict::Conflict;
use syncline_common::definition::rule::Mode;
use syncline_common::pg::catalog::Table;
use syncline_common::pg::{quote, to_json};

use super::table::Target;

/// Statements that empty tables. TRUNCATE refuses a table that a foreign key points at from outside its list, and
/// CASCADE would empty tables that the source did not; DELETE does neither.
fn whole(targets: &[&Target]) -> String {
    let listed: BTreeSet<u32> = targets.iter().flat_map(|target| target.traits.family.iter().copied()).collect();
    if targets.iter().flat_map(|target| &target.traits.referrers).all(|referrer| listed.contains(referrer)) {
        format!(
            "TRUNCATE {};",
            quote::join(BTreeSet::from_iter(targets.iter().map(|target| target.table.only())), ", ")
        )
    } else {
        targets.iter().map(|target| format!("DELETE FROM {};", target.table.only())).collect()
    }
}

/// One statement, so that skipping it skips all of it. `rivals` is a condition on another record of the same table.
fn guarded(link: &str, emptied: &[(&Table, &Target)], rivals: &str, statements: &str) -> String {
    let (link, own) = (quote::literal(link), quote::join(emptied.iter().map(|(source, _)| source.linked_id()), ","));
    let targets = quote::ids(emptied.iter().map(|(_, target)| target.table.id));
    let body = format!(
        "DECLARE syncline_shared pg_catalog.regclass := (
            SELECT target FROM syncline.target_tables
            WHERE target::pg_catalog.oid = ANY ('{targets}') AND NOT (link = {link} AND (id = ANY ('{{{own}}}') OR snapshot IS NULL)) AND {rivals} LIMIT 1);
         BEGIN
            IF syncline_shared IS NOT NULL THEN
                RAISE 'table % also holds the rows of other source tables, which no constant tells apart from these', syncline_shared USING ERRCODE = '0A000';
            END IF;
            {statements}
         END"
    );
    format!("DO {}", quote::literal(&body))
}

/// Whether `own_rows` has refused a TRUNCATE.
pub fn is_unsafe(conflict: &Conflict) -> bool {
    conflict.operation == "truncate" && conflict.sqlstate == "0A000"
}

/// Whether `own_rows` can tell which rows of a merge table came from this source.
pub fn can_tell_apart(source: &Table) -> bool {
    own_condition(source).is_some()
}

/// The condition on merge table `t` that holds for this source's rows.
pub fn own_condition(source: &Table) -> Option<String> {
    let constants = source.mapped.as_ref().map(|mapped| &mapped.constants).filter(|constants| !constants.is_empty())?;
    Some(quote::join(
        constants.iter().map(|(name, value)| format!("t.{} = {}", quote::name(name), quote::literal(value))),
        " AND ",
    ))
}

/// Source tables for which this is equal have rows on the target that cannot be told apart.
pub fn family(source: &Table) -> (&Name, Option<String>) {
    (&source.name, own_condition(source).filter(|_| source.mode() == Mode::Merge))
}

/// As `own_rows`, for one table whose readers go on seeing the rows until the transaction commits.
pub fn unseen(link: &str, source: &Table, target: &Target) -> String {
    match source.mode() {
        Mode::Merge => own_rows(link, &[(source, target)]).join(";"),
        _ => guarded(link, &[(source, target)], "true", &format!("DELETE FROM {};", target.table.only())),
    }
}

/// Statements that remove these source tables' rows from their targets, or fail where they might remove others.
pub fn own_rows(link: &str, emptied: &[(&Table, &Target)]) -> Vec<String> {
    let (merged, mirrored): (Vec<_>, Vec<_>) =
        emptied.iter().copied().partition(|(source, _)| source.mode() == Mode::Merge);
    let targets: Vec<&Target> = mirrored.iter().map(|(_, target)| *target).collect();
    let mut statements: Vec<String> =
        (!targets.is_empty()).then(|| guarded(link, &mirrored, "true", &whole(&targets))).into_iter().collect();
    let mut done = BTreeSet::new();
    for (source, target) in &merged {
        let Some(constants) = source
            .mapped
            .as_ref()
            .map(|mapped| &mapped.constants)
            .filter(|constants| done.insert((target.table.id, *constants)))
        else {
            continue;
        };
        if constants.is_empty() {
            let message = format!("merge table {} has no constant that tells this source's rows apart", source.name);
            statements.push(format!(
                "DO {}",
                quote::literal(&format!(
                    "BEGIN RAISE USING MESSAGE = {}, ERRCODE = '0A000'; END",
                    quote::literal(&message)
                ))
            ));
            continue;
        }
        let equal = own_condition(source).unwrap_or_default();
        let alike = format!(
            "NOT EXISTS (SELECT FROM pg_catalog.json_each_text({}) AS own WHERE own.value <> (source -> 'mapped' -> 'constants' ->> own.key))",
            quote::literal(&to_json(constants))
        );
        let together: Vec<_> = merged.iter().copied().filter(|(_, other)| other.table.id == target.table.id).collect();
        statements.push(guarded(
            link,
            &together,
            &alike,
            &format!("DELETE FROM {} AS t WHERE {equal};", target.table.only()),
        ));
    }
    statements
}
