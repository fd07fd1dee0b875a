//! Databases that are not in UTF-8.

use std::sync::Arc;

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int, v text, PRIMARY KEY (v, id));";
const BYTES: &str = "SELECT id, convert_to(v, 'SQL_ASCII') FROM t ORDER BY 1";

fn encoded(server: &Arc<Postgres>, name: &str, encoding: &str) -> Database {
    server.admin().sql(&format!("CREATE DATABASE {name} ENCODING {encoding} TEMPLATE template0"));
    Database { server: server.clone(), name: name.into() }
}

#[test]
fn text_is_converted_and_what_the_target_cannot_hold_stops_import_at_its_row() {
    let server = Postgres::start("");
    let (source, target) = (encoded(&server, "japanese", "EUC_JP"), encoded(&server, "latin", "LATIN1"));
    source.sql(&format!("{TABLE} INSERT INTO t VALUES (1, '§')"));
    let node = Node::link(&source, &target);
    source.sql("ALTER TABLE t ADD \"é\" text DEFAULT '÷'; INSERT INTO t VALUES (2, '×')");
    node.wait();
    assert_equal(&source, &target, "TABLE t ORDER BY 1");
    source.sql("INSERT INTO t VALUES (3, '本')");
    assert_has(&node.fails(1, &["wait"]), &["public.t", "has no equivalent in encoding \"LATIN1\""]);
}

#[test]
fn the_bytes_of_sql_ascii_pass_as_they_are() {
    let server = Postgres::start("");
    let [source, target] = ["source", "target"].map(|name| encoded(&server, name, "SQL_ASCII"));
    let insert = |from: u32| {
        format!(
            "INSERT INTO t SELECT g, convert_from('\\xe9ff', 'SQL_ASCII') FROM generate_series({from}, {from} + 99) g"
        )
    };
    source.sql(&format!("{TABLE} {}", insert(0)));
    let node = Node::link(&source, &target);
    source.sql(&format!("{}; UPDATE t SET v = v || v", insert(100)));
    node.wait();
    assert_equal(&source, &target, BYTES);
    target.sql("DELETE FROM t WHERE id = 7");
    assert_has(&node.ok(&["verify", "main", "--repair", "--yes"]), &["1 missing"]);
    assert_equal(&source, &target, BYTES);
}
