//! Running reductions, by blocks: an element joins the scanned totals of the blocks before its own
//! with its own block up to itself.
//!
//! A sum is thus a tree, whose error grows with the logarithm of the length. Later elements are left
//! out by selection and never by arithmetic, so a NaN or an infinity cannot reach backwards.

use rexla_ir::{DType, ReduceOp};

use super::tensor::Tensor;

/// Each element reads its whole block, and each level of blocks costs two kernels.
const BLOCK: i64 = 32;

/// Up to this many reads in all, one kernel in which each element reads its whole row is fastest.
const FEW_READS: i64 = 1 << 20;

/// Scans the middle axis of `[outer, n, inner]`. Recurses once for each factor of `BLOCK` in `n`.
pub(super) fn scan(op: ReduceOp, a: Tensor) -> Tensor {
    let [outer, n, inner] = a.dims();
    if n <= BLOCK || (outer * n * inner).saturating_mul(n) <= FEW_READS {
        return scan_directly(op, a);
    }
    let identity = op.identity(a.dtype()).number();
    let count = (n + BLOCK - 1) / BLOCK;
    let blocks = a.pad(1, 0, count * BLOCK - n, identity).reshape(&[outer * count, BLOCK, inner]);
    let totals = blocks.reduce(op, 1).reshape(&[outer, count, inner]);
    let before = scan(op, totals).pad(1, 1, -1, identity).reshape(&[outer * count, 1, inner]);
    let scanned = before.binary(op.combiner(), scan_directly(op, blocks));
    scanned.reshape(&[outer, count * BLOCK, inner]).slice(1, 0, n)
}

fn scan_directly(op: ReduceOp, a: Tensor) -> Tensor {
    let [outer, n, inner] = a.dims();
    let [i, j] = [1, 2].map(|axis| a.scope.iota(DType::S32, &[outer, n, n, inner], axis));
    let terms = j.le(i).select(a.reshape(&[outer, 1, n, inner]), op.identity(a.dtype()).number());
    terms.reduce(op, 2).reshape(&[outer, n, inner])
}
