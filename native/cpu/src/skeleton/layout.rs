//! Chooses the axes and the size of a tile from the way a kernel walks memory.
//!
//! The reduced side fixes the order of a reduction, so it depends on nothing but the kernel.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Scalar};
use rexla_ir::{Index, Kernel};

use super::Config;
use super::grid::even_piece;
use crate::simd::{CHUNK, Direction};
use crate::tile::{LANES, Shape, Side};

/// Columns of a tile that transposes: with as many rows, it uses whole cache lines both ways.
const TRANSPOSING_COLUMNS: usize = 32;

/// Rows up to this long are packed densely, if padding them to chunks would waste lanes.
const DENSE_COLUMNS: usize = 64;

/// Rows that a large tile folds downwards. Each fold writes one more, and more than this many
/// streams can collide in the first cache.
const FOLDED_ROWS: usize = 8;

/// The longest row that is folded in one piece, which bounds the chains of a sum.
const FOLDED_COLUMNS: usize = 2048;

/// The loads and stores of a kernel.
pub(super) struct Traffic<'a> {
    kernel: &'a Kernel,
    dependence: Vec<AxisSet>,
    /// Each index, with the number of points at which it differs.
    indices: Vec<(&'a Index, f64)>,
}

impl<'a> Traffic<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        let dependence = kernel.dependence();
        let loads = kernel.values.iter().zip(&dependence).filter_map(|(value, axes)| {
            let Scalar::Load { index, .. } = &value.scalar else { return None };
            Some((index, *axes))
        });
        let stores = kernel.stores.iter().map(|store| (&store.index, store.index.axes()));
        let points =
            |axes: AxisSet| axes.iter().map(|axis| kernel.axes[axis].extent as f64).product();
        let indices = loads.chain(stores).map(|(index, axes)| (index, points(axes))).collect();
        Self { kernel, dependence, indices }
    }

    fn extent(&self, axis: usize) -> usize {
        self.kernel.axes[axis].extent as usize
    }

    fn stride(&self, index: &Index, axis: usize) -> Option<i64> {
        Kernel::stride(index, axis, &self.dependence).map(i64::abs)
    }

    /// Roughly the cycles for each point when lanes run along `axis`: for rows that are too short
    /// to fill vectors and hide their set-up, and for elements that must be fetched one by one.
    fn cost(&self, axis: usize) -> f64 {
        let domain: f64 = self.kernel.axes.iter().map(|axis| axis.extent as f64).product();
        let fetches = self.indices.iter().map(|(index, points)| match self.stride(index, axis) {
            Some(0 | 1) => 0.0,
            Some(2..16) => points / domain,
            Some(_) => 2.0 * points / domain,
            None => 4.0 * points / domain,
        });
        fetches.sum::<f64>() + 24.0 / self.extent(axis) as f64
    }

    /// The best of `axes` for lanes to run along; the last among equals.
    pub fn lane_axis(&self, axes: AxisSet) -> Option<usize> {
        axes.iter().rev().min_by(|&a, &b| self.cost(a).total_cmp(&self.cost(b)))
    }

    /// One of `axes` along which something is contiguous that is scattered along `columns`.
    fn transposed_axis(&self, axes: AxisSet, columns: usize) -> Option<usize> {
        axes.iter().rev().find(|&axis| {
            self.indices.iter().any(|(index, _)| {
                self.stride(index, axis) == Some(1) && self.stride(index, columns) > Some(1)
            })
        })
    }

    /// A tile of about `lanes` with at most `widest` columns, and rows along one of `row_axes`.
    fn shape(&self, columns: usize, row_axes: AxisSet, lanes: usize, widest: usize) -> Shape {
        let transposed = self.transposed_axis(row_axes, columns);
        let widest = match transposed {
            Some(axis) => (lanes / self.extent(axis)).max(TRANSPOSING_COLUMNS),
            None => widest,
        };
        let width = even_piece(self.extent(columns), widest, CHUNK);
        let height = (lanes / width).max(1);
        // The last axis keeps memory in order, so another must fill the tile much better to win.
        let fill = |axis: &usize| self.extent(*axis).min(height.div_ceil(4).max(2));
        let rows = transposed.or(row_axes.iter().max_by_key(fill)).map_or(Side::NONE, |axis| {
            let unit = if height >= CHUNK { CHUNK } else { 1 };
            Side { axis: Some(axis), length: even_piece(self.extent(axis), height, unit) }
        });
        Shape::new(rows, Side { axis: Some(columns), length: width })
    }

    pub fn map_shape(&self, lanes: usize) -> Shape {
        let axes = self.kernel.axes_with(Role::Outer);
        let Some(last) = axes.iter().next_back() else { return Shape::new(Side::NONE, Side::NONE) };
        let mut shape = self.shape(last, axes.without(AxisSet::of(last)), lanes, lanes);
        let width = self.extent(last);
        shape.dense =
            shape.columns.length == width && width < DENSE_COLUMNS && !width.is_multiple_of(CHUNK);
        shape
    }

    /// A tile of about `lanes`, one side of which is reduced and the other kept. Only the kept
    /// side depends on the number of threads.
    pub fn reduce_shape(&self, lanes: usize, config: Config) -> (Direction, Shape) {
        let (lanes, threads) = (config.sized(lanes), config.threads);
        let inner = self.kernel.axes_with(Role::Inner);
        let all: AxisSet = (0..self.kernel.axes.len()).collect();
        let outer = all.without(inner);
        match self.lane_axis(all) {
            None => (Direction::Down, Shape::new(Side::NONE, Side::NONE)),
            Some(axis) if inner.contains(axis) => {
                (Direction::Across, self.shape(axis, outer, lanes, lanes.min(FOLDED_COLUMNS)))
            }
            Some(axis) => {
                let widest = (lanes / FOLDED_ROWS).max(config.sized(LANES / 4));
                let mut shape = self.shape(axis, inner, lanes, widest);
                let others = outer.without(AxisSet::of(axis)).iter().map(|it| self.extent(it));
                let (extent, cuts) = (self.extent(axis), threads.div_ceil(others.product()));
                let tiles = extent.div_ceil(shape.columns.length).next_multiple_of(cuts);
                shape.columns.length = extent.div_ceil(tiles).next_multiple_of(CHUNK).min(extent);
                (Direction::Down, shape)
            }
        }
    }
}
