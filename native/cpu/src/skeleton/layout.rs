//! Tile selection: a small cost model picks the axis to vectorize and the size of a tile from the
//! strides of a kernel's loads and stores.
//!
//! The reduced side fixes the order of a reduction, so it depends on nothing but the kernel.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{Index, Kernel};

use super::config::Config;
use super::grid::even_piece;
use crate::simd::{CHUNK, Direction};
use crate::tile::{Request, Shape, Side, TILE_ELEMENTS};

/// Columns of a tile that transposes. Derived: it is then square, and uses whole cache lines both
/// ways.
const TRANSPOSE_COLUMNS: usize = 32;

/// Shorter rows are packed end to end, if padding them to chunks would waste lanes. Guessed.
const MAX_DENSE_COLUMNS: usize = 64;

/// A map's tile is badly filled with less than one part in this many of its elements. Guessed.
const MIN_FILL: usize = 8;

/// Roughly the cycles that the interpreter spends on one instruction of a tile, whatever its size.
/// Guessed.
const DISPATCH_CYCLES: f64 = 50.0;

/// Rows of a large tile that is reduced down its columns. Derived: more streams than an L1's 8 ways
/// can cause conflict misses.
const REDUCED_ROWS: usize = 8;

/// The longest row that is reduced in one piece, which bounds the rounding error of a sum. Guessed.
const MAX_REDUCED_COLUMNS: usize = 2048;

/// Each tile of a reduction also costs the arithmetic on its totals, so it is larger than a map's.
/// Guessed.
const REDUCE_ELEMENTS: usize = 4 * TILE_ELEMENTS;

/// The same for one pass that only reduces what it loads, and so fills no register. Guessed.
const STREAMED_REDUCE_ELEMENTS: usize = 8 * TILE_ELEMENTS;

/// A tile of this few whole rows spends too much of its time on their totals. Guessed.
const FEW_ROWS: usize = 8;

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
    /// to fill vectors and hide their set-up, and for elements that must be fetched one by one. The
    /// weights are guessed.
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

    /// A tile of about `elements` with at most `widest` columns, and rows along one of `row_axes`.
    fn shape(&self, columns: usize, row_axes: AxisSet, elements: usize, widest: usize) -> Shape {
        let transposed = self.transposed_axis(row_axes, columns);
        let widest = match transposed {
            Some(axis) => (elements / self.extent(axis)).max(TRANSPOSE_COLUMNS),
            None => widest,
        };
        let width = even_piece(self.extent(columns), widest, CHUNK);
        let height = (elements / width).max(1);
        // The last axis keeps memory in order, so another must fill the tile much better to win.
        let fill = |axis: &usize| self.extent(*axis).min(height.div_ceil(4).max(2));
        let rows = transposed.or(row_axes.iter().max_by_key(fill)).map_or(Side::NONE, |axis| {
            let unit = if height >= CHUNK { CHUNK } else { 1 };
            Side { axis: Some(axis), length: even_piece(self.extent(axis), height, unit) }
        });
        Shape::new(rows, Side { axis: Some(columns), length: width })
    }

    /// Whether short axes leave most of a map's tile of `elements` unused, so that dispatch takes
    /// longer than the work.
    pub fn is_badly_filled(&self, shape: Shape, elements: usize) -> bool {
        let filled = shape.rows.length * shape.columns.length;
        filled * MIN_FILL < elements.min(TILE_ELEMENTS)
            && filled < self.kernel.extent(Role::Outer) as usize
    }

    /// A tile of about `elements` over these axes, which is square if both are long.
    fn tile(&self, rows: usize, columns: usize, elements: usize) -> Shape {
        let widest = (elements / self.extent(rows)).max(TRANSPOSE_COLUMNS);
        let width = even_piece(self.extent(columns), widest, CHUNK);
        let height = even_piece(self.extent(rows), elements / width, 1);
        Shape::new(
            Side { axis: Some(rows), length: height },
            Side { axis: Some(columns), length: width },
        )
    }

    /// Roughly the cycles for each point of a map with this tile. The weights are guessed.
    fn tile_cost(&self, Shape { rows, columns, .. }: Shape) -> f64 {
        let stride = |index, side: Side| side.axis.map_or(Some(0), |axis| self.stride(index, axis));
        let moves = self.indices.iter().map(|(index, _)| {
            match (stride(index, columns), stride(index, rows)) {
                // Each row is then a copy of its own.
                (Some(_), None) => 1.0 + DISPATCH_CYCLES / columns.length as f64,
                (Some(0), _) | (_, Some(0)) => 0.25,
                (Some(1), _) => (4.0 / columns.length as f64).min(1.0),
                (Some(..16), _) | (Some(_), Some(..16)) => 1.0,
                _ => 3.0,
            }
        });
        let instructions = (self.kernel.values.len() + self.kernel.stores.len()) as f64;
        moves.sum::<f64>() + DISPATCH_CYCLES * instructions / (rows.length * columns.length) as f64
    }

    pub fn map_shape(&self, elements: usize) -> Shape {
        let axes = self.kernel.axes_with(Role::Outer);
        let Some(last) = axes.iter().next_back() else { return Shape::new(Side::NONE, Side::NONE) };
        let mut shape = self.shape(last, axes.without(AxisSet::of(last)), elements, elements);
        if self.is_badly_filled(shape, elements) {
            let pairs = axes.iter().flat_map(|columns| {
                axes.without(AxisSet::of(columns)).iter().map(move |rows| (rows, columns))
            });
            let others = pairs.map(|(rows, columns)| self.tile(rows, columns, elements));
            let shapes = std::iter::once(shape).chain(others);
            shape = shapes
                .min_by(|&a, &b| self.tile_cost(a).total_cmp(&self.tile_cost(b)))
                .unwrap_or(shape);
        }
        let width = self.extent(shape.columns.axis.unwrap_or(last));
        shape.dense = shape.columns.length == width
            && width < MAX_DENSE_COLUMNS
            && !width.is_multiple_of(CHUNK);
        shape
    }

    /// The tile for a reduction's `passes`, one side of which is reduced and the other kept. Only the
    /// kept side depends on the number of threads.
    pub fn reduce_shape(&self, passes: &[Request], config: Config) -> (Direction, Shape) {
        let kernel = self.kernel;
        let inner = kernel.axes_with(Role::Inner);
        let all: AxisSet = (0..kernel.axes.len()).collect();
        let outer = all.without(inner);
        let Some(axis) = self.lane_axis(all) else {
            return (Direction::Down, Shape::new(Side::NONE, Side::NONE));
        };
        let is_load = |id: &ValueId| matches!(kernel.value(*id).scalar, Scalar::Load { .. });
        let is_streamed =
            matches!(passes, [only] if only.needs(kernel, |_| false).iter().all(is_load));
        if inner.contains(axis) {
            let shape = |elements| {
                let elements = config.sized(elements);
                self.shape(axis, outer, elements, elements.min(MAX_REDUCED_COLUMNS))
            };
            // More rows make no sum longer, and spread the cost of a tile.
            let usual =
                shape(if is_streamed { 4 * STREAMED_REDUCE_ELEMENTS } else { REDUCE_ELEMENTS });
            let has_few_whole_rows = usual.rows.length <= FEW_ROWS
                && usual.columns.length == kernel.extent(Role::Inner) as usize;
            let is_doubled = passes.len() > 1 && has_few_whole_rows;
            let mut shape = if is_doubled { shape(2 * REDUCE_ELEMENTS) } else { usual };
            let share = (kernel.extent(Role::Outer) as usize / config.threads).max(1);
            shape.rows.length = shape.rows.length.min(share);
            return (Direction::Across, shape);
        }
        let extent = self.extent(axis);
        let elements = config.sized(match is_streamed {
            // Nor do more columns, which make longer sequential reads.
            true if extent >= 2 * TILE_ELEMENTS => 2 * STREAMED_REDUCE_ELEMENTS,
            true => STREAMED_REDUCE_ELEMENTS,
            false => REDUCE_ELEMENTS,
        });
        let widest = (elements / REDUCED_ROWS).max(config.sized(TILE_ELEMENTS / 4));
        let mut shape = self.shape(axis, inner, elements, widest);
        let others = outer.without(AxisSet::of(axis)).iter().map(|it| self.extent(it));
        let cuts = config.threads.div_ceil(others.product());
        let tiles = extent.div_ceil(shape.columns.length).next_multiple_of(cuts);
        shape.columns.length = extent.div_ceil(tiles).next_multiple_of(CHUNK).min(extent);
        (Direction::Down, shape)
    }
}
