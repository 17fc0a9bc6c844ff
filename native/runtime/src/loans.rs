//! The record of which buffers are lent out, and of shared memory that is still to be closed.
//!
//! A loan does not keep its buffer alive. It ends when the buffer is dropped, and its exports with it.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;

use crate::buffer::WeakBuffer;
use crate::memory::Memory;
use crate::shm::Segment;
use crate::{Address, Buffer, Mapping};

#[derive(Default)]
pub(crate) struct Loans {
    /// By [`Buffer::identity`]. No buffer may be dropped while this is locked.
    lent: Mutex<BTreeMap<usize, Loan>>,
    /// What nothing holds any more, and a destructor must not wait for.
    retired: Mutex<Vec<Mapping>>,
}

pub(crate) struct Loan {
    buffer: WeakBuffer,
    pub span: Range<Address>,
    pub exports: Vec<Export>,
}

pub(crate) struct Export {
    pub handle: Vec<u8>,
    pub permissions: u32,
    pub copy: Exported,
}

pub(crate) enum Exported {
    Host(Segment),
    Device(Buffer),
}

impl Loans {
    pub fn with<T>(&self, buffer: &Buffer, change: impl FnOnce(&mut Loan) -> T) -> T {
        let span = buffer.address()..buffer.address() + buffer.bytes();
        let new = || Loan { buffer: buffer.lend(), span, exports: Vec::new() };
        change(self.lent.lock().entry(buffer.identity()).or_insert_with(new))
    }

    pub fn find(&self, wanted: impl Fn(&Loan) -> bool) -> Option<Buffer> {
        self.lent.lock().values().filter(|loan| wanted(loan)).find_map(|loan| loan.buffer.upgrade())
    }

    /// Ends the loan of a buffer that is being dropped.
    pub fn end(&self, identity: usize) {
        let loan = self.lent.lock().remove(&identity);
        for export in loan.into_iter().flat_map(|loan| loan.exports) {
            match export.copy {
                Exported::Host(segment) => self.retire(Box::new(segment)),
                Exported::Device(copy) => drop(copy),
            }
        }
    }

    pub fn retire(&self, mapping: Mapping) {
        self.retired.lock().push(mapping);
    }

    /// Closes what has retired, after the work that used it. May block.
    pub fn close_retired(&self, memory: &Memory) {
        let retired = std::mem::take(&mut *self.retired.lock());
        if !retired.is_empty() && memory.finish().is_err() {
            self.retired.lock().extend(retired);
        }
    }
}
