//! `z` to the power `w`.
//!
//! A small whole exponent gives plain products, with the same bits whether it is a constant or not.
//! Any other multiplies the error of `log z` by `w`, so that work is done in `f64` for both types.

use rexla_ir::graph::Builder;
use rexla_ir::{DType, NodeId, TensorType};

use super::arithmetic::{Complex, complex};
use super::elementwise::write_complex;
use super::exponential::log;
use super::{convert, uniform_value};
use crate::rewrite::Result;

type Product = fn(Complex) -> Complex;

const PRODUCTS: [(f64, Product); 6] = [
    (-1.0, |z| z.constant(1.0) / z),
    (0.0, |z| z.constant(1.0)),
    (1.0, |z| z),
    (2.0, |z| z * z),
    (3.0, |z| z * z * z),
    (4.0, |z| (z * z) * (z * z)),
];

pub(super) fn pow(builder: &mut Builder, [z, w]: [NodeId; 2], ty: &TensorType) -> Result<NodeId> {
    let exponent = builder.split_complex(w)?.map(|part| uniform_value(builder, part));
    if let Some((_, product)) = PRODUCTS.iter().find(|(n, _)| exponent == [Some(*n), Some(0.0)]) {
        return write_complex(builder, [z], |[z]| product(z));
    }
    let wide = ty.with_dtype(DType::C128);
    let args = [convert(builder, z, &wide)?, convert(builder, w, &wide)?];
    let general = write_complex(builder, args, |[z, w]| polar(z, w))?;
    let general = convert(builder, general, ty)?;
    write_complex(builder, [z, w, general], |[z, w, general]| {
        PRODUCTS.iter().fold(general, |power, (n, product)| {
            power.unless(w.re.eq(*n) & w.im.eq(0.0), product(z))
        })
    })
}

/// `e^(w log z)`, or the real power where there is one.
fn polar<'a>(z: Complex<'a>, w @ Complex { re: c, im: d }: Complex<'a>) -> Complex<'a> {
    let is_real = z.im.eq(0.0) & d.eq(0.0) & (z.re.ge(0.0) | c.floor().eq(c));
    let exponent = w * log(z);
    // A real power keeps the digits that the logarithm of a large or a small number loses.
    let power = is_real.select(z.re, z.abs()).pow(c);
    let length = (d.eq(0.0) & z.headroom().eq(1.0)).select(power, exponent.re.exp());
    let (cos, sin) = (exponent.im.cos(), exponent.im.sin());
    complex(cos.weighted(length), length.weighted(sin).or_zero(length.eq(0.0), 0.0))
        .unless(z.extent().eq(0.0) & d.abs().gt(0.0), z.constant(0.0))
        .unless(is_real, complex(power, c.constant(0.0)))
}
