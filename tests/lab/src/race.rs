//! What benchmarks share: workloads, and PostgreSQL's own replication as the rival.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Database, Postgres};

/// How often each figure is measured, which `ROUNDS` in the environment overrides.
pub fn rounds() -> usize {
    std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().unwrap())
}

/// A source's and a target's server.
pub fn servers() -> [Arc<Postgres>; 2] {
    let settings = "shared_buffers = 2GB\nmax_wal_size = 20GB\ncheckpoint_timeout = 1h\nmax_worker_processes = 20
        max_logical_replication_workers = 10\nwal_retrieve_retry_interval = 20ms";
    // Only the writing of the backlog would wait for the source's disk, and that is not timed.
    ["", "fsync = on"].map(|more| Postgres::start(&format!("{settings}\n{more}")))
}

/// The words after `--` on the command line choose among `names`, and none chooses all.
pub fn is_chosen(name: &str) -> bool {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    words.is_empty() || words.iter().any(|word| word == name)
}

#[derive(Clone, Default)]
pub struct Workload {
    pub name: String,
    /// The comment that its file starts with.
    pub about: String,
    pub schema: String,
    /// The rows that are there at the start.
    pub rows: String,
    pub changes: String,
    /// What a session does that stays open throughout.
    pub open: String,
    /// Whether the backlog gets no more restart points than the server logs by itself.
    pub sparse: bool,
}

impl Workload {
    /// One of the files in `tests/workloads`.
    pub fn read(name: &str) -> Self {
        let text = std::fs::read_to_string(format!("{}/../workloads/{name}.sql", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let section = |heading: &str| {
            text.split("-- @").find_map(|part| part.strip_prefix(heading)).unwrap_or_default().to_string()
        };
        Self {
            name: name.into(),
            about: text.lines().next().unwrap()[3..].trim_end_matches('.').into(),
            schema: section("schema"),
            rows: section("source"),
            changes: section("changes"),
            open: section("open"),
            sparse: text.contains("-- @sparse"),
        }
    }

    /// A server logs a decoding restart point every 15 s. This short backlog gets as many as one of some minutes has.
    pub fn write_backlog(&self, source: &Database) {
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| source.sql(&format!("SET synchronous_commit = off; {}", self.changes)));
            while !writer.is_finished() && !self.sparse && source.server.major() >= 16 {
                source.sql("SELECT pg_log_standby_snapshot(), pg_sleep(0.5)");
            }
        });
        source.sql("CHECKPOINT");
    }
}

/// A binary subscription over the unix socket, which has made its first copy and is then disabled.
pub struct Builtin {
    source: Database,
    target: Database,
    name: String,
}

impl Builtin {
    pub fn new(source: &Database, target: &Database) -> Self {
        Self::through(&source.socket(), source, target)
    }

    pub fn through(connection: &str, source: &Database, target: &Database) -> Self {
        let (name, marker) = (format!("rival_{}_{}", source.name, target.name), format!("rival.{}", source.name));
        let table =
            format!("CREATE SCHEMA IF NOT EXISTS rival; CREATE TABLE IF NOT EXISTS {marker} (id serial PRIMARY KEY);");
        source.sql(&format!(
            r"{table} SELECT format('ALTER TABLE %s REPLICA IDENTITY FULL', oid::regclass) FROM pg_class c
              WHERE relkind = 'r' AND oid >= 16384 AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary) \gexec
              SELECT format('CREATE PUBLICATION {name} FOR TABLES IN SCHEMA %s', string_agg(nspname, ','))
              FROM pg_namespace WHERE nspname !~ '^(pg_.*|information_schema|syncline)$' \gexec"
        ));
        target.sql(&format!(
            "{table} CREATE SUBSCRIPTION {name} CONNECTION '{connection}' PUBLICATION {name} WITH (binary)"
        ));
        let builtin = Self { source: source.clone(), target: target.clone(), name };
        builtin.until("NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r')");
        builtin.halt();
        builtin
    }

    /// It commits as it goes: a snapshot that it held would keep the rival from pruning its hot rows.
    fn until(&self, condition: &str) {
        self.target
            .sql(&format!("DO $$ BEGIN WHILE NOT ({condition}) LOOP PERFORM pg_sleep(0.01); COMMIT; END LOOP; END $$"));
    }

    pub fn start(&self) {
        self.target.sql(&format!("ALTER SUBSCRIPTION {} ENABLE", self.name));
    }

    pub fn wait(&self) {
        let id = self.source.number(&format!("INSERT INTO rival.{} DEFAULT VALUES RETURNING id", self.source.name));
        self.until(&format!("EXISTS (SELECT FROM rival.{} WHERE id = {id})", self.source.name));
    }

    pub fn halt(&self) {
        self.target.sql(&format!("ALTER SUBSCRIPTION {} DISABLE", self.name));
        self.until(&format!("SELECT bool_and(pid IS NULL) FROM pg_stat_subscription WHERE subname = '{}'", self.name));
    }
}

pub fn timed(target: &Database, work: impl FnOnce()) -> Duration {
    target.sql("VACUUM ANALYZE; CHECKPOINT");
    clocked(work)
}

pub fn clocked(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

pub fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
