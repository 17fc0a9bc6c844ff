//! Short rows that lie end to end, and start inside sectors, pass through shared memory.
//!
//! A block's rows together are one aligned stretch of memory. Its threads copy that in vectors, and
//! teams then find their rows in the copy. Stores along the rows go the other way. The copy needs no
//! padding, since rows of such a length start in different banks.

use rexla_ir::kernel::{Scalar, Store, ValueId};
use rexla_ir::{DType, Index, Kernel};

use super::layout::Layout;
use crate::body::{Body, Point};
use crate::builder::{Array, Place, VECTOR_BYTES};
use crate::index::padded;

/// At under 2 KiB each.
const MOST_REPEATED: usize = 4;

/// The loads and stores that go through all the rows in order, from the start of a vector.
#[derive(Clone)]
pub struct Packing {
    loads: Vec<(ValueId, Stretch)>,
    /// By position among the kernel's stores.
    stores: Vec<(usize, Stretch)>,
    /// Loads that are the same for every row, such as a norm's scale. A block copies them once.
    repeated: Vec<ValueId>,
    /// What all the stretches take of shared memory, for each point.
    bytes: i64,
}

#[derive(Clone, Copy)]
struct Stretch {
    buffer: usize,
    dtype: DType,
    /// The element at which the first row starts.
    offset: i64,
    /// What the stretches before it take of shared memory, for each point.
    bytes_before: i64,
}

impl Packing {
    pub fn find(kernel: &Kernel, layout: &Layout) -> Self {
        let spans = [&layout.sides[1].span, &layout.inner];
        let axes = spans.iter().flat_map(|span| span.axes.iter().zip(&span.dims));
        let flat =
            axes.fold(Index::default(), |sum, (&axis, &dim)| sum * dim + Index::axis(axis, dim));
        let mut taken = 0;
        let mut stretch = |buffer: usize, index: &Index| {
            let dtype = kernel.buffers[buffer].dtype;
            let (bytes, bytes_before) = (dtype.bytes() as i64, taken);
            let offset = Some(index.offset()).filter(|offset| {
                index.terms() == flat.terms() && offset * bytes % VECTOR_BYTES == 0
            })?;
            taken += bytes;
            Some(Stretch { buffer, dtype, offset, bytes_before })
        };
        let loads = kernel.value_ids().filter_map(|id| match &kernel.value(id).scalar {
            Scalar::Load { buffer, index, bounds } if bounds.is_empty() => {
                Some((id, stretch(*buffer, index)?))
            }
            _ => None,
        });
        let loads = loads.collect();
        let stores = kernel.stores.iter().enumerate();
        let stores =
            stores.filter_map(|(at, store)| Some((at, stretch(store.buffer, &store.index)?)));
        let stores = stores.collect();

        let dependence = kernel.dependence();
        let repeated = kernel.value_ids().filter(|&id| {
            kernel.value(id).scalar.is_direct_load()
                && dependence[id.index()].intersects(layout.inner.axis_set())
                && !dependence[id.index()].intersects(spans[0].axis_set())
        });
        Self { loads, stores, repeated: repeated.take(MOST_REPEATED).collect(), bytes: taken }
    }

    pub fn count(&self) -> usize {
        self.loads.len() + self.stores.len()
    }
}

/// A block's copy, as one of its threads sees it. The layout has one trip.
pub struct Packed<'a> {
    pub body: &'a Body<'a>,
    pub layout: &'a Layout,
    pub packing: &'a Packing,
    pub block: Index,
    pub thread: Index,
    /// The rows of the whole kernel.
    pub rows: Index,
    /// The row of the thread's team, among those of the kernel.
    pub row: Index,
}

impl Packed<'_> {
    /// Copies the block's rows in, and gives `points`, at `places` in their row, what they load.
    pub fn load(&self, points: &mut [Point], places: &[Place]) {
        let (body, b, inner) = (self.body, self.body.b, &self.layout.inner);
        // All the loads are in flight before the first is waited for.
        let (mut copies, mut rows) = (Vec::new(), Vec::new());
        for (id, stretch) in &self.packing.loads {
            let ([global, cells], shared) = (self.share(stretch), self.shared(stretch));
            copies.push((shared, cells, b.load(body.buffers[stretch.buffer], &global)));
            rows.push((*id, shared, self.cell(stretch, &0.into())));
        }
        let mut end = self.packing.bytes * self.points();
        for &id in &self.packing.repeated {
            // A block has more threads than a row has points.
            let place = b.clamp(&self.thread, inner.extent());
            let (buffer, source) = body.sources(&[body.moved(&body.origin(), inner, &place)], id);
            let bytes = buffer.dtype.bytes() as i64;
            let first = end / bytes;
            end += padded(inner.extent() * bytes, VECTOR_BYTES);
            let shared = b.shared_array(buffer.dtype, end / bytes);
            copies.push((shared, vec![(place.0 + first, place.1)], b.load(buffer, &source)));
            rows.push((id, shared, first.into()));
        }
        for (shared, cells, values) in copies {
            b.store(shared, &cells, &values);
        }
        b.barrier();
        for (id, shared, start) in rows {
            let cells: Vec<Place> =
                places.iter().map(|(at, _)| (start.clone() + at.clone(), None)).collect();
            let values = b.load(shared, &cells);
            points.iter_mut().zip(values).for_each(|(point, x)| point.reduced.push((id, x)));
        }
    }

    /// Performs `stores` at `points`. Every thread of the block must get here.
    pub fn store(&self, points: &[Point], places: &[Place], stores: &[&Store]) {
        let (body, b) = (self.body, self.body.b);
        let packed = || self.packing.stores.iter().map(|(at, to)| (&body.kernel.stores[*at], to));
        let values = body.evaluate(points, packed().map(|(store, _)| store.value));
        for (store, stretch) in packed() {
            let cell = |(point, (at, _)): (&Point, &Place)| (self.cell(stretch, at), point.guard);
            let cells: Vec<Place> = points.iter().zip(places).map(cell).collect();
            b.store(self.shared(stretch), &cells, &values[store.value]);
        }
        let others = stores.iter().copied().filter(|&store| packed().all(|(own, _)| own != store));
        body.store(points, others);
        b.barrier();
        for (_, stretch) in packed() {
            let [global, cells] = self.share(stretch);
            b.store(body.buffers[stretch.buffer], &global, &b.load(self.shared(stretch), &cells));
        }
    }

    /// The points of a block: a whole number of sectors of any type.
    fn points(&self) -> i64 {
        self.layout.teams * self.layout.inner.extent()
    }

    fn first_cell(&self, stretch: &Stretch) -> i64 {
        stretch.bytes_before * self.points() / stretch.dtype.bytes() as i64
    }

    fn shared(&self, stretch: &Stretch) -> Array {
        self.body.b.shared_array(stretch.dtype, self.first_cell(stretch) + self.points())
    }

    /// The cell for a position in the team's row. A team past the edge has the last row's.
    fn cell(&self, stretch: &Stretch, position: &Index) -> Index {
        let (b, teams) = (self.body.b, self.layout.teams);
        let row = b.materialize(b.index(&(self.row.clone() + self.block.clone() * -teams)));
        let start = b.variable(row, teams) * self.layout.inner.extent();
        start + position.clone() + self.first_cell(stretch)
    }

    /// The elements that the thread copies, and their cells: vectors a block apart, and then one of
    /// the kernel's last elements, which fill no vector.
    fn share(&self, stretch: &Stretch) -> [Vec<Place>; 2] {
        let (b, lanes) = (self.body.b, VECTOR_BYTES / stretch.dtype.bytes() as i64);
        let (vectors, total) =
            (self.points() / lanes, self.rows.clone() * self.layout.inner.extent());
        let (first, whole) = (self.block.clone() * vectors, total.quotient(lanes));
        let mut own: Vec<Place> = Vec::new();
        for step in (0..vectors).step_by(self.layout.threads() as usize) {
            let vector = self.thread.clone() + step;
            let exists = b.less(&(first.clone() + vector.clone()), &whole);
            let guard = b.both(b.below(&vector, vectors), Some(exists));
            own.extend((0..lanes).map(|lane| (vector.clone() * lanes + lane, guard)));
        }
        if self.layout.inner.extent() % lanes != 0 {
            let at = (whole + first.clone() * -1) * lanes + self.thread.clone();
            let exists = b.less(&self.thread, &total.modulo(lanes));
            own.push((at.clone(), b.both(b.below(&at, self.points()), Some(exists))));
        }
        [first * lanes + stretch.offset, self.first_cell(stretch).into()].map(|start| {
            own.iter().map(|(at, guard)| (start.clone() + at.clone(), *guard)).collect()
        })
    }
}
