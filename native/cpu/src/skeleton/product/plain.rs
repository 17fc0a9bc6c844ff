//! Operands that are a load and at most a conversion, whose addresses need no tile program.

use std::ops::{Add, Mul, Range};

use rexla_ir::kernel::{Buffer, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_runtime::Address;
use rexla_schedule::Operand;

use crate::device::pointer;
use crate::simd::{Copier, Transfer, View};
use crate::skeleton::grid::Grid;

/// The most bounds of a [`Linear`] operand: those of a padded volume.
const BOUNDS: usize = 3;

/// What padding is copied from.
static ZERO: u64 = 0;

/// Part of a buffer that is strided along the last axes of two grids.
#[derive(Clone)]
pub(in crate::skeleton) struct Matrix {
    pub dtype: DType,
    buffer: usize,
    elements: usize,
    index: Index,
    /// Elements from one row to the next, and from one lane to the next.
    pub row: i64,
    pub lane: i64,
}

impl Matrix {
    fn new(
        kernel: &Kernel,
        buffer: usize,
        index: &Index,
        axes: [Option<usize>; 2],
    ) -> Option<Self> {
        let Buffer { dtype, elements, .. } = kernel.buffers[buffer];
        let [row, lane] = axes.map(|axis| axis.map_or(Some(0), |axis| index.stride(axis)));
        let (elements, index) = (elements as usize, index.clone());
        Some(Self { dtype, buffer, elements, index, row: row?, lane: lane? })
    }

    pub fn loaded(kernel: &Kernel, value: ValueId, down: &Grid, across: &Grid) -> Option<Self> {
        let operand = Operand::direct(kernel, value).filter(|it| it.bounds.is_empty())?;
        Self::new(kernel, operand.buffer, operand.index, [down, across].map(Grid::last_axis))
    }

    /// Where the kernel's only store puts `value`, if that is all that it does.
    pub fn stored(kernel: &Kernel, value: ValueId, down: &Grid, across: &Grid) -> Option<Self> {
        let [store] = &kernel.stores[..] else { return None };
        Self::new(kernel, store.buffer, &store.index, [down, across].map(Grid::last_axis))
            .filter(|_| store.operands().eq([value]))
    }

    /// Elements from one position along an axis to the next, if that is the same everywhere.
    pub fn stride(&self, axis: usize) -> Option<i64> {
        self.index.stride(axis)
    }

    /// The part that starts at `point`.
    pub fn at(&self, buffers: &[Address], point: &[i64]) -> View {
        let bytes = self.dtype.bytes() as isize;
        let first = self.index.evaluate(point, &|_| 0) as isize;
        let start = pointer(buffers[self.buffer]).wrapping_offset(first * bytes);
        View {
            start,
            row_stride: self.row as isize * bytes,
            lane_stride: self.lane as isize * bytes,
        }
    }

    pub fn end(&self, buffers: &[Address]) -> *mut u8 {
        pointer(buffers[self.buffer]).wrapping_add(self.elements * self.dtype.bytes())
    }
}

/// An index with the indices of its bounds, or the difference between two such.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub index: i64,
    pub bounds: [i64; BOUNDS],
}

impl Add for Place {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        let bounds = std::array::from_fn(|at| self.bounds[at] + other.bounds[at]);
        Self { index: self.index + other.index, bounds }
    }
}

impl Mul<usize> for Place {
    type Output = Self;

    #[inline(always)]
    fn mul(self, steps: usize) -> Self {
        Self { index: self.index * steps as i64, bounds: self.bounds.map(|it| it * steps as i64) }
    }
}

/// A load whose index and bounds have a fixed stride along every axis, as a padded window has.
pub(super) struct Linear {
    pub dtype: DType,
    bytes: isize,
    buffer: usize,
    origin: Place,
    steps: Vec<Place>,
    limits: [i64; BOUNDS],
}

impl Linear {
    pub fn of(kernel: &Kernel, value: ValueId) -> Option<Self> {
        let Operand { dtype, buffer, index, bounds, .. } =
            Operand::of(kernel, value).filter(|it| it.is_affine() && it.bounds.len() <= BOUNDS)?;
        let place = |of: &dyn Fn(&Index) -> i64| Place {
            index: of(index),
            bounds: std::array::from_fn(|at| bounds.get(at).map_or(0, |it| of(&it.index))),
        };
        let step = |axis| place(&|index| index.stride(axis).expect("the operand is affine"));
        Some(Self {
            dtype,
            bytes: dtype.bytes() as isize,
            buffer,
            origin: place(&Index::offset),
            steps: (0..kernel.axes.len()).map(step).collect(),
            limits: std::array::from_fn(|at| bounds.get(at).map_or(1, |it| it.limit)),
        })
    }

    pub fn is_bounded(&self) -> bool {
        !self.holds(self.origin) || self.steps.iter().any(|step| step.bounds != [0; BOUNDS])
    }

    /// The steps along two axes, unless a bound changes along both, which [`Linear::copy`] cannot do.
    pub fn steps(&self, axes: [Option<usize>; 2]) -> Option<[Place; 2]> {
        let [row, lane] = axes.map(|axis| self.step(axis));
        (0..BOUNDS).all(|at| row.bounds[at] == 0 || lane.bounds[at] == 0).then_some([row, lane])
    }

    /// The change for one step along an axis.
    pub fn step(&self, axis: Option<usize>) -> Place {
        axis.map_or(Place::default(), |axis| self.steps[axis])
    }

    pub fn at(&self, point: &[i64]) -> Place {
        self.origin + self.change(point)
    }

    /// The change from the first point of the domain to `point`.
    pub fn change(&self, point: &[i64]) -> Place {
        let each = self.steps.iter().zip(point);
        each.fold(Place::default(), |sum, (&step, &at)| sum + step * at as usize)
    }

    #[inline(always)]
    pub fn holds(&self, place: Place) -> bool {
        (0..BOUNDS).all(|at| (place.bounds[at] as u64) < self.limits[at] as u64)
    }

    /// Those of `count` steps from `first` at which the bounds that change with the step hold.
    pub fn valid(&self, first: Place, step: Place, count: usize) -> Range<usize> {
        let holds = |steps: &usize| {
            let place = first + step * *steps;
            let holds = |at: usize| (0..self.limits[at]).contains(&place.bounds[at]);
            (0..BOUNDS).all(|at| step.bounds[at] == 0 || holds(at))
        };
        // Padding is thin, so a search from each end is quicker than a division.
        let start = (0..count).find(holds).unwrap_or(count);
        start..(start..count).rfind(holds).map_or(start, |last| last + 1)
    }

    #[inline(always)]
    pub fn address(&self, buffers: &[Address], place: Place) -> *mut u8 {
        pointer(buffers[self.buffer]).wrapping_offset(place.index as isize * self.bytes)
    }

    /// Copies a block from `first` on, with zeros where a bound fails. The steps are those of
    /// [`Linear::steps`].
    ///
    /// # Safety
    /// The block's elements whose bounds hold are in the buffer, and `to` has room for the block in
    /// adjacent lanes of the operand's size, which is the copier's.
    pub unsafe fn copy(
        &self,
        copier: Copier,
        buffers: &[Address],
        (first, [row, lane]): (Place, [Place; 2]),
        to: View,
        [height, width]: [usize; 2],
    ) {
        let (mut rows, lanes) = (self.valid(first, row, height), self.valid(first, lane, width));
        let corner = first + row * rows.start + lane * lanes.start;
        if !self.holds(corner) {
            rows = 0..0;
        }
        let start = self.address(buffers, corner);
        let inside = View {
            start,
            row_stride: row.index as isize * to.lane_stride,
            lane_stride: lane.index as isize * to.lane_stride,
        };
        let zero = View::new((&raw const ZERO).cast_mut().cast(), 0, 0);
        for (from, rows, lanes) in [
            (zero, 0..rows.start, 0..width),
            (zero, rows.clone(), 0..lanes.start),
            (inside, rows.clone(), lanes.clone()),
            (zero, rows.clone(), lanes.end..width),
            (zero, rows.end..height, 0..width),
        ] {
            if !rows.is_empty() && !lanes.is_empty() {
                let (to, rows, lanes) = (to.from(rows.start, lanes.start), rows.len(), lanes.len());
                // SAFETY: the part is inside the block, and the operand is read only where valid.
                unsafe { copier(&Transfer { to, from, rows, lanes }) };
            }
        }
    }
}
