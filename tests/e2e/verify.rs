//! `verify` and its repair.

use serde_json::{Value, json};
use syncline_lab::*;

const ROWS: &str = "CREATE TABLE t (id int PRIMARY KEY, name text UNIQUE, amount numeric);
    INSERT INTO t SELECT id, 'n' || id, 1.0 FROM generate_series(1, 20000) AS id;";

/// Each table's differing rows, as `table kind key`.
#[track_caller]
fn differences(node: &Node, link: &str) -> Vec<String> {
    let outcome = node.attempt(&["verify", link, "--json"]);
    let report: Value = serde_json::from_str(&outcome.out).unwrap_or_else(|_| panic!("{}", outcome.err));
    let text = |value: &Value| value.as_str().unwrap().to_string();
    let mut all = Vec::new();
    for table in report["tables"].as_array().unwrap() {
        assert_ne!(table["verdict"], "unknown", "{table}");
        let row = |row: &Value| format!("{} {} {}", text(&table["table"]), text(&row["kind"]), text(&row["key"]));
        all.extend(table["rows"].as_array().unwrap().iter().map(row));
    }
    assert_eq!(outcome.code, i32::from(!all.is_empty()), "{}", outcome.err);
    all
}

#[test]
fn twenty_runs_under_load_find_no_difference_by_either_method() {
    let server = Postgres::start("");
    let (source, target) = (server.database(Bank::SCHEMA), server.database(""));
    let (node, bank) = (Node::link(&source, &target), Bank::open(&source, &server.database("")));
    let mut counts = Vec::new();
    for run in 0..20 {
        if run == 10 {
            node.ok(&["resume", "main", "--method", "table"]);
        }
        let report: Value = serde_json::from_str(&node.ok(&["verify", "main", "--json"])).unwrap();
        assert_eq!(report["tables"][1]["verdict"], "equal");
        counts.push(report["tables"][1]["source_rows"].as_u64().unwrap());
    }
    drop(bank);
    counts.dedup();
    assert!(counts.len() > 10, "the source hardly moved: {counts:?}");
}

#[test]
fn an_altered_a_missing_and_an_extra_row_are_found_by_key_and_repaired_under_load() {
    let server = Postgres::start("");
    let source = server.database(&format!("{ROWS} {}", Bank::SCHEMA));
    let target = server
        .database("CREATE TABLE t (own text DEFAULT 'new', id int PRIMARY KEY, name text UNIQUE, amount numeric)");
    let (node, bank) = (Node::link(&source, &target), Bank::open(&source, &target));
    target.sql("UPDATE t SET amount = 1.00, own = 'kept' WHERE id = 7; UPDATE t SET id = -9 WHERE id = 9");
    assert_eq!(
        differences(&node, "main"),
        ["public.t altered (id)=(7)", "public.t missing (id)=(9)", "public.t extra (id)=(-9)"]
    );

    let refused = node.attempt(&["verify", "main", "--repair"]);
    assert_has(&refused.out, &["1 altered, 1 missing and 1 extra, of 20000 rows", "missing (id)=(9)"]);
    assert_eq!((refused.code, target.count("t WHERE id = -9")), (1, 1));
    let untouched = "SELECT xmin FROM t WHERE id = 8";
    let before = target.sql(untouched);
    node.ok(&["verify", "main", "--repair", "--yes"]);
    assert_eq!(target.sql("SELECT * FROM t WHERE id IN (7, 9, -9) ORDER BY id"), "kept|7|n7|1.0\nnew|9|n9|1.0");
    assert_eq!(target.sql(untouched), before);
    bank.flows();
    node.ok(&["verify", "main"]);
    bank.close();
}

#[test]
fn versions_encodings_collations_and_types_may_differ() {
    let (old, new) = (Postgres::of(installations().last().unwrap(), ""), Postgres::start(""));
    old.admin().sql(
        "CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0; ALTER DATABASE latin SET TimeZone = 'Asia/Tokyo'",
    );
    let source = Database { server: old, name: "latin".into() };
    source.sql(
        r#"CREATE TYPE mood AS ENUM ('sad', 'glad');
        CREATE TABLE t (name text PRIMARY KEY, n int, price numeric, at timestamptz, m mood, f float8, twice int GENERATED ALWAYS AS (2 * n) STORED);
        INSERT INTO t VALUES ('é', 1, 1.005, now(), 'sad', 0.1), ('B', NULL, NULL, NULL, NULL, 'NaN'), (E'a"\\\t\n', 3, 2, now(), 'glad', '-0');
        CREATE TABLE "odd "" name" (j json, p point); INSERT INTO "odd "" name" VALUES ('{}', '(1,2)'), ('{}', '(1,2)'), ('{}', '(1,2)');
        CREATE TABLE nothing (); INSERT INTO nothing SELECT FROM generate_series(1, 2)"#,
    );
    let target = new.database(
        r#"CREATE DOMAIN cents AS numeric(9, 2);
        CREATE TABLE t (name text COLLATE "POSIX" PRIMARY KEY, n bigint, price cents, at timestamptz(0), m text, f float8, twice bigint GENERATED ALWAYS AS (2 * n) STORED)"#,
    );
    let node = Node::link(&source, &target);
    assert_has(&node.ok(&["verify", "main"]), &["which may round: n, price, at, m\n"]);
    target.sql(r#"UPDATE t SET f = 0 WHERE n IS NOT NULL; DELETE FROM nothing; DELETE FROM "odd "" name" WHERE ctid = '(0,1)'"#);
    let found = [
        r#"public."odd "" name" missing (j,p)=({},"(1,2)")"#,
        "public.nothing missing ()=()",
        r#"public.t altered (name)=("a""\\\t\n")"#,
        "public.t altered (name)=(é)",
    ];
    assert_eq!(differences(&node, "main"), found);
    node.ok(&["verify", "main", "--repair", "--yes"]);
    assert_eq!(
        (differences(&node, "main").len(), target.count(r#""odd "" name""#), target.count("nothing")),
        (0, 3, 2)
    );
}

#[test]
fn mapped_tables_are_compared_as_their_rules_make_them_and_other_sources_rows_are_left_alone() {
    const TABLES: &str = "CREATE TABLE t (id int PRIMARY KEY, a int, secret text) PARTITION BY HASH (id);
        CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO t SELECT id, id, 'x' FROM generate_series(1, 50) AS id;";
    let (east, target) = pair(TABLES, "");
    let west = east.server.database(&format!("{TABLES} UPDATE t SET id = id + 100"));
    let link = |name: &str, source: &Database| {
        definition(name, source, &target)
            + &rule(
                name,
                &format!(
                    "from = 't'; to = 'sales'; mode = 'merge'; constants = {{ shard = '{name}' }}; columns = ['id', 'a']; rename = {{ a = 'b' }}; where = 'a > 10'"
                ),
            )
            + &rule(name, "from = 't'; to = 'mixed'; mode = 'merge'")
            + &rule(name, "from = 't'; to = 'log'; mode = 'history'")
    };
    let mut node = Node::new();
    node.redefine(&(link("east", &east) + &link("west", &west)));
    node.wait();
    assert_has(
        &node.ok(&["verify", "east"]),
        &["public.log: skipped", "public.mixed: equal; it may hold others' rows"],
    );

    target.sql("INSERT INTO sales VALUES (5, 5, 'east'); UPDATE sales SET b = 0 WHERE id IN (20, 120); DELETE FROM mixed WHERE id = 3");
    let found = [
        "public.mixed missing (id)=(3)",
        "public.sales shard=east altered (shard,id)=(east,20)",
        "public.sales shard=east extra (shard,id)=(east,5)",
    ];
    assert_eq!(differences(&node, "east"), found);
    node.ok(&["verify", "east", "--repair", "--yes"]);
    assert_eq!((differences(&node, "east").len(), target.count("mixed")), (0, 100));
    assert_eq!(differences(&node, "west"), ["public.sales shard=west altered (shard,id)=(west,120)"]);
    assert_has(&node.fails(1, &["recopy", "west", "mixed", "--yes"]), &["no constant tells"]);
    assert_has(&node.fails(1, &["cutover", "west", "--reverse", "--yes"]), &["its rules shape its tables"]);
    node.ok(&["recopy", "west", "sales", "--yes"]);
    node.wait();
    assert_eq!((differences(&node, "west").len(), target.count("sales")), (0, 80));
}

#[test]
fn a_member_of_a_group_is_verified_repaired_and_copied_again_under_load() {
    let shards = Shards::merged();
    let (node, target) = (shards.run("100ms", ["", ""]), &shards.targets[0]);
    shards.under_load(|| {
        target.sql("INSERT INTO east VALUES (99, 0); INSERT INTO west VALUES (99, 0)");
        (0..3).for_each(|_| assert_eq!(differences(&node, "east"), ["public.east extra (id)=(99)"]));
        node.ok(&["verify", "east", "--repair", "--yes"]);
        node.ok(&["verify", "east"]);
        shards.flows();
    });
    node.ok(&["recopy", "west", "west", "--yes"]);
    node.wait();
    shards.assert_equal();
    assert_has(&node.fails(1, &["cutover", "east", "--yes"]), &["member of group bank"]);
}

#[test]
fn import_goes_on_while_the_snapshot_waits_and_a_table_emptied_after_it_is_compared_afresh() {
    let server = Postgres::start("");
    let (source, target) =
        (server.database(&format!("{ROWS} CREATE TABLE other (id int PRIMARY KEY)")), server.database(""));
    let mut node = Node::new();
    node.env.push(("SYNCLINE_FAILPOINTS".into(), node.home.path().display().to_string()));
    node.redefine(&definition("main", &source, &target));
    node.wait();
    let held = std::path::PathBuf::from(node.file("pinned", "")).with_extension("held");
    let mut open = source.session("BEGIN; INSERT INTO other VALUES (1)");
    std::thread::scope(|scope| {
        let verify = scope.spawn(|| node.ok(&["verify", "main", "--json"]));
        eventually("the snapshot waited", || source.count("pg_stat_activity WHERE wait_event = 'transactionid'") > 0);
        source.sql("INSERT INTO other VALUES (2)");
        eventually("import went on", || target.count("other") == 1);
        open.run("COMMIT");
        eventually("both snapshots were taken", || held.exists());
        source.sql("TRUNCATE t; INSERT INTO t VALUES (1)");
        std::fs::remove_file(&held).unwrap();
        let report: Value = serde_json::from_str(&verify.join().unwrap()).unwrap();
        assert_eq!([0, 1].map(|table| &report["tables"][table]["target_rows"]), [&json!(2), &json!(1)]);
    });
    eventually("only the link's slot was left", || source.slots() == 1);
}

#[test]
fn a_paused_link_is_compared_as_it_stands_and_is_not_repaired() {
    let (source, target) = pair(ROWS, "");
    let node = Node::link(&source, &target);
    node.ok(&["pause", "main"]);
    source.sql("DELETE FROM t WHERE id = 1");
    assert_has(&node.attempt(&["verify", "main"]).out, &["extra   (id)=(1)", "state is paused"]);
    assert_has(&node.fails(1, &["verify", "main", "--repair", "--yes"]), &["may only be behind"]);
    assert_has(&node.fails(1, &["recopy", "main", "t", "--yes"]), &["syncline resume"]);
    assert_has(&node.fails(2, &["verify", "mian"]), &["is main meant?"]);
    node.ok(&["resume", "main"]);
    node.ok(&["verify", "main"]);
}
