//! A source that fails over to its standby. This needs PostgreSQL 17 or later.

use std::sync::atomic::{AtomicBool, Ordering};

use syncline_lab::*;

const WRITE: &str = "INSERT INTO t (v) SELECT repeat('x', 200) FROM generate_series(1, 500); UPDATE t SET v = 'y' WHERE id % 97 = 0 AND v <> 'y';";

/// The database on the primary and on its standby, the target, and a link that names both hosts.
fn linked() -> (Database, Database, Database, Node) {
    let (primary, target) = (
        Postgres::start("").database("CREATE TABLE t (id serial PRIMARY KEY, v text)"),
        Postgres::start("").database(""),
    );
    let standby = Database { server: primary.server.standby(), name: primary.name.clone() };
    let ports = [&standby, &primary].map(|side| side.server.sandbox.port);
    let source = format!("postgres://postgres@127.0.0.1:{},127.0.0.1:{}/{}", ports[0], ports[1], primary.name);
    let mut node = Node::new();
    node.launch(&["run", "--source", &source, "--target", &target.url()]);
    node.wait();
    eventually("the standby had the slot", || {
        primary.sql("SELECT pg_log_standby_snapshot(); INSERT INTO t DEFAULT VALUES");
        standby.count("pg_replication_slots WHERE synced AND NOT temporary") == 1
    });
    (primary, standby, target, node)
}

#[test]
fn the_link_follows_a_standby_that_is_promoted_under_load() {
    let (primary, standby, target, mut node) = linked();
    assert_has(&node.ok(&["status"]), &["synchronized_standby_slots is empty"]);
    primary.sql("ALTER SYSTEM SET synchronized_standby_slots = 'standby'; SELECT pg_reload_conf()");
    let stopping = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stopper = Stopper(&stopping);
        scope.spawn(|| {
            while !stopping.load(Ordering::Relaxed) {
                primary.sql(WRITE);
            }
        });
        eventually("rows flowed", || target.count("t") > 3000);
        // The primary goes on without its standby, far enough for a backlog that would be read by ranges.
        node.kill();
        standby.server.sandbox.control(&["--mode=fast", "stop"]).unwrap();
        primary.sql("INSERT INTO t (v) SELECT repeat('lost', 100) FROM generate_series(1, 30000)");
        node.start();
        eventually("the link read again", || {
            primary.count("pg_replication_slots WHERE slot_type = 'logical' AND active") > 0
        });
    });
    primary.server.sandbox.control(&["--mode=immediate", "stop"]).unwrap();
    standby.server.sandbox.control(&["start"]).unwrap();
    standby.server.sandbox.control(&["promote"]).unwrap();
    standby.sql(&format!("{WRITE} ALTER TABLE t ADD later int DEFAULT 1; {WRITE}"));
    node.wait();
    assert_equal(&standby, &target, "");

    // Another name for the same source needs no copy.
    let file = target.sql("SELECT pg_relation_filenode('t'), min(xmin::text::int8) FROM t");
    node.redefine(&definition("main", &standby, &target));
    standby.sql("INSERT INTO t DEFAULT VALUES");
    node.wait();
    assert_equal(&standby, &target, "");
    assert_eq!(target.sql("SELECT pg_relation_filenode('t'), min(xmin::text::int8) FROM t"), file);
}

#[test]
fn a_target_that_is_ahead_of_the_promoted_standby_stops_the_link_even_with_the_agents_queue_lost() {
    let (primary, standby, target, mut node) = linked();
    node.halt();
    standby.server.sandbox.control(&["--mode=fast", "stop"]).unwrap();
    node.start();
    primary.sql(WRITE);
    node.wait();
    node.halt();
    primary.server.sandbox.control(&["--mode=immediate", "stop"]).unwrap();
    standby.server.sandbox.control(&["start"]).unwrap();
    standby.server.sandbox.control(&["promote"]).unwrap();
    standby.sql(&WRITE.repeat(5));
    let witness = node.files().into_iter().find(|file| file.ends_with("source.json")).unwrap();
    std::fs::remove_dir_all(witness.parent().unwrap()).unwrap();

    node.start();
    assert_has(&node.fails(1, &["wait"]), &["a standby that was behind", "--init --force"]);
    node.ok(&["start", "main", "--init", "--force", "--yes"]);
    node.wait();
    assert_equal(&standby, &target, "");
}
