//! The arithmetic of a microkernel, and the tile of registers that it adds into.

use fearless_simd::prelude::*;

use crate::level::Isa;
use crate::view::{View, load, store};

/// A type that products accumulate in.
pub trait Element<S: Isa>: SimdElement {
    /// One register.
    type Native: SimdBase<S, Element = Self>;

    /// `x * y + z`, fused where the hardware has an FMA.
    fn multiply_add(x: Self::Native, y: Self::Native, z: Self::Native) -> Self::Native;
}

macro_rules! element {
    ($($type:ident: $native:ident),* => |$x:ident, $y:ident, $z:ident| $multiply_add:expr) => {$(
        impl<S: Isa> Element<S> for $type {
            type Native = S::$native;

            #[inline(always)]
            fn multiply_add($x: S::$native, $y: S::$native, $z: S::$native) -> S::$native {
                $multiply_add
            }
        }
    )*};
}
element!(i32: i32s, u32: u32s, i64: i64s, u64: u64s => |x, y, z| x * y + z);
element!(f32: f32s, f64: f64s => |x, y, z| x.mul_add(y, z));

/// What happens to C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    Assign,
    Add,
    Subtract,
}

impl Update {
    /// For a sum that comes in several blocks of K.
    #[inline(always)]
    pub fn add_if(is_begun: bool) -> Self {
        if is_begun { Self::Add } else { Self::Assign }
    }
}

/// The register tile: `ROWS` by `VECTORS` partial results, whose lanes are columns.
pub struct Accumulators<S: Isa, T: Element<S>, const ROWS: usize, const VECTORS: usize>(
    pub [[T::Native; VECTORS]; ROWS],
);

impl<S: Isa, T: Element<S>, const ROWS: usize, const VECTORS: usize>
    Accumulators<S, T, ROWS, VECTORS>
{
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self([[T::Native::splat(simd, T::default()); VECTORS]; ROWS])
    }

    /// Adds the outer product of column `k` of A with a row of B.
    ///
    /// # Safety
    /// Each row of A has an element at `k`.
    #[inline(always)]
    pub unsafe fn add(&mut self, simd: S, a: &[*mut u8; ROWS], k: usize, b: [T::Native; VECTORS]) {
        for row in 0..ROWS {
            // SAFETY: the caller's promise.
            let factor = T::Native::splat(simd, unsafe { load::<T>(a[row], k) });
            for at in 0..VECTORS {
                self.0[row][at] = T::multiply_add(factor, b[at], self.0[row][at]);
            }
        }
    }

    /// Updates the first `rows` rows of `c`.
    ///
    /// # Safety
    /// `c` has that many rows of `VECTORS` vectors.
    #[inline(always)]
    pub unsafe fn write(&self, c: View, rows: usize, update: Update) {
        for row in 0..ROWS {
            let (c, sums) = (c.at(row, 0), self.0[row]);
            // SAFETY: the caller's promise.
            unsafe {
                match update {
                    _ if row >= rows => {}
                    Update::Assign => {
                        for at in 0..VECTORS {
                            store(c, at, sums[at]);
                        }
                    }
                    Update::Add => {
                        for at in 0..VECTORS {
                            store(c, at, load::<T::Native>(c, at) + sums[at]);
                        }
                    }
                    Update::Subtract => {
                        for at in 0..VECTORS {
                            store(c, at, load::<T::Native>(c, at) - sums[at]);
                        }
                    }
                }
            }
        }
    }
}
