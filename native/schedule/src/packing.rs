//! Packing: an operand is first written out as a dense matrix, in the layout that a GEMM reads best.

use rexla_ir::kernel::{Role, ValueId};

use crate::edit::{add_buffer, coalesce, load, over, storing, tidy};
use crate::{Gemm, Span, Staged};

impl Gemm<'_> {
    /// Whether an operand varies along both its side and the depth, so that nothing else uses it.
    pub fn can_pack(&self, side: usize) -> bool {
        [Self::SIDES[side], Role::Inner].iter().all(|&role| self.varies(side, role))
    }

    /// Packs `value`, an operand that [can be](Gemm::can_pack) or what that is converted from. Lines
    /// run `along` one of its spans, and start at multiples of `alignment` elements.
    pub fn pack(&self, value: ValueId, [across, along]: [&Span; 2], alignment: i64) -> Staged {
        let (mut kernel, batch) = (self.kernel.clone(), Span::of(self.kernel, Role::Outer));
        let pitch = (along.extent() + alignment - 1) / alignment * alignment;
        let line = batch.position() * across.extent() + across.position();
        let (index, elements) =
            (line * pitch + along.position(), batch.extent() * across.extent() * pitch);
        let buffer = add_buffer(&mut kernel, self.kernel.value(value).dtype, elements);

        let axes = [&batch.axes[..], &across.axes, &along.axes].concat();
        let map = over(storing(&kernel, buffer, &index, value), &axes, &[]);
        kernel.values[value.index()].scalar = load(buffer, index);
        Staged { before: vec![map], kernel: tidy(kernel) }
    }

    /// [`Gemm::pack`] with no padding and lines along K. Axes that only the operand kept apart are joined.
    pub fn with_dense(&self, side: usize, value: ValueId) -> Staged {
        let spans = [Self::SIDES[side], Role::Inner].map(|role| Span::of(self.kernel, role));
        let Staged { before, kernel } = self.pack(value, spans.each_ref(), 1);
        Staged { before: before.into_iter().map(coalesce).collect(), kernel: coalesce(kernel) }
    }
}
