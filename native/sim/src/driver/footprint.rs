//! The card's memory that the driver takes for itself: code, graphs and local memory.
//!
//! The sizes have the order of magnitude of a real driver's, and are no measurement of one.

use super::context::Context;
use crate::exec::program::Program;
use crate::status::{Outcome, Status, require};

const INSTRUCTION_BYTES: u64 = 16;
const PAGE_BYTES: u64 = 4096;
pub const NODE_BYTES: u64 = 4096;

/// The local memory that a new context has for each thread, and the most that it can have.
const DEFAULT_STACK_BYTES: u64 = 1024;
const MAX_STACK_BYTES: u64 = 512 << 10;

#[derive(Default)]
pub struct Footprint {
    /// Of modules and executable graphs.
    pub bytes: u64,
    /// What each thread's local memory has beyond the default.
    extra_stack: u64,
}

pub fn of_code(kernels: &[Program]) -> u64 {
    let instructions: usize = kernels.iter().map(|kernel| kernel.instructions.len()).sum();
    (INSTRUCTION_BYTES * instructions as u64).next_multiple_of(PAGE_BYTES)
}

impl Context {
    pub(super) fn driver_bytes(&self) -> u64 {
        self.footprint.bytes + self.footprint.extra_stack * self.resident_threads()
    }

    /// For each thread of a kernel.
    pub(super) fn local_bytes(&self, program: &Program) -> u64 {
        let spill = &self.config.monitor.lock().rules.spill;
        let spill = spill.as_ref().filter(|(word, _)| program.text.contains(word));
        program.layout.local_bytes + spill.map_or(0, |rule| rule.1.into())
    }

    pub fn stack_bytes(&self) -> u64 {
        DEFAULT_STACK_BYTES + self.footprint.extra_stack
    }

    /// A launch raises the limit to what its kernel needs, and nothing lowers it again.
    pub(super) fn grow_stack(&mut self, bytes: u64) -> Outcome {
        if bytes > self.stack_bytes() { self.set_stack(bytes) } else { Ok(()) }
    }

    /// Every thread that the card can hold gets this much, however few a launch has.
    pub fn set_stack(&mut self, bytes: u64) -> Outcome {
        require(bytes <= MAX_STACK_BYTES, Status::INVALID_VALUE)?;
        self.synchronise()?;
        self.require_room(bytes.saturating_sub(self.stack_bytes()) * self.resident_threads())?;
        self.footprint.extra_stack = bytes.saturating_sub(DEFAULT_STACK_BYTES);
        Ok(())
    }

    fn resident_threads(&self) -> u64 {
        // The multiprocessors, and the threads of each.
        let factors = [16, 39].map(|attribute| self.config.attribute(attribute, 0));
        factors.into_iter().flatten().map(u64::from).product()
    }
}
