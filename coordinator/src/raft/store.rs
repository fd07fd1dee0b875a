//! Raft's log, vote and snapshot, in one redb file.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, RaftLogReader};
use redb::{Database, Durability, ReadableDatabase, ReadableTable, Table, TableDefinition};
use serde::Serialize;
use serde::de::DeserializeOwned;
use syncline_common::{Fault, blocking, codec, folder};

use super::Types;

const FILE: &str = "raft.redb";
const FORMAT: u32 = 1;
const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
/// Holds `format`, `vote`, `committed`, `purged` and `snapshot`.
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");

type Failed = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub struct Store {
    path: PathBuf,
    database: Arc<Database>,
}

pub(super) struct Writing<'a> {
    log: Table<'a, u64, &'static [u8]>,
    meta: Table<'a, &'static str, &'static [u8]>,
}

impl Writing<'_> {
    pub fn put(&mut self, key: &str, value: &impl Serialize) -> Result<(), Failed> {
        Ok(self.meta.insert(key, codec::encode(value).as_slice()).map(drop)?)
    }

    /// Removes the entries up to and including `last`.
    pub fn purge(&mut self, last: &LogIdOf<Types>) -> Result<(), Failed> {
        self.log.retain_in(..=last.index, |_, _| false)?;
        self.put("purged", last)
    }
}

impl Store {
    /// Replaces whatever an interrupted founding or join has left. Blocks.
    pub fn create(folder: &Path) -> Result<Self, Fault> {
        let path = folder.join(FILE);
        std::fs::File::create(&path).map_err(|error| Fault::disk(&path, error))?;
        let database = Arc::new(Database::create(&path).map_err(|error| Fault::disk(&path, error))?);
        let store = Self { path, database };
        store
            .write(Durability::Immediate, |writing| writing.put("format", &FORMAT))
            .map_err(|error| store.damaged(error))?;
        folder::sync(folder)?;
        Ok(store)
    }

    /// A coordinator that has lost this file must not start afresh: it would forget its votes. Blocks.
    pub fn open(folder: &Path) -> Result<Self, Fault> {
        let path = folder.join(FILE);
        let database = Database::open(&path)
            .map_err(|error| Fault::StateDamaged { path: path.clone(), cause: error.to_string() })?;
        let store = Self { path, database: Arc::new(database) };
        match store.get::<u32>("format").map_err(|error| store.damaged(error))? {
            Some(FORMAT) => Ok(store),
            _ => Err(store.damaged("it has a format that this release does not know")),
        }
    }

    pub fn damaged(&self, cause: impl ToString) -> Fault {
        Fault::StateDamaged { path: self.path.clone(), cause: cause.to_string() }
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> io::Result<Option<T>> {
        let read = || -> Result<_, Failed> {
            let meta = self.database.begin_read()?.open_table(META)?;
            Ok(meta.get(key)?.map(|value| codec::decode(value.value())).transpose()?)
        };
        read().map_err(io::Error::other)
    }

    pub(super) fn entries(&self, range: (Bound<u64>, Bound<u64>)) -> io::Result<Vec<EntryOf<Types>>> {
        let read = || -> Result<_, Failed> {
            let log = self.database.begin_read()?.open_table(LOG)?;
            log.range(range)?.map(|entry| Ok(codec::decode(entry?.1.value())?)).collect()
        };
        read().map_err(io::Error::other)
    }

    /// Blocks.
    pub(super) fn write(
        &self,
        durability: Durability,
        change: impl FnOnce(&mut Writing) -> Result<(), Failed>,
    ) -> io::Result<()> {
        let write = || -> Result<(), Failed> {
            let mut transaction = self.database.begin_write()?;
            transaction.set_durability(durability)?;
            change(&mut Writing { log: transaction.open_table(LOG)?, meta: transaction.open_table(META)? })?;
            Ok(transaction.commit()?)
        };
        write().map_err(io::Error::other)
    }

    pub(super) async fn durably(
        &self,
        change: impl FnOnce(&mut Writing) -> Result<(), Failed> + Send + 'static,
    ) -> io::Result<()> {
        let store = self.clone();
        blocking(move || store.write(Durability::Immediate, change)).await
    }
}

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        self.entries((range.start_bound().cloned(), range.end_bound().cloned()))
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.get("vote")
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.get("purged")?;
        let last = || -> Result<Option<EntryOf<Types>>, Failed> {
            let log = self.database.begin_read()?.open_table(LOG)?;
            Ok(log.last()?.map(|(_, value)| codec::decode(value.value())).transpose()?)
        };
        let last_log_id = last().map_err(io::Error::other)?.map(|entry| entry.log_id).or(last_purged_log_id);
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let vote = *vote;
        self.durably(move |writing| writing.put("vote", &vote)).await
    }

    /// It need not be synced: a leader says again what is committed.
    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        let store = self.clone();
        blocking(move || store.write(Durability::None, |writing| writing.put("committed", &committed))).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.get("committed")?.flatten())
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        let encoded: Vec<_> = entries.into_iter().map(|entry| (entry.log_id.index, codec::encode(&entry))).collect();
        let insert = move |writing: &mut Writing| {
            encoded.iter().try_for_each(|(index, entry)| Ok(writing.log.insert(index, entry.as_slice()).map(drop)?))
        };
        self.durably(insert).await?;
        callback.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first = last.map_or(0, |last| last.index + 1);
        self.durably(move |writing| Ok(writing.log.retain_in(first.., |_, _| false)?)).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.durably(move |writing| writing.purge(&last)).await
    }
}
