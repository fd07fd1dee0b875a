//! An agent's or a worker's node: it runs the links that the leader has placed on it, and answers for them.
//!
//! It keeps to its last view when there is no leader, also across a restart. A view that has gone stale does no
//! harm, because the databases check its epochs.

mod context;
mod measure;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

pub use self::context::Context;
pub use self::measure::Measurable;
use crate::codec::Malformed;
use crate::control::{Assignment, Lifting, ToNode, View};
use crate::definition::{Definitions, Label, Link};
use crate::fault::Recovery;
use crate::identity::{Identity, Role};
use crate::member::Member;
use crate::monitor::Enrolment;
use crate::report::Reported;
use crate::supply::{Examination, Examined};
use crate::transport::{Handler, Stream};
use crate::{Fault, Result, Side, blocking, folder, lock};

/// A queue is kept this long after its link has moved away, in case the link needs to come back for it.
const KEEP_MOVED_QUEUE: Duration = Duration::from_secs(24 * 3600);
/// How long a request waits for the view that places its link here.
const VIEW_PATIENCE: Duration = Duration::from_secs(2);

/// One side of one link.
pub trait Service: Send + Sync + Sized + 'static {
    const SIDE: Side;
    type Request: DeserializeOwned + Send;
    type Report: Measurable + Serialize + Send + Sync;

    fn new(context: Arc<Context>) -> Self;
    /// Works until it cannot go on. May be cancelled.
    fn work(&self) -> impl Future<Output = Fault> + Send;
    /// Who may make a request. Of agents and workers, only the link's partner may.
    fn asker(request: &Self::Request) -> Role;

    /// Whether a request is answered also once the work has failed.
    fn outlives_failure(_request: &Self::Request) -> bool {
        false
    }
    /// May be cancelled.
    fn answer(&self, request: Self::Request, stream: &mut Stream) -> impl Future<Output = Result<()>> + Send;
    /// Serves the manager of a group that these links are members of, also once they have failed. May be cancelled.
    fn converse(members: Vec<&Self>, stream: &mut Stream) -> impl Future<Output = Result<!>> + Send;

    fn report(&self) -> Self::Report;
    /// Checks a definition against this side's database, and changes nothing.
    fn examine(examination: Examination, routines: Option<&Path>) -> impl Future<Output = Result<Examined>> + Send;

    /// Removes all that the link made in this side's database, except copied tables.
    fn undo(context: &Context, lifting: Lifting) -> impl Future<Output = Result<()>> + Send;
}

/// How `syncline run` differs from a node of a cluster.
#[derive(Clone)]
pub struct Local {
    /// The definitions as given, with their passwords. Links that they lack stay idle, unless they lead back.
    pub definitions: Definitions,
    /// Told of each link that is refused.
    pub refusals: mpsc::UnboundedSender<(Label, Fault)>,
}

impl Local {
    fn serves(&self, link: &Assignment) -> bool {
        self.definitions.links.contains_key(&link.name)
            || (link.reversal.is_some() && !self.definitions.links.is_empty())
    }

    /// Gives each of a link's databases the password that it was given with, on whichever side.
    fn supply(&self, link: &mut Link) {
        for database in [&mut link.source, &mut link.target] {
            let mut given = self.definitions.links.values().flat_map(|link| [&link.source, &link.target]);
            database.password = given
                .find(|given| *given == database && given.password.is_some())
                .and_then(|given| given.password.clone());
        }
    }
}

struct Running<S> {
    context: Arc<Context>,
    service: S,

    ended: CancellationToken,
}

struct Placed<S> {
    running: Arc<Running<S>>,
    task: AbortOnDropHandle<()>,
}

pub struct Host<S> {
    member: Arc<Member>,
    folder: PathBuf,
    routines: Option<PathBuf>,
    local: Option<Local>,
    view: tokio::sync::Mutex<View>,
    links: Mutex<BTreeMap<String, Placed<S>>>,
    version: watch::Sender<u64>,
    stored_version: Mutex<u64>,
    /// When a leader last called.
    called: Mutex<Option<Instant>>,
}

impl<S: Service> Host<S> {
    /// Serves until the cluster turns this node away. May be cancelled.
    pub async fn run(
        member: Arc<Member>,
        folder: &Path,
        routines: Option<PathBuf>,
        advertise: String,
        local: Option<Local>,
    ) -> Fault {
        let (view, links, version, stored_version, called) = Default::default();
        let host = Arc::new(Self {
            member: member.clone(),
            folder: folder.into(),
            routines,
            local,
            view,
            links,
            version,
            stored_version,
            called,
        });
        match host.view_file().map_or(Ok(None), |file| folder::load(&file)) {
            Ok(Some(view)) => host.follow(&mut *host.view.lock().await, view).await,
            Ok(None) => {}
            Err(fault) => return fault,
        }
        let _server = AbortOnDropHandle::new(tokio::spawn(member.endpoint().clone().serve(host.clone())));
        let _monitored = Enrolment::of(host.clone());
        let tidy = async {
            loop {
                tokio::time::sleep(KEEP_MOVED_QUEUE / 24).await;
                host.tidy(&*host.view.lock().await).await;
            }
        };
        tokio::select! {
            fault = member.attend(advertise) => fault,
            never = tidy => never,
        }
    }

    /// `run` has its coordinator at hand, and may have been given new definitions, so it stores no view.
    fn view_file(&self) -> Option<PathBuf> {
        self.local.is_none().then(|| self.folder.join("view.json"))
    }

    async fn sync(&self, view: View) {
        let mut current = self.view.lock().await;
        if view.version > current.version {
            // The view is in force before it is stored, so that a full disk cannot keep a link from being stopped.
            self.follow(&mut current, view).await;
            self.tidy(&current).await;
        }
    }

    /// Stores the view in force, unless that has been done.
    async fn store(&self) -> Result<()> {
        let view = self.view.lock().await;
        if view.version > *lock(&self.stored_version) {
            self.member.learn(view.coordinators.clone()).await?;
            if let (Some(file), view) = (self.view_file(), view.clone()) {
                blocking(move || folder::store(&file, &view)).await?;
            }
            *lock(&self.stored_version) = view.version;
        }
        Ok(())
    }

    async fn follow(&self, current: &mut View, view: View) {
        self.member.endpoint().revoke(&view.revoked);
        let wanted: BTreeMap<&str, &Assignment> = view.links.iter().map(|link| (link.id.as_str(), link)).collect();
        let outdated = |id: &String, placed: &mut Placed<S>| {
            let (old, failed) =
                (placed.running.context.assignment(), placed.running.context.failure.borrow().is_some());
            wanted.get(id.as_str()).is_none_or(|new| {
                (new.epoch, new.retiring, &new.definition) != (old.epoch, old.retiring, &old.definition)
                    || new.group.as_ref().map(|group| &group.id) != old.group.as_ref().map(|group| &group.id)
                    || (failed && (new.last_order(), &new.partner) != (old.last_order(), &old.partner))
            })
        };
        let ending: Vec<_> = lock(&self.links).extract_if(.., outdated).collect();
        ending.iter().for_each(|(_, placed)| placed.running.ended.cancel());
        for (_, placed) in ending {
            let _ = placed.task.await;
        }
        let mut links = lock(&self.links);
        for assignment in &view.links {
            let mut assignment = assignment.clone();
            self.local.iter().for_each(|local| local.supply(&mut assignment.definition));
            let idle = self.local.as_ref().is_some_and(|local| !local.serves(&assignment));
            match links.get(&assignment.id) {
                Some(placed) => drop(placed.running.context.assignment.send_replace(Arc::new(assignment))),
                None => drop(links.insert(assignment.id.clone(), self.start(assignment, idle))),
            }
        }
        self.version.send_replace(view.version);
        *current = view;
    }

    fn start(&self, assignment: Assignment, idle: bool) -> Placed<S> {
        let (name, idle) = (assignment.name.clone(), idle || assignment.retiring);
        let context = Arc::new(Context {
            member: self.member.clone(),
            side: S::SIDE,
            folder: self.folder.join("queues").join(&assignment.id),
            assignment: watch::Sender::new(Arc::new(assignment)),
            routines: self.routines.clone(),
            troubles: Mutex::default(),
            queue: Mutex::default(),
            failure: watch::Sender::default(),
        });

        let running = Arc::new(Running { service: S::new(context.clone()), context, ended: CancellationToken::new() });
        let refusals = self.local.as_ref().map(|local| local.refusals.clone());
        let (link, span) = (running.clone(), tracing::info_span!("link", %name, side = %S::SIDE));
        let work = async move {
            if idle {
                return;
            }
            let Some(fault) = link.ended.run_until_cancelled(link.service.work()).await else { return };
            link.context.failure.send_replace(Some(fault.clone()));
            match refusals.filter(|_| fault.recovery() == Recovery::Refuse) {
                Some(refusals) => drop(refusals.send((name, fault))),
                None => {
                    tracing::error!(%fault, remedy = link.context.assignment().remedy(&fault), "the link has stopped")
                }
            }
        };
        Placed { running, task: AbortOnDropHandle::new(tokio::spawn(work.instrument(span))) }
    }

    /// Removes the queues of links that are gone, or long since elsewhere.
    async fn tidy(&self, view: &View) {
        let (queues, view) = (self.folder.join("queues"), view.clone());
        let tidy = move || {
            for entry in std::fs::read_dir(queues).into_iter().flatten().flatten().filter(|_| view.version > 0) {
                let id = entry.file_name().to_string_lossy().into_owned();
                // The time counts from when this node learnt of the move.
                let (moved, here) = (entry.path().join("moved"), view.links.iter().any(|link| link.id == id));
                let _ = if here { std::fs::remove_file(&moved) } else { std::fs::File::create_new(&moved).map(drop) };
                let age = || moved.metadata().ok()?.modified().ok()?.elapsed().ok();
                if !here && (!view.elsewhere.contains(&id) || age().is_some_and(|age| age >= KEEP_MOVED_QUEUE)) {
                    let removed = std::fs::remove_dir_all(entry.path());
                    removed.unwrap_or_else(|error| tracing::warn!(%error, queue = id, "could not remove a queue"));
                }
            }
        };
        blocking(tidy).await;
    }

    /// The link, once the view shows that `allowed` holds for it.
    async fn find(&self, link: &str, allowed: impl Fn(&Assignment) -> bool) -> Result<Arc<Running<S>>> {
        let mut versions = self.version.subscribe();
        loop {
            let found = lock(&self.links).get(link).map(|placed| placed.running.clone());
            if let Some(running) = found.filter(|running| allowed(&running.context.assignment())) {
                return Ok(running);
            } else if tokio::time::timeout(VIEW_PATIENCE, versions.changed()).await.is_err() {
                let cause = "it does not serve that link for this caller".into();
                return Err(Fault::Peer { peer: self.member.name().to_string(), cause });
            }
        }
    }

    async fn converse(&self, links: &[String], stream: &mut Stream) -> Result<()> {
        let mut members = Vec::new();
        for link in links {
            members.push(self.find(link, |link| link.group.is_some() && !link.retiring).await?);
        }
        let group = members.first().and_then(|first| first.context.assignment().group.clone());
        let group = group.ok_or(Malformed("a conversation names no member"))?.group;
        let ended = futures_util::future::select_all(members.iter().map(|one| Box::pin(one.ended.cancelled())));
        let talk = S::converse(members.iter().map(|one| &one.service).collect(), stream);
        tokio::select! {
            _ = ended => Err(placed_anew()),
            Err(fault) = talk.instrument(tracing::info_span!("group", name = %group)) => Err(fault),
        }
    }

    fn reports(&self) -> BTreeMap<String, Reported<S::Report>> {
        let links: Vec<_> = lock(&self.links).iter().map(|(id, placed)| (id.clone(), placed.running.clone())).collect();
        let report = |running: &Running<S>| {
            let failure = running.context.failure.borrow().clone();
            Reported {
                failed: failure.is_some(),
                fault: failure.or(running.context.trouble()),
                detail: running.service.report(),
            }
        };
        links.into_iter().map(|(id, running)| (id, report(&running))).collect()
    }
}

fn placed_anew() -> Fault {
    Fault::Restart("the link is being placed anew".into())
}

impl<S: Service> Running<S> {
    async fn answer(&self, request: S::Request, stream: &mut Stream) -> Result<()> {
        let (for_partner, outlives_failure) = (S::asker(&request) == Role::Worker, S::outlives_failure(&request));
        let span = tracing::info_span!("link", name = %self.context.assignment().name, side = %S::SIDE);
        tokio::select! {
            biased;
            () = self.ended.cancelled() => Err(placed_anew()),
            fault = self.context.failed(), if !outlives_failure => Err(match for_partner {
                false => fault,
                // The partner carries on with what it has, and keeps trying.
                true => Fault::Peer { peer: self.context.member.name().to_string(), cause: fault.to_string() },
            }),
            outcome = self.service.answer(request, stream).instrument(span) => outcome,
        }
    }
}

impl<S: Service> Handler for Host<S> {
    type Request = ToNode<S::Request>;

    async fn handle(&self, caller: &Identity, request: Self::Request, stream: &mut Stream) -> Result<()> {
        let leads = caller.role == Role::Coordinator && caller.name.is_some();
        match request {
            ToNode::Link { link, request } if caller.role == S::asker(&request) && caller.name.is_some() => {
                let is_partner =
                    |link: &Assignment| link.partner.as_ref().is_some_and(|partner| partner.id == caller.id);
                self.find(&link, |link| !link.retiring && (caller.role != Role::Worker || is_partner(link)))
                    .await?
                    .answer(request, stream)
                    .await
            }
            ToNode::Sync(view) if leads => {
                *lock(&self.called) = Some(Instant::now());
                if let Some(view) = view {
                    self.sync(view).await;
                }
                self.store().await.unwrap_or_else(|fault| tracing::warn!(%fault, "could not store the view"));
                let version = *self.version.borrow();
                stream.outgoing.send(&version).await
            }
            ToNode::Converse { links } if leads => self.converse(&links, stream).await,
            ToNode::Examine(mut examination) if leads => {
                self.local.iter().for_each(|local| local.supply(&mut examination.definition));
                stream.outgoing.send(&S::examine(*examination, self.routines.as_deref()).await?).await
            }
            ToNode::Report if leads => stream.outgoing.send(&self.reports()).await,
            ToNode::Undo { link, fence } if leads => {
                S::undo(&self.find(&link, |link| link.retiring).await?.context, fence).await?;
                stream.outgoing.send(&()).await
            }
            _ => Err(Fault::Refused(format!("a certificate for the role {} does not allow that", caller.role))),
        }
    }
}
