//! A GEMM chain without tensor cores, on the thread tiles of `simt`.

use rexla_ir::DType;

use super::block::Block;
use super::problem::Problem;
use super::staging::{Route, Staging};
use crate::attention::simt::{Layout, MAX_HELD, MAX_STAGED, ThreadTile};
use crate::body::Body;
use crate::builder::Builder;
use crate::tensor::Major;

pub fn emit(body: &Body, problem: &Problem) -> Staging {
    let (b, element) = (body.b, DType::F32);
    let route = |at| Route { element, transfer: problem.source(at, element).transfer(false) };
    let routes: Vec<Route> = (0..problem.operands.len()).map(route).collect();
    let layout = Layout::fastest(
        [problem.depth, problem.features],
        problem.values.iter().all(|&at| routes[at].transfer.major == Major::K),
        |layout| time(layout, problem, &routes, b),
    );
    let staging = staging(&layout, problem);
    let block = Block::new(body, problem, staging, &routes);
    let thread_tile = ThreadTile::new(b, layout, &block.thread, staging.end(problem, &routes));

    let sums = block.run(
        &thread_tile.coords,
        layout.own_features(),
        |at, _| thread_tile.scores(&block.tiles[2 * at], &block.tiles[2 * at + 1]),
        |at, _, weights, sums| {
            if at > 0 {
                b.sync_warp();
            }
            thread_tile.add_values(weights, &block.tiles[problem.values[at]].transposed(), sums)
        },
    );

    // Neighbouring threads hold neighbouring runs of a row, so these stores are coalesced as they are.
    let run = layout.run as usize;
    b.without_hoisting(|| {
        for (at, rows) in sums.iter().enumerate() {
            let epilogue = block.epilogue(at);
            for (row, sums) in thread_tile.coords.rows.iter().zip(rows) {
                for (features, sums) in thread_tile.features.chunks(run).zip(sums.chunks(run)) {
                    let first = [block.top.clone() + row.clone(), features[0].clone()];
                    epilogue.store(epilogue.points(&first, layout.run), sums);
                }
            }
        }
    });
    staging
}

fn staging(layout: &Layout, problem: &Problem) -> Staging {
    let [rows, columns] = layout.block();
    let prefetches = staged(layout, problem) <= MAX_STAGED;
    let head = layout.depth.max(layout.features);
    Staging { warps: layout.warps, rows, columns, head, parts: 1, prefetches }
}

/// The elements that a thread copies in each iteration.
fn staged(layout: &Layout, problem: &Problem) -> i64 {
    let streamed = (problem.operands.len() - problem.scores.len()) as i64;
    layout.staged(streamed * layout.depth.max(layout.features))
}

/// By a rough count of instructions, if the layout fits.
fn time(layout: &Layout, problem: &Problem, routes: &[Route], b: &Builder) -> Option<f64> {
    let (Layout { rows, keys, .. }, staging) = (*layout, staging(layout, problem));
    let [scores, sums] = [problem.scores.len(), problem.sums.len()].map(|count| count as i64);
    let bytes = staging.end(problem, routes) + layout.weights_bytes();
    let fits = rows * (scores.max(sums) * keys + sums * layout.own_features()) <= MAX_HELD
        && rows * keys <= problem.max_unroll
        && bytes <= b.shared_limit();
    fits.then(|| {
        let [score, sum] = layout.instructions();
        // Guessed: what a wait for global memory is worth in instructions.
        let wait = if staging.prefetches { 100 } else { 400 };
        let iteration = scores * score
            + sums * sum
            + rows * keys * problem.weight_cost
            + 3 * staged(layout, problem)
            + wait;
        let instructions = staging.iterations(problem) * iteration;
        layout.time(&b.gpu, staging.grid(problem).blocks, bytes, instructions)
    })
}
