//! A backlog across a path with 50 ms of round trip, in time and in bytes: `cargo bench --bench distance`.
//! The agent is beside the source, and the worker and the coordinator are beside the target.

use std::time::Duration;

use syncline_lab::race::{Builtin, Workload, is_chosen, servers, timed};
use syncline_lab::relay::Path;
use syncline_lab::{Cluster, Node, assert_equal, definition, eventually, free_address};

fn race(workload: &Workload) {
    let ([here, there], path) = (servers(), Path::new(Duration::from_millis(50)));
    let source = here.database(&format!("{} {} VACUUM ANALYZE", workload.schema, workload.rows));
    let [theirs, ours] = [(); 2].map(|()| there.database(&workload.schema));
    let far = format!("host=127.0.0.1 port={} user=postgres dbname={}", path.tcp(here.sandbox.port), source.name);
    let rival = Builtin::through(&far, &source, &theirs);

    let (cluster, mut agent, address) = (Cluster::on_loopback(&["c1", "w1"]), Node::new(), free_address());
    let token = cluster.admin.ok(&["token", "agent"]);
    agent.launch(&[
        "agent",
        "--name",
        "a1",
        "--listen",
        &address,
        "--advertise",
        &path.udp(&address),
        "--join",
        &token,
    ]);
    eventually("the agent joined", || cluster.admin.status()["nodes"].as_array().unwrap().len() == 3);
    cluster.apply(&definition("main", &source, &ours));
    cluster.admin.wait();
    agent.halt();
    workload.write_backlog(&source);

    path.take_bytes();
    let their_time = timed(&theirs, || {
        rival.start();
        rival.wait();
    });
    rival.halt();
    let their_bytes = path.take_bytes() as f64;
    let our_time = timed(&ours, || {
        agent.start();
        cluster.admin.wait();
    });
    let our_bytes = path.take_bytes() as f64;
    [theirs, ours].iter().for_each(|target| assert_equal(&source, target, ""));
    println!(
        "{}: {:.2}x as fast ({our_time:.1?}), with {:.0}% of the bytes ({:.0} MB)",
        workload.name,
        their_time.div_duration_f64(our_time),
        100.0 * our_bytes / their_bytes,
        our_bytes / 1e6
    );
}

fn main() {
    ["bank", "bulk", "scatter", "single"]
        .into_iter()
        .filter(|name| is_chosen(name))
        .for_each(|name| race(&Workload::read(name)));
}
