//! A few left rows times a right operand that is read once, where it lies.
//!
//! Vectors run along whichever side of the right operand is adjacent in memory.

use fearless_simd::prelude::*;
use rexla_ir::DType;

use super::stored::{Stored, Vector, for_stored};
use super::{
    CACHE_LINE, Element, LONG_STREAM, Lookahead, STRIP_ROWS, Sums, Update, View, load, starts,
    store,
};
use crate::Level;
use rexla_host::level::Isa;

/// Columns that are summed together when vectors run along the depth.
const COLUMNS: usize = 4;

/// Memory is asked for at least this many bytes before it is read, which covers its latency.
const AHEAD: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) struct Stream {
    /// `rows` by `depth`, with adjacent lanes.
    pub left: View,
    /// `depth` by `columns`.
    pub right: View,
    /// Where the right operand's buffer ends.
    pub end: *mut u8,
    /// `rows` by `columns` with adjacent lanes, and room for whole units.
    pub out: View,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Rows of the right operand that are swept together when vectors run along the columns.
    pub group: usize,
    /// Whether to add to `out` rather than overwrite it.
    pub adds: bool,
}

/// Both loops need the memory that [`Stream`] describes.
#[derive(Clone, Copy)]
pub(crate) struct Streamer {
    /// For a right operand with adjacent columns.
    pub along_columns: unsafe fn(&Stream),
    /// For one whose depth is adjacent, and at least a chunk.
    pub along_depth: unsafe fn(&Stream),
    /// Columns are written in multiples of this.
    pub unit: usize,
}

impl Streamer {
    pub fn new(level: Level, stored: DType, sum: DType) -> Option<Self> {
        at_level!(level, S => for_stored!(S, stored, sum, W => Self::of::<S, W>()))
    }

    fn of<S: Isa, W: Stored<S>>() -> Self {
        Self {
            along_columns: compiled!(S, |simd, stream| along_columns::<S, W>(simd, stream)),
            along_depth: compiled!(S, |simd, stream| along_depth::<S, W>(simd, stream)),
            unit: Vector::<S, W>::LEN.max(COLUMNS),
        }
    }
}

/// The hardware follows several long streams at once better than it serves requests, unless they pause
/// for the arithmetic of many left rows.
fn wants_prefetch(rows: usize, stream_bytes: usize) -> bool {
    rows > 2 || stream_bytes < LONG_STREAM
}

/// Sweeps a group of right rows from end to end, while the next group is on its way.
///
/// # Safety
/// As for [`Streamer::along_columns`].
#[inline(always)]
unsafe fn along_columns<S: Isa, W: Stored<S>>(simd: S, stream: &Stream) {
    let (mut ahead, mut wide, mut narrow) = (Lookahead::default(), 0, 0);
    if stream.group < stream.depth && wants_prefetch(stream.rows, stream.columns * size_of::<W>()) {
        let strips = stream.rows.div_ceil(STRIP_ROWS);
        let lines =
            |vectors: usize| (stream.group * vectors * W::BYTES).div_ceil(CACHE_LINE * strips);
        let rows = stream.group.max(AHEAD / (stream.columns * size_of::<W>()));
        ahead = Lookahead::new(stream.right.from(rows, 0), stream.depth, stream.columns);
        (wide, narrow) = (lines(4), lines(2));
    }
    let mut first = 0;
    while first < stream.depth {
        for row in (0..stream.rows).step_by(STRIP_ROWS) {
            let part = Stream {
                left: stream.left.from(row, first),
                right: stream.right.from(first, 0),
                out: stream.out.from(row, 0),
                rows: stream.rows - row,
                depth: stream.group.min(stream.depth - first),
                adds: stream.adds || first > 0,
                ..*stream
            };
            // SAFETY: the part lies inside the stream.
            unsafe {
                match part.rows {
                    1 => sweep::<S, W, 1, 4>(simd, part, &mut ahead, wide),
                    2 => sweep::<S, W, 2, 4>(simd, part, &mut ahead, wide),
                    3 | 4 => sweep::<S, W, 4, 2>(simd, part, &mut ahead, narrow),
                    _ => sweep::<S, W, STRIP_ROWS, 2>(simd, part, &mut ahead, narrow),
                }
            }
        }
        first += stream.group;
    }
}

/// All columns of at most `ROWS` rows. Each block of `VECTORS` asks for `lines` more.
///
/// # Safety
/// As for [`Streamer::along_columns`].
#[inline(always)]
unsafe fn sweep<S: Isa, W: Stored<S>, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    stream: Stream,
    ahead: &mut Lookahead,
    lines: usize,
) {
    let Stream { right, out, rows, columns, depth, adds, .. } = stream;
    let (left, lanes) = (starts::<ROWS>(stream.left, rows), Vector::<S, W>::LEN);
    let zero = Vector::<S, W>::splat(simd, Default::default());
    let whole = columns - columns % (VECTORS * lanes);
    // SAFETY: whole blocks lie inside the right operand, and the others are checked against the
    // end of its buffer. Lanes past the last column go to the output's padding.
    unsafe {
        for column in (0..whole).step_by(VECTORS * lanes) {
            for _ in 0..lines {
                ahead.advance();
            }
            let mut sums = Sums::<S, W::Sum, ROWS, VECTORS>::new(simd);
            for step in 0..depth {
                let mut vectors = [zero; VECTORS];
                for at in 0..VECTORS {
                    vectors[at] = W::widen(simd, right.at(step, column).add(at * W::BYTES));
                }
                sums.add(simd, &left, step, vectors);
            }
            sums.write(out.from(0, column), rows, Update::add_if(adds));
        }
        for column in (whole..columns).step_by(lanes) {
            for _ in 0..lines.div_ceil(VECTORS) {
                ahead.advance();
            }
            let mut sums = Sums::<S, W::Sum, ROWS, 1>::new(simd);
            let mut spare = [0u8; CACHE_LINE];
            for step in 0..depth {
                let mut start = right.at(step, column);
                if start.wrapping_add(W::BYTES) > stream.end {
                    std::hint::cold_path();
                    start.copy_to(spare.as_mut_ptr(), stream.end.addr() - start.addr());
                    start = spare.as_mut_ptr();
                }
                sums.add(simd, &left, step, [W::widen(simd, start)]);
            }
            sums.write(out.from(0, column), rows, Update::add_if(adds));
        }
    }
}

/// Takes a few columns through the whole depth, while later ones are on their way.
///
/// # Safety
/// As for [`Streamer::along_depth`].
#[inline(always)]
unsafe fn along_depth<S: Isa, W: Stored<S>>(simd: S, stream: &Stream) {
    let columns = (AHEAD / (stream.depth * size_of::<W>())).max(COLUMNS);
    let mut ahead = Lookahead::new(stream.right.from(0, columns), stream.depth, stream.columns);
    for column in (0..stream.columns).step_by(COLUMNS) {
        // The strips of rows share the asking.
        let mut unasked =
            if wants_prefetch(stream.rows, stream.depth * size_of::<W>()) { COLUMNS } else { 0 };
        let share = COLUMNS.div_ceil(stream.rows.div_ceil(3));
        for row in (0..stream.rows).step_by(3) {
            let part = Stream {
                left: stream.left.from(row, 0),
                right: stream.right.from(0, column),
                out: stream.out.from(row, column),
                rows: stream.rows - row,
                columns: stream.columns - column,
                ..*stream
            };
            let lines = share.min(unasked);
            unasked -= lines;
            // SAFETY: the part lies inside the stream.
            unsafe {
                match part.rows {
                    1 => dots::<S, W, 1>(simd, part, &mut ahead, lines),
                    2 => dots::<S, W, 2>(simd, part, &mut ahead, lines),
                    _ => dots::<S, W, 3>(simd, part, &mut ahead, lines),
                }
            }
        }
    }
}

/// `ROWS` by [`COLUMNS`] results. Missing columns repeat the last. Each cache line of the depth
/// asks for `lines` more.
///
/// # Safety
/// As for [`Streamer::along_depth`], with at least `ROWS` rows.
#[inline(always)]
unsafe fn dots<S: Isa, W: Stored<S>, const ROWS: usize>(
    simd: S,
    stream: Stream,
    ahead: &mut Lookahead,
    lines: usize,
) {
    let left = starts::<ROWS>(stream.left, ROWS);
    let right = starts::<COLUMNS>(stream.right.transposed(), stream.columns);
    let (zero, lanes) = (Vector::<S, W>::splat(simd, Default::default()), Vector::<S, W>::LEN);
    let mut sums = [[zero; COLUMNS]; ROWS];

    // SAFETY: every vector lies within the depth, and the output is padded to whole units.
    unsafe {
        macro_rules! step {
            ($first:expr, |$vector:ident| $keep:expr) => {
                let mut factors = [zero; ROWS];
                for row in 0..ROWS {
                    let $vector = load(left[row].add($first * size_of::<W::Sum>()), 0);
                    factors[row] = $keep;
                }
                for at in 0..COLUMNS {
                    let $vector = W::widen(simd, right[at].add($first * size_of::<W>()));
                    let vector = $keep;
                    for row in 0..ROWS {
                        sums[row][at] = W::Sum::multiply_add(factors[row], vector, sums[row][at]);
                    }
                }
            };
        }
        let line = CACHE_LINE / size_of::<W>();
        let lined = stream.depth - stream.depth % line;
        for first in (0..lined).step_by(line) {
            for _ in 0..lines {
                ahead.advance();
            }
            for vector in 0..line / lanes {
                step!((first + vector * lanes), |vector| vector);
            }
        }
        if lined < stream.depth {
            for _ in 0..lines {
                ahead.advance();
            }
        }
        // The last vector ends with the depth, and leaves out the lanes that are done.
        for first in (lined..stream.depth).step_by(lanes) {
            let start = first.min(stream.depth - lanes);
            let new: <Vector<S, W> as SimdBase<S>>::Mask =
                SimdMask::from_bitmask(simd, u64::MAX << (first - start));
            step!(start, |vector| new.select(vector, zero));
        }
        for row in 0..ROWS {
            let out = stream.out.at(row, 0);
            for at in 0..COLUMNS {
                let sum = sums[row][at].reduce_sum();
                store(out, at, if stream.adds { load::<W::Sum>(out, at) + sum } else { sum });
            }
        }
    }
}
