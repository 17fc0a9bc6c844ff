//! The probe: a small attention on which a device checks a schedule before it trusts it.
//!
//! It has two blocks of rows, keys that wrap round the pipeline, and padded heads, all of them
//! ragged. A mask leaves each row a few keys from every tile, so that no fault is averaged away.

use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{BinaryOp, Bound, DType, Index, Kernel, Literal, Number, Precision};

use super::problem::{KEY, QUERY, VALUE};
use super::schedule::Schedule;
use crate::variant::{Kind, Probe, Variant};

/// How far the edges are from those of the tiles: the widest vector.
const RAGGED: i64 = 8;

/// A row sees one key of so many.
const PERIOD: i64 = 16;

/// The greatest logit.
const MAX_LOGIT: f64 = 4.0;

pub fn probe(schedule: Schedule) -> Probe {
    let (element, splits) = (schedule.element, schedule.splits.min(2));
    let keys = (schedule.stages() + 1) * schedule.keys * splits - RAGGED;
    let (depth, features) = (schedule.depth - RAGGED, schedule.features - RAGGED);
    let extents = [schedule.rows() + RAGGED, features, keys, depth];
    let roles = [Role::Left, Role::Right, Role::Inner, Role::Depth];
    let at = |axis: usize| Index::axis(axis, extents[axis]);

    let (mut buffers, mut values) = (Vec::new(), Vec::new());
    let mut push = |dtype, scalar| {
        values.push(Value { dtype, scalar });
        ValueId(values.len() as u32 - 1)
    };
    let [query, key, value] =
        [(QUERY, [0, 3]), (KEY, [2, 3]), (VALUE, [1, 2])].map(|(buffer, axes)| {
            let [across, along] = schedule.transfers[buffer].major.orient(axes);
            let elements = extents[across] * extents[along];
            buffers.push(Buffer { dtype: element, elements, written: false });
            let index = at(across) * extents[along] + at(along);
            let load = push(element, Scalar::Load { buffer, index, bounds: Vec::new() });
            if element == DType::F32 { load } else { push(DType::F32, Scalar::Convert(load)) }
        });
    let [scale, fill] = [MAX_LOGIT / depth as f64, f32::MIN.into()]
        .map(|it| push(DType::F32, Scalar::Const(Literal::new(DType::F32, Number::Float(it)))));
    let precision = Precision::Default;
    let score = push(DType::F32, Scalar::Score { query, key, precision });
    let scaled = push(DType::F32, Scalar::Binary(BinaryOp::Multiply, score, scale));
    let is_seen = Bound { index: (at(0) + at(2)).modulo(PERIOD), limit: 1 };
    let is_seen = push(DType::U8, Scalar::Within(vec![is_seen]));
    let logit = push(DType::F32, Scalar::Select(is_seen, scaled, fill));
    let value = push(DType::F32, Scalar::Attend { logit, factor: None, value, precision });
    buffers.push(Buffer { dtype: DType::F32, elements: extents[0] * features, written: true });
    let kernel = Kernel {
        skeleton: Skeleton::Attention,
        axes: extents.into_iter().zip(roles).map(|(extent, role)| Axis { extent, role }).collect(),
        buffers,
        values,
        stores: vec![Store { buffer: 3, index: at(0) * features + at(1), value }],
    };

    // The bound of docs/internals/gpu-attention.md for values of at most 1, and the portable
    // schedule's.
    let (unit, tf32) = (2f64.powi(-24), 2f64.powi(-10));
    let (of_scores, of_weights) = match element {
        DType::F32 => (tf32, tf32),
        DType::BF16 => (0.0, 2f64.powi(-8)),
        _ => (0.0, 2f64.powi(-11)),
    };
    let logit = MAX_LOGIT * (of_scores + 3.0 * (depth + 8) as f64 * unit);
    let tolerance = 2.0 * logit + of_weights + 8.0 * (keys + 32) as f64 * unit;
    Probe { kernel, variant: Variant(Kind::Attention(Schedule { splits, ..schedule })), tolerance }
}
