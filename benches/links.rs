//! What 50 links cost on one agent and one worker: `cargo bench --bench links`.

use std::time::{Duration, Instant};

use syncline_lab::{Cluster, Node, Postgres, assert_equal, definition};

const LINKS: usize = 50;
const IDLE: Duration = Duration::from_secs(20);

fn main() {
    let settings = "fsync = on\nmax_replication_slots = 200\nmax_wal_senders = 200\nmax_connections = 600";
    let (here, there, table) =
        (Postgres::start(settings), Postgres::start(settings), "CREATE TABLE t (id serial PRIMARY KEY, v text);");
    let fill = "INSERT INTO t (v) SELECT md5(g::text) FROM generate_series(1, 1000) g";
    let pairs: Vec<_> =
        (0..LINKS).map(|_| (here.database(&format!("{table} {fill}")), there.database(table))).collect();
    let (cluster, began) = (Cluster::on_loopback(&["c1", "a1", "w1"]), Instant::now());
    cluster.apply(
        &pairs
            .iter()
            .zip(0..)
            .map(|((source, target), at)| definition(&format!("l{at}"), source, target))
            .collect::<String>(),
    );
    cluster.admin.wait();
    println!("{LINKS} links were copied in {:.1?}", began.elapsed());
    pairs.iter().for_each(|(source, _)| drop(source.sql(fill)));
    cluster.admin.wait();
    pairs.iter().for_each(|(source, target)| assert_equal(source, target, ""));

    std::thread::sleep(IDLE / 4);
    let before: Vec<f64> = cluster.nodes.values().map(Node::processor_seconds).collect();
    std::thread::sleep(IDLE);
    for ((name, node), before) in cluster.nodes.iter().zip(before) {
        let share = 100.0 * (node.processor_seconds() - before) / IDLE.as_secs_f64();
        println!("{}: {} MiB resident, {share:.1}% of a core when idle", Cluster::role(name), node.memory_mib("VmRSS"));
    }
    let sessions =
        [&here, &there].map(|server| server.admin().count("pg_stat_activity WHERE application_name = 'syncline'"));
    println!("connections: {} to the sources, {} to the targets", sessions[0], sessions[1]);
    let mut times = [(); 21].map(|()| {
        let began = Instant::now();
        assert_eq!(cluster.admin.status()["links"].as_array().unwrap().len(), LINKS);
        began.elapsed()
    });
    times.sort();
    println!("status: {:.0?} at the median, {:.0?} at most", times[10], times[20]);
}
