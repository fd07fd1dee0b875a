//! Method `table`.

use syncline_lab::*;

const TABLE_METHOD: &str = "import.method = \"table\"\nimport.connections = 3\n";

/// How many target transactions wrote these rows.
fn writers(target: &Database, rows: &str) -> i64 {
    target.number(&format!("SELECT count(DISTINCT xmin::text) FROM ({rows}) AS written"))
}

fn groups(node: &Node) -> Vec<serde_json::Value> {
    node.link_status()["import_groups"].as_array().cloned().unwrap_or_default()
}

#[test]
fn tables_are_split_by_hash_unless_keys_tie_their_rows_together() {
    let schema = "CREATE TABLE free (id int PRIMARY KEY); CREATE TABLE named (id text PRIMARY KEY); CREATE TABLE keyless (id int);
        CREATE TABLE twice (id int PRIMARY KEY, u int UNIQUE); CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (id int PRIMARY KEY REFERENCES parent);";
    let (source, target) = pair(schema, schema);
    let node = Node::defined(&source, &target, TABLE_METHOD);
    node.wait();
    let fills = ["free", "named", "keyless", "twice", "parent", "child"]
        .map(|table| format!("INSERT INTO {table} (id) SELECT generate_series(1, 5000) * 1000;"));
    source.sql(&format!("BEGIN; {} COMMIT", fills.concat()));
    node.wait();
    assert_equal(&source, &target, "");
    let tables = ["free", "named", "keyless", "twice", "parent UNION ALL SELECT xmin FROM child"];
    assert_eq!(tables.map(|table| writers(&target, &format!("SELECT xmin FROM {table}"))), [3, 3, 1, 1, 1]);
    let counts = node.link_status()["counts"].clone();
    assert_eq!((groups(&node).len(), &counts["transactions"], &counts["inserts"]), (3, &1.into(), &30000.into()));
}

#[test]
fn defined_groups_go_by_table_key_range_or_hash_and_a_wrong_one_is_refused() {
    let schema = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (LIKE a INCLUDING ALL); CREATE TABLE c (LIKE a INCLUDING ALL); CREATE TABLE d (id int REFERENCES c);";
    let (source, target) = pair(schema, schema);
    let group = |name: &str, tables: &str, split: &str| {
        format!("[[link.main.import.group]]\nname = \"{name}\"\ntables = [{tables}]\n{split}\n")
    };
    let split =
        TABLE_METHOD.to_string() + &group("ranged", "'a'", "ranges = [100, 200]") + &group("hashed", "'b'", "hash = 2");
    let mut node =
        Node::defined(&source, &target, &(split.clone() + &group("one", "'c'", "") + &group("other", "'d'", "")));
    eventually("it had failed", || node.link_status()["state"] == "failed");
    assert_has(&node.fails(1, &["wait"]), &["foreign keys or triggers tie it", "one and other"]);
    node.redefine(&(definition("main", &source, &target) + &split + &group("tied", "'c', 'd'", "")));
    node.wait();
    source.sql("BEGIN; INSERT INTO a SELECT generate_series(1, 5000); INSERT INTO b TABLE a; INSERT INTO c TABLE a; INSERT INTO d TABLE a; COMMIT");
    node.wait();
    assert_eq!(target.sql("SELECT min(id), max(id) FROM a GROUP BY xmin::text ORDER BY 1"), "1|99\n100|199\n200|5000");
    assert_eq!(
        (writers(&target, "SELECT xmin FROM b"), writers(&target, "SELECT xmin FROM c UNION ALL SELECT xmin FROM d")),
        (2, 1)
    );
    assert_eq!(
        groups(&node)[..6].iter().map(|group| group["name"].as_str().unwrap()).collect::<Vec<_>>().join(" "),
        "ranged.1 ranged.2 ranged.3 hashed.1 hashed.2 tied"
    );
}

#[test]
fn an_error_stops_only_its_group_and_each_goes_on_from_its_own_position_by_either_method() {
    for (restart, method) in
        [(&["start"][..], "table"), (&["resume", "main", "--method", "transaction"], "transaction")]
    {
        let schema = "CREATE TABLE a (id int); CREATE TABLE b (id int);";
        let (source, target) = pair(schema, &format!("{schema} ALTER TABLE a ADD CONSTRAINT odd CHECK (id <> 3)"));
        let mut node = Node::defined(&source, &target, TABLE_METHOD);
        node.wait();
        let write = |ids: std::ops::Range<u32>| {
            source.sql(
                &ids.map(|id| format!("BEGIN; INSERT INTO a VALUES ({id}); INSERT INTO b VALUES ({id}); COMMIT;"))
                    .collect::<String>(),
            )
        };
        write(1..6);
        assert_has(&node.fails(1, &["wait"]), &["public.a", "odd"]);
        write(6..9);
        eventually("the other group had gone on", || target.count("b") == 8);
        assert_eq!((target.count("a"), groups(&node).iter().filter(|group| !group["error"].is_null()).count()), (2, 1));
        assert_eq!(
            node.ok(&["queue", "show"]).lines().map(|line| line.contains("public.a")).collect::<Vec<_>>(),
            [true; 6]
        );
        if method == "table" {
            node.ok(&["hdsstop", "-t", "immediate"]);
            node.restart();
        }
        target.sql("ALTER TABLE a DROP CONSTRAINT odd");
        node.ok(restart);
        node.wait();
        assert_equal(&source, &target, "");
        let status = node.link_status();
        assert_eq!(
            (&status["method"], &status["counts"]["transactions"], &status["counts"]["inserts"]),
            (&method.into(), &8.into(), &16.into())
        );
    }
}

#[test]
fn switches_barriers_and_regroupings_under_load_and_kills_lose_and_repeat_nothing() {
    const SEED: u64 = 4;
    let schema =
        "CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE log (i int); CREATE TABLE brief (i int PRIMARY KEY);";
    let (source, target) =
        pair(&format!("{schema} INSERT INTO a SELECT g * 10000, 0 FROM generate_series(1, 200) g"), schema);
    let lines = |connections: u64| {
        format!(
            "import = {{ connections = {connections}, on_event = {{ 1 = \"switch-transaction\", 2 = \"switch-table\" }} }}"
        )
    };
    let mut node = Node::defined(&source, &target, &lines(3));
    node.wait();
    let (mut random, mut serial) = (<rand::rngs::StdRng as rand::SeedableRng>::seed_from_u64(SEED), 0);
    println!("seed {SEED}");
    for round in 0..24 {
        let (fault, barriers): (u64, bool) = (rand::RngExt::random_range(&mut random, 0..6), round % 3 == 0);
        serial += 300;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                source.sql(&format!(
                    "SELECT setseed({round} / 100.0); DO $$ BEGIN FOR i IN {serial}..{serial} + 299 LOOP
                       UPDATE a SET n = n + 1 WHERE id IN (SELECT id FROM a ORDER BY random() LIMIT 3); INSERT INTO log VALUES (i); INSERT INTO brief VALUES (i);
                       IF {barriers} AND i % 70 = 0 THEN UPDATE a SET id = 10000000 + i * 7000 WHERE id = (SELECT min(id) FROM a); END IF;
                       IF {barriers} AND i % 130 = 0 THEN TRUNCATE brief; END IF;
                       IF {barriers} AND i % 110 = 0 THEN PERFORM syncline.event(1 + i / 110 % 2); END IF;
                       COMMIT; END LOOP; END $$"
                ))
            });
            node.ok(&["resume", "main", "--method", if fault == 0 { "transaction" } else { "table" }]);
            match fault {
                1 | 2 => node.restart(),
                3 => node.redefine(&(definition("main", &source, &target) + &lines(2 + round % 3))),
                _ => {}
            }
        });
    }
    node.wait();
    assert_equal(&source, &target, "");
    assert_eq!(node.link_status()["counts"]["transactions"], 24 * 300);
}

#[test]
fn a_table_that_gains_a_second_unique_index_is_no_longer_split() {
    let (server, table) = (Postgres::start(""), "CREATE TABLE t (id int PRIMARY KEY, v text);");
    let (source, target) = (server.database(&format!("{table} INSERT INTO t VALUES (1, 'x')")), server.database(table));
    let node = Node::defined(&source, &target, &format!("{TABLE_METHOD}import.on_conflict = 'target-wins'"));
    node.wait();
    source.sql("INSERT INTO t SELECT g * 70000, g FROM generate_series(1, 9) g");
    node.wait();
    target.sql("CREATE UNIQUE INDEX ON t (v)");
    let lock = target.session("BEGIN; SELECT FROM t WHERE id = 1 FOR UPDATE");
    let hand_on = |id: u32| format!("DELETE FROM t WHERE v = 'x'; INSERT INTO t VALUES ({id} * 70000, 'x');");
    source.sql(&(11..17).map(hand_on).collect::<String>());
    eventually("it had regrouped", || node.log().contains("can no longer be split"));
    drop(lock);
    node.wait();
    assert_equal(&source, &target, "");
}
