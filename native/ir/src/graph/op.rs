//! The closed set of tensor operations.
//!
//! Operands are exact: no op broadcasts or converts by itself. Axes count from 0.

use std::sync::Arc;

use smallvec::SmallVec;

use super::GraphId;
use crate::custom::Custom;
use crate::{BinaryOp, CompareOp, DType, Dims, Precision, ReduceOp, Routine, TensorType, UnaryOp};

/// A list of a tensor's axes.
pub type Axes = SmallVec<[usize; 4]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The graph's parameter at this position.
    Parameter(usize),
    /// Little-endian elements in row-major order.
    Const(TensorType, Arc<[u8]>),
    /// Each element's position along `axis`, converted to the type.
    Iota {
        ty: TensorType,
        axis: usize,
    },

    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    /// `condition, on_true, on_false`, where the condition is a `u8`.
    Select,
    /// As [`crate::Literal::new`] converts. A real type takes a complex number's real part.
    Convert(DType),
    /// The same bits as another type of the same width.
    Bitcast(DType),
    /// A complex tensor's bytes as reals, with a last axis for the real and the imaginary part.
    Parts,
    /// The inverse of `Parts`.
    FromParts,

    Reshape(Dims),
    /// Result axis `i` is operand axis `axes[i]`.
    Transpose(Axes),
    /// Operand axis `i` becomes result axis `axes[i]`, and has its extent or 1. The axes rise.
    Broadcast {
        dims: Dims,
        axes: Axes,
    },
    /// `dims[i]` elements along each axis, from `starts[i]`, `strides[i]` apart.
    Slice {
        starts: Dims,
        dims: Dims,
        strides: Dims,
    },
    Reverse(Axes),
    /// `operand, scalar`.
    Pad(Vec<Padding>),
    Concat(usize),
    /// Every position of a sliding window: the result's axes are the positions, then the window.
    Window {
        dims: Dims,
        strides: Dims,
        dilations: Dims,
    },

    /// `operand, start...`, with an integer scalar for each axis, clamped to keep the slice inside.
    DynamicSlice(Dims),
    /// `operand, update, start...`, with starts as for `DynamicSlice`.
    UpdateSlice,
    /// `operand, indices`. The last axis of `indices` holds a clamped position along each of these
    /// rising axes. The result has the other axes of `indices`, then the other axes of `operand`.
    Gather(Axes),
    /// `operand, indices`. The indices hold clamped positions along this axis, and have the operand's
    /// other extents.
    TakeAlongAxis(usize),
    /// `operand, indices, updates`. Each of the `[n, axes]` indices names a position along these axes, where
    /// its update is put or added as by [`Routine::Scatter`]. An update has the operand's other axes, or a
    /// leading part of them. Narrow types add in [`DType::accumulator`].
    IndexedUpdate {
        add: bool,
        axes: Axes,
    },
    /// `operand, source, scalar`.
    WindowScatter(Box<WindowScatter>),

    /// Removes these rising axes. Narrow types accumulate in [`DType::accumulator`].
    Reduce(ReduceOp, Axes),
    Dot(Box<Dot>),
    Conv(Box<Conv>),
    Routine(Routine),
    /// The user's own code. Even a single result is taken with `Result`.
    Custom(Arc<Custom>),

    /// The operands are the initial state. Both graphs take the state; `test` returns a `u8` scalar
    /// and `body` the next state. The results are the final state.
    While {
        test: GraphId,
        body: GraphId,
    },
    /// A `u8` scalar, then the arguments that both graphs take.
    Cond {
        then: GraphId,
        otherwise: GraphId,
    },
    /// Hands the operands to the caller's callback `id`. Calls happen in order, used or not.
    HostCall {
        id: u32,
        results: Vec<TensorType>,
    },
    /// One result of an op that has several.
    Result(usize),
}

/// Elements added before, after and between those of one axis. A negative edge removes elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Padding {
    pub low: i64,
    pub high: i64,
    pub interior: i64,
}

impl Padding {
    /// The extent after padding.
    pub fn apply(self, extent: i64) -> i64 {
        let spread = (extent - 1).saturating_mul(self.interior + 1);
        spread.saturating_add(1 + self.low + self.high)
    }
}

/// The gradient of a max or min pool. It starts from the scalar everywhere, and adds each element of
/// the source where its window of the operand has its extreme. The last of equal extremes wins.
/// Padding never does, even in a tie, and a window that holds nothing else adds nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WindowScatter {
    /// `Min` or `Max`.
    pub extreme: ReduceOp,
    pub dims: Dims,
    pub strides: Dims,
    pub dilations: Dims,
    /// None of it is interior.
    pub padding: Vec<Padding>,
}

/// A batched matmul over any axes. The result has the batch axes, the left's free axes, then the
/// right's. Narrow types accumulate in [`DType::accumulator`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dot {
    /// The contracted axes of the left and the right operand, paired in order.
    pub contract: [Axes; 2],
    pub batch: [Axes; 2],
    pub precision: Precision,
}

impl Dot {
    /// The axes of one side (0 or 1) that are neither batch nor contracted.
    pub fn free_axes(&self, side: usize, rank: usize) -> Axes {
        let taken =
            |axis: &usize| self.contract[side].contains(axis) || self.batch[side].contains(axis);
        (0..rank).filter(|axis| !taken(axis)).collect()
    }
}

/// A cross-correlation of `[batch, channel, space...]` with `[feature, channel, window...]`, giving
/// `[batch, feature, space...]`. Other layouts are transposes, which cost nothing once fused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    pub strides: Dims,
    /// Zeros around the input, for each spatial axis. Interior padding is input dilation.
    pub padding: Vec<Padding>,
    pub kernel_dilations: Dims,
    /// The features form this many runs, each of which sees its own run of the channels.
    pub feature_groups: i64,
    /// The features form this many runs, each of which sees its own run of the batch.
    pub batch_groups: i64,
    pub precision: Precision,
}

impl Op {
    /// The name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Parameter(_) => "parameter",
            Self::Const(..) => "const",
            Self::Iota { .. } => "iota",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Select => "select",
            Self::Convert(_) => "convert",
            Self::Bitcast(_) => "bitcast",
            Self::Parts => "parts",
            Self::FromParts => "from_parts",
            Self::Routine(routine) => routine.name(),
            Self::Custom(_) => "custom_call",
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Broadcast { .. } => "broadcast",
            Self::Slice { .. } => "slice",
            Self::Reverse(_) => "reverse",
            Self::Pad(_) => "pad",
            Self::Concat(_) => "concatenate",
            Self::Window { .. } => "window",
            Self::DynamicSlice(_) => "dynamic_slice",
            Self::UpdateSlice => "update_slice",
            Self::Gather(_) => "gather",
            Self::TakeAlongAxis(_) => "take_along_axis",
            Self::IndexedUpdate { add: true, .. } => "indexed_add",
            Self::IndexedUpdate { add: false, .. } => "indexed_put",
            Self::WindowScatter(it) if it.extreme == ReduceOp::Min => "window_scatter_min",
            Self::WindowScatter(_) => "window_scatter_max",
            Self::Reduce(op, _) => op.name(),
            Self::Dot(_) => "dot",
            Self::Conv(_) => "conv",
            Self::While { .. } => "while",
            Self::Cond { .. } => "cond",
            Self::HostCall { .. } => "host_call",
            Self::Result(_) => "result",
        }
    }

    /// Whether each element of the result comes from the operands' elements in its own place.
    pub fn is_elementwise(&self) -> bool {
        use Op::{Binary, Bitcast, Compare, Convert, Select, Unary};
        matches!(self, Unary(_) | Binary(_) | Compare(_) | Select | Convert(_) | Bitcast(_))
    }

    /// Whether the op yields a list of results, which only `Result` can use.
    pub fn has_several_results(&self) -> bool {
        match self {
            Self::Routine(routine) => routine.has_several_results(),
            Self::Custom(_) => true,
            _ => self.is_control(),
        }
    }

    pub fn is_control(&self) -> bool {
        matches!(self, Self::While { .. } | Self::Cond { .. } | Self::HostCall { .. })
    }

    /// The same op over other graphs.
    pub fn with_graphs(&self, rename: impl Fn(GraphId) -> GraphId) -> Self {
        match *self {
            Self::While { test, body } => Self::While { test: rename(test), body: rename(body) },
            Self::Cond { then, otherwise } => {
                Self::Cond { then: rename(then), otherwise: rename(otherwise) }
            }
            _ => self.clone(),
        }
    }

    /// The graphs that the op runs.
    pub fn graphs(&self) -> SmallVec<[GraphId; 2]> {
        match *self {
            Self::While { test: a, body: b } | Self::Cond { then: a, otherwise: b } => {
                [a, b].into()
            }
            _ => SmallVec::new(),
        }
    }
}
