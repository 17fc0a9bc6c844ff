//! Stages short, unaligned rows in shared memory, since reading them one by one would not coalesce.
//!
//! A block's rows together are one aligned segment of memory. Its threads copy that in vectors, and
//! teams then find their rows in the copy. Stores along the rows go the other way. The copy needs
//! no padding, since rows of such a length start in different banks.

use rexla_ir::kernel::{Scalar, Store, ValueId};
use rexla_ir::{DType, Index, Kernel};

use super::layout::Layout;
use crate::body::{Body, Point};
use crate::builder::{Array, Place, VECTOR_BYTES};
use crate::index::padded;

/// The most loads in [`Packing::repeated`]. Guessed; each takes under 2 KiB of shared memory.
const MAX_REPEATED: usize = 4;

/// The loads and stores that go through all the rows in order, from the start of a vector.
#[derive(Clone)]
pub struct Packing {
    loads: Vec<(ValueId, Segment)>,
    /// By position among the kernel's stores.
    stores: Vec<(usize, Segment)>,
    /// Loads that are the same for every row, such as a norm's scale. A block copies them once.
    repeated: Vec<ValueId>,
    /// What all the segments take of shared memory, for each point.
    bytes: i64,
}

#[derive(Clone, Copy)]
struct Segment {
    buffer: usize,
    dtype: DType,
    /// The element at which the first row starts.
    offset: i64,
    /// What the segments before it take of shared memory, for each point.
    bytes_before: i64,
}

impl Packing {
    pub fn find(kernel: &Kernel, layout: &Layout) -> Self {
        let spans = [&layout.sides[1].span, &layout.inner];
        let axes = spans.iter().flat_map(|span| span.axes.iter().zip(&span.dims));
        let flat =
            axes.fold(Index::default(), |sum, (&axis, &dim)| sum * dim + Index::axis(axis, dim));
        let mut taken = 0;
        let mut segment = |buffer: usize, index: &Index| {
            let dtype = kernel.buffers[buffer].dtype;
            let (bytes, bytes_before) = (dtype.bytes() as i64, taken);
            let offset = Some(index.offset()).filter(|offset| {
                index.terms() == flat.terms() && offset * bytes % VECTOR_BYTES == 0
            })?;
            taken += bytes;
            Some(Segment { buffer, dtype, offset, bytes_before })
        };
        let loads = kernel.value_ids().filter_map(|id| match &kernel.value(id).scalar {
            Scalar::Load { buffer, index, bounds } if bounds.is_empty() => {
                Some((id, segment(*buffer, index)?))
            }
            _ => None,
        });
        let loads = loads.collect();
        let stores = kernel.stores.iter().enumerate();
        let stores =
            stores.filter_map(|(at, store)| Some((at, segment(store.buffer, &store.index)?)));
        let stores = stores.collect();

        let dependence = kernel.dependence();
        let repeated = kernel.value_ids().filter(|&id| {
            kernel.value(id).scalar.is_direct_load()
                && dependence[id.index()].intersects(layout.inner.axis_set())
                && !dependence[id.index()].intersects(spans[0].axis_set())
        });
        Self { loads, stores, repeated: repeated.take(MAX_REPEATED).collect(), bytes: taken }
    }

    pub fn count(&self) -> usize {
        self.loads.len() + self.stores.len()
    }
}

/// A block's copy, as one of its threads sees it. The layout has one iteration.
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
        for (id, segment) in &self.packing.loads {
            let ([global, cells], shared) = (self.share(segment), self.shared(segment));
            copies.push((shared, cells, b.load(body.buffers[segment.buffer], &global)));
            rows.push((*id, shared, self.cell(segment, &0.into())));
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
        for (store, segment) in packed() {
            let cell = |(point, (at, _)): (&Point, &Place)| (self.cell(segment, at), point.guard);
            let cells: Vec<Place> = points.iter().zip(places).map(cell).collect();
            b.store(self.shared(segment), &cells, &values[store.value]);
        }
        let others = stores.iter().copied().filter(|&store| packed().all(|(own, _)| own != store));
        body.store(points, others);
        b.barrier();
        for (_, segment) in packed() {
            let [global, cells] = self.share(segment);
            b.store(body.buffers[segment.buffer], &global, &b.load(self.shared(segment), &cells));
        }
    }

    /// The points of a block: a whole number of sectors of any type.
    fn points(&self) -> i64 {
        self.layout.teams * self.layout.inner.extent()
    }

    fn first_cell(&self, segment: &Segment) -> i64 {
        segment.bytes_before * self.points() / segment.dtype.bytes() as i64
    }

    fn shared(&self, segment: &Segment) -> Array {
        self.body.b.shared_array(segment.dtype, self.first_cell(segment) + self.points())
    }

    /// The cell for a position in the team's row. A team past the edge has the last row's.
    fn cell(&self, segment: &Segment, position: &Index) -> Index {
        let (b, teams) = (self.body.b, self.layout.teams);
        let row = b.materialize(b.index(&(self.row.clone() + self.block.clone() * -teams)));
        let start = b.variable(row, teams) * self.layout.inner.extent();
        start + position.clone() + self.first_cell(segment)
    }

    /// The elements that the thread copies, and their cells: vectors a block apart, and then one of
    /// the kernel's last elements, which fill no vector.
    fn share(&self, segment: &Segment) -> [Vec<Place>; 2] {
        let (b, width) = (self.body.b, VECTOR_BYTES / segment.dtype.bytes() as i64);
        let (vectors, total) =
            (self.points() / width, self.rows.clone() * self.layout.inner.extent());
        let (first, whole) = (self.block.clone() * vectors, total.quotient(width));
        let mut own: Vec<Place> = Vec::new();
        for step in (0..vectors).step_by(self.layout.threads() as usize) {
            let vector = self.thread.clone() + step;
            let exists = b.less(&(first.clone() + vector.clone()), &whole);
            let guard = b.both(b.below(&vector, vectors), Some(exists));
            own.extend((0..width).map(|elem| (vector.clone() * width + elem, guard)));
        }
        if self.layout.inner.extent() % width != 0 {
            let at = (whole + first.clone() * -1) * width + self.thread.clone();
            let exists = b.less(&self.thread, &total.modulo(width));
            own.push((at.clone(), b.both(b.below(&at, self.points()), Some(exists))));
        }
        [first * width + segment.offset, self.first_cell(segment).into()].map(|start| {
            own.iter().map(|(at, guard)| (start.clone() + at.clone(), *guard)).collect()
        })
    }
}
