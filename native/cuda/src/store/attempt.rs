//! A file that shows, after its VM has died, that the VM was in the middle of something.
//!
//! It has content while an attempt lasts, and is locked meanwhile. The system drops the lock with the
//! process, so content without a lock is an attempt that was abandoned.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use super::access;

/// A VM can also be killed for reasons of its own, which should not cost speed for good. Guessed.
const EXPIRY: Duration = Duration::from_secs(24 * 3600);

/// Ends when it is dropped.
pub(crate) struct Attempt(File);

impl Attempt {
    /// `None` if the file cannot be written, or another attempt has it and so speaks for both.
    pub(super) fn begin(path: &Path) -> Option<Self> {
        let file = access::open_to_write(path).ok()?;
        file.try_lock().ok()?;
        (&file).write_all(b"Rexla is trying a kernel.\n").ok().map(|()| Self(file))
    }

    pub(super) fn was_abandoned(path: &Path) -> bool {
        let Ok((file, metadata)) = access::open(path) else { return false };
        // Read again under the lock, since the attempt may have ended just before.
        let is_left = |now: std::fs::Metadata| {
            now.len() > 0
                && now.modified().is_ok_and(|it| it.elapsed().is_ok_and(|age| age < EXPIRY))
        };
        is_left(metadata) && file.try_lock_shared().is_ok() && file.metadata().is_ok_and(is_left)
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let _ = self.0.set_len(0);
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_a_recent_attempt_whose_process_is_gone_was_abandoned() {
        let path = std::env::temp_dir().join(format!("rexla-attempt-{}", std::process::id()));
        let attempt = Attempt::begin(&path).unwrap();
        assert!(!Attempt::was_abandoned(&path) && Attempt::begin(&path).is_none());
        attempt.0.unlock().unwrap();
        assert!(Attempt::was_abandoned(&path));
        attempt.0.set_modified(SystemTime::now() - 2 * EXPIRY).unwrap();
        assert!(!Attempt::was_abandoned(&path));
        drop(attempt);
        assert!(!Attempt::was_abandoned(&path));
        std::fs::remove_file(path).unwrap();
    }
}
