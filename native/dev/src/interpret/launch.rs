//! One launch: for each row, each pass of reductions and then the stores.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{Atom, BinaryOp, Bound, DType, Dims, Index, Kernel, Literal, Number, ReduceOp};
use rexla_runtime::Address;

use super::memory::Memory;
use crate::scalar;
use crate::tensor::advance;

type Result<T> = std::result::Result<T, String>;

pub(super) fn run(kernel: &Kernel, addresses: &[Address], memory: &mut Memory) -> Result<()> {
    check_arguments(kernel, addresses, memory)?;
    if kernel.skeleton == Skeleton::Gemv {
        return kernel.gemv_parts().iter().try_for_each(|part| run_whole(part, addresses, memory));
    }
    run_whole(kernel, addresses, memory)
}

fn run_whole(kernel: &Kernel, addresses: &[Address], memory: &mut Memory) -> Result<()> {
    let flags = |elements: i64| vec![false; elements as usize];
    let mut launch = Launch {
        kernel,
        addresses,
        memory,
        point: Dims::from_elem(0, kernel.axes.len()),
        values: vec![Literal::int(DType::U8, 0); kernel.values.len()],
        stored: kernel.buffers.iter().map(|buffer| flags(buffer.elements)).collect(),
    };
    if kernel.skeleton.has_scores() {
        return launch.run_with_scores();
    }
    let inner = kernel.axes_with(Role::Inner);
    // The axes of the rows, and those that each store adds to them.
    let mut rows = (0..kernel.axes.len()).collect::<AxisSet>().without(inner);
    let mut along = inner;
    if kernel.skeleton == Skeleton::Bundle {
        (rows, along) = (AxisSet::EMPTY, rows);
    }
    let own = |store: &Store| match store.index.axes() {
        axes if !axes.intersects(along) => AxisSet::EMPTY,
        axes if kernel.skeleton == Skeleton::Bundle => axes,
        _ => along,
    };
    let stores = kernel.stores.chunk_by(|a, b| own(a) == own(b));
    let stores: Vec<_> = stores
        .map(|all| (kernel.slice(all.iter().flat_map(Store::operands)), all, own(&all[0])))
        .collect();
    let passes: Vec<Pass> = kernel.passes().into_iter().map(|it| Pass::new(kernel, it)).collect();

    launch.for_each(rows, &mut |launch| {
        passes.iter().try_for_each(|pass| launch.pass(pass, inner))?;
        stores.iter().try_for_each(|(body, stores, axes)| {
            launch.for_each(*axes, &mut |launch| {
                launch.compute(body)?;
                stores.iter().try_for_each(|store| launch.store(store))
            })
        })
    })
}

/// Reductions over the same axes, and the values that they need.
struct Pass {
    reductions: Vec<ValueId>,
    body: Vec<ValueId>,
}

impl Pass {
    fn new(kernel: &Kernel, reductions: Vec<ValueId>) -> Self {
        let operands = reductions.iter().flat_map(|&id| kernel.value(id).scalar.operands());
        Self { body: kernel.slice(operands), reductions }
    }
}

fn check_arguments(kernel: &Kernel, addresses: &[Address], memory: &mut Memory) -> Result<()> {
    if addresses.len() != kernel.buffers.len() {
        return Err(format!("{} addresses for {} buffers", addresses.len(), kernel.buffers.len()));
    }
    for (at, (buffer, &address)) in kernel.buffers.iter().zip(addresses).enumerate() {
        let bytes = buffer.elements as usize * buffer.dtype.bytes();
        memory.bytes(address, bytes).map_err(|error| format!("b{at}: {error}"))?;
        if buffer.written && addresses.iter().filter(|&&other| other == address).count() > 1 {
            return Err(format!("b{at} is written, and overlaps another buffer"));
        }
    }
    Ok(())
}

struct Launch<'a> {
    kernel: &'a Kernel,
    addresses: &'a [Address],
    memory: &'a mut Memory,
    point: Dims,
    values: Vec<Literal>,
    /// For each buffer, the elements that this launch has stored.
    stored: Vec<Vec<bool>>,
}

impl Launch<'_> {
    /// Visits each point of `axes`, and leaves their coordinates at 0.
    fn for_each(
        &mut self,
        axes: AxisSet,
        visit: &mut dyn FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let extents: Dims = axes.iter().map(|axis| self.kernel.axes[axis].extent).collect();
        let mut position = Dims::from_elem(0, extents.len());
        for _ in 0..extents.iter().product() {
            visit(self)?;
            advance(&mut position, &extents);
            axes.iter().zip(&position).for_each(|(axis, &at)| self.point[axis] = at);
        }
        Ok(())
    }

    /// Each store on its own, with the scores computed anew for each term.
    fn run_with_scores(&mut self) -> Result<()> {
        let kernel = self.kernel;
        for store in &kernel.stores {
            let mut sums = kernel.reductions(store.operands());
            let is_score =
                |id: &mut ValueId| kernel.value(*id).scalar.consumes() == Some(Role::Depth);
            let own_scores = Pass::new(kernel, sums.extract_if(.., is_score).collect());
            let (sum, body) = (Pass::new(kernel, sums), kernel.slice(store.operands()));
            let scores = Pass::new(kernel, kernel.reductions(sum.body.iter().copied()));
            self.for_each(store.index.axes(), &mut |launch| {
                match sum.reductions[..] {
                    [] => launch.pass(&own_scores, kernel.axes_with(Role::Depth))?,
                    _ => launch.weighted_sum(&scores, &sum)?,
                }
                launch.compute(&body)?;
                launch.store(store)
            })?;
        }
        Ok(())
    }

    /// The one reduction of `sum` at the present point, in `f64`.
    fn weighted_sum(&mut self, scores: &Pass, sum: &Pass) -> Result<()> {
        let (kernel, id) = (self.kernel, sum.reductions[0]);
        let scalar = &kernel.value(id).scalar;
        let (operands, role) = (scalar.operands(), scalar.consumes().expect("it is a reduction"));
        // The first operand, and the product of the others.
        let mut pairs: Vec<(f64, f64)> = Vec::new();
        self.for_each(kernel.axes_with(role), &mut |launch| {
            launch.pass(scores, kernel.axes_with(Role::Depth))?;
            launch.compute(&sum.body)?;
            let of =
                |id: &ValueId| f64::from(f32::from_bits(launch.values[id.index()].bits as u32));
            pairs.push((of(&operands[0]), operands[1..].iter().map(of).product()));
            Ok(())
        })?;
        let greatest = pairs.iter().fold(f64::NEG_INFINITY, |most, (logit, _)| most.max(*logit));
        let weight = |logit: f64| f64::from((logit - greatest).exp() as f32);
        let total = || pairs.iter().map(|&(logit, _)| weight(logit)).sum::<f64>();
        let result = match scalar {
            Scalar::Statistic(ReduceOp::Max, _) => greatest,
            Scalar::Statistic(..) => total(),
            Scalar::Attend { .. } => {
                pairs.iter().map(|&(logit, value)| weight(logit) * value).sum::<f64>() / total()
            }
            _ => pairs.iter().fold(0.0, |sum, (left, right)| sum + left * right),
        };
        self.values[id.index()] = Literal::new(DType::F32, Number::Float(result));
        Ok(())
    }

    fn pass(&mut self, Pass { reductions, body }: &Pass, axes: AxisSet) -> Result<()> {
        let mut terms = vec![Vec::new(); reductions.len()];
        self.for_each(axes, &mut |launch| {
            launch.compute(body)?;
            reductions
                .iter()
                .zip(&mut terms)
                .for_each(|(&id, terms)| terms.push(launch.term(id).1));
            Ok(())
        })?;
        for (&id, terms) in reductions.iter().zip(&terms) {
            let (op, term) = self.term(id);
            let all = pairwise(op.combiner(), terms);
            self.values[id.index()] = scalar::binary(op.combiner(), op.identity(term.dtype), all);
        }
        Ok(())
    }

    /// A reduction's operation, and what the present point gives to it.
    fn term(&self, id: ValueId) -> (ReduceOp, Literal) {
        let of = |id: ValueId| self.values[id.index()];
        match self.kernel.value(id).scalar {
            Scalar::Reduce(op, a) => (op, of(a)),
            Scalar::Dot { left, right, .. } | Scalar::Score { query: left, key: right, .. } => {
                (ReduceOp::Sum, scalar::binary(BinaryOp::Multiply, of(left), of(right)))
            }
            _ => unreachable!("a pass holds only reductions"),
        }
    }

    fn compute(&mut self, body: &[ValueId]) -> Result<()> {
        for &id in body {
            let value = self.value(id);
            self.values[id.index()] =
                value.map_err(|e| format!("{id} at {:?}: {e}", self.point))?;
        }
        Ok(())
    }

    fn value(&mut self, id: ValueId) -> Result<Literal> {
        let Value { dtype, ref scalar } = *self.kernel.value(id);
        let of = |id: &ValueId| self.values[id.index()];
        Ok(match scalar {
            Scalar::Const(literal) => *literal,
            Scalar::Index(index) => Literal::int(dtype, self.index(index)?),
            Scalar::Within(bounds) => Literal::int(dtype, self.within(bounds)?.into()),
            Scalar::Load { bounds, .. } if !self.within(bounds)? => Literal { dtype, bits: 0 },
            Scalar::Load { buffer, index, .. } => {
                let mut bytes = [0; 8];
                let address = self.address(*buffer, self.index(index)?)?;
                self.memory.read(address, &mut bytes[..dtype.bytes()])?;
                Literal { dtype, bits: u64::from_le_bytes(bytes) }
            }
            Scalar::Unary(op, a) => scalar::unary(*op, of(a)),
            Scalar::Binary(op, a, b) => scalar::binary(*op, of(a), of(b)),
            Scalar::Compare(op, a, b) => scalar::compare(*op, of(a), of(b)),
            Scalar::Select(flag, a, b) => of(if of(flag).bits != 0 { a } else { b }),
            Scalar::Convert(a) => of(a).convert(dtype),
            Scalar::Bitcast(a) => Literal { dtype, bits: of(a).bits },
            Scalar::Reduce(..)
            | Scalar::Dot { .. }
            | Scalar::TransposedDot { .. }
            | Scalar::Statistic(..)
            | Scalar::Score { .. }
            | Scalar::Attend { .. } => of(&id),
        })
    }

    fn store(&mut self, store: &Store) -> Result<()> {
        let element = self.index(&store.index)?;
        let address = self.address(store.buffer, element)?;
        if std::mem::replace(&mut self.stored[store.buffer][element as usize], true) {
            return Err(format!("b{}[{element}] is stored twice", store.buffer));
        }
        let Literal { dtype, bits } = self.values[store.value.index()];
        self.memory.write(address, &bits.to_le_bytes()[..dtype.bytes()])
    }

    fn index(&self, index: &Index) -> Result<i64> {
        let value_of = |id: ValueId| self.values[id.index()].bits as i64;
        let mut clamped = Ok(());
        index.visit(&mut |atom| {
            if let Atom::Value { value, extent } = *atom
                && !(0..extent).contains(&value_of(value))
            {
                clamped = Err(format!("{value} is {}, not in 0..{extent}", value_of(value)));
            }
        });
        clamped.map(|()| index.evaluate(&self.point, &value_of))
    }

    fn within(&self, bounds: &[Bound]) -> Result<bool> {
        bounds.iter().try_fold(true, |all, bound| {
            Ok(all & (0..bound.limit).contains(&self.index(&bound.index)?))
        })
    }

    fn address(&self, buffer: usize, element: i64) -> Result<Address> {
        let declared = self.kernel.buffers[buffer];
        if !(0..declared.elements).contains(&element) {
            return Err(format!(
                "b{buffer}[{element}] is outside its {} elements",
                declared.elements
            ));
        }
        Ok(self.addresses[buffer] + element as u64 * declared.dtype.bytes() as u64)
    }
}

fn pairwise(op: BinaryOp, terms: &[Literal]) -> Literal {
    match terms.split_at(terms.len() / 2) {
        ([], only) => only[0],
        (left, right) => scalar::binary(op, pairwise(op, left), pairwise(op, right)),
    }
}
