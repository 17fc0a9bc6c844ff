//! Affine loads with padding, such as a convolution's input. Their addresses and bounds follow from
//! a stride for each axis, so a block is copied as a few rectangles, with no tile program.

use std::ops::{Add, Mul, Range};

use rexla_ir::kernel::ValueId;
use rexla_ir::{DType, Index, Kernel};
use rexla_runtime::Address;
use rexla_schedule::Operand;

use crate::address::pointer;
use crate::simd::{CopyArgs, CopyFn, View};

/// Derived: a 3-D convolution is padded along three axes.
const MAX_BOUNDS: usize = 3;

/// What padding is copied from.
static ZERO: u64 = 0;

/// A position in a load: its index, and the value of each bound's index. Or the difference between
/// two positions.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Offset {
    pub index: i64,
    pub bounds: [i64; MAX_BOUNDS],
}

impl Add for Offset {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        let bounds = std::array::from_fn(|at| self.bounds[at] + other.bounds[at]);
        Self { index: self.index + other.index, bounds }
    }
}

impl Mul<usize> for Offset {
    type Output = Self;

    #[inline(always)]
    fn mul(self, steps: usize) -> Self {
        Self { index: self.index * steps as i64, bounds: self.bounds.map(|it| it * steps as i64) }
    }
}

/// A load whose index and bounds have a fixed stride along every axis, as a padded window has.
#[derive(Clone)]
pub(super) struct AffineLoad {
    pub dtype: DType,
    bytes: isize,
    buffer: usize,
    origin: Offset,
    steps: Vec<Offset>,
    limits: [i64; MAX_BOUNDS],
}

impl AffineLoad {
    pub fn of(kernel: &Kernel, value: ValueId) -> Option<Self> {
        let Operand { dtype, buffer, index, bounds, .. } = Operand::of(kernel, value)
            .filter(|it| it.is_affine() && it.bounds.len() <= MAX_BOUNDS)?;
        let place = |of: &dyn Fn(&Index) -> i64| Offset {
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
        !self.is_in_bounds(self.origin)
            || self.steps.iter().any(|step| step.bounds != [0; MAX_BOUNDS])
    }

    /// The steps along two axes, unless a bound changes along both, which [`AffineLoad::copy`]
    /// cannot do.
    pub fn steps(&self, axes: [Option<usize>; 2]) -> Option<[Offset; 2]> {
        let [row, lane] = axes.map(|axis| self.step(axis));
        (0..MAX_BOUNDS).all(|at| row.bounds[at] == 0 || lane.bounds[at] == 0).then_some([row, lane])
    }

    /// The change for one step along an axis.
    pub fn step(&self, axis: Option<usize>) -> Offset {
        axis.map_or(Offset::default(), |axis| self.steps[axis])
    }

    pub fn at(&self, point: &[i64]) -> Offset {
        self.origin + self.change(point)
    }

    /// The change from the first point of the domain to `point`.
    pub fn change(&self, point: &[i64]) -> Offset {
        let each = self.steps.iter().zip(point);
        each.fold(Offset::default(), |sum, (&step, &at)| sum + step * at as usize)
    }

    #[inline(always)]
    pub fn is_in_bounds(&self, place: Offset) -> bool {
        (0..MAX_BOUNDS).all(|at| (place.bounds[at] as u64) < self.limits[at] as u64)
    }

    /// Those of `count` steps from `first` at which the bounds that change with the step hold.
    pub fn valid(&self, first: Offset, step: Offset, count: usize) -> Range<usize> {
        let is_in_bounds = |steps: &usize| {
            let place = first + step * *steps;
            let is_in_bounds = |at: usize| (0..self.limits[at]).contains(&place.bounds[at]);
            (0..MAX_BOUNDS).all(|at| step.bounds[at] == 0 || is_in_bounds(at))
        };
        // Padding is thin, so a search from each end is quicker than a division.
        let start = (0..count).find(is_in_bounds).unwrap_or(count);
        start..(start..count).rfind(is_in_bounds).map_or(start, |last| last + 1)
    }

    #[inline(always)]
    pub fn address(&self, buffers: &[Address], place: Offset) -> *mut u8 {
        pointer(buffers[self.buffer]).wrapping_offset(place.index as isize * self.bytes)
    }

    /// Copies a block from `first` on, with zeros where a bound fails. The steps are those of
    /// [`AffineLoad::steps`].
    ///
    /// # Safety
    /// The block's elements whose bounds hold are in the buffer, and `to` has space for the block in
    /// contiguous lanes of the operand's size, which is the copier's.
    pub unsafe fn copy(
        &self,
        copier: CopyFn,
        buffers: &[Address],
        (first, [row, lane]): (Offset, [Offset; 2]),
        to: View,
        [height, width]: [usize; 2],
    ) {
        let (mut rows, lanes) = (self.valid(first, row, height), self.valid(first, lane, width));
        let corner = first + row * rows.start + lane * lanes.start;
        if !self.is_in_bounds(corner) {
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
                unsafe { copier(&CopyArgs { to, from, rows, lanes }) };
            }
        }
    }
}
