use std::collections::BTreeMap;

use super::{Net, Node, eventually};

/// Nodes whose names start with their role's first letter. The first one founds the cluster.
pub struct Cluster {
    pub admin: Node,
    pub nodes: BTreeMap<String, Node>,
    hosts: BTreeMap<String, usize>,
    net: Option<Net>,
}

/// A port from below the range that the system hands out, so that it stays free while its node is down.
pub fn free_address() -> String {
    let free = |port: &u16| std::net::UdpSocket::bind(("127.0.0.1", *port)).is_ok();
    format!("127.0.0.1:{}", std::iter::repeat_with(|| rand::random_range(10_000..32_000)).find(free).unwrap())
}

impl Cluster {
    pub fn on_loopback(names: &[&str]) -> Self {
        Self::start(names, None, &[])
    }

    pub fn in_namespaces(names: &[&str]) -> Self {
        Self::start(names, Some(Net::new()), &[])
    }

    pub fn start(names: &[&str], net: Option<Net>, founding: &[&str]) -> Self {
        let mut cluster = Self { admin: Node::new(), nodes: BTreeMap::new(), hosts: BTreeMap::new(), net };
        cluster.admin.wrapper = cluster.net.as_ref().map(|net| net.enter(0)).unwrap_or_default();
        cluster.launch(names[0], &[&["--init"], founding].concat());
        let founder = &cluster.nodes[names[0]];
        eventually("the founder answered", || founder.attempt(&["status"]).code == 0);
        cluster.admin.ok(&["login", &founder.ok(&["token", "admin"])]);
        names[1..].iter().for_each(|name| cluster.join(name));
        cluster.whole();
        cluster
    }

    pub fn role(name: &str) -> &'static str {
        ["coordinator", "agent", "worker"].into_iter().find(|role| role[..1] == name[..1]).unwrap()
    }

    pub fn launch(&mut self, name: &str, words: &[&str]) {
        let (mut node, mut address) = (Node::new(), free_address());
        if let Some(net) = &mut self.net {
            let host = net.add_host();
            (node.wrapper, address) = (net.enter(host), format!("{}:7420", Net::address(host)));
            self.hosts.insert(name.into(), host);
        }
        node.env = self.admin.env.clone();
        node.env.push(("SYNCLINE_FAILPOINTS".into(), self.admin.home.path().display().to_string()));
        node.launch(&[&[Self::role(name), "--name", name, "--listen", &address], words].concat());
        self.nodes.insert(name.into(), node);
    }

    pub fn join(&mut self, name: &str) {
        let token = self.admin.ok(&["token", Self::role(name)]);
        self.launch(name, &["--join", &token]);
    }

    /// Waits until every node is up, and every coordinator votes.
    #[track_caller]
    pub fn whole(&self) {
        eventually("every node was up", || {
            let nodes = self.admin.status()["nodes"].as_array().cloned().unwrap_or_default();
            let ready = |node: &serde_json::Value| {
                node["up"] == true && (node["role"] != "coordinator" || node["voter"] == true)
            };
            nodes.len() == self.nodes.len() && nodes.iter().all(ready)
        });
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.get_mut(name).unwrap()
    }

    #[track_caller]
    pub fn apply(&self, definitions: &str) -> String {
        self.admin.ok(&["apply", "-f", &self.admin.file("links.toml", definitions)])
    }

    /// The name of the leader, or of the first link's agent or worker.
    #[track_caller]
    pub fn the(&self, part: &str) -> String {
        let mut name = None;
        eventually("there was one", || {
            let status = self.admin.status();
            name = if part == "leader" { &status[part] } else { &status["links"][0][part] }.as_str().map(String::from);
            name.is_some()
        });
        name.unwrap()
    }

    pub fn cut(&self, one: &str, other: &str) {
        self.net.as_ref().unwrap().cut(self.hosts[one], self.hosts[other]);
    }

    pub fn lose(&self, percent: u32) {
        self.hosts.values().for_each(|host| self.net.as_ref().unwrap().lose(*host, percent));
    }

    pub fn heal(&self) {
        self.hosts.values().for_each(|host| self.net.as_ref().unwrap().heal(*host));
    }
}
