//! Conflicts, settled by hand and unattended.

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text, u int UNIQUE);";
const ROWS: &str = "SELECT string_agg(id || v, ' ' ORDER BY id) FROM t";

/// The target has strayed: it holds rows 2 and 9, lacks 3 and 4, and 9 has a unique value that row 5 is about to take.
fn strayed(lines: &str) -> (Database, Database, Node) {
    let (source, target) =
        pair(&format!("{TABLE} INSERT INTO t VALUES (3, 'old', 3), (4, 'old', 4), (5, 'old', 5)"), TABLE);
    let node = Node::defined(&source, &target, lines);
    node.wait();
    target.sql("INSERT INTO t VALUES (2, 'local', NULL), (9, 'local', 50); DELETE FROM t WHERE id IN (3, 4)");
    source.sql(
        "BEGIN; INSERT INTO t VALUES (1, 'new'), (2, 'new'); UPDATE t SET v = 'new' WHERE id = 3; DELETE FROM t WHERE id = 4;
         UPDATE t SET v = 'new', u = 50 WHERE id = 5; INSERT INTO t VALUES (6, 'new'); COMMIT",
    );
    (source, target, node)
}

#[test]
fn each_conflict_shows_both_rows_and_resolve_settles_just_that_change() {
    let (_source, target, mut node) = strayed("");
    for (shown, keep) in [
        (
            [
                "insert of row (id)=(2)",
                r#"source: {"id":2,"v":"new","u":null}"#,
                r#"target: {"id":2,"v":"local","u":null}"#,
            ],
            "target",
        ),
        (["update of row (id)=(3)", r#"source: {"id":3,"v":"new","u":3}"#, "target: no row"], "source"),
        (["delete of row (id)=(4)", r#"source: {"id":4}"#, "target: no row"], "source"),
        (["update of row (id)=(5)", r#"{"id":5,"v":"old","u":5}"#, r#"{"id":9,"v":"local","u":50}"#], "source"),
    ] {
        assert_has(
            &node.fails(1, &["wait"]),
            &[shown[0], "table public.t, in the transaction at 0/", "syncline conflicts main"],
        );
        assert_has(&node.ok(&["status"]), &["failed", shown[0]]);
        assert!(!node.ok(&["status", "--json"]).contains("local\\"));
        assert_has(&node.ok(&["conflicts", "main"]), &shown);
        assert_eq!(target.sql(ROWS), "2local 5old 9local");
        node.ok(&["resolve", "main", "--keep", keep]);
        node.restart();
    }
    node.wait();
    assert_eq!(target.sql(ROWS), "1new 2local 3new 5new 6new");
    assert_eq!(
        target.sql("SELECT string_agg(kept, ' ' ORDER BY number) FROM syncline.conflicts"),
        "target source source source"
    );
    assert_has(
        &node.ok(&["conflicts", "main"]),
        &["settled for the target: the insert", "no conflict holds link main up"],
    );
    assert_has(&node.fails(1, &["resolve", "main", "--keep", "source"]), &["no conflict has stopped"]);
}

#[test]
fn on_conflict_settles_unattended_and_keeps_what_lost() {
    for method in ["transaction", "table"] {
        for (rule, rows) in
            [("source-wins", "1new 2new 3new 5new 6new"), ("target-wins", "1new 2local 5old 6new 9local")]
        {
            let (_source, target, node) =
                strayed(&format!("import = {{ on_conflict = \"{rule}\", method = \"{method}\" }}"));
            node.wait();
            assert_eq!((target.sql(ROWS).as_str(), &node.link_status()["counts"]["settled"]), (rows, &4.into()));
            let kept =
                "SELECT source_row ->> 'v', target_rows -> 0 ->> 'v' FROM syncline.conflicts WHERE key = '(id)=(2)'";
            assert_eq!(target.sql(kept), "new|local");
        }
    }
}

#[test]
fn a_listed_sqlstate_is_skipped_kept_and_counted_and_any_other_stops_import() {
    let (source, target) = pair(TABLE, "CREATE TABLE t (id int PRIMARY KEY CHECK (id % 3 > 0), v varchar(3), u int)");
    let mut node = Node::new();
    node.file("impenv", "set skip_sqlcode=23514");
    node.redefine(&(definition("main", &source, &target) + "import_env = \"impenv\""));
    node.wait();
    source.sql("INSERT INTO t SELECT g, 'ok' FROM generate_series(1, 900) g");
    node.wait();
    node.restart();
    node.wait();
    assert_eq!(
        (target.count("t"), target.count("syncline.conflicts WHERE (source_row ->> 'id')::int % 3 = 0")),
        (600, 300)
    );
    assert_eq!(node.link_status()["counts"]["settled"], 300);

    source.sql("INSERT INTO t VALUES (1000, 'too long'), (1001, 'ok')");
    assert_has(&node.fails(1, &["wait"]), &["(id)=(1000)", "22001"]);
    assert_has(&node.fails(1, &["resolve", "main", "--keep", "source"]), &["--keep target"]);
    node.ok(&["resolve", "main", "--keep", "target"]);
    node.wait();
    assert_eq!(target.sql("SELECT id FROM t WHERE id >= 1000"), "1001");
}

#[test]
fn the_source_cannot_win_with_a_row_that_it_did_not_send_whole() {
    let table = format!("{TABLE} ALTER TABLE t ALTER v SET STORAGE EXTERNAL;");
    let (source, target) = pair(&format!("{table} INSERT INTO t VALUES (1, repeat('x', 9000))"), &table);
    let node = Node::defined(&source, &target, "import.on_conflict = \"source-wins\"");
    node.wait();
    target.sql("DELETE FROM t");
    source.sql("UPDATE t SET u = 1");
    assert_has(&node.fails(1, &["wait"]), &["did not send the row's unchanged large values"]);
    assert_eq!(target.count("t"), 0);
}
