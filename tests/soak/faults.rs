//! The faults. Most last for some seconds, so that several are in force at once.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use syncline_lab::*;

use crate::world::{GROUPS, LONE, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Kill,
    Freeze,
    Partition,
    Loss,
    FullDisk,
    FailedSync,
    FlippedByte,
    Truncation,
    ServerRestart,
    Command,
}

use Kind::*;

/// Each with its weight.
const KINDS: [(Kind, u32); 10] = [
    (Kill, 5),
    (Freeze, 2),
    (Partition, 2),
    (Loss, 1),
    (FullDisk, 2),
    (FailedSync, 2),
    (FlippedByte, 2),
    (Truncation, 2),
    (ServerRestart, 2),
    (Command, 5),
];

/// Each with what undoes it.
const COMMANDS: [(&str, &str); 14] = [
    ("pause LINK", "resume LINK"),
    ("stop LINK", "start LINK"),
    ("stop LINK --when immediate", "start LINK"),
    ("stop LINK --when force", "start LINK"),
    ("pause --group GROUP", "resume --group GROUP"),
    ("stop --group GROUP", "start --group GROUP"),
    ("stop --group GROUP --when force", "start --group GROUP"),
    ("resume by-table --method transaction", "resume by-table --method table"),
    ("node drain NODE", "node drain NODE --cancel"),
    ("sync GROUP", "status"),
    ("event LINK 7", "status"),
    ("verify LINK", "status"),
    ("recopy by-table entries --yes", "status"),
    ("recopy north accounts --yes", "status"),
];

/// What no node may ever log.
const ALARMS: [&str; 3] = ["panicked", "link has stopped", "import has stopped"];

#[derive(PartialEq)]
enum Mending {
    Start(String),
    Thaw(String),
    Network,
    Disk(PathBuf),
    Command(String),
}

pub struct Campaign<'a> {
    pub cluster: &'a mut Cluster,
    world: &'a World,
    random: StdRng,
    due: Vec<(Instant, Mending)>,
    /// They may hang or fail, as an operator's would during an outage.
    commands: Vec<Child>,
    tally: BTreeMap<Kind, u32>,
}

impl<'a> Campaign<'a> {
    pub fn new(seed: u64, world: &'a World, cluster: &'a mut Cluster) -> Self {
        let disk = cluster.admin.home.path().join("disk.so");
        compile(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/soak/disk.c")), &disk);
        for node in cluster.nodes.values_mut() {
            node.env.push(("LD_PRELOAD".into(), disk.display().to_string()));
            node.restart();
        }
        cluster.whole();
        let (due, commands, tally) = Default::default();
        Self { cluster, world, random: StdRng::seed_from_u64(seed), due, commands, tally }
    }

    /// A node with one of these first letters.
    fn any_node(&mut self, roles: &str) -> String {
        let names: Vec<_> = self.cluster.nodes.keys().filter(|name| roles.contains(&name[..1])).collect();
        names.choose(&mut self.random).unwrap().to_string()
    }

    /// Brings about one fault, and says which.
    pub fn strike(&mut self) -> String {
        std::thread::sleep(Duration::from_millis(self.random.random_range(100..1500)));
        self.world.migrates.store(true, Ordering::Relaxed);
        self.mend(|due, _| due <= Instant::now());
        let kind = KINDS.choose_weighted(&mut self.random, |(_, weight)| *weight).unwrap().0;
        let (name, other, holder) = (self.any_node("caw"), self.any_node("caw"), self.any_node("aw"));
        let lasts = Duration::from_millis(self.random.random_range(0..7000));
        let (what, mending) = match kind {
            Kill => {
                self.cluster.node(&name).kill();
                (name.clone(), Some(Mending::Start(name)))
            }
            Freeze => {
                self.signal(&name, Signal::SIGSTOP);
                (name.clone(), Some(Mending::Thaw(name)))
            }
            Partition => {
                let all: Vec<_> = self.cluster.nodes.keys().filter(|one| **one != name).collect();
                let alone = other == name || self.random.random();
                all.into_iter().filter(|one| alone || **one == other).for_each(|one| self.cluster.cut(&name, one));
                (format!("{name} from {}", if alone { "all" } else { &other }), Some(Mending::Network))
            }
            Loss => {
                let percent = self.random.random_range(1..30);
                self.cluster.lose(percent);
                (format!("{percent}%"), Some(Mending::Network))
            }
            FullDisk | FailedSync => {
                let flag = self.cluster.nodes[&name].file(if kind == FullDisk { "full" } else { "failing" }, "");
                (name, Some(Mending::Disk(flag.into())))
            }
            FlippedByte | Truncation => (self.damage(&holder, kind), None),
            ServerRestart => (self.restart_server(), None),
            Command => {
                let (link, group) =
                    (LONE.choose(&mut self.random).unwrap(), GROUPS.choose(&mut self.random).unwrap().0);
                let fill = |text: &str| text.replace("LINK", link).replace("GROUP", group).replace("NODE", &holder);
                let (command, undoing) = COMMANDS.choose(&mut self.random).unwrap();
                self.order(&fill(command));
                (fill(command), Some(Mending::Command(fill(undoing))))
            }
        };
        self.due.extend(mending.map(|mending| (Instant::now() + lasts, mending)));
        *self.tally.entry(kind).or_default() += 1;
        format!("{kind:?} {what}")
    }

    fn signal(&mut self, name: &str, signal: Signal) {
        if self.cluster.node(name).is_running() {
            self.cluster.nodes[name].signal(signal);
        }
    }

    fn order(&mut self, command: &str) {
        let mut command = self.cluster.admin.command(&command.split(' ').collect::<Vec<_>>());
        self.commands.push(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    }

    /// Spoils one of a node's queue files. A restart makes the node read it.
    fn damage(&mut self, name: &str, kind: Kind) -> String {
        let (which, place, restarts): (f64, f64, bool) = self.random.random();
        let mut files = self.cluster.nodes[name].files();
        files.retain(|file| file.extension().map_or(restarts && file.ends_with("synced"), |end| end == "segment"));
        files.sort();
        let path = files.get((which * files.len() as f64) as usize).cloned().unwrap_or_default();
        let Ok(file) = File::options().read(true).write(true).open(&path) else {
            return format!("of no file on {name}");
        };
        let (offset, mut byte) = ((place * file.metadata().unwrap().len() as f64) as u64, [0]);
        if kind == Truncation {
            file.set_len(offset).unwrap();
        } else if file.read_exact_at(&mut byte, offset).is_ok() {
            file.write_all_at(&[!byte[0]], offset).unwrap();
        }
        if restarts {
            self.cluster.node(name).restart();
        }
        format!("on {name} at {offset} of {}", path.display())
    }

    fn restart_server(&mut self) -> String {
        let (side, mode) = (self.random.random_range(0..2), ["immediate", "fast"][self.random.random_range(0..2)]);
        if mode == "fast" {
            // The server would wait a minute for a frozen agent's last word.
            self.mend(|_, mending| matches!(mending, Mending::Thaw(_)));
        }
        self.world.servers[side].sandbox.control(&["--mode", mode, "restart"]).unwrap();
        format!("{}, {mode}", ["sources", "targets"][side])
    }

    /// Also starts each node that has exited by itself, as its service manager would.
    fn mend(&mut self, is_due: impl Fn(Instant, &Mending) -> bool) {
        for (_, mending) in self.due.extract_if(.., |(due, mending)| is_due(*due, mending)).collect::<Vec<_>>() {
            match mending {
                Mending::Start(_) => {}
                Mending::Thaw(name) => self.signal(&name, Signal::SIGCONT),
                Mending::Network => self.cluster.heal(),
                Mending::Disk(flag) => drop(std::fs::remove_file(flag)),
                Mending::Command(command) => self.order(&command),
            }
        }
        for (name, node) in &mut self.cluster.nodes {
            if !self.due.iter().any(|(_, mending)| *mending == Mending::Start(name.clone())) && !node.is_running() {
                node.start();
            }
        }
    }

    /// Mends everything, and waits for every link to catch up. What a command has halted is started, but none may fail.
    pub fn settle(&mut self) {
        self.world.migrates.store(false, Ordering::Relaxed);
        self.mend(|_, _| true);
        self.commands.drain(..).for_each(|mut command| drop(command.kill().and_then(|()| command.wait())));
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            self.mend(|_, _| true);
            let (admin, status) = (&self.cluster.admin, self.cluster.admin.status());
            let mut is_settled = status["leader"].is_string();
            for (list, flag) in [("links", &[][..]), ("groups", &["--group"])] {
                for one in status[list].as_array().into_iter().flatten() {
                    let verb = match one["state"].as_str().unwrap() {
                        "failed" => panic!("{one:#}"),
                        "paused" => "resume",
                        "stopped" => "start",
                        _ => continue,
                    };
                    admin.attempt(&[&[verb], flag, &[one["name"].as_str().unwrap()]].concat());
                    is_settled = false;
                }
            }
            if is_settled && admin.attempt(&["wait", "--timeout", "10s"]).code == 0 {
                break;
            }
            assert!(Instant::now() < deadline, "it never settled:\n{}", admin.attempt(&["status"]).out);
        }
        for (name, node) in &self.cluster.nodes {
            let log = node.log();
            let alarm = log.lines().find(|line| ALARMS.iter().any(|alarm| line.contains(alarm)));
            assert_eq!(alarm, None, "on {name}");
        }
    }

    /// Compares one link's sides under load.
    pub fn verify(&mut self) {
        let link = *["plain", "by-table", "north", "west", "left"].choose(&mut self.random).unwrap();
        let outcome = self.cluster.admin.attempt(&["verify", link, "--json"]);
        assert!(!outcome.out.contains("\"different\""), "{link}: {}", outcome.out);
        println!("verify {link}: exit {} {}", outcome.code, outcome.err);
    }

    /// Returns how many faults there were of each kind.
    pub fn finish(self) -> BTreeMap<Kind, u32> {
        self.tally
    }
}
