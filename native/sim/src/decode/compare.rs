//! Comparison, selection and classification.

use std::cmp::Ordering;

use super::Decoder;
use crate::exec::program::Definedness;
use crate::exec::registers::Width;
use crate::ptx::Checked;
use crate::ptx::flat::Arg;
use crate::ptx::types::{Kind, Type};
use crate::softfloat::Format;

const SELECTABLE: &str = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64";
const COMPARABLE: &str = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64 f16 f16x2 bf16 bf16x2";

#[derive(Clone, Copy)]
struct Comparison {
    ty: Type,
    flushes: bool,
    /// The answer for less, equal, greater and unordered.
    answers: [bool; 4],
}

impl Comparison {
    /// Compares the operands, or the `half`th halves of packed ones.
    fn holds(self, a: u64, b: u64, half: u32) -> bool {
        let order = match self.ty.format() {
            None => Some(self.ty.integer(a).cmp(&self.ty.integer(b))),
            Some(format) => {
                let part = |bits: u64| {
                    if self.ty.is_packed() { bits >> (16 * half) & 0xFFFF } else { bits }
                };
                let [a, b] =
                    [a, b].map(|bits| format.to_f64(format.flush(part(bits), self.flushes)));
                a.partial_cmp(&b)
            }
        };
        self.answers[match order {
            Some(Ordering::Less) => 0,
            Some(Ordering::Equal) => 1,
            Some(Ordering::Greater) => 2,
            None => 3,
        }]
    }
}

impl Decoder<'_> {
    fn comparison(&mut self) -> Checked<Comparison> {
        let ty = self.ty(COMPARABLE)?;
        self.needs_half_comparison(ty)?;
        let name = self.required(match ty.kind {
            Kind::Float(_) => "eq ne lt le gt ge equ neu ltu leu gtu geu num nan",
            Kind::Unsigned => "eq ne lt le gt ge lo ls hi hs",
            Kind::Signed => "eq ne lt le gt ge",
            _ => "eq ne",
        })?;
        let [less, equal, greater] = match &name[..2] {
            "eq" => [false, true, false],
            "ne" => [true, false, true],
            "lt" | "lo" => [true, false, false],
            "le" | "ls" => [true, true, false],
            "gt" | "hi" => [false, false, true],
            "ge" | "hs" => [false, true, true],
            _ => [name == "num"; 3],
        };
        let flushes = matches!(ty.format(), Some(Format::F32 | Format::F16)) && self.flag("ftz");
        Ok(Comparison {
            ty,
            flushes,
            answers: [less, equal, greater, name.ends_with('u') || name == "nan"],
        })
    }

    fn needs_half_comparison(&self, ty: Type) -> Checked {
        match ty.format() {
            Some(Format::F16) => self.needs(42, 53),
            Some(Format::BF16) => self.needs(78, 90),
            _ => Ok(()),
        }
    }

    /// `setp` and `set`.
    pub(super) fn compare(&mut self) -> Checked {
        let result = if self.name == "set" {
            self.ty("u16 s16 u32 s32 f32 f16 f16x2 bf16 bf16x2")?
        } else {
            Type::PRED
        };
        self.needs_half_comparison(result)?;
        let comparison = self.comparison()?;
        let (ty, combiner) = (comparison.ty, self.choice("and or xor"));
        let paired = matches!(self.instruction.args.first(), Some(Arg::Pair(_)));
        let legal = match (result.kind, result.bits) {
            (Kind::Pred, _) => !ty.is_half() || paired == ty.is_packed(),
            _ if result.is_packed() => ty == result,
            (Kind::Float(Format::F32), _) => !ty.is_half(),
            (Kind::Float(_), _) => {
                ty == result || (!ty.is_packed() && ty.format() != Some(Format::BF16))
            }
            (_, 16) => ty.is_half() && !ty.is_packed(),
            _ => true,
        };
        if !legal {
            return self.refuse("the result does not suit the operands' type");
        }
        let combine: fn(bool, bool) -> bool = match combiner {
            Some("and") => |a, b| a & b,
            Some("or") => |a, b| a | b,
            _ => |a, b| a ^ b,
        };
        let types = &[ty, ty, Type::PRED][..2 + usize::from(combiner.is_some())];
        let first = move |[a, b, c, _]: [u64; 4]| combine(comparison.holds(a, b, 0), c == 1);
        // The second result is the upper halves' comparison, or else the complement of the first.
        let second = move |[a, b, c, _]: [u64; 4]| {
            combine(comparison.holds(a, b, 1) == ty.is_packed(), c == 1)
        };
        let args = self.args(1 + types.len())?;
        match &args[0] {
            Arg::Pair(targets) if result == Type::PRED => {
                let (operands, held) =
                    (self.sources(&args[1..], types)?, self.rows.scratch(Width::Pred));
                let (p, q) = (self.target(&targets[0], result)?, self.target(&targets[1], result)?);
                self.emit(
                    (held, result),
                    &operands,
                    Box::new(move |operands| second(operands).into()),
                );
                self.emit((p, result), &operands, Box::new(move |operands| first(operands).into()));
                self.copy(q, held, result);
                Ok(())
            }

            _ => {
                let truth = result.format().map_or(u64::MAX, Format::one);
                self.compute(result, types, move |operands| {
                    let low = u64::from(first(operands)) * truth;
                    if ty.is_packed() {
                        low & 0xFFFF | (u64::from(second(operands)) * truth) << 16
                    } else {
                        low
                    }
                })
            }
        }
    }

    /// `selp` and `slct`.
    pub(super) fn select(&mut self) -> Checked {
        let ty = self.ty(SELECTABLE)?;
        if self.name == "selp" {
            let select = Box::new(|[a, b, c, _]: [u64; 4]| if c == 1 { a } else { b });
            self.compute_boxed(ty, &[ty, ty, Type::PRED], select)?.definedness =
                Definedness::Selected;
            return Ok(());
        }
        let key = self.ty("s32 f32")?;
        let at_least = Comparison {
            ty: key,
            flushes: key == Type::F32 && self.flag("ftz"),
            answers: [false, true, true, false],
        };
        self.compute(
            ty,
            &[ty, ty, key],
            move |[a, b, c, _]| if at_least.holds(c, 0, 0) { a } else { b },
        )
    }

    /// `testp`, for which zero is a normal number.
    pub(super) fn classify(&mut self) -> Checked {
        let test: fn(Format, u64) -> bool =
            match self.required("finite infinite number notanumber normal subnormal")? {
                "finite" => |format, a| format.magnitude(a) < format.infinity(),
                "infinite" => |format, a| format.magnitude(a) == format.infinity(),
                "number" => |format, a| !format.is_nan(a),
                "notanumber" => Format::is_nan,
                "normal" => {
                    |format, a| format.magnitude(a) < format.infinity() && !format.is_subnormal(a)
                }
                _ => Format::is_subnormal,
            };
        let ty = self.ty("f32 f64")?;
        let format = ty.format().expect("a float type");
        self.compute(Type::PRED, &[ty], move |[a, ..]| test(format, a).into())
    }
}
