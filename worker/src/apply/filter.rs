//! Row filters. The target judges each table's rows in one statement, and a row that enters or leaves is inserted or deleted.

use std::collections::BTreeMap;

use syncline_common::Result;
use syncline_common::change::{Change, Form, Row, Value};
use syncline_common::codec::{Fields, Malformed};
use syncline_common::definition::rule::Mode;
use syncline_common::mapped::Filter;
use syncline_common::pg::types::TEXT;
use syncline_common::pg::{Wire, quote};

use super::mapping::Mapping;
use super::plan::{Found, What};
use super::script::{self, Statement};
use super::tables::Resolved;

const ROWS_AT_ONCE: usize = 50_000;
/// There are no arrays of arrays, so a filter that needs an array column takes each value as a parameter.
const PARAMETERS_AT_ONCE: usize = 2000;

/// The rows of one shape that are to be judged, and then their verdicts in the same order.
struct Trial<'a> {
    resolved: &'a Resolved,
    values: Vec<Option<&'a [u8]>>,
    verdicts: std::vec::IntoIter<u8>,
}

/// Returns the row without the filter's values, and whether it has any.
#[inline]
fn strip<'a>(row: Row<'a>, width: usize, mut each: impl FnMut(Value<'a>)) -> Result<(Row<'a>, bool), Malformed> {
    let (mut fields, mut judged) = (Fields(row.0), true);
    for _ in 0..width {
        let value = Value::read(&mut fields)?;
        judged &= value != Value::Unchanged;
        each(value);
    }
    Ok((Row(fields.0), judged))
}

fn rows(change: Change<'_>) -> [Option<Row<'_>>; 2] {
    match change {
        Change::Insert { new } => [None, Some(new)],
        Change::Update { old, new } => [old, Some(new)],
        Change::Delete { old } => [Some(old), None],
    }
}

pub async fn apply(wire: &mut Wire, selected: &mut [Found<'_>]) -> Result<()> {
    let mut trials = BTreeMap::<*const Resolved, Trial>::new();
    for found in selected.iter() {
        let What::Change(resolved @ Resolved { for_filter, .. }, change) = found.what else { continue };
        if !for_filter.is_empty() {
            let trial = trials.entry(resolved).or_insert_with(|| Trial {
                resolved,
                values: Vec::new(),
                verdicts: Default::default(),
            });
            for row in rows(change).into_iter().flatten() {
                strip(row, for_filter.len(), |value| trial.values.push(value.bytes()))?;
            }
        }
    }
    for trial in trials.values_mut() {
        let (Ok(mapping), Some(filter)) =
            (&trial.resolved.mapping, trial.resolved.mapped().and_then(|mapped| mapped.filter.as_ref()))
        else {
            continue;
        };
        trial.verdicts = judge(wire, mapping, filter, &trial.resolved.for_filter, &trial.values).await?.into_iter();
    }
    for found in selected {
        let What::Change(resolved, change) = found.what else { continue };
        let Some(trial) = trials.get_mut(&std::ptr::from_ref(resolved)) else { continue };
        let mut verdict = |row: Option<_>| {
            let Some(row) = row else { return Ok(None) };
            let (row, judged) = strip(row, resolved.for_filter.len(), drop)?;
            Ok::<_, Malformed>(Some((
                row,
                trial.verdicts.next().ok_or(Malformed("a filter gave too few answers"))? == b't' || !judged,
            )))
        };
        let ([old, new], is_history) =
            (rows(change), resolved.mapped().is_some_and(|mapped| mapped.mode == Mode::History));
        let change = match (verdict(old)?, verdict(new)?) {
            (Some((_, true)), Some((new, _))) if is_history => Some(Change::Insert { new }),
            (Some((old, true)), Some((new, true))) => Some(Change::Update { old: Some(old), new }),
            (Some((old, true)), _) => Some(Change::Delete { old }),
            (None, Some((new, true))) if matches!(change, Change::Update { .. }) => {
                Some(Change::Update { old: None, new })
            }
            (_, Some((new, true))) => Some(Change::Insert { new }),
            _ => None,
        };
        found.what = change.map_or(What::Other, |change| What::Change(resolved, change));
    }
    Ok(())
}

/// `t` or `f` for each row, whose values follow each other in `values`.
async fn judge(
    wire: &mut Wire,
    mapping: &Mapping,
    filter: &Filter,
    forms: &[Form],
    values: &[Option<&[u8]>],
) -> Result<Vec<u8>> {
    let types: Vec<u32> = forms.iter().map(|form| if let Form::Binary(id) = form { *id } else { TEXT }).collect();
    let arrays: Option<Vec<u32>> = types.iter().map(|id| mapping.target.types.base(*id)?.1.array).collect();
    let (width, mut verdicts) = (forms.len(), Vec::new());
    let named = quote::join(
        filter
            .columns
            .iter()
            .zip(1..)
            .map(|((name, declared), number)| format!("column{number}::{declared} AS {}", quote::name(name))),
        ", ",
    );
    let ask = |rows: String, types: Vec<u32>| Statement {
        sql: format!(
            "SELECT pg_catalog.string_agg(CASE WHEN {} THEN 't' ELSE 'f' END, '') FROM (SELECT {named} FROM ({rows}) AS given) AS judged",
            filter.condition.sql()
        ),
        types,
    };
    for values in
        values.chunks(width * if arrays.is_some() { ROWS_AT_ONCE } else { PARAMETERS_AT_ONCE.div_ceil(width) })
    {
        let answer = if let Some(arrays) = &arrays {
            let array = |(column, element_type): (usize, &u32)| {
                let mut array = script::array_head(*element_type, values.len() / width).to_vec();
                values.iter().skip(column).step_by(width).for_each(|value| script::put_value(&mut array, *value));
                array
            };
            let (columns, rows) = (
                types.iter().enumerate().map(array).collect::<Vec<_>>(),
                (1..=width).map(|number| format!("pg_catalog.unnest(${number}) AS column{number}")),
            );
            let statement = ask(format!("SELECT {}", quote::join(rows, ", ")), arrays.clone());
            script::ask(wire, &statement, &columns.iter().map(|array| Some(&array[..])).collect::<Vec<_>>()).await?
        } else {
            let row = |first: usize| {
                format!("({})", quote::join((1..=width).map(|number| format!("${}", first + number)), ","))
            };
            let statement = ask(
                format!("VALUES {}", quote::join((0..values.len()).step_by(width).map(row), ",")),
                types.repeat(values.len() / width),
            );
            script::ask(wire, &statement, values).await?
        };
        verdicts.extend(answer.unwrap_or_default().into_bytes());
    }
    Ok(verdicts)
}
