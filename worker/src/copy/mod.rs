//! The first copy, and the copy of any table that is added later.
//!
//! The target is checked and its tables are created before the source is touched, so a link that is refused leaves
//! no slot behind. Each stage records what it has done on the target, and after a kill the same code does the rest.

pub mod again;
mod create;
mod edited;
mod later;
pub mod load;
pub mod steps;

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::change::Name;
use syncline_common::definition::CopyRule;
use syncline_common::definition::rule::Mode;
use syncline_common::host::Context;
use syncline_common::mapped::TableId;
use syncline_common::pg::catalog::{self, Table};
use syncline_common::pg::{Client, Sql, quote};
use syncline_common::report::{CATCHING_UP, CopyProgress, LinkState};
use syncline_common::supply::{Offer, SchemaObject, Size, Snapshot, ToAgent};
use syncline_common::{Fault, Position, Result, cores};

pub use self::create::store as store_steps;
use self::load::Load;
use self::steps::Phase;
use crate::apply::sequences;
use crate::target::check::check;
use crate::target::emptying;
use crate::target::stored::{self, Stored, StoredTable};
use crate::target::table::Target;
use crate::{Shared, import};

/// Tables per transaction, well within the server's table of locks.
const TABLES_AT_ONCE: usize = 200;
const DURABLY: &str = "SET LOCAL synchronous_commit = on;";

pub fn streams() -> usize {
    cores().clamp(2, 8)
}

fn advance(shared: &Shared, change: impl FnOnce(&mut CopyProgress)) {
    shared.progress.send_modify(|progress| {
        progress.state = LinkState::Copying;
        change(progress.copy.get_or_insert_default());
    });
}

fn begin_step(shared: &Shared, step: &str) {
    tracing::info!("first copy: {step}");
    advance(shared, |copy| copy.step = step.into());
}

/// Checks the target, and creates and records the tables that are to be copied.
pub async fn prepare(shared: &Shared, mut stored: Stored) -> Result<Stored> {
    let context = &*shared.context;
    let mut client = create::connect(context).await?;
    let mut offer: Option<Offer> = None;
    if stored.needs_rows() {
        offer = Some(shared.ask(ToAgent::Describe(stored.position.unwrap_or_default())).await?);
    }
    // Links that feed one database would otherwise all find the same table missing, or unclaimed.
    context.lease().take_turn(&mut client).await?;
    if stored.steps.values().any(|step| step.phase == Phase::Early) {
        create::discard(&mut client, &context.lease().link, &steps::of_uncreated_tables(&stored.steps)).await?;
        stored = create::run(context, &mut client, Phase::Early, 1).await?;
    }
    match offer {
        Some(offer) if stored.position.is_none() => record_tables(shared, &mut client, &stored, &offer).await,
        Some(offer) => later::prepare(context, &mut client, &stored, offer).await,
        None => Ok(stored),
    }
}

/// Does all that follows, but the late steps. With `behind`, import goes on meanwhile.
pub async fn fill(shared: &Shared, stored: &Stored, behind: bool) -> Result<()> {
    let context = &*shared.context;
    let mut client = create::connect(context).await?;
    if stored.needs_rows() {
        copy_rows(shared, &mut client, stored, behind).await?;
    }
    begin_step(shared, "building indexes");
    create::run(context, &mut client, Phase::Index, streams()).await?;
    create::run(context, &mut client, Phase::Key, 1).await?;
    advance(shared, |copy| copy.step = "analyzing".into());
    create::run(context, &mut client, Phase::Analyze, streams()).await?;
    advance(shared, |copy| copy.step = CATCHING_UP.into());
    Ok(())
}

pub async fn run(shared: &Shared, stored: Stored) -> Result<()> {
    fill(shared, &prepare(shared, stored).await?, false).await
}

/// Runs the late steps.
pub async fn finish(shared: &Shared) -> Result<()> {
    advance(shared, |copy| copy.step = "adding foreign keys and triggers".into());
    let stored = create::run(&shared.context, &mut create::connect(&shared.context).await?, Phase::Late, 1).await?;
    shared.progress.send_modify(|progress| progress.notes = stored.notes);
    Ok(())
}

/// Forgets the link on the target. Its tables stay, and those that still lack their indexes get them if they can.
pub async fn abandon(context: &Context) -> Result<()> {
    let (mut client, lease) = (context.server()?.client().await?, context.lease());
    if let Some(membership) = &context.assignment().group {
        crate::group::prepared::resolve(&mut client, &membership.id, membership.ledger).await?;
    }
    if !lease.take(&mut client).await? {
        return Ok(());
    }
    for phase in [Phase::Index, Phase::Key, Phase::Late] {
        match create::run(context, &mut client, phase, 1).await {
            Err(fault @ Fault::Creation { .. }) => tracing::warn!(%fault, "an unfinished copy is left as it is"),
            outcome => drop(outcome?),
        }
    }
    client.run("BEGIN").await?;
    lease.withdraw(&mut client, stored::REMOVAL).await?;
    client.run("COMMIT").await
}

/// `start --init` and `copy = "none"` speak for the tables that were there at the start, and for no later one.
fn rule(context: &Context, stored: &Stored) -> CopyRule {
    let (assignment, first) = (context.assignment(), stored.position.is_none());
    match assignment.definition.copy {
        CopyRule::Append => CopyRule::Append,
        _ if assignment.replace && first => CopyRule::Replace,
        CopyRule::None if !first => CopyRule::Empty,
        rule => rule,
    }
}

/// For the first copy, which makes the schema from a dump.
async fn record_tables(shared: &Shared, client: &mut Client, stored: &Stored, offer: &Offer) -> Result<Stored> {
    let (context, lease) = (&*shared.context, shared.context.lease());

    let findings = check(client, Some(offer), rule(context, stored), &lease.link, context.routines.as_deref()).await?;
    if !findings.unmet.is_empty() {
        return Err(Fault::Unmet(findings.unmet));
    }
    let mut steps = Vec::new();
    if findings.missing {
        begin_step(shared, "creating tables");
        let objects: Vec<SchemaObject> = shared.ask(ToAgent::Schema(Position::default())).await?;
        let names: Vec<&Name> = objects.iter().filter_map(|object| object.relation.as_ref()).collect();
        let found = names.iter().zip(catalog::find(client, &names).await?);
        let existing: BTreeSet<&Name> = found.filter_map(|(name, found)| found.map(|_| *name)).collect();
        steps = steps::plan(&objects, |name| existing.contains(name));
    }
    let mut statements = String::new();
    if findings.missing {
        // The whole schema is tried again, so what failed before is of no interest.
        statements = format!(
            "DELETE FROM syncline.target_steps WHERE link = {} AND failure IS NOT NULL;",
            quote::literal(&lease.link)
        );
    }
    let offered: BTreeSet<TableId> = offer.tables.iter().map(Table::linked_id).collect();
    statements.extend(
        stored.tables.keys().filter(|id| !offered.contains(id)).map(|id| stored::forget_table(&lease.link, *id)),
    );
    statements
        .extend(offer.tables.iter().map(|table| stored::put_table(&lease.link, &StoredTable::pending(table, false))));
    client.run("BEGIN").await?;
    lease.enrol(client, stored::SCHEMA).await?;
    client.run(&format!("{statements} {} COMMIT", create::store(&lease.link, &steps))).await?;
    create::run(context, client, Phase::Early, 1).await
}

async fn copy_rows(shared: &Shared, client: &mut Client, stored: &Stored, behind: bool) -> Result<()> {
    let (rule, link) = (rule(&shared.context, stored), shared.context.lease().link);
    advance(shared, |copy| copy.step = "taking a snapshot".into());
    // The snapshot lasts for as long as this stream is open.
    let mut holder = shared.open(ToAgent::Snapshot(stored.position.unwrap_or_default())).await?;
    let snapshot: Snapshot = holder.incoming.receive().await?;
    let (position, mut statements) = (stored.position.unwrap_or(snapshot.position), String::new());
    let unforeseen = |table: &Table| {
        stored
            .tables
            .get(&table.linked_id())
            .is_none_or(|own| own.source.name != table.name || !own.source.has_columns_of(table))
    };
    let offered = snapshot.offer.tables.iter().zip(&snapshot.sizes);
    let mut sources: Vec<(&Table, &Size)> = if stored.position.is_some() {
        statements = later::postponing(&link, stored, &snapshot.offer);
        offered
            .filter_map(|(table, size)| Some((&later::ready(stored, &snapshot.offer, table)?.source, size)))
            .collect()
    } else if snapshot.offer.tables.iter().any(unforeseen) || snapshot.offer.tables.len() != stored.tables.len() {
        return Err(Fault::Restart("the source's tables changed before the snapshot".into()));
    } else {
        offered.collect()
    };
    sources.sort_by_cached_key(|(table, _)| emptying::family(table));
    let targets =
        Target::load(client, &sources.iter().map(|(table, _)| &table.name).collect::<Vec<_>>(), Vec::new()).await?;
    // For each family: how many it has, whether one is copied already, and whether it is in use.
    let mut families = BTreeMap::<_, (usize, bool, bool)>::new();
    for own in stored.tables.values() {
        let family = families.entry(emptying::family(&own.source)).or_default();
        *family = (family.0 + 1, family.1 || own.snapshot.is_some(), family.2 || own.due.is_some());
    }
    let ids = quote::ids(targets.iter().flatten().map(|target| target.table.id));
    let unchecked: BTreeMap<u32, [String; 2]> = client.json(include_str!("unchecked.sql"), &[&ids]).await?;
    let (mut loads, mut to_empty) = (Vec::<Load>::new(), Vec::new());
    for ((source, size), target) in sources.iter().zip(&targets) {
        let missing =
            || Fault::Mismatch { table: source.name.to_string(), cause: "it is missing on the target".into() };
        let target = target.as_deref().ok_or_else(missing)?;
        if rule == CopyRule::None {
            statements += &stored::put_table(&link, &StoredTable::copied(source, snapshot.position, behind));
            continue;
        }
        let (own, (feeders, filled, in_use)) =
            (&stored.tables[&source.linked_id()], families.get(&emptying::family(source)).copied().unwrap_or_default());
        let replaces = rule == CopyRule::Replace || own.loading;
        let empties = match source.mode() {
            Mode::Mirror => replaces,
            Mode::Merge => replaces && (emptying::can_tell_apart(source) || target.key_for(source).is_none()),
            Mode::History => false,
        };
        // A table that holds other rows cannot be emptied after a kill, and nor can what a routine has added be taken back.
        let is_edited = source.mapped.as_ref().is_some_and(|mapped| mapped.routine.is_some());
        let whole = rule == CopyRule::Append || source.mode() != Mode::Mirror || feeders > 1 || is_edited;
        // A table that is in use keeps its old rows until the new ones commit.
        let swaps = empties && in_use && !filled;
        let follows = swaps
            && loads.last().is_some_and(|last| last.swaps && emptying::family(last.source) == emptying::family(source));
        let record = StoredTable { source: Table::clone(source), loading: empties || !whole, ..own.clone() };
        statements += &stored::put_table(&link, &record);
        to_empty.extend((empties && !swaps && !filled).then_some((*source, target)));
        let mut around = unchecked.get(&target.table.id).cloned().unwrap_or_default();
        around[0].extend((swaps && !follows).then(|| emptying::unseen(&link, source, target)));
        loads.push(Load {
            source,
            size: **size,
            target,
            whole: whole || !around[0].is_empty(),
            around,
            swaps,
            follows,
        });
    }
    let analyses: Vec<_> =
        loads.iter().filter(|load| load.size.blocks > 0).map(|load| steps::analyze(&load.source.name)).collect();
    let analyses: Vec<_> =
        analyses.into_iter().filter(|step| !stored.steps.values().any(|known| known == step)).collect();
    let record = format!(
        "UPDATE syncline.target_links SET position = '{position}', object_edition = {} WHERE link = {} AND position IS NULL;",
        snapshot.offer.object_edition,
        quote::literal(&link)
    );
    // The way back from a cutover stands by while its target is still in use.
    if shared.context.assignment().reversal.as_ref().is_none_or(|reversal| reversal.from.is_some()) {
        client.value(sequences::SET, &[&sequences::argument(&snapshot.sequences)]).await?;
    }
    client.run(&format!("{DURABLY} {record} {statements} {}", create::store(&link, &analyses))).await?;
    if !behind {
        import::establish(shared, position).await?;
    }

    for tables in to_empty.chunks(TABLES_AT_ONCE) {
        client
            .run(&format!(
                "SET LOCAL session_replication_role = replica; {}",
                emptying::own_rows(&link, tables).join(";")
            ))
            .await?;
    }
    let (tables, bytes) = (loads.len() as u64, loads.iter().map(|load| load.size.bytes).sum());
    advance(shared, |copy| *copy = CopyProgress { tables, bytes, ..CopyProgress::default() });
    begin_step(shared, "copying rows");
    shared.heavy_work.notify_one();
    load::run(shared, &snapshot, &loads, streams(), behind).await
}
