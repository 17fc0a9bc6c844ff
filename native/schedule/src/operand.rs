//! Where an operand lies in memory, if it is no more than a load.
//!
//! Such an operand needs no code of its own: the CPU packs it with a plain copy or reads it in place,
//! and a GPU copies it asynchronously.

use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{Atom, Bound, DType, Index, Kernel};

/// A load, and perhaps a conversion of it.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub load: ValueId,
    /// The type in memory.
    pub dtype: DType,
    pub buffer: usize,
    /// The size of the buffer.
    pub elements: i64,
    pub index: &'a Index,
    /// Where one fails, the operand is zero.
    pub bounds: &'a [Bound],
    /// Whether the index and the bounds depend on the axes alone, which a gather's do not.
    pub is_direct: bool,
}

impl<'a> Operand<'a> {
    /// The load that `value` is, or is converted from.
    pub fn of(kernel: &'a Kernel, value: ValueId) -> Option<Self> {
        let load = match kernel.value(value).scalar {
            Scalar::Convert(source) => source,
            _ => value,
        };
        let scalar @ Scalar::Load { buffer, index, bounds } = &kernel.value(load).scalar else {
            return None;
        };
        let (dtype, elements) = (kernel.value(load).dtype, kernel.buffers[*buffer].elements);
        let is_direct = scalar.is_direct_load();
        Some(Self { load, dtype, buffer: *buffer, elements, index, bounds, is_direct })
    }

    /// [`Operand::of`], if that is direct.
    pub fn direct(kernel: &'a Kernel, value: ValueId) -> Option<Self> {
        Self::of(kernel, value).filter(|it| it.is_direct)
    }

    /// Whether the index and the bounds have a fixed stride along every axis.
    pub fn is_affine(&self) -> bool {
        let all = self.bounds.iter().map(|bound| &bound.index).chain([self.index]);
        all.flat_map(Index::terms).all(|(atom, _)| matches!(atom, Atom::Axis { .. }))
    }
}

/// The 16-bit float that an `f32` value was widened from.
pub fn widened_from(kernel: &Kernel, value: ValueId) -> Option<ValueId> {
    match kernel.value(value).scalar {
        Scalar::Convert(from) if kernel.value(from).dtype.is_narrow_float() => Some(from),
        _ => None,
    }
}

/// The 16-bit type that all of `values` were widened from.
pub fn narrow_type(kernel: &Kernel, values: &[ValueId]) -> Option<DType> {
    let of = |&value: &ValueId| Some(kernel.value(widened_from(kernel, value)?).dtype);
    of(&values[0]).filter(|&first| values.iter().all(|value| of(value) == Some(first)))
}
