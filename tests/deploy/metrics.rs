//! What `--metrics` serves.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use syncline_lab::{Database, Http, Node, Postgres, Scrape, assert_has, definition, eventually, pair};

use crate::printed;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, note text)";
const LAG: &str = r#"link_lag_seconds{link="main"}"#;

fn run(mut node: Node, source: &Database, target: &Database, lines: &str) -> (Node, Http) {
    let (http, file) = (Http::default(), node.file("links.toml", &(definition("main", source, target) + lines)));
    node.launch(&["run", "-f", &file, "--metrics", &http.0]);
    node.wait();
    (node, http)
}

/// The first scrape in which a series has a value that fits.
#[track_caller]
fn until(http: &Http, series: &str, fits: impl Fn(f64) -> bool) -> Scrape {
    let mut scrape = Scrape(String::new());
    eventually(&format!("{series} fitted"), || {
        scrape = http.scrape();
        scrape.of(series).is_some_and(&fits)
    });
    scrape
}

fn shares(scrape: &Scrape) -> [Option<f64>; 3] {
    ["decode", "send", "import"]
        .map(|stage| scrape.of(&format!(r#"link_stage_lag_seconds{{link="main",stage="{stage}"}}"#)))
}

/// Resumes a process, also when the test fails.
struct Frozen(Pid);

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGCONT);
    }
}

#[test]
fn lag_is_right_when_idle_paused_or_stalled_on_a_node_whose_clock_is_wrong() {
    let (server, mut node) = (Postgres::start(""), Node::new());
    let (source, target) = (server.database(TABLE), server.database(""));
    let library = printed(Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]));
    let ahead = [("LD_PRELOAD", library.trim()), ("FAKETIME", "+3h"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")];
    node.env.extend(ahead.map(|(name, value)| (name.into(), value.into())));
    let (node, http) = run(node, &source, &target, "");
    let renewal = http.scrape().of(r#"certificate_renewal_timestamp_seconds{role="agent"}"#).unwrap();
    let issued = renewal - 14.0 * 86_400.0 / 3.0;
    assert!(issued > syncline_common::unix_seconds() as f64 + 3600.0, "the node's clock is not ahead");

    node.ok(&["pause", "main"]);
    assert_eq!(until(&http, LAG, |_| true).of(LAG), Some(0.0), "nothing is waiting yet");
    source.sql("INSERT INTO t VALUES (0)");
    let paused = until(&http, LAG, |lag| lag > 1.0);
    assert!(paused.of(LAG) < Some(3600.0), "two clocks were compared");
    assert_eq!(shares(&paused), [Some(0.0), Some(0.0), paused.of(LAG)]);
    assert_eq!(paused.of(r#"link_state{link="main",state="paused"}"#), Some(1.0));
    node.ok(&["resume", "main"]);
    until(&http, LAG, |lag| lag == 0.0);

    let sender = Frozen(Pid::from_raw(source.number("SELECT pid FROM pg_stat_replication") as i32));
    kill(sender.0, Signal::SIGSTOP).unwrap();
    source.sql("INSERT INTO t SELECT generate_series(1, 5000)");
    let stalled = until(&http, LAG, |lag| lag > 0.0);
    assert_eq!(shares(&stalled), [stalled.of(LAG), Some(0.0), Some(0.0)]);
    drop(sender);
    node.wait();
    assert_eq!(shares(&until(&http, LAG, |lag| lag == 0.0)), [Some(0.0); 3]);
}

#[test]
fn counts_what_is_imported_and_shows_no_values() {
    let (source, target) = pair(TABLE, "");
    let (node, http) = run(Node::new(), &source, &target, "max_source_wal = '1MiB'\nimport.delay = '1ms'\n");
    assert_eq!(http.scrape().of(r#"link_planned_lag_seconds{link="main"}"#), Some(0.001));
    target.sql("INSERT INTO t VALUES (9, 'private')");
    source.sql("INSERT INTO t VALUES (1), (2), (3); UPDATE t SET note = 'x' WHERE id < 3; DELETE FROM t WHERE id = 1");
    node.wait();
    let scrape = http.scrape();
    let changes = |operation| scrape.of(&format!(r#"changes_total{{link="main",operation="{operation}"}}"#));
    assert_eq!(["insert", "update", "delete", "truncate"].map(changes), [3.0, 2.0, 1.0, 0.0].map(Some));
    assert_eq!(
        [r#"transactions_total{link="main"}"#, "batch_changes_sum"].map(|one| scrape.of(one)),
        [Some(3.0), Some(6.0)]
    );

    source.sql("INSERT INTO t VALUES (9, 'private'); INSERT INTO t SELECT generate_series(10, 20000)");
    until(&http, r#"conflict_waiting{link="main"}"#, |waits| waits == 1.0);
    let failed = until(&http, r#"link_single_copy{link="main"}"#, |single| single == 1.0);
    assert_eq!(failed.of(r#"link_state{link="main",state="failed"}"#), Some(1.0));
    assert!(!failed.0.contains("private") && !failed.0.contains(&source.name));
    node.ok(&["resolve", "main", "--keep", "source"]);
    until(&http, r#"conflicts_settled_total{link="main"}"#, |settled| settled == 1.0);
}

#[test]
fn a_link_that_is_cut_over_is_stopped_and_leaves_nothing_to_alert_on() {
    let (source, target) = pair(TABLE, "");
    let (node, http) = run(Node::new(), &source, &target, "");
    let retained = r#"source_retained_bytes{link="main"}"#;
    until(&http, retained, |_| true);
    node.ok(&["cutover", "main", "--yes"]);
    let scrape = http.scrape();
    let series = [r#"link_state{link="main",state="stopped"}"#, r#"link_error{link="main"}"#, retained, LAG];
    assert_eq!(series.map(|one| scrape.of(one)), [Some(1.0), Some(0.0), None, None]);
}

#[test]
fn refuses_what_it_cannot_serve() {
    let (http, mut node) = (Http::default(), Node::new());
    let words = ["coordinator", "--init", "--name", "c1", "--listen", &syncline_lab::free_address(), "--metrics"];
    assert_has(&node.fails(2, &[&words[..], &["0"]].concat()), &["--metrics", "a port of its own"]);
    let words = [&words[..], &[&http.0]].concat();
    node.launch(&words);
    eventually("it was ready", || http.status("/readyz") == 200);
    assert_has(&Node::new().fails(1, &words), &["cannot listen on TCP", "choose another --metrics"]);
    assert_eq!([http.status("/"), http.request("/metrics", &["--data", "x"]).0], [404, 405]);
}
