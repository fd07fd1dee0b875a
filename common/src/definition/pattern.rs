//! Patterns for table names.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::change::Name;

/// `schema.table`, read as SQL reads names: folded to lower case unless in double quotes. Outside quotes, `*` and
/// `?` are wildcards. A table's name alone means one in `public`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    written: String,
    schema: Part,
    table: Part,
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Exact(String),
    Wild(WildMatch),
}

impl Part {
    fn matches(&self, name: &str) -> bool {
        match self {
            Part::Exact(exact) => exact == name,
            Part::Wild(pattern) => pattern.matches(name),
        }
    }

    fn fill(&self, name: &str) -> String {
        match self {
            Part::Exact(exact) => exact.clone(),
            Part::Wild(pattern) => pattern.pattern().replace('*', name),
        }
    }

    fn like(&self) -> String {
        let escaped = |text: &str| text.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_");
        match self {
            Part::Exact(exact) => escaped(exact),
            Part::Wild(pattern) => escaped(&pattern.pattern()).replace('*', "%").replace('?', "_"),
        }
    }

    /// Reads one part, and returns what follows it.
    fn read(text: &str) -> Option<(Part, &str)> {
        let Some(mut rest) = text.strip_prefix('"') else {
            let (word, rest) = text.split_at(text.find(['.', '"', ' ', ',']).unwrap_or(text.len()));
            let word = word.to_ascii_lowercase();
            let part = if word.contains(['*', '?']) { Part::Wild(WildMatch::new(&word)) } else { Part::Exact(word) };
            return (rest.len() < text.len()).then_some((part, rest));
        };
        let mut name = String::new();
        loop {
            let (piece, after) = rest.split_once('"')?;
            name += piece;
            let Some(more) = after.strip_prefix('"') else { return Some((Part::Exact(name), after)) };
            name.push('"');
            rest = more;
        }
    }
}

impl Pattern {
    pub fn matches(&self, name: &Name) -> bool {
        self.matches_schema(&name.schema) && self.table.matches(&name.name)
    }

    /// The patterns of SQL's LIKE that match the same schemas, and the same tables.
    pub fn like(&self) -> [String; 2] {
        [self.schema.like(), self.table.like()]
    }

    pub fn is_exact(&self) -> bool {
        matches!((&self.schema, &self.table), (Part::Exact(_), Part::Exact(_)))
    }

    /// The name that it stands for, with each `*` replaced by that part of `name`.
    pub fn fill(&self, name: &Name) -> Name {
        Name { schema: self.schema.fill(&name.schema), name: self.table.fill(&name.name) }
    }

    pub(super) fn can_be_filled(&self) -> bool {
        ![&self.schema, &self.table]
            .iter()
            .any(|part| matches!(part, Part::Wild(pattern) if pattern.pattern_chars().contains(&'?')))
    }

    pub fn matches_schema(&self, schema: &str) -> bool {
        self.schema.matches(schema)
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let parts = Part::read(written.trim()).and_then(|(first, rest)| match rest.strip_prefix('.') {
            None if rest.is_empty() => Some((Part::Exact("public".into()), first)),
            None => None,
            Some(rest) => Part::read(rest).filter(|(_, rest)| rest.is_empty()).map(|(second, _)| (first, second)),
        });
        let (schema, table) = parts.ok_or("write a table as schema.table, with \"quotes\" where SQL needs them")?;
        Ok(Self { written, schema, table })
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> String {
        pattern.written
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        crate::pg::quote::one_line(&self.written).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, schema: &str, table: &str) -> bool {
        Pattern::try_from(pattern.to_string()).unwrap().matches(&Name::new(schema, table))
    }

    #[test]
    fn names_are_read_as_sql_reads_them() {
        assert!(matches("Sales.Order?", "sales", "orders"));
        assert!(matches("orders", "public", "orders") && !matches("orders", "sales", "orders"));
        assert!(matches(r#""a.b"."Say ""*""""#, "a.b", r#"Say "*""#));
        assert!(matches("*.*", "A", "B") && !matches(r#"public."*""#, "public", "t"));
        for wrong in ["", "a.", ".b", "a.b.c", "a, b", "\"a"] {
            assert!(Pattern::try_from(wrong.to_string()).is_err(), "{wrong}");
        }
    }
}
