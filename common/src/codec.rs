//! Reading and writing bytes: checked big-endian fields, and MessagePack for everything structured.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Fault, Result};

/// Bytes that do not have the form they should. Small, so that hot paths can return it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl From<Malformed> for Fault {
    fn from(malformed: Malformed) -> Self {
        Fault::Malformed(malformed.0.into())
    }
}

const TRUNCATED: Malformed = Malformed("a message ends in the middle of a field");

/// Takes fields from the front of a slice.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        let (taken, rest) = self.0.split_at_checked(count).ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(taken)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*taken)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    /// Bytes that follow their own 32-bit length.
    #[inline]
    pub fn counted(&mut self) -> Result<&'a [u8], Malformed> {
        let count = self.u32()?;
        self.bytes(count as usize)
    }

    /// Bytes that a zero ends.
    pub fn terminated(&mut self) -> Result<&'a [u8], Malformed> {
        let taken = self.bytes(self.0.iter().position(|byte| *byte == 0).ok_or(TRUNCATED)?)?;
        self.u8()?;
        Ok(taken)
    }

    /// Text that a zero ends.
    pub fn text(&mut self) -> Result<&'a str, Malformed> {
        std::str::from_utf8(self.terminated()?).map_err(|_| Malformed("a name is not UTF-8"))
    }
}

/// Encodes with field names, so that a later release can add fields.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("Syncline's own types always encode")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(32);
    T::deserialize(&mut decoder).map_err(|error| Fault::Malformed(error.to_string()))
}
