//! What each release stored, from `tests/formats`: data folders with queues and Raft's state, both `syncline` schemas,
//! and queue files. The keys in there guard nothing.

use std::process::Command;

use syncline_lab::*;

const FORMATS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats");

/// Puts back one side's database and data folder, and runs it.
fn restore(format: &str, side: &str, database: &Database) -> Node {
    let (mut node, archive) = (Node::new(), format!("{FORMATS}/{format}/sites.tar.gz"));
    assert!(Command::new("tar").args(["-xzf", &archive]).current_dir(node.home.path()).status().unwrap().success());
    std::fs::rename(node.home.path().join(side), node.data()).unwrap();
    database.sql(&std::fs::read_to_string(node.home.path().join(format!("{side}.sql"))).unwrap());
    node.env.push((side.to_uppercase(), database.url()));
    node.launch(&["run", "-f", &format!("{FORMATS}/{side}.toml")]);
    node
}

#[test]
fn format_1_opens_whole() {
    let (source, target) = pair("", "");
    let node = restore("1", "target", &target);
    eventually("the link was still paused", || node.link_status()["state"] == "paused");
    assert_has(&node.ok(&["queue", "show", "shop"]), &["queued"]);
    node.ok(&["resume", "shop"]);
    node.ok(&["queue", "load", &format!("{FORMATS}/1/shop-000001.synq"), &format!("{FORMATS}/1/shop-000003.synq")]);
    node.wait();
    let rows = "TABLE t ORDER BY 1; TABLE keyless; SELECT nextval('t_id_seq') > 5";
    assert_eq!(target.sql(rows), "-2|moved|7\n1|copied|7\n4|queued|7\n5|carried|7\nkept\nt");
    assert!(!node.log().contains("damaged"));

    // A dump has no slot, so the source's records can show only that they are understood.
    let node = restore("1", "source", &source);
    eventually("the slot was missed", || node.attempt(&["status"]).out.contains("no longer exists on the source"));
    node.ok(&["drop", "shop", "--yes"]);
    let left = "SELECT relreplident, to_regnamespace('syncline') FROM pg_class WHERE relname = 'keyless'";
    assert_eq!(source.sql(left), "d|");
}
