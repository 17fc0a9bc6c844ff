//! The cost model: the bytes that a launch moves and the operations that it does.

use super::{Kernel, Role, Scalar, Skeleton, Value};
use crate::BinaryOp;
use crate::index::AxisSet;

impl Kernel {
    /// The bytes that a launch must read, counting each element once.
    pub fn bytes_read(&self) -> u64 {
        let mut elements = vec![0u64; self.buffers.len()];
        for (value, axes) in self.values.iter().zip(self.dependence()) {
            if let Scalar::Load { buffer, .. } = value.scalar {
                elements[buffer] = elements[buffer].saturating_add(self.points(axes));
            }
        }
        let each = self.buffers.iter().zip(elements);
        each.map(|(buffer, read)| read.min(buffer.elements as u64) * buffer.dtype.bytes() as u64)
            .sum()
    }

    /// The bytes that a launch writes, which for an update are those of the part alone.
    pub fn bytes_written(&self) -> u64 {
        let width = |buffer: usize| self.buffers[buffer].dtype.bytes() as u64;
        self.stores.iter().map(|store| self.points(store.index.axes()) * width(store.buffer)).sum()
    }

    /// Floating-point operations: two for each term of a contraction, and one for any other arithmetic.
    pub fn flops(&self) -> u64 {
        let dependence = self.dependence();
        let floats =
            self.values.iter().zip(&dependence).filter(|(value, _)| value.dtype.is_float());
        floats.fold(0, |sum, (Value { scalar, .. }, &axes)| {
            let each = match scalar {
                Scalar::Unary(..) | Scalar::Binary(..) | Scalar::Reduce(..) => 1,
                _ if scalar.is_reduction() => 2,
                _ => 0,
            };
            let axes = scalar.consumes().map_or(axes, |role| axes | self.axes_with(role));
            sum.saturating_add(self.points(axes).saturating_mul(each))
        })
    }

    fn points(&self, axes: AxisSet) -> u64 {
        axes.iter().fold(1, |count, axis| count.saturating_mul(self.axes[axis].extent as u64))
    }

    /// A rough count of scalar operations, for deciding where to run and how wide.
    pub fn work(&self) -> u64 {
        let cost = |value: &Value| value.scalar.work();
        let domain = match self.skeleton {
            Skeleton::Bundle => 0,
            Skeleton::Gemv => self.gemv_parts().iter().fold(0, |all: u64, part| {
                all.saturating_add(part.points((0..part.axes.len()).collect()))
            }),
            _ => self.points(
                (0..self.axes.len()).filter(|&at| self.axes[at].role != Role::Depth).collect(),
            ),
        };
        let values = self.values.iter().zip(self.dependence());
        values.fold(domain, |sum, (value, axes)| {
            sum.saturating_add(self.points(axes).saturating_mul(cost(value)))
        })
    }
}

impl Scalar {
    /// Its share of [`Kernel::work`] at one point, in additions. The weights are guessed.
    pub fn work(&self) -> u64 {
        match self {
            Self::Const(_) => 0,
            Self::Unary(op, _) if op.is_costly() => 20,
            Self::Binary(op, ..) if op.is_costly() => 80,
            Self::Binary(BinaryOp::Divide, ..) => 8,
            _ => 1,
        }
    }
}
