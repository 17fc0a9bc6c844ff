//! A fast path for a small map of one operation, on operands that are contiguous or scalars.
//!
//! Most small eager ops are such, and setting up a [`Frame`](super::Frame) takes several times as
//! long as their arithmetic. So the operation's loop is called on the buffers themselves, and on
//! copies of the last elements if those do not fill a chunk.

use std::mem::MaybeUninit;

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::Address;

use super::{Access, Load, Request, Shape, Side, Span, Step, lower};
use crate::Level;
use crate::address::pointer;
use crate::simd::{self, CHUNK, ElementwiseArgs, ElementwiseFn, View};

/// A chunk of the widest elements.
type Chunk = MaybeUninit<[u64; CHUNK]>;

pub(crate) struct SingleOp {
    function: ElementwiseFn,
    operands: Vec<Operand>,
    result: Operand,
    elements: usize,
}

#[derive(Clone, Copy)]
struct Operand {
    buffer: usize,
    /// The size of an element.
    bytes: usize,
    /// Whether the buffer's first element stands for every lane.
    repeats: bool,
}

impl SingleOp {
    pub fn new(kernel: &Kernel, level: Level) -> Option<Self> {
        let elements = kernel.extent(Role::Outer) as usize;
        // Three operands and their operation.
        if kernel.axes.len() > 1 || kernel.values.len() > 4 {
            return None;
        }
        let row = Side { axis: (0..kernel.axes.len()).next(), length: elements };
        let request = Request { stores: kernel.stores.iter().collect(), ..Request::default() };
        let program = lower::lower(kernel, Shape::new(Side::NONE, row), &request);
        let operand = |slot: usize, buffer: usize, at: &Access| {
            let (bytes, repeats) =
                (program.slots[slot].bytes, program.slots[slot].span == Span::Scalar);
            let is_plain = at.is_strided() && at.fixed.terms().is_empty() && at.fixed.offset() == 0;
            let is_in_order = if repeats { at.strides.is_empty() } else { at.lane_stride == 1 };
            (is_plain && is_in_order).then_some(Operand { buffer, bytes, repeats })
        };
        let (mut loaded, mut applied, mut stored) = (vec![None; program.slots.len()], None, None);
        for instruction in &program.instructions {
            let slot = instruction.slot;
            match &instruction.step {
                Step::Load(Load { buffer: Some(buffer), at, bounds }) if bounds.is_empty() => {
                    loaded[slot] = operand(slot, *buffer, at);
                }
                Step::Apply(operation, sources) if applied.is_none() => {
                    let operands: Option<Vec<_>> = sources.iter().map(|&it| loaded[it]).collect();
                    applied = Some((slot, simd::elementwise_fn(level, *operation), operands?));
                }
                Step::Store { buffer, at } if stored.is_none() => {
                    stored = Some((slot, operand(slot, *buffer, at)?));
                }
                Step::Destination { .. } => {}
                _ => return None,
            }
        }
        let ((computed, function, operands), (written, result)) = applied.zip(stored)?;
        (computed == written && (!result.repeats || elements == 1)).then_some(Self {
            function,
            operands,
            result,
            elements,
        })
    }

    /// # Safety
    /// The processor has the level, and the buffers are as [`rexla_runtime::Program::launch`] needs
    /// them.
    pub unsafe fn run(&self, buffers: &[Address]) {
        let (chunks, rest) = (self.elements / CHUNK, self.elements % CHUNK);
        let in_buffer = |it: Operand| View::new(pointer(buffers[it.buffer]), 0, it.bytes);
        let in_copy = |copy: &mut Chunk, lane| View::new(copy.as_mut_ptr().cast(), 0, lane);
        let out = in_buffer(self.result);
        let mut call = ElementwiseArgs { out, operands: [out; 3], rows: 1, chunks };
        let mut copies: [Chunk; 4] = [MaybeUninit::uninit(); 4];
        let [last, copies @ ..] = &mut copies;
        // SAFETY: a scalar's buffer has an element, each other has `elements`, and a copy holds a
        // chunk, which is filled before it is read. The loop is given only whole chunks, and writes
        // the result or a copy of its own.
        unsafe {
            for ((view, &operand), copy) in
                call.operands.iter_mut().zip(&self.operands).zip(&mut *copies)
            {
                *view = in_buffer(operand);
                if operand.repeats {
                    let element = std::mem::replace(view, in_copy(copy, 0)).start;
                    for_width!(operand.bytes, T => view.start.cast::<[T; CHUNK]>().write([element.cast::<T>().read(); CHUNK]));
                }
            }
            if chunks > 0 {
                (self.function)(&call);
            }
            if rest > 0 {
                for ((view, operand), copy) in
                    call.operands.iter_mut().zip(&self.operands).zip(copies)
                {
                    if !operand.repeats {
                        copy.write([0; CHUNK]);
                        let from = std::mem::replace(view, in_copy(copy, operand.bytes));
                        view.start.copy_from_nonoverlapping(
                            from.at(0, chunks * CHUNK),
                            rest * operand.bytes,
                        );
                    }
                }
                (call.out, call.chunks) = (in_copy(last, self.result.bytes), 1);
                (self.function)(&call);
                out.at(0, chunks * CHUNK)
                    .copy_from_nonoverlapping(call.out.start, rest * self.result.bytes);
            }
        }
    }
}
