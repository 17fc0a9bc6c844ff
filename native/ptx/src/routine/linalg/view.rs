//! Strided views of a batch of matrices, and launches that take them as parameters.

use rexla_ir::{DType, TensorType};
use rustc_hash::FxHashMap;

use crate::builder::{Array, Pred, Val};
use crate::routine::number::Int;
use crate::routine::{Sequence, Thread};
use crate::{Argument, Error};

/// The launches grow with a matrix's diagonal. With a longer one it has over 4 TB.
const MAX_DIAGONAL: i64 = 1 << 20;

/// The `Buffer` or the `Scratch` of an [`Argument`].
#[derive(Clone, Copy)]
enum Base {
    Buffer(usize),
    Scratch(u64),
}

/// The same part of each matrix in one of the routine's buffers, or in its scratch memory.
#[derive(Clone, Copy)]
pub struct View {
    base: Base,
    offset: i64,
    /// Between matrices, rows and columns.
    strides: [i64; 3],
}

impl View {
    pub fn new(buffer: usize, rows: i64, columns: i64) -> Self {
        Self { base: Base::Buffer(buffer), offset: 0, strides: [rows * columns, columns, 1] }
    }

    /// The part from this element on.
    pub fn at(self, row: i64, column: i64) -> Self {
        Self { offset: self.offset + row * self.strides[1] + column * self.strides[2], ..self }
    }

    pub fn transposed(mut self) -> Self {
        self.strides.swap(1, 2);
        self
    }

    /// The reflection in the diagonal of matrices that have `n` columns.
    pub fn mirrored(self, n: i64) -> Self {
        Self { offset: self.offset % n * n + self.offset / n, ..self.transposed() }
    }

    pub fn upside_down(self, rows: i64) -> Self {
        let mut view = self.at(rows - 1, 0);
        view.strides[1] *= -1;
        view
    }

    /// Both axes of a square of `n` rows backwards, which makes an upper triangle a lower one.
    pub fn reversed(self, n: i64) -> Self {
        self.upside_down(n).transposed().upside_down(n).transposed()
    }

    fn address(self) -> Argument {
        match self.base {
            Base::Buffer(at) => Argument::Buffer(at),
            Base::Scratch(start) => Argument::Scratch(start),
        }
    }

    fn arguments(self) -> impl Iterator<Item = Argument> {
        let numbers = [self.offset].into_iter().chain(self.strides);
        [self.address()].into_iter().chain(numbers.map(scalar))
    }
}

fn scalar(number: i64) -> Argument {
    Argument::Scalar(number as u64)
}

/// A [`View`] inside a kernel.
#[derive(Clone, Copy)]
pub struct Matrices<'a> {
    thread: Thread<'a>,
    array: Array,
    offset: Int<'a>,
    strides: [Int<'a>; 3],
}

impl<'a> Matrices<'a> {
    /// The element of that matrix, row and column, or 0 where `guard` fails.
    pub fn load(self, at: [Int<'a>; 3], guard: Pred) -> Val {
        self.thread.b.load(self.array, &self.position(at).places(1, guard))[0]
    }

    pub fn store(self, at: [Int<'a>; 3], guard: Pred, value: Val) {
        self.thread.b.store(self.array, &self.position(at).places(1, guard), &[value]);
    }

    /// The same view of a buffer of another type.
    pub fn retyped(mut self, dtype: DType) -> Self {
        self.array.dtype = dtype;
        self
    }

    fn position(self, at: [Int<'a>; 3]) -> Int<'a> {
        self.strides.into_iter().zip(at).fold(self.offset, |sum, (stride, at)| sum + stride * at)
    }
}

/// Adds the launches for `batch` matrices whose longer side is `n`.
pub struct Launcher<'s> {
    sequence: &'s mut Sequence,
    pub dtype: DType,
    pub batch: i64,
    pub n: i64,
    /// The first launch of each name. A large matrix has thousands that differ only in their arguments.
    written: FxHashMap<&'static str, usize>,
}

impl<'s> Launcher<'s> {
    /// Also gives the rows and columns of `ty`.
    pub fn new(sequence: &'s mut Sequence, ty: &TensorType) -> Result<(Self, [i64; 2]), Error> {
        let (batch, &dims): (_, &[i64; 2]) =
            ty.dims.split_last_chunk().expect("the operand is a matrix");
        if dims[0].min(dims[1]) > MAX_DIAGONAL {
            return Err(Error(format!(
                "the diagonal of {ty} is past the limit of {MAX_DIAGONAL} elements on a GPU"
            )));
        }
        let (batch, written) = (batch.iter().product(), FxHashMap::default());
        Ok((Self { sequence, dtype: ty.dtype, batch, n: dims[0].max(dims[1]), written }, dims))
    }

    /// A batch of matrices in scratch memory.
    pub fn scratch(&mut self, [rows, columns]: [i64; 2]) -> View {
        let base = Base::Scratch(self.sequence.emitted.scratch_bytes);
        self.sequence.scratch(self.dtype, self.batch * rows * columns);
        View { base, ..View::new(0, rows, columns) }
    }

    /// `write` must add no parameter, and give the same code each time for one `name`.
    pub fn launch<const V: usize, const E: usize>(
        &mut self,
        name: &'static str,
        blocks: i64,
        views: [View; V],
        extents: [i64; E],
        write: impl for<'a> FnOnce(Thread<'a>, [Matrices<'a>; V], [Int<'a>; E]),
    ) -> Result<(), Error> {
        let launches = &mut self.sequence.emitted.launches;
        let first = *self.written.entry(name).or_insert(launches.len());
        if let Some(mut launch) = launches.get(first).cloned() {
            let views = views.into_iter().flat_map(View::arguments);
            launch.arguments = views.chain(extents.map(scalar)).collect();
            (launch.blocks, launch.max_blocks) = (blocks as u64, blocks as u64);
            launches.push(launch);
            return Ok(());
        }
        self.sequence.launch(name, blocks, |thread| {
            let matrices = views.map(|view| Matrices {
                thread,
                array: thread.b.buffer_parameter(view.address(), self.dtype).updated(),
                offset: thread.extent(view.offset),
                strides: view.strides.map(|stride| thread.extent(stride)),
            });
            write(thread, matrices, extents.map(|extent| thread.extent(extent)));
        })
    }
}
