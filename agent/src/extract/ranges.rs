//! The range gear: lanes decode stretches of the log by SQL, side by side, and their frames are joined in order.
//!
//! Each lane reads from a temporary copy of the slot, so the link's own slot is never consumed. A range yields the
//! transactions whose commit records start in it. Whatever goes wrong here, the stream can go on from the queue's end.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use syncline_common::codec::{Fields, Malformed};
use syncline_common::frame::Frame;
use syncline_common::pg::{Sql, Wire, roomy};
use syncline_common::task::on_own_thread;
use syncline_common::{Fault, Position, Result, cores, lock};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::Extraction;
use super::decode::{Decoder, Dialect, Stumble};
use super::gears::{self, Planner, Stride, Yield};
use crate::Shared;
use crate::source::slot;

/// Slots that are left for others.
const SPARE_SLOTS: i64 = 2;
const MAX_LANES: usize = 8;
/// A lane that stands by holds the source's log with its slot, so it ends once ranges are this far beyond its last.
const MAX_IDLE_BYTES: u64 = 256 << 20;
/// Frames that a lane may be ahead of the queue.
const FRAMES_AHEAD: usize = 16;
/// How long the stream waits for import to catch up. Until then it would have to reread all that ranges have read.
const IMPORT_PATIENCE: Duration = Duration::from_secs(5);
/// A transaction that outgrows this setting costs the server three system calls for each change.
const DECODING_MEMORY: &str = "logical_decoding_work_mem";
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

enum Output {
    Frame(Frame),
    Done(Yield),
    /// The range has not been read, since that would reread too much.
    Pinned,
    Failed(Stumble),
}

struct Lane {
    ranges: mpsc::UnboundedSender<(Range<Position>, Stride)>,
    output: mpsc::Receiver<Output>,
    _thread: AbortOnDropHandle<Result<()>>,
}

/// Reads ranges until the link is caught up. Returns why it gave up, if it did so sooner.
pub async fn catch_up(extraction: &Extraction, start: Position, free_slots: i64) -> Result<Option<String>, Stumble> {
    // What one lane has parked, another could not commit.
    let most = if extraction.dialect.two_phase { 1 } else { MAX_LANES };
    let count = cores().min(most).min((free_slots - SPARE_SLOTS).max(0) as usize);
    if count == 0 {
        return Ok(Some("no replication slot is spare for faster decoding: raise max_replication_slots".into()));
    }
    let (mut idle, mut busy, mut wanted) = (Vec::new(), VecDeque::new(), 1);
    let (mut planner, mut horizon) = (Planner::new(start), Horizon { extraction, flushed: start, idle_since: None });
    loop {
        while busy.len() < if planner.stride() == Stride::Usual { wanted } else { 1 } {
            horizon.extend(planner.position()).await?;
            let Some(range) = planner.range(horizon.flushed) else { break };
            let lane = idle.pop().map_or_else(|| Lane::start(extraction), |(lane, _)| lane);
            let _ = lane.ranges.send((range.clone(), planner.stride()));
            busy.push_back((lane, range, planner.stride()));
        }
        idle.retain(|(_, last)| busy.is_empty() || planner.position().bytes_since(*last) < MAX_IDLE_BYTES);
        let Some((mut lane, range, stride)) = busy.pop_front() else {
            if horizon.settled(planner.position()).await {
                return Ok(None);
            }
            continue;
        };
        loop {
            match lane.output.recv().await {
                Some(Output::Frame(frame)) => {
                    extraction.queue.room().await;
                    extraction.queue.append(&frame)?;
                }
                Some(Output::Done(found)) => break planner.observe(&range, stride, found),
                Some(Output::Pinned) => {
                    return Ok(Some("an old or huge transaction makes each range reread too much of the log".into()));
                }
                Some(Output::Failed(Stumble::Fault(fault))) if !matches!(*fault, Fault::PublicationLost(_)) => {
                    return Ok(Some(format!("a range could not be read: {fault}")));
                }
                Some(Output::Failed(stumble)) => return Err(stumble),
                None => return Ok(Some("a lane could not be started".into())),
            }
        }
        idle.push((lane, range.end));
        // Lanes take CPU from the source's users, and from import if it shares the machine. So there is one more only
        // while import has had to wait for this range.
        let starves = extraction.shared.ack.borrow().0.applied >= range.start;
        wanted = if starves { wanted + 1 } else { wanted - 1 }.clamp(count.div_ceil(4), count);
    }
}

/// How far ranges may go.
struct Horizon<'a> {
    extraction: &'a Extraction,
    flushed: Position,
    idle_since: Option<Instant>,
}

impl Horizon<'_> {
    /// Moves on to the end of the source's log, unless ranges have reached the horizon and the rest is too little.
    async fn extend(&mut self, position: Position) -> Result<()> {
        let shared = &self.extraction.shared;
        // The server holds a failover slot's stream back for these standbys, but does not do so for its copies.
        let flushed = "SELECT to_json(least(pg_current_wal_flush_lsn(), (
            SELECT min(coalesce(restart_lsn, '0/0'))
            FROM regexp_split_to_table(current_setting('synchronized_standby_slots', true), '[\\s,\"]+') AS listed
            LEFT JOIN pg_replication_slots ON slot_name = lower(listed) WHERE listed <> '')))::text";
        let flushed: Position = shared.watcher().await.client().json(flushed, &[]).await?;
        let awaited = *shared.marked.borrow() >= position;
        if position < self.flushed || awaited || gears::ranges_pay(flushed.bytes_since(position), 0) {
            self.flushed = self.flushed.max(flushed);
        }
        Ok(())
    }

    /// With no range to read, waits a moment. Returns whether it is time to stream.
    async fn settled(&mut self, position: Position) -> bool {
        let mut acks = self.extraction.shared.ack.subscribe();
        let imported = acks.wait_for(|(ack, _)| ack.durable.position() >= position);
        let imported = tokio::time::timeout(Duration::from_millis(50), imported).await.is_ok();
        imported || self.idle_since.get_or_insert_with(Instant::now).elapsed() >= IMPORT_PATIENCE
    }
}

impl Lane {
    fn start(extraction: &Extraction) -> Self {
        let ((ranges, orders), (results, output)) = (mpsc::unbounded_channel(), mpsc::channel(FRAMES_AHEAD));
        let (shared, dialect) = (extraction.shared.clone(), extraction.dialect.clone());
        let thread = on_own_thread("lane", move || async move {
            if let Err(stumble) = work(&shared, dialect, orders, &results).await {
                let _ = results.send(Output::Failed(stumble)).await;
            }
            Ok(())
        });
        Self { ranges, output, _thread: AbortOnDropHandle::new(tokio::spawn(thread.in_current_span())) }
    }
}

async fn work(
    shared: &Shared,
    dialect: Arc<Dialect>,
    mut ranges: mpsc::UnboundedReceiver<(Range<Position>, Stride)>,
    results: &mpsc::Sender<Output>,
) -> Result<(), Stumble> {
    let mut wire = shared.context.server()?.wire().await?;
    shared.context.lease().join(&mut wire).await?;
    wire.run("SET work_mem = '64MB'").await?;
    let slot = slot::copy(&mut wire, &dialect.publication).await?;
    let (mut restart, mut decoder) = (Position::default(), Decoder::new(dialect.clone(), Position::default()));
    while let Some((range, stride)) = ranges.recv().await {
        restart = slot::advance(&mut wire, &slot, range.start, restart).await?;
        let reread_bytes = range.start.bytes_since(restart);
        if reread_bytes > gears::MAX_REREAD_BYTES {
            let _ = results.send(Output::Pinned).await;
            break;
        }
        wire.run(&if stride == Stride::Usual { format!("RESET {DECODING_MEMORY}") } else { roomy(DECODING_MEMORY, 1) })
            .await?;
        let end = End { position: range.end, messages: (stride == Stride::Leap).then_some(gears::LEAP_MESSAGES) };
        wire.start(&query(&dialect, "get", &slot, end)).await?;
        let send = async |frame| {
            results.send(Output::Frame(frame)).await.map_err(|_| Fault::Restart("the lane has ended".into()))
        };
        decoder.restart_at(range.start);
        decoder.builder.packing = *lock(&shared.packing);
        let message_bytes = read(&mut wire, &mut decoder, end, send).await?;
        let log_bytes = decoder.builder.position().bytes_since(range.start);
        let found = Yield { log_bytes, message_bytes, reread_bytes };
        tracing::debug!(?range, ?stride, ?found, "read a range");
        let _ = results.send(Output::Done(found)).await;
    }
    Ok(())
}

/// Where a read ends: at a position, or sooner with the transaction that brings it to a number of messages.
#[derive(Clone, Copy)]
pub struct End {
    pub position: Position,
    pub messages: Option<u64>,
}

/// The COPY that reads a slot's changes up to `end`, by `get` or by `peek`.
pub fn query(dialect: &Dialect, verb: &str, slot: &str, end: End) -> String {
    let (end, most) = (end.position, end.messages.map_or("NULL".into(), |most| most.to_string()));
    let options = dialect.options(|name, value| format!("'{name}', '{value}'"));
    format!(
        "COPY (SELECT data FROM pg_logical_slot_{verb}_binary_changes('{slot}', '{end}', {most}, {options})) TO STDOUT (FORMAT binary)"
    )
}

/// Decodes that COPY, and returns its size.
pub async fn read(
    wire: &mut Wire,
    decoder: &mut Decoder,
    end: End,
    mut each: impl AsyncFnMut(Frame) -> Result<()>,
) -> Result<u64, Stumble> {
    let (mut bytes, mut messages, mut first, mut ended) = (0, 0, true, false);
    while !ended {
        bytes += wire.fill().await? as u64;
        while let Some(message) = wire.take()? {
            match message.tag {
                b'd' => {
                    let mut row = Fields(message.body);
                    if std::mem::take(&mut first) && row.bytes(COPY_HEADER.len())? != COPY_HEADER {
                        return Err(Malformed("a range does not start as binary COPY does").into());
                    }
                    if row.u16()? == 1 {
                        decoder.feed(row.counted()?)?;
                        messages += 1;
                        while decoder.replay()? {
                            pass_on(decoder, &mut each).await?;
                        }
                    }
                }
                b'N' => decoder.notice(&message)?,
                b'Z' => {
                    if end.messages.is_none_or(|most| messages < most) {
                        decoder.builder.advance(end.position);
                    }
                    decoder.builder.flush_progress();
                    ended = true;
                }
                _ => {}
            }
        }
        pass_on(decoder, &mut each).await?;
    }
    Ok(bytes)
}

async fn pass_on(decoder: &mut Decoder, each: &mut impl AsyncFnMut(Frame) -> Result<()>) -> Result<()> {
    for frame in decoder.builder.take() {
        each(frame).await?;
    }
    Ok(())
}
