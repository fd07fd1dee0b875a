//! Connections to PostgreSQL, as libpq's users expect them.
//!
//! `dial` opens a socket. On it runs either tokio-postgres (`Client`), for catalog and set-up work, or the thin
//! `Wire`, for replication, COPY and long pipelines, which that crate lacks or makes slow.

pub mod catalog;
mod client;
pub mod compare;
pub mod conninfo;
pub mod design;
mod dial;
pub mod lease;
pub mod ownership;
mod passfile;
pub mod programs;
pub mod quote;
pub mod sandbox;
mod server;
pub mod snapshot;
mod tls;
pub mod types;
mod wire;

use serde::de::DeserializeOwned;

pub use self::client::Client;
pub use self::server::Server;
pub use self::wire::{Message, Wire, columns};
use crate::{Fault, Result};

/// The oldest major version that Syncline works with.
pub const OLDEST_MAJOR: u32 = 15;

/// From the Unix epoch to PostgreSQL's.
pub const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// Runs statements whose parameters and results are text.
pub trait Sql: Send {
    /// Runs any number of statements.
    fn run(&mut self, sql: &str) -> impl Future<Output = Result<()>> + Send;

    /// The first value of the first row, unless there is none or it is null. It must be of type `text`.
    fn value(&mut self, sql: &str, parameters: &[&str]) -> impl Future<Output = Result<Option<String>>> + Send;

    /// Reads that value as JSON. No value reads as `null`.
    fn json<T: DeserializeOwned>(&mut self, sql: &str, parameters: &[&str]) -> impl Future<Output = Result<T>> + Send {
        async move {
            let text = self.value(sql, parameters).await?;
            serde_json::from_str(text.as_deref().unwrap_or("null"))
                .map_err(|error| Fault::Malformed(format!("an answer from PostgreSQL: {error}")))
        }
    }
}

/// A statement that raises a memory setting, so that this many sessions share a quarter of `shared_buffers`, and each
/// has up to 1 GiB. It never lowers it.
pub fn roomy(setting: &str, sessions: usize) -> String {
    format!(
        "SELECT set_config('{setting}', (greatest(pg_size_bytes(current_setting('{setting}')), least(
           pg_size_bytes(current_setting('shared_buffers')) / 4 / {sessions}, pg_size_bytes('1GB'))) / 1024)::text, false)"
    )
}

/// Writes a parameter that a statement reads as JSON.
pub fn to_json<T: serde::Serialize + ?Sized>(value: &T) -> String {
    serde_json::to_string(value).expect("Syncline's own types always encode")
}
