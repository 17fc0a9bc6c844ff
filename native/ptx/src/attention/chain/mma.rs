//! A GEMM chain by `mma.sync`. Each warp has a strip of 16 rows, and reads all the columns.

use rexla_ir::Index;

use super::block::Block;
use super::problem::Problem;
use super::schedule::Schedule;
use super::staging::Staging;
use crate::attention::fragments::{self, QUAD, RightOperand, interleave};
use crate::body::Body;
use crate::builder::WARP;
use crate::gpu::Isa;
use crate::index::split;
use crate::tensor::{SUBTILE, Tile, WarpTile, step};

pub fn emit(body: &Body, problem: &Problem, schedule: &Schedule) -> Staging {
    let (b, staging, routes) = (body.b, schedule.staging, schedule.products.routes());
    b.enable(Isa::AMPERE);
    let block = Block::new(body, problem, staging, &routes);
    let [warp, lane] = split(&block.thread, [staging.warps, WARP]);
    let (top, features) = (warp.clone() * 16, staging.head / staging.parts);
    let first = block.part.clone() * features;
    let right = |tile: Tile, iteration: &Index| RightOperand {
        b,
        tile,
        stage: iteration.modulo(tile.stages),
        lane: &lane,
    };

    let sums = block.run(
        &fragments::coords(&top, 1, staging.columns, &lane),
        features / QUAD,
        |at, iteration| {
            let (queries, keys) = (block.tiles[2 * at], block.tiles[2 * at + 1]);
            right(keys, iteration).scores(problem.depth, |nth| {
                let corner = [top.clone(), (nth * step(queries.element)).into()];
                vec![queries.left(b, &0.into(), corner, &lane)]
            })
        },
        |at, iteration, weights, sums| {
            let values = right(block.tiles[problem.values[at]].transposed(), iteration);
            values.add_values(problem.sum_element(at), weights, &first, sums)
        },
    );
    for (at, sums) in sums.iter().enumerate() {
        let warp_tile = WarpTile {
            strips: interleave(sums),
            corner: [block.top.clone() + top.clone(), first.clone()],
            pitch: 16,
            transposed: false,
        };
        block.epilogue(at).store_warp_tile(&warp_tile, &(warp.clone() * SUBTILE), &lane);
    }
    staging
}
