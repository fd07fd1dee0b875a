//! A whole cluster in one process: a coordinator, an agent and a worker, speaking QUIC on loopback.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use syncline_agent::Agent;
use syncline_common::definition::{Definitions, Label};
use syncline_common::host::{Host, Local, Service};
use syncline_common::identity::{Role, USUAL_NODE_LIFETIME};
use syncline_common::member::{Member, NODE_FILE, Stored};
use syncline_common::{Fault, Result, folder};
use syncline_coordinator::{Coordinator, StoredLink};
use syncline_worker::Worker;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

const NAME: &str = "local";
const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);

pub struct LocalCluster {
    pub coordinator: Arc<Coordinator>,
    /// The links that the folder held at the start.
    pub stored: BTreeMap<Label, StoredLink>,
    folder: PathBuf,
    members: Vec<Arc<Member>>,
    roles: JoinSet<Fault>,
    _lock: folder::Lock,
}

fn is_local(stored: &Stored) -> bool {
    stored
        .credentials
        .certified()
        .is_ok_and(|one| (one.identity.role, one.identity.name.as_deref()) == (Role::Coordinator, Some(NAME)))
}

impl LocalCluster {
    pub fn made(folder: &Path) -> Result<bool> {
        Ok(folder::load(&folder.join(NODE_FILE))?.is_some_and(|stored| is_local(&stored)))
    }

    /// Starts the coordinator, which answers nobody yet.
    pub async fn open(folder: &Path) -> Result<Self> {
        let (_lock, file) = (folder::Lock::take(folder)?, folder.join(NODE_FILE));
        let found = || {
            syncline_coordinator::found(
                folder,
                NAME.parse().expect("it is a name"),
                ANY_PORT.to_string(),
                USUAL_NODE_LIFETIME,
            )
        };
        let stored = folder::load(&file)?.map_or_else(found, Ok)?;
        if !is_local(&stored) {
            return Err(Fault::Refused(format!(
                "{} belongs to a node of a cluster: give another --data-dir",
                folder.display()
            )));
        }
        // The same port as before lets a command that is already trying get through.
        let before = stored.credentials.coordinators.first().and_then(|address| address.parse().ok());
        let listen = |address| Member::new(stored.clone(), Some(file.clone()), Some(address));
        let member = listen(before.unwrap_or(ANY_PORT)).or_else(|_| listen(ANY_PORT))?;
        let coordinator = Coordinator::start(member.clone(), folder, member.endpoint().address().to_string()).await?;
        let stored = coordinator.lead_alone().await?;
        Ok(Self { coordinator, stored, folder: folder.into(), members: vec![member], roles: JoinSet::new(), _lock })
    }

    /// Starts all three roles. Only the links in `definitions` do any work. Returns those that get refused.
    pub async fn serve(
        &mut self,
        definitions: Definitions,
        routines: Option<PathBuf>,
    ) -> Result<mpsc::UnboundedReceiver<(Label, Fault)>> {
        let (refusals, refused) = mpsc::unbounded_channel();
        let local = Local { definitions, refusals };
        self.host::<Agent>(Role::Agent, None, local.clone()).await?;
        self.host::<Worker>(Role::Worker, routines, local).await?;
        self.roles.spawn(self.coordinator.clone().run());
        Ok(refused)
    }

    async fn host<S: Service>(&mut self, role: Role, routines: Option<PathBuf>, local: Local) -> Result<()> {
        let member = Member::new(self.coordinator.local_credentials(role)?, None, Some(ANY_PORT))?;
        self.coordinator.admit(&member).await?;
        let (folder, address) = (self.folder.join(role.word()), member.endpoint().address().to_string());
        self.members.push(member.clone());
        self.roles.spawn(async move { Host::<S>::run(member, &folder, routines, address, Some(local)).await });
        Ok(())
    }

    /// Completes if a role fails. May be cancelled.
    pub async fn failure(&mut self) -> Fault {
        match self.roles.join_next().await {
            Some(Ok(fault)) => fault,
            _ => Fault::Refused("a role has panicked, which is a bug".into()),
        }
    }

    pub async fn close(mut self) {
        self.roles.shutdown().await;
        futures_util::future::join_all(self.members.iter().map(|member| member.endpoint().close())).await;
    }
}
