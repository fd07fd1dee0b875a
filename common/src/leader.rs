//! Reaching the leader from any member, through elections and dead coordinators.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;

use crate::backoff::Backoff;
use crate::control::{ToCoordinator, Whereabouts};
use crate::identity::Role;
use crate::transport::Endpoint;
use crate::{Fault, Result, lock};

const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Known {
    coordinators: Vec<String>,
    /// The last coordinator that answered, whether or not it led.
    answered: Option<String>,
    setback: Option<Fault>,
}

pub struct Leader {
    pub endpoint: Arc<Endpoint>,
    known: Mutex<Known>,
}

impl Leader {
    pub fn new(endpoint: Arc<Endpoint>, coordinators: Vec<String>) -> Self {
        Self { endpoint, known: Mutex::new(Known { coordinators, ..Known::default() }) }
    }

    pub fn coordinators(&self) -> Vec<String> {
        lock(&self.known).coordinators.clone()
    }

    pub fn set_coordinators(&self, coordinators: Vec<String>) {
        lock(&self.known).coordinators = coordinators;
    }

    /// Why a call has not been answered so far.
    pub fn setback(&self) -> Fault {
        let known = lock(&self.known);
        match (&known.setback, &known.answered) {
            (Some(fault), _) => fault.clone(),
            (None, Some(_)) => Fault::NotLeader,
            (None, None) => Fault::Peer {
                peer: format!("a coordinator at {}", known.coordinators.join(" or ")),
                cause: "none answers".into(),
            },
        }
    }

    /// Asks the leader, again and again for as long as what goes wrong may pass. May be cancelled.
    pub async fn call<T: DeserializeOwned>(&self, request: &ToCoordinator) -> Result<T> {
        self.call_within(Duration::MAX, request).await
    }

    /// As `call`, but gives up once no leader has been found for as long as `patience`.
    pub async fn call_within<T: DeserializeOwned>(&self, patience: Duration, request: &ToCoordinator) -> Result<T> {
        let mut backoff = Backoff::up_to(LONGEST_PAUSE);
        loop {
            let leader = tokio::time::timeout(patience, self.locate()).await.unwrap_or_else(|_| Err(self.setback()))?;
            match self.ask(&leader, request).await {
                Err(Fault::NotLeader | Fault::Peer { .. }) => lock(&self.known).setback = None,
                Err(fault @ Fault::Restart(_)) => lock(&self.known).setback = Some(fault),
                outcome => return outcome,
            }
            backoff.pause().await;
        }
    }

    /// Asks whichever coordinator answered last.
    pub async fn call_any<T: DeserializeOwned>(&self, request: &ToCoordinator) -> Result<T> {
        let answered = lock(&self.known).answered.clone();
        self.ask(&answered.ok_or_else(|| self.setback())?, request).await
    }

    async fn ask<T: DeserializeOwned>(&self, address: &str, request: &ToCoordinator) -> Result<T> {
        let mut stream = self.endpoint.open_at(address, |peer| peer.role == Role::Coordinator, request).await?;
        stream.incoming.receive().await
    }

    /// Asks all coordinators side by side, so that a dead one costs no time. May be cancelled.
    async fn locate(&self) -> Result<String> {
        let (mut probes, mut asked) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            let fresh = self.coordinators().into_iter().filter(|address| asked.insert(address.clone()));
            probes.extend(fresh.map(|address| self.probe(address)));
            match tokio::time::timeout(Duration::from_millis(20), probes.next()).await {
                // Any other refusal may come from a stranger at an old address.
                Ok(Some(Err(fault))) if fault != Fault::Revoked => lock(&self.known).setback = Some(fault),
                Ok(Some(outcome)) => return outcome,
                Ok(None) => return Err(self.setback()),
                Err(_) => {}
            }
        }
    }

    async fn probe(&self, address: String) -> Result<String> {
        let mut backoff = Backoff::up_to(LONGEST_PAUSE);
        loop {
            match self.ask::<Whereabouts>(&address, &ToCoordinator::Locate).await {
                Ok(Whereabouts { leads, mut coordinators }) => {
                    let mut known = lock(&self.known);
                    known.answered = Some(address.clone());
                    // The address that worked is kept, since the advertised one may not be reachable from here.
                    coordinators.extend(if leads { vec![address.clone()] } else { known.coordinators.clone() });
                    known.coordinators = BTreeSet::from_iter(coordinators).into_iter().collect();
                    if leads {
                        return Ok(address);
                    }
                }
                Err(fault) if fault.passes() => {}
                Err(fault) => return Err(fault),
            }
            backoff.pause().await;
        }
    }
}
