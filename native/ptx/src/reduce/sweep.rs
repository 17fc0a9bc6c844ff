//! One thread's strided loop along its team's rows. It is unrolled to keep loads in flight, and a
//! long sum is blocked to bound its rounding error.

use rexla_ir::kernel::{Scalar, Store, ValueId};
use rexla_ir::{BinaryOp, Index, Kernel, ReduceOp};

use super::layout::Layout;
use super::packed::Packed;
use super::row_cache::RowCache;
use super::team::pairwise;
use crate::body::{Body, Point};
use crate::builder::{Builder, Place, Val};
use crate::index::div_ceil;

pub struct Sweep<'a> {
    pub body: &'a Body<'a>,
    pub layout: &'a Layout,
    pub row_cache: RowCache<'a>,
    pub packed: Option<Packed<'a>>,
    /// What each point has loaded from packed rows, which serves every sweep.
    pub unpacked: Vec<Vec<(ValueId, Val)>>,
    pub member: Index,
    pub slice: Index,
    pub rows: Vec<Point>,
    /// Sweeps that this launch has made.
    pub done: usize,
}

pub fn operation(kernel: &Kernel, reduction: ValueId) -> ReduceOp {
    match kernel.value(reduction).scalar {
        Scalar::Reduce(op, _) => op,
        _ => ReduceOp::Sum,
    }
}

/// Applies `step` to the partial results for each of a layout's iterations. Those of a long row start again
/// from `identities` in each block of the sum, and `combine` joins the blocks' at each position.
pub fn blocked_fold(
    b: &Builder,
    layout: &Layout,
    identities: &[Val],
    combine: impl Fn(usize, Val, Val) -> Val,
    step: impl Fn(Index, Vec<Val>) -> Vec<Val>,
) -> Vec<Val> {
    let [sum_blocks, length] = layout.sum_blocks();
    let sum_block = |sum_block: Index| {
        b.fold(length, identities, |iteration, partials| {
            step(sum_block * length + iteration, partials)
        })
    };
    match sum_blocks {
        1 => sum_block(0.into()),
        _ => b.fold(sum_blocks, identities, |number, totals| {
            let pairs = totals.into_iter().zip(sum_block(number)).enumerate();
            pairs.map(|(at, (x, y))| combine(at, x, y)).collect()
        }),
    }
}

impl Sweep<'_> {
    /// Brings packed rows into registers.
    pub fn unpack(&mut self) {
        let Some(packed) = &self.packed else { return };
        self.unpacked = self.visit(&0.into(), |points, places| {
            let mut points = points.to_vec();
            packed.load(&mut points, places);
            points.into_iter().map(|point| point.reduced).collect()
        });
    }

    /// The thread's partial results: for each reduction of the pass, one for each row.
    pub fn reduce(&mut self, pass: &[ValueId]) -> Vec<(BinaryOp, Vec<Val>)> {
        let (b, kernel, rows) = (self.body.b, self.body.kernel, self.rows.len());
        let ops: Vec<ReduceOp> = pass.iter().map(|&id| operation(kernel, id)).collect();
        let identity =
            |(op, &id): (&ReduceOp, _)| vec![op.identity(kernel.value(id).dtype).into(); rows];
        let identities: Vec<Val> = ops.iter().zip(pass).flat_map(identity).collect();

        let combine = |at: usize, x, y| b.binary(ops[at / rows].combiner(), x, y);
        let mut partials =
            blocked_fold(b, self.layout, &identities, combine, |iteration, partials| {
                self.visit(&iteration, |points, places| {
                    self.accumulate(pass, points, places, self.layout.width, &partials)
                })
            });
        if let Some((points, places)) = self.remainder() {
            partials = self.accumulate(pass, &points, &places, 1, &partials);
        }
        self.done += 1;
        ops.iter()
            .zip(partials.chunks(rows))
            .map(|(op, own)| (op.combiner(), own.to_vec()))
            .collect()
    }

    /// Performs stores that move along the rows.
    pub fn store(&self, stores: &[&Store]) {
        self.body.b.fold(self.layout.iterations(), &[], |iteration, nothing| {
            self.visit(&iteration, |points, places| match &self.packed {
                Some(packed) => packed.store(points, places, stores),
                None => self.body.store(points, stores.iter().copied()),
            });
            nothing
        });
        if let Some((points, _)) = self.remainder() {
            self.body.store(&points, stores.iter().copied());
        }
    }

    /// Gives `work` the points of one iteration, by row, then step, then element, and their places
    /// in a row.
    fn visit<T>(&self, iteration: &Index, work: impl FnOnce(&[Point], &[Place]) -> T) -> T {
        let Layout { ref inner, width, members, unroll, .. } = *self.layout;
        let first = (self.slice.clone() * self.layout.iterations() + iteration.clone()) * unroll;
        let step = |step: i64| {
            let vector = (first.clone() + step) * members + self.member.clone();
            self.body.b.clamp_vector(&vector, width, self.layout.swept())
        };
        let head = self.head();
        let places: Vec<Place> =
            (0..unroll).flat_map(step).map(|(at, guard)| (at + head.clone(), guard)).collect();
        let mut points = self.body.spread(&self.rows, inner, &places);
        points.iter_mut().zip(&self.unpacked).for_each(|(point, own)| point.reduced.extend(own));
        if self.layout.rotation.is_some() {
            self.load_guarded(&mut points);
        }
        self.row_cache.recall(self.done, iteration, &mut points);
        let result = work(&points, &places);
        self.row_cache.keep(self.done, iteration, &points);
        result
    }

    /// Loads nothing in idle steps, of which short slices have many.
    fn load_guarded(&self, points: &mut [Point]) {
        let (body, inner) = (self.body, self.layout.inner.axis_set());
        for id in body.kernel.value_ids() {
            if let scalar @ Scalar::Load { index, .. } = &body.kernel.value(id).scalar
                && scalar.operands().is_empty()
                && index.axes().intersects(inner)
            {
                let (buffer, sources) = body.sources(points, id);
                let values = body.b.load(buffer, &sources);
                points.iter_mut().zip(values).for_each(|(point, x)| point.reduced.push((id, x)));
            }
        }
    }

    /// The peeled points at the start of the row, before the loop's.
    fn head(&self) -> Index {
        self.layout.peel.as_ref().map_or(0.into(), |peel| {
            self.body.locate(&self.rows[0], &peel.start).modulo(peel.unit) * -1 + peel.unit
        })
    }

    /// The thread's share of the points before and after the loop's, which the first slice takes.
    fn remainder(&self) -> Option<(Vec<Point>, Vec<Place>)> {
        let (b, Layout { inner, members, peel, .. }) = (self.body.b, self.layout);
        let count = peel.as_ref()?.remainder;
        let place = |step: i64| {
            let (nth, exists) = b.clamp(&(self.member.clone() + step * members), count);
            let sides = [0, self.layout.swept()].map(|skipped| nth.clone() + skipped);
            let [before, after] = b.in_one_type(sides.each_ref());
            let position = b.select(b.less(&nth, &self.head()), before, after);
            (b.variable(position, inner.extent()), b.both(exists, b.below(&self.slice, 1)))
        };
        let places: Vec<Place> = (0..div_ceil(count, *members)).map(place).collect();
        Some((self.body.spread(&self.rows, inner, &places), places))
    }

    /// Adds steps of `width` points to the partial results. A row that the team was only clamped to
    /// is reduced like any other, and never stored.
    fn accumulate(
        &self,
        pass: &[ValueId],
        points: &[Point],
        places: &[Place],
        width: i64,
        partials: &[Val],
    ) -> Vec<Val> {
        let (b, kernel, rows) = (self.body.b, self.body.kernel, self.rows.len());
        let operands = pass.iter().flat_map(|&id| kernel.value(id).scalar.operands());
        let values = self.body.evaluate(points, operands);
        let mut partials = partials.to_vec();
        for step in (0..places.len()).step_by(width as usize) {
            for (at, partial) in partials.iter_mut().enumerate() {
                let first = at % rows * places.len() + step;
                let own = first..first + width as usize;
                let next = match kernel.value(pass[at / rows]).scalar {
                    Scalar::Reduce(op, x) => b.binary(
                        op.combiner(),
                        *partial,
                        pairwise(b, op.combiner(), &values[x][own]),
                    ),
                    Scalar::Dot { left, right, .. } => own.fold(*partial, |sum, at| {
                        b.mul_add(values[left][at], values[right][at], sum)
                    }),
                    _ => unreachable!("a pass holds only reductions"),
                };
                *partial = b.select(places[step].1, next, *partial);
            }
        }
        partials
    }
}
