//! Routines, in C and as executables.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text);";

/// Writes each call to the file `calls`. A value names what to do with its row.
const RECORDER: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "syncline_routine.h"
static int note(const char *word, const char *more) {
    FILE *file = fopen("calls", "a");
    fprintf(file, "%s%s ", word, more);
    return fclose(file);
}
int hds_ubegin(hds_context *context) { puts("this is no reply"); return note("begin:", context->link); }
int hds_uend(hds_context *context) { return note("end", ""); }
int hds_uedit(hds_context *context, const hds_change *change) {
    const char *words[] = {"", "insert", "update", "delete", "truncate", "commit", "copy"};
    const hds_row *row = change->new_row.columns ? &change->new_row : &change->old_row;
    const char *value = row->count > 1 && access("mended", F_OK) ? row->columns[1].value : NULL;
    if (value && !strcmp(value, "crash")) abort();
    if (value && !strcmp(value, "hang")) pause();
    if (value && !strcmp(value, "fail")) { context->message = "it does not like that"; return HDS_FAIL; }
    return note(words[change->op], row->count ? row->columns[0].value : "");
}
"#;

fn example(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name)
}

fn with_recorder(source: &Database, target: &Database, lines: &str) -> Node {
    let mut node = Node::new();
    compile(Path::new(&node.file("recorder.c", RECORDER)), &node.home.path().join("recorder.so"));
    node.redefine(
        &(definition("main", source, target) + lines + "\n" + &rule("main", "from = 't'; routine = 'recorder.so'")),
    );
    node.wait();
    node
}

#[test]
fn a_routine_is_begun_given_each_change_and_each_commit_and_ended_and_its_link_uses_method_table() {
    let (source, target) = pair(&format!("{TABLE} CREATE TABLE other (id int); INSERT INTO t VALUES (9)"), "");
    let events = "import.on_event = { 3 = 'switch-transaction' }";
    let mut node = with_recorder(&source, &target, events);
    node.ok(&["pause", "main"]);
    source.sql(
        "BEGIN; INSERT INTO t VALUES (1), (2); INSERT INTO other VALUES (1); UPDATE t SET v = 'v' WHERE id = 1; COMMIT; INSERT INTO other VALUES (2);
         DELETE FROM t WHERE id = 2; SELECT syncline.event(3); TRUNCATE t; SELECT syncline.event(4); INSERT INTO t VALUES (3)",
    );
    node.ok(&["resume", "main", "--method", "transaction"]);
    node.wait();
    assert_eq!(node.link_status()["method"], "table");
    node.halt();
    node.redefine(
        &(definition("main", &source, &target)
            + events
            + "\nmax_source_wal = '2GiB'\n"
            + &rule("main", "from = 't'; routine = 'recorder.so'")),
    );
    node.wait();
    node.ok(&["stop"]);
    let expected = [
        "begin:main copy9 end",
        "begin:main end",
        "begin:main insert1 insert2 update1 commit delete2 commit end",
        "begin:main truncate commit insert3 commit end",
        "begin:main end ",
    ];
    assert_eq!(std::fs::read_to_string(node.home.path().join("calls")).unwrap(), expected.join(" "));
    assert_equal(&source, &target, "");
}

#[test]
fn a_crash_a_hang_or_a_refusal_fails_the_routines_import_group_alone() {
    for (value, said) in [
        ("crash", "SIGABRT"),
        ("hang", "no reply within the routine_timeout of 3s"),
        ("fail", "failed: it does not like that"),
    ] {
        let (source, target) = pair(&format!("{TABLE} CREATE TABLE other (id int)"), "");
        let node = with_recorder(&source, &target, "import = { routine_timeout = '3s', connections = 2 }");
        source.sql(&format!("INSERT INTO t VALUES (1, '{value}')"));
        assert_has(&node.fails(1, &["wait"]), &["routine recorder.so", said, "mend the routine"]);
        source.sql("INSERT INTO other VALUES (1)");
        eventually("the other group had gone on", || target.count("other") == 1);
        assert_eq!(target.count("t"), 0);
        node.file("mended", "");
        node.ok(&["start"]);
        node.wait();
        assert_equal(&source, &target, "");
    }
}

#[test]
fn an_executable_may_pass_change_drop_and_add_rows_and_a_wrong_reply_is_named() {
    let script = r#"#!/usr/bin/env python3
import json, os, sys
assert "PGPASSWORD" not in os.environ
def edit(change):
    row = change.get("new", {})
    if row.get("v") == "garble":
        print("debugging")
    return {
        "drop": [],
        "change": [{**change, "new": {**row, "v": "a\\\t\"b\n", "size": 5}}],
        "add": [{"op": "insert", "table": "side", "new": {"id": row.get("id")}}, None],
        "unadd": [None, {"op": "delete", "table": "side", "old": {"id": 3}}],
    }.get(row.get("v"))
for line in sys.stdin:
    print(json.dumps({"results": [edit(change) for change in json.loads(line).get("changes", [])]}), flush=True)
"#;
    let fill = |from: u32| {
        format!(
            "INSERT INTO t VALUES ({from} + 1, 'drop'), ({from} + 2, 'change'), ({from} + 3, 'add'), ({from} + 4, E'p\\\\\\t\\b'), ({from} + 5, NULL);"
        )
    };
    let (source, target) = pair(
        &format!("{TABLE} {}", fill(0)),
        "CREATE TABLE t (id int PRIMARY KEY, v text, size int); CREATE TABLE side (id int PRIMARY KEY)",
    );
    let mut node = Node::new();
    node.env.push(("PGPASSWORD".into(), "unused".into()));
    std::fs::set_permissions(node.file("edit", script), std::fs::Permissions::from_mode(0o755)).unwrap();
    node.redefine(&(definition("main", &source, &target) + &rule("main", "from = 't'; routine = 'edit'")));
    node.wait();
    source.sql(&(fill(10) + "UPDATE t SET v = 'unadd' WHERE id = 5"));
    node.wait();
    let expected = r#"[2, "a\\\t\"b\n", 5] [3, "add", null] [4, "p\\\t\b", null] [5, "unadd", null] [12, "a\\\t\"b\n", 5] [13, "add", null] [14, "p\\\t\b", null] [15, null, null]"#;
    assert_eq!(
        target.sql("SELECT json_build_array(id, v, size) FROM t ORDER BY id; TABLE side").replace('\n', " "),
        format!("{expected} 13")
    );
    source.sql("INSERT INTO t VALUES (20, 'garble')");
    assert_has(&node.fails(1, &["wait"]), &["routine edit wrote something that is no reply"]);
}

#[test]
fn the_example_in_python_masks_the_copy_and_the_changes() {
    let (source, target) = pair(
        "CREATE TABLE t (email text PRIMARY KEY, phone text, n int); INSERT INTO t VALUES ('a@example.org', '555', 1), ('b@example.org', NULL, 2)",
        "",
    );
    let mut node = Node::new();
    node.env.extend(
        [("ROUTINE_MASK_KEY", "key".into()), ("SYNCLINE_ROUTINES", example("").display().to_string())]
            .map(|(name, value)| (name.into(), value)),
    );
    node.redefine(&(definition("main", &source, &target) + &rule("main", "from = 't'; routine = 'mask.py'")));
    node.wait();
    source.sql("UPDATE t SET email = 'The quick brown fox jumps over the lazy dog' WHERE n = 1; DELETE FROM t WHERE n = 2; INSERT INTO t VALUES ('555', NULL, 3)");
    node.wait();
    // The first is a published test vector of HMAC-SHA256.
    assert_eq!(target.sql("SELECT email FROM t WHERE n = 1; SELECT count(*) FROM t a, t b WHERE a.email = b.phone AND a.email <> '555'; SELECT count(*) FROM t"), "f7bc83f430538424\n1\n2");
}

#[test]
fn the_example_in_c_audits_each_transaction_once_through_kills() {
    let server = Postgres::start("");
    let (source, target) = (
        server.database(Bank::SCHEMA),
        server.database(
            "CREATE TABLE audit (link text, position pg_lsn, inserts bigint, updates bigint, deletes bigint)",
        ),
    );
    let mut node = Node::new();
    compile(&example("audit.c"), &node.home.path().join("audit.so"));
    node.redefine(&(definition("main", &source, &target) + &rule("main", "from = '*'; routine = 'audit.so'")));
    node.wait();
    let bank = Bank::open(&source, &target);
    for _ in 0..4 {
        bank.flows();
        node.restart();
    }
    bank.close();
    // This one spans several chunks.
    source.sql("INSERT INTO entries SELECT g, 0 FROM generate_series(1, 200000) g");
    node.wait();
    assert_equal(&source, &target, "");
    let transfers = source.count("entries WHERE amount > 0");
    assert_eq!(
        target.sql("SELECT inserts, updates, count(*), count(DISTINCT position) FROM audit GROUP BY 1, 2 ORDER BY 1"),
        format!("2|2|{transfers}|{transfers}\n200000|0|1|1")
    );
}
