//! Routines by the evaluator's definitions, so that a fault around one is the plan's.

use std::sync::Arc;

use parking_lot::Mutex;
use rexla_ir::routine::Call;
use rexla_ir::{Literal, Op, Routine, TensorType};
use rexla_runtime::{Address, Error, Program, Result};

use super::memory::Memory;
use crate::Tensor;
use crate::evaluate::{Element, apply};

struct Loaded {
    call: Call,
    memory: Arc<Mutex<Memory>>,
}

pub(super) fn load(call: &Call, memory: &Arc<Mutex<Memory>>) -> Result<Box<dyn Program>> {
    if call.routine.has_several_results() || call.routine == Routine::Cholesky {
        return Err(Error::Device(format!("the interpreter has no {}", call.routine.name())));
    }
    Ok(Box::new(Loaded { call: call.clone(), memory: memory.clone() }))
}

impl Program for Loaded {
    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        let name = self.call.routine.name();
        self.run(buffers).map_err(|message| Error::Device(format!("{message}, in {name}")))
    }
}

impl Loaded {
    fn run(&self, buffers: &[Address]) -> std::result::Result<(), String> {
        let (call, mut memory) = (&self.call, self.memory.lock());
        let (inputs, &[result]) = buffers.split_at(call.inputs().len()) else {
            return Err(format!("there are {} addresses", buffers.len()));
        };
        if inputs.contains(&result) {
            return Err("the result overlaps an operand".into());
        }
        let in_place = (inputs.len() < call.args.len()).then_some(&result);
        let read = |(&address, ty): (&Address, &TensorType)| {
            let mut bytes = vec![0; ty.bytes() as usize];
            memory.read(address, &mut bytes)?;
            Ok(Tensor::from_bytes(ty, &bytes).map(Element::Exact))
        };
        let args = in_place.into_iter().chain(inputs).zip(&call.args).map(read);
        let args = args.collect::<std::result::Result<Vec<_>, String>>()?;
        let ty = &call.results[0];
        let known = apply(&Op::Routine(call.routine), ty, &args.iter().collect::<Vec<_>>());
        let value = known.map(|element| element.middle().unwrap_or(Literal::int(ty.dtype, 0)));
        memory.write(result, &value.to_bytes())
    }
}
