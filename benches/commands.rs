//! How long each command takes on links of several sizes: `cargo bench --bench commands`.
//! Arguments choose among the cases.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use syncline_lab::race::{clocked, is_chosen, servers};
use syncline_lab::{Database, Node, Stopper, assert_has};

/// Tables, and the rows in each.
const CASES: [(&str, usize, usize); 5] = [
    ("small", 1, 1000),
    ("rows", 1, 300_000),
    ("more-rows", 1, 3_000_000),
    ("tables", 200, 100),
    ("more-tables", 2000, 100),
];
const COMMANDS: [&str; 13] = [
    "status",
    "wait",
    "definitions",
    "conflicts main",
    "event main 7",
    "pause main",
    "queue show main",
    "resume main",
    "stop",
    "start",
    "wait",
    "verify main",
    "recopy main t1 --yes",
];

/// The longest time for which one of a client's writes was held up during `work`, until it was turned away.
fn longest_write(source: &Database, work: impl FnOnce()) -> Duration {
    let stopping = AtomicBool::new(false);
    let write =
        "DO $$ BEGIN UPDATE t1 SET k = k + 1 WHERE id = 1; EXCEPTION WHEN read_only_sql_transaction THEN NULL; END $$";
    std::thread::scope(|scope| {
        let stopper = Stopper(&stopping);
        let client = scope.spawn(|| {
            let (mut session, mut longest) = (source.session("SELECT"), Duration::ZERO);
            while !stopping.load(Ordering::Relaxed) {
                longest = longest.max(clocked(|| session.run(write)));
                std::thread::sleep(Duration::from_millis(1));
            }
            longest
        });
        work();
        drop(stopper);
        client.join().unwrap()
    })
}

fn case(tables: usize, rows: usize) {
    let create = |number| {
        format!(
            "CREATE TABLE t{number} (id serial PRIMARY KEY, k int NOT NULL, c text NOT NULL, pad text);
             INSERT INTO t{number} (k, c, pad) SELECT random() * 1e6, repeat(md5(g::text), 3), repeat('p', 60) FROM generate_series(1, {rows}) g;
             CREATE INDEX ON t{number} (k);"
        )
    };
    let [here, there] = servers();
    let source = here.database(&((1..=tables).map(create).collect::<String>() + "VACUUM ANALYZE; CHECKPOINT"));
    let (target, mut node) = (there.database(""), Node::new());
    let show = |what: &str, took: Duration| println!("  {what:24} {:6.2} s", took.as_secs_f64());
    show("check", clocked(|| drop(node.ok(&["check", "--source", &source.url(), "--target", &target.url()]))));
    show("first copy", clocked(|| node = Node::link(&source, &target)));
    let time = |command: &str| show(command, clocked(|| drop(node.ok(&command.split(' ').collect::<Vec<_>>()))));
    COMMANDS.into_iter().chain(["wait"]).for_each(time);

    target.sql("UPDATE t1 SET k = -1 WHERE id = 17; UPDATE t1 SET id = -1 WHERE id = 71");
    let found = ["altered (id)=(17)", "missing (id)=(71)", "extra   (id)=(-1)"];
    let repair = || assert_has(&node.ok(&["verify", "main", "--repair", "--yes"]), &found);
    longest_write(&source, || show("verify --repair, 3 rows", clocked(repair)));
    show("longest write meanwhile", longest_write(&source, || time("cutover main --reverse --yes")));
    println!("  peak memory {} MiB", node.memory_mib("VmHWM"));
    time("drop main-back --yes");
}

fn main() {
    for (name, tables, rows) in CASES.into_iter().filter(|(name, ..)| is_chosen(name)) {
        println!("{name}: {tables} tables of {rows} rows");
        case(tables, rows);
    }
}
