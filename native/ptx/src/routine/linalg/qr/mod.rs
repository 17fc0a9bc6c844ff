//! Blocked Householder QR. A matrix that fits a team takes one launch.
//!
//! Reflector `k` is `I - v vᵀ / d`, where `v` is zero above row `k` and `d` is `vᵀv / 2`. The product
//! of a panel's reflectors is `I - V L⁻ᵀ Vᵀ`, where `L` has each `d` on its diagonal and `VᵀV` below
//! that (the UT transform). So a panel is applied by a projection, a substitution and an update.

mod panel;
mod projection;

use rexla_ir::routine::Call;
use rexla_ir::{CompareOp, UnaryOp};

use super::substitution::Diagonal;
use super::view::{Launcher, Matrices, View};
use super::{PANEL, panels};
use crate::Error;
use crate::builder::{Builder, Pred, Val};
use crate::index::div_ceil;
use crate::routine::number::Int;
use crate::routine::{Sequence, THREADS};

pub fn qr(sequence: &mut Sequence, call: &Call) -> Result<(), Error> {
    let (mut launcher, [m, n]) = Launcher::new(sequence, &call.args[0])?;
    let (kept, steps) = (call.results[0].dims[call.results[0].rank() - 1], m.min(n));
    let [a, q, r] = [View::new(0, m, n), View::new(1, m, kept), View::new(2, kept, n)];
    let [work, reflectors, triangles] =
        [[m, n], [m, steps], [steps, steps.min(PANEL)]].map(|dims| launcher.scratch(dims));
    let problem = Problem { views: [a, q, r, work, reflectors, triangles], m, n, kept };
    if launcher.n <= PANEL {
        return launcher.reflect_panel(problem, 0, steps);
    }

    let sums = launcher.scratch([steps.min(PANEL), n.max(kept)]);
    let apply = |launcher: &mut Launcher, [k, width]: [i64; 2], to: View, columns, backwards| {
        let (v, mut triangle, mut sides) = (reflectors.at(k, k), triangles.at(k, 0), sums);
        if backwards {
            (triangle, sides) = (triangle.transposed().reversed(width), sums.upside_down(width));
        }
        launcher.project([v, to, sums], [width, columns, m - k])?;
        launcher.substitute([triangle, sides, sides], [width, columns], Diagonal::Householder)?;
        launcher.update([v, sums, to, to], [m - k, columns, width], false)
    };
    launcher.for_each_qr_element("qr_start", problem, start)?;
    for (k, width, _) in panels(steps) {
        launcher.reflect_panel(problem, k, width)?;
        if k + width < n {
            apply(&mut launcher, [k, width], work.at(k, k + width), n - k - width, false)?;
        }
    }
    launcher.for_each_qr_element("qr_finish", problem, finish)?;
    // From the last panel back, each one meets only zeros in the columns of `q` before its own.
    for (k, width, _) in Vec::from_iter(panels(steps)).into_iter().rev() {
        apply(&mut launcher, [k, width], q.at(k, k), kept - k, true)?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Problem {
    /// In the order of the fields of [`Factors`].
    views: [View; 6],
    m: i64,
    n: i64,
    /// The columns of `q`.
    kept: i64,
}

/// A [`Problem`] inside a kernel.
#[derive(Clone, Copy)]
struct Factors<'a> {
    a: Matrices<'a>,
    q: Matrices<'a>,
    r: Matrices<'a>,
    /// It starts as `a`, and ends with `r` but for its signs, over the tails of the reflectors.
    work: Matrices<'a>,
    /// `V`, with its zeros.
    reflectors: Matrices<'a>,
    /// Each panel's `L`, one below the other.
    triangles: Matrices<'a>,
    m: Int<'a>,
    n: Int<'a>,
    kept: Int<'a>,
}

impl<'a> Factors<'a> {
    fn new(views: [Matrices<'a>; 6], [m, n, kept]: [Int<'a>; 3]) -> Self {
        let [a, q, r, work, reflectors, triangles] = views;
        Self { a, q, r, work, reflectors, triangles, m, n, kept }
    }
}

/// Work on one element of each matrix that has it, where the guard holds. Its row is one of `a`.
type Elementwise = for<'a> fn(&Builder, Factors<'a>, [Int<'a>; 3], Pred);

fn start<'a>(b: &Builder, factors: Factors<'a>, at: [Int<'a>; 3], guard: Pred) {
    let (Factors { a, work, reflectors, m, n, .. }, [_, i, j]) = (factors, at);
    let guard = b.and(guard, j.lt(n));
    let x = a.load(at, guard);
    work.store(at, guard, x);
    reflectors.store(at, b.and(guard, b.and(i.lt(j), j.lt(m))), x.like(0));
}

/// Writes `r` with no negative diagonal, and starts `q` as the diagonal of the signs that this took.
fn finish<'a>(b: &Builder, factors: Factors<'a>, at: [Int<'a>; 3], guard: Pred) {
    let (Factors { q, r, work, n, kept, .. }, [matrix, i, j]) = (factors, at);
    let diagonal = work.load([matrix, i, i], b.and(guard, i.lt(n)));
    let is_negative = b.compare(CompareOp::Less, diagonal, diagonal.like(0));
    let signed = |x: Val| b.select(is_negative, b.unary(UnaryOp::Negate, x), x);
    let [zero, one] = [0.0, 1.0].map(|it| b.materialize(Val::float(diagonal.dtype, it)));
    let is_in_r = b.and(guard, b.and(i.lt(kept), j.lt(n)));
    r.store(at, is_in_r, b.select(j.lt(i), zero, signed(work.load(at, is_in_r))));
    q.store(at, b.and(guard, j.lt(kept)), b.select(j.eq(i), signed(one), zero));
}

impl Launcher<'_> {
    fn for_each_qr_element(
        &mut self,
        name: &'static str,
        Problem { views, m, n, kept }: Problem,
        work: Elementwise,
    ) -> Result<(), Error> {
        let blocks = div_ceil(self.batch * m * n.max(kept), THREADS);
        let extents = [self.batch, n.max(kept), m, n, kept];
        self.launch(name, blocks, views, extents, |thread, views, [batch, columns, m, n, kept]| {
            let (rest, j) = thread.in_grid().div_rem(columns);
            let (matrix, i) = rest.div_rem(m);
            work(thread.b, Factors::new(views, [m, n, kept]), [matrix, i, j], matrix.lt(batch));
        })
    }
}
