//! GEMM on matrix views: the blocking and packing around [`rexla_host::gemm`]'s microkernel, which
//! the CPU device's `dot` and `conv` run too.
//!
//! A complex product is a real one of twice the K, by the 1m method: each row of B is packed twice,
//! the second time multiplied by `i`, and meets the interleaved parts of A. The blocks of K depend
//! on K alone, so threads may split C anywhere and change no bits.

use rexla_host::gemm::{self, BAND_ROWS, ElementType, GemmArgs, GemmMicrokernel, MR, OperandA};
use rexla_host::interrupt::Pacer;
use rexla_host::vector::*;
use rexla_host::{Result, Scratch, vectorized};

use crate::context::Context;
use crate::scalar::Scalar;
use crate::vector::{load, store};
use crate::view::{MatMut, MatRef};

/// The most real terms in a block of K, which BLIS calls KC. Guessed. Changing it changes results.
const MAX_BLOCK_K: usize = 128;

/// The size of a packed block of B. Guessed: well within any L2, and narrow enough that a matrix of
/// a few hundred columns gives several tasks.
const PACKED_BYTES: usize = 64 << 10;

/// A task of fewer rows would not repay packing its own copy of B. Guessed.
const MIN_TASK_ROWS: usize = 8 * MR;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Update {
    Assign,
    Subtract,
    /// Only the lower triangle is needed, as in SYRK. What lies above it may or may not be touched.
    SubtractLower,
}

/// Updates `c` with `a b`.
pub(crate) fn gemm<T: Scalar>(
    c: MatMut<T>,
    update: Update,
    a: MatRef<T>,
    b: MatRef<T>,
    cx: Context,
) -> Result<()> {
    let (m, n, k) = (c.rows(), c.columns(), a.columns());
    assert!((a.rows(), b.rows(), b.columns()) == (m, k, n));
    let element = if size_of::<T::Part>() == 4 { ElementType::F32 } else { ElementType::F64 };
    let microkernel = GemmMicrokernel::new(cx.level, element);
    let panel = microkernel.panel / T::PARTS;
    let block_k = k.div_ceil(k.div_ceil(MAX_BLOCK_K / T::PARTS).max(1)).max(1);
    let width = PACKED_BYTES / (block_k * T::PARTS * panel * size_of::<T>()) * panel;
    let cx = cx.for_work((m * n).saturating_mul(k * T::PARTS * T::PARTS));
    // About four tasks for each thread even out their finish. One thread needs no split.
    let row_splits = (4 * cx.threads - 3).div_ceil(n.div_ceil(width).max(1));
    let height = m.div_ceil(row_splits).next_multiple_of(MR).max(MIN_TASK_ROWS);
    let tasks = (c.column_blocks(width))
        .flat_map(|(column, c)| c.row_blocks(height).map(move |(row, c)| (row, column, c)));
    cx.try_each(tasks, |(row, column, mut c)| {
        let columns = c.columns();
        // The columns that a task's first rows need, in the half panels that the microkernel writes.
        let needed = |rows: usize| match update {
            Update::SubtractLower => {
                (row + rows).saturating_sub(column).next_multiple_of(panel / 2).min(columns)
            }
            _ => columns,
        };
        let a = a.submatrix(row..row + c.rows(), ..);
        let b = b.submatrix(.., column..column + needed(c.rows()));
        let packed = block_k * T::PARTS * b.columns().next_multiple_of(panel);
        let mut scratch = Scratch::new::<T>(packed + BAND_ROWS * panel / 2)?;
        let (packed, edge) = scratch.elements_mut::<T>().split_at_mut(packed);
        let mut pacer = Pacer::default();
        for start in (0..k.max(1)).step_by(block_k) {
            let terms = start..k.min(start + block_k);
            let (a, b) = (a.submatrix(.., terms.clone()), b.submatrix(terms, ..));
            vectorized!(cx.level, simd => for column in (0..b.columns()).step_by(panel) {
                let to = &mut packed[column * b.rows() * T::PARTS..];
                pack(simd, b.submatrix(.., column..), panel, to);
            });
            let update = match update {
                Update::Assign => gemm::Update::add_if(start > 0),
                Update::Subtract | Update::SubtractLower => gemm::Update::Subtract,
            };
            for (first, mut c) in c.reborrow().row_blocks(BAND_ROWS) {
                pacer.step(c.rows() * columns * b.rows() / MAX_LANES + b.rows());
                let end = first + c.rows();
                let (a, c) = (a.submatrix(first..end, ..), c.submatrix(.., ..needed(end)));
                multiply_band(microkernel, c, update, a, packed, edge);
            }
        }
        Ok(())
    })
}

/// Updates up to [`BAND_ROWS`] rows of `c` with `a` times packed panels. The microkernel writes
/// whole half panels, so the columns after the last of those go through `edge`.
fn multiply_band<T: Scalar>(
    microkernel: GemmMicrokernel,
    mut c: MatMut<T>,
    update: gemm::Update,
    a: MatRef<T>,
    packed: &[T],
    edge: &mut [T],
) {
    let (m, n, k) = (c.rows(), c.columns(), a.columns() * T::PARTS);
    let (panel, half) = (microkernel.panel / T::PARTS, microkernel.panel / T::PARTS / 2);
    assert!(m == a.rows() && m <= BAND_ROWS && k * n.next_multiple_of(panel) <= packed.len());
    let a = a.raw::<T::Part>();
    let rows = [std::array::from_fn(|row| a.at(row, 0))];
    let run = |c: MatMut<T>, column: usize, update| {
        let b = packed.as_ptr().wrapping_add((column - column % panel) * k + column % panel);
        let args = GemmArgs {
            a: OperandA::Rows { starts: &rows, segments: &[k], row_stride: a.row_stride },
            unpacked: None,
            b: b.cast_mut().cast(),
            c: c.view().raw::<T::Part>(),
            m,
            n: c.columns() * T::PARTS,
            k,
            update,
            prefetchers: &mut [],
        };
        // SAFETY: packing has checked the level. A is `m` by `k`, and `packed` has the panels of all
        // `n` columns. `c` is `m` rows of whole half panels, and only this call reaches it.
        #[allow(unsafe_code, reason = "the microkernel takes raw pointers")]
        unsafe {
            (microkernel.run)(&args);
        }
    };
    let whole = n - n % half;
    if whole > 0 {
        run(c.submatrix(.., ..whole), 0, update);
    }
    if whole < n {
        let mut edge = MatMut::new(&mut edge[..m * half], half);
        run(edge.reborrow(), whole, gemm::Update::Assign);
        for row in 0..m {
            let pairs = c.row(row)[whole..].iter_mut().zip(&*edge.row(row));
            match update {
                gemm::Update::Assign => pairs.for_each(|(to, &sum)| *to = sum),
                gemm::Update::Add => pairs.for_each(|(to, &sum)| *to = *to + sum),
                gemm::Update::Subtract => pairs.for_each(|(to, &sum)| *to = *to - sum),
            }
        }
    }
}

/// Packs the first `width` columns of `b` as one panel, with zeros for any that it lacks. The width
/// is whole vectors.
#[inline(always)]
pub(crate) fn pack<T: Scalar, S: Simd>(simd: S, b: MatRef<T>, width: usize, panel: &mut [T]) {
    let columns = b.columns().min(width);
    let rows = panel[..b.rows() * T::PARTS * width].chunks_exact_mut(T::PARTS * width);
    for (row, to) in rows.enumerate() {
        let ((to, times_i), from) = (to.split_at_mut(width), &b.row(row)[..columns]);
        if columns == width {
            for (to, from) in to.chunks_exact_mut(T::WIDTH).zip(from.chunks_exact(T::WIDTH)) {
                store(load(simd, from), to);
            }
        } else {
            to.fill(T::from_real(0.0));
            to[..columns].copy_from_slice(from);
        }
        for (times_i, to) in times_i.chunks_exact_mut(T::WIDTH).zip(to.chunks_exact(T::WIDTH)) {
            store(T::times_i(load(simd, to)), times_i);
        }
    }
}
