//! Synchronous groups: links whose targets move together.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use regex_lite::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::import::{Method, Start};
use super::{Ddl, Definitions, Label, Link, nearest};
use crate::pg::quote;

const MAX_MEMBERS: usize = 256;
const MAX_PATTERN_BYTES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub links: Vec<Label>,
    #[serde(default)]
    pub sync_interval: Interval,
    pub global_id: Option<GlobalId>,
}

/// None means that there are sync points only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Interval(pub Option<Duration>);

impl Default for Interval {
    fn default() -> Self {
        Self(Some(Duration::from_secs(1)))
    }
}

impl TryFrom<String> for Interval {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let sound = Duration::from_millis(10)..=Duration::from_secs(366 * 86400);
        match humantime::parse_duration(&text) {
            Ok(interval) if sound.contains(&interval) => Ok(Self(Some(interval))),
            _ if text.eq_ignore_ascii_case("off") => Ok(Self(None)),
            _ => Err("a sync interval is \"off\", or a time from 10ms to a year, such as \"1s\"".into()),
        }
    }
}

impl From<Interval> for String {
    fn from(interval: Interval) -> String {
        interval.0.map_or("off".into(), |interval| humantime::format_duration(interval).to_string())
    }
}

/// Captures the part of a prepared transaction's id that all branches of its global transaction share.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GlobalId(Regex);

impl GlobalId {
    /// JDBC writes an XA id as its format's number, its global part and its branch's part, the last two in base64.
    pub fn usual() -> &'static Self {
        const BASE64: &str = "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?";
        static XA: LazyLock<GlobalId> =
            LazyLock::new(|| format!(r"^(-?\d+_{BASE64})_{BASE64}$").try_into().expect("the pattern is valid"));
        &XA
    }

    /// An id that the pattern does not match is shared as a whole.
    pub fn shared<'a>(&self, id: &'a str) -> &'a str {
        self.0.captures(id).and_then(|found| found.get(1)).map_or(id, |part| part.as_str())
    }
}

impl PartialEq for GlobalId {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl TryFrom<String> for GlobalId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() > MAX_PATTERN_BYTES {
            return Err(format!("global_id is over {MAX_PATTERN_BYTES} bytes long"));
        }
        match RegexBuilder::new(&text).size_limit(1 << 20).build() {
            Ok(pattern) if pattern.captures_len() == 2 => Ok(Self(pattern)),
            Ok(_) => Err("global_id needs one pair of capturing brackets, around the part that branches share".into()),
            Err(error) => Err(format!("global_id is no regular expression: {}", quote::one_line(&error.to_string()))),
        }
    }
}

impl From<GlobalId> for String {
    fn from(pattern: GlobalId) -> String {
        pattern.0.as_str().into()
    }
}

/// The setting that a member may not have, if it has one.
fn unfit(Link { import, ddl, .. }: &Link) -> Option<&str> {
    let settings = [
        (*ddl == Ddl::Pause, "ddl = \"pause\""),
        (import.on_unsafe_truncate.is_some(), "on_unsafe_truncate (prg_eventno)"),
        (import.method == Method::Table, "method \"table\" (startmode=tbl)"),
        (import.start == Start::Paused, "start = \"paused\" (startmode=spd)"),
        (import.delay.is_some_and(|delay| !delay.is_zero()), "a delay"),
    ];
    settings.into_iter().find(|(given, _)| *given).map(|(_, setting)| setting).or(import.unfit_operand.as_deref())
}

impl Definitions {
    /// What is wrong with the groups, taken together with their links.
    pub fn check_groups(&self) -> Result<(), String> {
        let mut joined = BTreeMap::new();
        for (name, group) in &self.groups {
            if !(1..=MAX_MEMBERS).contains(&group.links.len()) {
                return Err(format!("group {name} must list from 1 to {MAX_MEMBERS} links"));
            }
            for member in &group.links {
                let Some(link) = self.links.get(member) else {
                    let meant = nearest(member, self.links.keys().map(|known| &**known));
                    let hint = meant.map_or(String::new(), |meant| format!("; did you mean `{meant}`?"));
                    return Err(format!("group {name} lists link {member}, which is not defined{hint}"));
                };
                if let Some(other) = joined.insert(member, name) {
                    return Err(format!("link {member} is listed by group {other}, and again by group {name}"));
                } else if link.source.is_files() || link.target.is_files() {
                    return Err(format!(
                        "link {member} goes by queue files, and a member of group {name} must reach both its databases"
                    ));
                } else if let Some(routine) = link.routines().first() {
                    return Err(format!(
                        "link {member} has routine {routine}, which a member of group {name} may not have (KFRB03315-E): remove it"
                    ));
                } else if let Some(setting) = unfit(link) {
                    return Err(format!(
                        "link {member} has {setting}, which a member of group {name} may not have (KFRB00847-E): remove it"
                    ));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_of_an_xa_transaction_share_its_format_and_global_part() {
        let shared = |id| GlobalId::usual().shared(id);
        assert_eq!([shared("131077_Z3RyaWQ=_AAE="), shared("131077_Z3RyaWQ=_")], ["131077_Z3RyaWQ="; 2]);
        for whole in ["7_order_17", "transfer-12", "0b1e5c1e-0d5e-4a53-9d52-6f7b2f1f0a11", ""] {
            assert_eq!(shared(whole), whole);
        }
    }

    #[test]
    fn a_pattern_must_say_which_part_is_shared() {
        let pattern = |text: &str| GlobalId::try_from(text.to_string());
        assert_eq!(["a-b-1", "a-b"].map(|id| pattern(r"^(.*)-\d+$").unwrap().shared(id)), ["a-b"; 2]);
        assert!(["^a.*", "(a)(b)", "(a", "(a{9999}){9999}"].iter().all(|wrong| pattern(wrong).is_err()));
    }
}
