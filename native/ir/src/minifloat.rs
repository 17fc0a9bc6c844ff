//! The two 8-bit float formats.

use crate::DType;

/// A sign, an exponent and a fraction in one byte. The constants are codes without the sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minifloat {
    pub fraction_bits: u32,
    pub bias: i32,
    /// What too large a magnitude becomes, an infinite one included. Greater codes are NaN.
    pub overflow: u8,
    /// Whether `overflow` is infinity, and not the largest number.
    pub has_infinity: bool,
    pub nan: u8,
}

impl Minifloat {
    pub const fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F8 => Some(Self {
                fraction_bits: 2,
                bias: 15,
                overflow: 0x7c,
                has_infinity: true,
                nan: 0x7e,
            }),
            DType::F8E4M3 => Some(Self {
                fraction_bits: 3,
                bias: 7,
                overflow: 0x7e,
                has_infinity: false,
                nan: 0x7f,
            }),
            _ => None,
        }
    }

    /// The magnitude of a code, read as if every code were finite.
    pub fn magnitude(self, code: u8) -> f32 {
        let (exponent, fraction) = (code >> self.fraction_bits, code % (1 << self.fraction_bits));
        let significand = fraction + (u8::from(exponent > 0) << self.fraction_bits);
        let scale = i32::from(exponent.max(1)) - self.bias - self.fraction_bits as i32;
        f32::from(significand) * 2f32.powi(scale)
    }

    pub fn decode(self, byte: u8) -> f32 {
        let magnitude = match byte & 0x7f {
            code if code > self.overflow => f32::NAN,
            code if code == self.overflow && self.has_infinity => f32::INFINITY,
            code => self.magnitude(code),
        };
        if byte < 0x80 { magnitude } else { -magnitude }
    }

    /// The nearest value, and of two the even one.
    pub fn encode(self, value: f32) -> u8 {
        if value.is_nan() {
            return self.nan;
        }
        let is_nearest = |&code: &u8| {
            let middle = self.magnitude(code).midpoint(self.magnitude(code + 1));
            value.abs() < middle || (value.abs() == middle && code % 2 == 0)
        };
        let code = (0..self.overflow).find(is_nearest).unwrap_or(self.overflow);
        code | (u8::from(value.is_sign_negative()) << 7)
    }
}
