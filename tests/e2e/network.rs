//! A cluster on hosts of its own, under load, through partitions, freezes and loss.

use nix::sys::signal::Signal;

use syncline_lab::*;

const ALL: [&str; 7] = ["c1", "c2", "c3", "a1", "a2", "w1", "w2"];

/// Every scenario ends with both sides equal, and no reader having seen part of a transaction.
fn scenario(play: impl FnOnce(&mut Cluster, &Bank, &Database, &Database)) {
    let server = Postgres::start("");
    let (source, target, mut cluster) =
        (server.database(Bank::SCHEMA), server.database(""), Cluster::in_namespaces(&ALL));
    cluster.apply(&definition("main", &source, &target));
    cluster.admin.wait();
    let bank = Bank::open(&source, &target);
    bank.flows();
    play(&mut cluster, &bank, &source, &target);
    bank.flows();
    bank.close();
    cluster.admin.wait();
    cluster.whole();
    assert_equal(&source, &target, "");
}

#[test]
fn a_leader_cut_off_in_a_minority_is_replaced() {
    scenario(|cluster, bank, _, _| {
        let old = cluster.the("leader");
        ALL.iter().filter(|name| name.starts_with('c') && **name != old).for_each(|other| cluster.cut(&old, other));
        // The old leader still hears the nodes and the admin, and must decide nothing.
        let worker = cluster.the("worker");
        cluster.node(&worker).kill();
        cluster.admin.wait();
        assert_ne!(cluster.the("leader"), old);
        bank.flows();
        cluster.heal();
        cluster.node(&worker).start();
    });
}

#[test]
fn a_frozen_worker_is_fenced_when_it_thaws() {
    scenario(|cluster, bank, _, target| {
        let worker = cluster.the("worker");
        // It freezes inside a target transaction that holds row locks.
        let lock = target.session("BEGIN; SELECT FROM syncline.target_links FOR UPDATE");
        eventually("import was waiting", || target.count("pg_stat_activity WHERE wait_event_type = 'Lock'") == 1);
        // It is cut off first, or word that its link has moved would wait in its socket for it to thaw.
        ["c1", "c2", "c3"].iter().for_each(|coordinator| cluster.cut(&worker, coordinator));
        cluster.nodes[&worker].signal(Signal::SIGSTOP);
        drop(lock);
        cluster.admin.wait();
        assert_ne!(cluster.the("worker"), worker);
        cluster.nodes[&worker].signal(Signal::SIGCONT);
        eventually("it was fenced", || {
            cluster.nodes[&worker].log().contains("another node now serves this link on the target")
        });
        bank.flows();
        cluster.heal();
    });
}

#[test]
fn a_frozen_agent_is_fenced_when_it_thaws() {
    scenario(|cluster, bank, _, _| {
        let agent = cluster.the("agent");
        ["c1", "c2", "c3"].iter().for_each(|coordinator| cluster.cut(&agent, coordinator));
        cluster.nodes[&agent].signal(Signal::SIGSTOP);
        cluster.admin.wait();
        cluster.nodes[&agent].signal(Signal::SIGCONT);
        eventually("it was fenced", || {
            cluster.nodes[&agent].log().contains("another node now serves this link on the source")
        });
        bank.flows();
        cluster.heal();
    });
}

#[test]
fn an_agent_and_a_worker_that_are_partitioned_say_so_and_resume() {
    scenario(|cluster, _, _, _| {
        cluster.cut(&cluster.the("agent"), &cluster.the("worker"));
        eventually("status said so", || {
            cluster.admin.link_status()["error"].as_str().is_some_and(|error| error.contains("cannot reach"))
        });
        assert!(cluster.admin.link_status()["lag_seconds"].as_f64() > Some(1.0));
        cluster.heal();
    });
}

#[test]
fn five_percent_of_packets_can_be_lost() {
    scenario(|cluster, bank, source, _| {
        cluster.lose(5);
        bank.flows();
        source.sql("CREATE TABLE bulk AS SELECT g, md5(g::text) FROM generate_series(1, 100000) g");
        cluster.admin.wait();
        source.sql("INSERT INTO bulk SELECT -g, md5 FROM bulk");
        cluster.admin.wait();
    });
}

#[test]
fn links_flow_and_nodes_restart_with_all_coordinators_down() {
    scenario(|cluster, bank, _, _| {
        let serving = [cluster.the("agent"), cluster.the("worker")];
        ALL[..3].iter().for_each(|name| cluster.node(name).kill());
        bank.flows();
        for name in serving {
            cluster.node(&name).restart();
            bank.flows();
        }
        ALL[..3].iter().for_each(|name| cluster.node(name).start());
    });
}

#[test]
fn the_whole_cluster_can_be_killed_and_restarted() {
    scenario(|cluster, _, _, _| {
        cluster.nodes.values_mut().for_each(Node::kill);
        cluster.nodes.values_mut().for_each(Node::start);
    });
}
