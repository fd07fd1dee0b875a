use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Hosts in network namespaces of their own, on a bridge in yet another. Nothing leads out of them.
/// An ordinary user gets the rights for this from a user namespace.
pub struct Net {
    /// Each keeps a namespace alive: the bridge's first, then the hosts'.
    holders: Vec<Child>,
}

fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

fn command(words: &[String]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()));
    command
}

impl Default for Net {
    fn default() -> Self {
        Self::new()
    }
}

impl Net {
    pub fn new() -> Self {
        let mut net = Self { holders: Vec::new() };
        net.hold(Vec::new(), if is_root() { "--net" } else { "-Urn" });
        net.run(
            0,
            &format!("ip link add hub type bridge; ip address add {}/24 dev hub; ip link set hub up", Self::address(0)),
        );
        net
    }

    fn hold(&mut self, mut words: Vec<String>, namespaces: &str) -> u32 {
        words.extend(["unshare", namespaces, "sh", "-c", "echo ready; exec cat"].map(String::from));
        let mut holder =
            command(&words).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("unshare is installed");
        let ready = BufReader::new(holder.stdout.take().unwrap()).lines().next().is_some();
        self.holders.push(holder);
        assert!(ready, "these tests need network namespaces: run them as root, or allow user namespaces");
        self.holders.last().unwrap().id()
    }

    /// From the range that is set aside for documentation.
    pub fn address(host: usize) -> String {
        format!("192.0.2.{}", host + 1)
    }

    pub fn add_host(&mut self) -> usize {
        let (host, process) = (self.holders.len(), self.hold(self.enter(0), "--net"));
        self.run(
            0,
            &format!("ip link add v{host} type veth peer name eth0 netns {process}; ip link set v{host} master hub up"),
        );
        self.run(
            host,
            &format!("ip address add {}/24 dev eth0; ip link set eth0 up; ip link set lo up", Self::address(host)),
        );
        // One packet at a time, so that loss takes single packets and not whole bursts.
        self.run(host, "ip link set eth0 gso_max_segs 1");
        self.heal(host);
        host
    }

    /// The words that run a program on a host.
    pub fn enter(&self, host: usize) -> Vec<String> {
        let user: &[&str] = if is_root() { &[] } else { &["--user", "--preserve-credentials"] };
        [&["nsenter", "--target", &self.holders[host].id().to_string(), "--net"], user]
            .concat()
            .into_iter()
            .map(String::from)
            .collect()
    }

    fn run(&self, host: usize, script: &str) {
        let output = command(&self.enter(host)).args(["sh", "-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }

    fn drop_arriving(&self, host: usize, which: &str) {
        self.run(host, &format!("nft add rule ip faults arriving {which} drop"));
    }

    pub fn cut(&self, one: usize, other: usize) {
        self.drop_arriving(one, &format!("ip saddr {}", Self::address(other)));
        self.drop_arriving(other, &format!("ip saddr {}", Self::address(one)));
    }

    pub fn lose(&self, host: usize, percent: u32) {
        self.drop_arriving(host, &format!("numgen random mod 100 lt {percent}"));
    }

    pub fn heal(&self, host: usize) {
        self.run(host, "nft 'flush ruleset; add table ip faults; add chain ip faults arriving { type filter hook input priority 0; }'");
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        for holder in &mut self.holders {
            drop(holder.stdin.take());
            let _ = holder.wait();
        }
    }
}
