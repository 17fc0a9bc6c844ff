//! The Fourier transform of a length with small factors, by Stockham's autosort algorithm at two levels.
//!
//! A *pass* is a launch, whose radix is as large as shared memory holds. A block does it in *stages*,
//! whose radices fit registers. So a row of up to 4,096 points is read and written once.
//!
//! At either level, butterfly `j` of radix `r` takes the elements `j + t n / r`. If the earlier radices
//! multiply to `done`, and `j` is `q done + k`, element `t` is turned by `k t / (done r)` of a circle,
//! and result `t` goes to `q done r + k + t done`.

mod butterfly;
mod roots;

use rexla_ir::routine::{Call, FFT_PRIMES};
use rexla_ir::{BinaryOp, DType};
use rustc_hash::FxHashMap;

use self::butterfly::{Complex, multiply};
use super::number::Int;
use super::{Sequence, THREADS, Thread};
use crate::builder::{Array, Guard, Val};
use crate::index::{div_ceil, power_above};
use crate::{Argument, Error};

/// The points of a block. With their padding they fit the shared memory of every card.
const BLOCK_BYTES: i64 = 32 << 10;

/// One point of padding after so many spreads a stage's strided stores over the banks.
const PADDING_PERIOD: i64 = 16;

const MAX_STAGE_RADIX: i64 = 16;

/// A block takes at least so many neighbouring butterflies of a strided pass, to read whole sectors.
const MIN_NEIGHBOURS: i64 = 4;

/// The longest row of a probe. Derived: the first power of two that takes three passes in `c64`, so it
/// has a first, a middle and a last pass, as any longer row does.
const MAX_PROBE_LENGTH: i64 = 1 << 21;

pub fn emit(sequence: &mut Sequence, call: &Call, inverse: bool) -> Result<(), Error> {
    let (ty, dtype) = (&call.results[0], call.results[0].dtype.real());
    let (n, points) = (ty.dims[ty.rank() - 1], BLOCK_BYTES / ty.dtype.bytes() as i64);
    let passes = radices(n, if n <= points { points } else { points / MIN_NEIGHBOURS });
    // A root of the whole length is the product of a fine one and a coarse one.
    let fine = power_above(n.isqrt());
    let (mut spare, mut twiddles) = (Argument::Buffer(1), None);
    if passes.len() > 1 {
        spare = sequence.scratch(ty.dtype, ty.elements());
        let coarse = roots::powers(sequence, dtype, div_ceil(n, fine), [fine, n])?;
        twiddles = Some([roots::powers(sequence, dtype, fine, [1, n])?, coarse]);
    }
    let (mut from, mut done, mut tables) = (Argument::Buffer(0), 1, FxHashMap::default());
    for (at, &radix) in passes.iter().enumerate() {
        let stages = radices(radix, MAX_STAGE_RADIX);
        if stages.len() > 1 && !tables.contains_key(&radix) {
            tables.insert(radix, roots::of_stages(sequence, dtype, &stages)?);
        }
        let to = if (passes.len() - at) % 2 == 1 { Argument::Buffer(1) } else { spare.clone() };
        let pass = Pass {
            dtype,
            n,
            radix,
            stages,
            done,
            butterflies: points / radix,
            is_real: at == 0 && !call.args[0].dtype.is_complex(),
            inverse,
            buffers: [from, to.clone()],
            roots: tables.get(&radix).cloned(),
            twiddles: twiddles.clone().filter(|_| at > 0).map(|tables| (tables, fine)),
        };
        let count = ty.elements() / radix;
        sequence.launch("fft", div_ceil(count, pass.butterflies), |it| pass.write(it, count))?;
        (from, done) = (to, done * radix);
    }
    Ok(())
}

/// The rows and the length of the probe for a transform to `n` points of `dtype`. It has several blocks,
/// and several rows unless they are long.
pub fn probe_dims(dtype: DType, n: i64) -> [i64; 2] {
    let points = BLOCK_BYTES / dtype.bytes() as i64;
    [if n <= 4 * points { points / n + 2 } else { 1 }, n.min(MAX_PROBE_LENGTH)]
}

/// Few and similar factors of `n`, none over `limit`.
fn radices(n: i64, limit: i64) -> Vec<i64> {
    let spread = |count: usize| {
        let (mut radices, mut rest) = (vec![1; count], n);
        for prime in FFT_PRIMES.into_iter().rev() {
            while rest % prime == 0 {
                *radices.iter_mut().min().expect("there is a radix") *= prime;
                rest /= prime;
            }
        }
        radices
    };
    (1..).map(spread).find(|all| all.iter().all(|&it| it <= limit)).expect("each prime fits")
}

struct Pass {
    /// Of a part.
    dtype: DType,
    n: i64,
    radix: i64,
    stages: Vec<i64>,
    done: i64,
    /// In a block.
    butterflies: i64,
    is_real: bool,
    /// Swapping the parts before and after inverts a transform.
    inverse: bool,
    buffers: [Argument; 2],
    /// The twiddles of the stages, if there are several.
    roots: Option<Argument>,
    /// The fine and the coarse roots of the length, and how many are fine.
    twiddles: Option<([Argument; 2], i64)>,
}

impl Pass {
    /// The launch has `count` butterflies.
    fn write(&self, thread: Thread, count: i64) {
        let (b, &Self { dtype, n, radix, done, butterflies, .. }) = (thread.b, self);
        let array = |argument: &Argument| b.buffer_parameter(argument.clone(), dtype);
        let ([from, to], roots) =
            (self.buffers.each_ref().map(array), self.roots.as_ref().map(array));
        let twiddles = self.twiddles.as_ref().map(|(all, fine)| (all.each_ref().map(array), *fine));
        let count = thread.extent(count);
        let load = |array: Array, at: Int, guard: Guard| -> Complex {
            let parts = b.load(array, &at.places(2, guard));
            [parts[0], parts[1]]
        };
        let oriented = |[x, y]: Complex| if self.inverse { [y, x] } else { [x, y] };

        // For one of the block's butterflies: whether it exists, its row's start, `j` and `k`.
        let locate = |own: Int| {
            let number = thread.block * butterflies + own;
            let (row, j) = number.div_rem(number.like(n / radix));
            (b.and(number.lt(count), own.lt(butterflies)), row * n, j, j.div_rem(j.like(done)).1)
        };
        let read = |own: Int, t: Int| {
            let (exists, start, j, k) = locate(own);
            let at = start + j + t.to(j.dtype()) * (n / radix);
            let z = oriented(match self.is_real {
                true => {
                    [b.load(from, &at.places(1, exists))[0], b.materialize(Val::float(dtype, 0.0))]
                }
                false => load(from, at, Some(exists)),
            });
            let Some(([fine, coarse], count)) = twiddles else { return z };
            let (high, low) = (k * t * (n / radix / done)).split(count);
            multiply(
                b,
                z,
                multiply(b, load(fine, low, Some(exists)), load(coarse, high, Some(exists))),
            )
        };
        let write = |own: Int, t: Int, z: Complex| {
            let (exists, start, j, k) = locate(own);
            let at = start + (j - k) * radix + k + t.to(j.dtype()) * done;
            b.store(to, &at.places(2, exists), &oriented(z).map(|part| self.scaled(thread, part)));
        };

        let (is_strided, stages) = (radix < n, &self.stages);
        let shared = |own: Int, t: Int| {
            let points = butterflies * radix;
            let at = if is_strided { t * butterflies + own } else { own * radix + t };
            let array = b.shared_array(dtype, 2 * (points + points / PADDING_PERIOD));
            (array, (at + at.split(PADDING_PERIOD).0).places(2, own.lt(butterflies)))
        };
        let mut before = 1;
        for (stage, &r) in stages.iter().enumerate() {
            let (is_last, stride) = (stage + 1 == stages.len(), radix / r);
            let mut results = Vec::new();
            for first in (0..butterflies * stride).step_by(THREADS as usize) {
                // Neighbouring threads touch neighbouring elements of global memory.
                let number = thread.number + first;
                let (own, j) = if is_strided && !(is_last && done == 1) {
                    let (j, own) = number.div_rem(number.like(butterflies));
                    (own.or_unless(j.lt(stride), butterflies), j)
                } else {
                    number.div_rem(number.like(stride))
                };
                let k = j.div_rem(j.like(before)).1;
                let element = |t: i64| {
                    let Some(roots) = roots.filter(|_| stage > 0) else {
                        return read(own, j + t * stride);
                    };
                    let (array, places) = shared(own, j + t * stride);
                    let z = b.load(array, &places).try_into().expect("a point has two parts");
                    let root = || load(roots, k + t * before, None);
                    if t == 0 { z } else { multiply(b, z, root()) }
                };
                let spectrum = butterfly::transform(b, &(0..r).map(element).collect::<Vec<_>>());
                let place = |(z, t): (Complex, i64)| (own, (j - k) * r + k + t * before, z);
                results.extend(spectrum.into_iter().zip(0..).map(place));
            }
            if is_last {
                return results.into_iter().for_each(|(own, t, z)| write(own, t, z));
            }
            if stage > 0 {
                b.barrier();
            }
            for (own, t, z) in results {
                let (array, places) = shared(own, t);
                b.store(array, &places, &z);
            }
            b.barrier();
            before *= r;
        }
    }

    /// The last pass of an inverse divides by the length.
    fn scaled(&self, thread: Thread, part: Val) -> Val {
        let (b, n) = (thread.b, self.n as f64);
        match self.inverse && self.done * self.radix == self.n {
            false => part,
            true if self.n.count_ones() == 1 => b.mul(part, Val::float(self.dtype, 1.0 / n)),
            true => b.binary(BinaryOp::Divide, part, Val::float(self.dtype, n)),
        }
    }
}
