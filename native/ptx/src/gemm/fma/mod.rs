//! SIMT GEMM by fused multiply-adds, for every card and type. Register tiling lets a thread use
//! each value from shared memory several times.
//!
//! Shared memory is double-buffered, so the next K tile is fetched while this one is multiplied,
//! and one barrier for each K tile is enough.

mod loader;
mod tile;

use rexla_ir::Index;
use rexla_ir::kernel::{Role, Scalar};
use rexla_schedule::{Gemm, Span};

use self::loader::Loader;
use self::tile::{MIN_DEPTH, Tile};
use super::raster::WorkTile;
use super::split_k;
use crate::body::Body;
use crate::builder::{Array, Grid, Place, VECTOR_BYTES, Val};
use crate::index::{div_ceil, split};
use crate::tensor::{Epilogue, epilogue_values};
use crate::{Gpu, cost};

/// Blocked summation bounds the rounding error, but takes a second set of accumulators. So a large
/// tile adds in one chain up to `MAX_CHAIN` terms, and past that a smaller tile is used. Guessed.
const CHAIN_BLOCK: i64 = 1 << 8;
const MAX_CHAIN: i64 = 1 << 14;

/// The cycles of a K tile whose loads nothing hides. Guessed.
const LATENCY_CYCLES: f64 = 600.0;

/// The split-K factor.
pub fn splits(gemm: &Gemm, gpu: &Gpu) -> i64 {
    split_k::choose(gemm, gpu, |splits| {
        let terms = gemm.terms_in(splits);
        let tile = tile_for(gemm, splits, terms);
        let (waves, depth) =
            (split_k::waves(gemm.tiles(tile.block) * splits, gpu), tile.depth(terms));
        // A multiprocessor runs 128 lanes in a cycle.
        let k_tile = waves as f64 * (tile.instructions() * depth) as f64 / 128.0;
        div_ceil(terms, depth) as f64 * k_tile.max(LATENCY_CYCLES)
    })
}

fn tile_for(gemm: &Gemm, copies: i64, terms: i64) -> Tile {
    let is_long = gemm.accumulator().is_float() && terms > MAX_CHAIN;
    Tile::choose(gemm, copies, if is_long { 2 } else { 1 })
}

/// The block tile, and the length of a K tile.
pub fn tile_extents(gemm: &Gemm) -> ([i64; 2], i64) {
    let tile = tile_for(gemm, 1, gemm.terms());
    (tile.block, if has_light_operands(gemm) { tile.depth(gemm.terms()) } else { MIN_DEPTH })
}

/// Prefetching takes a second copy of the operands' bodies, and registers for their loads.
fn has_light_operands(gemm: &Gemm) -> bool {
    cost::max_unroll(gemm.kernel, gemm.kernel.slice(gemm.operands)) >= 16
}

/// One block's tile, as one of its threads sees it. Pairs are for the left axes, then the right.
struct Block<'a> {
    body: &'a Body<'a>,
    tile: Tile,
    /// The length of a K tile.
    depth: i64,
    /// Accumulators in the widest access.
    vector: i64,
    sides: [Span; 2],
    work: WorkTile,
    thread: Index,
    /// The thread's row and column among the block's threads.
    coords: [Index; 2],
}

pub fn emit(body: &Body, gemm: &Gemm) -> Grid {
    let (b, kernel) = (body.b, body.kernel);
    let (dtype, operands, k_extent) = (gemm.accumulator(), gemm.operands, gemm.terms());
    let sums_over = |terms| dtype.is_float() && k_extent > terms;
    let tile = tile_for(gemm, 1, k_extent);
    let is_blocked = sums_over(if tile.results() <= 16 { 4 * CHAIN_BLOCK } else { MAX_CHAIN });
    let grid = Grid { blocks: gemm.tiles(tile.block), threads: tile.thread_count() };

    let operand_values = kernel.slice(operands.iter().copied());
    let (is_light, (_, depth)) = (has_light_operands(gemm), tile_extents(gemm));
    let loads =
        operand_values.iter().filter(|&&id| matches!(kernel.value(id).scalar, Scalar::Load { .. }));
    if tile.results() == 64 && is_light && loads.count() <= 2 {
        b.min_blocks_per_sm(2);
    }

    let block = Block::new(body, gemm, tile, depth, grid);
    let left = Loader::new(&block, 0, operands[0], 0);
    let right = Loader::new(&block, 1, operands[1], left.end());
    let shared = b.shared_array(dtype, right.end());
    let loaders = [left, right];

    let k_tiles = div_ceil(k_extent, depth);
    let prefetches = is_light && k_tiles > 1;
    let shares = |k_tile: &Index, stage: &Index| {
        loaders.each_ref().map(|loader| (loader, loader.share(k_tile, stage)))
    };
    let load = |k_tile: &Index| {
        let shares = shares(k_tile, &k_tile.modulo(2));
        shares.iter().for_each(|(loader, share)| loader.store(shared, share));
        b.barrier();
    };
    let step = |k_tile: &Index, sums: &[Val]| {
        if !prefetches {
            load(k_tile);
            return block.multiply(shared, &loaders, &k_tile.modulo(2), sums);
        }
        // The last step fetches its own K tile again, which is cheaper than a branch.
        let next = k_tile.clone() + 1;
        let shares = shares(&b.clamp(&next, k_tiles).0, &next.modulo(2));
        shares.iter().for_each(|(loader, share)| loader.prefetch(share));
        let sums = block.multiply(shared, &loaders, &k_tile.modulo(2), sums);
        shares.iter().for_each(|(loader, share)| loader.store(shared, share));
        b.barrier();
        sums
    };

    if prefetches {
        load(&0.into());
    }
    let zeros = vec![Val::int(dtype, 0); tile.results() as usize];
    let sums = if is_blocked {
        block.sum_in_blocks(k_tiles, &zeros, step)
    } else {
        b.fold(k_tiles, &zeros, |k_tile, sums| step(&k_tile, &sums))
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
            work: WorkTile::new(gemm, body, &block, tile.block),
            thread,
            coords: [warp_y * 4 + y, warp_x * 8 + x],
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
        (nth.quotient(run) * self.tile.threads()[side] + self.coords[side].clone()) * run
            + nth.modulo(run)
    }

    /// Adds the GEMM of the K tiles in `stage` to the thread's results, which are in row order.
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

    /// Folds `step` over the K tiles, and moves its sums into a second set at the end of each block.
    fn sum_in_blocks(
        &self,
        k_tiles: i64,
        zeros: &[Val],
        step: impl Fn(&Index, &[Val]) -> Vec<Val>,
    ) -> Vec<Val> {
        let b = self.body.b;
        let added = |state: &[Val]| -> Vec<Val> {
            let (sums, totals) = state.split_at(zeros.len());
            sums.iter().zip(totals).map(|(&sum, &total)| b.add(total, sum)).collect()
        };
        added(&b.fold(k_tiles, &zeros.repeat(2), |k_tile, state| {
            let (sums, totals) = state.split_at(zeros.len());
            let state = [&step(&k_tile, sums), totals].concat();
            let ends_block = b.below(&(k_tile + 1).modulo(CHAIN_BLOCK / self.depth), 1);
            b.when(ends_block, &state, || [zeros, &added(&state)].concat())
        }))
    }

    /// Runs the epilogue. A heavy one is a loop that takes the first few results and shifts the
    /// rest down, since registers cannot be indexed.
    fn finish(&self, gemm: &Gemm, sums: &[Val]) {
        let (body, WorkTile { batch, corner, .. }) = (self.body, &self.work);
        let epilogue = Epilogue { body, batch: batch.clone(), value: gemm.dot };
        let at_once =
            cost::max_unroll(body.kernel, epilogue_values(body.kernel)).min(self.tile.results());
        let width = self.run(1).min(at_once);
        body.b.fold(self.tile.results() / at_once, sums, |iteration, mut sums| {
            let points = (0..at_once).step_by(width as usize).flat_map(|first| {
                let nth = split(&(iteration.clone() * at_once + first), self.tile.thread);
                let first =
                    [0, 1].map(|side| corner[side].clone() + self.position(side, &nth[side]));
                epilogue.points(&first, width)
            });
            epilogue.store(points.collect(), &sums);
            sums.copy_within(at_once as usize.., 0);
            sums
        });
    }
}
