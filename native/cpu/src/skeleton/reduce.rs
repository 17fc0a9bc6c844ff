//! The general schedule of a kernel that reduces: `Reduce`, `Rows`, and products too thin for GEMM.
//!
//! One side of the tile is an axis that is reduced and the other an axis that is kept. A task is
//! one position of the tile along the kept axes. It makes each pass over the reduced axes in turn,
//! and then stores what belongs to whole rows. Arithmetic that a later pass needs again is kept in
//! scratch memory, if the rows are short enough for that to stay in cache.

use rexla_host::interrupt::Pacer;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Scalar, Store, ValueId};
use rexla_ir::{Kernel, ReduceOp};
use rexla_runtime::{Address, Result};
use smallvec::SmallVec;

use super::config::Config;
use super::grid::{Grid, Point};
use super::layout::Traffic;
use super::partials::Partials;
use super::passes::{add_prefetches, keep};
use crate::Level;
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::simd::{self, CACHE_LINE, Direction, ReduceArgs, ReduceFn};
use crate::tile::{Code, Frame, Request, Shape, Side, Span};

struct Reduction {
    value: ValueId,
    bytes: usize,
    /// The pass that computes it, and its operands among that pass's results.
    pass: usize,
    operands: [usize; 2],
    reduce: ReduceFn,
    combine: ReduceFn,
}

struct Pass {
    code: Code,
    /// The kept values that it writes or reads, each with its offset among a tile's.
    kept: Vec<(ValueId, usize)>,
}

pub(crate) struct Reduce {
    axes: usize,
    direction: Direction,
    outer: (Grid, Side),
    inner: (Grid, Side),
    reductions: Vec<Reduction>,
    passes: Vec<Pass>,
    /// The size of the values kept for one tile.
    kept_bytes: usize,
    /// The stores that do not depend on a reduced axis, over a tile of the kept side alone.
    finish: Option<Code>,
}

impl Reduce {
    pub fn new(kernel: &Kernel, config: Config) -> Self {
        let level = config.level;
        let inner_axes = kernel.axes_with(Role::Inner);
        let all: AxisSet = (0..kernel.axes.len()).collect();
        let outer_axes = all.without(inner_axes);
        let (row_stores, last_stores): (Vec<&Store>, _) =
            kernel.stores.iter().partition(|store| store.index.axes().intersects(inner_axes));
        let (reductions, mut requests) = passes(kernel, level);
        if !row_stores.is_empty() {
            requests.push(Request { stores: row_stores, ..Request::default() });
        }

        let (direction, shape) = Traffic::new(kernel).reduce_shape(&requests, config);
        let (outer, inner, span) = match direction {
            Direction::Across => (shape.rows, shape.columns, Span::Rows),
            Direction::Down => (shape.columns, shape.rows, Span::Columns),
        };
        let outer = (Grid::new(kernel, outer_axes.iter(), &[outer]), outer);
        let inner = (Grid::new(kernel, inner_axes.iter(), &[inner]), inner);

        let totals = |span| reductions.iter().map(move |it| (it.value, span, outer_axes));
        let (kept, kept_bytes) = keep(kernel, config, shape, inner.0.count, &mut requests);
        if direction == Direction::Across && config.overflows_cache(kernel, 1) {
            add_prefetches(kernel, shape, &mut requests);
        }
        let passes = requests.into_iter().zip(kept).map(|(mut request, kept)| {
            request.given.extend(totals(span));
            if direction == Direction::Down {
                request.sums.clear();
            }
            Pass { code: Code::new(kernel, level, shape, &request), kept }
        });
        let passes = passes.collect();
        let finish = (!last_stores.is_empty()).then(|| {
            let given = totals(Span::Full).collect();
            let request = Request { given, stores: last_stores, ..Request::default() };
            Code::new(kernel, level, Shape::new(Side::NONE, outer.1), &request)
        });
        let axes = kernel.axes.len();
        Self { axes, direction, outer, inner, reductions, passes, kept_bytes, finish }
    }

    pub fn tasks(&self) -> usize {
        self.outer.0.count
    }

    /// # Safety
    /// As for [`super::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        let Self { direction, outer: (outer, outer_side), inner: (inner, inner_side), .. } = self;
        let codes = self.passes.iter().map(|pass| &pass.code).chain(&self.finish);
        let mut frames = SmallVec::<[Frame; 4]>::new();
        for code in codes {
            frames.push(Frame::new(code, buffers, scratch)?);
        }
        let mut partials = SmallVec::<[Partials; 4]>::new();
        for Reduction { value, bytes, combine, .. } in &self.reductions {
            let tree = Partials::new(*combine, inner.count, outer_side.length, *bytes, scratch)?;
            frames.iter_mut().for_each(|frame| frame.relocate(*value, tree.total()));
            partials.push(tree);
        }
        let kept = scratch.take(self.kept_bytes * inner.count)?;
        let mut point = Point::from_elem(0, self.axes);
        let (mut pacer, tile_elements) = (Pacer::default(), outer_side.length * inner_side.length);
        for task in tasks {
            outer.place(task, &mut point);
            let results = outer.covered(*outer_side, &point);
            for (number, (pass, frame)) in self.passes.iter().zip(&mut frames).enumerate() {
                for tile in 0..inner.count {
                    pacer.step(tile_elements);
                    inner.place(tile, &mut point);
                    let (rows, lanes) = match (direction, inner.covered(*inner_side, &point)) {
                        (Direction::Across, terms) => (results, terms),
                        (Direction::Down, terms) => (terms, results),
                    };
                    for &(value, offset) in &pass.kept {
                        frame.relocate(value, kept.wrapping_add(tile * self.kept_bytes + offset));
                    }
                    // SAFETY: the tile is in this task's part of the domain. Totals and kept values
                    // are padded like registers, and earlier passes have filled those that it reads.
                    unsafe { frame.run(&point, rows, lanes) };
                    let reductions = self.reductions.iter().zip(&mut partials);
                    for (reduction, tree) in reductions.filter(|(it, _)| it.pass == number) {
                        let operands = reduction.operands.map(|operand| frame.result(operand));
                        let is_summed = pass.code.is_summed(reduction.operands[0]);
                        let lanes = if is_summed { CACHE_LINE / reduction.bytes } else { lanes };
                        let args = ReduceArgs {
                            direction: *direction,
                            out: tree.next(),
                            operands,
                            rows,
                            lanes,
                        };
                        // SAFETY: results cover the tile in whole chunks, and the tree was made for
                        // this many tiles and results.
                        unsafe {
                            (reduction.reduce)(&args);
                            tree.push(results, tile + 1 == inner.count);
                        }
                    }
                }
            }
            if let Some(finish) = frames.get_mut(self.passes.len()) {
                // SAFETY: every total is ready, and these rows are this task's.
                unsafe { finish.run(&point, 1, results) };
            }
        }
        Ok(())
    }
}

/// The tile of a kernel that has no stores along its reduced axes.
pub(super) fn tile(kernel: &Kernel, config: Config) -> (Direction, Shape) {
    Traffic::new(kernel).reduce_shape(&passes(kernel, config.level).1, config)
}

/// The kernel's reductions, and for each pass over the reduced axes a request for their operands.
fn passes(kernel: &Kernel, level: Level) -> (Vec<Reduction>, Vec<Request<'_>>) {
    let (mut reductions, mut requests) = (Vec::new(), Vec::new());
    for (pass, values) in kernel.passes().into_iter().enumerate() {
        let (mut results, mut sums) = (Vec::new(), Vec::new());
        for value in values {
            let (dtype, scalar) = (kernel.value(value).dtype, &kernel.value(value).scalar);
            let op = if let Scalar::Reduce(op, _) = scalar { Some(*op) } else { None };
            let first = results.len();
            results.extend(scalar.operands());
            sums.extend((op == Some(ReduceOp::Sum)).then_some((first, dtype)));
            reductions.push(Reduction {
                value,
                bytes: dtype.bytes(),
                pass,
                operands: [first, results.len() - 1],
                reduce: simd::reduce_fn(level, op, dtype),
                combine: simd::reduce_fn(level, op.or(Some(ReduceOp::Sum)), dtype),
            });
        }
        requests.push(Request { results, sums, ..Request::default() });
    }
    (reductions, requests)
}
