//! Places in the source's log.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A place in the source's log. It covers every transaction whose commit record starts before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(pub u64);

impl Position {
    /// Bytes of log from `earlier` to here, or 0 if it is not earlier.
    pub fn bytes_since(self, earlier: Position) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// A position that survives the loss of power where it is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Durable(Position);

impl Durable {
    /// For the code that has just synced `position`, and no other.
    pub fn after_sync(position: Position) -> Self {
        Self(position)
    }

    pub fn up_to(self, limit: Position) -> Self {
        Self(self.0.min(limit))
    }

    pub fn position(self) -> Position {
        self.0
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let half = |digits: &str| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Position(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| format!("{text:?} is not a log position such as 0/1A2B3C8"))
    }
}

impl Serialize for Position {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { serializer.serialize_u64(self.0) }
    }
}

impl<'de> Deserialize<'de> for Position {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
        } else {
            u64::deserialize(deserializer).map(Position)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_prints_as_postgresql_does() {
        assert_eq!("16/B374D848".parse(), Ok(Position(0x16_B374_D848)));
        assert_eq!(Position(0x16_0000_0008).to_string(), "16/8");
        assert!("16".parse::<Position>().is_err());
        assert!("100000000/0".parse::<Position>().is_err());
    }
}
