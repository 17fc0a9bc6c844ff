//! The schedule of `Reduce` and `Rows` kernels, and of products with a side too short to tile.
//!
//! For each pass a team sweeps its rows and joins its partial results. A last sweep performs the
//! stores along the rows. Where a sweep needs no loop, later ones find its loads and its values
//! still in registers, so memory is read once.

mod layout;
mod team;

use rexla_ir::kernel::{Role, Scalar, Store, ValueId};
use rexla_ir::{Index, Kernel, ReduceOp};

use self::layout::Layout;
use self::team::{Team, pairwise};
use crate::body::{Body, Point};
use crate::builder::{Grid, Place, Val};
use crate::index::div_ceil;

/// The most steps that add into one accumulator before a sum is split into blocks.
const LONGEST_CHAIN: i64 = 256;

pub fn emit(body: &Body) -> Grid {
    let (b, kernel) = (body.b, body.kernel);
    let layout = Layout::choose(kernel);
    let (block, thread) = b.block_and_thread(layout.grid());
    let team = Team::new(b, &layout, &thread);
    let leads = b.below(&team.member, 1);

    let held: Vec<Place> = (0..layout.held.extent()).map(|at| (at.into(), None)).collect();
    let group = block * layout.teams + team.number.clone();
    let outer = b.clamp_lanes(&group, layout.outer_lanes, layout.outer.extent());
    let rows =
        body.spread(&body.spread(&[body.origin()], &layout.held, &held), &layout.outer, &outer);
    let mut sweep = Sweep { body, layout: &layout, member: &team.member, rows };

    let inner = kernel.axes_with(Role::Inner);
    let (along_rows, once): (Vec<&Store>, Vec<&Store>) =
        kernel.stores.iter().partition(|store| store.index.axes().intersects(inner));
    let passes = kernel.passes();
    for (number, pass) in passes.iter().enumerate() {
        let is_last_sweep = number + 1 == passes.len() && along_rows.is_empty();
        let slots = sweep.slots(pass);
        let ops = slots.iter().map(|&(id, _)| operation(kernel, id).combiner());
        let partials: Vec<_> = ops.zip(sweep.reduce(pass)).collect();
        let totals = team.join(&partials, leads.filter(|_| is_last_sweep), number == 0);
        for ((id, row), total) in slots.into_iter().zip(totals) {
            sweep.rows[row].reduced.push((id, total));
        }
    }
    if !along_rows.is_empty() {
        b.fold(layout.trips(), &[], |trip, nothing| {
            body.store(&sweep.points(&trip), along_rows);
            nothing
        });
    }
    if !once.is_empty() {
        b.only_if(leads, || body.store(&sweep.rows, once));
    }
    layout.grid()
}

fn operation(kernel: &Kernel, reduction: ValueId) -> ReduceOp {
    match kernel.value(reduction).scalar {
        Scalar::Reduce(op, _) => op,
        _ => ReduceOp::Sum,
    }
}

/// One thread's share of its team's rows.
struct Sweep<'a> {
    body: &'a Body<'a>,
    layout: &'a Layout,
    member: &'a Index,
    rows: Vec<Point>,
}

impl Sweep<'_> {
    /// The reduction and the row of each accumulator.
    fn slots(&self, pass: &[ValueId]) -> Vec<(ValueId, usize)> {
        pass.iter().flat_map(|&id| (0..self.rows.len()).map(move |row| (id, row))).collect()
    }

    /// The points of one trip: by row, then step, then lane.
    fn points(&self, trip: &Index) -> Vec<Point> {
        let Layout { ref inner, inner_lanes, members, unroll, .. } = *self.layout;
        let step = |step: i64| {
            let group = (trip.clone() * unroll + step) * members + self.member.clone();
            self.body.b.clamp_lanes(&group, inner_lanes, inner.extent())
        };
        self.body.spread(&self.rows, inner, &(0..unroll).flat_map(step).collect::<Vec<_>>())
    }

    /// The thread's partial result for each slot.
    fn reduce(&self, pass: &[ValueId]) -> Vec<Val> {
        let (b, kernel, trips) = (self.body.b, self.body.kernel, self.layout.trips());
        let slots = self.slots(pass);
        let identity = |&(id, _): &(ValueId, usize)| {
            operation(kernel, id).identity(kernel.value(id).dtype).into()
        };
        let identities: Vec<Val> = slots.iter().map(identity).collect();
        let run = |first: Index, trips| {
            b.fold(trips, &identities, |trip, partials| {
                self.accumulate(pass, &(first + trip), partials)
            })
        };
        if trips * self.layout.unroll <= LONGEST_CHAIN {
            return run(0.into(), trips);
        }
        let length = trips.isqrt();
        b.fold(div_ceil(trips, length), &identities, |block, totals| {
            let partials = totals.into_iter().zip(run(block * length, length)).zip(&slots);
            partials
                .map(|((x, y), &(id, _))| b.binary(operation(kernel, id).combiner(), x, y))
                .collect()
        })
    }

    fn accumulate(&self, pass: &[ValueId], trip: &Index, partials: Vec<Val>) -> Vec<Val> {
        let (b, kernel) = (self.body.b, self.body.kernel);
        let points = self.points(trip);
        let operands = pass.iter().flat_map(|&id| kernel.value(id).scalar.operands());
        let values = self.body.evaluate(&points, operands);
        let (lanes, per_row) = (self.layout.inner_lanes as usize, points.len() / self.rows.len());

        let step = |id: ValueId, partial: Val, first: usize| {
            let lanes = first..first + lanes;
            let next = match kernel.value(id).scalar {
                Scalar::Reduce(op, x) => {
                    b.binary(op.combiner(), partial, pairwise(b, op.combiner(), &values[x][lanes]))
                }
                Scalar::Dot { left, right, .. } => lanes
                    .fold(partial, |sum, at| b.mul_add(values[left][at], values[right][at], sum)),
                _ => unreachable!("a pass holds only reductions"),
            };
            b.select(points[first].guard, next, partial)
        };
        let slot = |((id, row), partial): ((ValueId, usize), Val)| {
            let steps = (row * per_row..(row + 1) * per_row).step_by(lanes);
            steps.fold(partial, |partial, first| step(id, partial, first))
        };
        self.slots(pass).into_iter().zip(partials).map(slot).collect()
    }
}
