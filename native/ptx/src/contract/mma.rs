//! Products by `mma.sync`: each warp holds a patch of the tile, and all of them stage the operands.
//!
//! Shared memory is a ring of slabs. While one is multiplied, the slab that is a whole ring ahead
//! goes into the stage before it. A warp also loads the fragments of each step during the one before,
//! so the one barrier of a slab comes ahead of its last step, and no `mma` waits for it.

use rexla_ir::kernel::Scalar;
use rexla_ir::{CompareOp, DType, Index};
use rexla_schedule::Gemm;

use super::Schedule;
use super::schedule::Tiling;
use super::work::Work;
use crate::Gpu;
use crate::body::Body;
use crate::builder::{Grid, Val, WARP};
use crate::index::{div_ceil, split};
use crate::tensor::{LINE_BYTES, PIECE, Patch, Path, Results, Source, Stager, Window, step};

/// Tiles, and their warps along each side.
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

/// Registers: what a thread should need at most, and what a multiprocessor has.
const THREAD_REGISTERS: i64 = 248;
const ALL_REGISTERS: i64 = 1 << 16;

/// `schedule` with each tiling that fits the card.
pub fn tilings(gemm: &Gemm, schedule: Schedule, gpu: &Gpu) -> Vec<Schedule> {
    let element = schedule.element;
    // Without asynchronous copies, more stages would bring nothing sooner.
    let (fewest, most) = if schedule.uses(Path::Copies) { (3, 4) } else { (2, 2) };
    let fit = |(block, teams)| {
        // Two blocks at a time cover for each other, which is worth more than deep slabs.
        let choices = [(4, 1), (3, 1), (2, 1), (2, 2), (1, 1), (1, 2)];
        choices.into_iter().find_map(|(resident, shallowness)| {
            let depth = LINE_BYTES / shallowness / element.bytes() as i64;
            let tiling = Tiling { block, teams, depth, resident, ..Tiling::default() };
            let room = gpu.shared_bytes_each(resident);
            let stages = (room / tiling.stage_bytes(element)).min(most);
            let schedule = Schedule { tiling: Tiling { stages, ..tiling }, ..schedule };
            let each =
                THREAD_REGISTERS.min(ALL_REGISTERS / (resident * tiling.team_count() * WARP));
            (stages >= fewest && registers(gemm, &schedule) <= each).then_some(schedule)
        })
    };
    SHAPES.into_iter().filter_map(fit).collect()
}

/// An estimate for one thread: sums, two steps of fragments, addresses, and what staging holds.
fn registers(gemm: &Gemm, schedule: &Schedule) -> i64 {
    let Tiling { block, depth, .. } = schedule.tiling;
    let [rows, columns] = schedule.tiling.patch();
    let staging = |side: usize| {
        let (source, feed) = (Source::of_gemm(gemm, side, schedule.element), schedule.feeds[side]);
        let slots = div_ceil(block[side] * depth / feed.lanes, schedule.tiling.team_count() * WARP);
        let values =
            source.kernel.slice([source.value]).into_iter().map(|id| source.kernel.value(id));
        let for_load = values.map(|value| match &value.scalar {
            Scalar::Load { bounds, .. } => {
                let words = div_ceil(feed.lanes * value.dtype.bytes() as i64, 4);
                1 + bounds.len().min(2) as i64
                    + if feed.path == Path::Registers { words } else { 0 }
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
    let grid = Grid { blocks: gemm.tiles(tiling.block), threads: tiling.team_count() * WARP };
    b.enable(schedule.isa());
    b.fit_blocks(1);
    let (block, thread) = b.block_and_thread(grid);
    let [warp, lane] = split(&thread, [tiling.team_count(), WARP]);
    let (seat, patch) = (split(&warp, tiling.teams), tiling.patch());
    let origin = [0, 1].map(|side| seat[side].clone() * patch[side]);
    let work = Work::new(gemm, body, &block, tiling.block);

    let slabs = div_ceil(gemm.terms(), tiling.depth);
    let (stages, ahead) = (tiling.stages.min(slabs), (tiling.stages - 1).min(slabs));
    let (tiles, steps) = (schedule.tiles(stages), tiling.depth / step(element));
    let sources = [0, 1].map(|side| Source::of_gemm(gemm, side, element));
    let stagers = [0, 1].map(|side| {
        let (source, feed, tile) = (&sources[side], schedule.feeds[side], tiles[side]);
        Stager { body, source, feed, tile, thread: thread.clone(), threads: grid.threads }
    });
    let windows = |slab: &Index, stage: &Index| {
        let (slab, wanted) = b.clamp(slab, slabs);
        let deep = work.first.clone() + slab * tiling.depth;
        [0, 1].map(|side| {
            let corner = [work.corner[side].clone(), deep.clone()];
            (
                &stagers[side],
                Window { batch: work.batch.clone(), corner, stage: stage.clone(), wanted },
            )
        })
    };
    let copies = schedule.uses(Path::Copies);
    let commit = || copies.then(|| b.commit_copies());
    let await_slab = || {
        copies.then(|| b.wait_for_copies(ahead - 1));
        b.barrier();
    };
    // The left fragments of one step, then the right ones.
    let fragments = |stage: &Index, nth: i64| -> Vec<Val> {
        let corners = |side: usize| {
            let origin = &origin[side];
            (0..patch[side])
                .step_by(16)
                .map(move |at| [origin.clone() + at, (nth * step(element)).into()])
        };
        let left = corners(0).flat_map(|corner| tiles[0].left(b, stage, corner, &lane));
        let right = corners(1).flat_map(|corner| tiles[1].right(b, stage, corner, &lane)).flatten();
        left.chain(right).collect()
    };
    let strip = patch[1] as usize / 8;
    let multiply = |fragments: &[Val], sums: &mut [[Val; 4]]| {
        let (left, right) = fragments.split_at(patch[0] as usize / 4);
        for (row, &left) in left.as_chunks().0.iter().enumerate() {
            // Back and forth, so that each instruction shares an operand with the one before.
            for column in (0..strip).map(|at| if row % 2 == 0 { at } else { strip - 1 - at }) {
                let sum = &mut sums[row * strip + column];
                *sum = b.mma(element, left, right.as_chunks().0[column], *sum);
            }
        }
    };

    b.fold(ahead, &[], |slab, nothing| {
        let windows = windows(&slab, &slab);
        windows.iter().for_each(|(stager, window)| stager.begin(window, 0, 1));
        windows.iter().for_each(|(stager, window)| stager.finish(window));
        commit();
        nothing
    });
    await_slab();

    let zeros = vec![Val::float(DType::F32, 0.0); (patch[0] * patch[1] / WARP) as usize];
    let ring = [0, stages - 1].map(|stage| Val::int(DType::S32, stage));
    let state =
        b.fold(slabs, &[&zeros[..], &ring, &fragments(&0.into(), 0)].concat(), |slab, state| {
            let (sums, rest) = state.split_at(zeros.len());
            let (mut sums, now, mut held) =
                (sums.as_chunks().0.to_vec(), b.materialize(rest[0]), rest[2..].to_vec());
            let is_last = b.compare(CompareOp::Equal, now, now.like(stages - 1));
            let next = b.select(is_last, now.like(0), b.add(now, now.like(1)));
            let windows =
                (slabs > ahead).then(|| windows(&(slab + ahead), &b.variable(rest[1], stages)));
            let windows = windows.iter().flatten();
            for nth in 1..=steps {
                let coming = if nth < steps {
                    let coming = fragments(&b.variable(now, stages), nth);
                    windows
                        .clone()
                        .for_each(|(stager, window)| stager.begin(window, nth - 1, steps - 1));
                    coming
                } else {
                    windows.clone().for_each(|(stager, window)| stager.finish(window));
                    commit();
                    await_slab();
                    fragments(&b.variable(next, stages), 0)
                };
                multiply(&std::mem::replace(&mut held, coming), &mut sums);
            }
            [sums.as_flattened(), &[next, now], &held].concat()
        });

    // The results pass through the ring's memory.
    b.barrier();
    let sums = state[..zeros.len()].as_chunks().0;
    let patch = Patch {
        strips: sums.chunks(strip).map(<[_]>::to_vec).collect(),
        corner: [0, 1].map(|side| work.corner[side].clone() + origin[side].clone()),
        pitch: 16,
        transposed: false,
    };
    Results { body, batch: work.batch.clone(), value: gemm.dot }.drain(
        &patch,
        &(warp * PIECE),
        &lane,
    );
    grid
}
