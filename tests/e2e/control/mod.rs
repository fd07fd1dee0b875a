//! Import control: starts, events, pauses and stops, in both vocabularies.

mod starts;
mod stops;
mod tuning;

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY);";

struct Link {
    source: Database,
    target: Database,
    node: Node,
}

impl Link {
    fn on((source, target): (Database, Database), operands: &str, lines: &str) -> Self {
        let mut node = Node::new();
        node.file("impenv", operands);
        node.redefine(&format!("{}import_env = \"impenv\"\n{lines}", definition("main", &source, &target)));
        eventually("the first copy was done", || {
            matches!(node.link_status()["state"].as_str(), Some("importing" | "paused"))
        });
        Self { source, target, node }
    }

    fn with(operands: &str) -> Self {
        Self::on(pair(TABLE, TABLE), operands, "")
    }

    /// For a test that holds locks or stops the server.
    fn alone(operands: &str) -> Self {
        let server = Postgres::start("");
        Self::on((server.database(TABLE), server.database(TABLE)), operands, "")
    }

    /// A number inserts that row, and `e7` raises event 7. Each is a transaction.
    fn write(&self, steps: &str) -> &Self {
        let statement = |step: &str| match step.strip_prefix('e') {
            Some(code) => format!("SELECT syncline.event({code});"),
            None => format!("INSERT INTO t VALUES ({step});"),
        };
        self.source.sql(&steps.split(' ').map(statement).collect::<String>());
        self
    }

    #[track_caller]
    fn run(&self, command: &str) -> &Self {
        self.node.ok(&command.split(' ').collect::<Vec<_>>());
        self
    }

    fn now(&self) -> String {
        let status = self.node.link_status();
        format!("{} by {} with {}", status["state"], status["method"], self.target.count("t")).replace('"', "")
    }

    /// Waits until all that was written has been received, unless the link is stopped, and it stands like this.
    #[track_caller]
    fn is(&self, expected: &str) -> &Self {
        let end = self.source.sql("SELECT pg_current_wal_flush_lsn()");
        let rows = self.source.count("t");
        eventually(expected, || {
            self.now() == expected && (expected.starts_with("stopped") || self.received(&end, rows))
        });
        assert_eq!(self.now(), expected);
        self
    }

    fn received(&self, end: &str, rows: i64) -> bool {
        let written = self.node.link_status()["write_position"]
            .as_str()
            .and_then(|at| at.parse::<syncline_common::Position>().ok());
        let waiting = self.node.attempt(&["queue", "show"]).out.matches(" insert ").count() as i64;
        written >= end.parse().ok() || waiting + self.target.count("t") == rows
    }

    /// The sizes of the target's transactions, in rows.
    fn commits(&self) -> Vec<i64> {
        self.target
            .sql("SELECT count(*) FROM t GROUP BY xmin::text ORDER BY min(id)")
            .lines()
            .map(|n| n.parse().unwrap())
            .collect()
    }
}
