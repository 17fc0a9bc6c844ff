//! The form of a `Gemv` kernel, and its parts.

use super::{Kernel, MAX_GEMV_ROWS, Reindexing, Role, Scalar, Skeleton, ValueId, renumber_values};
use crate::DType;
use crate::error::{Result, ensure};
use crate::index::AxisSet;

/// With fewer columns, or more terms for each column, a GEMV's sums are better split among blocks, which
/// takes another launch. Guessed.
const MIN_COLUMNS: i64 = 32;
const MAX_DEPTH_PER_COLUMN: i64 = 64;

impl Kernel {
    /// Whether it is a `Gemv`, or a `Contract` that could be a part of one.
    pub fn is_gemv(&self) -> bool {
        self.skeleton == Skeleton::Gemv
            || self.skeleton == Skeleton::Contract
                && self.extent(Role::Outer) == 1
                && self.extent(Role::Left) <= MAX_GEMV_ROWS
                && self.extent(Role::Right)
                    >= MIN_COLUMNS.max(self.extent(Role::Inner) / MAX_DEPTH_PER_COLUMN)
                && self.dots().all(|(id, _)| self.value(id).dtype == DType::F32)
    }

    /// Exchanges the operands of each dot, and the roles of their axes, which are then out of order.
    pub fn swap_factors(&mut self) {
        for axis in &mut self.axes {
            axis.role = match axis.role {
                Role::Left => Role::Right,
                Role::Right => Role::Left,
                other => other,
            };
        }
        for value in &mut self.values {
            if let Scalar::Dot { left, right, .. } = &mut value.scalar {
                std::mem::swap(left, right);
            }
        }
    }

    /// Each `Dot` value, with its left and right operand.
    pub fn dots(&self) -> impl Iterator<Item = (ValueId, [ValueId; 2])> {
        self.value_ids().filter_map(|id| match self.value(id).scalar {
            Scalar::Dot { left, right, .. } => Some((id, [left, right])),
            _ => None,
        })
    }

    /// The parts of a `Gemv`, each with its own stores and `Right` axes, and all the buffers.
    pub fn gemv_parts(&self) -> Vec<Kernel> {
        let right = self.axes_with(Role::Right);
        let part = |own: AxisSet| {
            let mut part = self.clone();
            part.stores.retain(|store| store.index.axes().intersects(own));
            renumber_values(&mut part);
            let kept = (0..self.axes.len()).filter(|&axis| !right.without(own).contains(axis));
            Reindexing::permutation(&self.axes, &kept.collect::<Vec<_>>()).apply_to(&mut part);
            part
        };
        self.part_axes().into_iter().map(part).collect()
    }

    /// The distinct sets of `Right` axes among the stores.
    fn part_axes(&self) -> Vec<AxisSet> {
        let others = self.axes_with(Role::Left) | self.axes_with(Role::Inner);
        let mut sets = Vec::new();
        for own in self.stores.iter().map(|store| store.index.axes().without(others)) {
            sets.extend((!sets.contains(&own)).then_some(own));
        }
        sets
    }

    /// The skeleton of a kernel with a `Dot` and some other reduction.
    pub(super) fn gemv_skeleton(&self, dependence: &[AxisSet]) -> Result<Skeleton> {
        let [left, right, inner] =
            [Role::Left, Role::Right, Role::Inner].map(|role| self.axes_with(role));
        ensure!(self.axes_with(Role::Outer).is_empty(), "GEMVs have batch axes");
        ensure!(self.extent(Role::Left) <= MAX_GEMV_ROWS, "GEMVs have too many rows");
        let is_dot = |id: &ValueId| matches!(self.value(*id).scalar, Scalar::Dot { .. });
        let (_, [vector, _]) = self.dots().next().expect("the caller has found a dot");
        ensure!(!dependence[vector.index()].intersects(right), "{vector} depends on a right axis");
        for (id, [own, weights]) in self.dots() {
            ensure!(self.value(id).dtype == DType::F32, "{id} is not an f32");
            ensure!(own == vector, "{id} has a left operand of its own");
            ensure!(!dependence[weights.index()].intersects(left), "{weights} depends on a row");
            ensure!(self.reductions([weights]).is_empty(), "{weights} needs a reduction");
        }
        for value in &self.values {
            let needed =
                if value.scalar.is_reduction() { value.scalar.operands() } else { continue };
            ensure!(!self.reductions(needed).iter().any(is_dot), "a reduction needs a dot");
        }
        let mut covered = AxisSet::EMPTY;
        for own in self.part_axes() {
            ensure!(!own.is_empty() && !covered.intersects(own), "parts share right axes");
            covered = covered | own;
        }
        ensure!(covered == right, "a right axis is in no part");
        for store in &self.stores {
            let (axes, sums) = (store.index.axes(), self.reductions(store.operands()));
            let is_once = left.without(axes).is_empty()
                && !axes.intersects(inner)
                && store.operands().all(|id| dependence[id.index()].without(axes).is_empty());
            ensure!(is_once, "{} is not stored once for each point of its part", store.value);
            ensure!(sums.iter().all(is_dot), "{} needs a reduction that is no dot", store.value);
        }
        let has_a_dot = |part: &Kernel| part.dots().next().is_some();
        ensure!(self.gemv_parts().iter().all(has_a_dot), "a part has no dot");
        Ok(Skeleton::Gemv)
    }
}
