//! Takes the place of `shm` on a system without POSIX, where foreign host memory is refused.

use crate::{Address, Error, Mapping, Result};

/// There is none.
pub(crate) enum Segment {}

impl Segment {
    pub fn create(_data: &[u8], _permissions: u32) -> Result<Self> {
        refuse("shared host memory")
    }

    pub fn handle(&self) -> &[u8] {
        match *self {}
    }
}

pub(crate) fn open(_handle: &[u8], _bytes: u64) -> Result<(Address, Mapping)> {
    refuse("shared host memory")
}

pub(crate) fn check_readable(_address: Address, _bytes: u64) -> Result<()> {
    refuse("a pointer to another library's host memory")
}

fn refuse<T>(what: &str) -> Result<T> {
    Err(Error::Invalid(format!("{what} is not supported on {}", std::env::consts::OS)))
}
