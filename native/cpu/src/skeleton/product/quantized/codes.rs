//! Finds out how an expression unpacks codes, by what it computes and not by how it is written.
//!
//! For each position in a unit, a known-bits analysis finds the bits in memory that the value can depend
//! on. If they are a field of up to 8 bits, the expression is evaluated for every content of that field,
//! and the results are compared with those of each format that the microkernels have.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{BinaryOp, DType, Index, Kernel, Literal, Minifloat, Number};

use crate::Level;
use crate::simd::{self, CHUNK, Codes, ElementwiseArgs, Integer, Operation, UNIT, View};
use crate::skeleton::grid::{Grid, Point};

/// The codes of consecutive weights, which fill consecutive bytes.
pub(super) struct Layout {
    pub codes: Codes,
    pub buffer: usize,
    /// In bytes.
    pub start: usize,
}

/// `value` is an `f32` of a map, whose last axes are those of `unit`.
pub(super) fn layout(
    kernel: &Kernel,
    level: Level,
    value: ValueId,
    unit: AxisSet,
) -> Option<Layout> {
    let (ids, positions) = (kernel.slice([value]), Grid::new(kernel, unit.iter(), &[]));
    let mut point = Point::from_elem(0, kernel.axes.len());
    let (mut addresses, mut values) = ([0; UNIT], None);
    let (buffer, unit_bytes) = source(kernel, &ids, unit)?;
    for (position, address) in addresses.iter_mut().enumerate() {
        positions.place(position, &mut point);
        let decoding = Decoding { kernel, level, ids: &ids, point: &point };
        let (word, field) = decoding.field()?;
        let (shift, width) = (field.trailing_zeros(), field.count_ones());
        if !(1..=8).contains(&width) || field >> shift != (1 << width) - 1 {
            return None;
        }
        let found = decoding.evaluate(1 << width, shift).pop()?;
        let found =
            Vec::from_iter((0..1 << width).map(|code| f32::from_bits(found.get(code) as u32)));
        if !are_same(values.get_or_insert_with(|| found.clone()), found.into_iter()) {
            return None;
        }
        *address = word as usize * kernel.buffers[buffer].dtype.bits() as usize + shift as usize;
    }
    let (values, first) = (values?, *addresses.iter().min()?);
    let step = 8 * unit_bytes / UNIT;
    let mut sorted = addresses;
    sorted.sort_unstable();
    if first % 8 != 0 || !sorted.into_iter().eq((0..UNIT).map(|at| first + at * step)) {
        return None;
    }
    let codes = match unit_bytes {
        16 if values.len() == 16 => {
            Codes::Nibbles(integer(&values)?, addresses.map(|it| ((it - first) / 4) as u8))
        }
        32 if sorted == addresses => {
            integer(&values).map(Codes::Bytes).or_else(|| float(&values))?
        }
        _ => return None,
    };
    Some(Layout { codes, buffer, start: first / 8 })
}

/// The one buffer that `ids` load, and the bytes from each unit to the next, if they do the same in all.
fn source(kernel: &Kernel, ids: &[ValueId], unit: AxisSet) -> Option<(usize, usize)> {
    let (mut found, outer) = (None, unit.iter().next()?);
    for scalar in ids.iter().map(|&id| &kernel.value(id).scalar) {
        let mut indices = scalar.indices();
        if let Scalar::Load { buffer, .. } = *scalar {
            let index = indices.next()?;
            let step = index.stride(outer.checked_sub(1)?).filter(|&it| it > 0)?;
            let mut stride = step;
            for axis in (0..outer).rev() {
                index.stride(axis).filter(|&it| it == stride)?;
                stride = stride.checked_mul(kernel.axes[axis].extent)?;
            }
            let source = (buffer, step as usize * kernel.buffers[buffer].dtype.bytes());
            (*found.get_or_insert(source) == source).then_some(())?;
        }
        let is_gathered = scalar.indices().next().is_some() && !scalar.operands().is_empty();
        (!is_gathered && indices.all(|it| it.axes().without(unit) == AxisSet::EMPTY))
            .then_some(())?;
    }
    found
}

fn are_same(values: &[f32], others: impl ExactSizeIterator<Item = f32>) -> bool {
    let is_same = |(x, y): (&f32, f32)| x.to_bits() == y.to_bits() || x.is_nan() && y.is_nan();
    values.len() == others.len() && values.iter().zip(others).all(is_same)
}

fn integer(values: &[f32]) -> Option<Integer> {
    let count = values.len() as u32;
    let with = |flip: u32| Integer { mask: count - 1, flip, bias: 0.0 - values[flip as usize] };
    let fits =
        |it: &Integer| are_same(values, (0..count).map(|code| (code ^ it.flip) as f32 - it.bias));
    [0, count / 2].map(with).into_iter().find(fits)
}

fn float(values: &[f32]) -> Option<Codes> {
    let decode = |dtype, byte: u16| match Literal::from_bytes(dtype, &[byte as u8]).number() {
        Number::Float(value) => value as f32,
        Number::Int(_) => unreachable!("the type is a float"),
    };
    let fits = |&dtype: &DType| are_same(values, (0..256).map(|byte| decode(dtype, byte)));
    Minifloat::of([DType::F8, DType::F8E4M3].into_iter().find(fits)?).map(Codes::Floats)
}

/// A value for each of some codes.
struct Lanes {
    words: Vec<u64>,
    bytes: usize,
}

impl Lanes {
    fn new(count: usize, bytes: usize, bits: impl Fn(usize) -> u64) -> Self {
        let mut words = vec![0u64; count * bytes / 8];
        for lane in 0..count {
            words[lane * bytes / 8] |=
                (bits(lane) & u64::MAX >> (64 - 8 * bytes)) << (lane * bytes % 8 * 8);
        }
        Self { words, bytes }
    }

    fn get(&self, lane: usize) -> u64 {
        self.words[lane * self.bytes / 8] >> (lane * self.bytes % 8 * 8)
            & u64::MAX >> (64 - 8 * self.bytes)
    }
}

/// The expression at one position of the first unit.
struct Decoding<'a> {
    kernel: &'a Kernel,
    level: Level,
    ids: &'a [ValueId],
    point: &'a [i64],
}

/// For each bit of a value, the bits of the loaded word that it can depend on.
type Sources = [u64; 64];

impl Decoding<'_> {
    fn at(&self, index: &Index) -> i64 {
        index.evaluate(self.point, &|_| 0)
    }

    fn holds(&self, bounds: &[rexla_ir::Bound]) -> bool {
        bounds.iter().all(|it| (0..it.limit).contains(&self.at(&it.index)))
    }

    fn place(&self, id: ValueId) -> usize {
        self.ids.binary_search(&id).expect("a slice has its operands")
    }

    /// Each value, for words that are the numbers below `count`, shifted left.
    fn evaluate(&self, count: usize, shift: u32) -> Vec<Lanes> {
        let (count, mut all) = (count.next_multiple_of(CHUNK), Vec::<Lanes>::new());
        for &id in self.ids {
            let value = self.kernel.value(id);
            let bytes = value.dtype.bytes();
            let mut lanes = Lanes::new(count, bytes, |lane| match &value.scalar {
                Scalar::Const(literal) => literal.bits,
                Scalar::Index(index) => self.at(index) as u64,
                Scalar::Within(bounds) => self.holds(bounds).into(),
                Scalar::Load { bounds, .. } if self.holds(bounds) => (lane as u64) << shift,
                Scalar::Bitcast(source) => all[self.place(*source)].get(lane),
                _ => 0,
            });
            if let Some((operation, sources)) = Operation::of(self.kernel, id) {
                let out = View::new(lanes.words.as_mut_ptr().cast(), 0, bytes);
                let mut operands = [out; 3];
                for (operand, source) in operands.iter_mut().zip(sources) {
                    let Lanes { words, bytes } = &all[self.place(source)];
                    *operand = View::new(words.as_ptr().cast_mut().cast(), 0, *bytes);
                }
                let args = ElementwiseArgs { out, operands, rows: 1, chunks: count / CHUNK };
                // SAFETY: schedules are made for levels that the processor has, and all have the chunks.
                unsafe { simd::elementwise_fn(self.level, operation)(&args) };
            }
            all.push(lanes);
        }
        all
    }

    /// The word that the last value depends on, and which of its bits.
    fn field(&self) -> Option<(i64, u64)> {
        let (constants, mut word, mut all) = (self.evaluate(1, 0), None, Vec::<Sources>::new());
        let union = |sources: &Sources| sources.iter().fold(0, |all, it| all | it);
        for &id in self.ids {
            let value = self.kernel.value(id);
            let (bits, of) = (value.dtype.bits() as usize, |id| &all[self.place(id)]);
            let known = |id| (union(of(id)) == 0).then(|| constants[self.place(id)].get(0));
            let power =
                |id| known(id).filter(|it| it.is_power_of_two() && !value.dtype.is_signed_int());
            let is_int = |id| !self.kernel.value(id).dtype.is_float();
            let extended = |id, bit: u64| {
                let dtype = self.kernel.value(id).dtype;
                let top = u64::from(dtype.bits()) - 1;
                if bit <= top || dtype.is_signed_int() { of(id)[bit.min(top) as usize] } else { 0 }
            };
            if let Scalar::Load { index, bounds, .. } = &value.scalar
                && self.holds(bounds)
                && *word.get_or_insert(self.at(index)) != self.at(index)
            {
                return None;
            }
            let mixed = value.scalar.operands().iter().fold(0, |all, &it| all | union(of(it)));
            let source =
                |bit: u64| match value.scalar {
                    Scalar::Load { ref bounds, .. } => u64::from(self.holds(bounds)) << bit,
                    Scalar::Bitcast(a) => of(a)[bit as usize],
                    Scalar::Convert(a) if is_int(a) && is_int(id) => extended(a, bit),
                    Scalar::Select(test, a, b) if let Some(test) = known(test) => {
                        of(if test != 0 { a } else { b })[bit as usize]
                    }
                    Scalar::Binary(op, a, b) if is_int(id) => match op {
                        BinaryOp::And
                            if [a, b]
                                .iter()
                                .any(|&it| known(it).is_some_and(|mask| mask >> bit & 1 == 0)) =>
                        {
                            0
                        }
                        BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => {
                            of(a)[bit as usize] | of(b)[bit as usize]
                        }
                        BinaryOp::ShiftLeft if let Some(count) = known(b) => {
                            bit.checked_sub(count).map_or(0, |it| of(a)[it as usize])
                        }
                        BinaryOp::ShiftRight if let Some(count) = known(b) => {
                            extended(a, bit.saturating_add(count))
                        }
                        BinaryOp::Divide if let Some(divisor) = power(b) => {
                            extended(a, bit + u64::from(divisor.ilog2()))
                        }
                        BinaryOp::Remainder if let Some(divisor) = power(b) => {
                            if 1 << bit < divisor { of(a)[bit as usize] } else { 0 }
                        }
                        _ => mixed,
                    },
                    _ => mixed,
                };
            all.push(std::array::from_fn(|bit| if bit < bits { source(bit as u64) } else { 0 }));
        }
        Some((word?, union(all.last()?)))
    }
}
