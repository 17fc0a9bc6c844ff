//! The interpreter: runs a [`TileProgram`] on one tile after another.
//!
//! Every slot can be read in whole chunks. A register is padded to them, and a slot points into a
//! buffer only if its chunks end inside that buffer.

use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::ValueId;
use rexla_runtime::{Address, Result};
use smallvec::SmallVec;

use super::{
    Instruction, JitOperand, Request, RowEnd, Shape, SlotId, Span, Step, TileProgram, fuse, lower,
    registers,
};
use crate::Level;
use crate::arena::Arena;
use crate::emit::{self, Body, JitCode, Stream};
use crate::simd::{
    self, CACHE_LINE, CHUNK, CopyArgs, CopyFn, ElementwiseArgs, ElementwiseFn, Prefetcher,
    TransposeFn, View,
};

/// A program with its loops chosen or generated for a level.
pub(crate) struct Code {
    pub(super) level: Level,
    program: TileProgram,
    /// For each instruction, its loop if it is a single operation.
    loops: Vec<Option<ElementwiseFn>>,
    jit: Option<JitCode>,
    /// By the logarithm of the element's size.
    copiers: [CopyFn; 4],
    pub(super) transpose: TransposeFn,
    /// The number of hoisted instructions.
    hoisted: usize,
    /// The axes that any of those depends on.
    hoisted_axes: AxisSet,
}

/// The program before it has registers, and the bodies of its loops.
fn fused(
    kernel: &Kernel,
    level: Level,
    shape: Shape,
    request: &Request,
) -> (TileProgram, Vec<Body>) {
    let mut program = lower::lower(kernel, shape, request);
    let bodies = if emit::is_enabled(level) {
        fuse::fuse(&mut program, level, &request.sums)
    } else {
        Vec::new()
    };
    (program, bodies)
}

impl Code {
    pub fn new(kernel: &Kernel, level: Level, shape: Shape, request: &Request) -> Self {
        let (mut program, bodies) = fused(kernel, level, shape, request);
        let jit = if bodies.is_empty() { None } else { JitCode::new(level, &bodies) };
        if jit.is_none() && !bodies.is_empty() {
            program = lower::lower(kernel, shape, request);
        }
        registers::assign(&mut program);
        let function = |instruction: &Instruction| match instruction.step {
            Step::Apply(operation, _) => Some(simd::elementwise_fn(level, operation)),
            _ => None,
        };
        let loops = program.instructions.iter().map(function).collect();
        let hoisted = program.instructions.iter().take_while(|it| it.hoisted);
        let (hoisted, hoisted_axes) = hoisted.fold((0, AxisSet::EMPTY), |(count, axes), it| {
            (count + 1, axes | program.slots[it.slot].axes)
        });
        let copiers = [1, 2, 4, 8].map(|bytes| simd::copy_fn(level, bytes));
        Self {
            level,
            program,
            loops,
            jit,
            copiers,
            transpose: simd::transpose_fn(level),
            hoisted,
            hoisted_axes,
        }
    }

    /// Whether such code would take its elements from buffers to buffers with no register in between,
    /// so that L1 would not limit its tiles.
    pub fn would_stream(kernel: &Kernel, level: Level, shape: Shape, request: &Request) -> bool {
        let instructions = fused(kernel, level, shape, request).0.instructions;
        let is_in_place = |slot: &SlotId| {
            instructions
                .iter()
                .any(|it| it.slot == *slot && matches!(it.step, Step::Destination { .. }))
        };
        instructions.iter().filter(|it| !it.hoisted).all(|it| match &it.step {
            Step::Load(load) if load.at.lane_stride != 1 => false,
            Step::Load(load) if load.at.is_strided() => true,
            _ => it.writes().iter().all(is_in_place),
        })
    }

    /// Whether one of [`Request::sums`] has been added up, as far as a cache line for each row.
    pub fn is_summed(&self, result: usize) -> bool {
        self.program.slots[self.program.results[result]].span == Span::PartialSums
    }

    pub fn shape(&self) -> Shape {
        self.program.shape
    }
}

#[derive(Clone, Copy)]
pub(super) struct Place {
    /// Where the slot's lanes are now.
    pub view: View,
    /// Where its instruction puts them, if it has to compute or copy them.
    pub home: View,
}

/// One thread's registers for one launch of some code. It lives in scratch memory, so a launch takes
/// nothing from the heap, and it must not outlast that memory.
pub(crate) struct Frame<'a> {
    pub(super) code: &'a Code,
    pub(super) program: &'a TileProgram,
    pub(super) buffers: &'a [Address],
    pub(super) places: &'a mut [Place],
    memory: *mut u8,
    workspace: *mut Stream,
    /// What a transposed load prefetches as it goes.
    pub prefetchers: &'a mut [Prefetcher],
    /// The first point of the current tile.
    pub(super) point: SmallVec<[i64; 8]>,
    /// The size of the current tile; 0 before the first.
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn new(code: &'a Code, buffers: &'a [Address], scratch: &mut Arena) -> Result<Self> {
        let program = &code.program;
        let memory = scratch.take(program.bytes)?;
        let workspace = scratch.take(code.jit.as_ref().map_or(0, |it| it.workspace))?.cast();
        let places = scratch.take(program.slots.len() * size_of::<Place>())?.cast();
        // SAFETY: the memory is aligned, initialised and this frame's own, and any bits are a place.
        let places = unsafe { std::slice::from_raw_parts_mut(places, program.slots.len()) };
        for (place, slot) in places.iter_mut().zip(&program.slots) {
            let home = slot.view(program.shape, memory.wrapping_add(slot.offset));
            *place = Place { view: home, home };
        }
        let point = SmallVec::new();
        Ok(Self {
            code,
            program,
            buffers,
            places,
            memory,
            workspace,
            prefetchers: &mut [],
            point,
            rows: 0,
            columns: 0,
        })
    }

    pub(super) fn slot_of(&self, value: ValueId) -> SlotId {
        self.program.values[value.index()].expect("the program has this value")
    }

    /// Says where a given value is.
    pub fn give(&mut self, value: ValueId, view: View) {
        let slot = self.slot_of(value);
        self.places[slot].view = view;
    }

    /// Moves a value's register to `start`: a given value is read there, and arithmetic over the
    /// whole tile is written there.
    pub fn relocate(&mut self, value: ValueId, start: *mut u8) {
        let slot = self.slot_of(value);
        let home = View { start, ..self.places[slot].home };
        self.places[slot] = Place { view: home, home };
    }

    /// One of [`Request::results`], until the next run.
    pub fn result(&self, number: usize) -> View {
        self.places[self.program.results[number]].view
    }

    /// Runs the tile of `rows` by `columns` that starts at `point`.
    ///
    /// # Safety
    /// The processor has the code's level, and the buffers are the kernel's. The tile is not empty,
    /// fits the code's shape, lies in the kernel's domain and is run by no other thread. Given and
    /// relocated values are valid for whole chunks, and the frame's scratch memory is still held.
    pub unsafe fn run(&mut self, point: &[i64], rows: usize, columns: usize) {
        let is_first = self.rows == 0;
        let moved = self.move_to(point, rows, columns);
        let Code { hoisted, hoisted_axes, .. } = *self.code;
        let first = if is_first || moved.intersects(hoisted_axes) { 0 } else { hoisted };
        let instructions = self.program.instructions[first..].iter();
        for (instruction, function) in instructions.zip(&self.code.loops[first..]) {
            let slot = instruction.slot;
            if instruction.hoisted && !is_first && !moved.intersects(self.program.slots[slot].axes)
            {
                continue;
            }
            // SAFETY: the caller's promise, and instructions run in order, so operands are ready.
            unsafe {
                match (&instruction.step, function) {
                    (Step::Apply(_, operands), Some(function)) => {
                        self.apply(slot, *function, operands)
                    }
                    (Step::Apply(..), None) => unreachable!("arithmetic has a loop"),
                    (Step::Jit { number, streams, row_end }, _) => {
                        self.run_jit(slot, *number, streams, *row_end)
                    }
                    (Step::Const(bits), _) => self.fill(slot, bits.to_le_bytes().as_ptr()),
                    (Step::Ramp(at), _) => self.ramp(slot, at),
                    (Step::Load(load), _) => self.load(slot, load),
                    (Step::Broadcast(source), _) => self.broadcast(slot, *source),
                    (Step::Destination { buffer, at, is_exact }, _) => {
                        self.set_destination(slot, *buffer, at, *is_exact)
                    }
                    (Step::Prefetch { buffer, at }, _) => self.point_at(slot, *buffer, at),
                    (Step::Store { buffer, at }, _) => self.store(slot, *buffer, at),
                }
            }
        }
    }

    /// Gives the axes along which the new tile differs from the last.
    fn move_to(&mut self, point: &[i64], rows: usize, columns: usize) -> AxisSet {
        let shape = self.program.shape;
        let mut moved = AxisSet::EMPTY;
        self.point.resize(point.len(), 0);
        for (axis, (old, new)) in self.point.iter_mut().zip(point).enumerate() {
            let resized = (Some(axis) == shape.rows.axis && rows != self.rows)
                || (Some(axis) == shape.columns.axis && columns != self.columns);
            if std::mem::replace(old, *new) != *new || resized {
                moved = moved | AxisSet::of(axis);
            }
        }
        (self.rows, self.columns) = (rows, columns);
        moved
    }

    /// The rows and lanes that a slot holds in this tile.
    pub(super) fn extent(&self, slot: SlotId) -> (usize, usize) {
        match self.program.slots[slot].span {
            Span::Scalar => (1, CHUNK),
            Span::Rows => (1, self.rows),
            Span::Columns => (1, self.columns),
            Span::RowChunks | Span::PartialSums => (self.rows, CHUNK),
            Span::Full => (self.rows, self.columns),
        }
    }

    /// The same as arithmetic sees it, which is one long row in a dense tile.
    pub(super) fn flat_extent(&self, slot: SlotId) -> (usize, usize) {
        let (rows, lanes) = self.extent(slot);
        if self.program.shape.dense { (1, rows * lanes) } else { (rows, lanes) }
    }

    pub(super) fn register(&self, slot: SlotId) -> View {
        let slot = self.program.slots[slot];
        slot.view(self.program.shape, self.memory.wrapping_add(slot.offset))
    }

    /// Points a slot at its home, and gives the view through which to write each lane there.
    pub(super) fn claim(&mut self, slot: SlotId) -> View {
        let place = &mut self.places[slot];
        place.view = place.home;
        View { lane_stride: self.program.slots[slot].bytes as isize, ..place.home }
    }

    /// # Safety
    /// As for [`CopyFn`], with elements of the slot's size.
    pub(super) unsafe fn copy(&self, slot: SlotId, to: View, from: View, extent: (usize, usize)) {
        let copier = self.code.copiers[self.program.slots[slot].bytes.ilog2() as usize];
        // SAFETY: the caller's promise.
        unsafe { copier(&CopyArgs { to, from, rows: extent.0, lanes: extent.1 }) }
    }

    unsafe fn apply(&mut self, slot: SlotId, function: ElementwiseFn, sources: &[SlotId]) {
        let out = self.claim(slot);
        let mut operands = [out; 3];
        for (operand, &source) in operands.iter_mut().zip(sources) {
            *operand = self.places[source].view;
        }
        let (mut rows, lanes) = self.flat_extent(slot);
        let mut chunks = lanes.div_ceil(CHUNK);
        let is_flat = |view: &View| view.row_stride == view.lane_stride * (chunks * CHUNK) as isize;
        if is_flat(&out) && operands.iter().all(is_flat) {
            (rows, chunks) = (1, rows * chunks);
        }
        // SAFETY: slots hold whole chunks, and only registers of one layout are shared.
        unsafe { function(&ElementwiseArgs { out, operands, rows, chunks }) }
    }

    unsafe fn run_jit(
        &mut self,
        slot: SlotId,
        number: usize,
        streams: &[JitOperand],
        row_end: RowEnd,
    ) {
        let jit = self.code.jit.as_ref().expect("a program with loops has their code");
        let (rows, lanes) = self.flat_extent(slot);
        let (lanes, mut is_flat) = match row_end {
            RowEnd::Exact if lanes > CHUNK => (lanes, true),
            RowEnd::Exact | RowEnd::Padded => (lanes.next_multiple_of(CHUNK), true),
            RowEnd::Masked(bytes) => {
                // SAFETY: the workspace has a place for the mask, after the other streams.
                unsafe { self.workspace.add(streams.len()).write(Stream::tail_mask(lanes, bytes)) };
                (lanes.next_multiple_of(CACHE_LINE / bytes), false)
            }
        };
        for (at, &JitOperand { slot, is_written }) in streams.iter().enumerate() {
            let view = if is_written { self.claim(slot) } else { self.places[slot].view };
            let slot = &self.program.slots[slot];
            let step = if slot.repeats() && !is_written { 0 } else { slot.bytes };
            assert!(view.lane_stride == step as isize, "a loop was made for another layout");
            is_flat &= view.row_stride == view.lane_stride * lanes as isize;
            // SAFETY: the workspace has a place for each stream.
            unsafe {
                self.workspace
                    .add(at)
                    .write(Stream { start: view.start, row_stride: view.row_stride })
            };
        }
        let (rows, lanes) = if is_flat { (1, rows * lanes) } else { (rows, lanes) };
        // SAFETY: slots hold whole chunks, and a loop's results share no register with its operands.
        unsafe { jit.call(number, self.workspace, rows, lanes) }
    }

    /// Fills a slot of the span `Scalar` with an element.
    ///
    /// # Safety
    /// The element is readable.
    #[inline(always)]
    pub(super) unsafe fn fill(&mut self, slot: SlotId, element: *const u8) {
        let to = self.claim(slot);
        // SAFETY: the caller's promise, and the register holds a chunk.
        for_width!(to.lane_stride, T => unsafe {
            to.start.cast::<[T; CHUNK]>().write([element.cast::<T>().read_unaligned(); CHUNK])
        })
    }

    unsafe fn broadcast(&mut self, slot: SlotId, source: SlotId) {
        let (to, view) = (self.claim(slot), self.places[source].view);
        let (from, extent) = match self.program.slots[source].span {
            Span::Rows => {
                (View { row_stride: view.lane_stride, lane_stride: 0, ..view }, self.extent(slot))
            }
            // This does not run again when only the rows change, and a later tile may have more.
            _ => (view, (self.program.shape.rows.length, self.columns)),
        };
        // SAFETY: the source has a lane for each row or column, and the two own their registers,
        // which hold the tallest tile.
        unsafe { self.copy(slot, to, from, extent) }
    }
}

#[cfg(test)]
mod tests {
    use rexla_runtime::Target;

    use super::*;
    use crate::tile::{Side, TILE_ELEMENTS};

    #[test]
    fn a_chain_becomes_one_loop_that_writes_only_its_result() {
        let text = "graph main(%x: f32[5000], %z: bf16[5000]) {
            %half = const value=0.5 : f32[]
            %a = multiply %x, %half
            %b = tanh %a
            %wide = convert %z : f32[5000]
            %test = less %b, %wide
            %y = select %test, %b, %x
            return %y
        }";
        let module = rexla_ir::syntax::parse(text).unwrap();
        let plan = rexla_compile::compile(&module, &Target::CPU).unwrap();
        let kernel = &plan.kernels[0].kernel;
        let shape = Shape::new(Side::NONE, Side { axis: Some(0), length: TILE_ELEMENTS });
        let request = Request { stores: kernel.stores.iter().collect(), ..Request::default() };
        for level in Level::available() {
            let code = Code::new(kernel, level, shape, &request);
            let is_generated = emit::is_enabled(level);
            assert_eq!(code.jit.is_some(), is_generated);
            assert_eq!(code.loops.iter().all(Option::is_none), is_generated);
            assert_eq!(Code::would_stream(kernel, level, shape, &request), is_generated);
        }
    }
}
