//! Random schema changes among concurrent writes and kills. `SEED` chooses another history.

use std::sync::atomic::{AtomicBool, Ordering};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use syncline_lab::*;

const STEPS: usize = 70;

/// Every table keeps `id` and `n`, which the writers use.
const SCHEMA: &str = "CREATE TYPE mood AS ENUM ('m');
    CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (id int PRIMARY KEY, n int);
    CREATE TABLE c (id int PRIMARY KEY, n int) PARTITION BY RANGE (id); CREATE TABLE c_rest PARTITION OF c FOR VALUES FROM (0) TO (1000);";

#[derive(Default)]
struct Model {
    /// Each with its table.
    columns: Vec<(&'static str, String)>,
    indexes: Vec<String>,
    tables: Vec<String>,
    partitions: Vec<String>,
}

fn take<T>(random: &mut StdRng, from: &mut Vec<T>) -> Option<T> {
    (!from.is_empty()).then(|| from.swap_remove(random.random_range(0..from.len())))
}

impl Model {
    /// Statements that succeed on a source with no link.
    fn step(&mut self, random: &mut StdRng, step: usize) -> Option<String> {
        let (table, name) = (["a", "b", "c"][random.random_range(0..3)], format!("x{step}"));
        Some(match random.random_range(0..15) {
            0..=2 => {
                self.columns.push((table, name.clone()));
                let kinds = [
                    "int",
                    "text DEFAULT 'd'",
                    "timestamptz NOT NULL DEFAULT now()",
                    "float8 DEFAULT random()",
                    "mood DEFAULT 'm'",
                    "serial",
                ];
                format!("ALTER TABLE {table} ADD {name} {}", kinds[random.random_range(0..kinds.len())])
            }
            3 => take(random, &mut self.columns)
                .map(|(table, column)| format!("ALTER TABLE {table} DROP {column} CASCADE"))?,
            4 => {
                let (table, column) = take(random, &mut self.columns)?;
                self.columns.push((table, name.clone()));
                format!("ALTER TABLE {table} RENAME {column} TO {name}")
            }
            5 => {
                let (table, column) = take(random, &mut self.columns)?;
                self.columns.push((table, column.clone()));
                let altering = format!("ALTER {column}");
                format!(
                    "ALTER TABLE {table} {altering} DROP DEFAULT, {altering} DROP NOT NULL, {altering} TYPE int USING length({column}::text)"
                )
            }
            6 => format!(
                "ALTER TABLE {table} ALTER n TYPE {} USING n + 1",
                ["int", "bigint", "numeric(12, 2)"][random.random_range(0..3)]
            ),
            7 => {
                self.indexes.push(name.clone());
                format!("CREATE {} INDEX {name} ON {table} (n, id)", if random.random() { "UNIQUE" } else { "" })
            }
            8 => format!("DROP INDEX {}", take(random, &mut self.indexes)?),
            9 => format!("ALTER TABLE {table} ADD CONSTRAINT {name} CHECK (id >= 0)"),
            10 => {
                self.tables.push(name.clone());
                match random.random() {
                    true => format!(
                        "CREATE TABLE {name} AS SELECT id, n FROM {table}; UPDATE {name} SET n = 0 WHERE id % 2 = 0"
                    ),
                    false => format!("CREATE TABLE {name} (id int REFERENCES a); INSERT INTO {name} SELECT id FROM a"),
                }
            }
            11 => {
                let old = take(random, &mut self.tables)?;
                if random.random() {
                    return Some(format!("DROP TABLE {old}"));
                }
                self.tables.push(name.clone());
                format!("ALTER TABLE {old} RENAME TO {name}; DELETE FROM {name} WHERE id % 3 = 0")
            }
            12 => {
                self.partitions.push(name.clone());
                let id = 1000 + step;
                format!(
                    "CREATE TABLE {name} PARTITION OF c FOR VALUES FROM ({id}) TO ({id} + 1); INSERT INTO c (id, n) VALUES ({id}, 0)"
                )
            }
            13 => format!(
                "ALTER TABLE c DETACH PARTITION {0}; UPDATE {0} SET n = -1",
                take(random, &mut self.partitions)?
            ),
            _ => format!("ALTER TYPE mood ADD VALUE '{name}'"),
        })
    }
}

fn write(source: &Database, seed: u64, stopping: &AtomicBool) {
    let (mut random, mut session) = (StdRng::seed_from_u64(seed), source.session(""));
    while !stopping.load(Ordering::Relaxed) {
        let (table, id) = (["a", "b", "c"][random.random_range(0..3)], random.random_range(0..200));
        session.run(&match table != "a" && random.random_bool(0.2) {
            true => format!("DELETE FROM {table} WHERE id = {id}"),
            false => {
                format!("INSERT INTO {table} AS t (id, n) VALUES ({id}, 0) ON CONFLICT (id) DO UPDATE SET n = t.n + 1")
            }
        });
        std::thread::sleep(std::time::Duration::from_millis(3));
    }
}

#[test]
fn random_migrations_under_writes_and_kills_leave_equal_rows_and_definitions() {
    let first: u64 = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    for (seed, (programs, method)) in (first..).zip(installations().iter().cycle().zip(["transaction", "table"])) {
        println!("seed {seed}, method {method}");
        let server = Postgres::of(programs, "");
        let (source, target) = (server.database(SCHEMA), server.database(""));
        let mut node = Node::defined(&source, &target, &format!("import.method = '{method}'"));
        node.wait();
        let (mut random, mut model, stopping) = (StdRng::seed_from_u64(seed), Model::default(), AtomicBool::new(false));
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
