//! The small product on which a device checks a schedule.
//!
//! It has two tiles along each side, of which the second is ragged, and a depth that goes once round
//! the ring and ends inside a slab. One block takes several tiles, where the family does that.

use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{Bound, DType, Index, Kernel, Precision, UnaryOp};

use super::Schedule;
use super::schedule::Tiling;
use crate::tensor::Path;
use crate::variant::{Kind, Probe, Variant};

/// How far the edges are from those of the tiles: the widest vector.
const RAGGED: i64 = 8;

pub fn probe(schedule: Schedule) -> Probe {
    let (element, parts) = (schedule.element, schedule.parts.min(2));
    let tiling = Tiling { workers: schedule.tiling.workers.min(3), ..schedule.tiling };
    let depth = (tiling.stages + 1) * tiling.depth * parts - RAGGED;
    let extents = [tiling.block[0] + RAGGED, tiling.block[1] + RAGGED, depth];
    let roles = [Role::Left, Role::Right, Role::Inner];
    let at = |axis: usize| Index::axis(axis, extents[axis]);

    let (mut buffers, mut values) = (Vec::new(), Vec::new());
    let mut push = |dtype, scalar| {
        values.push(Value { dtype, scalar });
        ValueId(values.len() as u32 - 1)
    };
    let [left, right] = [0, 1].map(|side| {
        let feed = schedule.feeds[side];
        let [across, along] = feed.major.orient([side, 2]);
        let pitch = extents[along] + if feed.path == Path::Boxes { 0 } else { feed.lanes };
        // Threads also fill in padding, here a first line.
        let padding = i64::from(feed.path != Path::Boxes);
        let (line, lines) = (at(across) + -padding, extents[across] - padding);
        let bounds = (0..padding).map(|_| Bound { index: line.clone(), limit: lines }).collect();
        buffers.push(Buffer { dtype: element, elements: lines * pitch, written: false });
        let index = line * pitch + at(along);
        let mut value = push(element, Scalar::Load { buffer: side, index, bounds });
        if element != DType::F32 {
            value = push(DType::F32, Scalar::Convert(value));
        } else if feed.path == Path::Registers {
            value = push(DType::F32, Scalar::Unary(UnaryOp::Negate, value));
        }
        value
    });
    let value = push(DType::F32, Scalar::Dot { left, right, precision: Precision::Default });
    buffers.push(Buffer { dtype: DType::F32, elements: extents[0] * extents[1], written: true });
    let kernel = Kernel {
        skeleton: Skeleton::Contract,
        recurrence: None,
        axes: extents.into_iter().zip(roles).map(|(extent, role)| Axis { extent, role }).collect(),
        buffers,
        values,
        stores: vec![Store { buffer: 2, index: at(0) * extents[1] + at(1), value }],
    };

    // Each term is at most 1. The portable sum is within `n u` of the truth, the tensor cores' within
    // twice that, and TF32 changes each factor by under 2^-10.
    let terms = depth as f64;
    let rounding = if element == DType::F32 { 2f64.powi(-9) } else { 0.0 };
    let tolerance = terms * (3.0 * terms * 2f64.powi(-24) + rounding);
    Probe {
        kernel,
        variant: Variant(Kind::Product(Schedule {
            parts,
            tiling,
            transposed: false,
            phased: false,
            ..schedule
        })),
        tolerance,
    }
}
