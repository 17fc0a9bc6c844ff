//! The secular equation, `1 + Σ weight / (pole - x) = 0`, which has one root above each pole. For
//! singular values, the poles and `x` are squared.
//!
//! As in LAPACK's `laed4`, a root is kept as an offset from its nearer pole, so that its distance
//! from every pole has full relative accuracy. Each iteration solves a rational model with two
//! poles and the same value and slopes, and bisects if that leaves the bracket. Four roots are
//! found at once, one in each SIMD lane.

use rexla_host::vector::*;
use rexla_host::{Result, collect, vectorized};

use crate::context::Context;

const LANES: usize = f64::LANES;

/// Derived: convergence is quadratic, so after a relative step this small the error is below the
/// rounding.
const STEP_TOLERANCE: f64 = 1e-9;

/// A root takes about four. Derived: at worst each halves the offset, which is above 2^-320.
const MAX_ITERATIONS: usize = 400;

/// The columns in which a vector is not zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    First,
    Both,
    Second,
}

#[derive(Clone, Copy)]
pub(super) struct Pole {
    pub row: usize,
    pub side: Side,
    pub value: f64,
    pub z: f64,
    /// In the secular equation: the square of `z`, times a factor that all poles share.
    pub weight: f64,
}

impl Pole {
    /// Takes over another's share of `z`, and gives the cosine and the sine of that Givens rotation.
    pub fn absorb(&mut self, other: &Self) -> [f64; 2] {
        let z = (self.z * self.z + other.z * other.z).sqrt().copysign(self.z);
        let rotation = [self.z / z, other.z / z];
        let side = if self.side == other.side { self.side } else { Side::Both };
        *self = Self { side, z, weight: self.weight + other.weight, ..*self };
        rotation
    }
}

#[derive(Clone, Copy)]
pub(super) struct Root {
    /// A pole, which is never squared.
    pub origin: f64,
    offset: f64,
    squared: bool,
}

impl Root {
    pub fn value(self) -> f64 {
        let Self { origin, offset, squared } = self;
        origin
            + if squared { offset / (origin + (origin * origin + offset).sqrt()) } else { offset }
    }

    /// The point at a pole.
    #[inline(always)]
    pub fn moved_to(self, origin: f64) -> Self {
        Self { origin, offset: 0.0, ..self }
    }

    /// `pole - root`, of their squares for singular values.
    #[inline(always)]
    pub fn gap(self, pole: f64) -> f64 {
        (pole - self.origin) * if self.squared { pole + self.origin } else { 1.0 } - self.offset
    }
}

/// There are two poles or more, in increasing order, and their weights are positive.
pub(super) struct Equation<'a> {
    pub poles: &'a [Pole],
    pub squared: bool,
}

/// The search for one root.
#[derive(Clone, Copy)]
struct Search {
    root: Root,
    /// The model's poles are this one and the next.
    lower: usize,
    /// Which of them is the origin.
    near: usize,
    bracket: [f64; 2],
    is_done: bool,
}

impl Equation<'_> {
    pub fn roots(&self, cx: Context) -> Result<Vec<Root>> {
        let (count, squared) = (self.poles.len(), self.squared);
        let mut roots = collect(self.poles.iter().map(|pole| Root {
            origin: pole.value,
            offset: 0.0,
            squared,
        }))?;
        let tasks = roots.chunks_mut(8 * LANES).enumerate();
        cx.for_work(64 * count * count).each(tasks, |(task, roots)| {
            vectorized!(cx.level, simd => for (group, roots) in roots.chunks_mut(LANES).enumerate() {
                self.find(simd, (8 * task + group) * LANES, roots);
            })
        });
        Ok(roots)
    }

    /// Each root starts at the pole below it.
    #[inline(always)]
    fn find<S: Simd>(&self, simd: S, first: usize, roots: &mut [Root]) {
        let mut searches: [Search; LANES] = std::array::from_fn(|lane| {
            let at = lane.min(roots.len() - 1);
            Search { is_done: at != lane, ..self.start(first + at, roots[at]) }
        });
        for iteration in 0..MAX_ITERATIONS {
            let [below, above] = self.sums(simd, &searches);
            for (lane, search) in searches.iter_mut().enumerate() {
                if !search.is_done {
                    let (values, slopes) =
                        ([below[0][lane], above[0][lane]], [below[1][lane], above[1][lane]]);
                    self.step(search, values, (iteration > 0).then_some(slopes));
                }
            }
            if searches.iter().all(|search| search.is_done) {
                break;
            }
        }
        roots.iter_mut().zip(searches).for_each(|(root, search)| *root = search.root);
    }

    fn start(&self, at: usize, pole: Root) -> Search {
        let (lower, near, limit) = match self.poles.get(at + 1) {
            Some(next) => (at, 0, pole.gap(next.value)),
            None => (at - 1, 1, 2.0 * self.poles.iter().map(|pole| pole.weight).sum::<f64>()),
        };
        let root = Root { offset: limit / 2.0, ..pole };
        Search { root, lower, near, bracket: [0.0, limit], is_done: false }
    }

    /// The value and the slope of the terms up to each search's lower pole, and of those after it.
    /// Each sum starts from its far end, where the terms are small.
    #[inline(always)]
    fn sums<S: Simd>(&self, simd: S, searches: &[Search; LANES]) -> [[F64s<S>; 2]; 2] {
        let origin = F64s::from_fn(simd, |lane| searches[lane].root.origin);
        let offset = F64s::from_fn(simd, |lane| searches[lane].root.offset);
        let lower = F64s::from_fn(simd, |lane| searches[lane].lower as f64);
        let zero = 0.0.splat(simd);
        let roots = Roots { origin, offset, squared: self.squared };
        let mixed = searches[0].lower + 1..searches[LANES - 1].lower + 1;
        let (mut below, mut above) = ([zero; 2], [zero; 2]);
        for pole in &self.poles[..mixed.start] {
            add(&mut below, roots.term(simd, pole));
        }
        for pole in self.poles[mixed.end..].iter().rev() {
            add(&mut above, roots.term(simd, pole));
        }
        for at in mixed {
            let ([term, reciprocal], is_below) =
                (roots.term(simd, &self.poles[at]), lower.simd_ge(at as f64));
            add(&mut below, [is_below.select(term, zero), reciprocal]);
            add(&mut above, [is_below.select(zero, term), reciprocal]);
        }
        [below, above]
    }

    /// The first step has no use for slopes: its model has the true weights of its two poles.
    #[inline(always)]
    fn step(&self, search: &mut Search, values: [f64; 2], slopes: Option<[f64; 2]>) {
        let Search { root, lower, near, bracket, is_done } = search;
        let (poles, value) = (&self.poles[*lower..][..2], 1.0 + values[0] + values[1]);
        if value.abs() <= f64::EPSILON * (1.0 + values[0].abs() + values[1].abs()) {
            *is_done = true;
            return;
        }
        if slopes.is_none() && *near == 0 && value < 0.0 {
            *root = Root { origin: poles[1].value, offset: -root.offset, ..*root };
            (*near, *bracket) = (1, [root.offset, 0.0]);
        }
        bracket[usize::from(value > 0.0)] = root.offset;
        let (far, offset) = (1 - *near, root.offset);
        let span = root.moved_to(root.origin).gap(poles[far].value);
        // The model is `constant + own / (0 - x) + other / (span - x)`.
        let [own, other] = match slopes {
            Some(slopes) => [slopes[*near] * offset, slopes[far] * (span - offset)],
            None => [poles[*near].weight / offset, poles[far].weight / (span - offset)],
        };
        let (constant, own, other) = (value + own - other, own * offset, other * (span - offset));
        let linear = constant * span + own + other;
        let radical = ((constant * span - own + other).powi(2) + 4.0 * own * other).sqrt();
        // The last root is the one that does not lie between the model's poles.
        let radical = if (offset > 0.0) == (span > 0.0) { radical } else { -radical };
        let next = match (linear > 0.0) == (radical > 0.0) {
            true => 2.0 * own * span / (linear + radical),
            false => (linear - radical) / (2.0 * constant),
        };
        *is_done = slopes.is_some() && (next - offset).abs() <= STEP_TOLERANCE * offset.abs();
        let is_inside = bracket[0] < next && next < bracket[1];
        root.offset = if *is_done || is_inside { next } else { bracket[0].midpoint(bracket[1]) };
        *is_done |= bracket[1] - bracket[0] <= 2.0 * f64::EPSILON * offset.abs();
    }
}

type F64s<S> = <f64 as Real>::Vector<S>;

/// A [`Root`] in each lane.
struct Roots<S: Simd> {
    origin: F64s<S>,
    offset: F64s<S>,
    squared: bool,
}

impl<S: Simd> Roots<S> {
    /// A pole's term, and the reciprocal of its gap.
    #[inline(always)]
    fn term(&self, simd: S, pole: &Pole) -> [F64s<S>; 2] {
        let value = pole.value.splat(simd);
        let sum = if self.squared { value + self.origin } else { 1.0.splat(simd) };
        let reciprocal = (value - self.origin).mul_sub(sum, self.offset).recip();
        [reciprocal * pole.weight, reciprocal]
    }
}

/// Adds a term to a value and its slope.
#[inline(always)]
fn add<S: Simd>(sums: &mut [F64s<S>; 2], [term, reciprocal]: [F64s<S>; 2]) {
    *sums = [sums[0] + term, term.mul_add(reciprocal, sums[1])];
}
