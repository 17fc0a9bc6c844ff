//! What can go wrong between a module and its results.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The caller's program or arguments are wrong.
    Invalid(String),
    /// The device has no room, even after idle regions were given back. `free` and
    /// `largest_free_block` count what could still be reserved, too. `requested` is 0 if it was the
    /// device's driver that needed the room, since that does not say how much.
    OutOfMemory { requested: u64, in_use: u64, reserved: u64, free: u64, largest_free_block: u64 },
    /// The device or its driver failed.
    Device(String),
}

impl Error {
    /// The driver has no room for something of its own. [`Client::explain`](crate::Client::explain)
    /// adds the figures.
    pub const DRIVER_OUT_OF_MEMORY: Self =
        Self::OutOfMemory { requested: 0, in_use: 0, reserved: 0, free: 0, largest_free_block: 0 };

    /// The refusal of a foreign pointer.
    pub fn bad_pointer(address: u64, bytes: u64, why: &str) -> Self {
        Self::Invalid(format!("cannot use {bytes} bytes at the address {address:#x}: {why}"))
    }
}

impl From<rexla_ir::Error> for Error {
    fn from(error: rexla_ir::Error) -> Self {
        Self::Invalid(error.0)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(message) | Self::Device(message) => f.write_str(message),
            Self::OutOfMemory { requested: 0, in_use, free, .. } => write!(
                f,
                "out of memory: the GPU's driver has no room for a kernel's code or working \
                 memory, with {in_use} bytes in use and {free} free"
            ),
            Self::OutOfMemory { requested, in_use, free, largest_free_block, .. } => write!(
                f,
                "out of memory: asked for {requested} bytes, with {in_use} in use and {free} free; \
                 the largest free block has {largest_free_block}"
            ),
        }
    }
}

impl std::error::Error for Error {}
