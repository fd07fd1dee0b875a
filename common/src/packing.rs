//! Compression, of frames and of the pieces of a copy.
//!
//! ```text
//! packed = size:u32 kind:u8 data     (kind: L for LZ4, Z for Zstandard)
//! ```

use std::time::Duration;

use crate::codec::{Fields, Malformed};

/// The most that LZ4 can shrink by. Holding Zstandard to it too bounds what a false size can make a reader allocate.
const MAX_RATIO: usize = 255;
/// With less than this, Zstandard's tables cost what they save.
const LEAST_DENSE_BYTES: usize = 2 << 10;
const DENSE_LEVEL: i32 = 1;
/// A peer with a longer round trip is taken to be at another site.
const NEAR: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Packing {
    #[default]
    Quick,
    /// It takes more CPU, for a path on which bytes cost more than that.
    Dense,
}

impl Packing {
    pub fn for_round_trip(round_trip: Duration) -> Self {
        if round_trip > NEAR { Self::Dense } else { Self::Quick }
    }

    pub fn pack(self, bytes: &[u8], mut out: Vec<u8>) -> Vec<u8> {
        out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
        if self == Self::Dense
            && bytes.len() >= LEAST_DENSE_BYTES
            && let Ok(dense) = zstd::bulk::compress(bytes, DENSE_LEVEL)
            && bytes.len() <= dense.len() * MAX_RATIO
        {
            return [&out, &b"Z"[..], &dense].concat();
        }
        out.push(b'L');
        let start = out.len();
        out.resize(start + lz4_flex::block::get_maximum_output_size(bytes.len()), 0);
        let length = lz4_flex::block::compress_into(bytes, &mut out[start..]).expect("the buffer fits any input");
        out.truncate(start + length);
        out
    }
}

/// How many bytes `unpack` gives.
pub fn size(packed: &[u8]) -> Result<usize, Malformed> {
    let size = Fields(packed).u32()? as usize;
    let is_possible = size <= packed.len().saturating_mul(MAX_RATIO);
    is_possible.then_some(size).ok_or(Malformed("compressed data overstates its size"))
}

pub fn unpack(packed: &[u8]) -> Result<Vec<u8>, Malformed> {
    let size = size(packed)?;
    let bytes = match &packed[4..] {
        [b'L', data @ ..] => lz4_flex::block::decompress(data, size).ok(),
        [b'Z', data @ ..] => zstd::bulk::decompress(data, size).ok(),
        _ => None,
    };
    bytes.filter(|bytes| bytes.len() == size).ok_or(Malformed("compressed data does not decompress"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_come_back_whole_however_well_they_shrink() {
        let digits: String = (0..20_000u32).map(|n| format!("{:08x}", crc32fast::hash(&n.to_be_bytes()))).collect();
        for bytes in [Vec::new(), vec![0; 1 << 20], digits.clone().into_bytes()] {
            for packing in [Packing::Quick, Packing::Dense] {
                assert_eq!(unpack(&packing.pack(&bytes, Vec::new())).unwrap(), bytes);
            }
        }
        assert!(Packing::Dense.pack(digits.as_bytes(), Vec::new()).len() < digits.len() * 6 / 10);
    }

    #[test]
    fn a_false_size_is_refused() {
        for packing in [Packing::Quick, Packing::Dense] {
            let packed = packing.pack(&[1, 2, 3].repeat(1000), Vec::new());
            for size in [2999u32, 3001, u32::MAX] {
                assert!(unpack(&[&size.to_be_bytes(), &packed[4..]].concat()).is_err(), "{size}");
            }
        }
    }
}
