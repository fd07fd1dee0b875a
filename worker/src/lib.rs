//! The worker: it receives a link's changes into the import queue, and imports them into the target.

mod apply;
mod copy;
mod cutover;
mod gate;
mod group;
mod import;
mod inspect;
mod log_writer;
mod progress;
mod receive;
mod routines;
mod schema;
mod target;
mod verify;

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::FutureExt;
use serde::de::DeserializeOwned;
use syncline_common::control::{Lifting, ToNode};
use syncline_common::definition::import::Code;
use syncline_common::host::{Context, Service};
use syncline_common::identity::Role;
use syncline_common::pg::Wire;
use syncline_common::queue::Queue;
use syncline_common::report::{Import, LinkState};
use syncline_common::round::Course;
use syncline_common::supply::{Examination, Examined, ToAgent, ToWorker};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result, Side};
use tokio::sync::{Notify, watch};

use self::apply::{Applied, Applier, Bounds, Connection};
pub use self::cutover::rights::check_roles;
use self::gate::{Gate, Hold};
pub use self::group::prepared::check_two_phase;
use self::import::lookahead::Restart;
use self::progress::Progress;
pub use self::target::check::{Findings, check};

/// The target's side of one link.
pub struct Worker(Arc<Shared>);

/// What the parts of a worker know of each other.
struct Shared {
    context: Arc<Context>,
    queue: OnceLock<Arc<Queue>>,
    progress: watch::Sender<Progress>,
    /// A restart event that was seen between sessions, until one has stored its effect.
    restart: Mutex<Option<Restart>>,
    member: group::Member,
    gate: Gate,
    /// Says that long transactions are about to run on the target.
    heavy_work: Notify,
}

impl Shared {
    /// Whether the link ends in queue files, which its agent writes.
    fn has_no_target(&self) -> bool {
        self.context.assignment().definition.target.is_files()
    }

    /// Sends the link's agent a request. May be cancelled.
    async fn open(&self, request: ToAgent) -> Result<Stream> {
        let assignment = self.context.until(|link| link.partner.is_some()).await;
        let agent = assignment.partner.as_ref().expect("the link has an agent");
        self.context.member.endpoint().open(agent, &ToNode::Link { link: assignment.id.clone(), request }).await
    }

    async fn ask<T: DeserializeOwned>(&self, request: ToAgent) -> Result<T> {
        self.open(request).await?.incoming.receive().await
    }

    /// Runs work that depends on the agent, and gives it up as soon as the link has another.
    async fn with_agent<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let agent = self.context.until(|link| link.partner.is_some()).await.partner.clone();
        tokio::select! {
            outcome = work => outcome,
            _ = self.context.until(|link| link.partner != agent) => Err(Fault::Restart("the link has another agent".into())),
        }
    }

    /// Waits until an order after this number has been heard. May be cancelled.
    async fn until_order_after(&self, number: u64) {
        // This is watched in place of the progress, which changes with every batch.
        self.context.until(|link| link.last_order() > number).await;
        let _ = self.progress.subscribe().wait_for(|progress| progress.last_heard() > number).await;
    }

    /// Has a session apply one batch, and counts it.
    async fn batch(
        &self,
        connection: &mut Connection,
        applier: &mut Applier,
        bounds: &Bounds,
        act: impl FnOnce(&[Code], Position) -> String,
    ) -> Result<Applied> {
        let (group, position) = (applier.group(), applier.position());
        let (passage, mut bounds) =
            (self.gate.pass(|limit| position < limit.position).await, std::borrow::Cow::Borrowed(bounds));
        if let Some(until) = passage.until {
            bounds.to_mut().until = Some(bounds.until.map_or(until, |own| own.min(until)));
        }
        self.progress.send_if_modified(|progress| progress.busy.insert(group, std::time::Instant::now()).is_some());
        let outcome = applier.batch(connection, &bounds, act).await;
        if outcome.as_ref().is_ok_and(|done| done.counts.changes() >= log_writer::HEAVY_CHANGES) {
            self.heavy_work.notify_one();
        }
        // Nobody is woken for this: the caller goes on to publish the position.
        self.progress.send_if_modified(|progress| {
            progress.busy.remove(&group);
            if let Ok(done) = &outcome {
                progress.committed(done.counts);
                progress.replays += u64::from(done.replayed);
            }
            false
        });
        outcome
    }

    /// What has ended the link's work on this node.
    fn failure(&self) -> Option<Fault> {
        self.context.failed().now_or_never()
    }

    /// The link's state, if import is not going on by itself.
    fn standing(&self) -> Option<LinkState> {
        let (link, state) = (self.context.assignment(), self.progress.borrow().state);
        match link.group.as_ref().map(|member| &member.course) {
            _ if self.failure().is_some() => Some(LinkState::Failed),
            Some(Course::Running) => None,
            Some(Course::Paused) => Some(LinkState::Paused),
            Some(Course::Stopped) => Some(LinkState::Stopped),
            Some(Course::Failed { .. }) => Some(LinkState::Failed),
            None => matches!(state, LinkState::Paused | LinkState::Stopped | LinkState::Failed).then_some(state),
        }
    }

    /// Makes `wire` the link's only session on the target, for as long as the hold lasts.
    async fn evict(&self, hold: &Hold<'_>, wire: &mut Wire) -> Result<()> {
        hold.evict();
        self.progress
            .send_if_modified(|progress| (progress.state == LinkState::Importing).then(|| progress.retry()).is_some());
        self.context.lease().take(wire).await.map(drop)
    }

    /// Receives whenever the link is not stopped. May be cancelled.
    async fn receive(&self, queue: &Arc<Queue>) -> Fault {
        let stopped = |progress: &Progress| progress.state == LinkState::Stopped;
        let mut progress = self.progress.subscribe();
        loop {
            let _ = progress.wait_for(|progress| !stopped(progress)).await;
            tokio::select! {
                fault = self.context.keep_on("reception", || self.with_agent(receive::session(self, queue))) => return fault,
                _ = async { progress.wait_for(stopped).await.is_ok() } => self.context.recovered("reception"),
            }
        }
    }

    /// Whether the target shows a position. False means that the link has stopped before it.
    async fn shown(&self, position: impl Future<Output = Result<Position>>) -> Result<bool> {
        let mut progress = self.progress.subscribe();
        let ended = |progress: &Progress| matches!(progress.state, LinkState::Failed | LinkState::Stopped);
        let position = tokio::select! {
            position = position => Some(position?),
            _ = async { progress.wait_for(ended).await.is_ok() } => None,
        };
        let shows = |progress: &Progress| {
            matches!(progress.state, LinkState::Importing | LinkState::Paused)
                && position.is_some()
                && progress.applied >= position
        };
        let progress = progress
            .wait_for(|progress| shows(progress) || ended(progress))
            .await
            .expect("the worker holds the sender");
        progress.failures.first().map_or(Ok(shows(&progress)), |fault| Err(fault.without_rows()))
    }
}

impl Service for Worker {
    const SIDE: Side = Side::Target;
    type Request = ToWorker;
    type Report = Import;

    fn new(context: Arc<Context>) -> Self {
        let (queue, progress, restart, member, gate, heavy_work) = Default::default();
        Self(Arc::new(Shared { context, queue, progress, restart, member, gate, heavy_work }))
    }

    async fn work(&self) -> Fault {
        let (shared, context) = (&self.0, &self.0.context);
        if shared.has_no_target() {
            return std::future::pending().await;
        }
        let queue = match context.persist("opening the queue", || context.open_queue()).await {
            Ok(queue) => shared.queue.get_or_init(|| queue),
            Err(fault) => return fault,
        };
        let grouped = context.assignment().group.is_some();
        tokio::select! {
            never = queue.clone().keep() => never,
            never = log_writer::keep_awake(shared) => never,
            fault = import::run(shared, queue), if !grouped => fault,
            fault = group::attend(shared, queue), if grouped => fault,
            fault = shared.receive(queue) => fault,
        }
    }

    fn asker(request: &ToWorker) -> Role {
        match request {
            ToWorker::Verify { .. } | ToWorker::Recopy(_) | ToWorker::Cutover => Role::Admin,
            _ => Role::Coordinator,
        }
    }

    fn outlives_failure(request: &ToWorker) -> bool {
        matches!(request, ToWorker::Verify { .. })
    }

    async fn answer(&self, request: ToWorker, stream: &mut Stream) -> Result<()> {
        let (shared, Stream { incoming, outgoing }) = (&*self.0, &mut *stream);
        match request {
            _ if shared.has_no_target() => {
                Err(Fault::Refused("the link's target is at another site: do that there".into()))
            }
            ToWorker::Verify { .. } | ToWorker::Recopy(_) | ToWorker::Cutover
                if shared.context.assignment().definition.source.is_files() =>
            {
                Err(Fault::Refused("the link's source is at another site, and this needs both its databases".into()))
            }
            ToWorker::Verify { seed, repairs } => verify::serve(shared, seed, repairs, stream).await,
            ToWorker::Recopy(patterns) => copy::again::serve(shared, &patterns, stream).await,
            ToWorker::Cutover => cutover::serve(shared, stream).await,
            ToWorker::Await => outgoing.send(&shared.shown(incoming.receive()).await?).await,
            ToWorker::Conflicts => outgoing.send(&inspect::conflicts(shared).await?).await,
            ToWorker::Waiting { limit } => {
                let queue = shared.queue.get().ok_or_else(|| Fault::Restart("the queue is not open yet".into()))?;
                outgoing.send(&inspect::waiting(shared, queue, limit).await?).await
            }
        }
    }

    async fn converse(members: Vec<&Self>, stream: &mut Stream) -> Result<!> {
        group::converse(members.iter().map(|member| member.0.clone()).collect(), stream).await
    }

    fn report(&self) -> Import {
        let (queue, applied) = (self.0.queue.get(), self.0.progress.borrow().applied);
        let extent = queue.map(|queue| queue.extent()).unwrap_or_default();
        let drained =
            queue.zip(applied).is_some_and(|(queue, at)| extent.covers(at) && queue.first_commit_after(at).is_none());
        let (report, link) = (self.0.progress.borrow().report(extent, drained), self.0.context.assignment());
        // With no import of its own, a link's orders are in force as soon as its node has them.
        match (self.0.has_no_target(), &link.group) {
            (true, _) => Import {
                obeyed: link.last_order(),
                state: if link.running { LinkState::Importing } else { LinkState::Stopped },
                ..report
            },
            (_, Some(_)) => Import { obeyed: link.last_order(), ..report },
            _ => report,
        }
    }

    async fn examine(Examination { id, definition, offer }: Examination, routines: Option<&Path>) -> Result<Examined> {
        if definition.target.is_files() {
            return Ok(Examined::default());
        }
        let mut client = definition.server(Side::Target)?.client().await?;
        Ok(Examined {
            unmet: check(&mut client, offer.as_ref(), definition.copy, &id, routines).await?.unmet,
            offer: None,
        })
    }

    async fn undo(context: &Context, _: Lifting) -> Result<()> {
        if context.assignment().definition.target.is_files() { Ok(()) } else { copy::abandon(context).await }
    }
}
