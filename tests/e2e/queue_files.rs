//! Links whose sites have no network path between them.

use syncline_lab::*;

struct Sites {
    source: Database,
    target: Database,
    here: Node,
    there: Node,
}

fn exporter(source: &Database, lines: &str) -> Node {
    let mut node = Node::new();
    node.redefine(&format!("[link.main]\nsource = '{}'\ntarget = 'files'\n{lines}", source.socket()));
    eventually("it ran", || node.link_status()["state"] == "importing");
    node
}

fn export(node: &Node, more: &[&str]) -> String {
    node.ok(&[&["queue", "export", "-o", node.home.path().to_str().unwrap()], more].concat())
}

impl Sites {
    fn new((source, target): (Database, Database), lines: &str) -> Self {
        let (here, mut there) = (exporter(&source, lines), Node::new());
        there.redefine(&format!("[link.main]\nsource = 'files'\ntarget = '{}'\n", target.socket()));
        eventually("it said what it lacks", || {
            there.link_status()["notes"].to_string().contains("waiting for a queue file")
        });
        Self { source, target, here, there }
    }

    fn after(&self, script: &str) -> String {
        self.source.sql(script);
        export(&self.here, &[])
    }
}

#[test]
fn files_carry_the_first_copy_changes_and_new_tables_through_kills_and_loading_twice_is_harmless() {
    let server = Postgres::start("");
    let mut sites =
        Sites::new((server.database(Bank::SCHEMA), server.database("")), &rule("main", "from = 'accounts'"));
    let mut files = vec![sites.after("")];
    assert_has(&sites.there.ok(&["hdssamqin", &files[0]]), &["main-000001.synq: loaded"]);
    sites.there.wait();
    let bank = Bank::open(&sites.source, &sites.target);
    for round in 0..12 {
        let before = sites.source.count("entries");
        eventually("more was written", || sites.source.count("entries") > before);
        files.push(sites.after(&format!(
            "CREATE TABLE IF NOT EXISTS new{} (id serial PRIMARY KEY); INSERT INTO new0 DEFAULT VALUES",
            round / 5
        )));
        if round % 4 == 3 {
            [&mut sites.here, &mut sites.there].into_iter().for_each(Node::restart);
        } else {
            sites
                .there
                .ok(&[&["queue", "load"], &files.iter().rev().map(String::as_str).collect::<Vec<_>>()[..]].concat());
            sites.there.wait();
        }
    }
    bank.close();
    let last = sites.after("INSERT INTO entries SELECT g, 0 FROM generate_series(1, 50000) g");
    assert_has(
        &sites.there.ok(&["queue", "load", &last, &files[12], &files[0], &last]),
        &["000001.synq: was already loaded", "000014.synq: loaded"],
    );
    sites.there.wait();
    assert_equal(&sites.source, &sites.target, "");
    assert_eq!(sites.target.sql("SELECT nextval('new0_id_seq')"), "13");
    let exported = sites.here.link_status()["notes"]
        .to_string()
        .split("up to ")
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .to_string();
    eventually("the slot had moved on", || {
        sites.source.count(&format!("pg_replication_slots WHERE confirmed_flush_lsn >= '{exported}'")) == 1
    });
    for (node, database) in [(&sites.here, &sites.source), (&sites.there, &sites.target)] {
        node.ok(&["drop", "main", "--yes"]);
        assert_eq!(database.count("pg_namespace WHERE nspname = 'syncline'"), 0);
    }
}

#[test]
fn a_missing_truncated_damaged_or_foreign_file_is_refused_by_name_with_nothing_loaded() {
    const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, secret text)";
    let sites = Sites::new(pair(TABLE, ""), &rule("main", "from = 't'; columns = ['id']"));
    let files = [1, 2, 3, 4].map(|id| sites.after(&format!("INSERT INTO t VALUES ({id}, 'hush')")));
    let refused = |given: &[&str], said: &[&str]| {
        assert_has(
            &sites.there.fails(1, &[&["queue", "load"], given].concat()),
            &[said, &["nothing was loaded"]].concat(),
        )
    };
    refused(&[&files[1]], &["main-000002.synq", "main-000001.synq is missing"]);
    sites.there.ok(&["queue", "load", &files[0]]);
    refused(&[&files[1], &files[3]], &["main-000004.synq", "main-000003.synq is missing", "--after"]);
    refused(&[&files[1], "absent.synq"], &["cannot read absent.synq"]);
    refused(&[&sites.there.file("notes.txt", "hello")], &["notes.txt is not a queue file"]);
    let (bytes, broken) = (std::fs::read(&files[2]).unwrap(), sites.there.file("broken.synq", ""));
    assert!(!String::from_utf8_lossy(&bytes).contains("hush"));
    for length in [0, 9, 30, bytes.len() / 2, bytes.len() - 1] {
        std::fs::write(&broken, &bytes[..length]).unwrap();
        refused(&[&files[1], &broken], &["broken.synq is cut short"]);
    }
    for (at, said) in [(15, "has format"), (40, "is damaged"), (bytes.len() - 30, "is damaged")] {
        std::fs::write(&broken, [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat()).unwrap();
        refused(&[&files[1], &broken], &["broken.synq", said]);
    }
    let other = exporter(&pair(TABLE, "").0, "");
    refused(&[&files[1], &export(&other, &[])], &["main-000001.synq belongs to another link"]);
    sites.there.wait();
    assert_eq!(sites.target.sql("TABLE t"), "1");

    // The second file is lost, and the import is paused when another makes up for it.
    let said = sites.there.fails(1, &["queue", "load", &files[2]]);
    let again = export(&sites.here, &["--after", said.split("--after ").nth(1).unwrap().lines().next().unwrap()]);
    sites.there.ok(&["pause", "main"]);
    sites.there.ok(&["hdssamqin", "-d", "main", &again]);
    eventually("it was in the import queue", || sites.there.ok(&["queue", "show"]).lines().count() == 3);
    sites.there.ok(&["resume", "main"]);
    sites.there.wait();
    assert_equal(&sites.source, &sites.target, "SELECT id FROM t ORDER BY 1");
}
