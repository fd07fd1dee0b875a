//! A synchronous group on a cluster, through the loss of each party at each step of a commit.

use syncline_lab::*;

const STEPS: [&str; 6] = ["applied", "prepared", "deciding", "decided", "committing", "committed"];

/// Holds a round at each step in turn, strikes, and then stops the group before another round can even things out.
fn at_each_step(strike: impl Fn(&mut Cluster, &Shards)) {
    let targets = Postgres::start("");
    let shards = Shards::new(&Postgres::start(""), [targets.database(""), targets.database("")]);
    let mut cluster = Cluster::start(&["c1", "c2", "c3", "a1", "w1", "w2"], None, &[]);
    cluster.apply(&shards.definitions("off", ["workers = ['w1']", "workers = ['w2']"]));
    cluster.admin.wait();
    let mut total = 0;
    for (step, amount) in STEPS.into_iter().zip(1..) {
        let armed = cluster.admin.home.path().join(step);
        let held = armed.with_extension("held");
        std::fs::write(armed, "").unwrap();
        shards.transfer(amount);
        let mut request = cluster.admin.spawn(&["sync", "bank"]);
        eventually(step, || held.exists());
        // With the request gone, nothing asks for another round.
        request.kill().and_then(|()| request.wait()).unwrap();

        strike(&mut cluster, &shards);
        std::fs::remove_file(held).unwrap();

        cluster.admin.ok(&["stop", "--group", "bank", "--when", "force"]);
        shards.assert_balanced();
        total += i64::from(amount);
        if STEPS[3..].contains(&step) {
            assert_eq!(shards.sums(), [total, -total], "a round that was decided was lost at step {step}");
        }
        cluster.whole();
        cluster.admin.ok(&["start", "--group", "bank"]);
        cluster.admin.wait();
    }
    shards.assert_equal();
}

#[test]
fn the_leader_can_be_killed_at_each_step_of_a_commit() {
    at_each_step(|cluster, _| {
        let leader = cluster.the("leader");
        cluster.node(&leader).restart();
    });
}

#[test]
fn the_workers_can_be_killed_at_each_step_of_a_commit() {
    at_each_step(|cluster, _| ["w1", "w2"].iter().for_each(|name| cluster.node(name).restart()));
}

#[test]
fn the_targets_can_crash_at_each_step_of_a_commit() {
    at_each_step(|_, shards| shards.targets[0].server.crash());
}

#[test]
fn members_that_share_a_target_share_a_worker_move_together_and_wait_for_a_quorum() {
    let (shards, mut cluster) = (Shards::merged(), Cluster::on_loopback(&["c1", "a1", "a2", "w1", "w2"]));
    assert_has(
        &cluster.apply(&shards.definitions("50ms", ["", ""])),
        &["group bank is new", "+ sync_interval = \"50ms\""],
    );
    cluster.admin.wait();
    shards.under_load(|| {
        for role in ["worker", "agent"] {
            shards.flows();
            let (status, lost) = (cluster.admin.status(), cluster.the(role));
            assert_eq!(status["links"][0]["worker"], status["links"][1]["worker"]);
            cluster.node(&lost).kill();
        }
        shards.flows();
        cluster.node("c1").kill();
        let entries = |side: &Database| side.count("east_log");
        let mut shown = entries(&shards.targets[0]);
        eventually("the target stood still while the source went on", || {
            let start = entries(&shards.sources[0]);
            eventually("the source went on", || entries(&shards.sources[0]) > start + 30);
            std::mem::replace(&mut shown, entries(&shards.targets[0])) == shown
        });
        cluster.node("c1").start();
        shards.flows();
    });
    cluster.admin.wait();
    shards.assert_equal();
}
