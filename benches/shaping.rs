//! Mapped, filtered, merge and history tables and routines beside a plain link, and the rate of `queue load`:
//! `cargo bench --bench shaping`. Arguments choose among the kinds, and `WORKLOAD` and `ROUNDS` shorten it.

use std::path::Path;
use std::time::Instant;

use syncline_lab::race::{Workload, is_chosen, median, rounds, servers, timed};
use syncline_lab::{Database, Node, compile, definition, eventually, rule};

const PASS_C: &str = "#include \"syncline_routine.h\"
int hds_ubegin(hds_context *c) { return HDS_PASS; }
int hds_uedit(hds_context *c, const hds_change *change) { return HDS_PASS; }
int hds_uend(hds_context *c) { return HDS_PASS; }";

/// Each filter passes every row, so that all kinds write as many. The first needs no old values, and the second does.
fn kinds(workload: &str) -> Vec<(&'static str, Vec<String>)> {
    let [(table, key, other), busy] = match workload {
        "bank" => [("accounts", "aid", "balance"), ("tellers", "tid", "balance")],
        _ => [("events", "id", "account"); 2],
    };
    let all = |lines: &str| vec![format!("from = '*'; {lines}")];
    let filtered = |columns: [&str; 2]| {
        [table, busy.0]
            .iter()
            .zip(columns)
            .map(|(table, column)| format!("from = '{table}'; where = '{column} > -2000000000'"))
            .collect()
    };
    let renamed =
        format!("from = '{table}'; to = 'copy.*'; rename = {{ {other} = 'renamed' }}; constants = {{ region = 'eu' }}");
    vec![
        ("mapped", [all("to = 'copy.*'; constants = { region = 'eu' }"), vec![renamed]].concat()),
        ("filtered-by-key", filtered([key, busy.1])),
        ("filtered", filtered([other, busy.2])),
        ("merge", all("mode = 'merge'; constants = { shard = 1 }")),
        ("c", all("routine = 'pass.so'")),
        ("python", all("routine = 'mask.py'")),
        ("history", all("mode = 'history'")),
    ]
}

/// Seconds to drain the backlog. Each kind has a source of its own, since some change its tables' replica identity.
fn drain(workload: &Workload, rules: &[String]) -> f64 {
    let [here, there] = servers();
    let (source, target) =
        (here.database(&format!("{} {} VACUUM ANALYZE", workload.schema, workload.rows)), there.database(""));
    let mut node = Node::new();
    compile(Path::new(&node.file("pass.c", PASS_C)), &node.home.path().join("pass.so"));
    std::fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/mask.py"), node.home.path().join("mask.py")).unwrap();
    node.env.push(("ROUTINE_MASK_KEY".into(), "key".into()));
    node.redefine(
        &(definition("main", &source, &target) + &rules.iter().map(|lines| rule("main", lines)).collect::<String>()),
    );
    node.wait();
    node.halt();
    workload.write_backlog(&source);
    let seconds = timed(&target, || {
        node.start();
        node.wait();
    });
    let counts = &node.link_status()["counts"];
    let changes: i64 = ["inserts", "updates"].iter().map(|kind| counts[kind].as_i64().unwrap()).sum();
    assert_eq!(changes, if workload.name == "bank" { 1_200_000 } else { 2_000_000 });
    seconds.as_secs_f64()
}

/// Megabytes of file a second, into a link that is stopped, so that nothing else competes.
fn load(workload: &Workload) -> f64 {
    let [here, there] = servers();
    let (source, target): (Database, Database) = (here.database(&workload.schema), there.database(""));
    let sites = [
        format!("source = '{}'\ntarget = 'files'", source.socket()),
        format!("source = 'files'\ntarget = '{}'", target.socket()),
    ];
    let [mut from, to] = sites.map(|sides| {
        let mut node = Node::new();
        node.redefine(&format!("[link.main]\n{sides}"));
        eventually("it ran", || node.link_status()["agent"].is_string());
        node
    });
    let export = |from: &Node| from.ok(&["queue", "export", "-o", from.home.path().to_str().unwrap()]);
    to.ok(&["queue", "load", &export(&from)]);
    to.wait();
    to.ok(&["stop"]);
    workload.write_backlog(&source);
    let file = export(&from);
    from.kill();
    let began = Instant::now();
    to.ok(&["queue", "load", &file]);
    let rate = std::fs::metadata(file).unwrap().len() as f64 / 1e6 / began.elapsed().as_secs_f64();
    to.ok(&["start"]);
    to.wait();
    syncline_lab::assert_equal(&source, &target, "");
    rate
}

fn main() {
    let rounds = rounds();
    let only = std::env::var("WORKLOAD").ok();
    for workload in
        ["bank", "bulk"].into_iter().filter(|name| only.as_deref().is_none_or(|only| only == *name)).map(Workload::read)
    {
        let chosen: Vec<_> = kinds(&workload.name).into_iter().filter(|(kind, _)| is_chosen(kind)).collect();
        let all: Vec<_> =
            [("plain", Vec::new())].into_iter().filter(|_| !chosen.is_empty()).chain(chosen.clone()).collect();
        let times: Vec<Vec<f64>> =
            (0..rounds).map(|_| all.iter().map(|(_, rules)| drain(&workload, rules)).collect()).collect();
        let seconds = |at: usize| median(times.iter().map(|round| round[at]).collect());
        for (at, (kind, _)) in all.iter().enumerate() {
            println!(
                "{} {kind}: {:.1} s, {:.0}% of the plain rate",
                workload.name,
                seconds(at),
                100.0 * seconds(0) / seconds(at)
            );
        }
    }
    if is_chosen("load") {
        println!("queue load: {:.0} MB/s", median((0..rounds).map(|_| load(&Workload::read("bulk"))).collect()));
    }
}
