//! The steps that rewrites have in common.

use rexla_ir::kernel::{Buffer, Reindexing, Role, Scalar, Store, ValueId, renumber_values};
use rexla_ir::{DType, Index, Kernel};

/// Restores what a kernel promises to devices: its axes are sorted by role and have two elements or
/// more, no value is dead or repeated, and the skeleton fits.
pub(crate) fn tidy(mut kernel: Kernel) -> Kernel {
    let is_kept = |&axis: &usize| kernel.axes[axis].extent > 1;
    let mut order: Vec<usize> = (0..kernel.axes.len()).filter(is_kept).collect();
    order.sort_by_key(|&axis| kernel.axes[axis].role);
    renumber_values(&mut kernel);
    Reindexing::permutation(&kernel.axes, &order).apply_to(&mut kernel);
    for value in &mut kernel.values {
        if let Scalar::Load { bounds, .. } = &mut value.scalar {
            bounds.retain(|bound| bound.decided() != Some(true));
        }
    }
    renumber_values(&mut kernel);
    kernel.skeleton = kernel.derive_skeleton().expect("a rewrite keeps a kernel well-formed");
    kernel
}

/// A kernel over `outer` and `inner` of the axes, in those orders, which reduces along the latter.
/// Its stores may depend on no other axis.
pub(crate) fn over(mut kernel: Kernel, outer: &[usize], inner: &[usize]) -> Kernel {
    Reindexing::permutation(&kernel.axes, &[outer, inner].concat()).apply_to(&mut kernel);
    for (at, axis) in kernel.axes.iter_mut().enumerate() {
        axis.role = if at < outer.len() { Role::Outer } else { Role::Inner };
    }
    tidy(kernel)
}

/// Joins the neighbouring axes that all indices treat as one.
pub(crate) fn coalesce(mut kernel: Kernel) -> Kernel {
    loop {
        let indices: Vec<&Index> = kernel.indices().collect();
        let Some(merge) = Reindexing::possible_merge(&kernel.axes, &indices) else { return kernel };
        merge.apply_to(&mut kernel);
    }
}

/// Gives the kernel a buffer of scratch memory to read, and returns its position.
pub(crate) fn add_buffer(kernel: &mut Kernel, dtype: DType, elements: i64) -> usize {
    kernel.buffers.push(Buffer { dtype, elements, written: false });
    kernel.buffers.len() - 1
}

/// The kernel with this as its only store.
pub(crate) fn storing(kernel: &Kernel, buffer: usize, index: &Index, value: ValueId) -> Kernel {
    let mut kernel =
        Kernel { stores: vec![Store { buffer, index: index.clone(), value }], ..kernel.clone() };
    kernel.buffers[buffer].written = true;
    kernel
}

pub(crate) fn load(buffer: usize, index: Index) -> Scalar {
    Scalar::Load { buffer, index, bounds: Vec::new() }
}

/// Has every user of `old` take `new`, which may come later in the body until the kernel is tidied.
pub(crate) fn forward(kernel: &mut Kernel, old: ValueId, new: ValueId) {
    // A cast to the same type is dropped when the values are renumbered.
    kernel.values[old.index()].scalar = Scalar::Bitcast(new);
}
