//! A database to connect to: its written settings, completed from this node's variables and files.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};

use super::conninfo::{Conninfo, KEYWORDS, variable_name};
use super::passfile;
use crate::{Fault, Result, Side};

/// Passing over one of these in silence would weaken a connection.
const UNSUPPORTED_VARIABLES: [&str; 6] =
    ["PGREQUIREAUTH", "PGREQUIREPEER", "PGSSLCERTMODE", "PGSSLCRL", "PGSSLCRLDIR", "PGSSLMINPROTOCOLVERSION"];
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone)]
pub(super) struct Host {
    /// A host name, or the folder of a unix socket.
    pub name: String,
    /// What to connect to: `hostaddr`, or else the name.
    pub address: String,
    pub port: u16,
}

impl Host {
    pub fn is_socket(&self) -> bool {
        self.address.starts_with('/')
    }
}

#[derive(Clone)]
pub struct Server {
    pub side: Side,
    pub user: String,
    pub database: String,
    pub(super) hosts: Vec<Host>,
    pub(super) ssl_mode: SslMode,
    password: Option<Arc<SecretString>>,
    settings: Arc<Conninfo>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

pub(super) fn in_home(file: &str) -> PathBuf {
    std::env::home_dir().unwrap_or_default().join(file)
}

impl Server {
    /// `password` is one that the user gave this process, which no definition holds.
    pub fn resolve(side: Side, written: &str, password: Option<Arc<SecretString>>) -> Result<Self> {
        Self::from_settings(side, written, password).map_err(|cause| Fault::Settings { side, cause })
    }

    fn from_settings(side: Side, written: &str, password: Option<Arc<SecretString>>) -> Result<Self, String> {
        let mut settings = complete(written)?;
        let password = password.or(settings.get("password").map(|text| Arc::new(text.into())));
        settings.take("password");
        let one_of = |key: &str, allowed: &[&str]| match settings.get(key) {
            None => Ok(None),
            Some(value) => match allowed.iter().position(|word| word.eq_ignore_ascii_case(value)) {
                None => Err(format!("{key} must be one of {}", allowed.join(", "))),
                found => Ok(found),
            },
        };
        one_of("gssencmode", &["disable", "prefer"])?;
        one_of("channel_binding", &["disable", "prefer", "require"])?;
        one_of("sslnegotiation", &["postgres", "direct"])?;
        one_of("target_session_attrs", &["any", "read-write", "primary"])?;
        use SslMode::*;
        let system_roots = settings.get("sslrootcert") == Some("system");
        let ssl_mode = one_of("sslmode", &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"])?
            .map_or(if system_roots { VerifyFull } else { Prefer }, |at| {
                [Disable, Allow, Prefer, Require, VerifyCa, VerifyFull][at]
            });
        if system_roots && ssl_mode != VerifyFull {
            return Err("sslrootcert=system needs sslmode=verify-full".into());
        }
        for key in
            KEYWORDS.iter().map(|(key, _)| key).filter(|key| key.contains("keepalives") || key.contains("timeout"))
        {
            if settings.get(key).is_some_and(|value| value.parse::<u32>().is_err()) {
                return Err(format!("{key} must be a whole number"));
            }
        }
        let login = || Some(nix::unistd::User::from_uid(nix::unistd::geteuid()).ok()??.name);
        let user = settings.get("user").map(String::from).or_else(login).ok_or("no user is named")?;
        let database = settings.get("dbname").unwrap_or(&user).into();
        Ok(Self { side, user, database, hosts: hosts(&settings)?, ssl_mode, password, settings: Arc::new(settings) })
    }

    pub(super) fn setting(&self, key: &str) -> Option<&str> {
        self.settings.get(key)
    }

    pub(super) fn says(&self, key: &str, word: &str) -> bool {
        self.setting(key).is_some_and(|value| value.eq_ignore_ascii_case(word))
    }

    pub(super) fn number<T: FromStr>(&self, key: &str) -> Option<T> {
        self.setting(key)?.parse().ok()
    }

    /// The password file is read each time, so that a changed password needs no restart.
    pub(super) fn password(&self, host: &Host) -> Result<Option<SecretString>, String> {
        if let Some(password) = &self.password {
            return Ok(Some(password.expose_secret().into()));
        }
        let path = self.setting("passfile").map_or_else(|| in_home(".pgpass"), PathBuf::from);
        let name = if SOCKET_FOLDERS.contains(&host.name.as_str()) { "localhost" } else { &host.name };
        Ok(passfile::password(&path, [name, &host.port.to_string(), &self.database, &self.user])?.map(Into::into))
    }

    /// Points one of PostgreSQL's own programs at this database. The password stays off its command line.
    pub fn aim(&self, command: &mut tokio::process::Command) {
        let mut settings = Conninfo::clone(&self.settings);
        let extra = [("user", &*self.user), ("dbname", &self.database), ("target_session_attrs", "primary")];
        let hosts = super::quote::join(self.hosts.iter().map(|host| &host.name), ",");
        for (key, value) in extra.into_iter().chain([("host", hosts.as_str())]) {
            settings.set(key, value.into()).expect("these keywords are known");
        }
        settings.take("options");
        command.arg("--dbname").arg(settings.to_pairs()).arg("--no-password");
        command
            .env("PGOPTIONS", format!("{} -c standard_conforming_strings=on", self.setting("options").unwrap_or("")));
        command.envs(self.password.iter().map(|password| ("PGPASSWORD", password.expose_secret())));
    }
}

/// Written settings win over their service's, and those over the `PG*` variables.
fn complete(written: &str) -> Result<Conninfo, String> {
    let mut settings = match variable_name(written.trim()) {
        Some(name) => Conninfo::parse(&variable(name).ok_or(format!("variable {name} is not set on this node"))?)?,
        None if written.is_empty() => Conninfo::default(),
        None => Conninfo::parse(written).and_then(|mut info| info.expand(&variable).map(|()| info))?,
    };
    if let Some(name) = settings.take("service").or_else(|| variable("PGSERVICE")) {
        let own = variable("PGSERVICEFILE").map_or_else(|| in_home(".pg_service.conf"), PathBuf::from);
        let shared =
            Path::new(&variable("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into())).join("pg_service.conf");
        let found =
            passfile::service(&own, &name).transpose().or_else(|| passfile::service(&shared, &name).transpose());
        settings.complete(found.ok_or(format!("service {name} is not defined in {}", own.display()))??);
    }
    if let Some(name) = UNSUPPORTED_VARIABLES.iter().find(|name| variable(name).is_some_and(|value| !value.is_empty()))
    {
        return Err(format!("{name} is set, and Syncline cannot make the check that it asks for"));
    }
    let mut defaults = Conninfo::default();
    for (key, name) in KEYWORDS.iter().filter(|(key, name)| !name.is_empty() && *key != "service") {
        defaults.set(key, variable(name).unwrap_or_default())?;
    }
    if defaults.get("sslmode").is_none() && variable("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
        defaults.set("sslmode", "require".into())?;
    }
    settings.complete(defaults);
    Ok(settings)
}

fn hosts(settings: &Conninfo) -> Result<Vec<Host>, String> {
    let list = |key: &str| settings.get(key).map_or(Vec::new(), |text| text.split(',').map(str::trim).collect());
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if ports.len() > 1 && ports.len() != count {
        return Err(format!("{count} hosts are given {} ports", ports.len()));
    }
    let host = |at: usize| {
        let given =
            |list: &[&str], at: usize| list.get(at).filter(|text| !text.is_empty()).map(|text| text.to_string());
        let port = given(&ports, if ports.len() == 1 { 0 } else { at }).map_or(Ok(5432), |text| text.parse());
        let port = port.map_err(|_| "the port is not a number up to 65535")?;
        let socket = || {
            let listening = |folder: &&str| Path::new(folder).join(format!(".s.PGSQL.{port}")).exists();
            SOCKET_FOLDERS.into_iter().find(listening).unwrap_or(SOCKET_FOLDERS[0]).into()
        };
        let name = given(&names, at).or(given(&addresses, at)).unwrap_or_else(socket);
        Ok(Host { address: given(&addresses, at).unwrap_or(name.clone()), name, port })
    };
    (0..count).map(host).collect()
}
