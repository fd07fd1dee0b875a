//! Mending the rows that differ, in one transaction.
//!
//! While import runs, it is held at a new snapshot, and the keys that differed get the source's rows of that moment.
//! Once it has failed, the comparison's own snapshot serves. The tables are then equal to it, and are recorded as
//! copied there, so that import passes over their changes before it.

use syncline_common::pg::compare::{Query, Question, Selection};
use syncline_common::pg::{Sql, Wire, quote};
use syncline_common::report::LinkState;
use syncline_common::supply::verify::Verdict;
use syncline_common::transport::Stream;
use syncline_common::{Fault, Result, Side};

use super::compare::{self, Outcome};
use super::pin::Pinned;
use super::unit::{Plan, Unit};
use crate::Shared;
use crate::apply::sequences;
use crate::copy::{again, load};
use crate::import::groups;
use crate::schema::rules;
use crate::target::stored::{self, StoredTable};

const STAGED: &str = "pg_temp.syncline_staged";
const GONE: &str = "pg_temp.syncline_gone";

/// `pinned` must hold import.
pub async fn run(shared: &Shared, mut pinned: Pinned<'_>, found: &[(Unit, Outcome)]) -> Result<()> {
    let (lease, link, failed) =
        (shared.context.lease(), shared.context.assignment(), pinned.standing == Some(LinkState::Failed));
    // Without its changes, such a table would keep the rows that they delete.
    let is_mended = |unit: &Unit, outcome: &Outcome| match &unit.plan {
        Ok(plan) if failed => !plan.is_mixed && outcome.report.verdict != Verdict::Unknown,
        plan => plan.is_ok() && outcome.report.verdict == Verdict::Different,
    };
    let (mended, left): (Vec<_>, Vec<_>) = found.iter().partition(|(unit, outcome)| is_mended(unit, outcome));
    let mut records = if failed { as_copied(shared, &pinned, &mended, &left)? } else { String::new() };
    let to_copy: Vec<_> = mended
        .iter()
        .filter(|(_, outcome)| outcome.report.needs_copy)
        .flat_map(|(unit, _)| unit.feeders.clone())
        .collect();
    records += &again::marking(
        &link,
        &pinned.stored,
        to_copy.iter().map(|table| table.linked_id()),
        failed.then_some(&to_copy),
    )?;

    let wire = &mut pinned.wire;
    wire.run("COMMIT").await?;
    if let Some(hold) = pinned.hold.as_ref().filter(|_| !failed && !to_copy.is_empty()) {
        shared.evict(hold, wire).await?;
    }
    let claim = format!(
        "BEGIN; SET LOCAL synchronous_commit = on; UPDATE syncline.target_links SET epoch = epoch WHERE link = {} AND epoch = {} RETURNING link",
        quote::literal(&lease.link),
        lease.epoch
    );
    wire.value(&claim, &[]).await?.ok_or(Fault::Superseded(Side::Target))?;
    wire.run(&records).await?;
    if failed {
        wire.value(sequences::SET, &[&sequences::argument(&pinned.source.sequences)]).await?;
    }
    wire.run("SET LOCAL session_replication_role = replica; SET LOCAL search_path TO DEFAULT").await?;
    let mut agent = compare::questioned(shared, &pinned.source).await?;
    for (unit, Outcome { report, selection }) in mended {
        if let (Ok(plan), Verdict::Different, false) = (&unit.plan, report.verdict, report.needs_copy) {
            replace(wire, &mut agent, unit, plan, selection).await.map_err(|fault| match fault {
                Fault::Database { message, .. } if !fault.passes() => {
                    Fault::Refused(format!("nothing was repaired, since table {} cannot be: {message}", unit.name))
                }
                other => other,
            })?;
        }
    }
    wire.run("COMMIT").await
}

/// Statements that record a failed link's mended tables as copied at the snapshot. After a gap, the link goes on from there.
fn as_copied(
    shared: &Shared,
    pinned: &Pinned<'_>,
    mended: &[&(Unit, Outcome)],
    left: &[&(Unit, Outcome)],
) -> Result<String> {
    let (link, position, stored) = (shared.context.assignment(), pinned.source.position, &pinned.stored);
    let refusal = |cause: String| {
        Fault::Refused(format!(
            "nothing was repaired, since {cause}: `syncline start {} --init --force` copies the source again",
            link.name
        ))
    };
    let mut statements = String::new();
    for table in mended.iter().flat_map(|(unit, _)| &unit.feeders) {
        if stored.tables.get(&table.linked_id()).is_none_or(|own| rules::differs(&own.source, table)) {
            return Err(refusal(format!("a change of table {}'s definition has not been imported", table.name)));
        }
        statements += &stored::put_table(&link.id, &StoredTable::copied(table, position, false));
    }
    if !matches!(shared.failure(), Some(Fault::Gap { .. })) {
        return Ok(statements);
    } else if let Some((unit, _)) = left.first() {
        return Err(refusal(format!("changes are lost that no comparison can make up for in table {}", unit.name)));
    }
    let logged = stored.tables.values().filter(|own| !own.source.design.unlogged).count();
    if logged != pinned.source.offer.tables.len() || stored.object_edition < pinned.source.offer.object_edition {
        return Err(refusal("changes of the schema are among those that are lost".into()));
    }
    Ok(format!(
        "{statements} {} UPDATE syncline.target_links SET (position, early, sync_point) = ('{position}', '{{}}', NULL) WHERE link = {};",
        groups::dissolve(&link.id),
        quote::literal(&link.id)
    ))
}

/// All the old rows go before any new one comes, so that no unique value is in the way. The target's own columns keep their values.
async fn replace(wire: &mut Wire, agent: &mut Stream, unit: &Unit, plan: &Plan, selection: &Selection) -> Result<()> {
    let (comparison, table, values) = (&plan.comparison, &plan.target.table, plan.values());
    agent
        .outgoing
        .send(&Question { tables: unit.ids(), comparison: comparison.clone(), query: Query::Rows(selection.clone()) })
        .await?;
    let stage = quote::join(["0::pg_catalog.int8 AS syncline_key".into()].into_iter().chain(values.clone()), ", ");
    wire.start(&format!(
        "CREATE TEMP TABLE {STAGED} AS SELECT {stage} FROM {} AS t WITH NO DATA; COPY {STAGED} FROM STDIN",
        table.only()
    ))
    .await?;
    while let Some(piece) = load::piece(&mut agent.incoming).await? {
        load::feed(wire, &piece).await?;
    }

    let sent: Vec<String> = comparison.columns.iter().map(|column| quote::name(&column.name)).collect();
    let names = table.columns.iter().filter(|own| !own.generated()).map(|own| quote::name(&own.name));
    let own: Vec<String> = names.filter(|name| !sent.contains(name)).collect();
    let insert = |names: &[String], rows: String| {
        let list = names.join(", ");
        let columns = if list.is_empty() { list.clone() } else { format!("({list}) OVERRIDING SYSTEM VALUE") };
        format!("INSERT INTO {} {columns} SELECT {list} FROM {STAGED} {rows};", table.name.sql())
    };
    let statements = format!(
        "CREATE TEMP TABLE {GONE} AS WITH gone AS (
             DELETE FROM {} AS t WHERE {} AND {} RETURNING {} AS syncline_key{})
         SELECT DISTINCT ON (syncline_key) * FROM gone;
         {} {} DROP TABLE {STAGED}, {GONE}",
        table.only(),
        plan.share,
        comparison.selects(selection, &values),
        comparison.key_hash(&values),
        quote::join(own.iter().map(|name| format!(", t.{name}")), ""),
        insert(&[&sent[..], &own].concat(), format!("JOIN {GONE} USING (syncline_key)")),
        insert(
            &sent,
            format!(
                "AS staged WHERE NOT EXISTS (SELECT FROM {GONE} AS gone WHERE gone.syncline_key = staged.syncline_key)"
            )
        ),
    );
    load::finish(wire, &statements).await
}
