//! What one compilation shows of itself: how far it has come, and files with its stages.
//!
//! The threads that compile write here, and the one that waits for them reads.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rexla_ir::Module;
use rustc_hash::FxBuildHasher;

use crate::{Error, Result};

#[derive(Default)]
pub struct Watch {
    stage: Mutex<Option<Stage>>,
    /// Where this program's files go.
    folder: Option<PathBuf>,
}

struct Stage {
    doing: &'static str,
    done: usize,
    /// 0 if the stage has no parts to count.
    parts: usize,
}

impl Watch {
    /// One that writes to a folder under `root`, whose name is the same for the same program.
    pub fn dumping(root: &Path, platform: &str, module: &Module) -> Self {
        let name = format!("{platform}-{:016x}", FxBuildHasher.hash_one(module));
        Self { folder: Some(root.join(name)), ..Self::default() }
    }

    pub fn begin(&self, doing: &'static str, parts: usize) {
        *self.stage.lock() = Some(Stage { doing, done: 0, parts });
    }

    pub fn finish_part(&self) {
        self.stage.lock().iter_mut().for_each(|stage| stage.done += 1);
    }

    pub fn is_dumping(&self) -> bool {
        self.folder.is_some()
    }

    /// Writes a file, if files are wanted.
    pub fn dump(&self, name: &str, text: &dyn Display) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let path = folder.join(name);
        let write = || -> io::Result<()> {
            fs::create_dir_all(folder)?;
            let mut file = BufWriter::new(File::create(&path)?);
            write!(file, "{text}").and_then(|()| file.flush())
        };
        write().map_err(|cause| {
            Error::Invalid(format!(
                "REXLA_DUMP is set, but {} cannot be written: {cause}",
                path.display()
            ))
        })
    }
}

/// What is being done now.
impl Display for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self.stage.lock() {
            None => f.write_str("waiting for another caller who compiles the same"),
            Some(Stage { doing, parts: 0, .. }) => f.write_str(doing),
            Some(Stage { doing, done, parts }) => write!(f, "{doing}, {done} of {parts} done"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::time::Duration;

    use super::*;
    use crate::on_large_stack_ticking;

    #[test]
    fn the_thread_that_waits_sees_each_stage_while_it_lasts() {
        let (watch, (seen, sights)) = (&Watch::default(), channel());
        let compile = move || {
            let await_sight = |text: &str| assert!(sights.iter().any(|it: String| it == text));
            watch.begin("planning", 0);
            await_sight("planning");
            watch.begin("compiling modules", 3);
            watch.finish_part();
            await_sight("compiling modules, 1 of 3 done");
            7
        };
        let tick = || _ = seen.send(watch.to_string());
        assert_eq!(on_large_stack_ticking(compile, [Duration::from_millis(1); 2], tick), Ok(7));
    }
}
