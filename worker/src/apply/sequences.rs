//! Setting the target's sequences.

use serde_json::json;
use syncline_common::change::SequenceValue;

/// Takes `argument`, under the pinned `search_path`. A sequence never moves back, so values may be replayed.
pub const SET: &str = "
    SELECT count(setval(seqrelid, value, called))::text
    FROM json_to_recordset($1::json) AS given (name text, value int8, called bool)
    JOIN pg_sequence ON seqrelid = to_regclass(name)
    WHERE seqcycle OR coalesce((value::numeric - pg_sequence_last_value(seqrelid)) * seqincrement > 0, true)";

pub fn argument(values: &[SequenceValue]) -> String {
    let entry =
        |value: &SequenceValue| json!({"name": value.name.sql(), "value": value.last_value, "called": value.is_called});
    serde_json::Value::from_iter(values.iter().map(entry)).to_string()
}
