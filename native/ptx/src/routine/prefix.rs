//! A block-wide prefix scan: Kogge-Stone by shuffles inside a warp, then across warps through
//! shared memory. The block's shape fixes the order, so float results repeat.

use rexla_ir::{DType, Literal, Number, ReduceOp};

use super::number::Int;
use super::{THREADS, Thread};
use crate::builder::{Builder, Guard, Val, WARP};

/// A real number, or the two parts of a complex one.
pub type Element = Vec<Val>;

/// An associative operation on elements.
#[derive(Clone, Copy)]
pub struct Monoid {
    pub op: ReduceOp,
    /// Complex only for a product.
    pub dtype: DType,
}

impl Monoid {
    pub fn parts(self) -> i64 {
        1 + i64::from(self.dtype.is_complex())
    }

    pub fn identity(self) -> Element {
        let real = self.dtype.real();
        let first = match self.op {
            // Adding +0 would change a -0.
            ReduceOp::Sum => Literal::new(real, Number::Float(-0.0)),
            op => op.identity(real),
        };
        [first.into(), Val::int(real, 0)][..self.parts() as usize].to_vec()
    }

    pub fn join(self, b: &Builder, x: &[Val], y: &[Val]) -> Element {
        match (x, y) {
            (&[p, q], &[r, s]) => {
                vec![b.sub(b.mul(p, r), b.mul(q, s)), b.add(b.mul(p, s), b.mul(q, r))]
            }
            _ => vec![b.binary(self.op.combiner(), b.materialize(x[0]), y[0])],
        }
    }
}

pub fn select(b: &Builder, guard: impl Into<Guard>, yes: &[Val], no: &[Val]) -> Element {
    let guard = guard.into();
    yes.iter().zip(no).map(|(&yes, &no)| b.select(guard, yes, no)).collect()
}

/// A block as teams of threads, each of which scans its members' elements. Both are powers of two.
#[derive(Clone, Copy)]
pub struct Teams {
    pub members: i64,
    /// Threads from one member to the next. That many teams are interleaved, at most a warp.
    pub spacing: i64,
}

/// What a scan gives a member.
pub struct Prefix {
    /// The elements of the members before it, joined.
    pub before: Element,
    pub total: Element,
}

impl Teams {
    /// Scans each of `elements` on its own. Every thread of the block must get here. A team of
    /// several warps uses shared memory from byte `start` on, between two barriers.
    pub fn scan(
        self,
        thread: Thread,
        monoid: Monoid,
        elements: &[Element],
        start: i64,
    ) -> Vec<Prefix> {
        let Self { members, spacing } = self;
        let (b, identity) = (thread.b, monoid.identity());
        let in_warp = members.min(WARP / spacing);
        let (warp, lane) = thread.number.split(WARP);
        let member = lane.split(spacing).0 & (in_warp - 1);
        let from_below = |x: &Element, distance: i64| -> Element {
            x.iter().map(|&part| b.shuffle_up(part, distance * spacing)).collect()
        };

        let mut running = elements.to_vec();
        for distance in (0..in_warp.ilog2()).map(|bit| 1 << bit) {
            for own in &mut running {
                let joined = monoid.join(b, &from_below(own, distance), own);
                *own = select(b, member.ge(distance), &joined, own);
            }
        }
        let before = |own: &Element| match in_warp {
            1 => identity.clone(),
            _ => select(b, member.ge(1), &from_below(own, 1), &identity),
        };
        let warps = members / in_warp;
        if warps == 1 {
            let last = lane + (member.like(in_warp - 1) - member) * spacing;
            let total =
                |own: &Element| own.iter().map(|&part| b.shuffle_from(part, last.value)).collect();
            return running
                .iter()
                .map(|own| Prefix { before: before(own), total: total(own) })
                .collect();
        }

        let (real, parts) = (monoid.dtype.real(), monoid.parts());
        let (first, cells) = (start / real.bytes() as i64 / parts, THREADS / WARP * spacing);
        let shared = b.shared_array(real, (first + cells * elements.len() as i64) * parts);
        let cell = |at: usize, warp: Int, guard: Guard| {
            (warp * spacing + (lane & (spacing - 1)) + (first + cells * at as i64))
                .places(parts, guard)
        };
        for (at, own) in running.iter().enumerate() {
            b.store(shared, &cell(at, warp, Some(member.eq(in_warp - 1))), own);
        }
        b.barrier();
        let own_warp = warp & (warps - 1);
        let across = |(at, own): (usize, &Element)| {
            let mut total = b.load(shared, &cell(at, warp - own_warp, None));
            let mut earlier = identity.clone();
            for other in 1..warps {
                earlier = select(b, own_warp.eq(other), &total, &earlier);
                let next = b.load(shared, &cell(at, warp - own_warp + other, None));
                total = monoid.join(b, &total, &next);
            }
            Prefix { before: monoid.join(b, &earlier, &before(own)), total }
        };
        let prefixes = running.iter().enumerate().map(across).collect();
        b.barrier();
        prefixes
    }
}

/// The sum of the counts of the block's threads before this one, as [`Teams::scan`] finds it.
pub fn count_before<'a>(thread: Thread<'a>, count: Int<'a>, start: i64) -> Int<'a> {
    let monoid = Monoid { op: ReduceOp::Sum, dtype: count.dtype() };
    let teams = Teams { members: THREADS, spacing: 1 };
    count.with(teams.scan(thread, monoid, &[vec![count.value]], start)[0].before[0])
}

/// The shared memory that [`count_before`] uses.
pub const COUNTING_BYTES: i64 = THREADS / WARP * 8;
