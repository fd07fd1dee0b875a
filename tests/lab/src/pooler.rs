use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use super::{Database, eventually};

/// PgBouncer, with one pool of each mode in front of a database.
pub struct Pooler {
    port: u16,
    process: Child,
}

impl Pooler {
    pub fn before(database: &Database) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let pools = ["session", "transaction"].map(|mode| format!("{mode} = {} pool_mode={mode}\n", database.socket()));
        let own = format!("listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any");
        let file = database.server.sandbox.home().join(format!("pooler-{port}.ini"));
        std::fs::write(&file, format!("[databases]\n{}[pgbouncer]\n{own}\n", pools.concat())).unwrap();
        let mut command = Command::new("pgbouncer");
        command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap())).stderr(Stdio::null());
        let user = nix::unistd::geteuid().is_root().then_some("--user=nobody");
        let pooler = Self { port, process: command.args(user).arg(file).spawn().expect("pgbouncer is installed") };
        eventually("the pooler listened", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        pooler
    }

    pub fn url(&self, mode: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{mode}", self.port)
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
