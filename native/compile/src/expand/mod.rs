//! The Fourier transforms and the direct methods of linear algebra that a GPU has no kernels for, as
//! ordinary ops, and the scatters that need no sort. Both devices take tiny factorisations in loops
//! this way too, so that regions inline them.
//!
//! Each becomes a parallel algorithm whose loops the host counts, so a run never waits for the
//! device. No op writes to a position that depends on data, but for one slice: each element of a
//! result finds its own sources instead. That needs no atomics, and so every run gives the same bits.
//!
//! A distinct kernel costs far more to compile than to launch. So a factorisation's steps are
//! iterations of one loop. Indices are often computed at the full extents of their kernel, although
//! fewer would do, because fusion gives a broadcast computation a kernel of its own.

mod bluestein;
mod cholesky;
mod histogram;
mod lu;
mod matrix;
mod qr;
mod tensor;
mod triangular_solve;

use std::ptr;

use rexla_ir::graph::Builder;
use rexla_ir::{DType, Graph, Module, Node, NodeId, Op, Routine, TensorType};
use rustc_hash::FxHashSet;

use crate::rewrite::{Result, Rewritten, Site, rewrite_sites};
use crate::{RegionBudget, Target};
use tensor::{Tensor, build};

/// Measured: a matrix of 2 x 2 is many times faster so, and one of 8 x 8 a third slower.
const MAX_TINY_ELEMENTS: i64 = 36;

/// The same where a routine would rule the region out. Guessed.
const MAX_INLINED_ELEMENTS: i64 = 256;

/// The module with those routines expanded, or `None` if it has none.
pub(crate) fn expand(module: &Module, target: &Target) -> Result<Option<Module>> {
    let looped = in_loops(module);
    let as_routine = |graph: &Graph, Node { op, args, ty }: &Node| {
        let &Op::Routine(routine) = op else { return None };
        let is_inlined = |budget| {
            looped.contains(&ptr::from_ref(graph)) && is_tiny(routine, &graph.types(args), budget)
        };
        let is_replaced = match routine {
            Routine::Scatter { add } => add && histogram::suits(ty),
            Routine::Eigh | Routine::Svd { .. } => false,
            _ => !routine.has_gpu_kernels(graph.ty(args[0])),
        };
        (is_replaced && !target.has_routines || target.regions.is_some_and(is_inlined))
            .then_some(routine)
    };
    let has_any = |graph: &Graph| graph.nodes().any(|(_, node)| as_routine(graph, node).is_some());
    if !module.graphs().iter().any(has_any) {
        return Ok(None);
    }
    let expanded =
        rewrite_sites(module, &|builder, op, args, Site { graph, id, .. }| match as_routine(
            graph,
            graph.node(id),
        ) {
            Some(routine) => expand_routine(builder, routine, args, target.has_routines),
            None => builder.add(op.clone(), args).map(Rewritten::Node),
        });
    expanded.map(Some)
}

/// The graphs that some loop runs.
fn in_loops(module: &Module) -> FxHashSet<*const Graph> {
    let mut found = FxHashSet::default();
    for graph in module.graphs().iter().skip(1).rev() {
        let is_inside = found.contains(&ptr::from_ref(graph));
        let loops = graph.nodes().filter(|(_, it)| is_inside || matches!(it.op, Op::While { .. }));
        found.extend(
            loops.flat_map(|(_, it)| it.op.graphs()).map(|id| ptr::from_ref(module.graph(id))),
        );
    }
    found
}

/// Whether a region does its ops in less time than it takes to call the routine.
fn is_tiny(routine: Routine, operands: &[TensorType], budget: RegionBudget) -> bool {
    let limit = if budget.has_calls { MAX_TINY_ELEMENTS } else { MAX_INLINED_ELEMENTS };
    let is_direct = match routine {
        Routine::TriangularSolve { .. } | Routine::Cholesky | Routine::Lu => true,
        // Its expansion is long, so it pays only where a call would keep the loop from being a region.
        Routine::Qr { .. } => !budget.has_calls,
        _ => false,
    };
    is_direct && operands.iter().all(|ty| !ty.dtype.is_complex() && ty.elements() <= limit)
}

/// The algorithms see the axes that they do not work along as one. They work in `f64` if `is_wide`, as
/// the CPU's routines do on small matrices.
fn expand_routine(
    builder: &mut Builder,
    routine: Routine,
    args: &[NodeId],
    is_wide: bool,
) -> Result<Rewritten> {
    let types = builder.graph().types(args);
    let result_types = routine.result_types(&types.iter().collect::<Vec<_>>())?;
    let results = build(builder, args, |args| {
        let batched = |at: usize, rank: usize| {
            let dtype = if is_wide { DType::F64 } else { types[at].dtype };
            args[at].convert(dtype).reshape(&with_batch(&types[at], rank))
        };
        let results = match routine {
            Routine::Fft { inverse } => {
                vec![bluestein::fft(batched(0, 1).convert(result_types[0].dtype), inverse)]
            }
            Routine::TriangularSolve { lower } => {
                vec![triangular_solve::solve(batched(0, 2), batched(1, 2), lower)]
            }
            Routine::Scatter { .. } => vec![histogram::add(args[0], args[1], args[2])],
            Routine::Cholesky => vec![cholesky::cholesky(batched(0, 2))],
            Routine::Lu => lu::lu(batched(0, 2)).into(),
            Routine::Qr { complete } => qr::qr(batched(0, 2), complete).into(),
            _ => unreachable!("{routine:?} is not expandable"),
        };
        let typed = results.into_iter().zip(&result_types);
        typed.map(|(result, ty): (Tensor, _)| result.convert(ty.dtype).reshape(&ty.dims)).collect()
    })
    .map_err(|error| error.at(routine.name()))?;
    Ok(match routine.has_several_results() {
        true => Rewritten::Results(results),
        false => Rewritten::Node(results[0]),
    })
}

/// The last `rank` extents, after one for all the others.
fn with_batch(ty: &TensorType, rank: usize) -> Vec<i64> {
    let (batch, own) = ty.dims.split_at(ty.rank() - rank);
    [&[batch.iter().product()], own].concat()
}
