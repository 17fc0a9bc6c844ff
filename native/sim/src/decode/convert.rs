//! `cvt`, between every pair of integer and floating-point types of 8 bits or more.
//!
//! A rounding modifier is required exactly where the ISA requires one, and refused elsewhere.

use super::Decoder;
use super::float::{ROUNDINGS, rounding};
use crate::ptx::Checked;
use crate::ptx::flat::Arg;
use crate::ptx::types::Type;
use crate::softfloat::{Format, Rounding, Value};

const SOURCES: &str = "u8 u16 u32 u64 s8 s16 s32 s64 f16 bf16 f32 f64";
const RESULTS: &str = "u8 u16 u32 u64 s8 s16 s32 s64 f16 bf16 f32 f64 f16x2 bf16x2 tf32";
const TO_INTEGRAL: &str = "rni rzi rmi rpi";

fn integral(number: f64, mode: Rounding) -> f64 {
    match mode {
        Rounding::Zero => number.trunc(),
        Rounding::Down => number.floor(),
        Rounding::Up => number.ceil(),
        _ => number.round_ties_even(),
    }
}

impl Decoder<'_> {
    pub(super) fn convert(&mut self) -> Checked {
        if self
            .modifiers
            .iter()
            .filter(|name| RESULTS.split(' ').any(|known| known == **name))
            .count()
            != 2
        {
            return self.refuse("these types are illegal or not implemented");
        }
        let (to, from) = (self.ty(RESULTS)?, self.ty(SOURCES)?);
        let reads_special = self.instruction.args.iter().any(|arg| matches!(arg, Arg::Special(_)));
        if reads_special && to.format().is_some() {
            return self.refuse("a special or undeclared register cannot be converted to a float");
        }
        match (to.format(), from.format()) {
            (Some(Format::BF16 | Format::TF32), Some(Format::F32)) => self.needs(70, 80)?,
            (Some(Format::F32), Some(Format::BF16)) => self.needs(71, 80)?,
            (Some(Format::BF16), _) | (_, Some(Format::BF16)) => self.needs(78, 90)?,
            _ => {}
        }
        if to.is_packed() || to.format() == Some(Format::TF32) {
            self.needs(70, 80)?;
            if from != Type::F32 {
                return self.refuse("the source must be .f32");
            }
        }
        let has_bf16 = [to, from].iter().any(|ty| ty.format() == Some(Format::BF16));
        if has_bf16 && (to.bits == 8 || from.bits == 8 || self.modifiers.contains(&"sat")) {
            return self.refuse(".bf16 converts neither with .sat nor with an 8-bit type");
        }
        let can_flush = (to == Type::F32 || from == Type::F32)
            && !to.is_packed()
            && to.format() != Some(Format::TF32);
        let flushes = can_flush
            && if from.format() == Some(Format::BF16) {
                self.flag_since("ftz", 78, 90)?
            } else {
                self.flag("ftz")
            };
        match (to.format(), from.format()) {
            (None, None) => self.between_integers(to, from),
            (None, Some(format)) => self.float_to_integer(to, from, format, flushes),
            (Some(result), Some(source)) => {
                self.between_floats((to, result), (from, source), flushes)
            }
            (Some(format), None) => {
                let (mode, saturates) = (rounding(self.required(ROUNDINGS)?), self.flag("sat"));
                self.compute(to, &[from], move |[a, ..]| {
                    let bits = format.round(Value::integer(from.integer(a)), mode);
                    if saturates { format.saturate(bits) } else { bits }
                })
            }
        }
    }

    fn between_integers(&mut self, to: Type, from: Type) -> Checked {
        let (least, greatest) = to.range();
        let can_overflow = from.range().0 < least || from.range().1 > greatest;
        let saturates = can_overflow && self.flag("sat");
        self.compute(to, &[from], move |[a, ..]| {
            if saturates { from.integer(a).clamp(least, greatest) as u64 } else { a }
        })
    }

    fn float_to_integer(&mut self, to: Type, from: Type, format: Format, flushes: bool) -> Checked {
        let mode = rounding(self.required(TO_INTEGRAL)?);
        // The result saturates with or without the modifier.
        self.flag("sat");
        let (least, greatest) = to.range();
        let nan = if from == Type::F64 || to.bits == 64 { 1 << (to.bits - 1) } else { 0 };
        self.compute(to, &[from], move |[a, ..]| match format.to_f64(format.flush(a, flushes)) {
            number if number.is_nan() => nan,
            number => (integral(number, mode) as i128).clamp(least, greatest) as u64,
        })
    }

    fn between_floats(
        &mut self,
        (to, result): (Type, Format),
        (from, source): (Type, Format),
        flushes: bool,
    ) -> Checked {
        let from_single = from == Type::F32 && to.format() != Some(Format::F32) && to != Type::F64;
        let rectifies = from_single && self.flag_since("relu", 70, 80)?;
        let stays_finite = from_single && self.flag_since("satfinite", 81, 0)?;
        let saturates = matches!(result, Format::F16 | Format::F32 | Format::F64)
            && !to.is_packed()
            && self.flag("sat");
        let to_integral = if to == from { self.choice(TO_INTEGRAL).map(rounding) } else { None };
        let mode = rounding(match result {
            Format::TF32 if stays_finite && !rectifies => self.required("rna")?,
            Format::TF32 if rectifies || !self.flag("rna") => {
                self.needs(78, 90).and_then(|()| self.required("rn rz"))?
            }
            Format::TF32 => "rna",
            _ if to.is_packed() || rectifies || stays_finite => self.required("rn rz")?,
            _ if to.bits < from.bits => self.required(ROUNDINGS)?,
            _ if to != from && (to.bits == from.bits || source == Format::BF16) => {
                self.choice(ROUNDINGS).unwrap_or("rn")
            }
            _ => "rn",
        });
        let one = move |a: u64| {
            let a = source.flush(a, flushes && source == Format::F32);
            let bits = match (to_integral, source, result) {
                (_, Format::F32, Format::F64) if source.is_nan(a) => {
                    a >> 31 << 63 | 0x7FF8 << 48 | (a & 0x7F_FFFF) << 29
                }
                (_, Format::F64, Format::F32) if source.is_nan(a) => {
                    a >> 63 << 31 | 0x7FC0_0000 | a >> 29 & 0x7F_FFFF
                }
                (Some(mode), ..) => result.nearest(integral(source.to_f64(a), mode)),
                (None, ..) => result.round(source.value(a), mode),
            };
            let bits = result.flush(bits, flushes && result == Format::F32);
            let bits =
                bits - u64::from(stays_finite && result.magnitude(bits) == result.infinity());
            if saturates {
                result.saturate(bits)
            } else if rectifies {
                result.relu(bits)
            } else {
                bits
            }
        };
        match result {
            _ if to.is_packed() => {
                self.compute(to, &[from, from], move |[high, low, ..]| one(high) << 16 | one(low))
            }
            Format::TF32 => self.compute(to, &[from], move |[a, ..]| one(a) << 13),
            _ => self.compute(to, &[from], move |[a, ..]| one(a)),
        }
    }
}
