//! A region as one kernel of one block.
//!
//! Every thread has its own copy of the registers and computes all scalars, so all take the same
//! branches. The threads share out the points of any larger kernel. Other places are in global
//! memory, and a barrier follows each statement that uses one which can change.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Scalar, Skeleton, Store, ValueId};
use rexla_ir::region::{Place, PlaceId, Region, Statement, Terminator};
use rexla_ir::{CompareOp, DType, Index, Kernel, ReduceOp};
use rexla_schedule::Span;

use crate::body::{Body, Point};
use crate::builder::{Array, Builder, Grid, Val, WARP};
use crate::index::{div_ceil, power_above};
use crate::{Argument, Emitted, Error, Gpu, Options};

/// A block of this many leaves each thread all 255 registers on every card.
const MAX_THREADS: i64 = 256;

/// Terms of a reduction whose loads are in flight together. Guessed.
const UNROLLED_TERMS: i64 = 4;

/// The PTX of a region that calls no program.
pub fn emit_region(region: &Region, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    gpu.verify()?;
    let mut threads = 1;
    for statement in region.statements() {
        let Statement::Inline { kernel, .. } = statement else {
            return Err(Error("a GPU's target asks for no calls in a region".into()));
        };
        crate::verify(kernel)?;
        for (rows, _) in groups(kernel).into_iter().filter(|_| !kernel.axes.is_empty()) {
            let wanted = power_above(rows.extent() * team(kernel, &rows));
            threads = threads.max(wanted.clamp(WARP, MAX_THREADS));
        }
    }
    let (b, grid) = (Builder::new(*gpu, options), Grid { blocks: 1, threads });
    Writer::new(&b, region, grid).write();
    b.finish("rexla_region".into(), grid).map(Emitted::from)
}

/// The stores that share their rows, which are all of them but in a bundle.
fn groups(kernel: &Kernel) -> Vec<(Span, &[Store])> {
    if kernel.skeleton == Skeleton::Bundle {
        let groups = kernel.stores.chunk_by(|a, b| a.index.axes() == b.index.axes());
        return groups.map(|all| (Span::new(kernel, all[0].index.axes()), all)).collect();
    }
    let all: AxisSet = (0..kernel.axes.len()).collect();
    vec![(Span::new(kernel, all.without(kernel.axes_with(Role::Inner))), &kernel.stores)]
}

/// The threads that reduce a row together: a warp, if there are too few rows for a thread each.
fn team(kernel: &Kernel, rows: &Span) -> i64 {
    let terms = kernel.extent(Role::Inner);
    if terms >= WARP / 2 && rows.extent() * UNROLLED_TERMS <= terms { WARP } else { 1 }
}

struct Writer<'a> {
    b: &'a Builder,
    region: &'a Region,
    threads: i64,
    thread: Index,
    /// The buffers, and then the frame.
    arrays: Vec<Array>,
    /// Those of each place. They change, so each use takes a copy.
    variables: Vec<Vec<Val>>,
}

impl<'a> Writer<'a> {
    fn new(b: &'a Builder, region: &'a Region, grid: Grid) -> Self {
        let array = |position| b.buffer_parameter(Argument::Buffer(position), DType::U8);
        let arrays = (0..=region.buffers).map(array).collect();
        let declare = |place: &Place| match *place {
            Place::Registers { dtype, elements } => b.copies(&vec![Val::int(dtype, 0); elements]),
            _ => Vec::new(),
        };
        let variables: Vec<_> = region.places.iter().map(declare).collect();
        for (position, place) in (region.buffers + 1..).zip(&region.received) {
            let (own, word) = (&variables[place.index()], b.parameter(Argument::Buffer(position)));
            let bits = b.resize(word, own[0].unsigned().dtype);
            b.assign(own, &[b.bitcast(bits, own[0].dtype)]);
        }
        let thread = b.variable(b.special("%tid.x"), grid.threads);
        Self { b, region, threads: grid.threads, thread, arrays, variables }
    }

    /// Each statement has a scope of its own, so no value is used across a jump.
    fn write(&self) {
        let b = self.b;
        let labels: Vec<String> = self.region.blocks.iter().map(|_| b.label()).collect();
        let end = b.label();
        for (block, label) in self.region.blocks.iter().zip(&labels) {
            b.mark(label);
            for statement in &block.statements {
                if let Statement::Inline { kernel, places } = statement {
                    b.without_hoisting(|| self.kernel(kernel, places));
                }
            }
            b.without_hoisting(|| match block.terminator {
                Terminator::Jump(to) => b.jump(None, &labels[to.index()]),
                Terminator::Branch { flag, then, otherwise } => {
                    let flag = self.read(flag, 0);
                    b.jump(
                        Some(b.compare(CompareOp::NotEqual, flag, flag.like(0))),
                        &labels[then.index()],
                    );
                    b.jump(None, &labels[otherwise.index()]);
                }
                Terminator::Return => b.jump(None, &end),
            });
        }
        b.mark(&end);
    }

    fn read(&self, place: PlaceId, element: usize) -> Val {
        self.b.copies(&self.variables[place.index()][element..=element])[0]
    }

    /// The frame stands in for registers, which nothing loads from.
    fn array(&self, place: PlaceId, dtype: DType) -> Array {
        let (b, frame) = (self.b, self.arrays[self.region.buffers]);
        let from = |offset| frame.starting_at(b.add(frame.start(), offset)).updated();
        let mut array = match self.region.place(place) {
            Place::Registers { .. } => frame,
            Place::Argument { position, written: false } => self.arrays[position],
            Place::Argument { position, written: true } => self.arrays[position].updated(),
            Place::Frame { offset } => from(frame.start().like(offset as i64)),
            Place::Indirect { offset } => from(self.read(offset, 0).unsigned()),
        };
        array.dtype = dtype;
        array
    }

    fn kernel(&self, kernel: &Kernel, places: &[PlaceId]) {
        let b = self.b;
        let arrays = places.iter().zip(&kernel.buffers).map(|(&at, it)| self.array(at, it.dtype));
        let body = Body { b, kernel, buffers: arrays.collect() };
        let mut origin = body.origin();
        for (id, value) in kernel.value_ids().zip(&kernel.values) {
            if let Scalar::Load { buffer, index, .. } = &value.scalar
                && !self.variables[places[*buffer].index()].is_empty()
            {
                let held = self.read(places[*buffer], index.offset() as usize);
                origin.reduced.push((id, b.bitcast(held, value.dtype)));
            }
        }
        for (rows, stores) in groups(kernel) {
            let team = team(kernel, &rows);
            let (own, teams) = (self.thread.quotient(team), self.threads / team);
            let lane = self.thread.modulo(team);
            let row = |round: Index| {
                let point = body.moved(
                    &origin,
                    &rows,
                    &b.clamp(&(round * teams + own.clone()), rows.extent()),
                );
                self.row(&body, point, (&lane, team), stores, places);
                Vec::new()
            };
            b.fold(div_ceil(rows.extent(), teams), &[], |round, _| row(round));
        }
        let can_change = |&place: &PlaceId| {
            !matches!(
                self.region.place(place),
                Place::Registers { .. } | Place::Argument { written: false, .. }
            )
        };
        if self.threads > 1 && places.iter().any(can_change) {
            b.barrier();
        }
    }

    /// A thread past the last row repeats that one, and stores nothing to memory. So if there is only
    /// one row, every thread has its results for its registers.
    fn row(
        &self,
        body: &Body,
        mut row: Point,
        team: (&Index, i64),
        stores: &[Store],
        places: &[PlaceId],
    ) {
        let (b, kernel) = (self.b, body.kernel);
        for pass in kernel.passes() {
            let totals = self.pass(body, &row, team, &pass);
            row.reduced.extend(pass.into_iter().zip(totals));
        }
        let inner = kernel.axes_with(Role::Inner);
        let is_along = |store: &&Store| store.index.axes().intersects(inner);
        let variables = |store: &Store| &self.variables[places[store.buffer].index()];
        if stores.iter().any(|store| is_along(&store)) {
            sweep(body, &row, team, &[], |points, state| {
                body.store(points, stores.iter().filter(is_along));
                state
            });
        }
        let (stored, kept): (Vec<&Store>, Vec<&Store>) =
            stores.iter().filter(|it| !is_along(it)).partition(|it| variables(it).is_empty());
        row.guard = b.both(row.guard, b.below(team.0, 1));
        let row = [row];
        let values = body.evaluate(&row, kept.iter().map(|store| store.value));
        body.store(&row, stored);
        for store in kept {
            let variable = variables(store)[store.index.offset() as usize];
            b.assign(&[variable], &[b.bitcast(values[store.value][0], variable.dtype)]);
        }
    }

    fn pass(&self, body: &Body, row: &Point, team: (&Index, i64), pass: &[ValueId]) -> Vec<Val> {
        let (b, kernel) = (self.b, body.kernel);
        let op = |id: ValueId| match kernel.value(id).scalar {
            Scalar::Reduce(op, _) => op,
            _ => ReduceOp::Sum,
        };
        let identities: Vec<Val> = pass
            .iter()
            .map(|&id| b.materialize(op(id).identity(kernel.value(id).dtype).into()))
            .collect();
        let mut whole = row.clone();
        whole.guard = None;
        let totals = sweep(body, &whole, team, &identities, |points, totals| {
            let operands = |id: ValueId| kernel.value(id).scalar.operands();
            let values = body.evaluate(points, pass.iter().flat_map(|&id| operands(id)));
            let add = |(&id, total): (&ValueId, Val)| {
                points.iter().enumerate().fold(total, |total, (at, point)| {
                    let next = match operands(id)[..] {
                        [left, right] => b.mul_add(values[left][at], values[right][at], total),
                        _ => b.binary(op(id).combiner(), total, values[operands(id)[0]][at]),
                    };
                    b.select(point.guard, next, total)
                })
            };
            pass.iter().zip(totals).map(add).collect()
        });
        let join = |(&id, mut total): (&ValueId, Val)| {
            for distance in (0..team.1.ilog2()).map(|bit| 1 << bit) {
                total = b.binary(op(id).combiner(), total, b.shuffle_xor(total, distance));
            }
            // The lanes could differ in a NaN's payload, and must not.
            if team.1 > 1 { b.shuffle_from(total, Val::int(DType::U32, 0)) } else { total }
        };
        pass.iter().zip(totals).map(join).collect()
    }
}

/// Folds `step` over a lane's share of a row.
fn sweep(
    body: &Body,
    row: &Point,
    (lane, team): (&Index, i64),
    start: &[Val],
    step: impl FnOnce(&[Point], Vec<Val>) -> Vec<Val>,
) -> Vec<Val> {
    let terms = Span::of(body.kernel, Role::Inner);
    let unroll = div_ceil(terms.extent(), team).min(UNROLLED_TERMS);
    body.b.fold(div_ceil(terms.extent(), team * unroll), start, |round, state| {
        let place = |nth| {
            body.b.clamp(&((round.clone() * unroll + nth) * team + lane.clone()), terms.extent())
        };
        let places: Vec<_> = (0..unroll).map(place).collect();
        step(&body.spread(std::slice::from_ref(row), &terms, &places), state)
    })
}
