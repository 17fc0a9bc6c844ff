//! Errors, and fallible allocation. Rust's ordinary allocation aborts when memory runs out, which
//! would take the VM with it.

use std::fmt;

use bytemuck::Zeroable;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The types or the buffers do not suit the routine.
    Invalid(String),
    /// An allocation of this size failed.
    OutOfMemory { bytes: usize },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(message) => f.write_str(message),
            Self::OutOfMemory { bytes } => {
                write!(f, "out of memory: the host has no room for {bytes} bytes of working memory")
            }
        }
    }
}

impl std::error::Error for Error {}

/// A fallible `vec![0; length]`.
pub fn zeros<T: Zeroable>(length: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(length).map_err(|()| shortage::<T>(length))
}

/// A fallible `Iterator::collect`. It reserves the upper bound of the iterator's size hint.
pub fn collect<T>(items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let (mut all, length) = (Vec::new(), items.size_hint().1.unwrap_or(usize::MAX));
    all.try_reserve_exact(length).map_err(|_| shortage::<T>(length))?;
    all.extend(items);
    Ok(all)
}

pub(crate) fn shortage<T>(length: usize) -> Error {
    Error::OutOfMemory { bytes: length.saturating_mul(size_of::<T>()) }
}

/// Checks that the heap can supply `bytes`, before a call into a library that aborts if an
/// allocation fails. The pages are never touched, so this costs a system call or two.
pub fn probe_heap(bytes: usize) -> Result<()> {
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(bytes).map_err(|_| Error::OutOfMemory { bytes })?;
    std::hint::black_box(probe);
    Ok(())
}
