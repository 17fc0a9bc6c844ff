//! A warp-specialised, persistent GEMM by Hopper's `wgmma`. A producer warpgroup fills a pipeline
//! of K tiles by TMA or `cp.async`, and one or two consumer warpgroups multiply them.
//!
//! Each stage has a *full* and an *empty* mbarrier, and the warpgroups synchronise nowhere else, so
//! loading never stalls the tensor cores. A block loops over many tiles, so the next tile's
//! operands arrive during this one's epilogue. Where two blocks are resident, one multiplies
//! meanwhile.

mod tiling;

use rexla_ir::{CompareOp, DType, Index};
use rexla_schedule::Gemm;

pub use self::tiling::tilings;
use self::tiling::{epilogue_bytes, registers};
use super::Schedule;
use super::raster::WorkTile;
use crate::body::Body;
use crate::builder::{
    Array, Builder, Factor, Grid, Guard, RegisterSplit, Val, WARP, WARPGROUP, WARPGROUP_WARPS,
};
use crate::index::{div_ceil, split};
use crate::tensor::{
    Epilogue, Path, SUBTILE, Source, Tile, TileLoader, TileRequest, TmaTensor, WarpTile, step,
};

/// The rows of one instruction.
const ROWS: i64 = 64;

pub fn emit(body: &Body, gemm: &Gemm, schedule: &Schedule) -> Grid {
    let (b, tiling) = (body.b, schedule.tiling);
    let consumers = tiling.warp_tile_count();
    // A persistent grid cannot be split into launches for the watchdog.
    let blocks = gemm.tiles(tiling.block).min(if b.is_launch_split() {
        i64::MAX
    } else {
        tiling.persistent_blocks
    });
    let grid = Grid { blocks, threads: (consumers + 1) * WARPGROUP };
    b.enable(schedule.isa());
    b.min_blocks_per_sm(tiling.resident as u32);
    let (number, thread) = b.block_and_thread(grid);
    let tiles = schedule.tiles(tiling.stages);
    let first_barrier = (tiles[1].end() + epilogue_bytes(&tiling)) / 8;
    let barriers = b.shared_array(DType::U64, first_barrier + 2 * tiling.stages);
    let pipeline = Pipeline { b, barriers, first: first_barrier, stages: tiling.stages };

    let uses_cp_async = schedule.uses(Path::CpAsync);
    let arrivals = i64::from(schedule.uses(Path::Tma)) + if uses_cp_async { WARPGROUP } else { 0 };
    b.only_if(b.below(&thread, 1), || {
        for stage in (0..tiling.stages).map(Index::from) {
            b.init_barrier(barriers, &pipeline.full(&stage), arrivals);
            b.init_barrier(barriers, &pipeline.empty(&stage), consumers * WARPGROUP_WARPS);
        }
        b.fence_proxy();
    });
    b.barrier();

    let RegisterSplit { initial, producer, consumer } = registers(schedule);
    let reallocate = |wanted: i64| (wanted != initial).then(|| b.setmaxnreg(initial, wanted));

    let warp = b.uniform(b.resize(b.index(&thread.quotient(WARP)), DType::S32));
    let is_producer = b.compare(CompareOp::Less, warp, warp.like(WARPGROUP_WARPS));
    let leads = b.compare(CompareOp::Equal, warp, warp.like(0));
    let block = Block {
        body,
        gemm,
        schedule,
        tiles,
        pipeline,
        number,
        blocks,
        thread: thread.modulo(WARPGROUP),
    };
    b.either(
        is_producer,
        || {
            reallocate(producer);
            match uses_cp_async {
                true => block.produce(Some(leads)),
                false => {
                    b.only_if(Some(leads), || b.only_if(Some(b.elect()), || block.produce(None)))
                }
            }
        },
        || {
            reallocate(consumer);
            block.consume(
                &b.variable(b.sub(warp, warp.like(WARPGROUP_WARPS)), consumers * WARPGROUP_WARPS),
            );
        },
    );
    grid
}

/// The mbarriers of the stages. A position in the pipeline is a stage and its phase parity.
struct Pipeline<'a> {
    b: &'a Builder,
    barriers: Array,
    first: i64,
    stages: i64,
}

impl Pipeline<'_> {
    fn full(&self, stage: &Index) -> Index {
        stage.clone() + self.first
    }

    fn empty(&self, stage: &Index) -> Index {
        stage.clone() + self.first + self.stages
    }

    fn stage(&self, position: &[Val]) -> Index {
        self.b.variable(position[0], self.stages)
    }

    fn next(&self, position: &[Val]) -> Vec<Val> {
        let (b, stage, parity) = (self.b, position[0], position[1]);
        let wraps = b.compare(CompareOp::Equal, stage, stage.like(self.stages - 1));
        vec![
            b.select(wraps, stage.like(0), b.add(stage, stage.like(1))),
            b.select(wraps, b.bitwise("xor", &[parity, parity.like(1)]), parity),
        ]
    }
}

struct Block<'a> {
    body: &'a Body<'a>,
    gemm: &'a Gemm<'a>,
    schedule: &'a Schedule,
    tiles: [Tile; 2],
    pipeline: Pipeline<'a>,
    number: Index,
    blocks: i64,
    /// The thread's number in its warpgroup.
    thread: Index,
}

impl Block<'_> {
    fn k_tiles(&self) -> i64 {
        div_ceil(self.gemm.terms(), self.schedule.tiling.depth)
    }

    /// The persistent loop: `visit` gets each of the block's tiles, and advances the pipeline
    /// position.
    fn each_tile(&self, parity: i64, visit: impl FnOnce(WorkTile, &[Val]) -> Vec<Val>) {
        let (b, block) = (self.body.b, self.schedule.tiling.block);
        let count = self.gemm.tiles(block);
        let dtype = b.index(&(count + self.blocks).into()).dtype;
        let start = [
            Val::int(DType::S32, 0),
            Val::int(DType::S32, parity),
            b.resize(b.index(&self.number), dtype),
        ];
        b.iterate(&start, |state| {
            let work = WorkTile::new(self.gemm, self.body, &b.variable(state[2], count), block);
            let mut position = visit(work, &state[..2]);
            let next = b.add(state[2], state[2].like(self.blocks));
            position.push(next);
            (position, b.compare(CompareOp::Less, next, next.like(count)))
        });
    }

    /// The producer. One thread runs it for TMA alone. With `cp.async` the whole warpgroup does,
    /// and `leads` holds in its first warp.
    fn produce(&self, leads: Guard) {
        let Self { body, schedule, ref pipeline, ref tiles, .. } = *self;
        let (b, depth) = (body.b, schedule.tiling.depth);
        let sources = [0, 1].map(|side| Source::of_gemm(self.gemm, side, schedule.element));
        let (mut by_tma, mut by_cp_async) = (Vec::new(), Vec::new());
        for (side, source) in sources.iter().enumerate() {
            let (transfer, tile) = (schedule.transfers[side], tiles[side]);
            if transfer.path == Path::Tma {
                let tma = TmaTensor::new(source, transfer.major).expect("the source allows TMA");
                // The instruction's left operand is rounded in registers.
                let map = tma.map(b, &tile, side == schedule.orient([0, 1])[1]);
                b.prefetch_tensor_map(map);
                by_tma.push((side, tma, map));
            } else {
                let thread = self.thread.clone();
                by_cp_async.push((
                    side,
                    TileLoader { body, source, transfer, tile, thread, threads: WARPGROUP },
                ));
            }
        }
        let by_one =
            |work: &dyn Fn()| b.only_if(leads, || b.only_if(leads.map(|_| b.elect()), work));
        let bytes = by_tma.iter().map(|(side, ..)| tiles[*side].stage_bytes()).sum();

        // Starting at parity 1 makes every stage empty the first time round.
        self.each_tile(1, |work, position| {
            b.fold(self.k_tiles(), position, |k_tile, position| {
                let (stage, deep) =
                    (pipeline.stage(&position), work.first.clone() + k_tile * depth);
                let (full, corner) = (pipeline.full(&stage), |side: usize| {
                    [work.corner[side].clone(), deep.clone()]
                });
                b.wait_for_phase(pipeline.barriers, &pipeline.empty(&stage), position[1]);
                if !by_tma.is_empty() {
                    by_one(&|| {
                        b.arrive_expecting(pipeline.barriers, &full, bytes);
                        for &(side, ref tma, map) in &by_tma {
                            let from = (map, &work.entry, corner(side));
                            tma.copy(b, from, (&tiles[side], &stage), (pipeline.barriers, &full));
                        }
                    });
                }
                for (side, loader) in &by_cp_async {
                    let (batch, stage) = (work.batch.clone(), stage.clone());
                    loader.begin(
                        &TileRequest { batch, corner: corner(*side), stage, wanted: None },
                        0,
                        1,
                    );
                }
                if !by_cp_async.is_empty() {
                    b.cp_async_arrive(pipeline.barriers, &full);
                }
                pipeline.next(&position)
            })
        });
        if !by_cp_async.is_empty() {
            b.cp_async_commit();
            b.cp_async_wait(0);
        }
    }

    /// A consumer warp, which is `number` among the block's.
    fn consume(&self, number: &Index) {
        let Self { body, schedule, ref pipeline, .. } = *self;
        let (b, element, tiling) = (body.b, schedule.element, schedule.tiling);
        let ([left, right], [rows, columns]) =
            (schedule.orient(self.tiles), schedule.orient(tiling.warp_tile()));
        let ([warpgroup, warp], lane) =
            (split(number, [tiling.warp_tile_count(), WARPGROUP_WARPS]), self.thread.modulo(WARP));
        let [down, along] = split(&warpgroup, schedule.orient(tiling.warp_grid));
        let (top, first_column) = (down * rows, along * columns);
        // `wgmma` reads TF32 from shared memory only along the depth, and without rounding it.
        let in_registers = element == DType::F32;
        let release = |position: &[Val], guard| {
            b.sync_warp();
            b.arrive(
                pipeline.barriers,
                &pipeline.empty(&pipeline.stage(position)),
                b.both(guard, b.below(&lane, 1)),
            );
        };

        self.each_tile(0, |work, position| {
            let sums: Vec<_> = (0..rows / ROWS).map(|_| b.accumulators(columns)).collect();
            let state =
                b.fold(self.k_tiles(), &[position, &position[..1]].concat(), |k_tile, state| {
                    let (position, before) = state.split_at(2);
                    let stage = pipeline.stage(position);
                    b.wait_for_phase(pipeline.barriers, &pipeline.full(&stage), position[1]);
                    if schedule.uses(Path::CpAsync) && !in_registers {
                        b.fence_proxy();
                    }
                    let mut mmas = Vec::new();
                    for deep in (0..tiling.depth).step_by(step(element) as usize) {
                        let right =
                            right.descriptor(b, &stage, [first_column.clone(), deep.into()]);
                        for (sums, row) in
                            sums.iter().zip((0..).map(|nth| top.clone() + nth * ROWS))
                        {
                            let left = if in_registers {
                                Factor::Registers(left.left(
                                    b,
                                    &stage,
                                    [row + warp.clone() * 16, deep.into()],
                                    &lane,
                                ))
                            } else {
                                Factor::Shared(left.descriptor(b, &stage, [row, deep.into()]))
                            };
                            mmas.push((sums, left, right));
                        }
                    }
                    b.wgmma(element, &mmas);
                    // With fragments in registers, the next K tile would overwrite them, so wait.
                    // Otherwise leave this K tile in flight, and release the one before it.
                    b.wgmma_wait(if in_registers { 0 } else { 1 });
                    if in_registers {
                        release(position, None);
                    } else if self.k_tiles() > 1 {
                        release(before, b.below(&(k_tile + -1), self.k_tiles()));
                    }
                    [&pipeline.next(position), &position[..1]].concat()
                });
            if !in_registers {
                b.wgmma_wait(0);
                release(&state[2..], None);
            }

            let [row, column] = schedule.orient(work.corner);
            let warp_tile = WarpTile {
                strips: sums.iter().map(|sums| b.accumulated(sums)).collect(),
                corner: [row + top.clone() + warp.clone() * 16, column + first_column.clone()],
                pitch: ROWS,
                transposed: schedule.swapped,
            };
            let own = number.clone() * SUBTILE;
            let epilogue = Epilogue { body, batch: work.batch, value: self.gemm.dot };
            epilogue.store_warp_tile(&warp_tile, &(own + self.tiles[1].end() / 4), &lane);
            state[..2].to_vec()
        });
    }
}
