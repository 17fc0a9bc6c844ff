//! One pass of an inlined kernel's reductions, with its accumulators in registers.

use cranelift_codegen::ir::InstBuilder;
use cranelift_frontend::Variable;
use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{DType, ReduceOp};
use smallvec::smallvec;

use super::evaluate::{Body, Point};
use super::lanes::{LANES, Lanes, Parts, is_packable, vector_type};

/// A reduction's running total for one or for all lanes.
struct Accumulator {
    variables: Vec<Variable>,
    form: fn(Parts) -> Lanes,
}

impl Body<'_, '_> {
    /// Gives each of `rows` the results of `reductions`.
    pub fn pass(&self, rows: &mut [Point], reductions: &[ValueId]) {
        let (along, singles) = self.along_rows(rows);
        let is_across =
            along.vector_axis.is_some_and(|at| self.kernel.axes[at].role == Role::Inner);
        for (&id, totals) in reductions.iter().zip(along.fold(singles, reductions, is_across)) {
            for (row, own) in totals.chunks(totals.len() / rows.len()).enumerate() {
                let total = match own {
                    [one] if is_across => self.join_lanes(id, one),
                    [one] => one.clone(),
                    four => self.join_lanes_of_each(id, four),
                };
                let shared = || Lanes::Uniform(self.asm.lane(&total, 0));
                rows[row].values[id.index()] = Some(if self.varies(id) { total } else { shared() });
            }
        }
    }

    /// For each reduction, the total of each row. If `is_across`, its lanes are yet to be joined.
    fn fold(&self, rows: Vec<Point>, reductions: &[ValueId], is_across: bool) -> Vec<Vec<Lanes>> {
        let axis = self.vector_axis.filter(|_| is_across);
        let each = axis.map_or(1, |axis| self.vectors(axis, rows.len()) as usize);
        let fresh = |&id: &ValueId| (0..each * rows.len()).map(|_| self.accumulator(id)).collect();
        let totals: Vec<Vec<Accumulator>> = reductions.iter().map(fresh).collect();
        let operands = reductions.iter().flat_map(|&id| self.kernel.value(id).scalar.operands());
        let (inner, wanted) = (self.kernel.axes_with(Role::Inner), self.kernel.slice(operands));
        self.walk(inner, rows, &wanted, true, &|points| {
            for (&id, totals) in reductions.iter().zip(&totals) {
                points.iter().for_each(|it| self.accumulate(it, id, &totals[it.accumulator]));
            }
        });
        let of_rows = |(&id, totals): (&ValueId, &Vec<Accumulator>)| {
            let totals: Vec<Lanes> = totals.iter().map(|total| self.read(total)).collect();
            totals.chunks(each).map(|own| self.join(id, own)).collect()
        };
        reductions.iter().zip(&totals).map(of_rows).collect()
    }

    fn reduction(&self, id: ValueId) -> (ReduceOp, DType) {
        let value = self.kernel.value(id);
        (if let Scalar::Reduce(op, _) = value.scalar { op } else { ReduceOp::Sum }, value.dtype)
    }

    /// Joins partial results pairwise.
    fn join(&self, id: ValueId, partial: &[Lanes]) -> Lanes {
        let (op, dtype) = self.reduction(id);
        match partial.split_at(partial.len() / 2) {
            ([], only) => only[0].clone(),
            (a, b) => self.binary(op.combiner(), dtype, &self.join(id, a), &self.join(id, b)),
        }
    }

    fn join_lanes(&self, id: ValueId, total: &Lanes) -> Lanes {
        self.join(id, &[0, 1, 2, 3].map(|lane| Lanes::Uniform(self.asm.lane(total, lane))))
    }

    /// The same of four totals, as the lanes of one. Two rounds of a transposition do it for all.
    fn join_lanes_of_each(&self, id: ValueId, totals: &[Lanes]) -> Lanes {
        let (asm, dtype) = (self.asm, self.kernel.value(id).dtype);
        if dtype.bytes() > 4 {
            return Lanes::Each(
                totals.iter().map(|it| asm.lane(&self.join_lanes(id, it), 0)).collect(),
            );
        }
        let neighbours = |pair: &[Lanes]| {
            let parts = [0, 1].map(|at| asm.packed(&pair[at], dtype)[0]);
            let every_other = |first: u8| {
                let source = |byte: u8| first + byte / 4 * 8 + byte % 4;
                Lanes::Packed(smallvec![asm.shuffle(parts, vector_type(dtype), source)])
            };
            self.join(id, &[0, 4].map(every_other))
        };
        neighbours(&[neighbours(&totals[..2]), neighbours(&totals[2..])])
    }

    fn accumulator(&self, id: ValueId) -> Accumulator {
        let (op, dtype) = self.reduction(id);
        let identity = self.asm.constant(op.identity(dtype));
        let (parts, form): (Parts, fn(Parts) -> Lanes) = match self.vector_axis {
            None => (smallvec![identity], |parts| Lanes::Uniform(parts[0])),
            Some(_) if is_packable(dtype) => {
                (self.asm.packed(&Lanes::Uniform(identity), dtype), Lanes::Packed)
            }
            Some(_) => (smallvec![identity; LANES], Lanes::Each),
        };
        Accumulator { variables: parts.into_iter().map(|it| self.asm.variable(it)).collect(), form }
    }

    fn read(&self, total: &Accumulator) -> Lanes {
        (total.form)(total.variables.iter().map(|&it| self.asm.get(it)).collect())
    }

    fn accumulate(&self, point: &Point, id: ValueId, total: &Accumulator) {
        let (asm, (op, dtype), before) = (self.asm, self.reduction(id), self.read(total));
        let mut after = match self.kernel.value(id).scalar {
            Scalar::Reduce(_, term) => {
                self.binary(op.combiner(), dtype, &before, point.value(term))
            }
            Scalar::Dot { left, right, .. } => {
                let operands = [point.value(left), point.value(right), &before];
                asm.zip(&operands, dtype, true, |it| match dtype.is_float() {
                    true => ins!(asm, fma(it[0], it[1], it[2])),
                    false => ins!(asm, iadd(ins!(asm, imul(it[0], it[1])), it[2])),
                })
            }
            _ => unreachable!("attention is never inlined"),
        };
        if point.repeated > 0 {
            let is_new = asm.integers([0, 1, 2, 3].map(|lane| -i32::from(lane >= point.repeated)));
            after = self.select(dtype, &Lanes::Mask(smallvec![is_new]), &after, &before);
        }
        let parts = match after {
            Lanes::Uniform(value) => smallvec![value],
            Lanes::Each(parts) | Lanes::Packed(parts) | Lanes::Mask(parts) => parts,
        };
        total.variables.iter().zip(parts).for_each(|(&variable, part)| asm.set(variable, part));
    }
}
