//! Import control: starts, events, pauses and stops, in both vocabularies.

use crate::lab::*;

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

#[test]
fn table_6_9_a_simultaneous_start_imports_from_start_up_and_a_stop_ends_the_session() {
    let link = Link::with("set startmode=trn");
    link.run("hdsstop").run("hdsstart -i --yes").write("1 2").is("importing by transaction with 2");
    link.write("3").run("hdsstop");
    assert_eq!(link.now(), "stopped by transaction with 3");
    link.write("4").run("hdsstart").is("importing by transaction with 4");
}

#[test]
fn table_6_10_a_timed_start_begins_after_breaktime_by_breakmode() {
    let mut link = Link::with("set startmode=spd set breaktime=01:30 set breakmode=tbl");
    link.run("hdsstop").run("hdsstart").write("1 2").is("paused by table with 0");
    let due = "(control ->> 'resumes_at')::int8";
    let left =
        link.target.number(&format!("SELECT {due} - extract(epoch FROM now())::int8 FROM syncline.target_links"));
    assert!((5300..=5400).contains(&left), "{left}");
    // All but two seconds of that pass, and a kill does not start the time anew.
    link.node.kill();
    link.target.sql(&format!("UPDATE syncline.target_links SET control = control::jsonb || jsonb_build_object('resumes_at', {due} - {left} + 2)"));
    link.node.start();
    link.is("importing by table with 2").write("3").run("hdsstop").is("stopped by table with 3");
}

#[test]
fn table_6_11_an_event_start_begins_at_the_restart_event() {
    let link = Link::with("set startmode=spd set eventretrn=1");
    link.run("hdsstop").run("hdsstart").write("1 e77 2").is("paused by transaction with 0");
    link.write("e1 3").is("importing by transaction with 3");
    link.write("4").run("hdsstop").is("stopped by transaction with 4");
    // The event that was used up does not start the next session.
    link.run("hdsstart").write("5").is("paused by transaction with 4");
}

#[test]
fn table_6_12_a_pending_pause_wins_over_a_switch_event() {
    let link = Link::with("set eventtbl=2");
    link.run("hdsstop").run("hdsstart").write("1").is("importing by transaction with 1");
    link.run("hdsrfctl -m spd").write("2 e2 3").is("paused by transaction with 2");
    link.run("hdsrfctl -m trn").write("4").is("importing by transaction with 4");
    link.write("5").run("hdsstop").is("stopped by transaction with 5");
}

#[test]
fn the_start_mode_holds_after_a_plain_stop_and_any_other_end_inherits_the_state() {
    let (source, target) = pair(&format!("{TABLE} INSERT INTO t VALUES (0)"), "");
    let mut link = Link::on((source, target), "set startmode=spd", "");
    link.write("1").is("paused by transaction with 1").run("hdsrfctl -m tbl").is("importing by table with 2");
    link.node.restart();
    link.write("2").is("importing by table with 3");
    link.run("stop --when immediate").is("stopped by table with 3").write("3");
    link.node.restart();
    link.is("stopped by table with 3").run("start").is("importing by table with 4");
    link.run("stop").run("start").write("4").is("paused by transaction with 4");
}

#[test]
fn a_command_restarts_import_after_an_error_and_so_does_a_later_event() {
    let link = Link::with("set eventretbl=1");
    link.target.sql("ALTER TABLE t ADD CONSTRAINT odd CHECK (id <> 2), ADD CONSTRAINT other CHECK (id <> 5)");
    link.write("1 e1 2 3").is("failed by transaction with 1");
    link.target.sql("ALTER TABLE t DROP CONSTRAINT odd");
    link.write("4").is("failed by transaction with 1").run("hdsrfctl -m trn").is("importing by transaction with 4");
    link.write("5").is("failed by transaction with 4");
    link.target.sql("ALTER TABLE t DROP CONSTRAINT other");
    link.run("hdeevent -n 1").is("importing by table with 5");
}

#[test]
fn a_restart_event_counts_only_after_the_pause() {
    let mut link = Link::on(pair(TABLE, TABLE), "set eventretrn=1 set eventspd=5", "");
    link.run("pause main").write("1 e5 2 e5 3").run("resume main").is("paused by transaction with 1");
    link.node.restart();
    // One event follows both pausing events, and so ends both pauses.
    link.is("paused by transaction with 1").write("e1 4").is("importing by transaction with 4");

    let held = Link::on(pair(TABLE, TABLE), "set eventretrn=1", "import.delay = \"1h\"");
    held.write("1 e1");
    eventually("the event had arrived", || held.node.ok(&["queue", "show"]).contains("event 1"));
    held.run("pause main")
        .write("2")
        .is("paused by transaction with 0")
        .run("event main 1")
        .is("importing by transaction with 0");
}

#[test]
fn each_way_to_pause_is_exact_and_reception_goes_on() {
    let link = Link::with("set eventspd=5");
    link.run("hdsrfctl -d main -m spd").write("1 e200 2").is("paused by transaction with 1");
    link.run("resume main").is("importing by transaction with 2");
    link.run("hdsrfctl -m immediate").write("3").is("paused by transaction with 2").run("resume main");
    // An event acts after its transaction.
    link.source
        .sql("BEGIN; INSERT INTO t VALUES (4); SELECT syncline.event(5, 'main'); INSERT INTO t VALUES (5); COMMIT");
    link.write("6").is("paused by transaction with 5");
    let status = link.node.link_status();
    assert_ne!(status["read_position"], status["write_position"]);
}

#[test]
fn events_switch_method_exactly_and_reset_the_counters_that_hdsstate_shows() {
    let link =
        Link::on(pair(TABLE, TABLE), "set eventtbl=2 set eventtrn=3 set eventcntreset=4", "import.connections = 2");
    link.run("pause main")
        .write("1),(70001),(140001),(210001 e9 e2 2),(70002),(140002),(210002 e3 3),(70003),(140003),(210003")
        .run("resume main")
        .is("importing by transaction with 12");
    assert_eq!(
        link.target.sql("SELECT count(DISTINCT xmin::text) FROM t GROUP BY id % 10 ORDER BY min(id)"),
        "1\n2\n1"
    );
    assert_has(&link.node.ok(&["hdsstate"]), &["transactions    3", "inserts         12", "method          trn"]);
    link.write("e4").source.sql("DELETE FROM t WHERE id < 3; UPDATE t SET id = 4 WHERE id = 3");
    link.run("wait").run("stop");
    let (state, position) =
        (link.node.ok(&["hdsstate", "-d", "main"]), link.node.link_status()["read_position"].clone());
    assert_has(
        &state,
        &[
            "transactions    2",
            "inserts         0",
            "updates         1",
            "deletes         2",
            position.as_str().unwrap(),
        ],
    );
    assert_eq!(link.node.link_status()["write_position"], position);
}

#[test]
fn raising_an_event_takes_a_grant_and_a_sound_code_and_link() {
    let link = Link::with("");
    let role = format!("guest_{}", link.source.name);
    let refused = |sql: &str| link.source.try_sql(sql).unwrap_err();
    assert_has(
        &refused(&format!("CREATE ROLE {role}; SET ROLE {role}; SELECT syncline.event(1)")),
        &["permission denied"],
    );
    link.source.sql(&format!("GRANT USAGE ON SCHEMA syncline TO {role}; GRANT EXECUTE ON FUNCTION syncline.event TO {role}; SET ROLE {role}; SELECT syncline.event(1)"));
    assert_has(&refused("SELECT syncline.event(256)"), &["from 1 to 255"]);
    assert_has(&refused("SELECT syncline.event(1, 'other')"), &["no link named other"]);
    assert_has(&link.node.fails(2, &["event", "main", "0"]), &["from 1 to 255"]);
}

#[test]
fn each_stop_ends_where_it_should_and_the_agent_keeps_draining_the_log() {
    let link = Link::alone("");
    link.run("hdsstop -t event").write("1 e9 2").is("stopped by transaction with 1");
    let (status, end) = (link.node.link_status(), link.write("3").source.sql("SELECT pg_current_wal_flush_lsn()"));
    let extracted = || {
        link.node.link_status()["extracted_position"].as_str().unwrap().parse::<syncline_common::Position>().unwrap()
    };
    eventually("the agent had read on", || extracted() >= end.parse().unwrap());
    assert_eq!(link.node.link_status()["write_position"], status["write_position"]);
    assert_has(&link.node.fails(1, &["resume", "main"]), &["is stopped"]);
    link.run("start").is("importing by transaction with 3");

    let waiting = || link.target.count("pg_stat_activity WHERE wait_event_type = 'Lock'");
    for (when, id, rows) in [("force", 4, 3), ("immediate", 5, 5)] {
        let blocker = link.target.session(&format!("BEGIN; INSERT INTO t VALUES ({id})"));
        link.write(&id.to_string());
        eventually("import was waiting", || waiting() == 1);
        std::thread::scope(|scope| {
            let stop = scope.spawn(|| link.run(&format!("hdsstop -t {when}")));
            eventually("it was told", || {
                if when == "force" { stop.is_finished() } else { link.node.log().contains("(Immediate)") }
            });
            assert_eq!((waiting(), stop.is_finished()), (i64::from(when != "force"), when == "force"));
            drop(blocker);
        });
        assert_eq!(link.now(), format!("stopped by transaction with {rows}"));
        link.run("start").is(&format!("importing by transaction with {id}"));
    }
}

#[test]
fn a_stop_with_a_wait_time_drains_the_queue_when_the_source_is_gone() {
    let (here, there) = (Postgres::start(""), Postgres::start(""));
    let link = Link::on((here.database(TABLE), there.database(TABLE)), "", "");
    link.run("pause main").write("1 2").is("paused by transaction with 0");
    here.sandbox.control(&["stop"]).unwrap();
    link.run("resume main").run("hdsstop -q 1");
    assert_eq!(link.now(), "stopped by transaction with 2");
}

#[test]
fn an_initial_start_needs_all_stopped_a_partial_one_leaves_the_rest_and_neither_discards_unasked() {
    let (pairs, mut node) = ([(); 2].map(|()| pair(TABLE, TABLE)), Node::new());
    node.redefine(&(definition("a", &pairs[0].0, &pairs[0].1) + &definition("b", &pairs[1].0, &pairs[1].1)));
    node.wait();
    let slots = || [0, 1].map(|at| node.status()["links"][at]["slot"].clone());
    let first = slots();
    assert_has(&node.fails(2, &["hdsrfctl", "-m", "trn"]), &["several links"]);
    assert_has(&node.fails(1, &["hdsstart", "-i", "--yes"]), &["is not stopped"]);
    node.ok(&["pause", "a"]);
    pairs[0].0.sql("INSERT INTO t VALUES (1)");
    eventually("it was queued", || node.ok(&["queue", "show", "a"]).contains("insert"));
    assert_has(&node.fails(1, &["hdsstart", "-i", "-D", "a", "--yes"]), &["not imported", "-f"]);
    node.ok(&["hdsstart", "-i", "-D", "a", "-f", "--yes"]);
    node.wait();
    let second = slots();
    assert!(second[0] != first[0] && second[1] == first[1]);
    node.ok(&["hdsstop"]);
    node.ok(&["hdsstart", "-i", "--yes"]);
    node.wait();
    assert!(slots()[0] != second[0] && slots()[1] != second[1]);
    assert_equal(&pairs[0].0, &pairs[0].1, "");
}

#[test]
fn a_source_initialized_alone_is_refused_with_its_code_unless_the_check_is_off() {
    for wipe in ["", "DROP SCHEMA syncline CASCADE; DROP PUBLICATION SLOT;"] {
        let mut link = Link::with("");
        let slot = link.write("1").is("importing by transaction with 1").node.link_status()["slot"]
            .as_str()
            .unwrap()
            .to_string();
        link.node.halt();
        eventually("the slot was dropped", || {
            link.source.try_sql(&format!("SELECT pg_drop_replication_slot('{slot}')")).is_ok()
        });
        link.write("2").source.sql(&wipe.replace("SLOT", &slot));
        link.node.start();
        eventually("it was refused", || link.node.log().contains("KFRB02003-E, detail code 5"));
        link.node.file("impenv", "set extract_init=nocheck");
        link.node.restart();
        link.run("wait").write("3").run("wait");
        assert_eq!(link.target.sql("SELECT array_agg(id ORDER BY id) FROM t"), "{1,3}");
    }
}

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

#[test]
fn the_state_moves_with_the_link_to_another_worker() {
    let ((source, target), mut cluster) = (pair(TABLE, TABLE), Cluster::on_loopback(&["c1", "a1", "w1", "w2"]));
    cluster.apply(
        &(definition("main", &source, &target)
            + "import.on_event = { 1 = \"resume\", 2 = \"switch-table\", 5 = \"pause\" }"),
    );
    cluster.admin.wait();
    source
        .sql("SELECT syncline.event(2); INSERT INTO t VALUES (1); SELECT syncline.event(5); INSERT INTO t VALUES (2)");
    let stands = |cluster: &Cluster, state: &str| {
        cluster.admin.link_status()["state"] == state && cluster.admin.link_status()["method"] == "table"
    };
    eventually("it had paused", || stands(&cluster, "paused"));
    let first = cluster.the("worker");
    cluster.nodes.remove(&first);
    eventually("the other worker held the pause", || cluster.the("worker") != first && stands(&cluster, "paused"));
    assert_eq!(target.count("t"), 1);
    cluster.admin.ok(&["event", "main", "1"]);
    cluster.admin.wait();
    assert!(stands(&cluster, "importing") && target.count("t") == 2);
}

#[test]
fn queue_show_prints_what_waits_as_text_and_as_json_lines() {
    let table = "CREATE TABLE t (id int PRIMARY KEY, n numeric, v text, at date)";
    let link = Link::on(pair(table, table), "set startmode=spd", "");
    link.source.sql("INSERT INTO t VALUES (1, 1.10, E'a\\nb', '2020-01-02'); UPDATE t SET id = 2, v = NULL; DELETE FROM t; TRUNCATE t; SELECT syncline.event(7)");
    eventually("it was queued", || link.node.ok(&["queue", "show"]).contains("event 7"));
    let text = link.node.ok(&["queue", "show", "main"]);
    let expected = [
        r#"insert public.t {"id":1,"n":1.10,"v":"a\nb","at":"2020-01-02"}"#,
        r#"update public.t {"id":1} -> {"id":2,"n":1.10,"v":null,"at":"2020-01-02"}"#,
        r#"delete public.t {"id":2}"#,
        "truncate public.t",
        "event 7",
    ];
    assert_eq!(text.lines().map(|line| line.splitn(3, ' ').last().unwrap()).collect::<Vec<_>>(), expected);
    let lines = link.node.ok(&["queue", "show", "--json", "--limit", "2"]);
    let lines: Vec<serde_json::Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((lines.len(), &lines[0]["new"]["v"], &lines[1]["old"]["id"]), (2, &"a\nb".into(), &1.into()));
    assert_eq!(link.run("resume main").run("wait").node.ok(&["queue", "show"]), "");
}

#[test]
fn the_binary_answers_to_the_hds_names_and_a_wrong_operand_has_its_file_and_line() {
    let link = Link::with("");
    let alias = link.node.home.path().join("hdsstate");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_syncline"), &alias).unwrap();
    let output = std::process::Command::new(alias).arg("--data-dir").arg(link.node.data()).output().unwrap();
    assert_has(&String::from_utf8_lossy(&output.stdout), &["link main", "read position"]);
    link.node.file("impenv", "\u{feff}# first\r\n\r\nset startmode=spd\tset eventretrm=1\r\n");
    let file = link.node.home.path().join("links.toml").display().to_string();
    assert_has(&link.node.fails(2, &["check", "-f", &file]), &["impenv, line 3", "did you mean `eventretrn`?"]);
}

#[test]
fn a_restart_event_is_found_behind_full_queues_and_while_disconnected() {
    let table = "CREATE TABLE t (id int PRIMARY KEY, pad text)";
    let link =
        Link::on(pair(table, table), "set startmode=spd set eventretrn=1 set discintvl=1", "queue.limit = \"1MiB\"");
    link.source.sql("DO $$ BEGIN FOR i IN 1..90 LOOP INSERT INTO t SELECT i * 1000 + g, md5(i || '.' || g) FROM generate_series(1, 1000) g; COMMIT; END LOOP; END $$");
    eventually("it had disconnected", || {
        link.target.count("pg_stat_activity WHERE datname = current_database() AND application_name = 'syncline'") == 0
    });
    link.write("e1");
    eventually("it had imported them", || link.now() == "importing by transaction with 90000");
}

#[test]
fn a_plain_stop_goes_through_a_pause_that_a_later_event_ends() {
    let link = Link::on(pair(TABLE, TABLE), "set eventspd=5 set eventretrn=1", "import.delay = \"1s\"");
    link.write("1 e5 2 e1 3 e5 4").run("stop");
    assert_eq!(link.now(), "stopped by transaction with 3");
}
