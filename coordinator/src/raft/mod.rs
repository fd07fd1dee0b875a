//! openraft, on redb and QUIC.

mod machine;
pub mod network;
mod store;

use std::sync::Arc;

use openraft::{Config, SnapshotPolicy};
use syncline_common::member::Member;
use syncline_common::{Fault, Result};
use tokio::sync::watch;

use self::machine::Machine;
pub use self::store::Store;
use crate::cluster::{Cluster, Proposal};

openraft::declare_raft_types!(pub Types: D = Proposal, R = Result<()>);

pub type Raft = openraft::Raft<Types, Machine>;

/// The log is compacted after this many entries.
const SNAPSHOT_ENTRIES: u64 = 500;

pub async fn start(
    store: Store,
    member: &Arc<Member>,
    address: String,
) -> Result<(Raft, watch::Receiver<Arc<Cluster>>, network::Network)> {
    // The defaults suit an idle LAN. These ride out a host that stalls for a second, and still elect in under four.
    let config = Config {
        heartbeat_interval: 300,
        election_timeout_min: 1000,
        election_timeout_max: 1600,
        install_snapshot_timeout: 30_000,
        enable_pre_vote: Some(true),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(SNAPSHOT_ENTRIES),
        max_in_snapshot_log_to_keep: SNAPSHOT_ENTRIES / 5,
        // An entry can hold a whole definition file, and a request must stay under its limit.
        max_payload_entries: 4,
        ..Config::default()
    };
    let config = Arc::new(config.validate().expect("the settings are consistent"));
    let (machine, path) = (Machine::open(store.clone()).map_err(|error| store.damaged(error))?, store.clone());
    let cluster = machine.watch();
    let network = network::Network {
        endpoint: member.endpoint().clone(),
        cluster: cluster.clone(),
        address,
        heard: Arc::default(),
    };
    let raft = Raft::new(member.identity.id, config, network.clone(), store, machine)
        .await
        .map_err(|error| path.damaged(error))?;
    Ok((raft, cluster, network))
}

pub use self::machine::{found, recover};

/// What a caller should make of an error from Raft: look for the leader again.
pub fn not_leader<E>(_: E) -> Fault {
    Fault::NotLeader
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;

    struct Builder;

    impl StoreBuilder<Types, Store, Machine, TempDir> for Builder {
        async fn build(&self) -> Result<(TempDir, Store, Machine), StorageError<Types>> {
            let folder = TempDir::new().unwrap();
            let store = Store::create(folder.path()).unwrap();
            Ok((folder, store.clone(), Machine::open(store).unwrap()))
        }
    }

    #[tokio::test]
    async fn passes_openrafts_storage_suite() {
        Suite::test_all(Builder).await.unwrap();
    }
}
