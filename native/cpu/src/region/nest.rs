//! The loop nest of an inlined kernel: over its rows, then for each pass over the reduced axes.
//!
//! The last vector along an axis overlaps the one before, so there is no scalar tail. A store just
//! happens twice, and a reduction masks the lanes that it has had.

use cranelift_codegen::ir::{InstBuilder, Value};
use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Store, ValueId};

use super::access::Storage;
use super::evaluate::{Body, Point, Sum};
use super::jit::Assembler;
use super::lanes::{LANES, Lanes};
use super::vectorize::{UNROLLED_WORK, VectorAxes, WIDTH};

pub(super) fn emit(asm: &Assembler, kernel: &Kernel, buffers: &[Storage]) {
    let dependence = &kernel.dependence();
    let VectorAxes { kept, reduced } = VectorAxes::choose(kernel, dependence);
    let (vector_axis, reduced_axis) = (kept.or(reduced), kept.and(reduced));
    let body = Body { asm, kernel, buffers, dependence, vector_axis, reduced_axis };

    let inner = kernel.axes_with(Role::Inner);
    let outer = (0..kernel.axes.len()).collect::<AxisSet>().without(inner);
    let origin = Point {
        coordinates: vec![Sum::default(); kernel.axes.len()],
        placed: AxisSet::EMPTY,
        values: vec![None; kernel.values.len()],
        accumulator: 0,
        repeated: 0,
    };
    // What needs no reduction can leave the loops over the rows too.
    let mut is_early = vec![false; kernel.values.len()];
    for id in kernel.value_ids() {
        let scalar = &kernel.value(id).scalar;
        is_early[id.index()] =
            !scalar.is_reduction() && scalar.operands().iter().all(|it| is_early[it.index()]);
    }
    let early: Vec<ValueId> = kernel.value_ids().filter(|id| is_early[id.index()]).collect();
    let (each, once): (Vec<&Store>, _) =
        kernel.stores.iter().partition(|store| store.index.axes().intersects(inner));
    body.walk(outer, vec![origin], &early, false, &|mut rows| {
        kernel.passes().iter().for_each(|pass| body.pass(&mut rows, pass));
        if !each.is_empty() {
            let (along, singles) = body.along_rows(&rows);
            along.store_all(inner, singles, &each);
        }
        body.store_all(AxisSet::EMPTY, rows, &once);
    });
}

impl Body<'_, '_> {
    fn store_all(&self, axes: AxisSet, points: Vec<Point>, stores: &[&Store]) {
        let wanted = self.kernel.slice(stores.iter().flat_map(|store| store.operands()));
        self.walk(axes, points, &wanted, false, &|points| {
            points.iter().for_each(|point| stores.iter().for_each(|it| self.store(point, it)));
        });
    }

    /// The body and the rows for a loop over the reduced axes. If that has a vector axis of its own,
    /// each lane of `rows` becomes a row.
    pub fn along_rows(&self, rows: &[Point]) -> (Self, Vec<Point>) {
        let (Some(kept), Some(_)) = (self.vector_axis, self.reduced_axis) else {
            return (*self, rows.to_vec());
        };
        let single = |accumulator: usize| {
            let (mut point, lane) = (rows[accumulator / LANES].clone(), accumulator % LANES);
            point.coordinates[kept].constant += lane as i64;
            let values = point.values.iter_mut().flatten();
            values.for_each(|lanes| *lanes = Lanes::Uniform(self.asm.lane(lanes, lane)));
            Point { accumulator, ..point }
        };
        let along = Self { vector_axis: self.reduced_axis, reduced_axis: None, ..*self };
        (along, (0..rows.len() * LANES).map(single).collect())
    }

    /// Visits all points of `axes` from each of `points`, with `wanted` evaluated. If `is_exact`, the
    /// points say which of their lanes are repeated.
    pub fn walk(
        &self,
        axes: AxisSet,
        mut points: Vec<Point>,
        wanted: &[ValueId],
        is_exact: bool,
        visit: &dyn Fn(Vec<Point>),
    ) {
        points.iter_mut().for_each(|point| self.evaluate(point, wanted));
        let Some(axis) = axes.iter().min_by_key(|&axis| Some(axis) == self.vector_axis) else {
            return visit(points);
        };
        let (extent, rest) = (self.kernel.axes[axis].extent, axes.without(AxisSet::of(axis)));
        let go_on = |points| self.walk(rest, points, wanted, is_exact, visit);
        if Some(axis) == self.vector_axis {
            return self.walk_in_vectors(axis, &points, is_exact, &go_on);
        }
        let all = |varying, constant| {
            go_on(points.iter().map(|it| it.moved(axis, Sum { varying, constant })).collect());
        };
        let work = self.work(wanted.iter().copied(), AxisSet::of(axis)) * points.len() as i64;
        let is_innermost = rest.is_empty() && (is_exact || self.kernel.passes().is_empty());
        match is_innermost && extent * work <= UNROLLED_WORK {
            true => (0..extent).for_each(|at| all(None, at)),
            false => self.asm.count(extent, 1, |at| all(Some(at), 0)),
        }
    }

    fn walk_in_vectors(
        &self,
        axis: usize,
        points: &[Point],
        is_exact: bool,
        visit: &dyn Fn(Vec<Point>),
    ) {
        let (asm, extent) = (self.asm, self.kernel.axes[axis].extent);
        let (unroll, last) = (self.vectors(axis, points.len()), extent - WIDTH);
        let step = unroll * WIDTH;
        let looped =
            if is_exact { extent / step * step } else { (extent + step - 1) / step * step };
        let vectors = |nth: i64, start: Sum, repeated: usize| {
            points.iter().map(move |point| Point {
                accumulator: point.accumulator * unroll as usize + nth as usize,
                repeated,
                ..point.moved(axis, start)
            })
        };
        let iteration = |varying: Option<Value>| {
            let start = |nth: i64| match (Sum { varying, constant: nth * WIDTH }) {
                start if varying.is_some() && looped - step + start.constant > last => {
                    let held = ins!(asm, umin(asm.total(start), asm.word(last)));
                    Sum { varying: Some(held), constant: 0 }
                }
                start => Sum { constant: start.constant.min(last), ..start },
            };
            visit((0..unroll).flat_map(|nth| vectors(nth, start(nth), 0)).collect());
        };
        match looped / step {
            0 => {}
            1 => iteration(None),
            _ => asm.count(looped, step, |first| iteration(Some(first))),
        }
        for (nth, at) in (0..).zip((looped..extent).step_by(LANES)) {
            let start = Sum { varying: None, constant: at.min(last) };
            visit(vectors(nth, start, (at - start.constant) as usize).collect());
        }
    }
}
