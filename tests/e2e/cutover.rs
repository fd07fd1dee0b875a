//! `cutover`, and the migration guide.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use syncline_common::Side;
use syncline_common::pg::{Server, Sql};
use syncline_lab::*;

const SHOP: &str = "SET ROLE app;
    CREATE TABLE orders (id serial PRIMARY KEY, client int, placed timestamptz DEFAULT now());
    CREATE TABLE audit (order_id int);
    CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit VALUES (NEW.id); RETURN NULL; END';
    REVOKE ALL ON FUNCTION record FROM PUBLIC;
    CREATE TRIGGER record AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION record();
    INSERT INTO orders (client) SELECT -1 FROM generate_series(1, 1000);
    CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM orders;
    GRANT SELECT (id) ON orders TO reader; GRANT SELECT ON totals TO reader;";

const RIGHTS: &str = "SELECT relname, relowner::regrole, has_table_privilege('reader', oid, 'SELECT') FROM pg_class
        WHERE relnamespace = 'public'::regnamespace ORDER BY 1;
    SELECT has_column_privilege('reader', 'orders', 'id', 'SELECT'), has_function_privilege('reader', 'record()', 'EXECUTE')";

const TRACES: &str = "SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'syncline%'";

/// A server that asks every role but its superuser for a SCRAM password.
fn shop(programs: &std::path::Path) -> Database {
    let server = Postgres::of(programs, "");
    let rules = "local all postgres trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
    std::fs::write(server.sandbox.home().join("data/pg_hba.conf"), rules).unwrap();
    server.admin().sql(
        "SELECT pg_reload_conf(); CREATE ROLE app LOGIN PASSWORD 'secret'; CREATE ROLE mover LOGIN PASSWORD 'secret'; CREATE ROLE reader;
         CREATE DATABASE shop OWNER app",
    );
    Database { server, name: "shop".into() }
}

fn url(database: &Database, role: &str) -> String {
    database.url().replace("postgres@", &format!("{role}:secret@"))
}

/// Places orders over one connection until that is turned away, and then at the next database.
/// Returns the longest time for which a write was held up.
fn client(databases: [&Database; 3], placed: &Mutex<Vec<(usize, i64)>>, stopping: &AtomicBool) -> Duration {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let mut longest = Duration::ZERO;
        for (place, database) in databases.into_iter().enumerate() {
            let mut session =
                Server::resolve(Side::Source, &url(database, "app"), None).unwrap().client().await.unwrap();
            while !stopping.load(Ordering::Relaxed) {
                let began = Instant::now();
                let outcome =
                    session.json("INSERT INTO public.orders (client) VALUES (1) RETURNING id::text", &[]).await;
                longest = longest.max(began.elapsed());
                match outcome {
                    Ok(id) => placed.lock().unwrap().push((place, id)),
                    // The source's own fence is lifted only once the target's has been sealed.
                    Err(fault) if fault.sqlstate() == Some("25006") && place == 2 => {}
                    Err(fault) if fault.sqlstate() == Some("25006") => break,
                    Err(fault) => panic!("{fault}"),
                }
                tokio::time::sleep(Duration::from_millis(3)).await;
            }
        }
        longest
    })
}

#[test]
fn the_guide_migrates_the_oldest_version_to_the_newest_under_load_and_back() {
    let (source, target, mut node) = (shop(installations().last().unwrap()), shop(&installations()[0]), Node::new());
    source.sql(SHOP);
    let blocks: Vec<&str> = include_str!("../../docs/migration.md")
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap())
        .collect();
    let ([prepare, run, cutover, back], home, data) =
        (blocks.try_into().unwrap(), node.home.path().to_path_buf(), node.data());
    let path =
        std::env::join_paths([binary().parent().unwrap(), &installations()[0], "/usr/bin".as_ref(), "/bin".as_ref()])
            .unwrap();
    let (from, to) = (url(&source, "mover"), url(&target, "mover"));
    let variables = [
        ("SOURCE", from.clone()),
        ("TARGET", to.clone()),
        ("SOURCE_ADMIN", source.socket()),
        ("TARGET_ADMIN", target.socket()),
    ];
    let shell = |script: &str| {
        let mut command = Command::new("sh");
        command
            .args(["-ec", script])
            .current_dir(&home)
            .envs(variables.clone())
            .env("PATH", &path)
            .env("SYNCLINE_DATA_DIR", &data);
        let output = command.stdin(Stdio::null()).output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        // A busy machine may miss the guide's --timeout, and the cutover then gives up without harm.
        assert!(
            output.status.success() || (said.contains("--timeout") && !said.contains("may be fenced")),
            "{script}{said}"
        );
        println!("{said}");
        output.status.success()
    };

    let (placed, stopping) = (Mutex::<Vec<(usize, i64)>>::default(), AtomicBool::new(false));
    let orders_at = |place: usize| placed.lock().unwrap().iter().filter(|(at, _)| *at == place).count();
    std::thread::scope(|scope| {
        let stopper = Stopper(&stopping);
        let clients = [(); 3].map(|()| scope.spawn(|| client([&source, &target, &source], &placed, &stopping)));
        assert!(shell(prepare));
        let words: Vec<_> = run
            .split_whitespace()
            .skip(1)
            .map(|word| word.replace("\"$SOURCE\"", &from).replace("\"$TARGET\"", &to))
            .collect();
        node.launch(&words.iter().map(String::as_str).collect::<Vec<_>>());
        eventually("the link was defined", || node.link_status()["name"] == "main");
        eventually("the cutover came about", || shell(cutover));

        eventually("the target took orders", || orders_at(1) > 100);
        assert_eq!(target.sql(RIGHTS), source.sql(RIGHTS));
        assert!(target.number("TABLE totals") >= 1000 + orders_at(0) as i64);
        node.restart();
        node.ok(&["wait", "main-back"]);
        node.ok(&["verify", "main-back"]);
        assert_has(&node.fails(1, &["start", "main"]), &["has been cut over"]);
        let reader = source.session("BEGIN; SELECT count(*) FROM audit");
        scope.spawn(|| {
            eventually("the source took orders again", || orders_at(2) > 20);
            drop(reader);
        });
        assert!(shell(back));
        eventually("the source took orders again", || orders_at(2) > 20);
        drop(stopper);
        println!("the longest write took {:?}", clients.map(|client| client.join().unwrap()).iter().max());
    });

    let placed = placed.into_inner().unwrap();
    for (database, last) in [(&target, 1), (&source, 2)] {
        let mut expected: Vec<i64> =
            (1..=1000).chain(placed.iter().filter(|(at, _)| *at <= last).map(|(_, id)| *id)).collect();
        expected.sort_unstable();
        for query in ["SELECT id FROM orders ORDER BY 1", "SELECT order_id FROM audit ORDER BY 1"] {
            assert!(
                database.sql(query).lines().map(|id| id.parse::<i64>().unwrap()).eq(expected.clone()),
                "{query}, at place {last}"
            );
        }
    }
    node.ok(&["drop", "main-back", "--yes"]);
    for side in [source, target] {
        assert_eq!([side.slots(), side.number(TRACES), side.count("pg_namespace WHERE nspname = 'syncline'")], [0; 3]);
    }
    assert!(!node.reveals("secret"));
}

const PARTITIONED: &str =
    "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF t DEFAULT;";

/// A link on a server of its own, whose commands can be held at failpoints.
fn linked(source: &str, target: &str) -> (Database, Database, Node) {
    let (server, mut node) = (Postgres::start(""), Node::new());
    let (source, target) = (server.database(source), server.database(target));
    node.env.push(("SYNCLINE_FAILPOINTS".into(), node.home.path().display().to_string()));
    node.redefine(&definition("main", &source, &target));
    node.wait();
    (source, target, node)
}

fn held_at(node: &Node, failpoint: &str) -> (std::process::Child, PathBuf) {
    let held = PathBuf::from(node.file(failpoint, "")).with_extension("held");
    let command = node.spawn(&["cutover", "main", "--reverse", "--timeout", "60s", "--yes"]);
    eventually("the cutover got that far", || held.exists());
    (command, held)
}

#[test]
fn a_cutover_that_is_interrupted_lets_the_writers_go_on_or_is_finished_by_the_next() {
    let (source, target, mut node) = linked(
        &format!(
            "{PARTITIONED} CREATE ROLE app; ALTER TABLE t OWNER TO app; GRANT SELECT ON t TO PUBLIC; CREATE MATERIALIZED VIEW v AS TABLE t"
        ),
        "",
    );
    for (id, signal) in [(1, Some(Signal::SIGINT)), (2, Some(Signal::SIGKILL)), (3, None)] {
        let (mut command, held) = held_at(&node, "fenced");
        assert_has(&source.try_sql("SET lock_timeout = 50; INSERT INTO t VALUES (0)").unwrap_err(), &["lock timeout"]);
        match signal {
            Some(signal) => kill(Pid::from_raw(command.id() as i32), signal).unwrap(),
            None => node.restart(),
        }
        source.sql(&format!("INSERT INTO t VALUES ({id})"));
        std::fs::remove_file(held).unwrap();
        assert!(!command.wait().unwrap().success());
        eventually("the triggers were gone", || source.number(TRACES) == 0);
    }
    source.sql("REVOKE SELECT ON t FROM PUBLIC; GRANT INSERT ON t TO PUBLIC");
    let (mut command, _) = held_at(&node, "sealed");
    command.kill().unwrap();
    command.wait().unwrap();
    assert_has(&source.try_sql("DELETE FROM t").unwrap_err(), &["has moved to another database"]);
    target.sql("INSERT INTO t VALUES (4)");
    assert_has(
        &node.ok(&["cutover", "main", "--reverse", "--yes"]),
        &["Move the application now", "link main-back carries"],
    );
    node.wait();
    assert_eq!((source.count("t"), target.count("t"), target.count("v"), source.slots()), (4, 4, 4, 0));
    assert_equal(&source, &target, "SELECT relowner::regrole, relacl FROM pg_class WHERE relname = 't'");
}

#[test]
fn the_fence_waits_for_open_writers_and_turns_away_open_sessions_until_the_link_is_dropped() {
    let (source, target, node) = linked(
        &format!("{PARTITIONED} CREATE TABLE own (id int)"),
        "CREATE TABLE own (id int GENERATED BY DEFAULT AS IDENTITY)",
    );
    let _old = source.session("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    let mut writer = source.session("BEGIN; INSERT INTO t VALUES (1); INSERT INTO own VALUES (41)");
    let mut command = node.spawn(&["cutover", "main", "--no-verify", "--yes"]);
    eventually("the cutover waited", || source.count("pg_locks WHERE NOT granted") > 0);
    writer.run("COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    assert!(command.wait().unwrap().success());
    writer.run(
        "DO $$ BEGIN INSERT INTO t VALUES (2); EXCEPTION WHEN read_only_sql_transaction THEN NULL; END $$; COMMIT",
    );
    for statement in ["INSERT INTO part VALUES (2)", "UPDATE t SET id = 3", "TRUNCATE own", "COPY own FROM '/dev/null'"]
    {
        assert_has(&source.try_sql(statement).unwrap_err(), &["has moved"]);
    }
    assert_eq!(
        [source.count("t"), target.count("t"), target.number("INSERT INTO own DEFAULT VALUES RETURNING id")],
        [1, 1, 42]
    );
    assert_eq!((source.slots(), &node.link_status()["state"]), (0, &"stopped".into()));
    assert_has(&node.fails(1, &["start", "main", "--init", "--force", "--yes"]), &["has been cut over"]);

    let dump = Command::new(installations()[0].join("pg_dump")).arg(source.socket()).output().unwrap();
    source.server.database(&String::from_utf8(dump.stdout).unwrap()).sql("INSERT INTO t VALUES (2)");

    node.ok(&["drop", "main", "--yes"]);
    source.sql("INSERT INTO t VALUES (2)");
    let traces = [
        source.number(TRACES),
        source.count("pg_namespace WHERE nspname = 'syncline'"),
        source.count("pg_class WHERE relreplident = 'f'"),
    ];
    assert_eq!(traces, [0; 3]);
}

#[test]
fn a_cutover_gives_up_at_a_difference_a_slow_target_or_a_change_of_the_schema() {
    let (source, target, node) = linked(PARTITIONED, "");
    assert_has(&node.fails(1, &["cutover", "main"]), &["nothing was changed"]);
    target.sql("INSERT INTO t VALUES (9)");
    assert_has(&node.fails(1, &["cutover", "main", "--yes"]), &["the sides differ"]);
    target.sql("DELETE FROM t");
    assert_has(&node.fails(1, &["cutover", "main", "--yes", "--timeout", "1ms"]), &["--timeout"]);
    source.sql("INSERT INTO t VALUES (1)");

    let (mut command, held) = held_at(&node, "fenced");
    source.sql("CREATE TABLE late AS SELECT 1 AS id");
    std::fs::remove_file(held).unwrap();
    assert_eq!(command.wait().unwrap().code(), Some(1));
    source.sql("INSERT INTO t VALUES (2); INSERT INTO late VALUES (2)");
    node.wait();
    assert_equal(&source, &target, "");
    assert_eq!((node.status()["links"].as_array().unwrap().len(), target.slots()), (1, 0));
}

#[test]
fn a_cutover_waits_for_a_table_that_is_being_made_and_gets_past_autovacuum_and_contended_rows() {
    let server = Postgres::start("autovacuum = on\nautovacuum_naptime = 1");
    let (source, target) = (server.database(
        "CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app; SELECT format('ALTER DATABASE %I OWNER TO app', current_database()) \\gexec
         SET ROLE app; CREATE TABLE hot AS SELECT 0 AS n; CREATE TABLE log (n int);
         CREATE TABLE slow WITH (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1) AS SELECT generate_series(1, 50000)",
    ), server.database(""));
    let vacuuming = || {
        eventually("autovacuum was at work", || {
            source.count("pg_stat_progress_vacuum WHERE relid = 'slow'::regclass AND datname = current_database()") > 0
        })
    };
    vacuuming();
    let node = Node::link(&source, &target);
    let dump = Command::new(installations()[0].join("pg_dump")).arg(source.socket() + " user=app").output().unwrap();
    assert!(dump.status.success(), "{}", String::from_utf8_lossy(&dump.stderr));
    vacuuming();

    let mut making = source.session("SET ROLE app; BEGIN; CREATE TABLE late AS SELECT 1 AS id");
    let scripts = ["PERFORM FROM hot FOR UPDATE; PERFORM pg_sleep(0.005)", "INSERT INTO log VALUES (1)"];
    let stopping = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stopper = Stopper(&stopping);
        for first in [scripts; 4].concat() {
            let (script, source, stopping) =
                (format!("DO $$ BEGIN {first}; UPDATE hot SET n = n + 1; END $$;"), &source, &stopping);
            scope.spawn(
                move || while !stopping.load(Ordering::Relaxed) && source.try_sql(&script.repeat(200)).is_ok() {},
            );
        }
        let mut command = node.spawn(&["cutover", "main", "--no-verify", "--yes"]);
        eventually("the cutover waited", || source.count("pg_stat_activity WHERE query LIKE 'WITH locks AS%'") > 0);
        making.run("COMMIT");
        assert!(command.wait().unwrap().success());
    });
    assert_equal(&source, &target, "");
    assert_equal(&source, &target, "SELECT relowner::regrole FROM pg_class WHERE relname = 'late'");
}
