//! Builds the kernels of horizontal fusion, each from several flat maps, and those of sibling fusion.
//!
//! The maps of one *part* run over the same points, and a later one takes what an earlier one wrote
//! straight from its registers. Several parts make a `Bundle`, with an axis for each.

use std::sync::Arc;

use rexla_ir::graph::Origin;
use rexla_ir::kernel::{
    Buffer, Scalar, Skeleton, Store, ValueId, rename, rename_in_store, renumber_buffers,
    renumber_values,
};
use rexla_ir::{Atom, Error, Index, Kernel, NodeId};
use rustc_hash::FxHashMap;

use super::{Input, Launch};

/// A map of one axis whose one store fills the buffer of `result` in order.
pub(crate) struct Member {
    pub launch: Launch,
    pub result: NodeId,
    /// Whether anything outside its part reads the result.
    pub is_stored: bool,
}

/// Whether a map of one axis reads the buffer of `node` only at the element of the same position.
pub(crate) fn reads_in_step(Launch { kernel, inputs, .. }: &Launch, node: NodeId) -> bool {
    let written = kernel.buffers[inputs.len()].elements;
    kernel.values.iter().all(|value| match &value.scalar {
        Scalar::Load { buffer, index, bounds } if inputs[*buffer] == Input::Node(node) => {
            *index == kernel.stores[0].index
                && bounds.is_empty()
                && kernel.buffers[*buffer].elements == written
        }
        _ => true,
    })
}

/// One launch for two on the same axes, neither of which reads what the other writes. Its written buffers
/// are the first one's and then the second one's.
pub(crate) fn merge_siblings([first, second]: [&Launch; 2]) -> Result<Launch, Error> {
    let mut merged = Kernel::clone(&first.kernel);
    let mut sources: Vec<_> =
        (0..merged.buffers.len()).map(|at| first.inputs.get(at).copied()).collect();
    let place = |(at, &declared): (usize, &Buffer)| {
        let source = second.inputs.get(at).copied();
        let mut known = sources.iter().zip(&merged.buffers);
        known.position(|it| source.is_some() && it == (&source, &declared)).unwrap_or_else(|| {
            sources.push(source);
            merged.buffers.push(declared);
            sources.len() - 1
        })
    };
    let places: Vec<usize> = second.kernel.buffers.iter().enumerate().map(place).collect();
    let moved = |id: ValueId| ValueId(first.kernel.values.len() as u32 + id.0);
    for mut value in second.kernel.values.iter().cloned() {
        rename(&mut value.scalar, &moved);
        if let Scalar::Load { buffer, .. } = &mut value.scalar {
            *buffer = places[*buffer];
        }
        merged.values.push(value);
    }
    for mut store in second.kernel.stores.iter().cloned() {
        rename_in_store(&mut store, &moved);
        merged.stores.push(Store { buffer: places[store.buffer], ..store });
    }
    finish(
        merged,
        &sources,
        [&first.ops[..], &second.ops].concat(),
        [&first.origins[..], &second.origins].concat(),
    )
}

/// The launch of `parts`, whose written buffers are those of the stored members, in order. A member
/// reads those before it in its part in step, and no other member.
pub(crate) fn merge(parts: Vec<Vec<Member>>) -> Result<Launch, Error> {
    let (axes, buffers, values, stores) = Default::default();
    let mut merged = Kernel { skeleton: Skeleton::Map, axes, buffers, values, stores };
    let (mut sources, mut ops): (Vec<Option<Input>>, _) = (Vec::new(), Vec::new());
    let mut origins = Vec::new();
    let mut positions: FxHashMap<(Input, Buffer), usize> = FxHashMap::default();
    let mut computed: FxHashMap<Input, ValueId> = FxHashMap::default();
    for (axis, part) in parts.into_iter().enumerate() {
        merged.axes.push(part[0].launch.kernel.axes[0]);
        let position = Index::axis(axis, merged.axes[axis].extent);
        for Member {
            launch: Launch { kernel, inputs, ops: own, origins: from },
            result,
            is_stored,
        } in part
        {
            let first = merged.values.len() as u32;
            let moved = |id: ValueId| ValueId(first + id.0);
            for mut value in kernel.values.iter().cloned() {
                rename(&mut value.scalar, &moved);
                for index in value.scalar.indices_mut() {
                    *index = index.substitute(&|atom| match atom {
                        Atom::Axis { .. } => position.clone(),
                        other => other.clone().into(),
                    });
                }
                if let Scalar::Load { buffer, .. } = &mut value.scalar {
                    let key @ (input, declared) = (inputs[*buffer], kernel.buffers[*buffer]);
                    match computed.get(&input) {
                        Some(&known) => value.scalar = Scalar::Bitcast(known),
                        None => {
                            *buffer = *positions.entry(key).or_insert_with(|| {
                                sources.push(Some(input));
                                merged.buffers.push(declared);
                                sources.len() - 1
                            });
                        }
                    }
                }
                merged.values.push(value);
            }
            let value = moved(kernel.stores[0].value);
            computed.insert(Input::Node(result), value);
            if is_stored {
                merged.stores.push(Store { buffer: sources.len(), index: position.clone(), value });
                merged.buffers.push(kernel.buffers[inputs.len()]);
                sources.push(None);
            }
            ops.extend(own);
            origins.extend(from);
        }
    }
    finish(merged, &sources, ops, origins)
}

/// `sources` has the input of each buffer that is read.
fn finish(
    mut merged: Kernel,
    sources: &[Option<Input>],
    ops: Vec<&'static str>,
    origins: Vec<Origin>,
) -> Result<Launch, Error> {
    renumber_values(&mut merged);
    let inputs = renumber_buffers(&mut merged).into_iter().filter_map(|old| sources[old]).collect();
    merged.skeleton = merged.derive_skeleton()?;
    Ok(Launch { kernel: Arc::new(merged), inputs, ops, origins })
}
