use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::{Database, eventually};

/// Money moves between accounts on the source, while a reader on the target checks that the total stays 0.
pub struct Bank {
    stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    /// Each total that was seen, with the number of entries at the time.
    seen: Arc<Mutex<BTreeSet<(i64, i64)>>>,
}

impl Bank {
    /// `entries` has no key, so a transaction that is applied twice shows as an extra row.
    pub const SCHEMA: &str =
        "CREATE TABLE accounts (id int PRIMARY KEY, balance bigint); CREATE TABLE entries (id int, amount int);
        INSERT INTO accounts SELECT id, 0 FROM generate_series(1, 200) AS id;";

    pub fn open(source: &Database, target: &Database) -> Self {
        let mut bank = Self { stopping: Arc::default(), threads: Vec::new(), seen: Arc::default() };
        let (source, target, seen) = (source.clone(), target.clone(), bank.seen.clone());
        // Either server may be down at any time.
        bank.repeat(move |round| {
            let _ = source.try_sql(&format!(
                "SELECT setseed({round} / 1e6);
                 DO $$ DECLARE a int; b int; n int; BEGIN FOR i IN 1..100 LOOP
                   a := 1 + floor(random() * 200); b := 1 + floor(random() * 200); n := 1 + random() * 999;
                   UPDATE accounts SET balance = balance + n WHERE id = a; INSERT INTO entries VALUES (a, n);
                   UPDATE accounts SET balance = balance - n WHERE id = b; INSERT INTO entries VALUES (b, -n);
                   COMMIT; PERFORM pg_sleep(0.002);
                 END LOOP; END $$"
            ));
        });
        bank.repeat(move |_| {
            let audit =
                "SELECT (SELECT sum(balance) FROM accounts), (SELECT count(*) FROM entries) FROM pg_sleep(0.02);";
            for line in target.try_sql(&audit.repeat(10)).unwrap_or_default().lines() {
                let (total, entries) = line.split_once('|').unwrap();
                seen.lock().unwrap().insert((entries.parse().unwrap(), total.parse().unwrap()));
            }
        });
        bank
    }

    fn repeat(&mut self, step: impl Fn(u64) + Send + 'static) {
        let stopping = self.stopping.clone();
        self.threads.push(std::thread::spawn(move || {
            for round in (0..).take_while(|_| !stopping.load(Ordering::Relaxed)) {
                step(round);
                std::thread::sleep(Duration::from_millis(10));
            }
        }));
    }

    /// Waits until the reader has seen the target move on several times.
    #[track_caller]
    pub fn flows(&self) {
        let count = || self.seen.lock().unwrap().len();
        let before = count();
        eventually("transfers reached the target", || count() >= before + 15);
    }

    #[track_caller]
    pub fn close(mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        let seen = self.seen.lock().unwrap();
        assert!(seen.len() > 10, "the target hardly moved");
        assert_eq!(
            seen.iter().find(|(entries, total)| *total != 0 || entries % 2 != 0),
            None,
            "a reader saw part of a transaction"
        );
    }
}

impl Drop for Bank {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
