//! The routines. Sorts, scans and scatters are as exact as the ops they are made of.
//!
//! The factorisations have tests of their own, and are `Unknown` here.

use rexla_ir::{BinaryOp, Literal, ReduceOp, Routine, TensorType, UnaryOp};

use super::accumulate::{self, Accumulator};
use super::ops::Tensor;
use super::{Element, complex};
use crate::scalar::{to_f64, to_int};

/// A routine that has one result. Only the transform takes complex operands.
pub(super) fn apply(routine: Routine, ty: &TensorType, args: &[&Tensor]) -> Tensor {
    let elements = match routine {
        Routine::Argsort { count } => {
            let rows = args[0].elements.chunks(last_extent(&args[0].ty));
            rows.flat_map(|keys| argsort(keys, count as usize, ty)).collect()
        }
        Routine::Scan { op, axis } => scan(op, axis, args[0]),
        Routine::Scatter { add } => scatter(add, args[0], args[1], args[2]),
        Routine::Fft { inverse } => {
            let rows = complex::numbers(args[0]).chunks(last_extent(ty));
            rows.flat_map(|row| transform(row, inverse, ty)).flatten().collect()
        }
        Routine::TriangularSolve { lower } if ty.dtype.is_float() => solve(lower, args[0], args[1]),
        _ => return Tensor::cycling(ty, &[Element::Unknown]),
    };
    Tensor { ty: ty.clone(), elements }
}

fn last_extent(ty: &TensorType) -> usize {
    ty.dims[ty.rank() - 1] as usize
}

fn argsort(keys: &[Element], count: usize, ty: &TensorType) -> Vec<Element> {
    let pairs = keys.iter().zip(0..).map(|(key, position)| Some((key.exact()?.bits, position)));
    let Some(mut pairs) = pairs.collect::<Option<Vec<_>>>() else {
        return vec![Element::Unknown; count];
    };
    pairs.sort_unstable();
    pairs[..count].iter().map(|&(_, at)| Element::Exact(Literal::int(ty.dtype, at))).collect()
}

fn scan(op: ReduceOp, axis: usize, a: &Tensor) -> Vec<Element> {
    let inner = a.ty.dims[axis + 1..].iter().product::<i64>() as usize;
    let mut elements = a.elements.clone();
    for block in elements.chunks_mut(a.ty.dims[axis] as usize * inner) {
        for first in 0..inner {
            let mut running = Accumulator::new(op, a.ty.dtype);
            for element in block[first..].iter_mut().step_by(inner) {
                running.push(*element);
                *element = running.value();
            }
        }
    }
    elements
}

fn scatter(add: bool, a: &Tensor, positions: &Tensor, updates: &Tensor) -> Vec<Element> {
    let width = last_extent(&a.ty);
    let mut terms: Vec<_> = a.elements.iter().map(|&element| vec![element]).collect();
    for (position, update) in positions.elements.iter().zip(updates.elements.chunks(width)) {
        let Some(row) = position.exact().map(to_int) else {
            return vec![Element::Unknown; terms.len()];
        };
        if (0..a.ty.dims[0].into()).contains(&row) {
            terms[row as usize * width..].iter_mut().zip(update).for_each(|(to, &x)| to.push(x));
        }
    }
    let result = |terms: &Vec<Element>| match add {
        true => accumulate::reduce(ReduceOp::Sum, a.ty.dtype, terms.iter().copied()),
        false => terms[terms.len() - 1],
    };
    terms.iter().map(result).collect()
}

/// The sum of the definition. A fast transform errs by a few roundings of the result's Euclidean
/// norm in each of its `log n` stages, and a length with large factors takes three transforms.
fn transform(row: &[complex::Complex], inverse: bool, ty: &TensorType) -> Vec<complex::Complex> {
    let n = row.len();
    let Some(row) = row.iter().map(|&z| complex::moderate(z)).collect::<Option<Vec<_>>>() else {
        return vec![[Element::Unknown; 2]; n];
    };
    let (turn, scale) = if inverse { (1.0, 1.0 / n as f64) } else { (-1.0, 1.0) };
    let angle = |k| turn * std::f64::consts::TAU * k as f64 / n as f64;
    let roots: Vec<_> = (0..n).map(|k| angle(k).sin_cos()).collect();
    let norm = (n as f64 * row.iter().flatten().map(|part| part * part).sum::<f64>()).sqrt();
    let roundings = 6.0 * (2.0 + (n as f64).log2()) * norm * scale;
    let bin = |k: usize| {
        let sum = row.iter().enumerate().fold([0.0; 2], |[re, im], (j, [a, b])| {
            let (sine, cosine) = roots[j * k % n];
            [re + a * cosine - b * sine, im + a * sine + b * cosine]
        });
        sum.map(|part| Element::around(ty.dtype, part * scale, roundings))
    };
    (0..n).map(bin).collect()
}

/// Substitution. Methods agree only where nothing rounds, so the rest is `Unknown`.
fn solve(lower: bool, a: &Tensor, b: &Tensor) -> Vec<Element> {
    let (n, m) = (last_extent(&a.ty), last_extent(&b.ty));
    let one = Element::Exact(Literal::int(b.ty.dtype, 1));
    let mut elements = b.elements.clone();
    for (a, x) in a.elements.chunks(n * n).zip(elements.chunks_mut(n * m)) {
        let row = |step: usize| if lower { step } else { n - 1 - step };
        let mut is_exact = true;
        for (step, column) in (0..n).flat_map(|step| (0..m).map(move |column| (step, column))) {
            let (i, at) = (row(step), row(step) * m + column);
            let term = |j: usize| (a[i * n + j].unary(UnaryOp::Negate), x[j * m + column]);
            let rest =
                accumulate::dot(b.ty.dtype, (0..step).map(row).map(term).chain([(x[at], one)]));
            x[at] = rest.binary(BinaryOp::Divide, a[i * n + i]).up_to_specials();
            let halves = |pivot| [0.5, 1.0, 2.0].contains(&to_f64(pivot).abs());
            let is_plain =
                |x: Literal| to_f64(x) == 0.0 || (1e-15..1e15).contains(&to_f64(x).abs());
            let is_zero = rest.corners().iter().map(|&end| to_f64(end)).eq([0.0; 4]);
            is_exact &= (is_zero || rest.exact().is_some_and(is_plain))
                && a[i * n + i].exact().is_some_and(halves);
        }
        if !is_exact {
            x.fill(Element::Unknown);
        }
    }
    elements
}
