//! Rows for people. Only a server can print every type, so the target is asked to.

use serde_json::value::RawValue;
use syncline_common::change::{Form, Row, Shape, Value};
use syncline_common::pg::types::TEXT;
use syncline_common::pg::{Wire, quote, to_json};
use syncline_common::{Fault, Result};

use super::script::{self, Statement};

/// Built-in types whose binary form is their text.
const TEXTUAL: [u32; 5] = [TEXT, 19, 114, 1042, 1043];

/// A row as a JSON object, without the values that were not sent. With no session, binary values are given in hex.
pub async fn row(wire: Option<&mut Wire>, shape: &Shape, row: Row<'_>, only_identity: bool) -> Result<String> {
    let mut values = Vec::new();
    row.split(shape.columns.len(), &mut values)?;
    let sent = shape
        .columns
        .iter()
        .zip(values)
        // Those with no name are only there for a filter.
        .skip_while(|(column, _)| column.name.is_empty())
        .filter(|(column, value)| *value != Value::Unchanged && (column.identifies || !only_identity));
    let (columns, values): (Vec<_>, Vec<_>) = sent.map(|(column, value)| (column, value.bytes())).unzip();
    let types: Vec<u32> =
        columns.iter().map(|column| if let Form::Binary(id) = column.form { id } else { TEXT }).collect();
    let printed: Vec<String> = match wire.filter(|_| !values.is_empty()) {
        Some(wire) => {
            let items = quote::join((1..=values.len()).map(|number| format!("pg_catalog.to_json(${number})")), ",");
            let statement = Statement { sql: format!("SELECT pg_catalog.to_json(ARRAY[{items}])"), types };
            let answer = script::ask(wire, &statement, &values).await?.unwrap_or_default();
            let items: Vec<&RawValue> =
                serde_json::from_str(&answer).map_err(|error| Fault::Malformed(error.to_string()))?;
            // Line breaks in JSON lie only between its tokens.
            items.iter().map(|item| item.get().replace(['\n', '\r'], " ")).collect()
        }
        None => types.iter().zip(values).map(|(id, value)| to_json(&value.map(|bytes| unaided(*id, bytes)))).collect(),
    };
    let members = columns.iter().zip(printed).map(|(column, value)| format!("{}:{value}", to_json(&column.name)));
    Ok(format!("{{{}}}", quote::join(members, ",")))
}

fn unaided(type_id: u32, bytes: &[u8]) -> String {
    match TEXTUAL.contains(&type_id) {
        true => String::from_utf8_lossy(bytes).into(),
        false => format!("\\x{}", quote::join(bytes.iter().map(|byte| format!("{byte:02x}")), "")),
    }
}
