//! A tiled transpose through shared memory, for a map whose loads and stores are contiguous along
//! different axes.
//!
//! A block takes a tile of the two axes. It reads those loads along their own axis into shared
//! memory, and then evaluates the body along the stores' axis, so both coalesce.
//!
//! Where lines start inside sectors, threads take each line from its first whole sector on, and
//! wrap round to the points before. Only the tile's edges then split a sector, so such a tile is
//! wider.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_schedule::{Span, Transpose};

use crate::access::{Accesses, SECTOR_BYTES};
use crate::body::{Body, Point};
use crate::builder::{Grid, Place, VECTOR_BYTES, Val, WARP};
use crate::cost;
use crate::index::{div_ceil, power_above, power_dividing, split};

/// The block, and the most points of each thread. Guessed: they make a tile of 64×64.
const THREADS: i64 = 256;
const MAX_POINTS: i64 = 16;

/// Stores along a shorter axis reach all of a load's lines within one warp anyway. Guessed.
const MIN_STORES: i64 = 8;

/// The tiles' shared memory, in cells of four bytes. Derived: padding adds at most half, which
/// makes the 48 KiB that every card has.
const MAX_CELLS: i64 = 8 << 10;

/// Pairs are for the axis of the loads, then that of the stores.
pub struct Transposed {
    axes: [usize; 2],
    /// Powers of two.
    sides: [i64; 2],
    threads: i64,
    /// The loads that pass through shared memory.
    staged: Vec<ValueId>,
    rotations: [Option<Rotation>; 2],
}

/// An access whose lines start inside sectors.
struct Rotation {
    lead: Index,
    /// Elements from one line to the next, and in a sector.
    pitch: i64,
    unit: i64,
}

impl Rotation {
    fn find(accesses: &Accesses, run: usize, lines: usize) -> Option<Self> {
        let lead = accesses.direct_indices().find(|index| index.stride(run) == Some(1))?;
        let (pitch, bytes) = (lead.stride(lines)?, accesses.widest());
        // Rotated lines move an element at a time, which narrow elements do only if they must.
        let is_odd = pitch * bytes % VECTOR_BYTES != 0 && (bytes >= 4 || pitch % 2 != 0);
        is_odd.then(|| Self { lead: lead.clone(), pitch, unit: SECTOR_BYTES / bytes })
    }
}

impl Transposed {
    pub fn choose(kernel: &Kernel) -> Option<Self> {
        let Transpose { axes, loads } = Transpose::of(kernel)?;
        let extents = axes.map(|axis| kernel.axes[axis].extent);
        if extents[1] < MIN_STORES || extents[0] * extents[1] < THREADS {
            return None;
        }

        let words = |id: ValueId| kernel.value(id).dtype.bytes().div_ceil(4) as i64;
        let mut room = MAX_CELLS / THREADS;
        let staged: Vec<ValueId> = loads
            .into_iter()
            .take_while(|&id| {
                room -= words(id);
                room >= 0
            })
            .collect();
        let words: i64 = staged.iter().map(|&id| words(id)).sum();
        let fitting = MAX_CELLS / (THREADS * words);
        let points = cost::max_unroll(kernel, kernel.value_ids()).min(MAX_POINTS);
        let points = points.min(1 << fitting.ilog2());

        let (area, wanted) = (THREADS * points, extents.map(power_above));
        let along = wanted[1].min(area / wanted[0].min(1 << (area.ilog2() / 2)));
        let mut sides = [wanted[0].min(area / along), along];

        let accesses = [Accesses::loads(kernel, staged.iter().copied()), Accesses::stores(kernel)];
        let rotations = [0, 1].map(|at| {
            Rotation::find(&accesses[at], axes[at], axes[1 - at]).filter(|_| sides[at] > WARP)
        });
        // The stores come first, since a part of a sector costs more to write than to read.
        let widened = (0..2).rfind(|&at| rotations[at].is_some() && sides[at] < wanted[at]);
        if let Some(at) = widened.filter(|_| 2 * area * words <= MAX_CELLS && points == MAX_POINTS)
        {
            sides[at] *= 2;
        }
        let threads = (sides[0] * sides[1] / points).max(WARP);
        Some(Self { axes, sides, threads, staged, rotations })
    }

    pub fn emit(&self, body: &Body) -> Grid {
        let (b, kernel) = (body.b, body.kernel);
        let others = kernel.axes_with(Role::Outer).without(self.axes.into_iter().collect());
        let others = Span::new(kernel, others);
        let counts = [0, 1].map(|at| div_ceil(kernel.axes[self.axes[at]].extent, self.sides[at]));
        let grid = Grid { blocks: others.extent() * counts[0] * counts[1], threads: self.threads };
        let (block, thread) = b.block_and_thread(grid);
        let [other, down, along] = split(&block, [others.extent(), counts[0], counts[1]]);
        let tile = Tile {
            body,
            plan: self,
            thread,
            origin: body.moved(&body.origin(), &others, &(other, None)),
            number: [down, along],
        };

        // An element has a cell of its own however narrow it is, and so a bank.
        let mut end = 0;
        let mut areas = Vec::new();
        for &id in &self.staged {
            let dtype = kernel.value(id).dtype;
            let cell = if dtype.bytes() == 8 { DType::U64 } else { DType::U32 };
            let start = div_ceil(end, cell.bytes() as i64);
            let cells = start + self.sides[1] * self.pitch();
            end = cells * cell.bytes() as i64;
            areas.push((id, b.shared_array(cell, cells), start));
        }
        let places = |cells: &[Index], start: i64| -> Vec<Place> {
            cells.iter().map(|cell| (cell.clone() + start, None)).collect()
        };

        let (points, cells) = tile.share(0, &Accesses::loads(kernel, self.staged.iter().copied()));
        // Points past an edge load nothing.
        let load = |&id: &ValueId| {
            let (buffer, sources) = body.sources(&points, id);
            b.load(buffer, &sources)
        };
        let loaded: Vec<Vec<Val>> = self.staged.iter().map(load).collect();
        for (&(_, shared, start), values) in areas.iter().zip(loaded) {
            let words: Vec<Val> = values.iter().map(|value| value.unsigned()).collect();
            b.store(shared, &places(&cells, start), &words);
        }
        b.barrier();

        let (mut points, cells) = tile.share(1, &Accesses::all(kernel));
        for &(id, shared, start) in &areas {
            for (point, word) in points.iter_mut().zip(b.load(shared, &places(&cells, start))) {
                point.reduced.push((id, word.retyped(kernel.value(id).dtype)));
            }
        }
        body.store(&points, &kernel.stores);
        grid
    }

    /// One cell of padding moves each line to the next bank.
    fn pitch(&self) -> i64 {
        self.sides[0] + 1
    }
}

/// A block's tile, as one of its threads sees it.
struct Tile<'a> {
    body: &'a Body<'a>,
    plan: &'a Transposed,
    thread: Index,
    origin: Point,
    /// Which tile it is along each axis.
    number: [Index; 2],
}

impl Tile<'_> {
    fn corner(&self) -> Point {
        (0..2).fold(self.origin.clone(), |point, at| {
            let span = Span::new(self.body.kernel, AxisSet::of(self.plan.axes[at]));
            self.body.moved(&point, &span, &(self.number[at].clone() * self.plan.sides[at], None))
        })
    }

    /// The thread's points and their cells, when threads follow `side` with the vectors that
    /// `accesses` allow. A warp covers 32 points of as many lines as a vector has elements, so that it
    /// reaches each bank once.
    fn share(&self, side: usize, accesses: &Accesses) -> (Vec<Point>, Vec<Index>) {
        let (body, b, Transposed { axes, sides, threads, .. }) =
            (self.body, self.body.b, self.plan);
        let [run, lines] = [side, 1 - side].map(|at| Span::new(body.kernel, AxisSet::of(axes[at])));
        let (length, count) = (sides[side], sides[1 - side]);
        let limit = (length * count / threads).min(length).min(power_dividing(run.extent()));
        let rotation = self.plan.rotations[side].as_ref();
        let width = if rotation.is_some() { 1 } else { accesses.vector_width(&run, limit) };
        let near = WARP.min(length) / width;

        let (mut points, mut cells) = (Vec::new(), Vec::new());
        for first in (0..length * count / width).step_by(*threads as usize) {
            let slot = self.thread.clone() + first;
            let [far, line, group] = split(&slot, [length / width / near, count, near]);
            let mut group = far * near + group;
            if let Some(Rotation { lead, pitch, unit }) = rotation {
                let start = body.locate(&self.corner(), lead) + line.clone() * (pitch % unit);
                group = (group + (start * -1).modulo(*unit)).modulo(length);
            }
            let at =
                b.clamp(&(self.number[1 - side].clone() * count + line.clone()), lines.extent());
            let vector = self.number[side].clone() * (length / width) + group.clone();
            let along = b.clamp_vector(&vector, width, run.extent());
            points.extend(body.spread(&[body.moved(&self.origin, &lines, &at)], &run, &along));
            cells.extend((0..width).map(|elem| {
                let mut position = [group.clone() * width + elem, line.clone()];
                position.rotate_left(side);
                let [down, along] = position;
                along * self.plan.pitch() + down
            }));
        }
        (points, cells)
    }
}
