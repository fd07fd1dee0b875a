use rand::RngExt;
use rand::rngs::StdRng;

/// Random schema changes, and writes that fit any of them.
#[derive(Default)]
pub struct Migrations {
    /// Each with its table.
    columns: Vec<(&'static str, String)>,
    indexes: Vec<String>,
    tables: Vec<String>,
    partitions: Vec<String>,
}

fn take<T>(random: &mut StdRng, from: &mut Vec<T>) -> Option<T> {
    (!from.is_empty()).then(|| from.swap_remove(random.random_range(0..from.len())))
}

impl Migrations {
    /// Every table keeps `id` and `n`, which the writers use.
    pub const SCHEMA: &str = "CREATE TYPE mood AS ENUM ('m');
    CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (id int PRIMARY KEY, n int);
    CREATE TABLE c (id int PRIMARY KEY, n int) PARTITION BY RANGE (id); CREATE TABLE c_rest PARTITION OF c FOR VALUES FROM (0) TO (1000);";

    pub fn write(random: &mut StdRng) -> String {
        let (table, id) = (["a", "b", "c"][random.random_range(0..3)], random.random_range(0..200));
        match table != "a" && random.random_bool(0.2) {
            true => format!("DELETE FROM {table} WHERE id = {id}"),
            false => {
                format!("INSERT INTO {table} AS t (id, n) VALUES ({id}, 0) ON CONFLICT (id) DO UPDATE SET n = t.n + 1")
            }
        }
    }

    /// Statements that succeed on a source with no link.
    pub fn step(&mut self, random: &mut StdRng, step: usize) -> Option<String> {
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
