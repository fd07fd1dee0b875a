//! Merge tables and history tables.

use syncline_lab::*;

fn shards(sources: &[Database], target: &Database, lines: impl Fn(usize) -> String) -> String {
    sources
        .iter()
        .enumerate()
        .map(|(at, source)| definition(&format!("s{at}"), source, target) + &rule(&format!("s{at}"), &lines(at)))
        .collect()
}

#[test]
fn four_shards_of_22_tables_merge_through_kills_and_none_removes_anothers_rows() {
    let server = Postgres::start("");
    let table = |number: u32| {
        format!(
            "CREATE TABLE t{number} (id serial {}, n int, big text); INSERT INTO t{number} (n) SELECT generate_series(1, 20);",
            if number < 21 { "PRIMARY KEY" } else { "" }
        )
    };
    let (sources, target) =
        ([(); 4].map(|()| server.database(&(0..22).map(table).collect::<String>())), server.database(""));
    let mut node = Node::new();
    node.redefine(&shards(&sources, &target, |at| {
        format!("from = 'public.*'; mode = 'merge'; constants = {{ shard = {at} }}")
    }));
    let load = "DO $$ BEGIN FOR i IN 1..400 LOOP EXECUTE format('INSERT INTO t%s (n) VALUES (%s); UPDATE t%1$s SET n = n + 1 WHERE id %% 7 = %2$s %% 7;
        DELETE FROM t%1$s WHERE id = %2$s / 22', i % 22, i); COMMIT; PERFORM pg_sleep(0.01); END LOOP; END $$";
    std::thread::scope(|scope| {
        let loads = sources.each_ref().map(|source| scope.spawn(|| source.sql(load)));
        while loads.iter().any(|load| !load.is_finished()) {
            node.wait();
            node.restart();
        }
    });
    sources[1].sql("TRUNCATE t0, t21; INSERT INTO t0 (n) VALUES (5)");
    node.wait();
    node.ok(&["stop", "s2"]);
    sources[2].sql("DELETE FROM t1 WHERE id % 2 = 0");
    node.ok(&["start", "s2", "--init", "--force", "--yes"]);
    node.wait();
    for (at, source) in sources.iter().enumerate() {
        let digests = |only: &str| {
            (0..22)
                .map(|number| format!("SELECT count(*), sum(hashint4(id * 1000 + n)) FROM t{number} {only};"))
                .collect::<String>()
        };
        assert_eq!(target.sql(&digests(&format!("WHERE shard = {at}"))), source.sql(&digests("")), "shard {at}");
    }
    sources[3].sql("DROP TABLE t2");
    let others = target.count("t2 WHERE shard <> 3");
    node.wait();
    assert_eq!(target.count("t2"), others);
}

#[test]
fn in_a_merge_table_an_insert_updates_an_update_inserts_and_a_delete_is_never_cancelled() {
    let (server, table) = (
        Postgres::start(""),
        "CREATE TABLE t (id int PRIMARY KEY, v text, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;",
    );
    let (sources, target) = (
        ["a", "b"].map(|v| server.database(&format!("{table} INSERT INTO t VALUES (0, 'both', repeat('{v}', 9000))"))),
        server.database(""),
    );
    let mut node = Node::new();
    node.redefine(&shards(&sources, &target, |_| "from = 't'; mode = 'merge'".into()));
    let step = |at: usize, script: &str| {
        sources[at].sql(script);
        node.wait();
        target.sql("SELECT string_agg(concat(id, v, left(big, 1), length(big)), ' ' ORDER BY id) FROM t WHERE id < 100")
    };
    step(0, "");
    assert_eq!(step(0, "UPDATE t SET v = 'a'; INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, 'a')"), "0aa9000 1a 2a 3a");
    assert_eq!(
        step(1, "DELETE FROM t; INSERT INTO t VALUES (1, 'b'), (4, 'b'); UPDATE t SET id = 3 WHERE id = 4"),
        "1b 2a 3b"
    );
    assert_eq!(step(0, "UPDATE t SET v = 'c' WHERE id = 0"), "0ca9000 1b 2a 3b");
    // Enough comes with it for the batch to be folded.
    assert_eq!(
        step(
            1,
            "BEGIN; INSERT INTO t VALUES (2, 'b'); INSERT INTO t SELECT generate_series(100, 2000); DELETE FROM t WHERE id = 2; COMMIT"
        ),
        "0ca9000 1b 3b"
    );
    assert_eq!(step(0, "DELETE FROM t WHERE id = 2"), "0ca9000 1b 3b");
    sources[0].sql("TRUNCATE t");
    assert_has(&node.fails(1, &["wait", "s0"]), &["no constant that tells this source's rows apart"]);
    assert_eq!(target.count("t"), 1904);
}

#[test]
fn a_row_that_moves_between_the_shards_of_a_group_is_neither_lost_nor_refused() {
    for lines in ["copy = 'append'\n", "[[link.LINK.table]]\nfrom = 't'\nmode = 'merge'\n"] {
        let server = Postgres::start("");
        let (sources, target) = (
            [1, 2].map(|id| {
                server.database(&format!("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES ({id})"))
            }),
            server.database(""),
        );
        let links: String = ["a", "b"]
            .iter()
            .zip(&sources)
            .map(|(name, source)| definition(name, source, &target) + &lines.replace("LINK", name))
            .collect();
        let mut node = Node::new();
        node.redefine(&(links + "[group.g]\nlinks = ['a', 'b']\nsync_interval = 'off'\nglobal_id = '(.*)-'"));
        node.wait();
        for (id, from) in [(2, 1), (1, 0)] {
            sources[from].sql(&format!("BEGIN; DELETE FROM t WHERE id = {id}; PREPARE TRANSACTION '{id}-out'"));
            sources[1 - from].sql(&format!(
                "BEGIN; INSERT INTO t VALUES ({id}); PREPARE TRANSACTION '{id}-in'; COMMIT PREPARED '{id}-in'"
            ));
            sources[from].sql(&format!("COMMIT PREPARED '{id}-out'"));
        }
        node.wait();
        sources[0].sql("TRUNCATE t");
        node.fails(1, &["wait"]);
        assert_eq!(target.sql("TABLE t ORDER BY 1"), "1\n2");
    }
}

#[test]
fn a_history_has_each_changes_kind_time_position_and_both_rows() {
    // A type that cannot travel in binary makes the second link use text.
    for other in ["", "CREATE TABLE odd (q tsquery)"] {
        let server = Postgres::start("track_commit_timestamp = on");
        let source = server.database(&format!("CREATE TABLE t (id int PRIMARY KEY, n int, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL; INSERT INTO t VALUES (1, 1, repeat('x', 5000)); {other}"));
        let (rules, target) = (
            [
                "from = 't'",
                "from = 't'; to = 'log'; mode = 'history'",
                "from = 't'; to = 'twos'; mode = 'history'; columns = ['id']; where = 'n = 2'",
            ],
            server.database(""),
        );
        let node = Node::defined(&source, &target, &rules.map(|lines| rule("main", lines)).concat());
        node.wait();
        let before = source.sql("SELECT pg_current_wal_lsn()");
        source.sql("BEGIN; UPDATE t SET n = 2; UPDATE t SET n = 3; INSERT INTO t VALUES (2, 0); COMMIT");
        let (time, after) = (
            source.sql("SELECT pg_xact_commit_timestamp(xmin) FROM t WHERE id = 2"),
            source.sql("SELECT pg_current_wal_lsn()"),
        );
        source.sql("DELETE FROM t WHERE id = 1; TRUNCATE t; INSERT INTO t VALUES (3, 2)");
        node.wait();
        let rows = |columns: &str, table: &str| {
            target.sql(&format!("SELECT concat_ws(' ', change_kind, change_number, {columns}) FROM {table} ORDER BY change_position, change_number")).replace('\n', ", ")
        };
        assert_eq!(
            rows("old_n, length(old_big), '>', new_n, length(new_big)", "log"),
            "copy 0 > 1 5000, update 1 1 5000 > 2 5000, update 2 2 5000 > 3 5000, insert 3 > 0, delete 1 3 5000 >, truncate 1 >, insert 1 > 2"
        );
        assert_eq!(rows("new_id", "twos"), "update 1 1, update 2 1, truncate 1, insert 1 3");
        assert_eq!(
            target.count(&format!(
                "log WHERE change_time = '{time}' AND change_position BETWEEN '{before}' AND '{after}'"
            )),
            3
        );
        assert_equal(&source, &target, "TABLE t");
    }
}

#[test]
fn a_history_gets_exactly_one_row_for_each_change_through_kills() {
    let server = Postgres::start("");
    let (source, target) = (server.database(Bank::SCHEMA), server.database(""));
    let mut node = Node::defined(
        &source,
        &target,
        &(rule("main", "from = 'accounts'")
            + &rule("main", "from = 'accounts'; to = 'audit.accounts'; mode = 'history'")),
    );
    node.wait();
    let bank = Bank::open(&source, &target);
    for _ in 0..4 {
        bank.flows();
        node.restart();
    }
    bank.close();
    node.wait();
    assert_equal(&source, &target, "");
    let changes =
        "SELECT new_id, new_balance - old_balance FROM audit.accounts WHERE change_kind = 'update' ORDER BY 1, 2";
    assert_eq!(
        (target.sql(changes), target.count("audit.accounts WHERE change_kind <> 'update'")),
        (source.sql("TABLE entries ORDER BY 1, 2"), 200)
    );
}

#[test]
fn a_table_that_is_copied_again_takes_only_its_own_rows_out_of_a_shared_one() {
    let (source, target) = pair(
        "CREATE TABLE m1 (id int PRIMARY KEY); CREATE TABLE m2 (LIKE m1 INCLUDING ALL); CREATE TABLE k1 (v int); CREATE TABLE k2 (v int);
         CREATE TABLE bare (id int PRIMARY KEY); INSERT INTO m1 VALUES (1); INSERT INTO m2 VALUES (1); INSERT INTO k1 VALUES (1); INSERT INTO k2 VALUES (2)",
        "",
    );
    let merged = ["m1", "m2"].map(|table| {
        rule("main", &format!("from = '{table}'; to = 'm'; mode = 'merge'; constants = {{ s = '{table}' }}"))
    });
    let mut node = Node::defined(
        &source,
        &target,
        &(merged.concat() + &rule("main", "from = 'k?'; to = 'k'") + &rule("main", "from = 'bare'; mode = 'merge'")),
    );
    node.wait();
    source.sql("ALTER TABLE m1 ALTER id TYPE bigint USING id + 100; ALTER TABLE k1 ALTER v TYPE int USING v + 10");
    node.wait();
    assert_eq!(target.sql("TABLE m ORDER BY s; TABLE k ORDER BY v"), "101|m1\n1|m2\n2\n11");
    source.sql("ALTER TABLE bare ALTER id TYPE int USING id + 1");
    assert_eq!(node.exit(), 1);
    assert_has(&node.log(), &["public.bare must be copied again"]);
}
