//! The probe: a small attention on which a device checks a schedule before it trusts it.
//!
//! It has two blocks of rows, keys that wrap round the pipeline, and padded heads, all of them
//! ragged. A mask leaves each row a few keys from every tile, so that no fault is averaged away.

use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{BinaryOp, Bound, DType, Index, Kernel, Literal, Number, Precision};

use super::problem::{KEY, QUERY, ROLES, VALUE};
use super::schedule::Schedule;
use crate::variant::{Kind, Probe, Variant};

/// How far the edges are from those of the tiles: the widest vector.
pub const RAGGED: i64 = 8;

/// A row sees one key of so many.
pub const PERIOD: i64 = 16;

/// The greatest logit.
const MAX_LOGIT: f64 = 4.0;

pub fn probe(schedule: Schedule) -> Probe {
    let (element, splits) = (schedule.element, schedule.splits.min(2));
    let keys = (schedule.stages() + 1) * schedule.keys * splits - RAGGED;
    let (depth, features) = (schedule.depth - RAGGED, schedule.features - RAGGED);
    let extents = [schedule.rows() + RAGGED, features, keys, depth];
    let mut draft = Draft::new(Skeleton::Attention, extents);
    let [query, key, value] = [QUERY, KEY, VALUE].map(|at| {
        let buffer = draft.input(element, ROLES[at]);
        draft.load(buffer, schedule.transfers[at].major.orient(ROLES[at]))
    });
    let precision = Precision::Default;
    let score = draft.push(DType::F32, Scalar::Score { query, key, precision });
    let logit = draft.scale_and_mask(score, MAX_LOGIT / depth as f64, f32::MIN.into());
    let value = draft.push(DType::F32, Scalar::Attend { logit, factor: None, value, precision });
    draft.store(value);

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
    let variant = Variant(Kind::Attention(Schedule { splits, ..schedule }));
    Probe { kernel: draft.kernel, variant, tolerance }
}

/// A probe's kernel as it is written. It has one head, and one axis for each role.
pub struct Draft {
    pub kernel: Kernel,
}

impl Draft {
    const AXES: [Role; 4] = [Role::Left, Role::Right, Role::Inner, Role::Depth];

    pub fn new(skeleton: Skeleton, extents: [i64; 4]) -> Self {
        let axes = extents.into_iter().zip(Self::AXES).map(|(extent, role)| Axis { extent, role });
        let (buffers, values, stores) = Default::default();
        Self { kernel: Kernel { skeleton, axes: axes.collect(), buffers, values, stores } }
    }

    pub fn push(&mut self, dtype: DType, scalar: Scalar) -> ValueId {
        self.kernel.values.push(Value { dtype, scalar });
        ValueId(self.kernel.values.len() as u32 - 1)
    }

    /// Adds the buffer of a matrix, and returns its position.
    pub fn input(&mut self, dtype: DType, roles: [Role; 2]) -> usize {
        let elements = roles.map(|role| self.kernel.extent(role)).iter().product();
        self.kernel.buffers.push(Buffer { dtype, elements, written: false });
        self.kernel.buffers.len() - 1
    }

    /// A matrix that is contiguous along the second role, as an `f32`.
    pub fn load(&mut self, buffer: usize, roles: [Role; 2]) -> ValueId {
        let (dtype, index) = (self.kernel.buffers[buffer].dtype, self.index(roles));
        let load = self.push(dtype, Scalar::Load { buffer, index, bounds: Vec::new() });
        if dtype == DType::F32 { load } else { self.push(DType::F32, Scalar::Convert(load)) }
    }

    /// `score * scale` for one key of each [`PERIOD`], and `fill` for the others.
    pub fn scale_and_mask(&mut self, score: ValueId, scale: f64, fill: f64) -> ValueId {
        let constant = |it| Scalar::Const(Literal::new(DType::F32, Number::Float(it)));
        let [scale, fill] = [scale, fill].map(|it| self.push(DType::F32, constant(it)));
        let scaled = self.push(DType::F32, Scalar::Binary(BinaryOp::Multiply, score, scale));
        let index = (self.at(Role::Left) + self.at(Role::Inner)).modulo(PERIOD);
        let is_seen = self.push(DType::U8, Scalar::Within(vec![Bound { index, limit: 1 }]));
        self.push(DType::F32, Scalar::Select(is_seen, scaled, fill))
    }

    /// Stores a sum in a buffer of its own.
    pub fn store(&mut self, value: ValueId) {
        let roles = [Role::Left, Role::Right];
        let (buffer, index) = (self.input(DType::F32, roles), self.index(roles));
        self.kernel.buffers[buffer].written = true;
        self.kernel.stores.push(Store { buffer, index, value });
    }

    fn at(&self, role: Role) -> Index {
        let axis = Self::AXES.iter().position(|&it| it == role).expect("each role has an axis");
        Index::axis(axis, self.kernel.extent(role))
    }

    fn index(&self, [across, along]: [Role; 2]) -> Index {
        self.at(across) * self.kernel.extent(along) + self.at(along)
    }
}
