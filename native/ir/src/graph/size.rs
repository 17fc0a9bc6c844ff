//! What a program costs to hold and to compile, in the measures that are limited.
//!
//! A short text can stand for much more: a graph may be used many times, a reduction copies its
//! function, and one name stands for a tensor of any rank. So sizes are counted as nodes are added.

use super::{Node, Op};
use crate::TensorType;
use crate::error::{Result, ensure};
use crate::limits::{MAX_CONSTANT_BYTES, MAX_ENTRIES, MAX_NODES};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Size {
    nodes: usize,
    entries: usize,
    constant_bytes: u64,
}

impl Size {
    /// Of a list of operands or results.
    pub fn of_tensors<'a>(types: impl IntoIterator<Item = &'a TensorType>) -> Self {
        Self { entries: types.into_iter().map(|ty| 1 + ty.rank()).sum(), ..Self::default() }
    }

    /// Of a graph's list of outputs, which counts as a node so that no graph is free.
    pub fn of_outputs<'a>(types: impl IntoIterator<Item = &'a TensorType>) -> Self {
        Self { nodes: 1, ..Self::of_tensors(types) }
    }

    pub fn of_node<'a>(node: &'a Node, operands: impl Iterator<Item = &'a TensorType>) -> Self {
        let (results, constant_bytes) = match &node.op {
            Op::HostCall { results, .. } => (&results[..], 0),
            Op::Custom(custom) => (&custom.results[..], custom.code.len() as u64),
            Op::Const(ty, bytes) => (std::slice::from_ref(ty), bytes.len() as u64),
            _ => (std::slice::from_ref(&node.ty), 0),
        };
        Self { nodes: 1, constant_bytes, ..Self::of_tensors(operands.chain(results)) }
    }

    /// Adds `more`, unless the sum is past a limit.
    pub fn grow(&mut self, more: Self) -> Result<()> {
        let sum = Self {
            nodes: self.nodes + more.nodes,
            entries: self.entries.saturating_add(more.entries),
            constant_bytes: self.constant_bytes + more.constant_bytes,
        };
        ensure!(sum.nodes <= MAX_NODES, "the program is past the limit of {MAX_NODES} nodes");
        ensure!(
            sum.entries <= MAX_ENTRIES,
            "the program is past the limit of {MAX_ENTRIES} operands, results and axes"
        );
        ensure!(
            sum.constant_bytes <= MAX_CONSTANT_BYTES,
            "the program is past the limit of {MAX_CONSTANT_BYTES} bytes of constants"
        );
        *self = sum;
        Ok(())
    }
}
