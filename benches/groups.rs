//! A group of two beside two built-in subscriptions, and its lag under load: `cargo bench --bench groups`.

use std::time::Duration;

use syncline_lab::race::{Builtin, Workload, is_chosen, median, rounds, servers, timed};
use syncline_lab::{Node, Postgres, Shards, assert_equal, definition};

const SIDES: [&str; 2] = ["east", "west"];
const BRANCHES: u32 = 100_000;

fn two_phase(side: usize) -> Workload {
    let branch = |number: u32| {
        let account = number * 7919 % BRANCHES;
        format!(
            "BEGIN \\; UPDATE accounts SET balance = balance + 1 WHERE id = {account} \\; INSERT INTO entries VALUES ({number}, {account}) \\;
             PREPARE TRANSACTION '{number}-{side}'; COMMIT PREPARED '{number}-{side}';\n"
        )
    };
    Workload {
        name: "two-phase".into(),
        schema: "CREATE TABLE accounts (id int PRIMARY KEY, balance bigint); CREATE TABLE entries (id int PRIMARY KEY, account int);".into(),
        rows: format!("INSERT INTO accounts SELECT g, 0 FROM generate_series(0, {BRANCHES}) g;"),
        changes: (0..BRANCHES).map(branch).collect(),
        ..Workload::default()
    }
}

/// The rival's time over Syncline's. Each side's tables are in a schema of its name, and all go into one database.
fn race(workloads: &[Workload; 2], rival_first: bool) -> f64 {
    let [here, there] = servers();
    let within = |side: usize, script: &str| format!("SET search_path = {}; {script}", SIDES[side]);
    let schema = |side: usize| format!("CREATE SCHEMA {}; {}", SIDES[side], within(side, &workloads[side].schema));
    let sources = [0, 1].map(|side| here.database(&(schema(side) + &workloads[side].rows + "VACUUM ANALYZE")));
    let [ours, theirs] = [(); 2].map(|()| there.database(&(schema(0) + &schema(1))));
    let (rivals, mut node) = (sources.each_ref().map(|source| Builtin::new(source, &theirs)), Node::new());
    let links: String = (0..2).map(|side| definition(SIDES[side], &sources[side], &ours)).collect();
    node.redefine(&(links + "[group.bank]\nlinks = ['east', 'west']\nglobal_id = '^(.*)-'"));
    node.wait();
    node.halt();
    for (side, source) in sources.iter().enumerate() {
        Workload { changes: within(side, &workloads[side].changes), ..Workload::default() }.write_backlog(source);
    }
    let mut times = [Duration::ZERO; 2];
    for is_rival in [rival_first, !rival_first] {
        if is_rival {
            times[0] = timed(&theirs, || {
                rivals.iter().for_each(Builtin::start);
                rivals.iter().for_each(Builtin::wait);
            });
            rivals.iter().for_each(Builtin::halt);
        } else {
            times[1] = timed(&ours, || {
                node.start();
                node.wait();
            });
            node.kill();
        }
    }
    node.start();
    node.wait();
    sources.iter().for_each(|source| assert_equal(source, &ours, ""));
    println!("  {}: built-in {:.1?}, Syncline {:.1?}", workloads[0].name, times[0], times[1]);
    times[0].div_duration_f64(times[1])
}

/// From commit to visible, for rows that are written a hundred times a second beside a load of transfers.
fn lag(interval: &str, shards: &Shards) {
    const PINGS: u32 = 1500;
    shards.sources[0].sql("CREATE TABLE ping (id int PRIMARY KEY, sent timestamptz)");
    let _node = shards.run(interval, ["", ""]);
    let send = format!(
        "DO $$ BEGIN FOR id IN 1..{PINGS} LOOP INSERT INTO ping VALUES (id, clock_timestamp()); COMMIT; PERFORM pg_sleep(0.01); END LOOP; END $$"
    );
    let watch = format!(
        "SET synchronous_commit = off; CREATE TEMP TABLE seen (id int, ms float8);
         DO $$ DECLARE latest int := 0; BEGIN WHILE latest < {PINGS} LOOP
            WITH new AS (INSERT INTO seen SELECT id, extract(epoch FROM clock_timestamp() - sent) * 1000 FROM ping WHERE id > latest RETURNING id)
            SELECT coalesce(max(id), latest) INTO latest FROM new; PERFORM pg_sleep(0.002); COMMIT;
         END LOOP; END $$;
         SELECT format('median %s ms, p99 %s ms, most %s ms', round(percentile_cont(0.5) WITHIN GROUP (ORDER BY ms)),
            round(percentile_cont(0.99) WITHIN GROUP (ORDER BY ms)), round(max(ms))) FROM seen"
    );
    shards.under_load(|| {
        std::thread::scope(|scope| {
            scope.spawn(|| shards.sources[0].sql(&send));
            let targets = if shards.targets[0].name == shards.targets[1].name { "one target" } else { "two targets" };
            println!("lag at {interval}, {targets}: {}", shards.targets[0].sql(&watch));
        })
    });
}

fn main() {
    let pairs = [[0, 1].map(two_phase)].into_iter().chain(["bank", "bulk"].map(|name| [name; 2].map(Workload::read)));
    for workloads in pairs.filter(|pair| is_chosen(&pair[0].name)) {
        println!(
            "{}: {:.2}x",
            workloads[0].name,
            median((0..rounds()).map(|round| race(&workloads, round % 2 == 0)).collect())
        );
    }
    for interval in ["1s", "100ms"].into_iter().filter(|_| is_chosen("lag")) {
        let server = Postgres::start("fsync = on\ntrack_commit_timestamp = on");
        lag(interval, &Shards::merged_on(&server));
        lag(interval, &Shards::new(&server, [server.database(""), server.database("")]));
    }
}
