//! The first copy.

use syncline_lab::*;

const OBJECTS: &str = "
    SELECT conname, pg_get_constraintdef(oid), convalidated FROM pg_constraint WHERE connamespace = 'shop'::regnamespace ORDER BY 1;
    SELECT indexdef FROM pg_indexes WHERE schemaname = 'shop' ORDER BY 1;
    SELECT relname, relkind, obj_description(oid) FROM pg_class WHERE relnamespace = 'shop'::regnamespace ORDER BY 1;
    SELECT proname FROM pg_proc WHERE pronamespace = 'shop'::regnamespace; SELECT tgname FROM pg_trigger WHERE NOT tgisinternal";

#[test]
fn a_bare_target_gets_the_schema_the_sequences_and_statistics() {
    let (source, target) = pair(
        "CREATE SCHEMA shop; CREATE EXTENSION citext; SET search_path = shop, public;
         CREATE TABLE customers (id serial PRIMARY KEY, mail citext UNIQUE); COMMENT ON TABLE customers IS 'it''s -- them';
         CREATE TABLE orders (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, customer int REFERENCES customers, total int CHECK (total > 0));
         CREATE INDEX ON orders (customer); CREATE TABLE audit (id int); CREATE UNLOGGED TABLE scratch (n int); CREATE SEQUENCE later;
         CREATE VIEW big AS SELECT * FROM orders WHERE total > 5; CREATE MATERIALIZED VIEW sums AS SELECT sum(total) FROM orders;
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO shop.audit VALUES (NEW.id); RETURN NULL; END';
         CREATE TRIGGER noted AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE orders ENABLE ALWAYS TRIGGER noted;
         INSERT INTO customers (mail) SELECT g FROM generate_series(1, 50) g; INSERT INTO scratch VALUES (1);
         INSERT INTO orders (customer, total) SELECT g, g FROM generate_series(1, 9) g; SELECT setval('later', 700, false);",
        "",
    );
    let node = Node::link(&source, &target);
    assert_equal(&source, &target, OBJECTS);
    assert_eq!(target.sql("SELECT nextval('shop.customers_id_seq'), nextval('shop.later')"), "51|700");
    assert_eq!(target.count("pg_stats WHERE tablename = 'orders'"), 3);
    source.sql("INSERT INTO shop.orders (customer, total) VALUES (1, 1)");
    node.wait();
    assert_equal(&source, &target, "");
    assert_has(
        &node.ok(&["status"]),
        &["unlogged tables are not replicated: shop.scratch", "materialized views are not replicated: shop.sums"],
    );
}

#[test]
fn a_killed_copy_keeps_its_finished_tables_and_ends_equal_under_load() {
    let (here, there) = (Postgres::start(""), Postgres::start(""));
    let big = "CREATE TABLE big (id int PRIMARY KEY, pad text, gate bool CHECK (public.gate(id)));";
    let gate = |body: &str| format!("CREATE FUNCTION gate(int) RETURNS bool LANGUAGE sql RETURN {body};");
    let source = here.database(&format!(
        "{} {big} INSERT INTO big SELECT g, repeat('x', 200) FROM generate_series(1, 90000) g;
         CREATE TABLE parent (id serial PRIMARY KEY, big int); CREATE TABLE child (parent int REFERENCES parent); {}",
        gate("true"),
        Bank::SCHEMA
    ));
    // The large table's last part stalls, after its first has committed.
    let target = there
        .database(&(gate("CASE WHEN $1 = 90000 THEN pg_advisory_xact_lock_shared(1) IS NOT NULL ELSE true END") + big));
    let holder = target.session("SELECT pg_advisory_lock(1)");
    let mut node = Node::defined(&source, &target, "");
    eventually("all else was copied", || node.link_status()["copy"]["tables_done"] == 4);
    assert_eq!(node.link_status()["state"], "copying");
    assert!((1..90000).contains(&target.count("big")));
    let copied_by = target.sql("SELECT DISTINCT xmin::text FROM accounts WHERE id = 200");
    node.kill();
    source.sql("INSERT INTO parent DEFAULT VALUES; INSERT INTO child VALUES (1); UPDATE big SET pad = 'y' WHERE id % 1000 = 0; DELETE FROM big WHERE id = 7");
    drop(holder);
    node.start();
    node.wait();
    assert_eq!(target.sql("SELECT DISTINCT xmin::text FROM accounts WHERE id = 200"), copied_by);
    assert_eq!(target.count("pg_constraint WHERE conname = 'child_parent_fkey' AND convalidated"), 1);
    assert_equal(&source, &target, "");
    eventually("the snapshot's slot was gone", || source.slots() == 1);
}

#[test]
fn a_copy_taken_during_writes_joins_the_stream_exactly() {
    let (source, target) = pair(Bank::SCHEMA, "");
    let (_, unused) = pair("", "");
    let early = Bank::open(&source, &unused);
    eventually("the load had begun", || source.count("entries") > 100);
    let node = Node::link(&source, &target);
    drop(early);
    node.wait();
    assert_equal(&source, &target, "");
}

#[test]
fn the_copy_names_the_transaction_that_it_waits_for() {
    let server = Postgres::start("");
    let (source, target) = (server.database("CREATE TABLE t (id int PRIMARY KEY)"), server.database(""));
    source.sql("BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'stuck'");
    let node = Node::defined(&source, &target, "");
    eventually("status named it", || {
        node.attempt(&["status"]).out.contains("waits for prepared transaction \"stuck\"")
    });
    assert_has(&node.fails(1, &["wait", "--timeout", "100ms"]), &["not caught up", "copying"]);
    source.sql("COMMIT PREPARED 'stuck'");
    node.wait();
    assert_eq!(target.count("t"), 1);
}

#[test]
fn each_copy_rule_treats_the_targets_rows_as_it_says() {
    for (rule, expected) in [("replace", "1,3"), ("append", "1,2,3"), ("none", "2,3")] {
        let table = |id: u32| format!("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES ({id})");
        let (source, target) = pair(&table(1), &table(2));
        let node = Node::defined(&source, &target, &format!("copy = \"{rule}\""));
        node.wait();
        source.sql("INSERT INTO t VALUES (3)");
        node.wait();
        assert_eq!(target.sql("SELECT string_agg(id::text, ',' ORDER BY id) FROM t"), expected);
        if rule == "append" {
            assert_has(&node.fails(1, &["start", "--init", "--yes"]), &["would double its rows"]);
        }
    }
}

#[test]
fn only_the_chosen_tables_leave_the_source_and_the_choice_can_change() {
    let (source, target) = pair(
        "CREATE SCHEMA app; CREATE SCHEMA other; CREATE TYPE other.mood AS ENUM ('ok'); CREATE TABLE other.t (id int);
         CREATE TABLE app.secret (id int PRIMARY KEY); CREATE TABLE app.t (id int PRIMARY KEY REFERENCES app.secret, m other.mood);
         INSERT INTO app.secret VALUES (1), (2), (3); INSERT INTO app.t VALUES (1, 'ok'); INSERT INTO other.t VALUES (1)",
        "",
    );
    let mut node = Node::defined(&source, &target, "tables = [\"App.*\"]\nexclude = [\"app.secret\"]");
    node.wait();
    assert_eq!(target.sql("SELECT to_regclass('app.secret'), to_regclass('other.t'), count(*) FROM app.t"), "||1");
    assert_eq!(source.sql("SELECT tablename FROM pg_publication_tables WHERE schemaname <> 'syncline'"), "t");

    node.redefine(&(definition("main", &source, &target) + "tables = [\"other.t\"]"));
    node.wait();
    source.sql("INSERT INTO app.t VALUES (2); UPDATE other.t SET id = 5");
    node.wait();
    assert_eq!(target.sql("SELECT (SELECT count(*) FROM app.t), id FROM other.t"), "1|5");
}
