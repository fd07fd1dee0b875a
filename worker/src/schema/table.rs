//! Creating, altering and dropping one table on the target.

use syncline_common::definition::rule::Mode;
use syncline_common::pg::catalog::Table;
use syncline_common::pg::design::{Design, Parent, schema_creation};
use syncline_common::pg::{Sql, quote};
use syncline_common::{Fault, Result};

use super::{Editor, columns, parts};

/// Returns its id on the target.
pub async fn create(editor: &mut Editor<'_, impl Sql>, now: &Table) -> Result<u32> {
    let mut bare =
        Table { design: Design { parts: Vec::new(), inherits: Vec::new(), ..now.design.clone() }, ..now.clone() };
    for parent in &now.design.inherits {
        if let Some(found) = editor.find(&parent.name).await? {
            bare.columns.retain(|column| found.column(&column.name).is_none());
            bare.design.inherits.push(parent.clone());
        }
    }
    editor.must(&now.name, &bare.creation()).await?;
    let actual = editor.find(&now.name).await?.ok_or_else(|| gone(now))?;
    columns::fill(editor, &actual, None, now, false).await?;
    parts::add(editor, &actual, &bare, now, false).await.map(|()| actual.id)
}

/// The first copy makes unlogged tables, and leaves them alone. One that is still empty gives way to the logged table that
/// the source's has become. Returns whether it has gone.
pub async fn make_way(editor: &mut Editor<'_, impl Sql>, unlogged: &Table) -> Result<bool> {
    let table = unlogged.name.sql();
    if editor.session.value(&format!("SELECT 'row' FROM {table} LIMIT 1"), &[]).await?.is_some() {
        return Ok(false);
    } else if editor.attempt(&format!("DROP TABLE {table}")).await?.is_ok() {
        return Ok(true);
    }
    editor.wish(format!("table {}", unlogged.name), &format!("ALTER TABLE {table} SET LOGGED")).await.map(|()| false)
}

pub fn gone(table: &Table) -> Fault {
    Fault::Restart(format!("table {} is missing on the target", table.name))
}

/// Returns whether its rows must be copied again, though the source may have kept its own.
pub async fn alter(
    editor: &mut Editor<'_, impl Sql>,
    mut actual: Table,
    before: &Table,
    now: &Table,
    rewritten: bool,
) -> Result<bool> {
    if actual.name.schema != now.name.schema {
        let (creation, schema) = (schema_creation(&now.name.schema), quote::name(&now.name.schema));
        editor.must(&actual.name, &format!("{creation} ALTER TABLE {} SET SCHEMA {schema}", actual.name.sql())).await?;
        actual.name.schema.clone_from(&now.name.schema);
    }
    if actual.name != now.name {
        editor
            .must(&actual.name, &format!("ALTER TABLE {} RENAME TO {}", actual.name.sql(), quote::name(&now.name.name)))
            .await?;
        actual.name.clone_from(&now.name);
    }
    leave_parents(editor, &actual, before, now).await?;
    let referrers = parts::referrers(editor, &actual, before, now).await?;
    if now.mode() == Mode::Mirror {
        parts::remove(editor, &actual, before, now).await?;
    }
    columns::rename_and_drop(editor, &actual, before, now).await?;
    actual = editor.describe(actual.id).await?.ok_or_else(|| gone(now))?;
    let refill = columns::retype_and_add(editor, &actual, before, now, rewritten).await?;
    actual = editor.describe(actual.id).await?.ok_or_else(|| gone(now))?;
    columns::fill(editor, &actual, Some(before), now, rewritten || refill).await?;
    parts::add(editor, &actual, before, now, rewritten || refill).await?;
    parts::restore(editor, referrers).await?;
    join_parents(editor, &actual, before, now).await.map(|()| refill)
}

fn parents(table: &Table) -> impl Iterator<Item = &Parent> {
    table.design.partition_of.iter().chain(&table.design.inherits)
}

/// The parents of `table` that `other` does not have in the same way.
fn parents_unlike<'a>(table: &'a Table, other: &'a Table) -> impl Iterator<Item = &'a Parent> {
    parents(table).filter(|parent| {
        parents(other).all(|same| same.id != parent.id || same.bound.is_some() != parent.bound.is_some())
    })
}

async fn leave_parents(editor: &mut Editor<'_, impl Sql>, actual: &Table, before: &Table, now: &Table) -> Result<()> {
    let table = now.name.sql();
    for left in parents_unlike(before, now) {
        // A parent may have been renamed since.
        let own = parents(actual).find(|own| {
            own.name == left.name || (own.bound.is_some() && left.bound.is_some()) || actual.design.inherits.len() == 1
        });
        match own {
            Some(Parent { name, bound: Some(_), .. }) => {
                editor.must(&now.name, &format!("ALTER TABLE {} DETACH PARTITION {table}", name.sql())).await?
            }
            Some(Parent { name, .. }) => {
                editor.must(&now.name, &format!("ALTER TABLE {table} NO INHERIT {}", name.sql())).await?
            }
            None => {}
        }
    }
    Ok(())
}

async fn join_parents(editor: &mut Editor<'_, impl Sql>, actual: &Table, before: &Table, now: &Table) -> Result<()> {
    let table = now.name.sql();
    for Parent { name, bound, .. } in
        parents_unlike(now, before).filter(|joined| parents(actual).all(|own| own.name != joined.name))
    {
        let Some(bound) = bound else {
            editor.wish(format!("table {}", now.name), &format!("ALTER TABLE {table} INHERIT {}", name.sql())).await?;
            continue;
        };
        // The rows in its way may be its own, or the default partition's.
        let (sql, parent) =
            (format!("ALTER TABLE {} ATTACH PARTITION {table} {bound}", name.sql()), editor.find(name).await?);
        let mut outcome = editor.insist(actual.id, &sql, false).await?;
        if let (Err(_), Some(parent)) = (&outcome, parent) {
            outcome = editor.insist(parent.id, &sql, false).await?;
        }
        outcome.map_err(|refusal| editor.stop(&now.name, refusal))?;
    }
    Ok(())
}

/// Nothing of the target's own goes with it: a view or a foreign key of the user's stops the link instead.
pub async fn drop(editor: &mut Editor<'_, impl Sql>, actual: &Table) -> Result<()> {
    let referrers = format!(
        "SELECT string_agg(format('ALTER TABLE %s DROP CONSTRAINT %I;', conrelid::regclass, conname), '') FROM pg_constraint
         WHERE contype = 'f' AND conparentid = 0 AND (confrelid = {0} OR confrelid IN (SELECT relid FROM pg_partition_ancestors({0})))
           AND {1}",
        actual.id, parts::IS_THE_LINKS
    );
    let referrers = editor.session.value(&referrers, &[editor.link]).await?.unwrap_or_default();
    editor.must(&actual.name, &format!("{referrers} DROP TABLE {}", actual.name.sql())).await
}
