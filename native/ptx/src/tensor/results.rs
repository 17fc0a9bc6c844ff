//! Runs a kernel's epilogue on finished sums.
//!
//! Tensor cores leave each thread two neighbouring sums, which would make narrow and scattered
//! accesses. So a warp passes its sums through shared memory of its own, a piece at a time, and takes
//! them back as whole vectors along the rows of the result.

use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_schedule::Span;

use super::tile::xor;
use crate::access::Accesses;
use crate::body::{Body, Point};
use crate::builder::{Array, Place, Val, WARP};
use crate::cost;
use crate::index::{div_ceil, power_dividing, split};

/// The rows and columns of sums that a warp passes on at once.
const ROWS: i64 = 16;
const COLUMNS: i64 = 32;

/// The `f32` elements of shared memory that each warp needs.
pub const PIECE: i64 = ROWS * COLUMNS;

/// The most loads, as large as the result, that are issued a piece ahead of their turn.
const EARLY_LOADS: usize = 2;

/// The results of one batch entry: the `Left` axes by the `Right` axes.
pub struct Results<'a> {
    pub body: &'a Body<'a>,
    pub batch: Point,
    /// The reduction that the sums are.
    pub value: ValueId,
}

/// A warp's sums.
pub struct Patch {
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
pub fn epilogue(kernel: &Kernel) -> Vec<ValueId> {
    kernel.slice(kernel.stores.iter().flat_map(|store| store.operands()))
}

impl Results<'_> {
    /// The `lanes` points of a row from `column` on, which is a multiple of `lanes`.
    pub fn points(&self, [row, column]: &[Index; 2], lanes: i64) -> Vec<Point> {
        let (body, b) = (self.body, self.body.b);
        let [rows, columns] = [Role::Left, Role::Right].map(|role| Span::of(body.kernel, role));
        let row = body.moved(&self.batch, &rows, &b.clamp(row, rows.extent()));
        body.spread(
            &[row],
            &columns,
            &b.clamp_lanes(&column.quotient(lanes), lanes, columns.extent()),
        )
    }

    /// Performs the stores at each point, given its sum.
    pub fn store(&self, mut points: Vec<Point>, sums: &[Val]) {
        points.iter_mut().zip(sums).for_each(|(point, &sum)| point.reduced.push((self.value, sum)));
        self.body.store(&points, &self.body.kernel.stores);
    }

    /// Stores a patch. The warp has [`PIECE`] elements of shared memory to itself from `buffer` on,
    /// which is a multiple of 32.
    pub fn drain(&self, patch: &Patch, buffer: &Index, lane: &Index) {
        let (b, kernel, epilogue) = (self.body.b, self.body.kernel, epilogue(self.body.kernel));
        let columns = Span::of(kernel, Role::Right);
        let at_once = cost::copies(kernel, epilogue.iter().copied()).min(PIECE / WARP);
        let most = at_once.min(8).min(power_dividing(columns.extent()));
        let lanes = Accesses::stores(kernel).lanes(&columns, most);
        let drain = Drain { results: self, patch, buffer, lane, lanes };

        let is_load = |id: &ValueId| matches!(kernel.value(*id).scalar, Scalar::Load { .. });
        let (loads, others): (Vec<ValueId>, Vec<ValueId>) =
            epilogue.iter().copied().partition(is_load);
        let is_light = 4 * cost::copies(kernel, others) >= drain.pieces() * PIECE / WARP;
        b.apart(|| match is_light && at_once == PIECE / WARP {
            true => drain.unrolled(&loads),
            false => drain.looped(at_once),
        });
    }
}

struct Drain<'a> {
    results: &'a Results<'a>,
    patch: &'a Patch,
    buffer: &'a Index,
    lane: &'a Index,
    /// The neighbouring results that a thread takes back.
    lanes: i64,
}

impl Drain<'_> {
    /// Pieces count down the strips first, so that the next one finds a bias still in registers.
    fn counts(&self) -> [i64; 2] {
        let strips = &self.patch.strips;
        [div_ceil(strips[0].len() as i64 * 8, COLUMNS), strips.len() as i64]
    }

    fn pieces(&self) -> i64 {
        self.counts().iter().product()
    }

    fn unrolled(&self, loads: &[ValueId]) {
        let Results { body, .. } = self.results;
        let (kernel, dependence) = (body.kernel, body.kernel.dependence());
        let sides = [Role::Left, Role::Right].map(|role| kernel.axes_with(role));
        let is_large = |id: &&ValueId| {
            sides.iter().all(|&side| dependence[id.index()].intersects(side))
                && kernel.value(**id).scalar.operands().is_empty()
        };
        let early = loads.iter().filter(is_large).take(EARLY_LOADS).copied();
        let share = |piece: i64| self.share(&piece.into(), &0.into(), PIECE / WARP);
        body.evaluate(&share(0).0, early.clone());
        for piece in 0..self.pieces() {
            self.put(piece);
            if piece + 1 < self.pieces() {
                body.evaluate(&share(piece + 1).0, early.clone());
            }
            body.b.meet_warp();
            let (points, cells) = share(piece);
            let sums = self.take(&cells);
            body.b.meet_warp();
            self.results.store(points, &sums);
        }
    }

    /// One copy of a heavy epilogue. Registers cannot be indexed, so each piece has a branch.
    fn looped(&self, at_once: i64) {
        let b = self.results.body.b;
        b.fold(self.pieces(), &[], |piece, nothing| {
            for nth in 0..self.pieces() {
                b.only_if(b.below(&(piece.clone() + -nth), 1), || self.put(nth));
            }
            b.meet_warp();
            b.fold(PIECE / WARP / at_once, &[], |trip, nothing| {
                let (points, cells) = self.share(&piece, &trip, at_once);
                self.results.store(points, &self.take(&cells));
                nothing
            });
            b.meet_warp();
            nothing
        });
    }

    fn put(&self, piece: i64) {
        let b = self.results.body.b;
        let strips = self.counts()[1];
        let strip = &self.patch.strips[(piece % strips) as usize];
        let [g, t] = split(self.lane, [8, 4]);
        let (mut cells, mut sums) = (Vec::new(), Vec::new());
        for nth in 0..COLUMNS / 8 {
            let fragment = strip.get((piece / strips * COLUMNS / 8 + nth) as usize);
            sums.extend(fragment.unwrap_or(&[Val::float(DType::F32, 0.0); 4]));
            cells.extend([[0, 0], [0, 1], [8, 0], [8, 1]].map(|[down, right]| {
                self.cell(self.orient([g.clone() + down, t.clone() * 2 + (8 * nth + right)]))
            }));
        }
        b.store(self.array(), &cells, &sums);
    }

    fn take(&self, cells: &[Place]) -> Vec<Val> {
        self.results.body.b.load(self.array(), cells)
    }

    /// The `count` results of a piece that this thread takes in one trip, and their cells.
    fn share(&self, piece: &Index, trip: &Index, count: i64) -> (Vec<Point>, Vec<Place>) {
        let (Patch { corner: [top, left], pitch, .. }, lanes) = (self.patch, self.lanes);
        let [across, strip] = split(piece, self.counts());
        let corner = self.orient([top.clone() + strip * *pitch, left.clone() + across * COLUMNS]);
        let [rows, columns] = self.orient([ROWS, COLUMNS]);
        let (mut points, mut cells) = (Vec::new(), Vec::new());
        for nth in 0..count / lanes {
            let slot = (trip.clone() * (count / lanes) + nth) * WARP + self.lane.clone();
            let [row, group] = split(&slot, [rows, columns / lanes]);
            let first =
                [corner[0].clone() + row.clone(), corner[1].clone() + group.clone() * lanes];
            points.extend(self.results.points(&first, lanes));
            cells.extend((0..lanes).map(|at| self.cell([row.clone(), group.clone() * lanes + at])));
        }
        (points, cells)
    }

    /// Chunks of four are permuted within each line of 32. Four lines then spread a fragment over
    /// all the banks, and two lines do so for threads that take eight sums each.
    fn cell(&self, [row, column]: [Index; 2]) -> Place {
        let position = row * self.orient([ROWS, COLUMNS])[1] + column;
        let [line, chunk, word] = split(&position, [PIECE / 32, 8, 4]);
        let key = line.modulo(4) * 2 + line.modulo(2);
        let chunk = xor(self.results.body.b, &chunk, &key, 8);
        (self.buffer.clone() + line * 32 + chunk * 4 + word, None)
    }

    fn array(&self) -> Array {
        self.results.body.b.shared_array(DType::F32, self.buffer.range().1 + PIECE)
    }

    /// From the patch's rows and columns to the result's.
    fn orient<T>(&self, [row, column]: [T; 2]) -> [T; 2] {
        if self.patch.transposed { [column, row] } else { [row, column] }
    }
}
