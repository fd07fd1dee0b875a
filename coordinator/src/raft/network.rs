//! Raft's messages, as requests on the cluster's own transport.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf, VoteOf};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2, Snapshot};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use syncline_common::control::ToCoordinator;
use syncline_common::identity::{MemberId, Role};
use syncline_common::transport::{Endpoint, Outgoing};
use syncline_common::{Fault, Result, codec, lock};
use tokio::sync::watch;

use super::{Raft, Types};
use crate::cluster::Cluster;

/// openraft allows an append one heartbeat, which is too little for a new connection or a busy disk.
const LEAST_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
enum Message {
    /// Says nothing but where its sender listens.
    Hello,
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, Arc<Cluster>),
    TransferLeader(TransferLeaderRequest<Types>),
}

pub async fn answer(raft: &Raft, network: &Network, sender: MemberId, message: &[u8], to: &mut Outgoing) -> Result<()> {
    fn stopped(error: impl ToString) -> Fault {
        Fault::Restart(error.to_string())
    }
    let (address, message): (String, Message) = codec::decode(message)?;
    lock(&network.heard).insert(sender, address);
    match message {
        Message::Hello => to.send(&()).await,
        Message::Append(request) => {
            to.send(&raft.append_entries(request).await.map_err(stopped)?.map_err(StreamAppendError::from)).await
        }
        Message::PreVote(request) => to.send(&raft.pre_vote(request).await.map_err(stopped)?).await,
        Message::Vote(request) => to.send(&raft.vote(request).await.map_err(stopped)?).await,
        Message::Snapshot(vote, meta, snapshot) => {
            to.send(&raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await.map_err(stopped)?).await
        }
        Message::TransferLeader(request) => {
            to.send(&raft.handle_transfer_leader(request).await.map_err(stopped)?).await
        }
    }
}

#[derive(Clone)]
pub struct Network {
    pub endpoint: Arc<Endpoint>,
    pub cluster: watch::Receiver<Arc<Cluster>>,
    /// Each message says where its sender listens, since a new address cannot be stored until there is a leader.
    pub address: String,
    pub heard: Arc<Mutex<BTreeMap<MemberId, String>>>,
}

impl Network {
    /// Tells whichever coordinator is at `address` where this one listens.
    pub async fn greet(&self, address: &str) {
        let request = ToCoordinator::Raft(codec::encode(&(&self.address, Message::Hello)));
        let call = async {
            self.endpoint
                .open_at(address, |peer| peer.role == Role::Coordinator, &request)
                .await?
                .incoming
                .receive::<()>()
                .await
        };
        // It is told again soon.
        let _ = tokio::time::timeout(LEAST_PATIENCE, call).await;
    }
}

pub struct Peer {
    network: Network,
    id: MemberId,
    /// Where it listened when it joined, for as long as the state machine knows no better.
    joined_at: String,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: MemberId, node: &BasicNode) -> Peer {
        Peer { network: self.clone(), id, joined_at: node.addr.clone() }
    }
}

impl Peer {
    async fn call<T: DeserializeOwned>(&self, message: Message, option: RPCOption) -> Result<T, Unreachable<Types>> {
        let address =
            self.network.cluster.borrow().contact(Some(self.id)).map_or(self.joined_at.clone(), |known| known.address);
        let address = lock(&self.network.heard).get(&self.id).cloned().unwrap_or(address);
        let call = async {
            let request = ToCoordinator::Raft(codec::encode(&(&self.network.address, &message)));
            let stream = self.network.endpoint.open_at(
                &address,
                |peer| (peer.id, peer.role) == (self.id, Role::Coordinator),
                &request,
            );
            stream.await?.incoming.receive().await
        };
        match tokio::time::timeout(option.hard_ttl().max(LEAST_PATIENCE), call).await {
            Ok(outcome) => outcome.map_err(|fault| Unreachable::new(&fault)),
            Err(elapsed) => Err(Unreachable::new(&elapsed)),
        }
        // It may since have moved again, and said so to the leader.
        .inspect_err(|_| lock(&self.network.heard).retain(|_, heard| *heard != address))
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Arc<Cluster>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let answer: Result<_, StreamAppendError<Types>> = self.call(Message::Append(request), option).await?;
        Ok(answer.map_err(Into::into))
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::PreVote(request), option).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::Vote(request), option).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Arc<Cluster>>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            outcome = self.call(Message::Snapshot(vote, snapshot.meta, snapshot.snapshot), option) => Ok(outcome?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::TransferLeader(request), option).await?)
    }
}
