//! The settings of QUIC and its TLS.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{EndpointConfig, MtuDiscoveryConfig, TransportConfig};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;

use crate::identity::Credentials;
use crate::{Fault, Result};

/// The wire protocol's version, which the handshake settles.
pub const PROTOCOL: &[u8] = b"syncline/1";
/// One stream can carry 120 MB/s over a path with 100 ms of round trip.
const STREAM_WINDOW_BYTES: u32 = 12 << 20;
const SEND_WINDOW_BYTES: u64 = 32 << 20;
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
/// Discovery finds what the path takes. Ten packets go out in one system call, and together must stay under 64 KiB.
const MAX_PACKET_BYTES: u16 = 6000;
const IDLE_TIMEOUT: Duration = Duration::from_secs(6);

pub fn socket(address: SocketAddr) -> std::io::Result<UdpSocket> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Linux caps these at its own limit, and other systems refuse; either way the socket works.
    let _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
    let _ = socket.set_send_buffer_size(SOCKET_BUFFER_BYTES);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// The reset key comes from the member's own, so that after a restart it can tell peers that their connections are
/// gone, and they need not wait for a timeout.
pub fn endpoint(credentials: &Credentials) -> EndpointConfig {
    let own = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &credentials.key.0);
    let reset_key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, ring::hmac::sign(&own, b"stateless reset").as_ref());
    let mut config = EndpointConfig::new(Arc::new(reset_key));
    config.cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)));
    config.max_udp_payload_size(MAX_PACKET_BYTES).expect("the size is within QUIC's bounds");
    config
}

fn transport() -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_PACKET_BYTES);
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(4096u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .send_window(SEND_WINDOW_BYTES)
        .mtu_discovery_config(Some(discovery))
        // A first packet that finds the node still starting is sent again soon.
        .initial_rtt(Duration::from_millis(10))
        .keep_alive_interval(Some(Duration::from_secs(1)))
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok());
    Arc::new(config)
}

pub fn tls(credentials: &Credentials, protocol: &[u8]) -> Result<(quinn::ClientConfig, quinn::ServerConfig)> {
    let build = || -> Result<_, Box<dyn std::error::Error>> {
        let provider = crate::identity::cryptography();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from(credentials.authority.0.clone()))?;
        let roots = Arc::new(roots);
        let chain = vec![CertificateDer::from(credentials.certificate.0.clone())];
        let key = PrivateKeyDer::Pkcs8(credentials.key.0.clone().into());

        let mut client = rustls::ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.clone(), key.clone_key())?;
        client.alpn_protocols = vec![protocol.into()];
        // A resumed session would skip the check of a certificate's dates.
        client.resumption = rustls::client::Resumption::disabled();
        let mut client = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(client)?));
        client.transport_config(transport());

        let mut server = rustls::ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots, provider).build()?)
            .with_single_cert(chain, key)?;
        server.alpn_protocols = vec![protocol.into()];
        server.send_tls13_tickets = 0;
        let mut server = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server)?));
        server.transport_config(transport());
        Ok((client, server))
    };
    build().map_err(|error| Fault::Malformed(format!("the credentials: {error}")))
}
