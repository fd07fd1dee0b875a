//! From the source's log into the extraction queue, in whichever gear suits the backlog.

pub mod decode;
mod gears;
mod oversize;
mod ranges;
mod stream;
mod witness;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use syncline_common::pg::types::Types;
use syncline_common::pg::{Sql, Wire};
use syncline_common::queue::Queue;
use syncline_common::report::Gear;
use syncline_common::{Fault, Position, Result, lock};
use tokio_util::sync::CancellationToken;

use self::decode::{Dialect, Stumble};
use crate::Shared;
use crate::mapping::record;
use crate::source::slot::{self, Reading};

/// How often the slot is moved while nothing streams from it. Each move costs the source a pass over the log.
const ADVANCE_INTERVAL: Duration = Duration::from_secs(5);
/// An old open transaction makes those passes long, so they take no more than one part in this many of the time.
const ADVANCE_SHARE: u32 = 20;

/// What both gears work with.
struct Extraction {
    shared: Arc<Shared>,
    queue: Arc<Queue>,
    dialect: Arc<Dialect>,
}

pub async fn run(shared: Arc<Shared>, queue: Arc<Queue>) -> Result<!> {
    // How often in a row ranges have been given up.
    let mut setbacks = 0;
    loop {
        match turn(&shared, &queue, &mut setbacks).await {
            Ok(()) | Err(Stumble::Rebound) => {}
            Err(Stumble::NewType(id)) => drop(lock(&shared.types_met).insert(id)),
            Err(Stumble::Fault(fault)) => return Err(explain(&shared, *fault).await),
        }
    }
}

/// A server's error about the slot or the publication says less than a look at them does.
async fn explain(shared: &Shared, fault: Fault) -> Fault {
    let assignment = shared.context.assignment();
    if fault.sqlstate().is_none() {
        return fault;
    }
    match Reading::take(&mut shared.watcher().await.client(), &assignment).await {
        Ok(reading) => reading.sound(&assignment, None).err().unwrap_or(fault),
        Err(_) => fault,
    }
}

/// Catches up by ranges if that pays, then streams until there is a reason to stop.
async fn turn(shared: &Arc<Shared>, queue: &Arc<Queue>, setbacks: &mut u32) -> Result<(), Stumble> {
    let (context, assignment) = (&shared.context, shared.context.assignment());
    let mut wire = context.server()?.replication().await?;
    context.lease().join(&mut wire).await?;
    let reading = Reading::take(&mut wire, &assignment).await?;
    let position = queue.drop_unfinished()?.unwrap_or_default();
    let confirmed = reading.sound(&assignment, Some(position))?;
    if confirmed > position {
        return Err(Fault::Restart("the slot has moved past the queue".into()).into());
    }
    let extraction = Extraction { shared: shared.clone(), queue: queue.clone(), dialect: dialect(shared).await? };
    witness::verify(&extraction, &mut wire, confirmed).await?;
    context.recovered("extraction");

    let restart = reading.slot.as_ref().and_then(|slot| slot.restart).unwrap_or(confirmed);

    let catch_up = async {
        queue.room().await;
        if gears::ranges_pay(reading.flushed.bytes_since(position), position.bytes_since(restart)) {
            *lock(&shared.gear) = Gear::Ranges;
            let setback = ranges::catch_up(&extraction, position, reading.free_slots).await?;
            *setbacks = if setback.is_some() { *setbacks + 1 } else { 0 };
            shared.note(
                "gear",
                setback.map(|why| format!("catching up on the stream, since {why}")).into_iter().collect(),
            );
        }
        Ok::<_, Stumble>(())
    };
    let confirmed = keeping_slot(&extraction, &mut wire, confirmed, catch_up).await?;

    *lock(&shared.gear) = Gear::Stream;
    let position: Position = queue.drop_unfinished()?.unwrap_or_default();
    if !extraction.dialect.two_phase {
        stream::follow(&extraction, &mut wire, position, confirmed, *setbacks).await?;
        return release_slot(wire).await;
    }
    let from_copy = async {
        let mut wire = context.server()?.replication().await?;
        context.lease().join(&mut wire).await?;
        stream::follow(&extraction, &mut wire, position, confirmed, *setbacks).await?;
        release_slot(wire).await
    };
    keeping_slot(&extraction, &mut wire, confirmed, from_copy).await.map(drop)
}

/// Moves the link's slot on from `confirmed` while `work` reads from copies of it. Returns where it has got to.
async fn keeping_slot(
    Extraction { shared, queue, dialect }: &Extraction,
    wire: &mut Wire,
    mut confirmed: Position,
    work: impl Future<Output = Result<(), Stumble>>,
) -> Result<Position, Stumble> {
    let done = CancellationToken::new();
    let keep = async {
        let (mut pause, mut restart) = (ADVANCE_INTERVAL, Position::default());
        loop {
            let last = tokio::time::timeout(pause, done.cancelled()).await.is_ok();
            let (safe, began) = (slot::confirmable(shared, queue, confirmed), Instant::now());
            // While ranges catch up, they have better use for the source's CPU, unless its disk is at stake.
            let can_wait = *lock(&shared.gear) == Gear::Ranges
                && lock(&shared.reading).as_ref().is_some_and(|reading| reading.keeps_any_log)
                && safe.bytes_since(confirmed) < shared.context.assignment().definition.max_source_wal.as_u64() / 2;
            // Also at the end, because the stream would reread the same log at several times the cost.
            if safe > confirmed && (last || !can_wait) {
                restart = slot::advance(wire, &dialect.publication, safe, restart).await?;
                (confirmed, pause) = (safe, ADVANCE_INTERVAL.max(began.elapsed() * ADVANCE_SHARE));
            }
            if last {
                return Ok(confirmed);
            }
        }
    };
    tokio::try_join!(async { work.await.map(|()| done.cancel()) }, keep).map(|((), confirmed)| confirmed)
}

/// Ends the stream in good order, so that the slot is free for the next turn.
async fn release_slot(mut wire: Wire) -> Result<(), Stumble> {
    const TERMINATE: &[u8] = b"X\0\0\0\x04";
    wire.send(TERMINATE).await?;
    while wire.next().await.is_ok() {}
    Ok(())
}

async fn dialect(shared: &Shared) -> Result<Arc<Dialect>> {
    let (mut client, assignment) = (shared.watcher().await.client(), shared.context.assignment());
    let publication = slot::name(&assignment);
    let sql = "SELECT coalesce(json_agg(DISTINCT atttypid::int8), '[]')::text
               FROM pg_attribute JOIN pg_publication_rel ON prrelid = attrelid JOIN pg_publication p ON p.oid = prpubid
               WHERE pubname = $1::name AND attnum > 0 AND NOT attisdropped";
    let mut ids: Vec<u32> = client.json(sql, &[&publication]).await?;
    ids.extend(lock(&shared.types_met).iter());
    let types = Types::load(&mut client, ids.clone()).await?;
    let bound = (shared.bound.load(Ordering::SeqCst), shared.bound.clone());
    let timeline = Arc::new(record::timeline(&mut client, &assignment.id).await?);
    // Routines are given text.
    let edited = timeline
        .values()
        .flatten()
        .flat_map(|(_, bound)| &bound.bindings)
        .any(|binding| binding.rule.routine.is_some());
    let binary = !edited && ids.iter().all(|id| types.binary_as(*id).is_some());
    let (two_phase, folder) = (assignment.group.is_some(), shared.context.folder.clone());
    Ok(Arc::new(Dialect {
        link: assignment.id.clone(),
        publication,
        binary,
        types,
        max_change_size: assignment.definition.max_change_size,
        two_phase,
        folder,
        timeline,
        bound,
    }))
}
