//! Puts a whole graph inside a loop, where nothing can be hoisted from it.

use rexla_ir::graph::Builder;
use rexla_ir::{BinaryOp, CompareOp, DType, Error, GraphId, Literal, Number, Op, TensorType};

/// Adds an entry that gives what `graph` does, by running it twice. The state is a counter, the
/// arguments and the results.
pub(super) fn wrap(builder: &mut Builder, graph: GraphId) -> Result<GraphId, Error> {
    let inner = builder.closed(graph)?;
    let (takes, gives) = (inner.types(inner.parameters()), inner.types(inner.outputs()));
    let state = [&[TensorType::scalar(DType::S32)], &takes[..], &gives[..]].concat();
    // A loop that ends on equality is not counted, and so not unrolled.
    let test = builder.subgraph(&state, |builder, state| {
        Ok(vec![builder.compare_int(CompareOp::NotEqual, state[0], 2)?])
    })?;
    let body = builder.subgraph(&state, |builder, state| {
        let args = &state[1..=takes.len()];
        let always = builder.splat(Literal::int(DType::U8, 1), &[])?;
        let run =
            builder.add(Op::Cond { then: graph, otherwise: graph }, &[&[always], args].concat())?;
        let mut next = vec![builder.binary_int(BinaryOp::Add, state[0], 1)?];
        let is_first = builder.compare_int(CompareOp::Equal, state[0], 0)?;
        for &arg in args {
            next.push(builder.select(is_first, arg, arg)?);
        }
        next.extend(builder.results(run, gives.len())?);
        Ok(next)
    })?;
    builder.subgraph(&takes, |builder, args| {
        let mut first = [&[builder.splat(Literal::int(DType::S32, 0), &[])?], args].concat();
        for ty in &gives {
            first.push(builder.fill(ty, Number::Int(0))?);
        }
        let last = builder.add(Op::While { test, body }, &first)?;
        Ok(builder.results(last, state.len())?.split_off(1 + takes.len()))
    })
}
