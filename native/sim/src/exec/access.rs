//! Loads, stores and atomics of a warp, in every state space, with every access checked.
//!
//! The loops are specialised by the bytes that one lane moves, so that a lane's checks are a few
//! vector instructions.

use std::sync::{Mutex, PoisonError};

use super::fast::host_is_vectorised;
use super::fault::{Step, fault, require_defined};
use super::local::Local;
use super::order::Who;
use super::program::{Access, Atomic};
use super::registers::Registers;
use super::scene::{Scene, stray};
use super::shared::{Request, Violation};
use super::transfer::{Direction, Transfer, bytes, number};
use super::{ALL_LANES, LANES, lanes};
use crate::heap::{Allocation, Origin, Span};
use crate::ptx::types::Space;
use crate::status::Status;

/// Makes global atomics atomic among the host's threads.
static ATOMICS: Mutex<()> = Mutex::new(());

/// Everything that one warp can address.
pub struct Memory<'a, 'b> {
    pub scene: &'b mut Scene<'a>,
    pub local: &'b mut Local,
    pub warp: usize,
}

impl<'a> Memory<'a, '_> {
    pub fn run(
        &mut self,
        access: &Access,
        direction: Direction,
        registers: &mut Registers,
        mask: u32,
    ) -> Step {
        if host_is_vectorised() {
            // SAFETY: the host has the features.
            unsafe { self.run_vectorised(access, direction, registers, mask) }
        } else {
            self.run_sized(access, direction, registers, mask)
        }
    }

    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
    unsafe fn run_vectorised(
        &mut self,
        access: &Access,
        direction: Direction,
        registers: &mut Registers,
        mask: u32,
    ) -> Step {
        self.run_sized(access, direction, registers, mask)
    }

    #[inline(always)]
    fn run_sized(
        &mut self,
        access: &Access,
        direction: Direction,
        registers: &mut Registers,
        mask: u32,
    ) -> Step {
        match access.bytes() {
            1 => self.transfer::<1>(access, direction, registers, mask),
            2 => self.transfer::<2>(access, direction, registers, mask),
            4 => self.transfer::<4>(access, direction, registers, mask),
            8 => self.transfer::<8>(access, direction, registers, mask),
            _ => self.transfer::<16>(access, direction, registers, mask),
        }
    }

    #[inline(always)]
    fn transfer<const N: usize>(
        &mut self,
        access: &Access,
        direction: Direction,
        registers: &mut Registers,
        mask: u32,
    ) -> Step {
        require_defined(registers.defined(access.base), mask, "an address")?;
        let addresses = registers.read(access.base);
        let mut transfer =
            Transfer { access, direction, addresses, values: [[0; N]; LANES], defined: ALL_LANES };
        transfer.locate(mask)?;
        if let Direction::Store = direction {
            transfer.gather(registers);
        }
        let (mut global, mut shared, mut local) = (0, 0, 0);
        match access.space {
            Space::Shared => shared = mask,
            Space::Local => local = mask,
            Space::Param => self.parameters(&mut transfer, mask)?,
            Space::Generic => {
                for lane in lanes(mask) {
                    let space = Space::of_generic(transfer.addresses[lane]);
                    transfer.addresses[lane] -= space.window();
                    match space {
                        Space::Shared => shared |= 1 << lane,
                        Space::Local => local |= 1 << lane,
                        Space::Param if matches!(direction, Direction::Load) => {
                            self.parameters(&mut transfer, 1 << lane)?
                        }
                        Space::Param => {
                            let what = transfer.describe(lane, "parameter");
                            return fault(Status::INVALID_ADDRESS_SPACE, lane, what);
                        }
                        _ => global |= 1 << lane,
                    }
                }
            }
            _ => global = mask,
        }
        if self.scene.observer.is_some() {
            self.observe(access, direction, &transfer.addresses, [global, shared]);
        }
        if let Direction::Update(atomic) = direction {
            self.update(&mut transfer, atomic, registers, [global, shared, local])?;
        } else {
            require_defined(transfer.defined, global | shared, "a stored value")?;
            self.global(&mut transfer, global)?;
            self.shared(&mut transfer, shared)?;
            self.local(&mut transfer, local)?;
        }
        if !matches!(direction, Direction::Store) {
            transfer.scatter(registers, mask);
        }
        Ok(())
    }

    #[inline(never)]
    fn observe(
        &mut self,
        access: &Access,
        direction: Direction,
        addresses: &[u64; LANES],
        [global, shared]: [u32; 2],
    ) {
        let Some(observer) = &mut self.scene.observer else { return };
        let (size, ordered) = (access.bytes(), access.ordered);
        if global != 0 && access.space != Space::Const {
            let ranges = || lanes(global).map(|lane| (addresses[lane], size));
            if !matches!(direction, Direction::Store) {
                observer.global(ranges(), false);
            }
            if !matches!(direction, Direction::Load) {
                observer.global(ranges(), true);
            }
            observer.synchronises |= ordered;
        }
        if shared != 0 {
            observer.shared(Request { warp: self.warp, mask: shared, addresses, size, ordered });
        }
    }

    #[inline(always)]
    fn parameters<const N: usize>(&self, transfer: &mut Transfer<N>, mask: u32) -> Step {
        for lane in lanes(mask) {
            match self
                .scene
                .launch
                .parameters
                .get(transfer.addresses[lane] as usize..)
                .and_then(<[u8]>::first_chunk)
            {
                Some(bytes) => transfer.values[lane] = *bytes,
                None => return transfer.violated(lane, "parameter", Violation::OutOfBounds),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn global<const N: usize>(&self, transfer: &mut Transfer<N>, mask: u32) -> Step {
        let mut recent: Option<&Allocation> = None;
        for lane in lanes(mask) {
            let span =
                match recent.and_then(|allocation| allocation.span(transfer.addresses[lane], N)) {
                    Some(span) => span,
                    None => self.find(transfer, lane)?,
                };
            recent = Some(span.allocation);
            if let Direction::Store = transfer.direction {
                span.write(&transfer.values[lane]);
            } else if let Some(bytes) = span.load() {
                transfer.values[lane] = bytes;
            } else {
                return transfer.violated(lane, "global", Violation::Uninitialised);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn find<const N: usize>(&self, transfer: &Transfer<N>, lane: usize) -> Step<Span<'a>> {
        let address = transfer.addresses[lane];
        let Some(span) = self.scene.heap.span(address, N) else {
            return stray(self.scene.heap, lane, address, transfer.describe(lane, "global"));
        };
        let reachable = match (span.allocation.origin, transfer.access.space) {
            (Origin::Constant, Space::Generic) => matches!(transfer.direction, Direction::Load),
            (origin, space) => (origin == Origin::Constant) == (space == Space::Const),
        };
        if !reachable {
            return fault(
                Status::INVALID_ADDRESS_SPACE,
                lane,
                format!("wrong state space for {}", transfer.describe(lane, "a")),
            );
        }
        Ok(span)
    }

    #[inline(always)]
    fn shared<const N: usize>(&mut self, transfer: &mut Transfer<N>, mask: u32) -> Step {
        if mask == 0 {
            return Ok(());
        }
        let (shared, ordered) = (&mut self.scene.shared, transfer.access.ordered);
        let request =
            Request { warp: self.warp, mask, addresses: &transfer.addresses, size: N, ordered };
        let outcome = match transfer.direction {
            Direction::Store => shared.store(request, transfer.values.as_flattened()),
            _ => shared.load(request).map(|()| {
                for lane in lanes(mask) {
                    let at = transfer.addresses[lane] as usize;
                    transfer.values[lane].copy_from_slice(&shared.bytes[at..at + N]);
                }
            }),
        };
        outcome.or_else(|(lane, violation)| transfer.violated(lane, "shared", violation))
    }

    #[inline(always)]
    fn local<const N: usize>(&mut self, transfer: &mut Transfer<N>, mask: u32) -> Step {
        for lane in lanes(mask) {
            let (at, value) = (transfer.addresses[lane] as usize, &mut transfer.values[lane]);
            let done = match transfer.direction {
                Direction::Store => {
                    self.local.store(lane, at, value, transfer.defined >> lane & 1 == 1)
                }
                _ => self
                    .local
                    .load(lane, at, value)
                    .map(|defined| transfer.defined &= !(u32::from(!defined) << lane)),
            };
            if done.is_none() {
                return transfer.violated(lane, "local", Violation::OutOfBounds);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn update<const N: usize>(
        &mut self,
        transfer: &mut Transfer<N>,
        atomic: &Atomic,
        registers: &Registers,
        [global, shared, local]: [u32; 3],
    ) -> Step {
        if let Some(lane) = lanes(local).next() {
            return fault(Status::INVALID_ADDRESS_SPACE, lane, transfer.describe(lane, "local"));
        }
        for operand in atomic.operands {
            require_defined(registers.defined(operand), global | shared, "a stored value")?;
        }
        let (ty, [b, c]) =
            (transfer.access.element, atomic.operands.map(|slot| registers.read(slot)));
        let new = |lane: usize, old: [u8; N], is_global: u64| {
            let operands =
                [ty.extend(number(old) as u64), ty.extend(b[lane]), ty.extend(c[lane]), is_global];
            bytes((atomic.update)(operands).into())
        };
        for lane in lanes(shared) {
            let (at, thread) = (transfer.addresses[lane], Who::thread(self.warp, lane));
            match self.scene.shared.update(at, thread, |old| new(lane, old, 0)) {
                Ok(old) => transfer.values[lane] = old,
                Err(violation) => return transfer.violated(lane, "shared", violation),
            }
        }
        let _exclusive =
            (global != 0).then(|| ATOMICS.lock().unwrap_or_else(PoisonError::into_inner));
        for lane in lanes(global) {
            let span = self.find(transfer, lane)?;
            let Some(old) = span.load() else {
                return transfer.violated(lane, "global", Violation::Uninitialised);
            };
            span.write(&new(lane, old, 1));
            transfer.values[lane] = old;
        }
        Ok(())
    }
}
