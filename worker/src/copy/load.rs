//! Loading tables from a snapshot, in parts, side by side.
//!
//! A table's snapshot is recorded in the transaction of its last part, after the others have committed. Until then
//! it is marked as loading, and the next attempt empties it and starts again.

use std::ops::Range;
use std::sync::Mutex;

use syncline_common::definition::Label;
use syncline_common::definition::rule::Mode;
use syncline_common::pg::catalog::Table;
use syncline_common::pg::types::Types;
use syncline_common::pg::{Sql, Wire, quote};
use syncline_common::supply::{Part, Size, Snapshot, ToAgent};
use syncline_common::transport::Incoming;
use syncline_common::{Fault, Result, lock, packing};

use super::edited;
use crate::Shared;
use crate::apply::{script, sql};
use crate::routines::Routines;
use crate::target::stored::{self, StoredTable};
use crate::target::table::Target;

/// A table of at least twice this size is split.
const LEAST_PART_BYTES: u64 = 8 << 20;
const MOST_PART_BYTES: u64 = 256 << 20;

pub struct Load<'a> {
    pub source: &'a Table,
    pub size: Size,
    pub target: &'a Target,
    /// Whether it must go in one transaction.
    pub whole: bool,
    /// What that transaction does before the rows, and after them.
    pub around: [String; 2],
    /// Whether the old rows go in the transaction that brings the new, and whether the load before shares that.
    pub swaps: bool,
    pub follows: bool,
}

struct Task {
    load: usize,
    blocks: Option<Range<u32>>,
    bytes: u64,
}

/// With `behind`, the tables are recorded as lacking the changes that import passes meanwhile.
pub async fn run(shared: &Shared, snapshot: &Snapshot, loads: &[Load<'_>], streams: usize, behind: bool) -> Result<()> {
    // A queue file holds each table in one part, as text.
    let from_file = shared.context.assignment().definition.source.is_files();
    let parts: Vec<_> =
        loads.iter().map(|load| split(load.size, if load.whole || from_file { 0 } else { streams })).collect();
    let left = Mutex::new(parts.iter().map(Vec::len).collect::<Vec<_>>());
    let mut tasks = Vec::new();
    for (load, parts) in parts.into_iter().enumerate() {
        let bytes = loads[load].size.bytes / parts.len() as u64;
        tasks.extend(parts.into_iter().map(|blocks| Task { load, blocks, bytes }));
    }
    let mut tasks: Vec<&[Task]> = tasks.chunk_by(|_, next| loads[next.load].follows).collect();
    // The largest first, so that the streams end together.
    tasks.sort_by_key(|together| {
        std::cmp::Reverse(together.iter().map(|task| loads[task.load].size.bytes).sum::<u64>())
    });
    let (count, tasks) = (tasks.len(), Mutex::new(tasks.into_iter()));
    let routines = Routines::new(&shared.context, "copy");
    let stream = async || {
        let (context, link) = (&shared.context, shared.context.lease().link);
        let mut agent =
            shared.open(ToAgent::Copy { snapshot: snapshot.name.clone(), position: snapshot.position }).await?;
        let mut wire = context.server()?.wire().await?;
        context.lease().join(&mut wire).await?;
        wire.run("SET session_replication_role = replica; SET synchronous_commit = off; RESET search_path").await?;
        while let Some(together) = { lock(&tasks).next() } {
            for (number, task) in together.iter().enumerate() {
                let load = &loads[task.load];
                let mut part = load.part(&snapshot.offer.types, task.blocks.clone());
                part.binary &= !from_file;
                agent.outgoing.send(&part).await?;
                let mut pieces = Pieces { shared, agent: &mut agent.incoming, left_bytes: task.bytes };
                let [before, after] = &load.around;
                let (begin, commit) =
                    (if number == 0 { "BEGIN;" } else { "" }, if number + 1 == together.len() { "COMMIT" } else { "" });
                wire.run(&format!("{begin} {before}")).await?;
                let loaded = match load.routine() {
                    Some(name) => {
                        edited::load(
                            &mut pieces,
                            &mut wire,
                            load,
                            &part,
                            &mut routines.get(name).await?.process,
                            snapshot.position,
                        )
                        .await
                    }
                    None => relay(&mut pieces, &mut wire, load, &part).await,
                };
                loaded.map_err(|fault| load.blame(fault))?;
                let record = stored::put_table(&link, &StoredTable::copied(load.source, snapshot.position, behind));
                wire.run(&if task.blocks.is_none() { format!("{after} {record} {commit}") } else { commit.into() })
                    .await?;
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
        }
        Ok::<_, Fault>(())
    };
    futures_util::future::try_join_all((0..streams.min(count)).map(|_| stream())).await?;
    routines.end().await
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
        let (mut columns, mut binary) = (Vec::new(), self.routine().is_none());
        for column in &self.source.columns {
            if let Some(own) = self.target.table.column(&column.name).filter(|own| !own.generated()) {
                let form = source_types.binary_as(column.type_id);
                binary &= form.is_some() && form == self.target.types.binary_as(own.type_id);
                columns.push(column.name.clone());
            }
        }
        Part { table: self.source.linked_id(), columns, binary, blocks }
    }

    fn routine(&self) -> Option<&Label> {
        self.source.mapped.as_ref()?.routine.as_ref()
    }

    /// The statements that come before COPY data of these columns, and those that follow it.
    /// A merge table's rows go by way of another, since COPY cannot update a row that has their key.
    pub fn statements(&self, columns: &[String], binary: bool) -> (String, String) {
        let (table, columns) =
            (self.target.table.name.sql(), columns.iter().map(|name| quote::name(name)).collect::<Vec<_>>());
        let Some(key) = self.target.key_for(self.source).filter(|_| self.source.mode() == Mode::Merge) else {
            return (copy_into(&table, &columns, binary), String::new());
        };
        let (key, names, staged) = (
            key.into_iter().map(|name| quote::name(name)).collect::<Vec<_>>(),
            columns.join(", "),
            "pg_temp.syncline_staged",
        );
        // In key order, so that sources whose keys overlap do not deadlock.
        let merge = format!(
            "INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {staged} ORDER BY {} {}",
            key.join(", "),
            sql::on_conflict(&key, &columns)
        );
        let stage = format!("CREATE TEMP TABLE {staged} AS SELECT {names} FROM {table} WITH NO DATA");
        (format!("{stage}; {}", copy_into(staged, &columns, binary)), format!("{merge}; DROP TABLE {staged}"))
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

/// The names are quoted.
pub fn copy_into(table: &str, columns: &[String], binary: bool) -> String {
    let columns = if columns.is_empty() { String::new() } else { format!("({})", columns.join(", ")) };
    format!("COPY {table} {columns} FROM STDIN (FORMAT {})", if binary { "binary" } else { "text" })
}

/// The next piece of the COPY data that an agent is sending.
pub async fn piece(agent: &mut Incoming) -> Result<Option<Vec<u8>>> {
    let packed = agent.receive_raw().await?;
    Ok((!packed.is_empty()).then(|| packing::unpack(&packed)).transpose()?)
}

/// The COPY data of one part, in whole rows.
pub struct Pieces<'a> {
    shared: &'a Shared,
    agent: &'a mut Incoming,
    /// Of the part's share of the progress bar.
    left_bytes: u64,
}

impl Pieces<'_> {
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let piece = piece(self.agent).await?;
        let done = piece.as_ref().map_or(self.left_bytes, |piece| self.left_bytes.min(piece.len() as u64));
        self.left_bytes -= done;
        super::advance(self.shared, |copy| copy.bytes_done += done);
        Ok(piece)
    }
}

/// Sends some data for the COPY that has been started.
pub async fn feed(wire: &mut Wire, data: &[u8]) -> Result<()> {
    let mut message = Vec::with_capacity(data.len() + 5);
    script::message(&mut message, b'd', |out| out.extend_from_slice(data));
    wire.feed(&message).await
}

/// Ends that COPY, and runs what follows it.
pub async fn finish(wire: &mut Wire, statements: &str) -> Result<()> {
    wire.exchange(script::COPY_DONE, |_| Ok(())).await?;
    if statements.is_empty() { Ok(()) } else { wire.run(statements).await }
}

async fn relay(pieces: &mut Pieces<'_>, wire: &mut Wire, load: &Load<'_>, part: &Part) -> Result<()> {
    let (before, after) = load.statements(&part.columns, part.binary);
    wire.start(&before).await?;
    while let Some(piece) = pieces.next().await? {
        feed(wire, &piece).await?;
    }
    finish(wire, &after).await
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
