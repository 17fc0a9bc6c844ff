//! Writes the text form. Parsing what this prints gives a module that prints the same.

use std::fmt::{self, Display, Formatter};

use super::parse::VERSION;
use crate::custom::{Custom, Parameter};
use crate::graph::Padding;
use crate::{Graph, Module, Node, NodeId, Number, Op, Routine};

impl Display for NodeId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "version {VERSION}")?;
        self.graphs().iter().enumerate().try_for_each(|(at, graph)| write_graph(f, at, graph))
    }
}

fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

fn write_graph(f: &mut Formatter<'_>, position: usize, graph: &Graph) -> fmt::Result {
    // The leading parameters go in the header; a later one keeps its place as a statement.
    let leading = graph.nodes().take_while(|(_, node)| matches!(node.op, Op::Parameter(_)));
    let header: Vec<_> = leading.map(|(id, node)| format!("{id}: {}", node.ty)).collect();
    writeln!(f, "graph g{position}({}) {{", header.join(", "))?;
    for (id, node) in graph.nodes().skip(header.len()) {
        write!(f, "  {id} = {}", node.op.name())?;
        if !node.args.is_empty() {
            write!(f, " {}", joined(&node.args, ", "))?;
        }
        write_attributes(f, node)?;
        if !node.op.has_several_results() {
            write!(f, " : {}", node.ty)?;
        }
        writeln!(f)?;
    }
    writeln!(f, "  return {}\n}}", joined(graph.outputs(), ", "))
}

fn list(
    f: &mut Formatter<'_>,
    name: &str,
    items: impl IntoIterator<Item = impl Display>,
) -> fmt::Result {
    write!(f, " {name}=[{}]", joined(items, ","))
}

fn write_padding(f: &mut Formatter<'_>, padding: &[Padding]) -> fmt::Result {
    list(f, "low", padding.iter().map(|pad| pad.low))?;
    list(f, "high", padding.iter().map(|pad| pad.high))?;
    list(f, "interior", padding.iter().map(|pad| pad.interior))
}

fn hexadecimal(bytes: &[u8]) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_str("0x")?;
        bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    })
}

fn write_custom(f: &mut Formatter<'_>, custom: &Custom) -> fmt::Result {
    let parameter = |parameter: &Parameter| match parameter {
        Parameter::Buffer(at) => at.to_string(),
        Parameter::Value(bytes) => hexadecimal(bytes).to_string(),
    };
    write!(f, " entry={}", hexadecimal(custom.entry.as_bytes()))?;
    list(f, "results", &custom.results)?;
    list(f, "zeroed", &custom.zeroed)?;
    list(f, "parameters", custom.parameters.iter().map(parameter))?;
    if let Some(guard) = custom.guard {
        write!(f, " guard={} poison={}", guard.bytes, guard.poison)?;
    }
    if let Some(shape) = custom.format.shape() {
        list(f, "grid", shape.grid)?;
        list(f, "block", shape.block)?;
        write!(f, " shared_bytes={}", shape.shared_bytes)?;
    }
    write!(f, " {}={}", custom.format.name(), hexadecimal(&custom.code))
}

fn write_attributes(f: &mut Formatter<'_>, node: &Node) -> fmt::Result {
    match &node.op {
        Op::Const(ty, bytes) => match node.as_literal().map(|literal| literal.number()) {
            // Only bytes keep a NaN's payload.
            Some(number) if ty.rank() == 0 && !matches!(number, Number::Float(x) if x.is_nan()) => {
                write!(f, " value={number}")
            }
            _ => write!(f, " value={}", hexadecimal(bytes)),
        },
        Op::Iota { axis, .. } | Op::Concat(axis) | Op::TakeAlongAxis(axis) => {
            write!(f, " axis={axis}")
        }
        Op::Transpose(axes)
        | Op::Broadcast { axes, .. }
        | Op::Reverse(axes)
        | Op::Gather(axes)
        | Op::IndexedUpdate { axes, .. }
        | Op::Reduce(_, axes) => list(f, "axes", axes),
        Op::Slice { starts, strides, .. } => {
            list(f, "starts", starts)?;
            list(f, "strides", strides)
        }
        Op::Pad(padding) => write_padding(f, padding),
        Op::Window { dims, strides, dilations } => {
            list(f, "sizes", dims)?;
            list(f, "strides", strides)?;
            list(f, "dilations", dilations)
        }
        Op::WindowScatter(spec) => {
            list(f, "sizes", &spec.dims)?;
            list(f, "strides", &spec.strides)?;
            list(f, "dilations", &spec.dilations)?;
            write_padding(f, &spec.padding)
        }
        Op::Dot(dot) => {
            list(f, "left", &dot.contract[0])?;
            list(f, "right", &dot.contract[1])?;
            list(f, "left_batch", &dot.batch[0])?;
            list(f, "right_batch", &dot.batch[1])?;
            write!(f, " precision={}", dot.precision)
        }
        Op::Conv(conv) => {
            list(f, "strides", &conv.strides)?;
            write_padding(f, &conv.padding)?;
            list(f, "dilations", &conv.kernel_dilations)?;
            write!(
                f,
                " feature_groups={} batch_groups={}",
                conv.feature_groups, conv.batch_groups
            )?;
            write!(f, " precision={}", conv.precision)
        }
        Op::While { test, body } => write!(f, " test=@g{} body=@g{}", test.0, body.0),
        Op::Cond { then, otherwise } => write!(f, " then=@g{} else=@g{}", then.0, otherwise.0),
        Op::HostCall { id, results } => {
            write!(f, " id={id}")?;
            list(f, "results", results)
        }
        Op::Custom(custom) => write_custom(f, custom),
        Op::Result(index) => write!(f, " index={index}"),
        Op::Routine(routine) => match routine {
            Routine::Argsort { count } => write!(f, " count={count}"),
            Routine::Scan { op, axis } => write!(f, " op={op} axis={axis}"),
            Routine::Scatter { add } => write!(f, " add={add}"),
            Routine::Fft { inverse } => write!(f, " inverse={inverse}"),
            Routine::TriangularSolve { lower } => write!(f, " lower={lower}"),
            Routine::Qr { complete } | Routine::Svd { complete } => {
                write!(f, " complete={complete}")
            }
            Routine::Cholesky | Routine::Lu | Routine::Eigh => Ok(()),
        },
        Op::Parameter(_)
        | Op::Parts
        | Op::FromParts
        | Op::Unary(_)
        | Op::Binary(_)
        | Op::Compare(_)
        | Op::Select
        | Op::Convert(_)
        | Op::Bitcast(_)
        | Op::Reshape(_)
        | Op::DynamicSlice(_)
        | Op::UpdateSlice => Ok(()),
    }
}
