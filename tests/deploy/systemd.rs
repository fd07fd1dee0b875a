//! The unit, and what a node tells systemd.

use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use syncline_lab::{Cluster, Node, assert_has, binary, free_address};

use crate::{printed, read};

#[test]
fn the_unit_is_sound_and_confined_in_every_role() {
    let home = Node::new();
    let unit = read("deploy/systemd/syncline@.service").replace("/usr/bin/syncline", binary().to_str().unwrap());
    for role in ["coordinator", "agent", "worker", "run"] {
        let file = home.file(&format!("syncline@{role}.service"), &unit);
        let analyze = |words: &[&str]| printed(Command::new("systemd-analyze").args(words).arg(&file));
        // A setting that it does not know is only a warning.
        assert!(!analyze(&["verify", "--man=no"]).contains("syncline"));
        assert_has(&analyze(&["security", "--offline=true", "--threshold=29"]), &["Overall exposure level"]);
        assert_has(&read("deploy/systemd/syncline.sysusers"), &[&format!("u syncline-{role} ")]);
    }
}

/// Starts a node as systemd would, and returns a reader of its messages.
fn supervise(node: &mut Node, token: &str, words: &[&str]) -> impl Fn() -> String + use<> {
    let home = node.home.path().display().to_string();
    let socket = UnixDatagram::bind(format!("{home}/notify")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    node.file("token", token);
    node.env.push(("NOTIFY_SOCKET".into(), format!("{home}/notify")));
    node.env.push(("CREDENTIALS_DIRECTORY".into(), home));
    node.wrapper = ["sh", "-c", r#"WATCHDOG_PID=$$ WATCHDOG_USEC=300000 exec "$0" "$@""#].map(String::from).into();
    node.launch(&[words, &["--listen", &free_address()]].concat());
    move || {
        let mut message = [0; 256];
        let length = socket.recv(&mut message).expect("a message came");
        String::from_utf8_lossy(&message[..length]).into_owned()
    }
}

#[test]
fn a_node_says_that_it_is_ready_feeds_the_watchdog_and_says_that_it_stops() {
    let cluster = Cluster::on_loopback(&["c1"]);
    for role in ["agent", "worker", "coordinator"] {
        let mut node = Node::new();
        let next = supervise(&mut node, &cluster.admin.ok(&["token", role]), &[role, "--name", role]);
        assert_eq!(next(), "READY=1\n");
        assert_has(&cluster.admin.ok(&["node", "list"]), &[&format!("\n{role} ")]);
        (0..3).for_each(|_| assert_has(&next(), &["WATCHDOG=1"]));
        assert!((0..900).any(|_| next().contains("STATUS=in touch with the leader")));
        node.signal(nix::sys::signal::Signal::SIGTERM);
        assert!((0..900).any(|_| next() == "STOPPING=1\n"));
        assert_eq!(node.exit(), 0);
    }
}

#[test]
fn a_node_that_cannot_start_is_never_ready() {
    let mut node = Node::new();
    let next = supervise(&mut node, "\n", &["worker", "--name", "w1"]);
    assert_eq!((next().as_str(), node.exit()), ("STOPPING=1\n", 2));
    assert_has(&node.log(), &["a first start needs --join"]);
}
