//! IEEE 754 arithmetic in integers, for every format and rounding mode of PTX.
//!
//! An operation on [`Value`]s is exact, or keeps a sticky low bit far below any format's
//! precision, so [`Format::round`] is the only rounding that a result sees.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent: u32,
    fraction: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Value {
    Nan,
    Infinite {
        negative: bool,
    },
    /// `digits * 2^scale`, where `digits < 2^127`.
    Finite {
        negative: bool,
        digits: u128,
        scale: i32,
    },
}

use Value::{Finite, Infinite, Nan};

impl Format {
    pub const F16: Format = Format { exponent: 5, fraction: 10 };
    pub const BF16: Format = Format { exponent: 8, fraction: 7 };
    pub const TF32: Format = Format { exponent: 8, fraction: 10 };
    pub const F32: Format = Format { exponent: 8, fraction: 23 };
    pub const F64: Format = Format { exponent: 11, fraction: 52 };

    pub fn sign(self) -> u64 {
        1 << (self.exponent + self.fraction)
    }

    pub fn infinity(self) -> u64 {
        self.sign() - (1 << self.fraction)
    }

    pub fn one(self) -> u64 {
        (self.bias() as u64) << self.fraction
    }

    /// The NaN that a card's arithmetic produces.
    pub fn nan(self) -> u64 {
        if self == Format::F64 { 0xFFF8 << 48 } else { self.sign() - 1 }
    }

    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    pub fn magnitude(self, bits: u64) -> u64 {
        bits & (self.sign() - 1)
    }

    pub fn is_nan(self, bits: u64) -> bool {
        self.magnitude(bits) > self.infinity()
    }

    pub fn is_subnormal(self, bits: u64) -> bool {
        bits & self.infinity() == 0 && self.magnitude(bits) != 0
    }

    /// `.ftz`, if `enabled`: a subnormal becomes a zero of its sign.
    pub fn flush(self, bits: u64, enabled: bool) -> u64 {
        if enabled && self.is_subnormal(bits) { bits & self.sign() } else { bits }
    }

    /// `.sat`: clamps to [+0, 1], with NaN going to +0.
    pub fn saturate(self, bits: u64) -> u64 {
        if bits > self.infinity() { 0 } else { bits.min(self.one()) }
    }

    /// `.relu`: a negative number becomes +0.
    pub fn relu(self, bits: u64) -> u64 {
        if bits & self.sign() != 0 && !self.is_nan(bits) { 0 } else { bits }
    }

    pub fn value(self, bits: u64) -> Value {
        let negative = bits & self.sign() != 0;
        let magnitude = self.magnitude(bits);
        if magnitude >= self.infinity() {
            return if self.is_nan(bits) { Nan } else { Infinite { negative } };
        }
        let exponent = (magnitude >> self.fraction).max(1);
        Finite {
            negative,
            digits: (magnitude - ((exponent - 1) << self.fraction)).into(),
            scale: exponent as i32 - self.bias() - self.fraction as i32,
        }
    }

    /// Exact, because every format fits in a double.
    pub fn to_f64(self, bits: u64) -> f64 {
        match self {
            Format::F64 => f64::from_bits(bits),
            Format::F32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(Format::F64.round(self.value(bits), Rounding::Zero)),
        }
    }

    pub fn nearest(self, number: f64) -> u64 {
        self.round(Format::F64.value(number.to_bits()), Rounding::NearestEven)
    }

    pub fn round(self, value: Value, mode: Rounding) -> u64 {
        let sign = |negative| if negative { self.sign() } else { 0 };
        let (negative, digits, scale) = match value {
            Nan => return self.nan(),
            Infinite { negative } => return sign(negative) | self.infinity(),
            Finite { negative, digits: 0, .. } => return sign(negative),
            Finite { negative, digits, scale } => (negative, digits, scale),
        };
        let exponent = (digits.ilog2() as i32 + scale).max(1 - self.bias());
        let excess = exponent - self.fraction as i32 - scale;
        let (kept, lost, half) = match excess {
            ..=0 => (digits << -excess, 0, 1),
            1..128 => (digits >> excess, digits & ((1 << excess) - 1), 1 << (excess - 1)),
            _ => (0, 1, 2),
        };
        let outward = mode == if negative { Rounding::Down } else { Rounding::Up };
        let (increment, may_overflow) = match mode {
            Rounding::NearestEven => (lost > half || (lost == half && kept & 1 == 1), true),
            Rounding::NearestAway => (lost >= half, true),
            _ => (outward && lost != 0, outward),
        };
        // The hidden bit of `kept` adds one to the exponent field, as does a carry out of it.
        let field = (exponent + self.bias() - 1) as u128;
        let bits = (field << self.fraction) + kept + u128::from(increment);
        let limit = self.infinity() - u64::from(!may_overflow);
        sign(negative) | bits.min(limit.into()) as u64
    }
}

impl Value {
    pub fn integer(number: i128) -> Value {
        Finite { negative: number < 0, digits: number.unsigned_abs(), scale: 0 }
    }

    fn is_negative(self) -> bool {
        matches!(self, Infinite { negative: true } | Finite { negative: true, .. })
    }

    pub fn negated(self) -> Value {
        self.times(Value::integer(-1))
    }

    pub fn times(self, other: Value) -> Value {
        let negative = self.is_negative() != other.is_negative();
        match (self, other) {
            (Nan, _) | (_, Nan) => Nan,
            (Infinite { .. }, Finite { digits: 0, .. })
            | (Finite { digits: 0, .. }, Infinite { .. }) => Nan,
            (Infinite { .. }, _) | (_, Infinite { .. }) => Infinite { negative },
            (Finite { digits: a, scale: p, .. }, Finite { digits: b, scale: q, .. }) => {
                Finite { negative, digits: a * b, scale: p + q }
            }
        }
    }

    /// The mode decides only the sign of an exact zero.
    pub fn plus(self, other: Value, mode: Rounding) -> Value {
        let (x, y) = (self.is_negative(), other.is_negative());
        let zero = Finite {
            negative: if x == y { x } else { mode == Rounding::Down },
            digits: 0,
            scale: 0,
        };
        match (self, other) {
            (Nan, _) | (_, Nan) => Nan,
            (Infinite { .. }, Infinite { .. }) if x != y => Nan,
            (Finite { digits: 0, .. }, Finite { digits: 0, .. }) => zero,
            (Infinite { .. }, _) | (_, Finite { digits: 0, .. }) => self,
            (_, Infinite { .. }) | (Finite { digits: 0, .. }, _) => other,
            (Finite { digits: a, scale: p, .. }, Finite { digits: b, scale: q, .. }) => {
                let ((a, p), (b, q)) = (normalise(a, p, 125), normalise(b, q, 125));
                let scale = p.max(q);
                let term = |negative, digits: u128, own: i32| {
                    let shift = (scale - own).min(127);
                    let aligned =
                        (digits >> shift | u128::from(digits & ((1 << shift) - 1) != 0)) as i128;
                    if negative { -aligned } else { aligned }
                };
                match term(x, a, p) + term(y, b, q) {
                    0 => zero,
                    sum => Finite { negative: sum < 0, digits: sum.unsigned_abs(), scale },
                }
            }
        }
    }

    pub fn over(self, other: Value) -> Value {
        let negative = self.is_negative() != other.is_negative();
        match (self, other) {
            (Nan, _) | (_, Nan) | (Infinite { .. }, Infinite { .. }) => Nan,
            (Finite { digits: 0, .. }, Finite { digits: 0, .. }) => Nan,
            (Infinite { .. }, _) | (_, Finite { digits: 0, .. }) => Infinite { negative },
            (_, Infinite { .. }) | (Finite { digits: 0, .. }, _) => {
                Finite { negative, digits: 0, scale: 0 }
            }
            (Finite { digits: a, scale: p, .. }, Finite { digits: b, scale: q, .. }) => {
                let (a, p) = normalise(a, p, 125);
                Finite { negative, digits: (a / b) | u128::from(a % b != 0), scale: p - q }
            }
        }
    }

    pub fn sqrt(self) -> Value {
        match self {
            Nan | Infinite { negative: false } | Finite { digits: 0, .. } => self,
            Infinite { .. } | Finite { negative: true, .. } => Nan,
            Finite { digits, scale, .. } => {
                let (digits, scale) = normalise(digits, scale, 124);
                let digits = digits << (scale & 1);
                let root = digits.isqrt();
                Finite {
                    negative: false,
                    digits: root | u128::from(root * root != digits),
                    scale: scale >> 1,
                }
            }
        }
    }
}

/// Moves the leading bit of nonzero `digits` up to bit `top`.
fn normalise(digits: u128, scale: i32, top: u32) -> (u128, i32) {
    let shift = top - digits.ilog2();
    (digits << shift, scale - shift as i32)
}
