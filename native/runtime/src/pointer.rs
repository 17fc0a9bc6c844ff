//! Buffers that are lent out by address or by IPC handle, and buffers over memory that is not ours.
//!
//! Neither kind is ever written again. An export is a copy in memory of its own, since a region also
//! holds other tensors, and it lasts as long as the buffer that it was made from.

use std::sync::Arc;

use crate::loans::{Export, Exported, Loan};
use crate::memory::Memory;
use crate::shm::{self, Segment};
use crate::{ALIGNMENT, Address, Buffer, Error, Result};

/// A GPU's driver packs smaller allocations together, and a handle opens the whole pack.
const EXPORT_GRANULE: u64 = 2 << 20;

impl Buffer {
    /// Waits until the bytes are complete, and gives their address. It is good for reading for as
    /// long as any share of this buffer lives.
    pub fn pointer(&self) -> Result<Address> {
        self.issued()?;
        self.memory().device.synchronize()?;
        self.memory().loans.with(self, |_| ());
        Ok(self.address())
    }

    /// A handle with which another process can open a complete copy of the bytes. On the host it is
    /// the name of a POSIX shared memory object with these `permissions`.
    pub fn export(&self, permissions: u32) -> Result<Vec<u8>> {
        self.issued()?;
        let loans = &self.memory().loans;
        let permissions = if self.memory().device.is_host() { permissions } else { 0 };
        let earlier = loans.with(self, |loan| {
            let same = loan.exports.iter().find(|export| export.permissions == permissions);
            same.map(|export| export.handle.clone())
        });
        if let Some(handle) = earlier {
            return Ok(handle);
        }
        let (handle, copy) = match self.host_bytes() {
            Some(data) => {
                let segment = Segment::create(data, permissions)?;
                (segment.handle().to_vec(), Exported::Host(segment))
            }
            None => self.export_from_device()?,
        };
        let export = Export { handle: handle.clone(), permissions, copy };
        loans.with(self, |loan| loan.exports.push(export));
        Ok(handle)
    }

    fn export_from_device(&self) -> Result<(Vec<u8>, Exported)> {
        let (device, bytes) = (&self.memory().device, self.bytes());
        let copy = Buffer::apart(self.memory(), bytes.next_multiple_of(EXPORT_GRANULE))?;
        // The driver does not clear what an earlier region left there.
        let padding = vec![0; (copy.bytes() - bytes) as usize];
        // SAFETY: the copy is a whole new region with no other holder, and both ranges are inside it.
        let handle = unsafe {
            device.copy(self.address(), copy.address(), bytes)?;
            if !padding.is_empty() {
                device.write(copy.address() + bytes, &padding)?;
            }
            device.synchronize()?;
            device.export(copy.address())?
        };
        Ok((handle, Exported::Device(copy)))
    }

    /// # Safety
    /// As for [`Client::borrow`](crate::Client::borrow).
    pub(crate) unsafe fn at(memory: &Arc<Memory>, address: Address, bytes: u64) -> Result<Self> {
        let refuse = |why| Err(Error::bad_pointer(address, bytes, why));
        let Some(end) = address.checked_add(bytes).filter(|_| address != 0 && bytes != 0) else {
            return refuse("that is null, empty or past the end of memory");
        };
        let lent = memory.loans.find(|loan| loan.span.start <= address && end <= loan.span.end);
        match &lent {
            Some(whole) if whole.bytes() == bytes => return Ok(whole.clone()),
            Some(_) => {}
            None if memory.has_any_of(address..end) => {
                return refuse(
                    "that is Rexla's own memory, and the tensor that the pointer came from is \
                     shorter or has been freed",
                );
            }
            None => {
                // A mapping that is about to be closed must not pass for someone else's memory.
                memory.loans.close_retired(memory);
                memory.device.check_foreign(address, bytes)?;
                if address.is_multiple_of(ALIGNMENT) {
                    return Ok(Self::foreign(memory, address, bytes, None));
                }
            }
        }
        let copy = Self::uninitialized(memory, bytes)?;
        // SAFETY: the source was checked above, and the new block has no other holder.
        unsafe { memory.device.copy(address, copy.address(), bytes) }?;
        // The owner may free the source as soon as this returns.
        memory.device.synchronize().map(|()| copy)
    }

    pub(crate) fn open(memory: &Arc<Memory>, handle: &[u8], bytes: u64) -> Result<Self> {
        let (address, mapping) = if memory.device.is_host() {
            shm::open(handle, bytes)?
        } else {
            // A driver does not open a handle in the process that made it.
            let made = |loan: &Loan| loan.exports.iter().any(|export| export.handle == handle);
            if let Some(own) = memory.loans.find(made) {
                // SAFETY: `own` keeps the bytes, and a range that leaves them is refused.
                return unsafe { Self::at(memory, own.address(), bytes) };
            }
            memory.device.open_export(handle, bytes)?
        };
        Ok(Self::foreign(memory, address, bytes, Some(mapping)))
    }
}
