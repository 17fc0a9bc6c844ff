//! A run's place in its plan, and the scalars that decide where it goes from there.
//!
//! Following loops and branches needs no buffer. So a copy of a cursor can look ahead, as far as the
//! next read from the device.

use rexla_ir::formula::Register;
use rexla_ir::plan::{BlockId, Step};
use rexla_ir::{DType, Literal, Plan};

use crate::Executable;

/// Where a step is in a plan.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Position {
    pub block: BlockId,
    pub step: usize,
}

#[derive(Clone)]
struct Frame {
    next: Position,
    /// How many blocks the step at `next` has entered so far.
    entered: u64,
}

impl Frame {
    fn new(block: BlockId) -> Self {
        Self { next: Position { block, step: 0 }, entered: 0 }
    }
}

#[derive(Clone)]
pub(crate) struct Cursor {
    frame: Frame,
    /// Those of the blocks around it, the entry's first.
    outer: Vec<Frame>,
    registers: Vec<Literal>,
    /// The work of the iterations that have begun since the host last waited for the device.
    pub run_ahead: u64,
}

impl Cursor {
    pub fn new(plan: &Plan) -> Self {
        let registers = vec![Literal { dtype: DType::U8, bits: 0 }; plan.registers];
        Self { frame: Frame::new(plan.entry()), outer: Vec::new(), registers, run_ahead: 0 }
    }

    pub fn has_moved(&self) -> bool {
        !self.outer.is_empty() || self.frame.next.step > 0 || self.frame.entered > 0
    }

    /// Leaves the blocks that have ended, and gives the step that is due.
    #[inline]
    pub fn step<'p>(&mut self, plan: &'p Plan) -> Option<&'p Step> {
        loop {
            let Position { block, step } = self.frame.next;
            match plan.blocks[block].get(step) {
                None => self.frame = self.outer.pop()?,
                step => return step,
            }
        }
    }

    pub fn position(&self) -> Position {
        self.frame.next
    }

    /// Moves past steps of the present block.
    #[inline]
    pub fn skip(&mut self, steps: usize) {
        self.frame.next.step += steps;
        self.frame.entered = 0;
    }

    pub fn get(&self, register: Register) -> Literal {
        self.registers[register.index()]
    }

    pub fn set(&mut self, register: Register, value: Literal) {
        self.registers[register.index()] = value;
    }

    /// Whether `step`, which is due, chooses between a further iteration and the end of its loop.
    pub fn decides_loop(&self, step: &Step) -> bool {
        match step {
            Step::While { .. } => !self.frame.entered.is_multiple_of(2),
            _ => matches!(step, Step::Repeat { .. }),
        }
    }

    /// Whether this is the test of a loop that has done an iteration.
    pub fn is_in_repeated_test(&self, plan: &Plan) -> bool {
        self.outer.last().is_some_and(|&Frame { next, entered }| {
            let step = &plan.blocks[next.block][next.step];
            entered > 1
                && matches!(*step, Step::While { test, .. } if test == self.frame.next.block)
        })
    }

    /// Does `step`, which is due and is a loop, a branch or a formula. Says whether it entered a
    /// block, after which the step is due again.
    #[inline]
    pub fn follow(&mut self, code: &Executable, step: &Step) -> bool {
        let entered = self.frame.entered;
        let holds = |flag: Register| self.registers[flag.index()].bits != 0;
        let inner = match *step {
            Step::Compute { to, ref formula } => {
                self.set(to, formula.evaluate(&self.registers));
                None
            }
            Step::While { test, .. } if entered.is_multiple_of(2) => Some(test),
            Step::While { flag, body, .. } if holds(flag) => {
                self.run_ahead += code.run_ahead[body];
                Some(body)
            }
            Step::Repeat { iterations, body } if entered < iterations => Some(body),
            Step::Cond { flag, then, otherwise } if entered == 0 => {
                Some(if holds(flag) { then } else { otherwise })
            }
            _ => None,
        };
        match inner {
            Some(block) => {
                self.frame.entered += 1;
                self.outer.push(std::mem::replace(&mut self.frame, Frame::new(block)));
            }
            None => self.skip(1),
        }
        inner.is_some()
    }
}
