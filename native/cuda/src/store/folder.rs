//! The folder that all of a user's VMs share: a file for each key, and no lock.
//!
//! Files appear by rename, and a reader keeps the one that it opened. When the folder outgrows its
//! bound, those that were used longest ago go. Only files with Rexla's own names are ever removed.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Once;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::access::{self, UNFINISHED, Writers};
use super::attempt::Attempt;
use super::{Key, Value, archive};

const FINISHED: &str = ".rexla";
const ATTEMPT_EXTENSION: &str = "rexla-attempt";

/// A file takes a whole number of these.
const BLOCK_BYTES: u64 = 4096;

/// An unfinished file of this age has lost its writer. Guessed.
const ABANDONED: Duration = Duration::from_secs(3600);

/// Where the shared cache is, and how large it may grow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskCache {
    pub folder: PathBuf,
    pub max_bytes: u64,
}

/// What a [`DiskCache`] holds.
#[derive(Debug, Default)]
pub struct Usage {
    pub entries: usize,
    pub bytes: u64,
    /// Why nothing can be added.
    pub problem: Option<String>,
}

struct Entry {
    path: PathBuf,
    bytes: u64,
    last_use: SystemTime,
}

impl DiskCache {
    /// Counts the entries, and tries a write.
    pub fn usage(&self) -> Usage {
        let trial = self.path(Key::of(&[b"trial"]));
        let written = self.prepare().and_then(|()| access::replace(&trial, b"trial", 0o600));
        if written.is_ok() {
            let _ = fs::remove_file(trial);
        }
        let entries = self.entries();
        Usage {
            entries: entries.len(),
            bytes: entries.iter().map(|entry| entry.bytes).sum(),
            problem: written.err().map(|error| error.to_string()),
        }
    }

    fn path(&self, key: Key) -> PathBuf {
        let name: String = key.0.iter().map(|byte| format!("{byte:02x}")).collect();
        self.folder.join(name + FINISHED)
    }

    fn verify(&self) -> io::Result<()> {
        if Writers::of(&self.folder.metadata()?).any() {
            return Err(io::Error::other("another user can write to it, so it is not trusted"));
        }
        Ok(())
    }

    /// Done for each write, since a cache folder may be deleted at any time.
    fn prepare(&self) -> io::Result<()> {
        access::create_private_folder(&self.folder)?;
        self.verify()
    }

    fn entries(&self) -> Vec<Entry> {
        let entry = |found: fs::DirEntry| {
            let name = found.file_name().into_string().ok()?;
            let is_named = |digits, end| {
                let stem = name.strip_suffix(end).unwrap_or_default();
                stem.len() == digits && stem.bytes().all(|byte| byte.is_ascii_hexdigit())
            };
            let metadata = found.metadata().ok()?;
            let last_use = metadata.modified().ok()?;
            let abandoned = last_use.elapsed().is_ok_and(|age| age > ABANDONED);
            let bytes = metadata.len().next_multiple_of(BLOCK_BYTES);
            (metadata.is_file()
                && (is_named(64, FINISHED) || is_named(16, UNFINISHED) && abandoned))
                .then(|| Entry { path: found.path(), bytes, last_use })
        };
        fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(entry).collect()
    }

    /// Removes the oldest entries until `room` bytes are free.
    fn trim(&self, room: u64) {
        let mut entries = self.entries();
        entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.last_use));
        let mut kept = room;
        for entry in entries {
            kept = kept.saturating_add(entry.bytes);
            if kept > self.max_bytes {
                let _ = fs::remove_file(entry.path);
            }
        }
    }
}

pub(super) struct Folder {
    cache: DiskCache,
    /// The bytes that may be written before the folder is trimmed again.
    allowance: Mutex<u64>,
    failure_logged: Once,
}

impl Folder {
    pub fn new(cache: DiskCache) -> Self {
        Self { cache, allowance: Mutex::new(0), failure_logged: Once::new() }
    }

    pub fn get(&self, key: Key) -> Option<Value> {
        self.cache.verify().ok()?;
        // The file's own owner counts too: the folder may have been swapped since it was checked.
        let (file, metadata) = access::open(&self.cache.path(key)).ok()?;
        if Writers::of(&metadata).any() {
            return None;
        }
        let bytes = access::read(&file, usize::MAX).ok()?;
        let (_, value) = archive::decode(&bytes).next().filter(|(found, _)| *found == key)?;
        let _ = file.set_modified(SystemTime::now());
        Some(value)
    }

    pub fn put(&self, key: Key, value: &[u8]) {
        if let Err(error) = self.write(key, value) {
            self.failure_logged.call_once(|| {
                let folder = self.cache.folder.display();
                tracing::warn!("compiled GPU code cannot be kept in {folder}: {error}");
            });
        }
    }

    pub fn begin_attempt(&self, key: Key) -> Option<Attempt> {
        self.cache.prepare().ok()?;
        Attempt::begin(&self.cache.path(key).with_extension(ATTEMPT_EXTENSION))
    }

    pub fn was_abandoned(&self, key: Key) -> bool {
        self.cache.verify().is_ok()
            && Attempt::was_abandoned(&self.cache.path(key).with_extension(ATTEMPT_EXTENSION))
    }

    fn write(&self, key: Key, value: &[u8]) -> io::Result<()> {
        let bytes = archive::encode([(key, value)]);
        let size = (bytes.len() as u64).next_multiple_of(BLOCK_BYTES);
        if size > self.cache.max_bytes || bytes.len() > archive::MAX_BYTES {
            return Ok(());
        }
        self.cache.prepare()?;
        // Listing the folder is slow, so each listing makes room for many writes. Other VMs do the
        // same, and each can take the folder past its bound by that much.
        let mut allowance = self.allowance.lock();
        if *allowance < size {
            *allowance = size.max(self.cache.max_bytes / 16);
            self.cache.trim(*allowance);
        }
        *allowance -= size;
        access::replace(&self.cache.path(key), &bytes, 0o600)
    }
}
