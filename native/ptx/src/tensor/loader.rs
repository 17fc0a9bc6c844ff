//! A cooperative copy of an operand's tile from global to shared memory, by `cp.async` or through
//! registers. It serves the cards and the operands that TMA does not.
//!
//! Past the end of the depth the tile gets zeros. Past the end of the side it gets some other part
//! of the operand, which must reach only results that are not stored.

use rexla_ir::Index;

use super::{Path, Shape, Source, Tile, Transfer};
use crate::body::{Body, Point};
use crate::builder::{Guard, Place, Val};
use crate::cost;
use crate::index::{div_ceil, split};

pub struct TileLoader<'a> {
    pub body: &'a Body<'a>,
    pub source: &'a Source<'a>,
    /// One that the source allows, with the tile's major. Not by [`Path::Tma`].
    pub transfer: Transfer,
    pub tile: Tile,
    /// This thread's number among those that stage the tile, and how many they are.
    pub thread: Index,
    pub threads: i64,
}

/// Which tile of an operand to load, and into which stage.
#[derive(Clone)]
pub struct TileRequest {
    /// Where it is along the kernel's other axes.
    pub batch: Point,
    /// Its start along the side and the depth: provably a multiple of the vector width.
    pub corner: [Index; 2],
    pub stage: Index,
    /// Where this fails the stage is free, and may be left as it is or overwritten.
    pub wanted: Guard,
}

/// One vector that a thread copies. The points' guard fails past the end of the depth.
struct Slot {
    points: Vec<Point>,
    cell: Place,
}

impl TileLoader<'_> {
    /// Starts the copies, which the caller commits and waits for, or the loads into registers. The
    /// work can be spread over `parts` calls.
    pub fn begin(&self, request: &TileRequest, part: i64, parts: i64) {
        let (b, value) = (self.body.b, self.source.value);
        if self.transfer.path == Path::CpAsync {
            for nth in self.slots() * part / parts..self.slots() * (part + 1) / parts {
                let Slot { points, cell: (cell, inside) } = self.slot(request, &nth.into(), 1);
                let (buffer, places) = self.body.sources(&points, value);
                let (to, wanted) = (self.tile.array(b), b.both(request.wanted, inside));
                b.cp_async((to, &cell), (buffer, &places[0]), self.transfer.width, wanted);
            }
        } else if part == 0 && self.is_light() {
            for nth in 0..self.slots() {
                let Slot { points, .. } = self.slot(request, &nth.into(), self.transfer.width);
                match self.source.load() {
                    Some(_) => drop(self.evaluate(&points)),
                    None => self.body.prefetch(&points, value),
                }
            }
        }
    }

    /// Stores what goes through registers. It finds the loads of [`TileLoader::begin`] if they are in
    /// scope. Other threads see the tile after a barrier.
    pub fn finish(&self, request: &TileRequest) {
        let b = self.body.b;
        let deposit = |nth: Index| {
            let Slot { points, cell: (cell, inside) } =
                self.slot(request, &nth, self.transfer.width);
            let cells: Vec<Place> =
                (0..self.transfer.width).map(|elem| (cell.clone() + elem, inside)).collect();
            b.store(self.tile.array(b), &cells, &self.evaluate(&points));
        };
        match self.transfer.path {
            Path::Registers if self.is_light() => {
                (0..self.slots()).map(Index::from).for_each(deposit)
            }
            Path::Registers => drop(b.fold(self.slots(), &[], |nth, nothing| {
                deposit(nth);
                nothing
            })),
            Path::CpAsync | Path::Tma => {}
        }
    }

    /// Whether a thread can afford a copy of the operand's body for each of its elements.
    fn is_light(&self) -> bool {
        let kernel = self.body.kernel;
        let (values, points) =
            (kernel.slice([self.source.value]), self.slots() * self.transfer.width);
        match self.source.packed_footprint(self.transfer) {
            Some(each) => cost::fits_packed(kernel, values, points, self.slots() * each.registers),
            None => cost::max_unroll(kernel, values) >= points,
        }
    }

    fn evaluate(&self, points: &[Point]) -> Vec<Val> {
        let (b, value) = (self.body.b, self.source.value);
        if self.source.load().is_some() {
            let (buffer, places) = self.body.sources(points, value);
            return b.load(buffer, &places);
        }
        let values = self.body.evaluate(points, [value]);
        values[value].iter().zip(points).map(|(&x, at)| b.select(at.guard, x, x.like(0))).collect()
    }

    fn groups(&self) -> i64 {
        self.tile.extents[0] * self.tile.extents[1] / self.transfer.width
    }

    fn slots(&self) -> i64 {
        div_ceil(self.groups(), self.threads)
    }

    /// The thread's `nth` slot, with the points of its first `count` elements. Neighbouring threads
    /// fill a panel in order, so they read whole lines and write to different banks.
    fn slot(&self, request: &TileRequest, nth: &Index, count: i64) -> Slot {
        let (body, b, Transfer { major, width, .. }) = (self.body, self.body.b, self.transfer);
        let Shape { panels, lines, line_length } = self.tile.shape();
        let (group, inside) =
            b.clamp(&(nth.clone() * self.threads + self.thread.clone()), self.groups());
        let [panel, line, group] = split(&group, [panels, lines, line_length / width]);
        let position = major.orient([line, panel * line_length + group * width]);

        let [side, depth] = [0, 1].map(|at| {
            let (width, count) = major.orient([(1, 1), (width, count)])[at];
            let group = (request.corner[at].clone() + position[at].clone()).quotient(width);
            let mut places = b.clamp_vector(&group, width, self.source.spans[at].extent());
            places.truncate(count as usize);
            places
        });
        let side: Vec<Place> = side.into_iter().map(|(at, _)| (at, None)).collect();
        let points =
            body.spread(std::slice::from_ref(&request.batch), &self.source.spans[0], &side);
        Slot {
            points: body.spread(&points, &self.source.spans[1], &depth),
            cell: (self.tile.cell(b, &request.stage, position), inside),
        }
    }
}
