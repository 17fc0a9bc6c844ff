//! The fast path for plans that are one brief launch into one new buffer, as most eager ops are.
//!
//! Setting up a [`Run`](crate::Run) costs more than such a kernel. So the plan's steps are followed
//! once, when it is loaded, and a call only allocates and launches.

use rexla_ir::plan::{Step, Tensor};
use smallvec::SmallVec;

use crate::{Address, Buffer, Executable, Length, Result};

pub(crate) struct Direct {
    kernel: usize,
    operands: Vec<Operand>,
    input_bytes: Vec<u64>,
    result_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Operand {
    Input(usize),
    Constant(usize),
    Result,
}

impl Direct {
    pub fn find(code: &Executable) -> Option<Self> {
        let plan = &code.plan;
        let (Length::Brief, [output]) = (code.length(), &plan.outputs[..]) else { return None };
        let mut slots = vec![None; plan.slots];
        for (at, input) in plan.inputs.iter().enumerate() {
            slots[input.slot.index()] = Some(Operand::Input(at));
        }
        let (mut result_bytes, mut launch) = (None, None);
        for step in &plan.blocks[plan.entry()] {
            match *step {
                Step::Allocate { slot, bytes } if result_bytes.is_none() => {
                    (slots[slot.index()], result_bytes) = (Some(Operand::Result), Some(bytes));
                }
                Step::Constant { slot, constant } => {
                    slots[slot.index()] = Some(Operand::Constant(constant));
                }
                Step::Share { from, to } => slots[to.index()] = slots[from.index()],
                Step::Release(slot) => slots[slot.index()] = None,
                Step::Launch { kernel, slots: ref used } if launch.is_none() => {
                    let operands = used.iter().map(|slot| slots[slot.index()]);
                    launch = Some((kernel, operands.collect::<Option<_>>()?));
                }
                _ => return None,
            }
        }
        let ((kernel, operands), result_bytes) = launch.zip(result_bytes)?;
        let input_bytes = plan.inputs.iter().map(|Tensor { ty, .. }| ty.bytes()).collect();
        let is_direct = slots[output.slot.index()] == Some(Operand::Result)
            && code.programs[kernel].scratch_bytes() == 0;
        is_direct.then_some(Self { kernel, operands, input_bytes, result_bytes })
    }
}

impl Executable {
    #[inline]
    pub fn is_direct(&self) -> bool {
        self.direct.is_some()
    }

    /// The output of a whole run. If the plan is not direct, the inputs do not fit or there is no
    /// room, this does nothing: [`Run::new`](crate::Run::new) is then the way.
    #[inline]
    pub fn run_directly(&self, inputs: &[Buffer]) -> Option<Result<Buffer>> {
        let direct = self.direct.as_ref()?;
        let fits =
            |(input, &bytes): (&Buffer, _)| input.is_in(&self.memory) && input.bytes() == bytes;
        if inputs.len() != direct.input_bytes.len()
            || !inputs.iter().zip(&direct.input_bytes).all(fits)
        {
            return None;
        }
        let result = Buffer::uninitialized(&self.memory, direct.result_bytes).ok()?;
        let mut addresses = SmallVec::<[Address; 8]>::new();
        for operand in &direct.operands {
            addresses.push(match *operand {
                Operand::Input(at) => inputs[at].address(),
                Operand::Constant(at) => self.constants[at].address(),
                Operand::Result => result.address(),
            });
        }
        // SAFETY: the planner gives the program buffers of its sizes, and those of the inputs were
        // checked. A plan that unshares nothing writes only what it allocates, which is the result.
        Some(unsafe { self.programs[direct.kernel].launch(&addresses) }.map(|()| result))
    }
}
