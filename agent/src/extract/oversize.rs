//! The limit on one change. No I/O.

use bytesize::ByteSize;
use syncline_common::change::{Change, Form, SentColumn, Shape, Value};
use syncline_common::pg::quote;
use syncline_common::{Fault, Result, codec};

/// A row may have this much beside a value that is as large as the limit.
const SLACK_BYTES: u64 = 64 << 10;
const SHOWN_COLUMNS: usize = 4;
const SHOWN_BYTES: usize = 64;
const BYTEA: u32 = 17;

/// Refuses a change whose old or new row holds more than `limit`.
#[cold]
pub fn judge(shape: &[u8], change: Change<'_>, limit: ByteSize) -> Result<()> {
    let (shape, mut values): (Shape, _) = (codec::decode(shape)?, Vec::new());
    let rows = match change {
        Change::Insert { new: row } | Change::Delete { old: row } => [Some(row), None],
        Change::Update { old, new } => [Some(new), old],
    };
    for row in rows.into_iter().flatten() {
        row.split(shape.columns.len(), &mut values)?;
        let held = || {
            shape.columns.iter().zip(&values).filter_map(|(column, value): (_, &Value)| Some((column, value.bytes()?)))
        };
        let in_hex = |column: &SentColumn| (column.form, column.type_id) == (Form::Text, BYTEA);
        let bytes: u64 = held().map(|(column, value)| value.len() as u64 >> u32::from(in_hex(column))).sum();
        if bytes > limit.0.saturating_add(SLACK_BYTES) {
            let key =
                held().filter(|(column, value)| column.identifies && value.len() <= SHOWN_BYTES).take(SHOWN_COLUMNS);
            let (names, texts): (Vec<_>, Vec<_>) =
                key.map(|(column, value)| (quote::shown(&column.name), shown(column.form, value))).unzip();
            let key = format!("({})=({})", names.join(", "), texts.join(", "));
            return Err(Fault::TooLarge {
                table: shape.name.to_string(),
                key,
                size: ByteSize(bytes).to_string(),
                limit: limit.to_string(),
            });
        }
    }
    Ok(())
}

/// Integers and text are spelt out. Any other binary value is given in hexadecimal, which is how a uuid is read too.
fn shown(form: Form, value: &[u8]) -> String {
    match (form, value) {
        (Form::Binary(20 | 21 | 23), [first, rest @ ..]) => {
            rest.iter().fold(i64::from(*first as i8), |number, byte| number << 8 | i64::from(*byte)).to_string()
        }
        (Form::Text | Form::Binary(25 | 1042 | 1043), _) => quote::one_line(&String::from_utf8_lossy(value)),
        _ => value.iter().map(|byte| format!("{byte:02x}")).collect(),
    }
}
