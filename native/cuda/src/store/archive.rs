//! The format of every cache file.
//!
//! ```text
//! file   = "REXLA\0" version:u16 record*
//! record = key:32 length:u64 checksum:32 value:length
//! ```
//!
//! Numbers are little-endian. The checksum is a SHA-256 over the key and the value, so a value
//! cannot turn up under another key.

use super::{Key, Value};

const MAGIC: &[u8] = b"REXLA\0";
const VERSION: [u8; 2] = 1u16.to_le_bytes();

/// No more of a file is read. Guessed.
pub const MAX_BYTES: usize = 256 << 20;

pub const HEAD_BYTES: usize = MAGIC.len() + VERSION.len();

/// What a record takes besides its value.
pub const RECORD_BYTES: usize = 32 + 8 + 32;

pub fn encode<'a>(records: impl IntoIterator<Item = (Key, &'a [u8])>) -> Vec<u8> {
    let mut bytes = [MAGIC, &VERSION].concat();
    for (key, value) in records {
        let (length, checksum) = ((value.len() as u64).to_le_bytes(), Key::of(&[&key.0, value]));
        [&key.0[..], &length, &checksum.0, value].iter().for_each(|part| bytes.extend(*part));
    }
    bytes
}

/// The records up to the first that is damaged. Another version or format has none.
pub fn decode(bytes: &[u8]) -> impl Iterator<Item = (Key, Value)> {
    let body = bytes.strip_prefix(MAGIC).and_then(|rest| rest.strip_prefix(&VERSION));
    let mut remaining = body.unwrap_or_default();
    std::iter::from_fn(move || {
        let (key, rest) = remaining.split_first_chunk::<32>()?;
        let (length, rest) = rest.split_first_chunk::<8>()?;
        let (checksum, rest) = rest.split_first_chunk::<32>()?;
        let (value, rest) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        (Key::of(&[key, value]).0 == *checksum).then(|| {
            remaining = rest;
            (Key(*key), value.into())
        })
    })
}

/// Whether a file that starts like this is Rexla's, in any version and however short it was cut.
pub fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC) || MAGIC.starts_with(bytes)
}
