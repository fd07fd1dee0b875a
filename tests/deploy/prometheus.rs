//! The alert rules and the dashboard, in a real Prometheus.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use syncline_common::monitor::catalog;
use syncline_lab::{Cluster, Http, Node, Shards, assert_has, eventually};

use crate::{checkout, printed, read};

struct Prometheus {
    process: Child,
    http: Http,
}

impl Prometheus {
    /// It has the shipped rules, but for how long a node must be down.
    fn start(home: &Node, targets: &[&str]) -> Self {
        let rules = home.file("alerts.yml", &read("deploy/prometheus/alerts.yml").replace("for: 30s", "for: 1s"));
        let settings = format!(
            "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: [{rules}]
scrape_configs: [{{job_name: syncline, static_configs: [{{targets: {targets:?}}}]}}]"
        );
        let (http, mut command) = (Http::default(), Command::new("prometheus"));
        command.args(["--config.file", &home.file("prometheus.yml", &settings), "--web.listen-address", &http.0]);
        command.args(["--log.level=error", "--storage.tsdb.path"]).arg(home.home.path().join("series"));
        Self { process: command.stdin(Stdio::null()).spawn().unwrap(), http }
    }

    /// The labels of the series that have a number.
    fn query(&self, query: &str) -> Vec<Value> {
        let (status, body) = self.http.request("/api/v1/query", &["--data-urlencode", &format!("query={query}")]);
        assert!(![400, 422].contains(&status), "{query}: {body}");
        let answer: Value = serde_json::from_str(&body).unwrap_or_default();
        let series = answer["data"]["result"].as_array().into_iter().flatten();
        series.filter(|one| one["value"][1] != "NaN").map(|one| one["metric"].clone()).collect()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// With the variables filled in, as Grafana would.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read("deploy/grafana/dashboards/syncline.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).map(|one| &one["expr"]);
    let lists = dashboard["templating"]["list"].as_array().unwrap().iter().filter(|list| list["type"] == "query");
    let fill = |query: &Value| {
        let query = query.as_str().unwrap();
        let query = match query.strip_prefix("label_values(").and_then(|inner| inner.rsplit_once(", ")) {
            Some((series, label)) => format!("count by ({label} ({series})"),
            None => query.into(),
        };
        query.replace("$job", "syncline").replace("$link", ".*").replace("$__rate_interval", "1m")
    };
    queries.chain(lists.map(|list| &list["query"])).map(fill).collect()
}

#[test]
fn scrapes_a_cluster_under_load_and_alerts_when_a_worker_is_killed() {
    let (shards, mut cluster) = (Shards::merged(), Cluster::on_loopback(&["c1", "c2", "a1", "w1", "w2"]));
    let mut pages = BTreeMap::<String, Http>::new();
    for (name, node) in &mut cluster.nodes {
        node.env.push(("SYNCLINE_METRICS".into(), pages.entry(name.clone()).or_default().0.clone()));
        node.restart();
    }
    let prometheus = Prometheus::start(&cluster.admin, &Vec::from_iter(pages.values().map(|page| &*page.0)));
    eventually("every node was ready", || pages.values().all(|page| page.status("/readyz") == 200));
    cluster.apply(&shards.definitions("100ms", ["", ""]));
    cluster.admin.wait();

    shards.under_load(|| {
        for query in dashboard_queries() {
            eventually(&format!("{query} returned data"), || !prometheus.query(&query).is_empty());
        }
        let names = prometheus.query(r#"count by (__name__) ({__name__=~"syncline_.*"})"#);
        for metric in catalog::ALL {
            let name = format!("{}{}", metric.name, if metric.buckets.is_empty() { "" } else { "_bucket" });
            assert!(names.iter().any(|found| found["__name__"] == name), "no node has {name}");
        }
        for page in pages.values() {
            let scrape = File::open(cluster.admin.file("scrape", &page.scrape().0)).unwrap();
            printed(Command::new("promtool").args(["check", "metrics"]).stdin(scrape));
        }
        let down = || prometheus.query(r#"ALERTS{alertname="SynclineNodeDown", alertstate="firing"}"#);
        eventually("every node was up", || down().is_empty());
        let worker = cluster.the("worker");
        cluster.node(&worker).kill();
        eventually("its alert fired", || down().iter().map(|alert| &alert["node"]).eq([&worker]));
        shards.flows();
    });

    // Of two coordinators, neither leads alone.
    cluster.node("c2").kill();
    eventually("the other was not ready", || pages["c1"].status("/readyz") == 503);
    assert_eq!(pages["c1"].status("/healthz"), 200);
    let scrape = pages["c1"].scrape();
    assert_eq!(
        [r#"raft_state{state="leader"}"#, r#"link_error{link="east"}"#].map(|one| scrape.of(one)),
        [Some(0.0), None]
    );
}

#[test]
fn the_rules_pass_their_unit_tests() {
    let promtool =
        |words: [&str; 3]| printed(Command::new("promtool").args(words).current_dir(checkout("deploy/prometheus")));
    assert_has(&promtool(["test", "rules", "alerts.test.yml"]), &["SUCCESS"]);
    assert_has(&promtool(["check", "config", "prometheus.yml"]), &["rules found"]);
}

#[test]
fn rules_tests_and_manual_agree_with_the_metrics() {
    let [rules, tests, manual] =
        ["deploy/prometheus/alerts.yml", "deploy/prometheus/alerts.test.yml", "docs/monitoring.md"].map(read);
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert_has(&rules, &[&format!("runbook: docs/monitoring.md#{}\n", alert.to_lowercase())]);
        assert_has(&manual, &[&format!("### {alert}\n")]);
        assert_has(&tests, &[alert]);
    }
    let known = BTreeSet::from_iter(catalog::ALL.iter().map(|metric| metric.name));
    for name in rules.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("syncline_")) {
        assert!(known.contains(name), "a rule uses {name}");
    }
    known.iter().for_each(|name| assert_has(&manual, &[&format!("`{}`", &name["syncline_".len()..])]));
}
