use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Database, Node, Postgres, definition, eventually};
use crate::Stopper;

const NAMES: [&str; 2] = ["east", "west"];
const CLIENTS: u64 = 3;

/// Two sources whose balances add up to 0, and their one or two targets. A branch's id is its transfer's, a dash and
/// its source's number.
pub struct Shards {
    pub sources: [Database; 2],
    pub targets: [Database; 2],
    transfers: AtomicU64,
    /// With one target: each total that a reader saw there, with the number of entries at the time.
    seen: Mutex<BTreeSet<(i64, i64)>>,
}

impl Shards {
    pub fn merged() -> Self {
        Self::merged_on(&Postgres::start("track_commit_timestamp = on"))
    }

    pub fn merged_on(server: &Arc<Postgres>) -> Self {
        let target = server.database("");
        Self::new(server, [target.clone(), target])
    }

    pub fn split() -> Self {
        let server = Postgres::start("");
        Self::new(&server, [server.database(""), server.database("")])
    }

    /// The logs have no key, so a transaction that is applied twice shows as an extra row.
    pub fn new(server: &Arc<Postgres>, targets: [Database; 2]) -> Self {
        let sources = NAMES.map(|name| {
            server.database(&format!(
                "CREATE TABLE {name} (id int PRIMARY KEY, balance bigint); CREATE TABLE {name}_log (amount int);
                 INSERT INTO {name} SELECT id, 0 FROM generate_series(1, 20) AS id"
            ))
        });
        Self { sources, targets, transfers: AtomicU64::default(), seen: Mutex::default() }
    }

    /// `lines` go into east's and west's definitions.
    pub fn links(&self, lines: [&str; 2]) -> String {
        (0..2).map(|at| definition(NAMES[at], &self.sources[at], &self.targets[at]) + lines[at] + "\n").collect()
    }

    pub fn definitions(&self, interval: &str, lines: [&str; 2]) -> String {
        self.links(lines)
            + &format!(
                "[group.bank]\nlinks = ['east', 'west']\nglobal_id = '^(.*)-\\d$'\nsync_interval = '{interval}'\n"
            )
    }

    pub fn run(&self, interval: &str, lines: [&str; 2]) -> Node {
        let mut node = Node::new();
        node.redefine(&self.definitions(interval, lines));
        node.wait();
        node
    }

    /// Statements for one side of a transfer.
    pub fn booking(side: usize, account: u32, amount: i32) -> String {
        let (name, share) = (NAMES[side], [amount, -amount][side]);
        format!(
            "UPDATE {name} SET balance = balance + {share} WHERE id = {account}; INSERT INTO {name}_log VALUES ({share});"
        )
    }

    /// Prepares both branches of a transfer into the account of that number.
    pub fn prepare(&self, id: &str, amount: i32) {
        for (side, source) in self.sources.iter().enumerate() {
            source.sql(&format!(
                "BEGIN; {} PREPARE TRANSACTION '{id}-{side}'",
                Self::booking(side, amount as u32, amount)
            ));
        }
    }

    pub fn end(&self, verb: &str, id: &str, side: usize) {
        self.sources[side].sql(&format!("{verb} PREPARED '{id}-{side}'"));
    }

    pub fn transfer(&self, amount: i32) {
        self.prepare(&format!("t{amount}"), amount);
        (0..2).for_each(|side| self.end("COMMIT", &format!("t{amount}"), side));
    }

    /// What the targets show of each side.
    pub fn sums(&self) -> [i64; 2] {
        [0, 1].map(|side| self.targets[side].number(&format!("SELECT sum(balance) FROM {}", NAMES[side])))
    }

    /// How many transactions wrote the logs of one target.
    pub fn commits(&self) -> i64 {
        let rows = "SELECT xmin FROM east_log UNION ALL SELECT xmin FROM west_log";
        self.targets[0]
            .number(&format!("SELECT count(DISTINCT pg_xact_commit_timestamp(xmin)) FROM ({rows}) AS written"))
    }

    /// Runs `play` under a load of transfers, of which some are rolled back, and whose branches end at different times.
    pub fn under_load(&self, play: impl FnOnce()) {
        let stopping = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let (_stopper, stopping) = (Stopper(&stopping), &stopping);
            for seed in 0..CLIENTS {
                scope.spawn(move || self.client(seed, stopping));
            }
            scope.spawn(|| {
                let audit = "SELECT (SELECT sum(balance) FROM east) + (SELECT sum(balance) FROM west), count(*) FROM east_log, pg_sleep(0.01)
                    WHERE EXISTS (SELECT FROM syncline.sync_points) HAVING count(*) > 0;";
                while self.targets[0].name == self.targets[1].name && !stopping.load(Ordering::Relaxed) {
                    for line in self.targets[0].try_sql(&audit.repeat(20)).unwrap_or_default().lines() {
                        let (total, entries) = line.split_once('|').unwrap();
                        self.seen.lock().unwrap().insert((total.parse().unwrap(), entries.parse().unwrap()));
                    }
                    std::thread::sleep(Duration::from_millis(10));
                }
            });
            play();
        });
        assert_eq!(
            self.seen.lock().unwrap().iter().find(|(total, _)| *total != 0),
            None,
            "a reader saw half a transfer"
        );
    }

    fn client(&self, seed: u64, stopping: &AtomicBool) {
        let (mut random, mut sessions) =
            (StdRng::seed_from_u64(seed), self.sources.each_ref().map(|source| source.session("")));
        while !stopping.load(Ordering::Relaxed) {
            let (id, amount) = (self.transfers.fetch_add(1, Ordering::Relaxed), random.random_range(1..1000));
            for (side, session) in sessions.iter_mut().enumerate() {
                let booking = Self::booking(side, random.random_range(1..=20), amount);
                session.run(&format!("BEGIN; {booking} PREPARE TRANSACTION '{id}-{side}'"));
            }
            let (verb, first) =
                (if random.random_bool(0.1) { "ROLLBACK" } else { "COMMIT" }, random.random_range(0..2));
            for side in [first, 1 - first] {
                sessions[side].run(&format!("{verb} PREPARED '{id}-{side}'"));
                std::thread::sleep(Duration::from_millis(random.random_range(0..30)));
            }
        }
    }

    /// Waits until the reader of one target has seen it move on several times.
    #[track_caller]
    pub fn flows(&self) {
        let count = || self.seen.lock().unwrap().len();
        let before = count();
        eventually("transfers reached the target", || count() >= before + 8);
    }

    #[track_caller]
    pub fn assert_equal(&self) {
        (0..2).for_each(|side| super::assert_equal(&self.sources[side], &self.targets[side], ""));
    }

    /// For a group that is stopped or paused.
    #[track_caller]
    pub fn assert_balanced(&self) {
        let [east, west] = self.sums();
        let points =
            self.targets.each_ref().map(|target| target.sql("SELECT name, sync_point FROM syncline.sync_points"));
        let prepared = self.targets[0].count("pg_prepared_xacts WHERE gid LIKE 'syncline%'");
        assert_eq!((east + west, &points[0], prepared), (0, &points[1], 0));
    }
}
