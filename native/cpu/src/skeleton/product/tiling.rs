//! A product's prologue and epilogue: the tile programs that fetch its operands, and that finish
//! its sums.
//!
//! A block is cut into tiles, so any indexing, padding, widening or fused arithmetic happens on the
//! way, and the microkernels need know nothing of it.

use std::ops::Range;

use rexla_host::vectorized;
use rexla_host::view::store;
use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Scalar, Store, ValueId};
use rexla_runtime::{Address, Result};

use crate::Level;
use crate::arena::Arena;
use crate::simd::{self, CHUNK, CopyArgs, CopyFn, View};
use crate::skeleton::config::Config;
use crate::skeleton::grid::{Grid, even_piece};
use crate::skeleton::matrix::Matrix;
use crate::tile::{COLLIDING_BYTES, Code, Frame, Request, Shape, Span, TILE_ELEMENTS};

/// Derived: a band of attention's scores.
const SCORE_TILE_ELEMENTS: usize = 5 * TILE_ELEMENTS;

/// Some rows by some lanes.
pub(super) type Block<'a> = [&'a Range<usize>; 2];

/// A tile program over the rows and lanes of two grids.
pub(super) struct Tiling {
    pub grids: [Grid; 2],
    code: Code,
    /// Whether a tile's lanes are the block's rows.
    is_transposed: bool,
    /// The sums that the program starts from.
    given: Vec<ValueId>,
    results: usize,
    pub bytes: usize,
    pub copier: CopyFn,
}

impl Tiling {
    /// Gives `value` in tiles of at most `size`, or of `transposed` if memory runs along the rows.
    pub fn operand(
        kernel: &Kernel,
        level: Level,
        value: ValueId,
        grids: [&Grid; 2],
        [size, transposed]: [[usize; 2]; 2],
    ) -> Self {
        let dependence = kernel.dependence();
        let is_transposed = kernel.slice([value]).into_iter().any(|id| {
            let Scalar::Load { index, .. } = &kernel.value(id).scalar else { return false };
            let stride = |grid: &Grid| Kernel::stride(index, grid.last_axis()?, &dependence);
            let is_long = grids[0].side(usize::MAX).length >= CHUNK / 2;
            is_long && stride(grids[0]) == Some(1) && !matches!(stride(grids[1]), Some(0 | 1))
        });
        let shape = if is_transposed {
            Shape::new(grids[1].side(transposed[1]), grids[0].side(transposed[0]))
        } else {
            Shape::new(grids[0].side(size[0]), grids[1].side(size[1]))
        };
        let request = Request { results: vec![value], ..Request::default() };
        let (code, bytes) =
            (Code::new(kernel, level, shape, &request), kernel.value(value).dtype.bytes());
        let (grids, copier) = (grids.map(Grid::clone), simd::copy_fn(level, bytes));
        Self { grids, code, is_transposed, given: Vec::new(), results: 1, bytes, copier }
    }

    /// Starts from blocks of `sums` of at most `size`. Gives `result`, or else does the stores that need
    /// those sums.
    pub fn after(
        kernel: &Kernel,
        config: Config,
        (sums, result): (ValueId, Option<ValueId>),
        grids: [&Grid; 2],
        size: [usize; 2],
    ) -> Self {
        let is_own = |store: &&Store| {
            result.is_none()
                && (!kernel.skeleton.has_scores() || kernel.reductions(store.operands()) == [sums])
        };
        let stores = kernel.stores.iter().filter(is_own).collect();
        Self::between(kernel, config, &[sums], (result.into_iter().collect(), stores), grids, size)
    }

    /// Starts from blocks of several sums of one type, and both gives results and does stores.
    pub fn between(
        kernel: &Kernel,
        config: Config,
        sums: &[ValueId],
        (results, stores): (Vec<ValueId>, Vec<&Store>),
        grids: [&Grid; 2],
        size: [usize; 2],
    ) -> Self {
        let all: AxisSet = (0..kernel.axes.len()).collect();
        let given = sums.iter().map(|&id| {
            let consumed = kernel.value(id).scalar.consumes().expect("the sums are a reduction");
            (id, Span::Full, all.without(kernel.axes_with(consumed)))
        });
        let request = Request { given: given.collect(), results, stores, ..Request::default() };
        // Scores have values for each row, which each tile would broadcast anew.
        let is_scores = kernel.value(sums[0]).scalar.consumes() == Some(Role::Depth);
        let (level, elements) = (
            config.level,
            config.sized(if is_scores { SCORE_TILE_ELEMENTS } else { TILE_ELEMENTS }),
        );
        let across = grids[1].side(even_piece(size[1], elements, CHUNK));
        let down = grids[0].side(even_piece(size[0], elements / across.length, 1));
        let code = Code::new(kernel, level, Shape::new(down, across), &request);
        let bytes = kernel.value(sums[0]).dtype.bytes();
        let (grids, copier) = (grids.map(Grid::clone), simd::copy_fn(level, bytes));
        let (given, results) = (sums.to_vec(), request.results.len());
        Self { grids, code, is_transposed: false, given, results, bytes, copier }
    }

    /// Moves `point` to the start of a block.
    pub fn place(&self, block: Block, point: &mut [i64]) {
        self.grids[0].place(block[0].start, point);
        self.grids[1].place(block[1].start, point);
    }

    /// A block of `matrix`, if it is strided throughout.
    pub fn locate(
        &self,
        matrix: &Matrix,
        buffers: &[Address],
        block: Block,
        point: &mut [i64],
    ) -> Option<View> {
        (self.grids[0].is_one_run(block[0]) && self.grids[1].is_one_run(block[1])).then(|| {
            self.place(block, point);
            matrix.at(buffers, point)
        })
    }

    /// # Safety
    /// As for [`CopyFn`].
    pub unsafe fn copy(&self, to: View, from: View, rows: usize, lanes: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.copier)(&CopyArgs { to, from, rows, lanes }) }
    }
}

/// One thread's registers for a [`Tiling`].
pub(super) struct Tiler<'a> {
    pub tiling: &'a Tiling,
    frame: Frame<'a>,
}

impl<'a> Tiler<'a> {
    pub fn new(tiling: &'a Tiling, buffers: &'a [Address], scratch: &mut Arena) -> Result<Self> {
        Ok(Self { tiling, frame: Frame::new(&tiling.code, buffers, scratch)? })
    }

    /// Runs each tile of a block, and then `visit` with the tile's ranges inside the block.
    ///
    /// # Safety
    /// The block is in the domain, and is this thread's own if the program stores. `sums` covers
    /// it if the program starts from sums, and can be read for a chunk past any lane.
    #[inline(always)]
    unsafe fn tiles(
        &mut self,
        block: Block,
        sums: &[View],
        point: &mut [i64],
        mut visit: impl FnMut(&Frame, [Range<usize>; 2]),
    ) {
        let Tiling { grids, code, is_transposed, given, .. } = self.tiling;
        let (outer, inner) = (usize::from(*is_transposed), usize::from(!*is_transposed));
        let inside = |run: &Range<usize>, side: usize| {
            run.start - block[side].start..run.end - block[side].start
        };
        for down in grids[outer].runs(block[outer].clone(), code.shape().rows) {
            grids[outer].place(down.start, point);
            for across in grids[inner].runs(block[inner].clone(), code.shape().columns) {
                grids[inner].place(across.start, point);
                let mut tile = [inside(&down, outer), inside(&across, inner)];
                tile.swap(0, outer);
                for (given, sums) in given.iter().zip(sums) {
                    self.frame.give(*given, sums.from(tile[0].start, tile[1].start));
                }
                // SAFETY: runs fit the code's shape; the rest is the caller's promise.
                unsafe { self.frame.run(point, down.len(), across.len()) };
                visit(&self.frame, tile);
            }
        }
    }

    /// Calls `visit` with the value over each tile of a block, and the tile's ranges inside it.
    ///
    /// # Safety
    /// As for [`Tiler::tiles`].
    #[inline(always)]
    pub unsafe fn each(
        &mut self,
        block: Block,
        sums: View,
        point: &mut [i64],
        mut visit: impl FnMut(View, [Range<usize>; 2]),
    ) {
        let is_transposed = self.tiling.is_transposed;
        let result = |frame: &Frame| {
            if is_transposed { frame.result(0).transposed() } else { frame.result(0) }
        };
        // SAFETY: the caller's promise.
        unsafe { self.tiles(block, &[sums], point, |frame, tile| visit(result(frame), tile)) }
    }

    /// As [`Tiler::each`] for a program of [`Tiling::between`], with the number of each result.
    ///
    /// # Safety
    /// As for [`Tiler::tiles`].
    pub unsafe fn each_result(
        &mut self,
        block: Block,
        sums: &[View],
        point: &mut [i64],
        mut visit: impl FnMut(usize, View, [Range<usize>; 2]),
    ) {
        let results = self.tiling.results;
        let all = |frame: &Frame, tile: [Range<usize>; 2]| {
            (0..results).for_each(|number| visit(number, frame.result(number), tile.clone()));
        };
        // SAFETY: the caller's promise.
        unsafe { self.tiles(block, sums, point, all) }
    }

    /// Puts the value over a block in `to`, which holds the sums if the program starts from any.
    ///
    /// # Safety
    /// As for [`Tiler::tiles`], and `to` covers the block.
    pub unsafe fn fill(&mut self, block: Block, to: View, point: &mut [i64]) {
        let tiling = self.tiling;
        // SAFETY: the caller's promise. A result is the sums themselves or apart from them.
        unsafe {
            self.each(block, to, point, |from, [rows, lanes]| {
                let to = to.from(rows.start, lanes.start);
                if to.start != from.start {
                    tiling.copy(to, from, rows.len(), lanes.len());
                }
            });
        }
    }

    /// As [`Tiler::fill`], but gives where the value is. If the block is one tile, that is the program's own
    /// register, which may be written until the next run.
    ///
    /// # Safety
    /// As for [`Tiler::fill`]. The value follows from the sums.
    pub unsafe fn apply(&mut self, block: Block, sums: View, point: &mut [i64]) -> View {
        let Tiling { grids, code, .. } = self.tiling;
        let sides = [code.shape().rows, code.shape().columns];
        let is_one_tile =
            (0..2).all(|at| block[at].len() <= sides[at].length && grids[at].is_one_run(block[at]));
        // SAFETY: the caller's promise.
        unsafe {
            if !is_one_tile {
                self.fill(block, sums, point);
                return sums;
            }
            self.finish(block, sums, point);
        }
        self.frame.result(0)
    }

    /// Runs the epilogue on a block of finished sums.
    ///
    /// # Safety
    /// As for [`Tiler::tiles`].
    pub unsafe fn finish(&mut self, block: Block, sums: View, point: &mut [i64]) {
        // SAFETY: the caller's promise.
        unsafe { self.tiles(block, &[sums], point, |_, _| ()) }
    }
}

/// # Safety
/// The processor has the level, and the view has that many rows of `f32` lanes, padded to chunks.
pub(super) unsafe fn fill(level: Level, view: View, [rows, lanes]: [usize; 2], value: f32) {
    vectorized!(level, _ => for row in 0..rows {
        for chunk in 0..lanes.div_ceil(CHUNK) {
            // SAFETY: the caller's promise.
            unsafe { store(view.at(row, 0), chunk, [value; CHUNK]) };
        }
    });
}

/// Scratch memory for rows of `lanes`, which tile programs can read in chunks from any lane.
pub(super) fn take_rows(
    scratch: &mut Arena,
    rows: usize,
    lanes: usize,
    bytes: usize,
) -> Result<View> {
    let mut pitch = lanes.next_multiple_of(CHUNK) * bytes;
    // One more cache line avoids conflict misses.
    if pitch.is_multiple_of(COLLIDING_BYTES as usize) {
        pitch += simd::CACHE_LINE;
    }
    Ok(View::new(scratch.take(rows * pitch + CHUNK * bytes)?, pitch, bytes))
}
