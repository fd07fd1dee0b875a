//! Starting, stopping and defining synchronous groups, as Datareplicator's manual has it.

use serde_json::json;

use syncline_lab::*;

fn states(node: &Node) -> String {
    let status = node.status();
    let all = [&status["groups"][0], &status["links"][0], &status["links"][1]];
    all.map(|one| one["state"].as_str().unwrap_or("?")).join(" ")
}

fn operands(node: &Node, text: &str) -> String {
    format!("import_env = '{}'", node.file("env", text))
}

#[test]
fn a_group_starts_by_either_command_but_not_while_its_manager_runs() {
    let shards = Shards::merged();
    let node = shards.run("off", ["", ""]);
    let before = node.group_status();
    for words in [&["hdsrfctl", "-g", "bank", "-m", "start"][..], &["start", "--group", "bank"]] {
        assert_has(&node.fails(1, words), &["KFRB00161-E"]);
    }
    assert_eq!(node.group_status(), before);
    for (amount, start) in [(1, &["hdsstart"][..]), (2, &["hdsrfctl", "-g", "bank", "-m", "start"])] {
        node.ok(&["hdsrfctl", "-g", "bank", "-m", "immediate"]);
        assert_eq!(states(&node), "stopped stopped stopped");
        assert_has(&node.fails(1, &["wait", "east"]), &["group bank is stopped"]);
        shards.transfer(amount);
        node.ok(start);
        node.wait();
        assert_eq!(states(&node), "running importing importing");
        shards.assert_equal();
    }
}

#[test]
fn a_disabled_group_runs_its_members_alone_from_its_next_start_until_it_is_initialized() {
    let (shards, mut node) = (Shards::merged(), Node::new());
    node.redefine(&shards.definitions("off", [&operands(&node, "set eventspd=5"), ""]));
    node.wait();
    node.ok(&["hdsstart", "-c", "bank"]);
    assert_eq!(states(&node), "running importing importing");
    node.ok(&["hdsstop"]);
    node.ok(&["hdsstart"]);
    shards.transfer(1);
    shards.sources[0].sql("SELECT syncline.event(5)");
    shards.transfer(2);
    eventually("east had paused, and west gone on", || {
        states(&node) == "disabled paused importing" && shards.sums() == [1, -3]
    });
    node.ok(&["hdsstop", "-t", "immediate"]);
    node.ok(&["hdsrfctl", "-g", "bank", "-m", "start"]);
    node.ok(&["resume", "east"]);
    node.wait();
    assert_eq!(states(&node), "disabled importing importing");
    node.ok(&["hdsstop"]);
    node.ok(&["hdsstart", "-i", "-f", "--yes"]);
    node.wait();
    assert_eq!(states(&node), "running importing importing");
    shards.assert_equal();
}

#[test]
fn one_member_cannot_be_started_stopped_paused_or_switched() {
    let shards = Shards::merged();
    let node = shards.run("off", ["", ""]);
    let before = node.group_status();
    for words in [
        "hdsrfctl -d east -m immediate",
        "hdsrfctl -d east -m tbl",
        "hdsrfctl -d east -m spd",
        "start west",
        "stop west",
        "start west --init -y",
    ] {
        assert_has(&node.fails(1, &words.split(' ').collect::<Vec<_>>()), &["KFRB03304-E", "--group bank"]);
    }
    assert_eq!((node.group_status(), states(&node)), (before, "running importing importing".into()));
    node.ok(&["pause", "--group", "bank"]);
    shards.transfer(1);
    eventually("it was received", || node.ok(&["queue", "show", "west"]).contains("west_log"));
    assert_has(&node.fails(1, &["sync", "bank"]), &["syncline resume --group bank"]);
    assert_eq!((states(&node), shards.sums()), ("paused paused paused".into(), [0, 0]));
    node.ok(&["resume", "--group", "bank"]);
    node.wait();
    shards.assert_equal();
}

#[test]
fn each_stop_leaves_every_member_at_one_sync_point() {
    let shards = Shards::split();
    let node = shards.run("off", ["import.on_event = { 9 = 'sync' }"; 2]);
    let stop = |words: &str| {
        node.ok(&words.split(' ').collect::<Vec<_>>());
        assert_eq!(states(&node), "stopped stopped stopped");
        shards.assert_balanced();
        shards.sums()[0]
    };
    shards.transfer(1);
    for words in ["hdsstop", "hdsstop -t event", "hdsstop -q 60", "hdsstop -t immediate", "hdsstop -t force"] {
        assert_eq!(stop(words), 0, "{words} made a sync point");
        node.ok(&["hdsstart"]);
    }
    assert_eq!(stop("stop --group bank"), 1);

    shards.transfer(2);
    shards.sources[1].sql("SELECT syncline.event(9)");
    node.ok(&["hdsstart"]);
    assert_eq!(stop("hdsstop"), 3, "a plain stop passed over a sync event in the queue");

    // East has prepared its part of a round, and west is held up in its own.
    let in_a_round = |amount: i32| {
        node.ok(&["hdsstart"]);
        let lock = shards.targets[1].session("BEGIN; LOCK west_log");
        shards.transfer(amount);
        node.ok(&["event", "east", "9"]);
        eventually("east had prepared", || {
            shards.targets[0].count("pg_prepared_xacts") == 1 && node.group_status()["held_by"] == "west"
        });
        lock
    };
    let lock = in_a_round(4);
    assert_eq!(stop("hdsstop -t force"), 3);
    drop(lock);
    node.ok(&["hdsstart"]);
    assert_eq!(stop("stop"), 7);
    let lock = in_a_round(8);
    std::thread::scope(|scope| {
        let stopping = scope.spawn(|| stop("hdsrfctl -g bank -m immediate"));
        eventually("it had the command", || node.log().contains("stop --group bank (Immediate)"));
        drop(lock);
        assert_eq!(stopping.join().unwrap(), 15);
    });

    // Half a transfer is at the end of the queue.
    shards.prepare("half", 16);
    shards.end("COMMIT", "half", 0);
    shards.sources[1].sql("SELECT syncline.event(9)");
    node.ok(&["hdsstart"]);
    assert_eq!(stop("hdsstop"), 15);
}

#[test]
fn a_members_operands_are_refused_or_ignored_and_only_sync_events_count() {
    let (shards, mut node) = (Shards::merged(), Node::new());
    for wrong in ["startmode=tbl", "startmode=spd", "commitment_method=fxa_none", "ujcodekind=sam"] {
        let file = node.file("wrong.toml", &shards.definitions("off", ["", &operands(&node, &format!("set {wrong}"))]));
        assert_has(&node.fails(2, &["run", "-f", &file]), &["KFRB00847-E", "link west", wrong]);
    }
    let edited =
        node.file("wrong.toml", &shards.definitions("off", ["", &rule("west", "from = 'west'; routine = 'mask.py'")]));
    assert_has(&node.fails(2, &["run", "-f", &edited]), &["KFRB03315-E", "routine mask.py"]);
    let sound = "set commitment_method=fxa_sqle set startmode=trn set ujcodekind=rcv set eventsync=9 set discintvl=1 set commit_wait_time=1
        set eventtbl=1 set eventspd=2 set eventcntreset=3 set cmtintvl=1 set reflect_trn_max_sqlnum=1";
    node.redefine(&shards.definitions("off", [&operands(&node, sound), ""]));
    node.wait();
    for code in 1..5 {
        shards.transfer(code);
        shards.sources[0].sql(&format!("SELECT syncline.event({code})"));
    }
    eventually("each was warned of", || node.log().matches("KFRB03316-W").count() == 4);
    // The end of a connection is no event either.
    shards.sources[0]
        .sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = current_database()");
    assert_has(&node.ok(&["status"]), &["event 4 is ignored", "KFRB03316-W"]);
    assert_eq!(shards.sums(), [0, 0]);
    node.ok(&["hdeevent", "-d", "east", "9"]);
    eventually("the sync event had made a sync point", || node.link_status()["counts"]["transactions"] == 4);
    assert_eq!(
        (states(&node), &node.link_status()["method"]),
        ("running importing importing".into(), &json!("transaction"))
    );
    assert_eq!(shards.commits(), 1);
}

#[test]
fn an_error_in_one_member_fails_all_and_a_conflict_can_be_resolved() {
    let shards = Shards::split();
    let node = shards.run("50ms", ["", ""]);
    shards.targets[1].sql("DELETE FROM west WHERE id = 2");
    shards.transfer(2);
    assert_has(&node.fails(1, &["wait"]), &["group bank: link west", "no such row"]);
    eventually("nothing stayed prepared", || node.group_status()["notes"] == json!([]));
    shards.assert_balanced();
    assert_eq!(states(&node), "failed failed failed");
    assert_has(&node.link_status()["error"].to_string(), &["KFRB03311-E", "member west"]);
    eventually("east had logged it", || node.log().contains("KFRB03311-E"));
    assert_has(&node.ok(&["conflicts", "west"]), &["\"balance\":-2"]);
    node.ok(&["resolve", "west", "--keep", "source"]);
    node.wait();
    shards.assert_equal();

    // The group is idle when this member's source fails.
    let publication = shards.sources[0].sql("SELECT pubname FROM pg_publication");
    shards.sources[0].sql(&format!("DROP PUBLICATION {publication}; SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = current_database()"));
    eventually("all had failed", || states(&node) == "failed failed failed");
    assert_has(&node.status()["links"][1]["error"].to_string(), &["KFRB03311-E", "member east"]);
    assert_has(&node.group_status()["remedy"].to_string(), &["syncline start --group bank --init --force"]);
    node.ok(&["start", "--group", "bank", "--init", "--force", "--yes"]);
    node.wait();
    shards.assert_equal();
}

#[test]
fn a_members_transaction_count_is_its_count_of_branches() {
    let shards = Shards::merged();
    let node = shards.run("off", ["", ""]);
    (1..4).for_each(|amount| shards.transfer(amount));
    shards.prepare("undone", 9);
    (0..2).for_each(|side| shards.end("ROLLBACK", "undone", side));
    shards.sources[1].sql("INSERT INTO west_log VALUES (0)");
    node.wait();
    assert_has(
        &node.ok(&["hdsstate", "-d", "east"]),
        &["transactions    3\n", "group bank\n  state           running"],
    );
    assert_has(&node.ok(&["hdsstate", "-d", "west"]), &["transactions    4\n"]);
}

#[test]
fn check_names_what_a_group_needs_and_a_wrong_group_is_refused() {
    let targets = Postgres::start("max_prepared_transactions = 1");
    let (shards, node) = (
        Shards::new(&Postgres::start("max_replication_slots = 1"), [targets.database(""), targets.database("")]),
        Node::new(),
    );
    let sound = shards.definitions("1s", ["", ""]);
    let report = node.attempt(&["check", "-f", &node.file("links.toml", &sound)]);
    assert_eq!(report.code, 1);
    assert_has(&report.out, &["needs two free replication slots", "ALTER SYSTEM SET max_prepared_transactions"]);
    let merged = shards
        .definitions("1s", ["workers = ['w1']", "workers = ['w2']"])
        .replace(&shards.targets[1].socket(), &shards.targets[0].url());
    let report = node.attempt(&["check", "-f", &node.file("links.toml", &merged)]).out;
    assert!(
        report.contains("no worker may serve them all") && !report.contains("max_prepared_transactions"),
        "{report}"
    );
    for (right, wrong, said) in [
        ("'west']", "'wets']", "did you mean `west`?"),
        ("'west']", "'east']", "again by group bank"),
        ("'1s'", "'soon'", "line 12: a sync interval is"),
        ("(.*)", ".*", "line 11: global_id needs"),
        ("sync_interval", "sync_intreval", "did you mean `sync_interval`?"),
    ] {
        assert_has(&node.fails(2, &["check", "-f", &node.file("links.toml", &sound.replace(right, wrong))]), &[said]);
    }
}

#[test]
fn dropping_the_members_leaves_nothing_behind() {
    let shards = Shards::split();
    let mut node = shards.run("50ms", ["", ""]);
    node.kill();
    ["east", "west"].iter().for_each(|member| drop(node.ok(&["drop", member, "--yes"])));
    for database in shards.sources.iter().chain(&shards.targets) {
        assert_eq!((database.slots(), database.count("pg_namespace WHERE nspname = 'syncline'")), (0, 0));
    }
}
