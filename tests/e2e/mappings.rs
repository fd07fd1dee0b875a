//! Rules that rename, choose, add and filter.

use syncline_lab::*;

const ORDERS: &str = "CREATE TYPE mood AS ENUM ('low', 'high');
    CREATE TABLE orders (id serial PRIMARY KEY, total int NOT NULL, mood mood, secret text, note text, tags text[]); CREATE INDEX ON orders (total);
    ALTER TABLE orders ALTER note SET STORAGE EXTERNAL;";

#[track_caller]
fn assert_same(source: &Database, expected: &str, target: &Database, found: &str) {
    let rows = |database: &Database, query: &str| {
        database.sql(&format!("SELECT md5(r::text), left(r::text, 60) FROM ({query}) r ORDER BY 2, 1"))
    };
    assert!(!rows(source, expected).is_empty(), "there is nothing to compare");
    assert_eq!(rows(target, found), rows(source, expected));
}

/// Every kind of change, alone and in batches that are large enough to be folded.
fn churn(source: &Database) {
    source.sql(
        "INSERT INTO orders (total, mood, secret, note, tags) SELECT g % 7 - 3, 'high', 'hush-hush', repeat('n', g % 3 * 3000), ARRAY[(g % 2)::text] FROM generate_series(1, 300) g;
         UPDATE orders SET total = -total WHERE id % 2 = 0; UPDATE orders SET total = total + 1 WHERE id = (SELECT max(id) FROM orders);
         UPDATE orders SET id = -id WHERE id % 5 = 0 AND id > 0; UPDATE orders SET mood = 'low', tags = '{1}' WHERE id % 3 = 0; DELETE FROM orders WHERE id % 11 = 0",
    );
}

#[test]
fn names_columns_constants_and_filters_apply_to_the_copy_and_to_changes_and_what_is_left_out_stays_behind() {
    for (programs, method) in
        installations().iter().flat_map(|programs| [(programs, "transaction"), (programs, "table")])
    {
        let server = Postgres::of(programs, "");
        let (source, target) = (server.database(ORDERS), server.database(""));
        churn(&source);
        let rules = [
            "from = 'orders'; to = 'sales.all'; columns = ['id', 'total', 'note']; rename = { total = 'amount' }; constants = { region = \"it's\", shard = 7 }",
            "from = 'orders'; to = 'sales.good'; columns = ['id', 'note']; where = \"total > 0 AND mood > 'low'\"",
            "from = 'public.*'; to = 'tagged_*.*_1'; columns = ['id', 'mood']; where = \"tags @> '{1}'\"",
        ];
        let node = Node::defined(
            &source,
            &target,
            &format!("import.method = '{method}'\n{}", rules.map(|lines| rule("main", lines)).concat()),
        );
        for _ in 0..2 {
            node.wait();
            assert_same(&source, "SELECT id, total, note, 'it''s', 7 FROM orders", &target, "TABLE sales.all");
            assert_same(
                &source,
                "SELECT id, note FROM orders WHERE total > 0 AND mood > 'low'",
                &target,
                "TABLE sales.good",
            );
            assert_same(
                &source,
                "SELECT id, mood FROM orders WHERE tags @> '{1}'",
                &target,
                "TABLE tagged_public.orders_1",
            );
            churn(&source);
        }
        node.ok(&["pause", "main"]);
        source.sql("UPDATE orders SET secret = 'hush-hush', note = 'shown' WHERE id = 1");
        eventually("it was received", || node.ok(&["queue", "show", "--limit", "9000"]).contains("shown"));
        assert!(!node.ok(&["queue", "show", "--limit", "9000"]).contains("hush"));
        source.sql("TRUNCATE orders");
        node.ok(&["resume", "main"]);
        node.wait();
        assert_eq!(
            (target.count("sales.all"), target.count("sales.good"), &node.link_status()["replays"]),
            (0, 0, &0.into())
        );
        let indexes = "SELECT string_agg(regexp_replace(indexdef, '.*INDEX .* USING', ''), '' ORDER BY indexname) FROM pg_indexes WHERE tablename = 'all'";
        assert_eq!(
            (target.sql(indexes), target.count("pg_tables WHERE tablename = 'orders'")),
            ("btree (amount) btree (id)".into(), 0)
        );
        node.ok(&["drop", "main", "--yes"]);
        assert_eq!(source.sql("SELECT relreplident FROM pg_class WHERE relname = 'orders'"), "d");
    }
}

#[test]
fn rows_are_found_by_the_mapping_key_and_large_values_arrive_whole_under_another_compression() {
    let (source, target) = pair(
        "CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL UNIQUE, n int, big text COMPRESSION lz4);
         INSERT INTO t SELECT g, 'c' || g, 0, (SELECT string_agg(repeat(md5(i::text), 3), '') FROM generate_series(g, 3000) i) FROM generate_series(1, 3) g",
        "CREATE TABLE t (code varchar PRIMARY KEY, n bigint, big text COMPRESSION pglz, own int DEFAULT 0)",
    );
    let node =
        Node::defined(&source, &target, &rule("main", "from = 't'; columns = ['code', 'n', 'big']; key = ['code']"));
    node.wait();
    target.sql("UPDATE t SET own = 5");
    source.sql("UPDATE t SET id = -id; UPDATE t SET n = 1 WHERE code = 'c1'; UPDATE t SET code = 'd2' WHERE code = 'c2'; UPDATE t SET big = big || 'x' WHERE code = 'c1'; DELETE FROM t WHERE code = 'c3'");
    node.wait();
    assert_same(
        &source,
        "SELECT code, n, big, 5, 'pglz' FROM t",
        &target,
        "SELECT *, pg_column_compression(big) FROM t",
    );
}

#[test]
fn partitions_go_where_their_parent_does_later_ones_too_and_a_renamed_table_keeps_its_rule() {
    let (source, target) = pair(
        "CREATE TABLE p (id int PRIMARY KEY, secret text) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
         CREATE TABLE kept (id serial PRIMARY KEY, n int DEFAULT 4); CREATE TABLE named (id int PRIMARY KEY, secret text); INSERT INTO p VALUES (1, 's'), (2, 's')",
        "",
    );
    let rules = [
        "from = 'p'; to = 'flat'; columns = ['id']",
        "from = 'kept'; where = 'id > 1'",
        "from = 'named'; columns = ['id']",
    ];
    let node = Node::defined(&source, &target, &rules.map(|lines| rule("main", lines)).concat());
    node.wait();
    source.sql(
        "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20); INSERT INTO p VALUES (11, 's'); INSERT INTO kept (n) VALUES (1), (2);
         ALTER TABLE named RENAME TO renamed; INSERT INTO renamed VALUES (1, 's')",
    );
    node.wait();
    source.sql("UPDATE p SET id = 12 WHERE id = 2; INSERT INTO renamed VALUES (2, 's')");
    node.wait();
    assert_same(&source, "SELECT id FROM p", &target, "TABLE flat");
    assert_same(&source, "SELECT id FROM renamed", &target, "TABLE named");
    assert_eq!(target.sql("INSERT INTO kept DEFAULT VALUES; TABLE kept"), "2|2\n3|4");
    assert_eq!(
        target.sql("SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_tables WHERE schemaname = 'public'"),
        "flat kept named"
    );
    source.sql("TRUNCATE p1");
    assert_has(&node.fails(1, &["wait"]), &["truncate", "also holds the rows of other source tables"]);
    node.ok(&["resolve", "main", "--keep", "target"]);
    source.sql("TRUNCATE p; INSERT INTO p VALUES (3)");
    node.wait();
    assert_eq!(target.sql("TABLE flat"), "3");
}

#[test]
fn a_changed_definition_takes_effect_at_a_mark_behind_the_changes_that_are_queued() {
    let (source, target) = pair(
        "CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (LIKE a INCLUDING ALL); CREATE TABLE c (LIKE a INCLUDING ALL)",
        "",
    );
    let define = |tables: &str, version: u32, filter: &str| {
        definition("main", &source, &target)
            + &format!("tables = [{tables}]\n")
            + &rule("main", &format!("from = 'a'; constants = {{ version = {version} }}"))
            + &rule("main", &format!("from = 'b'; to = 'some'; where = '{filter}'"))
    };
    let (mut cluster, write) = (Cluster::on_loopback(&["c1", "a1", "w1"]), |id: u32| {
        source.sql(&["a", "b", "c"].map(|table| format!("INSERT INTO {table} VALUES ({id}, {id});")).concat())
    });
    cluster.apply(&define("'a', 'b'", 1, "n < 2"));
    cluster.admin.wait();
    cluster.admin.ok(&["pause", "main"]);
    write(1);
    write(2);
    assert_has(&cluster.apply(&define("'a', 'b', 'c'", 2, "n > 1")), &["+ table = ", "n > 1"]);
    eventually("the agent had made the mark", || source.count("syncline.source_tables") == 3);
    write(3);
    // A new agent, with no queue, must make the same of the log.
    cluster.node("a1").kill();
    cluster.node("w1").kill();
    ["a1", "w1"].iter().for_each(|name| std::fs::remove_dir_all(cluster.nodes[*name].data().join("queues")).unwrap());
    ["a1", "w1"].iter().for_each(|name| cluster.node(name).start());
    cluster.admin.ok(&["resume", "main"]);
    cluster.admin.wait();
    assert_eq!(
        target.sql("TABLE a; SELECT id FROM \"some\" ORDER BY 1; SELECT count(*) FROM c"),
        "1|1|1\n2|2|1\n3|3|2\n2\n3\n3"
    );
}

#[test]
fn an_added_table_is_copied_while_the_rest_flows_and_through_a_kill() {
    let server = Postgres::start("");
    let late = "CREATE TABLE late (id int PRIMARY KEY, n int);";
    let (source, target) =
        (server.database(&format!("{} {late} INSERT INTO late VALUES (1, 0)", Bank::SCHEMA)), server.database(late));
    let mut node = Node::defined(&source, &target, "exclude = ['late']");
    node.wait();
    let (bank, lock) = (Bank::open(&source, &target), target.session("BEGIN; LOCK late IN SHARE MODE"));
    node.redefine(&definition("main", &source, &target));
    for round in 0..2 {
        eventually("the copy was held up", || node.link_status()["notes"].to_string().contains("waits for a lock"));
        source.sql("UPDATE late SET n = n + 1; INSERT INTO late SELECT max(id) + 1, 0 FROM late");
        bank.flows();
        assert_eq!(node.link_status()["state"], "copying");
        if round == 0 {
            node.restart();
        }
    }
    drop(lock);
    bank.flows();
    bank.close();
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_rule_that_does_not_fit_is_refused_with_its_line_before_anything_changes() {
    let (source, target) = pair(
        "CREATE TABLE t (id int PRIMARY KEY, kind int NOT NULL, maybe int UNIQUE, at timestamptz); CREATE TABLE listed (id int PRIMARY KEY, n int);
         CREATE PUBLICATION theirs FOR TABLE listed (id)",
        "CREATE TABLE ints (id int PRIMARY KEY, at int, shard int); CREATE TABLE loose (id int, kind int, maybe int, at timestamptz)",
    );
    let cluster = Cluster::on_loopback(&["c1", "a1", "w1"]);
    for (lines, line, said) in [
        ("from = 't'; columns = ['id', 'knid']", 6, "no such column; did you mean `kind`?"),
        ("from = 't'; to = 'u'; rename = { Kind = 'k' }", 7, "did you mean `kind`?"),
        ("from = 't'; columns = ['kind']", 6, "leaves out id"),
        ("from = 't'; key = ['kind']", 6, "key (kind) is not unique"),
        ("from = 't'; key = ['maybe']", 6, "may be null"),
        ("from = 't'; to = 'loose'; mode = 'merge'", 4, "as a merge table's must be"),
        (
            "from = 't'; to = 'ints'; columns = ['id', 'at']",
            6,
            "cannot be converted from timestamp with time zone to integer",
        ),
        ("from = 't'; to = 'ints'; columns = ['id']; constants = { shard = 'east' }", 8, "constant shard does not fit"),
        ("from = 't'; constants = { kind = 1 }", 6, "two columns named kind"),
        ("from = 't'; where = 'id > 0 AND knid = 1'", 6, "\"knid\" does not exist"),
        ("from = 't'; where = 'at < now()'", 6, "IMMUTABLE"),
        ("from = 't'; where = 'id > 0) OR (true'", 6, "one SQL condition"),
        ("from = 't'; to = 'syncline.t'", 6, "not for users' tables"),
        ("from = 't'; routine = 'absent.py'", 6, "routine absent.py"),
        ("from = 't'; routine = '../x'", 6, "a name is"),
        ("from = 'tt'", 5, "no linked table matches"),
        ("from = 'listed'; mode = 'history'", 5, "publication theirs would make updates fail"),
    ] {
        let file = cluster.admin.file("wrong.toml", &(definition("main", &source, &target) + &rule("main", lines)));
        for command in ["check", "apply"] {
            let outcome = cluster.admin.attempt(&[command, "-f", &file]);
            assert_has(&(outcome.out + &outcome.err), &[&format!("wrong.toml, line {line}:"), said]);
            assert_eq!(outcome.code, 2, "{command} {lines}");
        }
    }
    assert_eq!(
        (cluster.admin.status()["links"].to_string(), source.count("pg_namespace WHERE nspname = 'syncline'")),
        ("[]".into(), 0)
    );
}

#[test]
fn a_filter_keeps_its_meaning_through_collations_and_new_types_and_columns() {
    let (source, target) = pair(
        "CREATE TABLE t (id int PRIMARY KEY, n varchar(3) COLLATE \"und-x-icu\"); CREATE TABLE slim (id int PRIMARY KEY)",
        "",
    );
    let rules = rule("main", "from = 't'; where = \"n < 'm' AND n <= 'abc'\"")
        + &rule("main", "from = 'slim'; where = 'id > 0'");
    let mut node = Node::defined(&source, &target, &rules);
    node.wait();
    node.kill();
    source.sql(
        "ALTER TABLE t ALTER n TYPE varchar(9) COLLATE \"und-x-icu\"; INSERT INTO t VALUES (1, 'Zed'), (2, 'abcdef'), (3, 'abc');
         ALTER TABLE slim ADD b text; INSERT INTO slim SELECT -1, string_agg(md5(g::text), '') FROM generate_series(1, 500) g; UPDATE slim SET id = 5",
    );
    node.start();
    node.wait();
    assert_eq!(target.sql("TABLE t; SELECT id, length(b) FROM slim"), "3|abc\n5|16000");
}

#[test]
fn a_table_that_is_swapped_in_under_a_mapped_name_is_never_sent_whole_from_then_on() {
    let (source, target) = pair("CREATE TABLE u (id int PRIMARY KEY, secret text)", "");
    let node = Node::defined(&source, &target, &rule("main", "from = 'u'; columns = ['id']"));
    node.wait();
    source.sql("BEGIN; CREATE TABLE next (LIKE u INCLUDING ALL); DROP TABLE u; ALTER TABLE next RENAME TO u; COMMIT; INSERT INTO u VALUES (9, 'Q7hidden3Z')");
    node.wait();
    assert_eq!(target.sql("TABLE u; SELECT to_regclass('next') IS NULL"), "9\nt");
    assert!(!node.reveals("Q7hidden3Z"));
}
