//! The copies of a collective. Each device pulls its rows from its group, in its own order of work.
//!
//! Two barriers surround them. After the first every argument is written, and after the second every copy
//! has been made, so that an argument's memory may be used again. On GPUs both are events, and the host
//! waits for neither.

use std::sync::Arc;

use rexla_shard::Collective;

use crate::memory::Memory;
use crate::{Buffer, Device, Error, Result};

/// Takes each device's memory and arguments, and gives its results. If there is no room for those, nothing
/// has changed.
pub(crate) fn perform(
    collective: Collective,
    memories: &[&Arc<Memory>],
    group_of: impl Fn(usize) -> Vec<usize>,
    args: &[&[Buffer]],
) -> Result<Vec<Vec<Buffer>>> {
    let groups: Vec<_> = (0..memories.len()).map(group_of).collect();
    let count = groups[0].len() as u64;
    let row = |arg: &Buffer| if collective.scatters() { arg.bytes() / count } else { arg.bytes() };
    let sizes = |args: &[Buffer]| args.iter().map(Buffer::bytes).collect::<Vec<_>>();
    if args.iter().any(|own| sizes(own) != sizes(args[0])) {
        return Err(Error::Invalid("the devices of a mesh run different programs".into()));
    }
    let allocate = |memory| {
        args[0].iter().map(|arg| Buffer::uninitialized(memory, row(arg) * count)).collect()
    };
    let results = memories.iter().copied().map(allocate).collect::<Result<Vec<Vec<_>>>>()?;
    let devices: Vec<&dyn Device> = memories.iter().map(|memory| &*memory.device).collect();
    let pull = |target: usize| {
        let group = &groups[target];
        let own = group.iter().position(|&member| member == target).expect("it is in its group");
        // Each starts with another peer, so that all links are busy.
        for at in (own..group.len()).chain(0..own) {
            for (arg, result) in args[group[at]].iter().zip(&results[target]) {
                let skipped = if collective.scatters() { own as u64 * row(arg) } else { 0 };
                let (from, to) = (arg.address() + skipped, result.address() + at as u64 * row(arg));
                // SAFETY: both rows lie in their buffers, of which the first is written and the second
                // is new, and the barriers order the copy with the work of both devices.
                unsafe { copy([devices[group[at]], devices[target]], [from, to], row(arg)) }?;
            }
        }
        Ok(())
    };
    let copied = barrier(&devices)
        .and_then(|()| (0..devices.len()).try_for_each(pull))
        .and_then(|()| barrier(&devices));
    if copied.is_err() {
        // The copies that were issued must end before their buffers are freed.
        devices.iter().for_each(|device| drop(device.synchronize()));
    }
    copied.map(|()| results)
}

/// # Safety
/// As for [`Device::fetch`].
unsafe fn copy([source, target]: [&dyn Device; 2], [from, to]: [u64; 2], bytes: u64) -> Result<()> {
    // SAFETY: the contract is the same, and all devices of the host share its addresses.
    unsafe {
        if std::ptr::addr_eq(source, target) || source.is_host() && target.is_host() {
            target.copy(from, to, bytes)
        } else if target.fetch((source, from), to, bytes)? {
            Ok(())
        } else {
            Err(Error::Invalid("the devices of a mesh must be of one platform".into()))
        }
    }
}

/// Each device's later work follows the earlier work of all. It goes through the first, which takes fewer
/// events than one for each pair.
fn barrier(devices: &[&dyn Device]) -> Result<()> {
    let (first, others) = (devices[0], &devices[1..]);
    others.iter().try_for_each(|&other| first.follow(other))?;
    others.iter().try_for_each(|other| other.follow(first))
}
