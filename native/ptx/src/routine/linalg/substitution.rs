//! Forward substitution with the lower triangle of a panel. Each member of a team holds one row of a
//! few right-hand sides.

use rexla_ir::{BinaryOp, CompareOp, UnaryOp};

use super::Team;
use super::view::{Launcher, View};
use crate::Error;
use crate::builder::{Builder, Val};
use crate::index::div_ceil;

/// Right-hand sides that share each load of the triangle. Guessed.
const SIDES: i64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Diagonal {
    Stored,
    Unit,
    /// Stored, and the solution is a transposed panel of Cholesky's factor. Its mirror image is cleared.
    Cholesky,
    /// Stored. The number of right-hand sides changes between a routine's launches, which share a module.
    Householder,
}

impl Diagonal {
    pub fn divide(self, b: &Builder, x: Val, pivot: Val) -> Val {
        let is_zero = |x: Val| b.compare(CompareOp::Equal, x, x.like(0));
        match self {
            Self::Stored | Self::Householder => b.binary(BinaryOp::Divide, x, pivot),
            Self::Unit => x,
            // A semidefinite matrix has only zeros below a pivot of 0.
            Self::Cholesky => {
                b.select(b.and(is_zero(x), is_zero(pivot)), x, Self::Stored.divide(b, x, pivot))
            }
        }
    }
}

impl Launcher<'_> {
    /// Solves `triangle to = from`, which have `rows` rows and `columns` right-hand sides.
    pub fn substitute(
        &mut self,
        [triangle, from, to]: [View; 3],
        [rows, columns]: [i64; 2],
        diagonal: Diagonal,
    ) -> Result<(), Error> {
        let size = Team::size(self.n);
        let sides = if diagonal == Diagonal::Stored && columns == 1 { 1 } else { SIDES };
        let groups = div_ceil(columns, sides);
        let blocks = Team::blocks(self.batch * groups, size);
        let views = [triangle, from, to, to.mirrored(self.n)];
        let extents = [self.batch, groups, rows, columns];
        self.launch("substitute", blocks, views, extents, |thread, views, extents| {
            let ([triangle, from, to, mirror], [batch, groups, rows, columns]) = (views, extents);
            let (b, team) = (thread.b, Team::new(thread, size));
            let ((matrix, group), row) = (team.number.div_rem(groups), team.member);
            let exists = b.and(matrix.lt(batch), row.lt(rows));
            let places = (0..sides).map(|side| group * sides + side);
            let places: Vec<_> =
                places.map(|at| ([matrix, row, at], b.and(exists, at.lt(columns)))).collect();

            let given: Vec<Val> = places.iter().map(|&(at, guard)| from.load(at, guard)).collect();
            let solved = row.like(0).count_to(rows, 1, &given, |k, sides| {
                let factor = triangle.load([matrix, row, k], b.and(exists, k.le(row)));
                let pivot = team.broadcast(factor, k);
                let step = |x: Val| {
                    let solved = diagonal.divide(b, team.broadcast(x, k), pivot);
                    let rest = b.mul_add(b.unary(UnaryOp::Negate, factor), solved, x);
                    b.select(k.lt(row), rest, b.select(k.eq(row), solved, x))
                };
                sides.into_iter().map(step).collect()
            });
            for ((at, guard), x) in places.into_iter().zip(solved) {
                to.store(at, guard, x);
                if diagonal == Diagonal::Cholesky {
                    mirror.store(at, guard, x.like(0));
                }
            }
        })
    }
}
