//! A kernel: a domain of axes, a skeleton, and a scalar body in SSA form.
//!
//! The body says what happens at one point of the domain. A device chooses threads, vectors and
//! tiles. It may rely on the following, which [`Kernel::verify`] checks where it can:
//!
//! - Every axis has at least two elements. A role may have no axis, and then counts as one element.
//! - Axes are sorted by role, and within a role the one that moves fastest in memory is last.
//!   Axes that all indices treat as one have been merged, so a plain elementwise op has one axis.
//! - All types are among [`DType::NATIVE`].
//! - `f16` and `bf16` are only loaded, stored, selected, bit-cast, and converted from or to `f32`.
//! - `UnaryOp::Sign` does not appear, nor do `Abs` of an unsigned type or a `Convert` that changes
//!   nothing.
//! - Loads whose bounds hold are inside their buffer, as are all stores. No element is stored twice.
//! - A buffer is either read or written, and a written buffer overlaps no other. A kernel may write
//!   only part of a buffer, and then leaves the rest as it is.
//! - Every value is used, and no two values are the same.

mod cost;
mod display;
mod gemv;
mod reindex;
mod renumber;
mod verify;
mod verify_scores;

use smallvec::SmallVec;

pub use self::reindex::Reindexing;
pub use self::renumber::{rename, rename_in_store, renumber_buffers, renumber_values};
use crate::index::AxisSet;
use crate::ops::named_enum;
use crate::{
    Atom, BinaryOp, Bound, CompareOp, DType, Index, Literal, Precision, ReduceOp, UnaryOp,
};

/// The most features of a query, a key or a value in an `Attention` kernel.
pub const MAX_HEAD: i64 = 256;

/// The most rows of a `Gemv` kernel.
pub const MAX_GEMV_ROWS: i64 = 8;

/// A position in [`Kernel::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub u32);

impl ValueId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

named_enum! {
    /// The loop structure that a body needs.
    Skeleton {
        /// Only `Outer` axes, and no `Reduce` or `Dot` value.
        Map = "map",
        /// `Outer` and `Inner` axes. No `Reduce` value depends on another, and no store depends on
        /// an `Inner` axis: one pass over the row, then an epilogue for each row.
        Reduce = "reduce",
        /// `Outer` and `Inner` axes, and `Reduce` values that later passes over the row use: other
        /// reductions, or stores that depend on the `Inner` axes.
        Rows = "rows",
        /// `Outer` (batch), `Left`, `Right` and `Inner` axes and exactly one `Dot` value. No store
        /// depends on an `Inner` axis. Stores move fastest along a `Right` axis rather than a `Left`.
        Contract = "contract",
        /// Products of the same few rows with several matrices, in `f32`: `Left` axes of up to
        /// [`MAX_GEMV_ROWS`] points, `Right` and `Inner` axes, and `Dot` values with one left operand.
        /// That operand alone may need `Reduce` values, as a norm's result does. The stores fall into
        /// *parts*, each with `Right` axes of its own, and happen once for each row and each point of
        /// those. Only for a target that asks for it.
        Gemv = "gemv",
        /// `Outer` (batch), `Left` (queries), `Right` (the values' features), `Inner` (keys) and
        /// `Depth` axes, one `Score` and one `Attend` value. The `Right` axes and the `Depth` axes each
        /// span 2 to [`MAX_HEAD`] points. No store depends on an `Inner` or a `Depth` axis. A store that
        /// needs only `Statistic` values has no `Right` axis. Only for a target that asks for it.
        Attention = "attention",
        /// Back-to-back GEMMs, as in the gradient of attention: one or two `Score` values, elementwise
        /// work on them, and up to three `Dot` or `TransposedDot` values whose left operands are the
        /// results of that work. The axes are those of `Attention`. Each store needs one of those sums,
        /// or else none and is done for each `Left` and `Inner` position. Only for a target that asks
        /// for it.
        GemmChain = "gemm_chain",
        /// Independent maps of one axis each. Every store depends on exactly one axis, as does all
        /// that it needs, and happens once for each point of that axis. Only for a target that asks
        /// for it.
        Bundle = "bundle",
    }
}

impl Skeleton {
    /// Whether it has `Depth` axes, and `Score` values that consume them.
    pub fn has_scores(self) -> bool {
        matches!(self, Self::Attention | Self::GemmChain)
    }
}

named_enum! {
    /// What an axis is to its kernel's skeleton.
    Role {
        /// Independent points, rows or batch entries.
        Outer = "outer",
        /// A GEMM's rows (M): the right operand does not depend on it.
        Left = "left",
        /// A GEMM's columns (N): the left operand does not depend on it.
        Right = "right",
        /// Reduced or contracted (K).
        Inner = "inner",
        /// Contracted by a `Score`.
        Depth = "depth",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub extent: i64,
    pub role: Role,
}

/// One of a launch's arguments: a flat array, aligned to 256 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    pub dtype: DType,
    pub elements: i64,
    pub written: bool,
}

/// How a value is computed. Operands come earlier in the body.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Const(Literal),
    /// The index itself, as an `s64`, or as an `s32` where it fits.
    Index(Index),
    /// A `u8` that is 1 where all the bounds hold.
    Within(Vec<Bound>),
    /// The element at `index`. Where one of `bounds` fails: zero bits, and memory is not touched.
    Load {
        buffer: usize,
        index: Index,
        bounds: Vec<Bound>,
    },
    Unary(UnaryOp, ValueId),
    Binary(BinaryOp, ValueId, ValueId),
    Compare(CompareOp, ValueId, ValueId),
    /// The second operand where the first, a `u8`, is not 0, and else the third.
    Select(ValueId, ValueId, ValueId),
    /// To the value's type, as [`Literal::new`] converts.
    Convert(ValueId),
    /// The same bits as another type of the same width.
    Bitcast(ValueId),
    /// The reduction over all `Inner` axes, in the operand's type, which has 32 or 64 bits.
    Reduce(ReduceOp, ValueId),
    /// The sum over all `Inner` axes of `left * right`, in their type, which has 32 or 64 bits.
    /// Here alone a multiply may be fused with the add.
    Dot {
        left: ValueId,
        right: ValueId,
        precision: Precision,
    },
    /// The sum over all `Left` axes of `left * right`, in `f32`. The right operand depends only on
    /// `Outer`, `Left` and `Right` axes.
    TransposedDot {
        left: ValueId,
        right: ValueId,
        precision: Precision,
    },
    /// The sum over all `Depth` axes of `query * key`, in `f32`. The query depends only on `Outer`,
    /// `Left` and `Depth` axes, and the key only on `Outer`, `Inner` and `Depth` axes.
    Score {
        query: ValueId,
        key: ValueId,
        precision: Precision,
    },
    /// The sum over all `Inner` axes of `softmax(logit) * factor * value`, in `f32`. The logit and the
    /// factor, which is dropout's, depend only on `Outer`, `Left` and `Inner` axes, and the value only on
    /// `Outer`, `Inner` and `Right` axes. The factor needs no score. A logit of minus infinity has no
    /// weight, and a row that holds nothing else gives NaN. The exponential may be a fast one, and the
    /// weights may be rounded to the type that the value was converted from.
    Attend {
        logit: ValueId,
        factor: Option<ValueId>,
        value: ValueId,
        precision: Precision,
    },
    /// What a gradient needs of the softmax of the logit that `Attend` takes: with `Max` a row's
    /// greatest logit, and with `Sum` the sum of `exp(logit - greatest)`. In a row whose softmax is NaN,
    /// the sum is NaN and the greatest is unspecified.
    Statistic(ReduceOp, ValueId),
}

impl Scalar {
    /// The indices that this value evaluates, those of its bounds included.
    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        let (index, bounds): (Option<&Index>, &[Bound]) = match self {
            Self::Index(index) => (Some(index), &[]),
            Self::Within(bounds) => (None, bounds),
            Self::Load { index, bounds, .. } => (Some(index), bounds),
            _ => (None, &[]),
        };
        index.into_iter().chain(bounds.iter().map(|bound| &bound.index))
    }

    /// As [`Scalar::indices`], for changing them.
    pub fn indices_mut(&mut self) -> impl Iterator<Item = &mut Index> {
        let (index, bounds): (Option<&mut Index>, &mut [Bound]) = match self {
            Self::Index(index) => (Some(index), &mut []),
            Self::Within(bounds) => (None, bounds),
            Self::Load { index, bounds, .. } => (Some(index), bounds),
            _ => (None, &mut []),
        };
        index.into_iter().chain(bounds.iter_mut().map(|bound| &mut bound.index))
    }

    /// Whether it is a load whose index and bounds need no other value.
    pub fn is_direct_load(&self) -> bool {
        matches!(self, Self::Load { .. }) && self.operands().is_empty()
    }

    /// The values that this one uses, those inside its indices included.
    pub fn operands(&self) -> SmallVec<[ValueId; 4]> {
        match *self {
            Self::Unary(_, a)
            | Self::Convert(a)
            | Self::Bitcast(a)
            | Self::Reduce(_, a)
            | Self::Statistic(_, a) => SmallVec::from_slice(&[a]),
            Self::Binary(_, a, b)
            | Self::Compare(_, a, b)
            | Self::Dot { left: a, right: b, .. }
            | Self::TransposedDot { left: a, right: b, .. }
            | Self::Score { query: a, key: b, .. } => SmallVec::from_slice(&[a, b]),
            Self::Attend { logit, factor, value, .. } => {
                [logit, value].into_iter().chain(factor).collect()
            }
            Self::Select(a, b, c) => SmallVec::from_slice(&[a, b, c]),
            _ => self.indices().flat_map(values_in).collect(),
        }
    }

    /// The role of the axes that this value consumes.
    pub fn consumes(&self) -> Option<Role> {
        match self {
            Self::Reduce(..) | Self::Dot { .. } | Self::Attend { .. } | Self::Statistic(..) => {
                Some(Role::Inner)
            }
            Self::TransposedDot { .. } => Some(Role::Left),
            Self::Score { .. } => Some(Role::Depth),
            _ => None,
        }
    }

    pub fn is_reduction(&self) -> bool {
        self.consumes().is_some()
    }
}

/// The body's values that an index uses.
pub fn values_in(index: &Index) -> SmallVec<[ValueId; 4]> {
    let mut values = SmallVec::new();
    index.visit(&mut |atom| {
        if let Atom::Value { value, .. } = atom {
            values.push(*value);
        }
    });
    values
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub dtype: DType,
    pub scalar: Scalar,
}

/// Writes `value` to an element. It happens once for each point of the axes that are not `Inner`,
/// or once for each point of the whole domain if `index` depends on an `Inner` axis. In a kernel with
/// scores, it happens once for each point of the axes that `index` depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub buffer: usize,
    pub index: Index,
    pub value: ValueId,
}

impl Store {
    /// The stored value, and those inside the index.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> + use<> {
        values_in(&self.index).into_iter().chain([self.value])
    }
}

/// See the module's text. A kernel holds no address, so identical layers share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub skeleton: Skeleton,
    pub axes: Vec<Axis>,
    pub buffers: Vec<Buffer>,
    pub values: Vec<Value>,
    pub stores: Vec<Store>,
}

impl Kernel {
    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    /// Appends a value to the body.
    pub fn push(&mut self, dtype: DType, scalar: Scalar) -> ValueId {
        self.values.push(Value { dtype, scalar });
        ValueId(self.values.len() as u32 - 1)
    }

    pub fn value_ids(&self) -> impl DoubleEndedIterator<Item = ValueId> + use<> {
        (0..self.values.len() as u32).map(ValueId)
    }

    /// The values that are needed whether or not another uses them: those that the stores use.
    pub fn roots(&self) -> impl Iterator<Item = ValueId> {
        self.stores.iter().flat_map(Store::operands)
    }

    pub fn axes_with(&self, role: Role) -> AxisSet {
        (0..self.axes.len()).filter(|&axis| self.axes[axis].role == role).collect()
    }

    /// The number of points that the axes of one role span.
    pub fn extent(&self, role: Role) -> i64 {
        self.axes.iter().filter(|axis| axis.role == role).map(|axis| axis.extent).product()
    }

    /// For each value, the axes along which it can change. A device hoists with this.
    pub fn dependence(&self) -> Vec<AxisSet> {
        let mut sets: Vec<AxisSet> = Vec::with_capacity(self.values.len());
        for Value { scalar, .. } in &self.values {
            let direct = scalar.indices().map(Index::axes);
            let inherited = scalar.operands().into_iter().map(|operand| sets[operand.index()]);
            let all = direct.chain(inherited).fold(AxisSet::EMPTY, |all, set| all | set);
            sets.push(scalar.consumes().map_or(all, |role| all.without(self.axes_with(role))));
        }
        sets
    }

    /// The change of `index` for one step along `axis`, if that is the same everywhere.
    /// `dependence` is the result of [`Kernel::dependence`].
    pub fn stride(index: &Index, axis: usize, dependence: &[AxisSet]) -> Option<i64> {
        let varies = values_in(index).iter().any(|value| dependence[value.index()].contains(axis));
        if varies { None } else { index.stride(axis) }
    }

    /// The values needed for `roots`, in body order. A reduction that is needed is
    /// listed, but its operands are not followed: they belong to an earlier pass.
    pub fn slice(&self, roots: impl IntoIterator<Item = ValueId>) -> Vec<ValueId> {
        self.slice_until(roots, |_| false)
    }

    /// The reductions in the [`Kernel::slice`] of `roots`.
    pub fn reductions(&self, roots: impl IntoIterator<Item = ValueId>) -> Vec<ValueId> {
        let mut needed = self.slice(roots);
        needed.retain(|&id| self.value(id).scalar.is_reduction());
        needed
    }

    /// [`Kernel::slice`], which does not follow the operands of a known value either.
    pub fn slice_until(
        &self,
        roots: impl IntoIterator<Item = ValueId>,
        is_known: impl Fn(ValueId) -> bool,
    ) -> Vec<ValueId> {
        let mut needed = vec![false; self.values.len()];
        roots.into_iter().for_each(|root| needed[root.index()] = true);
        for id in self.value_ids().rev() {
            let scalar = &self.value(id).scalar;
            if needed[id.index()] && !scalar.is_reduction() && !is_known(id) {
                scalar.operands().iter().for_each(|operand| needed[operand.index()] = true);
            }
        }
        self.value_ids().filter(|id| needed[id.index()]).collect()
    }

    /// The reductions, grouped so that each group needs only earlier groups. One
    /// pass over the `Inner` axes computes a whole group.
    pub fn passes(&self) -> Vec<Vec<ValueId>> {
        let mut passes: Vec<Vec<ValueId>> = Vec::new();
        let mut depths: Vec<usize> = Vec::with_capacity(self.values.len());
        for id in self.value_ids() {
            let scalar = &self.value(id).scalar;
            let depth = scalar.operands().iter().map(|a| depths[a.index()]).max().unwrap_or(0);
            if scalar.is_reduction() {
                passes.resize(passes.len().max(depth + 1), Vec::new());
                passes[depth].push(id);
            }
            depths.push(depth + usize::from(scalar.is_reduction()));
        }
        passes
    }

    /// Every index that the kernel evaluates.
    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        let in_values = self.values.iter().flat_map(|value| value.scalar.indices());
        in_values.chain(self.stores.iter().map(|store| &store.index))
    }

    /// The position that each load reads.
    pub fn load_indices(&self) -> impl Iterator<Item = &Index> {
        self.values.iter().filter_map(|value| match &value.scalar {
            Scalar::Load { index, .. } => Some(index),
            _ => None,
        })
    }
}
