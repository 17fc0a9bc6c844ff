//! A buffer as a resource of the VM.
//!
//! Each resource holds one share of its bytes. Deallocating it drops that share alone, so a run or
//! a binary that has another never sees freed memory.

use parking_lot::Mutex;
use rexla_runtime::Buffer;
use rustler::{NifUnitEnum, Resource, ResourceArc, Term};

use crate::failure::{Result, invalid};
use crate::terms;

/// Why a resource no longer has its share.
#[derive(Clone, Copy, NifUnitEnum)]
pub enum Fate {
    Deallocated,
    Donated,
}

pub struct BufferResource(Mutex<std::result::Result<Buffer, Fate>>);

#[rustler::resource_impl]
impl Resource for BufferResource {}

impl BufferResource {
    pub fn wrap(buffer: Buffer) -> ResourceArc<Self> {
        ResourceArc::new(Self(Mutex::new(Ok(buffer))))
    }

    pub fn decode(term: Term<'_>) -> Result<&Self> {
        terms::borrowed(term, "a buffer")
    }

    /// Whether there was a share to drop.
    pub fn give_up(&self, fate: Fate) -> bool {
        let mut state = self.0.lock();
        let share = state.is_ok().then(|| std::mem::replace(&mut *state, Err(fate)));
        drop(state);
        share.is_some()
    }

    pub fn fate(&self) -> Option<Fate> {
        self.0.lock().as_ref().err().copied()
    }

    /// `None` once it is deallocated.
    #[inline]
    pub fn try_share(&self) -> Option<Buffer> {
        self.0.lock().as_ref().ok().cloned()
    }

    /// `Rexla.Freed` knows these two messages, and replaces them with ones that name the buffer.
    pub fn share(&self) -> Result<Buffer> {
        self.0.lock().clone().map_err(|fate| match fate {
            Fate::Deallocated => invalid("the buffer has been deallocated"),
            Fate::Donated => invalid("the buffer has been donated"),
        })
    }
}
