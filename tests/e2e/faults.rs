//! Kills, crashes and lost state, with all roles in one process.

use syncline_lab::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);";

#[test]
fn kills_and_server_crashes_under_load_lose_and_repeat_nothing() {
    let (here, there) = (Postgres::start(""), Postgres::start(""));
    let (source, target) = (here.database(Bank::SCHEMA), there.database(""));
    let mut node = Node::link(&source, &target);
    let bank = Bank::open(&source, &target);
    for fault in "kskktkKskKtk".chars() {
        bank.flows();
        match fault {
            's' => here.crash(),
            't' => there.crash(),
            'k' => node.restart(),
            _ => (node.restart(), here.crash(), there.crash(), node.restart()).3,
        }
    }
    bank.close();
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn either_server_can_shut_down_and_the_link_says_so_until_it_is_back() {
    let (here, there) = (Postgres::start(""), Postgres::start(""));
    let (source, target) = (here.database(TABLE), there.database(""));
    let node = Node::link(&source, &target);
    there.sandbox.control(&["stop"]).unwrap();
    source.sql("INSERT INTO t VALUES (2)");
    eventually("status named the target", || node.attempt(&["status"]).out.contains("cannot reach the target"));
    // The slot is behind now, which must not keep the source from shutting down.
    here.sandbox.control(&["stop"]).unwrap();
    eventually("status named the source", || node.attempt(&["status"]).out.contains("cannot reach the source"));
    [&here, &there].iter().for_each(|server| server.sandbox.control(&["start"]).unwrap());
    node.wait();
    assert_equal(&source, &target, "");
    eventually("the error was gone", || node.link_status()["error"].is_null());
}

#[test]
fn a_lost_slot_or_publication_stops_the_link_and_its_remedy_works() {
    for (harm, named) in [
        ("SELECT pg_drop_replication_slot('SLOT')", "no longer exists"),
        ("DROP PUBLICATION SLOT", "is missing on the source"),
        (
            "INSERT INTO t VALUES (3); SELECT pg_replication_slot_advance('SLOT', pg_current_wal_flush_lsn())",
            "are needed, but",
        ),
    ] {
        let (source, target) = pair(TABLE, "");
        let mut node = Node::link(&source, &target);
        let slot = node.link_status()["slot"].as_str().unwrap().to_string();
        node.halt();
        eventually("the slot was free", || {
            source.count(&format!("pg_replication_slots WHERE slot_name = '{slot}' AND active")) == 0
        });
        source.sql(&format!("{}; INSERT INTO t VALUES (2)", harm.replace("SLOT", &slot)));
        node.start();
        assert_has(&node.fails(1, &["wait"]), &[named, "syncline start main --init"]);
        assert_eq!(target.count("t"), 1);
        assert_has(&node.fails(1, &["start", "main", "--init"]), &["nothing was changed"]);
        node.ok(&["start", "main", "--init", "--force", "--yes"]);
        node.wait();
        assert_equal(&source, &target, "");
    }
}

#[test]
fn a_publication_dropped_under_a_running_link_stops_it() {
    let (source, target) = pair(TABLE, "");
    let node = Node::link(&source, &target);
    source.sql(&format!("DROP PUBLICATION {}; INSERT INTO t VALUES (2)", node.link_status()["slot"].as_str().unwrap()));
    assert_has(&node.fails(1, &["wait"]), &["is missing on the source"]);
}

#[test]
fn a_target_restored_to_an_earlier_state_is_served_again_from_the_queue() {
    let server = Postgres::start("");
    let (source, target) = (server.database(TABLE), server.database(""));
    let mut node = Node::link(&source, &target);
    node.halt();
    server.admin().sql(&format!("CREATE DATABASE backup TEMPLATE {}", target.name));
    node.start();
    source.sql("INSERT INTO t VALUES (2)");
    node.wait();
    server.admin().sql(&format!("DROP DATABASE {0} (FORCE); ALTER DATABASE backup RENAME TO {0}", target.name));
    node.restart();
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn drop_leaves_the_source_as_it_was_whether_or_not_the_link_is_running() {
    const STATE: &str =
        "SELECT relname, relreplident FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1;
        SELECT nspname FROM pg_namespace ORDER BY 1; TABLE pg_publication; TABLE pg_event_trigger";
    for running in [true, false] {
        let (source, target) = pair(
            &format!("{TABLE} CREATE TABLE keyless (a int); CREATE TABLE was_full (a int); ALTER TABLE was_full REPLICA IDENTITY FULL;
                      CREATE TABLE unnamed (id int PRIMARY KEY); ALTER TABLE unnamed REPLICA IDENTITY NOTHING"),
            "",
        );
        let (before, mut node) = (source.sql(STATE), Node::link(&source, &target));
        assert_eq!(source.count("pg_class WHERE relreplident = 'f'"), 3);
        if !running {
            node.halt();
        }
        assert_has(&node.fails(2, &["drop", "mian", "--yes"]), &["is main meant?"]);
        node.ok(&["drop", "main", "--yes"]);
        assert!(!running || node.exit() == 0);
        assert_eq!((source.sql(STATE), source.slots()), (before, 0));
        assert_eq!((target.count("t"), target.count("pg_namespace WHERE nspname = 'syncline'")), (1, 0));
        assert!(node.files().iter().all(|file| !file.to_string_lossy().contains("queues/")));
    }
}

#[test]
fn queues_that_lose_their_unsynced_ends_are_no_gap() {
    let server = Postgres::start("");
    let (source, target) = (server.database(TABLE), server.database(""));
    let mut node = Node::link(&source, &target);
    node.halt();
    let queues = node.files().into_iter().filter(|file| file.to_string_lossy().contains("queues/"));
    let older: Vec<_> = queues.map(|file| (std::fs::read(&file).unwrap(), file)).collect();
    node.start();
    let end = source.sql("INSERT INTO t VALUES (2); SELECT pg_current_wal_flush_lsn()");
    let passed = format!("pg_replication_slots WHERE database = current_database() AND confirmed_flush_lsn >= '{end}'");
    eventually("the slot had moved", || source.count(&passed) == 1);
    node.kill();
    older.iter().for_each(|(bytes, file)| std::fs::write(file, bytes).unwrap());
    // Reception asks the agent before import has read the target's position.
    let lock = target.session("BEGIN; LOCK syncline.target_tables");
    node.start();
    eventually("the agent was reading", || {
        node.link_status()["extracted_position"].is_string() && node.link_status()["gear"] == "stream"
    });
    source.sql("SELECT pg_sleep(1)");
    drop(lock);
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_source_put_back_to_an_earlier_state_stops_the_link_though_its_log_has_grown_again() {
    let (here, there) = (Postgres::start(""), Postgres::start(""));
    let (source, target) = (here.database(TABLE), there.database(""));
    let mut node = Node::link(&source, &target);
    let while_down = |script: &str| {
        here.sandbox.control(&["stop"]).unwrap();
        assert!(
            std::process::Command::new("sh")
                .args(["-ec", script])
                .current_dir(here.sandbox.home())
                .status()
                .unwrap()
                .success()
        );
        here.sandbox.control(&["start"]).unwrap();
    };
    while_down("cp -a data earlier");
    source.sql("INSERT INTO t VALUES (2)");
    node.wait();
    node.halt();
    while_down("rm -r data; mv earlier data");
    source.sql("INSERT INTO t VALUES (3); INSERT INTO t SELECT generate_series(10, 20000)");
    node.start();
    assert_has(&node.fails(1, &["wait"]), &["it was restored or replaced", "--init"]);
    assert_eq!(target.count("t"), 2);
}

#[test]
fn a_backlog_larger_than_the_disk_gets_through() {
    let table = "CREATE TABLE t (id int PRIMARY KEY, v text)";
    let ((source, target), mut node) = (pair(table, table), Node::new());
    let queues = node.data().join("worker");
    std::fs::create_dir_all(&queues).unwrap();
    // Only the process itself sees this small disk.
    let mount = format!("mount -t tmpfs -o size=14m tmpfs '{}' && exec \"$0\" \"$@\"", queues.display());
    node.wrapper = ["unshare", if nix::unistd::geteuid().is_root() { "-m" } else { "-Urm" }, "sh", "-c", &mount]
        .map(String::from)
        .into();
    node.redefine(&definition("main", &source, &target));
    node.wait();
    source.sql(
        "DO $$ BEGIN FOR i IN 1..250 LOOP
           INSERT INTO t SELECT i * 100 + g, (SELECT string_agg(md5(i || '.' || g || '.' || h), '') FROM generate_series(1, 30) h)
           FROM generate_series(1, 100) g; COMMIT; END LOOP; END $$",
    );
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn a_damaged_queue_is_reported_and_refilled_whether_it_is_found_at_the_start_or_on_the_way() {
    for (role, is_found_at_start) in [("agent", true), ("worker", true), ("agent", false), ("worker", false)] {
        let (source, target) = pair("CREATE TABLE t (id int, v text)", "");
        let mut node = Node::defined(&source, &target, "queue.limit = '4MiB'");
        node.wait();
        // The agent's frames wait for a link that is stopped, and the worker's for one that is paused.
        let [halt, resume] = if role == "agent" { ["stop", "start"] } else { ["pause", "resume"] };
        node.ok(&[halt, "main"]);
        (0..4).for_each(|_| drop(source.sql("INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, 10000) g")));
        let own = node.data().join(role);
        let file = |end: &str| node.files().into_iter().find(|path| path.starts_with(&own) && path.ends_with(end));
        let synced = || Some(std::fs::read(file("synced")?).ok()?.get(..8)? >= &3u64.to_be_bytes()[..]);
        eventually("three segments were synced", || synced() == Some(true));
        let segment = file("0000000000000002.segment").unwrap();
        let mut bytes = std::fs::read(&segment).unwrap();
        bytes[if is_found_at_start { 20 } else { 4000 }] ^= 1;
        std::fs::write(&segment, bytes).unwrap();
        if is_found_at_start {
            node.restart();
        }
        node.ok(&[resume, "main"]);
        node.wait();
        assert_equal(&source, &target, "");
        assert_has(&node.log(), &["a queue is damaged"]);
        assert_has(&node.ok(&["status"]), &["queue has been damaged"]);
    }
}
