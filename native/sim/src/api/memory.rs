//! Entry points for allocating, copying and filling memory.

use std::slice;

use super::{Out, current, driver, entry_points};
use crate::driver::Handle;
use crate::heap::Origin;
use crate::status::{Outcome, Status, require};

/// # Safety
/// `source` must be null or readable for `length` bytes.
unsafe fn to_device(
    target: u64,
    source: *const u8,
    length: usize,
    stream: Option<Handle>,
) -> Outcome {
    current(|context| {
        if length == 0 || context.is_pinned(source as u64) {
            return context.copy(target, source as u64, length, stream);
        }
        require(!source.is_null(), Status::INVALID_VALUE)?;
        // SAFETY: the pointer is not null, so it is readable.
        context.upload(target, unsafe { slice::from_raw_parts(source, length) }, stream)
    })
}

/// # Safety
/// `target` must be null or writable for `length` bytes.
unsafe fn to_host(target: *mut u8, source: u64, length: usize, stream: Option<Handle>) -> Outcome {
    current(|context| {
        if length == 0 || context.is_pinned(target as u64) {
            return context.copy(target as u64, source, length, stream);
        }
        require(!target.is_null(), Status::INVALID_VALUE)?;
        // SAFETY: the pointer is not null, so it is writable, and the slice is only written.
        context.download(unsafe { slice::from_raw_parts_mut(target, length) }, source, stream)
    })
}

entry_points! {
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        free.set(|| current(|context| Ok(context.free_bytes())))?;
        total.set(|| Ok(driver()?.config.memory))
    }

    fn cuMemAlloc_v2(address: Out<u64>, size: u64) {
        address.set(|| current(|context| context.allocate(size, Origin::Device)))
    }

    fn cuMemFree_v2(address: u64) {
        current(|context| context.free(address, Origin::Device))
    }

    fn cuMemHostAlloc(address: Out<u64>, size: u64, flags: u32) {
        require(flags < 8, Status::INVALID_VALUE)?;
        address.set(|| current(|context| context.allocate(size, Origin::Pinned)))
    }

    fn cuMemAllocHost_v2(address: Out<u64>, size: u64) {
        address.set(|| current(|context| context.allocate(size, Origin::Pinned)))
    }

    fn cuMemFreeHost(address: u64) {
        current(|context| context.free(address, Origin::Pinned))
    }

    fn cuMemcpyHtoD_v2(target: u64, source: *const u8, length: usize) {
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { to_device(target, source, length, None) }
    }

    fn cuMemcpyHtoDAsync_v2(target: u64, source: *const u8, length: usize, stream: Handle) {
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { to_device(target, source, length, Some(stream)) }
    }

    fn cuMemcpyDtoH_v2(target: *mut u8, source: u64, length: usize) {
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { to_host(target, source, length, None) }
    }

    fn cuMemcpyDtoHAsync_v2(target: *mut u8, source: u64, length: usize, stream: Handle) {
        // SAFETY: the caller's buffer has `length` bytes.
        unsafe { to_host(target, source, length, Some(stream)) }
    }

    fn cuMemcpyDtoD_v2(target: u64, source: u64, length: usize) {
        current(|context| context.copy(target, source, length, None))
    }

    fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, length: usize, stream: Handle) {
        current(|context| context.copy(target, source, length, Some(stream)))
    }

    fn cuMemsetD8Async(target: u64, value: u8, count: usize, stream: Handle) {
        current(|context| context.fill(target, [value; 4], 1, count, stream))
    }

    fn cuMemsetD32Async(target: u64, value: u32, count: usize, stream: Handle) {
        current(|context| context.fill(target, value.to_le_bytes(), 4, count, stream))
    }
}
