//! TLS to PostgreSQL by libpq's rules.
//!
//! These are wider than the web's: a server may present the trusted certificate itself, a version 1 certificate
//! (which the recipe in PostgreSQL's manual makes), or one that names its host only as the common name.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::certificate::X509Certificate;
use x509_parser::oid_registry as oids;
use x509_parser::x509::X509Version;

use super::server::{Server, SslMode, in_home};

pub(super) fn config(server: &Server) -> Result<ClientConfig, String> {
    let file =
        |key: &str, usual: &str| server.setting(key).map_or_else(|| in_home(".postgresql").join(usual), PathBuf::from);
    let provider = crate::identity::cryptography();
    let root_file = file("sslrootcert", "root.crt");
    let roots = if server.setting("sslrootcert") == Some("system") {
        Some(rustls_native_certs::load_native_certs().certs)
    } else if server.ssl_mode >= SslMode::VerifyCa || root_file.exists() {
        Some(certificates(&root_file)?)
    } else {
        None
    };
    if roots.is_some() && in_home(".postgresql/root.crl").exists() {
        return Err("~/.postgresql/root.crl exists, and Syncline cannot check revocation lists".into());
    }
    let check_name = server.ssl_mode == SslMode::VerifyFull;
    let verifier = Verifier { roots, check_name, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let (certificate_file, key_file) = (file("sslcert", "postgresql.crt"), file("sslkey", "postgresql.key"));
    let mut config = if server.setting("sslcert").is_some() || certificate_file.exists() {
        let unusable = |error: String| format!("{} is not an unencrypted private key: {error}", key_file.display());
        let key = PrivateKeyDer::from_pem_file(&key_file).map_err(|error| unusable(error.to_string()))?;
        let key = provider.key_provider.load_private_key(key).map_err(|error| unusable(error.to_string()))?;
        let certified = CertifiedKey::new(certificates(&certificate_file)?, key);
        builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certified)))
    } else {
        builder.with_no_client_auth()
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    config.enable_sni = !server.says("sslsni", "0");
    Ok(config)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if !found.is_empty() => Ok(found),
        Ok(_) => Err(format!("{} holds no PEM certificate", path.display())),
        Err(error) => Err(format!("cannot read certificates from {}: {error}", path.display())),
    }
}

fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    x509_parser::parse_x509_certificate(certificate)
        .map(|(_, parsed)| parsed)
        .map_err(|_| CertificateError::BadEncoding.into())
}

/// What SCRAM binds to: the certificate's hash, by the function of its own signature but at least SHA-256.
pub(super) fn end_point(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    use ring::digest::{SHA256, SHA384, SHA512, digest};
    let known = [
        (oids::OID_PKCS1_SHA1WITHRSA, &SHA256),
        (oids::OID_PKCS1_SHA256WITHRSA, &SHA256),
        (oids::OID_PKCS1_SHA384WITHRSA, &SHA384),
        (oids::OID_PKCS1_SHA512WITHRSA, &SHA512),
        (oids::OID_SIG_ECDSA_WITH_SHA256, &SHA256),
        (oids::OID_SIG_ECDSA_WITH_SHA384, &SHA384),
        (oids::OID_SIG_ECDSA_WITH_SHA512, &SHA512),
    ];
    let signature = parse(certificate).ok()?.signature_algorithm.algorithm;
    known.iter().find(|(oid, _)| *oid == signature).map(|(_, hash)| digest(hash, certificate).as_ref().to_vec())
}

#[derive(Debug)]
struct Verifier {
    /// With none, any certificate will do.
    roots: Option<Vec<CertificateDer<'static>>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn check_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let parsed = parse(certificate)?;
        let key = &parsed.public_key().subject_public_key.data;
        let candidates = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = candidates.flat_map(|(_, algorithms)| algorithms.iter());
        if algorithms.any(|algorithm| algorithm.verify_signature(key, message, signed.signature()).is_ok()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let parsed = parse(presented)?;
        let issued_it = |root: &CertificateDer<'_>| {
            parse(root).is_ok_and(|root| parsed.verify_signature(Some(root.public_key())).is_ok())
        };
        if roots.contains(presented) || (parsed.version() == X509Version::V1 && roots.iter().any(issued_it)) {
            if !parsed.validity().is_valid() {
                return Err(CertificateError::Expired.into());
            }
        } else {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().cloned());
            let certificate = ParsedCertificate::try_from(presented)?;
            let all = self.algorithms.all;
            rustls::client::verify_server_cert_signed_by_trust_anchor(&certificate, &store, intermediates, now, all)?;
        }
        if self.check_name && !matches!(parsed.subject_alternative_name(), Ok(None)) {
            rustls::client::verify_server_name(&ParsedCertificate::try_from(presented)?, host)?;
        } else if self.check_name {
            let common_name = parsed.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
            if !common_name.is_some_and(|pattern| names_host(pattern, &host.to_str())) {
                return Err(CertificateError::NotValidForName.into());
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn names_host(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest),
        _ => pattern.eq_ignore_ascii_case(host),
    }
}
