//! Horizontal fusion: independent maps share one launch, each in its own range of blocks, since for
//! small tensors a launch costs more than the work.
//!
//! An optimiser does the same to every tensor. So maps with the same body form a family, whose PTX
//! is written once (a multi-tensor apply): a block looks up its member's buffers and length, and
//! then runs that code. All lengths are parameters.

use std::mem::discriminant;

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, Store, ValueId};
use rexla_ir::limits::MAX_ELEMENTS;
use rexla_ir::{Atom, CompareOp, DType, Index, Kernel};
use rustc_hash::FxHashMap;

use super::linear::{Linear, THREADS, is_flat};
use crate::body::Body;
use crate::builder::{Builder, Grid, Val};

struct Family<'a> {
    /// The axis and the stores of the first member.
    axis: usize,
    stores: Vec<&'a Store>,
    members: Vec<Member>,
}

struct Member {
    points: i64,
    /// Its buffer in the place of each of the first member's.
    buffers: FxHashMap<usize, usize>,
}

pub fn emit(body: &Body) -> Grid {
    let (b, kernel) = (body.b, body.kernel);
    let block = b.block_number();
    let block_number = |number| b.resize(b.scalar_parameter(number), DType::S32);
    let (mut blocks, mut start) = (0, block.like(0));
    for Family { axis, stores, members } in families(kernel) {
        let linear = Linear::new(kernel, AxisSet::of(axis), stores);
        let mut used: Vec<usize> = members[0].buffers.keys().copied().collect();
        used.sort_unstable();

        let mut table = Vec::new();
        for Member { points, buffers } in &members {
            let addresses = used.iter().map(|own| body.buffers[buffers[own]].start());
            table.push([start, b.scalar_parameter(*points)].into_iter().chain(addresses).collect());
            blocks += linear.blocks(*points);
            start = block_number(blocks);
        }
        let table: &[Vec<Val>] = &table;
        let has_begun = b.compare(CompareOp::GreaterEqual, block, table[0][0]);
        b.only_if(Some(b.and(has_begun, b.compare(CompareOp::Less, block, start))), || {
            let row = look_up(b, block, table);
            let mut buffers = body.buffers.clone();
            for (&own, &address) in used.iter().zip(&row[2..]) {
                buffers[own] = buffers[own].starting_at(address);
            }
            linear.emit(&Body { b, kernel, buffers }, b.sub(block, row[0]), row[1]);
        });
    }
    Grid { blocks, threads: THREADS }
}

/// The last row whose first value is not past `block`, by a binary search.
fn look_up(b: &Builder, block: Val, table: &[Vec<Val>]) -> Vec<Val> {
    if let [only] = table {
        return only.clone();
    }
    let (low, high) = table.split_at(table.len() / 2);
    let is_low = b.compare(CompareOp::Less, block, high[0][0]);
    let row = b.when(Some(is_low), &low[0], || look_up(b, block, low));
    b.when(Some(b.not(is_low)), &row, || look_up(b, block, high))
}

fn families(kernel: &Kernel) -> Vec<Family<'_>> {
    let mut families: Vec<Family> = Vec::new();
    for axis in 0..kernel.axes.len() {
        let is_own = |store: &&Store| store.index.axes().contains(axis);
        let stores: Vec<&Store> = kernel.stores.iter().filter(is_own).collect();
        let member = |buffers| Member { points: kernel.axes[axis].extent, buffers };
        let is_open = is_flat(kernel, &stores);
        let kin = families.iter_mut().filter(|family| is_open && is_flat(kernel, &family.stores));
        let mut matches =
            kin.filter_map(|family| Some((correspond(kernel, &family.stores, &stores)?, family)));
        match matches.next() {
            Some((buffers, family)) => family.members.push(member(buffers)),
            None => {
                let buffers = correspond(kernel, &stores, &stores).expect("a body matches itself");
                families.push(Family { axis, stores, members: vec![member(buffers)] });
            }
        }
    }
    families
}

/// The buffers that make the body of the stores `model` compute the stores `other`, if any do.
fn correspond(
    kernel: &Kernel,
    model: &[&Store],
    other: &[&Store],
) -> Option<FxHashMap<usize, usize>> {
    let mut buffers = FxHashMap::default();
    let mut pair_buffers = |own: usize, its: usize| *buffers.entry(own).or_insert(its) == its;
    let mut pending: Vec<(ValueId, ValueId)> = Vec::new();
    let stores_match = model.len() == other.len()
        && model.iter().zip(other).all(|(own, its)| {
            pending.extend(own.operands().zip(its.operands()));
            pair_buffers(own.buffer, its.buffer) && same_index(&own.index, &its.index)
        });
    stores_match.then_some(())?;

    let mut values = FxHashMap::default();
    while let Some((own, its)) = pending.pop() {
        if let Some(earlier) = values.insert(own, its) {
            (earlier == its).then_some(())?;
            continue;
        }
        let (own, its) = (kernel.value(own), kernel.value(its));
        let same_limits = |x: &[rexla_ir::Bound], y: &[rexla_ir::Bound]| {
            x.iter().map(|bound| bound.limit).eq(y.iter().map(|bound| bound.limit))
        };
        let same_op = match (&own.scalar, &its.scalar) {
            (Scalar::Const(x), Scalar::Const(y)) => x == y,
            (Scalar::Unary(x, _), Scalar::Unary(y, _)) => x == y,
            (Scalar::Binary(x, ..), Scalar::Binary(y, ..)) => x == y,
            (Scalar::Compare(x, ..), Scalar::Compare(y, ..)) => x == y,
            (Scalar::Within(x), Scalar::Within(y)) => same_limits(x, y),
            (
                Scalar::Load { buffer: x, bounds: own_bounds, .. },
                Scalar::Load { buffer: y, bounds: its_bounds, .. },
            ) => pair_buffers(*x, *y) && same_limits(own_bounds, its_bounds),
            (x, y) => discriminant(x) == discriminant(y),
        };
        let mut indices = own.scalar.indices().zip(its.scalar.indices());
        (same_op && own.dtype == its.dtype && indices.all(|(x, y)| same_index(x, y)))
            .then_some(())?;
        pending.extend(own.scalar.operands().into_iter().zip(its.scalar.operands()));
    }
    Some(buffers)
}

/// Whether two indices are equal, or are flat and differ only in their axis.
fn same_index(x: &Index, y: &Index) -> bool {
    let on_one_axis = |index: &Index| {
        index.substitute(&|atom| match atom {
            Atom::Axis { .. } => Index::axis(0, MAX_ELEMENTS),
            _ => atom.clone().into(),
        })
    };
    x == y || on_one_axis(x) == on_one_axis(y)
}
