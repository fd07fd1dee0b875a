//! Starts, events and pauses, and what shows them.

use super::*;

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
    std::os::unix::fs::symlink(binary(), &alias).unwrap();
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
