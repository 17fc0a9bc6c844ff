//! The microkernel on dot-product instructions, which multiply two `bf16` or four bytes for each lane.
//!
//! A *group* of so many terms is 32 bits of a row of A, and a lane of a panel of B. So the loops are
//! those of `f32` and `u32`. The instructions are inline assembly, as they need no more of the compiler
//! than a register, and each form proves itself on first use.

use std::sync::OnceLock;

use super::register::{Multiplier, Portable};
use super::{BAND_ROWS, GemmArgs, GemmMicrokernel, OperandA, Update};
use crate::Level;
use crate::view::View;

/// The types of A and B. Sums of `bf16` are `f32`, and those of bytes 32-bit integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NarrowTypes {
    Bf16,
    Bytes { is_signed: [bool; 2] },
}

impl GemmMicrokernel {
    /// `None` if the processor has no instruction for the types at that level.
    pub fn narrow(level: Level, types: NarrowTypes) -> Option<Self> {
        static VERDICTS: [[OnceLock<bool>; 5]; 5] = [const { [const { OnceLock::new() }; 5] }; 5];
        let microkernel = native::microkernel(level, types).filter(|_| level.is_available())?;
        let number = match types {
            NarrowTypes::Bytes { is_signed: [a, b] } => 2 * usize::from(a) + usize::from(b),
            NarrowTypes::Bf16 => 4,
        };
        let verdict = VERDICTS[level as usize][number].get_or_init(|| microkernel.is_right(types));
        verdict.then_some(microkernel)
    }

    /// Whether a small product is exact, as it must be for small integers in any type.
    fn is_right(&self, types: NarrowTypes) -> bool {
        const GROUPS: usize = 5;
        let (m, n, k, bytes) = (7, self.panel, GROUPS * self.group, 4 / self.group);
        let number = |side: usize, at: usize| match types {
            NarrowTypes::Bytes { is_signed } if !is_signed[side] => (at * 37 + side) as u8 as i32,
            _ => (at * 37 + side) as i8 as i32,
        };
        let operand = |side, count| -> Vec<u8> {
            let bits = |at| match types {
                NarrowTypes::Bf16 => (number(side, at) as f32).to_bits() >> 16,
                NarrowTypes::Bytes { .. } => number(side, at) as u32,
            };
            (0..count).flat_map(|at| bits(at).to_le_bytes().into_iter().take(bytes)).collect()
        };
        let (mut a, mut b, mut c) = (operand(0, m * k), operand(1, k * n), vec![0u32; m * n]);
        let rows = View::new(a.as_mut_ptr(), k * bytes, bytes);
        let starts = [std::array::from_fn::<_, BAND_ROWS, _>(|row| rows.at(row, 0))];
        let args = GemmArgs {
            a: OperandA::Rows { starts: &starts, segments: &[k], row_stride: 0 },
            b: b.as_mut_ptr(),
            unpacked: None,
            c: View::new(c.as_mut_ptr().cast(), 4 * n, 4),
            m,
            n,
            k,
            update: Update::Assign,
            prefetchers: &mut [],
        };
        // SAFETY: the processor has the level and the instruction, and the operands have these sizes.
        unsafe { (self.run)(&args) };
        c.iter().enumerate().all(|(at, &found)| {
            let in_panel =
                |term: usize| (term / self.group * n + at % n) * self.group + term % self.group;
            let sum: i32 =
                (0..k).map(|term| number(0, at / n * k + term) * number(1, in_panel(term))).sum();
            found == if types == NarrowTypes::Bf16 { (sum as f32).to_bits() } else { sum as u32 }
        })
    }
}

/// Defines a [`Multiplier`] whose step is one instruction on the registers `sum`, `a` and `b`.
macro_rules! multiplier {
    ($name:ident: $register:ty, $group:literal, $vector:ty, $class:ident, $($text:literal),+) => {
        struct $name;

        impl Multiplier for $name {
            type Register = $register;
            const GROUP: usize = $group;

            #[inline(always)]
            unsafe fn step(a: $register, b: $register, sum: $register) -> $register {
                // SAFETY: any bits are a register, and the caller vouches for the instruction.
                unsafe {
                    let [a, b, sum] = std::mem::transmute::<[$register; 3], [$vector; 3]>([a, b, sum]);
                    std::mem::transmute::<$vector, $register>(step!($class, $vector, [a, b, sum], $($text),+))
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::x86_64::{__m256i, __m512i};

    use super::*;
    use crate::gemm::register::Zmm;
    use crate::level::Avx2;

    macro_rules! step {
        (zmm_reg, $($rest:tt)*) => { step!("avx512f", zmm_reg, $($rest)*) };
        (ymm_reg, $($rest:tt)*) => { step!("avx2", ymm_reg, $($rest)*) };
        ($feature:literal, $class:ident, $vector:ty, [$($operand:ident),*], $text:literal) => {{
            #[inline]
            #[target_feature(enable = $feature)]
            unsafe fn step(a: $vector, b: $vector, mut sum: $vector) -> $vector {
                // SAFETY: it touches only these registers, and the caller vouches for the instruction.
                unsafe {
                    std::arch::asm!($text, sum = inout($class) sum, a = in($class) a, b = in($class) b,
                        options(pure, nomem, nostack, preserves_flags));
                }
                sum
            }
            step($($operand),*)
        }};
    }

    multiplier!(Bf16: Zmm<f32>, 2, __m512i, zmm_reg, "vdpbf16ps {sum}, {a}, {b}");
    multiplier!(WideUS: Zmm<u32>, 4, __m512i, zmm_reg, "vpdpbusd {sum}, {a}, {b}");
    multiplier!(WideSU: Zmm<u32>, 4, __m512i, zmm_reg, "vpdpbusd {sum}, {b}, {a}");
    multiplier!(US: Portable<Avx2, u32>, 4, __m256i, ymm_reg, "{{vex}} vpdpbusd {sum}, {a}, {b}");
    multiplier!(SU: Portable<Avx2, u32>, 4, __m256i, ymm_reg, "{{vex}} vpdpbusd {sum}, {b}, {a}");

    pub fn microkernel(level: Level, types: NarrowTypes) -> Option<GemmMicrokernel> {
        use GemmMicrokernel as It;
        Some(match (level, types) {
            (Level::Avx512 | Level::Avx512Skylake, NarrowTypes::Bf16)
                if is_x86_feature_detected!("avx512bf16") =>
            {
                It::of::<Bf16>()
            }
            (Level::Avx512 | Level::Avx512Skylake, NarrowTypes::Bytes { is_signed })
                if is_x86_feature_detected!("avx512vnni") =>
            {
                match is_signed {
                    [false, true] => It::of::<WideUS>(),
                    [true, false] => It::of::<WideSU>(),
                    _ => return None,
                }
            }
            (Level::Avx2, NarrowTypes::Bytes { is_signed })
                if is_x86_feature_detected!("avxvnni") =>
            {
                match is_signed {
                    [false, true] => It::of::<US>(),
                    [true, false] => It::of::<SU>(),
                    _ => return None,
                }
            }
            _ => return None,
        })
    }
}

#[cfg(target_arch = "aarch64")]
mod native {
    use std::arch::aarch64::uint32x4_t;
    use std::arch::is_aarch64_feature_detected as has;

    use super::*;
    use crate::level::Baseline as Neon;

    macro_rules! step {
        ($class:ident, $vector:ty, [$a:ident, $b:ident, $sum:ident], $($text:literal),+) => {{
            let [a, b, mut sum]: [$vector; 3] = [$a, $b, $sum];
            std::arch::asm!($($text),+, sum = inout($class) sum, a = in($class) a, b = in($class) b,
                options(pure, nomem, nostack, preserves_flags));
            sum
        }};
    }

    multiplier!(Bf16: Portable<Neon, f32>, 2, uint32x4_t, vreg, ".arch_extension bf16", "bfdot {sum:v}.4s, {a:v}.8h, {b:v}.8h");
    multiplier!(SS: Portable<Neon, u32>, 4, uint32x4_t, vreg, ".arch_extension dotprod", "sdot {sum:v}.4s, {a:v}.16b, {b:v}.16b");
    multiplier!(UU: Portable<Neon, u32>, 4, uint32x4_t, vreg, ".arch_extension dotprod", "udot {sum:v}.4s, {a:v}.16b, {b:v}.16b");
    multiplier!(US: Portable<Neon, u32>, 4, uint32x4_t, vreg, ".arch_extension i8mm", "usdot {sum:v}.4s, {a:v}.16b, {b:v}.16b");
    multiplier!(SU: Portable<Neon, u32>, 4, uint32x4_t, vreg, ".arch_extension i8mm", "usdot {sum:v}.4s, {b:v}.16b, {a:v}.16b");

    pub fn microkernel(_: Level, types: NarrowTypes) -> Option<GemmMicrokernel> {
        use GemmMicrokernel as It;
        match types {
            NarrowTypes::Bf16 => has!("bf16").then(It::of::<Bf16>),
            NarrowTypes::Bytes { is_signed: [true, true] } => has!("dotprod").then(It::of::<SS>),
            NarrowTypes::Bytes { is_signed: [false, false] } => has!("dotprod").then(It::of::<UU>),
            NarrowTypes::Bytes { is_signed: [false, true] } => has!("i8mm").then(It::of::<US>),
            NarrowTypes::Bytes { is_signed: [true, false] } => has!("i8mm").then(It::of::<SU>),
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod native {
    pub fn microkernel(_: super::Level, _: super::NarrowTypes) -> Option<super::GemmMicrokernel> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_passes_the_check_for_its_own_types_alone() {
        let signs = [[false, false], [false, true], [true, false], [true, true]];
        let bytes = signs.map(|is_signed| NarrowTypes::Bytes { is_signed });
        for level in Level::available() {
            let bf16 = native::microkernel(level, NarrowTypes::Bf16);
            assert!(bf16.is_none_or(|it| it.is_right(NarrowTypes::Bf16)));
            for (own, other) in bytes.iter().flat_map(|&own| bytes.map(|other| (own, other))) {
                let verdict = native::microkernel(level, own).map(|it| it.is_right(other));
                assert_ne!(verdict, Some(own != other), "{level:?}: {own:?} on {other:?}");
            }
        }
    }
}
