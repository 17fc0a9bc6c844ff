//! Decides whether a GEMV is split along K.
//!
//! Threads that share the columns of a K by N matrix each read a short piece of every row, which gets
//! about half of the memory's bandwidth. With whole rows each reads one long stream. It changes the order
//! of a sum, so the parts depend on nothing but the kernel.

use rexla_ir::Kernel;
use rexla_ir::kernel::{Role, Skeleton};
use rexla_schedule::{Gemm, Operand};

/// With more rows of A, or longer ones of the matrix, it gains nothing. Measured on Zen 5.
const MAX_ROWS: i64 = 4;
const MAX_ROW_BYTES: i64 = 32 << 10;

/// A part has at least this much of the matrix, and this many of its rows for each of A's. Guessed: its
/// partial sums then cost little.
const MIN_PART_BYTES: i64 = 96 << 10;
const MIN_PART_ROWS: i64 = 64;

/// The partial sums and the kernel that adds them, if that is faster.
pub(crate) fn best(kernel: &Kernel) -> Option<[Kernel; 2]> {
    let gemm = (kernel.skeleton == Skeleton::Contract).then(|| Gemm::new(kernel))?;
    let side = usize::from(gemm.sides[1] >= gemm.sides[0]);
    let matrix = Operand::direct(kernel, gemm.operands[side]).filter(|it| it.bounds.is_empty())?;
    let along = kernel.axes_with(Gemm::SIDES[side]).iter().next_back()?;
    let (rows, row_bytes) = (gemm.sides[1 - side], gemm.sides[side] * matrix.dtype.bytes() as i64);
    let suits = matrix.index.stride(along) == Some(1)
        && kernel.extent(Role::Outer) == 1
        && rows <= MAX_ROWS
        && row_bytes <= MAX_ROW_BYTES;
    let pays = |parts: &i64| {
        let depth = gemm.depth / parts;
        suits && depth >= MIN_PART_ROWS * rows && depth.saturating_mul(row_bytes) >= MIN_PART_BYTES
    };
    [8, 4, 2].into_iter().filter(pays).find_map(|parts| gemm.split_k_evenly(parts))
}
