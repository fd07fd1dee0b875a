//! Schemas, types, sequences, functions, views and extensions. Most failures here are only noted: a table that needs
//! the object stops the link by itself, and names that note.

use syncline_common::pg::design::{Member, Object, ObjectKind, schema_creation};
use syncline_common::pg::{Sql, quote};
use syncline_common::{Fault, Result};

use super::Editor;

fn shown(object: &Object) -> String {
    format!("{} {}", object.kind.word().to_lowercase(), object.identity)
}

async fn exists(editor: &mut Editor<'_, impl Sql>, object: &Object) -> Result<bool> {
    let lookup = match object.kind {
        ObjectKind::Schema => "to_regnamespace($1)",
        ObjectKind::Extension => "(SELECT oid FROM pg_extension WHERE quote_ident(extname) = $1)",
        ObjectKind::Collation => "to_regcollation($1)",
        ObjectKind::Enum | ObjectKind::Composite | ObjectKind::Range | ObjectKind::Domain => "to_regtype($1)",
        // Before version 16, `to_regprocedure` fails if an argument's type is missing.
        ObjectKind::Routine => {
            "(SELECT min(oid) FROM pg_proc WHERE proname = $2::name AND (pg_identify_object(tableoid, oid, 0)).identity = $1)"
        }
        ObjectKind::Sequence | ObjectKind::View | ObjectKind::MaterializedView | ObjectKind::PartitionedTable => {
            "to_regclass($1)"
        }
    };
    editor.session.json(&format!("SELECT ({lookup} IS NOT NULL)::text"), &[&object.identity, &object.name]).await
}

/// Makes what the target lacks of them.
pub async fn provide(editor: &mut Editor<'_, impl Sql>, objects: &[Object]) -> Result<()> {
    for object in objects {
        if exists(editor, object).await? {
            add_labels(editor, object).await?;
        } else if let Some(creation) = &object.creation {
            let schema = object.schema.as_deref().map(schema_creation).unwrap_or_default();
            match object.kind {
                ObjectKind::Enum => with_labels(editor, object, &format!("{schema} {creation}")).await?,
                _ => editor.wish(shown(object), &format!("{schema} {creation}")).await?,
            }
        }
    }
    Ok(())
}

pub async fn change(editor: &mut Editor<'_, impl Sql>, before: Option<&Object>, now: &Object) -> Result<()> {
    if !editor.manner.carries {
        return Ok(());
    }
    // A column's sequence is made with its table, if that needs it.
    let Some(before) = before else {
        return if now.owned { Ok(()) } else { provide(editor, std::slice::from_ref(now)).await };
    };
    let (word, had_it) = (now.kind.word(), exists(editor, before).await?);
    let moved = now.kind == ObjectKind::Extension && before.schema != now.schema;
    if had_it && (moved || (before.identity != now.identity && !exists(editor, now).await?)) {
        let sql = match now.schema.as_deref().filter(|_| before.schema != now.schema) {
            Some(schema) => format!(
                "{} ALTER {word} {} SET SCHEMA {}",
                schema_creation(schema),
                before.identity,
                quote::name(schema)
            ),
            None => format!("ALTER {word} {} RENAME TO {}", before.identity, quote::name(&now.name)),
        };
        editor.wish(shown(before), &sql).await?;
    }
    if !exists(editor, now).await? {
        return Ok(());
    }
    if let (ObjectKind::Routine | ObjectKind::View, Some(creation), true) =
        (now.kind, &now.creation, before.creation != now.creation)
    {
        // A view cannot be replaced by one whose columns have other names.
        if editor.attempt(creation).await?.is_err() {
            editor.wish(shown(now), &format!("DROP {word} {}; {creation}", now.identity)).await?;
        }
    }
    for clause in clauses(before, now) {
        let sql = format!("ALTER {word} {} {clause}", now.identity);
        match now.kind {
            // Its value may lie outside its new bounds.
            ObjectKind::Sequence if editor.attempt(&sql).await?.is_err() => {
                editor.wish(shown(now), &format!("{sql} RESTART")).await?
            }
            ObjectKind::Sequence => {}
            ObjectKind::Composite => editor.wish(shown(now), &format!("{sql} CASCADE")).await?,
            _ => editor.wish(shown(now), &sql).await?,
        }
    }
    add_labels(editor, now).await
}

/// The clauses of ALTER that turn one description's members into the other's, new labels apart.
fn clauses(before: &Object, now: &Object) -> Vec<String> {
    let find = |object: &Object, member: &Member| object.members.iter().find(|other| other.id == member.id).cloned();
    let mut clauses: Vec<String> =
        before.members.iter().filter(|old| find(now, old).is_none()).filter_map(|old| old.removal.clone()).collect();
    for new in &now.members {
        match (now.kind, find(before, new)) {
            (_, Some(old)) if old == *new => {}
            (ObjectKind::Enum, Some(old)) => {
                clauses.push(format!("RENAME VALUE {} TO {}", quote::literal(&old.name), quote::literal(&new.name)))
            }
            (ObjectKind::Composite, Some(old)) if old.name != new.name => {
                clauses.push(format!("RENAME ATTRIBUTE {} TO {}", quote::name(&old.name), quote::name(&new.name)));
            }
            (ObjectKind::Composite, Some(_)) => {
                let (name, addition) = (quote::name(&new.name), new.addition.as_deref().unwrap_or_default());
                clauses.extend(
                    addition
                        .strip_prefix(&format!("ADD ATTRIBUTE {name} "))
                        .map(|declared| format!("ALTER ATTRIBUTE {name} TYPE {declared}")),
                );
            }
            (_, old) => clauses.extend(old.and_then(|old| old.removal).into_iter().chain(new.addition.clone())),
        }
    }
    clauses
}

async fn add_labels(editor: &mut Editor<'_, impl Sql>, object: &Object) -> Result<()> {
    if object.kind != ObjectKind::Enum {
        return Ok(());
    }
    let labels = "SELECT coalesce(json_agg(enumlabel), '[]')::text FROM pg_enum WHERE enumtypid = to_regtype($1)";
    let labels: Vec<String> = editor.session.json(labels, &[&object.identity]).await?;
    for (at, label) in object.members.iter().enumerate().filter(|(_, label)| !labels.contains(&label.name)) {
        let next = object.members[at..].iter().find(|next| labels.contains(&next.name));
        let place = next.map_or(String::new(), |next| format!("BEFORE {}", quote::literal(&next.name)));
        let sql =
            format!("ALTER TYPE {} ADD VALUE IF NOT EXISTS {} {place}", object.identity, quote::literal(&label.name));
        with_labels(editor, object, &sql).await?;
    }
    Ok(())
}

/// A label can be used only once it is committed, or in the very transaction that made its type, outside any savepoint.
/// A group's round goes on to later transactions, so there a second session commits it. Rows will need it, so it must not fail.
async fn with_labels(editor: &mut Editor<'_, impl Sql>, object: &Object, sql: &str) -> Result<()> {
    if let Some(context) = &editor.manner.aside
        && context.server()?.client().await?.run(&format!("SET lock_timeout = '2s'; {sql}")).await.is_ok()
    {
        return Ok(());
    }
    editor.session.run(sql).await.map_err(|fault| match fault {
        Fault::Database { ref message, .. } if !fault.passes() => {
            Fault::Alteration { object: shown(object), cause: message.clone() }
        }
        other => other,
    })
}

/// What the target still has a use for stays. Each pass frees what the last one's objects depended on.
pub async fn remove(editor: &mut Editor<'_, impl Sql>, objects: &[Object]) -> Result<()> {
    let mut left: Vec<&Object> = objects.iter().filter(|_| editor.manner.carries).collect();
    loop {
        let (count, mut refused) = (left.len(), Vec::new());
        for object in left {
            let holds_tables = "SELECT (relkind <> 'p' OR EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid))::text FROM pg_class c WHERE oid = to_regclass($1)";
            let stays = object.kind == ObjectKind::PartitionedTable
                && editor.session.json::<Option<bool>>(holds_tables, &[&object.identity]).await? == Some(true);
            if stays
                || editor.attempt(&format!("DROP {} IF EXISTS {}", object.kind.word(), object.identity)).await?.is_err()
            {
                refused.push(object);
            }
        }
        if refused.is_empty() || refused.len() == count {
            return Ok(());
        }
        left = refused;
    }
}
