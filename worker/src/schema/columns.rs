//! Bringing a table's columns in line. A merge or history table also holds rows that the source's change did not touch,
//! so there a column is never made stricter, and stays for as long as anything may need it.

use syncline_common::definition::rule::Mode;
use syncline_common::pg::catalog::{Column, Filled, Table};
use syncline_common::pg::{Sql, quote};
use syncline_common::{Fault, Result};

use super::{Editor, rules};
use crate::target::emptying;

fn altering(table: &Table, column: &str) -> String {
    format!("ALTER TABLE {} ALTER {}", table.name.sql(), quote::name(column))
}

fn shown(table: &Table, column: &Column) -> String {
    format!("column {} of table {}", quote::shown(&column.name), table.name)
}

pub async fn rename_and_drop(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    before: &Table,
    now: &Table,
) -> Result<()> {
    let table = now.name.sql();
    // A generated column comes after those that it is made of.
    for old in before.columns.iter().rev() {
        let Some(own) = actual.column(&old.name) else { continue };
        let name = quote::name(&old.name);
        match now.counterpart(old) {
            Some(new) if new.name == old.name => continue,
            Some(new) if now.mode() == Mode::Merge => {
                let (new_name, declared) = (quote::name(&new.name), &own.declared);
                let change = || {
                    format!(
                        "had a column renamed to {}, in rows that no constant tells from other sources',",
                        quote::shown(&new.name)
                    )
                };
                let moving = emptying::own_condition(now)
                    .ok_or_else(|| Fault::SchemaChanged { table: now.name.to_string(), change: change() })?;
                let sql = format!(
                    "ALTER TABLE {table} ADD IF NOT EXISTS {new_name} {declared}; UPDATE {table} AS t SET {new_name} = {name} WHERE {moving}"
                );
                editor.must(&now.name, &sql).await?;
            }
            Some(new) if actual.column(&new.name).is_none() => {
                editor
                    .must(&now.name, &format!("ALTER TABLE {table} RENAME {name} TO {}", quote::name(&new.name)))
                    .await?;
                continue;
            }
            Some(_) => continue,
            None => {}
        }
        let stays = match now.mode() {
            // What a child inherits under this name is its parent's to drop, and may be a new column.
            Mode::Mirror if is_inherited(editor, actual, own).await? => continue,
            Mode::Mirror => old.number < 0,
            Mode::Merge => old.number < 0 || is_fed_by_others(editor, actual, now, &old.name).await?,
            Mode::History => true,
        };
        if !stays {
            editor.must(&now.name, &format!("ALTER TABLE {table} DROP {name}")).await?;
        } else if own.not_null {
            editor.wish(shown(now, old), &format!("{} DROP NOT NULL", altering(now, &old.name))).await?;
        }
    }
    Ok(())
}

/// Whether a table that is left alone has values under the name of a column that the source has just added empty.
pub async fn hold_old_values(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    before: &Table,
    now: &Table,
) -> Result<bool> {
    let empty = rules::added(before, now)
        .filter(|column| now.mode() == Mode::Mirror && !column.generated() && now.design_of(column).backfill.is_none());
    let names = quote::join(empty.map(|column| quote::name(&column.name)), ", ");
    let sql = format!("SELECT 'row' FROM {} WHERE num_nonnulls({names}) > 0 LIMIT 1", actual.only());
    Ok(!names.is_empty() && editor.session.value(&sql, &[]).await?.is_some())
}

async fn is_inherited(editor: &mut Editor<'_, impl Sql>, actual: &Table, own: &Column) -> Result<bool> {
    let sql = format!(
        "SELECT (attinhcount > 0)::text FROM pg_attribute WHERE (attrelid, attnum) = ({}, {})",
        actual.id, own.number
    );
    Ok(editor.session.json::<Option<bool>>(&sql, &[]).await?.unwrap_or_default())
}

async fn is_fed_by_others(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    now: &Table,
    column: &str,
) -> Result<bool> {
    let sql = format!(
        "SELECT EXISTS (SELECT FROM syncline.target_tables, json_array_elements(source -> 'columns') AS fed
         WHERE target = {}::oid AND (link, id) <> ($1, {}) AND fed ->> 'name' = $2)::text",
        actual.id,
        now.linked_id()
    );
    editor.session.json(&sql, &[editor.link, column]).await
}

/// Returns whether the rows must be copied again.
pub async fn retype_and_add(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    before: &Table,
    now: &Table,
    rewritten: bool,
) -> Result<bool> {
    let mut refill = false;
    for column in &now.columns {
        let (old, Some(own)) = (before.counterpart(column), actual.column(&column.name)) else { continue };
        let (design, altering) = (now.design_of(column), altering(now, &column.name));
        if let Some(old) = old.filter(|_| !own.generated()) {
            // What filled it may not suit its new type.
            if before.design_of(old).identity.is_some()
                && design.identity.is_none()
                && now.design.partition_of.is_none()
            {
                editor.wish(shown(now, column), &format!("{altering} DROP IDENTITY IF EXISTS")).await?;
            } else if old.type_id != column.type_id
                && before.design_of(old).expression.is_some()
                && own.declared != column.declared
            {
                editor.wish(shown(now, column), &format!("{altering} DROP DEFAULT")).await?;
            }
        } else if own.generated() && !column.generated() && old.is_some_and(Column::generated) {
            editor.must(&now.name, &format!("{altering} DROP EXPRESSION")).await?;
        }
        let changed = match old {
            Some(old) => {
                (old.type_id, old.modifier, &old.collation) != (column.type_id, column.modifier, &column.collation)
            }
            None => now.mode() == Mode::History && column.number > 0,
        };
        if changed && own.full_type() != column.full_type() {
            refill |= retype(editor, actual, now, column, rewritten).await?;
        }
    }
    for column in rules::added(before, now) {
        if actual.column(&column.name).is_none() {
            add(editor, actual, now, column, rewritten).await?;
        }
        if let (Mode::Merge, Some(value), Some(own_rows)) =
            (now.mode(), &now.design_of(column).backfill, emptying::own_condition(now))
        {
            let (table, name, value) = (now.name.sql(), quote::name(&column.name), quote::literal(value));
            editor.must(&now.name, &format!("UPDATE {table} AS t SET {name} = {value} WHERE {own_rows}")).await?;
        }
    }
    Ok(refill)
}

/// The source's USING is not known here. Where it mattered, the source has rewritten the table, and a copy follows.
async fn retype(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    now: &Table,
    column: &Column,
    rewritten: bool,
) -> Result<bool> {
    let (altering, name) = (altering(now, &column.name), quote::name(&column.name));
    let wanted = match now.mode() {
        Mode::Mirror => column.full_type(),
        // With no length or scale, nothing that is there already is rounded.
        _ => column.unbounded.clone(),
    };
    let plainly = format!("{altering} TYPE {wanted}");
    let by_text = format!(
        "{plainly} USING {name}::pg_catalog.text::{}",
        if now.mode() == Mode::Mirror { &column.declared } else { &wanted }
    );
    if now.mode() == Mode::Mirror && editor.despite_foreign_keys(actual.id, &plainly).await?.is_ok() {
        return Ok(false);
    }
    match editor.despite_foreign_keys(actual.id, &by_text).await? {
        Ok(()) => Ok(now.mode() == Mode::Mirror),
        Err(_) if now.mode() != Mode::Mirror => {
            editor.must(&now.name, &format!("{altering} TYPE pg_catalog.text")).await.map(|()| false)
        }
        Err(_) => {
            let outcome = editor.insist(actual.id, &format!("{plainly} USING NULL"), rewritten).await?;
            outcome.map(|()| true).map_err(|refusal| editor.stop(&now.name, refusal))
        }
    }
}

async fn add(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    now: &Table,
    column: &Column,
    rewritten: bool,
) -> Result<()> {
    // A partition can get a column only from the top.
    let root = format!("SELECT coalesce(pg_partition_root({0}), {0})::text", actual.id);
    let (root, name) = (editor.session.value(&root, &[]).await?.unwrap_or_default(), quote::name(&column.name));
    let (design, required) = (now.design_of(column), if column.not_null { "NOT NULL" } else { "" });
    let filling = match &design.backfill {
        // With no constant, the rows of all sources get it, also those that are yet to come.
        Some(value) if now.mode() == Mode::Merge && !emptying::can_tell_apart(now) => {
            format!("DEFAULT {}", quote::literal(value))
        }
        _ if now.mode() != Mode::Mirror => String::new(),
        _ if column.generated() || design.identity.is_some() || rewritten => now.filling_of(column).unwrap_or_default(),
        Some(value) => format!("DEFAULT {} {required}", quote::literal(value)),
        None => "DEFAULT NULL".into(),
    };
    let outcome = editor
        .insist(actual.id, &format!("ALTER TABLE {root} ADD {name} {} {filling}", column.full_type()), rewritten)
        .await?;
    outcome.map_err(|refusal| editor.stop(&now.name, refusal))
}

/// Sets defaults, identities and NOT NULL, where the source has changed them. With no `before`, it sets all.
pub async fn fill(
    editor: &mut Editor<'_, impl Sql>,
    actual: &Table,
    before: Option<&Table>,
    now: &Table,
    rewritten: bool,
) -> Result<()> {
    for column in &now.columns {
        let Some(own) = actual.column(&column.name) else { continue };
        let old = before.and_then(|before| before.counterpart(column).map(|old| (old, before.design_of(old))));
        let (design, there, shown) = (now.design_of(column), actual.design_of(own), shown(now, column));
        let (altering, only) = (
            altering(now, &column.name),
            format!("ALTER TABLE ONLY {} ALTER {}", now.name.sql(), quote::name(&column.name)),
        );

        if own.not_null != column.not_null && old.is_none_or(|(old, _)| old.not_null != column.not_null) {
            if !column.not_null {
                editor.wish(&shown, &format!("{altering} DROP NOT NULL")).await?;
            } else if now.mode() == Mode::Mirror {
                let outcome = editor.insist(actual.id, &format!("{altering} SET NOT NULL"), rewritten).await?;
                editor.note(&shown, outcome).await?;
            }
        }
        if now.mode() == Mode::Mirror
            && there.expression != design.expression
            && old.is_none_or(|(was, old)| old.expression != design.expression || was.type_id != column.type_id)
        {
            match &design.expression {
                Some(_) if own.generated() && old.is_none_or(|(_, old)| old.expression == design.expression) => {}
                Some(expression) if own.generated() => {
                    editor.must(&now.name, &format!("{altering} SET EXPRESSION AS ({expression})")).await?
                }
                Some(expression) => editor.wish(&shown, &format!("{only} SET DEFAULT {expression}")).await?,
                None => editor.wish(&shown, &format!("{only} DROP DEFAULT")).await?,
            }
        }
        let kind =
            |column: &Column, identity: &Option<String>| identity.as_ref().map(|_| column.filled == Filled::Identity);
        let wanted = kind(column, &design.identity).filter(|_| now.design.partition_of.is_none());
        if wanted != kind(own, &there.identity) && old.is_none_or(|(old, design)| kind(old, &design.identity) != wanted)
        {
            match (wanted, &there.identity) {
                (Some(always), Some(_)) => {
                    editor
                        .wish(
                            &shown,
                            &format!("{altering} SET GENERATED {}", if always { "ALWAYS" } else { "BY DEFAULT" }),
                        )
                        .await?
                }
                (Some(_), None) => {
                    editor
                        .wish(&shown, &format!("{altering} ADD {}", now.filling_of(column).unwrap_or_default()))
                        .await?
                }
                (None, _) => {}
            }
        }
    }
    Ok(())
}
