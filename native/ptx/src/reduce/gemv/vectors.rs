//! The left operand of a block's GEMVs: a few rows, which all its teams multiply by.
//!
//! A vector of packed weights meets up to 256 bytes of each row, so threads that loaded those for
//! themselves would not coalesce. The block then computes each stretch of the rows once, into shared memory.

use std::ops::Range;

use rexla_ir::kernel::{Role, ValueId};
use rexla_ir::{DType, Index};
use rexla_schedule::Span;

use super::choose::THREADS;
use crate::body::{Body, Point};
use crate::builder::{Array, Place, Val};
use crate::index::{div_ceil, power_dividing};
use crate::reduce::layout::{Layout, Side};
use crate::reduce::row_cache::RowCache;
use crate::reduce::sweep::Sweep;
use crate::reduce::team::Team;

/// The `f32` in a vector access.
const QUAD: i64 = 4;

/// Up to this many neighbouring elements of a row lie in one sector.
const MAX_DIRECT_WIDTH: i64 = 8;

/// The elements that a thread has in flight while it reduces the rows. Guessed.
const REDUCED_POINTS: i64 = 32;

pub struct Vectors<'a> {
    body: &'a Body<'a>,
    layout: &'a Layout,
    thread: &'a Index,
    value: ValueId,
    /// Each knows its reductions.
    rows: Vec<Point>,
}

/// The cells of shared memory that hold one iteration's stretch of a row, or 0 if none do. A quad of
/// padding after each member's share moves the next one to other banks.
pub fn staged_cells(layout: &Layout) -> i64 {
    let is_staged = !layout.interleaved && layout.width > MAX_DIRECT_WIDTH;
    if is_staged { layout.unroll * layout.members * (layout.width + QUAD) } else { 0 }
}

impl<'a> Vectors<'a> {
    /// Does the reductions that the rows need, with the whole block as one team.
    pub fn new(body: &'a Body<'a>, layout: &'a Layout, thread: &'a Index) -> Self {
        let (kernel, span) = (body.kernel, Span::of(body.kernel, Role::Left));
        let (_, [value, _]) = kernel.dots().next().expect("a part has a dot");
        let places: Vec<Place> = (0..span.extent()).map(|row| (row.into(), None)).collect();
        let mut rows = body.spread(&[body.origin()], &span, &places);
        let mut passes = kernel.passes();
        passes.pop();

        let (run, width) = (span.extent(), power_dividing(layout.inner.extent()).min(QUAD));
        let whole = Layout {
            sides: vec![Side { span, run }],
            width,
            members: THREADS,
            teams: 1,
            interleaved: false,
            ..layout.clone()
        };
        let whole = &whole.unrolled((REDUCED_POINTS / (run * width)).max(1));
        let mut team = Team::new(body.b, whole, thread.clone());
        for pass in &passes {
            let mut sweep = Sweep {
                body,
                layout: whole,
                row_cache: RowCache::none(body, whole),
                packed: None,
                unpacked: Vec::new(),
                member: thread.clone(),
                slice: 0.into(),
                rows: rows.clone(),
                done: 0,
            };
            for (&id, totals) in pass.iter().zip(team.all_reduce(&sweep.reduce(pass), None)) {
                rows.iter_mut().zip(totals).for_each(|(row, total)| row.reduced.push((id, total)));
            }
        }
        if !passes.is_empty() && staged_cells(layout) == 0 {
            body.b.barrier();
        }
        Self { body, layout, thread, value, rows }
    }

    /// Makes an iteration's stretch ready to read. Every thread of the block must get here.
    pub fn stage(&self, iteration: &Index) {
        let Some(shared) = self.shared() else { return };
        let (b, Layout { inner, width, members, unroll, .. }) = (self.body.b, self.layout);
        let (quads, each) = (unroll * members * width / QUAD, width / QUAD);
        let (mut places, mut cells) = (Vec::new(), Vec::new());
        for slot in 0..div_ceil(quads, THREADS) {
            let (quad, exists) = b.clamp(&(self.thread.clone() + slot * THREADS), quads);
            let along = iteration.clone() * quads + quad.clone();
            places.extend(b.clamp_vector(&along, QUAD, inner.extent()));
            let first = quad.quotient(each) * (width + QUAD) + quad.modulo(each) * QUAD;
            cells.extend((0..QUAD).map(|elem| (first.clone() + elem, exists)));
        }
        let values = self.evaluate(&places);
        b.barrier();
        b.store(shared, &self.in_each_row(&cells), &values);
        b.barrier();
    }

    /// For each row, its elements at `strip` of `places`, which are a member's for an iteration.
    pub fn read(&self, member: &Index, strip: Range<usize>, places: &[Place]) -> Vec<Val> {
        let Some(shared) = self.shared() else { return self.evaluate(&places[strip]) };
        let Layout { width, members, .. } = *self.layout;
        let cell = |at: i64| (member.clone() + at / width * members) * (width + QUAD) + at % width;
        let cells: Vec<Place> = strip.map(|at| (cell(at as i64), None)).collect();
        self.body.b.load(shared, &self.in_each_row(&cells))
    }

    /// Leaves shared memory to others.
    pub fn release(&self) {
        if self.shared().is_some() {
            self.body.b.barrier();
        }
    }

    fn evaluate(&self, places: &[Place]) -> Vec<Val> {
        let points = self.body.spread(&self.rows, &self.layout.inner, places);
        self.body.evaluate(&points, [self.value])[self.value].to_vec()
    }

    fn shared(&self) -> Option<Array> {
        let cells = staged_cells(self.layout) * self.rows.len() as i64;
        (cells > 0).then(|| self.body.b.shared_array(DType::F32, cells))
    }

    fn in_each_row(&self, cells: &[Place]) -> Vec<Place> {
        let starts = (0..self.rows.len() as i64).map(|row| row * staged_cells(self.layout));
        let of_row = |start| cells.iter().map(move |(cell, guard)| (cell.clone() + start, *guard));
        starts.flat_map(of_row).collect()
    }
}
