//! Two optimisations across the passes of a reduction such as softmax: caching values in place of
//! recomputing them, and prefetching while a pass works in cache.

use std::ops::Range;

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{Atom, BinaryOp, Index, Kernel};

use super::config::Config;
use crate::simd::CACHE_LINE;
use crate::tile::{Request, Shape, Span};

/// The most that a task keeps between passes. Guessed: about an L2.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// Makes later passes read full-tile arithmetic from the pass that first computed it. Returns the
/// values that each pass writes or reads, each with its offset among one tile's, and the size of
/// one tile's.
pub(super) fn keep(
    kernel: &Kernel,
    config: Config,
    shape: Shape,
    tiles: usize,
    requests: &mut [Request],
) -> (Vec<Vec<(ValueId, usize)>>, usize) {
    let dependence = kernel.dependence();
    let can_keep = |id: ValueId| {
        use Scalar::{Binary, Compare, Convert, Select, Unary};
        matches!(
            kernel.value(id).scalar,
            Unary(..) | Binary(..) | Compare(..) | Select(..) | Convert(_)
        ) && shape.span(dependence[id.index()]) == Span::Full
            && !is_cheap_to_recompute(kernel, &dependence, id)
    };
    // For each value that can be kept, the pass that computes it, and its offset once it is needed.
    let mut sources: Vec<Option<(usize, Option<usize>)>> = vec![None; kernel.values.len()];
    let (mut kept, mut bytes) = (vec![Vec::new(); requests.len()], 0);
    for (pass, request) in requests.iter().enumerate() {
        for id in request.needs(kernel, |id| sources[id.index()].is_some()) {
            let Some((source, offset)) = &mut sources[id.index()] else {
                sources[id.index()] = can_keep(id).then_some((pass, None));
                continue;
            };
            let offset = *offset.get_or_insert_with(|| {
                kept[*source].push((id, bytes));
                let size = shape.elements() * kernel.value(id).dtype.bytes();
                let end = bytes + size.next_multiple_of(CACHE_LINE);
                std::mem::replace(&mut bytes, end)
            });
            kept[pass].push((id, offset));
        }
    }
    if bytes.saturating_mul(tiles) > config.sized(MAX_KEPT_BYTES) {
        return (vec![Vec::new(); requests.len()], 0);
    }
    let all: AxisSet = (0..kernel.axes.len()).collect();
    for (pass, request) in requests.iter_mut().enumerate() {
        let is_earlier =
            |id: &ValueId| sources[id.index()].is_some_and(|(source, _)| source < pass);
        let earlier = kept[pass].iter().map(|(id, _)| *id).filter(is_earlier);
        request.given.extend(earlier.map(|id| (id, Span::Full, all)));
        // Only a result is sure to reach memory.
        request.results.extend(kept[pass].iter().map(|(id, _)| *id).filter(|id| !is_earlier(id)));
    }
    (kept, bytes)
}

/// Whether a value is one cheap operation on one load, which costs less than keeping it would.
fn is_cheap_to_recompute(kernel: &Kernel, dependence: &[AxisSet], id: ValueId) -> bool {
    let Scalar::Binary(BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply, a, b) =
        kernel.value(id).scalar
    else {
        return false;
    };
    let mut wide = [a, b].into_iter().filter(|it| dependence[it.index()] == dependence[id.index()]);
    let is_plain = |id| contiguous_load(kernel, id).is_some();
    wide.next().is_some_and(is_plain) && wide.next().is_none()
}

/// The buffer and the index of a load that is contiguous along the last axis, with no bounds.
fn contiguous_load(kernel: &Kernel, id: ValueId) -> Option<(usize, &Index)> {
    let scalar @ Scalar::Load { buffer, index, bounds } = &kernel.value(id).scalar else {
        return None;
    };
    let is_plain = bounds.is_empty() && scalar.operands().is_empty();
    (is_plain && index.stride(kernel.axes.len() - 1) == Some(1)).then_some((*buffer, index))
}

/// Memory would stand idle during the passes that work in cache. So the busiest of them prefetches
/// the next task's rows, and one prefetches the rows that the last pass will write.
pub(super) fn add_prefetches(kernel: &Kernel, shape: Shape, requests: &mut [Request]) {
    let (Some(rows), Some(columns)) = (shape.rows.axis, shape.columns.axis) else { return };
    let last = requests.len() - 1;
    let is_plain = |index: &Index| {
        let is_linear = index.terms().iter().all(|(atom, _)| matches!(atom, Atom::Axis { .. }));
        is_linear && index.stride(columns) == Some(1) && index.stride(rows) != Some(0)
    };
    let needs: Vec<Vec<ValueId>> = (requests.iter())
        .map(|it| it.needs(kernel, |id| it.given.iter().any(|given| given.0 == id)))
        .collect();
    let cost = |id: &ValueId| kernel.value(*id).scalar.work();
    let busiest =
        |passes: Range<usize>| passes.max_by_key(|&at| needs[at].iter().map(cost).sum::<u64>());
    if let Some(pass) = busiest(1..last + 1) {
        let loads = needs[0]
            .iter()
            .filter_map(|&id| contiguous_load(kernel, id))
            .filter(|it| is_plain(it.1));
        let next = |index: &Index| {
            index.clone() + index.stride(rows).unwrap_or(0) * shape.rows.length as i64
        };
        requests[pass].prefetches.extend(loads.map(|(buffer, index)| (buffer, next(index))));
    }
    if let Some(pass) = busiest(1..last) {
        let stores = requests[last].stores.iter().filter(|it| is_plain(&it.index));
        let stores: Vec<_> = stores.map(|it| (it.buffer, it.index.clone())).collect();
        requests[pass].prefetches.extend(stores);
    }
}
