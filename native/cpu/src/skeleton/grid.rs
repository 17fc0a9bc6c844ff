//! Numbers the tiles of some axes in row-major order, so that a loop nest becomes a flat list of
//! tasks.

use std::ops::Range;

use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use smallvec::SmallVec;

use crate::tile::Side;

/// A position along each of a kernel's axes.
pub(super) type Point = SmallVec<[i64; 8]>;

#[derive(Clone, Copy)]
struct Dimension {
    axis: usize,
    extent: usize,
    /// Positions from one tile to the next.
    step: usize,
    tiles: usize,
}

#[derive(Clone)]
pub(super) struct Grid {
    dimensions: SmallVec<[Dimension; 4]>,
    /// The number of tiles, which is 1 if there is no axis.
    pub count: usize,
}

impl Grid {
    /// Tiles cover `sides`, and one position of each other axis.
    pub fn new(kernel: &Kernel, axes: impl IntoIterator<Item = usize>, sides: &[Side]) -> Self {
        let dimension = |axis: usize| {
            let extent = kernel.axes[axis].extent as usize;
            let step = sides.iter().find(|side| side.axis == Some(axis)).map_or(1, |it| it.length);
            Dimension { axis, extent, step, tiles: extent.div_ceil(step) }
        };
        let dimensions: SmallVec<[Dimension; 4]> = axes.into_iter().map(dimension).collect();
        Self { count: dimensions.iter().map(|it| it.tiles).product(), dimensions }
    }

    /// Moves `point` to the start of a tile.
    pub fn place(&self, mut tile: usize, point: &mut [i64]) {
        for dimension in self.dimensions.iter().rev() {
            let (rest, here) = match dimension.tiles {
                tiles if tile < tiles => (0, tile),
                1 => (tile, 0),
                tiles => (tile / tiles, tile % tiles),
            };
            point[dimension.axis] = (here * dimension.step) as i64;
            tile = rest;
        }
    }

    /// How much of a side the tile at `point` covers.
    pub fn covered(&self, side: Side, point: &[i64]) -> usize {
        let dimension = self.dimensions.iter().find(|it| Some(it.axis) == side.axis);
        dimension.map_or(1, |it| side.length.min(it.extent - point[it.axis] as usize))
    }

    pub fn axes(&self) -> AxisSet {
        self.dimensions.iter().map(|it| it.axis).collect()
    }

    pub fn first_axis(&self) -> Option<usize> {
        self.dimensions.first().map(|first| first.axis)
    }

    pub fn last_axis(&self) -> Option<usize> {
        self.dimensions.last().map(|last| last.axis)
    }

    /// Whether there is at most one axis.
    pub fn is_flat(&self) -> bool {
        self.dimensions.len() <= 1
    }

    /// A side of at most `length` along the last axis.
    pub fn side(&self, length: usize) -> Side {
        let side =
            |last: &Dimension| Side { axis: Some(last.axis), length: length.min(last.extent) };
        self.dimensions.last().map_or(Side::NONE, side)
    }

    /// For a grid of single points: whether only the last axis moves within `range`.
    pub fn is_one_run(&self, range: &Range<usize>) -> bool {
        self.is_flat() || self.whole_runs(range).next().as_ref() == Some(range)
    }

    /// [`Grid::runs`] that are as long as they can be.
    pub fn whole_runs(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.runs(range.clone(), self.side(usize::MAX))
    }

    /// For a grid of single points: cuts `range` into runs that each fit [`Grid::side`].
    pub fn runs(&self, mut range: Range<usize>, side: Side) -> impl Iterator<Item = Range<usize>> {
        let extent = self.dimensions.last().map_or(1, |last| last.extent);
        std::iter::from_fn(move || {
            let start = range.start;
            let along = if start < extent { start } else { start % extent };
            range.start += range.len().min(side.length).min(extent - along);
            (start < range.start).then_some(start..range.start)
        })
    }
}

/// The length of the pieces when `total` is cut evenly into as few as keep them within `max`.
/// It is `total`, or a multiple of `unit`.
pub(super) fn even_piece(total: usize, max: usize, unit: usize) -> usize {
    let max = (max / unit).max(1) * unit;
    total.div_ceil(total.div_ceil(max)).next_multiple_of(unit).min(total)
}

/// The quotient and the remainder. A batch of tiny products would feel a division by 1.
pub(super) fn divide(number: usize, divisor: usize) -> (usize, usize) {
    if divisor == 1 { (number, 0) } else { (number / divisor, number % divisor) }
}

pub(super) fn piece(number: usize, length: usize, total: usize) -> Range<usize> {
    number * length..total.min((number + 1) * length)
}

pub(super) fn pieces(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let start = rest.start;
        rest.start = rest.end.min(start + length);
        (start < rest.end).then_some(start..rest.start)
    })
}
