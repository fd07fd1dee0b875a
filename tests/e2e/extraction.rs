//! What is extracted and what is not: sequences, unlogged data, reorganizing, TRUNCATE, and very large changes.

use syncline_lab::*;

#[test]
fn a_sequence_counts_outside_transactions_and_never_moves_back() {
    let (source, target) = pair("CREATE SEQUENCE up; CREATE SEQUENCE down INCREMENT -1", "");
    let node = Node::link(&source, &target);
    let values = "SELECT (SELECT last_value FROM up), (SELECT last_value FROM down), (SELECT last_value + is_called::int FROM later)";
    source.sql("BEGIN; SELECT nextval('up'), nextval('down') FROM generate_series(1, 5); ROLLBACK; CREATE SEQUENCE later; SELECT setval('later', 40, false)");
    node.wait();
    assert_eq!(target.sql(values), "5|-5|40");
    source.sql("SELECT setval('up', 2), setval('down', -2), nextval('later')");
    node.wait();
    assert_eq!(target.sql(values), "5|-5|41");
}

#[test]
fn all_that_is_logged_arrives_and_the_rest_is_named() {
    let (source, target) = pair("CREATE TABLE t (id int PRIMARY KEY, data bytea)", "");
    let node = Node::link(&source, &target);
    source.sql(
        "COPY t FROM STDIN;\n1\t\\\\x00ff\n\\.\nSET session_replication_role = replica; INSERT INTO t VALUES (2, '');
        CREATE UNLOGGED TABLE cache (a int); SELECT lo_create(0)",
    );
    node.wait();
    assert_equal(&source, &target, "TABLE t ORDER BY 1");
    let named = [
        "unlogged tables are not replicated: public.cache",
        "large objects are not replicated",
        "max_slot_wal_keep_size is unlimited",
    ];
    eventually("status named them", || named.iter().all(|note| node.ok(&["status"]).contains(note)));
    assert_has(&node.ok(&["check", "--source", &source.url(), "--target", &source.server.database("").url()]), &named);
}

#[test]
fn reorganizing_changes_nothing_and_a_row_that_moves_arrives_once() {
    let (source, target) = pair(
        "CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10);
         CREATE TABLE high PARTITION OF p DEFAULT; INSERT INTO p SELECT g, repeat('x', 5000) FROM generate_series(1, 5) g",
        "",
    );
    let node = Node::link(&source, &target);
    source.sql("CREATE TABLE bare (id int); INSERT INTO bare VALUES (1); ALTER TABLE bare ADD n int DEFAULT 1");
    node.wait();
    let stored = "SELECT pg_relation_filenode('low'), pg_relation_filenode('low_pkey'), (SELECT xmin FROM bare), string_agg(xmin::text, ' ') FROM low";
    let before = target.sql(stored);
    source.sql("VACUUM FULL low, bare; CLUSTER low USING low_pkey; REINDEX TABLE low; REINDEX TABLE CONCURRENTLY low");
    node.wait();
    assert_eq!(target.sql(stored), before);
    source.sql("UPDATE p SET id = id + 7");
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_truncate_that_is_not_safe_stops_import_or_raises_an_event() {
    let (source, target) = pair(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE own (id int); INSERT INTO t VALUES (1); INSERT INTO own VALUES (1)",
        "",
    );
    let merging = rule("main", "from = 't'; mode = 'merge'");
    let mut node = Node::defined(&source, &target, &merging);
    node.wait();
    source.sql("BEGIN; TRUNCATE t, own; INSERT INTO t VALUES (2); COMMIT; INSERT INTO t VALUES (3)");
    assert_has(&node.fails(1, &["wait"]), &["public.t", "no constant"]);
    let operands = node.file("import.env", "set prg_eventno=9 set eventspd=9");
    node.redefine(&format!("{}import_env = '{operands}'\n{merging}", definition("main", &source, &target)));
    eventually("the event paused import", || node.link_status()["state"] == "paused");
    assert_eq!((target.count("t"), target.count("own")), (2, 0));
    node.ok(&["resume", "main"]);
    node.wait();
    assert_eq!(target.count("t"), 3);
}

#[test]
fn a_change_may_be_256_mebibytes_and_a_larger_one_waits_for_a_higher_limit() {
    let server = Postgres::start("");
    let table = "CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t ALTER v SET COMPRESSION lz4";
    let (source, target) = (server.database(table), server.database(table));
    let mut node = Node::defined(&source, &target, "");
    node.wait();
    source.sql("INSERT INTO t VALUES (1, repeat(md5('a'), 8 << 20))");
    node.wait();
    assert_eq!(target.number("SELECT octet_length(v) FROM t"), 256 << 20);
    source.sql("INSERT INTO t VALUES (-7, repeat('b', 257 << 20))");
    assert_has(&node.fails(1, &["wait"]), &["table public.t", "(id)=(-7)", "raise max_change_size"]);
    node.redefine(&(definition("main", &source, &target) + "max_change_size = '300MiB'"));
    node.wait();
    assert_equal(&source, &target, "SELECT id, hashtext(v) FROM t ORDER BY 1");
}
