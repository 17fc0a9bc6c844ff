//! Entry points for asking about pointers, and for sharing memory between cards and processes.

use std::ffi::c_void;

use super::{CURRENT, Out, current, driver, entry_points, owning};
use crate::driver::Handle;
use crate::driver::sharing::IpcHandle;
use crate::driver::stream::NULL_STREAM;
use crate::heap::Origin;
use crate::status::{Outcome, Status, require};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// Each end is an address and its context, the target first.
fn copy_between(ends: [(u64, Handle); 2], length: usize, stream: Handle) -> Outcome {
    let (driver, [(_, one), (_, other)]) = (driver()?, ends);
    let [target, source] =
        ends.map(|(address, owner)| driver.within(owner, |it| it.remote(address, length)));
    let ends = [target?, source?];
    owning(|context| context.copy_between(&ends, length, stream))?;
    let reaches = |from, to| driver.within(from, |context| Ok(context.peers.contains(&to)));
    if one != other {
        let is_linked = reaches(one, other)? && reaches(other, one)?;
        let totals = &mut driver.config.monitor.lock().totals;
        totals.peer_bytes += length as u64;
        totals.peer_copies_through_host += u64::from(!is_linked);
    }
    Ok(())
}

entry_points! {
    fn cuMemcpyPeerAsync(
        target: u64,
        target_context: Handle,
        source: u64,
        source_context: Handle,
        length: usize,
        stream: Handle,
    ) {
        if length == 0 {
            return current(|_| Ok(()));
        }
        copy_between([(target, target_context), (source, source_context)], length, stream)
    }

    fn cuMemcpyPeer(
        target: u64,
        target_context: Handle,
        source: u64,
        source_context: Handle,
        length: usize,
    ) {
        for context in [target_context, source_context] {
            driver()?.within(context, |context| context.synchronise())?;
        }
        if length > 0 {
            copy_between([(target, target_context), (source, source_context)], length, NULL_STREAM)?;
        }
        current(|context| context.synchronise_stream(NULL_STREAM))
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) {
        let driver = driver()?;
        driver.check_device(device).and(driver.check_device(peer))?;
        can.set(|| Ok((driver.config.has_peers && device != peer).into()))
    }

    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) {
        let driver = driver()?;
        driver.within(peer, |_| require(flags == 0, Status::INVALID_VALUE))?;
        require(peer != CURRENT.get(), Status::INVALID_DEVICE)?;
        require(driver.config.has_peers, Status::PEER_ACCESS_UNSUPPORTED)?;
        current(|context| require(context.peers.insert(peer), Status::PEER_ACCESS_ALREADY_ENABLED))
    }

    fn cuMemGetAddressRange_v2(base: Out<u64>, size: Out<u64>, address: u64) {
        current(|context| {
            let allocation = context.allocation(address).ok_or(Status::NOT_FOUND)?;
            base.set_if_wanted(allocation.address);
            size.set_if_wanted(allocation.size);
            Ok(())
        })
    }

    fn cuPointerGetAttribute(value: *mut c_void, attribute: u32, address: u64) {
        let driver = driver()?;
        let found = driver.search(Status::INVALID_VALUE, |context| {
            let it = context.allocation(address).ok_or(Status::INVALID_VALUE)?;
            Ok((it.origin, it.address, it.size))
        });
        let (context, (origin, base, size)) = found?;
        let (word, wide) = (Out::<u32>(value.cast()), Out::<u64>(value.cast()));
        let pinned = origin == Origin::Pinned;
        // Each is a `CUpointer_attribute`.
        match attribute {
            1 => wide.set(|| Ok(context as u64)),
            2 => word.set(|| Ok(if pinned { 1 } else { 2 })), // host or device
            3 => wide.set(|| Ok(address)),                    // as kernels see it
            4 if pinned => wide.set(|| Ok(address)),          // as the host sees it
            7 | 11 => wide.set(|| Ok(base)),                  // a unique number; the start
            8 => word.set(|| Ok(0)),                          // managed
            9 => word.set(|| Ok(driver.ordinal(context)? as u32)),
            10 => word.set(|| Ok((origin == Origin::Device).into())), // can be exported
            12 => wide.set(|| Ok(size)),
            _ => Err(Status::INVALID_VALUE),
        }
    }

    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) {
        handle.set(|| current(|context| context.export(address)))
    }

    #[since(11000)]
    fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: IpcHandle, flags: u32) {
        require(flags == LAZY_ENABLE_PEER_ACCESS, Status::INVALID_VALUE)?;
        address.set(|| current(|context| context.import(handle)))
    }

    fn cuIpcOpenMemHandle(address: Out<u64>, handle: IpcHandle, flags: u32) {
        require(flags == LAZY_ENABLE_PEER_ACCESS, Status::INVALID_VALUE)?;
        address.set(|| current(|context| context.import(handle)))
    }

    fn cuIpcCloseMemHandle(address: u64) {
        current(|context| context.close_import(address))
    }
}
