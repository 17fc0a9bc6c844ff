//! A command buffer: the work of a segment, recorded to be given to the device in one go.
//!
//! A batch has addresses and no shares. Whoever records one holds its buffers until it has been
//! issued or queued, since a block that is freed goes to other threads at once.

use std::ops::Range;
use std::sync::Arc;

use rexla_ir::plan::Step;
use smallvec::SmallVec;

use crate::segment::Segment;
use crate::{Address, Executable, Result};

enum Command {
    /// The program of this step of the segment, with these of the batch's addresses.
    Launch {
        step: usize,
        buffers: Range<usize>,
    },
    Copy {
        from: Address,
        to: Address,
        bytes: u64,
    },
}

pub(crate) struct Batch {
    pub segment: Arc<Segment>,
    /// Copies of what the commands do not write, which can therefore go first.
    early: Vec<Command>,
    commands: SmallVec<[Command; 2]>,
    addresses: SmallVec<[Address; 8]>,
    /// Whether the segment's sequence does the same as the commands.
    is_sequence: bool,
}

impl Batch {
    pub fn new(segment: Arc<Segment>) -> Self {
        let (commands, addresses) = Default::default();
        Self { segment, early: Vec::new(), commands, addresses, is_sequence: false }
    }

    pub fn launch(&mut self, step: usize, buffers: &[Address]) {
        let start = self.addresses.len();
        self.addresses.extend_from_slice(buffers);
        self.commands.push(Command::Launch { step, buffers: start..self.addresses.len() });
    }

    /// `to` is a block that the batch has not used.
    pub fn copy(&mut self, code: &Executable, from: Address, to: Address, bytes: u64) {
        let writes = |command: &Command| match *command {
            Command::Copy { to, .. } => to == from,
            Command::Launch { step, ref buffers } => {
                let is_written = |position| match *self.segment.step(code, step) {
                    Step::Launch { kernel, .. } => {
                        let buffers = &code.plan.kernels[kernel].kernel.buffers;
                        buffers.get::<usize>(position).is_none_or(|buffer| buffer.written)
                    }
                    _ => true,
                };
                let mut addresses = self.addresses[buffers.clone()].iter().enumerate();
                addresses.any(|(position, &address)| address == from && is_written(position))
            }
        };
        let copy = Command::Copy { from, to, bytes };
        if self.commands.iter().any(writes) {
            self.commands.push(copy)
        } else {
            self.early.push(copy)
        }
    }

    /// Says that the batch has all launches of its segment, and may use its sequence.
    pub fn complete(&mut self) {
        self.is_sequence = self.only_launches();
    }

    /// Lets the sequence get ready for a batch that has all of its launches, and is yet to be issued.
    pub fn prepare(&self) {
        if let Some(sequence) = self.segment.sequence.as_ref().filter(|_| self.only_launches()) {
            sequence.prepare(&self.addresses);
        }
    }

    fn only_launches(&self) -> bool {
        self.commands.iter().all(|it| matches!(it, Command::Launch { .. }))
    }

    /// Where each buffer that it uses starts.
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        let copied = self.early.iter().chain(&self.commands).filter_map(|command| match *command {
            Command::Copy { from, to, .. } => Some([from, to]),
            Command::Launch { .. } => None,
        });
        copied.flatten().chain(self.addresses.iter().copied())
    }

    /// # Safety
    /// It was recorded from `code`, and no later user of its memory has reached the device.
    pub unsafe fn issue(&self, code: &Executable) -> Result<()> {
        // SAFETY: each command is one that its run could have given when it was recorded, and a
        // sequence takes the buffers of its members one after another.
        unsafe {
            let issue = |command: &Command| match *command {
                Command::Copy { from, to, bytes } => code.memory.device.copy(from, to, bytes),
                Command::Launch { step, ref buffers } => {
                    let program = code.program(self.segment.step(code, step));
                    program.expect("the step launches").launch(&self.addresses[buffers.clone()])
                }
            };
            self.early.iter().try_for_each(issue)?;
            match self.segment.sequence.as_ref().filter(|_| self.is_sequence) {
                Some(sequence) => sequence.launch(&self.addresses),
                None => self.commands.iter().try_for_each(issue),
            }
        }
    }
}
