//! Mending a target that has gone wrong, and dropping a link whose database has gone.

use std::sync::atomic::{AtomicBool, Ordering};

use syncline_lab::*;

const TABLES: &str = "CREATE TABLE t (id serial PRIMARY KEY, n int); CREATE TABLE keyless (n int);
    INSERT INTO t (n) SELECT 0 FROM generate_series(1, 100);";

#[test]
fn readers_never_see_a_table_empty_while_it_is_copied_again_and_the_others_flow() {
    let server = Postgres::start("");
    let source = server.database(&format!(
        "{} CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10);
         CREATE TABLE high PARTITION OF p DEFAULT; INSERT INTO p SELECT generate_series(1, 30000);",
        Bank::SCHEMA
    ));
    let target = server.database("");
    let node =
        Node::defined(&source, &target, &(rule("main", "from = 'p'") + &rule("main", "from = 'p'; to = 'flat'")));
    node.wait();
    target.sql("UPDATE flat SET id = -id WHERE id IN (1, 20); UPDATE p SET id = -id WHERE id = 20");
    assert_has(&node.fails(2, &["recopy", "main", "nothing", "--yes"]), &["matches nothing"]);
    assert_has(&node.fails(1, &["recopy", "main", "p"]), &["public.high, public.low", "nothing was changed"]);

    let (bank, stopping) = (Bank::open(&source, &target), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let _stopper = Stopper(&stopping);
        scope.spawn(|| {
            while !stopping.load(Ordering::Relaxed) {
                let counts = target.sql(&"SELECT (SELECT count(*) FROM p), (SELECT count(*) FROM flat);".repeat(10));
                assert!(counts.lines().all(|line| line == "30000|30000"), "{counts}");
            }
        });
        let mut obstacle = target.session("BEGIN; LOCK flat IN SHARE MODE");
        node.ok(&["recopy", "main", "p", "flat", "--yes"]);
        bank.flows();
        obstacle.run("COMMIT");
        node.wait();
    });
    bank.close();
    assert_eq!((target.count("flat WHERE id < 0"), target.count("p WHERE id < 0")), (0, 0));
    node.ok(&["verify", "main"]);
}

#[test]
fn a_repair_settles_every_conflict_of_a_failed_link_and_doubles_nothing() {
    for method in ["transaction", "table"] {
        let (source, target) = pair(TABLES, "");
        let node = Node::defined(&source, &target, &format!("import.method = '{method}'"));
        node.wait();
        target.sql("DELETE FROM t WHERE id < 50");
        source.sql("UPDATE t SET n = 1; INSERT INTO keyless VALUES (1); INSERT INTO t (n) VALUES (2)");
        node.fails(1, &["wait"]);
        node.ok(&["verify", "main", "--repair", "--yes"]);
        source.sql("INSERT INTO keyless VALUES (2)");
        node.wait();
        assert_equal(&source, &target, "");
    }
}

#[test]
fn a_repair_copies_a_table_again_in_which_too_many_rows_differ() {
    let (source, target) = pair(&format!("{TABLES} INSERT INTO keyless SELECT generate_series(1, 100001)"), "");
    let node = Node::link(&source, &target);
    target.sql("TRUNCATE keyless; DELETE FROM t WHERE id = 1");
    assert_has(&node.ok(&["verify", "main", "--repair", "--yes"]), &["100001 missing", "copies the table again"]);
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_target_restored_from_before_the_queues_is_told_what_to_run_and_mended_by_it() {
    let server = Postgres::start("");
    let (source, target) = (server.database(TABLES), server.database(""));
    let mut node = Node::link(&source, &target);
    node.halt();
    server.admin().sql(&format!("CREATE DATABASE backup TEMPLATE {}", target.name));
    node.start();
    source.sql("DELETE FROM t WHERE id = 1; INSERT INTO t (n) VALUES (1); INSERT INTO keyless VALUES (1)");
    let written = source.sql("SELECT pg_current_wal_lsn()");
    node.wait();
    eventually("the slot moved on", || {
        source.count(&format!("pg_replication_slots WHERE confirmed_flush_lsn >= '{written}'")) == 1
    });
    node.halt();
    ["agent", "worker"].iter().for_each(|role| std::fs::remove_dir_all(node.data().join(role).join("queues")).unwrap());
    server.admin().sql(&format!("DROP DATABASE {0} (FORCE); ALTER DATABASE backup RENAME TO {0}", target.name));

    node.start();
    assert_has(&node.fails(1, &["wait"]), &["`syncline verify main --repair`"]);
    node.ok(&["verify", "main", "--repair", "--yes"]);
    assert_eq!(target.number("SELECT last_value FROM t_id_seq"), 101);
    source.sql("INSERT INTO keyless VALUES (2)");
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn drop_cleans_the_side_that_is_left_when_the_other_is_gone() {
    for gone in [0, 1] {
        let (source, target) = pair(TABLES, "");
        let (mut node, sides) = (Node::link(&source, &target), [&source, &target]);
        node.halt();
        eventually("the slot was free", || {
            source.count("pg_replication_slots WHERE active AND database = current_database()") == 0
        });
        source.server.admin().sql(&format!("DROP DATABASE {} (FORCE)", sides[gone].name));
        let outcome = node.attempt(&["drop", "main", "--yes"]);
        assert_has(&outcome.err, &["is left as it is", ["pg_drop_replication_slot", "syncline.target_links"][gone]]);
        let left = sides[1 - gone];
        let traces = [
            left.slots(),
            left.count("pg_namespace WHERE nspname = 'syncline'"),
            left.count("pg_class WHERE relreplident = 'f'"),
        ];
        assert_eq!((outcome.code, traces), (0, [0; 3]));
    }
}
