//! Prefix scans along an axis, by hierarchical scan-then-propagate.
//!
//! A *step* is the `width` contiguous elements at one position of the axis. Short runs of steps are
//! scanned on their own, and the total before each run is then carried into it, level upon level.
//! So a float sum's error grows with the logarithm of the length, and the carries are plain vector
//! loops. The splits depend only on the extents. No identity is ever added, so a leading -0 stays
//! -0.

mod sums;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_complex::{Complex32, Complex64};
use rexla_host::interrupt::{CHECKPOINT_ELEMENTS, checkpoint, paced};
use rexla_host::{Level, Result, TASK_ELEMENTS, Workers, rows_per_task, vectorized, zeros};
use rexla_ir::{DType, ReduceOp, TensorType};

use crate::unsupported;

/// The runs of one level in a run of the next. Guessed. Changing it changes how sums round.
const FAN_OUT: usize = 32;

/// Shorter steps would not fill a vector, so their columns go one after another. Guessed.
const MIN_VECTOR_WIDTH: usize = 8;

/// A bound on the totals and carries of all levels.
pub(crate) fn heap_bytes(ty: &TensorType, axis: usize) -> usize {
    if ty.dims[axis] as usize <= FAN_OUT { 0 } else { 2 * ty.bytes() as usize / (FAN_OUT - 1) }
}

pub(crate) fn run(
    level: Level,
    op: ReduceOp,
    ty: &TensorType,
    axis: usize,
    input: &[u8],
    output: &mut [u8],
    workers: Workers,
) -> Result<()> {
    let steps = ty.dims[axis] as usize;
    let width = ty.dims[axis + 1..].iter().product::<i64>() as usize;
    macro_rules! scan {
        ($join:expr) => {
            scan!($join, None)
        };
        ($join:expr, $contiguous:expr) => {
            Scan { level, width, join: $join, contiguous: $contiguous }.all(
                steps,
                cast_slice(input),
                cast_slice_mut(output),
                workers,
            )
        };
    }
    // Of two equal floats, one may be -0: the least has either sign bit, the greatest needs both.
    macro_rules! extreme {
        ($float:ty, $wins:tt, $merge:tt) => {
            scan!(|a: $float, b: $float| match () {
                () if a $wins b || a.is_nan() => a,
                () if a == b => <$float>::from_bits(a.to_bits() $merge b.to_bits()),
                () => b,
            })
        };
    }
    use {DType::*, ReduceOp::*};
    match (op, ty.dtype) {
        (Sum, S32 | U32) => scan!(u32::wrapping_add),
        (Sum, S64 | U64) => scan!(u64::wrapping_add),
        (Sum, F32) => scan!(|a: f32, b| a + b, Some(sums::block)),
        (Sum, F64) => scan!(|a: f64, b| a + b, Some(sums::block)),
        (Sum, C64) => scan!(|a: Complex32, b| a + b),
        (Sum, C128) => scan!(|a: Complex64, b| a + b),
        (Product, S32 | U32) => scan!(u32::wrapping_mul),
        (Product, S64 | U64) => scan!(u64::wrapping_mul),
        (Product, F32) => scan!(|a: f32, b| a * b),
        (Product, F64) => scan!(|a: f64, b| a * b),
        (Product, C64) => scan!(|a: Complex32, b| a * b),
        (Product, C128) => scan!(|a: Complex64, b| a * b),
        (Min, S32) => scan!(i32::min),
        (Min, S64) => scan!(i64::min),
        (Min, U32) => scan!(u32::min),
        (Min, U64) => scan!(u64::min),
        (Min, F32) => extreme!(f32, <, |),
        (Min, F64) => extreme!(f64, <, |),
        (Max, S32) => scan!(i32::max),
        (Max, S64) => scan!(i64::max),
        (Max, U32) => scan!(u32::max),
        (Max, U64) => scan!(u64::max),
        (Max, F32) => extreme!(f32, >, &),
        (Max, F64) => extreme!(f64, >, &),
        (_, other) => unsupported(other),
    }
}

type Block<T> = fn(Level, &[T], &mut [T]);

struct Scan<T, Join> {
    level: Level,
    width: usize,
    join: Join,
    /// A faster [`Scan::block`] for a width of 1.
    contiguous: Option<Block<T>>,
}

impl<T: Pod + Send + Sync, Join: Fn(T, T) -> T + Sync> Scan<T, Join> {
    /// Scans each series of `steps` steps.
    fn all(&self, steps: usize, input: &[T], output: &mut [T], workers: Workers) -> Result<()> {
        let (width, series) = (self.width, steps * self.width);
        let block = (TASK_ELEMENTS / width).max(FAN_OUT) * width;
        if series <= block {
            let task = rows_per_task(series) * series;
            workers.each(input.chunks(task).zip(output.chunks_mut(task)), |(from, to)| {
                let pairs = from.chunks(series).zip(to.chunks_mut(series));
                // One run each, whose scan is too short to pay for choosing a method.
                if steps <= FAN_OUT {
                    pairs.for_each(|(from, to)| self.sequential(from, to));
                } else {
                    pairs.for_each(|(from, to)| self.block(from, to));
                }
            });
            return Ok(());
        }
        // Every block but a series' last gives its total, and the scan of those is what the blocks
        // after them lack.
        let carried = series.div_ceil(block) - 1;
        let length = input.len() / series * carried * width;
        let (mut totals, mut carries) = (zeros(length)?, zeros(length)?);
        let blocks = (input.chunks(series).zip(output.chunks_mut(series)))
            .flat_map(|(from, to)| from.chunks(block).zip(to.chunks_mut(block)));
        workers.each(blocks, |(from, to)| self.block(from, to));
        let ends = output.chunks(series).flat_map(|series| series.chunks(block).take(carried));
        for (total, end) in paced(totals.chunks_mut(width).zip(ends), width) {
            total.copy_from_slice(&end[block - width..]);
        }
        self.all(carried, &totals, &mut carries, workers)?;
        let later = output.chunks_mut(series).flat_map(|series| series.chunks_mut(block).skip(1));
        workers.each(carries.chunks(width).zip(later), |(carry, to)| self.carry(carry, to));
        Ok(())
    }

    /// Scans consecutive steps on one thread.
    fn block(&self, from: &[T], to: &mut [T]) {
        let width = self.width;
        if let (1, Some(block)) = (width, self.contiguous) {
            return block(self.level, from, to);
        }
        if from.len() <= FAN_OUT * width {
            return self.sequential(from, to);
        }
        let mut run = FAN_OUT * width;
        while run * FAN_OUT < from.len() {
            run *= FAN_OUT;
        }
        for (number, from) in from.chunks(run).enumerate() {
            let (done, rest) = to.split_at_mut(number * run);
            let to = &mut rest[..from.len()];
            self.block(from, to);
            if number > 0 {
                self.carry(&done[done.len() - width..], to);
            }
        }
    }

    #[inline(always)]
    fn sequential(&self, from: &[T], to: &mut [T]) {
        if self.width == 1 {
            let mut total = from[0];
            to[0] = total;
            for (to, &from) in to[1..].iter_mut().zip(&from[1..]) {
                total = (self.join)(total, from);
                *to = total;
            }
            return;
        }
        if self.width < MIN_VECTOR_WIDTH {
            let to = &mut to[..from.len()];
            for column in 0..self.width {
                let (mut total, mut at) = (from[column], column + self.width);
                to[column] = total;
                while at < from.len() {
                    total = (self.join)(total, from[at]);
                    (to[at], at) = (total, at + self.width);
                }
            }
            return;
        }
        let (mut before, rest) = to.split_at_mut(self.width);
        before.copy_from_slice(&from[..self.width]);
        let steps = rest.chunks_mut(self.width).zip(from[self.width..].chunks(self.width));
        for (to, from) in steps {
            self.pace();
            for ((to, &before), &from) in to.iter_mut().zip(&*before).zip(from) {
                *to = (self.join)(before, from);
            }
            before = to;
        }
    }

    /// Comes before a step. A block of narrow steps is short, and needs no checkpoint.
    #[inline(always)]
    fn pace(&self) {
        if self.width >= CHECKPOINT_ELEMENTS / FAN_OUT {
            std::hint::cold_path();
            checkpoint();
        }
    }

    /// Joins the total of everything earlier to each step.
    fn carry(&self, carry: &[T], steps: &mut [T]) {
        if let &[carry] = carry {
            return vectorized!(self.level, _ => steps.iter_mut().for_each(|to| *to = (self.join)(carry, *to)));
        }
        let mut repeated = [carry[0]; MIN_VECTOR_WIDTH * MIN_VECTOR_WIDTH];
        let carry = if self.width < MIN_VECTOR_WIDTH {
            let repeated = &mut repeated[..MIN_VECTOR_WIDTH * self.width];
            repeated.iter_mut().zip(carry.iter().cycle()).for_each(|(to, &from)| *to = from);
            repeated
        } else {
            carry
        };
        for step in steps.chunks_mut(carry.len()) {
            self.pace();
            step.iter_mut().zip(carry).for_each(|(to, &carry)| *to = (self.join)(carry, *to));
        }
    }
}
