//! The link's replication slot: whether it is sound, and how far it may advance.
//!
//! Asked for a position before the slot's, PostgreSQL starts at the slot's without a word. So the slot never passes
//! the end of this agent's queue, and a queue that is found behind the slot is started afresh at the slot. A worker
//! that needs what lay between is then refused with a gap.

use std::sync::Arc;
use std::time::Instant;

use serde::Deserialize;
use syncline_common::control::{Assignment, slot_name};
use syncline_common::pg::Sql;
use syncline_common::position::Durable;
use syncline_common::queue::Queue;
use syncline_common::report::ON_ONE_DISK;
use syncline_common::supply::Ack;
use syncline_common::{Fault, Position, Result, blocking, lock};

use crate::Shared;

/// Up to here the slot waits for the target even when two queues hold the rest, so that a link that keeps up
/// survives the loss of both its nodes.
const PATIENCE_BYTES: u64 = 64 << 20;

pub fn name(assignment: &Assignment) -> String {
    slot_name(&assignment.id)
}

#[derive(Clone, Debug, Deserialize)]
pub struct Slot {
    /// None while it is being made.
    pub confirmed: Option<Position>,
    pub restart: Option<Position>,
    pub holder: Option<i32>,
    pub invalidated: Option<String>,
}

/// The source at one moment.
#[derive(Clone, Debug, Deserialize)]
pub struct Reading {
    pub flushed: Position,
    unix_micros: i64,
    #[serde(skip, default = "Instant::now")]
    taken: Instant,
    pub free_slots: i64,
    /// Whether no slot is given up for the log that it holds.
    pub keeps_any_log: bool,
    pub published: bool,
    pub slot: Option<Slot>,
    pub awaited: Vec<String>,
    pub in_doubt: Vec<String>,
}

impl Reading {
    pub async fn take(session: &mut impl Sql, assignment: &Assignment) -> Result<Self> {
        let name = format!("'{}'", name(assignment));
        session.json(&include_str!("reading.sql").replace("$1", &name), &[]).await
    }

    /// What the source's clock shows now.
    pub fn clock_unix_micros(&self) -> i64 {
        self.unix_micros + self.taken.elapsed().as_micros() as i64
    }

    pub fn retained_bytes(&self) -> Option<u64> {
        Some(self.flushed.bytes_since(self.slot.as_ref()?.restart?))
    }

    /// The slot's position, if it can serve a link that has read up to `read`.
    pub fn sound(&self, assignment: &Assignment, read: Option<Position>) -> Result<Position> {
        let lost = |cause: String| Fault::SlotLost { slot: name(assignment), cause };
        if let Some(reason) = self.slot.as_ref().and_then(|slot| slot.invalidated.as_ref()) {
            return Err(lost(format!("has been invalidated by the source ({reason})")));
        }
        let confirmed = self.slot.as_ref().and_then(|slot| slot.confirmed);
        let confirmed = confirmed.ok_or_else(|| lost("no longer exists on the source".into()))?;
        match read {
            _ if !self.published => Err(Fault::PublicationLost(name(assignment))),
            Some(read) if read > self.flushed => Err(Fault::Rewound { read }),
            _ => Ok(confirmed),
        }
    }
}

/// Makes the queue follow on from the slot. Returns false if the link has no slot yet.
pub async fn resume(shared: &Shared, session: &mut impl Sql, queue: &Arc<Queue>) -> Result<bool> {
    let assignment = shared.context.assignment();
    let reading = Reading::take(session, &assignment).await?;
    *lock(&shared.reading) = Some(reading.clone());
    if !assignment.source_must_know() && reading.slot.as_ref().is_none_or(|slot| slot.confirmed.is_none()) {
        return Ok(false);
    }
    let (confirmed, queue) = (reading.sound(&assignment, queue.extent().through())?, queue.clone());
    blocking(move || if queue.drop_unfinished()? < Some(confirmed) { queue.restart_at(confirmed) } else { Ok(()) })
        .await?;
    Ok(true)
}

/// What decides how far the slot may go.
pub struct Copies {
    pub worker: Ack,
    /// Whether the two queues are on different disks.
    pub apart: bool,
    pub own: Durable,
    pub extracted: Position,
    pub confirmed: Position,
    pub flushed: Position,
    pub max_source_wal: u64,
}

impl Copies {
    /// The position to confirm, and whether part of it rests on this agent's queue alone.
    pub fn confirmable(&self) -> (Position, bool) {
        let mut safe = self.worker.durable.position();
        let unapplied = self.flushed.bytes_since(if safe == Position::default() { self.confirmed } else { safe });
        if self.apart && unapplied > PATIENCE_BYTES.min(self.max_source_wal) {
            safe = safe.max(self.own.min(self.worker.synced).position());
        }
        let known = if safe == Position::default() { self.confirmed } else { safe };
        let pressed = self.flushed.bytes_since(known) > self.max_source_wal && self.own.position() > safe;
        ((if pressed { self.own.position() } else { safe }).min(self.extracted).max(self.confirmed), pressed)
    }
}

/// How far the slot may go now. `confirmed` is where it is.
pub fn confirmable(shared: &Shared, queue: &Queue, confirmed: Position) -> Position {
    let ((worker, apart), extent) = (*shared.ack.borrow(), queue.extent());
    let extracted = extent.through().unwrap_or_default();
    let flushed = lock(&shared.reading).as_ref().map_or(extracted, |reading| reading.flushed.max(extracted));
    let max_source_wal = shared.context.assignment().definition.max_source_wal.as_u64();
    let copies = Copies { worker, apart, own: extent.synced, extracted, confirmed, flushed, max_source_wal };
    let (position, pressed) = copies.confirmable();
    shared.note("slot", pressed.then(|| ON_ONE_DISK.into()).into_iter().collect());
    position
}

/// Makes a copy of a slot that lasts as long as the session, and returns its name.
pub async fn copy(session: &mut impl Sql, slot: &str) -> Result<String> {
    let sql = format!(
        "SELECT slot_name::text FROM pg_copy_logical_replication_slot('{slot}', ('{slot}_' || pg_backend_pid())::name, true)"
    );
    Ok(session.value(&sql, &[]).await?.unwrap_or_default())
}

/// Moves a slot that nothing streams from to `to`, and returns its restart point, where decoding from it starts to read.
/// `earlier` is what that was before the slot last moved, if that is known.
///
/// In passing new log, the restart point takes up only the first running-transaction record that it can, so it takes a
/// second pass to bring it near. If it has taken up none, that pass would find none either.
pub async fn advance(session: &mut impl Sql, slot: &str, to: Position, earlier: Position) -> Result<Position> {
    const NEAR_BYTES: u64 = 2 << 20;
    let from = format!("FROM pg_replication_slots WHERE slot_name = '{slot}'");
    let advance =
        format!("SELECT pg_replication_slot_advance(slot_name, greatest(confirmed_flush_lsn, '{to}')) {from}");
    let (first, second) = (
        format!("confirmed_flush_lsn < '{to}'"),
        format!("'{to}' - restart_lsn > {NEAR_BYTES} AND restart_lsn > '{earlier}'"),
    );
    let sql = format!("{advance} AND {first}; {advance} AND {second}");
    session.run(&sql).await?;
    let restart: Option<Position> = session.json(&format!("SELECT to_json(restart_lsn)::text {from}"), &[]).await?;
    restart.ok_or_else(|| Fault::Restart(format!("slot {slot} has gone")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// All in MiB. The slot is at 1.
    fn confirmable(target: u64, worker: u64, own: u64, flushed: u64, apart: bool) -> (u64, bool) {
        let [target, worker, own] = [target, worker, own].map(|mib| Durable::after_sync(Position(mib * MIB)));
        let worker = Ack { synced: worker, applied: target.position(), durable: target, seeking: false };
        let (flushed, confirmed) = (Position(flushed * MIB), Position(MIB));
        let copies =
            Copies { worker, apart, own, extracted: own.position(), confirmed, flushed, max_source_wal: 1024 * MIB };
        let (position, pressed) = copies.confirmable();
        (position.0 / MIB, pressed)
    }

    #[test]
    fn the_slot_follows_the_target_while_the_link_keeps_up() {
        assert_eq!(confirmable(10, 20, 30, 40, true), (10, false));
        assert_eq!(confirmable(0, 0, 30, 40, true), (1, false));
    }

    #[test]
    fn two_queues_are_enough_only_on_two_disks() {
        assert_eq!(confirmable(10, 200, 300, 400, true), (200, false));
        assert_eq!(confirmable(10, 200, 300, 400, false), (10, false));
    }

    #[test]
    fn one_queue_is_enough_past_max_source_wal() {
        assert_eq!(confirmable(10, 200, 1900, 2000, false), (1900, true));
        assert_eq!(confirmable(10, 1800, 1900, 2000, true), (1800, false));
    }

    #[test]
    fn the_slot_never_passes_the_agents_own_queue() {
        assert_eq!(confirmable(50, 50, 30, 60, true), (30, false));
    }
}
