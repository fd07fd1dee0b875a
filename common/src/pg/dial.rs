//! Opening a session: each host in turn, with or without TLS as `sslmode` says, then the pinned settings.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use secrecy::SecretString;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::server::{Host, Server, SslMode};
use super::{Sql, tls};
use crate::{Fault, Result};

const CONNECT_SECONDS: u64 = 15;
const PINNED: &str = include_str!("pinned.sql");
/// A pooler's sessions were opened for no client in particular, so they did not start with Syncline's name.
const IS_POOLED: &str = "SELECT name FROM pg_catalog.pg_settings WHERE name = 'application_name' AND reset_val = ''";

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Send + Sync> Stream for T {}

pub(super) struct Socket {
    pub stream: Pin<Box<dyn Stream>>,
    /// What SCRAM may bind to, on a TLS connection.
    pub end_point: Option<Vec<u8>>,
    pub password: Option<SecretString>,
}

/// Whether two clients meet the same server process, or either meets more than one.
async fn are_shared<S: Sql>(sessions: [&mut S; 2]) -> Result<bool> {
    let mut met = Vec::new();
    for turn in 0..20 {
        met.push(sessions[turn % 2].value("SELECT pg_catalog.pg_backend_pid()::pg_catalog.text", &[]).await?);
    }
    Ok(met[0] == met[1] || met.chunks(2).any(|pair| *pair != met[..2]))
}

impl Server {
    pub(super) fn application_name(&self) -> &str {
        self.setting("application_name").or(self.setting("fallback_application_name")).unwrap_or("syncline")
    }

    /// Tries each host until `log_in` gives a session on a primary.
    pub(super) async fn dial<S: Sql, F: Future<Output = Result<S>>>(&self, log_in: impl Fn(Socket) -> F) -> Result<S> {
        let seconds = self.number("connect_timeout").filter(|seconds| *seconds > 0).unwrap_or(CONNECT_SECONDS);
        let mut faults = Vec::new();
        for host in &self.hosts {
            let attempt = tokio::time::timeout(Duration::from_secs(seconds), self.dial_host(host, &log_in)).await;
            match attempt.unwrap_or_else(|_| Err(self.unreachable(host, format!("no answer in {seconds} s")))) {
                Ok(session) => return Ok(session),
                Err(fault) if fault.passes() => faults.push(fault),
                Err(fault) => return Err(fault),
            }
        }
        Err(faults.swap_remove(0))
    }

    async fn dial_host<S: Sql, F>(&self, host: &Host, log_in: &impl Fn(Socket) -> F) -> Result<S>
    where
        F: Future<Output = Result<S>>,
    {
        let attempt = async |with_tls: bool| {
            let (password, unusable) =
                self.password(host).map_or_else(|cause| (None, Some(cause)), |found| (found, None));
            let (stream, end_point) = self.open(host, with_tls).await?;
            log_in(Socket { stream, end_point, password }).await.map_err(|fault| self.refusal(host, fault, unusable))
        };
        let tls_first = !host.is_socket() && self.ssl_mode >= SslMode::Prefer;
        let either = !host.is_socket() && matches!(self.ssl_mode, SslMode::Allow | SslMode::Prefer);
        let connect = async || match attempt(tls_first).await {
            // pg_hba.conf may ask for the other way. If that fails too, the attempt with TLS says more.
            Err(first @ Fault::Login { .. }) if either => {
                attempt(!tls_first).await.map_err(|second| if tls_first { first } else { second })
            }
            outcome => outcome,
        };
        let mut session = connect().await?;
        if session.value(IS_POOLED, &[]).await?.is_some() && are_shared([&mut session, &mut connect().await?]).await? {
            let cause = format!(
                "{}:{} is a pooler that shares sessions between its clients, and Syncline's hold settings and locks; \
                 connect to the server itself, or pool by session",
                host.name, host.port
            );
            return Err(Fault::Settings { side: self.side, cause });
        }
        session.run(PINNED).await?;
        if session.value("SELECT 'standby' WHERE pg_catalog.pg_is_in_recovery()", &[]).await?.is_some() {
            return Err(self.unreachable(host, "it is a standby, and Syncline needs a primary"));
        }
        Ok(session)
    }

    fn unreachable(&self, host: &Host, cause: impl ToString) -> Fault {
        Fault::Unreachable { side: self.side, server: format!("{}:{}", host.name, host.port), cause: cause.to_string() }
    }

    fn refused(&self, host: &Host, cause: impl ToString) -> Fault {
        Fault::Login { side: self.side, server: format!("{}:{}", host.name, host.port), cause: cause.to_string() }
    }

    /// Sorts what went wrong during a login into what passes and what does not.
    fn refusal(&self, host: &Host, fault: Fault, hint: Option<String>) -> Fault {
        match (fault.passes(), fault) {
            (_, Fault::Database { code, message: cause, .. }) if code == "3D000" => {
                Fault::NoDatabase { side: self.side, server: format!("{}:{}", host.name, host.port), cause }
            }
            (true, Fault::Database { message: cause, .. } | Fault::Disconnected { cause, .. }) => {
                self.unreachable(host, cause)
            }
            (false, Fault::Database { message: cause, .. } | Fault::Settings { cause, .. }) => {
                self.refused(host, super::quote::join([cause].into_iter().chain(hint), "; "))
            }
            (_, Fault::Malformed(_)) => self.refused(host, "it does not answer as PostgreSQL does"),
            (_, other) => other,
        }
    }

    async fn open(&self, host: &Host, with_tls: bool) -> Result<(Pin<Box<dyn Stream>>, Option<Vec<u8>>)> {
        let unreachable = |error: io::Error| self.unreachable(host, error);
        if host.is_socket() {
            let path = format!("{}/.s.PGSQL.{}", host.address, host.port);
            return Ok((Box::pin(UnixStream::connect(path).await.map_err(unreachable)?), None));
        }
        let mut tcp = TcpStream::connect((host.address.as_str(), host.port)).await.map_err(unreachable)?;
        self.tune(&tcp).map_err(unreachable)?;
        if !with_tls {
            return Ok((Box::pin(tcp), None));
        }
        if !self.says("sslnegotiation", "direct") {
            let mut request = bytes::BytesMut::new();
            postgres_protocol::message::frontend::ssl_request(&mut request);
            tcp.write_all(&request).await.map_err(unreachable)?;
            match tcp.read_u8().await.map_err(unreachable)? {
                b'S' => {}
                b'N' if self.ssl_mode < SslMode::Require => return Ok((Box::pin(tcp), None)),
                b'N' => return Err(self.refused(host, "it does not offer TLS, which sslmode demands")),
                b'E' => return Err(self.unreachable(host, "it could not start a session")),
                _ => return Err(self.refused(host, "it does not answer as PostgreSQL does")),
            }
        }
        let config = tls::config(self).map_err(|cause| Fault::Settings { side: self.side, cause })?;
        let name = ServerName::try_from(host.name.clone()).map_err(|error| self.refused(host, error))?;
        let stream = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, tcp).await.map_err(|error| {
            if error.kind() == io::ErrorKind::InvalidData { self.refused(host, error) } else { unreachable(error) }
        })?;
        let end_point = stream.get_ref().1.peer_certificates().and_then(|chain| tls::end_point(chain.first()?));
        Ok((Box::pin(stream), end_point.filter(|_| !self.says("channel_binding", "disable"))))
    }

    /// Keep-alives are brisk by default, so that a server that has vanished is noticed soon.
    fn tune(&self, tcp: &TcpStream) -> io::Result<()> {
        tcp.set_nodelay(true)?;
        let socket = socket2::SockRef::from(tcp);
        let number = |key: &str, usual: u32| self.number(key).filter(|given| *given > 0).unwrap_or(usual);
        if !self.says("keepalives", "0") {
            let keepalive = socket2::TcpKeepalive::new()
                .with_time(Duration::from_secs(number("keepalives_idle", 10).into()))
                .with_interval(Duration::from_secs(number("keepalives_interval", 5).into()))
                .with_retries(number("keepalives_count", 4));
            socket.set_tcp_keepalive(&keepalive)?;
        }
        // Keep-alives are not sent while data waits to be acknowledged. A target may leave data unread while it
        // waits for a lock, so it is given longer.
        let usual_ms = if self.side == crate::Side::Source { 30_000 } else { 120_000 };
        #[cfg(target_os = "linux")]
        socket
            .set_tcp_user_timeout(Some(Duration::from_millis(self.number("tcp_user_timeout").unwrap_or(usual_ms))))?;
        Ok(())
    }
}
