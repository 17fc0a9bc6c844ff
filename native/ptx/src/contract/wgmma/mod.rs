//! Products by Hopper's `wgmma`: one warpgroup feeds a ring of slabs, and one or two multiply them.
//!
//! Each stage has a barrier that says it is full and one that says it is free, and the warpgroups
//! meet nowhere else. A block takes every so many tiles in turn, so the next tile's slabs arrive while
//! this one's results are stored. Where two blocks share a multiprocessor, one multiplies meanwhile.

mod tiling;

use rexla_ir::{CompareOp, DType, Index};
use rexla_schedule::Gemm;

pub use self::tiling::tilings;
use self::tiling::{piece_bytes, registers};
use super::Schedule;
use super::work::Work;
use crate::body::Body;
use crate::builder::{Array, Builder, Factor, Grid, Guard, Val, WARP, WARPGROUP, WARPGROUP_WARPS};
use crate::index::{div_ceil, split};
use crate::tensor::{Boxes, PIECE, Patch, Path, Results, Source, Stager, Tile, Window, step};

/// The rows of one instruction.
const ROWS: i64 = 64;

pub fn emit(body: &Body, gemm: &Gemm, schedule: &Schedule) -> Grid {
    let (b, tiling) = (body.b, schedule.tiling);
    let teams = tiling.team_count();
    // Only a grid of many blocks can be cut into launches.
    let blocks = gemm.tiles(tiling.block).min(if b.is_cut() { i64::MAX } else { tiling.workers });
    let grid = Grid { blocks, threads: (teams + 1) * WARPGROUP };
    b.enable(schedule.isa());
    b.fit_blocks(tiling.resident as u32);
    let (number, thread) = b.block_and_thread(grid);
    let tiles = schedule.tiles(tiling.stages);
    let first_barrier = (tiles[1].end() + piece_bytes(&tiling)) / 8;
    let barriers = b.shared_array(DType::U64, first_barrier + 2 * tiling.stages);
    let ring = Ring { b, barriers, first: first_barrier, stages: tiling.stages };

    let copies = schedule.uses(Path::Copies);
    let feeders = i64::from(schedule.uses(Path::Boxes)) + if copies { WARPGROUP } else { 0 };
    b.only_if(b.below(&thread, 1), || {
        for stage in (0..tiling.stages).map(Index::from) {
            b.init_barrier(barriers, &ring.full(&stage), feeders);
            b.init_barrier(barriers, &ring.free(&stage), teams * WARPGROUP_WARPS);
        }
        b.fence_proxy();
    });
    b.barrier();

    let [share, feeding, multiplying] = registers(schedule);
    let trade = |wanted: i64| (wanted != share).then(|| b.trade_registers(share, wanted));

    let warp = b.uniform(b.resize(b.index(&thread.quotient(WARP)), DType::S32));
    let feeds = b.compare(CompareOp::Less, warp, warp.like(WARPGROUP_WARPS));
    let leads = b.compare(CompareOp::Equal, warp, warp.like(0));
    let block = Block {
        body,
        gemm,
        schedule,
        tiles,
        ring,
        number,
        blocks,
        thread: thread.modulo(WARPGROUP),
    };
    b.either(
        feeds,
        || {
            trade(feeding);
            match copies {
                true => block.feed(Some(leads)),
                false => b.only_if(Some(leads), || b.only_if(Some(b.elect()), || block.feed(None))),
            }
        },
        || {
            trade(multiplying);
            block.multiply(
                &b.variable(b.sub(warp, warp.like(WARPGROUP_WARPS)), teams * WARPGROUP_WARPS),
            );
        },
    );
    grid
}

/// The barriers of the stages. A position in the ring is a stage and the parity of its lap.
struct Ring<'a> {
    b: &'a Builder,
    barriers: Array,
    first: i64,
    stages: i64,
}

impl Ring<'_> {
    fn full(&self, stage: &Index) -> Index {
        stage.clone() + self.first
    }

    fn free(&self, stage: &Index) -> Index {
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
    ring: Ring<'a>,
    number: Index,
    blocks: i64,
    /// The thread's number in its warpgroup.
    thread: Index,
}

impl Block<'_> {
    fn slabs(&self) -> i64 {
        div_ceil(self.gemm.terms(), self.schedule.tiling.depth)
    }

    /// Applies `visit` to the position in the ring for each of the block's tiles.
    fn each_tile(&self, parity: i64, visit: impl FnOnce(Work, &[Val]) -> Vec<Val>) {
        let (b, block) = (self.body.b, self.schedule.tiling.block);
        let count = self.gemm.tiles(block);
        let dtype = b.index(&(count + self.blocks).into()).dtype;
        let start = [
            Val::int(DType::S32, 0),
            Val::int(DType::S32, parity),
            b.resize(b.index(&self.number), dtype),
        ];
        b.iterate(&start, |state| {
            let work = Work::new(self.gemm, self.body, &b.variable(state[2], count), block);
            let mut position = visit(work, &state[..2]);
            let next = b.add(state[2], state[2].like(self.blocks));
            position.push(next);
            (position, b.compare(CompareOp::Less, next, next.like(count)))
        });
    }

    /// One thread runs this, or the whole warpgroup, whose first warp `leads`.
    fn feed(&self, leads: Guard) {
        let Self { body, schedule, ref ring, ref tiles, .. } = *self;
        let (b, depth) = (body.b, schedule.tiling.depth);
        let sources = [0, 1].map(|side| Source::of_gemm(self.gemm, side, schedule.element));
        let (mut boxed, mut copied) = (Vec::new(), Vec::new());
        for (side, source) in sources.iter().enumerate() {
            let (feed, tile) = (schedule.feeds[side], tiles[side]);
            if feed.path == Path::Boxes {
                let boxes = Boxes::new(source, feed.major).expect("the source allows its feed");
                // The instruction's left operand is rounded in registers.
                let map = boxes.map(b, &tile, side == schedule.orient([0, 1])[1]);
                b.prefetch_tensor_map(map);
                boxed.push((side, boxes, map));
            } else {
                let thread = self.thread.clone();
                copied
                    .push((side, Stager { body, source, feed, tile, thread, threads: WARPGROUP }));
            }
        }
        let by_one =
            |work: &dyn Fn()| b.only_if(leads, || b.only_if(leads.map(|_| b.elect()), work));
        let bytes = boxed.iter().map(|(side, ..)| tiles[*side].stage_bytes()).sum();

        // Every stage is free in the first lap.
        self.each_tile(1, |work, position| {
            b.fold(self.slabs(), position, |slab, position| {
                let (stage, deep) = (ring.stage(&position), work.first.clone() + slab * depth);
                let (full, corner) =
                    (ring.full(&stage), |side: usize| [work.corner[side].clone(), deep.clone()]);
                b.wait_for_phase(ring.barriers, &ring.free(&stage), position[1]);
                if !boxed.is_empty() {
                    by_one(&|| {
                        b.arrive_expecting(ring.barriers, &full, bytes);
                        for &(side, ref boxes, map) in &boxed {
                            let from = (map, &work.entry, corner(side));
                            boxes.copy(b, from, (&tiles[side], &stage), (ring.barriers, &full));
                        }
                    });
                }
                for (side, stager) in &copied {
                    let (batch, stage) = (work.batch.clone(), stage.clone());
                    stager.begin(
                        &Window { batch, corner: corner(*side), stage, wanted: None },
                        0,
                        1,
                    );
                }
                if !copied.is_empty() {
                    b.arrive_after_copies(ring.barriers, &full);
                }
                ring.next(&position)
            })
        });
        if !copied.is_empty() {
            b.commit_copies();
            b.wait_for_copies(0);
        }
    }

    /// `number` counts the multiplying warps.
    fn multiply(&self, number: &Index) {
        let Self { body, schedule, ref ring, .. } = *self;
        let (b, element, tiling) = (body.b, schedule.element, schedule.tiling);
        let ([left, right], [rows, columns]) =
            (schedule.orient(self.tiles), schedule.orient(tiling.patch()));
        let ([team, warp], lane) =
            (split(number, [tiling.team_count(), WARPGROUP_WARPS]), self.thread.modulo(WARP));
        let [down, along] = split(&team, schedule.orient(tiling.teams));
        let (top, first_column) = (down * rows, along * columns);
        // `wgmma` reads TF32 from shared memory only along the depth, and without rounding it.
        let in_registers = element == DType::F32;
        let release = |position: &[Val], guard| {
            b.meet_warp();
            b.arrive(
                ring.barriers,
                &ring.free(&ring.stage(position)),
                b.both(guard, b.below(&lane, 1)),
            );
        };

        self.each_tile(0, |work, position| {
            let sums: Vec<_> = (0..rows / ROWS).map(|_| b.accumulators(columns)).collect();
            let state =
                b.fold(self.slabs(), &[position, &position[..1]].concat(), |slab, state| {
                    let (position, before) = state.split_at(2);
                    let stage = ring.stage(position);
                    b.wait_for_phase(ring.barriers, &ring.full(&stage), position[1]);
                    if schedule.uses(Path::Copies) && !in_registers {
                        b.fence_proxy();
                    }
                    let mut products = Vec::new();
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
                            products.push((sums, left, right));
                        }
                    }
                    b.wgmma(element, &products);
                    // The next slab needs the registers, and the other warpgroup fills the gap. Without
                    // them this slab stays in flight, and the one before it is done.
                    b.wait_for_products(if in_registers { 0 } else { 1 });
                    if in_registers {
                        release(position, None);
                    } else if self.slabs() > 1 {
                        release(before, b.below(&(slab + -1), self.slabs()));
                    }
                    [&ring.next(position), &position[..1]].concat()
                });
            if !in_registers {
                b.wait_for_products(0);
                release(&state[2..], None);
            }

            let [row, column] = schedule.orient(work.corner);
            let patch = Patch {
                strips: sums.iter().map(|sums| b.accumulated(sums)).collect(),
                corner: [row + top.clone() + warp.clone() * 16, column + first_column.clone()],
                pitch: ROWS,
                transposed: schedule.swapped,
            };
            let own = number.clone() * PIECE;
            let results = Results { body, batch: work.batch, value: self.gemm.dot };
            results.drain(&patch, &(own + self.tiles[1].end() / 4), &lane);
            state[..2].to_vec()
        });
    }
}
