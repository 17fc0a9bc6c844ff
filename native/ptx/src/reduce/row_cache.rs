//! Caches rows that are too long for registers in shared memory, so that later sweeps do not read
//! global memory again.
//!
//! A thread reads back only what it wrote itself, so this needs no barrier. It changes no result,
//! and so may depend on how much shared memory the card has. What does not fit is loaded again.
//!
//! Where later sweeps need a load only through one value of its size, as softmax needs only the
//! exponential, that value takes the load's place and is not computed again.

use rexla_ir::Index;
use rexla_ir::kernel::ValueId;

use super::layout::Layout;
use super::team::Team;
use crate::body::{Body, Point};
use crate::builder::{Array, Place, VECTOR_BYTES};

pub struct RowCache<'a> {
    body: &'a Body<'a>,
    layout: &'a Layout,
    thread: Index,
    areas: Vec<Area>,
}

/// A cell for each of the block's points.
struct Area {
    /// Its first byte.
    start: i64,
    /// What it holds for each sweep to read, and then nothing for the one past the last.
    holds: Vec<Option<ValueId>>,
}

impl<'a> RowCache<'a> {
    /// `sweeps` has the roots that each sweep of this launch evaluates.
    pub fn new(body: &'a Body, layout: &'a Layout, thread: Index, sweeps: &[Vec<ValueId>]) -> Self {
        let (b, kernel) = (body.b, body.kernel);
        let dependence = kernel.dependence();
        let is_streamed = |id: &ValueId| {
            let spans = layout.sides.iter().map(|side| &side.span).chain([&layout.inner]);
            let mut fastest = spans.filter_map(|span| span.axes.last());
            kernel.value(*id).scalar.is_direct_load()
                && fastest.all(|&axis| dependence[id.index()].contains(axis))
        };
        let points = layout.steps().saturating_mul(layout.width * layout.rows() * layout.threads());
        let (mut start, mut areas) = (Team::joining_bytes(layout), Vec::new());
        for load in kernel.value_ids().filter(|id| layout.iterations() > 1 && is_streamed(id)) {
            let bytes = kernel.value(load).dtype.bytes() as i64;
            if points <= (b.shared_limit() - start) / bytes
                && let holds = successors(body, load, sweeps)
                && holds.iter().any(Option::is_some)
                && areas.iter().all(|area: &Area| area.holds != holds)
            {
                areas.push(Area { start, holds });
                start += points * bytes;
            }
        }
        Self { body, layout, thread, areas }
    }

    /// One that keeps nothing.
    pub fn none(body: &'a Body, layout: &'a Layout) -> Self {
        Self { body, layout, thread: Index::default(), areas: Vec::new() }
    }

    /// Gives the points of an iteration what earlier sweeps have kept.
    pub fn recall(&self, sweep: usize, iteration: &Index, points: &mut [Point]) {
        for area in &self.areas {
            let Some(id) = area.holds[sweep] else { continue };
            let (shared, cells) = self.cells(area, id, iteration);
            let values = self.body.b.load(shared, &cells);
            points.iter_mut().zip(values).for_each(|(point, x)| point.reduced.push((id, x)));
        }
    }

    /// Keeps what the next sweep is to find, where it is not there yet.
    pub fn keep(&self, sweep: usize, iteration: &Index, points: &[Point]) {
        for area in self.areas.iter().filter(|area| area.holds[sweep] != area.holds[sweep + 1]) {
            let Some(id) = area.holds[sweep + 1] else { continue };
            let (shared, cells) = self.cells(area, id, iteration);
            self.body.b.store(shared, &cells, &self.body.evaluate(points, [id])[id]);
        }
    }

    /// A cell for each point of an iteration: by row, then step, then element. Threads alternate a
    /// vector at a time, and the idle steps of the last iteration have none.
    fn cells(&self, area: &Area, id: ValueId, iteration: &Index) -> (Array, Vec<Place>) {
        let (b, layout, dtype) = (self.body.b, self.layout, self.body.kernel.value(id).dtype);
        let Layout { width, unroll, .. } = *layout;
        let (in_step, bytes) = (layout.rows() * width, dtype.bytes() as i64);
        let (vector, first) = (in_step.min(VECTOR_BYTES / bytes), area.start / bytes);
        let cell = |at: i64| {
            let step = iteration.clone() * unroll + at / width % unroll;
            let nth = at / (width * unroll) * width + at % width;
            let line = (step.clone() * (in_step / vector) + nth / vector) * layout.threads();
            let cell = (line + self.thread.clone()) * vector + (nth % vector + first);
            (cell, b.below(&step, layout.steps()))
        };
        let end = first + layout.steps() * in_step * layout.threads();
        (b.shared_array(dtype, end), (0..in_step * unroll).map(cell).collect())
    }
}

/// What stands for `load` at the start of each sweep, and after the last.
fn successors(body: &Body, load: ValueId, sweeps: &[Vec<ValueId>]) -> Vec<Option<ValueId>> {
    let bytes = |id: ValueId| body.kernel.value(id).dtype.bytes();
    let mut holds = vec![None];
    for (number, roots) in sweeps.iter().enumerate() {
        let (held, later) = (holds[number], sweeps[number + 1..].concat());
        let current = held.unwrap_or(load);
        let needs_current = |known: Option<ValueId>| {
            body.kernel
                .slice_until(later.iter().copied(), |id| Some(id) == known)
                .contains(&current)
        };
        let evaluated = body.kernel.slice_until(roots.iter().copied(), |id| Some(id) == held);
        let is_at_hand = held.is_some() || evaluated.contains(&load);
        holds.push((is_at_hand && needs_current(None)).then(|| {
            let mut latest = evaluated.into_iter().rev().filter(|&id| bytes(id) == bytes(load));
            latest.find(|&id| !needs_current(Some(id))).unwrap_or(current)
        }));
    }
    holds
}
