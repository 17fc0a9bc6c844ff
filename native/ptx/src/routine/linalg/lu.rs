//! LU of a tall panel with partial pivoting, in global memory. Each member of a team takes a column.
//! One team takes a small matrix, and all teams of a block share the rows of a larger one.

use rexla_ir::{BinaryOp, CompareOp, DType, UnaryOp};

use super::view::{Launcher, Matrices, View};
use super::{PANEL, ROWS_AT_ONCE, Team};
use crate::Error;
use crate::builder::{Builder, Pred, Val, WARP};
use crate::index::div_ceil;
use crate::routine::number::Int;
use crate::routine::{THREADS, Thread};

/// The buffer of `u`, after those of the operand, the order of the rows and `l`.
pub const U: usize = 3;

/// Work on one element of the operand, the order, `l` and `u`, where the guard holds.
type Elementwise = for<'a> fn(&Builder, [Matrices<'a>; 4], [Int<'a>; 3], Pred);

pub fn start<'a>(b: &Builder, [a, order, _, u]: [Matrices<'a>; 4], at: [Int<'a>; 3], guard: Pred) {
    u.store(at, guard, a.load(at, guard));
    order.retyped(DType::S32).store(at, b.and(guard, at[2].eq(0)), at[1].to(DType::S32).value);
}

pub fn finish<'a>(b: &Builder, [_, _, l, u]: [Matrices<'a>; 4], at: [Int<'a>; 3], guard: Pred) {
    let ([_, i, j], both) = (at, u.load(at, guard));
    let [zero, one] = [0.0, 1.0].map(|it| Val::float(both.dtype, it));
    l.store(at, guard, b.select(j.lt(i), both, b.select(j.eq(i), one, zero)));
    u.store(at, b.and(guard, j.lt(i)), zero);
}

impl Launcher<'_> {
    fn lu_views(&self) -> [View; 4] {
        [0, 1, 2, U].map(|at| View::new(at, self.n, if at == 1 { 1 } else { self.n }))
    }

    pub fn for_each_element(&mut self, name: &'static str, work: Elementwise) -> Result<(), Error> {
        let blocks = div_ceil(self.batch * self.n * self.n, THREADS);
        self.launch(
            name,
            blocks,
            self.lu_views(),
            [self.batch, self.n],
            |thread, views, [batch, n]| {
                let (rest, j) = thread.in_grid().div_rem(n);
                let (matrix, i) = rest.div_rem(n);
                work(thread.b, views, [matrix, i, j], matrix.lt(batch));
            },
        )
    }

    /// Factors `width` columns from `first` on, and swaps whole rows. If that is all of the matrix, it
    /// does [`start`] and [`finish`] too.
    pub fn factor_panel(&mut self, first: i64, width: i64) -> Result<(), Error> {
        let (size, is_whole) = (Team::size(self.n), self.n <= PANEL);
        let threads = if size == WARP { THREADS } else { size };
        let (teams, rows_at_once) = (threads / size, ROWS_AT_ONCE.min(size));
        let extents = [self.batch, self.n, first, first + width];
        let (blocks, dtype) = (Team::blocks(self.batch, threads), self.dtype);
        self.launch("lu", blocks, self.lu_views(), extents, |thread, views, extents| {
            let ([_, order, _, u], [batch, n, first, end]) = (views, extents);
            let (b, team) = (thread.b, Team::new(thread, size));
            let (matrix, own) = thread.in_grid().split(threads);
            let (exists, own_row, j) = (matrix.lt(batch), own.split(size).0, first + team.member);
            let in_panel = b.and(exists, j.lt(end));
            // Every thread of a warp makes equally many steps, as a shuffle needs.
            let each = |from: Int, stride: i64, step: &dyn Fn(Int)| {
                from.count_to(n, stride, &[], |at, none| {
                    step(at);
                    none
                });
                b.barrier();
            };
            let whole = |work: Elementwise| {
                each(n.like(0), teams, &|i| {
                    work(b, views, [matrix, own_row + i, j], b.and(in_panel, (own_row + i).lt(n)));
                });
            };
            if is_whole {
                whole(start);
            }
            first.count_to(end, 1, &[], |k, none| {
                let nothing = Candidate { size: Val::float(dtype, -1.0), row: n };
                let best = k.count_to(n, threads, &nothing.values(), |i, best| {
                    let (row, guard) = (own + i, b.and(exists, (own + i).lt(n)));
                    let size = b.unary(UnaryOp::Abs, u.load([matrix, row, k], guard));
                    // A NaN counts as 0, as on the host.
                    let size = b.select(b.either_is_nan(size, size), size.like(0), size);
                    let found = Candidate { size: b.select(guard, size, nothing.size), row };
                    nothing.with(&best).better(b, found).values().into()
                });
                let pivot_row = nothing.with(&best).best_of(thread, threads).row;

                let swap = |view: Matrices, j: Int, guard| {
                    let [upper, lower] = [k, pivot_row].map(|i| [matrix, i, j]);
                    let guard = b.and(b.and(exists, pivot_row.ne(k)), guard);
                    let [x, y] = [upper, lower].map(|at| view.load(at, guard));
                    view.store(upper, guard, y);
                    view.store(lower, guard, x);
                };
                swap(order.retyped(DType::S32), n.like(0), own.eq(0));
                each(n.like(0), threads, &|j| swap(u, own + j, (own + j).lt(n)));

                let is_changed = b.and(in_panel, j.ge(k));
                let top = u.load([matrix, k, j], is_changed);
                let pivot = team.broadcast(top, k - first);
                let is_singular = b.compare(CompareOp::Equal, pivot, pivot.like(0));
                each(k + 1, teams * rows_at_once, &|i| {
                    let load = |nth: i64| {
                        let i = own_row + i + nth * teams;
                        let (at, guard) = ([matrix, i, j], b.and(is_changed, i.lt(n)));
                        (at, guard, u.load(at, guard))
                    };
                    for (at, guard, old) in (0..rows_at_once).map(load).collect::<Vec<_>>() {
                        let below = team.broadcast(old, k - first);
                        let multiple =
                            b.select(is_singular, below, b.binary(BinaryOp::Divide, below, pivot));
                        // Not an FMA, so that a row which is a multiple of the pivot's cancels.
                        let rest = b.sub(old, b.mul(multiple, top));
                        u.store(at, guard, b.select(j.eq(k), multiple, rest));
                    }
                });
                none
            });
            if is_whole {
                whole(finish);
            }
        })
    }
}

/// A row that may hold the pivot, and the magnitude of its element.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    size: Val,
    row: Int<'a>,
}

impl Candidate<'_> {
    fn values(self) -> [Val; 2] {
        [self.size, self.row.value]
    }

    fn with(self, values: &[Val]) -> Self {
        Self { size: values[0], row: self.row.with(values[1]) }
    }

    /// The larger. Of two equals, the earlier row.
    fn better(self, b: &Builder, other: Self) -> Self {
        let exceeds = |x: Val, y: Val| b.compare(CompareOp::Greater, x, y);
        let wins_tie = b.and(self.row.lt(other.row), b.not(exceeds(other.size, self.size)));
        let wins = b.or(exceeds(self.size, other.size), wins_tie);
        Self {
            size: b.select(wins, self.size, other.size),
            row: self.row.or_unless(wins, other.row),
        }
    }

    /// The best among so many neighbouring threads: part of a warp, or the block. It passes a barrier.
    fn best_of(self, thread: Thread, threads: i64) -> Self {
        let (b, warps) = (thread.b, threads / WARP);
        let best = (0..threads.min(WARP).ilog2()).fold(self, |own, bit| {
            own.better(b, own.with(&own.values().map(|it| b.shuffle_xor(it, 1 << bit))))
        });
        if warps <= 1 {
            b.barrier();
            return best;
        }
        // Each value has a slot of eight bytes.
        let slot = |warp: Int, at: i64, dtype: DType| {
            let array = b.shared_array(dtype, 16 * warps / dtype.bytes() as i64);
            (array, ((warp * 2 + at) * (8 / dtype.bytes() as i64)).index())
        };
        let (warp, lane) = thread.number.split(WARP);
        for (value, at) in best.values().into_iter().zip(0..) {
            let (array, index) = slot(warp, at, value.dtype);
            b.store(array, &[(index, Some(lane.eq(0)))], &[value]);
        }
        b.barrier();
        (0..warps).fold(best, |best, other| {
            let values = [0, 1].map(|at| {
                let (array, index) = slot(warp.like(other), at, best.values()[at as usize].dtype);
                b.load(array, &[(index, None)])[0]
            });
            best.better(b, best.with(&values))
        })
    }
}
