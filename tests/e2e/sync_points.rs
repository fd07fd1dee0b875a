//! What a synchronous group's readers see, and when.

use serde_json::json;

use syncline_lab::*;

#[test]
fn no_reader_sees_half_a_transfer_from_the_first_sync_point_on_through_kills_on_any_version() {
    for programs in installations() {
        let (shards, mut node) = (Shards::merged_on(&Postgres::of(&programs, "")), Node::new());
        shards.under_load(|| {
            node.redefine(&shards.definitions("50ms", ["", ""]));
            for _ in 0..3 {
                shards.flows();
                node.restart();
            }
            shards.flows();
        });
        node.wait();
        shards.assert_equal();
        assert_eq!(node.group_status()["unmatched_branches"], 0);
    }
}

#[test]
fn a_branch_in_doubt_holds_the_group_back_by_name_once_its_other_half_has_committed() {
    let shards = Shards::merged();
    let mut node = shards.run("50ms", ["", ""]);
    shards.prepare("slow", 7);
    shards.transfer(1);
    node.wait();
    assert_eq!(shards.sums(), [1, -1]);
    eventually("both were named", || node.group_status()["in_doubt"].as_array().is_some_and(|all| all.len() == 2));

    shards.end("COMMIT", "slow", 0);
    shards.transfer(2);
    let held = |node: &Node| {
        let group = node.group_status();
        group["held_by"] == "west" && group["in_doubt"] == json!([{"link": "west", "id": "slow-1"}])
    };
    eventually("west held the group back", || held(&node));
    assert_has(&node.ok(&["status"]), &["in doubt: \"slow-1\" on link west", "waits on: link west"]);
    // The PREPARE now lies behind all that the new process will read.
    node.restart();
    eventually("it still did", || held(&node));
    assert_eq!(shards.sums(), [1, -1]);
    shards.end("COMMIT", "slow", 1);
    node.wait();
    assert_eq!(shards.sums(), [10, -10]);
    shards.assert_equal();
}

#[test]
fn a_prepare_that_the_slot_has_passed_survives_the_loss_of_both_queues_and_a_crash_of_the_source() {
    let shards = Shards::merged();
    let (mut node, east) = (shards.run("50ms", ["", ""]), &shards.sources[0]);
    east.sql("BEGIN; INSERT INTO east_log SELECT 0 FROM generate_series(1, 100000); PREPARE TRANSACTION 'large'");
    east.sql("BEGIN; SELECT 1; PREPARE TRANSACTION 'nothing'");
    let prepared = east.sql("SELECT pg_current_wal_lsn()");
    shards.transfer(1);
    eventually("the slot had passed it", || {
        east.count(&format!(
            "pg_replication_slots WHERE NOT temporary AND NOT two_phase AND confirmed_flush_lsn > '{prepared}'"
        )) == 2
    });
    shards.transfer(2);
    node.wait();
    east.server.crash();
    node.wait();
    node.kill();
    ["agent", "worker"].iter().for_each(|role| std::fs::remove_dir_all(node.data().join(role)).unwrap());
    node.start();
    node.wait();
    east.sql("COMMIT PREPARED 'large'; COMMIT PREPARED 'nothing'");
    node.wait();
    shards.assert_equal();
    assert_eq!(node.group_status()["unmatched_branches"], 1);
}

#[test]
fn a_backlog_is_read_in_ranges_and_imported_set_wise_as_one_sync_point() {
    let shards = Shards::merged();
    let mut node = shards.run("50ms", ["queue.limit = '1MiB'"; 2]);
    node.halt();
    let fill = |side: usize| {
        shards.sources[side].sql(&format!(
            "INSERT INTO {}_log SELECT random() * 1e9 FROM generate_series(1, 120000)",
            ["east", "west"][side]
        ))
    };
    for amount in 1..4 {
        shards.prepare("across", amount);
        (0..2).for_each(|side| drop(fill(side)));
        (0..2).for_each(|side| shards.end("COMMIT", "across", side));
    }
    node.start();
    node.wait();
    shards.assert_equal();
    assert_has(&node.log(), &["read a range"]);

    assert_eq!((node.link_status()["replays"].clone(), shards.sums()), (json!(0), [6, -6]));
    assert_eq!(shards.commits(), 1);
}

#[test]
fn with_no_timer_sync_points_come_by_command_and_by_event_and_readers_can_query_them() {
    let shards = Shards::split();
    let node = shards.run("off", ["import.on_event = { 9 = 'sync' }", ""]);
    let point =
        |side: usize| shards.targets[side].number("SELECT sync_point FROM syncline.sync_points WHERE name = 'bank'");
    let first = point(0);
    shards.transfer(1);
    eventually("it was received", || node.ok(&["queue", "show", "west"]).contains("west_log"));
    assert_eq!((shards.sums(), point(1)), ([0, 0], first));
    node.ok(&["sync", "bank"]);
    assert_eq!((shards.sums(), point(0), point(1)), ([1, -1], first + 1, first + 1));
    shards.transfer(2);
    shards.sources[0].sql("SELECT syncline.event(9)");
    eventually("the event made one", || node.group_status()["sync_point"] == first + 2);
    assert_eq!(shards.sums(), [3, -3]);
    assert_has(&node.fails(2, &["sync", "bnak"]), &["no group named bnak", "is bank meant?"]);
}

#[test]
fn an_idle_group_writes_nothing_anywhere() {
    let shards = Shards::split();
    let node = shards.run("10ms", ["", ""]);
    let (server, mut quiet) = (shards.sources[0].server.admin(), 0);
    let mut last = String::new();
    eventually("no transaction was made while a hundred intervals went by", || {
        let now = server.sql("SELECT pg_current_snapshot() FROM pg_sleep(0.2)")
            + &node.group_status()["sync_point"].to_string();
        quiet = if std::mem::replace(&mut last, now) == last { quiet + 1 } else { 0 };
        quiet == 5
    });
    shards.transfer(1);
    eventually("the timer made a sync point", || shards.sums() == [1, -1]);
}

#[test]
fn xa_branches_are_matched_by_default_and_a_new_table_joins_in() {
    let shards = Shards::merged();
    let mut node = Node::new();
    node.redefine(&(shards.links(["", ""]) + "[group.bank]\nlinks = ['east', 'west']"));
    node.wait();
    let ids = ["4660_Z3RyaWQ=_AAE=", "4660_Z3RyaWQ=_AAI="];
    (0..2).for_each(|side| {
        drop(shards.sources[side].sql(&format!(
            "BEGIN; {} PREPARE TRANSACTION '{}'",
            Shards::booking(side, 1, 5),
            ids[side]
        )))
    });
    shards.sources[0].sql(&format!("COMMIT PREPARED '{}'", ids[0]));
    eventually("west held the group back", || node.group_status()["held_by"] == "west");
    assert_eq!(shards.sums(), [0, 0]);
    shards.sources[1].sql(&format!(
        "COMMIT PREPARED '{}'; CREATE TABLE fresh (id serial PRIMARY KEY); INSERT INTO fresh DEFAULT VALUES",
        ids[1]
    ));
    node.wait();
    shards.assert_equal();
    assert_eq!(shards.targets[0].sql("SELECT nextval('fresh_id_seq')"), "2");
}

#[test]
fn sources_that_disagree_fail_the_group_until_it_is_started() {
    let shards = Shards::merged();
    let node = shards.run("off", ["", ""]);
    shards.prepare("mixed", 3);
    shards.end("COMMIT", "mixed", 0);
    shards.end("ROLLBACK", "mixed", 1);
    assert_has(
        &node.fails(1, &["sync", "bank"]),
        &["link west", "'mixed-1' was rolled back", "syncline start --group bank"],
    );
    assert_eq!((shards.sums(), node.group_status()["state"].clone()), ([0, 0], json!("failed")));
    node.ok(&["start", "--group", "bank"]);
    node.wait();
    shards.assert_equal();
}

#[test]
fn links_that_ran_alone_can_be_grouped_and_let_go_again_under_load() {
    let (shards, mut node) = (Shards::merged(), Node::new());
    node.redefine(&shards.links(["import.method = 'table'", ""]));
    node.wait();
    shards.under_load(|| {
        eventually("they had moved", || shards.targets[0].count("east_log") > 5);
        node.redefine(&shards.definitions("50ms", ["", ""]));
        shards.flows();
        node.ok(&["pause", "--group", "bank"]);
    });
    node.redefine(&shards.links(["", ""]));
    assert_eq!(node.exit(), 1);
    assert_has(&node.log(), &["syncline drop --group bank"]);
    node.ok(&["drop", "--group", "bank", "--yes"]);
    node.start();
    node.wait();
    shards.assert_equal();
    assert_eq!(shards.targets[0].count("syncline.sync_points"), 0);
}
