//! The worker: it receives a link's changes into the import queue, and imports them into the target.

mod apply;
mod copy;
mod import;
mod progress;
mod receive;
mod target;

use std::sync::{Arc, OnceLock};

use serde::de::DeserializeOwned;
use syncline_common::control::ToNode;
use syncline_common::host::{Context, Service};
use syncline_common::queue::Queue;
use syncline_common::report::{Import, LinkState};
use syncline_common::supply::{ToAgent, ToWorker};
use syncline_common::task::on_own_thread;
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result, Side};
use tokio::sync::watch;

use self::progress::Progress;
pub use self::target::check::{Findings, check};

/// The target's side of one link.
pub struct Worker(Arc<Shared>);

/// What the parts of a worker know of each other.
struct Shared {
    context: Arc<Context>,
    queue: OnceLock<Arc<Queue>>,
    progress: watch::Sender<Progress>,
}

impl Shared {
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

    async fn run(self: &Arc<Self>, queue: &Arc<Queue>) -> Fault {
        let import = || {
            let (shared, queue) = (self.clone(), queue.clone());
            on_own_thread("import", move || import::session(shared, queue))
        };
        tokio::select! {
            fault = self.context.keep_on("import", import) => fault,
            fault = self.context.keep_on("reception", || self.with_agent(receive::session(self, queue))) => fault,
        }
    }
}

impl Service for Worker {
    const SIDE: Side = Side::Target;
    type Request = ToWorker;
    type Report = Import;

    fn new(context: Arc<Context>) -> Self {
        Self(Arc::new(Shared { context, queue: OnceLock::new(), progress: Default::default() }))
    }

    async fn work(&self) -> Fault {
        let (shared, context) = (&self.0, &self.0.context);
        let queue = match context.persist("opening the queue", || context.open_queue()).await {
            Ok(queue) => shared.queue.get_or_init(|| queue),
            Err(fault) => return fault,
        };
        let run_when_wanted = async {
            loop {
                if !context.assignment().running {
                    shared.progress.send_modify(|progress| progress.state = LinkState::Stopped);
                    ["import", "reception"].into_iter().for_each(|activity| context.recovered(activity));
                    context.until(|link| link.running).await;
                    shared.progress.send_modify(|progress| progress.state = LinkState::Starting);
                }
                tokio::select! {
                    fault = shared.run(queue) => return fault,
                    _ = context.until(|link| !link.running) => {}
                }
            }
        };
        tokio::select! {
            fault = queue.clone().keep() => fault,
            fault = run_when_wanted => fault,
        }
    }

    fn is_leaders(_: &ToWorker) -> bool {
        true
    }

    async fn answer(&self, request: ToWorker, stream: &mut Stream) -> Result<()> {
        let ToWorker::Await = request;
        let position: Position = stream.incoming.receive().await?;
        let shown = |progress: &Progress| progress.state == LinkState::Importing && progress.applied >= Some(position);
        let _ = self.0.progress.subscribe().wait_for(shown).await;
        stream.outgoing.send(&()).await
    }

    fn report(&self) -> Import {
        self.0.progress.borrow().report(self.0.queue.get().map(|queue| queue.extent()).unwrap_or_default())
    }

    async fn undo(context: &Context) -> Result<()> {
        copy::abandon(context).await
    }
}
