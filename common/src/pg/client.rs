//! A session for catalog and set-up work, on tokio-postgres.

use std::error::Error as _;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use secrecy::ExposeSecret;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::tls::{self, TlsConnect, TlsStream};
use tokio_postgres::types::{ToSql, Type};
use tokio_util::task::AbortOnDropHandle;

use super::dial::Socket;
use super::{Server, Sql};
use crate::{Fault, Result, Side};

/// Dropping the last clone closes the connection at once. Clones must not open transactions.
#[derive(Clone)]
pub struct Client {
    side: Side,
    session: Arc<(tokio_postgres::Client, AbortOnDropHandle<()>)>,
}

impl Server {
    pub async fn client(&self) -> Result<Client> {
        self.dial(|socket| self.log_in(socket)).await
    }

    async fn log_in(&self, socket: Socket) -> Result<Client> {
        let mut config = tokio_postgres::Config::new();
        config.user(&self.user).dbname(&self.database).application_name(self.application_name());
        // The socket is ready, so tokio-postgres is told to go straight to a handshake that does nothing.
        config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
        if self.says("channel_binding", "require") {
            config.channel_binding(ChannelBinding::Require);
        }
        if let Some(options) = self.setting("options") {
            config.options(options);
        }
        if let Some(password) = &socket.password {
            config.password(password.expose_secret());
        }
        let (client, connection) = config.connect_raw(socket, Ready).await.map_err(|error| {
            let broken = error.is_closed() || error.source().is_some_and(|source| source.is::<io::Error>());
            match fault(self.side, &error) {
                Fault::Disconnected { side, cause } if !broken => Fault::Settings { side, cause },
                other => other,
            }
        })?;
        let driver = AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) }));
        Ok(Client { side: self.side, session: Arc::new((client, driver)) })
    }
}

fn fault(side: Side, error: &tokio_postgres::Error) -> Fault {
    match error.as_db_error() {
        Some(raised) => super::wire::raised(side, raised.code().code(), raised.message(), raised.detail()),
        None => Fault::Disconnected { side, cause: error.source().map_or(error.to_string(), ToString::to_string) },
    }
}

impl Sql for Client {
    async fn run(&mut self, sql: &str) -> Result<()> {
        self.session.0.batch_execute(sql).await.map_err(|error| fault(self.side, &error))
    }

    async fn value(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<String>> {
        let typed: Vec<_> = parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT)).collect();
        let rows = self.session.0.query_typed(sql, &typed).await.map_err(|error| fault(self.side, &error))?;
        rows.first().map_or(Ok(None), |row| row.try_get(0)).map_err(|error| Fault::Malformed(error.to_string()))
    }
}

struct Ready;

impl TlsConnect<Socket> for Ready {
    type Stream = Socket;
    type Error = !;
    type Future = std::future::Ready<Result<Socket, !>>;

    fn connect(self, socket: Socket) -> Self::Future {
        std::future::ready(Ok(socket))
    }
}

impl TlsStream for Socket {
    fn channel_binding(&self) -> tls::ChannelBinding {
        self.end_point.clone().map_or_else(tls::ChannelBinding::none, tls::ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(cx)
    }
}
