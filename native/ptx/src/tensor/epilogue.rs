//! The fused epilogue: evaluates the rest of the kernel on the accumulators, and stores the
//! results.
//!
//! A tensor-core fragment gives each thread only two neighbouring sums, which would make narrow and
//! uncoalesced accesses. So a warp stages its sums in shared memory of its own, a subtile at a
//! time, and reads them back as whole vectors along the rows of the result.

use rexla_ir::kernel::{Role, Scalar, Store, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_schedule::Span;

use super::tile::xor;
use crate::access::Accesses;
use crate::body::{Body, Point};
use crate::builder::{Array, Place, Val, WARP};
use crate::cost;
use crate::index::{div_ceil, power_dividing, split};

/// A subtile. Derived: the rows of one fragment, and one `f32` for each bank.
const ROWS: i64 = 16;
const COLUMNS: i64 = 32;

/// The `f32` elements of shared memory that each warp needs.
pub const SUBTILE: i64 = ROWS * COLUMNS;

/// The most result-sized loads, such as a residual, to prefetch a subtile ahead. Guessed.
const MAX_EARLY_LOADS: usize = 2;

/// The epilogue of one batch entry, whose results are the `Left` axes by the `Right` axes.
pub struct Epilogue<'a> {
    pub body: &'a Body<'a>,
    pub batch: Point,
    /// The reduction that the sums are.
    pub value: ValueId,
}

/// A warp's accumulators.
pub struct WarpTile {
    /// Strips of 16 rows, each the fragments of 8 columns in order. A strip whose columns are not a
    /// multiple of 32 must reach the end of the side.
    pub strips: Vec<Vec<[Val; 4]>>,
    /// The first row and column, by its form a multiple of 16 and of 32, and the rows between strips.
    pub corner: [Index; 2],
    pub pitch: i64,
    /// Whether its rows lie along the `Right` axes.
    pub transposed: bool,
}

/// The values that the stores need, once the sums are known.
pub fn epilogue_values(kernel: &Kernel) -> Vec<ValueId> {
    kernel.slice(kernel.stores.iter().flat_map(|store| store.operands()))
}

impl Epilogue<'_> {
    /// The `width` points of a row from `column` on, which is a multiple of `width`.
    pub fn points(&self, [row, column]: &[Index; 2], width: i64) -> Vec<Point> {
        let (body, b) = (self.body, self.body.b);
        let [rows, columns] = [Role::Left, Role::Right].map(|role| Span::of(body.kernel, role));
        let row = body.moved(&self.batch, &rows, &b.clamp(row, rows.extent()));
        body.spread(
            &[row],
            &columns,
            &b.clamp_vector(&column.quotient(width), width, columns.extent()),
        )
    }

    /// Performs the stores at each point, given its sum.
    pub fn store(&self, mut points: Vec<Point>, sums: &[Val]) {
        points.iter_mut().zip(sums).for_each(|(point, &sum)| point.reduced.push((self.value, sum)));
        self.body.store(&points, self.stores());
    }

    /// The stores that need no other reduction.
    fn stores(&self) -> Vec<&Store> {
        let kernel = self.body.kernel;
        let is_own =
            |store: &&Store| kernel.reductions(store.operands()).iter().all(|&id| id == self.value);
        kernel.stores.iter().filter(is_own).collect()
    }

    /// Stores a warp tile. The warp has [`SUBTILE`] elements of shared memory to itself from
    /// `buffer` on, which is a multiple of 32.
    pub fn store_warp_tile(&self, warp_tile: &WarpTile, buffer: &Index, lane: &Index) {
        let (b, kernel, stores) = (self.body.b, self.body.kernel, self.stores());
        let epilogue_values = kernel.slice(stores.iter().flat_map(|store| store.operands()));
        let columns = Span::of(kernel, Role::Right);
        let at_once = cost::max_unroll(kernel, epilogue_values.iter().copied()).min(SUBTILE / WARP);
        let limit = at_once.min(8).min(power_dividing(columns.extent()));
        let width = Accesses::of(kernel, &stores).vector_width(&columns, limit);
        let staging = Staging { epilogue: self, warp_tile, buffer, lane, width };

        let is_load = |id: &ValueId| matches!(kernel.value(*id).scalar, Scalar::Load { .. });
        let (loads, others): (Vec<ValueId>, Vec<ValueId>) =
            epilogue_values.iter().copied().partition(is_load);
        let is_light = 4 * cost::max_unroll(kernel, others) >= staging.subtiles() * SUBTILE / WARP;
        b.without_hoisting(|| match is_light && at_once == SUBTILE / WARP {
            true => staging.unrolled(&loads),
            false => staging.looped(at_once),
        });
    }
}

struct Staging<'a> {
    epilogue: &'a Epilogue<'a>,
    warp_tile: &'a WarpTile,
    buffer: &'a Index,
    lane: &'a Index,
    /// The neighbouring results that a thread takes back.
    width: i64,
}

impl Staging<'_> {
    /// Subtiles count down the strips first, so that the next one finds a bias still in registers.
    fn counts(&self) -> [i64; 2] {
        let strips = &self.warp_tile.strips;
        [div_ceil(strips[0].len() as i64 * 8, COLUMNS), strips.len() as i64]
    }

    fn subtiles(&self) -> i64 {
        self.counts().iter().product()
    }

    fn unrolled(&self, loads: &[ValueId]) {
        let Epilogue { body, .. } = self.epilogue;
        let (kernel, dependence) = (body.kernel, body.kernel.dependence());
        let sides = [Role::Left, Role::Right].map(|role| kernel.axes_with(role));
        let is_large = |id: &&ValueId| {
            sides.iter().all(|&side| dependence[id.index()].intersects(side))
                && kernel.value(**id).scalar.operands().is_empty()
        };
        let early = loads.iter().filter(is_large).take(MAX_EARLY_LOADS).copied();
        let share = |subtile: i64| self.share(&subtile.into(), &0.into(), SUBTILE / WARP);
        body.evaluate(&share(0).0, early.clone());
        for subtile in 0..self.subtiles() {
            self.put(subtile);
            if subtile + 1 < self.subtiles() {
                body.evaluate(&share(subtile + 1).0, early.clone());
            }
            body.b.sync_warp();
            let (points, cells) = share(subtile);
            let sums = self.take(&cells);
            body.b.sync_warp();
            self.epilogue.store(points, &sums);
        }
    }

    /// One copy of a heavy epilogue. Registers cannot be indexed, so each subtile has a branch.
    fn looped(&self, at_once: i64) {
        let b = self.epilogue.body.b;
        b.fold(self.subtiles(), &[], |subtile, nothing| {
            for nth in 0..self.subtiles() {
                b.only_if(b.below(&(subtile.clone() + -nth), 1), || self.put(nth));
            }
            b.sync_warp();
            b.fold(SUBTILE / WARP / at_once, &[], |iteration, nothing| {
                let (points, cells) = self.share(&subtile, &iteration, at_once);
                self.epilogue.store(points, &self.take(&cells));
                nothing
            });
            b.sync_warp();
            nothing
        });
    }

    fn put(&self, subtile: i64) {
        let b = self.epilogue.body.b;
        let strips = self.counts()[1];
        let strip = &self.warp_tile.strips[(subtile % strips) as usize];
        let [g, t] = split(self.lane, [8, 4]);
        let (mut cells, mut sums) = (Vec::new(), Vec::new());
        for nth in 0..COLUMNS / 8 {
            let fragment = strip.get((subtile / strips * COLUMNS / 8 + nth) as usize);
            sums.extend(fragment.unwrap_or(&[Val::float(DType::F32, 0.0); 4]));
            cells.extend([[0, 0], [0, 1], [8, 0], [8, 1]].map(|[down, right]| {
                self.cell(self.orient([g.clone() + down, t.clone() * 2 + (8 * nth + right)]))
            }));
        }
        b.store(self.array(), &cells, &sums);
    }

    fn take(&self, cells: &[Place]) -> Vec<Val> {
        self.epilogue.body.b.load(self.array(), cells)
    }

    /// The `count` results of a subtile that this thread takes in one iteration, and their cells.
    fn share(&self, subtile: &Index, iteration: &Index, count: i64) -> (Vec<Point>, Vec<Place>) {
        let (WarpTile { corner: [top, left], pitch, .. }, width) = (self.warp_tile, self.width);
        let [across, strip] = split(subtile, self.counts());
        let corner = self.orient([top.clone() + strip * *pitch, left.clone() + across * COLUMNS]);
        let [rows, columns] = self.orient([ROWS, COLUMNS]);
        let (mut points, mut cells) = (Vec::new(), Vec::new());
        for nth in 0..count / width {
            let slot = (iteration.clone() * (count / width) + nth) * WARP + self.lane.clone();
            let [row, group] = split(&slot, [rows, columns / width]);
            let first =
                [corner[0].clone() + row.clone(), corner[1].clone() + group.clone() * width];
            points.extend(self.epilogue.points(&first, width));
            cells.extend((0..width).map(|at| self.cell([row.clone(), group.clone() * width + at])));
        }
        (points, cells)
    }

    /// Chunks of four are permuted within each line of 32. Four lines then spread a fragment over
    /// all the banks, and two lines do so for threads that take eight sums each.
    fn cell(&self, [row, column]: [Index; 2]) -> Place {
        let position = row * self.orient([ROWS, COLUMNS])[1] + column;
        let [line, chunk, word] = split(&position, [SUBTILE / 32, 8, 4]);
        let key = line.modulo(4) * 2 + line.modulo(2);
        let chunk = xor(self.epilogue.body.b, &chunk, &key, 8);
        (self.buffer.clone() + line * 32 + chunk * 4 + word, None)
    }

    fn array(&self) -> Array {
        self.epilogue.body.b.shared_array(DType::F32, self.buffer.range().1 + SUBTILE)
    }

    /// From the warp tile's rows and columns to the result's.
    fn orient<T>(&self, [row, column]: [T; 2]) -> [T; 2] {
        if self.warp_tile.transposed { [column, row] } else { [row, column] }
    }
}
