//! Canonical numbering of a kernel's values and buffers, by first use, so that equal kernels
//! compare equal and are compiled once.

use rustc_hash::FxHashMap;

use super::{Scalar, Store, Value, ValueId, values_in};
use crate::{Atom, Index, Kernel};

/// Rebuilds the body depth first from its roots, which drops dead values and merges equal ones.
/// A value that only passes another on is replaced by it.
pub fn renumber_values(kernel: &mut Kernel) {
    let mut new_ids: Vec<Option<ValueId>> = vec![None; kernel.values.len()];
    let mut known: FxHashMap<Value, ValueId> = FxHashMap::default();
    let mut values = Vec::new();
    let mut pending: Vec<ValueId> = kernel.roots().collect();
    while let Some(&id) = pending.last() {
        let operands = match forwarded(kernel, id) {
            Some(source) => [source].into_iter().collect(),
            None => kernel.value(id).scalar.operands(),
        };
        if let Some(&operand) = operands.iter().find(|operand| new_ids[operand.index()].is_none()) {
            pending.push(operand);
            continue;
        }
        pending.pop();
        if let Some(source) = forwarded(kernel, id) {
            new_ids[id.index()] = new_ids[source.index()];
            continue;
        }
        let mut value = kernel.value(id).clone();
        rename(&mut value.scalar, &|old| renamed(old, &new_ids));
        new_ids[id.index()] = Some(*known.entry(value).or_insert_with_key(|value| {
            values.push(value.clone());
            ValueId(values.len() as u32 - 1)
        }));
    }
    for store in &mut kernel.stores {
        rename_in_store(store, &|old| renamed(old, &new_ids));
    }
    kernel.values = values;
}

fn forwarded(kernel: &Kernel, id: ValueId) -> Option<ValueId> {
    let Value { dtype, scalar } = kernel.value(id);
    match *scalar {
        Scalar::Bitcast(a) if kernel.value(a).dtype == *dtype => Some(a),
        Scalar::Select(condition, a, b)
            if let Scalar::Const(known) = kernel.value(condition).scalar =>
        {
            Some(if known.bits != 0 { a } else { b })
        }
        _ => None,
    }
}

fn renamed(id: ValueId, new_ids: &[Option<ValueId>]) -> ValueId {
    new_ids[id.index()].expect("operands are renumbered before their users")
}

/// Replaces each operand, those inside indices included.
pub fn rename(scalar: &mut Scalar, new_id: &impl Fn(ValueId) -> ValueId) {
    let operands = match scalar {
        Scalar::Unary(_, a)
        | Scalar::Convert(a)
        | Scalar::Bitcast(a)
        | Scalar::Reduce(_, a)
        | Scalar::Statistic(_, a) => {
            vec![a]
        }
        Scalar::Binary(_, a, b)
        | Scalar::Compare(_, a, b)
        | Scalar::Dot { left: a, right: b, .. }
        | Scalar::TransposedDot { left: a, right: b, .. }
        | Scalar::Score { query: a, key: b, .. } => vec![a, b],
        Scalar::Attend { logit, factor, value, .. } => {
            [logit, value].into_iter().chain(factor).collect()
        }
        Scalar::Select(a, b, c) => vec![a, b, c],
        Scalar::Const(_) | Scalar::Index(_) | Scalar::Within(_) | Scalar::Load { .. } => {
            return scalar.indices_mut().for_each(|index| rename_in_index(index, new_id));
        }
    };
    operands.into_iter().for_each(|operand| *operand = new_id(*operand));
}

pub fn rename_in_store(store: &mut Store, new_id: &impl Fn(ValueId) -> ValueId) {
    store.value = new_id(store.value);
    rename_in_index(&mut store.index, new_id);
}

fn rename_in_index(index: &mut Index, new_id: &impl Fn(ValueId) -> ValueId) {
    if !values_in(index).is_empty() {
        *index = index.substitute(&|atom| match *atom {
            Atom::Value { value, extent } => Atom::Value { value: new_id(value), extent }.into(),
            _ => atom.clone().into(),
        });
    }
}

/// Numbers the buffers by first use, which puts the written ones last.
pub fn renumber_buffers(kernel: &mut Kernel) -> Vec<usize> {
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
