//! Warp-specialised flash attention by Hopper's `wgmma`. One producer thread loads keys and values
//! by TMA, and consumer warpgroups of 64 rows each multiply them.
//!
//! Each stage of either operand has a *full* and an *empty* mbarrier. The warpgroups synchronise
//! nowhere else, so one has the tensor cores while another computes its softmax.

use rexla_ir::{CompareOp, DType, Index};

use super::block::Block;
use super::fragments::{as_left, by_row, interleave};
use super::mainloop::Mainloop;
use super::problem::{KEY, Partition, Problem, QUERY, VALUE};
use super::schedule::Schedule;
use super::softmax;
use super::strips::Strips;
use crate::body::Body;
use crate::builder::{Array, Builder, Factor, RegisterSplit, WARP, WARPGROUP_WARPS};
use crate::index::{div_ceil, split};
use crate::tensor::{SUBTILE, TmaTensor, step};

/// Double buffering. Guessed.
pub const STAGES: i64 = 2;

/// The registers that the producer keeps. Guessed; `check-sass` finds any spill.
const PRODUCER_REGISTERS: i64 = 32;

/// Before this release, `ptxas` serialises the `wgmma`s if a conversion to `f16` is the first to
/// read their accumulators. A multiplication by 1 in between prevents that.
const WAITS_TO_CONVERT: (u32, u32) = (12, 8);

/// Two for each stage of the keys and of the values.
const BARRIERS: i64 = 4 * STAGES;

/// The tiles, a subtile of the results for each warp, and the barriers.
pub fn shared_bytes(schedule: &Schedule) -> i64 {
    schedule.tiles()[VALUE].end() + schedule.warps * SUBTILE * 4 + BARRIERS * 8
}

pub fn registers(schedule: &Schedule) -> RegisterSplit {
    RegisterSplit::new(1, schedule.warps / WARPGROUP_WARPS, PRODUCER_REGISTERS)
}

struct Barriers<'a> {
    b: &'a Builder,
    array: Array,
    first: i64,
}

impl Barriers<'_> {
    fn full(&self, operand: usize, iteration: &Index) -> Index {
        iteration.modulo(STAGES) + self.first + (operand - KEY) as i64 * STAGES
    }

    fn empty(&self, operand: usize, iteration: &Index) -> Index {
        self.full(operand, iteration) + 2 * STAGES
    }

    /// Waits until the phase that belongs to `iteration` has ended.
    fn wait(&self, barrier: &Index, iteration: &Index) {
        let parity = self.b.index(&iteration.quotient(STAGES).modulo(2));
        self.b.wait_for_phase(self.array, barrier, self.b.resize(parity, DType::S32));
    }
}

pub fn emit(body: &Body, problem: &Problem, schedule: &Schedule) -> Partition {
    let b = body.b;
    b.enable(schedule.isa());
    b.min_blocks_per_sm(1);
    let block = Block::new(body, problem, schedule.partition(problem));
    let cells = shared_bytes(schedule) / 8;
    let barriers =
        Barriers { b, array: b.shared_array(DType::U64, cells), first: cells - BARRIERS };
    b.only_if(b.below(&block.thread, 1), || {
        for (operand, stage) in (0..STAGES).flat_map(|at| [(KEY, at.into()), (VALUE, at.into())]) {
            b.init_barrier(barriers.array, &barriers.full(operand, &stage), 1);
            b.init_barrier(barriers.array, &barriers.empty(operand, &stage), schedule.warps);
        }
    });
    Mainloop::new(&block, schedule.transfers, schedule.tiles()).prologue(&[QUERY]);
    b.fence_proxy();
    b.barrier();

    let RegisterSplit { initial, producer, consumer } = registers(schedule);
    let warp = b.uniform(b.resize(b.index(&block.thread.quotient(WARP)), DType::S32));
    b.either(
        b.compare(CompareOp::Less, warp, warp.like(WARPGROUP_WARPS)),
        || {
            b.setmaxnreg(initial, producer);
            b.only_if(Some(b.compare(CompareOp::Equal, warp, warp.like(0))), || {
                b.only_if(Some(b.elect()), || produce(&block, schedule, &barriers));
            });
        },
        || {
            b.setmaxnreg(initial, consumer);
            let number = b.variable(b.sub(warp, warp.like(WARPGROUP_WARPS)), schedule.warps);
            consume(&block, schedule, &barriers, &number);
        },
    );
    block.partition
}

fn produce(block: &Block, schedule: &Schedule, barriers: &Barriers) {
    let (b, tiles) = (block.body.b, schedule.tiles());
    let sources = block.problem.sources(schedule.element);
    let by_tma = [KEY, VALUE].map(|at| {
        let tma = TmaTensor::new(&sources[at], tiles[at].major).expect("the source allows TMA");
        let map = tma.map(b, &tiles[at], false);
        (at, tma, map)
    });
    b.fold_range(&block.iterations, &[], |iteration, nothing| {
        let nth = block.iterations_before(&iteration);
        for &(at, ref tma, map) in &by_tma {
            // Waits for the stage's previous use, which has the parity of its next. At first all
            // are empty.
            barriers.wait(&barriers.empty(at, &nth), &(nth.clone() + STAGES));
            let (full, mut corner) = (barriers.full(at, &nth), [0.into(), 0.into()]);
            corner[usize::from(at == VALUE)] = block.first_key(&iteration);
            b.arrive_expecting(barriers.array, &full, tiles[at].stage_bytes());
            let to = (&tiles[at], &nth.modulo(STAGES));
            tma.copy(b, (map, &block.entry, corner), to, (barriers.array, &full));
        }
        nothing
    });
}

/// A consumer warp, which is `number` among the block's.
fn consume(block: &Block, schedule: &Schedule, barriers: &Barriers, number: &Index) {
    let (b, element, lane) = (block.body.b, schedule.element, block.thread.modulo(WARP));
    let [queries, keys, values] = schedule.tiles();
    let [warpgroup, _] = split(number, [schedule.warps / WARPGROUP_WARPS, WARPGROUP_WARPS]);
    let strips = Strips::new(block, element, number.clone() * 16, 1, lane.clone());
    let deep = |nth: i64| Index::from(nth * step(element));
    let release = |operand: usize, iteration: &Index| {
        b.wgmma_wait(0);
        b.sync_warp();
        b.arrive(barriers.array, &barriers.empty(operand, iteration), b.below(&lane, 1));
    };

    let start = strips.start(schedule.features);
    let rows = softmax::fold(b, &block.iterations, &start, |iteration, rows| {
        let done = block.iterations_before(&iteration);
        let (stage, scores) = (done.modulo(STAGES), b.accumulators(schedule.keys));
        barriers.wait(&barriers.full(KEY, &done), &done);
        let mmas = (0..div_ceil(block.problem.depth, step(element))).map(|nth| {
            let left = queries.descriptor(
                b,
                &0.into(),
                [warpgroup.clone() * (16 * WARPGROUP_WARPS), deep(nth)],
            );
            (&scores, Factor::Shared(left), keys.descriptor(b, &stage, [0.into(), deep(nth)]))
        });
        b.wgmma_overwrite(element, &mmas.collect::<Vec<_>>());
        release(KEY, &done);

        let mut scores = b.accumulated(&scores);
        if element == DType::F16 && b.gpu.cuda < WAITS_TO_CONVERT {
            scores.as_flattened_mut().iter_mut().for_each(|x| *x = b.mul(*x, softmax::float(1.0)));
        }
        let logits = strips.logits(&iteration, by_row(&[scores]));
        let weights = as_left(b, element, &strips.weigh(&iteration, &logits, rows));
        let sums = b.accumulators_of(interleave(&softmax::sums(rows))[0].as_flattened());
        barriers.wait(&barriers.full(VALUE, &done), &done);
        let mmas = weights[0].iter().zip(0..).map(|(&left, nth)| {
            (&sums, Factor::Registers(left), values.descriptor(b, &stage, [0.into(), deep(nth)]))
        });
        b.wgmma(element, &mmas.collect::<Vec<_>>());
        release(VALUE, &done);
        softmax::set_sums(rows, by_row(&[b.accumulated(&sums)]));
    });
    strips.finish(rows, &(number.clone() * SUBTILE + values.end() / 4));
}
