//! `[[link.NAME.table]]`: how some of a link's tables are shaped on their way.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Label, Pattern};
use crate::pg::quote;

const MAX_NAME_BYTES: usize = 63;
const MAX_FILTER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Mirror,
    /// Other sources feed the table too.
    Merge,
    /// A row for each change.
    History,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a constant is a string, a number or a boolean: put any other value in quotes")]
pub enum Constant {
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text(String),
}

impl Constant {
    pub fn text(&self) -> String {
        match self {
            Constant::Boolean(value) => value.to_string(),
            Constant::Integer(value) => value.to_string(),
            Constant::Float(value) => value.to_string(),
            Constant::Text(value) => value.clone(),
        }
    }

    /// The type of its column in a table that is created.
    pub fn declared(&self) -> &'static str {
        match self {
            Constant::Boolean(_) => "boolean",
            Constant::Integer(_) => "bigint",
            Constant::Float(_) => "numeric",
            Constant::Text(_) => "text",
        }
    }
}

/// A condition in SQL. It is sure to stay within the brackets that it is put in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Condition(String);

impl Condition {
    pub fn sql(&self) -> String {
        format!("({})", self.0)
    }

    pub fn names_a_moving_time(&self) -> bool {
        let text = self.0.to_lowercase();
        ["now", "today", "tomorrow", "yesterday"].iter().any(|word| text.contains(&format!("'{word}'")))
    }

    /// The names in it that could be those of columns.
    pub fn names(&self) -> BTreeSet<String> {
        names_in(&self.0).unwrap_or_default()
    }
}

impl TryFrom<String> for Condition {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match names_in(&text) {
            _ if text.len() > MAX_FILTER_BYTES => Err("`where` is over 64 KiB long".into()),
            Ok(_) if text.trim().is_empty() => Err("`where` is empty: write a condition, or leave the key out".into()),
            Ok(_) => Ok(Self(text)),
            Err(what) => Err(format!("`where` must be one SQL condition, and has {what}")),
        }
    }
}

fn names_in(mut text: &str) -> Result<BTreeSet<String>, &'static str> {
    let (mut names, mut depth) = (BTreeSet::new(), 0u32);
    let in_word = |c: char| c.is_ascii_alphanumeric() || c == '_' || !c.is_ascii();
    while let Some(first) = text.chars().next() {
        let mut length = 1;
        match first {
            '\'' | '"' => {
                loop {
                    length += text[length..].find(first).ok_or("a quote that is not closed")? + 1;
                    if text[..length - 1].ends_with('\\') && first == '\'' {
                        return Err("a backslash before a quote: write chr(92), or double the quote");
                    } else if !text[length..].starts_with(first) {
                        break;
                    }
                    length += 1;
                }
                names.extend((first == '"').then(|| text[1..length - 1].replace("\"\"", "\"")));
            }
            '(' => depth += 1,
            ')' => depth = depth.checked_sub(1).ok_or("a bracket that is not opened")?,
            ';' | '$' | '\0' => return Err("a semicolon, a dollar sign or a zero byte"),
            _ if text.starts_with("--") || text.starts_with("/*") => return Err("a comment"),
            _ if in_word(first) => {
                length = text.find(|c| !in_word(c)).unwrap_or(text.len());
                names.extend(
                    (!text[length..].trim_start().starts_with('(')).then(|| text[..length].to_ascii_lowercase()),
                );
            }
            _ => {}
        }
        text = &text[length..];
    }
    if depth == 0 { Ok(names) } else { Err("a bracket that is not closed") }
}

/// Columns are named exactly, as the source has them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub from: Pattern,
    pub to: Option<Pattern>,
    #[serde(default)]
    pub mode: Mode,
    pub key: Option<Vec<String>>,
    pub columns: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rename: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub constants: BTreeMap<String, Constant>,
    #[serde(rename = "where")]
    pub filter: Option<Condition>,
    pub routine: Option<Label>,
}

/// Why a name cannot be a column's or a table's, if it cannot.
pub fn unfit_name(name: &str) -> Option<String> {
    let unfit = name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0');
    unfit.then(|| format!("{} is no name: one has 1 to {MAX_NAME_BYTES} bytes", quote::shown(name)))
}

impl Rule {
    /// What is wrong whatever the tables are, with the key that it is under.
    pub(super) fn check(&self) -> Result<(), (&'static str, String)> {
        for (key, names) in [("key", &self.key), ("columns", &self.columns)] {
            let mut seen = BTreeSet::new();
            if names.as_ref().is_some_and(Vec::is_empty) {
                return Err((key, format!("`{key}` is empty: name some columns, or leave it out")));
            } else if let Some(twice) = names.iter().flatten().find(|name| !seen.insert(*name)) {
                return Err((key, format!("`{key}` names {} twice", quote::shown(twice))));
            }
        }
        let new_names = self
            .rename
            .values()
            .map(|name| ("rename", name))
            .chain(self.constants.keys().map(|name| ("constants", name)));
        new_names.filter_map(|(key, name)| Some((key, unfit_name(name)?))).next().map_or(Ok(()), Err)?;
        if self
            .constants
            .values()
            .any(|value| matches!(value, Constant::Float(number) if !number.is_finite()) || value.text().contains('\0'))
        {
            Err(("constants", "a constant is finite, and holds no zero byte".into()))
        } else if self.to.as_ref().is_some_and(|to| !to.can_be_filled()) {
            Err(("to", "in `to`, the only wildcard is *, which stands for the source's schema or table name".into()))
        } else if self.mode == Mode::History && self.key.is_some() {
            Err(("key", "a history table has no key: leave `key` out".into()))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_names_its_columns_and_cannot_leave_its_brackets() {
        let condition = Condition::try_from(r#"lower (Kind) <> 'it''s; (secret' AND "A ""b" > 1"#.to_string()).unwrap();
        assert_eq!(Vec::from_iter(condition.names()), ["1", "A \"b", "and", "kind"]);
        for wrong in ["a) OR (b", "a; DROP TABLE t", "a -- b", "a /* b */", "$$a$$", r"E'\'' ) OR ('", "'a", "(a", " "]
        {
            assert!(Condition::try_from(wrong.to_string()).is_err(), "{wrong}");
        }
    }
}
