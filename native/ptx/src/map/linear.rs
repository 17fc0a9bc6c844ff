//! The vectorised elementwise kernel. Threads follow the order of the stores, so those coalesce.
//!
//! The number of points is a parameter, so kernels that differ only in their slowest extent share
//! one module.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::Store;
use rexla_ir::limits::MAX_ELEMENTS;
use rexla_ir::{Atom, Index, Kernel};
use rexla_schedule::Span;

use crate::access::Accesses;
use crate::access::opened;
use crate::body::Body;
use crate::builder::{Place, Val};
use crate::cost;
use crate::index::{div_ceil, power_below};

/// Guessed.
pub const THREADS: i64 = 256;

/// For each thread. Derived by Little's law: a full multiprocessor then has three times what it
/// needs to cover the latency of memory.
const BYTES_IN_FLIGHT: i64 = 32;
/// The most vectors for each thread. Guessed.
const MAX_STEPS: i64 = 8;

/// A smaller kernel is over before unrolling could pay for its compile time. Guessed.
const FEW_POINTS: i64 = 1 << 18;

pub struct Linear<'a> {
    /// Its slowest axis may be longer than the kernel's.
    span: Span,
    stores: Vec<&'a Store>,
    width: i64,
    /// Vectors for each thread, a block apart.
    steps: i64,
    /// Whether there can be points that fill no vector.
    has_tail: bool,
}

impl<'a> Linear<'a> {
    /// The schedule of `stores`, which depend on all of `axes` and no other.
    pub fn new(kernel: &'a Kernel, axes: AxisSet, stores: Vec<&'a Store>) -> Self {
        let exact = Span::new(kernel, axes);
        let is_flat = exact.axes.len() == 1 && is_flat(kernel, &stores);
        let is_large = is_flat || exact.extent() > FEW_POINTS;
        let span = match is_flat {
            true => Span { dims: vec![MAX_ELEMENTS], ..exact.clone() },
            false => opened(exact.clone(), kernel),
        };
        let values = kernel.slice(stores.iter().flat_map(|store| store.operands()));
        let copies = cost::max_unroll(kernel, values.iter().copied());
        let (loads, written) = (Accesses::loads(kernel, values), Accesses::of(kernel, &stores));

        // A vector load does not make up for stores that leave gaps between threads.
        let limit = written.vector_width(&span, copies);
        let all = loads.clone().and(written);
        let width = all.vector_width(&span, limit);
        let loaded = loads.spanning(axes).bytes() * width;
        let wanted = if is_large && loaded > 0 { BYTES_IN_FLIGHT / loaded } else { 1 };
        let steps = power_below(wanted.min(MAX_STEPS).min(copies / width / 2));
        let has_tail = if is_flat { width > 1 } else { exact.extent() % width != 0 };
        Self { span, stores, width, steps, has_tail }
    }

    pub fn blocks(&self, points: i64) -> i64 {
        div_ceil(points / self.width, THREADS * self.steps).max(1)
    }

    /// The work of block number `block`, in a domain of `points` points.
    pub fn emit(&self, body: &Body, block: Val, points: Val) {
        let (b, width, capacity) = (body.b, self.width, self.span.extent());
        let block = b.variable(block, self.blocks(capacity).min(i32::MAX.into()));
        let thread = b.variable(b.special("%tid.x"), THREADS);
        let points = b.variable(points, capacity + 1);
        let visit = |places: &[Place]| {
            let points = body.spread(&[body.origin()], &self.span, places);
            body.store(&points, self.stores.iter().copied());
        };

        let (vectors, first) = (points.quotient(width), block * (THREADS * self.steps) + thread);
        b.only_if(Some(b.less(&first, &vectors)), || {
            let vector = |step: i64| match step {
                0 => (b.variable(b.index(&first), capacity / width), None),
                _ => b.clamp_to(&(first.clone() + step * THREADS), &vectors, capacity / width),
            };
            let spread = |(vector, guard): Place| {
                (0..width).map(move |elem| (vector.clone() * width + elem, guard))
            };
            visit(&(0..self.steps).map(vector).flat_map(spread).collect::<Vec<_>>());
        });

        // The first threads also take one each of the points that fill no vector.
        if self.has_tail {
            b.only_if(Some(b.less(&first, &points.modulo(width))), || {
                let at = b.index(&(vectors * width + first.clone()));
                visit(&[(b.variable(at, capacity), None)]);
            });
        }
    }
}

/// Whether `stores`, which have one axis, mean the same for any extent of it.
pub fn is_flat(kernel: &Kernel, stores: &[&Store]) -> bool {
    let values = kernel.slice(stores.iter().flat_map(|store| store.operands()));
    let loaded = values.into_iter().flat_map(|id| kernel.value(id).scalar.indices());
    let is_plain =
        |term: &(Atom, i64)| matches!(term, (Atom::Axis { .. }, 1) | (Atom::Value { .. }, _));
    loaded.chain(stores.iter().map(|store| &store.index)).flat_map(Index::terms).all(is_plain)
}
