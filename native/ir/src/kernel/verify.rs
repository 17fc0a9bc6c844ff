//! Checks the promises that a kernel makes to devices.

use super::{Kernel, Role, Scalar, Skeleton, Value, ValueId};
use crate::error::{Result, ensure};
use crate::index::AxisSet;
use crate::{Atom, DType, Index, UnaryOp};

impl Kernel {
    /// Fails, naming the value, if the kernel is ill-typed or does not have its skeleton's form.
    pub fn verify(&self) -> Result<()> {
        ensure!(self.axes.iter().all(|axis| axis.extent > 1), "an axis has under two elements");
        ensure!(self.axes.is_sorted_by_key(|axis| axis.role), "the axes are not sorted by role");
        self.indices().try_for_each(|index| self.verify_atoms(index))?;
        for (id, value) in self.value_ids().zip(&self.values) {
            ensure!(value.scalar.operands().iter().all(|&a| a < id), "{id} uses a later value");
            ensure!(value.dtype.is_native(), "{id} has the type {}", value.dtype);
            ensure!(self.is_well_typed(value), "{id} is ill-typed: {}", value.scalar);
        }
        for store in &self.stores {
            let (least, greatest) = store.index.range();
            let fits = self.buffers.get(store.buffer).is_some_and(|buffer| {
                let dtype = self.values.get(store.value.index()).map(|value| value.dtype);
                buffer.written && dtype == Some(buffer.dtype) && greatest < buffer.elements
            });
            ensure!(fits && least >= 0, "the store of {} does not fit its buffer", store.value);
            let mut idle = (0..self.axes.len()).filter(|&axis| !store.index.axes().contains(axis));
            let is_once = matches!(self.skeleton, Skeleton::Bundle | Skeleton::Gemv)
                || self.skeleton.has_scores()
                || idle.all(|axis| self.axes[axis].role >= Role::Inner);
            ensure!(is_once, "{} is stored to one element many times", store.value);
        }
        ensure!(self.skeleton == self.derive_skeleton()?, "the body is not a {}", self.skeleton);
        Ok(())
    }

    /// The skeleton that the axes and the body call for.
    pub fn derive_skeleton(&self) -> Result<Skeleton> {
        let [left, right, inner] =
            [Role::Left, Role::Right, Role::Inner].map(|role| self.axes_with(role));
        let dependence = self.dependence();
        let passes = self.passes();
        let stores_rows = self.stores.iter().any(|store| store.index.axes().intersects(inner));
        for store in self.stores.iter().filter(|store| !store.index.axes().intersects(inner)) {
            let varies = dependence[store.value.index()].intersects(inner);
            ensure!(!varies, "{} varies along a reduced axis but is stored once", store.value);
        }
        if !self.axes_with(Role::Depth).is_empty() {
            return self.skeleton_with_scores(&dependence);
        }
        let is_attention = |Value { scalar, .. }: &Value| {
            scalar.is_reduction() && !matches!(scalar, Scalar::Reduce(..) | Scalar::Dot { .. })
        };
        ensure!(!self.values.iter().any(is_attention), "attention without depth axes");
        if let Some((_, [a, b])) = self.dots().next() {
            if passes.concat().len() > 1 {
                return self.gemv_skeleton(&dependence);
            }
            ensure!(!stores_rows, "a product's store depends on a contracted axis");
            ensure!(!dependence[a.index()].intersects(right), "{a} depends on a right axis");
            ensure!(!dependence[b.index()].intersects(left), "{b} depends on a left axis");
            return Ok(Skeleton::Contract);
        }
        ensure!((left | right).is_empty(), "left or right axes without a product");
        ensure!(passes.is_empty() == inner.is_empty(), "inner axes and reductions go together");
        Ok(match passes.len() {
            0 if self.is_bundle(&dependence) => Skeleton::Bundle,
            0 => Skeleton::Map,
            1 if !stores_rows => Skeleton::Reduce,
            _ => Skeleton::Rows,
        })
    }

    fn is_bundle(&self, dependence: &[AxisSet]) -> bool {
        let mut written = AxisSet::EMPTY;
        let is_flat = self.stores.iter().all(|store| {
            let own = store.index.axes();
            written = written | own;
            own.iter().count() == 1
                && store.operands().all(|id| dependence[id.index()].without(own).is_empty())
        });
        is_flat && self.axes.len() > 1 && written.iter().count() == self.axes.len()
    }

    fn verify_atoms(&self, index: &Index) -> Result<()> {
        let mut known = true;
        index.visit(&mut |atom| match atom {
            Atom::Axis { axis, extent } => {
                known &= self.axes.get(*axis).is_some_and(|axis| axis.extent == *extent);
            }
            Atom::Value { value, .. } => {
                known &= self.values.get(value.index()).is_some_and(|v| v.dtype == DType::S64);
            }
            Atom::Div(inner, _) | Atom::Mod(inner, _) => known &= inner.range().0 >= 0,
        });
        ensure!(known, "the index {index} does not belong to this kernel");
        Ok(())
    }

    fn is_well_typed(&self, value: &Value) -> bool {
        let dtype = value.dtype;
        let of = |id: ValueId| self.value(id).dtype;
        let computes = !dtype.is_narrow_float();
        match value.scalar {
            Scalar::Const(literal) => literal.dtype == dtype,
            Scalar::Index(ref index) => {
                dtype == DType::S64 || (dtype == DType::S32 && index.fits_i32())
            }
            Scalar::Within(_) => dtype == DType::U8,
            Scalar::Load { buffer, .. } => {
                self.buffers.get(buffer).is_some_and(|b| b.dtype == dtype && !b.written)
            }
            Scalar::Unary(op, a) => {
                of(a) == dtype && computes && op.accepts(dtype) && op != UnaryOp::Sign
            }
            Scalar::Binary(op, a, b) => {
                of(a) == dtype && of(b) == dtype && computes && op.accepts(dtype)
            }
            Scalar::Compare(_, a, b) => {
                dtype == DType::U8 && of(a) == of(b) && !of(a).is_narrow_float()
            }
            Scalar::Select(a, b, c) => of(a) == DType::U8 && of(b) == dtype && of(c) == dtype,
            Scalar::Convert(a) => {
                let through_f32 = of(a) == DType::F32 || dtype == DType::F32;
                of(a) != dtype && (through_f32 || (computes && !of(a).is_narrow_float()))
            }
            Scalar::Bitcast(a) => of(a).bytes() == dtype.bytes(),
            Scalar::Reduce(_, a) => of(a) == dtype && dtype.accumulator() == dtype,
            Scalar::Dot { left, right, .. } => {
                of(left) == dtype && of(right) == dtype && dtype.accumulator() == dtype
            }
            Scalar::Score { .. }
            | Scalar::Attend { .. }
            | Scalar::TransposedDot { .. }
            | Scalar::Statistic(..) => {
                dtype == DType::F32 && value.scalar.operands().iter().all(|&a| of(a) == dtype)
            }
        }
    }
}
