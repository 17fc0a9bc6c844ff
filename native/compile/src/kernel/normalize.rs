//! Brings a kernel into the form that `rexla_ir::kernel` promises to devices.
//!
//! The form depends only on what the kernel does, not on the order of the graph's nodes, so that
//! identical layers give equal kernels.

use std::cmp::Reverse;

use rexla_ir::kernel::{Role, Scalar, Value, ValueId};
use rexla_ir::{Atom, Error, Index, Kernel};
use rustc_hash::FxHashMap;

use crate::axes::Reindexing;

/// Returns, for each buffer that remains, its position before.
pub(super) fn normalize(kernel: &mut Kernel) -> Result<Vec<usize>, Error> {
    renumber_values(kernel);
    if kernel.passes().is_empty() {
        kernel.axes.iter_mut().for_each(|axis| axis.role = Role::Outer);
    }
    loop {
        let Some(split) = Reindexing::helpful_split(&kernel.axes, kernel.indices()) else { break };
        reindex(kernel, split);
    }
    orient_product(kernel);
    reindex(kernel, memory_order(kernel));
    loop {
        let indices: Vec<&Index> = kernel.indices().collect();
        let Some(merge) = Reindexing::possible_merge(&kernel.axes, &indices) else { break };
        reindex(kernel, merge);
    }
    renumber_values(kernel);
    let kept = renumber_buffers(kernel);
    kernel.skeleton = kernel.derive_skeleton()?;
    Ok(kept)
}

fn reindex(kernel: &mut Kernel, change: Reindexing) {
    let in_values = kernel.values.iter_mut().flat_map(|value| value.scalar.indices_mut());
    for index in in_values.chain(kernel.stores.iter_mut().map(|store| &mut store.index)) {
        *index = change.apply(index);
    }
    kernel.axes = change.axes;
}

/// The distance in memory of one step along `axis`. An axis that does not move counts as slowest.
fn distance(index: &Index, axis: usize) -> i64 {
    match index.stride(axis) {
        None | Some(0) => i64::MAX,
        Some(stride) => stride.abs(),
    }
}

/// Swaps a product's operands if its result is contiguous along a `Left` axis.
fn orient_product(kernel: &mut Kernel) {
    let store = &kernel.stores[0].index;
    let [left, right] = [Role::Left, Role::Right].map(|role| {
        kernel.axes_with(role).iter().map(|axis| distance(store, axis)).min().unwrap_or(i64::MAX)
    });
    if left >= right {
        return;
    }
    for axis in &mut kernel.axes {
        axis.role = match axis.role {
            Role::Left => Role::Right,
            Role::Right => Role::Left,
            other => other,
        };
    }
    for value in &mut kernel.values {
        if let Scalar::Dot { left, right, .. } = &mut value.scalar {
            std::mem::swap(left, right);
        }
    }
}

/// Sorts the axes by role, and within a role by the access that moves the most data along it: the
/// store, or for what is reduced the largest load.
fn memory_order(kernel: &Kernel) -> Reindexing {
    let inner = kernel.axes_with(Role::Inner);
    let store = &kernel.stores[0].index;
    let reduced_loads = kernel.values.iter().filter_map(|value| match &value.scalar {
        Scalar::Load { buffer, index, .. } if index.axes().intersects(inner) => {
            Some((kernel.buffers[*buffer].elements, index))
        }
        _ => None,
    });
    let largest_load = match reduced_loads.max_by_key(|(elements, _)| *elements) {
        Some((_, index)) if !store.axes().intersects(inner) => index,
        _ => store,
    };
    let mut order: Vec<usize> = (0..kernel.axes.len()).collect();
    order.sort_by_key(|&axis| {
        let role = kernel.axes[axis].role;
        let leader = if matches!(role, Role::Left | Role::Right) { store } else { largest_load };
        (role, Reverse(distance(leader, axis)))
    });
    Reindexing::permutation(&kernel.axes, &order)
}

/// Rebuilds the body depth first from the stores, which drops dead values and merges equal ones.
fn renumber_values(kernel: &mut Kernel) {
    let mut new_ids: Vec<Option<ValueId>> = vec![None; kernel.values.len()];
    let mut known: FxHashMap<Value, ValueId> = FxHashMap::default();
    let mut values = Vec::new();
    let roots = kernel.stores.iter().flat_map(|store| store.operands());
    let mut pending: Vec<ValueId> = roots.collect();
    while let Some(&id) = pending.last() {
        let operands = kernel.value(id).scalar.operands();
        if let Some(&operand) = operands.iter().find(|operand| new_ids[operand.index()].is_none()) {
            pending.push(operand);
            continue;
        }
        pending.pop();
        let mut value = kernel.value(id).clone();
        rename(&mut value.scalar, &new_ids);
        new_ids[id.index()] = Some(*known.entry(value).or_insert_with_key(|value| {
            values.push(value.clone());
            ValueId(values.len() as u32 - 1)
        }));
    }
    for store in &mut kernel.stores {
        store.value = renamed(store.value, &new_ids);
        rename_in_index(&mut store.index, &new_ids);
    }
    kernel.values = values;
}

fn renamed(id: ValueId, new_ids: &[Option<ValueId>]) -> ValueId {
    new_ids[id.index()].expect("operands are renumbered before their users")
}

fn rename(scalar: &mut Scalar, new_ids: &[Option<ValueId>]) {
    let operands = match scalar {
        Scalar::Unary(_, a) | Scalar::Convert(a) | Scalar::Bitcast(a) | Scalar::Reduce(_, a) => {
            vec![a]
        }
        Scalar::Binary(_, a, b)
        | Scalar::Compare(_, a, b)
        | Scalar::Dot { left: a, right: b, .. } => vec![a, b],
        Scalar::Select(a, b, c) => vec![a, b, c],
        Scalar::Const(_) | Scalar::Index(_) | Scalar::Within(_) | Scalar::Load { .. } => {
            return scalar.indices_mut().for_each(|index| rename_in_index(index, new_ids));
        }
    };
    operands.into_iter().for_each(|operand| *operand = renamed(*operand, new_ids));
}

fn rename_in_index(index: &mut Index, new_ids: &[Option<ValueId>]) {
    if !rexla_ir::kernel::values_in(index).is_empty() {
        *index = index.substitute(&|atom| match *atom {
            Atom::Value { value, extent } => {
                Atom::Value { value: renamed(value, new_ids), extent }.into()
            }
            _ => atom.clone().into(),
        });
    }
}

/// Numbers the buffers by first use, which puts the written ones last.
fn renumber_buffers(kernel: &mut Kernel) -> Vec<usize> {
    let loaded = kernel.values.iter_mut().filter_map(|value| match &mut value.scalar {
        Scalar::Load { buffer, .. } => Some(buffer),
        _ => None,
    });
    let mut kept: Vec<usize> = Vec::new();
    for buffer in loaded.chain(kernel.stores.iter_mut().map(|store| &mut store.buffer)) {
        *buffer = kept.iter().position(|old| old == buffer).unwrap_or_else(|| {
            kept.push(*buffer);
            kept.len() - 1
        });
    }
    kernel.buffers = kept.iter().map(|&old| kernel.buffers[old]).collect();
    kept
}
