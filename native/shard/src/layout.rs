//! How the devices hold a value, and the steps from one way to another.

use rexla_ir::graph::Axes;
use rexla_ir::{ReduceOp, TensorType};

use crate::mesh::common_prefix;
use crate::{Mesh, Sharding};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub sharding: Sharding,
    /// The value is the reduction of the partial results that the devices along these rising axes hold.
    pub partial: Axes,
    /// It is `Sum` where nothing is partial.
    pub reduction: ReduceOp,
}

/// A change of layout. `axes` are the mesh's, and the other fields name axes of the tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Each device keeps its part.
    Slice {
        along: usize,
        axes: Axes,
    },
    /// The first device keeps the value as its term of a sum, and the others hold zeros.
    Mask {
        axes: Axes,
    },
    AllGather {
        along: usize,
        axes: Axes,
    },
    AllToAll {
        gathered: usize,
        scattered: usize,
        axes: Axes,
    },
    ReduceScatter {
        op: ReduceOp,
        along: usize,
        axes: Axes,
    },
    AllReduce {
        op: ReduceOp,
        axes: Axes,
    },
}

impl Layout {
    pub fn of(sharding: Sharding) -> Self {
        Self::partial(sharding, Axes::new(), ReduceOp::Sum)
    }

    pub fn partial(sharding: Sharding, mut partial: Axes, op: ReduceOp) -> Self {
        partial.sort_unstable();
        partial.dedup();
        Self { sharding, reduction: if partial.is_empty() { ReduceOp::Sum } else { op }, partial }
    }

    /// The axes along which it is a partial sum.
    pub fn terms(&self) -> &[usize] {
        if self.reduction == ReduceOp::Sum { &self.partial } else { &[] }
    }

    /// Takes the next step towards `wanted`, which is partial only as a sum. Slices come first, since
    /// they leave less to send.
    pub fn step_to(&mut self, wanted: &Self) -> Option<Step> {
        let (partial, op) = (self.partial.clone(), self.reduction);
        let axes_wanted = || wanted.sharding.0.iter().enumerate();
        for (along, goal) in axes_wanted() {
            let axes = self.sharding.extend_axis(along, goal, |axis| !partial.contains(&axis));
            if !axes.is_empty() {
                return Some(Step::Slice { along, axes });
            }
        }
        for (along, goal) in axes_wanted() {
            let axes = self.sharding.extend_axis(along, goal, |axis| partial.contains(&axis));
            if !axes.is_empty() {
                self.reduce(&axes);
                return Some(Step::ReduceScatter { op, along, axes });
            }
        }
        let stays = |axis: &usize| op == ReduceOp::Sum && wanted.partial.contains(axis);
        let axes: Axes = partial.iter().copied().filter(|axis| !stays(axis)).collect();
        if !axes.is_empty() {
            self.reduce(&axes);
            return Some(Step::AllReduce { op, axes });
        }
        for (along, goal) in axes_wanted() {
            let kept = common_prefix(&self.sharding.0[along], goal);
            let axes: Axes = self.sharding.0[along].drain(kept..).collect();
            if !axes.is_empty() {
                return Some(self.move_or_gather(along, axes, &wanted.sharding));
            }
        }
        let axes: Axes =
            wanted.partial.iter().copied().filter(|it| !partial.contains(it)).collect();
        self.partial.clone_from(&wanted.partial);
        (!axes.is_empty()).then_some(Step::Mask { axes })
    }

    fn reduce(&mut self, axes: &[usize]) {
        self.partial.retain(|axis| !axes.contains(axis));
        if self.partial.is_empty() {
            self.reduction = ReduceOp::Sum;
        }
    }

    /// `axes` have just stopped cutting the axis `along`.
    fn move_or_gather(&mut self, along: usize, axes: Axes, wanted: &Sharding) -> Step {
        let comes_next = |&at: &usize| {
            let missing = wanted.0[at].strip_prefix(&self.sharding.0[at][..]);
            missing.is_some_and(|missing| missing.starts_with(&axes))
        };
        let Some(scattered) = (0..wanted.0.len()).find(comes_next) else {
            return Step::AllGather { along, axes };
        };
        self.sharding.0[scattered].extend_from_slice(&axes);
        Step::AllToAll { gathered: along, scattered, axes }
    }

    /// The bytes that each device receives on the way to `wanted`.
    pub fn bytes_to(&self, wanted: &Self, ty: &TensorType, mesh: &Mesh) -> f64 {
        let (mut layout, mut received) = (self.clone(), 0.0);
        while let Some(step) = layout.step_to(wanted) {
            let shard = layout.shard_bytes(ty, mesh);
            let others = |axes: &Axes| 1.0 - 1.0 / mesh.count(axes) as f64;
            received += match &step {
                Step::Slice { .. } | Step::Mask { .. } => 0.0,
                Step::AllGather { axes, .. } | Step::AllToAll { axes, .. } => shard * others(axes),
                Step::ReduceScatter { axes, .. } => shard * (mesh.count(axes) - 1) as f64,
                Step::AllReduce { axes, .. } => 2.0 * shard * others(axes),
            };
        }
        received
    }

    pub fn shard_bytes(&self, ty: &TensorType, mesh: &Mesh) -> f64 {
        TensorType::new(ty.dtype, &self.sharding.shard(mesh, &ty.dims)).bytes() as f64
    }
}
