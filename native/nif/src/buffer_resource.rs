//! A buffer as a resource of the VM.
//!
//! Each resource holds one share of its bytes. Deallocating it drops that share alone, so a run or
//! a binary that has another never sees freed memory.

use parking_lot::Mutex;
use rexla_runtime::Buffer;
use rustler::{Resource, ResourceArc, Term};

use crate::failure::{Result, invalid};
use crate::terms;

pub struct BufferResource(Mutex<Option<Buffer>>);

#[rustler::resource_impl]
impl Resource for BufferResource {}

impl BufferResource {
    pub fn wrap(buffer: Buffer) -> ResourceArc<Self> {
        ResourceArc::new(Self(Mutex::new(Some(buffer))))
    }

    pub fn decode(term: Term<'_>) -> Result<&Self> {
        terms::borrowed(term, "a buffer")
    }

    /// Whether there was a share to drop.
    pub fn deallocate(&self) -> bool {
        let share = self.0.lock().take();
        share.is_some()
    }

    /// `None` once it is deallocated.
    #[inline]
    pub fn try_share(&self) -> Option<Buffer> {
        self.0.lock().clone()
    }

    pub fn share(&self) -> Result<Buffer> {
        self.try_share().ok_or_else(|| invalid("the buffer has been deallocated or donated"))
    }
}
