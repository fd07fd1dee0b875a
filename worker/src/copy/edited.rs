//! Loading a table through its routine.

use std::collections::BTreeMap;

use syncline_common::change::Name;
use syncline_common::codec::Malformed;
use syncline_common::pg::{Wire, quote};
use syncline_common::supply::Part;
use syncline_common::{Position, Result};
use syncline_routine::Process;
use syncline_routine::protocol::{Call, Change, Op, Row, Text, Verb};

use super::load::{self, Load, Pieces};
use crate::apply::copy_text;
use crate::apply::edit::{CALL_CHANGES, table_of};

pub async fn load(
    pieces: &mut Pieces<'_>,
    wire: &mut Wire,
    load: &Load<'_>,
    part: &Part,
    process: &mut Process,
    position: Position,
) -> Result<()> {
    let (own, position) = (&load.source.name, position.to_string());
    while let Some(piece) = pieces.next().await? {
        let lines: Vec<&str> =
            std::str::from_utf8(&piece).map_err(|_| Malformed("a copy is not UTF-8"))?.split_terminator('\n').collect();
        // COPY data, by table and columns.
        let mut rows = BTreeMap::<(Name, Vec<String>), Vec<u8>>::new();
        let mut kept = Vec::new();
        for lines in lines.chunks(CALL_CHANGES) {
            let question = |line| {
                let values = part
                    .columns
                    .iter()
                    .zip(copy_text::values(line))
                    .map(|(name, value)| (name.as_str().into(), value.map(Text)));
                let [position, schema, table] =
                    [&position, &own.schema, &own.name].map(|text| Some(text.as_str().into()));
                Change { op: Op::Copy, position, schema, table, old: None, new: Some(Row(values.collect())) }
            };
            process.send(&Call::of(Verb::Edit, lines.iter().copied().map(question).collect()));
            let reply = process.receive().await?;
            let mut outcomes = process.outcomes(&reply, lines.len())?.into_iter();
            for line in lines {
                for change in outcomes.next().flatten().unwrap_or_else(|| vec![None]) {
                    match &change {
                        None => kept.extend(line.bytes().chain(*b"\n")),
                        Some(change @ Change { op: Op::Copy | Op::Insert, new: Some(Row(row)), .. }) => {
                            let table = table_of(process, change, Some(own))?;
                            // As in an insert, a column of the table's own that the routine leaves out is null.
                            let omitted = part
                                .columns
                                .iter()
                                .filter(|name| table == *own && row.iter().all(|(given, _)| given.0 != **name));
                            let given = row.iter().map(|(name, value)| {
                                (name.0.to_string(), value.as_ref().map(|text| text.0.as_bytes()))
                            });
                            let (columns, values): (Vec<_>, Vec<_>) =
                                given.chain(omitted.map(|name| (name.clone(), None))).unzip();
                            copy_text::put_row(rows.entry((table, columns)).or_default(), values.into_iter());
                        }
                        Some(_) => {
                            return Err(
                                process.fault("returned something other than a new row for a row of the first copy")
                            );
                        }
                    }
                }
            }
        }
        rows.entry((own.clone(), part.columns.clone())).or_default().extend(kept);
        for ((table, columns), data) in rows.into_iter().filter(|(_, data)| !data.is_empty()) {
            let other = || {
                (
                    load::copy_into(
                        &table.sql(),
                        &columns.iter().map(|name| quote::name(name)).collect::<Vec<_>>(),
                        false,
                    ),
                    String::new(),
                )
            };
            let (before, after) = if table == *own { load.statements(&columns, false) } else { other() };
            wire.start(&before).await?;
            load::feed(wire, &data).await?;
            load::finish(wire, &after).await?;
        }
    }
    Ok(())
}
