//! The Fourier transform of each row, in O(n log n) for any length.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_complex::Complex;
use rexla_ir::{DType, TensorType};
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

use crate::error::{at_least, zeros};
use crate::workers::rows_per_piece;
use crate::{Result, Workers, last_extent};

/// A bound on the elements that planning holds at once, for each element of a row. The worst case
/// is Bluestein's method: a padded transform of under 4 times the length, with its twiddles, its
/// multipliers and the scratch to make those.
const PLAN_ELEMENTS: usize = 16;

pub(crate) enum Transform {
    Single(Arc<dyn Fft<f32>>),
    Double(Arc<dyn Fft<f64>>),
}

impl Transform {
    pub fn new(ty: &TensorType, inverse: bool) -> Result<Self> {
        let length = last_extent(ty);
        // The planner aborts if an allocation fails, so first see that there is room.
        std::hint::black_box(zeros::<u8>(length.saturating_mul(PLAN_ELEMENTS * ty.dtype.bytes()))?);
        let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
        Ok(match ty.dtype {
            DType::C64 => Self::Single(FftPlanner::new().plan_fft(length, direction)),
            _ => Self::Double(FftPlanner::new().plan_fft(length, direction)),
        })
    }

    pub fn run(&self, input: &[u8], output: &mut [u8], workers: Workers) -> Result<()> {
        match self {
            Self::Single(plan) => rows(&**plan, cast_slice(input), cast_slice_mut(output), workers),
            Self::Double(plan) => rows(&**plan, cast_slice(input), cast_slice_mut(output), workers),
        }
    }
}

fn rows<T: FftNum + Pod>(
    plan: &dyn Fft<T>,
    input: &[Complex<T>],
    output: &mut [Complex<T>],
    workers: Workers,
) -> Result<()> {
    let piece = rows_per_piece(plan.len()) * plan.len();
    let length = T::from_usize(plan.len()).expect("a float holds any length, rounded");
    workers.each_with(input.chunks(piece).zip(output.chunks_mut(piece)), |scratch, (from, to)| {
        to.copy_from_slice(from);
        plan.process_with_scratch(to, at_least(scratch, plan.get_inplace_scratch_len())?);
        if plan.fft_direction() == FftDirection::Inverse {
            to.iter_mut().for_each(|element| *element = element.unscale(length));
        }
        Ok(())
    })
}
