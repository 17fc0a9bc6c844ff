//! Blocked, right-looking triangular solves, Cholesky, LU and QR of real matrices.
//!
//! Each step factors a panel, substitutes with its triangle, and subtracts a product from all that is
//! left. No triangle is inverted, so the errors are those of the unblocked algorithms. A batch of
//! matrices that are no wider than a panel takes one launch.

mod cholesky;
mod lu;
mod qr;
mod substitution;
mod update;
mod view;

use rexla_ir::Routine;
use rexla_ir::routine::Call;

pub use self::qr::qr;
use self::substitution::Diagonal;
use self::view::{Launcher, View};
use super::number::Int;
use super::{Sequence, THREADS, Thread};
use crate::Error;
use crate::builder::{Val, WARP};
use crate::index::{div_ceil, power_above};

/// A panel has a column for each lane of a warp.
const PANEL: i64 = WARP;

/// Rows whose loads a team has in flight at once. Guessed.
const ROWS_AT_ONCE: i64 = 8;

pub fn triangular_solve(sequence: &mut Sequence, call: &Call, lower: bool) -> Result<(), Error> {
    let (mut launcher, [n, _]) = Launcher::new(sequence, &call.args[0])?;
    let count = call.args[1].dims[call.args[1].rank() - 1];
    let (mut a, [mut b, mut x]) = (View::new(0, n, n), [1, 2].map(|at| View::new(at, n, count)));
    if !lower {
        a = a.reversed(n);
        [b, x] = [b, x].map(|view| view.upside_down(n));
    }
    for (k, width, rest) in panels(n) {
        let (from, next) = (if k == 0 { b } else { x }, k + width);
        let views = [a.at(k, k), from.at(k, 0), x.at(k, 0)];
        launcher.substitute(views, [width, count], Diagonal::Stored)?;
        if rest > 0 {
            let views = [a.at(next, k), x.at(k, 0), from.at(next, 0), x.at(next, 0)];
            launcher.update(views, [rest, count, width], false)?;
        }
    }
    Ok(())
}

pub fn cholesky(sequence: &mut Sequence, call: &Call) -> Result<(), Error> {
    let (mut launcher, [n, _]) = Launcher::new(sequence, &call.args[0])?;
    let [a, l] = [0, 1].map(|at| View::new(at, n, n));
    for (k, width, rest) in panels(n) {
        let (from, next) = (if k == 0 { a } else { l }, k + width);
        launcher.factor_diagonal([from.at(k, k), l.at(k, k)], width)?;
        if rest > 0 {
            let below = l.at(next, k);
            let views = [l.at(k, k), from.at(next, k).transposed(), below.transposed()];
            launcher.substitute(views, [width, rest], Diagonal::Cholesky)?;
            let views = [below, below.transposed(), from.at(next, next), l.at(next, next)];
            launcher.update(views, [rest, rest, width], true)?;
        }
    }
    Ok(())
}

/// Both factors grow in `u`, and are parted at the end.
pub fn lu(sequence: &mut Sequence, call: &Call) -> Result<(), Error> {
    let (mut launcher, [n, _]) = Launcher::new(sequence, &call.args[0])?;
    let u = View::new(lu::U, n, n);
    if n > PANEL {
        launcher.for_each_element("lu_start", lu::start)?;
    }
    for (k, width, rest) in panels(n) {
        launcher.factor_panel(k, width)?;
        if rest > 0 {
            let next = k + width;
            let (right, trailing) = (u.at(k, next), u.at(next, next));
            launcher.substitute([u.at(k, k), right, right], [width, rest], Diagonal::Unit)?;
            launcher.update(
                [u.at(next, k), right, trailing, trailing],
                [rest, rest, width],
                false,
            )?;
        }
    }
    if n > PANEL {
        launcher.for_each_element("lu_finish", lu::finish)?;
    }
    Ok(())
}

/// The batch of the probe for matrices of `n` rows. It has several blocks, and a ragged last panel.
pub fn probe_dims(routine: Routine, n: i64) -> [i64; 3] {
    let size = Team::size(n);
    let (batch, rows) = if n <= PANEL {
        (THREADS / size + 1, size - 1)
    } else if matches!(routine, Routine::Lu | Routine::Qr { .. }) && n > THREADS {
        // Each thread then searches several rows of a column.
        (2, THREADS + 7)
    } else {
        // The first trailing update has more than one tile each way.
        (2, 3 * PANEL + 7)
    };
    [batch, rows, rows]
}

/// Each panel's first column and width, and the columns after it.
fn panels(n: i64) -> impl Iterator<Item = (i64, i64, i64)> {
    (0..n).step_by(PANEL as usize).map(move |k| (k, PANEL.min(n - k), (n - k - PANEL).max(0)))
}

/// Neighbouring lanes of a warp that work on one panel.
#[derive(Clone, Copy)]
struct Team<'a> {
    thread: Thread<'a>,
    /// Among all teams of the launch.
    number: Int<'a>,
    member: Int<'a>,
}

impl<'a> Team<'a> {
    /// The members for matrices of `n` rows. Each size of team is another module.
    fn size(n: i64) -> i64 {
        power_above(n).clamp(4, PANEL)
    }

    fn blocks(teams: i64, size: i64) -> i64 {
        div_ceil(teams, THREADS / size)
    }

    fn new(thread: Thread<'a>, size: i64) -> Self {
        Self { thread, number: thread.in_grid().split(size).0, member: thread.number & (size - 1) }
    }

    /// The `x` of that member. The whole warp must get here.
    fn broadcast(self, x: Val, member: Int) -> Val {
        let first = (self.thread.number & (WARP - 1)) - self.member;
        self.thread.b.shuffle_from(x, (first + member).value)
    }
}
