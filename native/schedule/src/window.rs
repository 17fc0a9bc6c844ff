//! A reduction over so few points that one thread can hold all of them: a pooling window, or the
//! taps of a depthwise convolution.

use rexla_ir::Kernel;
use rexla_ir::kernel::{Reindexing, Role, Scalar, Store, Value, ValueId, rename, rename_in_store};
use rexla_ir::{Index, ReduceOp};

use crate::Span;
use crate::edit::{forward, tidy};

/// The most taps. Guessed: an 11×11 window fits, and a longer sum is better served as a reduction.
const MAX_TAPS: i64 = 128;

pub struct Window<'a> {
    kernel: &'a Kernel,
    pub taps: Span,
}

impl<'a> Window<'a> {
    pub fn of(kernel: &'a Kernel) -> Option<Self> {
        let taps = Span::of(kernel, Role::Inner);
        (2..=MAX_TAPS).contains(&taps.extent()).then_some(Self { kernel, taps })
    }

    /// A `Reduce` or `Rows` kernel as a map, with each reduction unrolled into a chain in the order of
    /// the taps.
    pub fn unrolled(&self) -> Kernel {
        let (kernel, count) = (self.kernel, self.kernel.values.len());
        // The body is copied for each tap, and tidying merges the values that do not vary.
        let copy_of = |tap: i64, id: ValueId| ValueId((tap as usize * count + id.index()) as u32);
        let mut map = Kernel { values: Vec::new(), stores: Vec::new(), ..kernel.clone() };
        let mut stores: Vec<Vec<Store>> = vec![Vec::new(); kernel.stores.len()];
        for tap in 0..self.taps.extent() {
            let (mut copy, point) = (kernel.clone(), Index::from(tap).delinearize(&self.taps.dims));
            for (&axis, position) in self.taps.axes.iter().zip(&point).rev() {
                Reindexing::fixing(&copy.axes, axis, position.offset()).apply_to(&mut copy);
            }
            let moved = |id| copy_of(tap, id);
            copy.values.iter_mut().for_each(|value| rename(&mut value.scalar, &moved));
            for ((mut store, own), original) in
                copy.stores.into_iter().zip(&mut stores).zip(&kernel.stores)
            {
                rename_in_store(&mut store, &moved);
                own.extend(
                    (tap == 0 || original.index.axes().intersects(self.taps.axis_set()))
                        .then_some(store),
                );
            }
            map.values.extend(copy.values);
            map.axes = copy.axes;
        }
        for (id, &Value { dtype, ref scalar }) in kernel.value_ids().zip(&kernel.values) {
            let &Scalar::Reduce(op, operand) = scalar else { continue };
            // Only a sum can tell that it began with its identity: -0 and 0 make 0.
            let start =
                (op == ReduceOp::Sum).then(|| map.push(dtype, Scalar::Const(op.identity(dtype))));
            let terms =
                start.into_iter().chain((0..self.taps.extent()).map(|tap| copy_of(tap, operand)));
            let total = terms.reduce(|a, b| map.push(dtype, Scalar::Binary(op.combiner(), a, b)));
            for tap in 0..self.taps.extent() {
                forward(&mut map, copy_of(tap, id), total.expect("a window has taps"));
            }
        }
        tidy(Kernel { stores: stores.concat(), ..map })
    }
}
