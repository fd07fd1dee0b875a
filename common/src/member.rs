//! A member of a cluster: its stored credentials, how it joins, and how it keeps its certificate fresh.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::control::{ToCoordinator, Welcome};
use crate::definition::Label;
use crate::identity::{self, Authority, Credentials, Der, Identity};
use crate::leader::Leader;
use crate::monitor::{Sheet, catalog};
use crate::transport::Endpoint;
use crate::{Fault, Result, blocking, folder, lock};

/// A node's own file in its data folder.
pub const NODE_FILE: &str = "node.json";
/// The file that control commands read.
pub const CONTROL_FILE: &str = "control.json";
const ATTEND_INTERVAL: Duration = Duration::from_secs(5);
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub credentials: Credentials,
    /// Held by coordinators.
    pub authority: Option<Authority>,
}

/// Redeems a token, and stores what comes of it as `file`. Does no harm if it is interrupted and run again.
pub async fn join(file: &Path, token: Credentials, name: Label, address: Option<String>) -> Result<Stored> {
    if token.certified()?.expires < SystemTime::now() {
        return Err(Fault::Refused("the token has expired: make a new one with `syncline token`".into()));
    }
    // A second attempt with the same key is the same join, not a second use of the token.
    let key_file = file.with_extension("key");
    let key: Der = folder::load(&key_file)?.map_or_else(identity::new_key, Ok)?;
    folder::store(&key_file, &key)?;
    let leader = Leader::new(Endpoint::caller(&token)?, token.coordinators.clone());
    let proof = identity::prove(&key, token.certified()?.identity.id)?;
    let request = ToCoordinator::Join { name, address, public_key: identity::public_key(&key)?, proof };
    let Welcome { certificate, authority } = leader.call_within(JOIN_TIMEOUT, &request).await?;
    let credentials = Credentials { certificate, key, coordinators: leader.coordinators(), ..token };
    let stored = Stored { credentials, authority };
    folder::store(file, &stored)?;
    std::fs::remove_file(&key_file).map_err(|error| Fault::disk(&key_file, error))?;
    Ok(stored)
}

pub struct Member {
    pub identity: Identity,
    pub leader: Leader,
    /// None for a member that lives only as long as its process.
    file: Option<PathBuf>,
    stored: Mutex<Stored>,
}

impl Member {
    /// Without an address to listen on, it can only call.
    pub fn new(mut stored: Stored, file: Option<PathBuf>, listen: Option<SocketAddr>) -> Result<Arc<Self>> {
        let certified = stored.credentials.certified()?;
        if let Some(authority) = &stored.authority {
            let public_key = identity::public_key(&stored.credentials.key)?;
            stored.credentials.certificate = authority.issue(&certified.identity, &public_key, None)?;
        } else if certified.expires < SystemTime::now() {
            let again = if certified.identity.role.is_node() {
                "remove the node, empty the folder and join again with"
            } else {
                "run `syncline login` with"
            };
            return Err(Fault::Refused(format!("this data folder's certificate has expired: {again} a new token")));
        }
        let endpoint = match listen {
            Some(address) => Endpoint::listen(&stored.credentials, address)?,
            None => Endpoint::caller(&stored.credentials)?,
        };
        let leader = Leader::new(endpoint, stored.credentials.coordinators.clone());
        Ok(Arc::new(Self { identity: certified.identity, leader, file, stored: Mutex::new(stored) }))
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.leader.endpoint
    }

    pub fn name(&self) -> Label {
        self.identity.name.clone().unwrap_or_else(|| self.identity.role.word().parse().expect("a role is a valid name"))
    }

    pub fn authority(&self) -> Option<Authority> {
        lock(&self.stored).authority.clone()
    }

    pub fn measure(&self, sheet: &Sheet) {
        let (labels, certified) =
            ([("role", self.identity.role.word())], lock(&self.stored).credentials.certified().ok());
        sheet.set(&catalog::CERTIFICATE_EXPIRY, &labels, certified.as_ref().map(|certified| certified.expires));
        sheet.set(&catalog::CERTIFICATE_RENEWAL, &labels, certified.map(|certified| certified.renewal_due()));
    }

    /// Remembers where the coordinators are, for after a restart.
    pub async fn learn(&self, coordinators: Vec<String>) -> Result<()> {
        self.leader.set_coordinators(coordinators.clone());
        if std::mem::replace(&mut lock(&self.stored).credentials.coordinators, coordinators.clone()) == coordinators {
            return Ok(());
        }
        self.save().await
    }

    async fn save(&self) -> Result<()> {
        let (Some(file), stored) = (self.file.clone(), lock(&self.stored).clone()) else { return Ok(()) };
        blocking(move || folder::store(&file, &stored)).await
    }

    /// Renews the certificate if it is due, and returns when it next will be. May be cancelled.
    pub async fn renew(&self) -> Result<SystemTime> {
        let Stored { credentials, authority } = lock(&self.stored).clone();
        let due = credentials.certified()?.renewal_due();
        if due > SystemTime::now() {
            return Ok(due);
        }
        let public_key = identity::public_key(&credentials.key)?;
        let certificate = match authority {
            Some(authority) => authority.issue(&self.identity, &public_key, None)?,
            None => {
                let request = ToCoordinator::Renew { public_key };
                match self.leader.call_within(ATTEND_INTERVAL, &request).await {
                    Err(Fault::NotLeader) => self.leader.call_any(&request).await?,
                    outcome => outcome?,
                }
            }
        };
        lock(&self.stored).credentials.certificate = certificate.clone();
        let renewed = Credentials { certificate, ..credentials };
        self.endpoint().present(&renewed)?;
        self.save().await?;
        tracing::info!("renewed the certificate");
        Ok(renewed.certified()?.renewal_due())
    }

    /// Keeps the certificate fresh, and the leader told where this node listens, until the cluster turns it away.
    pub async fn attend(&self, address: String) -> Fault {
        let announce = async {
            loop {
                if let Err(fault) = self.leader.call::<()>(&ToCoordinator::Announce { address: address.clone() }).await
                {
                    return fault;
                }
                tokio::time::sleep(ATTEND_INTERVAL).await;
            }
        };
        let renew = async {
            loop {
                let due =
                    self.renew().await.inspect_err(|fault| tracing::warn!(%fault, "could not renew the certificate"));
                let pause =
                    due.map_or(ATTEND_INTERVAL, |due| due.duration_since(SystemTime::now()).unwrap_or_default());
                // Waking early keeps this right after the machine has been suspended.
                tokio::time::sleep(pause.clamp(Duration::from_millis(200), ATTEND_INTERVAL)).await;
            }
        };
        tokio::select! {
            fault = announce => fault,
            never = renew => never,
        }
    }
}
