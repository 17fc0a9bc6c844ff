//! What the warps of a block have in common, and the checked accesses that several ops share.

use super::fault::{Step, fault, require_defined};
use super::grid::Launch;
use super::mbarrier::Mbarriers;
use super::program::Address;
use super::registers::{Registers, Width};
use super::shared::{Shared, Violation};
use super::traffic::Observer;
use super::{LANES, lanes};
use crate::heap::{Allocation, Heap, Span};
use crate::ptx::types::Space;
use crate::status::Status;

pub struct Scene<'a> {
    pub launch: &'a Launch,
    pub heap: &'a Heap,
    pub shared: Shared,
    pub mbarriers: Mbarriers,
    pub observer: Option<Box<Observer>>,
    /// Registers for each thread that `setmaxnreg` has given back, summed over warps.
    pub spare_registers: u32,
    /// Whether something has happened that a parked path may be waiting for.
    pub signalled: bool,
    /// The periods of 2^32 ns that blocks have spent deadlocked.
    pub ticks: u64,
    /// The allocation of the last asynchronous copy.
    pub recent: Option<&'a Allocation>,
}

#[cold]
pub fn describe(space: &str, verb: &str, size: usize, address: u64) -> String {
    format!("{space} {verb} of {size} bytes at {address:#x}")
}

#[cold]
pub fn violated<T>(lane: usize, access: String, violation: Violation) -> Step<T> {
    let (status, what) = match violation {
        Violation::OutOfBounds => (Status::ILLEGAL_ADDRESS, format!("out-of-bounds {access}")),
        Violation::Uninitialised => (Status::LAUNCH_FAILED, format!("uninitialised {access}")),
        Violation::Race(other) => {
            (Status::LAUNCH_FAILED, format!("race between {other} and a {access}"))
        }
        Violation::Unfenced(other) => {
            (Status::LAUNCH_FAILED, format!("no fence.proxy.async between {other} and a {access}"))
        }
    };
    fault(status, lane, what)
}

/// The fault for an access that is in no allocation, with the one that it probably overran.
#[cold]
pub fn stray<T>(heap: &Heap, lane: usize, address: u64, access: String) -> Step<T> {
    let near = heap.before(address).filter(|near| address - near.address < near.size + 4096);
    let hint = near.map(|it| format!(" (offset {} of {} bytes)", address - it.address, it.size));
    violated(lane, access + &hint.unwrap_or_default(), Violation::OutOfBounds)
}

impl<'a> Scene<'a> {
    pub fn span(&mut self, lane: usize, address: u64, size: usize, verb: &str) -> Step<Span<'a>> {
        let recent = self.recent.and_then(|allocation| allocation.span(address, size));
        let Some(span) = recent.or_else(|| self.heap.span(address, size)) else {
            return stray(self.heap, lane, address, describe("global", verb, size, address));
        };
        self.recent = Some(span.allocation);
        Ok(span)
    }

    /// Fills `bytes` from global memory, all of which must have been written.
    pub fn fetch(&mut self, lane: usize, address: u64, bytes: &mut [u8], verb: &str) -> Step {
        if self.span(lane, address, bytes.len(), verb)?.load_into(bytes) {
            return Ok(());
        }
        violated(lane, describe("global", verb, bytes.len(), address), Violation::Uninitialised)
    }
}

impl Address {
    /// Each lane's address within `space`, which those of `mask` must be in and aligned.
    pub fn resolve(
        &self,
        registers: &Registers,
        mask: u32,
        space: Space,
        align: u64,
    ) -> Step<[u64; LANES]> {
        require_defined(registers.defined(self.base), mask, "an address")?;
        let significant = if self.base.width == Width::Double { u64::MAX } else { u32::MAX.into() };
        let mut addresses = registers.read(self.base);
        for lane in lanes(mask) {
            let mut address = addresses[lane].wrapping_add(self.offset) & significant;
            if self.space == Space::Generic && space != Space::Generic {
                if Space::of_generic(address) != space {
                    let what = format!("{address:#x} is not in the {space:?} state space");
                    return fault(Status::INVALID_ADDRESS_SPACE, lane, what);
                }
                address -= space.window();
            }
            if address & (align - 1) != 0 {
                let what = format!("misaligned address {address:#x}, which needs {align} bytes");
                return fault(Status::MISALIGNED_ADDRESS, lane, what);
            }
            addresses[lane] = address;
        }
        Ok(addresses)
    }
}
