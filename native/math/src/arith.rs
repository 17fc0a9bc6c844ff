//! The arithmetic that every function is written in.
//!
//! Each operation has exactly one right answer in each lane: IEEE 754 with round to nearest even,
//! denormals kept, and no contraction of a multiply with a later add. Only the sign and payload of
//! a NaN are left to the machine, and no function's result depends on them.

/// Floating-point and integer operations of one width, on any number of independent lanes.
///
/// An implementer may compute values or only name them, as a code generator does. The functions
/// therefore never branch in Rust on a value; [`Arith::when`] and [`Arith::repeat`] are their only
/// control flow.
pub trait Arith: Copy {
    /// Whether lanes are 64 bits wide (f64) and not 32 (f32).
    const DOUBLE: bool;

    /// Floating-point lanes.
    type Float: Copy;
    /// Unsigned integer lanes, as wide as the floating-point ones.
    type Int: Copy;
    /// One truth value for each lane.
    type Mask: Copy;

    /// A constant in every lane. 32-bit lanes take `value as f32`.
    fn float(self, value: f64) -> Self::Float;
    /// A constant in every lane. 32-bit lanes take `value as u32`.
    fn int(self, value: u64) -> Self::Int;

    /// `x + y`.
    fn add(self, x: Self::Float, y: Self::Float) -> Self::Float;
    /// `x - y`.
    fn sub(self, x: Self::Float, y: Self::Float) -> Self::Float;
    /// `x * y`.
    fn mul(self, x: Self::Float, y: Self::Float) -> Self::Float;
    /// `x / y`, correctly rounded.
    fn div(self, x: Self::Float, y: Self::Float) -> Self::Float;
    /// `x * y + z` with a single rounding, even where the hardware has no such instruction.
    fn fma(self, x: Self::Float, y: Self::Float, z: Self::Float) -> Self::Float;
    /// The correctly rounded square root.
    fn sqrt(self, x: Self::Float) -> Self::Float;
    /// Flips the sign, that of zero too.
    fn neg(self, x: Self::Float) -> Self::Float;
    /// Clears the sign.
    fn abs(self, x: Self::Float) -> Self::Float;
    /// The nearest integer, ties to even.
    fn round_even(self, x: Self::Float) -> Self::Float;

    /// `x < y`; false if either is NaN.
    fn lt(self, x: Self::Float, y: Self::Float) -> Self::Mask;
    /// `x <= y`; false if either is NaN.
    fn le(self, x: Self::Float, y: Self::Float) -> Self::Mask;
    /// `x == y`; false if either is NaN.
    fn eq(self, x: Self::Float, y: Self::Float) -> Self::Mask;
    /// True where both masks are.
    fn mask_and(self, m: Self::Mask, n: Self::Mask) -> Self::Mask;
    /// True where either mask is.
    fn mask_or(self, m: Self::Mask, n: Self::Mask) -> Self::Mask;
    /// True where the mask is not.
    fn mask_not(self, m: Self::Mask) -> Self::Mask;
    /// `yes` where the mask is true and `no` elsewhere.
    fn select(self, m: Self::Mask, yes: Self::Float, no: Self::Float) -> Self::Float;

    /// The same bits, as an integer.
    fn as_int(self, x: Self::Float) -> Self::Int;
    /// The same bits, as a float.
    fn as_float(self, i: Self::Int) -> Self::Float;
    /// Wrapping `i + j`.
    fn int_add(self, i: Self::Int, j: Self::Int) -> Self::Int;
    /// Wrapping `i - j`.
    fn int_sub(self, i: Self::Int, j: Self::Int) -> Self::Int;
    /// `i & j`.
    fn and(self, i: Self::Int, j: Self::Int) -> Self::Int;
    /// `i | j`.
    fn or(self, i: Self::Int, j: Self::Int) -> Self::Int;
    /// `i ^ j`.
    fn xor(self, i: Self::Int, j: Self::Int) -> Self::Int;
    /// `i << count`, for a count below the width.
    fn shl(self, i: Self::Int, count: u32) -> Self::Int;
    /// `i >> count`, shifting in zeros, for a count below the width.
    fn shr(self, i: Self::Int, count: u32) -> Self::Int;

    /// `select(m, body(), otherwise)`, skipping `body` when no lane of `m` is true.
    ///
    /// `body` is harmless on lanes that do not need it, and no value made inside it is used after
    /// it except through its result. Calls nest.
    fn when<const N: usize>(
        self,
        m: Self::Mask,
        otherwise: [Self::Float; N],
        body: impl FnOnce() -> [Self::Float; N],
    ) -> [Self::Float; N];

    /// In each lane, `while active { (state, active) = step(state) }`.
    ///
    /// A lane that has stopped keeps its state and stays stopped, whatever `step` returns for it
    /// while its neighbours go on. A code generator calls `step` once, to emit the loop's body.
    fn repeat<const N: usize>(
        self,
        active: Self::Mask,
        state: [Self::Float; N],
        step: impl Fn([Self::Float; N]) -> ([Self::Float; N], Self::Mask),
    ) -> [Self::Float; N];

    /// `x`, lowered to `limit` if above it. A NaN `x` stays NaN; `limit` is never NaN or zero.
    ///
    /// Worth overriding where one instruction does it: x86's `min(limit, x)`, PTX's `min.NaN`.
    #[inline(always)]
    fn at_most(self, x: Self::Float, limit: Self::Float) -> Self::Float {
        self.select(self.lt(limit, x), limit, x)
    }

    /// `x`, raised to `limit` if below it; the mirror of [`Arith::at_most`].
    #[inline(always)]
    fn at_least(self, x: Self::Float, limit: Self::Float) -> Self::Float {
        self.select(self.lt(x, limit), limit, x)
    }
}
