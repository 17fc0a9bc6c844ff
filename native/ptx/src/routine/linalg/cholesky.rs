//! Cholesky of a panel's diagonal block. Each member of a team holds one row in its registers.

use rexla_ir::UnaryOp;

use super::Team;
use super::substitution::Diagonal;
use super::view::{Launcher, View};
use crate::Error;
use crate::builder::Val;

impl Launcher<'_> {
    /// Reads the lower triangle of the first view, and writes all `width` columns of the second.
    pub fn factor_diagonal(&mut self, views: [View; 2], width: i64) -> Result<(), Error> {
        let size = Team::size(self.n);
        let (blocks, extents) = (Team::blocks(self.batch, size), [self.batch, width]);
        self.launch("cholesky", blocks, views, extents, |thread, [from, to], [batch, width]| {
            let (b, team) = (thread.b, Team::new(thread, size));
            let (i, exists) = (team.member, b.and(team.number.lt(batch), team.member.lt(width)));
            let at = |j: i64| [team.number, i, i.like(j)];
            let mut row: Vec<Val> =
                (0..size).map(|j| from.load(at(j), b.and(exists, i.ge(j)))).collect();
            for k in 0..size {
                let (own, rest) = row[k as usize..].split_first_mut().expect("k is a column");
                let root = b.unary(UnaryOp::Sqrt, team.broadcast(*own, i.like(k)));
                let below = Diagonal::Cholesky.divide(b, *own, root);
                let factor = b.select(i.lt(k), root.like(0), b.select(i.eq(k), root, below));
                to.store(at(k), b.and(exists, width.ge(k + 1)), factor);
                for (element, j) in rest.iter_mut().zip(k + 1..) {
                    let other = team.broadcast(factor, i.like(j));
                    *element = b.mul_add(b.unary(UnaryOp::Negate, factor), other, *element);
                }
            }
        })
    }
}
