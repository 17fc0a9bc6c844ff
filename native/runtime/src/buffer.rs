//! Shared, untyped bytes on a device.
//!
//! A buffer that anyone outside a run can see is written, or its work is queued, and it never changes
//! again. Only a run writes, and only to buffers that it alone holds.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use crate::memory::Memory;
use crate::pools::Block;
use crate::queue::{Job, Queue, Ticket, Work};
use crate::{Address, Error, Mapping, Result, host};

struct Allocation {
    memory: Arc<Memory>,
    address: Address,
    bytes: u64,
    origin: Origin,
    /// Whether its address or a handle has been given out.
    lent: AtomicBool,
    /// That of the queued job which writes it.
    ticket: Option<Ticket>,
}

enum Origin {
    Block(Block),
    /// Someone else's memory, with what keeps it open if that is up to us.
    Foreign(Option<Mapping>),
    /// A place in an arena, which its run holds for longer.
    Part,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if *self.lent.get_mut() {
            self.memory.loans.end(std::ptr::from_ref(self).addr());
        }
        match &mut self.origin {
            Origin::Block(block) => self.memory.free(*block),
            Origin::Part => {}
            Origin::Foreign(mapping) => {
                if let Some(mapping) = mapping.take() {
                    self.memory.loans.retire(mapping);
                }
            }
        }
    }
}

/// Finds a buffer again without keeping it alive.
pub(crate) struct WeakBuffer(Weak<Allocation>);

impl WeakBuffer {
    pub fn upgrade(&self) -> Option<Buffer> {
        self.0.upgrade().map(Buffer)
    }
}

/// One share of some bytes. Cloning is cheap, and dropping never blocks on the device.
#[derive(Clone)]
pub struct Buffer(Arc<Allocation>);

impl Buffer {
    #[inline]
    pub(crate) fn uninitialized(memory: &Arc<Memory>, bytes: u64) -> Result<Self> {
        if bytes == 0 {
            return Err(Error::Invalid("a buffer needs at least one byte".into()));
        }
        memory.allocate(bytes).map(|block| Self::of_block(memory, block))
    }

    /// As [`Buffer::uninitialized`], in a region that holds nothing else.
    pub(crate) fn apart(memory: &Arc<Memory>, bytes: u64) -> Result<Self> {
        memory.allocate_apart(bytes).map(|block| Self::of_block(memory, block))
    }

    pub(crate) fn foreign(
        memory: &Arc<Memory>,
        address: Address,
        bytes: u64,
        mapping: Option<Mapping>,
    ) -> Self {
        Self::new(memory, address, bytes, Origin::Foreign(mapping), None)
    }

    /// For a result of the job with this ticket, if there is room without waiting.
    pub(crate) fn awaiting(memory: &Arc<Memory>, bytes: u64, ticket: &Ticket) -> Option<Self> {
        let block = (bytes > 0).then(|| memory.allocate_now(bytes))??;
        Some(Self::new(memory, block.address, bytes, Origin::Block(block), Some(ticket.clone())))
    }

    pub(crate) fn arena(memory: &Arc<Memory>, bytes: u64, may_wait: bool) -> Option<Self> {
        memory.allocate_arena(bytes, may_wait).map(|block| Self::of_block(memory, block))
    }

    /// Some of an arena's bytes, as a buffer that does not keep them.
    pub(crate) fn part(&self, offset: u64, bytes: u64) -> Self {
        Self::new(self.memory(), self.address() + offset, bytes, Origin::Part, None)
    }

    pub(crate) fn is_part(&self) -> bool {
        matches!(self.0.origin, Origin::Part)
    }

    /// As [`Buffer::from_bytes`] through the queue, if that needs no waiting.
    pub(crate) fn enqueue_bytes(memory: &Arc<Memory>, data: &[u8]) -> Option<Self> {
        let ticket = Ticket::default();
        let buffer = Self::awaiting(memory, data.len() as u64, &ticket)?;
        let work = Work::Write { to: buffer.address(), data: data.to_vec() };
        Queue::post(memory, Job { work, needs: Default::default(), ticket }).then_some(buffer)
    }

    /// The ticket of its job, unless that is known to have been issued.
    pub(crate) fn doubtful_ticket(&self) -> Option<&Ticket> {
        self.0.ticket.as_ref().filter(|ticket| !matches!(ticket.get(), Some(Ok(()))))
    }

    /// Returns when the device has been given the work that writes this buffer, or fails as that did.
    pub(crate) fn issued(&self) -> Result<()> {
        let Some(ticket) = self.doubtful_ticket() else { return Ok(()) };
        self.0.memory.drain();
        ticket.get().cloned().expect("a buffer leaves its run only once its job is posted")
    }

    #[inline]
    fn of_block(memory: &Arc<Memory>, block: Block) -> Self {
        Self::new(memory, block.address, block.bytes, Origin::Block(block), None)
    }

    #[inline]
    fn new(
        memory: &Arc<Memory>,
        address: Address,
        bytes: u64,
        origin: Origin,
        ticket: Option<Ticket>,
    ) -> Self {
        let (memory, lent) = (memory.clone(), AtomicBool::new(false));
        Self(Arc::new(Allocation { memory, address, bytes, origin, lent, ticket }))
    }

    pub(crate) fn from_bytes(memory: &Arc<Memory>, data: &[u8]) -> Result<Self> {
        let buffer = Self::uninitialized(memory, data.len() as u64)?;
        // SAFETY: the block is new, has the size of `data` and has no other holder.
        unsafe { memory.device.write(buffer.address(), data) }?;
        Ok(buffer)
    }

    /// A share if it is in `memory`, and else a copy there.
    pub(crate) fn share_in(&self, memory: &Arc<Memory>) -> Result<Self> {
        if self.is_in(memory) {
            return Ok(self.clone());
        }
        if let Some(data) = self.host_bytes() {
            return Self::from_bytes(memory, data);
        }
        let copy = Self::uninitialized(memory, self.bytes())?;
        if memory.device.is_host() {
            let start = std::ptr::with_exposed_provenance_mut(copy.address() as usize);
            // SAFETY: a host address is a pointer to the block, which is mapped pages, so each byte
            // has a value, and has no other holder.
            self.read(0, unsafe { std::slice::from_raw_parts_mut(start, self.bytes() as usize) })?;
            return Ok(copy);
        }
        self.issued()?;
        let source = (&*self.0.memory.device, self.address());
        memory.device.follow(source.0)?;
        // SAFETY: this buffer is written, and the new one is as long and has no other holder.
        unsafe {
            match memory.device.fetch(source, copy.address(), self.bytes())? {
                // This buffer's block may be used again after the call, and a failure must show now.
                true => memory.device.synchronize()?,
                false => memory.device.write(copy.address(), &self.to_vec()?)?,
            }
        }
        Ok(copy)
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }

    /// Waits for the work that produces this buffer, then fills `data` from the byte `offset` on.
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        if offset.saturating_add(data.len() as u64) > self.bytes() {
            let (wanted, bytes) = (data.len(), self.bytes());
            return Err(Error::Invalid(format!(
                "cannot read {wanted} bytes at {offset} of {bytes}"
            )));
        }
        self.issued()?;
        // SAFETY: the range is inside the block, which is written and does not change.
        unsafe { self.0.memory.device.read(self.address() + offset, data) }
    }

    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut data = zeroed(self.bytes())?;
        self.read(0, &mut data).map(|()| data)
    }

    /// The bytes without a copy, if they are in host memory.
    pub fn host_bytes(&self) -> Option<&[u8]> {
        let start = std::ptr::with_exposed_provenance(self.address() as usize);
        // SAFETY: a host address is a pointer to the block, which is written, does not change, and
        // lives as long as `self`.
        let view = || unsafe { std::slice::from_raw_parts(start, self.bytes() as usize) };
        self.0.memory.device.is_host().then(view)
    }

    #[inline]
    pub(crate) fn address(&self) -> Address {
        self.0.address
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.0.memory
    }

    /// The same for all shares of a buffer, and for no other live buffer.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Whether the memory is someone else's, who may change or free it between computations.
    pub fn is_foreign(&self) -> bool {
        matches!(self.0.origin, Origin::Foreign(_))
    }

    /// Marks the buffer as one whose loan must be ended when it is freed.
    pub(crate) fn lend(&self) -> WeakBuffer {
        self.0.lent.store(true, Ordering::Relaxed);
        WeakBuffer(Arc::downgrade(&self.0))
    }

    /// Whether nobody else, inside Rexla or outside, can see the bytes. A loan counts as a share.
    pub(crate) fn is_writable(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some_and(|only| !matches!(only.origin, Origin::Foreign(_)))
    }

    #[inline]
    pub(crate) fn is_in(&self, memory: &Arc<Memory>) -> bool {
        Arc::ptr_eq(&self.0.memory, memory)
    }

    /// Makes this the only share of its bytes, copying them if there is another.
    pub(crate) fn unshare(&mut self) -> Result<()> {
        if !self.is_writable() {
            let copy = Self::uninitialized(&self.0.memory, self.bytes())?;
            // SAFETY: the two blocks are distinct and of one size, and the new one has no other holder.
            unsafe { self.0.memory.device.copy(self.address(), copy.address(), self.bytes()) }?;
            *self = copy;
        }
        // A queued job may still have to read what is about to be written.
        self.0.memory.drain();
        Ok(())
    }
}

fn zeroed(bytes: u64) -> Result<Vec<u8>> {
    let mut data = host::vec_with_capacity(bytes as usize)?;
    data.resize(bytes as usize, 0);
    Ok(data)
}
