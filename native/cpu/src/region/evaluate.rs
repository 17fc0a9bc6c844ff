//! An inlined kernel's values at a point.
//!
//! Each is computed as soon as the axes that it depends on have their coordinates, which hoists it
//! out of the loops over the others.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I32, I32X4};
use cranelift_codegen::ir::{InstBuilder, Value};
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{Atom, BinaryOp, Bound, CompareOp, DType, Index, Kernel};
use smallvec::smallvec;

use super::access::Storage;
use super::jit::Assembler;
use super::lanes::{LANES, Lanes, is_packable};
use super::ops::{binary_has_vectors, conversion_has_vectors, unary_has_vectors};

/// A word and a constant, which is kept apart so that it can go into an address.
#[derive(Clone, Copy, Default)]
pub(super) struct Sum {
    pub varying: Option<Value>,
    pub constant: i64,
}

#[derive(Clone)]
pub(super) struct Point {
    /// Along the vector axis, that of the first lane.
    pub coordinates: Vec<Sum>,
    /// The axes that have theirs.
    pub placed: AxisSet,
    pub values: Vec<Option<Lanes>>,
    /// Which of a reduction's accumulators it adds to.
    pub accumulator: usize,
    /// How many of its first lanes another point has too.
    pub repeated: usize,
}

impl Point {
    pub fn moved(&self, axis: usize, coordinate: Sum) -> Self {
        let mut point = Self { placed: self.placed | AxisSet::of(axis), ..self.clone() };
        point.coordinates[axis] = coordinate;
        point
    }

    pub fn value(&self, id: ValueId) -> &Lanes {
        self.values[id.index()].as_ref().expect("an operand is evaluated before its user")
    }
}

#[derive(Clone, Copy)]
pub(super) struct Body<'a, 'f> {
    pub asm: &'a Assembler<'f>,
    pub kernel: &'a Kernel,
    pub buffers: &'a [Storage<'a>],
    pub dependence: &'a [AxisSet],
    /// The axis along which a point has its lanes.
    pub vector_axis: Option<usize>,
    /// The one that takes its place along a row, if that is another.
    pub reduced_axis: Option<usize>,
}

impl Body<'_, '_> {
    /// Computes those of `wanted`, which is in the body's order, that can be known so far.
    pub fn evaluate(&self, point: &mut Point, wanted: &[ValueId]) {
        for &id in wanted {
            if point.values[id.index()].is_none()
                && self.dependence[id.index()].without(point.placed).is_empty()
            {
                point.values[id.index()] = Some(self.value(point, id));
            }
        }
    }

    /// The change of `index` from one lane to the next, if that is always the same.
    pub fn stride(&self, index: &Index) -> Option<i64> {
        self.vector_axis.map_or(Some(0), |axis| Kernel::stride(index, axis, self.dependence))
    }

    /// `index` at one lane, times `unit`, plus `start`. Terms that change less often are added first.
    pub fn sum(&self, point: &Point, index: &Index, lane: usize, unit: i64, start: Sum) -> Sum {
        let asm = self.asm;
        let mut terms: Vec<&(Atom, i64)> = index.terms().iter().collect();
        terms.sort_by_key(|(atom, _)| match *atom {
            Atom::Axis { axis, .. } => (Some(axis) == self.vector_axis, axis + 1),
            Atom::Value { value, .. } => {
                (false, self.dependence[value.index()].iter().last().map_or(0, |axis| axis + 1))
            }
            Atom::Div(..) | Atom::Mod(..) => (true, usize::MAX),
        });
        let mut sum = Sum { constant: start.constant + index.offset() * unit, ..start };
        for (atom, scale) in terms {
            let word = |varying| Sum { varying: Some(varying), constant: 0 };
            let term = match atom {
                Atom::Axis { axis, .. } => {
                    let own = point.coordinates[*axis];
                    let lane = if Some(*axis) == self.vector_axis { lane as i64 } else { 0 };
                    Sum { constant: own.constant + lane, ..own }
                }
                Atom::Value { value, .. } => word(asm.lane(point.value(*value), lane)),
                Atom::Div(inner, by) => {
                    word(ins!(asm, udiv(self.index(point, inner, lane), asm.word(*by))))
                }
                Atom::Mod(inner, by) => {
                    word(ins!(asm, urem(self.index(point, inner, lane), asm.word(*by))))
                }
            };
            let scale = scale.wrapping_mul(unit);
            sum.constant = sum.constant.wrapping_add(term.constant.wrapping_mul(scale));
            if let Some(varying) = term.varying {
                let scaled =
                    if scale == 1 { varying } else { ins!(asm, imul(varying, asm.word(scale))) };
                sum.varying = Some(sum.varying.map_or(scaled, |all| ins!(asm, iadd(all, scaled))));
            }
        }
        sum
    }

    pub fn index(&self, point: &Point, index: &Index, lane: usize) -> Value {
        self.asm.total(self.sum(point, index, lane, 1, Sum::default()))
    }

    /// A byte that is 1 if all the bounds hold at a lane.
    pub fn within(&self, point: &Point, bounds: &[Bound], lane: usize) -> Value {
        let asm = self.asm;
        let holds = |Bound { index, limit }: &Bound| {
            ins!(
                asm,
                icmp(
                    IntCC::UnsignedLessThan,
                    self.index(point, index, lane),
                    asm.word(*limit.max(&0))
                )
            )
        };
        let all = bounds.iter().map(holds).reduce(|a, b| ins!(asm, band(a, b)));
        all.unwrap_or_else(|| ins!(asm, iconst(I8, 1)))
    }

    /// A function of the lane, which is called only once if `id` is the same in all.
    pub fn each(&self, id: ValueId, function: impl Fn(usize) -> Value) -> Lanes {
        match self.varies(id) {
            true => Lanes::Each((0..LANES).map(function).collect()),
            false => Lanes::Uniform(function(0)),
        }
    }

    pub fn varies(&self, id: ValueId) -> bool {
        self.vector_axis.is_some_and(|axis| self.dependence[id.index()].contains(axis))
    }

    /// An index as a vector of `s32`, if it fits and has a stride.
    fn ramp(&self, point: &Point, index: &Index) -> Option<Value> {
        let (asm, stride) = (self.asm, self.stride(index).filter(|_| index.fits_i32())? as i32);
        let first = ins!(asm, splat(I32X4, ins!(asm, ireduce(I32, self.index(point, index, 0)))));
        Some(ins!(
            asm,
            iadd(first, asm.integers([0, 1, 2, 3].map(|lane| stride.wrapping_mul(lane))))
        ))
    }

    fn mask_of(&self, point: &Point, bounds: &[Bound]) -> Option<Value> {
        let asm = self.asm;
        let holds = |Bound { index, limit }: &Bound| {
            let ramp = self.ramp(point, index)?;
            let limit = asm.like(ramp, *limit.clamp(&0, &(1 << 31)));
            Some(asm.compare(CompareOp::Less, DType::U32, ramp, limit))
        };
        bounds.iter().map(holds).reduce(|a, b| Some(ins!(asm, band(a?, b?))))?
    }

    fn value(&self, point: &Point, id: ValueId) -> Lanes {
        let (asm, dtype) = (self.asm, self.kernel.value(id).dtype);
        let (of, type_of) = (|id| point.value(id), |id| self.kernel.value(id).dtype);
        match self.kernel.value(id).scalar {
            Scalar::Const(literal) => Lanes::Uniform(asm.constant(literal)),
            Scalar::Index(ref index) => {
                let ramp =
                    (self.varies(id) && dtype == DType::S32).then(|| self.ramp(point, index));
                ramp.flatten().map_or_else(
                    || {
                        self.each(id, |at| {
                            asm.convert(self.index(point, index, at), DType::S64, dtype)
                        })
                    },
                    |ramp| Lanes::Packed(smallvec![ramp]),
                )
            }
            Scalar::Within(ref bounds) => {
                self.varies(id).then(|| self.mask_of(point, bounds)).flatten().map_or_else(
                    || self.each(id, |at| ins!(asm, uextend(I32, self.within(point, bounds, at)))),
                    |mask| Lanes::Mask(smallvec![mask]),
                )
            }
            Scalar::Load { buffer, ref index, ref bounds } => {
                self.load(point, id, buffer, index, bounds)
            }
            Scalar::Unary(op, x) => {
                asm.zip(&[of(x)], dtype, unary_has_vectors(op), |it| asm.unary(op, dtype, it[0]))
            }
            Scalar::Binary(..) | Scalar::Convert(_)
                if let Some(position) = self.position(point, id) =>
            {
                position
            }
            Scalar::Binary(op, x, y) => self.binary(op, dtype, of(x), of(y)),
            Scalar::Compare(CompareOp::NotEqual, x, y)
                if let (mask @ Lanes::Mask(_), Scalar::Const(zero)) =
                    (of(x), &self.kernel.value(y).scalar)
                    && zero.bits == 0 =>
            {
                mask.clone()
            }
            Scalar::Compare(op, x, y) => self.compare(op, type_of(x), of(x), of(y)),
            Scalar::Select(condition, yes, no) => {
                self.select(dtype, of(condition), of(yes), of(no))
            }
            Scalar::Convert(x) => {
                let (from, has_vectors) = (type_of(x), conversion_has_vectors(type_of(x), dtype));
                asm.zip(&[of(x)], from, has_vectors, |it| asm.convert(it[0], from, dtype))
            }
            Scalar::Bitcast(x) => {
                let from = type_of(x);
                asm.zip(&[of(x)], from, is_packable(dtype), |it| asm.bitcast(it[0], from, dtype))
            }
            Scalar::Reduce(..)
            | Scalar::Dot { .. }
            | Scalar::TransposedDot { .. }
            | Scalar::Statistic(..)
            | Scalar::Score { .. }
            | Scalar::Attend { .. } => {
                unreachable!("an earlier pass has finished {id}")
            }
        }
    }

    /// A cheaper form of a scalar `s64` that is clamped to `0..=last`, as every dynamic index is. It
    /// takes a branch that is predicted, so a load need not wait for the clamp.
    fn position(&self, point: &Point, id: ValueId) -> Option<Lanes> {
        let (asm, scalar) = (self.asm, |id| &self.kernel.value(id).scalar);
        let bounded = |id, wanted| match *scalar(id) {
            Scalar::Binary(op, x, bound)
                if op == wanted
                    && let Scalar::Const(bound) = scalar(bound)
                    && bound.dtype.is_signed_int() =>
            {
                Some((x, bound.convert(DType::S64).bits as i64))
            }
            _ => None,
        };
        let clamped = if let Scalar::Convert(narrow) = *scalar(id) { narrow } else { id };
        let (raised, last @ 0..) = bounded(clamped, BinaryOp::Min)? else { return None };
        let (free, 0) = bounded(raised, BinaryOp::Max)? else { return None };
        let (&Lanes::Uniform(x), DType::S64) = (point.value(free), self.kernel.value(id).dtype)
        else {
            return None;
        };
        let x = asm.convert(x, self.kernel.value(free).dtype, DType::S64);
        let result = asm.variable(x);
        asm.only_if(ins!(asm, icmp(IntCC::UnsignedGreaterThan, x, asm.word(last))), || {
            asm.set(result, ins!(asm, smin(ins!(asm, smax(x, asm.word(0))), asm.word(last))));
        });
        Some(Lanes::Uniform(asm.get(result)))
    }

    pub fn binary(&self, op: BinaryOp, dtype: DType, x: &Lanes, y: &Lanes) -> Lanes {
        let asm = self.asm;
        match (op, x, y) {
            (BinaryOp::And | BinaryOp::Or | BinaryOp::Xor, Lanes::Mask(a), Lanes::Mask(b)) => {
                let wide = if a.len() + b.len() == 4 { DType::U64 } else { DType::U32 };
                let pairs = asm.mask_for(a, wide).into_iter().zip(asm.mask_for(b, wide));
                Lanes::Mask(pairs.map(|(a, b)| asm.binary(op, wide, a, b)).collect())
            }
            (BinaryOp::ShiftLeft | BinaryOp::ShiftRight, _, &Lanes::Uniform(count)) => {
                asm.zip(&[x], dtype, true, |it| asm.shift(op, dtype, it[0], count))
            }
            _ => asm.zip(&[x, y], dtype, binary_has_vectors(op, dtype), |it| {
                asm.binary(op, dtype, it[0], it[1])
            }),
        }
    }

    fn compare(&self, op: CompareOp, dtype: DType, x: &Lanes, y: &Lanes) -> Lanes {
        let asm = self.asm;
        let compare = |operands: &[Value]| {
            let truth = asm.compare(op, dtype, operands[0], operands[1]);
            if asm.type_of(truth).is_vector() { truth } else { ins!(asm, uextend(I32, truth)) }
        };
        match asm.zip(&[x, y], dtype, true, compare) {
            Lanes::Packed(masks) => Lanes::Mask(masks),
            scalars => scalars,
        }
    }

    pub fn select(&self, dtype: DType, condition: &Lanes, yes: &Lanes, no: &Lanes) -> Lanes {
        let (asm, operands) = (self.asm, [condition, yes, no]);
        if !is_packable(dtype) || operands.iter().all(|it| matches!(it, Lanes::Uniform(_))) {
            return asm.zip(&operands, dtype, false, |it| asm.select(it[0], it[1], it[2]));
        }
        let mask = match condition {
            Lanes::Mask(mask) => mask.clone(),
            _ => {
                let bytes = asm.packed(condition, DType::U8)[0];
                smallvec![asm.compare(CompareOp::Greater, DType::U8, bytes, asm.like(bytes, 0))]
            }
        };
        let (mask, [yes, no]) =
            (asm.mask_for(&mask, dtype), [yes, no].map(|it| asm.packed(it, dtype)));
        Lanes::Packed((0..mask.len()).map(|at| asm.select(mask[at], yes[at], no[at])).collect())
    }
}

impl Assembler<'_> {
    pub fn total(&self, Sum { varying, constant }: Sum) -> Value {
        match varying {
            Some(word) if constant == 0 => word,
            Some(word) => ins!(self, iadd(word, self.word(constant))),
            None => self.word(constant),
        }
    }
}
