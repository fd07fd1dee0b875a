//! A snapshot of each side, both at one position of the source's log.

use std::time::Duration;

use syncline_common::codec::Malformed;
use syncline_common::pg::{Sql, Wire, compare, snapshot};
use syncline_common::report::LinkState;
use syncline_common::supply::verify::{Pinning, Told};
use syncline_common::supply::{Snapshot, ToAgent};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result, Side};

use super::Voice;
use crate::Shared;
use crate::gate::{Hold, Limit};
use crate::target::stored::Stored;

const POLL: Duration = Duration::from_millis(20);
/// Import that has all it needs, and stands still for this long, is waiting for something beyond the hold.
const STALL: Duration = Duration::from_secs(10);

/// What the target is about to be used for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Compare,
    /// A link that has failed is then kept as it is, so that the same snapshots can serve its repair.
    CompareForRepair,
    Repair,
}

pub struct Pinned<'a> {
    /// Import stands at the snapshot for as long as this is kept.
    pub hold: Option<Hold<'a>>,
    /// The target's snapshot lasts as long as this session's transaction.
    pub wire: Wire,
    pub exported: String,
    pub stored: Stored,
    pub source: Snapshot,
    pub standing: Option<LinkState>,
    /// Whether the servers hash alike only by the slower function.
    pub portable: bool,
    _agent: Stream,
}

pub async fn take<'a>(shared: &'a Shared, voice: &Voice, purpose: Purpose) -> Result<Pinned<'a>> {
    let (context, lease) = (&shared.context, shared.context.lease());
    if shared.standing().is_none() && shared.progress.borrow().state == LinkState::Copying {
        voice.step("waiting for the copy");
    }
    while shared.standing().is_none() && shared.progress.borrow().state != LinkState::Importing {
        context.trouble().filter(Fault::is_gone).map_or(Ok(()), Err)?;
        tokio::time::sleep(POLL).await;
    }
    let (standing, mut wire) = (shared.standing(), context.server()?.wire().await?);
    let in_round = context.assignment().group.is_some() && standing.is_none();
    if !context.assignment().established {
        return Err(Fault::Refused("the link has yet to make its first copy: see `syncline status`".into()));
    }
    voice.step("taking a snapshot of each side");
    let mut agent = shared.open(ToAgent::Pin { in_round }).await?;
    let portable = agent.incoming.receive::<Option<String>>().await? != wire.value(compare::DIALECT, &[]).await?;

    let hold = shared.gate.hold().await;
    let mends = purpose == Purpose::CompareForRepair && standing == Some(LinkState::Failed);
    if mends {
        shared.evict(&hold, &mut wire).await?;
    } else if purpose == Purpose::Repair {
        lease.join(&mut wire).await?;
    }
    agent.outgoing.send(&()).await?;
    let mut needs_round = in_round;
    let position = loop {
        let (position, exact) = match agent.incoming.receive().await? {
            Pinning::Horizon(position) => (position, false),
            Pinning::Taken(position) => (position, true),
            Pinning::Described(_) => return Err(Malformed("a snapshot came without its position").into()),
        };
        if standing.is_none() {
            hold.limit(Limit { position, exact });
        }
        if std::mem::take(&mut needs_round) {
            voice.tell(Told::NeedsRound);
        }
        if exact {
            break position;
        }
    };
    if standing.is_none() {
        voice.step("waiting for import to reach the snapshot");
        reach(shared, position).await?;
    }

    wire.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
    let (exported, stored) = (snapshot::export(&mut wire).await?, Stored::load(&mut wire, &lease).await?);
    let hold = (mends || purpose == Purpose::Repair).then_some(hold);
    let applied =
        stored.group_positions.iter().copied().min().max(stored.position).ok_or(Fault::OtherDatabase(Side::Target))?;
    let is_exact = applied >= position && stored.early.is_empty() && !(in_round && applied > position);
    if lease.stored_epoch(&mut wire).await? > Some(lease.epoch) {
        return Err(Fault::Superseded(Side::Target));
    } else if standing.is_none() && !is_exact {
        return Err(Fault::Restart("import did not come to rest at the snapshot".into()));
    }
    let Pinning::Described(source) = agent.incoming.receive().await? else {
        return Err(Malformed("a snapshot came without its tables").into());
    };
    Ok(Pinned { hold, wire, exported, stored, source: *source, standing, portable, _agent: agent })
}

async fn reach(shared: &Shared, position: Position) -> Result<()> {
    let (link, mut moved) = (shared.context.assignment(), (None, tokio::time::Instant::now()));
    loop {
        let applied = shared.progress.borrow().applied;
        let is_received = shared.queue.get().is_some_and(|queue| queue.extent().through() >= Some(position));
        if applied >= Some(position) && shared.gate.is_idle() {
            return Ok(());
        } else if applied != moved.0 || !is_received || !shared.gate.is_idle() || link.definition.import.delay.is_some()
        {
            moved = (applied, tokio::time::Instant::now());
        }
        if shared.standing().is_some() || moved.1.elapsed() > STALL {
            return Err(Fault::Restart("import did not reach the snapshot".into()));
        }
        shared.context.trouble().filter(Fault::is_gone).map_or(Ok(()), Err)?;
        tokio::time::sleep(POLL / 4).await;
    }
}
