//! Dequantisation in registers, of weights whose codes are contiguous along K: into dot products with
//! one row of A, or into a tile for the other microkernels.
//!
//! A weight is `(value - zero) * scale + offset`, and may then be rounded to 16 bits. Each of those
//! operations is done as written, so the weights have the bits that a map would give them.

use fearless_simd::prelude::*;
use fearless_simd::u32x4;
use rexla_ir::{DType, Minifloat};

use super::{CACHE_LINE, Element, Prefetcher, View, load, prefetch_to_l1, store};
use crate::Level;
use rexla_host::level::Isa;

/// The weights that are decoded together, which share their parameters. Derived: as nibbles they fill
/// the narrowest vector.
pub(crate) const UNIT: usize = 32;

/// Dot products that share their loads of A. Derived: as nibbles, a unit of each is a cache line.
pub(crate) const QUANTIZED_COLUMNS: usize = 4;

/// The prefetch distance. Measured on Zen 5.
const PREFETCH_BYTES: usize = 4096;

/// How the bits of a code give its value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Codes {
    /// With the place of each weight among the nibbles of its unit.
    Nibbles(Integer, [u8; UNIT]),
    Bytes(Integer),
    Floats(Minifloat),
}

/// The value of a field is `((field & mask) ^ flip) - bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Integer {
    pub mask: u32,
    pub flip: u32,
    pub bias: f32,
}

impl Codes {
    pub fn unit_bytes(&self) -> usize {
        if matches!(self, Self::Nibbles(..)) { UNIT / 2 } else { UNIT }
    }

    /// For each element of a unit of A as [`Dequantizer::dot`] takes it, its position along K.
    pub fn dot_order(&self) -> Option<[u8; UNIT]> {
        let Self::Nibbles(_, places) = self else { return None };
        let mut order = [0; UNIT];
        for (position, &place) in places.iter().enumerate() {
            order[usize::from(place % 8 * 4 + place / 8)] = position as u8;
        }
        Some(order)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub codes: Codes,
    /// Whether there is a zero point or an offset. If not, only the scales are read.
    pub is_affine: bool,
    /// `f32`, `bf16` or `f16`.
    pub rounding: DType,
}

/// `columns` by `units` of B, with a row of each view for each column.
#[derive(Clone, Copy)]
pub(crate) struct QuantizedArgs<'a> {
    pub format: &'a Format,
    /// A lane is a unit.
    pub codes: View,
    /// The scales, zero points and offsets, in `f32`. A lane is a group.
    pub parameters: [View; 3],
    /// The units in a group, and those that are left of the first.
    pub group: [usize; 2],
    pub columns: usize,
    pub units: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Dequantizer {
    /// Takes a contiguous row of A in [`Codes::dot_order`], and a row of C, which is padded to
    /// [`QUANTIZED_COLUMNS`].
    pub dot: unsafe fn(&(QuantizedArgs, [*mut u8; 2])),
    /// Writes a contiguous row for each column, in `f32`, or in `bf16` if its lanes have that size.
    pub write: unsafe fn(&(QuantizedArgs, View)),
}

const NIBBLES: u8 = 0;
const SIGNED_BYTES: u8 = 1;
const BYTES: u8 = 2;
const FLOATS: u8 = 3;

impl Dequantizer {
    pub fn new(level: Level, format: &Format) -> Self {
        let is_plain = !format.is_affine && format.rounding == DType::F32;
        macro_rules! of {
            ($kind:ident) => {
                at_level!(level, S => match is_plain {
                    true => Self::of::<S, $kind, true>(),
                    false => Self::of::<S, $kind, false>(),
                })
            };
        }
        match format.codes {
            Codes::Nibbles(..) => of!(NIBBLES),
            Codes::Bytes(Integer { mask: 0xff, flip: 0x80, bias: 128.0 }) => of!(SIGNED_BYTES),
            Codes::Bytes(_) => of!(BYTES),
            Codes::Floats(_) => of!(FLOATS),
        }
    }

    fn of<S: Isa, const KIND: u8, const IS_PLAIN: bool>() -> Self {
        Self {
            dot: compiled!(S, |simd, args| dot(
                Decoder::<S, KIND, IS_PLAIN>::new(simd, args.0.format),
                &args.0,
                args.1
            )),
            write: compiled!(S, |simd, args| write(
                Decoder::<S, KIND, IS_PLAIN>::new(simd, args.0.format),
                &args.0,
                args.1
            )),
        }
    }
}

/// A format's constants, in registers. If it `IS_PLAIN`, a weight is only a value times a scale.
#[derive(Clone, Copy)]
struct Decoder<S: Isa, const KIND: u8, const IS_PLAIN: bool> {
    simd: S,
    is_affine: bool,
    rounding: DType,
    mask: S::u32s,
    flip: S::u32s,
    bias: S::f32s,
    minifloat: Minifloat,
}

impl<S: Isa, const KIND: u8, const IS_PLAIN: bool> Decoder<S, KIND, IS_PLAIN> {
    const LANES: usize = S::f32s::LEN;

    #[inline(always)]
    fn new(simd: S, &Format { codes, is_affine, rounding }: &Format) -> Self {
        let (integer, minifloat) = match codes {
            Codes::Nibbles(integer, _) | Codes::Bytes(integer) => (Some(integer), None),
            Codes::Floats(minifloat) => (None, Some(minifloat)),
        };
        let Integer { mask, flip, bias } =
            integer.unwrap_or(Integer { mask: 0, flip: 0, bias: 0.0 });
        let minifloat = minifloat.unwrap_or(const { Minifloat::of(DType::F8).unwrap() });
        let (mask, flip) = (S::u32s::splat(simd, mask), S::u32s::splat(simd, flip));
        Self { simd, is_affine, rounding, mask, flip, bias: S::f32s::splat(simd, bias), minifloat }
    }

    #[inline(always)]
    fn float(self, value: f32) -> S::f32s {
        S::f32s::splat(self.simd, value)
    }

    /// Of the field at the low end of each lane.
    #[inline(always)]
    fn integer(self, fields: S::u32s) -> S::f32s {
        let unsigned: S::i32s = ((fields & self.mask) ^ self.flip).bitcast();
        unsigned.to_float::<S::f32s>() - self.bias
    }

    /// No step takes a denormal `f32`, which slows some processors.
    #[inline(always)]
    fn minifloat(self, bytes: S::u32s) -> S::f32s {
        let Minifloat { fraction_bits, bias, overflow, has_infinity, .. } = self.minifloat;
        let code: S::i32s = (bytes & 0x7f).bitcast();
        let normal = (code << (23 - fraction_bits)) + ((127 - bias) << 23);
        let is_special = code.simd_gt(i32::from(overflow) - i32::from(has_infinity));
        let normal: S::f32s = is_special.select(normal | 0x7f80_0000, normal).bitcast();
        let step = f32::from_bits(((128 - bias) as u32 - fraction_bits) << 23);
        let denormal = code.to_float::<S::f32s>() * step;
        let magnitude: S::u32s =
            code.simd_lt(1 << fraction_bits).select(denormal, normal).bitcast();
        (magnitude | (bytes >> 7) << 31).bitcast()
    }

    /// # Safety
    /// The scale is readable, and so are the others if the format is affine.
    #[inline(always)]
    unsafe fn weight(self, value: S::f32s, parameters: &[View; 3], at: [usize; 2]) -> S::f32s {
        macro_rules! parameter {
            ($number:literal) => {
                // SAFETY: the caller's promise.
                self.float(unsafe { load(parameters[$number].at(at[0], at[1]), 0) })
            };
        }
        let weight = match !IS_PLAIN && self.is_affine {
            true => (value - parameter!(1)) * parameter!(0) + parameter!(2),
            false => value * parameter!(0),
        };
        let bits: S::u32s = weight.bitcast();
        match self.rounding {
            _ if IS_PLAIN => weight,
            DType::BF16 => {
                let rounded = bits + 0x7fff + ((bits >> 16) & 1);
                (weight.is_nan().select(bits, rounded) & 0xffff_0000).bitcast()
            }
            DType::F16 => {
                // Adding a power of two whose last bit is one step of an `f16` rounds to that step.
                let power: S::f32s = (bits & 0x7f80_0000).bitcast();
                let rounder =
                    power.max(self.float(1.0 / 16384.0)).min(self.float(32768.0)) * 8192.0;
                let rounded = (weight.abs() + rounder) - rounder;
                rounded.simd_gt(65504.0).select(self.float(f32::INFINITY), rounded).copysign(weight)
            }
            _ => weight,
        }
    }

    /// Calls `visit` with each vector of a unit's weights, and its number. For nibbles, `fields` takes
    /// the number and a vector that repeats the unit, and puts the wanted ones at the low end of its lanes.
    ///
    /// # Safety
    /// As for [`Decoder::weight`], and the unit is readable.
    #[inline(always)]
    unsafe fn unit(
        self,
        unit: *mut u8,
        (parameters, at): (&[View; 3], [usize; 2]),
        fields: impl Fn(usize, S::u32s) -> S::u32s,
        mut visit: impl FnMut(usize, S::f32s),
    ) {
        // SAFETY: the caller's promise. Only AVX-512 has vectors of 16 lanes.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if const { KIND == NIBBLES && Self::LANES == 16 } {
                use std::mem::transmute_copy;
                // One register holds the weight of every code.
                let codes = S::u32s::from_fn(self.simd, |lane| lane as u32);
                let table = self.weight(self.integer(codes), parameters, at);
                let words = S::u32s::block_splat(load::<u32x4<S>>(unit, 0));
                for vector in 0..2 {
                    let (codes, table) =
                        (transmute_copy(&fields(vector, words)), transmute_copy(&table));
                    visit(
                        vector,
                        transmute_copy(&std::arch::x86_64::_mm512_permutexvar_ps(codes, table)),
                    );
                }
                return;
            }
            for vector in 0..UNIT / Self::LANES {
                let mut bytes = S::u32s::splat(self.simd, 0);
                for lane in 0..if KIND == NIBBLES { 0 } else { Self::LANES } {
                    let byte = load::<u8>(unit, vector * Self::LANES + lane);
                    bytes.as_mut_slice()[lane] =
                        if KIND == SIGNED_BYTES { byte as i8 as u32 } else { byte.into() };
                }
                let value = match KIND {
                    NIBBLES => self
                        .integer(fields(vector, S::u32s::block_splat(load::<u32x4<S>>(unit, 0)))),
                    SIGNED_BYTES => bytes.bitcast::<S::i32s>().to_float(),
                    BYTES => self.integer(bytes),
                    _ => self.minifloat(bytes),
                };
                visit(vector, self.weight(value, parameters, at));
            }
        }
    }
}

/// Runs `$body` for each unit, with the number of its group.
macro_rules! each_unit {
    ($args:expr, |$unit:ident, $group:ident| $body:block) => {
        let (mut $group, mut left) = (0, $args.group[1]);
        for $unit in 0..$args.units {
            $body
            left -= 1;
            if left == 0 {
                ($group, left) = ($group + 1, $args.group[0]);
            }
        }
    };
}

/// # Safety
/// As for [`Dequantizer::dot`].
#[inline(always)]
unsafe fn dot<S: Isa, const KIND: u8, const IS_PLAIN: bool>(
    decoder: Decoder<S, KIND, IS_PLAIN>,
    args: &QuantizedArgs,
    [a, c]: [*mut u8; 2],
) {
    let QuantizedArgs { codes, parameters, columns, .. } = *args;
    let (simd, lanes) = (decoder.simd, S::f32s::LEN);
    let unit_bytes = if KIND == NIBBLES { UNIT / 2 } else { UNIT };
    let shifts = S::u32s::from_fn(simd, |lane| lane as u32 / 4 * 4);
    // Columns follow each other in memory, so one pointer runs ahead of them all.
    let mut ahead =
        codes.start.wrapping_add(PREFETCH_BYTES + QUANTIZED_COLUMNS * unit_bytes * args.units);
    for first in (0..columns).step_by(QUANTIZED_COLUMNS) {
        let mut sums = [[decoder.float(0.0); 2]; QUANTIZED_COLUMNS];
        // SAFETY: missing columns repeat the last, and the output is padded.
        unsafe {
            each_unit!(args, |unit, group| {
                for _ in 0..QUANTIZED_COLUMNS * unit_bytes / CACHE_LINE {
                    prefetch_to_l1(ahead);
                    ahead = ahead.wrapping_add(CACHE_LINE);
                }
                macro_rules! column {
                    ($($at:literal)*) => {$(
                        let column = (first + $at).min(columns - 1);
                        decoder.unit(
                            codes.at(column, 0).add(unit * unit_bytes),
                            (&parameters, [column, group]),
                            #[inline(always)]
                            |vector, words| words >> (shifts + (vector * lanes) as u32),
                            #[inline(always)]
                            |vector, weights| {
                                let factors = load(a, unit * (UNIT / lanes) + vector);
                                let sum = &mut sums[$at][vector % 2];
                                *sum = <f32 as Element<S>>::multiply_add(factors, weights, *sum);
                            },
                        );
                    )*};
                }
                column!(0 1 2 3);
            });
            for at in 0..QUANTIZED_COLUMNS {
                store(c, first + at, (sums[at][0] + sums[at][1]).reduce_sum());
            }
        }
    }
}

/// # Safety
/// As for [`Dequantizer::write`].
#[inline(always)]
unsafe fn write<S: Isa, const KIND: u8, const IS_PLAIN: bool>(
    decoder: Decoder<S, KIND, IS_PLAIN>,
    args: &QuantizedArgs,
    to: View,
) {
    let QuantizedArgs { codes, parameters, columns, units, .. } = *args;
    let lanes = S::f32s::LEN;
    // For each weight, the byte that holds its nibble, and its place there.
    let (mut bytes, mut shifts) = ([0u32; UNIT], [0u32; UNIT]);
    if let Codes::Nibbles(_, places) = args.format.codes {
        for (at, &place) in places.iter().enumerate() {
            (bytes[at], shifts[at]) =
                (u32::from(place / 2) * 0x0101_0101, u32::from(place % 2 * 4));
        }
    }
    let [bytes, shifts] = [&raw mut bytes, &raw mut shifts].map(|it| it.cast::<u8>());
    let distance = columns.max(PREFETCH_BYTES / (units * codes.lane_stride as usize));
    let mut prefetcher = Prefetcher::new(codes.from(distance, 0), columns, units);
    for column in 0..columns {
        // SAFETY: the caller's promise, and the tables have a lane for each weight of a unit.
        unsafe {
            each_unit!(args, |unit, group| {
                if (KIND != NIBBLES || unit % 2 == 0) && !prefetcher.is_done() {
                    prefetcher.advance();
                }
                decoder.unit(
                    codes.at(column, unit),
                    (&parameters, [column, group]),
                    #[inline(always)]
                    |vector, words| {
                        words.swizzle_dyn_within_blocks(load::<S::u8s>(bytes, vector))
                            >> load::<S::u32s>(shifts, vector)
                    },
                    #[inline(always)]
                    |vector, weights| {
                        let start = to.at(column, unit * UNIT + vector * lanes);
                        if IS_PLAIN || to.lane_stride == 4 {
                            return store(start, 0, weights);
                        }
                        let bits: S::u32s = weights.bitcast();
                        for lane in 0..lanes {
                            store(start, lane, (bits.as_slice()[lane] >> 16) as u16);
                        }
                    },
                );
            });
        }
    }
}
