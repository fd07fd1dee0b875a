use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use syncline_common::pg::sandbox::Sandbox;

/// Servers are killed, but their machine is not, so only benchmarks turn `fsync` on.
const SETTINGS: &str =
    "fsync = off\nwal_level = logical\nmax_replication_slots = 80\nmax_wal_senders = 80\nmax_connections = 300
max_prepared_transactions = 20\nautovacuum = off";
const PINNED: &str =
    "SET client_encoding = UTF8; SET DateStyle = 'ISO, YMD'; SET IntervalStyle = postgres; SET TimeZone = UTC;
SET extra_float_digits = 3; SET bytea_output = hex; SET standard_conforming_strings = on; SET search_path = public;";
const DIGESTS: &str = r"
SELECT format('SELECT %L, count(*), sum(hashtextextended(ROW(%s)::text, 0)) FROM ONLY %s;', c.oid::regclass,
  (SELECT string_agg(quote_ident(attname), ',' ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  c.oid::regclass)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind = 'r' AND relpersistence = 'p' AND nspname !~ '^(pg_.*|information_schema|syncline)$' ORDER BY 1;";

/// Prints how the tables of the schema `public` are defined.
pub const DEFINITIONS: &str = "
    SELECT table_name, column_name, udt_name, character_maximum_length, numeric_scale, is_nullable, column_default, generation_expression, identity_generation
    FROM information_schema.columns WHERE table_schema = 'public' ORDER BY 1, 2;
    SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = 'public'::regnamespace AND contype <> 'n' ORDER BY 1, 2;
    SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1;
    SELECT relname, pg_get_expr(relpartbound, oid) FROM pg_class WHERE relispartition AND relkind = 'r' ORDER BY 1;";

/// The folders in `PG_BIN`, newest first, or else the one that the demo would use.
pub fn installations() -> Vec<PathBuf> {
    match std::env::var_os("PG_BIN") {
        Some(list) => std::env::split_paths(&list).collect(),
        None => vec![Sandbox::programs().unwrap()],
    }
}

pub struct Postgres {
    pub sandbox: Sandbox,
    databases: AtomicU32,
}

impl Postgres {
    pub fn start(settings: &str) -> Arc<Self> {
        Self::of(&installations()[0], settings)
    }

    pub fn of(programs: &Path, settings: &str) -> Arc<Self> {
        Self::from(Sandbox::start(programs, &format!("{SETTINGS}\n{settings}")).unwrap())
    }

    pub fn from(sandbox: Sandbox) -> Arc<Self> {
        Arc::new(Self { sandbox, databases: AtomicU32::new(0) })
    }

    pub fn admin(self: &Arc<Self>) -> Database {
        Database { server: self.clone(), name: "postgres".into() }
    }

    pub fn database(self: &Arc<Self>, script: &str) -> Database {
        let name = format!("db{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.admin().sql(&format!("CREATE DATABASE {name}"));
        let database = Database { server: self.clone(), name };
        database.sql(script);
        database
    }

    pub fn major(self: &Arc<Self>) -> u32 {
        self.admin().sql("SHOW server_version_num").parse::<u32>().unwrap() / 10000
    }

    /// A streaming standby on the physical slot `standby`, which keeps this server's failover slots.
    pub fn standby(self: &Arc<Self>) -> Arc<Self> {
        let (mut sandbox, primary) = (Sandbox::create(&self.sandbox.programs).unwrap(), self.admin().socket());
        std::fs::remove_dir_all(sandbox.home().join("data")).unwrap();
        sandbox
            .tool(
                "pg_basebackup",
                &["-d", &primary, "--slot=standby", "--create-slot", "--checkpoint=fast", "--no-sync", "-R"],
            )
            .unwrap();
        let sockets = format!("unix_socket_directories = '{}'", sandbox.home().display());
        sandbox
            .configure(&format!(
                "{sockets}\nhot_standby_feedback = on\nwal_receiver_status_interval = 1\nsync_replication_slots = on"
            ))
            .unwrap();
        sandbox.launch().unwrap();
        Self::from(sandbox)
    }

    pub fn crash(&self) {
        self.sandbox.control(&["--mode=immediate", "restart"]).unwrap();
    }
}

/// A source and a target on a server that tests share, and must therefore leave as it is. A test that holds a
/// transaction open needs a server of its own, because every new slot would wait for it.
pub fn pair(source: &str, target: &str) -> (Database, Database) {
    static SHARED: Mutex<Weak<Postgres>> = Mutex::new(Weak::new());
    let mut shared = syncline_common::lock(&SHARED);
    let server = shared.upgrade().unwrap_or_else(|| Postgres::start(""));
    *shared = Arc::downgrade(&server);
    drop(shared);
    (server.database(source), server.database(target))
}

#[derive(Clone)]
pub struct Database {
    pub server: Arc<Postgres>,
    pub name: String,
}

impl Database {
    pub fn url(&self) -> String {
        self.server.sandbox.url(&self.name)
    }

    /// By the unix socket, which reaches across network namespaces.
    pub fn socket(&self) -> String {
        let sandbox = &self.server.sandbox;
        format!("host={} port={} user=postgres dbname={}", sandbox.home().display(), sandbox.port, self.name)
    }

    fn psql(&self) -> Child {
        let mut command = Command::new(self.server.sandbox.programs.join("psql"));
        command.args(["-XqAt", "-v", "ON_ERROR_STOP=1", &self.socket()]).env("PGCLIENTENCODING", "UTF8");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn try_sql(&self, script: &str) -> Result<String, String> {
        let mut psql = self.psql();
        let mut stdin = psql.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(script.as_bytes()));
            psql.wait_with_output().unwrap()
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_string();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        match self.try_sql(script) {
            Ok(printed) => printed,
            Err(error) => panic!("{error}"),
        }
    }

    #[track_caller]
    pub fn number(&self, query: &str) -> i64 {
        self.sql(query).parse().unwrap()
    }

    pub fn count(&self, from: &str) -> i64 {
        self.number(&format!("SELECT count(*) FROM {from}"))
    }

    pub fn slots(&self) -> i64 {
        self.count("pg_replication_slots WHERE database = current_database()")
    }

    /// A session that has run `script`, and stays open.
    pub fn session(&self, script: &str) -> Session {
        let mut psql = self.psql();
        let mut session = Session { answers: BufReader::new(psql.stdout.take().unwrap()), psql };
        session.run(script);
        session
    }
}

pub struct Session {
    psql: Child,
    answers: BufReader<ChildStdout>,
}

impl Session {
    pub fn run(&mut self, script: &str) {
        writeln!(self.psql.stdin.as_ref().unwrap(), "{script};\n\\echo done").unwrap();
        assert!((&mut self.answers).lines().any(|line| line.unwrap() == "done"), "psql failed on {script}");
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        drop(self.psql.stdin.take());
        let _ = self.psql.wait();
    }
}

/// Compares what `check` prints on both sides, or with none, every table's rows.
#[track_caller]
pub fn assert_equal(source: &Database, target: &Database, check: &str) {
    let queries = if check.is_empty() { source.sql(&format!("{PINNED}{DIGESTS}")) } else { check.into() };
    let [expected, found] = [source, target].map(|side| side.sql(&format!("{PINNED}{queries}")));
    assert!(!expected.is_empty(), "there is nothing to compare");
    assert_eq!(found, expected, "the target differs from the source");
}
