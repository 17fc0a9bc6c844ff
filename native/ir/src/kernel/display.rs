//! A kernel as text, for `explain`, tests and debugging.

use std::fmt;

use super::{Kernel, Scalar, ValueId};
use crate::Bound;

impl fmt::Display for ValueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

fn conjunction(bounds: &[Bound]) -> String {
    bounds.iter().map(Bound::to_string).collect::<Vec<_>>().join(" and ")
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Const(literal) => write!(f, "{}", literal.number()),
            Self::Index(index) => write!(f, "index {index}"),
            Self::Within(bounds) => write!(f, "{}", conjunction(bounds)),
            Self::Load { buffer, index, bounds } if bounds.is_empty() => {
                write!(f, "b{buffer}[{index}]")
            }
            Self::Load { buffer, index, bounds } => {
                write!(f, "b{buffer}[{index}] if {}", conjunction(bounds))
            }
            Self::Unary(op, a) => write!(f, "{op} {a}"),
            Self::Binary(op, a, b) => write!(f, "{op} {a}, {b}"),
            Self::Compare(op, a, b) => write!(f, "{op} {a}, {b}"),
            Self::Select(a, b, c) => write!(f, "select {a}, {b}, {c}"),
            Self::Convert(a) => write!(f, "convert {a}"),
            Self::Bitcast(a) => write!(f, "bitcast {a}"),
            Self::Reduce(op, a) => write!(f, "{op} {a}"),
            Self::Dot { left, right, .. } => write!(f, "dot {left}, {right}"),
            Self::Score { query, key, .. } => write!(f, "score {query}, {key}"),
            Self::TransposedDot { left, right, .. } => write!(f, "transposed_dot {left}, {right}"),
            Self::Attend { logit, factor: None, value, .. } => write!(f, "attend {logit}, {value}"),
            Self::Attend { logit, factor: Some(factor), value, .. } => {
                write!(f, "attend {logit}, {factor}, {value}")
            }
            Self::Statistic(op, logit) => write!(f, "softmax_{op} {logit}"),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.skeleton)?;
        for (at, axis) in self.axes.iter().enumerate() {
            write!(f, " i{at}:{}({})", axis.role, axis.extent)?;
        }
        for (id, value) in self.value_ids().zip(&self.values) {
            write!(f, "\n  {id}: {} = {}", value.dtype, value.scalar)?;
        }
        for store in &self.stores {
            write!(f, "\n  b{}[{}] = {}", store.buffer, store.index, store.value)?;
        }
        Ok(())
    }
}
