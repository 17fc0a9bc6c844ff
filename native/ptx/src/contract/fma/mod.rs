//! Products by fused multiply-adds, for every card and type: a thread holds a patch in registers.
//!
//! Loaders bring slabs of both operands into shared memory. There are two stages, so the next slab
//! is fetched while this one is multiplied, and one barrier a slab is enough.

mod loader;
mod tile;

use rexla_ir::Index;
use rexla_ir::kernel::{Role, Scalar};
use rexla_schedule::{Gemm, Span};

use self::loader::Loader;
use self::tile::{SHALLOWEST, Tile};
use super::split;
use super::work::Work;
use crate::body::Body;
use crate::builder::{Array, Grid, Place, VECTOR_BYTES, Val};
use crate::index::{div_ceil, split};
use crate::tensor::{Results, epilogue};
use crate::{Gpu, cost};

/// Terms in each block of a float sum. Blocks take a second set of accumulators, so a large tile
/// goes without them up to the longest chain, and past that a smaller tile is used.
const CHAIN_BLOCK: i64 = 1 << 8;
const LONGEST_CHAIN: i64 = 1 << 14;

/// The cycles of a slab whose loads nothing hides.
const LATENCY: f64 = 600.0;

/// Into how many parts to split each sum.
pub fn parts(gemm: &Gemm, gpu: &Gpu) -> i64 {
    split::choose(gemm, gpu, |parts| {
        let terms = gemm.terms_in(parts);
        let tile = tile_for(gemm, parts, terms);
        let (rounds, depth) =
            (split::rounds(gemm.tiles(tile.block) * parts, gpu), tile.depth(terms));
        // A multiprocessor runs 128 lanes in a cycle.
        let slab = rounds as f64 * (tile.instructions() * depth) as f64 / 128.0;
        div_ceil(terms, depth) as f64 * slab.max(LATENCY)
    })
}

fn tile_for(gemm: &Gemm, copies: i64, terms: i64) -> Tile {
    let is_long = gemm.accumulator().is_float() && terms > LONGEST_CHAIN;
    Tile::choose(gemm, copies, if is_long { 2 } else { 1 })
}

/// One block's tile, as one of its threads sees it. Pairs are for the left axes, then the right.
struct Block<'a> {
    body: &'a Body<'a>,
    tile: Tile,
    /// Contracted points in a slab.
    depth: i64,
    /// Accumulators in the widest access.
    vector: i64,
    sides: [Span; 2],
    work: Work,
    thread: Index,
    /// The thread's row and column among the block's threads.
    seat: [Index; 2],
}

pub fn emit(body: &Body, gemm: &Gemm) -> Grid {
    let (b, kernel) = (body.b, body.kernel);
    let (dtype, operands, contracted) = (gemm.accumulator(), gemm.operands, gemm.terms());
    let sums_over = |terms| dtype.is_float() && contracted > terms;
    let tile = tile_for(gemm, 1, contracted);
    let is_blocked = sums_over(if tile.results() <= 16 { 4 * CHAIN_BLOCK } else { LONGEST_CHAIN });
    let grid = Grid { blocks: gemm.tiles(tile.block), threads: tile.thread_count() };

    // Prefetching takes a second copy of the operands' bodies, and registers for their loads.
    let operand_values = kernel.slice(operands.iter().copied());
    let is_light = cost::copies(kernel, operand_values.iter().copied()) >= 16;
    let depth = if is_light { tile.depth(contracted) } else { SHALLOWEST };
    let loads =
        operand_values.iter().filter(|&&id| matches!(kernel.value(id).scalar, Scalar::Load { .. }));
    if tile.results() == 64 && is_light && loads.count() <= 2 {
        b.fit_blocks(2);
    }

    let block = Block::new(body, gemm, tile, depth, grid);
    let left = Loader::new(&block, 0, operands[0], 0);
    let right = Loader::new(&block, 1, operands[1], left.end());
    let shared = b.shared_array(dtype, right.end());
    let loaders = [left, right];

    let slabs = div_ceil(contracted, depth);
    let prefetches = is_light && slabs > 1;
    let shares = |slab: &Index, stage: &Index| {
        loaders.each_ref().map(|loader| (loader, loader.share(slab, stage)))
    };
    let load = |slab: &Index| {
        let shares = shares(slab, &slab.modulo(2));
        shares.iter().for_each(|(loader, share)| loader.deposit(shared, share));
        b.barrier();
    };
    let step = |slab: &Index, sums: &[Val]| {
        if !prefetches {
            load(slab);
            return block.multiply(shared, &loaders, &slab.modulo(2), sums);
        }
        // The last step fetches its own slab again, which is cheaper than a branch.
        let next = slab.clone() + 1;
        let shares = shares(&b.clamp(&next, slabs).0, &next.modulo(2));
        shares.iter().for_each(|(loader, share)| loader.prefetch(share));
        let sums = block.multiply(shared, &loaders, &slab.modulo(2), sums);
        shares.iter().for_each(|(loader, share)| loader.deposit(shared, share));
        b.barrier();
        sums
    };

    if prefetches {
        load(&0.into());
    }
    let zeros = vec![Val::int(dtype, 0); tile.results() as usize];
    let sums = if is_blocked {
        block.sum_in_blocks(slabs, &zeros, step)
    } else {
        b.fold(slabs, &zeros, |slab, sums| step(&slab, &sums))
    };
    block.finish(gemm, &sums);
    grid
}

impl<'a> Block<'a> {
    fn new(body: &'a Body<'a>, gemm: &Gemm, tile: Tile, depth: i64, grid: Grid) -> Self {
        let (block, thread) = body.b.block_and_thread(grid);
        // A warp is 4 by 8 threads, so that each of its shared loads covers at most 128 bytes.
        let [rows, columns] = tile.threads();
        let [warp_y, warp_x, y, x] = split(&thread, [rows / 4, columns / 8, 4, 8]);
        Self {
            body,
            tile,
            depth,
            vector: VECTOR_BYTES / gemm.accumulator().bytes() as i64,
            sides: [Role::Left, Role::Right].map(|role| Span::of(body.kernel, role)),
            work: Work::new(gemm, body, &block, tile.block),
            thread,
            seat: [warp_y * 4 + y, warp_x * 8 + x],
        }
    }

    /// Neighbouring results that a thread holds along a side.
    fn run(&self, side: usize) -> i64 {
        self.tile.thread[side].min(self.vector)
    }

    /// Where in the tile the thread's `nth` row or column is. Threads alternate a vector at a time,
    /// which spreads their loads over the banks and coalesces their stores.
    fn position(&self, side: usize, nth: &Index) -> Index {
        let run = self.run(side);
        (nth.quotient(run) * self.tile.threads()[side] + self.seat[side].clone()) * run
            + nth.modulo(run)
    }

    /// Adds the product of the slabs in `stage` to the thread's results, which are in row order.
    fn multiply(
        &self,
        shared: Array,
        loaders: &[Loader; 2],
        stage: &Index,
        sums: &[Val],
    ) -> Vec<Val> {
        let b = self.body.b;
        (0..self.depth).fold(sums.to_vec(), |sums, deep| {
            let [left, right] = [0, 1].map(|side| {
                let cell = |nth: i64| {
                    loaders[side].cell(stage, deep.into(), self.position(side, &nth.into()))
                };
                let places: Vec<Place> =
                    (0..self.tile.thread[side]).map(|nth| (cell(nth), None)).collect();
                b.load(shared, &places)
            });
            let pairs = left.iter().flat_map(|&x| right.iter().map(move |&y| (x, y)));
            pairs.zip(sums).map(|((x, y), sum)| b.mul_add(x, y, sum)).collect()
        })
    }

    /// Folds `step` over the slabs, and moves its sums into a second set at the end of each block.
    fn sum_in_blocks(
        &self,
        slabs: i64,
        zeros: &[Val],
        step: impl Fn(&Index, &[Val]) -> Vec<Val>,
    ) -> Vec<Val> {
        let b = self.body.b;
        let added = |state: &[Val]| -> Vec<Val> {
            let (sums, totals) = state.split_at(zeros.len());
            sums.iter().zip(totals).map(|(&sum, &total)| b.add(total, sum)).collect()
        };
        added(&b.fold(slabs, &zeros.repeat(2), |slab, state| {
            let (sums, totals) = state.split_at(zeros.len());
            let state = [&step(&slab, sums), totals].concat();
            let ends_block = b.below(&(slab + 1).modulo(CHAIN_BLOCK / self.depth), 1);
            b.when(ends_block, &state, || [zeros, &added(&state)].concat())
        }))
    }

    /// Runs the epilogue. A heavy one is a loop that takes the first few results and shifts the
    /// rest down, since registers cannot be indexed.
    fn finish(&self, gemm: &Gemm, sums: &[Val]) {
        let (body, Work { batch, corner, .. }) = (self.body, &self.work);
        let results = Results { body, batch: batch.clone(), value: gemm.dot };
        let at_once = cost::copies(body.kernel, epilogue(body.kernel)).min(self.tile.results());
        let lanes = self.run(1).min(at_once);
        body.b.fold(self.tile.results() / at_once, sums, |trip, mut sums| {
            let points = (0..at_once).step_by(lanes as usize).flat_map(|first| {
                let nth = split(&(trip.clone() * at_once + first), self.tile.thread);
                let first =
                    [0, 1].map(|side| corner[side].clone() + self.position(side, &nth[side]));
                results.points(&first, lanes)
            });
            results.store(points.collect(), &sums);
            sums.copy_within(at_once as usize.., 0);
            sums
        });
    }
}
