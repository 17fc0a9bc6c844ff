//! What can go wrong, and allocation that fails with an error instead of ending the process.

use std::fmt;

use bytemuck::Zeroable;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The types or the buffers do not suit the routine.
    Invalid(String),
    /// The host has no room for working memory.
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

/// Working memory of `length` elements.
pub fn zeros<T: Zeroable>(length: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(length).map_err(|()| shortage::<T>(length))
}

/// Working memory that holds the items, of which there are at most as many as the iterator says.
pub fn collect<T>(items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let (mut all, length) = (Vec::new(), items.size_hint().1.unwrap_or(usize::MAX));
    all.try_reserve_exact(length).map_err(|_| shortage::<T>(length))?;
    all.extend(items);
    Ok(all)
}

fn shortage<T>(length: usize) -> Error {
    Error::OutOfMemory { bytes: length.saturating_mul(size_of::<T>()) }
}

/// Goes before a call into a library that ends the process if an allocation fails. The pages are
/// never touched, so this costs no more than a system call or two.
pub fn check_room(bytes: usize) -> Result<()> {
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(bytes).map_err(|_| Error::OutOfMemory { bytes })?;
    std::hint::black_box(probe);
    Ok(())
}
