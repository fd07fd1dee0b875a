//! A thin session that hands out PostgreSQL's messages as slices of one buffer.

use std::pin::Pin;

use bytes::BytesMut;
use postgres_protocol::IsNull;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;
use secrecy::{ExposeSecret, SecretString};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::dial::{Socket, Stream};
use super::types::TEXT;
use super::{Server, Sql, quote};
use crate::codec::{Fields, Malformed};
use crate::{Fault, Result, Side};

const READ_BYTES: usize = 256 << 10;
const PIECE_BYTES: usize = 256 << 10;
const MAX_MESSAGE_BYTES: usize = (1 << 30) + 1024;

pub struct Message<'a> {
    pub tag: u8,
    pub body: &'a [u8],
}

impl Message<'_> {
    /// The fault that an error or a notice describes.
    pub fn fault(&self, side: Side) -> Fault {
        let field = |code: u8| {
            let mut fields = self.body.split(|byte| *byte == 0);
            fields.find_map(|field| field.strip_prefix(&[code])).map(String::from_utf8_lossy)
        };
        raised(side, &field(b'C').unwrap_or_default(), &field(b'M').unwrap_or_default(), field(b'D').as_deref())
    }
}

pub(super) fn raised(side: Side, code: &str, message: &str, detail: Option<&str>) -> Fault {
    let message: String = quote::join([message].into_iter().chain(detail), ": ").chars().take(2000).collect();
    Fault::Database { side, code: code.into(), message: quote::one_line(&message) }
}

/// The values of a data row, as text.
pub fn columns(row: &[u8]) -> Result<Vec<Option<String>>, Malformed> {
    let mut fields = Fields(row);
    (0..fields.u16()?)
        .map(|_| match fields.u32()? {
            u32::MAX => Ok(None),
            length => Ok(Some(String::from_utf8_lossy(fields.bytes(length as usize)?).into())),
        })
        .collect()
}

#[derive(Default)]
struct Inbox {
    bytes: Vec<u8>,
    /// Where the messages that have not been taken start.
    start: usize,
}

impl Inbox {
    /// The whole length of the next message, if all of it is here.
    #[inline]
    fn ready(&self) -> Option<usize> {
        let waiting = &self.bytes[self.start..];
        let length = 1 + Fields(waiting.get(1..)?).u32().ok()? as usize;
        (5..=waiting.len()).contains(&length).then_some(length)
    }

    #[inline]
    fn take(&mut self) -> Option<Message<'_>> {
        let (start, length) = (self.start, self.ready()?);
        self.start += length;
        Some(Message { tag: self.bytes[start], body: &self.bytes[start + 5..start + length] })
    }

    async fn fill(&mut self, side: Side, from: &mut (impl AsyncRead + Unpin)) -> Result<usize> {
        self.bytes.drain(..std::mem::take(&mut self.start));
        match self.bytes.get(1..).and_then(|rest| Fields(rest).u32().ok()) {
            Some(length) if !(4..=MAX_MESSAGE_BYTES).contains(&(length as usize)) => {
                return Err(Malformed("a message from PostgreSQL has an impossible length").into());
            }
            Some(length) if length as usize > READ_BYTES => {}
            _ => self.bytes.shrink_to(2 * READ_BYTES),
        }
        self.bytes.reserve(if self.bytes.capacity() == 0 { READ_BYTES } else { READ_BYTES / 4 });
        match from.read_buf(&mut self.bytes).await {
            Ok(0) => Err(Fault::Disconnected { side, cause: "the server closed it".into() }),
            Ok(count) => Ok(count),
            Err(error) => Err(Fault::Disconnected { side, cause: error.to_string() }),
        }
    }
}

pub struct Wire {
    side: Side,
    stream: Pin<Box<dyn Stream>>,
    inbox: Inbox,
    /// A replication connection takes only simple queries.
    replication: bool,
    in_transaction: bool,
    /// Whether the answer to the last `start` is still to be read by `piece`.
    answering: bool,
}

impl Server {
    pub async fn wire(&self) -> Result<Wire> {
        self.dial(|socket| Wire::log_in(self, socket, false)).await
    }

    /// A session that also takes replication commands.
    pub async fn replication(&self) -> Result<Wire> {
        self.dial(|socket| Wire::log_in(self, socket, true)).await
    }
}

fn encoded<E: ToString>(write: impl FnOnce(&mut BytesMut) -> Result<(), E>) -> Result<BytesMut> {
    let mut bytes = BytesMut::new();
    write(&mut bytes).map_err(|error| Fault::Malformed(error.to_string()))?;
    Ok(bytes)
}

impl Wire {
    async fn log_in(server: &Server, socket: Socket, replication: bool) -> Result<Self> {
        let mut wire = Self {
            side: server.side,
            stream: socket.stream,
            inbox: Inbox::default(),
            replication,
            in_transaction: false,
            answering: false,
        };
        let parameters = [("user", &*server.user), ("database", &server.database), ("client_encoding", "UTF8")]
            .into_iter()
            .chain([("application_name", server.application_name())])
            .chain(server.setting("options").map(|options| ("options", options)))
            .chain(replication.then_some(("replication", "database")));
        wire.send(&encoded(|out| frontend::startup_message(parameters, out))?).await?;
        wire.authenticate(server, socket.password, socket.end_point).await?;
        wire.exchange(&[], |_| Ok(())).await?;
        Ok(wire)
    }

    async fn authenticate(
        &mut self,
        server: &Server,
        password: Option<SecretString>,
        end_point: Option<Vec<u8>>,
    ) -> Result<()> {
        let refuse = |cause: &str| Fault::Settings { side: server.side, cause: cause.into() };
        let password =
            || password.as_ref().map(|text| text.expose_secret().as_bytes()).ok_or_else(|| refuse("password missing"));
        let (request, data) = self.authentication_request().await?;
        let offers_binding =
            request == 10 && data.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
        if server.says("channel_binding", "require") && !(offers_binding && end_point.is_some()) {
            return Err(refuse("the server did not use channel binding"));
        }
        match request {
            0 => return Ok(()),
            3 | 5 => {
                let salt = Fields(&data).u32().unwrap_or_default().to_be_bytes();
                let password: &[u8] = password()?;
                let hashed = postgres_protocol::authentication::md5_hash(server.user.as_bytes(), password, salt);
                let answer = if request == 3 { password } else { hashed.as_bytes() };
                self.send(&encoded(|out| frontend::password_message(answer, out))?).await?;
            }
            10 => {
                let (mechanism, binding) = match end_point {
                    Some(hash) if offers_binding => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)),
                    Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                    None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                };
                let mut scram = ScramSha256::new(password()?, binding);
                self.send(&encoded(|out| frontend::sasl_initial_response(mechanism, scram.message(), out))?).await?;
                scram.update(&self.authentication_request().await?.1).map_err(|error| refuse(&error.to_string()))?;
                self.send(&encoded(|out| frontend::sasl_response(scram.message(), out))?).await?;
                scram.finish(&self.authentication_request().await?.1).map_err(|error| refuse(&error.to_string()))?;
            }
            _ => return Err(refuse("the server asks for an authentication method that Syncline does not support")),
        }
        self.authentication_request().await.map(drop)
    }

    async fn authentication_request(&mut self) -> Result<(u32, Vec<u8>)> {
        let message = self.next().await?;
        let mut fields = Fields(message.body);
        match message.tag {
            b'R' => Ok((fields.u32()?, fields.0.to_vec())),
            _ => Err(Malformed("the server did not ask for authentication").into()),
        }
    }

    /// The next message that has arrived. An error from the server becomes a fault, after which only `exchange`
    /// with nothing to send makes the session usable again.
    #[inline]
    pub fn take(&mut self) -> Result<Option<Message<'_>>> {
        match self.inbox.take() {
            Some(message) if message.tag == b'E' => Err(message.fault(self.side)),
            message => Ok(message),
        }
    }

    /// Waits for more bytes, and returns how many came. May be cancelled.
    pub async fn fill(&mut self) -> Result<usize> {
        self.inbox.fill(self.side, &mut self.stream).await
    }

    /// As `take`, but waits. May be cancelled.
    pub async fn next(&mut self) -> Result<Message<'_>> {
        while self.inbox.ready().is_none() {
            self.fill().await?;
        }
        Ok(self.take()?.expect("a message is ready"))
    }

    /// Must not be cancelled, unless the session is dropped.
    pub async fn send(&mut self, messages: &[u8]) -> Result<()> {
        write(self.side, &mut self.stream, messages).await
    }

    /// Sends data for a COPY, and reads meanwhile: notices must not block the server, and an error ends the copy early.
    /// Must not be cancelled, unless the session is dropped.
    pub async fn feed(&mut self, messages: &[u8]) -> Result<()> {
        let (side, inbox) = (self.side, &mut self.inbox);
        let (mut reader, mut writer) = tokio::io::split(&mut self.stream);
        let errors = async {
            loop {
                while let Some(message) = inbox.take() {
                    if message.tag == b'E' {
                        return Err(message.fault(side));
                    }
                }
                inbox.fill(side, &mut reader).await?;
            }
        };
        tokio::select! {
            biased;
            outcome = errors => outcome,
            outcome = write(side, &mut writer, messages) => outcome,
        }
    }

    /// Sends a query, and leaves its answer to be taken.
    pub async fn start(&mut self, sql: &str) -> Result<()> {
        self.answering = true;
        self.send(&encoded(|out| frontend::query(sql, out))?).await
    }

    /// The next whole rows of the COPY that has been started, until its query has ended.
    pub async fn piece(&mut self) -> Result<Option<Vec<u8>>> {
        let mut piece = Vec::with_capacity(2 * PIECE_BYTES);
        while self.answering && piece.len() < PIECE_BYTES {
            match self.take()? {
                Some(message) if message.tag == b'd' => piece.extend_from_slice(message.body),
                Some(message) => self.answering = message.tag != b'Z',
                None => drop(self.fill().await?),
            }
        }
        Ok((!piece.is_empty()).then_some(piece))
    }

    /// Sends messages that end in one Sync or Query, and reads their answers meanwhile, so that neither side waits
    /// for the other to drain. Always reads to the end, and then returns the first fault.
    /// Must not be cancelled, unless the session is dropped.
    pub async fn exchange(&mut self, messages: &[u8], each: impl FnMut(Message<'_>) -> Result<()>) -> Result<()> {
        self.exchange_and(messages, each, || {}).await
    }

    /// As `exchange`, and does `meanwhile` while the server works through the last of the messages.
    pub async fn exchange_and(
        &mut self,
        messages: &[u8],
        mut each: impl FnMut(Message<'_>) -> Result<()>,
        meanwhile: impl FnOnce(),
    ) -> Result<()> {
        let (side, inbox) = (self.side, &mut self.inbox);
        let (mut reader, mut writer) = tokio::io::split(&mut self.stream);
        let mut outcome = Ok(());
        let answers = async {
            loop {
                while let Some(message) = inbox.take() {
                    match message.tag {
                        b'Z' => return Ok(message.body != b"I"),
                        _ if outcome.is_err() => {}
                        b'E' => outcome = Err(message.fault(side)),
                        _ => outcome = each(message),
                    }
                }
                inbox.fill(side, &mut reader).await?;
            }
        };
        let connection =
            tokio::try_join!(async { write(side, &mut writer, messages).await.map(|()| meanwhile()) }, answers);
        outcome.and(connection.map(|((), open)| self.in_transaction = open))
    }

    /// As of the last `exchange`.
    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    /// The first row of a simple query or a replication command.
    pub async fn row(&mut self, sql: &str) -> Result<Vec<Option<String>>> {
        self.first_row(&encoded(|out| frontend::query(sql, out))?).await
    }

    /// As `exchange`, for the first row.
    pub async fn first_row(&mut self, messages: &[u8]) -> Result<Vec<Option<String>>> {
        let mut first = None;
        self.exchange(messages, |message| {
            if message.tag == b'D' && first.is_none() {
                first = Some(columns(message.body)?);
            }
            Ok(())
        })
        .await?;
        Ok(first.unwrap_or_default())
    }
}

async fn write(side: Side, to: &mut (impl AsyncWriteExt + Unpin), bytes: &[u8]) -> Result<()> {
    let outcome = async { to.write_all(bytes).await.and(to.flush().await) }.await;
    outcome.map_err(|error| Fault::Disconnected { side, cause: error.to_string() })
}

impl Sql for Wire {
    async fn run(&mut self, sql: &str) -> Result<()> {
        self.row(sql).await.map(drop)
    }

    async fn value(&mut self, sql: &str, parameters: &[&str]) -> Result<Option<String>> {
        assert!(parameters.is_empty() || !self.replication, "a replication connection takes no parameters");
        let row = if parameters.is_empty() {
            self.row(sql).await?
        } else {
            let mut messages = encoded(|out| frontend::parse("", sql, parameters.iter().map(|_| TEXT), out))?;
            let put = |text: &&str, out: &mut BytesMut| {
                out.extend_from_slice(text.as_bytes());
                Ok(IsNull::No)
            };
            messages
                .extend(encoded(|out| frontend::bind("", "", [], parameters, put, [], out).map_err(|_| "too long"))?);
            messages.extend(encoded(|out| frontend::execute("", 0, out))?);
            frontend::sync(&mut messages);
            self.first_row(&messages).await?
        };
        Ok(row.into_iter().next().flatten())
    }
}
