//! Keeping users' text as text.

/// An identifier for SQL.
pub fn name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A string constant for SQL, whatever `standard_conforming_strings` says.
pub fn literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text)
}

/// An identifier for people: quoted only where it must be, and on one line.
pub fn shown(identifier: &str) -> String {
    let plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit() || character == '_';
    if !identifier.is_empty() && identifier.chars().all(plain) {
        identifier.into()
    } else {
        one_line(&name(identifier))
    }
}

/// Text with its control characters spelled out, for a log or a terminal.
pub fn one_line(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Object ids, as a constant of type `oid[]`.
pub fn ids(ids: impl IntoIterator<Item = u32>) -> String {
    format!("{{{}}}", join(ids, ","))
}

pub fn join<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
