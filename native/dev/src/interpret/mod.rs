//! A device that runs kernels one point at a time and checks every promise made to it.
//!
//! Each buffer is a region of its own that knows which of its bytes have been written. Addresses
//! are only names, so a wrong kernel or plan gives an error and never undefined behaviour.

mod launch;
mod memory;
mod region;
mod routine;

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use rexla_ir::kernel::Scalar;
use rexla_ir::region::Region;
use rexla_ir::routine::Call;
use rexla_ir::{Kernel, UnaryOp};
use rexla_runtime::{Address, CodeCache, Device, Error, Program, Result, Target};

use memory::Memory;

#[derive(Default)]
pub struct Interpreter {
    memory: Arc<Mutex<Memory>>,
}

impl Device for Interpreter {
    fn target(&self) -> Target {
        Target::CPU
    }

    fn is_host(&self) -> bool {
        false
    }

    fn wants_exact_regions(&self) -> bool {
        true
    }

    fn reserve(&self, bytes: u64) -> Result<Option<Address>> {
        Ok(self.memory.lock().reserve(bytes))
    }

    unsafe fn release(&self, region: Address, bytes: u64) {
        self.memory.lock().release(region, bytes);
    }

    unsafe fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        self.memory.lock().write(to, data).map_err(Error::Device)
    }

    unsafe fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        self.memory.lock().read(from, data).map_err(Error::Device)
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: u64) -> Result<()> {
        let mut memory = self.memory.lock();
        let mut data = vec![0; bytes as usize];
        memory.read(from, &mut data).and_then(|()| memory.write(to, &data)).map_err(Error::Device)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn load(&self, kernels: &[Arc<Kernel>], _: &CodeCache) -> Result<Vec<Box<dyn Program>>> {
        let load = |kernel: &Arc<Kernel>| -> Result<Box<dyn Program>> {
            kernel.verify().map_err(|error| fault(kernel, error.0))?;
            check_body(kernel).map_err(|message| fault(kernel, message))?;
            Ok(Box::new(Loaded { kernel: kernel.clone(), memory: self.memory.clone() }))
        };
        kernels.iter().map(load).collect()
    }

    fn load_region(&self, region: &Arc<Region>) -> Result<Option<Box<dyn Program>>> {
        Ok(Some(Box::new(region::Loaded { region: region.clone(), memory: self.memory.clone() })))
    }

    fn load_routine(&self, call: &Call, _: &CodeCache) -> Result<Box<dyn Program>> {
        routine::load(call, &self.memory)
    }
}

struct Loaded {
    kernel: Arc<Kernel>,
    memory: Arc<Mutex<Memory>>,
}

impl Program for Loaded {
    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        launch::run(&self.kernel, buffers, &mut self.memory.lock())
            .map_err(|message| fault(&self.kernel, message))
    }
}

fn fault(kernel: &Kernel, message: String) -> Error {
    Error::Device(format!("{message}, in the kernel\n{kernel}"))
}

/// The promises about a body that [`Kernel::verify`] leaves out.
fn check_body(kernel: &Kernel) -> std::result::Result<(), String> {
    let operands = kernel.values.iter().flat_map(|value| value.scalar.operands());
    let used: HashSet<_> = operands.chain(kernel.roots()).collect();
    let mut seen = HashSet::new();
    for (id, value) in kernel.value_ids().zip(&kernel.values) {
        let unsigned = !value.dtype.is_float() && !value.dtype.is_signed_int();
        if !used.contains(&id) {
            return Err(format!("{id} is not used"));
        } else if !seen.insert(value) {
            return Err(format!("{id} repeats an earlier value"));
        } else if unsigned && matches!(value.scalar, Scalar::Unary(UnaryOp::Abs, _)) {
            return Err(format!("{id} is the absolute value of an unsigned type"));
        }
    }
    Ok(())
}
