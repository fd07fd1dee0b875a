//! Writers on the sources, and readers on the targets that must never see part of a transaction.
//! A server may be down at any time, so each carries on after an error.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use syncline_lab::*;

use crate::world::World;

/// It is given the number of its turn, and returns whether the databases let it do its work.
type Step<'a> = Box<dyn FnMut(&mut StdRng, usize) -> bool + Send + 'a>;

pub fn start<'a>(
    scope: &'a Scope<'a, '_>,
    world: &'a World,
    seed: u64,
    stopping: &'a AtomicBool,
) -> Vec<ScopedJoinHandle<'a, ()>> {
    let (mut migrations, mut sums) = (Migrations::default(), BTreeMap::new());
    let books = "(SELECT sum(balance) FROM accounts) = 0 AND (SELECT count(DISTINCT turn) FROM bulk) = 1";
    let history = "(SELECT coalesce(sum(new_amount), 0) FROM entries) = 0";
    let shards = "(SELECT sum(balance) FROM east) + (SELECT sum(balance) FROM west) = 0
                  OR NOT EXISTS (SELECT FROM syncline.sync_points)";
    let steps: [Step<'a>; 7] = [
        Box::new(|random, turn| world.shop.try_sql(&trade(random, turn)).is_ok()),
        Box::new(move |random, turn| {
            let step = (turn % 8 == 0 && world.migrates.load(Ordering::Relaxed))
                .then(|| migrations.step(random, turn))
                .flatten();
            step.is_some_and(|statements| world.shop.try_sql(&format!("BEGIN; {statements}; COMMIT")).is_ok())
        }),
        Box::new(|random, turn| {
            end_prepared(world).and_then(|_| world.shards.sources[0].try_sql(&transfers(world, random, turn))).is_ok()
        }),
        Box::new(|_, _| audit(&world.plain, books)),
        Box::new(|_, _| audit(&world.history, history)),
        Box::new(|_, _| audit(&world.shards.targets[0], shards)),
        Box::new(move |_, _| audit_apart(world, &mut sums)),
    ];
    let repeat = |(mut step, number): (Step<'a>, u64)| {
        scope.spawn(move || {
            let (mut random, mut worked) = (StdRng::seed_from_u64(seed * 10 + number), 0);
            for turn in (0..).take_while(|_| !stopping.load(Ordering::Relaxed)) {
                worked += usize::from(step(&mut random, turn));
                std::thread::sleep(Duration::from_millis(200));
            }
            assert!(worked > 1, "load {number} hardly ran");
        })
    };
    steps.into_iter().zip(0..).map(repeat).collect()
}

/// Small transactions, and now and then one that takes several frames.
fn trade(random: &mut StdRng, turn: usize) -> String {
    let mut script = String::new();
    for _ in 0..20 {
        let amount = random.random_range(1..1000);
        script += "BEGIN;";
        for (account, amount) in [amount, -amount].map(|amount| (random.random_range(1..=200), amount)) {
            script += &format!(
                "UPDATE accounts SET balance = balance + {amount} WHERE id = {account};
                 INSERT INTO entries VALUES ({account}, {amount});"
            );
        }
        script += &format!("COMMIT; {}; SELECT pg_sleep(0.01);", Migrations::write(random));
    }
    if turn.is_multiple_of(8) {
        let filling = "(SELECT string_agg(md5(id || '.' || turn || '.' || g), '') FROM generate_series(1, 6) AS g)";
        script += &format!("UPDATE bulk SET turn = {turn}, filling = {filling}");
    }
    script
}

/// The first side is prepared first and committed first. A transfer that is rolled back never reaches the second.
fn transfers(world: &World, random: &mut StdRng, turn: usize) -> String {
    let on = |side: usize, sql: String| format!("\\connect {}\n{sql};\n", world.shards.sources[side].name);
    let [mut first, mut second, mut commits, mut last_commits] = [const { String::new() }; 4];
    for account in [1, 2, 3, 4].map(|number| number + 4 * random.random_range(0..5)) {
        let (id, amount) = (format!("{turn}.{account}"), random.random_range(1..1000));
        let prepare =
            |side| format!("BEGIN; {} PREPARE TRANSACTION '{id}-{side}';", Shards::booking(side, account, amount));
        first += &prepare(0);
        if random.random_bool(0.1) {
            first += &format!("ROLLBACK PREPARED '{id}-0';");
            continue;
        }
        second += &prepare(1);
        commits += &format!("COMMIT PREPARED '{id}-0'; SELECT pg_sleep(0.02);");
        last_commits += &format!("COMMIT PREPARED '{id}-1';");
    }
    on(0, first) + &on(1, second) + &on(0, commits) + &on(1, last_commits)
}

/// Recovers as a transaction manager would: a transfer is committed if its second side was prepared.
pub fn end_prepared(world: &World) -> Result<(), String> {
    let prepared = world.shards.sources[0].try_sql("SELECT gid FROM pg_prepared_xacts ORDER BY 1")?;
    prepared.lines().try_for_each(|gid| {
        let (id, side) = gid.split_once('-').unwrap();
        let verb = if prepared.lines().any(|other| other == format!("{id}-1")) { "COMMIT" } else { "ROLLBACK" };
        world.shards.sources[usize::from(side == "1")].try_sql(&format!("{verb} PREPARED '{gid}'")).map(drop)
    })
}

fn watch(target: &Database, query: &str) -> String {
    target.try_sql(&format!("{query}; DO 'BEGIN PERFORM pg_sleep(0.05); END';").repeat(8)).unwrap_or_default()
}

fn audit(target: &Database, condition: &str) -> bool {
    let seen = watch(target, &format!("SELECT ({condition}) IS TRUE"));
    assert!(!seen.contains('f'), "a reader saw part of a transaction: {condition}");
    !seen.is_empty()
}

/// Separate targets are compared by sync point. `sums` holds the first side's at each.
fn audit_apart(world: &World, sums: &mut BTreeMap<String, String>) -> bool {
    let queries = ["sum(balance) FROM east", "-sum(balance) FROM west"];
    let seen = std::thread::scope(|scope| {
        let look = |side: usize| {
            let query = format!("SELECT sync_point, (SELECT {}) FROM syncline.sync_points", queries[side]);
            scope.spawn(move || watch(&world.apart[side], &query))
        };
        [0, 1].map(look).map(|thread| thread.join().unwrap())
    });
    for (point, sum) in seen.iter().flat_map(|seen| seen.lines()).filter_map(|line| line.split_once('|')) {
        assert_eq!(sums.entry(point.into()).or_insert(sum.into()), sum, "sync point {point} has half a transfer");
    }
    seen.iter().all(|seen| !seen.is_empty())
}
