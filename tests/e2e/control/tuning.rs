//! What shapes a batch, and holds one up.

use super::*;

#[test]
fn commit_intervals_cap_a_target_transaction_and_never_split_one_of_the_source() {
    let link = Link::with("set cmtintvl=3");
    link.run("pause main").write("1 2 3 4 5 6 7").is("paused by transaction with 0").run("resume main").run("wait");
    assert_eq!(link.commits(), [3, 3, 1]);

    let link =
        Link::on(pair(TABLE, TABLE), "set startmode=tbl set cmtintvl=3 set tblcmtintvl=2", "import.connections = 1");
    link.run("pause main").write("1 2 3 4 5").is("paused by table with 0").run("resume main").run("wait");
    assert_eq!(link.commits(), [2, 2, 1]);

    let link = Link::with("set reflect_trn_max_sqlnum=4");
    link.run("pause main")
        .write("1),(2 3),(4 5 6),(7),(8),(9),(10),(11 12")
        .is("paused by transaction with 0")
        .run("resume main")
        .run("wait");
    assert_eq!(link.commits(), [4, 1, 6, 1]);
}

#[test]
fn commit_wait_time_shrinks_batches_that_stay_open_too_long() {
    let slow = "CREATE TABLE t (id int PRIMARY KEY, pad text CHECK (id % 50 > 0 OR pg_sleep(0.02)::text = ''))";
    let link = Link::on(
        pair("CREATE TABLE t (id int PRIMARY KEY, pad text)", slow),
        "set ref_wait_interval=100",
        "import.max_commit_wait = \"100ms\"",
    );
    link.run("pause main");
    link.source
        .sql("DO $$ BEGIN FOR i IN 1..4000 LOOP INSERT INTO t VALUES (i, repeat('x', 1000)); COMMIT; END LOOP; END $$");
    eventually("it was queued", || link.node.ok(&["queue", "show", "--limit", "4000"]).lines().count() == 4000);
    link.run("resume main").run("wait");
    let commits = link.commits();
    assert!(commits.len() > 8 && commits[commits.len() - 2] <= 300, "{commits:?}");
}

#[test]
fn discintvl_closes_an_idle_connection_and_sendintvl_gathers_changes_but_not_events() {
    for method in ["trn", "tbl"] {
        let link = Link::with(&format!("set discintvl=1 set startmode={method}"));
        let sessions = || {
            link.target.count("pg_stat_activity WHERE datname = current_database() AND application_name = 'syncline'")
        };
        for rows in 1..=2 {
            eventually("it had disconnected", || sessions() == 0);
            link.write(&rows.to_string());
            eventually("the row had arrived", || link.target.count("t") == rows);
        }
    }
    let link = Link::with("set sendintvl=3600");
    link.run("wait").write("1 2");
    eventually("they had waited on the agent", || link.node.link_status()["lag_seconds"].as_f64() > Some(1.0));
    assert_eq!(link.now(), "importing by transaction with 0");
    link.write("e9").is("importing by transaction with 2");
}

#[test]
fn a_lock_wait_and_a_deadlock_show_with_the_blocking_process_and_lose_nothing() {
    let link = Link::alone("");
    let mut user = link
        .target
        .session("SET application_name = culprit; SET deadlock_timeout = '1h'; BEGIN; INSERT INTO t VALUES (2)");
    let process = link.target.sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'culprit'");
    let mut other = link.target.session("BEGIN; INSERT INTO t VALUES (3)");
    link.source.sql("INSERT INTO t VALUES (1), (3), (2)");
    eventually("status named a holder", || {
        link.node.ok(&["status"]).contains("waits for a lock on the target, held by process")
    });
    std::thread::scope(|scope| {
        scope.spawn(|| user.run("INSERT INTO t VALUES (1)"));
        eventually("the user waited for import", || {
            link.target.count("pg_stat_activity WHERE wait_event_type = 'Lock'") == 2
        });
        other.run("ROLLBACK");
    });
    let held = format!("held by process {process} (role \"postgres\", application \"culprit\")");
    eventually("status named the user", || link.node.ok(&["status"]).contains(&held));
    assert_has(&link.node.ok(&["status"]), &["retried after a deadlock", &format!("blocked by process {process}")]);
    drop(user);
    link.is("importing by transaction with 3");
}

#[test]
fn a_delay_keeps_the_target_behind_by_that_time() {
    let table = "CREATE TABLE t (id int PRIMARY KEY, sent timestamptz DEFAULT clock_timestamp()";
    let link = Link::on(
        pair(&format!("{table})"), &format!("{table}, arrived timestamptz DEFAULT clock_timestamp())")),
        "",
        "import.delay = \"2s\"",
    );
    link.source.sql("INSERT INTO t VALUES (1); SELECT pg_sleep(1); INSERT INTO t VALUES (2)");
    link.run("wait");
    assert_eq!(link.target.sql("SELECT count(*), bool_and(arrived - sent >= '2s') FROM t"), "2|t");
}

#[test]
fn a_paused_import_under_load_keeps_the_sources_log_bounded_while_the_queue_grows() {
    let server = Postgres::start("");
    let table = "CREATE TABLE t (id int PRIMARY KEY, pad text)";
    let link =
        Link::on((server.database(table), server.database(table)), "set startmode=spd", "max_source_wal = \"4MiB\"");
    let held = "SELECT (pg_current_wal_lsn() - restart_lsn)::int8 FROM pg_replication_slots WHERE NOT temporary";
    let (start, mut queued) = (link.source.sql("SELECT pg_current_wal_lsn()"), 0);
    for round in 0..4 {
        link.source.sql(&format!(
            "INSERT INTO t SELECT {round} * 20000 + g, repeat(md5(g::text), 12) FROM generate_series(1, 20000) g"
        ));
        // A server logs a restart point every 15 s. A checkpoint logs one at once.
        eventually("the source had let go of its log", || link.source.number(&format!("CHECKPOINT; {held}")) < 4 << 20);
        eventually("the queue had grown", || {
            link.node.link_status()["import_queue_bytes"].as_u64().unwrap() > queued + 500_000
        });
        queued = link.node.link_status()["import_queue_bytes"].as_u64().unwrap();
    }
    assert!(link.source.number(&format!("SELECT pg_current_wal_lsn() - '{start}'")) > 32 << 20);
    assert_has(&link.node.ok(&["status"]), &["paused", "passed max_source_wal"]);
    link.run("resume main").run("wait");
    assert_equal(&link.source, &link.target, "");
}
