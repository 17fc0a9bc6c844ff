//! Prefix scans along the middle axis of `[outer, length, inner]`, by reduce-then-scan. Decoupled
//! look-back would read the input only once, but the order of its sums varies between runs.
//!
//! A team of threads walks a series a tile at a time, and carries the total along. Series that are
//! too few to fill a card, or so long that the carry would gather error, are cut into slices: one
//! launch totals the slices, the totals are scanned, and the same kernel then starts each slice
//! from the total before it. The order of a sum depends on the type and the extents alone.

use rexla_ir::{ReduceOp, TensorType};

use super::number::Int;
use super::prefix::{Element, Monoid, Teams, select};
use super::{Sequence, THREADS, Thread, UNUSED};
use crate::builder::{Place, VECTOR_BYTES, Val, WARP};
use crate::index::{div_ceil, power_above};
use crate::{Argument, Error};

/// Blocks that keep a large card busy, and the fewest for which slices would not be faster.
/// Guessed.
const BUSY_BLOCKS: i64 = 1024;
const ENOUGH_BLOCKS: i64 = 128;

/// Tiles that take as long as the launches of slices would add, and the most in one chain. Guessed.
const FEW_TILES: i64 = 8;
const MAX_TILES: i64 = 256;

pub fn emit(
    sequence: &mut Sequence,
    ty: &TensorType,
    op: ReduceOp,
    axis: usize,
) -> Result<(), Error> {
    let (outer, rest) = ty.dims.split_at(axis);
    let mut dims = [outer.iter().product(), rest[0], rest[1..].iter().product()];
    let mut monoid = Monoid { op, dtype: ty.dtype };
    if op == ReduceOp::Sum {
        dims[2] *= monoid.parts();
        monoid.dtype = ty.dtype.real();
    }
    scan(sequence, monoid, dims, [Argument::Buffer(0), Argument::Buffer(1)])
}

/// Recurses once for each factor of at least 32 in the length.
fn scan(
    sequence: &mut Sequence,
    monoid: Monoid,
    dims @ [outer, length, inner]: [i64; 3],
    [from, to]: [Argument; 2],
) -> Result<(), Error> {
    let tile = Tile::choose(monoid, length, inner);
    let (tiles, groups) = (div_ceil(length, tile.length()), div_ceil(outer * inner, tile.series()));
    let to_fill = match groups < ENOUGH_BLOCKS && tiles > FEW_TILES {
        true => div_ceil(BUSY_BLOCKS, groups),
        false => 1,
    };
    let slice = div_ceil(tiles, to_fill).min(MAX_TILES) * tile.length();
    let slices = div_ceil(length, slice);
    let launch = |sequence: &mut Sequence, arrays: Arrays| {
        sequence.launch("scan", groups * slices, |thread| {
            tile.walk(thread, monoid, dims, slice, arrays);
        })
    };
    if slices == 1 {
        return launch(sequence, Arrays { from, to, starts: UNUSED, totals: UNUSED });
    }
    let [totals, starts] = [(); 2].map(|()| sequence.scratch(monoid.dtype, outer * slices * inner));
    launch(
        sequence,
        Arrays { from: from.clone(), to: UNUSED, starts: UNUSED, totals: totals.clone() },
    )?;
    scan(sequence, monoid, [outer, slices, inner], [totals, starts.clone()])?;
    launch(sequence, Arrays { from, to, starts, totals: UNUSED })
}

/// All but `from` may be unused. The last two are `[outer, slices, inner]`.
struct Arrays {
    from: Argument,
    to: Argument,
    starts: Argument,
    totals: Argument,
}

/// What a block has in registers at a time.
#[derive(Clone, Copy)]
struct Tile {
    teams: Teams,
    /// Neighbouring elements of a series that one thread takes.
    run: i64,
    /// Whether such a run is one aligned vector.
    is_vector: bool,
    /// Runs for each thread, a team apart.
    steps: i64,
}

impl Tile {
    fn choose(monoid: Monoid, length: i64, inner: i64) -> Self {
        let bytes = monoid.dtype.bytes() as i64;
        let (spacing, width) = (power_above(inner).min(WARP), VECTOR_BYTES / bytes);
        let is_vector = inner == 1 && length % width == 0;
        let in_flight = 32 / bytes;
        // Unless its neighbours fill a sector, a thread's run would leave gaps between threads.
        let run = match (is_vector, spacing * bytes >= 32) {
            (true, _) => width,
            (false, true) => in_flight,
            (false, false) => 1,
        };
        let wanted = power_above(div_ceil(length, run));
        let members = wanted.min(THREADS / spacing);
        let steps = if members < wanted { (in_flight / run).min(4) } else { 1 };
        Self { teams: Teams { members, spacing }, run, is_vector, steps }
    }

    fn length(self) -> i64 {
        self.steps * self.teams.members * self.run
    }

    fn series(self) -> i64 {
        THREADS / self.teams.members
    }

    fn walk(self, thread: Thread, monoid: Monoid, dims: [i64; 3], slice: i64, arrays: Arrays) {
        let (b, Teams { members, spacing }, parts) = (thread.b, self.teams, monoid.parts());
        let array = |argument: Argument| {
            let is_used = thread.extent((argument != UNUSED).into()).ne(0);
            (b.buffer_parameter(argument, monoid.dtype.real()), is_used)
        };
        let Arrays { from, to, starts, totals } = arrays;
        let [(from, _), to, starts, totals] = [from, to, starts, totals].map(array);
        let [count, length, inner, slices, slice] =
            [dims[0] * dims[2], dims[1], dims[2], div_ceil(dims[1], slice), slice]
                .map(|extent| thread.extent(extent));

        let (rest, neighbour) = thread.number.split(spacing);
        let (team, member) = rest.split(members);
        let (group, own_slice) = thread.block.div_rem(slices);
        let series = group * self.series() + team * spacing + neighbour;
        let exists = series.lt(count);
        let (outer, column) = series.min(count - 1).div_rem(inner);
        let summary = (outer * slices + own_slice) * inner + column;

        let follows = b.and(starts.1, own_slice.ge(1));
        let start = b.load(starts.0, &(summary - inner).places(parts, follows));
        let start = select(b, follows, &start, &monoid.identity());
        let first = own_slice * slice;
        let end = (first + slice).min(length);

        // The places of the elements of a thread's run.
        let run_at = |position: Int, wanted| -> Vec<Place> {
            let guard = |position: Int| b.and(wanted, position.lt(end));
            if self.is_vector {
                let vector = (outer * length + position).split(self.run).0;
                return vector.places(self.run * parts, guard(position));
            }
            let element = |nth| {
                let position = position + nth;
                ((outer * length + position) * inner + column).places(parts, guard(position))
            };
            (0..self.run).flat_map(element).collect()
        };
        let total = first.count_to(end, self.length(), &start, |corner, mut carry| {
            let position = |step: i64| corner + (member + step * members) * self.run;
            // Zeros past the end reach only later results and the last slice's total, all unused.
            let load = |step| {
                let values = b.load(from, &run_at(position(step), exists));
                values.chunks(parts as usize).map(<[Val]>::to_vec).collect()
            };
            let mut runs: Vec<Vec<Element>> = (0..self.steps).map(load).collect();
            for run in &mut runs {
                for nth in 1..run.len() {
                    run[nth] = monoid.join(b, &run[nth - 1], &run[nth]);
                }
            }
            let lasts: Vec<Element> = runs.iter().map(|run| run[run.len() - 1].clone()).collect();
            let prefixes = self.teams.scan(thread, monoid, &lasts, 0);
            for ((run, prefix), step) in runs.iter().zip(prefixes).zip(0..) {
                let before = monoid.join(b, &carry, &prefix.before);
                let results: Element =
                    run.iter().flat_map(|x| monoid.join(b, &before, x)).collect();
                b.store(to.0, &run_at(position(step), b.and(exists, to.1)), &results);
                carry = monoid.join(b, &carry, &prefix.total);
            }
            carry
        });
        let reports = b.and(b.and(totals.1, exists), member.eq(0));
        b.store(totals.0, &summary.places(parts, reports), &total);
    }
}
