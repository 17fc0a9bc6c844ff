//! Tables of roots of unity in scratch memory, each filled by a launch of its own.

use std::f64::consts::FRAC_PI_2;

use rexla_ir::{DType, UnaryOp};

use crate::builder::Val;
use crate::index::div_ceil;
use crate::routine::number::Int;
use crate::routine::{Sequence, THREADS, Thread};
use crate::{Argument, Error};

/// The `count` first powers of `exp(-2πi step / whole)`.
pub fn powers(
    sequence: &mut Sequence,
    dtype: DType,
    count: i64,
    [step, whole]: [i64; 2],
) -> Result<Argument, Error> {
    table(sequence, dtype, count, |thread, at| [thread.extent(step) * at, thread.extent(whole)])
}

/// The twiddles of these stages. That of element `t` of butterfly `k` is at `t done + k`, so that
/// neighbouring threads read neighbours, and each stage's follow those of the one before.
pub fn of_stages(sequence: &mut Sequence, dtype: DType, stages: &[i64]) -> Result<Argument, Error> {
    table(sequence, dtype, stages.iter().product(), |thread, at| {
        let (mut done, mut angle) = (at.like(1), [at.like(0), at.like(1)]);
        for &radix in stages {
            let ((t, k), whole) = (at.div_rem(done), done * thread.extent(radix));
            angle = [(t * k).or_unless(t.ge(1), angle[0]), whole.or_unless(t.ge(1), angle[1])];
            done = whole;
        }
        angle
    })
}

/// `exp(-2πi turns / whole)` for the `angle` of each position, in parts of `dtype`. Angles are reduced
/// in integers and evaluated in `f64`, so the roots are exact at quarter turns.
fn table(
    sequence: &mut Sequence,
    dtype: DType,
    count: i64,
    angle: impl for<'a> FnOnce(Thread<'a>, Int<'a>) -> [Int<'a>; 2],
) -> Result<Argument, Error> {
    let table = sequence.scratch(dtype, 2 * count);
    sequence.launch("roots", div_ceil(count, THREADS), |thread| {
        let (b, at) = (thread.b, thread.in_grid());
        let to = b.buffer_parameter(table.clone(), dtype);
        let [turns, whole] = angle(thread, at).map(|it| it.to(DType::S64));
        let fourfold = turns * 4;
        let quarters = (fourfold + whole.split(2).0).div_rem(whole).0;
        let [rest, whole] = [fourfold - quarters * whole, whole]
            .map(|it| b.op("cvt.rn.f64.s64", DType::F64, &[&it.value]));
        let angle = b.mul(b.typed("div.rn", &[rest, whole]), Val::float(DType::F64, FRAC_PI_2));
        let [cos, sin] = [UnaryOp::Cos, UnaryOp::Sin].map(|op| b.unary(op, angle));
        // The imaginary part is the cosine too, a quarter of a turn later.
        let root = [quarters, quarters + 1].map(|quarters| {
            let value = b.select((quarters & 1).eq(0), cos, sin);
            let value =
                b.select(((quarters + 1) & 2).eq(0), value, b.unary(UnaryOp::Negate, value));
            if dtype == DType::F64 { value } else { b.op("cvt.rn.f32.f64", dtype, &[&value]) }
        });
        b.store(to, &at.places(2, at.lt(thread.extent(count))), &root);
    })?;
    Ok(table)
}
