//! What a target has against the rules that shape a table.

use std::path::Path;

use syncline_common::definition::rule::Mode;
use syncline_common::fault::Unmet;
use syncline_common::pg::catalog::{Column, Table};
use syncline_common::pg::types::{BUILT_IN, Types};
use syncline_common::pg::{Client, Sql, quote};
use syncline_common::{Fault, Result, Side};
use syncline_routine::Launch;

use super::table::Target;

/// Whether any value of built-in type $1 could be one of type $2 of this database, as far as casts tell.
const CONVERTS: &str = "SELECT (t.typcategory = 'S' OR t.typtype = 'e' AND s.typcategory = 'S' OR s.oid = t.oid
        OR EXISTS (SELECT FROM pg_cast WHERE (castsource, casttarget) = (s.oid, t.oid) AND castcontext <> 'e'))::text
    FROM pg_type s, pg_type t WHERE (s.oid, t.oid) = ($1::oid, $2::oid)";

/// `target` is the table, if it exists already. `types` are the source's.
pub async fn unmet(
    client: &mut Client,
    source: &Table,
    types: &Types,
    target: Option<&Target>,
    routines: Option<&Path>,
) -> Result<Vec<Unmet>> {
    let Some(mapped) = &source.mapped else { return Ok(Vec::new()) };
    let mut problems = Vec::new();
    if let Some((routine, Err(cause))) =
        mapped.routine.as_ref().map(|routine| (routine, Launch::find(routines, routine)))
    {
        problems.push(("routine", format!("routine {routine} {cause}")));
    }
    let key = target.and_then(|target| target.key_for(source));
    let tells_rows_apart =
        key.is_some_and(|key| mapped.key.iter().all(|name| key.contains(&name) || mapped.constants.contains_key(name)));
    let columns = quote::join(mapped.key.iter().map(|name| quote::shown(name)), ", ");
    if !mapped.unique && mapped.mode == Mode::Merge {
        // A row that takes another's key for a moment would replace it for good.
        problems.push(("key", format!("key ({columns}) is not unique at every moment, as a merge table's must be: give those columns a unique index on the source that is not deferrable")));
    } else if !mapped.unique && !tells_rows_apart {
        problems.push((
            "key",
            format!("key ({columns}) is not unique: give those columns a unique index on the source or on the target"),
        ));
    } else if mapped.mode == Mode::Merge && target.is_some() && !mapped.key.is_empty() && !tells_rows_apart {
        problems.push((
            "key",
            format!(
                "key ({columns}) is not unique here, as a merge table's must be: give those columns a unique index"
            ),
        ));
    }
    for (column, own, target) in
        source.columns.iter().filter_map(|column| Some((column, target?.table.column(&column.name)?, target?)))
    {
        let name = quote::shown(&column.name);
        if let Some(value) = mapped.constants.get(&column.name) {
            let cast = format!("SELECT ({}::{})::text", quote::literal(value), own.declared);
            match client.value(&cast, &[]).await {
                Err(ref fault @ Fault::Database { ref message, .. }) if !fault.passes() => {
                    problems.push(("constants", format!("constant {name} does not fit its column: {message}")))
                }
                outcome => drop(outcome?),
            }
        } else if mapped.routine.is_none() && !converts(client, (column, types), (own, &target.types)).await? {
            problems.push((
                "to",
                format!(
                    "column {name} cannot be converted from {} to {}: alter it, or leave it out",
                    column.declared, own.declared
                ),
            ));
        }
    }
    let unmet =
        |(key, problem)| Unmet::in_rule(Side::Target, mapped.rule, key, format!("table {}: {problem}", source.name));
    Ok(problems.into_iter().map(unmet).collect())
}

async fn converts(client: &mut Client, source: (&Column, &Types), target: (&Column, &Types)) -> Result<bool> {
    let (Some(from), Some(to)) = (source.1.base(source.0.type_id), target.1.base(target.0.type_id)) else {
        return Ok(true);
    };
    let elements = from.1.array_of.and_then(|id| source.1.base(id)).zip(to.1.array_of.and_then(|id| target.1.base(id)));
    let ((from, _), (to, _)) = elements.unwrap_or((from, to));
    // An enum's values are text. Of a user's other types, nothing is known here.
    let Some(from) = source.1.binary_as(from).filter(|from| *from < BUILT_IN && *from != to) else { return Ok(true) };
    client.json(CONVERTS, &[&from.to_string(), &to.to_string()]).await
}
