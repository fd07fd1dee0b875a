//! Carrying the source's schema changes to the target, inside the transaction that imports them.
//!
//! An event describes a table as it now is, and the link's record describes it as it was. Their difference says what to
//! do, and the target's own catalog says what is left to do: a change to a parent has already reached its partitions,
//! and an operator may have gone ahead. So every step may be repeated.
//!
//! A table whose rows the log lacks becomes pending. Import skips its rows but goes on with its schema changes, and it is
//! copied from a snapshot in which it has the very edition that the target has been brought to.

mod columns;
mod editor;
mod objects;
mod parts;
pub mod rules;
mod table;

use std::collections::BTreeSet;

use syncline_common::change::{Description, Event, Occasion};
use syncline_common::definition::rule::Mode;
use syncline_common::mapped::TableId;
use syncline_common::pg::catalog::{self, Table};
use syncline_common::pg::{Sql, quote};
use syncline_common::{Fault, Position, Result};

pub use self::editor::{Editor, Manner, Remains};
use self::table::create;
use crate::target::emptying;
use crate::target::stored::{self, StoredTable, UNTIL_TOLD, is_loading};
use crate::target::table::Target;

/// A change to the link's record of a table. None forgets it.
pub type Amendment = (TableId, Option<StoredTable>);

/// An event about the schema, and where its transaction commits.
pub struct Alteration {
    pub event: Event,
    pub commit: Position,
}

/// Acts on an event, and stores what becomes of its tables. One that is left pending is to be copied once import has reached `due`.
pub async fn follow(
    editor: &mut Editor<'_, impl Sql>,
    alteration: &Alteration,
    due: Position,
) -> Result<Vec<Amendment>> {
    if !rules::concerns(editor.tables, &alteration.event, alteration.commit) {
        return Ok(Vec::new());
    }
    let mut amendments = act(editor, alteration, due).await?;
    // Whatever has been emptied must be copied, also if no event of its own were to say so.
    let is_other = |id: &TableId| !editor.emptied.is_empty() && Some(*id) != alteration.event.table();
    for (id, own) in editor
        .tables
        .iter()
        .filter(|(id, own)| is_other(id) && own.target.is_some_and(|id| editor.emptied.contains(&id)))
    {
        amendments.push((*id, Some(StoredTable { snapshot: None, loading: true, due: Some(due), ..own.clone() })));
    }
    for (id, record) in &amendments {
        let sql = record
            .as_ref()
            .map_or_else(|| stored::forget_table(editor.link, *id), |record| stored::put_table(editor.link, record));
        editor.session.run(&sql).await?;
    }
    Ok(amendments)
}

async fn act(
    editor: &mut Editor<'_, impl Sql>,
    Alteration { event, commit }: &Alteration,
    due: Position,
) -> Result<Vec<Amendment>> {
    let own = event.table().and_then(|id| editor.tables.get(&id));
    let mut amendments = Vec::new();
    match event {
        Event::Object { before, now, edition } => {
            objects::change(editor, before.as_deref(), now).await?;
            if let Some(edition) = edition {
                let sql = format!(
                    "UPDATE syncline.target_links SET object_edition = greatest(object_edition, {edition}) WHERE link = $1"
                );
                editor.session.value(&sql, &[editor.link]).await?;
                let waiting = editor.tables.iter().filter(|(_, own)| own.due == Some(UNTIL_TOLD));
                amendments.extend(waiting.map(|(id, own)| (*id, Some(StoredTable { due: Some(due), ..own.clone() }))));
            }
        }
        Event::Removed(objects) => objects::remove(editor, objects).await?,
        Event::Defined(description) if description.table.partitioned => parent(editor, description).await?,
        Event::Defined(description) => {
            let record = match own.filter(|own| own.is_ours()) {
                Some(own) => changed(editor, own, description).await?,
                None => appeared(editor, description, *commit).await?,
            };
            amendments.push((description.table.linked_id(), rules::schedule(record, *commit, due)));
        }
        Event::Dropped { table, found } => {
            if let Some(own) = own.filter(|own| own.is_ours()) {
                dropped(editor, own, *found).await?;
            }
            amendments.push((*table, None));
        }
        Event::Unlinked { table } => amendments.push((*table, None)),
        _ => {
            if let Some(own) = own.filter(|own| own.snapshot.is_some()) {
                return Err(unfollowable(own, "was taken out of the link's publication".into()));
            }
        }
    }
    Ok(amendments)
}

fn unfollowable(own: &StoredTable, change: String) -> Fault {
    Fault::SchemaChanged { table: own.source.name.to_string(), change }
}

async fn parent(editor: &mut Editor<'_, impl Sql>, description: &Description) -> Result<()> {
    let Description { table: now, before, occasion, supports, .. } = description;
    // What stops its partitions is left undone here too.
    if !editor.manner.carries
        || before
            .as_ref()
            .is_some_and(|before| *occasion == Occasion::Found && rules::unfollowable(before, now).is_some())
    {
        return Ok(());
    }
    objects::provide(editor, supports).await?;
    let mut actual = None;
    for name in before.iter().map(|before| &before.name).chain([&now.name]) {
        if actual.is_none() {
            actual = editor.find(name).await?;
        }
    }
    match (actual, before) {
        (None, _) => create(editor, now).await.map(drop),
        (Some(actual), Some(before)) if actual.partitioned => {
            table::alter(editor, actual, before, now, *occasion == Occasion::Rewritten).await.map(drop)
        }
        _ => Ok(()),
    }
}

/// A table that the target has yet to be trusted with. One of that name may be somebody else's, so it is only checked, before its copy.
async fn appeared(
    editor: &mut Editor<'_, impl Sql>,
    description: &Description,
    commit: Position,
) -> Result<StoredTable> {
    let now = &description.table;
    let mut record = StoredTable::pending(now, is_loading(editor.tables, now));
    let mut actual = editor.find(&now.name).await?;
    if let Some(unlogged) =
        actual.as_ref().filter(|actual| editor.manner.carries && actual.design.unlogged && !now.design.unlogged)
    {
        actual = if table::make_way(editor, unlogged).await? { None } else { actual };
    }
    if editor.manner.carries && actual.is_none() {
        objects::provide(editor, &description.supports).await?;
        (record.target, record.created, record.loading) = (Some(create(editor, now).await?), true, false);
        record.snapshot = (description.occasion == Occasion::Created).then_some(commit);
    }
    Ok(record)
}

async fn changed(
    editor: &mut Editor<'_, impl Sql>,
    own: &StoredTable,
    description: &Description,
) -> Result<StoredTable> {
    let Description { table: now, occasion, supports, misfit, .. } = description;
    let gone = || table::gone(&own.source);
    let mut actual = editor.describe(own.target.ok_or_else(gone)?).await?.ok_or_else(gone)?;
    let (before, mut refill) = (&own.source, rules::lacks_rows(&own.source, description));
    if own.snapshot.is_some()
        && let Some(change) =
            misfit.clone().or_else(|| rules::unfollowable(before, now).filter(|_| *occasion == Occasion::Found))
    {
        return Err(unfollowable(own, change));
    }
    let mut source = now.clone();
    if !editor.manner.carries {
        let missing = quote::join(rules::missing(&actual, now), "; ");
        if !missing.is_empty() {
            let cause = format!("on the target, {missing}, and the link has ddl = \"ignore\"");
            return Err(Fault::Mismatch { table: actual.name.to_string(), cause });
        }
        refill |= rules::backfill_differs(&actual, before, now)
            || rules::renames_a_column(before, now)
            || columns::hold_old_values(editor, &actual, before, now).await?;
        source.name = actual.name;
    } else if misfit.is_none() && rules::differs(before, now) {
        objects::provide(editor, supports).await?;
        let id = actual.id;
        refill |= table::alter(editor, actual, before, now, refill).await?;
        actual = editor.describe(id).await?.ok_or_else(gone)?;
        refill |= (now.mode() == Mode::Mirror || !emptying::can_tell_apart(now))
            && rules::backfill_differs(&actual, before, now);
    }
    let stays = !refill || now.mode() == Mode::History;
    let (snapshot, loading) =
        if stays { (own.snapshot, own.loading) } else { (None, own.loading || own.snapshot.is_some()) };
    Ok(StoredTable { source, snapshot, loading, ..own.clone() })
}

async fn dropped(editor: &mut Editor<'_, impl Sql>, own: &StoredTable, found: bool) -> Result<()> {
    if !editor.manner.carries || own.source.mode() == Mode::History {
        return Ok(());
    }
    let Some(actual) = editor.describe(own.target.unwrap_or_default()).await? else { return Ok(()) };
    if found && own.snapshot.is_some() {
        return Err(unfollowable(own, "was dropped".into()));
    }
    let others = format!(
        "SELECT EXISTS (SELECT FROM syncline.target_tables WHERE target = {}::oid AND (link, id) <> ($1, {}))::text",
        actual.id,
        own.source.linked_id()
    );
    let is_shared: bool = editor.session.json(&others, &[editor.link]).await?;
    if !is_shared && own.source.mode() == Mode::Mirror && editor.manner.owns_rows {
        return table::drop(editor, &actual).await;
    }
    // Its own rows can go only where they can be told from the rest.
    let Some(target) = Target::load(editor.session, &[&actual.name], Vec::new()).await?.pop().flatten() else {
        return Ok(());
    };
    if own.source.mode() == Mode::Merge && emptying::can_tell_apart(&own.source) {
        return editor.must(&actual.name, &emptying::own_rows(editor.link, &[(&own.source, &target)]).join(";")).await;
    }
    let cause = "its source table was dropped, and those rows cannot be told from the others in it: to keep all, set ddl = \"ignore\" until the link has passed this";
    Err(Fault::Alteration { object: format!("table {}", actual.name), cause: cause.into() })
}

/// Makes the pending tables that the target lacks, such as one that an operator has dropped to have it copied afresh.
pub async fn create_missing(editor: &mut Editor<'_, impl Sql>, wanted: &[&Table]) -> Result<()> {
    let found = catalog::find(editor.session, &wanted.iter().map(|table| &table.name).collect::<Vec<_>>()).await?;
    let mut made = BTreeSet::new();
    for (table, _) in wanted.iter().zip(found).filter(|(_, found)| found.is_none()) {
        if made.insert(&table.name) {
            create(editor, table).await?;
        }
        let record = StoredTable { created: true, ..StoredTable::pending(table, false) };
        editor.session.run(&stored::put_table(editor.link, &record)).await?;
    }
    Ok(())
}
