//! Unrolls a short axis that only chooses between a concatenation's parts.
//!
//! Each point then stores all the parts, so the selects go, and what the parts share is computed
//! once: the two halves of a random number generator, or of a complex number.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Reindexing, Scalar, Value, ValueId, rename, rename_in_store};
use rexla_ir::{Bound, Kernel, Literal};

/// The most stores of an unrolled kernel, and the most values that its copies may add up to. Guessed.
const MAX_STORES: i64 = 4;
const MAX_VALUES: i64 = 512;

/// Unrolls one such axis of a map, if it has one.
pub(super) fn unroll_selector(kernel: &mut Kernel) -> bool {
    selector(kernel).map(|axis| unroll(kernel, axis)).is_some()
}

/// Removes an axis that is not reduced. The copies of a shared value are left to be merged.
pub(super) fn unroll(kernel: &mut Kernel, axis: usize) {
    let mut unrolled = Kernel { values: Vec::new(), stores: Vec::new(), ..kernel.clone() };
    for position in 0..kernel.axes[axis].extent {
        let mut copy = kernel.clone();
        Reindexing::fixing(&kernel.axes, axis, position).apply_to(&mut copy);
        let first = unrolled.values.len() as u32;
        let moved = |id: ValueId| ValueId(first + id.0);
        for value in &mut copy.values {
            decide_bounds(value);
            rename(&mut value.scalar, &moved);
        }
        copy.stores.iter_mut().for_each(|store| rename_in_store(store, &moved));
        unrolled.values.extend(copy.values);
        unrolled.stores.extend(copy.stores);
        unrolled.axes = copy.axes;
    }
    *kernel = unrolled;
}

fn selector(kernel: &Kernel) -> Option<usize> {
    let dependence = kernel.dependence();
    let is_affordable = |&axis: &usize| {
        let extent = kernel.axes[axis].extent;
        let varying = dependence.iter().filter(|axes| axes.contains(axis)).count() as i64;
        extent * kernel.stores.len() as i64 <= MAX_STORES && extent * varying <= MAX_VALUES
    };
    let conditions = kernel.values.iter().zip(&dependence).filter_map(|(value, &axes)| {
        let only = axes.iter().next().filter(|&axis| axes == AxisSet::of(axis));
        only.filter(|_| matches!(value.scalar, Scalar::Within(_)))
    });
    conditions.filter(|_| kernel.passes().is_empty()).find(is_affordable)
}

/// Drops the bounds that always hold, and makes a constant of a value that they decide.
fn decide_bounds(value: &mut Value) {
    let is_condition = matches!(value.scalar, Scalar::Within(_));
    let (Scalar::Within(bounds) | Scalar::Load { bounds, .. }) = &mut value.scalar else { return };
    bounds.retain(|bound| bound.decided() != Some(true));
    let never = bounds.iter().map(Bound::decided).any(|holds| holds == Some(false));
    if never || (is_condition && bounds.is_empty()) {
        value.scalar = Scalar::Const(Literal::int(value.dtype, i64::from(!never)));
    }
}
