//! Schema changes on the source: the link carries them or stops, and never goes on with wrong rows.

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text, n int); INSERT INTO t VALUES (1, 'a', 150);";

/// A link whose source has no event trigger, as under a role that is no superuser.
fn polled(source: &Database, target: &Database) -> Node {
    let node = Node::link(source, target);
    source.sql("DROP FUNCTION syncline.guard CASCADE");
    node
}

#[test]
fn without_the_trigger_a_change_that_cannot_be_followed_stops_the_link_and_its_remedy_works() {
    let (source, target) = pair(TABLE, "");
    let node = polled(&source, &target);
    for (table, change, named) in [
        (
            "t",
            "ALTER TABLE t ALTER n TYPE numeric USING n / 100.0; INSERT INTO t VALUES (2, 'b', 0.5)",
            "a new type for column n",
        ),
        ("t", "ALTER TABLE t ALTER v TYPE text USING upper(v)", "was rewritten when column v was altered"),
        ("t", "ALTER TABLE t RENAME n TO m; INSERT INTO t VALUES (4)", "had a column renamed to m"),
        ("t", "ALTER TABLE t DROP v; ALTER TABLE t ADD v text", "lost its column v"),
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
fn without_the_trigger_new_tables_and_added_columns_are_carried() {
    let (source, target) = pair(
        &format!(
            "{TABLE} CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1)"
        ),
        "",
    );
    let node = polled(&source, &target);
    for change in [
        "INSERT INTO t VALUES (2); ALTER TABLE t ADD extra regtype, ADD at timestamptz NOT NULL DEFAULT now(); UPDATE t SET extra = 't' WHERE id = 2",
        "ALTER TABLE t ADD token uuid DEFAULT gen_random_uuid(); INSERT INTO t VALUES (3)",
        "ALTER TABLE t ADD cleared int DEFAULT 7; VACUUM FULL t",
        "CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE p ADD m mood DEFAULT 'ok'; INSERT INTO p VALUES (2, NULL)",
        "CREATE TABLE p5 PARTITION OF p FOR VALUES IN (5); CREATE TABLE later (id serial PRIMARY KEY); INSERT INTO p VALUES (5); INSERT INTO later DEFAULT VALUES",
    ] {
        source.sql(change);
        node.wait();
        assert_equal(&source, &target, "");
        assert_equal(&source, &target, DEFINITIONS);
    }
    assert_has(&node.ok(&["status"]), &["without a superuser's event trigger"]);
}

#[test]
fn ddl_pause_waits_before_each_change_also_after_a_kill() {
    let (source, target) = pair(TABLE, "");
    let mut node = Node::defined(&source, &target, "ddl = 'pause'");
    node.wait();
    source.sql("TRUNCATE t; INSERT INTO t VALUES (2)");
    node.wait();
    source.sql("BEGIN; INSERT INTO t VALUES (3); ALTER TABLE t ADD a int; COMMIT; INSERT INTO t VALUES (4); ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (5)");
    let pauses_with = |node: &Node, rows: i64| {
        eventually("it paused", || node.link_status()["state"] == "paused" && target.count("t") == rows)
    };
    pauses_with(&node, 1);
    node.restart();
    pauses_with(&node, 1);
    assert!(target.try_sql("SELECT a FROM t").is_err());
    node.ok(&["resume", "main"]);
    pauses_with(&node, 3);
    // An operator may go ahead.
    target.sql("ALTER TABLE t RENAME TO u");
    node.ok(&["resume", "main"]);
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn ddl_ignore_leaves_the_targets_schema_alone_but_not_its_rows() {
    let (source, target) = pair(&format!("{TABLE} CREATE TABLE kept (id int PRIMARY KEY)"), "");
    let node = Node::defined(&source, &target, "ddl = 'ignore'");
    node.wait();
    let before = target.sql(DEFINITIONS);
    source.sql("CREATE INDEX ON t (v); DROP TABLE kept; ALTER TABLE t DROP n; ALTER TABLE t ALTER v TYPE text USING upper(v); ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (2, 'b')");
    node.wait();
    assert_eq!((target.sql(DEFINITIONS), target.sql("SELECT id, v FROM t ORDER BY 1")), (before, "1|A\n2|b".into()));

    source.sql("ALTER TABLE u ADD flag bool DEFAULT true");
    assert_has(&node.fails(1, &["wait"]), &["public.t", "no column flag"]);
    target.sql("ALTER TABLE t ADD flag bool");
    node.ok(&["start"]);
    node.wait();
    assert_eq!(target.count("t WHERE flag"), 2);
    source.sql("ALTER TABLE u DROP v; ALTER TABLE u ADD v text");
    node.wait();
    assert_eq!(target.count("t WHERE v IS NULL"), 2);
}

#[test]
fn what_the_target_has_of_its_own_is_never_dropped() {
    let (source, target) = pair(TABLE, "CREATE TABLE theirs AS SELECT 1 AS id");
    let mut node = Node::link(&source, &target);
    target.sql("CREATE VIEW report AS TABLE t");
    node.halt();
    source.sql("CREATE TABLE theirs (id int); ALTER TABLE theirs DROP id; DROP TABLE theirs; DROP TABLE t");
    node.start();
    assert_has(&node.fails(1, &["wait"]), &["cannot carry a change of table public.t", "view report depends"]);
    target.sql("DROP VIEW report");
    node.ok(&["start"]);
    node.wait();
    assert_eq!(target.sql("SELECT id, to_regclass('t') FROM theirs"), "1|");
}

#[test]
fn any_role_may_change_its_tables_in_any_session() {
    let server = Postgres::start("");
    let (source, target) =
        (server.database("CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app"), server.database(""));
    let node = Node::link(&source, &target);
    source.sql(
        "SET ROLE app; SET DateStyle = 'SQL, DMY'; SET quote_all_identifiers = on; SET standard_conforming_strings = off;
         BEGIN ISOLATION LEVEL SERIALIZABLE; CREATE TABLE t (a int); INSERT INTO t VALUES (1); UPDATE t SET a = 2;
         SAVEPOINT s; ALTER TABLE t ADD never int; ROLLBACK TO s; ALTER TABLE t ADD day date DEFAULT '2020-03-04'; COMMIT;
         CREATE TEMP TABLE scratch (a int); DROP TABLE scratch;
         BEGIN; ALTER TABLE t ADD b int; PREPARE TRANSACTION 'p'; COMMIT PREPARED 'p'",
    );
    assert!(source.try_sql("SET ROLE app; SELECT syncline.tell('x', '{}')").is_err());
    // Two statements whose locks on the table agree must not wait for each other on Syncline's account.
    let mut first = source.session("BEGIN; CREATE INDEX one ON t (a)");
    source.sql("SET statement_timeout = '20s'; CREATE INDEX two ON t (b)");
    first.run("COMMIT");
    // A rewrite is not lost when its table's record is locked.
    source.sql("ALTER TABLE t ADD w int DEFAULT 5");
    first.run("BEGIN; ALTER INDEX one RENAME TO uno");
    std::thread::scope(|scope| {
        scope.spawn(|| source.sql("ALTER TABLE t ALTER w TYPE int USING w * 100"));
        eventually("the rewrite waited for the index", || {
            source.count("pg_locks WHERE NOT granted AND locktype = 'relation'") > 0
        });
        first.run("COMMIT");
    });
    source.sql("BEGIN; CREATE TYPE mood AS ENUM ('a'); ALTER TABLE t ADD m mood; ALTER TYPE mood ADD VALUE 'b'; INSERT INTO t (m) VALUES ('b'); COMMIT");
    node.wait();
    assert_equal(&source, &target, "");
    assert_equal(&source, &target, DEFINITIONS);
}

#[test]
fn a_dump_of_a_linked_source_restores_into_a_database_that_works() {
    let (source, target) = pair(TABLE, "");
    let (_node, restored) = (Node::link(&source, &target), source.server.database(""));
    let dump =
        std::process::Command::new(source.server.sandbox.programs.join("pg_dump")).arg(source.url()).output().unwrap();
    restored.sql(&String::from_utf8(dump.stdout).unwrap());
    assert_equal(&source, &restored, "");
    restored.sql("ALTER TABLE t DROP CONSTRAINT t_pkey; UPDATE t SET v = 'b'; CREATE TABLE u (a int); UPDATE u SET a = 1; ALTER TABLE t SET UNLOGGED; DROP TABLE t");
}

#[test]
fn mapped_merge_and_history_tables_follow_in_their_own_ways() {
    let (east, target) = pair(
        "CREATE TABLE t (id int PRIMARY KEY, v text, n numeric(5, 2), secret text); INSERT INTO t VALUES (1, 'e', 1.25, 's')",
        "",
    );
    let west = east.server.database("CREATE TABLE t (id int PRIMARY KEY, v text, n numeric(5, 2), secret text); INSERT INTO t VALUES (1, 'w', 2.25, 's')");
    let merged = |link: &str| {
        rule(link, &format!("from = 't'; to = 'merged'; mode = 'merge'; constants = {{ shard = '{link}' }}"))
    };
    let own = rule("east", "from = 't'; to = 'history'; mode = 'history'")
        + &rule("east", "from = 't'; to = 'slim'; columns = ['id', 'n']; rename = { n = 'm' }");
    let mut node = Node::new();
    node.redefine(
        &[definition("east", &east, &target), merged("east"), own, definition("west", &west, &target), merged("west")]
            .concat(),
    );
    node.wait();
    east.sql("ALTER TABLE t ADD flag bool NOT NULL DEFAULT true; ALTER TABLE t RENAME v TO w; ALTER TABLE t DROP secret; ALTER TABLE t ALTER n TYPE numeric(5, 1); INSERT INTO t VALUES (2, 'f', 3)");
    west.sql("INSERT INTO t VALUES (2, 'x', 4.25, 't')");
    node.wait();
    let rows = "SELECT shard, id, coalesce(w, v), n, secret, flag FROM merged ORDER BY 1, 2";
    assert_eq!(target.sql(rows), "east|1|e|1.3||t\neast|2|f|3.0||t\nwest|1|w|2.25|s|\nwest|2|x|4.25|t|");
    assert_eq!(target.sql("TABLE slim ORDER BY 1"), "1|1.3\n2|3.0");
    assert_eq!(
        target.sql("SELECT new_w, new_n, new_secret, new_flag FROM history ORDER BY new_id"),
        "e|1.25|s|\nf|3.0||t"
    );

    west.sql("ALTER TABLE t DROP secret; DROP TABLE t");
    node.ok(&["wait", "east"]);
    eventually("west's rows and its column had gone", || {
        target.count("merged") == 2 && target.try_sql("SELECT secret FROM merged").is_err()
    });
    east.sql("ALTER TABLE t RENAME n TO k");
    assert_has(&node.fails(1, &["wait", "east"]), &["public.slim", "no longer has column n"]);
}

#[test]
fn a_group_carries_a_migration_of_each_member() {
    let shards = Shards::merged();
    shards.sources[0].sql("CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE east ADD m mood");
    let mut node = shards.run("50ms", ["", ""]);
    node.halt();
    shards.sources[0]
        .sql("ALTER TYPE mood ADD VALUE 'new'; UPDATE east SET m = 'new'; CREATE TABLE extra AS SELECT 1 AS a");
    shards.sources[1].sql("ALTER TABLE west ADD token uuid DEFAULT gen_random_uuid()");
    shards.transfer(5);
    shards.sources[1].sql("ALTER TABLE west ADD more int DEFAULT 3");
    node.start();
    node.wait();
    shards.assert_equal();
    assert_eq!(shards.targets[0].count("syncline.sync_points"), 1);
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
fn a_table_that_is_replaced_on_the_target_is_copied_again_and_one_that_is_renamed_is_followed() {
    let (source, target) = pair(TABLE, "");
    let mut node = Node::link(&source, &target);
    node.halt();
    target.sql("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, v text, n bigint)");
    node.start();
    node.wait();
    assert_equal(&source, &target, "");

    node.halt();
    target.sql("ALTER TABLE t RENAME TO renamed");
    source.sql("INSERT INTO t VALUES (2)");
    node.start();
    node.wait();
    assert_eq!(target.count("renamed"), 2);
}
