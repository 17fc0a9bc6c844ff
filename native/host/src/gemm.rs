//! The packed GEMM microkernel, in the style of GotoBLAS and BLIS: `C = A B`, `C += A B` or `C -= A B`.
//!
//! The caller blocks its problem and packs a K × N block of B into *panels* a few vectors wide. The
//! microkernel holds [`MR`] rows of a panel's results in registers, and adds one outer product for
//! each step of K. A is not packed. It comes as an indirection buffer, with a pointer for each row
//! and each contiguous segment of K, so a convolution needs no im2col copy.
//!
//! Each result adds its terms in the order of K, wherever it lies in a block. So neither the way
//! that threads split M and N nor the width of a vector changes any bits.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

use fearless_simd::prelude::*;

use crate::level::Isa;
use crate::view::{Prefetcher, View, load, prefetch, store};
use crate::{Level, at_level, compiled};

/// Rows of the register tile. Derived: at two vectors a row, the accumulators take 12 of 16
/// registers, which leaves two for B and two for A. With 32 registers a row is four vectors.
pub const MR: usize = 6;

/// The most rows of A in one call. Guessed: enough to cover the cost of a call, and few enough that
/// their results are still in L1 for an epilogue.
pub const BAND_ROWS: usize = 4 * MR;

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

/// Names an [`Element`] at run time, so that the microkernel is compiled in this crate alone.
#[derive(Clone, Copy)]
pub enum ElementType {
    F32,
    F64,
    U32,
    U64,
}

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

/// One call of the microkernel.
#[derive(Clone, Copy)]
pub struct GemmArgs<'a> {
    /// The indirection buffer: for each segment of K, where each row's contiguous elements start.
    pub a: &'a [[*mut u8; BAND_ROWS]],
    /// The length of each segment. They add up to `k`.
    pub segments: &'a [usize],
    /// The likely bytes from one row of A to the next, if those are worth prefetching.
    pub a_row_stride: isize,
    /// Panels one after another, each `k` by [`GemmMicrokernel::panel`].
    pub b: *mut u8,
    /// `m` contiguous rows of `n`, padded to whole half panels.
    pub c: View,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub update: Update,
    /// Over the memory that will be packed next.
    pub prefetcher: *mut Prefetcher,
}

#[derive(Clone, Copy)]
pub struct GemmMicrokernel {
    /// Needs the level that it was made for, and the memory that [`GemmArgs`] describes.
    pub run: unsafe fn(&GemmArgs),
    /// Columns in a panel, which BLIS calls NR. It is a power of two.
    pub panel: usize,
}

impl GemmMicrokernel {
    pub fn new(level: Level, element: ElementType) -> Self {
        at_level!(level, S => match element {
            ElementType::F32 => Self::of::<S, f32>(),
            ElementType::F64 => Self::of::<S, f64>(),
            ElementType::U32 => Self::of::<S, u32>(),
            ElementType::U64 => Self::of::<S, u64>(),
        })
    }

    /// The accumulators take three quarters of the registers, and the operands the rest.
    fn of<S: Isa, T: Element<S>>() -> Self {
        if const { S::REGISTERS >= 32 } {
            Self::with::<S, T, 4, 2>()
        } else {
            Self::with::<S, T, 2, 1>()
        }
    }

    fn with<S: Isa, T: Element<S>, const VECTORS: usize, const HALF: usize>() -> Self {
        Self {
            run: compiled!(S, |simd, args| run::<S, T, VECTORS, HALF>(simd, args)),
            panel: VECTORS * T::Native::LEN,
        }
    }
}

/// The loops around the register tile. The same [`MR`] rows of A meet every panel, so they stay in
/// L1 while the panels stream from L2.
///
/// # Safety
/// As for [`GemmMicrokernel::run`].
#[inline(always)]
unsafe fn run<S: Isa, T: Element<S>, const VECTORS: usize, const HALF: usize>(
    simd: S,
    args: &GemmArgs,
) {
    let panel = VECTORS * T::Native::LEN;
    for row in (0..args.m).step_by(MR) {
        for column in (0..args.n).step_by(panel) {
            let at = (row, column);
            // SAFETY: the tile starts inside C, and covers at most a panel.
            unsafe {
                match (args.m - row, args.n - column > panel / 2) {
                    (5.., true) => tile::<S, T, MR, VECTORS, VECTORS>(simd, args, at),
                    (3.., true) => tile::<S, T, 4, VECTORS, VECTORS>(simd, args, at),
                    (_, true) => tile::<S, T, 2, VECTORS, VECTORS>(simd, args, at),
                    (3.., false) => tile::<S, T, MR, HALF, VECTORS>(simd, args, at),
                    (_, false) => tile::<S, T, 2, HALF, VECTORS>(simd, args, at),
                }
            }
        }
    }
}

/// One register tile, from a panel that is `PANEL` vectors wide. Missing rows repeat the last.
///
/// # Safety
/// As for [`GemmMicrokernel::run`], with `first` and `column` inside C.
#[inline(always)]
unsafe fn tile<
    S: Isa,
    T: Element<S>,
    const ROWS: usize,
    const VECTORS: usize,
    const PANEL: usize,
>(
    simd: S,
    args: &GemmArgs,
    (first, column): (usize, usize),
) {
    let mut sums = Accumulators::<S, T, ROWS, VECTORS>::new(simd);
    let mut panel = args.b.wrapping_add(column * args.k * size_of::<T>());
    let (c, rows) = (args.c.from(first, column), args.m - first);
    for row in 0..ROWS {
        prefetch(c.at(row, 0));
    }
    // The next rows of A are too short for the hardware prefetcher to notice in time. Each of the
    // first few panels prefetches one of them.
    let number = column / (PANEL * T::Native::LEN);
    let next = (MR + number.min(MR - 1)) as isize * args.a_row_stride;
    // SAFETY: reads stay within the segments of A and within the panel, and writes
    // within the padded output.
    unsafe {
        for (starts, &depth) in args.a.iter().zip(args.segments) {
            let mut a = [panel; ROWS];
            for row in 0..ROWS {
                a[row] = *starts.get_unchecked(first + row.min(rows - 1));
            }
            macro_rules! step {
                ($step:expr) => {
                    sums.add(simd, &a, $step, load(panel, 0));
                    panel = panel.wrapping_add(PANEL * size_of::<T::Native>());
                };
            }
            // Unrolling by four shares the loop's overhead and the rows' address arithmetic.
            macro_rules! unrolled {
                (|$step:ident| $prefetch:expr) => {
                    for four in 0..depth / 4 {
                        let $step = 4 * four;
                        $prefetch;
                        step!($step);
                        step!($step + 1);
                        step!($step + 2);
                        step!($step + 3);
                    }
                };
            }
            if (*args.prefetcher).is_done() {
                let next = a[0].wrapping_offset(next);
                unrolled!(|step| prefetch(next.wrapping_add(step * size_of::<T>())));
            } else {
                let mut prefetcher = *args.prefetcher;
                unrolled!(|_step| prefetcher.advance());
                *args.prefetcher = prefetcher;
            }
            for last in depth & !3..depth {
                step!(last);
            }
        }
        sums.write(c, rows, args.update);
    }
}
