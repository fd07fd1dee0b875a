//! Loading tables from a snapshot, in parts, side by side.
//!
//! A table's snapshot is recorded in the transaction of its last part, after the others have committed. Until then
//! it is marked as loading, and the next attempt empties it and starts again.

use std::ops::Range;
use std::sync::Mutex;

use syncline_common::pg::catalog::Table;
use syncline_common::pg::types::Types;
use syncline_common::pg::{Sql, Wire, quote};
use syncline_common::supply::{self, Part, Size, Snapshot, ToAgent};
use syncline_common::transport::Incoming;
use syncline_common::{Fault, Result, lock};

use crate::Shared;
use crate::apply::script;
use crate::target::stored;
use crate::target::table::Target;

/// A table of at least twice this size is split.
const LEAST_PART_BYTES: u64 = 8 << 20;
const MOST_PART_BYTES: u64 = 256 << 20;

pub struct Load<'a> {
    pub source: &'a Table,
    pub size: Size,
    pub target: &'a Target,
}

struct Task {
    load: usize,
    blocks: Option<Range<u32>>,
    bytes: u64,
}

/// With `whole`, each table goes in one transaction, since it holds other rows and cannot be emptied.
pub async fn run(shared: &Shared, snapshot: &Snapshot, loads: &[Load<'_>], streams: usize, whole: bool) -> Result<()> {
    let parts: Vec<_> = loads.iter().map(|load| split(load.size, if whole { 0 } else { streams })).collect();
    let left = Mutex::new(parts.iter().map(Vec::len).collect::<Vec<_>>());
    let mut tasks = Vec::new();
    for (load, parts) in parts.into_iter().enumerate() {
        let bytes = loads[load].size.bytes / parts.len() as u64;
        tasks.extend(parts.into_iter().map(|blocks| Task { load, blocks, bytes }));
    }
    // The largest first, so that the streams end together.
    tasks.sort_by_key(|task| std::cmp::Reverse(loads[task.load].size.bytes));
    let (count, tasks) = (tasks.len(), Mutex::new(tasks.into_iter()));
    let stream = async || {
        let (context, link) = (&shared.context, shared.context.lease().link);
        let mut agent = shared.open(ToAgent::Copy { snapshot: snapshot.name.clone() }).await?;
        let mut wire = context.server()?.wire().await?;
        context.lease().join(&mut wire).await?;
        wire.run("SET session_replication_role = replica; SET synchronous_commit = off; RESET search_path").await?;
        while let Some(task) = { lock(&tasks).next() } {
            let load = &loads[task.load];
            let part = load.part(&snapshot.offer.types, task.blocks.clone());
            agent.outgoing.send(&part).await?;
            wire.start(&format!("BEGIN; {}", load.statement(&part))).await?;
            relay(shared, &mut agent.incoming, &mut wire, task.bytes).await.map_err(|fault| load.blame(fault))?;
            let record = stored::put_table(&link, load.source, Some(snapshot.position), false);
            wire.run(&if task.blocks.is_none() { format!("{record} COMMIT") } else { "COMMIT".into() }).await?;
            let done = {
                let left = &mut lock(&left)[task.load];
                *left -= 1;
                *left == 0
            };
            if done && task.blocks.is_some() {
                wire.run(&record).await?;
            }
            super::advance(shared, |copy| copy.tables_done += u64::from(done));
        }
        Ok::<_, Fault>(())
    };
    futures_util::future::try_join_all((0..streams.min(count)).map(|_| stream())).await.map(drop)
}

/// Ranges of blocks, whose last is open-ended because the table may have grown before the snapshot was used.
fn split(size: Size, streams: usize) -> Vec<Option<Range<u32>>> {
    let count = size.bytes.div_ceil(MOST_PART_BYTES).next_multiple_of(streams.max(1) as u64);
    let count = count.min(size.bytes / LEAST_PART_BYTES).min(size.blocks.into());
    if streams == 0 || count < 2 {
        return vec![None];
    }
    let bound = |part: u64| if part == count { u32::MAX } else { (u64::from(size.blocks) * part / count) as u32 };
    (0..count).map(|part| Some(bound(part)..bound(part + 1))).collect()
}

impl Load<'_> {
    /// Binary only if every column has the same binary form on both sides.
    fn part(&self, source_types: &Types, blocks: Option<Range<u32>>) -> Part {
        let (mut columns, mut binary) = (Vec::new(), true);
        for column in &self.source.columns {
            if let Some(own) = self.target.table.column(&column.name).filter(|own| !own.generated()) {
                let form = source_types.binary_as(column.type_id);
                binary &= form.is_some() && form == self.target.types.binary_as(own.type_id);
                columns.push(column.name.clone());
            }
        }
        Part { table: self.source.id, name: self.source.name.clone(), columns, binary, blocks }
    }

    fn statement(&self, part: &Part) -> String {
        let names = quote::join(part.columns.iter().map(|name| quote::name(name)), ", ");
        let columns = if names.is_empty() { names } else { format!("({names})") };
        let format = if part.binary { "binary" } else { "text" };
        format!("COPY {} {columns} FROM STDIN (FORMAT {format})", self.target.table.name.sql())
    }

    fn blame(&self, fault: Fault) -> Fault {
        match fault {
            Fault::Database { side: syncline_common::Side::Target, ref message, .. } if !fault.passes() => {
                Fault::Mismatch { table: self.source.name.to_string(), cause: message.clone() }
            }
            other => other,
        }
    }
}

async fn relay(shared: &Shared, agent: &mut Incoming, wire: &mut Wire, expected_bytes: u64) -> Result<()> {
    let (mut message, mut counted) = (Vec::new(), 0);
    loop {
        let packed = agent.receive_raw().await?;
        if packed.is_empty() {
            break;
        }
        let piece = supply::unpack(&packed)?;
        message.clear();
        script::message(&mut message, b'd', |out| out.extend_from_slice(&piece));
        wire.feed(&message).await?;
        let more = (piece.len() as u64).min(expected_bytes - counted);
        counted += more;
        super::advance(shared, |copy| copy.bytes_done += more);
    }
    wire.exchange(script::COPY_DONE, |_| Ok(())).await?;
    super::advance(shared, |copy| copy.bytes_done += expected_bytes - counted);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_every_block_once() {
        let size = |mib: u32| Size { blocks: mib * 128, bytes: u64::from(mib) << 20 };
        assert_eq!(split(size(15), 4), [None]);
        assert_eq!(split(size(900), 0), [None]);
        assert_eq!(split(size(100), 2), [Some(0..6400), Some(6400..u32::MAX)]);
        assert_eq!(split(size(1100), 2).len(), 6);
    }
}
