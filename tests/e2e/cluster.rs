//! Running a cluster: commands, placement, and replacing what is lost.

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);";

fn loads(cluster: &Cluster) -> Vec<u64> {
    let nodes = cluster.admin.status()["nodes"].as_array().unwrap().clone();
    nodes.iter().filter(|node| node["role"] == "worker").map(|node| node["links"].as_u64().unwrap()).collect()
}

#[test]
fn apply_shows_its_difference_and_stop_and_start_act_on_every_link() {
    let ((source, target), cluster) = (pair(TABLE, ""), Cluster::on_loopback(&["c1", "a1", "w1"]));
    let (admin, link) = (&cluster.admin, definition("shop", &source, &target));
    let shown = admin.ok(&["apply", "--dry-run", "-f", &admin.file("draft.toml", &link)]);
    assert_has(&shown, &["link shop is new", "+ copy = \"empty\""]);
    assert_eq!(admin.status()["links"], serde_json::json!([]));
    cluster.apply(&link);
    admin.wait();
    assert_eq!(cluster.apply(&admin.ok(&["definitions"])), "nothing changes");
    assert_has(
        &cluster.apply(&(link + "queue.retain = \"5m\"")),
        &["link shop changes", "- queue.retain = \"1h\"", "+ queue.retain = \"5m\""],
    );

    source.sql("INSERT INTO t VALUES (2)");
    admin.ok(&["stop"]);
    source.sql("INSERT INTO t VALUES (3)");
    admin.wait();
    assert_has(&admin.fails(1, &["wait", "shop"]), &["is stopped"]);
    assert_eq!((admin.link_status()["state"].as_str(), target.count("t")), (Some("stopped"), 2));
    admin.ok(&["start"]);
    admin.wait();
    assert_equal(&source, &target, "");

    let (other_source, other_target) = pair(TABLE, "");
    assert_has(
        &cluster.apply(&definition("more", &other_source, &other_target)),
        &["link shop is not in the file, and stays"],
    );
    assert_eq!(admin.status()["links"].as_array().unwrap().len(), 2);
}

#[test]
fn links_are_spread_by_load_and_leave_a_drained_node() {
    let mut cluster = Cluster::on_loopback(&["c1", "a1", "w1"]);
    let pairs: Vec<_> = (0..4).map(|_| pair(TABLE, TABLE.split(';').next().unwrap())).collect();
    cluster.apply(
        &pairs
            .iter()
            .zip(0..)
            .map(|((source, target), number)| definition(&format!("l{number}"), source, target))
            .collect::<String>(),
    );
    cluster.admin.wait();
    assert_has(&cluster.admin.fails(1, &["node", "drain", "w1"]), &["no other worker"]);
    cluster.join("w2");
    eventually("the new worker had its share", || loads(&cluster) == [2, 2]);
    assert_has(&cluster.admin.fails(1, &["node", "remove", "w1", "--yes"]), &["still serves links"]);
    cluster.admin.ok(&["node", "drain", "w1"]);
    assert_eq!(loads(&cluster), [0, 4]);
    assert_has(&cluster.admin.ok(&["node", "list"]), &["draining", "leader", "admin-"]);
    pairs.iter().for_each(|(source, _)| drop(source.sql("INSERT INTO t VALUES (2)")));
    cluster.admin.wait();
    pairs.iter().for_each(|(source, target)| assert_equal(source, target, ""));
}

#[test]
fn the_leader_a_worker_and_an_agent_can_each_be_lost_with_their_disks() {
    let ((source, target), mut cluster) =
        (pair(Bank::SCHEMA, ""), Cluster::on_loopback(&["c1", "c2", "c3", "a1", "a2", "w1", "w2"]));
    cluster.apply(&definition("main", &source, &target));
    cluster.admin.wait();
    let bank = Bank::open(&source, &target);
    for part in ["leader", "worker", "agent"] {
        bank.flows();
        let victim = cluster.the(part);
        cluster.nodes.remove(&victim);
        // This is sent while there is no leader, or the link has no node.
        cluster.admin.wait();
        assert_ne!(cluster.the(part), victim);
    }
    bank.close();
    cluster.admin.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_dead_coordinator_is_replaced_and_the_leader_can_be_removed() {
    let mut cluster = Cluster::on_loopback(&["c1", "c2", "c3"]);
    // Enough entries that the log is compacted, and the newcomer needs a snapshot.
    let file = cluster.admin.file("links.toml", "[link.idle]\nsource = \"host=/none\"\ntarget = \"host=/none\"");
    cluster.admin.ok(&["apply", "-f", &file]);
    crate::trust::send_commands(&cluster, 530);
    cluster.nodes.remove("c3");
    cluster.admin.ok(&["node", "remove", "c3", "--yes"]);
    cluster.join("c3");
    cluster.whole();

    let leader = cluster.the("leader");
    cluster.admin.ok(&["node", "remove", &leader, "--yes"]);
    assert_eq!(cluster.node(&leader).exit(), 1);
    cluster.nodes.remove(&leader);
    cluster.whole();
    assert_has(&cluster.nodes.values().last().unwrap().ok(&["definitions"]), &["[link.idle]"]);
}

#[test]
fn a_lost_quorum_is_rebuilt_from_one_survivor_while_links_flow() {
    let ((source, target), mut cluster) =
        (pair(Bank::SCHEMA, ""), Cluster::on_loopback(&["c1", "c2", "c3", "a1", "w1"]));
    cluster.apply(&definition("main", &source, &target));
    cluster.admin.wait();
    let bank = Bank::open(&source, &target);
    ["c1", "c2"].iter().for_each(|name| drop(cluster.nodes.remove(*name)));
    assert_has(&cluster.admin.ok(&["status"]), &["no coordinator leads", "importing"]);
    bank.flows();
    assert_has(&cluster.nodes["c3"].fails(1, &["node", "recover", "--yes"]), &["in use"]);
    cluster.node("c3").halt();
    cluster.nodes["c3"].ok(&["node", "recover", "--yes"]);
    cluster.node("c3").start();
    cluster.join("c1");
    cluster.whole();
    bank.flows();
    bank.close();
    cluster.admin.ok(&["stop"]);
    assert_equal(&source, &target, "");
}

#[test]
fn a_link_goes_back_for_the_only_queue_that_holds_its_changes() {
    let ((source, target), mut cluster) = (pair(TABLE, ""), Cluster::on_loopback(&["c1", "a1", "w1"]));
    cluster.apply(&(definition("main", &source, &target) + "max_source_wal = \"1KiB\""));
    cluster.admin.wait();
    cluster.admin.ok(&["pause", "main"]);
    let end = source.sql("INSERT INTO t SELECT generate_series(2, 5000); SELECT pg_current_wal_flush_lsn()");
    let passed = format!("pg_replication_slots WHERE database = current_database() AND confirmed_flush_lsn >= '{end}'");
    eventually("the slot had passed them", || source.count(&passed) == 1);
    ["a2", "w2"].iter().for_each(|name| cluster.join(name));
    cluster.whole();
    cluster.nodes.remove("a1");
    cluster.node("w1").kill();
    eventually("the new nodes met a gap", || cluster.admin.link_status()["state"] == "failed");
    cluster.node("w1").start();
    eventually("the link was back", || cluster.the("worker") == "w1");
    cluster.admin.ok(&["resume", "main"]);
    cluster.admin.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_coordinator_that_the_quorum_needs_can_come_back_at_another_address() {
    let mut cluster = Cluster::on_loopback(&["c1", "c2", "c3"]);
    cluster.node("c2").kill();
    cluster.admin.ok(&["token", "viewer"]);
    cluster.nodes.remove("c3");
    cluster.node("c2").launch(&["coordinator", "--listen", &free_address()]);
    eventually("there was a leader again", || cluster.admin.attempt(&["token", "viewer"]).code == 0);
}
