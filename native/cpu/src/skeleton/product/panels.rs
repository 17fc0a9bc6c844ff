//! A block of `f32` that a kernel computes and then multiplies, kept as GEMM panels so that it can be
//! either operand without another copy.

use std::ops::Range;

use rexla_host::gemm::OperandA;
use rexla_runtime::Result;

use super::indirection::Rows;
use crate::arena::Arena;
use crate::simd::{BAND_ROWS, CopyArgs, CopyFn, GemmArgs, GemmMicrokernel, Update, View};
use crate::skeleton::grid::pieces;

const BYTES: usize = size_of::<f32>();

pub(super) struct Panels {
    microkernel: GemmMicrokernel,
    start: *mut u8,
    rows: usize,
    /// The indirection buffer of [`Panels::as_rows`], with a segment for each panel.
    starts: Vec<[*mut u8; BAND_ROWS]>,
    segments: Vec<usize>,
}

impl Panels {
    pub fn new(
        microkernel: GemmMicrokernel,
        [rows, columns]: [usize; 2],
        scratch: &mut Arena,
    ) -> Result<Self> {
        let bytes = rows * columns.next_multiple_of(microkernel.panel) * BYTES;
        let start = scratch.take(bytes)?;
        // SAFETY: the memory was just taken. Leftovers in the padding could be denormal, and so slow.
        unsafe { start.write_bytes(0, bytes) };
        Ok(Self { microkernel, start, rows, starts: Vec::new(), segments: Vec::new() })
    }

    /// From an element to the end of its panel.
    fn view(&self, row: usize, column: usize) -> View {
        let (width, within) = (self.microkernel.panel, column & (self.microkernel.panel - 1));
        let start = self.start.wrapping_add((column - within) * self.rows * BYTES);
        View::new(start, width * BYTES, BYTES).from(row, within)
    }

    /// # Safety
    /// The ranges are inside the block, and `from` covers them.
    pub unsafe fn write(&mut self, copier: CopyFn, from: View, [rows, lanes]: [Range<usize>; 2]) {
        let mut column = lanes.start;
        while column < lanes.end {
            let end = lanes.end.min((column | (self.microkernel.panel - 1)) + 1);
            let (to, from) = (self.view(rows.start, column), from.from(0, column - lanes.start));
            // SAFETY: the caller's promise, and the piece is inside one panel.
            unsafe { copier(&CopyArgs { to, from, rows: rows.len(), lanes: end - column }) };
            column = end;
        }
    }

    /// The band that starts at the row `first`, as an A.
    pub fn as_rows(&mut self, first: usize, columns: usize) -> Rows<'_> {
        self.starts.clear();
        self.segments.clear();
        for panel in pieces(0..columns, self.microkernel.panel) {
            let view = self.view(first, panel.start);
            self.starts.push(std::array::from_fn(|row| view.at(row, 0)));
            self.segments.push(panel.len());
        }
        Rows::Indirect(OperandA::Rows {
            starts: &self.starts,
            segments: &self.segments,
            row_stride: 0,
        })
    }

    /// Adds to `c` the product of `a` with the first `k` rows and `n` columns.
    ///
    /// # Safety
    /// `a` is at most a band of `m` contiguous rows of `k`, and `c` is `m` by `n`, padded to vectors.
    pub unsafe fn add_product(&self, a: View, c: View, [m, n, k]: [usize; 3]) {
        let starts = [std::array::from_fn(|row| a.at(row, 0))];
        for panel in pieces(0..n, self.microkernel.panel) {
            let args = GemmArgs {
                a: OperandA::Rows { starts: &starts, segments: &[k], row_stride: 0 },
                unpacked: None,
                b: self.view(0, panel.start).start,
                c: c.from(0, panel.start),
                m,
                n: panel.len(),
                k,
                update: Update::Add,
                prefetchers: &mut [],
            };
            // SAFETY: the caller's promise.
            unsafe { (self.microkernel.run)(&args) };
        }
    }
}
