//! Connecting as libpq does.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use syncline_common::pg::sandbox::Sandbox;

use syncline_lab::*;

const PASSWORD: &str = "pa ss:w/o@rd";
const RULES: &str = "local all postgres trust
hostssl all certified 127.0.0.1/32 cert
hostssl all secure 127.0.0.1/32 scram-sha-256
hostnossl all plain 127.0.0.1/32 scram-sha-256
host all old 127.0.0.1/32 md5
host all clear 127.0.0.1/32 password
local all plain scram-sha-256";

fn private(path: &Path, content: &str) {
    std::fs::write(path, content).unwrap();
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600)).unwrap();
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate that names its subject only as the common name, and its key.
fn issue(authority: &CertifiedIssuer<'_, KeyPair>, name: &str) -> (String, String) {
    let (mut parameters, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    parameters.distinguished_name.push(DnType::CommonName, name);
    (parameters.signed_by(&key, authority).unwrap().pem(), key.serialize_pem())
}

/// A server for `localhost` with a role for each way to log in, and a node that holds the files to do so.
fn guarded() -> (Database, Database, Node) {
    let (mut sandbox, trusted, node) =
        (Sandbox::create(&installations()[0]).unwrap(), authority("trusted"), Node::new());
    let (certificate, key) = issue(&trusted, "localhost");
    for (name, content) in
        [("server.crt", &*certificate), ("server.key", &key), ("ca.crt", &trusted.pem()), ("pg_hba.conf", RULES)]
    {
        let path = sandbox.home().join("data").join(name);
        private(&path, content);
        sandbox.hand_over(&path).unwrap();
    }
    sandbox.configure("wal_level = logical\nssl = on\nssl_ca_file = 'ca.crt'").unwrap();
    sandbox.launch().unwrap();
    let server = Postgres::from(sandbox);
    let roles = ["certified", "secure", "plain", "clear", "old"].map(|role| {
        let encryption = if role == "old" { "md5" } else { "scram-sha-256" };
        format!("SET password_encryption = '{encryption}'; CREATE ROLE {role} SUPERUSER LOGIN PASSWORD '{PASSWORD}';")
    });
    server.admin().sql(&roles.concat());
    let (certificate, key) = issue(&trusted, "certified");
    for (name, content) in [
        ("client.crt", certificate),
        ("client.key", key),
        ("ca.crt", trusted.pem()),
        ("other.crt", authority("other").pem()),
    ] {
        private(&node.home.path().join(name), &content);
    }
    (server.database("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (0)"), server.database(""), node)
}

#[test]
fn each_sslmode_accepts_and_refuses_what_libpq_does() {
    let (source, target, node) = guarded();
    let home = node.home.path().display();
    for (settings, refusal) in [
        ("user=plain sslmode=disable", ""),
        ("user=secure sslmode=disable", "no pg_hba.conf entry"),
        ("user=secure sslmode=allow", ""),
        ("user=plain sslmode=prefer", ""),
        ("user=plain sslmode=require", "no pg_hba.conf entry"),
        ("user=secure sslmode=require channel_binding=require", ""),
        ("user=plain sslmode=disable channel_binding=require", "channel binding"),
        ("user=secure sslmode=require sslrootcert=~/other.crt", "UnknownIssuer"),
        ("user=secure sslmode=verify-ca", "root.crt"),
        ("user=secure sslmode=verify-ca sslrootcert=~/ca.crt", ""),
        ("user=secure sslmode=verify-ca sslrootcert=~/other.crt", "UnknownIssuer"),
        ("user=secure sslmode=verify-full sslrootcert=~/ca.crt", "NotValidForName"),
        ("user=secure sslmode=verify-full sslrootcert=~/ca.crt host=localhost", ""),
        ("user=certified sslmode=require", "certificate"),
        ("user=secure sslmode=sure", "sslmode must be one of"),
    ] {
        let place = format!("hostaddr=127.0.0.1 port={} dbname={}", source.server.sandbox.port, source.name);
        let written = format!("{place} password='{PASSWORD}' {}", settings.replace('~', &home.to_string()));
        let outcome = node.attempt(&["check", "--source", &written, "--target", &target.socket()]);
        assert_eq!(outcome.code, i32::from(!refusal.is_empty()), "{settings}: {}", outcome.err);
        assert_has(&outcome.err, &[refusal]);
    }
}

#[test]
fn a_link_runs_with_each_way_to_log_in_and_stores_no_password() {
    let (source, target, mut node) = guarded();
    let (home, sandbox) = (node.home.path().to_path_buf(), &source.server.sandbox);
    let (port, sockets, files) = (sandbox.port, sandbox.home().display(), home.display());
    let escaped = "pa%20ss%3Aw%2Fo%40rd";
    let ways: [(String, &[(&str, String)]); 6] = [
        (format!("postgres://secure:{escaped}@127.0.0.1:{port}/DB?channel_binding=require"), &[]),
        (
            format!(
                "host=127.0.0.1 port={port} dbname=DB user=certified sslcert={files}/client.crt sslkey={files}/client.key"
            ),
            &[],
        ),
        (format!("postgres://old:${{SECRET}}@127.0.0.1:1,127.0.0.1:{port}/DB"), &[("SECRET", PASSWORD.into())]),
        (
            "dbname=DB".into(),
            &[
                ("PGHOST", "127.0.0.1".into()),
                ("PGPORT", port.to_string()),
                ("PGUSER", "clear".into()),
                ("PGPASSWORD", PASSWORD.into()),
            ],
        ),
        (format!("postgresql://plain@/DB?host={sockets}&port={port}"), &[]),
        ("service=shop dbname=DB".into(), &[]),
    ];
    private(
        &home.join(".pgpass"),
        &format!("\u{feff}# plain only\r\n*:{port}:*:plain:{}\r\n", PASSWORD.replace(':', "\\:")),
    );
    private(
        &home.join(".pg_service.conf"),
        &format!("[other]\nport=1\n[shop]\nhost=127.0.0.1\nport={port}\nuser=plain\n"),
    );
    for (number, (written, variables)) in ways.iter().enumerate() {
        node.env = variables.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        // A new table each time, so that pg_dump and the copy's sessions log in too.
        source.sql(&format!("CREATE TABLE t{number} AS SELECT {number} AS n; INSERT INTO t VALUES ({number} + 1)"));
        node.launch(&[
            "run",
            "--source",
            &written.replace("DB", &source.name),
            "--target",
            &written.replace("DB", &target.name),
        ]);
        node.wait();
        assert_equal(&source, &target, "");
        let shown = node.ok(&["status", "--json"]) + &node.ok(&["definitions"]);
        node.halt();
        assert!([PASSWORD, escaped].iter().all(|secret| !node.reveals(secret) && !shown.contains(secret)));
    }
}

#[test]
fn check_gives_a_plain_role_the_script_that_lets_it_run_and_drop_a_link() {
    let (here, there) = (Postgres::start(""), Postgres::start(""));
    here.admin().sql("CREATE ROLE app; CREATE ROLE mover LOGIN");
    there.admin().sql("CREATE ROLE mover LOGIN");
    let source = here.database(
        "CREATE SCHEMA shop AUTHORIZATION app; GRANT CREATE ON SCHEMA public TO app; SET ROLE app;
         CREATE TABLE shop.orders (id serial PRIMARY KEY, v text); CREATE TABLE log (v text); CREATE TABLE kept (id int PRIMARY KEY);
         INSERT INTO shop.orders (v) VALUES ('a'); INSERT INTO log VALUES ('a');
         ALTER TABLE log ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;",
    );
    let target = there.database("CREATE TABLE kept (id int PRIMARY KEY)");
    let [from, to] = [&source, &target].map(|side| side.url().replace("postgres@", "mover@"));
    let (mut node, link) = (Node::new(), ["--source", &from, "--target", &to]);
    let report = node.attempt(&[&["check"], &link[..]].concat());
    assert_eq!(report.code, 1);
    let grants = [
        "REPLICATION;",
        "BYPASSRLS",
        "GRANT \"app\"",
        "CREATE ON DATABASE",
        "session_replication_role",
        "CREATE ON SCHEMA",
        "\"kept\" TO",
    ];
    assert_has(&report.out, &grants);
    assert_eq!((source.slots(), source.count("pg_namespace WHERE nspname = 'syncline'")), (0, 0));

    let script = node.ok(&[&["check", "--sql"], &link[..]].concat());
    [&source, &target].iter().for_each(|side| drop(side.sql(&script)));
    assert_has(&node.ok(&[&["check"], &link[..]].concat()), &["ready, with 3 tables"]);
    node.launch(&[&["run"], &link[..]].concat());
    node.wait();
    source.sql(
        "UPDATE log SET v = 'b'; INSERT INTO shop.orders (v) VALUES ('b'); INSERT INTO kept VALUES (1); TRUNCATE kept",
    );
    node.wait();
    assert_equal(&source, &target, "");
    assert_eq!(target.sql("SELECT nextval('shop.orders_id_seq')"), "3");
    assert_has(&node.ok(&[&["check"], &link[..]].concat()), &["ready", "already linked"]);

    source.sql("CREATE SEQUENCE unreadable; INSERT INTO shop.orders (v) SELECT generate_series(1, 5)");
    node.wait();
    assert_eq!(target.sql("SELECT last_value FROM shop.orders_id_seq"), "7");
    assert_has(&node.ok(&["status"]), &["may not read are not replicated: public.unreadable"]);

    source.sql("ALTER TABLE kept DROP CONSTRAINT kept_pkey");
    eventually("updates worked again", || source.try_sql("UPDATE kept SET id = id").is_ok());
    node.ok(&["drop", "main", "--yes"]);
    assert_eq!((source.slots(), source.count("pg_class WHERE relreplident = 'f'")), (0, 0));
}

#[test]
fn timeouts_that_are_meant_for_applications_end_no_copy_and_no_long_import() {
    let server = Postgres::start("wal_sender_timeout = 2s");
    let source = server.database("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let target = server.database(
        "CREATE TABLE t (id int PRIMARY KEY);
         CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(3); RETURN NEW; END';
         CREATE TRIGGER slow BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION slow();
         ALTER TABLE t ENABLE ALWAYS TRIGGER slow",
    );
    source.sql(
        r"SELECT format('ALTER ROLE postgres SET %s = 1500', name) FROM pg_settings
          WHERE name ~ '^(statement|lock|transaction|idle_session|idle_in_transaction_session)_timeout$' \gexec",
    );
    let node = Node::link(&source, &target);
    source.sql("INSERT INTO t VALUES (2)");
    node.wait();
    assert_equal(&source, &target, "");
    assert!(!node.log().contains("is interrupted"), "{}", node.log());
}

#[test]
fn a_pooler_may_pool_by_session_and_one_that_shares_sessions_is_refused_before_any_is_changed() {
    let (source, target) = pair("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", "");
    let pooler = Pooler::before(&target);
    let error = Node::new().fails(1, &["run", "--source", &source.url(), "--target", &pooler.url("transaction")]);
    assert_has(&error, &["is a pooler that shares sessions", "pool by session"]);
    let show = format!("\\connect {}\nSHOW search_path", pooler.url("transaction"));
    assert_eq!(target.sql(&show), "\"$user\", public");

    let mut node = Node::new();
    node.launch(&["run", "--source", &source.url(), "--target", &pooler.url("session")]);
    node.wait();
    source.sql("INSERT INTO t VALUES (2)");
    node.restart();
    node.wait();
    assert_equal(&source, &target, "");
}
