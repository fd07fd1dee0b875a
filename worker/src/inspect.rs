//! What operators may look at: the changes that wait in the import queue, and the conflicts.

use std::sync::Arc;

use syncline_common::change::{Change, Event, Record, Shape};
use syncline_common::codec::{self, Malformed};
use syncline_common::conflict::{Conflict, Conflicts};
use syncline_common::pg::Sql;
use syncline_common::queue::Queue;
use syncline_common::supply::Waiting;
use syncline_common::{Fault, Result};

use crate::Shared;
use crate::apply::grouping::Share;
use crate::apply::render;

/// An answer ends once its rows take this much.
const ANSWER_BYTES: usize = 64 << 20;
const SETTLED: &str = "SELECT coalesce(json_agg(json_build_array(json_build_object(
      'change', json_build_object('commit', position, 'number', number), 'operation', operation, 'table', table_name, 'key', key,
      'sqlstate', sqlstate, 'cause', cause, 'source_row', source_row::text, 'target_rows', target_rows::text), kept)
    ORDER BY position, number), '[]')::text
    FROM (SELECT * FROM syncline.conflicts WHERE link = $1 ORDER BY position DESC, number DESC LIMIT 20) AS latest";

pub async fn conflicts(shared: &Shared) -> Result<Conflicts> {
    let conflict =
        |fault: &Fault| if let Fault::Conflict(conflict) = fault { Some(Conflict::clone(conflict)) } else { None };
    let mut waiting: Vec<Conflict> = shared.progress.borrow().failures.iter().filter_map(conflict).collect();
    waiting.sort_by_key(|conflict| conflict.change);
    let assignment = shared.context.assignment();
    if !assignment.established {
        return Ok(Conflicts::default());
    }
    Ok(Conflicts { waiting, settled: shared.context.server()?.client().await?.json(SETTLED, &[&assignment.id]).await? })
}

/// The first `limit` changes and events that the target does not show yet.
pub async fn waiting(shared: &Shared, queue: &Arc<Queue>, limit: usize) -> Result<Vec<Waiting>> {
    let Some((start, _)) = queue.extent().span else { return Ok(Vec::new()) };
    let after = shared.progress.borrow().applied.unwrap_or(start);
    let (mut reader, mut wire) = (queue.read_after(after.max(start))?, shared.context.server()?.wire().await.ok());
    // Some import groups may be ahead of the link's position.
    let positions = shared.progress.borrow().groups.iter().map(|group| group.position).collect();
    let share =
        shared.progress.borrow().grouping.clone().map_or(Share::All, |grouping| Share::Rest(grouping, positions));
    let (mut all, mut bytes, mut begin) = (Vec::new(), 0, None);
    while let Some(frame) = reader.try_next()? {
        let body = frame.open()?;
        let (shapes, mut records) = body.contents()?;
        let shapes: Vec<Shape> = shapes.into_iter().map(codec::decode).collect::<Result<_>>()?;
        let shape =
            |place: u32| shapes.get(place as usize).ok_or(Malformed("a change names a shape that its frame lacks"));
        while let Some(record) = records.read()? {
            if let Record::Begin(opened) = record {
                begin = Some(opened);
            }
            let Some(begin) = begin.filter(|begin| begin.commit >= after) else { continue };
            let entry = |operation: &str| Waiting {
                position: begin.commit,
                unix_micros: begin.unix_micros,
                operation: operation.into(),
                ..Waiting::default()
            };
            match record {
                Record::Change { shape: place, change } => {
                    let (shape, mut entry) = (shape(place)?, entry(change.word()));
                    let router = share.grouping().map(|grouping| grouping.router(shape));
                    if !share
                        .takes(Share::group_of(router.as_ref(), change, &mut Vec::new())?, begin.commit)
                        .unwrap_or(true)
                    {
                        continue;
                    }
                    if let Change::Update { old: Some(old), .. } | Change::Delete { old } = change {
                        entry.old = Some(render::row(wire.as_mut(), shape, old, true).await?);
                    }
                    if let Change::Update { new, .. } | Change::Insert { new } = change {
                        entry.new = Some(render::row(wire.as_mut(), shape, new, false).await?);
                    }
                    bytes += entry.old.iter().chain(&entry.new).map(String::len).sum::<usize>();
                    all.push(Waiting { table: Some(shape.name.to_string()), ..entry });
                }
                Record::Truncate { shapes } => {
                    for place in shapes {
                        all.push(Waiting { table: Some(shape(place)?.name.to_string()), ..entry("truncate") });
                    }
                }
                Record::Event(event) => all.extend(if let Event::Code(code) = *event {
                    Some(Waiting { code: Some(code.0.get()), ..entry("event") })
                } else {
                    None
                }),
                Record::Begin(_) | Record::Commit { .. } => {}
            }
            if all.len() >= limit || bytes >= ANSWER_BYTES {
                all.truncate(limit);
                return Ok(all);
            }
        }
    }
    Ok(all)
}
