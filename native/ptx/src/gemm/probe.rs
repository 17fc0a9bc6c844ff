//! The probe: a small GEMM on which a device checks a schedule before it trusts it.
//!
//! It has two tiles along each side, of which the second is ragged, and a K that wraps round the
//! pipeline and ends inside a K tile. A block of a persistent kernel takes several tiles.

use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{Bound, DType, Index, Kernel, Precision, UnaryOp};

use super::Schedule;
use super::schedule::Tiling;
use crate::tensor::Path;
use crate::variant::{Kind, Probe, Variant};

/// How far the edges are from those of the tiles: the widest vector.
const RAGGED: i64 = 8;

pub fn probe(schedule: Schedule) -> Probe {
    let (element, splits) = (schedule.element, schedule.splits.min(2));
    let tiling =
        Tiling { persistent_blocks: schedule.tiling.persistent_blocks.min(3), ..schedule.tiling };
    let depth = (tiling.stages + 1) * tiling.depth * splits - RAGGED;
    let extents = [tiling.block[0] + RAGGED, tiling.block[1] + RAGGED, depth];
    let roles = [Role::Left, Role::Right, Role::Inner];
    let at = |axis: usize| Index::axis(axis, extents[axis]);

    let (mut buffers, mut values) = (Vec::new(), Vec::new());
    let mut push = |dtype, scalar| {
        values.push(Value { dtype, scalar });
        ValueId(values.len() as u32 - 1)
    };
    let [left, right] = [0, 1].map(|side| {
        let transfer = schedule.transfers[side];
        let [across, along] = transfer.major.orient([side, 2]);
        let pitch = extents[along] + if transfer.path == Path::Tma { 0 } else { transfer.width };
        // Threads also fill in padding, here a first line.
        let padding = i64::from(transfer.path != Path::Tma);
        let (line, lines) = (at(across) + -padding, extents[across] - padding);
        let bounds = (0..padding).map(|_| Bound { index: line.clone(), limit: lines }).collect();
        buffers.push(Buffer { dtype: element, elements: lines * pitch, written: false });
        let index = line * pitch + at(along);
        let mut value = push(element, Scalar::Load { buffer: side, index, bounds });
        if element != DType::F32 {
            value = push(DType::F32, Scalar::Convert(value));
        } else if transfer.path == Path::Registers {
            value = push(DType::F32, Scalar::Unary(UnaryOp::Negate, value));
        }
        value
    });
    let value = push(DType::F32, Scalar::Dot { left, right, precision: Precision::Default });
    buffers.push(Buffer { dtype: DType::F32, elements: extents[0] * extents[1], written: true });
    let kernel = Kernel {
        skeleton: Skeleton::Contract,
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
        variant: Variant(Kind::Gemm(Schedule {
            splits,
            tiling,
            transposed: false,
            phased: false,
            ..schedule
        })),
        tolerance,
    }
}
