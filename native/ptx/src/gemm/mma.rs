//! GEMM by `mma.sync` with a multistage `cp.async` pipeline. Each warp accumulates a warp tile, and
//! all warps load the operands.
//!
//! Shared memory is a circular buffer of K tiles, so that loads run several K tiles ahead of the
//! multiplication and their latency is hidden. Fragments are double-buffered in registers too: a
//! warp loads those of each step during the one before. The one barrier of a K tile therefore comes
//! ahead of its last step, and no `mma` waits for it.

use rexla_ir::kernel::Scalar;
use rexla_ir::{CompareOp, DType, Index};
use rexla_schedule::Gemm;

use super::Schedule;
use super::raster::WorkTile;
use super::schedule::Tiling;
use crate::body::Body;
use crate::builder::{Grid, Val, WARP};
use crate::index::{div_ceil, split};
use crate::tensor::{
    Epilogue, LINE_BYTES, Path, SUBTILE, Source, TileLoader, TileRequest, WarpTile, step,
};
use crate::{Gpu, cost};

/// Block tiles, and their warps along M and N. Guessed; autotuning picks among the best few.
const SHAPES: [([i64; 2], [i64; 2]); 15] = [
    ([128, 256], [2, 4]),
    ([256, 128], [4, 2]),
    ([128, 128], [2, 2]),
    ([128, 128], [2, 4]),
    ([256, 64], [4, 1]),
    ([64, 256], [1, 4]),
    ([128, 64], [2, 2]),
    ([64, 128], [2, 2]),
    ([128, 64], [4, 2]),
    ([64, 128], [2, 4]),
    ([64, 64], [2, 2]),
    ([128, 32], [4, 1]),
    ([32, 128], [1, 4]),
    ([64, 32], [4, 1]),
    ([32, 64], [2, 2]),
];

/// The hardware's 255 registers for a thread, rounded down to the unit of allocation.
const MAX_THREAD_REGISTERS: i64 = 248;
const SM_REGISTERS: i64 = 1 << 16;

/// `schedule` with each tiling that fits the card.
pub fn tilings(gemm: &Gemm, schedule: Schedule, gpu: &Gpu) -> Vec<Schedule> {
    let element = schedule.element;
    // Without asynchronous copies, more stages would bring nothing sooner.
    let (min_stages, max_stages) = if schedule.uses(Path::CpAsync) { (3, 4) } else { (2, 2) };
    let fit = |(block, warp_grid)| {
        // Resident blocks hide each other's latency, which is worth more than deep K tiles.
        let choices = [(4, 1), (3, 1), (2, 1), (2, 2), (1, 1), (1, 2)];
        choices.into_iter().find_map(|(resident, depth_divisor)| {
            let depth = LINE_BYTES / depth_divisor / element.bytes() as i64;
            let tiling = Tiling { block, warp_grid, depth, resident, ..Tiling::default() };
            let room = gpu.shared_bytes_each(resident);
            let stages = (room / tiling.stage_bytes(element)).min(max_stages);
            let schedule = Schedule { tiling: Tiling { stages, ..tiling }, ..schedule };
            let each = MAX_THREAD_REGISTERS
                .min(SM_REGISTERS / (resident * tiling.warp_tile_count() * WARP));
            (stages >= min_stages && registers(gemm, &schedule) <= each).then_some(schedule)
        })
    };
    SHAPES.into_iter().filter_map(fit).collect()
}

/// An estimate for one thread: sums, two steps of fragments, addresses, and what staging holds.
fn registers(gemm: &Gemm, schedule: &Schedule) -> i64 {
    let Tiling { block, depth, .. } = schedule.tiling;
    let [rows, columns] = schedule.tiling.warp_tile();
    let staging = |side: usize| {
        let (source, transfer) =
            (Source::of_gemm(gemm, side, schedule.element), schedule.transfers[side]);
        let slots = div_ceil(
            block[side] * depth / transfer.width,
            schedule.tiling.warp_tile_count() * WARP,
        );
        if let Some(each) = source.packed_footprint(transfer) {
            // A long dequantisation, as of 8-bit floats, keeps many more values at once.
            let length =
                cost::operations(source.kernel, source.kernel.slice([source.value])).min(40);
            return slots * (each.requests + each.registers).min(16) + length * length / 16;
        }
        let values =
            source.kernel.slice([source.value]).into_iter().map(|id| source.kernel.value(id));
        let for_load = values.map(|value| match &value.scalar {
            Scalar::Load { bounds, .. } => {
                let words = div_ceil(transfer.width * value.dtype.bytes() as i64, 4);
                1 + bounds.len().min(2) as i64
                    + if transfer.path == Path::Registers { words } else { 0 }
            }
            _ => 0,
        });
        // A heavier operand is staged in a loop.
        slots * for_load.sum::<i64>().min(16)
    };
    rows * columns / WARP + (rows + columns) / 2 + 32 + staging(0) + staging(1)
}

pub fn emit(body: &Body, gemm: &Gemm, schedule: &Schedule) -> Grid {
    let (b, element, tiling) = (body.b, schedule.element, schedule.tiling);
    let grid = Grid { blocks: gemm.tiles(tiling.block), threads: tiling.warp_tile_count() * WARP };
    b.enable(schedule.isa());
    b.min_blocks_per_sm(1);
    let (block, thread) = b.block_and_thread(grid);
    let [warp, lane] = split(&thread, [tiling.warp_tile_count(), WARP]);
    let (coords, warp_tile) = (split(&warp, tiling.warp_grid), tiling.warp_tile());
    let origin = [0, 1].map(|side| coords[side].clone() * warp_tile[side]);
    let work = WorkTile::new(gemm, body, &block, tiling.block);

    let k_tiles = div_ceil(gemm.terms(), tiling.depth);
    let (stages, ahead) = (tiling.stages.min(k_tiles), (tiling.stages - 1).min(k_tiles));
    let (tiles, steps) = (schedule.tiles(stages), tiling.depth / step(element));
    let sources = [0, 1].map(|side| Source::of_gemm(gemm, side, element));
    let loaders = [0, 1].map(|side| {
        let (source, transfer, tile) = (&sources[side], schedule.transfers[side], tiles[side]);
        TileLoader { body, source, transfer, tile, thread: thread.clone(), threads: grid.threads }
    });
    let requests = |k_tile: &Index, stage: &Index| {
        let (k_tile, wanted) = b.clamp(k_tile, k_tiles);
        let deep = work.first.clone() + k_tile * tiling.depth;
        [0, 1].map(|side| {
            let corner = [work.corner[side].clone(), deep.clone()];
            (
                &loaders[side],
                TileRequest { batch: work.batch.clone(), corner, stage: stage.clone(), wanted },
            )
        })
    };
    let is_async = schedule.uses(Path::CpAsync);
    let commit = || is_async.then(|| b.cp_async_commit());
    let await_k_tile = || {
        is_async.then(|| b.cp_async_wait(ahead - 1));
        b.barrier();
    };
    // The left fragments of one step, then the right ones.
    let fragments = |stage: &Index, nth: i64| -> Vec<Val> {
        let corners = |side: usize| {
            let origin = &origin[side];
            (0..warp_tile[side])
                .step_by(16)
                .map(move |at| [origin.clone() + at, (nth * step(element)).into()])
        };
        let left = corners(0).flat_map(|corner| tiles[0].left(b, stage, corner, &lane));
        let right = corners(1).flat_map(|corner| tiles[1].right(b, stage, corner, &lane)).flatten();
        left.chain(right).collect()
    };
    let strip = warp_tile[1] as usize / 8;
    let multiply = |fragments: &[Val], sums: &mut [[Val; 4]]| {
        let (left, right) = fragments.split_at(warp_tile[0] as usize / 4);
        for (row, &left) in left.as_chunks().0.iter().enumerate() {
            // Serpentine order, so that each instruction reuses an operand of the one before.
            for column in (0..strip).map(|at| if row % 2 == 0 { at } else { strip - 1 - at }) {
                let sum = &mut sums[row * strip + column];
                *sum = b.mma(element, left, right.as_chunks().0[column], *sum);
            }
        }
    };

    b.fold(ahead, &[], |k_tile, nothing| {
        let requests = requests(&k_tile, &k_tile);
        requests.iter().for_each(|(loader, request)| loader.begin(request, 0, 1));
        requests.iter().for_each(|(loader, request)| loader.finish(request));
        commit();
        nothing
    });
    await_k_tile();

    let zeros = vec![Val::float(DType::F32, 0.0); (warp_tile[0] * warp_tile[1] / WARP) as usize];
    let pipeline = [0, stages - 1].map(|stage| Val::int(DType::S32, stage));
    let state = b.fold(
        k_tiles,
        &[&zeros[..], &pipeline, &fragments(&0.into(), 0)].concat(),
        |k_tile, state| {
            let (sums, rest) = state.split_at(zeros.len());
            let (mut sums, now, mut held) =
                (sums.as_chunks().0.to_vec(), b.materialize(rest[0]), rest[2..].to_vec());
            let is_last = b.compare(CompareOp::Equal, now, now.like(stages - 1));
            let next = b.select(is_last, now.like(0), b.add(now, now.like(1)));
            let requests = (k_tiles > ahead)
                .then(|| requests(&(k_tile + ahead), &b.variable(rest[1], stages)));
            let requests = requests.iter().flatten();
            for nth in 1..=steps {
                let coming = if nth < steps {
                    let coming = fragments(&b.variable(now, stages), nth);
                    requests
                        .clone()
                        .for_each(|(loader, request)| loader.begin(request, nth - 1, steps - 1));
                    coming
                } else {
                    requests.clone().for_each(|(loader, request)| loader.finish(request));
                    commit();
                    await_k_tile();
                    fragments(&b.variable(next, stages), 0)
                };
                multiply(&std::mem::replace(&mut held, coming), &mut sums);
            }
            [sums.as_flattened(), &[next, now], &held].concat()
        },
    );

    // The epilogue reuses the pipeline's shared memory.
    b.barrier();
    let sums = state[..zeros.len()].as_chunks().0;
    let warp_tile = WarpTile {
        strips: sums.chunks(strip).map(<[_]>::to_vec).collect(),
        corner: [0, 1].map(|side| work.corner[side].clone() + origin[side].clone()),
        pitch: 16,
        transposed: false,
    };
    Epilogue { body, batch: work.batch.clone(), value: gemm.dot }.store_warp_tile(
        &warp_tile,
        &(warp * SUBTILE),
        &lane,
    );
    grid
}
