use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use super::{Database, eventually};

pub struct Outcome {
    pub code: i32,
    pub out: String,
    pub err: String,
}

/// One `[[table]]` entry, whose lines are given with semicolons between them.
pub fn rule(link: &str, lines: &str) -> String {
    format!("[[link.{link}.table]]\n{}\n", lines.replace("; ", "\n"))
}

/// Builds a shared library from C, with the routines' header at hand.
pub fn compile(source: &Path, library: &Path) {
    let header = concat!(env!("CARGO_MANIFEST_DIR"), "/../../routine");
    let mut command = Command::new("cc");
    command.args(["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-I", header, "-o"]).arg(library).arg(source);
    assert!(command.status().unwrap().success());
}

pub fn binary() -> PathBuf {
    std::env::var_os("CARGO_BIN_EXE_syncline").expect("cargo runs the tests and the benchmarks").into()
}

pub fn definition(name: &str, source: &Database, target: &Database) -> String {
    format!("[link.{name}]\nsource = \"{}\"\ntarget = \"{}\"\n", source.socket(), target.socket())
}

/// A data folder, the process that serves it, and the commands that use it.
pub struct Node {
    pub home: TempDir,
    pub env: Vec<(String, String)>,
    /// What its processes are started through, to put them in a network namespace.
    pub wrapper: Vec<String>,
    words: Vec<String>,
    process: Option<Child>,
}

impl Default for Node {
    fn default() -> Self {
        Self::new()
    }
}

impl Node {
    pub fn new() -> Self {
        Self { home: TempDir::new().unwrap(), env: Vec::new(), wrapper: Vec::new(), words: Vec::new(), process: None }
    }

    /// Runs a link between two databases, and waits for its first copy.
    pub fn link(source: &Database, target: &Database) -> Self {
        let mut node = Self::new();
        node.launch(&["run", "--source", &source.url(), "--target", &target.url()]);
        node.wait();
        node
    }

    /// Runs the link `main` with more lines in its definition, without waiting.
    pub fn defined(source: &Database, target: &Database, lines: &str) -> Self {
        let mut node = Self::new();
        node.redefine(&(definition("main", source, target) + lines));
        node
    }

    pub fn redefine(&mut self, definitions: &str) {
        self.kill();
        let file = self.file("links.toml", definitions);
        self.launch(&["run", "-f", &file]);
    }

    pub fn data(&self) -> PathBuf {
        self.home.path().join("data")
    }

    pub fn file(&self, name: &str, content: &str) -> String {
        let path = self.home.path().join(name);
        std::fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let binary = binary().display().to_string();
        let all: Vec<&String> = self.wrapper.iter().chain([&binary]).collect();
        let mut command = Command::new(all[0]);
        command.args(&all[1..]).args(words).env("SYNCLINE_DATA_DIR", self.data()).env("HOME", self.home.path());
        command.envs(self.env.iter().cloned()).stdin(Stdio::null());
        command
    }

    pub fn launch(&mut self, words: &[&str]) {
        self.words = words.iter().map(|word| word.to_string()).collect();
        self.start();
    }

    pub fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.home.path().join("log")).unwrap();
        let mut command = self.command(&self.words.iter().map(String::as_str).collect::<Vec<_>>());
        assert!(self.process.replace(command.args(["--log-level", "debug"]).stderr(log).spawn().unwrap()).is_none());
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    pub fn is_running(&mut self) -> bool {
        self.process.take_if(|process| process.try_wait().unwrap().is_some());
        self.process.is_some()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn processor_seconds(&self) -> f64 {
        /// Linux counts processor time in these, per second.
        const TICKS: f64 = 100.0;
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS
    }

    /// `VmRSS` is what is resident now, and `VmHWM` the most that has been.
    pub fn memory_mib(&self, which: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.split(which).nth(1).unwrap().split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Waits for the process to end by itself, and returns its exit status.
    #[track_caller]
    pub fn exit(&mut self) -> i32 {
        eventually("the process ended", || self.process.as_mut().unwrap().try_wait().unwrap().is_some());
        self.process.take().unwrap().wait().unwrap().code().unwrap()
    }

    pub fn halt(&mut self) {
        self.signal(Signal::SIGTERM);
        assert_eq!(self.exit(), 0);
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.home.path().join("log")).unwrap_or_default()
    }

    pub fn spawn(&self, words: &[&str]) -> Child {
        self.command(words).spawn().unwrap()
    }

    pub fn attempt(&self, words: &[&str]) -> Outcome {
        let output = self.command(words).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_string();
        Outcome { code: output.status.code().unwrap(), out: text(&output.stdout), err: text(&output.stderr) }
    }

    #[track_caller]
    pub fn ok(&self, words: &[&str]) -> String {
        let outcome = self.attempt(words);
        assert_eq!(outcome.code, 0, "{} failed: {}\n{}", words[0], outcome.err, outcome.out);
        outcome.out
    }

    /// Returns what it printed as its error.
    #[track_caller]
    pub fn fails(&self, code: i32, words: &[&str]) -> String {
        let outcome = self.attempt(words);
        assert_eq!(outcome.code, code, "{}: {}\n{}", words[0], outcome.err, outcome.out);
        outcome.err
    }

    #[track_caller]
    pub fn wait(&self) {
        self.ok(&["wait", "--timeout", "120s"]);
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.attempt(&["status", "--json"]).out).unwrap_or_default()
    }

    /// The status of the first link.
    pub fn link_status(&self) -> Value {
        self.status()["links"][0].clone()
    }

    /// The status of the first group.
    pub fn group_status(&self) -> Value {
        self.status()["groups"][0].clone()
    }

    /// Every file under the node's data folder.
    pub fn files(&self) -> Vec<PathBuf> {
        fn under(path: &Path) -> Vec<PathBuf> {
            match std::fs::read_dir(path) {
                Ok(entries) => entries.flatten().flat_map(|entry| under(&entry.path())).collect(),
                Err(_) => vec![path.into()],
            }
        }
        under(&self.data())
    }

    /// Whether the text is in the log, or in any file of the data folder.
    pub fn reveals(&self, secret: &str) -> bool {
        let holds = |path: &PathBuf| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(secret);
        self.log().contains(secret) || self.files().iter().any(holds)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!(
                "--- {}\n{}",
                self.words.iter().take(3).cloned().collect::<Vec<_>>().join(" "),
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}
