//! Loads K tiles of one operand from global to shared memory, through registers.
//!
//! A loader evaluates the operand's fused body, so padding, implicit im2col and widening need no
//! code here. In shared memory a K tile has a line for each K index, whichever way it lay in its
//! buffers.

use rexla_ir::Index;
use rexla_ir::kernel::{Role, ValueId};
use rexla_schedule::Span;

use super::Block;
use super::tile::MIN_DEPTH;
use crate::access::Accesses;
use crate::body::Point;
use crate::builder::{Array, Place};
use crate::index::{power_dividing, split};
use crate::weights::Weights;

pub struct Loader<'a> {
    block: &'a Block<'a>,
    side: usize,
    value: ValueId,
    inner: Span,
    /// Whether neighbouring threads follow K, and so transpose as they store.
    transposes: bool,
    width: i64,
    /// Where the first of its two K tiles starts in shared memory.
    start: i64,
}

/// One thread's part of a K tile. A point's guard fails past the end of K.
pub struct Share {
    points: Vec<Point>,
    cells: Vec<Index>,
}

impl<'a> Loader<'a> {
    pub fn new(block: &'a Block<'a>, side: usize, value: ValueId, start: i64) -> Self {
        let kernel = block.body.kernel;
        let (inner, own) = (Span::of(kernel, Role::Inner), &block.sides[side]);
        let loads = Accesses::loads(kernel, kernel.slice([value]));
        let transposes = loads.traffic(&inner) < loads.traffic(own);
        let along = if transposes { &inner } else { own };
        let per_thread = block.tile.block[side] * block.depth / block.tile.thread_count();
        let limit = block.vector.min(per_thread).min(power_dividing(along.extent()));
        let width = Weights::new(kernel, &[value]).vector_width(&loads, along, limit);
        Self { block, side, value, inner, transposes, width, start }
    }

    /// The element of shared memory that follows its K tiles.
    pub fn end(&self) -> i64 {
        self.start + 2 * self.block.depth * self.pitch()
    }

    /// The element of shared memory for a K index and a position along the tile's side.
    pub fn cell(&self, stage: &Index, depth: Index, position: Index) -> Index {
        (stage.clone() * self.block.depth + depth) * self.pitch() + position + self.start
    }

    /// This thread's part of K tile number `k_tile`, which goes to `stage`, 0 or 1.
    pub fn share(&self, k_tile: &Index, stage: &Index) -> Share {
        let Block { body, tile, depth, ref thread, ref work, ref sides, .. } = *self.block;
        let (b, own, extent, width) =
            (body.b, &sides[self.side], tile.block[self.side], self.width);
        let (k_width, side_width) = if self.transposes { (width, 1) } else { (1, width) };
        let mut share = Share { points: Vec::new(), cells: Vec::new() };
        for first in (0..extent * depth / width).step_by(tile.thread_count() as usize) {
            let slot = thread.clone() + first;
            let [deep, wide] = if self.transposes {
                let run = MIN_DEPTH / width;
                let [far, wide, near] = split(&slot, [depth / MIN_DEPTH, extent, run]);
                [far * run + near, wide]
            } else {
                split(&slot, [depth, extent / width])
            };
            // Past the edge of its own side, a value only reaches results that are not stored.
            let group = work.corner[self.side].quotient(side_width) + wide.clone();
            let across = b.clamp_vector(&group, side_width, own.extent());
            let across: Vec<Place> = across.into_iter().map(|(at, _)| (at, None)).collect();
            let group =
                (work.first.clone() + k_tile.clone() * depth).quotient(k_width) + deep.clone();
            let down = b.clamp_vector(&group, k_width, self.inner.extent());

            let points = body.spread(std::slice::from_ref(&work.batch), own, &across);
            share.points.extend(body.spread(&points, &self.inner, &down));
            share.cells.extend((0..width).map(|elem| {
                let deep = deep.clone() * k_width + elem % k_width;
                self.cell(stage, deep, wide.clone() * side_width + elem % side_width)
            }));
        }
        share
    }

    pub fn prefetch(&self, share: &Share) {
        self.block.body.prefetch(&share.points, self.value);
    }

    /// Evaluates the operand and writes it to shared memory, with zeros past the end.
    pub fn store(&self, shared: Array, share: &Share) {
        let body = self.block.body;
        let values = body.evaluate(&share.points, [self.value]);
        let masked = values[self.value].iter().zip(&share.points);
        let masked: Vec<_> =
            masked.map(|(&x, point)| body.b.select(point.guard, x, x.like(0))).collect();
        let places: Vec<Place> = share.cells.iter().map(|cell| (cell.clone(), None)).collect();
        body.b.store(shared, &places, &masked);
    }

    /// One vector of padding moves each line to other banks and keeps it aligned.
    fn pitch(&self) -> i64 {
        self.block.tile.block[self.side] + if self.transposes { self.block.vector } else { 0 }
    }
}
