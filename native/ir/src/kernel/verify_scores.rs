//! The verifier's rules for the skeletons that have scores: `Attention` and `GemmChain`.

use super::{Kernel, MAX_HEAD, Role, Scalar, Skeleton, Store, ValueId};
use crate::error::{Result, bail, ensure};
use crate::index::AxisSet;
use crate::{DType, ReduceOp};

use Role::{Depth, Inner, Left, Outer, Right};

impl Kernel {
    pub(super) fn skeleton_with_scores(&self, dependence: &[AxisSet]) -> Result<Skeleton> {
        let Ok([scores, sums]) = <[_; 2]>::try_from(self.passes()) else {
            bail!("a kernel with depth axes takes scores, and then sums of them")
        };
        let scalar = |id: &ValueId| &self.value(*id).scalar;
        let stays_in = |id: ValueId, roles: [Role; 2]| {
            let is_inside = dependence[id.index()].without(self.plane(roles)).is_empty();
            ensure!(is_inside, "{id} depends on an axis that it may not");
            Ok(())
        };
        let is_plain = |id: ValueId| self.reductions([id]).is_empty();
        for score in &scores {
            let &Scalar::Score { query, key, .. } = scalar(score) else {
                bail!("{score} needs no score, and is none")
            };
            stays_in(query, [Left, Depth])?;
            stays_in(key, [Inner, Depth])?;
        }
        let attended = sums.iter().filter_map(|sum| match scalar(sum) {
            Scalar::Attend { logit, .. } => Some(*logit),
            _ => None,
        });
        let attended: Vec<_> = attended.collect();
        for sum in &sums {
            let (weight, other) = match (scalar(sum), &attended[..]) {
                (&Scalar::Attend { logit, factor, value, .. }, [_]) => {
                    factor.map_or(Ok(()), |factor| stays_in(factor, [Left, Inner]))?;
                    ensure!(factor.is_none_or(is_plain), "the factor of {sum} needs a score");
                    (logit, Some((value, Inner)))
                }
                (&Scalar::Statistic(ReduceOp::Max | ReduceOp::Sum, of), &[logit])
                    if of == logit =>
                {
                    (logit, None)
                }
                (&Scalar::Dot { left, right, .. }, []) => (left, Some((right, Inner))),
                (&Scalar::TransposedDot { left, right, .. }, []) => (left, Some((right, Left))),
                _ => bail!("{sum} does not go with the other sums"),
            };
            ensure!(self.value(*sum).dtype == DType::F32, "{sum} is not an f32");
            stays_in(weight, [Left, Inner])?;
            if let Some((other, summed)) = other {
                ensure!(is_plain(other), "{other} needs a score");
                stays_in(other, [summed, Right])?;
            }
        }
        let skeleton = if attended.is_empty() { Skeleton::GemmChain } else { Skeleton::Attention };
        let most_scores = if attended.is_empty() { 2 } else { 1 };
        ensure!(scores.len() <= most_scores && sums.len() <= 3, "too many scores or sums");
        for store in &self.stores {
            let plane = self.stored_plane(store, skeleton)?;
            ensure!(
                store.index.axes() == self.plane(plane),
                "{} is stored along other axes",
                store.value
            );
            store.operands().try_for_each(|id| stays_in(id, plane))?;
        }
        let fits = |role| (2..=MAX_HEAD).contains(&self.extent(role));
        ensure!(fits(Depth) && fits(Right), "a head is too small or too large");
        ensure!(self.extent(Inner) > 1, "attention needs two keys");
        Ok(skeleton)
    }

    /// The roles, beside `Outer`, along which a store must move.
    fn stored_plane(&self, store: &Store, skeleton: Skeleton) -> Result<[Role; 2]> {
        let needed = self.reductions(store.operands());
        let needed: Vec<_> = needed.iter().map(|&id| &self.value(id).scalar).collect();
        Ok(match (&needed[..], skeleton) {
            ([Scalar::Attend { .. } | Scalar::Dot { .. }], _) => [Left, Right],
            ([Scalar::TransposedDot { .. }], _) => [Inner, Right],
            ([Scalar::Statistic(..)], _) => [Left, Outer],
            (
                [Scalar::Score { .. }] | [Scalar::Score { .. }, Scalar::Score { .. }],
                Skeleton::GemmChain,
            ) => [Left, Inner],
            _ => bail!("{} needs no sum, or several", store.value),
        })
    }

    fn plane(&self, [first, second]: [Role; 2]) -> AxisSet {
        self.axes_with(Outer) | self.axes_with(first) | self.axes_with(second)
    }
}
