//! A region, statement by statement. Its registers are new memory in each launch, so one that was
//! not saved cannot be read.

use std::sync::Arc;

use parking_lot::Mutex;
use rexla_ir::region::{Label, Place, PlaceId, Region, Statement, Terminator};
use rexla_runtime::{Address, Callee, Error, Program, Result};

use super::memory::Memory;
use super::{fault, launch};

pub(super) struct Loaded {
    pub region: Arc<Region>,
    pub memory: Arc<Mutex<Memory>>,
}

impl Program for Loaded {
    unsafe fn launch(&self, _: &[Address]) -> Result<()> {
        Err(Error::Device("a region needs its callees".into()))
    }

    unsafe fn launch_calling(&self, arguments: &[Address], callee: &Callee) -> Result<()> {
        let sizes = self.region.places.iter().map(|place| match *place {
            Place::Registers { dtype, elements } => (dtype.bytes() * elements) as u64,
            _ => 0,
        });
        let reserve =
            |bytes| (self.memory.lock().reserve(bytes).expect("registers are small"), bytes);
        let registers: Vec<(Address, u64)> = sizes.map(reserve).collect();
        let outcome = Launch { code: self, arguments, registers: &registers }.run(callee);
        registers.iter().rev().for_each(|&(start, bytes)| self.memory.lock().release(start, bytes));
        outcome.map_err(|error| Error::Device(format!("{error}, in the {}", self.region)))
    }
}

struct Launch<'a> {
    code: &'a Loaded,
    arguments: &'a [Address],
    registers: &'a [(Address, u64)],
}

impl Launch<'_> {
    fn run(&self, callee: &Callee) -> Result<()> {
        let (region, memory) = (&self.code.region, &self.code.memory);
        for (place, word) in region.received.iter().zip(&self.arguments[region.buffers + 1..]) {
            let (start, bytes) = self.registers[place.index()];
            memory
                .lock()
                .write(start, &word.to_le_bytes()[..bytes as usize])
                .map_err(Error::Device)?;
        }
        let mut next = Label(0);
        loop {
            let block = &region.blocks[next.index()];
            for statement in &block.statements {
                let (Statement::Inline { places, .. } | Statement::Call { places, .. }) = statement;
                let addresses: Vec<_> =
                    places.iter().map(|&it| self.address(it)).collect::<Result<_>>()?;
                match statement {
                    Statement::Inline { kernel, .. } => {
                        kernel.verify().map_err(|error| fault(kernel, error.0))?;
                        let ran = launch::run(kernel, &addresses, &mut memory.lock());
                        ran.map_err(|message| fault(kernel, message))?;
                    }
                    Statement::Call { program, .. } => callee(*program, &addresses)?,
                }
            }
            next = match block.terminator {
                Terminator::Jump(to) => to,
                Terminator::Branch { flag, then, .. } if self.scalar(flag)? != 0 => then,
                Terminator::Branch { otherwise, .. } => otherwise,
                Terminator::Return => return Ok(()),
            };
        }
    }

    fn scalar(&self, register: PlaceId) -> Result<u64> {
        let ((start, bytes), mut word) = (self.registers[register.index()], [0; 8]);
        self.code.memory.lock().read(start, &mut word[..bytes as usize]).map_err(Error::Device)?;
        Ok(u64::from_le_bytes(word))
    }

    fn address(&self, place: PlaceId) -> Result<Address> {
        let frame = self.arguments[self.code.region.buffers];
        Ok(match self.code.region.place(place) {
            Place::Registers { .. } => self.registers[place.index()].0,
            Place::Argument { position, .. } => self.arguments[position],
            Place::Frame { offset } => frame + offset,
            Place::Indirect { offset } => frame + self.scalar(offset)?,
        })
    }
}
