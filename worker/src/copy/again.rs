//! `recopy`: tables become due for a copy, which import then makes as it does for any table that lacks its rows.

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::change::Name;
use syncline_common::control::Assignment;
use syncline_common::definition::rule::Mode;
use syncline_common::definition::{CopyRule, Pattern};
use syncline_common::mapped::TableId;
use syncline_common::pg::Sql;
use syncline_common::pg::catalog::Table;
use syncline_common::report::LinkState;
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result};

use crate::Shared;
use crate::target::emptying;
use crate::target::stored::{self, Stored, StoredTable};

/// The tables that each of the link's tables is a partition of.
const ANCESTORS: &str = "SELECT coalesce(json_object_agg(id, ARRAY(
        SELECT json_build_object('schema', nspname, 'name', relname)
        FROM pg_partition_ancestors(target) JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = relnamespace)), '{}')::text
    FROM syncline.target_tables WHERE link = $1";

pub async fn serve(shared: &Shared, patterns: &[Pattern], Stream { incoming, outgoing }: &mut Stream) -> Result<()> {
    let (link, lease) = (shared.context.assignment(), shared.context.lease());
    if let Some(state @ (LinkState::Paused | LinkState::Stopped)) = shared.standing() {
        let (state, verb) = if state == LinkState::Paused { ("paused", "resume") } else { ("stopped", "start") };
        return Err(Fault::Refused(format!(
            "the link is {state}, and a copy would be ahead of its other tables: `syncline {verb}` it first"
        )));
    } else if !link.established {
        return Err(Fault::Refused("the link has yet to make its first copy".into()));
    }
    let mut wire = shared.context.server()?.wire().await?;
    let stored = Stored::load(&mut wire, &lease).await?;
    let ancestors: BTreeMap<TableId, Vec<Name>> = wire.json(ANCESTORS, &[&link.id]).await?;
    let mut chosen = BTreeMap::new();
    for pattern in patterns {
        let matches = |(id, own): &(&TableId, &StoredTable)| {
            ancestors.get(id).into_iter().flatten().chain([&own.source.name]).any(|name| pattern.matches(name))
        };
        let found: Vec<_> = stored.tables.iter().filter(matches).map(|(id, own)| (*id, &own.source.name)).collect();
        if found.is_empty() {
            return Err(Fault::Usage(format!(
                "none of the link's tables matches {pattern}: name it as the target has it"
            )));
        }
        chosen.extend(found);
    }
    marking(&link, &stored, chosen.keys().copied(), None)?;
    outgoing.send(&chosen.values().collect::<BTreeSet<_>>()).await?;

    incoming.receive::<()>().await?;
    let hold = shared.gate.hold().await;
    shared.evict(&hold, &mut wire).await?;
    let statements = marking(&link, &Stored::load(&mut wire, &lease).await?, chosen.into_keys(), None)?;
    wire.run(&format!("{} {statements}", super::DURABLY)).await?;
    drop((wire, hold));
    outgoing.send(&()).await
}

/// Statements that make tables due, with all whose rows cannot be told from theirs. `described` has later descriptions.
pub fn marking(
    link: &Assignment,
    stored: &Stored,
    chosen: impl Iterator<Item = TableId>,
    described: Option<&Vec<Table>>,
) -> Result<String> {
    let families: BTreeSet<_> =
        chosen.filter_map(|id| Some(emptying::family(&stored.tables.get(&id)?.source))).collect();
    let mark = |own: &StoredTable| {
        let source = described
            .into_iter()
            .flatten()
            .find(|table| table.linked_id() == own.source.linked_id())
            .unwrap_or(&own.source);
        let cause = match source.mode() {
            Mode::History => "it is a history, which is never rewritten",
            Mode::Merge if !emptying::can_tell_apart(source) => {
                "no constant tells this source's rows from others' in it"
            }
            Mode::Mirror if link.definition.copy == CopyRule::Append => {
                "the link appends, so its rows cannot be told from others'"
            }
            _ if source.design.unlogged => return Ok(String::new()),
            _ => {
                let (source, loading, due) = (source.clone(), own.is_ours(), Some(Position::default()));
                return Ok(stored::put_table(
                    &link.id,
                    &StoredTable { source, snapshot: None, behind: false, loading, due, ..own.clone() },
                ));
            }
        };
        Err(Fault::Refused(format!("table {} cannot be copied again, since {cause}", source.name)))
    };
    stored.tables.values().filter(|own| families.contains(&emptying::family(&own.source))).map(mark).collect()
}
