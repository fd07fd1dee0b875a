//! `coordinator`, `agent` and `worker`: one node of a cluster.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use syncline_common::definition::Label;
use syncline_common::host::{Host, Service};
use syncline_common::identity::{Credentials, Role};
use syncline_common::member::{self, Member, NODE_FILE, Stored};
use syncline_common::{Fault, Result, folder};
use syncline_coordinator::Coordinator;

use crate::{monitoring, systemd};

#[derive(clap::Args)]
pub struct Options {
    /// The node's name in the cluster, needed on its first start
    #[arg(long)]
    name: Option<Label>,
    /// The UDP address to listen on. A port alone means loopback
    #[arg(long, value_name = "ADDR", value_parser = listening)]
    listen: SocketAddr,
    /// The address at which others reach it [default: that of --listen]
    #[arg(long, value_name = "ADDR", value_parser = advertised)]
    advertise: Option<String>,
    /// What `syncline token` printed, needed on its first start
    #[arg(long, value_name = "TOKEN")]
    join: Option<String>,
    /// A file that holds the token [default: the systemd credential `token`]
    #[arg(long, value_name = "FILE", conflicts_with = "join")]
    join_file: Option<PathBuf>,
    #[command(flatten)]
    pub monitoring: monitoring::Options,
}

#[derive(clap::Args)]
pub struct CoordinatorOptions {
    /// Found a cluster, unless the data folder already holds one
    #[arg(long, conflicts_with_all = ["join", "join_file"])]
    init: bool,
    /// With --init, how long nodes' certificates last. Each is renewed after a third of that
    #[arg(long, default_value = "14days", value_name = "DURATION", value_parser = lifetime, requires = "init")]
    certificate_lifetime: Duration,
    #[command(flatten)]
    pub node: Options,
}

#[derive(clap::Args)]
pub struct WorkerOptions {
    /// The folder that routines may run from. Without it, none does
    #[arg(long, value_name = "DIR", env = "SYNCLINE_ROUTINES")]
    pub routines: Option<PathBuf>,
    #[command(flatten)]
    pub node: Options,
}

pub fn listening(text: &str) -> Result<SocketAddr, String> {
    let found = text.parse().map_or_else(|_| text.to_socket_addrs(), |port: u16| ("127.0.0.1", port).to_socket_addrs());
    let address = found.map_err(|error| error.to_string())?.next().ok_or("it names no address")?;
    if address.port() == 0 { Err("it needs a port of its own".into()) } else { Ok(address) }
}

fn advertised(text: &str) -> Result<String, String> {
    let sound = text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    if sound { Ok(text.into()) } else { Err("write it as host:port".into()) }
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if lifetime < Duration::from_secs(5) { Err("it must be at least 5s".into()) } else { Ok(lifetime) }
}

impl Options {
    fn address(&self) -> Result<String> {
        match &self.advertise {
            None if self.listen.ip().is_unspecified() => {
                Err(Fault::Usage(format!("with --listen {}, also give --advertise", self.listen)))
            }
            given => Ok(given.clone().unwrap_or_else(|| self.listen.to_string())),
        }
    }

    fn first_name(&self) -> Result<Label> {
        self.name.clone().ok_or_else(|| Fault::Usage("a node's first start needs --name".into()))
    }

    fn token(&self) -> Result<Option<Credentials>> {
        let read = |file: &PathBuf| {
            std::fs::read_to_string(file)
                .map_err(|error| Fault::Usage(format!("cannot read {}: {error}", file.display())))
        };
        let file = self.join_file.clone().or_else(|| systemd::credential("token"));
        let text = self.join.clone().map(Ok).or_else(|| file.as_ref().map(read)).transpose()?;
        text.as_deref().map(Credentials::from_token).transpose()
    }

    async fn join(&self, role: Role, folder: &Path) -> Result<Stored> {
        let Some(token) = self.token()? else {
            let or_found = if role == Role::Coordinator { ", or --init to found a cluster" } else { "" };
            return Err(Fault::Usage(format!(
                "a first start needs --join with what `syncline token {role}` prints{or_found}"
            )));
        };
        let name = self.first_name()?;
        let meant = token.certified()?.identity.role;
        if meant != role {
            return Err(Fault::Refused(format!(
                "that token is for the role {meant}: make one with `syncline token {role}`"
            )));
        } else if role == Role::Coordinator {
            syncline_coordinator::prepare(folder)?;
        }
        member::join(&folder.join(NODE_FILE), token, name, Some(self.address()?)).await
    }

    /// The member that the folder holds, or else the one that `first_start` makes.
    async fn member(
        &self,
        role: Role,
        folder: &Path,
        first_start: impl Future<Output = Result<Stored>>,
    ) -> Result<Arc<Member>> {
        let file = folder.join(NODE_FILE);
        // A port that is taken must not cost the token.
        std::net::UdpSocket::bind(self.listen).map_err(|error| {
            Fault::Refused(format!("cannot listen on UDP {}: {error}; choose another --listen", self.listen))
        })?;
        let stored = match folder::load::<Stored>(&file)? {
            Some(mut stored) => {
                // A token tells a node that has been away where the coordinators now are.
                let token = self.token().ok().flatten().filter(|token| token.authority == stored.credentials.authority);
                stored.credentials.coordinators.extend(token.into_iter().flat_map(|token| token.coordinators));
                stored
            }
            None => first_start.await?,
        };
        let member = Member::new(stored, Some(file), Some(self.listen))?;
        if member.identity.role != role || self.name.as_ref().is_some_and(|name| *name != member.name()) {
            let (folder, role, name) = (folder.display(), member.identity.role, member.name());
            return Err(Fault::Refused(format!("{folder} belongs to {role} {name}: give another --data-dir")));
        }
        tracing::info!(name = %member.name(), listen = %self.listen, "this {role} is running");
        Ok(member)
    }
}

async fn until_stopped(
    folder: &Path,
    start: impl Future<Output = Result<Arc<Member>>>,
    work: impl AsyncFnOnce(Arc<Member>) -> Result<()>,
) -> Result<()> {
    let (told_to_stop, _lock, mut started) = (super::told_to_stop(), folder::Lock::take(folder)?, None);
    let outcome = tokio::select! {
        outcome = async { work(started.insert(start.await?).clone()).await } => outcome,
        () = told_to_stop => Ok(()),
    };
    if let Some(member) = started {
        member.endpoint().close().await;
    }
    outcome
}

pub async fn coordinator(options: CoordinatorOptions, folder: &Path) -> Result<()> {
    let (node, address) = (&options.node, options.node.address()?);
    let first_start = async {
        match options.init {
            true => {
                syncline_coordinator::found(folder, node.first_name()?, address.clone(), options.certificate_lifetime)
            }
            false => node.join(Role::Coordinator, folder).await,
        }
    };
    let work = async |member| Err(Coordinator::start(member, folder, address.clone()).await?.run().await);
    until_stopped(folder, node.member(Role::Coordinator, folder, first_start), work).await
}

pub async fn host<S: Service>(role: Role, options: Options, routines: Option<PathBuf>, folder: &Path) -> Result<()> {
    let address = options.address()?;
    let work = async |member| Err(Host::<S>::run(member, folder, routines, address, None).await);
    until_stopped(folder, options.member(role, folder, options.join(role, folder)), work).await
}
