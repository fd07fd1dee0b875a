//! The coordinator: it keeps the cluster's state in Raft and, while it leads, directs the nodes and answers commands.
//! It is never in a link's data path, but a synchronous group commits only at its word.

mod cluster;
mod commands;
mod examine;
mod lag;
mod local;
mod measure;
mod orders;
mod placement;
mod raft;
mod requests;
mod status;
mod steer;
mod sync;
mod voters;
mod waiting;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use syncline_common::definition::Label;
use syncline_common::identity::{self, Authority, Credentials, Identity, MemberId, Role};
use syncline_common::member::{CONTROL_FILE, Member, NODE_FILE, Stored};
use syncline_common::monitor::Enrolment;
use syncline_common::{Fault, Result, blocking, folder};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::cluster::{Cluster, Operation, Proposal};
pub use self::local::StoredLink;
use self::raft::{Raft, Store, not_leader};
use self::steer::Hearing;

/// A leader that no quorum answers for this long is taken to have been deposed.
const QUORUM_PATIENCE: Duration = Duration::from_secs(3);

/// Makes a new cluster in `folder`, with one coordinator. Blocks.
pub fn found(folder: &Path, name: Label, address: String, certificate_lifetime: Duration) -> Result<Stored> {
    let (authority, id) = (Authority::new(certificate_lifetime)?, rand::random());
    let identity = Identity { id, role: Role::Coordinator, name: Some(name.clone()) };
    let credentials = authority.credentials(&identity, None, vec![address.clone()])?;
    let public_key = identity::public_key(&credentials.key)?;
    let founder = cluster::Member { id, role: Role::Coordinator, address: Some(address), public_key, draining: false };
    raft::found(&Store::create(folder)?, Cluster::found(rand::random(), name, founder), id)?;
    // This comes last, since it is what makes the folder a coordinator's.
    let stored = Stored { credentials, authority: Some(authority) };
    folder::store(&folder.join(NODE_FILE), &stored)?;
    Ok(stored)
}

/// Readies `folder` for a coordinator that is about to join. Blocks.
pub fn prepare(folder: &Path) -> Result<()> {
    Store::create(folder).map(drop)
}

/// Makes the stopped coordinator in `folder` the cluster's only one, and revokes the others. Blocks.
pub fn recover(folder: &Path, survivor: MemberId) -> Result<()> {
    raft::recover(&Store::open(folder)?, survivor)
}

pub struct Coordinator {
    member: Arc<Member>,
    authority: Authority,
    folder: PathBuf,
    address: String,
    raft: Raft,
    network: raft::network::Network,
    cluster: watch::Receiver<Arc<Cluster>>,
    hearing: Mutex<Hearing>,
    desks: sync::Desks,
    /// By link id.
    trails: Mutex<BTreeMap<String, lag::Trail>>,
}

impl Coordinator {
    /// `address` is where others reach it.
    pub async fn start(member: Arc<Member>, folder: &Path, address: String) -> Result<Arc<Self>> {
        let damaged =
            || Fault::StateDamaged { path: folder.join(NODE_FILE), cause: "it lacks the cluster's authority".into() };
        let (authority, folder) = (member.authority().ok_or_else(damaged)?, folder.to_path_buf());
        let store = blocking({
            let folder = folder.clone();
            move || Store::open(&folder)
        });
        let (raft, cluster, network) = raft::start(store.await?, &member, address.clone()).await?;
        let (hearing, desks, trails) = Default::default();
        Ok(Arc::new(Self { member, authority, folder, address, raft, network, cluster, hearing, desks, trails }))
    }

    /// Serves until it fails, or the cluster turns it away. May be cancelled.
    pub async fn run(self: Arc<Self>) -> Fault {
        let _server = AbortOnDropHandle::new(tokio::spawn(self.member.endpoint().clone().serve(self.clone())));
        let _monitored = Enrolment::of(self.clone());
        tokio::select! {
            never = steer::run(&self) => never,
            fault = self.member.attend(self.address.clone()) => fault,
            never = self.keep_files() => never,
            never = self.greet() => never,
            fault = self.keep_revocations() => fault,
        }
    }

    fn cluster(&self) -> Arc<Cluster> {
        self.cluster.borrow().clone()
    }

    /// The state, once a quorum has confirmed that this coordinator leads. May be cancelled.
    async fn confirmed(&self) -> Result<Arc<Cluster>> {
        let confirm = tokio::time::timeout(QUORUM_PATIENCE, self.raft.ensure_linearizable(ReadPolicy::ReadIndex));
        confirm.await.map_err(not_leader)?.map_err(not_leader)?;
        Ok(self.cluster())
    }

    /// May be cancelled, and may then still take effect.
    async fn propose(&self, command: Option<u64>, operation: Operation) -> Result<()> {
        let write = tokio::time::timeout(QUORUM_PATIENCE, self.raft.client_write(Proposal { command, operation }));
        write.await.map_err(not_leader)?.map_err(not_leader)?.data
    }

    /// The others may need this coordinator for the very quorum that would store its new address.
    async fn greet(&self) -> ! {
        loop {
            if self.cluster().contact(Some(self.member.identity.id)).is_none_or(|known| known.address != self.address) {
                futures_util::future::join_all(
                    self.member.leader.coordinators().iter().map(|address| self.network.greet(address)),
                )
                .await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Keeps the folder fit for control commands, and for finding the others after a restart.
    async fn keep_files(&self) -> ! {
        let mut changes = self.cluster.clone();
        loop {
            let mut coordinators = changes.borrow_and_update().coordinators();
            // A state that does not know this coordinator yet is older than the addresses that it joined with.
            if self.cluster().by_id(self.member.identity.id).is_none() {
                coordinators = self.member.leader.coordinators();
            }
            coordinators.retain(|address| *address != self.address);
            coordinators.insert(0, self.address.clone());
            let identity = Identity { role: Role::Admin, ..self.member.identity.clone() };
            let (file, authority, addresses) =
                (self.folder.join(CONTROL_FILE), self.authority.clone(), coordinators.clone());
            let write = move || {
                let current = |credentials: &Credentials| {
                    credentials.coordinators == addresses
                        && credentials
                            .certified()
                            .is_ok_and(|one| one.identity == identity && one.renewal_due() > SystemTime::now())
                };
                if folder::load::<Stored>(&file).ok().flatten().is_some_and(|stored| current(&stored.credentials)) {
                    return Ok(());
                }
                folder::store(
                    &file,
                    &Stored { credentials: authority.credentials(&identity, None, addresses)?, authority: None },
                )
            };
            let written = blocking(write).await.and(self.member.learn(coordinators).await);
            let pause = written
                .inspect_err(|fault| tracing::warn!(%fault, "could not update the data folder"))
                .map_or(30, |()| 3600);
            let _ = tokio::time::timeout(Duration::from_secs(pause), changes.changed()).await;
        }
    }

    /// A removed coordinator is turned away only once it is no voter, since its vote may be needed to remove it.
    async fn keep_revocations(&self) -> Fault {
        let (mut changes, mut metrics) = (self.cluster.clone(), self.raft.metrics());
        loop {
            let (membership, running) = {
                let metrics = metrics.borrow_watched();
                (metrics.committed_membership_config.clone(), metrics.running_state.clone())
            };
            if let Err(fatal) = running {
                return Fault::disk(&self.folder, format!("Raft has stopped: {fatal}"));
            }
            let mut revoked = changes.borrow_and_update().revoked.clone();
            revoked.retain(|id| membership.voter_ids().all(|voter| voter != *id));
            self.member.endpoint().revoke(&revoked);
            tokio::select! {
                _ = changes.changed() => {}
                Ok(()) = metrics.changed() => {}
            }
        }
    }
}
