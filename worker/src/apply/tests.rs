//! Set-wise apply against ordered replay, on a real server.
//!
//! A model of the source makes histories that are valid there. Both ways must leave the same rows at every commit,
//! and where the target was tampered with, stop at the same transaction for the same reason.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use syncline_common::change::{Begin, Change, Form, Name, Record, Row, SentColumn, Shape, Value};
use syncline_common::codec;
use syncline_common::frame::Builder;
use syncline_common::pg::sandbox::Sandbox;
use syncline_common::pg::{Client, Server, catalog};

use super::*;
use crate::target::stored::{self, StoredTable};
use syncline_common::pg::Sql;

const SEED: u64 = 2;
const KEYS: i32 = 24;
/// Each has the columns k, u and big. `big` is out of line: an update that leaves it alone does not send it.
const TABLES: [(&str, &str, bool); 7] = [
    ("plain", "k int PRIMARY KEY, u int, big int", false),
    ("second_unique", "k int PRIMARY KEY, u int UNIQUE, big int", false),
    ("full_identity", "k int PRIMARY KEY, u int, big int", true),
    ("widened", "big bigint, k bigint PRIMARY KEY, u numeric, own int DEFAULT 7", false),
    ("unindexed", "k int, u int, big int", false),
    ("keyless", "k int, u int, big int", true),
    ("keyless_indexed", "k int, u int, big int, own int GENERATED ALWAYS AS (NULL) STORED, UNIQUE (k, own)", true),
];

type Values = [Option<i32>; 3];

#[derive(Clone, Copy, Debug)]
enum Step {
    Insert(i32, i32),
    Update {
        pick: usize,
        k: Option<i32>,
        u: Option<i32>,
        big: bool,
    },
    Delete(usize),
    Truncate,
    Commit,
    /// Commits, and lets the target catch up.
    Drain,
}

fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let (key, pick) = (0..KEYS, 0..KEYS as usize);
    let update = (pick.clone(), prop::option::weighted(0.2, key.clone()), prop::option::of(key.clone()), any::<bool>());
    let step = prop_oneof![
        120 => (key.clone(), key).prop_map(|(k, u)| Step::Insert(k, u)),
        150 => update.prop_map(|(pick, k, u, big)| Step::Update { pick, k, u, big }),
        60 => pick.prop_map(Step::Delete),
        1 => Just(Step::Truncate),
        25 => Just(Step::Commit),
        1 => Just(Step::Drain),
    ];
    prop::collection::vec((0..TABLES.len(), step), 200..1200)
}

struct Source {
    rows: Vec<Vec<Values>>,
    shapes: Vec<Arc<[u8]>>,
    form: Form,
    builder: Builder,
    serial: i32,
    end: u64,
}

impl Source {
    fn new(form: Form) -> Self {
        let shape = |(table, (name, _, full)): (u32, &(&str, &str, bool))| {
            let column = |name: &str| SentColumn {
                name: name.into(),
                identifies: *full || name == "k",
                form,
                type_id: 23,
                modifier: -1,
            };
            let columns = ["k", "u", "big"].map(column).into();
            codec::encode(&Shape {
                table: table.into(),
                name: Name::new("public", name),
                full_identity: *full,
                columns,
                ..Shape::default()
            })
            .into()
        };
        let rows = vec![(0..KEYS).step_by(2).map(|k| [Some(k); 3]).collect(); TABLES.len()];
        let mut source = Self {
            rows,
            shapes: (0..).zip(&TABLES).map(shape).collect(),
            form,
            builder: Builder::new(Position(1)),
            serial: 0,
            end: 1,
        };
        source.begin();
        source
    }

    fn begin(&mut self) {
        self.builder.push(&Record::Begin(Begin { commit: Position(self.end + 5), unix_micros: 0 })).unwrap();
    }

    fn encode(&self, values: Values, big_unchanged: bool) -> Vec<u8> {
        let mut row = Vec::new();
        for (at, value) in values.into_iter().enumerate() {
            let bytes = value
                .map(|n| if self.form == Form::Text { n.to_string().into_bytes() } else { n.to_be_bytes().into() });
            let value = if at == 2 && big_unchanged {
                Value::Unchanged
            } else {
                bytes.as_deref().map_or(Value::Null, Value::Bytes)
            };
            value.write(self.form, &mut row);
        }
        row
    }

    /// Does nothing where the source's own constraints would refuse.
    fn play(&mut self, table: usize, step: Step) {
        let ((name, _, full), rows) = (TABLES[table], &self.rows[table]);
        let keyless = name.starts_with("keyless");
        // Rows with no key are drawn from few values, so that many are identical.
        let value = |n: i32| if keyless { (n % 3 != 0).then_some(n % 3) } else { (n % 5 != 0).then_some(n) };
        let key = |n: i32| if keyless { value(n) } else { Some(n) };
        self.serial += 1;
        let fresh = Some(if keyless { self.serial % 2 } else { self.serial });
        let (at, new, big_unchanged) = match step {
            Step::Commit | Step::Drain => {
                self.end += 10;
                self.builder.push(&Record::Commit { end: Position(self.end) }).unwrap();
                self.builder.flush_progress();
                return self.begin();
            }
            Step::Truncate => {
                self.rows[table].clear();
                let shapes = vec![self.builder.shapes.place(&self.shapes[table])];
                return self.builder.push(&Record::Truncate { shapes }).unwrap();
            }
            Step::Insert(k, u) => (None, Some([key(k), value(u), fresh]), false),
            _ if rows.is_empty() => return,
            Step::Delete(pick) => (Some(pick % rows.len()), None, false),
            Step::Update { pick, k, u, big } => {
                let old = rows[pick % rows.len()];
                (
                    Some(pick % rows.len()),
                    Some([k.map_or(old[0], key), u.map_or(old[1], value), if big { fresh } else { old[2] }]),
                    !big,
                )
            }
        };
        let clashes = |new: Values| {
            let mut others = rows.iter().enumerate().filter(|(other, _)| Some(*other) != at);
            others.any(|(_, row)| row[0] == new[0] || (name == "second_unique" && new[1].is_some() && row[1] == new[1]))
        };
        if !keyless && new.is_some_and(clashes) {
            return;
        }
        let old = at.map(|at| self.rows[table].swap_remove(at));
        self.rows[table].extend(new);
        let sent_old = old.filter(|old| full || new.is_none_or(|new| new[0] != old[0]));
        let sent_old = sent_old.map(|old| self.encode(if full { old } else { [old[0], None, None] }, false));
        let sent_new = new.map(|new| self.encode(new, big_unchanged));
        let change = match (sent_old.as_deref().map(Row), sent_new.as_deref().map(Row)) {
            (_, Some(new)) if old.is_none() => Change::Insert { new },
            (old, Some(new)) => Change::Update { old, new },
            (old, None) => Change::Delete { old: old.unwrap() },
        };
        let shape = self.builder.shapes.place(&self.shapes[table]);
        self.builder.push(&Record::Change { shape, change }).unwrap();
    }

    fn sorted_rows(&self) -> Vec<Vec<Values>> {
        self.rows.iter().cloned().map(|mut rows| (rows.sort_unstable(), rows).1).collect()
    }
}

async fn rows(client: &mut Client) -> Vec<Vec<Values>> {
    let of = |(name, ..): (&str, &str, bool)| {
        format!(
            "(SELECT coalesce(json_agg(ARRAY[k, u, big] ORDER BY k NULLS FIRST, u NULLS FIRST, big), '[]') FROM public.{name})"
        )
    };
    client.json(&format!("SELECT json_build_array({})::text", TABLES.map(of).join(",")), &[]).await.unwrap()
}

/// Puts the tables back to their first rows, tampers with them, and returns an applier for them.
async fn prepare(server: &Server, client: &mut Client, tampering: &str, queue: &Arc<Queue>) -> (Connection, Applier) {
    let refill = TABLES.map(|(name, ..)| {
        format!("DELETE FROM public.{name}; INSERT INTO public.{name} (k, u, big) SELECT k, k, k FROM generate_series(0, {KEYS} - 1, 2) k;")
    });
    client
        .run(&format!("{} {tampering}; UPDATE syncline.target_links SET position = '0/1'", refill.concat()))
        .await
        .unwrap();
    let names = TABLES.map(|(name, ..)| Name::new("public", name));
    let described = catalog::describe_named(client, &names.each_ref()).await.unwrap();
    let table = |(id, source): (u32, catalog::Table)| {
        // On the source, every column is an integer.
        let columns = source
            .columns
            .iter()
            .map(|column| catalog::Column { type_id: 23, modifier: -1, ..column.clone() })
            .collect();
        let source = catalog::Table { id, columns, ..source };
        (id.into(), StoredTable { source, snapshot: Some(Position(1)), ..Default::default() })
    };
    let tables: BTreeMap<_, _> = (0..).zip(described.into_iter().flatten()).map(table).collect();
    let connection = Connection::new(server.wire().await.unwrap()).await.unwrap();
    (connection, Applier::new(lease(), tables, queue.clone(), Position(1)).unwrap())
}

fn lease() -> Lease {
    Lease { side: Side::Target, link: "test".into(), epoch: 1 }
}

/// Applies all that is queued. Returns the fault that stopped it, if any, and how often a table had to be folded in
/// turn, and replayed.
async fn drain((connection, applier): &mut (Connection, Applier), end: Position) -> (Option<Fault>, [u32; 2]) {
    let mut fallbacks = [0; 2];
    while applier.position() < end {
        applier.distrusted.clear();
        match applier.batch(connection, &Bounds::default(), |_, _| String::new()).await {
            Ok(_) => {
                applier.distrusted.values().for_each(|(care, _)| fallbacks[usize::from(*care == Care::Replay)] += 1)
            }
            Err(fault) => return (Some(fault), fallbacks),
        }
    }
    (None, fallbacks)
}

async fn compare(
    sides: &mut [(Server, Client); 2],
    form: Form,
    tampering: &str,
    steps: &[(usize, Step)],
) -> (bool, u32) {
    let folder = tempfile::tempdir().unwrap();
    let (queue, mut source) = (Queue::open(folder.path(), Default::default()).unwrap(), Source::new(form));
    queue.restart_at(Position(1)).unwrap();
    let [(folding_server, folded), (replaying_server, replayed)] = sides;
    let mut folding = prepare(folding_server, folded, tampering, &queue).await;
    let mut replaying = prepare(replaying_server, replayed, tampering, &queue).await;
    replaying.1.always_replay = true;
    if steps.len().is_multiple_of(3) {
        // Chunks of a few kilobytes, so that some are planned ahead.
        folding.1.feed.share_memory(12_000);
    }
    let mut all_fallbacks = 0;
    for (table, step) in steps.iter().copied().chain([(0, Step::Drain)]) {
        source.play(table, step);
        source.builder.take().iter().for_each(|frame| queue.append(frame).unwrap());
        if matches!(step, Step::Drain) {
            let ((fault, [fallbacks, replays]), (expected, _)) =
                (drain(&mut folding, Position(source.end)).await, drain(&mut replaying, Position(source.end)).await);
            assert_eq!((&fault, folding.1.position()), (&expected, replaying.1.position()));
            assert_eq!(rows(folded).await, rows(replayed).await);
            if tampering.is_empty() {
                assert_eq!((&fault, replays, rows(folded).await), (&None, 0, source.sorted_rows()));
            } else if fault.is_some() {
                return (true, 0);
            }
            all_fallbacks += fallbacks;
        }
    }
    (false, all_fallbacks)
}

#[test]
fn set_wise_apply_cannot_be_told_from_ordered_replay() {
    let sandbox = Sandbox::start(&Sandbox::programs().unwrap(), "").unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let side = async |name: &str| {
        let server = |name: &str| Server::resolve(Side::Target, &sandbox.url(name), None).unwrap();
        server("postgres").client().await.unwrap().run(&format!("CREATE DATABASE {name}")).await.unwrap();
        let mut client = server(name).client().await.unwrap();
        client
            .run(&TABLES.map(|(name, columns, _)| format!("CREATE TABLE public.{name} ({columns});")).concat())
            .await
            .unwrap();
        lease().enrol(&mut client, stored::SCHEMA).await.unwrap();
        (server(name), client)
    };
    let sides = std::cell::RefCell::new([runtime.block_on(side("folded")), runtime.block_on(side("replayed"))]);
    // A stray row in the table with a second unique index is left out: a value that lasts for no commit can clash
    // with it in replay alone.
    let tampering =
        (prop::sample::select(vec![0, 2, 3, 4, 5, 6]), 0..KEYS).prop_map(|(table, k)| match (TABLES[table].0, k % 2) {
            (name, 0) => format!("DELETE FROM public.{name} WHERE k = {k}"),
            (name, _) => format!("INSERT INTO public.{name} (k, u, big) VALUES ({k}, -1, -1)"),
        });
    let form = prop_oneof![Just(Form::Text), Just(Form::Binary(23))];
    let config = ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(SEED),
        max_shrink_iters: 200,
        failure_persistence: None,
        ..Default::default()
    };
    println!("seed {SEED}");
    let seen = std::cell::Cell::new((0, 0));
    let outcome =
        TestRunner::new(config).run(&(form, prop::option::of(tampering), steps()), |(form, tampering, mut steps)| {
            // Only that table can make a valid history fail as a set, so without it nothing may fall back.
            let without_swaps = tampering.is_none() && steps.len() % 2 == 0;
            steps.retain(|(table, step)| !without_swaps || *table != 1 || matches!(step, Step::Commit | Step::Drain));
            let (stopped, fallbacks) =
                runtime.block_on(compare(&mut sides.borrow_mut(), form, &tampering.unwrap_or_default(), &steps));
            prop_assert!(!without_swaps || fallbacks == 0, "folding failed on a valid history");
            seen.set((seen.get().0 + u32::from(stopped), seen.get().1 + fallbacks));
            Ok(())
        });
    outcome.unwrap();
    assert!(seen.get().0 > 5 && seen.get().1 > 0, "too few conflicts and fallbacks were tried: {:?}", seen.get());
}
