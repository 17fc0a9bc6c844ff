//! One file with a program's code, at a path that the caller chose.
//!
//! It is looked up by key like the folder, so a path that is used for another function, shape, card
//! or driver only misses. Such uses add to the file. It is replaced only if it is Rexla's or EXLA's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::access::{self, Writers};
use super::{Key, Value, archive};

/// What other uses of the path have left in the file is kept up to this size. Guessed.
const EARLIER_BYTES: usize = 64 << 20;

pub(super) struct ProgramFile {
    path: PathBuf,
    found: HashMap<Key, Value>,
    /// In order, so that the same program gives the same file.
    needed: Mutex<BTreeMap<Key, Value>>,
}

impl ProgramFile {
    pub fn open(path: &Path) -> Self {
        // A link is followed, and not replaced.
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let found = records(&path).unwrap_or_default().into_iter().collect();
        Self { path, found, needed: Mutex::default() }
    }

    pub fn get(&self, key: Key) -> Option<Value> {
        self.found.get(&key).cloned()
    }

    pub fn add(&self, key: Key, value: &Value) {
        self.needed.lock().insert(key, value.clone());
    }

    pub fn save(&self) {
        let needed = self.needed.lock();
        let complete = needed.iter().all(|(key, value)| self.found.get(key) == Some(value));
        if !complete && let Err(error) = self.write(&needed) {
            tracing::warn!("the cache file {} was not written: {error}", self.path.display());
        }
    }

    fn write(&self, needed: &BTreeMap<Key, Value>) -> io::Result<()> {
        // Writers in this VM keep each other's records. One in another VM can cost a recompile.
        static WRITING: Mutex<()> = Mutex::new(());
        let _writing = WRITING.lock();
        let own: usize = needed.values().map(|value| archive::RECORD_BYTES + value.len()).sum();
        if archive::HEAD_BYTES + own > archive::MAX_BYTES {
            return Err(io::Error::other(format!("{own} bytes of code are more than it can hold")));
        }
        let earlier = records(&self.path)?;
        let mut seen: HashSet<_> = needed.keys().copied().collect();
        let mut bytes = 0;
        let earlier =
            earlier.iter().filter(|(key, _)| seen.insert(*key)).take_while(|(_, value)| {
                bytes += archive::RECORD_BYTES + value.len();
                bytes <= EARLIER_BYTES
            });
        let all = needed.iter().chain(earlier.map(|(key, value)| (key, value)));
        let bytes = archive::encode(all.map(|(key, value)| (*key, &**value)));
        self.path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        // Others may read it, since a release often runs as another user than the one who built it.
        access::replace(&self.path, &bytes, 0o644)
    }
}

/// The file's sound records. An error means that whatever is at the path must be left alone.
fn records(path: &Path) -> io::Result<Vec<(Key, Value)>> {
    let (file, metadata) = match access::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        opened => opened?,
    };
    let mut bytes = access::read(&file, archive::HEAD_BYTES)?;
    // EXLA's has a version byte and then an Erlang term.
    if let [b'E', b'X', b'L', b'A', _, 131, ..] = bytes[..] {
        return Ok(Vec::new());
    }
    if !archive::is_archive(&bytes) {
        return Err(io::Error::other("it holds something other than a cache, so it is left alone"));
    }
    // A file that ships with a release may belong to whoever installed that. In a folder such as
    // /tmp, anyone could have put it there.
    let writers = Writers::of(&metadata);
    let is_open = |folder: &Path| folder.metadata().map_or(true, |it| Writers::of(&it).everyone);
    if writers.everyone || (writers.other_owner && path.parent().is_some_and(is_open)) {
        return Err(io::Error::other("any user could have written it, so it is not trusted"));
    }
    bytes.extend(access::read(&file, usize::MAX)?);
    Ok(archive::decode(&bytes).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_could_not_be_read_back_is_not_written() {
        let path = std::env::temp_dir().join(format!("rexla-large-{}", std::process::id()));
        let value: Value = vec![0; 1 << 20].into();
        let needed = (0..=u8::MAX).map(|number| (Key::of(&[&[number]]), value.clone())).collect();
        let error = ProgramFile::open(&path).write(&needed).unwrap_err();
        assert!(error.to_string().contains("more than it can hold") && !path.exists(), "{error}");
    }
}
