//! Finding memory for a device's driver, which needs some for code, graphs and local memory.
//!
//! It asks in the middle of a call, perhaps a queued job's, and may hold any of the device's locks.
//! So nothing here drains the queue.

use once_cell::sync::OnceCell;

use crate::Pool;
use crate::bfc::Bfc;
use crate::memory::Memory;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Gives back the regions that are idle.
    Trim,
    /// Has dead buffers collected first.
    Collect,
}

pub trait Reclaim: Send + Sync {
    fn reclaim(&self, effort: Effort);
}

static COLLECTOR: OnceCell<fn()> = OnceCell::new();

/// Names, once for the process, what drops the buffers that are garbage to the language above. It may
/// be called on any thread, and must return even if the holders are waiting for that thread.
pub fn collect_with(collector: fn()) {
    let _ = COLLECTOR.set(collector);
}

impl Reclaim for Memory {
    fn reclaim(&self, effort: Effort) {
        if let (Effort::Collect, Some(collect)) = (effort, COLLECTOR.get()) {
            collect();
        }
        self.device.trim(false);
        self.release_unqueued(&Pool::GIVEN_BACK, Bfc::take_idle_regions);
    }
}
