//! The packed GEMM microkernel, in the style of GotoBLAS and BLIS: `C = A B`, `C += A B` or `C -= A B`.
//!
//! The caller blocks its problem and packs a K × N block of B into *panels* a few vectors wide. The
//! microkernel holds [`MR`] rows of a panel's results in registers, and adds one outer product for
//! each step of K. A is not packed. It comes as an indirection buffer, with a pointer for each row
//! and each contiguous segment of K, so a convolution needs no im2col copy. A transposed A, as in a
//! weight's gradient, has a pointer for each step of K instead.
//!
//! Each result adds its terms in the order of K, wherever it lies in a block. So neither the way
//! that threads split M and N nor the width of a vector changes any bits.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

mod dot_products;
mod element;
mod register;
mod tile;

pub use dot_products::NarrowTypes;
pub use element::{Accumulators, Element, Update};
#[cfg(target_arch = "x86_64")]
use register::{Fours, Zmm};
use register::{Multiplier, Portable, Register};

use crate::Level;
use crate::view::{Prefetcher, View};

/// Rows of the register tile. Derived: at two vectors a row, the accumulators take 12 of 16
/// registers, which leaves two for B and two for A. With 32 registers a row is four vectors.
pub const MR: usize = 6;

/// The most rows of A in one call. Guessed: enough to cover the cost of a call, and few enough that
/// their results are still in L1 for an epilogue.
pub const BAND_ROWS: usize = 4 * MR;

/// Names an [`Element`] at run time, so that the microkernel is compiled in this crate alone.
#[derive(Clone, Copy)]
pub enum ElementType {
    F32,
    F64,
    U32,
    U64,
}

/// Where the elements of A are.
#[derive(Clone, Copy)]
pub enum OperandA<'a> {
    Rows {
        /// For each segment of K, where each row's contiguous elements start.
        starts: &'a [[*mut u8; BAND_ROWS]],
        /// The length of each segment. They add up to `k`, and zeros fill the last one's last group.
        segments: &'a [usize],
        /// The likely bytes from one row to the next, if those are worth prefetching.
        row_stride: isize,
    },
    /// For each step of K, a contiguous column whose rows begin `offset` bytes past its start. Only for
    /// groups of one.
    Columns { starts: &'a [*mut u8], offset: usize },
}

/// One call of the microkernel.
#[derive(Clone, Copy)]
pub struct GemmArgs<'a> {
    pub a: OperandA<'a>,
    /// Panels one after another, each `k` by [`GemmMicrokernel::panel`].
    pub b: *mut u8,
    /// If the panels are yet to be filled, B itself, in contiguous rows of whole panels. The first tile of
    /// rows then packs it while it multiplies. Only if it [can](GemmMicrokernel::can_pack), and for whole
    /// groups.
    pub unpacked: Option<View>,
    /// `m` contiguous rows of `n`, padded to whole vectors.
    pub c: View,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub update: Update,
    /// Over memory that will be needed soon, most urgent first.
    pub prefetchers: *mut [Prefetcher],
}

#[derive(Clone, Copy)]
pub struct GemmMicrokernel {
    /// Needs the level that it was made for, and the memory that [`GemmArgs`] describes.
    pub run: unsafe fn(&GemmArgs),
    /// Columns in a panel, which BLIS calls NR. It is a power of two.
    pub panel: usize,
    /// Columns in a vector.
    pub lanes: usize,
    /// The steps of K that lie side by side for each column of a panel.
    pub group: usize,
    /// Whether it takes [`GemmArgs::unpacked`].
    pub can_pack: bool,
}

impl GemmMicrokernel {
    pub fn new(level: Level, element: ElementType) -> Self {
        macro_rules! with_registers {
            ($register:ident $(<$isa:ty>)?) => {
                match element {
                    ElementType::F32 => Self::of::<$register<$($isa,)? f32>>(),
                    ElementType::F64 => Self::of::<$register<$($isa,)? f64>>(),
                    ElementType::U32 => Self::of::<$register<$($isa,)? u32>>(),
                    ElementType::U64 => Self::of::<$register<$($isa,)? u64>>(),
                }
            };
        }
        match level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 | Level::Avx512Skylake => with_registers!(Zmm),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => with_registers!(Portable<crate::level::Avx2>),
            _ => with_registers!(Portable<crate::level::Baseline>),
        }
    }

    /// For `f32` and at most 8 `columns`, if the level's vectors are much wider. Segments of K are whole groups.
    pub fn for_few_columns(level: Level, columns: usize) -> Option<Self> {
        match (level, columns) {
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512 | Level::Avx512Skylake, ..=8) => Some(Self::with::<Fours, 2>()),
            _ => None,
        }
    }

    /// The accumulators take three quarters of the registers, and the operands the rest.
    fn of<M: Multiplier>() -> Self {
        if const { M::Register::COUNT >= 32 } { Self::with::<M, 4>() } else { Self::with::<M, 2>() }
    }

    fn with<M: Multiplier, const VECTORS: usize>() -> Self {
        Self {
            // SAFETY: the pointer's type is unsafe to call, and its caller vouches for the level and the memory.
            run: |args| unsafe {
                M::Register::enabled(
                    #[inline(always)]
                    || tile::run::<M, VECTORS>(args),
                )
            },
            panel: VECTORS * tile::lanes::<M>(),
            lanes: tile::lanes::<M>(),
            group: M::GROUP,
            can_pack: M::GROUP <= 2,
        }
    }
}
