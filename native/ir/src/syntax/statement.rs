//! Turns one statement into its node.

use super::attributes::Attributes;
use super::{Attribute, Statement, composite, custom};
use crate::error::{Result, bail, ensure};
use crate::graph::{Builder, Conv, Dot, Origin};
use crate::{BinaryOp, CompareOp, GraphId, Literal, NodeId, Op, ReduceOp, Routine, UnaryOp};

pub(super) fn add(
    builder: &mut Builder,
    statement: &Statement,
    args: &[NodeId],
    graphs: &[GraphId],
) -> Result<NodeId> {
    let name = statement.op.as_str();
    if name != "result" {
        args.iter().try_for_each(|&id| builder.tensor(id).map(drop))?;
    }
    let rank = args.first().map_or(0, |&id| builder.ty(id).rank());
    let mut attributes = Attributes::new(statement, graphs);
    builder.set_origin(attributes.optional_int("origin")?.map(Origin));
    let id = match (name, args) {
        ("parameter", []) => builder.parameter(attributes.declared_type()?.clone())?,
        ("const", []) => constant(builder, &mut attributes)?,
        ("iota", []) => composite::iota(builder, &mut attributes)?,
        ("custom_call", _) => {
            builder.add(custom::op(builder.graph().types(args), &mut attributes)?, args)?
        }
        _ => match primitive(name, rank, &mut attributes)? {
            Some(op @ (Op::Binary(_) | Op::Compare(_) | Op::Select)) => {
                builder.elementwise(op, args)?
            }
            Some(op) => builder.add(op, args)?,
            None => composite::add(builder, name, args, &mut attributes)?,
        },
    };
    attributes.finish().map(|()| id)
}

/// `value` is one number for every element, a list of all elements, or their bytes.
fn constant(builder: &mut Builder, attributes: &mut Attributes) -> Result<NodeId> {
    let ty = attributes.declared_type()?;
    let bytes = match attributes.get("value") {
        Some(Attribute::Number(number)) => {
            return builder.fill(ty, *number);
        }
        Some(Attribute::Bytes(bytes)) => bytes[..].into(),
        Some(Attribute::List(items)) => {
            ensure!(
                items.len() as i64 == ty.elements(),
                "{} values do not make a {ty}",
                items.len()
            );
            let mut bytes = Vec::new();
            for item in items {
                let Attribute::Number(number) = item else { bail!("`value` takes numbers") };
                bytes.extend(Literal::new(ty.dtype, *number).to_bytes());
                bytes.resize(bytes.len().next_multiple_of(ty.dtype.bytes()), 0);
            }
            bytes.into()
        }
        _ => bail!("needs a `value`: a number, a list of numbers or bytes"),
    };
    builder.add(Op::Const(ty.clone(), bytes), &[])
}

/// The op with this name, if it is one of [`Op`]. `rank` is that of the first operand.
fn primitive(name: &str, rank: usize, attributes: &mut Attributes) -> Result<Option<Op>> {
    if let Some(op) = ReduceOp::from_name(name) {
        let mut axes = attributes.axes_or("axes", 0..rank)?;
        axes.sort_unstable();
        return Ok(Some(Op::Reduce(op, axes)));
    }
    let elementwise = (UnaryOp::from_name(name).map(Op::Unary))
        .or_else(|| BinaryOp::from_name(name).map(Op::Binary))
        .or_else(|| CompareOp::from_name(name).map(Op::Compare));
    Ok(Some(match name {
        "select" => Op::Select,
        "convert" => Op::Convert(attributes.declared_type()?.dtype),
        "bitcast" => Op::Bitcast(attributes.declared_type()?.dtype),
        "parts" => Op::Parts,
        "from_parts" => Op::FromParts,
        "reshape" => Op::Reshape(attributes.declared_type()?.dims.clone()),
        "transpose" => Op::Transpose(attributes.axes_or("axes", (0..rank).rev())?),
        "broadcast" => {
            let dims = attributes.declared_type()?.dims.clone();
            let axes = attributes.axes_or("axes", dims.len().saturating_sub(rank)..dims.len())?;
            Op::Broadcast { dims, axes }
        }
        "slice" => Op::Slice {
            starts: attributes.dims_or("starts", 0, rank)?,
            dims: attributes.declared_type()?.dims.clone(),
            strides: attributes.dims_or("strides", 1, rank)?,
        },
        "reverse" => Op::Reverse(attributes.axes_or("axes", 0..rank)?),
        "pad" => Op::Pad(attributes.padding(rank)?),
        "concatenate" => Op::Concat(attributes.int("axis")?),
        "window" => Op::Window {
            dims: attributes.dims("sizes")?,
            strides: attributes.dims_or("strides", 1, rank)?,
            dilations: attributes.dims_or("dilations", 1, rank)?,
        },
        "dynamic_slice" => Op::DynamicSlice(attributes.declared_type()?.dims.clone()),
        "update_slice" => Op::UpdateSlice,
        "gather" => Op::Gather(attributes.axes_or("axes", [0])?),
        "dot" => Op::Dot(Box::new(Dot {
            contract: [attributes.axes_or("left", [])?, attributes.axes_or("right", [])?],
            batch: [attributes.axes_or("left_batch", [])?, attributes.axes_or("right_batch", [])?],
            precision: attributes.precision()?,
        })),
        "conv" => {
            let space = rank.saturating_sub(2);
            Op::Conv(Box::new(Conv {
                strides: attributes.dims_or("strides", 1, space)?,
                padding: attributes.padding(space)?,
                kernel_dilations: attributes.dims_or("dilations", 1, space)?,
                feature_groups: attributes.optional_int("feature_groups")?.unwrap_or(1),
                batch_groups: attributes.optional_int("batch_groups")?.unwrap_or(1),
                precision: attributes.precision()?,
            }))
        }
        "while" => Op::While { test: attributes.graph("test")?, body: attributes.graph("body")? },
        "cond" => {
            Op::Cond { then: attributes.graph("then")?, otherwise: attributes.graph("else")? }
        }
        "host_call" => {
            Op::HostCall { id: attributes.int("id")?, results: attributes.types("results")? }
        }
        "result" => Op::Result(attributes.int("index")?),
        _ => return Ok(routine(name, attributes)?.map(Op::Routine).or(elementwise)),
    }))
}

/// `fft` and `triangular_solve` are composites, whose defaults give the plain routine.
fn routine(name: &str, attributes: &mut Attributes) -> Result<Option<Routine>> {
    Ok(Some(match name {
        "rank_keys" => Routine::Argsort { count: attributes.int("count")? },
        "scan" => Routine::Scan { op: attributes.reduction("op")?, axis: attributes.int("axis")? },
        "scatter_rows" => Routine::Scatter { add: attributes.flag("add")? },
        "cholesky" => Routine::Cholesky,
        "lu" => Routine::Lu,
        "qr" => Routine::Qr { complete: attributes.flag("complete")? },
        "eigh" => Routine::Eigh,
        "svd" => Routine::Svd { complete: attributes.flag("complete")? },
        _ => return Ok(None),
    }))
}
