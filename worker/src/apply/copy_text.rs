//! Rows in the text format of COPY.

use std::borrow::Cow;

#[inline]
pub fn put_row<'a>(out: &mut Vec<u8>, values: impl Iterator<Item = Option<&'a [u8]>>) {
    for (number, value) in values.enumerate() {
        out.extend((number > 0).then_some(b'\t'));
        let Some(mut text) = value else {
            out.extend_from_slice(b"\\N");
            continue;
        };
        while let Some(special) = text.iter().position(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r')) {
            out.extend_from_slice(&text[..special]);
            out.extend_from_slice(match text[special] {
                b'\t' => b"\\t",
                b'\n' => b"\\n",
                b'\r' => b"\\r",
                _ => b"\\\\",
            });
            text = &text[special + 1..];
        }
        out.extend_from_slice(text);
    }
    out.push(b'\n');
}

/// The values of a line that COPY has written.
pub fn values(line: &str) -> impl Iterator<Item = Option<Cow<'_, str>>> {
    line.split('\t').map(|field| match field {
        "\\N" => None,
        _ if !field.contains('\\') => Some(field.into()),
        _ => {
            let mut characters = field.chars();
            let next = || match characters.next()? {
                '\\' => characters
                    .next()
                    .map(|letter| "bfnrtv".find(letter).map_or(letter, |at| b"\x08\x0c\n\r\t\x0b"[at].into())),
                plain => Some(plain),
            };
            Some(std::iter::from_fn(next).collect())
        }
    })
}
