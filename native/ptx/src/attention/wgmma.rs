//! Attention by Hopper's `wgmma`: one thread asks for boxes of keys and values, and warpgroups of 64
//! rows multiply them.
//!
//! Each stage of either operand has a barrier that says it is full and one that says it is free. The
//! warpgroups meet nowhere else, so one has the tensor cores while another takes exponentials.

use rexla_ir::{CompareOp, DType, Index};

use super::block::Block;
use super::problem::{Cut, KEY, Problem, QUERY, VALUE};
use super::schedule::Schedule;
use super::softmax;
use super::strips::{self, Strips};
use super::sweep::Sweep;
use crate::body::Body;
use crate::builder::{Array, Builder, Factor, WARP, WARPGROUP_REGISTERS, WARPGROUP_WARPS};
use crate::index::{div_ceil, split};
use crate::tensor::{Boxes, PIECE, step};

pub const STAGES: i64 = 2;

/// The registers that a feeding thread keeps.
const FEEDING_REGISTERS: i64 = 32;

/// Older assemblers run the products one by one if a conversion to `f16` is the first to read their
/// sums. A multiplication by 1 keeps the two apart.
const WAITS_TO_CONVERT: (u32, u32) = (12, 8);

/// Two for each stage of the keys and of the values.
const BARRIERS: i64 = 4 * STAGES;

/// The tiles, a piece of the results for each warp, and the barriers.
pub fn shared_bytes(schedule: &Schedule) -> i64 {
    schedule.tiles()[VALUE].end() + schedule.warps * PIECE * 4 + BARRIERS * 8
}

/// The registers that a thread starts with, and those that a multiplying one gets.
pub fn registers(schedule: &Schedule) -> [i64; 2] {
    let teams = schedule.warps / WARPGROUP_WARPS;
    let share = WARPGROUP_REGISTERS / (teams + 1) / 8 * 8;
    [share, (share + (share - FEEDING_REGISTERS) / teams) / 8 * 8]
}

struct Barriers<'a> {
    b: &'a Builder,
    array: Array,
    first: i64,
}

impl Barriers<'_> {
    fn full(&self, operand: usize, trip: &Index) -> Index {
        trip.modulo(STAGES) + self.first + (operand - KEY) as i64 * STAGES
    }

    fn free(&self, operand: usize, trip: &Index) -> Index {
        self.full(operand, trip) + 2 * STAGES
    }

    /// Waits until the phase that belongs to `trip` has ended.
    fn wait(&self, barrier: &Index, trip: &Index) {
        let parity = self.b.index(&trip.quotient(STAGES).modulo(2));
        self.b.wait_for_phase(self.array, barrier, self.b.resize(parity, DType::S32));
    }
}

pub fn emit(body: &Body, problem: &Problem, schedule: &Schedule) -> Cut {
    let b = body.b;
    b.enable(schedule.isa());
    b.fit_blocks(1);
    let block = Block::new(body, problem, schedule.cut(problem));
    let cells = shared_bytes(schedule) / 8;
    let barriers =
        Barriers { b, array: b.shared_array(DType::U64, cells), first: cells - BARRIERS };
    b.only_if(b.below(&block.thread, 1), || {
        for (operand, stage) in (0..STAGES).flat_map(|at| [(KEY, at.into()), (VALUE, at.into())]) {
            b.init_barrier(barriers.array, &barriers.full(operand, &stage), 1);
            b.init_barrier(barriers.array, &barriers.free(operand, &stage), schedule.warps);
        }
    });
    Sweep::new(&block, schedule.feeds, schedule.tiles()).open(&[QUERY]);
    b.fence_proxy();
    b.barrier();

    let [share, wanted] = registers(schedule);
    let warp = b.uniform(b.resize(b.index(&block.thread.quotient(WARP)), DType::S32));
    b.either(
        b.compare(CompareOp::Less, warp, warp.like(WARPGROUP_WARPS)),
        || {
            b.trade_registers(share, FEEDING_REGISTERS);
            b.only_if(Some(b.compare(CompareOp::Equal, warp, warp.like(0))), || {
                b.only_if(Some(b.elect()), || feed(&block, schedule, &barriers));
            });
        },
        || {
            b.trade_registers(share, wanted);
            let number = b.variable(b.sub(warp, warp.like(WARPGROUP_WARPS)), schedule.warps);
            multiply(&block, schedule, &barriers, &number);
        },
    );
    block.cut
}

fn feed(block: &Block, schedule: &Schedule, barriers: &Barriers) {
    let (b, tiles) = (block.body.b, schedule.tiles());
    let sources = block.problem.sources(schedule.element);
    let boxed = [KEY, VALUE].map(|at| {
        let boxes = Boxes::new(&sources[at], tiles[at].major).expect("the source allows its feed");
        let map = boxes.map(b, &tiles[at], false);
        (at, boxes, map)
    });
    b.fold(block.cut.trips, &[], |trip, nothing| {
        for &(at, ref boxes, map) in &boxed {
            // For the lap before, which has the parity of the next. In the first, all are free.
            barriers.wait(&barriers.free(at, &trip), &(trip.clone() + STAGES));
            let (full, mut corner) = (barriers.full(at, &trip), [0.into(), 0.into()]);
            corner[usize::from(at == VALUE)] = block.first_key(&trip);
            b.arrive_expecting(barriers.array, &full, tiles[at].stage_bytes());
            let to = (&tiles[at], &trip.modulo(STAGES));
            boxes.copy(b, (map, &block.entry, corner), to, (barriers.array, &full));
        }
        nothing
    });
}

/// `number` counts the multiplying warps.
fn multiply(block: &Block, schedule: &Schedule, barriers: &Barriers, number: &Index) {
    let (b, element, lane) = (block.body.b, schedule.element, block.thread.modulo(WARP));
    let [queries, keys, values] = schedule.tiles();
    let [team, _] = split(number, [schedule.warps / WARPGROUP_WARPS, WARPGROUP_WARPS]);
    let strips = Strips::new(block, element, number.clone() * 16, 1, lane.clone());
    let deep = |nth: i64| Index::from(nth * step(element));
    let release = |operand: usize, trip: &Index| {
        b.wait_for_products(0);
        b.meet_warp();
        b.arrive(barriers.array, &barriers.free(operand, trip), b.below(&lane, 1));
    };

    let start = strips.start(schedule.features);
    let rows = softmax::fold(b, block.cut.trips, &start, |trip, rows| {
        let (stage, scores) = (trip.modulo(STAGES), b.accumulators(schedule.keys));
        barriers.wait(&barriers.full(KEY, &trip), &trip);
        let products = (0..div_ceil(block.problem.depth, step(element))).map(|nth| {
            let left = queries.descriptor(
                b,
                &0.into(),
                [team.clone() * (16 * WARPGROUP_WARPS), deep(nth)],
            );
            (&scores, Factor::Shared(left), keys.descriptor(b, &stage, [0.into(), deep(nth)]))
        });
        b.wgmma_anew(element, &products.collect::<Vec<_>>());
        release(KEY, &trip);

        let mut scores = b.accumulated(&scores);
        if element == DType::F16 && b.gpu.cuda < WAITS_TO_CONVERT {
            scores.as_flattened_mut().iter_mut().for_each(|x| *x = b.mul(*x, softmax::float(1.0)));
        }
        let weights = strips.weigh(&strips.logits(&trip, &vec![scores]), rows);
        let sums = b.accumulators_of(strips::fragments(rows)[0].as_flattened());
        barriers.wait(&barriers.full(VALUE, &trip), &trip);
        let products = weights[0].iter().zip(0..).map(|(&left, nth)| {
            (&sums, Factor::Registers(left), values.descriptor(b, &stage, [0.into(), deep(nth)]))
        });
        b.wgmma(element, &products.collect::<Vec<_>>());
        release(VALUE, &trip);
        strips::set_sums(rows, &vec![b.accumulated(&sums)]);
    });
    strips.finish(rows, &(number.clone() * PIECE + values.end() / 4));
}
