//! Data folders: private, locked by the process that serves them, with files replaced whole.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Fault, Result};

/// The version of the JSON files in a data folder.
const FORMAT: u32 = 1;
/// The start of a file's name until it is whole. A kill can leave such a file behind.
const UNFINISHED: &str = ".syncline-unfinished-";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

/// Makes a folder that only its owner can enter.
pub fn create(folder: &Path) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|error| Fault::disk(folder, error))?;
    sync(folder.parent().filter(|parent| parent.is_dir()).unwrap_or(folder))
}

/// Makes a folder's list of files durable.
pub fn sync(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|file| file.sync_all()).map_err(|error| Fault::disk(folder, error))
}

/// Held by the one process that serves a data folder.
pub struct Lock {
    _file: File,
}

impl Lock {
    pub fn take(folder: &Path) -> Result<Self> {
        create(folder)?;
        let failed = |error| Fault::disk(folder, error);
        let file = File::create(folder.join("lock")).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => fs::set_permissions(folder, fs::Permissions::from_mode(0o700)).map_err(failed)?,
            Err(TryLockError::WouldBlock) => return Err(Fault::FolderInUse(folder.into())),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
        let entries = fs::read_dir(folder).map_err(failed)?.flatten();
        let mut unfinished = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(UNFINISHED));
        unfinished.try_for_each(|entry| fs::remove_file(entry.path())).map_err(failed)?;
        Ok(Self { _file: file })
    }
}

/// Replaces a file durably: after a crash it holds the old content or the new.
pub fn store<T: Serialize>(path: &Path, content: &T) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let write = || -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED, folder)?;
        file.write_all(&serde_json::to_vec_pretty(&Versioned { format: FORMAT, content })?)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().map_err(|error| Fault::disk(path, error))?;
    sync(folder)
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(Fault::disk(path, error)),
    };
    let damaged = |cause: String| Fault::StateDamaged { path: path.into(), cause };
    let stored: Versioned<serde_json::Value> =
        serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))?;
    if stored.format != FORMAT {
        return Err(damaged(format!("it has format {}, which this release does not know", stored.format)));
    }
    serde_json::from_value(stored.content).map(Some).map_err(|error| damaged(error.to_string()))
}

/// Names the disk under a folder. Two queues count as two copies only if their names differ.
pub fn disk_of(folder: &Path) -> String {
    let machine = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{}:{}", machine.trim(), fs::metadata(folder).map_or(0, |about| about.dev()))
}
