//! Canonicalisation: brings a kernel into the form that `rexla_ir::kernel` promises to devices.
//!
//! The form depends only on what the kernel does, not on the order of the graph's nodes, so that
//! identical layers give equal kernels.

use std::cmp::Reverse;

use rexla_ir::kernel::{Reindexing, Role, Scalar, Value, renumber_buffers, renumber_values};
use rexla_ir::{DType, Error, Index, Kernel};

use super::unroll::unroll_selector;

/// Returns, for each buffer that remains, its position before.
pub(super) fn normalize(kernel: &mut Kernel) -> Result<Vec<usize>, Error> {
    renumber_values(kernel);
    if kernel.passes().is_empty() {
        // Padding has hidden the reduction, or fusion made rows for one that it then had to store.
        let unused = (kernel.axes_with(Role::Inner) | kernel.axes_with(Role::Depth))
            .without(kernel.stores[0].index.axes());
        for axis in unused.iter().rev() {
            Reindexing::fixing(&kernel.axes, axis, 0).apply_to(kernel);
        }
        kernel.axes.iter_mut().for_each(|axis| axis.role = Role::Outer);
    }
    loop {
        let Some(split) = Reindexing::helpful_split(&kernel.axes, kernel.indices()) else { break };
        split.apply_to(kernel);
    }
    while unroll_selector(kernel) {
        renumber_values(kernel);
    }
    if kernel.axes_with(Role::Depth).is_empty() {
        orient_contraction(kernel);
    } else if is_inference(kernel) {
        keep_scores_wide(kernel);
    }
    memory_order(kernel).apply_to(kernel);
    loop {
        let indices: Vec<&Index> = kernel.indices().collect();
        let Some(merge) = Reindexing::possible_merge(&kernel.axes, &indices) else { break };
        merge.apply_to(kernel);
    }
    renumber_values(kernel);
    let kept = renumber_buffers(kernel);
    kernel.skeleton = kernel.derive_skeleton()?;
    Ok(kept)
}

/// The distance in memory of one step along `axis`. An axis that does not move counts as slowest.
fn distance(index: &Index, axis: usize) -> i64 {
    match index.stride(axis) {
        None | Some(0) => i64::MAX,
        Some(stride) => stride.abs(),
    }
}

/// Swaps a contraction's operands if its result is contiguous along a `Left` axis.
fn orient_contraction(kernel: &mut Kernel) {
    let store = &kernel.stores[0].index;
    let [left, right] = [Role::Left, Role::Right].map(|role| {
        kernel.axes_with(role).iter().map(|axis| distance(store, axis)).min().unwrap_or(i64::MAX)
    });
    if left < right {
        kernel.swap_factors();
    }
}

/// Whether no other kernel computes the same logits, and so must round them alike.
fn is_inference(kernel: &Kernel) -> bool {
    kernel.stores.len() == 1
        && kernel.values.iter().any(|it| matches!(it.scalar, Scalar::Attend { .. }))
}

/// Leaves out the rounding of attention's scores to `bf16` between one op and the next. That to `f16`
/// stays, since a mask may count on its overflow.
fn keep_scores_wide(kernel: &mut Kernel) {
    let mut is_score = vec![false; kernel.values.len()];
    for id in kernel.value_ids() {
        let Value { dtype, scalar } = kernel.value(id);
        is_score[id.index()] = match scalar {
            Scalar::Score { .. } => true,
            Scalar::Attend { .. } => false,
            _ => scalar.operands().iter().any(|operand| is_score[operand.index()]),
        };
        if let (true, DType::F32, &Scalar::Convert(narrow)) = (is_score[id.index()], dtype, scalar)
            && let Value { dtype: DType::BF16, scalar: Scalar::Convert(wide) } =
                *kernel.value(narrow)
        {
            kernel.values[id.index()].scalar = Scalar::Bitcast(wide);
        }
    }
}

/// Sorts the axes by role, and within a role by the access that moves the most data along it: the
/// store, or for what is reduced the largest load. In a product, a load that moves along all summed axes
/// leads, so that the fields of a packed word stay side by side.
fn memory_order(kernel: &Kernel) -> Reindexing {
    let inner = kernel.axes_with(Role::Inner);
    let store = &kernel.stores[0].index;
    let reduced_loads = kernel.values.iter().filter_map(|value| match &value.scalar {
        Scalar::Load { buffer, index, .. } if index.axes().intersects(inner) => {
            Some((kernel.buffers[*buffer].elements, index))
        }
        _ => None,
    });
    let is_product = kernel.dots().next().is_some();
    let spans_sum = |index: &Index| is_product && inner.without(index.axes()).is_empty();
    let largest_load = match reduced_loads.max_by_key(|&(size, index)| (spans_sum(index), size)) {
        Some((_, index)) if !store.axes().intersects(inner) => index,
        _ => store,
    };
    let mut order: Vec<usize> = (0..kernel.axes.len()).collect();
    order.sort_by_key(|&axis| {
        let role = kernel.axes[axis].role;
        let leader = if matches!(role, Role::Left | Role::Right) { store } else { largest_load };
        // Kernels that compute the same scores must add their terms in one order.
        let is_fixed = role == Role::Depth && !is_inference(kernel);
        (role, Reverse(if is_fixed { 0 } else { distance(leader, axis) }))
    });
    Reindexing::permutation(&kernel.axes, &order)
}
