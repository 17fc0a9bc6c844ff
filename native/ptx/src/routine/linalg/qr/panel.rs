//! Unblocked Householder QR of a panel, in global memory. Each member of a team takes a column. One
//! team takes a small matrix, and all teams of a block share the rows of a larger one.

use rexla_ir::{BinaryOp, CompareOp, DType, UnaryOp};

use super::{Elementwise, Factors, Problem, finish, start};
use crate::Error;
use crate::builder::{Builder, Pred, Val, tree};
use crate::routine::THREADS;
use crate::routine::linalg::view::{Launcher, Matrices};
use crate::routine::linalg::{PANEL, ROWS_AT_ONCE, Team};
use crate::routine::number::Int;

impl Launcher<'_> {
    /// Makes the reflectors of `width` columns from `first` on, and applies them within the panel. If a
    /// team holds the matrix, it writes `q` and `r` too.
    pub(super) fn reflect_panel(
        &mut self,
        Problem { views, m, n, kept }: Problem,
        first: i64,
        width: i64,
    ) -> Result<(), Error> {
        let (size, is_whole, dtype) = (Team::size(self.n), self.n <= PANEL, self.dtype);
        let threads = if is_whole { size } else { THREADS };
        let last = if is_whole { n } else { first + width };
        let extents = [self.batch, m, n, kept, first, first + width, last];
        let blocks = Team::blocks(self.batch, threads);
        self.launch("qr", blocks, views, extents, |thread, views, extents| {
            let [batch, m, n, kept, first, end, last] = extents;
            let ((matrix, own), team) = (thread.in_grid().split(threads), Team::new(thread, size));
            let panel = Panel {
                b: thread.b,
                factors: Factors::new(views, [m, n, kept]),
                dtype,
                team,
                size,
                teams: threads / size,
                own,
                matrix,
                exists: matrix.lt(batch),
                first,
                j: first + team.member,
            };
            if is_whole {
                panel.for_each_element(start);
            }
            first.count_to(end, 1, &[], |k, none| {
                panel.reflect(k, last);
                none
            });
            if is_whole {
                panel.for_each_element(finish);
                first.count_to(end, 1, &[], |step, none| {
                    panel.reflect_q(end - step - 1);
                    none
                });
            }
        })
    }
}

/// A panel as one thread sees it. Every thread of a block makes equally many steps, as shuffles and
/// barriers need.
struct Panel<'a> {
    b: &'a Builder,
    factors: Factors<'a>,
    dtype: DType,
    team: Team<'a>,
    /// The members of a team, and the teams of a matrix.
    size: i64,
    teams: i64,
    /// The thread's number among those of its matrix.
    own: Int<'a>,
    matrix: Int<'a>,
    exists: Pred,
    /// The panel's first column, and the thread's own.
    first: Int<'a>,
    j: Int<'a>,
}

/// An element of the thread's column.
struct Element<'a> {
    at: [Int<'a>; 3],
    guard: Pred,
    value: Val,
}

impl<'a> Panel<'a> {
    /// Clears column `k` below the diagonal, and reflects the later ones before column `last`.
    fn reflect(&self, k: Int<'a>, last: Int<'a>) {
        let Self { b, team, matrix, first, j, .. } = *self;
        let Factors { work, reflectors, triangles, .. } = self.factors;
        let (in_panel, is_own) = (b.and(self.exists, j.lt(last)), j.eq(k));
        let unit = self.magnitude(k);
        let scale = b.binary(BinaryOp::Divide, self.number(1.0), unit);
        let scaled = |own: Val| b.mul(team.broadcast(own, k - first), scale);

        // One pass gives the column's norm, its products with the later columns, and those with the
        // earlier reflectors, which `L` needs.
        let top = work.load([matrix, k, j], in_panel);
        let product = self.sum_rows(work, k, in_panel, |Element { value, .. }| {
            let x = scaled(value);
            b.mul(x, b.select(is_own, x, value))
        });
        let (head, norm) = (scaled(top), team.broadcast(product, k - first));
        let norm = b.unary(UnaryOp::Sqrt, norm);
        // Moving the head away from zero avoids cancellation.
        let is_negative = b.compare(CompareOp::Less, head, head.like(0));
        let shift = b.select(is_negative, b.unary(UnaryOp::Negate, norm), norm);
        let (head, along) = (b.add(head, shift), b.mul_add(shift, top, product));
        // A column of zeros has a `v` of zeros, and any `d` but 0 leaves the rest alone.
        let is_zero = b.compare(CompareOp::Equal, norm, norm.like(0));
        let d = b.select(is_zero, self.number(1.0), b.mul(shift, head));
        let is_in_triangle = b.and(b.and(self.exists, j.le(k)), self.own.lt(self.size));
        triangles.store([matrix, k, j - first], is_in_triangle, b.select(is_own, d, along));

        let multiple = b.unary(UnaryOp::Negate, b.binary(BinaryOp::Divide, along, d));
        let diagonal = b.unary(UnaryOp::Negate, b.mul(shift, unit));
        self.for_each_row(work, k, b.and(in_panel, j.ge(k)), |Element { at, guard, value }| {
            let is_top = at[1].eq(k);
            let v = b.select(is_top, head, scaled(value));
            let own = b.select(is_top, diagonal, v);
            work.store(at, guard, b.select(is_own, own, b.mul_add(multiple, v, value)));
            reflectors.store(at, b.and(guard, is_own), v);
        });
    }

    /// Applies reflector `k` to `q`, all of whose columns the team holds.
    fn reflect_q(&self, k: Int<'a>) {
        let Self { b, matrix, j, .. } = *self;
        let Factors { q, reflectors, triangles, kept, .. } = self.factors;
        let in_q = b.and(self.exists, b.and(j.ge(k), j.lt(kept)));
        let v = |it: &Element<'a>| reflectors.load([matrix, it.at[1], k], it.guard);
        let along = self.sum_rows(q, k, in_q, |it| b.mul(v(&it), it.value));
        let d = triangles.load([matrix, k, k], self.exists);
        let multiple = b.unary(UnaryOp::Negate, b.binary(BinaryOp::Divide, along, d));
        self.for_each_row(q, k, in_q, |it| {
            q.store(it.at, it.guard, b.mul_add(multiple, v(&it), it.value));
        });
    }

    /// The largest magnitude of column `k` from the diagonal down, or the least normal number. In that
    /// unit, the column's sum of squares neither overflows nor vanishes.
    fn magnitude(&self, k: Int<'a>) -> Val {
        let (b, Factors { work, m, .. }) = (self.b, self.factors);
        let is_f32 = self.dtype == DType::F32;
        let least = self.number(if is_f32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE });
        let larger = |x, y| b.binary(BinaryOp::Max, x, y);
        let own = k.count_to(m, self.teams * self.size, &[least], |i, most| {
            let i = self.own + i;
            let x = work.load([self.matrix, i, k], b.and(self.exists, i.lt(m)));
            vec![larger(most[0], b.unary(UnaryOp::Abs, x))]
        })[0];
        let of_team =
            (0..self.size.ilog2()).fold(own, |x, bit| larger(x, b.shuffle_xor(x, 1 << bit)));
        self.across_teams(of_team, larger)
    }

    fn for_each_element(&self, work: Elementwise) {
        let (b, m) = (self.b, self.factors.m);
        m.like(0).count_to(m, 1, &[], |i, none| {
            work(b, self.factors, [self.matrix, i, self.j], self.exists);
            none
        });
        b.barrier();
    }

    /// Visits the team's share of the rows from `k` on.
    fn for_each_row(
        &self,
        view: Matrices<'a>,
        k: Int<'a>,
        guard: Pred,
        visit: impl Fn(Element<'a>),
    ) {
        k.count_to(self.factors.m, self.teams * self.rows_at_once(), &[], |i, none| {
            self.load_rows(view, i, guard).into_iter().for_each(visit);
            none
        });
        self.b.barrier();
    }

    /// The sum of a term for each of the rows from `k` on.
    fn sum_rows(
        &self,
        view: Matrices<'a>,
        k: Int<'a>,
        guard: Pred,
        term: impl Fn(Element<'a>) -> Val,
    ) -> Val {
        let (add, stride) = (|x, y| self.b.add(x, y), self.teams * self.rows_at_once());
        let own = k.count_to(self.factors.m, stride, &[self.number(0.0)], |i, sum| {
            let terms: Vec<Val> = self.load_rows(view, i, guard).into_iter().map(term).collect();
            vec![add(sum[0], tree(&terms, &add))]
        });
        self.across_teams(own[0], add)
    }

    /// The team's next few rows from `i` on, whose loads are in flight together.
    fn load_rows(&self, view: Matrices<'a>, i: Int<'a>, guard: Pred) -> Vec<Element<'a>> {
        let load = |nth: i64| {
            let i = self.own.split(self.size).0 + i + nth * self.teams;
            let (at, guard) = ([self.matrix, i, self.j], self.b.and(guard, i.lt(self.factors.m)));
            Element { at, guard, value: view.load(at, guard) }
        };
        (0..self.rows_at_once()).map(load).collect()
    }

    fn rows_at_once(&self) -> i64 {
        ROWS_AT_ONCE.min(self.size)
    }

    /// Combines the `x` of the same member of each of the matrix's teams.
    fn across_teams(&self, x: Val, combine: impl Fn(Val, Val) -> Val) -> Val {
        if self.teams == 1 {
            return x;
        }
        let (b, shared) = (self.b, self.b.shared_array(self.dtype, THREADS));
        b.store(shared, &self.team.thread.number.places(1, None), &[x]);
        b.barrier();
        let load = |nth| b.load(shared, &(self.team.member + nth * self.size).places(1, None))[0];
        let all: Vec<Val> = (0..self.teams).map(load).collect();
        b.barrier();
        tree(&all, &combine)
    }

    fn number(&self, value: f64) -> Val {
        self.b.materialize(Val::float(self.dtype, value))
    }
}
