//! Flash attention without tensor cores, on the thread tiles of `simt`.

use rexla_ir::DType;

use super::block::Block;
use super::mainloop::{self, Mainloop};
use super::partials::{self, Partials};
use super::problem::{KEY, Partition, Problem, QUERY, VALUE};
use super::simt::{ACROSS, Layout, MAX_HELD, MAX_STAGED, ThreadTile};
use super::softmax::{self, Row};
use crate::body::Body;
use crate::builder::{Builder, WARP};
use crate::tensor::{Major, Tile, Transfer};

pub fn emit(body: &Body, problem: &Problem) -> Partition {
    let (b, transfers) = (body.b, problem.sources(DType::F32).map(|source| source.transfer(false)));
    let layout = Layout::fastest(
        [problem.depth, problem.features],
        transfers[VALUE].major == Major::Mn,
        |layout| time(layout, problem, transfers, b),
    );
    let block = Block::new(body, problem, partition(&layout, problem, b));
    b.min_blocks_per_sm(1);
    let tiles @ [queries, keys, values] = tiles(&layout, transfers);
    let thread_tile = ThreadTile::new(b, layout, &block.thread, values.end());
    let coords = &thread_tile.coords;

    let (mainloop, softmax) = (Mainloop::new(&block, transfers, tiles), block.softmax(false));
    mainloop.prologue(&[QUERY, KEY]);
    b.barrier();
    let mut rows = mainloop.run(
        &vec![Row::new(layout.own_features()); layout.rows as usize],
        |iteration| block.logits(coords, iteration, thread_tile.scores(&queries, &keys)),
        |iteration, logits, rows| {
            let weights = softmax.advance_all(b, rows, &logits, ACROSS);
            let weights = block.apply_factor(coords, iteration, weights);
            let sums = thread_tile.add_values(&weights, &values, &softmax::sums(rows));
            softmax::set_sums(rows, sums);
        },
    );

    let held = Partials::in_shared(b, problem, 1, block.partition.rows);
    b.without_hoisting(|| {
        for (row, at) in rows.iter_mut().zip(&coords.rows) {
            row.reduce_total(b, ACROSS);
            softmax.finalize(b, row);
            let leads = b.below(&thread_tile.column, 1);
            held.write(&0.into(), &(at.clone(), None), row, &thread_tile.features, leads);
        }
    });
    block.merge_and_store(&held);
    block.partition
}

fn partition(layout: &Layout, problem: &Problem, b: &Builder) -> Partition {
    let splits = problem.tiled_splits(layout.block()[0], layout.warps, &b.gpu);
    problem.partition(layout.warps * WARP, layout.block(), splits)
}

fn tiles(layout: &Layout, transfers: [Transfer; 3]) -> [Tile; 3] {
    let [rows, keys] = layout.block();
    mainloop::tiles(DType::F32, transfers, [rows, keys, layout.depth, layout.features], 1)
}

/// By a rough count of instructions, if the layout fits.
fn time(layout: &Layout, problem: &Problem, transfers: [Transfer; 3], b: &Builder) -> Option<f64> {
    let (Layout { rows, keys, depth, features, .. }, own) = (*layout, layout.own_features());
    let bytes = (tiles(layout, transfers)[VALUE].end() + layout.weights_bytes())
        .max(partials::bytes(problem, layout.block()[0]));
    let fits = rows * (keys + own) <= MAX_HELD
        && layout.staged(depth.max(features)) <= MAX_STAGED
        && rows * keys <= problem.logit.max_unroll
        && bytes <= b.shared_limit();
    fits.then(|| {
        let ([score, sum], partition) = (layout.instructions(), partition(layout, problem, b));
        let softmax = rows * (12 * keys + own + 16);
        let iteration = score + sum + softmax + 3 * layout.staged(depth + features) + 100;
        layout.time(&b.gpu, partition.grid(problem).blocks, bytes, partition.iterations * iteration)
    })
}
