//! A graph of the partitioned module as it is written, and the arithmetic on a device's position.

use rexla_ir::graph::Builder;
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, NodeId, Number, Op, TensorType, UnaryOp};

use crate::{Call, Mesh, Result};

pub(crate) struct Scope<'a> {
    pub builder: &'a mut Builder,
    pub calls: &'a mut Vec<Call>,
    pub mesh: &'a Mesh,
    /// The device's number in the mesh, an `s64` scalar.
    pub position: NodeId,
}

impl Scope<'_> {
    pub fn ty(&self, id: NodeId) -> TensorType {
        self.builder.ty(id).clone()
    }

    pub fn index(&mut self, value: i64) -> Result<NodeId> {
        self.builder.splat(Literal::int(DType::S64, value), &[])
    }

    /// Where this device's shard starts, on an axis that `axes` cut into shards of `extent`.
    pub fn offset(&mut self, axes: &[usize], extent: i64) -> Result<NodeId> {
        let counts: Vec<_> = axes.iter().map(|&axis| self.mesh.count(&[axis])).collect();
        let coordinate = |(&axis, &count): (&usize, &i64)| {
            let stride = self.mesh.stride(axis);
            let steps = self.builder.binary_int(BinaryOp::Divide, self.position, stride)?;
            self.builder.binary_int(BinaryOp::Remainder, steps, count)
        };
        let at = axes.iter().zip(&counts).map(coordinate).collect::<Result<Vec<_>>>()?;
        let index = self.builder.row_major(&at, &counts)?;
        self.builder.binary_int(BinaryOp::Multiply, index, extent)
    }

    /// The scalar whose addition changes no value. For floats that is -0.
    pub fn neutral(&mut self, like: NodeId) -> Result<NodeId> {
        let zero = self.builder.scalar_like(like, Number::Int(0))?;
        if self.ty(like).dtype.is_int() {
            Ok(zero)
        } else {
            self.builder.unary(UnaryOp::Negate, zero)
        }
    }

    /// `value` where `condition` holds, and elsewhere what adds nothing.
    pub fn masked(&mut self, condition: NodeId, value: NodeId) -> Result<NodeId> {
        let neutral = self.neutral(value)?;
        self.builder.select(condition, value, neutral)
    }

    /// `value` on the first device along `axes`, as its term of a sum.
    pub fn on_first(&mut self, axes: &[usize], value: NodeId) -> Result<NodeId> {
        let index = self.offset(axes, 1)?;
        let is_first = self.builder.compare_int(CompareOp::Equal, index, 0)?;
        self.masked(is_first, value)
    }

    /// This device's shard of `value`.
    pub fn slice(&mut self, value: NodeId, along: usize, axes: &[usize]) -> Result<NodeId> {
        let mut dims = self.ty(value).dims;
        dims[along] /= self.mesh.count(axes);
        let mut args = vec![self.index(0)?; 1 + dims.len()];
        (args[0], args[1 + along]) = (value, self.offset(axes, dims[along])?);
        self.builder.add(Op::DynamicSlice(dims), &args)
    }

    /// Adds a host call, and gives the call itself.
    pub fn call(
        &mut self,
        call: Call,
        args: &[NodeId],
        results: Vec<TensorType>,
    ) -> Result<NodeId> {
        let id = self.calls.len() as u32;
        self.calls.push(call);
        self.builder.add(Op::HostCall { id, results }, args)
    }
}
