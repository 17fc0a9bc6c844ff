//! Householder QR of complex and of skinny matrices, and in regions.
//!
//! One loop reflects the matrix into `r` and keeps the reflectors. A second applies
//! them backwards to as many columns of the identity as `q` has, so a tall matrix needs no square.
//!
//! Reflector `k` is a column `v` that is zero above row `k`, and has `|v|² = 2 |v[k]|`. It stands for
//! `I - v v^H / |v[k]|`.

use rexla_ir::{Number, ReduceOp, UnaryOp};

use super::tensor::{Tensor, repeat};

/// In a unit vector, an element below this counts for nothing, and may lack the digits for a phase.
const NEGLIGIBLE: Number = Number::Float(1e-30);

pub(super) fn qr(a: Tensor, complete: bool) -> [Tensor; 2] {
    let ([batch, m, n], dtype) = (a.dims(), a.dtype());
    let steps = m.min(n);
    let kept = if complete { m } else { steps };

    let reflectors = a.scope.fill(dtype, &[batch, m, steps], Number::Int(0));
    let [r, reflectors] = repeat(steps, [a, reflectors], |k, [r, reflectors]| {
        let v = reflector(r.column(k), k);
        [reflect(r, v, k), reflectors.put(2, k, v)]
    });

    // Each reflection left this phase on the diagonal. It moves from a row of `r` to a column of `q`.
    let [i, _] = reflectors.slice(2, 0, 1).coordinates();
    let phases = i.lt(steps).select(-phase(reflectors.elements(i, i)), 1);

    let r = r.slice(1, 0, kept);
    let [i, j] = r.coordinates();
    let turned = phases.slice(1, 0, kept).conjugate() * r;
    let r = i.lt(j).select(turned, i.eq(j).select(r.abs().convert(dtype), 0));

    let [i, j] = phases.broadcast(&[batch, m, kept]).coordinates();
    let [q, _] =
        repeat(steps, [i.eq(j).select(phases, 0), reflectors], |iteration, [q, reflectors]| {
            let k = -iteration + (steps - 1);
            [reflect(q, reflectors.column(k), k), reflectors]
        });
    [q, r]
}

/// The reflector that clears `column` below row `k`. Scaling keeps the squares in range, and moving
/// away from the element at `k` avoids cancellation.
fn reflector<'s>(column: Tensor<'s>, k: Tensor<'s>) -> Tensor<'s> {
    let [i, _] = column.coordinates();
    let x = i.ge(k).select(column, 0);
    let largest = x.abs().reduce(ReduceOp::Max, 1).broadcast(&x.dims::<3>());
    let x = largest.eq(0).select(i.eq(k).convert(x.dtype()), x.over_real(largest));
    let unit = x.over_real((x.abs() * x.abs()).reduce(ReduceOp::Sum, 1).unary(UnaryOp::Sqrt));
    i.eq(k).select(unit + phase(unit), unit)
}

fn reflect<'s>(a: Tensor<'s>, v: Tensor<'s>, k: Tensor<'s>) -> Tensor<'s> {
    let along = (v.conjugate() * a).reduce(ReduceOp::Sum, 1);
    a - v * along.over_real(v.row(k).broadcast(&along.dims::<3>()).abs())
}

fn phase(x: Tensor) -> Tensor {
    x.abs().gt(NEGLIGIBLE).select(x.over_real(x.abs()), 1)
}
