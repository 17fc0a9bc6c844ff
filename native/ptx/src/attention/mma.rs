//! Flash attention by `mma.sync`. As in FlashAttention-2, the warps split the queries and each
//! reads all the keys, so no softmax statistics pass between warps.

use rexla_ir::Index;

use super::block::Block;
use super::fragments::RightOperand;
use super::mainloop::Mainloop;
use super::problem::{KEY, Partition, Problem, QUERY};
use super::schedule::Schedule;
use super::softmax;
use super::strips::Strips;
use crate::body::Body;
use crate::builder::{Val, WARP};
use crate::index::{div_ceil, split};
use crate::tensor::{SUBTILE, step};

/// The most registers that keep the queries' fragments from one iteration to the next. Guessed.
pub const MAX_QUERY_REGISTERS: i64 = 32;

/// The registers that all the fragments of a warp's queries fill.
pub fn query_registers(schedule: &Schedule) -> i64 {
    schedule.strips * schedule.depth / step(schedule.element) * 4
}

pub fn emit(body: &Body, problem: &Problem, schedule: &Schedule) -> Partition {
    let (b, element, count) = (body.b, schedule.element, schedule.strips);
    b.enable(schedule.isa());
    b.min_blocks_per_sm(1);
    let block = Block::new(body, problem, schedule.partition(problem));
    let [warp, lane] = split(&block.thread, [schedule.warps, WARP]);
    let (top, only) = (warp.clone() * (16 * count), Index::default());
    let strips = Strips::new(&block, element, top.clone(), count, lane.clone());
    let tiles @ [queries, keys, values] = schedule.tiles();
    let mainloop = Mainloop::new(&block, schedule.transfers, tiles);
    mainloop.prologue(&[QUERY, KEY]);
    b.barrier();

    let query = |nth: i64| -> Vec<[Val; 4]> {
        let corner = |strip: i64| [top.clone() + 16 * strip, (nth * step(element)).into()];
        (0..count).map(|strip| queries.left(b, &only, corner(strip), &lane)).collect()
    };
    let steps = div_ceil(problem.depth, step(element));
    let kept: Option<Vec<_>> =
        (query_registers(schedule) <= MAX_QUERY_REGISTERS).then(|| (0..steps).map(query).collect());
    let [keys, values] =
        [keys, values].map(|tile| RightOperand { b, tile, stage: only.clone(), lane: &lane });

    let rows = mainloop.run(
        &strips.start(schedule.features),
        |iteration| {
            let left =
                |nth| kept.as_ref().map_or_else(|| query(nth), |kept| kept[nth as usize].clone());
            strips.logits(iteration, keys.scores(problem.depth, left))
        },
        |iteration, logits, rows| {
            let weights = strips.weigh(iteration, &logits, rows);
            let sums = values.add_values(element, &weights, &0.into(), &softmax::sums(rows));
            softmax::set_sums(rows, sums);
        },
    );
    strips.finish(rows, &(warp * SUBTILE));
    block.partition
}
