//! Each tensor op, as the element that its result has at one point.

use std::cmp::Ordering;
use std::collections::HashMap;

use rexla_ir::graph::{Conv, Dot, Padding, WindowScatter};
use rexla_ir::{Dims, Literal, Op, ReduceOp, TensorType};

use super::{Element, accumulate, complex, routine};
use crate::scalar::{is_nan, order, to_int};
use crate::tensor::points;

pub(super) type Tensor = crate::Tensor<Element>;

/// The result, of the type `ty`, of an op that has one.
pub(crate) fn apply(op: &Op, ty: &TensorType, args: &[&Tensor]) -> Tensor {
    let is_complex = ty.dtype.is_complex() || args.iter().any(|arg| arg.ty.dtype.is_complex());
    match op {
        Op::Const(_, bytes) => crate::Tensor::from_bytes(ty, bytes).map(Element::Exact),
        Op::Reshape(_) | Op::Parts | Op::FromParts => {
            Tensor { ty: ty.clone(), elements: args[0].elements.clone() }
        }
        _ if is_complex => complex::apply(op, ty, args),
        _ => apply_real(op, ty, args),
    }
}

pub(super) fn apply_real(op: &Op, ty: &TensorType, args: &[&Tensor]) -> Tensor {
    let each = |rule: &dyn Fn(Element, usize) -> Element| {
        let elements = args[0].elements.iter().enumerate().map(|(at, &a)| rule(a, at)).collect();
        Tensor { ty: ty.clone(), elements }
    };
    match *op {
        Op::Unary(op) => each(&|a, _| a.unary(op)),
        Op::Binary(op) => each(&|a, at| a.binary(op, args[1].elements[at])),
        Op::Compare(op) => each(&|a, at| a.compare(op, args[1].elements[at])),
        Op::Select => each(&|a, at| a.select(args[1].elements[at], args[2].elements[at])),
        Op::Convert(dtype) => each(&|a, _| a.convert(dtype)),
        Op::Bitcast(dtype) => each(&|a, _| a.bitcast(dtype)),
        Op::Routine(routine) => routine::apply(routine, ty, args),
        Op::IndexedUpdate { add, ref axes } => {
            indexed_update(add, axes, [args[0], args[1], args[2]])
                .unwrap_or_else(|| Tensor::cycling(ty, &[Element::Unknown]))
        }
        Op::WindowScatter(ref spec) => window_scatter(spec, [args[0], args[1], args[2]])
            .unwrap_or_else(|| Tensor::cycling(ty, &[Element::Unknown])),
        _ => Tensor::from_fn(ty, |point| element(op, ty, args, point).unwrap_or(Element::Unknown)),
    }
}

/// `None` where an index is not known.
fn element(op: &Op, ty: &TensorType, args: &[&Tensor], point: &[i64]) -> Option<Element> {
    Some(match (op, args) {
        (Op::Iota { axis, .. }, _) => Element::Exact(Literal::int(ty.dtype, point[*axis])),
        (Op::Transpose(axes), [a]) => a.at(&assemble(a, axes, point, &[])),
        (Op::Broadcast { axes, .. }, [a]) => {
            a.at(&each_axis(a, |i| if a.ty.dims[i] == 1 { 0 } else { point[axes[i]] }))
        }
        (Op::Slice { starts, strides, .. }, [a]) => {
            a.at(&each_axis(a, |i| starts[i] + point[i] * strides[i]))
        }
        (Op::Reverse(axes), [a]) => a.at(&each_axis(a, |i| {
            if axes.contains(&i) { a.ty.dims[i] - 1 - point[i] } else { point[i] }
        })),
        (Op::Pad(padding), [a, fill]) => {
            a.get(&each_axis(a, |i| unpad(padding[i], point[i]))).unwrap_or(fill.at(&[]))
        }
        (Op::Concat(axis), _) => {
            let mut point = Dims::from_slice(point);
            args.iter().find_map(|part| {
                let found = part.get(&point);
                point[*axis] -= part.ty.dims[*axis];
                found
            })?
        }
        (Op::Window { strides, dilations, .. }, [a]) => {
            let (position, offset) = point.split_at(a.ty.rank());
            a.at(&each_axis(a, |i| position[i] * strides[i] + offset[i] * dilations[i]))
        }
        (Op::DynamicSlice(dims), [a, starts @ ..]) => {
            let starts = clamped_starts(a, dims, starts)?;
            a.at(&each_axis(a, |i| starts[i] + point[i]))
        }
        (Op::UpdateSlice, [a, update, starts @ ..]) => {
            let starts = clamped_starts(a, &update.ty.dims, starts)?;
            update.get(&each_axis(a, |i| point[i] - starts[i])).unwrap_or(a.at(point))
        }
        (Op::Gather(axes), [a, indices]) => {
            let (entry, rest) = point.split_at(indices.ty.rank() - 1);
            let position = axes.iter().enumerate().map(|(at, &axis)| {
                clamp(indices.at(&[entry, &[at as i64]].concat()), a.ty.dims[axis] - 1)
            });
            a.at(&assemble(a, axes, &position.collect::<Option<Dims>>()?, rest))
        }
        (&Op::TakeAlongAxis(axis), [a, indices]) => {
            let along = clamp(indices.at(point), a.ty.dims[axis] - 1)?;
            a.at(&each_axis(a, |i| if i == axis { along } else { point[i] }))
        }
        (Op::Reduce(op, axes), [a]) => {
            let dims = extents(a, axes);
            let terms = points(&dims).map(|inner| a.at(&assemble(a, axes, &inner, point)));
            accumulate::reduce(*op, ty.dtype, terms)
        }
        (Op::Dot(spec), [a, b]) => dot(spec, [a, b], point),
        (Op::Conv(spec), [input, kernel]) => conv(spec, input, kernel, point),
        _ => unreachable!("{} with {} operands", op.name(), args.len()),
    })
}

fn each_axis(a: &Tensor, coordinate: impl Fn(usize) -> i64) -> Dims {
    (0..a.ty.rank()).map(coordinate).collect()
}

fn extents(a: &Tensor, axes: &[usize]) -> Dims {
    axes.iter().map(|&axis| a.ty.dims[axis]).collect()
}

/// The point of `a` with the coordinates `named` along `axes`, and `others` along the rest.
fn assemble(a: &Tensor, axes: &[usize], named: &[i64], others: &[i64]) -> Dims {
    let mut others = others.iter();
    let coordinate = |axis| match axes.iter().position(|&other| other == axis) {
        Some(at) => named[at],
        None => *others.next().expect("a coordinate for each axis"),
    };
    (0..a.ty.rank()).map(coordinate).collect()
}

/// The coordinate before padding. It is outside the operand for an element that padding added.
fn unpad(padding: Padding, coordinate: i64) -> i64 {
    let (spread, step) = (coordinate - padding.low, padding.interior + 1);
    if spread % step == 0 { spread / step } else { -1 }
}

fn clamp(index: Element, last: i64) -> Option<i64> {
    Some(to_int(index.exact()?).clamp(0, last.into()) as i64)
}

fn clamped_starts(whole: &Tensor, part: &[i64], starts: &[&Tensor]) -> Option<Dims> {
    (0..part.len()).map(|i| clamp(starts[i].at(&[]), whole.ty.dims[i] - part[i])).collect()
}

/// `None` unless each index is known.
fn indexed_update(
    add: bool,
    axes: &[usize],
    [a, indices, updates]: [&Tensor; 3],
) -> Option<Tensor> {
    let mut terms: HashMap<Dims, Vec<Element>> = HashMap::new();
    for point in points(&updates.ty.dims) {
        let index = |column| {
            Some(to_int(indices.at(&[point[0], column]).exact()?).clamp(-1, i64::MAX.into()) as i64)
        };
        let named = (0..axes.len() as i64).map(index).collect::<Option<Dims>>()?;
        terms.entry(assemble(a, axes, &named, &point[1..])).or_default().push(updates.at(&point));
    }
    Some(Tensor::from_fn(&a.ty, |point| match terms.get(point) {
        Some(all) if add => {
            accumulate::reduce(ReduceOp::Sum, a.ty.dtype, all.iter().copied().chain([a.at(point)]))
        }
        Some(all) => all[all.len() - 1],
        None => a.at(point),
    }))
}

/// `None` unless each window's extreme is known.
fn window_scatter(spec: &WindowScatter, [a, source, initial]: [&Tensor; 3]) -> Option<Tensor> {
    let loses = if spec.extreme == ReduceOp::Max { Ordering::Less } else { Ordering::Greater };
    let mut terms: HashMap<Dims, Vec<Element>> = HashMap::new();
    for window in points(&source.ty.dims) {
        let mut winner: Option<(Dims, Literal)> = None;
        for tap in points(&spec.dims) {
            let point = each_axis(a, |i| {
                unpad(spec.padding[i], window[i] * spec.strides[i] + tap[i] * spec.dilations[i])
            });
            let Some(element) = a.get(&point) else { continue };
            let element = element.exact()?;
            let is_beaten = |&(_, best): &(Dims, Literal)| {
                is_nan(element) || !is_nan(best) && order(element, best) != Some(loses)
            };
            if winner.as_ref().is_none_or(is_beaten) {
                winner = Some((point, element));
            }
        }
        if let Some((point, _)) = winner {
            terms.entry(point).or_default().push(source.at(&window));
        }
    }
    let (dtype, initial) = (source.ty.dtype, initial.at(&[]));
    Some(Tensor::from_fn(&a.ty.with_dtype(dtype), |point| match terms.get(point) {
        Some(won) => accumulate::reduce(ReduceOp::Sum, dtype, won.iter().copied().chain([initial])),
        None => initial,
    }))
}

fn dot(spec: &Dot, sides: [&Tensor; 2], point: &[i64]) -> Element {
    let (batch, free) = point.split_at(spec.batch[0].len());
    let free: [&[i64]; 2] = free.split_at(spec.free_axes(0, sides[0].ty.rank()).len()).into();
    let axes = [0, 1].map(|side| [&spec.batch[side][..], &spec.contract[side]].concat());
    let contracted = extents(sides[0], &spec.contract[0]);
    let pairs = points(&contracted).map(|inner| {
        let named: Dims = batch.iter().copied().chain(inner).collect();
        [0, 1].map(|i| sides[i].at(&assemble(sides[i], &axes[i], &named, free[i]))).into()
    });
    accumulate::dot(sides[0].ty.dtype, pairs)
}

fn conv(spec: &Conv, input: &Tensor, kernel: &Tensor, point: &[i64]) -> Element {
    let (feature, features, channels) = (point[1], kernel.ty.dims[0], kernel.ty.dims[1]);
    let run = |groups: i64| feature / (features / groups);
    let entry = run(spec.batch_groups) * (input.ty.dims[0] / spec.batch_groups) + point[0];
    let zero = Element::Exact(Literal::int(input.ty.dtype, 0));
    let pairs = points(&kernel.ty.dims[1..]).map(|tap| {
        let source = each_axis(input, |axis| match axis.checked_sub(2) {
            None if axis == 0 => entry,
            None => run(spec.feature_groups) * channels + tap[0],
            Some(i) => {
                let padded = point[axis] * spec.strides[i] + tap[i + 1] * spec.kernel_dilations[i];
                unpad(spec.padding[i], padded)
            }
        });
        (input.get(&source).unwrap_or(zero), kernel.at(&assemble(kernel, &[0], &[feature], &tap)))
    });
    accumulate::dot(input.ty.dtype, pairs)
}
