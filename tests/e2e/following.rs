//! Following the log: both gears, large transactions, back-pressure and conflicts.

use syncline_lab::*;

const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, n int, pad text); CREATE TABLE log (id int, writer int);";

/// About 25 MB of log from overlapping writers, with transactions that span ranges.
fn write_backlog(source: &Database, base: u32) {
    let mut long = source.session(&format!("BEGIN; INSERT INTO items VALUES ({base}, 0, 'opened first')"));
    std::thread::scope(|scope| {
        for writer in 0..4 {
            scope.spawn(move || {
                source.sql(&format!(
                    "SET synchronous_commit = off; DO $$ DECLARE k int; BEGIN FOR i IN 1..6000 LOOP
                       k := {base} + i * 4 + {writer};
                       INSERT INTO items VALUES (k, 0, repeat(md5(k::text), 20)); INSERT INTO log VALUES (k, {writer});
                       UPDATE items SET n = n + 1 WHERE id = k - 8; DELETE FROM items WHERE id = k - 400 AND i % 3 = 0;
                       IF i % 7 = 0 THEN ROLLBACK; ELSIF i % 2 = 0 THEN COMMIT; END IF;
                     END LOOP; END $$"
                ))
            });
        }
    });
    long.run("INSERT INTO log VALUES (0, -1); COMMIT");
}

#[test]
fn a_backlog_is_read_in_ranges_and_then_the_stream_takes_over() {
    let server = Postgres::start("");
    let (source, target) = (server.database(ITEMS), server.database(ITEMS));
    let mut node = Node::link(&source, &target);
    node.halt();
    write_backlog(&source, 1000);
    node.start();
    node.wait();
    assert!(node.log().matches("read a range").count() >= 2);
    assert_equal(&source, &target, "");
    assert_eq!(node.link_status()["replays"], 0);

    eventually("it streamed, with no lane left", || node.link_status()["gear"] == "stream" && source.slots() == 1);
    source.sql("DELETE FROM log WHERE writer = 2");
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_leap_ends_soon_after_a_huge_transaction_or_after_log_that_only_looked_like_one() {
    let server = Postgres::start("");
    let (source, target, other) = (server.database(ITEMS), server.database(ITEMS), server.database(ITEMS));
    let mut node = Node::link(&source, &target);
    for (writer, base) in [(&source, 1_000_000), (&other, 2_000_000)] {
        node.halt();
        let before = node.log().len();
        writer.sql("INSERT INTO items SELECT -g, 0, repeat('x', 1000) FROM generate_series(1, 40000) AS g");
        let reached = source.sql(&format!(
            "DO $$ BEGIN FOR i IN 1..3000 LOOP INSERT INTO items VALUES ({base} + i, 0); COMMIT; END LOOP; END $$;
             SELECT pg_current_wal_lsn()"
        ));
        node.start();
        node.wait();
        assert_has(&node.log()[before..], &["stride=Leap", "stride=Landing"]);
        assert_equal(&source, &target, "");
        let passed = format!("pg_replication_slots WHERE restart_lsn < '{reached}'");
        eventually("the slot had left all that behind", || {
            source.sql("CHECKPOINT").is_empty() && source.count(&passed) == 0
        });
    }
}

#[test]
fn with_no_spare_slot_the_stream_does_it_all() {
    let server = Postgres::start("max_replication_slots = 2");
    let (source, target) = (server.database(ITEMS), server.database(ITEMS));
    let mut node = Node::link(&source, &target);
    node.halt();
    write_backlog(&source, 1000);
    node.start();
    node.wait();
    assert_has(&node.log(), &["no replication slot is spare"]);
    assert!(!node.log().contains("read a range"));
    assert_equal(&source, &target, "");
}

#[test]
fn a_long_import_has_a_second_session_that_ends_with_it() {
    let slow = "CREATE TABLE t (id int PRIMARY KEY CHECK (pg_sleep(id)::text = ''))";
    let (source, target) = pair("CREATE TABLE t (id int PRIMARY KEY)", slow);
    let _node = Node::link(&source, &target);
    let nudging = "pg_stat_activity WHERE datname = current_database() AND query ^@ 'SELECT pg_current_xact_id'";
    eventually("the copy's had ended", || target.count(nudging) == 0);
    source.sql("INSERT INTO t VALUES (3)");
    eventually("it had begun", || target.count(nudging) == 1);
    eventually("it had ended", || target.count(nudging) == 0);
    assert_eq!(target.count("t"), 1);
}

#[test]
fn the_slot_moves_on_while_only_other_tables_are_written() {
    let (source, target) = pair(ITEMS, ITEMS);
    let node = Node::defined(&source, &target, "exclude = [\"log\"]");
    node.wait();
    let end = source.sql("INSERT INTO log SELECT generate_series(1, 20000); SELECT pg_current_wal_flush_lsn()");
    let passed = format!("pg_replication_slots WHERE database = current_database() AND confirmed_flush_lsn >= '{end}'");
    eventually("the slot passed them", || source.count(&passed) == 1);
    assert_eq!(target.count("log"), 0);
}

#[test]
fn a_transaction_larger_than_memory_and_queue_arrives_whole_through_a_kill() {
    let server = Postgres::start("");
    let (source, target) = (server.database(ITEMS), server.database(ITEMS));
    let mut node = Node::defined(&source, &target, "queue = { limit = \"1MiB\" }");
    node.wait();
    source.sql("ALTER TABLE items ALTER pad SET STORAGE EXTERNAL; INSERT INTO items SELECT g, g, repeat(md5(g::text), 300) FROM generate_series(1, 32000) g");
    source.sql("DO $$ BEGIN INSERT INTO items VALUES (0, 0, repeat('x', 500000)); FOR i IN 1..800 LOOP UPDATE items SET n = i WHERE id = 0; END LOOP; DELETE FROM items WHERE id = 0; END $$");
    eventually("part of it had arrived", || node.link_status()["import_queue_bytes"].as_u64() > Some(1 << 20));
    node.restart();
    eventually("it showed", || {
        let rows = target.count("items");
        assert!(rows == 0 || rows == 32000, "a reader saw {rows} rows");
        rows > 0
    });
    node.wait();
    assert_equal(&source, &target, "");
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    let peak_kib: u64 = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kib < 256 << 10, "it took {peak_kib} KiB for 300 MB of rows");
}

#[test]
fn full_queues_push_back_on_the_source_and_lose_nothing() {
    let server = Postgres::start("");
    let (source, target) = (server.database(ITEMS), server.database(ITEMS));
    let node = Node::defined(&source, &target, "queue = { limit = \"1MiB\" }");
    node.wait();
    let lock = target.session("BEGIN; LOCK items");
    source.sql(
        "DO $$ BEGIN FOR i IN 1..300 LOOP
           INSERT INTO items SELECT i * 100 + g, 0, (SELECT string_agg(md5((i * g + h)::text || g), '') FROM generate_series(1, 10) h)
           FROM generate_series(1, 100) g; COMMIT; END LOOP; END $$",
    );
    let bytes = |queue: &str| node.link_status()[queue].as_u64().unwrap();
    eventually("both queues were full", || {
        bytes("extraction_queue_bytes") >= 1 << 20 && bytes("import_queue_bytes") >= 1 << 20
    });
    eventually("the lag showed", || {
        node.link_status()["lag_seconds"].as_f64() > Some(2.0) && bytes("lag_bytes") > 8 << 20
    });
    assert!(bytes("extraction_queue_bytes") < 2 << 20 && bytes("import_queue_bytes") < 2 << 20);
    drop(lock);
    node.wait();
    assert_equal(&source, &target, "");
    assert_eq!(node.link_status()["lag_seconds"], 0.0);
}

#[test]
fn a_conflict_stops_import_exactly_before_its_transaction() {
    for (harm, change, named) in [
        (
            "INSERT INTO items VALUES (-1)",
            "INSERT INTO items VALUES (-1); DELETE FROM items WHERE id = -1",
            "insert of row (id)=(-1)",
        ),
        ("DELETE FROM items WHERE id = 0", "UPDATE items SET n = 1 WHERE id = 0", "update of row (id)=(0)"),
    ] {
        let (source, target) = pair(&format!("{ITEMS} INSERT INTO items VALUES (0)"), "");
        let mut node = Node::link(&source, &target);
        node.halt();
        target.sql(harm);
        let fill = |from: u32| format!("INSERT INTO items SELECT generate_series({from}, {from} + 999);");
        source.sql(&format!("{} BEGIN; {} {change}; COMMIT; {}", fill(1), fill(1001), fill(2001)));
        node.start();
        assert_has(&node.fails(1, &["wait"]), &[named, "public.items", "syncline start main"]);
        assert_eq!((node.link_status()["state"].as_str(), target.count("items WHERE id > 0")), (Some("failed"), 1000));
        target.sql("DELETE FROM items WHERE id = -1; INSERT INTO items VALUES (0) ON CONFLICT DO NOTHING");
        node.ok(&["start", "main"]);
        node.wait();
        assert_equal(&source, &target, "");
    }
}

#[test]
fn a_column_retyped_on_the_target_is_noticed_before_binary_rows_go_in() {
    let (source, target) = pair(ITEMS, ITEMS);
    let node = Node::link(&source, &target);
    let fill =
        |from: u32| source.sql(&format!("INSERT INTO items SELECT g, g FROM generate_series({from}, {from} + 999) g"));
    fill(1);
    node.wait();
    target.sql("ALTER TABLE items ALTER n TYPE real");
    fill(1001);
    node.wait();
    assert_equal(&source, &target, "SELECT sum(n::int) FROM items");
}

#[test]
fn status_counts_changes_and_the_log_can_be_json() {
    let (source, target) = pair(ITEMS, ITEMS);
    let mut node = Node::new();
    node.launch(&["run", "--source", &source.url(), "--target", &target.url(), "--log-format", "json"]);
    node.wait();
    source.sql("INSERT INTO items VALUES (1), (2), (3); UPDATE items SET n = 1 WHERE id < 3; DELETE FROM items WHERE id = 1; TRUNCATE log");
    node.wait();
    node.restart();
    node.wait();
    let (status, link) = (node.status(), node.link_status());
    assert_eq!(
        link["counts"],
        serde_json::json!({"transactions": 4, "inserts": 3, "updates": 2, "deletes": 1, "truncates": 1, "settled": 0})
    );
    assert_eq!((&link["name"], &link["state"], &link["error"]), (&"main".into(), &"importing".into(), &().into()));
    assert_eq!((status["nodes"].as_array().unwrap().len(), &status["leader"]), (3, &"local".into()));
    let lines: Vec<serde_json::Value> = node.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "importing" && line["span"]["side"] == "target"));
}

#[test]
fn the_demo_ends_by_itself_with_both_sides_equal() {
    assert_has(
        &Node::new().ok(&["demo", "--duration", "1s"]),
        &["100000 accounts holding 100000000", "Both sides are equal.", "a total of 2000000 at every one"],
    );
}
