//! Stops and initial starts.

use super::*;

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
fn a_plain_stop_goes_through_a_pause_that_a_later_event_ends() {
    let link = Link::on(pair(TABLE, TABLE), "set eventspd=5 set eventretrn=1", "import.delay = \"1s\"");
    link.write("1 e5 2 e1 3 e5 4").run("stop");
    assert_eq!(link.now(), "stopped by transaction with 3");
}
