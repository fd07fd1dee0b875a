//! Bringing a table's constraints, indexes, triggers and policies in line.

use serde::Deserialize;
use syncline_common::Result;
use syncline_common::change::Name;
use syncline_common::pg::catalog::Table;
use syncline_common::pg::design::{Part, PartKind};
use syncline_common::pg::{Sql, quote};

use super::Editor;
use crate::copy::steps;

const UNCHECKED: &str = " NOT VALID";

/// Whether the current row of `pg_constraint` is on a table that link `$1` feeds, or on one that a first copy makes with no rows.
pub const IS_THE_LINKS: &str = "(
    EXISTS (SELECT FROM syncline.target_tables WHERE link = $1 AND (target = conrelid OR target IN (SELECT relid FROM pg_partition_tree(conrelid))))
    OR (SELECT relpersistence = 'u' OR relkind = 'p' AND (SELECT count(*) FROM pg_partition_tree(oid)) = 1 FROM pg_class WHERE oid = conrelid))";

/// A foreign key that points at a table.
#[derive(Deserialize)]
pub struct Referrer {
    table: u32,
    name: String,
    addition: String,
    is_the_links: bool,
}

/// The same part in another description of the source's table. A new type has an index built anew, under its old name.
fn counterpart<'a>(table: &'a Table, part: &Part) -> Option<&'a Part> {
    let alike = || table.design.parts.iter().filter(|other| other.kind == part.kind);
    alike()
        .find(|other| other.id == part.id)
        .or_else(|| alike().find(|other| (&other.name, &other.definition) == (&part.name, &part.definition)))
}

/// The target's own. It names the indexes of partitions by itself, so those may only be known by their definitions.
fn own<'a>(actual: &'a Table, source: &Table, part: &Part) -> Option<&'a Part> {
    let alike = || actual.design.parts.iter().filter(|own| own.kind == part.kind);
    let is_unclaimed = |own: &Part| source.design.parts.iter().all(|other| other.name != own.name);
    alike()
        .find(|own| own.name == part.name)
        .or_else(|| alike().find(|own| own.definition == part.definition && is_unclaimed(own)))
}

fn shown(table: &Table, part: &Part) -> String {
    format!("{} on table {}", quote::shown(&part.name), table.name)
}

pub async fn remove(editor: &mut Editor<'_, impl Sql>, actual: &Table, before: &Table, now: &Table) -> Result<()> {
    for part in before.design.parts.iter().filter(|part| counterpart(now, part).is_none()) {
        if let Some(own) = own(actual, before, part).filter(|own| !own.inherited) {
            editor.wish(shown(now, part), &own.removal(&now.name)).await?;
        }
    }
    Ok(())
}

pub async fn add(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    before: &Table,
    now: &Table,
    rewritten: bool,
) -> Result<()> {
    let mut parts: Vec<&Part> = now.design.parts.iter().collect();
    parts.sort_by_key(|part| part.kind);
    let has_parents = actual.design.partition_of.is_some() || !actual.design.inherits.is_empty();
    for part in parts {
        let (table, name, old) = (now.name.sql(), quote::name(&part.name), counterpart(before, part));
        if old.is_some_and(|old| (&old.name, &old.definition) == (&part.name, &part.definition)) {
            continue;
        }
        let found = old
            .and_then(|old| own(actual, before, old))
            .or_else(|| own(actual, now, part).filter(|own| own.name == part.name));
        let renaming = |own: &Part| match part.kind {
            PartKind::Index | PartKind::UniqueIndex => {
                format!("ALTER INDEX {} RENAME TO {name}", Name::new(&now.name.schema, &own.name).sql())
            }
            _ => format!("ALTER TABLE {table} RENAME CONSTRAINT {} TO {name}", quote::name(&own.name)),
        };
        let is_unchecked = |own: &Part| own.definition.strip_suffix(UNCHECKED) == Some(&part.definition);
        let sql = match found {
            Some(own)
                if own.name != part.name
                    && part.kind <= PartKind::ForeignKey
                    && (own.definition == part.definition || is_unchecked(own)) =>
            {
                renaming(own)
            }
            // One of the target's own that has this name is left as it is, and so is one that a rename has only reworded.
            Some(own) if old.is_none() || own.definition == part.definition => continue,
            Some(own) if is_unchecked(own) && old.is_some_and(|old| !old.definition.ends_with(UNCHECKED)) => continue,
            Some(own) if is_unchecked(own) => format!("ALTER TABLE {table} VALIDATE CONSTRAINT {name}"),
            _ if part.inherited && has_parents => continue,
            Some(_) if part.kind == PartKind::Ownership => part.addition(&now.name),
            Some(own) => own.removal(&now.name) + &part.addition(&now.name),
            None if old.is_some() => continue,
            None => part.addition(&now.name),
        };
        if part.kind != PartKind::ForeignKey {
            let outcome = editor.insist(actual.id, &sql, rewritten).await?;
            editor.note(shown(now, part), outcome).await?;
        } else if editor.attempt(&sql).await?.is_err() {
            postpone(editor, actual, now, part, found.is_some()).await?;
        }
    }
    Ok(())
}

/// The foreign keys that may go with a key which is about to be replaced.
pub async fn referrers(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    before: &Table,
    now: &Table,
) -> Result<Vec<Referrer>> {
    if before.design.parts.iter().all(|part| part.kind > PartKind::UniqueIndex || now.design.parts.contains(part)) {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT coalesce(json_agg(json_build_object('table', conrelid::int8, 'name', conname, 'is_the_links', {IS_THE_LINKS},
             'addition', format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid)))), '[]')::text
         FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 AND confrelid = {}",
        actual.id
    );
    let mut found: Vec<Referrer> = editor.session.json(&sql, &[editor.link]).await?;
    found.retain(|key| key.table != actual.id || now.design.parts.iter().any(|part| part.name == key.name));
    Ok(found)
}

/// Puts back those that have gone. One of the link's that has no key to rest on any more is gone on the source too.
pub async fn restore(editor: &mut Editor<'_, impl Sql>, referrers: Vec<Referrer>) -> Result<()> {
    for Referrer { table, name, addition, is_the_links } in referrers {
        let exists = format!("SELECT conname::text FROM pg_constraint WHERE conrelid = {table} AND conname = $1::name");
        if editor.session.value(&exists, &[&name]).await?.is_some() {
            continue;
        }
        let outcome = editor.attempt(&addition).await?;
        if outcome.is_err() && editor.attempt(&(addition + UNCHECKED)).await?.is_ok() {
            editor.later(steps::validation(table, &name)).await?;
        } else if !is_the_links {
            editor
                .note(format!("the key under foreign key {}, which went with it,", quote::shown(&name)), outcome)
                .await?;
        }
    }
    Ok(())
}

/// One of a foreign key's tables may be stale, ahead of the other, or still to be created.
async fn postpone(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    now: &Table,
    key: &Part,
    exists: bool,
) -> Result<()> {
    let unchecked = Part { definition: key.definition.clone() + UNCHECKED, ..key.clone() };
    let step = match exists || editor.attempt(&unchecked.addition(&now.name)).await?.is_ok() {
        true => steps::validation(actual.id, &key.name),
        false => steps::late(shown(now, key), key.addition(&now.name)),
    };
    editor.later(step).await
}
