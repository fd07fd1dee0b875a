//! Schema changes on the source: the link follows them or stops, and never goes on with wrong rows.

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text, n int); INSERT INTO t VALUES (1, 'a', 150);";

#[test]
fn a_change_that_cannot_be_followed_stops_the_link_and_its_remedy_works() {
    let (source, target) = pair(TABLE, "");
    let node = Node::link(&source, &target);
    for (table, change, named) in [
        (
            "t",
            "ALTER TABLE t ALTER n TYPE numeric USING n / 100.0; INSERT INTO t VALUES (2, 'b', 0.5)",
            "a new type for column n",
        ),
        ("t", "ALTER TABLE t ALTER v TYPE text USING upper(v)", "was rewritten when column v was altered"),
        ("t", "ALTER TABLE t ADD at timestamptz DEFAULT now()", "gained a column at whose values are not in the log"),
        ("t", "ALTER TABLE t DROP v; ALTER TABLE t ADD v text", "gained a column v"),
        ("t", "CREATE TABLE base (); ALTER TABLE t INHERIT base", "was attached or detached"),
        ("t", "ALTER TABLE t RENAME TO u; INSERT INTO u (id) VALUES (3)", "was renamed to public.u"),
        ("u", "DROP TABLE u; CREATE TABLE u AS SELECT 'reborn' AS k", "was dropped"),
    ] {
        source.sql(change);
        assert_has(&node.fails(1, &["wait"]), &[named, "drop the table on the target"]);
        target.sql(&format!("DROP TABLE {table}"));
        node.ok(&["start"]);
        node.wait();
        assert_equal(&source, &target, "");
    }
}

#[test]
fn an_added_column_is_followed_once_the_target_has_it() {
    let (source, target) = pair(TABLE, "");
    let node = Node::link(&source, &target);
    source.sql("INSERT INTO t VALUES (2); ALTER TABLE t ADD extra regtype; UPDATE t SET extra = 't'");
    assert_has(&node.fails(1, &["wait"]), &["public.t", "no column extra"]);
    assert_eq!(target.count("t"), 2);
    target.sql("ALTER TABLE t ADD extra regtype");
    node.ok(&["start"]);
    node.wait();
    source.sql("ALTER TABLE t DROP n; INSERT INTO t VALUES (3, 'c', 't')");
    node.wait();
    assert_equal(&source, &target, "SELECT id, v, extra FROM t ORDER BY id");
    source.sql("ALTER TABLE t ADD n int");
    assert_has(&node.fails(1, &["wait"]), &["gained a column n"]);
}

#[test]
fn a_new_table_or_partition_is_copied_and_followed() {
    let (source, target) =
        pair("CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE INDEX ON p ((id + 1))", "");
    let node = Node::link(&source, &target);
    source.sql(
        "CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1);
         CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE later (id serial, m mood, p int REFERENCES p); INSERT INTO later (m, p) VALUES ('ok', 1)",
    );
    node.wait();
    source.sql("INSERT INTO p VALUES (2); UPDATE later SET p = 2");
    node.wait();
    assert_equal(&source, &target, "TABLE p ORDER BY 1; TABLE later; SELECT last_value FROM later_id_seq");
    assert_equal(&source, &target, "SELECT indexname FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1");
}

#[test]
fn a_table_that_loses_its_key_can_still_be_written_on_the_source() {
    let (source, target) =
        pair(&format!("{TABLE} CREATE TABLE d (id int PRIMARY KEY DEFERRABLE); INSERT INTO d VALUES (1)"), "");
    let mut node = Node::link(&source, &target);
    node.halt();
    source.sql("UPDATE d SET id = 2; BEGIN; ALTER TABLE t DROP CONSTRAINT t_pkey; UPDATE t SET v = 'b'; COMMIT; UPDATE t SET id = 9");
    node.start();
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn setting_an_identity_waits_its_turn_without_holding_up_the_application() {
    let server = Postgres::start("");
    let (source, target) = (server.database("CREATE TABLE t (a int)"), server.database(""));
    let reader = source.session("BEGIN; TABLE t");
    let node = Node::defined(&source, &target, "");
    eventually("status named the table", || node.attempt(&["status"]).out.contains("replica identity of public.t"));
    source.sql("SET lock_timeout = '20s'; INSERT INTO t VALUES (1); UPDATE t SET a = 2");
    drop(reader);
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_key_that_is_swapped_leaves_another_publication_working() {
    let (source, target) = pair(&format!("{TABLE} CREATE PUBLICATION theirs FOR TABLE t (id, n)"), "");
    let node = Node::link(&source, &target);
    source.sql("BEGIN; ALTER TABLE t DROP CONSTRAINT t_pkey; ALTER TABLE t ADD PRIMARY KEY (id, n); COMMIT; UPDATE t SET v = 'b'");
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn polling_sequences_never_deadlocks_the_application() {
    let server = Postgres::start("");
    let (source, target) =
        (server.database("CREATE TABLE a (id serial); CREATE TABLE b (id serial)"), server.database(""));
    let node = Node::link(&source, &target);
    source.sql("BEGIN; TRUNCATE b RESTART IDENTITY; SELECT pg_sleep(4); TRUNCATE a RESTART IDENTITY; COMMIT");
    node.wait();
}

#[test]
fn a_table_that_is_replaced_on_the_target_is_copied_again_and_never_without_its_key() {
    let (source, target) = pair(TABLE, "");
    let mut node = Node::link(&source, &target);
    node.halt();
    target.sql("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, v text, n bigint)");
    node.start();
    node.wait();
    assert_equal(&source, &target, "");

    node.halt();
    target.sql("ALTER TABLE t RENAME TO backup");
    node.start();
    assert_eq!(node.exit(), 1);
    assert_has(&node.log(), &["cannot create constraint public.t t_pkey", "already exists"]);
}
