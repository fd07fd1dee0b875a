//! Who may ask a coordinator what.

use std::time::Duration;

use syncline_common::conflict::Conflicts;
use syncline_common::control::{Found, ToCoordinator, Welcome, Whereabouts};
use syncline_common::definition::Label;
use syncline_common::identity::{self, Der, Identity, MemberId, Role};
use syncline_common::supply::{ToWorker, Waiting};
use syncline_common::transport::{Handler, Stream};
use syncline_common::{Fault, Result, Side, unix_seconds};

use crate::cluster::{Link, Member, Operation, role_for};
use crate::{Coordinator, raft};

const LONGEST_TOKEN: Duration = Duration::from_secs(30 * 86400);
const MAX_ADDRESS_BYTES: usize = 300;

fn allowed(caller: &Identity, request: &ToCoordinator) -> bool {
    use ToCoordinator::*;
    match request {
        Locate => true,
        Join { .. } => caller.name.is_none(),
        _ if caller.name.is_none() => false,
        Renew { .. } => true,
        Raft(_) => caller.role == Role::Coordinator,
        Announce { .. } => caller.role.is_node(),
        Established { .. } => matches!(caller.role, Role::Worker | Role::Agent),
        Adopt { .. } => caller.role == Role::Agent,
        Status | Definitions => !caller.role.is_node(),
        Find { .. }
        | Drop { .. }
        | Examine { .. }
        | Token { .. }
        | Wait { .. }
        | Conflicts { .. }
        | Waiting { .. }
        | Command { .. } => caller.role == Role::Admin,
    }
}

fn checked(address: String) -> Result<String> {
    let sound = address.len() <= MAX_ADDRESS_BYTES && address.chars().all(|c| c.is_ascii_graphic());
    if sound { Ok(address) } else { Err(Fault::Usage("an address is a host and a port".into())) }
}

impl Handler for Coordinator {
    type Request = ToCoordinator;

    async fn handle(&self, caller: &Identity, request: ToCoordinator, stream: &mut Stream) -> Result<()> {
        let to = &mut stream.outgoing;
        if !allowed(caller, &request) {
            let what = if caller.name.is_some() { "certificate" } else { "token" };
            return Err(Fault::Refused(format!("a {what} for the role {} does not allow that", caller.role)));
        }
        // After a recovery there may be certificates that this state has never heard of.
        let is_persons = !caller.role.is_node()
            && caller.name.is_some()
            && !matches!(request, ToCoordinator::Locate | ToCoordinator::Renew { .. });
        if is_persons && self.cluster().by_id(caller.id).is_none() {
            self.confirmed().await?.by_id(caller.id).ok_or(Fault::Revoked)?;
        }
        match request {
            ToCoordinator::Locate => {
                let leads = self.raft.is_leader() && self.confirmed().await.is_ok();
                to.send(&Whereabouts { leads, coordinators: self.cluster().coordinators() }).await
            }
            ToCoordinator::Raft(message) => {
                raft::network::answer(&self.raft, &self.network, caller.id, &message, to).await
            }
            ToCoordinator::Join { name, address, public_key, proof } => {
                identity::check_proof(&public_key, caller.id, &proof)?;
                to.send(&self.join(caller, name, address, public_key).await?).await
            }
            ToCoordinator::Announce { address } => {
                self.confirmed().await?.by_id(caller.id).ok_or(Fault::Revoked)?;
                to.send(&self.announce(caller.id, checked(address)?).await?).await
            }
            ToCoordinator::Renew { public_key } => {
                // This needs no quorum, or links could not outlast a long time without one.
                if self.cluster().by_id(caller.id).is_none() {
                    self.confirmed().await?.by_id(caller.id).ok_or(Fault::Revoked)?;
                }
                to.send(&self.authority.issue(caller, &public_key, None)?).await
            }
            ToCoordinator::Established { link } => {
                self.confirm_seat(caller, &link).await?;
                to.send(&self.propose(None, Operation::Established { link }).await?).await
            }
            ToCoordinator::Adopt { link, origin } => {
                self.confirm_seat(caller, &link).await?;
                to.send(&self.propose(None, Operation::Adopt { link, origin }).await?).await
            }
            ToCoordinator::Find { link, side } => {
                let cluster = self.confirmed().await?;
                let link = &cluster.links[&cluster.named(&[link])?[0]];
                let absent = || Fault::Refused(format!("no {} that may serve the link is up", role_for(side)));
                let Link { id, cut_over, reversal, .. } = link.clone();
                to.send(&Found {
                    node: cluster.contact(link.seat(side).node).ok_or_else(absent)?,
                    id,
                    cut_over,
                    reversal,
                })
                .await
            }
            ToCoordinator::Drop { id, link, force } => {
                tracing::info!(by = caller.name.as_deref(), "command: drop {link}");
                to.send(&self.drop_link(id, link, force).await?).await
            }
            ToCoordinator::Status => to.send(&self.status().await).await,
            ToCoordinator::Definitions => to.send(&self.confirmed().await?.definitions()).await,
            ToCoordinator::Token { role, lifetime } => {
                if lifetime > LONGEST_TOKEN {
                    return Err(Fault::Usage("a token lasts 30 days at most".into()));
                }
                let (identity, coordinators) =
                    (Identity { id: rand::random(), role, name: None }, self.confirmed().await?.coordinators());
                let (token, issuer, now) = (identity.id, caller.id, unix_seconds());
                self.propose(None, Operation::Invite { token, issuer, now, expires: now + lifetime.as_secs() }).await?;
                to.send(&self.authority.credentials(&identity, Some(lifetime), coordinators)?.to_token()).await
            }
            ToCoordinator::Examine { name, link } => to.send(&self.examine(&name, *link).await?).await,
            ToCoordinator::Wait { links } => to.send(&self.wait(&links).await?).await,
            ToCoordinator::Conflicts { link } => {
                to.send(&self.ask::<_, Conflicts>(&link, Side::Target, ToWorker::Conflicts).await?).await
            }
            ToCoordinator::Waiting { link, limit } => {
                to.send(&self.ask::<_, Vec<Waiting>>(&link, Side::Target, ToWorker::Waiting { limit }).await?).await
            }
            ToCoordinator::Command { id, command } => {
                tracing::info!(by = caller.name.as_deref(), "command: {command}");
                to.send(&self.command(id, command).await?).await
            }
        }
    }
}

impl Coordinator {
    /// An agent speaks only for a link that has no worker's side at this site, or that loads files.
    async fn confirm_seat(&self, caller: &Identity, id: &str) -> Result<()> {
        let (cluster, side) =
            (self.confirmed().await?, if caller.role == Role::Worker { Side::Target } else { Side::Source });
        let link = cluster.links.values().find(|link| link.id == id && link.seat(side).node == Some(caller.id));
        let by_files = |link: &&Link| link.definition.source.is_files() || link.definition.target.is_files();
        link.filter(|link| side == Side::Target || by_files(link)).map(drop).ok_or(Fault::Superseded(side))
    }

    async fn join(&self, token: &Identity, name: Label, address: Option<String>, public_key: Der) -> Result<Welcome> {
        let (id, role, address) = (token.id, token.role, address.map(checked).transpose()?);
        if role.is_node() != address.is_some() {
            return Err(Fault::Usage("a node joins with an address, and a person with none".into()));
        }
        let certificate = self.authority.issue(&Identity { id, role, name: Some(name.clone()) }, &public_key, None)?;
        let member = Member { id, role, address, public_key, draining: false };
        self.propose(None, Operation::Join { name: name.clone(), member, by_token: true }).await?;
        tracing::info!(%name, %role, "a member has joined");
        Ok(Welcome { certificate, authority: (role == Role::Coordinator).then(|| self.authority.clone()) })
    }

    pub(crate) async fn announce(&self, member: MemberId, address: String) -> Result<()> {
        if self.cluster().contact(Some(member)).is_some_and(|known| known.address == address) {
            return Ok(());
        }
        self.propose(None, Operation::Announce { member, address }).await
    }
}
