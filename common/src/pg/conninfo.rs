//! libpq's two ways to write a connection: a URL, and `key=value` pairs.
//!
//! No error quotes the text, because a misplaced password could be any part of it.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

/// The keywords that Syncline honours, each with the variable that supplies its default.
pub(super) const KEYWORDS: &[(&str, &str)] = &[
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("client_encoding", ""),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("fallback_application_name", ""),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("keepalives", ""),
    ("keepalives_count", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("service", "PGSERVICE"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("tcp_user_timeout", ""),
    ("user", "PGUSER"),
];

/// libpq's other keywords. Passing over one in silence could weaken a connection.
const UNSUPPORTED: &[&str] = &[
    "gssdelegation",
    "gsslib",
    "krbsrvname",
    "load_balance_hosts",
    "replication",
    "require_auth",
    "requirepeer",
    "ssl_max_protocol_version",
    "ssl_min_protocol_version",
    "sslcertmode",
    "sslcompression",
    "sslcrl",
    "sslcrldir",
    "sslpassword",
];

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Conninfo(BTreeMap<&'static str, String>);

impl Conninfo {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let mut info = Self::default();
        match text.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
            Some((scheme, rest)) if ["postgres", "postgresql"].contains(&&*scheme.to_ascii_lowercase()) => {
                info.read_url(rest)?;
            }
            None if text.contains('=') => info.read_pairs(text)?,
            _ => return Err("write it as postgres://user@host:port/database, or as key=value pairs".into()),
        }
        let is_port = |port: &str| port.is_empty() || port.contains("${") || port.trim().parse::<u16>().is_ok();
        if !info.get("port").unwrap_or_default().split(',').all(is_port) {
            return Err("the port is not a number up to 65535 (in a URL, write a password's / as %2F)".into());
        }
        Ok(info)
    }

    fn read_url(&mut self, text: &str) -> Result<(), String> {
        let decoded = |part: &str| match percent_decode_str(part).decode_utf8() {
            Ok(text) => Ok(text.into_owned()),
            Err(_) => Err("a percent escape is not UTF-8".to_string()),
        };
        // The credentials may hold a ? or an @ of their own, and so may a query that directly follows the host.
        let authority = &text[..text.find('/').unwrap_or(text.len())];
        let query_start = authority.match_indices('?').map(|(at, _)| at).find(|at| {
            authority[at + 1..].split_once('=').is_some_and(|(key, _)| KEYWORDS.iter().any(|(name, _)| *name == key))
        });
        let mut rest = text;
        if let Some((credentials, _)) = authority[..query_start.unwrap_or(authority.len())].rsplit_once('@') {
            let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
            self.set("user", decoded(user)?)?;
            self.set("password", decoded(password)?)?;
            rest = &text[credentials.len() + 1..];
        }
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (mut hosts, mut ports) = (Vec::new(), Vec::new());
        for server in servers.split(',') {
            let (host, port) = match server.strip_prefix('[') {
                Some(bracketed) => bracketed.split_once(']').ok_or("an IPv6 address lacks its closing ]")?,
                None => server.split_at(server.find(':').unwrap_or(server.len())),
            };
            hosts.push(decoded(host)?);
            ports.push(decoded(port.trim_start_matches(':'))?);
        }
        self.set("host", hosts.join(","))?;
        self.set("port", ports.join(","))?;
        self.set("dbname", decoded(database)?)?;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').ok_or("a parameter after the ? has no =")? {
                ("ssl", "true") => self.set("sslmode", "require".into())?,
                (key, value) => self.set(&decoded(key)?, decoded(value)?)?,
            }
        }
        Ok(())
    }

    fn read_pairs(&mut self, mut text: &str) -> Result<(), String> {
        while !text.is_empty() {
            let (key, rest) = text.split_once('=').ok_or("a word has no = (put a value with spaces in 'quotes')")?;
            let quoted = rest.trim_start().starts_with('\'');
            let (mut characters, mut value) = (rest.trim_start()[usize::from(quoted)..].chars(), String::new());
            loop {
                match characters.next() {
                    Some('\\') => value.extend(characters.next()),
                    Some('\'') if quoted => break,
                    Some(space) if !quoted && space.is_whitespace() => break,
                    Some(character) => value.push(character),
                    None if quoted => return Err("a quoted value has no closing '".into()),
                    None => break,
                }
            }
            self.set(key.trim(), value)?;
            text = characters.as_str().trim_start();
        }
        Ok(())
    }

    /// Sets a keyword, or with an empty value unsets it.
    pub fn set(&mut self, key: &str, value: String) -> Result<(), String> {
        let Some((key, _)) = KEYWORDS.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)) else {
            if UNSUPPORTED.contains(&key) {
                return Err(format!("Syncline does not support {key}"));
            }
            return Err(match crate::definition::nearest(key, KEYWORDS.iter().map(|(name, _)| *name)) {
                Some(name) => format!("a keyword is unknown (is {name} meant?)"),
                None => "a keyword is unknown".into(),
            });
        };
        if value.contains('\0') {
            return Err(format!("{key} holds a zero byte"));
        } else if value.is_empty() {
            self.0.remove(key);
        } else {
            self.0.insert(key, value);
        }
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn take(&mut self, key: &str) -> Option<String> {
        self.0.remove(key)
    }

    /// Takes from `defaults` what is not set here.
    pub(super) fn complete(&mut self, defaults: Conninfo) {
        for (key, value) in defaults.0 {
            self.0.entry(key).or_insert(value);
        }
    }

    /// Replaces each `${NAME}` in the values.
    pub(super) fn expand(&mut self, variable: &impl Fn(&str) -> Option<String>) -> Result<(), String> {
        for value in self.0.values_mut() {
            let (mut expanded, mut rest) = (String::new(), value.as_str());
            while let Some(start) = rest.find("${") {
                let end = rest[start..].find('}').map_or(rest.len(), |at| start + at + 1);
                expanded += &rest[..start];
                expanded += &match variable_name(&rest[start..end]) {
                    Some(name) => variable(name).ok_or_else(|| format!("variable {name} is not set on this node"))?,
                    None => rest[start..end].into(),
                };
                rest = &rest[end..];
            }
            *value = expanded + rest;
        }
        Ok(())
    }

    /// As `key=value` pairs, with the password if there is one.
    pub fn to_pairs(&self) -> String {
        let pair = |(key, value): (&&str, &String)| {
            if value.contains(|c: char| c.is_whitespace() || c == '\'' || c == '\\') {
                format!("{key}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
            } else {
                format!("{key}={value}")
            }
        };
        super::quote::join(self.0.iter().map(pair), " ")
    }
}

/// The name in a text that is exactly `${NAME}`.
pub fn variable_name(text: &str) -> Option<&str> {
    let name = text.strip_prefix("${")?.strip_suffix('}')?;
    (!name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(text: &str) -> String {
        Conninfo::parse(text).unwrap().to_pairs()
    }

    #[test]
    fn reads_urls() {
        assert_eq!(pairs("postgresql://"), "");
        assert_eq!(pairs("postgres://me:p%40%2F@db:1/a%20b"), "dbname='a b' host=db password=p@/ port=1 user=me");
        assert_eq!(pairs("postgres://me:a@b?c@db/x"), "dbname=x host=db password=a@b?c user=me");
        assert_eq!(pairs("postgres://db?user=me@corp"), "host=db user=me@corp");
        assert_eq!(pairs("postgres://[::1]:7,b/x?ssl=true"), "dbname=x host=::1,b port=7, sslmode=require");
        assert_eq!(pairs("postgres://%2Ftmp/x"), pairs("postgres:///x?host=/tmp"));
    }

    #[test]
    fn reads_pairs_and_writes_them_back() {
        let written = r"dbname='it\'s' host=db password='a b\\' port=1";
        assert_eq!(pairs(" host = db\n port=1 dbname=it\\'s password='a b\\\\' user='' "), written);
        assert_eq!(pairs(written), written);
    }

    #[test]
    fn errors_never_show_a_password() {
        let wrong = ["postgres://me:hunter2/x@db/y", "password=my hunter2 host=x", "password='hunter2", "hunter2"];
        for text in wrong.into_iter().chain(["mysql://me:hunter2@db", "postgres://db/x?hunter2", "password=a hunter2"])
        {
            assert!(!Conninfo::parse(text).err().expect(text).contains("hunter2"));
        }
        assert!(Conninfo::parse("sslmod=require").err().unwrap().contains("sslmode"));
    }

    #[test]
    fn a_variable_is_one_value_whatever_it_holds() {
        let mut info = Conninfo::parse("postgres://me:${SECRET}@db-${N}:${N}/${oops").unwrap();
        assert_eq!(info.clone().expand(&|_| None), Err("variable N is not set on this node".into()));
        info.expand(&|name| Some(if name == "N" { "5" } else { "/@ x" }.into())).unwrap();
        assert_eq!(info.to_pairs(), "dbname=${oops host=db-5 password='/@ x' port=5 user=me");
    }
}
