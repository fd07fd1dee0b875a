//! QUIC with mutual TLS between members. Each request has a stream of its own on a shared connection, so one that
//! stalls holds up no other.

mod config;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use quinn::{Connection, ConnectionError};
use rustls::pki_types::CertificateDer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::stream::{Incoming, Outgoing, Stream};
use crate::definition::Label;
use crate::identity::{Certified, Credentials, Identity, MemberId, SERVER_NAME};
use crate::{Fault, Result, lock};

/// Why a connection was closed, as its peer is told.
const CLOSING: u32 = 0;
const REVOKED: u32 = 1;
const MALFORMED: u32 = 2;
/// How long a peer has to say what it wants.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// How to reach a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub id: MemberId,
    pub name: Label,
    pub address: String,
}

#[derive(Clone)]
struct Peer {
    connection: Connection,
    certified: Certified,
}

type Slot = Arc<tokio::sync::Mutex<Option<Peer>>>;

pub struct Endpoint {
    quic: quinn::Endpoint,
    listens: bool,
    /// Drives every connection, whichever thread asks for it.
    runtime: tokio::runtime::Handle,
    client: Mutex<quinn::ClientConfig>,
    /// Outgoing connections, by address.
    pool: Mutex<HashMap<String, Slot>>,
    revoked: watch::Sender<BTreeSet<MemberId>>,
}

impl Endpoint {
    /// An endpoint that other members can call.
    pub fn listen(credentials: &Credentials, address: SocketAddr) -> Result<Arc<Self>> {
        let refused =
            |error| Fault::Refused(format!("cannot listen on UDP {address}: {error}; choose another --listen"));
        Self::on(credentials, config::socket(address).map_err(refused)?, true)
    }

    /// An endpoint that only calls.
    pub fn caller(credentials: &Credentials) -> Result<Arc<Self>> {
        let any = |ip: std::net::IpAddr| config::socket((ip, 0).into());
        let socket =
            any(std::net::Ipv6Addr::UNSPECIFIED.into()).or_else(|_| any(std::net::Ipv4Addr::UNSPECIFIED.into()));
        Self::on(
            credentials,
            socket.map_err(|error| Fault::Refused(format!("cannot open a UDP socket: {error}")))?,
            false,
        )
    }

    fn on(credentials: &Credentials, socket: std::net::UdpSocket, listens: bool) -> Result<Arc<Self>> {
        let (client, server) = config::tls(credentials, config::PROTOCOL)?;
        let runtime = Arc::new(quinn::TokioRuntime);
        let quic = quinn::Endpoint::new(config::endpoint(credentials), listens.then_some(server), socket, runtime)
            .map_err(|error| Fault::Refused(format!("cannot use a UDP socket: {error}")))?;
        let (runtime, (pool, revoked)) = (tokio::runtime::Handle::current(), Default::default());
        Ok(Arc::new(Self { quic, listens, runtime, client: client.into(), pool, revoked }))
    }

    pub fn address(&self) -> SocketAddr {
        self.quic.local_addr().expect("the socket is bound")
    }

    /// Uses a renewed certificate from now on. Streams that are open go on.
    pub fn present(&self, credentials: &Credentials) -> Result<()> {
        let (client, server) = config::tls(credentials, config::PROTOCOL)?;
        self.quic.set_server_config(self.listens.then_some(server));
        *lock(&self.client) = client;
        lock(&self.pool).clear();
        Ok(())
    }

    /// Drops the connections that these members made, and refuses them from now on.
    pub fn revoke(&self, members: &BTreeSet<MemberId>) {
        self.revoked.send_if_modified(|known| {
            let before = known.len();
            known.extend(members);
            known.len() > before
        });
    }

    /// Tells every peer, so that none waits for a timeout.
    pub async fn close(&self) {
        self.quic.close(CLOSING.into(), b"it is shutting down");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }

    async fn connect(&self, address: &str) -> Result<Peer> {
        let slot = lock(&self.pool).entry(address.into()).or_default().clone();
        let mut slot = slot.lock().await;
        let usable =
            |peer: &&Peer| peer.connection.close_reason().is_none() && peer.certified.expires > SystemTime::now();
        if let Some(peer) = slot.as_ref().filter(usable) {
            return Ok(peer.clone());
        }
        let unreachable = |cause: String| Fault::Peer { peer: address.into(), cause };
        let found = tokio::net::lookup_host(address).await.map_err(|error| unreachable(error.to_string()))?;
        let reachable = found.filter(|found| found.is_ipv4() || self.address().is_ipv6());
        let attempts: Vec<_> = reachable
            .filter_map(|found| {
                let _entered = self.runtime.enter();
                self.quic.connect_with(lock(&self.client).clone(), found, SERVER_NAME).ok()
            })
            .collect();
        if attempts.is_empty() {
            return Err(unreachable("it has no address that this node's socket can reach".into()));
        }
        let (connection, _) = futures_util::future::select_ok(attempts).await.map_err(|error| lost(address, error))?;
        Ok(slot.insert(Peer { certified: certified(&connection)?, connection }).clone())
    }

    /// Sends a request to whoever answers at `address`, if `expected` accepts them.
    pub async fn open_at(
        &self,
        address: &str,
        expected: impl Fn(&Identity) -> bool,
        request: &impl Serialize,
    ) -> Result<Stream> {
        let peer = self.connect(address).await?;
        let identity = &peer.certified.identity;
        if identity.name.is_none() || !expected(identity) || self.revoked.borrow().contains(&identity.id) {
            lock(&self.pool).remove(address);
            return Err(Fault::Peer {
                peer: address.into(),
                cause: "another member of the cluster answers there".into(),
            });
        }
        let halves = peer.connection.open_bi().await.map_err(|error| lost(address, error))?;
        let mut stream = Stream::new(halves, &peer.connection, address.into());
        stream.outgoing.send(request).await?;
        Ok(stream)
    }

    pub async fn open(&self, node: &Contact, request: &impl Serialize) -> Result<Stream> {
        self.open_at(&node.address, |identity| identity.id == node.id && identity.role.is_node(), request).await
    }

    /// Sends a request that has one answer. May be cancelled.
    pub async fn call<T: DeserializeOwned>(&self, node: &Contact, request: &impl Serialize) -> Result<T> {
        self.open(node, request).await?.incoming.receive().await
    }

    /// Answers requests until it is cancelled or the endpoint closes.
    pub async fn serve<H: Handler>(self: Arc<Self>, handler: Arc<H>) {
        let mut connections = tokio::task::JoinSet::new();
        while let Some(incoming) = self.quic.accept().await {
            while connections.try_join_next().is_some() {}
            let (revoked, handler) = (self.revoked.subscribe(), handler.clone());
            connections.spawn(async move {
                let from = incoming.remote_address();
                match incoming.await {
                    Ok(connection) => serve_connection(connection, revoked, handler).await,
                    Err(ConnectionError::TransportError(error)) => tracing::warn!(%from, %error, "refused a peer"),
                    Err(_) => {}
                }
            });
        }
    }
}

/// Answers requests. A fault goes back to the caller, and a caller that goes away cancels its request.
pub trait Handler: Send + Sync + 'static {
    type Request: DeserializeOwned + Send;

    fn handle(
        &self,
        caller: &Identity,
        request: Self::Request,
        stream: &mut Stream,
    ) -> impl Future<Output = Result<()>> + Send;
}

async fn serve_connection<H: Handler>(
    connection: Connection,
    mut revoked: watch::Receiver<BTreeSet<MemberId>>,
    handler: Arc<H>,
) {
    let Ok(caller) = certified(&connection) else {
        return connection.close(MALFORMED.into(), b"the certificate names no member");
    };
    let mut requests = tokio::task::JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            _ = revoked.wait_for(|revoked| revoked.contains(&caller.identity.id)) => None,
            accepted = connection.accept_bi() => Some(accepted),
        };
        let halves = match accepted {
            None => return connection.close(REVOKED.into(), b"the certificate has been revoked"),
            Some(_) if caller.expires < SystemTime::now() => {
                return connection.close(CLOSING.into(), b"the certificate has expired");
            }
            Some(Ok(halves)) => halves,
            Some(Err(_)) => return,
        };
        while requests.try_join_next().is_some() {}
        let stream = Stream::new(halves, &connection, connection.remote_address().to_string());
        requests.spawn(serve_request(connection.clone(), caller.identity.clone(), stream, handler.clone()));
    }
}

async fn serve_request<H: Handler>(connection: Connection, caller: Identity, mut stream: Stream, handler: Arc<H>) {
    let request = match tokio::time::timeout(REQUEST_TIMEOUT, stream.incoming.receive_request()).await {
        Ok(Ok(request)) => request,
        Ok(Err(fault @ Fault::Malformed(_))) => {
            tracing::warn!(from = %connection.remote_address(), %fault, "dropped a peer");
            return connection.close(MALFORMED.into(), b"it was sent a malformed or oversized message");
        }
        _ => return,
    };
    let abandoned = stream.outgoing.abandoned();
    let outcome = tokio::select! {
        outcome = handler.handle(&caller, request, &mut stream) => outcome,
        () = abandoned => return,
    };
    if let Err(fault) = outcome {
        stream.outgoing.fail(&fault).await;
    }
}

fn certified(connection: &Connection) -> Result<Certified> {
    let chain = connection.peer_identity().and_then(|any| any.downcast::<Vec<CertificateDer<'static>>>().ok());
    Certified::read(chain.as_ref().and_then(|chain| chain.first()).map_or(&[], |certificate| certificate))
}

fn lost(peer: &str, error: ConnectionError) -> Fault {
    /// The TLS alert for no protocol in common, as a QUIC error code.
    const NO_COMMON_PROTOCOL: u64 = 0x100 + 120;
    let peer = peer.into();
    let code = match &error {
        ConnectionError::TransportError(error) => u64::from(error.code),
        ConnectionError::ConnectionClosed(close) => u64::from(close.error_code),
        ConnectionError::ApplicationClosed(close) => {
            let cause = crate::pg::quote::one_line(&String::from_utf8_lossy(&close.reason));
            return if close.error_code == REVOKED.into() { Fault::Revoked } else { Fault::Peer { peer, cause } };
        }
        _ => 0,
    };
    match code {
        NO_COMMON_PROTOCOL => Fault::Untrusted { peer, cause: "it speaks another version of the protocol".into() },
        0x100..0x200 => Fault::Untrusted { peer, cause: error.to_string() },
        _ => Fault::Peer { peer, cause: error.to_string() },
    }
}
