//! The state machine. It lives in memory, and after a restart is rebuilt from the snapshot and the log.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Bound;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf};
use openraft::{BasicNode, EntryPayload, LogId, Membership, RaftSnapshotBuilder, Snapshot, StoredMembership, Vote};
use redb::Durability;
use syncline_common::identity::MemberId;
use syncline_common::{Fault, Result};
use tokio::sync::watch;

use super::{Store, Types};
use crate::cluster::Cluster;

type Meta = SnapshotMetaOf<Types>;

#[derive(Clone)]
pub struct Machine {
    store: Store,
    meta: Meta,
    cluster: Arc<Cluster>,
    published: watch::Sender<Arc<Cluster>>,
}

impl Machine {
    pub fn open(store: Store) -> io::Result<Self> {
        let (meta, cluster): (Meta, Arc<Cluster>) = store.get("snapshot")?.unwrap_or_default();
        Ok(Self { store, meta, published: watch::Sender::new(cluster.clone()), cluster })
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Cluster>> {
        self.published.subscribe()
    }

    fn apply_one(&mut self, entry: EntryOf<Types>) -> Result<()> {
        self.meta.last_log_id = Some(entry.log_id);
        match entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Normal(proposal) => {
                Arc::make_mut(&mut self.cluster).apply(proposal)?;
                // Rounds come many to a second, and wake nobody.
                self.published.send_if_modified(|old| {
                    std::mem::replace(old, self.cluster.clone()).version != self.cluster.version
                });
            }
            EntryPayload::Membership(membership) => {
                self.meta.last_membership = StoredMembership::new(Some(entry.log_id), membership)
            }
        }
        Ok(())
    }

    /// A snapshot that was built slowly must not replace one that was installed meanwhile.
    async fn save(&self) -> io::Result<()> {
        let (store, snapshot) = (self.store.clone(), (self.meta.clone(), self.cluster.clone()));
        let save = move |writing: &mut super::store::Writing| match store.get::<(Meta, Cluster)>("snapshot")? {
            Some((stored, _)) if stored.last_log_id > snapshot.0.last_log_id => Ok(()),
            _ => writing.put("snapshot", &snapshot),
        };
        self.store.durably(save).await
    }

    /// Replaces all that is stored with this state, whose only voter is `node`, in a term of its own.
    fn restart_alone(mut self, node: MemberId) -> io::Result<()> {
        let term = self.store.get::<VoteOf<Types>>("vote")?.map_or(0, |vote| vote.leader_id.term) + 1;
        let vote: VoteOf<Types> = Vote::new_committed(term, node);
        let last: LogIdOf<Types> = LogId::new(vote.leader_id, self.meta.last_log_id.map_or(0, |last| last.index + 1));
        let address = self.cluster.contact(Some(node)).map(|contact| contact.address).unwrap_or_default();
        let membership =
            Membership::new(vec![BTreeSet::from([node])], BTreeMap::from([(node, BasicNode::new(address))]));
        self.meta.last_membership = StoredMembership::new(Some(last), membership.map_err(io::Error::other)?);
        self.meta.last_log_id = Some(last);
        self.store.write(Durability::Immediate, |writing| {
            writing.put("vote", &vote)?;
            writing.put("committed", &Some(last))?;
            writing.put("snapshot", &(&self.meta, &self.cluster))?;
            writing.purge(&last)
        })
    }
}

/// Stores a new cluster whose one coordinator is `founder`. Blocks.
pub fn found(store: &Store, cluster: Cluster, founder: MemberId) -> Result<()> {
    let machine = Machine::open(store.clone()).map(|machine| Machine { cluster: cluster.into(), ..machine });
    machine.and_then(|machine| machine.restart_alone(founder)).map_err(|error| store.damaged(error))
}

/// Makes a stopped coordinator the only one. All that its log holds counts, since any of it may have been committed.
/// Blocks.
pub fn recover(store: &Store, survivor: MemberId) -> Result<()> {
    let mut machine = Machine::open(store.clone()).map_err(|error| store.damaged(error))?;
    let after = machine.meta.last_log_id.map_or(Bound::Unbounded, |last| Bound::Excluded(last.index));
    for entry in store.entries((after, Bound::Unbounded)).map_err(|error| store.damaged(error))? {
        // An operation that is refused now was refused the first time too.
        let _ = machine.apply_one(entry);
    }
    if machine.cluster.by_id(survivor).is_none() {
        return Err(Fault::Refused("this coordinator is no member in the state that it holds: choose another".into()));
    }
    Arc::make_mut(&mut machine.cluster).recover(survivor);
    machine.restart_alone(survivor).map_err(|error| store.damaged(error))
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Arc<Cluster>;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Arc<Cluster>>> {
        self.save().await?;
        Ok(Snapshot { meta: self.meta.clone(), snapshot: self.cluster.clone() })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<Cluster>;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let outcome = self.apply_one(entry);
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &Meta, cluster: Arc<Cluster>) -> io::Result<()> {
        (self.meta, self.cluster) = (meta.clone(), cluster);
        self.published.send_replace(self.cluster.clone());
        self.save().await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Arc<Cluster>>>> {
        Ok(self.store.get("snapshot")?.map(|(meta, snapshot)| Snapshot { meta, snapshot }))
    }
}
