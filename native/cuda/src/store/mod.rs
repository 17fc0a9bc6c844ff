//! The disk cache: small values, such as machine code, by the hash of what they were made from.
//!
//! A key covers the content, the kind of value, the card's capability, the driver and Rexla's
//! version, so a value is only ever found for what it was made for. Nothing here can fail: whatever
//! goes wrong with a file is a miss.

mod access;
mod archive;
mod attempt;
mod file;
mod folder;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use rexla_ptx::Gpu;
use rexla_runtime::CodeCache;
use sha2::{Digest, Sha256};

use attempt::Attempt;
use file::ProgramFile;
use folder::Folder;
pub use folder::{DiskCache, Usage};

pub(crate) type Value = Arc<[u8]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key([u8; 32]);

impl Key {
    fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }
}

/// The cache, as one card and driver see it.
pub(crate) struct Store {
    machine: String,
    folder: Option<Folder>,
}

impl Store {
    pub fn new(gpu: &Gpu, driver: &str, cache: Option<DiskCache>) -> Self {
        let (rexla, Gpu { capability, cuda, .. }) = (env!("CARGO_PKG_VERSION"), gpu);
        let machine = format!("{rexla} {capability:?} {cuda:?} {driver}");
        Self { machine, folder: cache.map(Folder::new) }
    }

    /// `kind` keeps apart the values that are made from one content. A value whose encoding changes
    /// takes a new kind, and one that depends on the model of card has that in its content.
    pub fn key(&self, kind: &str, content: &[u8]) -> Key {
        Key::of(&[self.machine.as_bytes(), kind.as_bytes(), content])
    }

    /// Access to the places that `cache` allows, for the loading of one program.
    pub fn session(&self, cache: &CodeCache) -> Session<'_> {
        let folder = self.folder.as_ref();
        match cache {
            CodeCache::Off => Session { folder: None, file: None },
            CodeCache::Shared => Session { folder, file: None },
            CodeCache::File(path) => Session { folder, file: Some(ProgramFile::open(path)) },
        }
    }
}

/// Many threads may use it at once.
pub(crate) struct Session<'a> {
    folder: Option<&'a Folder>,
    file: Option<ProgramFile>,
}

impl Session<'_> {
    pub fn get(&self, key: Key) -> Option<Value> {
        self.file.as_ref().and_then(|file| file.get(key)).or_else(|| self.folder?.get(key))
    }

    /// Keeps a value that was just made.
    pub fn put(&self, key: Key, value: &Value) {
        self.folder.inspect(|folder| folder.put(key, value));
        self.uses(key, value);
    }

    /// Notes that the program needs a value, wherever that came from, so that its file has it.
    pub fn uses(&self, key: Key, value: &Value) {
        self.file.as_ref().inspect(|file| file.add(key, value));
    }

    /// The same without the program's file, for what should not be shipped with it.
    pub fn folder_only(&self) -> Self {
        Self { folder: self.folder, file: None }
    }

    /// Notes in the folder that something is being tried, until the result is dropped.
    pub fn begin_attempt(&self, key: Key) -> Option<Attempt> {
        self.folder?.begin_attempt(key)
    }

    /// Whether a VM has lately died during the attempt.
    pub fn was_abandoned(&self, key: Key) -> bool {
        self.folder.is_some_and(|folder| folder.was_abandoned(key))
    }

    /// Writes the program's file, if it has one and that lacks something.
    pub fn finish(self) {
        self.file.inspect(ProgramFile::save);
    }
}
