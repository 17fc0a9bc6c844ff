//! Emits a kernel's fused body, its values and stores, at the points that a schedule gives a
//! thread.
//!
//! Each value is evaluated at all the points before the next one is. Loads of neighbouring points
//! can then be merged into vectors, and are in flight together.

use rexla_ir::kernel::{Scalar, Store, Value, ValueId, values_in};
use rexla_ir::{Atom, Bound, CompareOp, DType, Index, Kernel};
use rexla_schedule::Span;

use crate::Argument;
use crate::bit_field::BitField;
use crate::builder::{Array, Builder, Guard, Place, Val};

/// The most registers to fill with loads that are hoisted to the top of the body. Guessed.
const MAX_EARLY_LOADS: usize = 32;

/// A point of the domain, in terms of a thread's registers. It is always inside the domain.
#[derive(Clone)]
pub struct Point {
    coordinates: Vec<Index>,
    /// Whether the point is the thread's own, and not one that it was clamped to.
    pub guard: Guard,
    /// The reductions that are finished, and the values that a schedule has kept or moved itself.
    pub reduced: Vec<(ValueId, Val)>,
}

impl Point {
    fn known(&self, id: ValueId) -> Option<Val> {
        self.reduced.iter().find(|(known, _)| *known == id).map(|(_, value)| *value)
    }
}

/// The values that were evaluated, each at every point.
pub struct Values(Vec<Vec<Val>>);

impl std::ops::Index<ValueId> for Values {
    type Output = [Val];

    fn index(&self, id: ValueId) -> &[Val] {
        &self.0[id.index()]
    }
}

pub struct Body<'a> {
    pub b: &'a Builder,
    pub kernel: &'a Kernel,
    pub buffers: Vec<Array>,
}

impl<'a> Body<'a> {
    pub fn new(b: &'a Builder, kernel: &'a Kernel) -> Self {
        let buffers = kernel.buffers.iter().enumerate();
        let buffers =
            buffers.map(|(at, buffer)| b.buffer_parameter(Argument::Buffer(at), buffer.dtype));
        let body = Self { b, kernel, buffers: buffers.collect() };
        if let launches @ 2.. = crate::watchdog::launches(kernel, &b.gpu) {
            b.split_launch(launches);
        }
        body
    }

    pub fn origin(&self) -> Point {
        let coordinates = vec![Index::default(); self.kernel.axes.len()];
        Point { coordinates, guard: None, reduced: Vec::new() }
    }

    /// `point`, moved to a position along `span`.
    pub fn moved(&self, point: &Point, span: &Span, (position, guard): &Place) -> Point {
        let mut point = Point { guard: self.b.both(point.guard, *guard), ..point.clone() };
        for (&axis, coordinate) in span.axes.iter().zip(position.delinearize(&span.dims)) {
            point.coordinates[axis] = coordinate;
        }
        point
    }

    /// Each of `points` at each of `places`, which move faster.
    pub fn spread(&self, points: &[Point], span: &Span, places: &[Place]) -> Vec<Point> {
        let along = |point| places.iter().map(move |place| self.moved(point, span, place));
        points.iter().flat_map(along).collect()
    }

    /// One of the kernel's indices, which uses no value of the body, at `point`.
    pub fn locate(&self, point: &Point, index: &Index) -> Index {
        Site { b: self.b, point, at: 0, values: &Values(Vec::new()) }.index(index)
    }

    /// Evaluates `roots` and what they need. Reductions among those come from the points.
    pub fn evaluate(&self, points: &[Point], roots: impl IntoIterator<Item = ValueId>) -> Values {
        let mut order = self
            .kernel
            .slice_until(roots, |id| points.iter().all(|point| point.known(id).is_some()));
        // `ptxas` cannot move a load across the branches of a math function.
        let is_early = |id: &ValueId| self.kernel.value(*id).scalar.is_direct_load();
        if order.iter().filter(|id| is_early(id)).count() * points.len() <= MAX_EARLY_LOADS {
            order.sort_by_key(|id| !is_early(id));
        }
        let mut values = Values(vec![Vec::new(); self.kernel.values.len()]);
        for id in order {
            values.0[id.index()] = self.value(id, points, &values);
        }
        values
    }

    /// Issues the loads that `root` needs, so that other work can hide their latency. A later
    /// [`Body::evaluate`] of the same points finds them in registers.
    pub fn prefetch(&self, points: &[Point], root: ValueId) {
        let needed = self.kernel.slice([root]).into_iter();
        self.evaluate(points, needed.filter(|&id| self.kernel.value(id).scalar.is_direct_load()));
    }

    /// Performs `stores` at each point whose guard holds.
    pub fn store<'s>(&self, points: &[Point], stores: impl IntoIterator<Item = &'s Store> + Clone) {
        let needs = |store: &Store| values_in(&store.index).into_iter().chain([store.value]);
        let values = self.evaluate(points, stores.clone().into_iter().flat_map(needs));
        for store in stores {
            let site = |at| Site { b: self.b, point: &points[at], at, values: &values };
            let place = |at| (site(at).index(&store.index), points[at].guard);
            let places: Vec<Place> = (0..points.len()).map(place).collect();
            self.b.store(self.buffers[store.buffer], &places, &values[store.value]);
        }
    }

    /// The buffer of `load`, and what it reads at each point, for a schedule that moves the elements
    /// itself. A place's guard includes its point's.
    pub fn sources(&self, points: &[Point], load: ValueId) -> (Array, Vec<Place>) {
        let scalar = &self.kernel.value(load).scalar;
        let Scalar::Load { buffer, index, bounds } = scalar else {
            unreachable!("{load} is not a load")
        };
        let values = self.evaluate(points, scalar.operands());
        let places = points.iter().enumerate().map(|(at, point)| {
            let site = Site { b: self.b, point, at, values: &values };
            (site.index(index), self.b.both(site.within(bounds), point.guard))
        });
        (self.buffers[*buffer], places.collect())
    }

    fn value(&self, id: ValueId, points: &[Point], values: &Values) -> Vec<Val> {
        let b = self.b;
        let Value { dtype, ref scalar } = *self.kernel.value(id);
        if let Some(known) = points.iter().map(|point| point.known(id)).collect() {
            return known;
        }
        let sites = || points.iter().enumerate().map(|(at, point)| Site { b, point, at, values });
        let each = |evaluate: &dyn Fn(Site) -> Val| sites().map(evaluate).collect();
        let truth =
            |guard| b.materialize(b.select(guard, Val::int(DType::U8, 1), Val::int(DType::U8, 0)));
        match *scalar {
            Scalar::Const(literal) => each(&|_| b.materialize(literal.into())),
            Scalar::Index(ref index) => {
                each(&|site| b.resize(b.materialize(b.index(&site.index(index))), dtype))
            }
            Scalar::Within(ref bounds) => each(&|site| truth(site.within(bounds))),
            Scalar::Load { buffer, ref index, ref bounds } => {
                let places = sites().map(|site| (site.index(index), site.within(bounds)));
                b.load(self.buffers[buffer], &places.collect::<Vec<_>>())
            }
            Scalar::Unary(op, x) => each(&|site| b.unary(op, site.of(x))),
            Scalar::Binary(op, x, y) => each(&|site| b.binary(op, site.of(x), site.of(y))),
            Scalar::Compare(op, x, y) => {
                each(&|site| truth(Some(b.compare(op, site.of(x), site.of(y)))))
            }
            Scalar::Select(condition, yes, no) => each(&|site| {
                let condition = site.of(condition);
                let holds = b.compare(CompareOp::NotEqual, condition, condition.like(0));
                b.select(holds, site.of(yes), site.of(no))
            }),
            Scalar::Convert(x)
                if dtype == DType::F32
                    && let Some(field) = BitField::of(self.kernel, x) =>
            {
                each(&|site| {
                    let locate = |index: &Index| {
                        values_in(index).is_empty().then(|| site.index(index).as_constant())?
                    };
                    match (values[field.word].get(site.at), field.position(self.kernel, &locate)) {
                        (Some(&word), Some(position)) => field.to_f32(b, word, position),
                        _ => b.widen_small_int(site.of(x)),
                    }
                })
            }
            Scalar::Convert(x) => each(&|site| b.convert(site.of(x), dtype)),
            Scalar::Bitcast(x) => each(&|site| b.bitcast(site.of(x), dtype)),
            Scalar::Reduce(..)
            | Scalar::Dot { .. }
            | Scalar::TransposedDot { .. }
            | Scalar::Statistic(..)
            | Scalar::Score { .. }
            | Scalar::Attend { .. } => unreachable!("an earlier pass has finished {id}"),
        }
    }
}

/// One point, with the values that are known there so far.
struct Site<'a> {
    b: &'a Builder,
    point: &'a Point,
    at: usize,
    values: &'a Values,
}

impl Site<'_> {
    fn of(&self, id: ValueId) -> Val {
        self.values[id][self.at]
    }

    /// One of the kernel's indices, in terms of the thread's registers.
    fn index(&self, index: &Index) -> Index {
        index.substitute(&|atom| match *atom {
            Atom::Axis { axis, .. } => self.point.coordinates[axis].clone(),
            Atom::Value { value, extent } => self.b.variable(self.of(value), extent),
            Atom::Div(..) | Atom::Mod(..) => unreachable!("only leaves are replaced"),
        })
    }

    fn within(&self, bounds: &[Bound]) -> Guard {
        let guards =
            bounds.iter().map(|bound| self.b.below(&self.index(&bound.index), bound.limit));
        guards.fold(None, |all, guard| self.b.both(all, guard))
    }
}
