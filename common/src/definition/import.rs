//! When and how a link's changes are imported.

use std::collections::BTreeMap;
use std::num::{NonZeroU8, NonZeroU64};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Label, Pattern};

/// Each import group has a connection of its own.
pub const MAX_IMPORT_GROUPS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// Whole transactions, in the source's order.
    #[default]
    Transaction,
    /// Import groups, side by side.
    Table,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    #[default]
    Now,
    Paused,
}

/// What an event code means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Pause,
    Resume,
    ResumeTransaction,
    ResumeTable,
    SwitchTransaction,
    SwitchTable,
    ResetCounters,
    /// Asks the link's synchronous group for a sync point.
    Sync,
}

/// An event's code. It is written as text, since that is what TOML's keys are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Code(pub NonZeroU8);

impl std::str::FromStr for Code {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Code).map_err(|_| "an event code is a number from 1 to 255".into())
    }
}

impl TryFrom<String> for Code {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Code> for String {
    fn from(code: Code) -> String {
        code.0.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SqlState(pub String);

impl SqlState {
    pub const DUPLICATE_KEY: &str = "23505";
    /// SQL's "no data", which here stands for an update or a delete that finds no row.
    pub const MISSING_ROW: &str = "02000";
}

impl TryFrom<String> for SqlState {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let sound = text.len() == 5 && text.chars().all(|c| c.is_ascii_alphanumeric());
        if sound {
            Ok(Self(text.to_ascii_uppercase()))
        } else {
            Err("a SQLSTATE has five characters, as in 23505".into())
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnConflict {
    #[default]
    Stop,
    SourceWins,
    TargetWins,
}

/// What follows when the source has lost the link's slot, or moved it past changes that the link still needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnGap {
    #[default]
    Stop,
    Skip,
}

/// Tables that method `table` imports apart from the rest: together, or with their rows split by key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImportGroup {
    pub name: Label,
    pub tables: Vec<Pattern>,
    /// The number of parts.
    pub hash: Option<NonZeroU8>,
    /// The values of the key's first column at which a new part starts.
    pub ranges: Option<Vec<i64>>,
}

impl ImportGroup {
    pub fn parts(&self) -> usize {
        self.ranges.as_ref().map(|bounds| bounds.len() + 1).or(self.hash.map(|parts| parts.get().into())).unwrap_or(1)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Import {
    pub method: Method,
    pub start: Start,
    #[serde(with = "humantime_serde")]
    pub start_after: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub delay: Option<Duration>,
    pub on_conflict: OnConflict,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skip_sqlstates: Vec<SqlState>,
    pub on_gap: OnGap,
    /// The event to raise in place of a TRUNCATE that might remove other sources' rows. With none, import stops.
    pub on_unsafe_truncate: Option<NonZeroU8>,
    /// How many import groups share the tables that no `group` names.
    pub connections: Option<NonZeroU8>,
    /// Caps on one target transaction.
    pub max_transactions: Option<NonZeroU64>,
    pub max_transactions_by_table: Option<NonZeroU64>,
    pub max_changes: Option<NonZeroU64>,
    #[serde(with = "humantime_serde")]
    pub max_commit_wait: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub disconnect_after: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub send_interval: Option<Duration>,
    /// How long a routine may take over one batch.
    #[serde(with = "humantime_serde")]
    pub routine_timeout: Option<Duration>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub on_event: BTreeMap<Code, Action>,
    #[serde(rename = "group", skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<ImportGroup>,
    /// An operand that changes nothing here, but that a member of a synchronous group may not have.
    #[serde(skip)]
    pub unfit_operand: Option<String>,
}

impl Import {
    /// The method that a code restarts import by, if it is a restart event. None inside means the present one.
    pub fn restarts(&self, code: Code) -> Option<Option<Method>> {
        match self.on_event.get(&code)? {
            Action::Resume => Some(None),
            Action::ResumeTransaction => Some(Some(Method::Transaction)),
            Action::ResumeTable => Some(Some(Method::Table)),
            _ => None,
        }
    }

    pub fn has_restart_events(&self) -> bool {
        self.on_event.keys().any(|code| self.restarts(*code).is_some())
    }

    /// What is wrong across keys.
    pub(super) fn check(&self) -> Result<(), String> {
        const LONGEST: Duration = Duration::from_secs(366 * 86400);
        let times = [
            self.start_after,
            self.delay,
            self.max_commit_wait,
            self.disconnect_after,
            self.send_interval,
            self.routine_timeout,
        ];
        if times.iter().flatten().any(|time| *time > LONGEST) {
            return Err("has a time of over a year".into());
        } else if self.start_after.is_some() && self.start != Start::Paused {
            return Err("has start_after, which needs start = \"paused\"".into());
        }
        for group in &self.groups {
            if group.hash.is_some() && group.ranges.is_some() {
                return Err(format!("splits import group {} both by hash and by ranges: choose one", group.name));
            } else if group.ranges.as_ref().is_some_and(|bounds| !bounds.is_sorted_by(|a, b| a < b)) {
                return Err(format!("must list the ranges of import group {} in rising order", group.name));
            }
        }
        let count = self.groups.iter().map(ImportGroup::parts).sum::<usize>()
            + self.connections.map_or(0, |count| count.get().into());
        if count > MAX_IMPORT_GROUPS { Err(format!("has more than {MAX_IMPORT_GROUPS} import groups")) } else { Ok(()) }
    }
}
