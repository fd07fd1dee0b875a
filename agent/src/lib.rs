//! The agent: it reads a source's log into the extraction queue, and serves that and snapshots to a worker.

mod extract;
mod files;
mod mapping;
mod round;
mod send;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use syncline_common::control::Lifting;
use syncline_common::host::{Context, Service};
use syncline_common::identity::Role;
use syncline_common::packing::Packing;
use syncline_common::queue::Queue;
use syncline_common::report::{Extraction, Gear};
use syncline_common::supply::{Ack, Examination, Examined, ToAgent};
use syncline_common::task::on_own_thread;
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result, Side, lock};
use tokio::sync::{Notify, watch};

pub use self::extract::decode::{Decoder, Dialect};
use self::files::{export, load};
pub use self::source::check::{Findings, check};
use self::source::copier::Copier;
pub use self::source::dump::programs_for;
use self::source::fork::{self, Fork};
use self::source::slot::{self, Reading};
use self::source::watcher::Watcher;
use self::source::{dump, fence, pin, setup, snapshot, survey};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The source's side of one link.
pub struct Agent(Arc<Shared>);

/// What the parts of an agent know of each other.
struct Shared {
    context: Arc<Context>,
    queue: OnceLock<Arc<Queue>>,
    /// There is one while this agent holds the link's lease.
    watcher: watch::Sender<Option<Arc<Watcher>>>,
    /// Whether the slot has been found sound, and the queue follows on from it.
    extracting: watch::Sender<bool>,
    slot_made: Notify,
    /// Held while a queue file is exported or loaded.
    carrying: tokio::sync::Mutex<()>,
    /// Held during a cutover.
    fencing: tokio::sync::Mutex<()>,
    may_be_fenced: AtomicBool,
    /// A snapshot that waits for the group's next round.
    opening: Mutex<Option<pin::Opening>>,
    reading: Mutex<Option<Reading>>,
    /// Set while the source is on a timeline that no worker has been taken over to.
    fork: Mutex<Option<Fork>>,
    /// The worker's last word, and whether its queue is on another disk.
    ack: watch::Sender<(Ack, bool)>,
    /// The furthest position that somebody waits for.
    marked: watch::Sender<Position>,
    gear: Mutex<Gear>,
    /// What suits the path to the worker.
    packing: Mutex<Packing>,
    /// How often tables have been bound to rules.
    bound: Arc<AtomicU64>,
    /// Types that the stream has shown, which the catalog may no longer.
    types_met: Mutex<BTreeSet<u32>>,
    notes: Mutex<BTreeMap<&'static str, Vec<String>>>,
}

impl Shared {
    /// Whether queue files stand in for the source.
    fn loads(&self) -> bool {
        self.context.assignment().definition.source.is_files()
    }

    /// Replaces what `status` says on a topic, and logs what is new.
    fn note(&self, topic: &'static str, notes: Vec<String>) {
        let mut all = lock(&self.notes);
        let known = all.entry(topic).or_default();
        notes.iter().filter(|note| !known.contains(note)).for_each(|note| tracing::info!("{note}"));
        *known = notes;
    }

    /// Waits until this agent holds the lease. May be cancelled.
    async fn watcher(&self) -> Arc<Watcher> {
        let mut changes = self.watcher.subscribe();
        let found = changes.wait_for(Option::is_some).await.ok().and_then(|watcher| watcher.clone());
        found.expect("the sender lives as long as the agent")
    }

    /// Waits until extraction has begun. May be cancelled.
    async fn queue(&self) -> Arc<Queue> {
        let _ = self.extracting.subscribe().wait_for(|extracting| *extracting).await;
        self.queue.get().expect("extraction needs the queue").clone()
    }

    /// One connection to the source, from taking the lease until something fails.
    async fn session(self: &Arc<Self>, queue: &Arc<Queue>) -> Result<!> {
        let (loss, mut client) = (queue.next_loss(), self.context.server()?.client().await?);
        if !self.context.lease().take(&mut client).await? && self.context.assignment().source_must_know() {
            return Err(Fault::OtherDatabase(Side::Source));
        }
        if self.context.assignment().definition.target.is_files() {
            export::resume(self, &mut client, queue).await?;
        }
        let watcher = Arc::new(Watcher::new(self.context.clone(), client.clone()).await?);
        self.watcher.send_replace(Some(watcher.clone()));
        let extract = async {
            while !slot::resume(self, &mut client, queue).await? {
                self.context.recovered("extraction");
                if self.context.assignment().established {
                    snapshot::start_afresh(self).await?;
                }
                let _ = tokio::time::timeout(POLL_INTERVAL, self.slot_made.notified()).await;
            }
            *lock(&self.fork) = fork::find(&mut client, &self.context).await?;
            // A changed definition takes effect from here, before anything more is read.
            watcher.bind(self, &mut client).await?;
            self.extracting.send_replace(true);
            let (shared, queue) = (self.clone(), queue.clone());
            on_own_thread("extract", move || extract::run(shared, queue)).await
        };
        let outcome = tokio::select! {
            outcome = extract => outcome,
            outcome = self.poll(&watcher) => outcome,
            fault = loss => Err(fault),
        };
        self.watcher.send_replace(None);
        outcome
    }

    async fn poll(&self, watcher: &Watcher) -> Result<!> {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let reading = Reading::take(&mut watcher.client(), &self.context.assignment()).await?;
            self.note("waiting", reading.awaited.clone());
            *lock(&self.reading) = Some(reading);
            if *self.extracting.borrow() {
                match watcher.look(self).await.and(fence::tidy(self, &mut watcher.client()).await) {
                    // Somebody's lock is no reason to stop reading the log.
                    Err(fault @ (Fault::Database { .. } | Fault::Restart(_))) if fault.passes() => {}
                    Err(fault @ Fault::Database { .. }) => self.note("poll", vec![fault.to_string()]),
                    outcome => outcome.map(|()| self.note("poll", Vec::new()))?,
                }
            }
        }
    }

    fn lag_seconds(&self, reading: &Reading, queue: &Arc<Queue>) -> Option<f64> {
        let applied = self.ack.borrow().0.applied;
        let (start, _) = queue.extent().span?;
        let from = if applied == Position::default() { reading.slot.as_ref()?.confirmed? } else { applied };
        let waiting = queue.first_commit_after(from.max(start));
        Some(waiting.map_or(0.0, |committed| (reading.clock_unix_micros() - committed).max(0) as f64 / 1e6))
    }
}

impl Service for Agent {
    const SIDE: Side = Side::Source;
    type Request = ToAgent;
    type Report = Extraction;

    fn new(context: Arc<Context>) -> Self {
        let (queue, watcher, extracting, slot_made, carrying, reading, ack, marked, gear, bound, types_met, notes) =
            Default::default();
        Self(Arc::new(Shared {
            context,
            queue,
            watcher,
            extracting,
            slot_made,
            carrying,
            reading,
            fork: Mutex::default(),
            fencing: Default::default(),
            may_be_fenced: true.into(),
            opening: Mutex::default(),
            packing: Mutex::default(),
            ack,
            marked,
            gear,
            bound,
            types_met,
            notes,
        }))
    }

    async fn work(&self) -> Fault {
        let shared = &self.0;
        let queue = match shared.context.persist("opening the queue", || shared.context.open_queue()).await {
            Ok(queue) => shared.queue.get_or_init(|| queue),
            Err(fault) => return fault,
        };
        tokio::select! {
            never = queue.clone().keep() => never,
            fault = load::work(shared), if shared.loads() => fault,
            fault = shared.context.keep_on("extraction", || shared.session(queue)), if !shared.loads() => fault,
        }
    }

    fn asker(request: &ToAgent) -> Role {
        match request {
            ToAgent::Mark | ToAgent::Raise { .. } => Role::Coordinator,
            ToAgent::Export { .. } | ToAgent::Load(_) | ToAgent::Fence { .. } => Role::Admin,
            _ => Role::Worker,
        }
    }

    async fn answer(&self, request: ToAgent, stream: &mut Stream) -> Result<()> {
        let (shared, context) = (&*self.0, &*self.0.context);
        match request {
            _ if shared.loads() => load::answer(shared, request, stream).await,
            ToAgent::Export { after, copy } if context.assignment().definition.target.is_files() => {
                export::run(shared, after, copy, stream).await
            }
            ToAgent::Export { .. } => {
                Err(Fault::Refused("the link has a target: only one with target = \"files\" exports".into()))
            }
            ToAgent::Load(_) => {
                Err(Fault::Refused("the link has a source: only one with source = \"files\" loads".into()))
            }
            ToAgent::Describe(_) => {
                let (mut client, link) = (shared.watcher().await.client(), context.assignment());
                let findings = check(&mut client, &link.definition, &link.id, link.group.is_some()).await?;
                stream.outgoing.send(&findings.into_offer()?).await
            }
            ToAgent::Schema(_) => {
                stream.outgoing.send(&dump::schema(&mut shared.watcher().await.client(), context).await?).await
            }
            ToAgent::Snapshot(_) => snapshot::serve(shared, stream).await,
            ToAgent::Copy { snapshot, position } => {
                let mut copier = Copier::new(context, &snapshot, position).await?;
                loop {
                    copier.start(stream.incoming.receive().await?).await?;
                    copier.send(&mut stream.outgoing).await?;
                }
            }
            ToAgent::Compare { snapshot, position } => {
                let mut copier = Copier::new(context, &snapshot, position).await?;
                loop {
                    copier.ask(stream.incoming.receive().await?).await?;
                    copier.send(&mut stream.outgoing).await?;
                }
            }
            ToAgent::Pin { in_round } => pin::serve(shared, in_round, stream).await,
            ToAgent::Survey => {
                stream.outgoing.send(&survey::take(&mut context.server()?.client().await?, context).await?).await
            }
            ToAgent::Fence { limit } => fence::serve(shared, limit, stream).await,
            ToAgent::Follow { after, disk } => send::follow(shared, after, &disk, stream).await,
            ToAgent::Raise { code, command } => {
                shared.queue().await;
                shared.watcher().await.raise_once(code, command).await?;
                stream.outgoing.send(&()).await
            }
            ToAgent::Mark => {
                shared.queue().await;
                let position = shared.watcher().await.mark(shared).await?;
                stream.outgoing.send(&position).await?;
                std::future::pending().await
            }
        }
    }

    async fn converse(members: Vec<&Self>, stream: &mut Stream) -> Result<!> {
        round::converse(&members[0].0, stream).await
    }

    fn report(&self) -> Extraction {
        let (shared, queue, reading) = (&self.0, self.0.queue.get(), lock(&self.0.reading).clone());
        let extracted_position = queue.and_then(|queue| queue.extent().through());
        Extraction {
            gear: *lock(&shared.gear),
            source_position: reading.as_ref().map(|reading| reading.flushed).max(extracted_position),
            extracted_position,
            oldest_position: queue.and_then(|queue| queue.extent().span).map(|(start, _)| start),
            slot_position: reading.as_ref().and_then(|reading| reading.slot.as_ref()?.confirmed),
            retained_bytes: reading.as_ref().and_then(Reading::retained_bytes),
            queue_bytes: queue.map_or(0, |queue| queue.extent().bytes),
            in_doubt: reading.as_ref().map(|reading| reading.in_doubt.clone()).unwrap_or_default(),
            lag_seconds: reading.zip(queue).and_then(|(reading, queue)| shared.lag_seconds(&reading, queue)),
            notes: lock(&shared.notes)
                .values()
                .flatten()
                .cloned()
                .chain(queue.iter().flat_map(|queue| queue.extent().notes("extraction")))
                .collect(),
        }
    }

    async fn examine(Examination { id, definition, .. }: Examination, _: Option<&Path>) -> Result<Examined> {
        if definition.source.is_files() {
            return Ok(Examined::default());
        }
        let found = check(&mut definition.server(Side::Source)?.client().await?, &definition, &id, false).await?;
        Ok(Examined { unmet: found.unmet, offer: Some(found.offer) })
    }

    async fn undo(context: &Context, lifting: Lifting) -> Result<()> {
        if context.assignment().definition.source.is_files() { Ok(()) } else { setup::undo(context, lifting).await }
    }
}
