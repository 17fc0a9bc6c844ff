//! The launch that finds each operand's greatest magnitude, a part of it in each block.
//!
//! Magnitudes are compared as bits, which puts NaN above infinity.

use rexla_ir::kernel::{Role, ValueId};
use rexla_ir::{DType, Index};
use rexla_schedule::{Span, narrow_type};

use super::EmptyTiles;
use crate::attention::softmax::butterfly;
use crate::body::{Body, Point};
use crate::builder::{Builder, Grid, Place, Val, WARP, tree};
use crate::cost;
use crate::index::{div_ceil, split};
use crate::tensor::{Source, Transfer};

/// Guessed: enough loads in flight to keep memory busy, from few enough blocks that a warp soon reads
/// all their results.
const THREADS: i64 = 512;
const MAX_BLOCKS: i64 = 128;
const VECTORS_IN_FLIGHT: i64 = 4;

pub fn blocks(tiles: &EmptyTiles) -> i64 {
    let elements = [Role::Outer, Role::Inner, Role::Depth].map(|role| tiles.kernel.extent(role));
    div_ceil(elements.iter().product(), THREADS * VECTORS_IN_FLIGHT * 4).min(MAX_BLOCKS)
}

pub fn emit(body: &Body, tiles: &EmptyTiles) -> Grid {
    let (b, grid) = (body.b, Grid { blocks: blocks(tiles), threads: THREADS });
    let ((block, thread), scratch) = (b.block_and_thread(grid), tiles.scratch(b));
    let (warps, number) = (THREADS / WARP, block.clone() * THREADS + thread.clone());
    let [warp, lane] = split(&thread, [warps, WARP]);
    let shared = b.shared_array(DType::U32, warps * tiles.operands.len() as i64);
    for (&operand, at) in tiles.operands.iter().zip(0..) {
        let own = of_thread(body, operand, &number, grid.blocks * THREADS);
        let cell = (warp.clone() + at * warps, b.below(&lane, 1));
        b.store(shared, &[cell], &[of_warp(b, &[own])]);
    }
    b.barrier();
    for at in 0..tiles.operands.len() as i64 {
        let all = b.load(shared, &[(lane.modulo(warps) + at * warps, None)]);
        let place = block.clone() + tiles.first_magnitude() + at * grid.blocks;
        b.store(scratch, &[(place, b.below(&thread, 1))], &[of_warp(b, &all)]);
    }
    grid
}

/// In a later launch, each operand's magnitude. The whole warp must get here.
pub fn read(b: &Builder, tiles: &EmptyTiles, lane: &Index) -> Vec<Val> {
    let (blocks, scratch) = (blocks(tiles), tiles.scratch(b));
    let of_operand = |at: i64| {
        let place = |round: i64| -> Place {
            let (block, _) = b.clamp(&(lane.clone() + round * WARP), blocks);
            (block + tiles.first_magnitude() + at * blocks, None)
        };
        let places: Vec<Place> = (0..div_ceil(blocks, WARP)).map(place).collect();
        of_warp(b, &b.load(scratch, &places)).retyped(DType::F32)
    };
    (0..tiles.operands.len() as i64).map(of_operand).collect()
}

/// Over the vectors that fall to thread `number` of so many.
fn of_thread(body: &Body, (id, roles): (ValueId, [Role; 2]), number: &Index, threads: i64) -> Val {
    let (b, kernel) = (body.b, body.kernel);
    let source = Source::new(kernel, id, narrow_type(kernel, &[id]).unwrap_or(DType::F32), roles);
    let Transfer { major, width, .. } = source.transfer(false);
    let (outer, [across, along]) = (Span::of(kernel, Role::Outer), major.orient(source.spans));
    let shape = [outer.extent(), across.extent(), along.extent() / width];
    let vectors: i64 = shape.iter().product();
    let at_once =
        (cost::max_unroll(kernel, kernel.slice([id])) / width).clamp(1, VECTORS_IN_FLIGHT);
    let none = [Val::int(DType::U32, 0)];
    b.fold(div_ceil(vectors, threads * at_once), &none, |round, mut found| {
        let vector = |nth: i64| -> Vec<Point> {
            let slot = (round.clone() * at_once + nth) * threads + number.clone();
            let [entry, line, group] = split(&b.clamp(&slot, vectors).0, shape);
            let batch = body.moved(&body.origin(), &outer, &(entry, None));
            let places: Vec<Place> =
                (0..width).map(|at| (group.clone() * width + at, None)).collect();
            body.spread(&[body.moved(&batch, &across, &(line, None))], &along, &places)
        };
        let values = body.evaluate(&(0..at_once).flat_map(vector).collect::<Vec<_>>(), [id]);
        let bits = values[id].iter().map(|x| x.retyped(DType::U32));
        found.extend(bits.map(|x| b.bitwise("and", &[x, x.like(i32::MAX.into())])));
        vec![tree(&found, &|x, y| b.extreme("max", x, y))]
    })[0]
}

fn of_warp(b: &Builder, own: &[Val]) -> Val {
    let greater = |x, y| b.extreme("max", x, y);
    butterfly(b, 1..WARP, tree(own, &greater), greater)
}
