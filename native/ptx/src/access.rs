//! Coalescing and vectorisation analysis of a kernel's loads and stores. Schedules use it to choose
//! which axis neighbouring threads follow, and how wide each thread's vector is.
//!
//! Nothing here affects results. The builder proves each vector access again before it emits one.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, Store, ValueId, values_in};
use rexla_ir::{Atom, Index, Kernel};
use rexla_schedule::{Span, first_step};
use rustc_hash::FxHashSet;

use crate::builder::VECTOR_BYTES;
use crate::index::is_multiple;

/// The least that the memory system fetches.
pub const SECTOR_BYTES: i64 = 32;

/// What an index may reach along an opened axis. Other terms can add as much in 32 bits.
const OPEN_RANGE: i64 = 1 << 30;

/// `span` with its slowest axis made dynamic: as long as 32-bit indices allow. The PTX then takes
/// the true extent as a parameter, so a new batch size needs no new compilation.
pub fn opened(mut span: Span, kernel: &Kernel) -> Span {
    let Some(&axis) = span.axes.first() else {
        return span;
    };
    let faster = span.extent() / span.dims[0];
    let mut strides = kernel.indices().map(|index| index.stride(axis));
    if let Some(step) = strides.try_fold(faster, |limit, stride| Some(limit.max(stride?.abs()))) {
        span.dims[0] = span.dims[0].max(OPEN_RANGE / step);
    }
    span
}

/// A load or a store.
#[derive(Clone, Copy)]
struct Access<'a> {
    index: &'a Index,
    bytes: i64,
    /// The axes that move it by way of a computed value, as a gather's do.
    indirect: AxisSet,
}

impl Access<'_> {
    fn axes(&self) -> AxisSet {
        self.index.axes() | self.indirect
    }

    /// The bytes between the first two points of `axis`, up to a sector.
    fn distance(&self, axis: usize, rank: usize) -> i64 {
        if self.indirect.contains(axis) {
            return SECTOR_BYTES;
        }
        (first_step(self.index, axis, rank) * self.bytes).min(SECTOR_BYTES)
    }

    /// Whether each group of `width` points of `span` is one aligned vector.
    fn is_vector(&self, span: &Span, width: i64) -> bool {
        let Some(&fastest) = span.axes.last() else {
            return false;
        };
        if self.indirect.contains(fastest) || span.extent() < width {
            return false;
        }
        let at_elem = |elem: i64| {
            let position = Index::axis(fastest, span.extent() / width) * width + elem;
            let coordinates = position.delinearize(&span.dims);
            self.index.substitute(&|atom| {
                let is_atom = |at: &usize| matches!(atom, Atom::Axis { axis, .. } if axis == at);
                let moved = span.axes.iter().position(is_atom);
                moved.map_or_else(|| atom.clone().into(), |at| coordinates[at].clone())
            })
        };
        let (first, last) = (at_elem(0), at_elem(width - 1));
        let is_run = |low: &Index, high: &Index| {
            is_multiple(low, width) && low.clone() + (width - 1) == *high
        };
        is_run(&first, &last) || is_run(&last, &first)
    }
}

/// A set of one kernel's loads and stores.
#[derive(Clone)]
pub struct Accesses<'a> {
    kernel: &'a Kernel,
    list: Vec<Access<'a>>,
}

impl<'a> Accesses<'a> {
    /// The loads among `values`.
    pub fn loads(kernel: &'a Kernel, values: impl IntoIterator<Item = ValueId>) -> Self {
        let loads = values.into_iter().filter_map(|id| match &kernel.value(id).scalar {
            Scalar::Load { buffer, index, .. } => Some((*buffer, index)),
            _ => None,
        });
        Self::new(kernel, loads)
    }

    pub fn of(kernel: &'a Kernel, stores: &[&'a Store]) -> Self {
        Self::new(kernel, stores.iter().map(|store| (store.buffer, &store.index)))
    }

    pub fn stores(kernel: &'a Kernel) -> Self {
        Self::of(kernel, &kernel.stores.iter().collect::<Vec<_>>())
    }

    pub fn all(kernel: &'a Kernel) -> Self {
        Self::loads(kernel, kernel.value_ids()).and(Self::stores(kernel))
    }

    pub fn and(mut self, other: Self) -> Self {
        self.list.extend(other.list);
        self
    }

    fn new(kernel: &'a Kernel, accesses: impl Iterator<Item = (usize, &'a Index)>) -> Self {
        let dependence = kernel.dependence();
        let access = |(buffer, index): (usize, &'a Index)| {
            let sets = values_in(index).into_iter().map(|value| dependence[value.index()]);
            let indirect = sets.fold(AxisSet::EMPTY, |all, set| all | set);
            Access { index, bytes: kernel.buffers[buffer].dtype.bytes() as i64, indirect }
        };
        Self { kernel, list: accesses.map(access).collect() }
    }

    /// Only those that move along one of `axes`.
    pub fn moving_along(mut self, axes: AxisSet) -> Self {
        self.list.retain(|access| access.axes().intersects(axes));
        self
    }

    /// Only those that move along all of `axes`. The others repeat, and so come from a cache.
    pub fn spanning(mut self, axes: AxisSet) -> Self {
        self.list.retain(|access| axes.without(access.axes()).is_empty());
        self
    }

    /// The size of an element of each.
    pub fn bytes(&self) -> i64 {
        self.list.iter().map(|access| access.bytes).sum()
    }

    /// The size of the widest element.
    pub fn widest(&self) -> i64 {
        self.list.iter().map(|access| access.bytes).max().unwrap_or(4)
    }

    /// The indices that use no computed value.
    pub fn direct_indices(&self) -> impl Iterator<Item = &'a Index> {
        self.list.iter().map(|access| access.index).filter(|index| values_in(index).is_empty())
    }

    /// The bytes that these touch in a thread tile: the first so many points of each of its spans.
    pub fn distinct_bytes(&self, thread_tile: &[(&Span, i64)]) -> i64 {
        let mut points = vec![vec![0; self.kernel.axes.len()]];
        for &(span, count) in thread_tile {
            let moved = |(point, mut position): (&Vec<i64>, i64)| {
                let mut point = point.clone();
                for (&axis, dim) in span.axes.iter().zip(&span.dims).rev() {
                    (point[axis], position) = (position % dim, position / dim);
                }
                point
            };
            let pairs = points.iter().flat_map(|point| (0..count).map(move |at| (point, at)));
            points = pairs.map(moved).collect();
        }
        let distinct = |access: &Access| {
            if !access.indirect.is_empty() {
                return points.len() as i64 * access.bytes;
            }
            let touched = points.iter().map(|point| access.index.evaluate(point, &|_| 0));
            touched.collect::<FxHashSet<i64>>().len() as i64 * access.bytes
        };
        self.list.iter().map(distinct).sum()
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }

    /// The bytes fetched for each thread when neighbouring threads take neighbouring points of
    /// `span`. Lower is better coalesced.
    pub fn traffic(&self, span: &Span) -> i64 {
        let Some(&axis) = span.axes.last() else {
            return i64::MAX;
        };
        self.list.iter().map(|access| access.distance(axis, self.kernel.axes.len())).sum()
    }

    /// `axes`, with the one that coalesces best moving fastest. Within a role that is the last
    /// already, but the channels of a depthwise convolution are its batch and come first.
    pub fn coalesced(&self, axes: AxisSet) -> Span {
        let mut span = Span::new(self.kernel, axes);
        let role = |at: usize| self.kernel.axes[span.axes[at]].role;
        let ends = (0..span.axes.len())
            .rev()
            .filter(|&at| at + 1 == span.axes.len() || role(at) != role(at + 1));
        let traffic =
            |&at: &usize| self.traffic(&Span::new(self.kernel, AxisSet::of(span.axes[at])));
        if let Some(best) = ends.min_by_key(traffic) {
            span.axes[best..].rotate_left(1);
            span.dims[best..].rotate_left(1);
        }
        span
    }

    /// How many neighbouring points of `span` a thread should take, up to `limit`: one full vector
    /// of the widest contiguous element. More would leave gaps between threads and break
    /// coalescing.
    pub fn vector_width(&self, span: &Span, limit: i64) -> i64 {
        let contiguous: Vec<_> = self.list.iter().filter(|a| a.is_vector(span, 2)).collect();
        let widest = contiguous.iter().map(|access| access.bytes).max().unwrap_or(VECTOR_BYTES);
        let mut widths =
            [16, 8, 4, 2].into_iter().filter(|&n| n <= limit && n * widest <= VECTOR_BYTES);
        widths.find(|&width| contiguous.iter().any(|a| a.is_vector(span, width))).unwrap_or(1)
    }
}
