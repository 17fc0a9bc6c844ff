//! The probe: a small GEMM chain on which a device checks a schedule before it trusts it.
//!
//! It has two blocks of rows, three iterations and padded heads, all of them ragged. A mask leaves
//! each row a few columns from every tile, so that no fault is averaged away.

use rexla_ir::kernel::{Role, Scalar, Skeleton};
use rexla_ir::{BinaryOp, DType, Precision};

use super::schedule::{Schedule, Sum};
use super::staging::{Route, Staging};
use crate::attention::probe::{Draft, PERIOD, RAGGED};
use crate::index::div_ceil;
use crate::variant::{Kind, Probe, Variant};

pub fn probe(schedule: Schedule) -> Probe {
    let (Staging { rows, columns, head, .. }, products) = (schedule.staging, schedule.products);
    let (columns, head, precision) = (3 * columns - RAGGED, head - RAGGED, Precision::Default);
    let mut draft = Draft::new(Skeleton::GemmChain, [rows + RAGGED, head, columns, head]);
    let routes = products.routes();
    let mut operands = Vec::new();
    for (at, &Route { element, transfer }) in routes.iter().enumerate() {
        let is_scored = at < 2 * products.scores;
        let side = if is_scored && at % 2 == 0 { Role::Left } else { Role::Inner };
        let buffer = draft.input(element, [side, Role::Depth]);
        let along = if is_scored { Role::Depth } else { Role::Right };
        operands.push(draft.load(buffer, transfer.major.orient([side, along])));
    }

    // The mean of the terms of all scores, which is at most 1.
    let scores = operands[..2 * products.scores].as_chunks().0.iter();
    let scores: Vec<_> = scores
        .map(|&[query, key]| draft.push(DType::F32, Scalar::Score { query, key, precision }))
        .collect();
    let add = |x, y| draft.push(DType::F32, Scalar::Binary(BinaryOp::Add, x, y));
    let total = scores.into_iter().reduce(add).expect("a chain has a score");
    let weight = draft.scale_and_mask(total, 1.0 / (products.scores as i64 * head) as f64, 0.0);
    let mut of_weights = 2f64.powi(-10);
    for Sum { value, element } in products.sums() {
        let (at, mut left) = (usize::from(value), weight);
        if element != DType::F32 {
            let narrow = draft.push(element, Scalar::Convert(weight));
            left = draft.push(DType::F32, Scalar::Convert(narrow));
            // The two schedules may round a weight to neighbours.
            of_weights =
                f64::max(of_weights, 2f64.powi(if element == DType::F16 { -11 } else { -8 }));
        }
        let right = match at < 2 * products.scores {
            true => draft.load(at, routes[at].transfer.major.orient([Role::Inner, Role::Right])),
            false => operands[at],
        };
        let sum = draft.push(DType::F32, Scalar::Dot { left, right, precision });
        draft.store(sum);
    }

    // The bound of docs/internals/gpu-attention.md for terms of at most 1, and the portable schedule's.
    let roundings = 3.0 * (head + columns + 16) as f64 * 2f64.powi(-24);
    let tolerance = div_ceil(columns, PERIOD) as f64 * (2f64.powi(-10) + of_weights + roundings);
    Probe { kernel: draft.kernel, variant: Variant(Kind::Chain(schedule)), tolerance }
}
