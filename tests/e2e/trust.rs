//! Who is let in, and what each may do.

use std::sync::Arc;
use std::time::Duration;

use syncline_common::control::{Command, ToCoordinator, ToNode};
use syncline_common::identity::{self, Authority, Credentials, Identity};
use syncline_common::member::{CONTROL_FILE, NODE_FILE, Stored};
use syncline_common::supply::ToAgent;
use syncline_common::transport::Endpoint;
use syncline_common::{Result, folder};

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);";

fn stored(node: &Node, file: &str) -> Stored {
    folder::load(&node.data().join(file)).unwrap().unwrap()
}

fn address(cluster: &Cluster, name: &str) -> String {
    let status = cluster.admin.status();
    status["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap()["address"]
        .as_str()
        .unwrap()
        .into()
}

/// Speaks to a node directly, with any credentials.
struct Caller {
    endpoint: Arc<Endpoint>,
    runtime: tokio::runtime::Runtime,
}

impl Caller {
    fn new(credentials: &Credentials) -> Self {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        Self { endpoint: runtime.block_on(async { Endpoint::caller(credentials) }).unwrap(), runtime }
    }

    fn ask(&self, address: &str, request: &impl serde::Serialize) -> Result<()> {
        let call = async { self.endpoint.open_at(address, |_| true, request).await?.incoming.receive().await };
        self.runtime.block_on(call).map(|serde::de::IgnoredAny| ())
    }
}

pub fn send_commands(cluster: &Cluster, count: u64) {
    let (admin, leader) =
        (Caller::new(&stored(&cluster.admin, CONTROL_FILE).credentials), address(cluster, &cluster.the("leader")));
    (0..count).for_each(|id| {
        admin.ask(&leader, &ToCoordinator::Command { id, command: Command::Start { links: vec![] } }).unwrap()
    });
}

#[track_caller]
fn assert_fault(outcome: Result<()>, part: &str) {
    assert_has(&outcome.unwrap_err().to_string(), &[part]);
}

#[test]
fn a_token_works_once_for_its_own_role_until_it_expires() {
    let mut cluster = Cluster::on_loopback(&["c1"]);
    let [worker, brief] = ["1h", "1s"].map(|lifetime| cluster.admin.ok(&["token", "worker", "--lifetime", lifetime]));
    let refused = |cluster: &mut Cluster, name: &str, token: &str, part: &str| {
        cluster.launch(name, &["--join", token]);
        let mut node = cluster.nodes.remove(name).unwrap();
        assert_ne!(node.exit(), 0);
        assert_has(&node.log(), &[part]);
    };
    refused(&mut cluster, "a1", &worker, "that token is for the role worker");
    refused(&mut cluster, "w1", &worker[..300], "not a whole token");
    let file = cluster.admin.file("token", &format!("{worker}\r\n"));
    cluster.launch("w1", &["--join-file", &file]);
    cluster.whole();
    refused(&mut cluster, "w2", &worker, "already been used");
    let brief = Credentials::from_token(&brief).unwrap();
    eventually("it had expired", || {
        brief.certified().unwrap().expires + Duration::from_secs(1) < std::time::SystemTime::now()
    });
    refused(&mut cluster, "w2", &brief.to_token(), "has expired");
    assert_fault(Caller::new(&brief).ask(&address(&cluster, "c1"), &ToCoordinator::Locate), "expired");

    let (used, key) =
        (Credentials::from_token(&worker).unwrap(), stored(&cluster.nodes["w1"], NODE_FILE).credentials.key);
    let (public_key, proof) = (
        identity::public_key(&key).unwrap(),
        identity::prove(&used.key, used.certified().unwrap().identity.id).unwrap(),
    );
    let repeat = ToCoordinator::Join { name: "w1".parse().unwrap(), address: Some("a:1".into()), public_key, proof };
    assert_fault(Caller::new(&used).ask(&address(&cluster, "c1"), &repeat), "does not hold the key");

    let leaver = Node::new();
    leaver.ok(&["login", &cluster.admin.ok(&["token", "admin"]), "--name", "leaver"]);
    let left_behind = leaver.ok(&["token", "worker"]);
    leaver.ok(&["node", "remove", "leaver", "--yes"]);
    refused(&mut cluster, "w2", &left_behind, "whoever made it has been removed");

    std::fs::remove_file(file).unwrap();
    cluster.node("w1").restart();
    cluster.whole();
}

#[test]
fn foreign_expired_and_revoked_certificates_are_refused_by_every_node() {
    let mut cluster = Cluster::on_loopback(&["c1", "c2", "c3", "w1"]);
    let (leader, worker) = (address(&cluster, "c1"), address(&cluster, "w1"));
    let (own, removed) = (stored(&cluster.nodes["c1"], NODE_FILE), stored(&cluster.nodes["c3"], NODE_FILE).credentials);
    let identity: Identity = own.credentials.certified().unwrap().identity;
    let foreign = Authority::new(Duration::from_secs(60)).unwrap().credentials(&identity, None, vec![]).unwrap();
    let foreign = Credentials { authority: own.credentials.authority.clone(), ..foreign };
    let expired = own.authority.unwrap().credentials(&identity, Some(Duration::ZERO), vec![]).unwrap();
    let held = Caller::new(&removed);
    held.ask(&worker, &ToNode::<()>::Report).unwrap();
    cluster.admin.ok(&["node", "remove", "c3", "--yes"]);
    assert_eq!(cluster.node("c3").exit(), 1);
    assert_has(&cluster.nodes["c3"].log(), &["revoked"]);
    eventually("it had expired", || {
        expired.certified().unwrap().expires + Duration::from_secs(1) < std::time::SystemTime::now()
    });
    for (caller, refusal) in [
        (Caller::new(&foreign), "UnknownIssuer"),
        (Caller::new(&expired), "expired"),
        (Caller::new(&removed), "revoked"),
        (held, "revoked"),
    ] {
        assert_fault(caller.ask(&leader, &ToCoordinator::Locate), refusal);
        assert_fault(caller.ask(&worker, &ToNode::<()>::Report), refusal);
    }
}

#[test]
fn each_role_may_do_only_its_own_work() {
    let ((source, target), cluster) = (pair(TABLE, ""), Cluster::on_loopback(&["c1", "a1", "w1", "w2"]));
    cluster.apply(&(definition("main", &source, &target) + "workers = [\"w1\"]"));
    cluster.admin.wait();
    let (leader, agent, worker) = (address(&cluster, "c1"), address(&cluster, "a1"), address(&cluster, "w1"));
    let link = cluster.admin.link_status()["slot"].as_str().unwrap().replacen("syncline_", "", 1);

    let viewer = Node::new();
    viewer.ok(&["login", &cluster.admin.ok(&["token", "viewer"]), "--name", "onlooker"]);
    assert_has(&viewer.ok(&["status"]), &["importing"]);
    for words in [&["stop"][..], &["token", "admin"], &["drop", "main", "--yes"], &["node", "remove", "a1", "--yes"]] {
        assert_has(&viewer.fails(1, words), &["the role viewer does not allow that"]);
    }
    cluster.admin.ok(&["node", "remove", "onlooker", "--yes"]);
    assert_has(&viewer.fails(1, &["status"]), &["revoked"]);

    let [as_agent, as_worker, as_other] =
        ["a1", "w1", "w2"].map(|name| Caller::new(&stored(&cluster.nodes[name], NODE_FILE).credentials));
    let as_token = Caller::new(&Credentials::from_token(&cluster.admin.ok(&["token", "coordinator"])).unwrap());
    for caller in [&as_agent, &as_token] {
        assert_fault(caller.ask(&leader, &ToCoordinator::Raft(vec![])), "does not allow that");
        assert_fault(caller.ask(&leader, &ToCoordinator::Definitions), "does not allow that");
        assert_fault(caller.ask(&worker, &ToNode::<()>::Sync(Some(Default::default()))), "does not allow that");
        assert_fault(
            caller.ask(
                &worker,
                &ToNode::<()>::Undo { link: link.clone(), fence: syncline_common::control::Lifting::All },
            ),
            "does not allow that",
        );
    }
    let describe = ToNode::Link { link: link.clone(), request: ToAgent::Describe(Default::default()) };
    as_worker.ask(&agent, &describe).unwrap();
    assert_fault(as_other.ask(&agent, &describe), "does not serve that link for this caller");
    assert_fault(as_other.ask(&leader, &ToCoordinator::Established { link }), "another node");
    assert!(!cluster.nodes["w2"].reveals(&source.name.replace("db", "dbname=db")));
}

#[test]
fn a_command_that_is_sent_again_takes_effect_once() {
    let ((source, target), cluster) = (pair(TABLE, ""), Cluster::on_loopback(&["c1", "a1", "w1"]));
    cluster.apply(&definition("main", &source, &target));
    let (admin, leader) = (Caller::new(&stored(&cluster.admin, CONTROL_FILE).credentials), address(&cluster, "c1"));
    let slots = [(); 2].map(|()| {
        admin
            .ask(
                &leader,
                &ToCoordinator::Command {
                    id: 7,
                    command: Command::Initialize { links: vec!["main".parse().unwrap()], force: true },
                },
            )
            .unwrap();
        cluster.admin.wait();
        cluster.admin.link_status()["slot"].clone()
    });
    assert!(slots[0] == slots[1] && slots[0].as_str().unwrap().ends_with("_2"), "{slots:?}");
}

#[test]
fn a_peer_that_sends_nonsense_is_dropped_and_the_node_carries_on() {
    let cluster = Cluster::on_loopback(&["c1", "w1"]);
    let caller = Caller::new(&stored(&cluster.nodes["c1"], NODE_FILE).credentials);
    let nested = (0..200).fold(serde_json::json!(0), |inner, _| serde_json::json!([inner]));
    for name in ["c1", "w1"] {
        let address = address(&cluster, name);
        assert_fault(caller.ask(&address, &"nonsense"), "malformed or oversized");
        assert_fault(caller.ask(&address, &"x".repeat(17 << 20)), "malformed or oversized");
        assert_fault(caller.ask(&address, &serde_json::json!({"Sync": {"unknown": nested}})), "malformed or oversized");
        assert_has(&cluster.nodes[name].log(), &["dropped a peer"]);
    }
    cluster.whole();
}

#[test]
fn certificates_renew_themselves_under_a_running_link() {
    let (source, target) = pair(Bank::SCHEMA, "");
    let cluster = Cluster::start(&["c1", "a1", "w1"], None, &["--certificate-lifetime", "12s"]);
    cluster.apply(&definition("main", &source, &target));
    cluster.admin.wait();
    let first = cluster
        .nodes
        .values()
        .map(|node| stored(node, NODE_FILE).credentials.certified().unwrap().expires)
        .max()
        .unwrap();
    let bank = Bank::open(&source, &target);
    eventually("the first certificates had expired", || first + Duration::from_secs(2) < std::time::SystemTime::now());
    bank.flows();
    bank.close();
    cluster.admin.ok(&["start", "main", "--init", "--force", "--yes"]);
    cluster.admin.wait();
    assert_equal(&source, &target, "");
    assert!(cluster.nodes.values().all(|node| node.log().contains("renewed the certificate")));
}

#[test]
fn a_password_stays_on_the_nodes_that_connect() {
    let server = Postgres::start("");
    let (source, target) = (server.database(TABLE), server.database(""));
    server.admin().sql("ALTER ROLE postgres PASSWORD 'hunter2'");
    std::fs::write(
        server.sandbox.home().join("data/pg_hba.conf"),
        "local all all trust\nhost all all all scram-sha-256",
    )
    .unwrap();
    server.sandbox.control(&["restart"]).unwrap();
    let mut cluster = Cluster::on_loopback(&["c1"]);
    cluster.admin.env.push(("SECRET".into(), "hunter2".into()));
    ["a1", "w1"].iter().for_each(|name| cluster.join(name));
    let link = |password: &str| {
        let [from, to] =
            [&source, &target].map(|side| side.url().replace("postgres@", &format!("postgres:{password}@")));
        format!("[link.main]\nsource = \"{from}\"\ntarget = \"{to}\"\n")
    };
    let error = cluster.admin.fails(2, &["apply", "-f", &cluster.admin.file("literal.toml", &link("hunter2"))]);
    assert_has(&error, &["holds a password", "${VARIABLE}"]);
    let shown = cluster.apply(&link("${SECRET}"));
    cluster.admin.wait();
    assert_equal(&source, &target, "");
    assert!(
        ![error, shown, cluster.admin.ok(&["definitions"]), cluster.admin.ok(&["status", "--json"])]
            .concat()
            .contains("hunter2")
    );
    assert!(cluster.nodes.values().all(|node| !node.reveals("hunter2")));
    assert!(cluster.nodes["c1"].reveals("${SECRET}"));
}
