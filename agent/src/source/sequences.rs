//! Reading sequences, which the log does not carry.

use syncline_common::change::{Name, SequenceValue};
use syncline_common::pg::{Client, Sql, quote, to_json};
use syncline_common::{Fault, Result};

/// Sequences per statement, well within the server's table of locks.
const AT_ONCE: usize = 200;

/// A function reads each much faster than a query does. Before version 18, it says nothing of one that is yet to be called.
pub async fn read(client: &mut Client, major: u32, sequences: &[Name]) -> Result<Vec<SequenceValue>> {
    let mut values = Vec::new();
    for names in sequences.chunks(AT_ONCE) {
        values.extend(some(client, major, names).await.map_err(|fault| match fault.sqlstate() {
            Some("42P01" | "3F000" | "42809" | "XX000") => {
                Fault::Restart("a sequence was dropped while it was being read".into())
            }
            _ => fault,
        })?);
    }
    Ok(values)
}

async fn some(client: &mut Client, major: u32, names: &[Name]) -> Result<Vec<SequenceValue>> {
    let data = if major >= 18 {
        "pg_get_sequence_data(name::regclass)"
    } else {
        "(SELECT pg_sequence_last_value(name::regclass) AS last_value, true AS is_called)"
    };
    let sql = format!(
        "SELECT json_agg(CASE WHEN last_value IS NOT NULL THEN json_build_array(last_value, is_called) END ORDER BY place)::text
         FROM json_array_elements_text($1::json) WITH ORDINALITY AS given (name, place), LATERAL {data} AS data"
    );
    let found: Vec<Option<(i64, bool)>> =
        client.json(&sql, &[&to_json(&names.iter().map(Name::sql).collect::<Vec<_>>())]).await?;
    let query = |(name, _): (&Name, _)| format!("(SELECT json_build_array(last_value, is_called) FROM {})", name.sql());
    let queries = quote::join(names.iter().zip(&found).filter(|(_, value)| value.is_none()).map(query), ",");
    let rest: Vec<(i64, bool)> = if queries.is_empty() {
        Vec::new()
    } else {
        client.json(&format!("SELECT to_json(ARRAY[{queries}])::text"), &[]).await?
    };
    let mut rest = rest.into_iter();
    let value = |(name, value): (&Name, Option<_>)| {
        let (last_value, is_called) = value.or_else(|| rest.next())?;
        Some(SequenceValue { name: name.clone(), last_value, is_called })
    };
    Ok(names.iter().zip(found).filter_map(value).collect())
}
