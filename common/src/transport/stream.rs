//! Messages on a stream: `kind:u8 length:u32 payload`.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use quinn::{Connection, ReadError, ReadExactError, RecvStream, SendStream, WriteError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{self, Malformed};
use crate::packing::Packing;
use crate::{Fault, Result};

const VALUE: u8 = 0;
const FAULT: u8 = 1;
const RAW: u8 = 2;

const MAX_REQUEST_BYTES: usize = 16 << 20;
/// The largest answers describe a whole schema.
const MAX_VALUE_BYTES: usize = 256 << 20;
/// Raw messages are frames, which state their own limit, and pieces of a copy.
const MAX_RAW_BYTES: usize = 1200 << 20;

pub struct Stream {
    pub outgoing: Outgoing,
    pub incoming: Incoming,
}

impl Stream {
    pub(super) fn new((send, receive): (SendStream, RecvStream), connection: &Connection, peer: String) -> Self {
        let (peer, packing) = (Arc::<str>::from(peer), Packing::for_round_trip(connection.stats().path.min_rtt));
        Self {
            outgoing: Outgoing { send, peer: peer.clone(), torn: false, packing },
            incoming: Incoming { receive, peer },
        }
    }
}

fn ended(peer: &str) -> Fault {
    Fault::Peer { peer: peer.into(), cause: "it ended the exchange".into() }
}

/// After a cancelled send, a stream can only fail.
pub struct Outgoing {
    send: SendStream,
    peer: Arc<str>,
    /// Whether a message was left half sent.
    torn: bool,
    /// What suits the path to the peer.
    pub packing: Packing,
}

impl Outgoing {
    pub async fn send(&mut self, value: &impl Serialize) -> Result<()> {
        self.write(VALUE, codec::encode(value).into()).await
    }

    pub async fn send_raw(&mut self, bytes: Bytes) -> Result<()> {
        self.write(RAW, bytes).await
    }

    pub(super) async fn fail(&mut self, fault: &Fault) {
        // If this cannot be sent, the peer still sees the stream end.
        let _ = self.write(FAULT, codec::encode(fault).into()).await;
    }

    /// Completes when the peer no longer listens.
    pub(super) fn abandoned(&self) -> impl Future<Output = ()> + use<> {
        let stopped = self.send.stopped();
        async { drop(stopped.await) }
    }

    async fn write(&mut self, kind: u8, payload: Bytes) -> Result<()> {
        if std::mem::replace(&mut self.torn, true) {
            return Err(ended(&self.peer));
        }
        let head = [&[kind], &(payload.len() as u32).to_be_bytes()[..]].concat();
        self.send.write_all_chunks(&mut [head.into(), payload]).await.map_err(|error| match error {
            WriteError::ConnectionLost(error) => super::lost(&self.peer, error),
            _ => ended(&self.peer),
        })?;
        self.torn = false;
        Ok(())
    }
}

/// No receive may be cancelled, unless the stream is dropped. A fault that the peer sent is returned as it is.
pub struct Incoming {
    receive: RecvStream,
    peer: Arc<str>,
}

impl Incoming {
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        codec::decode(&self.read(VALUE, MAX_VALUE_BYTES).await?)
    }

    pub async fn receive_raw(&mut self) -> Result<Bytes> {
        self.read(RAW, MAX_RAW_BYTES).await
    }

    pub(super) async fn receive_request<T: DeserializeOwned>(&mut self) -> Result<T> {
        codec::decode(&self.read(VALUE, MAX_REQUEST_BYTES).await?)
    }

    async fn read(&mut self, expected: u8, limit: usize) -> Result<Bytes> {
        let failed = |error: ReadError| match error {
            ReadError::ConnectionLost(error) => super::lost(&self.peer, error),
            _ => ended(&self.peer),
        };
        let mut head = [0; 5];
        self.receive.read_exact(&mut head).await.map_err(|error| match error {
            ReadExactError::ReadError(error) => failed(error),
            ReadExactError::FinishedEarly(_) => ended(&self.peer),
        })?;
        let [kind, length @ ..] = head;
        let length = u32::from_be_bytes(length) as usize;
        if length > limit || (kind != expected && kind != FAULT) {
            return Err(Malformed("a message is too long, or of the wrong kind").into());
        }
        // Memory follows what arrives, not what is claimed.
        let mut payload = BytesMut::with_capacity(length.min(1 << 20));
        while payload.len() < length {
            let chunk = self.receive.read_chunk(length - payload.len(), true).await.map_err(failed)?;
            payload.extend_from_slice(&chunk.ok_or_else(|| ended(&self.peer))?.bytes);
        }
        if kind == FAULT { Err(codec::decode(&payload)?) } else { Ok(payload.freeze()) }
    }
}
