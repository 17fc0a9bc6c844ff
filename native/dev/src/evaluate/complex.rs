//! Complex ops, as real ops on the two parts.
//!
//! Movement, sums and products of two numbers are as exact as their real kin. What has tests of its
//! own, the transcendental functions and the special values of a quotient, is `Unknown` here.

use rexla_ir::{BinaryOp, CompareOp, DType, Literal, Op, ReduceOp, Routine, TensorType, UnaryOp};

use super::ops::{Tensor, apply_real};
use super::{Element, routine};
use crate::scalar::to_f64;

pub(super) type Complex = [Element; 2];

pub(super) fn apply(op: &Op, ty: &TensorType, args: &[&Tensor]) -> Tensor {
    let real = ty.with_dtype(ty.dtype.real());
    let parts: Vec<_> = args.iter().map(|arg| split(arg)).collect();
    let on_part = |op: &Op, part: usize| {
        apply_real(op, &real, &parts.iter().map(|pair| &pair[part]).collect::<Vec<_>>())
    };
    let partwise = |op: &Op| join(ty, [0, 1].map(|part| on_part(op, part)));
    let each = |rule: &dyn Fn(Complex, Complex) -> Complex| {
        let others = numbers(args[args.len() - 1]);
        let results = numbers(args[0]).iter().zip(others).map(|(&z, &w)| rule(z, w));
        let kept = if ty.dtype.is_complex() { 2 } else { 1 };
        let elements = results.flat_map(|parts| parts.into_iter().take(kept)).collect();
        Tensor { ty: ty.clone(), elements }
    };
    let zeros = || Tensor::cycling(&real, &[Element::Exact(Literal::int(real.dtype, 0))]);
    let convert = Op::Convert(real.dtype);
    match *op {
        Op::Convert(_) if !ty.dtype.is_complex() => on_part(op, 0),
        Op::Convert(_) if args[0].ty.dtype.is_complex() => partwise(&convert),
        Op::Convert(_) => join(ty, [on_part(&convert, 0), zeros()]),
        Op::Iota { .. } => join(ty, [on_part(op, 0), zeros()]),
        Op::Unary(UnaryOp::Abs) => each(&|z, _| [magnitude(z, real.dtype); 2]),
        Op::Binary(BinaryOp::Multiply) => each(&multiply),
        Op::Binary(BinaryOp::Divide) => each(&|z, w| divide(z, w, real.dtype)),
        Op::Compare(op) => {
            let both = if op == CompareOp::Equal { BinaryOp::And } else { BinaryOp::Or };
            each(&|z, w| [z[0].compare(op, w[0]).binary(both, z[1].compare(op, w[1])); 2])
        }
        Op::Dot(_) | Op::Conv(_) => {
            let product = |a: usize, b: usize| apply_real(op, &real, &[&parts[0][a], &parts[1][b]]);
            let sum = |op, terms: [Tensor; 2]| {
                apply_real(&Op::Binary(op), &real, &terms.each_ref()).map(Element::up_to_specials)
            };
            let re = sum(BinaryOp::Subtract, [product(0, 0), product(1, 1)]);
            join(ty, [re, sum(BinaryOp::Add, [product(0, 1), product(1, 0)])])
        }
        Op::Reduce(ReduceOp::Product, ref axes) => {
            turns(&Op::Reduce(ReduceOp::Sum, axes.clone()), ty, args[0])
        }
        Op::Routine(Routine::Scan { op: ReduceOp::Product, axis }) => {
            turns(&Op::Routine(Routine::Scan { op: ReduceOp::Sum, axis }), ty, args[0])
        }
        Op::Routine(Routine::Scan { .. } | Routine::Scatter { .. }) => partwise(op),
        Op::Routine(Routine::Fft { .. }) if !args[0].ty.dtype.is_complex() => {
            apply(op, ty, &[&join(ty, [args[0].clone(), zeros()])])
        }
        Op::Routine(other) => routine::apply(other, ty, args),
        Op::Unary(UnaryOp::Negate) | Op::Binary(BinaryOp::Add | BinaryOp::Subtract) => partwise(op),
        Op::Unary(_) | Op::Binary(_) => Tensor::cycling(ty, &[Element::Unknown]),
        _ => partwise(op),
    }
}

pub(super) fn numbers(tensor: &Tensor) -> &[Complex] {
    tensor.elements.as_chunks().0
}

/// A real tensor, such as a condition or an index, serves for both parts.
fn split(tensor: &Tensor) -> [Tensor; 2] {
    [0, 1].map(|part| match tensor.ty.dtype.is_complex() {
        true => Tensor {
            ty: tensor.ty.with_dtype(tensor.ty.dtype.real()),
            elements: numbers(tensor).iter().map(|z| z[part]).collect(),
        },
        false => tensor.clone(),
    })
}

fn join(ty: &TensorType, [re, im]: [Tensor; 2]) -> Tensor {
    let elements = re.elements.into_iter().zip(im.elements).flat_map(|(re, im)| [re, im]).collect();
    Tensor { ty: ty.clone(), elements }
}

/// The parts, if they are exact and their squares are far from the limits of `f32`.
pub(super) fn moderate(z: Complex) -> Option<[f64; 2]> {
    let [re, im] = [to_f64(z[0].exact()?), to_f64(z[1].exact()?)];
    let size = re.hypot(im);
    (size == 0.0 || (1e-15..1e15).contains(&size)).then_some([re, im])
}

fn magnitude(z: Complex, dtype: DType) -> Element {
    let size = moderate(z).map(|[re, im]| re.hypot(im));
    size.map_or(Element::Unknown, |size| Element::around(dtype, size, 4.0 * size))
}

/// The schoolbook formula, but that an imaginary part of 0 may win over an infinity or a NaN.
fn multiply([a, b]: Complex, [c, d]: Complex) -> Complex {
    let times = |x: Element, y| x.binary(BinaryOp::Multiply, y);
    let re = times(a, c).binary(BinaryOp::Subtract, times(b, d));
    let im = times(a, d).binary(BinaryOp::Add, times(b, c));
    let has_no_zero = [b, d].iter().all(|im| im.exact().is_some_and(|im| to_f64(im) != 0.0));
    [re, im].map(|part| if part.is_nan() && !has_no_zero { Element::Unknown } else { part })
}

/// Eight roundings of the quotient's magnitude on the device, and as many here.
fn divide(z: Complex, w: Complex, dtype: DType) -> Complex {
    let (Some([a, b]), Some([c, d])) = (moderate(z), moderate(w)) else {
        return [Element::Unknown; 2];
    };
    let [re, im] = [a * c + b * d, b * c - a * d].map(|part| part / (c * c + d * d));
    [re, im].map(|part| Element::around(dtype, part, 16.0 * re.hypot(im)))
}

/// A reduction or a scan by products, where each factor is 1, i, -1 or -i: quarter turns add up.
fn turns(sum: &Op, ty: &TensorType, factors: &Tensor) -> Tensor {
    const UNITS: [[f64; 2]; 4] = [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]];
    let count = |&z: &Complex| {
        let turns = UNITS.iter().position(|&unit| moderate(z) == Some(unit));
        turns.map_or(Element::Unknown, |n| Element::Exact(Literal::int(DType::U32, n as i64)))
    };
    let elements = numbers(factors).iter().map(count).collect();
    let counts = Tensor { ty: factors.ty.with_dtype(DType::U32), elements };
    let totals = apply_real(sum, &ty.with_dtype(DType::U32), &[&counts]);
    let unit = |part: usize| {
        let of = |n: Literal| Element::around(ty.dtype, UNITS[n.bits as usize % 4][part], 0.0);
        totals.map(|total| total.exact().map_or(Element::Unknown, of))
    };
    join(ty, [unit(0), unit(1)])
}
