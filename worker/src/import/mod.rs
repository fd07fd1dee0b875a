//! Import: sessions on the target, and the rests between them while it is stopped, has failed or is idle.
//! Reception goes on through all of this, except a stop.

pub mod behind;
pub mod control;
pub mod groups;
pub mod locks;
pub mod lookahead;
mod session;

use std::sync::Arc;
use std::time::Duration;

use syncline_common::control::{Assignment, Order, Stop};
use syncline_common::fault::Recovery;
use syncline_common::queue::Queue;
use syncline_common::report::LinkState;
use syncline_common::task::on_own_thread;
use syncline_common::{Fault, Position, Result, lock};

pub use self::session::establish;
use crate::Shared;

/// An idle link reconnects for this much progress with no changes in it, so that the slot moves on.
pub const IDLE_PROGRESS_BYTES: u64 = 16 << 20;

/// Why a session has ended by itself.
enum Rest {
    Stopped,
    /// There was nothing to do after this position.
    Idle(Position),
    /// It was paused for long enough to disconnect. A restart event beyond this position ends that, or this time.
    Paused(Position, Option<u64>),
}

/// Imports until the link is refused. May be cancelled.
pub async fn run(shared: &Arc<Shared>, queue: &Arc<Queue>) -> Fault {
    tokio::select! {
        biased;
        never = hear_orders(shared, queue) => never,
        fault = sessions(shared, queue) => fault,
        never = locks::watch(shared) => never,
    }
}

/// Notes how much had been received when each order came, since that decides which restart events count.
async fn hear_orders(shared: &Shared, queue: &Queue) -> Fault {
    let mut heard = 0;
    loop {
        let assignment = shared.context.until(|link| link.last_order() > heard).await;
        shared.progress.send_modify(|progress| {
            for (number, order) in assignment.orders.iter().filter(|(number, _)| *number > heard) {
                progress.heard.insert(*number, queue.extent().through().unwrap_or_default());
                match (order, progress.state) {
                    (Order::Start, LinkState::Stopped) if assignment.running => progress.retry(),
                    (_, LinkState::Failed) => progress.retry(),
                    _ => {}
                }
            }
            progress.heard.retain(|number, _| assignment.orders.iter().any(|(kept, _)| kept == number));
        });
        heard = assignment.last_order();
    }
}

async fn sessions(shared: &Arc<Shared>, queue: &Arc<Queue>) -> Fault {
    loop {
        let before = shared.progress.borrow().last_heard();
        let outcome = shared.context.persist("import", || attempt(shared, queue)).await;
        // An order that the session did not get to is one to start the next for.
        let (obeyed, halted) =
            (shared.progress.borrow().obeyed.max(before), matches!(outcome, Err(_) | Ok(Rest::Stopped)));
        let rest = async {
            match outcome {
                Ok(Rest::Stopped) => {
                    shared
                        .progress
                        .send_modify(|progress| (progress.state, progress.copy) = (LinkState::Stopped, None));
                    std::future::pending().await
                }
                Ok(Rest::Idle(position)) => more_after(queue, position).await,
                Ok(Rest::Paused(listens_after, due)) => tokio::select! {
                    outcome = await_restart(shared, queue, Some(listens_after)) => outcome,
                    () = until_time(due) => Ok(()),
                },
                Err(fault) if fault.recovery() == Recovery::Refuse => Err(fault),
                Err(fault) => {
                    fail(shared, fault);
                    await_restart(shared, queue, None).await
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            () = shared.until_order_after(obeyed) => Ok(()),
            () = shared.gate.until_evicted(true), if !halted => Ok(()),
            outcome = rest => outcome,
        };
        if let Some(fault) = outcome.err().filter(|fault| !fault.passes()) {
            return fault;
        }
    }
}

/// One session. A forced stop cuts it off, and the next one, in taking the lease, has its transaction rolled back.
async fn attempt(shared: &Arc<Shared>, queue: &Arc<Queue>) -> Result<Rest> {
    shared.gate.until_evicted(false).await;
    let (own, own_queue, began) = (shared.clone(), queue.clone(), shared.context.assignment().last_order());
    let cuts_off = |link: &Assignment| {
        link.orders.iter().filter(|(number, _)| *number > began).any(|(_, order)| match order {
            Order::Stop(Stop::Force) => true,
            Order::Stop(Stop::Immediate) => !shared.progress.borrow().attending,
            _ => false,
        })
    };
    let outcome = tokio::select! {
        outcome = on_own_thread("import", move || session::run(own, own_queue)) => outcome,
        _ = shared.context.until(cuts_off) => Err(Fault::Restart("it was told to stop".into())),
        () = shared.gate.until_evicted(true) => Err(Fault::Restart("a command changes the link's records".into())),
    };
    shared.progress.send_modify(|progress| progress.session_ended(outcome.as_ref().err()));
    let assignment = shared.context.assignment();
    match (outcome, assignment.orders.last()) {
        // The order waits in Raft, and is the first thing that the next session obeys.
        (Err(Fault::Unreachable { .. }), Some((_, Order::Stop(Stop::Immediate | Stop::Force)))) => Ok(Rest::Stopped),
        (outcome, _) => outcome,
    }
}

fn fail(shared: &Shared, fault: Fault) {
    shared.progress.send_modify(|progress| {
        if !progress.failures.contains(&fault) {
            tracing::error!(%fault, remedy = fault.remedy(&shared.context.assignment().name), "import has stopped");
            progress.failures.push(fault);
        }
        progress.state = LinkState::Failed;
    });
}

/// Waits for a restart event beyond `after`, or else from now on, and leaves it for the next session. May be cancelled.
async fn await_restart(shared: &Shared, queue: &Arc<Queue>, after: Option<Position>) -> Result<()> {
    let received =
        queue.watch().wait_for(|extent| extent.span.is_some()).await.ok().and_then(|extent| extent.through());
    let import = &shared.context.assignment().definition.import;
    *lock(&shared.restart) = lookahead::restart(import, queue, after.or(received).unwrap_or_default(), None).await?;
    shared.progress.send_modify(|progress| progress.retry());
    Ok(())
}

/// Waits until there is something after `position` that is worth connecting for. May be cancelled.
async fn more_after(queue: &Arc<Queue>, position: Position) -> Result<()> {
    let mut reader = queue.read_after(position)?;
    loop {
        let header = reader.next().await?.header;
        if header.unix_micros.is_some() || header.events || header.through.bytes_since(position) > IDLE_PROGRESS_BYTES {
            return Ok(());
        }
    }
}

/// Waits for a time in seconds since the Unix epoch, or for good. May be cancelled.
async fn until_time(due: Option<u64>) {
    while due.is_none_or(|due| syncline_common::unix_seconds() < due) {
        tokio::time::sleep(if due.is_some() { Duration::from_millis(250) } else { Duration::from_secs(3600) }).await;
    }
}
