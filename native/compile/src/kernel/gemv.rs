//! Builds `Gemv` kernels out of a GEMV and its neighbours.
//!
//! Each function gives `None` where the result would not have that skeleton's form, or would compute
//! an element of a product twice.

use std::cmp::Reverse;
use std::sync::Arc;

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{
    Axis, Reindexing, Role, Scalar, Skeleton, Value, ValueId, rename, rename_in_store,
    renumber_values,
};
use rexla_ir::{Atom, Index, Kernel, NodeId};

use super::normalize::normalize;
use super::unroll::unroll;
use super::{Input, Launch, merge_siblings};

/// The most dots of a part, each of which takes registers for its sums. Guessed.
const MAX_DOTS: usize = 4;

/// The most places to which an epilogue may copy one result. Guessed.
const MAX_COPIES: i64 = 8;

/// Every block computes a prologue again, so its work for an element must be light. That of layer norm
/// is about half of this.
const MAX_PROLOGUE_WORK: u64 = 24;

/// `consumer`, a map or a GEMV of one part, with `gemv` computed wherever it loads `result`.
pub(crate) fn with_epilogue(gemv: &Launch, result: NodeId, consumer: &Launch) -> Option<Launch> {
    let (producer, mut kernel) = (&gemv.kernel, Kernel::clone(&consumer.kernel));
    let depth = with_role(producer, Role::Inner);
    if kernel.skeleton == Skeleton::Map {
        kernel.axes.extend(&depth);
    } else if with_role(&kernel, Role::Inner) != depth {
        return None;
    }
    let inner = kernel.axes_with(Role::Inner);
    let dependence = kernel.dependence();
    if loads_of(consumer, result).any(|(id, _)| dependence[id.index()].intersects(inner)) {
        return None;
    }
    let sums: Vec<Index> = inner.iter().map(|at| Index::axis(at, kernel.axes[at].extent)).collect();
    let sources = inline(&mut kernel, consumer, gemv, result, |mut coordinates| {
        coordinates.truncate(producer.axes.len() - sums.len());
        Some([coordinates, sums.clone()].concat())
    })?;
    loop {
        let Some(split) = Reindexing::helpful_split(&kernel.axes, kernel.indices()) else { break };
        split.apply_to(&mut kernel);
    }
    assign_roles(&mut kernel)?;
    let launch = finish(kernel, &sources, [gemv, consumer])?;
    let dots = launch.kernel.dots().count();
    let is_worthwhile = dots <= MAX_DOTS
        && launch.kernel.is_gemv()
        && dot_results(&launch.kernel) <= dot_results(producer) + dot_results(&consumer.kernel);
    is_worthwhile.then_some(launch)
}

/// One launch for two GEMVs of the same vectors. It writes the first one's buffers, then the second's.
pub(crate) fn with_sibling(siblings: [&Launch; 2]) -> Option<Launch> {
    let [first, second] = siblings.map(|it| &*it.kernel);
    let [rows, depth] = [Role::Left, Role::Inner].map(|role| with_role(first, role));
    if rows != with_role(second, Role::Left) || depth != with_role(second, Role::Inner) {
        return None;
    }
    let columns = [first, second].map(|it| with_role(it, Role::Right));
    let axes = [&rows[..], &columns[0], &columns[1], &depth].concat();
    if axes.len() > AxisSet::CAPACITY {
        return None;
    }
    let widened = [0, 1].map(|at| {
        let start = rows.len() + if at == 0 { columns[0].len() } else { 0 };
        let others = start..start + columns[1 - at].len();
        let own = (0..axes.len()).filter(|axis| !others.contains(axis));
        let old = own.map(|axis| Index::axis(axis, axes[axis].extent)).collect();
        let mut kernel = Kernel::clone(&siblings[at].kernel);
        Reindexing::new(axes.clone(), old).apply_to(&mut kernel);
        Launch { kernel: Arc::new(kernel), ..siblings[at].clone() }
    });
    merge_siblings(widened.each_ref()).ok().filter(|it| it.kernel.skeleton == Skeleton::Gemv)
}

/// `gemv` with `norm`, a `Rows` kernel whose rows are its vectors, computed where it loads `result`.
pub(crate) fn with_prologue(norm: &Launch, result: NodeId, gemv: &Launch) -> Option<Launch> {
    let (producer, mut kernel) = (&norm.kernel, Kernel::clone(&gemv.kernel));
    let (inner, along) = (kernel.axes_with(Role::Inner), producer.axes_with(Role::Inner));
    let values = producer.values.iter().zip(producer.dependence());
    let varying = values.filter(|(_, axes)| axes.intersects(along));
    let work: u64 = varying.map(|(value, _)| value.scalar.work()).sum();
    // Each of its rows must be one whole vector, in any order, for its sums to stay the same.
    let vectors = kernel.axes_with(Role::Left) | inner;
    let elements = producer.buffers[norm.inputs.len()].elements;
    let is_whole = |index: &Index| index.axes() == vectors && dense_axes(index, elements).is_some();
    if work > MAX_PROLOGUE_WORK
        || producer.extent(Role::Inner) != kernel.extent(Role::Inner)
        || !loads_of(gemv, result).all(|(_, index)| is_whole(index))
    {
        return None;
    }
    let sources = inline(&mut kernel, gemv, norm, result, |coordinates| {
        let mut rows = producer.axes_with(Role::Outer).iter();
        rows.all(|axis| !coordinates[axis].axes().intersects(inner)).then_some(coordinates)
    })?;
    finish(kernel, &sources, [norm, gemv]).filter(|it| it.kernel.skeleton == Skeleton::Gemv)
}

fn with_role(kernel: &Kernel, role: Role) -> Vec<Axis> {
    kernel.axes.iter().copied().filter(|axis| axis.role == role).collect()
}

fn loads_of(launch: &Launch, node: NodeId) -> impl Iterator<Item = (ValueId, &Index)> {
    launch.kernel.value_ids().filter_map(move |id| match &launch.kernel.value(id).scalar {
        Scalar::Load { buffer, index, .. } if launch.inputs[*buffer] == Input::Node(node) => {
            Some((id, index))
        }
        _ => None,
    })
}

/// How many sums a kernel of one part computes.
fn dot_results(kernel: &Kernel) -> i64 {
    kernel.dots().count() as i64 * kernel.extent(Role::Left) * kernel.extent(Role::Right)
}

/// The axes of an index that reaches each of so many elements once, from the slowest on.
fn dense_axes(index: &Index, elements: i64) -> Option<Vec<(usize, i64)>> {
    let mut terms = index.terms().to_vec();
    terms.sort_by_key(|(_, stride)| Reverse(*stride));
    let mut rest = elements;
    let axis = |(atom, stride): (Atom, i64)| match atom {
        Atom::Axis { axis, extent } if stride * extent == rest => {
            rest = stride;
            Some((axis, extent))
        }
        _ => None,
    };
    let axes = terms.into_iter().map(axis).collect::<Option<_>>()?;
    (rest == 1 && index.offset() == 0).then_some(axes)
}

/// Replaces each load of `result` in `kernel`, the body of `consumer`, by the body of `producer`. `place`
/// completes the producer's coordinates from those that its store has at the loaded element. Returns the
/// input of each buffer that is read.
fn inline(
    kernel: &mut Kernel,
    consumer: &Launch,
    producer: &Launch,
    result: NodeId,
    place: impl Fn(Vec<Index>) -> Option<Vec<Index>>,
) -> Option<Vec<Option<Input>>> {
    let [store] = &producer.kernel.stores[..] else { return None };
    let written = producer.kernel.buffers[store.buffer];
    let (axes, dims): (Vec<usize>, Vec<i64>) =
        dense_axes(&store.index, written.elements)?.into_iter().unzip();
    let mut sources: Vec<_> =
        (0..kernel.buffers.len()).map(|at| consumer.inputs.get(at).copied()).collect();
    let read = producer.inputs.iter().zip(&producer.kernel.buffers);
    let buffers: Vec<usize> = read
        .map(|(&input, declared)| {
            let mut known = sources.iter().zip(&kernel.buffers);
            known.position(|it| it == (&Some(input), declared)).unwrap_or_else(|| {
                sources.push(Some(input));
                kernel.buffers.push(*declared);
                sources.len() - 1
            })
        })
        .collect();

    let mut new_ids: Vec<ValueId> = Vec::new();
    for Value { dtype, mut scalar } in std::mem::take(&mut kernel.values) {
        rename(&mut scalar, &|id| new_ids[id.index()]);
        if let Scalar::Load { buffer, index, bounds } = &scalar
            && sources[*buffer] == Some(Input::Node(result))
        {
            if !bounds.is_empty() || !scalar.is_direct_load() {
                return None;
            }
            let mut coordinates = vec![Index::default(); producer.kernel.axes.len()];
            axes.iter().zip(index.delinearize(&dims)).for_each(|(&at, it)| coordinates[at] = it);
            let mut copy = Kernel::clone(&producer.kernel);
            Reindexing::new(Vec::new(), place(coordinates)?).apply_to(&mut copy);
            let first = kernel.values.len() as u32;
            for mut value in copy.values {
                rename(&mut value.scalar, &|id| ValueId(first + id.0));
                if let Scalar::Load { buffer, .. } = &mut value.scalar {
                    *buffer = buffers[*buffer];
                }
                kernel.values.push(value);
            }
            scalar = Scalar::Bitcast(ValueId(first + store.value.0));
        }
        new_ids.push(kernel.push(dtype, scalar));
    }
    kernel.stores.iter_mut().for_each(|store| rename_in_store(store, &|id| new_ids[id.index()]));
    renumber_values(kernel);
    Some(sources)
}

/// Makes each axis that is not summed a row or a column, by the operand that moves along it. One that
/// only copies the results is unrolled.
fn assign_roles(kernel: &mut Kernel) -> Option<()> {
    let mut copies = 1;
    loop {
        let dependence = kernel.dependence();
        let [rows, columns] = [0, 1].map(|side| {
            let each = kernel.dots().map(|(_, operands)| dependence[operands[side].index()]);
            each.fold(AxisSet::EMPTY, |all, axes| all | axes)
        });
        let mut idle = None;
        for (at, axis) in kernel.axes.iter_mut().enumerate() {
            match (rows.contains(at), columns.contains(at)) {
                _ if axis.role == Role::Inner => {}
                (true, false) => axis.role = Role::Left,
                (false, true) => axis.role = Role::Right,
                (false, false) => idle = Some(at),
                (true, true) => return None,
            }
        }
        let Some(axis) = idle else { return Some(()) };
        copies = kernel.axes[axis].extent.checked_mul(copies).filter(|&it| it <= MAX_COPIES)?;
        unroll(kernel, axis);
        renumber_values(kernel);
    }
}

fn finish(mut kernel: Kernel, sources: &[Option<Input>], parts: [&Launch; 2]) -> Option<Launch> {
    let inputs = normalize(&mut kernel).ok()?.into_iter().filter_map(|old| sources[old]).collect();
    Some(Launch {
        kernel: Arc::new(kernel),
        inputs,
        ops: parts.map(|it| &it.ops[..]).concat(),
        origins: parts.map(|it| &it.origins[..]).concat(),
    })
}
