//! Memory that another library, another process or another card owns or reads.

use std::ffi::c_uint;
use std::sync::Arc;

use cudarc::driver::sys::CUpointer_attribute::{self, *};
use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle, CUmemorytype};
use rexla_runtime::{Address, Error, Mapping, Result};

use crate::cause::{Cause, Problem};
use crate::context::Context;

/// `T` has the size of the attribute's value.
fn attribute<T: Default>(
    context: &Context,
    name: CUpointer_attribute,
    address: Address,
) -> std::result::Result<T, Problem> {
    let (api, mut value) = (context.enter()?, T::default());
    // SAFETY: each caller in this file asks for the type that `cuda.h` gives the attribute.
    unsafe { api.cuPointerGetAttribute((&raw mut value).cast(), name, address) }.map(|()| value)
}

/// Refuses what a kernel of this context could not read, and waits for whoever is writing it.
pub(crate) fn check_foreign(context: &Context, address: Address, bytes: u64) -> Result<()> {
    const UNKNOWN: &str = "the driver does not know it as a GPU's memory";
    let refusal = |why: &str| Error::bad_pointer(address, bytes, why);
    let unknown = |problem: Problem| match problem.cause {
        Cause::Unexplained => refusal(&format!("{UNKNOWN} ({})", problem.detail)),
        _ => problem.into(),
    };
    let word = |name, at| attribute::<c_uint>(context, name, at).map_err(unknown);
    let wide = |name| attribute::<u64>(context, name, address).map_err(unknown);
    let on_a_card = CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint;
    if word(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)? != on_a_card {
        return Err(refusal(UNKNOWN));
    }
    let card = word(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)?;
    if card != context.card.device as c_uint {
        return Err(refusal(&format!("it is on another GPU, the one with id {card}")));
    }
    // Memory from a pool or from the virtual memory calls belongs to a card and to no context.
    let owner = wide(CU_POINTER_ATTRIBUTE_CONTEXT).unwrap_or(0);
    if owner != 0 && owner != context.context.0.addr() as u64 {
        return Err(refusal("it belongs to a CUDA context other than the card's primary one"));
    }
    let end = wide(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)? + wide(CU_POINTER_ATTRIBUTE_RANGE_SIZE)?;
    // A reserved range may be mapped only in part.
    if address + bytes > end
        || word(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address + bytes - 1)? != on_a_card
    {
        return Err(refusal("its allocation is shorter"));
    }
    // SAFETY: it has no preconditions. Rexla's stream is not ordered with the owner's.
    Ok(unsafe { context.enter()?.cuCtxSynchronize() }?)
}

/// # Safety
/// `region` is the start of one of this context's allocations.
pub(crate) unsafe fn export(context: &Context, region: Address) -> Result<Vec<u8>> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the pointer is valid for a write, and the caller vouches for the region.
    unsafe { context.enter()?.cuIpcGetMemHandle(&mut handle, region) }?;
    Ok(bytemuck::cast_slice(&handle.reserved).to_vec())
}

/// Another process's allocation, which is closed when this is dropped.
struct Opened {
    context: Arc<Context>,
    address: Address,
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: the driver counts each opening, and a mapping is dropped after its work has ended.
        self.context.clean_up(|api| unsafe { api.cuIpcCloseMemHandle(self.address) });
    }
}

pub(crate) fn open(
    context: &Arc<Context>,
    handle: &[u8],
    bytes: u64,
) -> Result<(Address, Mapping)> {
    let refuse = |why: String| Error::Invalid(format!("cannot open the CUDA IPC handle: {why}"));
    let reserved = bytemuck::cast_slice(handle).try_into();
    let reserved =
        reserved.map_err(|_| refuse(format!("it has {} bytes, not 64", handle.len())))?;
    let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
    let (api, mut address, mut start, mut size) = (context.enter()?, 0, 0, 0);
    // SAFETY: the pointer is valid for a write, and the driver checks the handle.
    match unsafe { api.cuIpcOpenMemHandle_v2(&mut address, CUipcMemHandle { reserved }, flags) } {
        Err(problem) if problem.cause == Cause::Unexplained => {
            let rule = "Its tensor must be alive, on a GPU that this one can reach";
            return Err(refuse(format!("{}. {rule}", problem.detail)));
        }
        outcome => outcome?,
    }
    let opened = Opened { context: context.clone(), address };
    // SAFETY: both pointers are valid for a write.
    unsafe { api.cuMemGetAddressRange_v2(&mut start, &mut size, address) }?;
    match start + size as u64 - address {
        found if found < bytes => Err(refuse(format!("it has only {found} bytes, not {bytes}"))),
        _ => Ok((address, Box::new(opened))),
    }
}

/// Lets one card reach another's memory, if they have a link. That makes each later allocation
/// slower, so it is left until they first copy.
fn enable_access(context: &Context, peer: &Context) {
    let (mut asked, [own, other]) =
        (context.peers.lock(), [context, peer].map(|it| it.card.device));
    if own == other || asked.contains(&other) {
        return;
    }
    asked.push(other);
    let enable = || {
        let (api, mut can) = (context.enter()?, 0);
        // SAFETY: the pointer is valid for a write, and both contexts are retained.
        unsafe {
            api.cuDeviceCanAccessPeer(&mut can, own, other)?;
            if can == 0 { Ok(()) } else { api.cuCtxEnablePeerAccess(peer.context.0, 0) }
        }
    };
    // Another library may have enabled it, and a copy works without it.
    if let Err(problem) = enable() {
        tracing::debug!("peer access from card {own} to card {other}: {}", problem.detail);
    }
}

/// Copies between two cards, on the target's stream. Where they have no link, the driver goes through the host.
///
/// # Safety
/// As for [`Device::fetch`](rexla_runtime::Device::fetch).
pub(crate) unsafe fn copy_between(
    (source, from): (&Context, Address),
    (target, to): (&Context, Address),
    bytes: u64,
) -> Result<()> {
    enable_access(source, target);
    enable_access(target, source);
    let (api, stream) = (target.enter()?, target.stream.0);
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        api.cuMemcpyPeerAsync(to, target.context.0, from, source.context.0, bytes as usize, stream)
    }?;
    Ok(())
}
