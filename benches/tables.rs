//! Start-up and schema changes on a source with 2,000 tables, each with a sequence: `cargo bench --bench tables`.

use syncline_lab::race::{clocked, median};
use syncline_lab::{DEFINITIONS, Database, Node, Postgres, assert_equal};

const TABLES: usize = 2000;
const REPEATS: usize = 9;
const STATEMENTS: [&str; 6] = [
    "CREATE TABLE new# (id serial PRIMARY KEY, v text)",
    "ALTER TABLE t# ADD c int DEFAULT 1",
    "CREATE INDEX ON t# (v)",
    "ALTER TABLE t# ALTER id TYPE bigint",
    "DROP TABLE t#",
    "CREATE TEMP TABLE scratch# (a int)",
];

fn seconds(work: impl FnOnce()) -> f64 {
    clocked(work).as_secs_f64()
}

/// The first time in a session, and the median after that.
fn milliseconds(source: &Database, statement: &str) -> String {
    let mut session = source.session("SELECT");
    let times: Vec<f64> = (1..=REPEATS)
        .map(|number| 1e3 * seconds(|| session.run(&statement.replace('#', &number.to_string()))))
        .collect();
    format!("{:.1} ms ({:.0} at first)", median(times[1..].to_vec()), times[0])
}

fn main() {
    let (here, there) = (Postgres::start("fsync = on"), Postgres::start("fsync = on"));
    let create = |number| {
        format!("CREATE TABLE t{number} (id serial PRIMARY KEY, v text); INSERT INTO t{number} (v) VALUES ('a');")
    };
    let schema: String = (1..=TABLES).map(create).collect();
    let (source, unlinked, target) = (here.database(&schema), here.database(&schema), there.database(""));
    let mut node = Node::new();
    println!("first copy: {:.1} s", seconds(|| node = Node::link(&source, &target)));
    node.halt();
    let restart = seconds(|| {
        node.start();
        node.wait();
    });
    println!("restart until `wait` returns: {restart:.2} s\nidle `wait`: {:.2} s", seconds(|| node.wait()));
    for statement in STATEMENTS {
        let (plain, linked) = (milliseconds(&unlinked, statement), milliseconds(&source, statement));
        println!(
            "{statement}: {plain} with no link, {linked} with one; `wait` then takes {:.2} s",
            seconds(|| node.wait())
        );
    }
    assert_equal(&source, &target, DEFINITIONS);
}
