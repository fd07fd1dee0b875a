//! A throwaway PostgreSQL server on loopback, for the demo, the tests and the benchmarks. Every call blocks.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::{User, geteuid};
use tempfile::TempDir;

use super::{OLDEST_MAJOR, programs};
use crate::{Fault, Result};

pub struct Sandbox {
    pub port: u16,
    /// The folder of the programs that run it.
    pub programs: PathBuf,
    home: TempDir,
    /// PostgreSQL refuses to run as root.
    owner: Option<User>,
}

fn failed(cause: impl std::fmt::Display) -> Fault {
    Fault::Refused(format!("cannot run a throwaway PostgreSQL server: {cause}"))
}

impl Sandbox {
    pub fn programs() -> Result<PathBuf> {
        let missing =
            format!("install PostgreSQL {OLDEST_MAJOR} or later, or set PG_BIN to the folder with its initdb");
        programs::find("initdb", OLDEST_MAJOR).ok_or_else(|| failed(missing))
    }

    /// Makes a server that trusts the role `postgres`, without starting it.
    pub fn create(programs: &Path) -> Result<Self> {
        let home = tempfile::Builder::new().prefix("syncline-pg-").tempdir().map_err(failed)?;
        let owner = if geteuid().is_root() { User::from_name("nobody").map_err(failed)? } else { None };
        let sandbox = Self { port: 0, programs: programs.into(), home, owner };
        sandbox.hand_over(sandbox.home())?;
        sandbox
            .tool("initdb", &["--username=postgres", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C"])?;
        let sockets = format!("unix_socket_directories = '{}'", sandbox.home().display());
        sandbox.configure(&format!("listen_addresses = '127.0.0.1'\n{sockets}"))?;
        Ok(sandbox)
    }

    /// Starts a server with these lines added to its settings.
    pub fn start(programs: &Path, settings: &str) -> Result<Self> {
        let mut sandbox = Self::create(programs)?;
        sandbox.configure(settings)?;
        sandbox.launch()?;
        Ok(sandbox)
    }

    /// Starts the server on a free port. Ports are taken from below the range that the system hands out, so that
    /// no outgoing connection can take this one while the server is down.
    pub fn launch(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for _ in 0..5 {
            self.port = rand::random_range(10_000..32_000);
            self.configure(&format!("port = {}", self.port))?;
            outcome = self.control(&["start"]);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// The folder of the unix socket, the log and the data folder.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port)
    }

    pub fn configure(&self, settings: &str) -> Result<()> {
        let file = std::fs::File::options().append(true).open(self.home().join("data/postgresql.conf"));
        file.and_then(|mut file| writeln!(file, "{settings}")).map_err(failed)
    }

    /// Makes a file the server's own.
    pub fn hand_over(&self, path: &Path) -> Result<()> {
        std::os::unix::fs::chown(path, self.owner.as_ref().map(|owner| owner.uid.as_raw()), None).map_err(failed)
    }

    /// Runs `pg_ctl`, and waits for the outcome.
    pub fn control(&self, arguments: &[&str]) -> Result<()> {
        self.tool("pg_ctl", &[&["--log=log", "--timeout=120"], arguments].concat())
    }

    pub fn tool(&self, program: &str, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(self.programs.join(program));
        command.arg("-D").arg(self.home().join("data")).args(arguments).current_dir(self.home()).stdout(Stdio::null());
        if let Some(owner) = &self.owner {
            command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
        }
        let output = command.env_remove("PGPORT").stderr(Stdio::piped()).output().map_err(failed)?;
        if output.status.success() {
            return Ok(());
        }
        let log = std::fs::read_to_string(self.home().join("log")).unwrap_or_default();
        let last = log.lines().rfind(|line| line.contains("FATAL")).unwrap_or_default();
        Err(failed(format!("{} {last}", String::from_utf8_lossy(&output.stderr).trim())))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // A server that is already down is as good.
        let _ = self.control(&["--mode=immediate", "stop"]);
    }
}
