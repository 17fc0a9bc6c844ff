//! LSD radix sort of rows that several blocks share, with two launches for each digit.
//!
//! Each block has a segment of whole tiles. The upsweep makes a histogram of every segment's
//! digits. In the downsweep a block scans the histograms to find where its keys of each digit go,
//! and scatters them tile by tile. It sorts a tile first, so that the writes coalesce.

use rexla_ir::DType;

use super::tile::{OFFSETS, Tile};
use super::{DIGIT_BITS, Records, Results, digit};
use crate::index::div_ceil;
use crate::routine::number::Int;
use crate::routine::prefix::count_before;
use crate::routine::{Sequence, THREADS, Thread, UNUSED};
use crate::{Argument, Error};

/// Keys for each thread. Guessed.
const ITEMS: i64 = 8;
const TILE: i64 = ITEMS * THREADS;

/// Blocks that keep a large card busy. Guessed.
const BUSY_BLOCKS: i64 = 512;

/// Counts that a thread has in flight while it adds them up. Guessed.
const COUNTS_AT_ONCE: i64 = 8;

/// One digit's pass.
struct Pass<'r> {
    from: &'r Records,
    shift: i64,
    /// Keys in a segment.
    segment: i64,
    /// `[rows, segments, digits]`, in the type of positions.
    counts: Argument,
}

/// A block's part of a pass.
struct Segment<'a> {
    row: Int<'a>,
    number: Int<'a>,
    count: Int<'a>,
    first: Int<'a>,
    end: Int<'a>,
    shift: Int<'a>,
}

pub fn by_radix(
    sequence: &mut Sequence,
    mut from: Records,
    results: &Results,
) -> Result<(), Error> {
    let (rows, length) = (from.keys.rows, from.keys.length);
    // Every block reads the counts of its whole row. More blocks would read more counts than keys.
    let tiles = div_ceil(length, TILE);
    let segment = div_ceil(tiles, (32 * tiles).isqrt().min(div_ceil(BUSY_BLOCKS, rows))) * TILE;
    let blocks = rows * div_ceil(length, segment);
    let counts = sequence.scratch(sequence.index, blocks * THREADS);

    let passes = div_ceil(from.bits(), DIGIT_BITS);
    let spare: Vec<Records> =
        (0..2.min(passes - 1)).map(|_| from.scratch(sequence, length)).collect();
    for number in 0..passes {
        let pass =
            Pass { from: &from, shift: number * DIGIT_BITS, segment, counts: counts.clone() };
        sequence.launch("sort_count", blocks, |thread| pass.count(thread))?;
        if number + 1 == passes {
            return sequence
                .launch("sort_move", blocks, |thread| pass.move_to(thread, UNUSED, results));
        }
        let to = spare[number as usize % 2].clone();
        let positions = Results { array: to.positions.clone(), count: length };
        let keys = to.keys.array.clone();
        sequence.launch("sort_move", blocks, |thread| pass.move_to(thread, keys, &positions))?;
        from = to;
    }
    unreachable!("a key has at least one digit")
}

impl Pass<'_> {
    fn segment<'a>(&self, thread: Thread<'a>, length: Int<'a>) -> Segment<'a> {
        let count = thread.extent(div_ceil(self.from.keys.length, self.segment));
        let (row, number) = thread.block.div_rem(count);
        let (keys, shift) = (thread.extent(self.segment), thread.extent(self.shift).to(DType::S32));
        let first = number * keys;
        Segment { row, number, count, first, end: (first + keys).min(length), shift }
    }

    fn count(&self, thread: Thread) {
        let (b, source) = (thread.b, self.from.open(thread));
        let counts = b.buffer_parameter(self.counts.clone(), thread.block.dtype());
        let Segment { row, first, end, shift, .. } = self.segment(thread, source.length);
        let counters = b.shared_array(DType::U32, THREADS);
        thread.number.write(counters, None, thread.number.like(0));
        b.barrier();
        first.count_to(end, TILE, &[], |corner, nothing| {
            let places = Tile { thread, items: ITEMS }.places().into_iter().map(|at| corner + at);
            let keys: Vec<_> = places.map(|at| (source.key(row, at), at.lt(end))).collect();
            for (key, exists) in keys {
                b.atomic_increment(counters, &(digit(key, shift).index(), Some(exists)));
            }
            nothing
        });
        b.barrier();
        thread.in_grid().write(counts, None, thread.number.read(counters, None));
    }

    /// `keys` is unused in the last pass.
    fn move_to(&self, thread: Thread, keys: Argument, positions: &Results) {
        let (b, source, index) = (thread.b, self.from.open(thread), thread.block.dtype());
        let keeps_keys = thread.extent((keys != UNUSED).into()).ne(0);
        let keys = b.buffer_parameter(keys, self.from.keys.dtype);
        let write = positions.open(thread, self.from.position_type);
        let segment = self.segment(thread, source.length);
        let Segment { row, first, end, shift, .. } = segment;
        let tile = Tile { thread, items: ITEMS };
        let start = OFFSETS / index.bytes() as i64;
        let offsets = b.shared_array(index, start + THREADS);

        let next = self.first_rank(thread, &segment);
        first.count_to(end, TILE, &[next.value], |corner, next| {
            let places: Vec<Int> = tile.places().into_iter().map(|at| corner + at).collect();
            let own: Vec<Int> = places.iter().map(|&at| source.key(row, at)).collect();
            let positions: Vec<Int> = places.iter().map(|&at| source.position(row, at)).collect();
            let ranking = tile.rank(&own.iter().map(|&key| digit(key, shift)).collect::<Vec<_>>());
            let next = row.with(next[0]);
            (thread.number + start).write(offsets, None, next - ranking.start);

            // What fills the last tile has the greatest key, but not the greatest of every digit.
            let exists =
                |(&position, at): (&Int<'_>, &Int)| position.or_unless(at.lt(end), -1).value;
            let positions: Vec<Int> =
                positions.iter().zip(&places).map(|pair| row.with(exists(pair))).collect();
            let own = tile.exchange(&own, &ranking.ranks);
            let positions = tile.exchange(&positions, &ranking.ranks);
            for ((key, position), at) in own.into_iter().zip(positions).zip(tile.places()) {
                let rank = (digit(key, shift) + start).read(offsets, None) + at;
                let rank = rank.or_unless(position.ge(0), source.length);
                let is_kept = b.and(keeps_keys, position.ge(0));
                (row * source.length + rank).write(keys, is_kept, key);
                write(row, rank, position);
            }
            vec![(next + ranking.count).value]
        });
    }

    /// Where the block's first key goes that has the thread's number as its digit.
    fn first_rank<'a>(&self, thread: Thread<'a>, segment: &Segment<'a>) -> Int<'a> {
        let Segment { row, number, count, .. } = *segment;
        let counts = thread.b.buffer_parameter(self.counts.clone(), row.dtype());
        let zero = row.like(0);
        let sums = zero.count_to(count, COUNTS_AT_ONCE, &[zero.value; 2], |first, sums| {
            let (mut all, mut earlier) = (zero.with(sums[0]), zero.with(sums[1]));
            for other in (0..COUNTS_AT_ONCE).map(|nth| first + nth) {
                let cell = (row * count + other) * THREADS + thread.number;
                let keys = cell.read(counts, other.lt(count));
                (all, earlier) = (all + keys, earlier + keys.or_unless(other.lt(number), 0));
            }
            vec![all.value, earlier.value]
        });
        count_before(thread, zero.with(sums[0]), 0) + zero.with(sums[1])
    }
}
