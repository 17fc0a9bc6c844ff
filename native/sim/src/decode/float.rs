//! Floating-point arithmetic, from half to double precision.
//!
//! IEEE operations are exact in every rounding mode. An approximate one gives the nearest value to
//! the host's double-precision result, which is within the ISA's bound but not a card's own bits.

use super::Decoder;
use crate::exec::program::Scalar;
use crate::ptx::Checked;
use crate::ptx::types::Type;
use crate::softfloat::{Format, Rounding, Value};

const EVERY_FLOAT: &str = "f16 f16x2 bf16 bf16x2 f32 f64";
pub const ROUNDINGS: &str = "rn rz rm rp";

/// A number of operands, and the result from them.
type Operation = (usize, Scalar);
/// A result before it is rounded.
type Exact = fn([Value; 3], Rounding) -> Value;

/// The mode of `.rn` or `.rni`, and so on.
pub fn rounding(name: &str) -> Rounding {
    match name {
        "rz" | "rzi" => Rounding::Zero,
        "rm" | "rmi" => Rounding::Down,
        "rp" | "rpi" => Rounding::Up,
        "rna" => Rounding::NearestAway,
        _ => Rounding::NearestEven,
    }
}

/// Applies `operation` to each half of a packed type, or to the one value of another.
pub fn each_half(ty: Type, operands: [u64; 4], operation: impl Fn([u64; 4]) -> u64) -> u64 {
    if !ty.is_packed() {
        return operation(operands);
    }
    operation(operands.map(|bits| bits & 0xFFFF)) | operation(operands.map(|bits| bits >> 16)) << 16
}

/// `min` or `max`: a number beats a NaN, and -0 is less than +0.
fn extreme(format: Format, a: u64, b: u64, greatest: bool) -> u64 {
    match (format.is_nan(a), format.is_nan(b)) {
        (true, true) => format.nan(),
        (true, false) => b,
        (false, true) => a,
        _ if format.to_f64(a).total_cmp(&format.to_f64(b)).is_gt() == greatest => a,
        _ => b,
    }
}

impl Decoder<'_> {
    pub(super) fn float(&mut self) -> Checked {
        let ty = self.ty(match self.name {
            "sin" | "cos" | "lg2" => "f32",
            "ex2" | "tanh" => "f16 f16x2 bf16 bf16x2 f32",
            "mad" | "div" | "rcp" | "sqrt" | "rsqrt" | "copysign" => "f32 f64",
            _ => EVERY_FLOAT,
        })?;
        let format = ty.format().expect("a float type");
        match (self.name, format) {
            ("add" | "sub" | "mul" | "ex2" | "tanh", Format::BF16) => self.needs(78, 90)?,
            ("tanh", _) | ("ex2", Format::F16) => self.needs(70, 75)?,
            (_, Format::BF16) | ("min" | "max", Format::F16) => self.needs(70, 80)?,
            ("abs", Format::F16) => self.needs(65, 53)?,
            ("neg", Format::F16) => self.needs(60, 53)?,
            (_, Format::F16) => self.needs(42, 53)?,
            _ => {}
        }
        let approximate = match self.name {
            "sin" | "cos" | "lg2" | "ex2" | "tanh" | "rsqrt" => {
                self.required("approx").map(|_| true)?
            }
            "rcp" => self.flag("approx"),
            "sqrt" | "div" => format == Format::F32 && self.flag("approx"),
            _ => false,
        };
        let flushes = match (self.name, format) {
            ("tanh" | "copysign", _) | ("ex2", Format::F16) => false,
            ("ex2", Format::BF16) => self.required("ftz").map(|_| true)?,
            ("rcp", Format::F64) if approximate => self.required("ftz").map(|_| true)?,
            ("rsqrt" | "rcp", _) | (_, Format::F32 | Format::F16) => self.flag("ftz"),
            _ => false,
        };
        let (arity, operation) = match self.name {
            _ if approximate => self.approximation(format, flushes),
            "min" | "max" => self.extremum(format)?,
            "abs" | "neg" | "copysign" => self.sign_change(format),
            _ => self.arithmetic(ty, format)?,
        };
        let sums = matches!(self.name, "add" | "sub" | "mul" | "fma" | "mad");
        let saturates = sums && matches!(format, Format::F32 | Format::F16) && self.flag("sat");
        let rectifies =
            self.name == "fma" && ty.is_half() && !saturates && self.flag_since("relu", 70, 80)?;
        self.compute(ty, &[ty; 3][..arity], move |operands| {
            each_half(ty, operands, |operands| {
                let result = format
                    .flush(operation(operands.map(|bits| format.flush(bits, flushes))), flushes);
                if saturates {
                    format.saturate(result)
                } else if rectifies {
                    format.relu(result)
                } else {
                    result
                }
            })
        })
    }

    fn arithmetic(&mut self, ty: Type, format: Format) -> Checked<Operation> {
        let modes = if ty.is_half() { "rn" } else { ROUNDINGS };
        let mode = rounding(match self.name {
            "add" | "sub" | "mul" => self.choice(modes).unwrap_or("rn"),
            "div" if format == Format::F32 => self.required("rn rz rm rp full approx")?,
            _ => self.required(modes)?,
        });
        let (arity, exact): (usize, Exact) = match self.name {
            "add" => (2, |[a, b, _], mode| a.plus(b, mode)),
            "sub" => (2, |[a, b, _], mode| a.plus(b.negated(), mode)),
            "mul" => (2, |[a, b, _], _| a.times(b)),
            "div" => (2, |[a, b, _], _| a.over(b)),
            "rcp" => (1, |[a, ..], _| Value::integer(1).over(a)),
            "sqrt" => (1, |[a, ..], _| a.sqrt()),
            _ => (3, |[a, b, c], mode| a.times(b).plus(c, mode)),
        };
        let operation = move |[a, b, c, _]: [u64; 4]| {
            // Only double precision keeps the payload of a NaN.
            match [a, b, c].into_iter().find(|&bits| format == Format::F64 && format.is_nan(bits)) {
                Some(nan) => nan | 1 << 51,
                None => format.round(exact([a, b, c].map(|bits| format.value(bits)), mode), mode),
            }
        };
        Ok((arity, Box::new(operation)))
    }

    fn approximation(&self, format: Format, flushes: bool) -> Operation {
        let function: fn(f64, f64) -> f64 = match self.name {
            "sin" => |a, _| a.sin(),
            "cos" => |a, _| a.cos(),
            "lg2" => |a, _| a.log2(),
            "ex2" => |a, _| a.exp2(),
            "tanh" => |a, _| a.tanh(),
            "rcp" => |a, _| a.recip(),
            "sqrt" => |a, _| a.sqrt(),
            "rsqrt" => |a, _| a.sqrt().recip(),
            // A product with the reciprocal, which is flushed when it is subnormal.
            _ => |a, b| {
                if b.recip().abs() < f32::MIN_POSITIVE.into() {
                    a * 0f64.copysign(b)
                } else {
                    a / b
                }
            },
        };
        // The `.ftz.f64` forms read and write only the upper word.
        let kept = if format == Format::F64 && flushes { !0 << 32 } else { !0 };
        let operation = move |[a, b, ..]: [u64; 4]| {
            format.nearest(function(format.to_f64(a & kept), format.to_f64(b))) & kept
        };
        (if self.name == "div" { 2 } else { 1 }, Box::new(operation))
    }

    fn extremum(&mut self, format: Format) -> Checked<Operation> {
        let greatest = self.name == "max";
        let keeps_nan = format != Format::F64 && self.flag_since("NaN", 70, 80)?;
        let by_magnitude = format != Format::F64
            && self.flag_since("xorsign", 72, 86)?
            && self.required("abs").map(|_| true)?;
        let operation = move |[a, b, ..]: [u64; 4]| {
            if keeps_nan && (format.is_nan(a) || format.is_nan(b)) {
                return format.nan();
            }
            if !by_magnitude {
                return extreme(format, a, b, greatest);
            }
            let result = extreme(format, format.magnitude(a), format.magnitude(b), greatest);
            if format.is_nan(result) { result } else { result | (a ^ b) & format.sign() }
        };
        Ok((2, Box::new(operation)))
    }

    /// The ISA leaves the NaN that `abs` and `neg` return unspecified, so it is the canonical one.
    fn sign_change(&self, format: Format) -> Operation {
        let unless_nan = move |bits| {
            if format != Format::F64 && format.is_nan(bits) { format.nan() } else { bits }
        };
        match self.name {
            "abs" => (1, Box::new(move |[a, ..]| unless_nan(format.magnitude(a)))),
            "neg" => (1, Box::new(move |[a, ..]| unless_nan(a ^ format.sign()))),
            _ => (
                2,
                Box::new(move |[sign, value, ..]| sign & format.sign() | format.magnitude(value)),
            ),
        }
    }
}
