//! Reads and writes of whole files, and who else may change them.
//!
//! A cached kernel runs with all of the process's GPU memory in reach, and a checksum does not stop
//! someone who can write the file. Where the system has no Unix owners, its own rules for the
//! user's folders are relied on.

use std::fs::{self, File, Metadata, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::path::Path;

#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};

use super::archive::MAX_BYTES;

/// How the names of files that are still being written end.
pub const UNFINISHED: &str = ".rexla-new";

/// Opens a regular file. The metadata is that of the open file, so it cannot be swapped.
pub fn open(path: &Path) -> io::Result<(File, Metadata)> {
    let mut options = OpenOptions::new();
    // Opening a named pipe would otherwise wait for a writer.
    #[cfg(unix)]
    options.custom_flags(libc::O_NONBLOCK);
    let file = options.read(true).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok((file, metadata))
}

/// Opens a file for the user alone, and creates it if need be. It keeps its content.
pub fn open_to_write(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    options.mode(0o600).custom_flags(libc::O_NONBLOCK);
    options.write(true).create(true).truncate(false).open(path)
}

/// The start of the file, up to `most` bytes and never more than an archive can hold.
pub fn read(file: &File, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(most.min(MAX_BYTES) as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// Replaces the file at once or not at all. It is not synced: checksums find what a crash damages.
#[cfg_attr(not(unix), expect(unused_variables, reason = "only Unix has modes"))]
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    // Not the process id, since every container's VM may have the same one.
    let unique = RandomState::new().hash_one(path);
    let temporary = path.with_file_name(format!("{unique:016x}{UNFINISHED}"));
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    options.mode(mode);
    let written = options.write(true).create_new(true).open(&temporary)?.write_all(bytes);
    written.and_then(|()| fs::rename(&temporary, path)).inspect_err(|_| {
        let _ = fs::remove_file(&temporary);
    })
}

/// Creates the folder and its parents, for the user alone.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder.recursive(true).create(path)
}

/// Who can change a file or a folder, besides the user and root.
#[derive(Default)]
pub struct Writers {
    pub other_owner: bool,
    pub group: bool,
    pub everyone: bool,
}

impl Writers {
    #[cfg(unix)]
    pub fn of(metadata: &Metadata) -> Self {
        // SAFETY: it has no preconditions.
        let user = unsafe { libc::geteuid() };
        Self {
            other_owner: ![user, 0].contains(&metadata.uid()),
            group: metadata.mode() & 0o020 != 0,
            everyone: metadata.mode() & 0o002 != 0,
        }
    }

    #[cfg(not(unix))]
    pub fn of(_: &Metadata) -> Self {
        Self::default()
    }

    pub fn any(&self) -> bool {
        self.other_owner || self.group || self.everyone
    }
}
