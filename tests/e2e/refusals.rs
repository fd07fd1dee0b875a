//! Bad input gives one clear message and a non-zero exit, and leaves nothing behind.

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text);";

#[track_caller]
fn refused(source: &str, target: &str, code: i32, parts: &[&str]) -> String {
    let error = Node::new().fails(code, &["run", "--source", source, "--target", target, "--log-level", "warn"]);
    assert_has(&error, parts);
    assert_eq!(error.matches("error:").count(), 1, "{error}");
    error
}

#[track_caller]
fn assert_untouched(source: &Database) {
    assert_eq!(
        (source.slots(), source.count("pg_publication"), source.count("pg_namespace WHERE nspname = 'syncline'")),
        (0, 0, 0)
    );
}

#[test]
fn a_wrong_url_is_named_without_its_password() {
    let (source, target) = pair(TABLE, "");
    let error =
        refused("postgres://me:hunter2@localhost:port/x", &target.url(), 2, &["--source", "the port is not a number"]);
    assert!(!error.contains("hunter2"));
    refused(
        &source.url(),
        "postgres://postgres@127.0.0.1:1/x",
        1,
        &["cannot reach the target at 127.0.0.1:1", "remedy: check the host"],
    );
    refused(&(source.url() + "x"), &target.url(), 1, &["cannot log in to the source", "does not exist"]);
    refused(&source.url(), &source.socket(), 1, &["the same database as the source"]);
    assert_untouched(&source);
}

#[test]
fn a_wrong_password_and_a_low_wal_level_each_get_their_remedy() {
    let server = Postgres::start("wal_level = replica");
    let (source, target) = (server.database(TABLE), server.database(""));
    refused(
        &source.url(),
        &target.url(),
        1,
        &["wal_level is replica", "ALTER SYSTEM SET wal_level = logical;", "restart"],
    );
    server.admin().sql("ALTER ROLE postgres PASSWORD 'right'");
    std::fs::write(
        server.sandbox.home().join("data/pg_hba.conf"),
        "local all all trust\nhost all all all scram-sha-256",
    )
    .unwrap();
    server.sandbox.control(&["restart"]).unwrap();
    let error = refused(
        &source.url().replace("postgres@", "postgres:hunter2@"),
        &target.socket(),
        1,
        &["password authentication failed", "remedy"],
    );
    assert!(!error.contains("hunter2"));
    refused(&source.url(), &target.socket(), 1, &["password missing"]);
    assert_untouched(&source);
}

#[test]
fn a_target_that_holds_rows_or_does_not_fit_is_refused_with_all_its_faults_at_once() {
    let (source, target) = pair(
        &format!("{TABLE} CREATE TABLE u (a int, b int);"),
        &format!("{TABLE} INSERT INTO t VALUES (1); CREATE UNLOGGED TABLE u (a int, c int NOT NULL);"),
    );
    let parts = ["public.t already holds rows", "`copy`", "it has no column b", "column c is NOT NULL", "SET LOGGED"];
    refused(&source.url(), &target.url(), 1, &parts);
    assert_untouched(&source);
    assert_eq!(target.count("t"), 1);
}

#[test]
fn a_table_that_cannot_be_created_leaves_no_slot_and_can_be_tried_again() {
    let (source, target) = pair(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (m mood DEFAULT 'ok' PRIMARY KEY); INSERT INTO t DEFAULT VALUES",
        "CREATE TYPE mood AS ENUM ('other')",
    );
    let mut node = Node::defined(&source, &target, "");
    assert_eq!(node.exit(), 1);
    assert_has(&node.log(), &["cannot create table public.t on the target", "remedy"]);
    assert_untouched(&source);
    target.sql("ALTER TYPE mood ADD VALUE 'ok'");
    node.start();
    node.wait();
    assert_equal(&source, &target, "TABLE t; SELECT indexdef FROM pg_indexes WHERE tablename = 't'");
}

#[test]
fn a_data_folder_serves_one_process_and_one_pair_of_databases() {
    let (source, target) = pair(TABLE, "");
    let (other_source, other_target) = pair(TABLE, "");
    let mut node = Node::link(&source, &target);
    let run = |node: &Node, from: &Database, to: &Database| {
        node.fails(1, &["run", "--source", &from.url(), "--target", &to.url()])
    };
    assert_has(&run(&node, &source, &target), &["in use by another Syncline process", "--data-dir"]);
    node.halt();
    assert_has(&run(&node, &other_source, &target), &["the source is not the database", "another --data-dir"]);
    assert_has(&run(&node, &source, &other_target), &["the target is not the database"]);
    assert_has(&run(&Node::new(), &source, &target), &["public.t is fed by another link"]);
    assert_untouched(&other_source);

    source.sql("INSERT INTO t VALUES (1)");
    node.launch(&["run", "--source", &source.socket(), "--target", &target.socket()]);
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_wrong_definition_exits_with_2_and_its_line() {
    let node = Node::new();
    let file = node.file(
        "links.toml",
        "[link.a]\r\nsource = \"host=a\"\r\ntarget = \"host=b\"\r\nqueue = { limt = \"1GiB\" }\r\n",
    );
    assert_has(&node.fails(2, &["run", "-f", &file]), &["links.toml, line 4", "did you mean `limit`?"]);
    assert_has(&node.fails(2, &["check", "-f", "missing.toml"]), &["cannot read missing.toml"]);
    assert_has(&node.fails(1, &["status"]), &["knows of no cluster"]);
}

#[test]
fn a_definition_past_a_limit_is_refused_by_that_limit() {
    let link = |name: &str| format!("[link.{name}]\nsource = 'host=/none'\ntarget = 'host=/none'\n");
    let links = |count: usize| (0..count).map(|number| link(&format!("l{number}"))).collect::<String>();
    let members: Vec<String> = (0..257).map(|number| format!("l{number}")).collect();
    let (one, node) = (links(1), Node::new());
    for (text, limit) in [
        (format!("{one}{}", "#\n".repeat(1 << 20)), "over 2.0 MiB"),
        (format!("{one}import_env = '/dev/zero'"), "over 2.0 MiB"),
        (link(&"n".repeat(64)), "63"),
        (one.clone() + &rule("l0", &format!("from = 't'; rename = {{ a = '{}' }}", "n".repeat(64))), "63"),
        (one.clone() + &rule("l0", &format!("from = 't'; where = '{}'", "(".repeat(65 << 10))), "over 64 KiB"),
        (format!("{one}[group.g]\nlinks = ['l0']\nglobal_id = '({})'", "x".repeat(999)), "over 1000 bytes"),
        (format!("{}[group.g]\nlinks = {members:?}", links(257)), "from 1 to 256 links"),
        (format!("{one}import.connections = 65"), "more than 64 import groups"),
        (format!("{one}tables = {}", "[".repeat(100_000)), "recurs"),
    ] {
        assert_has(&node.fails(2, &["check", "-f", &node.file("links.toml", &text)]), &[limit]);
    }
    let cluster = Cluster::on_loopback(&["c1"]);
    assert_has(&cluster.admin.fails(2, &["apply", "-f", &node.file("links.toml", &links(5001))]), &["at most 5000"]);
}
