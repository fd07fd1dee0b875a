//! How a control command reaches its cluster.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use syncline_common::control::{Command, Found, GroupCommand, ToCoordinator, ToNode};
use syncline_common::definition::{Definitions, Label};
use syncline_common::member::{CONTROL_FILE, Member, NODE_FILE, Stored};
use syncline_common::report::{LinkState, LinkStatus, Status};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Result, Side, folder};

/// Long enough for an election, and for a node that is just starting.
pub const PATIENCE: Duration = Duration::from_secs(15);
const STATUS_PATIENCE: Duration = Duration::from_secs(5);
const FILE_POLL: Duration = Duration::from_millis(10);

pub struct Control {
    folder: PathBuf,
    connected: Option<(Stored, Arc<Member>)>,
}

impl Control {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), connected: None }
    }

    fn file(&self) -> PathBuf {
        self.folder.join(CONTROL_FILE)
    }

    /// Why a call has had no answer so far.
    pub fn setback(&self) -> Fault {
        self.connected.as_ref().map_or_else(
            || {
                let remedy = "start `syncline run` there, run `syncline login`, or give another --data-dir";
                Fault::Refused(format!("{} knows of no cluster: {remedy}", self.folder.display()))
            },
            |(_, member)| member.leader.setback(),
        )
    }

    async fn connect(&mut self, patience: Duration) -> Result<(Stored, Arc<Member>)> {
        let began = tokio::time::Instant::now();
        loop {
            match (folder::load::<Stored>(&self.file())?, &self.connected) {
                (Some(stored), Some(known)) if stored.credentials == known.0.credentials => return Ok(known.clone()),
                (Some(stored), _) => {
                    // A coordinator keeps the file in its own folder up to date.
                    let kept = folder::load::<Stored>(&self.folder.join(NODE_FILE))?
                        .is_some_and(|node| node.authority.is_some());
                    let member = Member::new(stored.clone(), (!kept).then(|| self.file()), None)?;
                    return Ok(self.connected.insert((stored, member)).clone());
                }
                // Only `wait` outlasts a node that takes long to make its folder.
                (None, _) if patience <= PATIENCE && began.elapsed() > Duration::from_secs(1) => {
                    return Err(self.setback());
                }
                (None, _) => tokio::time::sleep(FILE_POLL).await,
            }
        }
    }

    /// Asks the leader. `patience` bounds the search for one, and not the request. May be cancelled.
    pub async fn call<T: DeserializeOwned>(&mut self, patience: Duration, request: &ToCoordinator) -> Result<T> {
        loop {
            let ((stored, member), file) = (self.connect(patience).await?, self.file());
            // A coordinator that starts on another port rewrites the file.
            let rewritten = async {
                while folder::load::<Stored>(&file)
                    .ok()
                    .flatten()
                    .is_none_or(|now| now.credentials == stored.credentials)
                {
                    tokio::time::sleep(5 * FILE_POLL).await;
                }
            };
            let answer = tokio::select! {
                answer = member.leader.call_within(patience, request) => answer?,
                () = rewritten => continue,
            };
            // The command is done, whether or not the credentials can be freshened.
            let _ = member.learn(member.leader.coordinators()).await;
            let _ = tokio::time::timeout(Duration::from_secs(1), member.renew()).await;
            return Ok(answer);
        }
    }

    pub async fn command(&mut self, command: Command) -> Result<()> {
        self.call(PATIENCE, &ToCoordinator::Command { id: rand::random(), command }).await
    }

    /// The link that is named, or else the only one.
    pub async fn link(&mut self, named: Option<Label>) -> Result<Label> {
        if let Some(name) = named {
            return Ok(name);
        }
        let mut links = self.call::<Definitions>(PATIENCE, &ToCoordinator::Definitions).await?.links;
        match links.pop_first() {
            Some((name, _)) if links.is_empty() => Ok(name),
            Some(_) => Err(Fault::Usage("there are several links: name one (for an hds command, with -d)".into())),
            None => Err(Fault::Refused("no link is defined".into())),
        }
    }

    pub async fn find(&mut self, link: &Label, side: Side) -> Result<Found> {
        self.call(PATIENCE, &ToCoordinator::Find { link: link.clone(), side }).await
    }

    /// Sends a request to one of a link's nodes itself, for what is too large or too long to go through the leader.
    pub async fn open(&mut self, link: &Label, side: Side, request: impl Serialize) -> Result<Stream> {
        let found = self.find(link, side).await?;
        if found.cut_over.is_some() {
            return Err(Fault::Refused(format!("link {link} has been cut over")));
        }
        self.connect(PATIENCE).await?.1.endpoint().open(&found.node, &ToNode::Link { link: found.id, request }).await
    }

    pub async fn link_status(&mut self, link: &Label) -> Result<LinkStatus> {
        let found = self.status().await?.links.into_iter().find(|one| one.name == *link);
        found.ok_or_else(|| Fault::Usage(format!("there is no link named {link}")))
    }

    /// Gives a link that has failed another try, with its group if it has one.
    pub async fn retry(&mut self, link: &Label) -> Result<()> {
        match self.link_status(link).await? {
            LinkStatus { state: LinkState::Failed, group: Some(group), .. } => {
                self.command(Command::Group { group, command: GroupCommand::Start }).await
            }
            LinkStatus { state: LinkState::Failed, name, .. } => {
                self.command(Command::Start { links: vec![name] }).await
            }
            _ => Ok(()),
        }
    }

    /// Returns what is left to do in a database that was given up.
    pub async fn drop_link(&mut self, link: &Label, force: bool) -> Result<Vec<String>> {
        self.call(PATIENCE, &ToCoordinator::Drop { id: rand::random(), link: link.clone(), force }).await
    }

    /// Ends every request at once, where the nodes would otherwise wait for a timeout.
    pub async fn hang_up(&mut self) {
        if let Some((_, member)) = self.connected.take() {
            member.endpoint().close().await;
        }
    }

    pub async fn members(&mut self, group: &Label) -> Result<Vec<Label>> {
        let mut groups = self.call::<Definitions>(PATIENCE, &ToCoordinator::Definitions).await?.groups;
        groups
            .remove(group)
            .map(|group| group.links)
            .ok_or_else(|| Fault::Usage(format!("there is no group named {group}")))
    }

    /// The name under which commands have been sent.
    pub fn own_name(&self) -> Option<Label> {
        self.connected.as_ref().map(|(_, member)| member.name())
    }

    /// With no leader, this is what any coordinator knows.
    pub async fn status(&mut self) -> Result<Status> {
        match (self.call(STATUS_PATIENCE, &ToCoordinator::Status).await, &self.connected) {
            (Err(Fault::NotLeader), Some((_, member))) => member.leader.call_any(&ToCoordinator::Status).await,
            (outcome, _) => outcome,
        }
    }
}

#[derive(Clone, Copy, clap::Args)]
pub struct Consent {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    /// As `obtain`, while the command goes on hearing signals.
    pub async fn obtain_meanwhile(self, what: String) -> Result<()> {
        syncline_common::blocking(move || self.obtain(&what)).await
    }

    /// Says what is about to happen, and asks whether to go on.
    pub fn obtain(&self, what: &str) -> Result<()> {
        eprintln!("{what}");
        if self.yes {
            return Ok(());
        }
        eprint!("Go on? [y/N] ");
        let answer = std::io::stdin().lines().next().and_then(|line| line.ok()).unwrap_or_default();
        if !std::io::stdin().is_terminal() {
            eprintln!();
        }
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Fault::Refused("nothing was changed (--yes goes on without asking)".into())),
        }
    }
}
