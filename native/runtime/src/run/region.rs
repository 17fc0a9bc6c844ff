//! Runs a loop as a region, one time slice after another.

use rexla_ir::plan::{CompiledLoop, Operand};
use smallvec::SmallVec;

use super::{FILLED, Run};
use crate::{Address, Buffer, Executable, Program, Result};

/// A region between two launches.
pub(super) struct Suspended {
    frame: Buffer,
    /// Enough for any program that it calls.
    scratch: Option<Buffer>,
    resume_point: u64,
}

impl Run {
    /// Does a time slice of the loop that is due, and moves past it if that ends it.
    pub(super) fn run_region(&mut self, code: &Executable, at: usize) -> Result<()> {
        let compiled = &code.plan.loops[at];
        let mut own = match self.region.take() {
            Some(suspended) => suspended,
            None => self.begin_region(code, compiled)?,
        };
        // The loop may have written some of its state, so it cannot be tried again.
        own.resume_point = self.launch_region(code, at, &own).inspect_err(|_| self.end())?;
        match own.resume_point {
            0 => self.cursor.skip(1),
            _ => self.region = Some(own),
        }
        Ok(())
    }

    fn begin_region(&mut self, code: &Executable, compiled: &CompiledLoop) -> Result<Suspended> {
        for operand in &compiled.operands {
            if let Operand::Slot { slot, written: true } = operand {
                self.slots[slot.index()].as_mut().expect(FILLED).unshare()?;
            }
        }
        let needs =
            compiled.region.callees().map(|position| callee(code, position).scratch_bytes());
        let scratch = needs.max().filter(|&bytes| bytes > 0);
        Ok(Suspended {
            frame: Buffer::uninitialized(&code.memory, compiled.region.frame_bytes)?,
            scratch: scratch.map(|bytes| Buffer::uninitialized(&code.memory, bytes)).transpose()?,
            resume_point: 0,
        })
    }

    /// Gives the next resume point.
    fn launch_region(&self, code: &Executable, at: usize, own: &Suspended) -> Result<u64> {
        let compiled = &code.plan.loops[at];
        let program = code.regions[at].as_ref().expect("only a region that has loaded is run");
        let buffers = compiled.operands.iter().map(|operand| match *operand {
            Operand::Slot { slot, .. } => self.buffer(slot),
            Operand::Constant(constant) => &code.constants[constant],
        });
        let words = compiled.registers.iter().map(|&register| self.cursor.get(register).bits);
        let addresses = buffers.chain([&own.frame]).map(Buffer::address);
        let arguments: SmallVec<[Address; 32]> =
            addresses.chain([own.resume_point]).chain(words).collect();
        let call = |position: usize, buffers: &[Address]| {
            let program = callee(code, position);
            let extended: SmallVec<[Address; 8]>;
            let buffers = match &own.scratch {
                Some(scratch) if program.scratch_bytes() > 0 => {
                    extended = buffers.iter().copied().chain([scratch.address()]).collect();
                    &extended
                }
                _ => buffers,
            };
            // SAFETY: a region gives each program places of its sizes, as the plan's steps would.
            unsafe { program.launch(buffers) }
        };
        // SAFETY: the buffers have the sizes that the plan gives their slots, those that are written
        // were unshared, and the frame is this run's own.
        let launch = || unsafe { program.launch_calling(&arguments, &call) };
        match &self.timeline {
            Some(timeline) => {
                timeline.time(code.programs.len() + code.routines.len() + at, &[], &launch)?
            }
            None => launch()?,
        }
        let mut resume_point = [0; size_of::<u64>()];
        if !compiled.region.is_bounded {
            own.frame.read(0, &mut resume_point)?;
        }
        Ok(u64::from_le_bytes(resume_point))
    }
}

fn callee(code: &Executable, position: usize) -> &dyn Program {
    match position.checked_sub(code.programs.len()) {
        Some(routine) => &*code.routines[routine],
        None => &*code.programs[position],
    }
}
