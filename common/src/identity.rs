//! Who is who: one authority per cluster, and certificates that name a member and its role.
//!
//! A join token is itself a short-lived certificate with its key. So even a joiner speaks mutual TLS, and trusts
//! only the authority in its token. The token's id becomes the member's, which is what makes it single-use.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rcgen::{CertificateParams, DistinguishedName, DnType, Issuer, KeyPair, PublicKeyData, SubjectPublicKeyInfo};
use serde::{Deserialize, Serialize};

use crate::definition::Label;
use crate::{Fault, Result, codec};

/// Every certificate is for this name. Which member answered is checked after the handshake.
pub const SERVER_NAME: &str = "syncline";
const TOKEN_PREFIX: &str = "syncline1_";
/// Certificates are valid from this long ago, for clocks that differ.
const CLOCK_SLACK: Duration = Duration::from_secs(3600);
const AUTHORITY_LIFETIME: Duration = Duration::from_secs(50 * 365 * 86400);
/// People's certificates renew only when they run a command.
const PERSON_LIFETIME: Duration = Duration::from_secs(365 * 86400);
pub const USUAL_NODE_LIFETIME: Duration = Duration::from_secs(14 * 86400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Coordinator,
    Agent,
    Worker,
    Admin,
    Viewer,
}

impl Role {
    pub const ALL: [Role; 5] = [Role::Coordinator, Role::Agent, Role::Worker, Role::Admin, Role::Viewer];

    pub fn is_node(self) -> bool {
        !matches!(self, Role::Admin | Role::Viewer)
    }

    pub fn word(self) -> &'static str {
        match self {
            Role::Coordinator => "coordinator",
            Role::Agent => "agent",
            Role::Worker => "worker",
            Role::Admin => "admin",
            Role::Viewer => "viewer",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let found = Role::ALL.into_iter().find(|role| role.word() == word);
        found.ok_or_else(|| format!("a role is one of {}", crate::pg::quote::join(Role::ALL, ", ")))
    }
}

/// Tells members apart for good: a name can be used again, and an id never is.
pub type MemberId = u64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub id: MemberId,
    pub role: Role,
    /// A token has none, and may only join.
    pub name: Option<Label>,
}

/// What a certificate says.
#[derive(Clone, Debug)]
pub struct Certified {
    pub identity: Identity,
    pub issued: SystemTime,
    pub expires: SystemTime,
}

impl Certified {
    /// Reads a certificate, without checking who signed it.
    pub fn read(certificate: &[u8]) -> Result<Self> {
        let read = || {
            let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
            let (subject, validity) = (parsed.subject(), parsed.validity());
            let id = u64::from_str_radix(subject.iter_organization().next()?.as_str().ok()?, 16).ok()?;
            let role = subject.iter_organizational_unit().next()?.as_str().ok()?.parse().ok()?;
            let name = subject.iter_common_name().next().and_then(|name| name.as_str().ok()?.parse().ok());
            let issued = SystemTime::from(validity.not_before.to_datetime()) + CLOCK_SLACK;
            Some(Self {
                identity: Identity { id, role, name },
                issued,
                expires: validity.not_after.to_datetime().into(),
            })
        };
        read().ok_or_else(|| Fault::Malformed("a certificate is not one of Syncline's".into()))
    }

    /// A third of the way through its life, which leaves the rest for outages.
    pub fn renewal_due(&self) -> SystemTime {
        self.issued + self.expires.duration_since(self.issued).unwrap_or_default() / 3
    }
}

/// A key or a certificate: base64 in JSON, and never in a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Der(pub Vec<u8>);

impl fmt::Debug for Der {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Der(..)")
    }
}

impl Serialize for Der {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(&BASE64_URL_SAFE_NO_PAD.encode(&self.0))
        } else {
            serializer.serialize_bytes(&self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Der {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            BASE64_URL_SAFE_NO_PAD.decode(String::deserialize(deserializer)?).map(Der).map_err(serde::de::Error::custom)
        } else {
            serde_bytes::deserialize(deserializer).map(Der)
        }
    }
}

/// What every TLS connection uses.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly and with no C++ toolchain")]
pub fn cryptography() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn unusable(error: rcgen::Error) -> Fault {
    Fault::Malformed(format!("a key or certificate: {error}"))
}

pub fn new_key() -> Result<Der> {
    Ok(Der(KeyPair::generate_for(&rcgen::PKCS_ED25519).map_err(unusable)?.serialize_der()))
}

fn key_pair(key: &Der) -> Result<KeyPair> {
    KeyPair::try_from(key.0.as_slice()).map_err(unusable)
}

pub fn public_key(key: &Der) -> Result<Der> {
    Ok(Der(key_pair(key)?.subject_public_key_info()))
}

fn claim(token: MemberId) -> String {
    format!("joins Syncline with token {token:x}")
}

/// Shows that a joiner holds its key. A join may be repeated, and a used token must not be enough to repeat it.
pub fn prove(key: &Der, token: MemberId) -> Result<Der> {
    rcgen::SigningKey::sign(&key_pair(key)?, claim(token).as_bytes()).map(Der).map_err(unusable)
}

pub fn check_proof(public_key: &Der, token: MemberId, proof: &Der) -> Result<()> {
    let parsed = SubjectPublicKeyInfo::from_der(&public_key.0).map_err(unusable)?;
    let key = ring::signature::UnparsedPublicKey::new(&ring::signature::ED25519, parsed.der_bytes());
    key.verify(claim(token).as_bytes(), &proof.0)
        .map_err(|_| Fault::Refused("the joiner does not hold the key that it names".into()))
}

fn parameters(names: &[(DnType, &str)], lifetime: Duration) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new([SERVER_NAME.to_string()]).map_err(unusable)?;
    parameters.distinguished_name = DistinguishedName::new();
    names.iter().for_each(|(kind, value)| parameters.distinguished_name.push(kind.clone(), *value));
    parameters.not_before = (SystemTime::now() - CLOCK_SLACK).into();
    parameters.not_after = (SystemTime::now() + lifetime.min(AUTHORITY_LIFETIME)).into();
    parameters.serial_number = Some(rand::random::<u64>().into());
    Ok(parameters)
}

/// The cluster's certificate authority. Every coordinator holds it, outside Raft.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Authority {
    certificate: Der,
    key: Der,
    node_lifetime: Duration,
}

impl Authority {
    pub fn new(node_lifetime: Duration) -> Result<Self> {
        let (key, name) = (new_key()?, format!("syncline {:08x}", rand::random::<u32>()));
        let mut parameters = parameters(&[(DnType::CommonName, &name)], AUTHORITY_LIFETIME)?;
        parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
        let certificate = Der(parameters.self_signed(&key_pair(&key)?).map_err(unusable)?.der().to_vec());
        Ok(Self { certificate, key, node_lifetime })
    }

    /// A certificate for `public_key`, by default for as long as suits the role.
    pub fn issue(&self, identity: &Identity, public_key: &Der, lifetime: Option<Duration>) -> Result<Der> {
        let id = format!("{:x}", identity.id);
        let mut names = vec![(DnType::OrganizationName, &*id), (DnType::OrganizationalUnitName, identity.role.word())];
        names.extend(identity.name.iter().map(|name| (DnType::CommonName, &**name)));
        let usual = if identity.role.is_node() { self.node_lifetime } else { PERSON_LIFETIME };
        let issuer = Issuer::from_ca_cert_der(&self.certificate.0.as_slice().into(), key_pair(&self.key)?);
        let subject = SubjectPublicKeyInfo::from_der(&public_key.0).map_err(unusable)?;
        let signed = parameters(&names, lifetime.unwrap_or(usual))?.signed_by(&subject, &issuer.map_err(unusable)?);
        Ok(Der(signed.map_err(unusable)?.der().to_vec()))
    }

    /// Credentials with a new key.
    pub fn credentials(
        &self,
        identity: &Identity,
        lifetime: Option<Duration>,
        coordinators: Vec<String>,
    ) -> Result<Credentials> {
        let key = new_key()?;
        let certificate = self.issue(identity, &public_key(&key)?, lifetime)?;
        Ok(Credentials { authority: self.certificate.clone(), certificate, key, coordinators })
    }
}

/// All that it takes to speak to a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credentials {
    pub authority: Der,
    pub certificate: Der,
    pub key: Der,
    pub coordinators: Vec<String>,
}

impl Credentials {
    pub fn certified(&self) -> Result<Certified> {
        Certified::read(&self.certificate.0)
    }

    pub fn to_token(&self) -> String {
        let mut bytes = codec::encode(self);
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }

    /// Line breaks that a terminal or an editor added do no harm.
    pub fn from_token(token: &str) -> Result<Self> {
        let read = || {
            let token: String = token.chars().filter(|c| c.is_ascii_graphic()).collect();
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix(TOKEN_PREFIX)?).ok()?;
            let (content, checksum) = bytes.split_last_chunk()?;
            codec::decode(content).ok().filter(|_| crc32fast::hash(content).to_be_bytes() == *checksum)
        };
        read().ok_or_else(|| Fault::Usage("that is not a whole token: copy all that `syncline token` prints".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_carries_its_role_and_survives_line_breaks() {
        let identity = Identity { id: u64::MAX, role: Role::Worker, name: None };
        let authority = Authority::new(USUAL_NODE_LIFETIME).unwrap();
        let token = authority.credentials(&identity, None, vec!["a:1".into()]).unwrap().to_token();
        let read = Credentials::from_token(&format!("\u{feff}{}\r\n{}\n", &token[..70], &token[70..])).unwrap();
        assert_eq!((read.certified().unwrap().identity, read.coordinators), (identity, vec!["a:1".into()]));
        assert!(Credentials::from_token(&token[..token.len() - 4]).is_err());
    }
}
