//! The databases, the links between them, and what must hold at the end.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use syncline_lab::*;

pub const LONE: [&str; 5] = ["plain", "by-table", "history", "north", "south"];
/// With their members. The first has one target, and the second has two.
pub const GROUPS: [(&str, [&str; 2]); 2] = [("together", ["east", "west"]), ("apart", ["left", "right"])];
const SHARDS: [&str; 2] = ["east", "west"];

pub struct World {
    /// The sources' and the targets'.
    pub servers: [Arc<Postgres>; 2],
    pub shop: Database,
    pub plain: Database,
    by_table: Database,
    pub history: Database,
    /// Its sources are those of both groups and of the merge table.
    pub shards: Shards,
    pub apart: [Database; 2],
    merged: Database,
    /// Whether the schema is being changed. `wait` waits for the copies that this causes.
    pub migrates: AtomicBool,
}

impl World {
    pub fn new() -> Self {
        let [here, there] = [(); 2].map(|()| Postgres::start("autovacuum = on"));
        let bulk = "CREATE TABLE bulk (id int PRIMARY KEY, turn int, filling text);
                    INSERT INTO bulk SELECT generate_series(1, 3000), 0;";
        let [plain, by_table, history, together, left, right, merged] = [(); 7].map(|()| there.database(""));
        Self {
            shop: here.database(&[Bank::SCHEMA, Migrations::SCHEMA, bulk].concat()),
            shards: Shards::new(&here, [together.clone(), together]),
            apart: [left, right],
            servers: [here, there],
            plain,
            by_table,
            history,
            merged,
            migrates: false.into(),
        }
    }

    /// The queues are small, so that they fill up, and are trimmed.
    pub fn definitions(&self) -> String {
        let link = |name: &str, source: &Database, target: &Database, more: &str| {
            definition(name, source, target) + &format!("queue = {{ limit = '4MiB', retain = '20s' }}\n{more}\n")
        };
        let history = "tables = ['accounts', 'entries']\ntable = [{ from = '*', mode = 'history' }]";
        let mut text = link("plain", &self.shop, &self.plain, "")
            + &link("by-table", &self.shop, &self.by_table, "import.method = 'table'")
            + &link("history", &self.shop, &self.history, history);
        for (side, (source, shard)) in self.shards.sources.iter().zip(SHARDS).enumerate() {
            let rule = format!("from = '{shard}', to = 'accounts', mode = 'merge', constants = {{ side = {side} }}");
            text +=
                &link(LONE[3 + side], source, &self.merged, &format!("tables = ['{shard}']\ntable = [{{ {rule} }}]"));
            text += &link(GROUPS[0].1[side], source, &self.shards.targets[side], "");
            text += &link(GROUPS[1].1[side], source, &self.apart[side], "");
        }
        for (name, links) in GROUPS {
            text += &format!("[group.{name}]\nlinks = {links:?}\nglobal_id = '^(.*)-\\d$'\nsync_interval = '300ms'\n");
        }
        text
    }

    pub fn assert_equal(&self) {
        for target in [&self.plain, &self.by_table] {
            assert_equal(&self.shop, target, "");
            assert_equal(&self.shop, target, DEFINITIONS);
        }
        let entries = "SELECT count(*), sum(id * amount) FROM entries";
        let inserts = "SELECT count(*), sum(new_id * new_amount) FROM entries";
        let updates =
            "SELECT count(*), sum(new_id * (new_balance - old_balance)) FROM accounts WHERE change_kind <> 'copy'";
        assert_eq!([inserts, updates].map(|query| self.history.sql(query)), [(); 2].map(|()| self.shop.sql(entries)));
        self.shards.assert_equal();
        for (side, (source, shard)) in self.shards.sources.iter().zip(SHARDS).enumerate() {
            assert_equal(source, &self.apart[side], "");
            let merged = self.merged.sql(&format!("SELECT id, balance FROM accounts WHERE side = {side} ORDER BY 1"));
            assert_eq!(merged, source.sql(&format!("TABLE {shard} ORDER BY 1")));
        }
        println!("{} entries, {} transfers in two phases", self.shop.count("entries"), self.apart[0].count("east_log"));
    }

    /// Drops every link, after which nothing of them may be left.
    pub fn assert_nothing_leaks(&self, cluster: &Cluster) {
        for link in LONE.into_iter().chain(GROUPS.into_iter().flat_map(|(_, members)| members)) {
            cluster.admin.ok(&["drop", link, "--yes"]);
        }
        let sessions = "pg_stat_activity WHERE application_name LIKE 'syncline%'";
        for (server, what) in self.servers.iter().flat_map(|server| {
            ["pg_replication_slots", "pg_prepared_xacts", sessions].map(|what| (server.admin(), what))
        }) {
            eventually(&format!("nothing was in {what}"), || server.count(what) == 0);
        }
        let lone = [&self.shop, &self.plain, &self.by_table, &self.history, &self.merged];
        for database in
            lone.into_iter().chain([&self.shards.sources, &self.shards.targets, &self.apart].into_iter().flatten())
        {
            let left = "TABLE pg_publication; TABLE pg_event_trigger; SELECT to_regnamespace('syncline')";
            assert_eq!(database.sql(left), "");
        }
        let own = ["lock", "node.json", "view.json", "control.json", "raft.redb"];
        for (name, node) in &cluster.nodes {
            eventually(&format!("{name} had only its own files, of {:?}", node.files()), || {
                node.files().iter().all(|file| own.iter().any(|own| file.ends_with(own)))
            });
        }
    }
}
