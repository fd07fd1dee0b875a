//! Random schema changes among concurrent writes and kills. `SEED` chooses another history.

use std::sync::atomic::{AtomicBool, Ordering};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use syncline_lab::*;

const STEPS: usize = 70;

fn write(source: &Database, seed: u64, stopping: &AtomicBool) {
    let (mut random, mut session) = (StdRng::seed_from_u64(seed), source.session(""));
    while !stopping.load(Ordering::Relaxed) {
        session.run(&Migrations::write(&mut random));
        std::thread::sleep(std::time::Duration::from_millis(3));
    }
}

#[test]
fn random_migrations_under_writes_and_kills_leave_equal_rows_and_definitions() {
    let first: u64 = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    for (seed, (programs, method)) in (first..).zip(installations().iter().cycle().zip(["transaction", "table"])) {
        println!("seed {seed}, method {method}");
        let server = Postgres::of(programs, "");
        let (source, target) = (server.database(Migrations::SCHEMA), server.database(""));
        let mut node = Node::defined(&source, &target, &format!("import.method = '{method}'"));
        node.wait();
        let (mut random, mut model, stopping) =
            (StdRng::seed_from_u64(seed), Migrations::default(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            let (_stopper, source, stopping) = (Stopper(&stopping), &source, &stopping);
            (0..2).for_each(|writer| drop(scope.spawn(move || write(source, seed * 10 + writer, stopping))));
            for step in 0..STEPS {
                let Some(statements) = model.step(&mut random, step) else { continue };
                println!("{statements}");
                source.sql(&if random.random() { format!("BEGIN; {statements}; COMMIT") } else { statements });
                match random.random_range(0..16) {
                    0 | 1 => node.restart(),
                    2 => node.wait(),
                    _ => {}
                }
            }
        });
        node.wait();
        assert_equal(&source, &target, "");
        assert_equal(&source, &target, &format!("{DEFINITIONS} SELECT enum_range(NULL::mood)"));
    }
}
