//! A linear model of the nanoseconds that a schedule takes on one core, for choosing between schedules.
//!
//! The weights, here and in the products' schedules, are a least-squares fit to the times of 20,000
//! kernels from the cliff finder, on a Zen 3 at `avx2`. Four estimates in five are within a factor of 1.7.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Scalar, Skeleton};
use rexla_ir::{Bound, Index, Kernel};

use super::layout::Traffic;
use super::map_axes::{merge_short_axes, split_phases};
use super::{Config, Schedule, reduce, unrolled};
use crate::simd::{CHUNK, Direction};
use crate::tile::{Shape, Side, TILE_ELEMENTS};

const LAUNCH: f64 = 140.0;
const BYTE: f64 = 0.0075;

/// A term of a reduction, in 32 bits.
const TERM: f64 = 0.07;

/// `None` for a schedule that no other could beat.
pub(super) fn of_schedule(kernel: &Kernel, schedule: &Schedule, config: Config) -> Option<f64> {
    Some(match schedule {
        Schedule::Attention(_) | Schedule::GemmChain(_) => return None,
        Schedule::BatchedGemm(it) => overhead(kernel) + it.estimate(),
        Schedule::BlockedGemm(it) => overhead(kernel) + it.estimate,
        Schedule::Depthwise(it) => overhead(kernel) + it.estimate(),
        Schedule::Reduce(_) => of_tiles(kernel, config),
        Schedule::SingleOp(_) | Schedule::Map(_) => of_tiles(&unrolled(kernel)?, config),
    })
}

fn overhead(kernel: &Kernel) -> f64 {
    LAUNCH + BYTE * (kernel.bytes_read() + kernel.bytes_written()) as f64
}

/// What a kernel that reduces takes at the least, with any layout and a stage before it.
pub(super) fn floor(kernel: &Kernel) -> f64 {
    let terms: f64 = kernel.axes.iter().map(|axis| axis.extent as f64).product();
    4.0 * overhead(kernel) + TERM * terms
}

/// For a kernel that tile programs run: a map, or a reduction that stores only its results.
pub(super) fn of_tiles(kernel: &Kernel, config: Config) -> f64 {
    let time = if kernel.skeleton == Skeleton::Map {
        let phases = split_phases(kernel, config).into_iter().map(|mut phase| {
            merge_short_axes(&mut phase, config);
            Tiles::new(&phase, Traffic::new(&phase).map_shape(TILE_ELEMENTS)).time(None)
        });
        phases.sum()
    } else {
        let (direction, shape) = reduce::tile(kernel, config);
        Tiles::new(kernel, shape).time(Some(direction))
    };
    overhead(kernel) + time
}

struct Tiles<'a> {
    kernel: &'a Kernel,
    dependence: Vec<AxisSet>,
    shape: Shape,
}

impl<'a> Tiles<'a> {
    fn new(kernel: &'a Kernel, shape: Shape) -> Self {
        Self { kernel, dependence: kernel.dependence(), shape }
    }

    /// For a value that depends on `axes`: how often it is computed, and on how many rows and lanes.
    fn block(&self, axes: AxisSet) -> [f64; 3] {
        let Shape { rows, columns, .. } = self.shape;
        let points = |axes: AxisSet| {
            axes.iter().map(|it| self.kernel.axes[it].extent as f64).product::<f64>()
        };
        let lengths = |axes: AxisSet| {
            [rows, columns].map(|side| match side.axis {
                Some(axis) if axes.contains(axis) => side.length as f64,
                _ => 1.0,
            })
        };
        let (all, inner): (AxisSet, _) =
            ((0..self.kernel.axes.len()).collect(), self.kernel.axes_with(Role::Inner));
        let domain = if axes.intersects(inner) { all } else { all.without(inner) };
        let ([height, width], tile) = (lengths(axes), lengths(domain));
        let is_invariant = points(axes) <= height * width;
        [if is_invariant { 1.0 } else { points(domain) / tile[0] / tile[1] }, height, width]
    }

    /// A load or a store, in the forms of `tile::access`.
    fn access(&self, index: &Index, bounds: &[Bound], axes: AxisSet, is_store: bool) -> f64 {
        let (Shape { rows, columns, dense }, [times, height, width]) =
            (self.shape, self.block(axes));
        let stride = |index: &Index, side: Side| {
            side.axis
                .map_or(Some(0), |axis| Kernel::stride(index, axis, &self.dependence).map(i64::abs))
        };
        let needs_table = |side| {
            bounds.iter().map(|it| &it.index).chain([index]).any(|it| stride(it, side).is_none())
        };
        let is_diagonal =
            |it: &Bound| [rows, columns].iter().all(|&side| stride(&it.index, side) != Some(0));
        let is_by_row =
            !needs_table(columns) && (needs_table(rows) || bounds.iter().any(is_diagonal));
        let row = match (stride(index, columns), stride(index, rows)) {
            _ if needs_table(columns) => width * if bounds.is_empty() { 0.75 } else { 1.9 },
            (Some(0 | 1), Some(_)) if bounds.is_empty() && !is_store && !dense && width > 1.0 => {
                0.0
            }
            (Some(1), _) => 0.7,
            (Some(..16), _) | (_, Some(1..16)) => 0.23 * width,
            _ => 0.7 * width,
        };
        times
            * (50.0 * (1 + bounds.len()) as f64
                + height * (row + if is_by_row { 9.0 } else { 0.0 }))
    }

    fn time(&self, direction: Option<Direction>) -> f64 {
        let Shape { columns, dense, .. } = self.shape;
        let padded = if dense { columns.length } else { columns.length.next_multiple_of(CHUNK) };
        let values = self.kernel.values.iter().zip(&self.dependence).map(|(value, &axes)| {
            let scale =
                (value.dtype.bytes() as f64 / 4.0).max(0.5) * padded as f64 / columns.length as f64;
            match &value.scalar {
                Scalar::Const(_) => 0.0,
                Scalar::Load { index, bounds, .. } => self.access(index, bounds, axes, false),
                Scalar::Within(bounds) => self.access(&Index::default(), bounds, axes, false),
                scalar if scalar.is_reduction() => {
                    let [tiles, height, width] = self.block((0..self.kernel.axes.len()).collect());
                    let totals = match direction {
                        Some(Direction::Across) => 1.1 * height,
                        _ => 0.02 * width * scale,
                    };
                    tiles * (30.0 + totals + TERM * height * width * scale)
                }
                scalar => {
                    let [times, height, width] = self.block(axes);
                    times * (1.6 + 0.016 * height * width * scale * scalar.work() as f64)
                }
            }
        });
        let stores =
            self.kernel.stores.iter().map(|it| self.access(&it.index, &[], it.index.axes(), true));
        values.chain(stores).sum()
    }
}
