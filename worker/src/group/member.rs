//! What a member does by itself: it holds the lease, copies its tables, and notes what arrives in its queue.

use std::sync::Arc;

use syncline_common::change::Event;
use syncline_common::control::Assignment;
use syncline_common::definition::import::Action;
use syncline_common::pg::Sql;
use syncline_common::pg::lease::Lease;
use syncline_common::queue::Queue;
use syncline_common::report::LinkState;
use syncline_common::round::Course;
use syncline_common::task::on_own_thread;
use syncline_common::{Fault, Position, Result, Side};
use tokio::sync::watch;

use super::survey;
use crate::target::stored::Stored;
use crate::{Shared, copy, import};

#[derive(Default)]
pub struct Member {
    /// Whether it holds the lease, with every table copied. Its site takes this back when it finds otherwise.
    pub(super) ready: watch::Sender<bool>,
    pub(super) arrived: watch::Sender<Arrived>,
}

/// For each kind of thing, a position that covers the last of them in the queue.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Arrived {
    pub anything: Position,
    pub change: Position,
    pub sync_event: Position,
}

fn course(link: &Assignment) -> Option<&Course> {
    link.group.as_ref().map(|membership| &membership.course)
}

/// Works until the member fails. May be cancelled.
pub async fn attend(shared: &Arc<Shared>, queue: &Arc<Queue>) -> Fault {
    tokio::select! {
        Err(fault) = follow_course(shared) => fault,
        fault = shared.context.keep_on("watching the queue", || note_arrivals(shared, queue)) => fault,
        never = import::locks::watch(shared) => never,
    }
}

async fn follow_course(shared: &Arc<Shared>) -> Result<!> {
    let halted = |link: &Assignment| !matches!(course(link), Some(Course::Running | Course::Paused));
    loop {
        let (context, link) = (&shared.context, shared.context.assignment());
        if !halted(&link) {
            shared.progress.send_modify(|progress| progress.retry());
            tokio::select! {
                Err(fault) = stay_ready(shared) => return Err(fault),
                _ = context.until(halted) => shared.member.ready.send_replace(false),
            };
            continue;
        }
        let mut state = LinkState::Stopped;
        if let Some((group, Course::Failed { member, fault })) =
            link.group.as_ref().map(|one| (&one.group, &one.course))
        {
            let fault = if *member == link.name {
                fault.clone()
            } else {
                Fault::GroupFailed { group: group.to_string(), member: member.to_string() }
            };
            tracing::error!(%fault, remedy = link.remedy(&fault), "import has stopped");
            state = LinkState::Failed;
        }
        shared.progress.send_modify(|progress| (progress.state, progress.copy) = (state, None));
        // This only fills in the status.
        let look = async { show(shared, &mut context.server()?.client().await?).await };
        tokio::select! {
            () = async { drop(look.await); std::future::pending().await } => {}
            _ = context.until(|now| course(now) != course(&link)) => context.recovered("import"),
        }
    }
}

async fn stay_ready(shared: &Arc<Shared>) -> Result<!> {
    loop {
        let _ = shared.member.ready.subscribe().wait_for(|ready| !ready).await;
        let attempt = || {
            let shared = shared.clone();
            on_own_thread("copy", move || get_ready(shared))
        };
        shared.context.persist("import", attempt).await?;
        shared.member.ready.send_replace(true);
    }
}

async fn get_ready(shared: Arc<Shared>) -> Result<()> {
    shared.gate.until_evicted(false).await;
    let (context, mut wire) = (&shared.context, shared.context.server()?.wire().await?);
    context.lease().take(&mut wire).await?;
    let mut stored = show(&shared, &mut wire).await?;
    if stored.position.is_none() && context.assignment().established {
        return Err(Fault::OtherDatabase(Side::Target));
    }
    context.recovered("import");
    if stored.needs_copy() {
        shared.with_agent(copy::run(&shared, stored)).await?;
        stored = show(&shared, &mut wire).await?;
    }
    import::establish(&shared, stored.position.unwrap_or_default()).await
}

/// Reads what the target has stored for the member, and has `status` show it.
pub(super) async fn show(shared: &Shared, session: &mut impl Sql) -> Result<Stored> {
    let lease = shared.context.lease();
    if !Lease::links(session, Side::Target).await?.contains(&lease.link) {
        return Ok(Stored::default());
    }
    let stored = Stored::load(session, &lease).await?;
    shared.progress.send_modify(|progress| {
        (progress.applied, progress.sync_point) = (stored.position, stored.sync_point);
        (progress.counts, progress.notes) = (stored.counts, stored.notes.clone());
    });
    Ok(stored)
}

async fn note_arrivals(shared: &Shared, queue: &Arc<Queue>) -> Result<!> {
    let _ = shared.progress.subscribe().wait_for(|progress| progress.applied.is_some()).await;
    let applied = || shared.progress.borrow().applied.unwrap_or_default();
    let _ = queue.watch().wait_for(|extent| extent.covers(applied())).await;
    let (link, mut arrived) = (shared.context.assignment(), *shared.member.arrived.borrow());
    let start = applied();
    let mut reader = queue.read_after(start)?;
    loop {
        let frame = reader.next().await?;
        tokio::task::consume_budget().await;
        if frame.header.unix_micros.is_some() && !frame.header.unfinished {
            arrived.change = frame.header.through;
        }
        survey::events(&frame, |commit, event| {
            let covering = Position(commit.0 + 1);
            match event {
                _ if commit < start.max(arrived.anything) => {}
                Event::Marker => {}
                Event::Code(code) if link.definition.import.on_event.get(&code) == Some(&Action::Sync) => {
                    arrived.sync_event = covering
                }
                Event::Code(code) => {
                    let note = format!(
                        "event {} is ignored, since a member of a group takes only sync events (KFRB03316-W)",
                        code.0
                    );
                    tracing::warn!("{note}");
                    shared.progress.send_modify(|progress| progress.ignored_event = Some(note));
                }
                _ => arrived.change = arrived.change.max(covering),
            }
        })?;
        arrived.anything = arrived.anything.max(frame.header.through);
        shared.member.arrived.send_replace(arrived);
    }
}
