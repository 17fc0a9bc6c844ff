//! Which part of a kernel's body a tile program is to hold.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Store, ValueId};
use rexla_ir::{DType, Index, Kernel};

use super::Span;

/// What a program is to do for each tile.
#[derive(Default)]
pub(crate) struct Request<'a> {
    /// Values that the caller supplies, which may depend on any of the given axes. Every reduction
    /// that is needed is among them.
    pub given: Vec<(ValueId, Span, AxisSet)>,
    /// Values that the caller reads afterwards, over the whole tile.
    pub results: Vec<ValueId>,
    /// Positions in `results` of which the caller only needs the sum of each row, with their types. See
    /// [`super::Code::is_summed`].
    pub sums: Vec<(usize, DType)>,
    pub stores: Vec<&'a Store>,
    /// Buffers, each with an index of no values, that are worth prefetching during the arithmetic.
    pub prefetches: Vec<(usize, Index)>,
}

impl Request<'_> {
    /// The values that the results and stores need, in body order. The operands of reductions and
    /// of values that are `known` are not followed.
    pub fn needs(&self, kernel: &Kernel, known: impl Fn(ValueId) -> bool) -> Vec<ValueId> {
        let stored = self.stores.iter().flat_map(|store| store.operands());
        kernel.slice_until(self.results.iter().copied().chain(stored), known)
    }
}
