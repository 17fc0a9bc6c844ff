//! Bytes of one signedness on VNNI, which multiplies only unsigned ones by signed ones. B is packed with
//! its top bits inverted, which moves each element by 128, and each result is corrected by 128 times the sum
//! of its row of A.

use rexla_host::gemm::{GemmArgs, OperandA};
use rexla_host::vectorized;

use crate::Level;

#[derive(Clone, Copy)]
pub(super) struct ZeroPoint {
    pub level: Level,
    pub is_signed: bool,
}

impl ZeroPoint {
    pub fn shift(self, panels: &mut [u8]) {
        vectorized!(self.level, _ => panels.iter_mut().for_each(|byte| *byte ^= 0x80));
    }

    /// # Safety
    /// The microkernel has just run with these arguments.
    pub unsafe fn correct(self, args: &GemmArgs) {
        let OperandA::Rows { starts, segments, .. } = args.a else {
            unreachable!("bytes are read along their rows")
        };
        // A signed byte with its top bit inverted is unsigned, and 128 greater.
        let (flip, excess, factor) =
            if self.is_signed { (0x80, 128 * args.k as i32, -128) } else { (0, 0, 128) };
        vectorized!(self.level, _ => for row in 0..args.m {
            let mut sum = -excess;
            for (starts, &length) in starts.iter().zip(segments) {
                // SAFETY: the caller's promise.
                let terms = unsafe { std::slice::from_raw_parts(starts[row], length) };
                sum = terms.iter().fold(sum, |sum, &byte| sum.wrapping_add(i32::from(byte ^ flip)));
            }
            // SAFETY: the caller's promise.
            let results = unsafe { std::slice::from_raw_parts_mut(args.c.at(row, 0).cast::<i32>(), args.n) };
            results.iter_mut().for_each(|it| *it = it.wrapping_add(sum.wrapping_mul(factor)));
        });
    }
}
