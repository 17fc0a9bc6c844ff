//! Rank sort and block radix sort, for rows that fit a block and so need only one launch.

use rexla_ir::DType;

use super::tile::Tile;
use super::{DIGIT_BITS, Records, Results, digit};
use crate::Error;
use crate::builder::Val;
use crate::index::{div_ceil, power_above};
use crate::routine::number::Int;
use crate::routine::{Sequence, THREADS};

/// Keys that a thread compares its own with in one iteration. Guessed.
const COMPARED: i64 = 4;

/// Rank sort: a thread for each key counts those that go before it. The threads of a row read the
/// same key at once, which is one access.
pub fn by_ranking(
    sequence: &mut Sequence,
    records: &Records,
    results: &Results,
) -> Result<(), Error> {
    let keys = records.keys.rows * records.keys.length;
    sequence.launch("sort_tiny", div_ceil(keys, THREADS), |thread| {
        let (b, source) = (thread.b, records.open(thread));
        let write = results.open(thread, records.position_type);
        b.only_if(Some(thread.in_grid().lt(thread.extent(keys))), || {
            let (row, own) = thread.in_grid().div_rem(source.length);
            let (key, zero) = (source.key(row, own), own.like(0));
            let rank = zero.count_to(source.length, COMPARED, &[zero.value], |first, rank| {
                let rank = (0..COMPARED).fold(zero.with(rank[0]), |rank, nth| {
                    let other = source.key(row, first + nth);
                    let wins_tie = b.and(other.eq(key), (first + nth).lt(own));
                    (rank + 1).or_unless(b.or(other.lt(key), wins_tie), rank)
                });
                vec![rank.value]
            });
            write(row, zero.with(rank[0]), source.position(row, own));
        });
    })
}

/// A block for each row, and an iteration for each digit from the least.
pub fn by_radix(
    sequence: &mut Sequence,
    records: &Records,
    results: &Results,
) -> Result<(), Error> {
    let items = power_above(div_ceil(records.keys.length, THREADS));
    sequence.launch("sort_short", records.keys.rows, |thread| {
        let (tile, source, row) = (Tile { thread, items }, records.open(thread), thread.block);
        let write = results.open(thread, records.position_type);
        let places = tile.places();
        let keys = places.iter().map(|&at| source.key(row, at));
        let start: Vec<Val> = keys.chain(places.clone()).map(|x| x.value).collect();

        let bits = thread.extent(records.bits()).to(DType::S32);
        let sorted = bits.like(0).count_to(bits, DIGIT_BITS, &start, |shift, state| {
            let state: Vec<Int> = state.into_iter().map(|value| row.with(value)).collect();
            let digits: Vec<Int> =
                state[..items as usize].iter().map(|&key| digit(key, shift)).collect();
            let ranks = tile.rank(&digits).ranks;
            let moved = state.chunks(items as usize).flat_map(|half| tile.exchange(half, &ranks));
            moved.map(|x| x.value).collect()
        });
        for (&rank, &from) in places.iter().zip(&sorted[items as usize..]) {
            write(row, rank, source.position(row, row.with(from)));
        }
    })
}
