//! Flash attention by `mma.sync`. As in FlashAttention-2, the warps split the queries and each
//! reads all the keys, so no softmax statistics pass between warps.

use rexla_ir::{DType, Index};

use super::block::Block;
use super::mainloop::Mainloop;
use super::problem::{KEY, Partition, Problem, QUERY};
use super::schedule::Schedule;
use super::softmax::float;
use super::strips::{self, Fragments, Strips};
use crate::body::Body;
use crate::builder::{Builder, Val, WARP};
use crate::index::split;
use crate::tensor::{SUBTILE, Tile, step};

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

    let deep = |nth: usize| Index::from(nth as i64 * step(element));
    let query = |nth: usize| -> Vec<[Val; 4]> {
        let corners = (0..count).map(|strip| [top.clone() + 16 * strip, deep(nth)]);
        corners.map(|corner| queries.left(b, &only, corner, &lane)).collect()
    };
    let steps = (schedule.depth / step(element)) as usize;
    let kept: Option<Vec<_>> =
        (query_registers(schedule) <= MAX_QUERY_REGISTERS).then(|| (0..steps).map(query).collect());
    // Adds one step to each strip, given the right fragments of each 16 columns.
    let multiply =
        |sums: &mut Fragments, left: &[[Val; 4]], right: &dyn Fn(i64) -> [[Val; 2]; 2]| {
            for pair in 0..sums[0].len() / 2 {
                let right = right(16 * pair as i64);
                for (strip, &left) in sums.iter_mut().zip(left) {
                    for (sum, right) in strip[2 * pair..].iter_mut().zip(right) {
                        *sum = b.mma(element, left, right, *sum);
                    }
                }
            }
        };

    let rows = mainloop.run(
        &strips.start(schedule.features),
        |iteration| {
            let mut scores =
                vec![vec![[float(0.0); 4]; schedule.keys as usize / 8]; count as usize];
            for nth in 0..steps {
                let left = kept.as_ref().map_or_else(|| query(nth), |kept| kept[nth].clone());
                multiply(&mut scores, &left, &|key| {
                    keys.right(b, &only, [key.into(), deep(nth)], &lane)
                });
            }
            strips.logits(iteration, &scores)
        },
        |logits, rows| {
            let weights = strips.weigh(&logits, rows);
            let mut sums = strips::fragments(rows);
            for nth in 0..weights[0].len() {
                let left: Vec<_> = weights.iter().map(|strip| strip[nth]).collect();
                multiply(&mut sums, &left, &|at| value(b, &values, [at.into(), deep(nth)], &lane));
            }
            strips::set_sums(rows, &sums);
        },
    );
    strips.finish(rows, &(warp * SUBTILE));
    block.partition
}

/// [`Tile::right`], with the keys of a step in the order that [`Strips::weigh`] gives them.
fn value(b: &Builder, tile: &Tile, corner: [Index; 2], lane: &Index) -> [[Val; 2]; 2] {
    if tile.element != DType::F32 {
        return tile.right(b, &0.into(), corner, lane);
    }
    let ([feature, key], [g, t]) = (corner, split(lane, [8, 4]));
    [0, 8].map(|right| {
        let position =
            |nth| [feature.clone() + g.clone() + right, key.clone() + t.clone() * 2 + nth];
        let cells = [0, 1].map(|nth| (tile.cell(b, &0.into(), position(nth)), None));
        let words = b.load(tile.array(b), &cells);
        [0, 1].map(|nth| b.round_to_tf32(words[nth]))
    })
}
