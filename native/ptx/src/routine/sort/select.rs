//! Radix select, for top-k without a full sort: keeps the least keys of each tile, in their order.
//!
//! A block finds its `count`th least key from the most significant digit on, by a histogram of the
//! keys that agree with it so far. It then keeps all that are less, and the first of those that are
//! equal.

use rexla_ir::DType;

use super::tile::Tile;
use super::{DIGIT_BITS, MAX_TILE, Records, digit};
use crate::Error;
use crate::builder::WARP;
use crate::index::div_ceil;
use crate::routine::number::Int;
use crate::routine::prefix::{COUNTING_BYTES, count_before};
use crate::routine::{Sequence, THREADS, Thread};

/// Cells of shared memory: a counter for each digit, then what the chosen digit's thread tells all.
const COUNTERS: i64 = COUNTING_BYTES / 4;
const VERDICT: i64 = COUNTERS + THREADS;

/// One word counts the keys that are less than the bound in units of 1, and equal ones in these.
const EQUAL: i64 = 1 << 16;

pub fn least_of_each_tile(
    sequence: &mut Sequence,
    records: &Records,
    count: i64,
) -> Result<Records, Error> {
    let length = records.keys.length;
    let tiles = div_ceil(length, MAX_TILE);
    let in_last = count.min(length - (tiles - 1) * MAX_TILE);
    let kept = records.scratch(sequence, (tiles - 1) * count + in_last);
    sequence.launch("sort_select", records.keys.rows * tiles, |thread| {
        let (b, from, to) = (thread.b, records.open(thread), kept.open(thread));
        let tile = Tile { thread, items: MAX_TILE / THREADS };
        let (row, number) = thread.block.div_rem(thread.extent(tiles));
        let count = thread.extent(count).to(DType::S32);
        let places: Vec<Int> = tile.places().into_iter().map(|at| number * MAX_TILE + at).collect();
        let keys: Vec<Int> = places.iter().map(|&at| from.key(row, at)).collect();
        let (bound, ties) = bound(thread, &keys, count);

        let mut in_warp = count.like(0);
        let mut before = Vec::new();
        for key in &keys {
            let [less, equal] = [key.lt(bound), key.eq(bound)].map(|holds| tile.lanes_where(holds));
            before.push(in_warp + tile.below(less) + tile.below(equal) * EQUAL);
            in_warp = in_warp + less.ones() + equal.ones() * EQUAL;
        }
        let ends_warp = (thread.number & (WARP - 1)).eq(WARP - 1);
        let earlier_warps = count_before(thread, in_warp.or_unless(ends_warp, 0), 0);

        for ((&key, &at), before) in keys.iter().zip(&places).zip(before) {
            let (equal, less) = (before + earlier_warps).split(EQUAL);
            let is_least = b.or(key.lt(bound), b.and(key.eq(bound), equal.lt(ties)));
            b.only_if(Some(b.and(is_least, at.lt(from.length))), || {
                let slot = row * to.length + number * count + less + equal.min(ties);
                slot.write(to.keys, None, key);
                slot.write(to.positions, None, from.position(row, at));
            });
        }
    })?;
    Ok(kept)
}

/// The `count`th least of the block's keys, and how many of the `count` least are equal to it.
fn bound<'a>(thread: Thread<'a>, keys: &[Int<'a>], count: Int<'a>) -> (Int<'a>, Int<'a>) {
    let (b, number, bits) = (thread.b, thread.number, i64::from(keys[0].dtype().bits()));
    let shared = b.shared_array(DType::S32, VERDICT + 2);
    let start = [keys[0].like(0).value, count.value];
    let found = count.like(0).count_to(bits, DIGIT_BITS, &start, |done, state| {
        let (leading, wanted) = (number.with(state[0]), number.with(state[1]));
        let shift = done.like(bits - DIGIT_BITS) - done;
        (number + COUNTERS).write(shared, None, number.like(0));
        b.barrier();
        for &key in keys {
            let agrees = key.shifted(shift).split(THREADS).0.eq(leading);
            b.atomic_increment(shared, &(digit(key, shift).index() + COUNTERS, Some(agrees)));
        }
        b.barrier();
        let own = (number + COUNTERS).read(shared, None);
        let less = count_before(thread, own, 0);
        let is_chosen = b.and(less.lt(wanted), wanted.le(less + own));
        let verdict = |guard| number.like(VERDICT / 2).places(2, guard);
        b.store(shared, &verdict(Some(is_chosen)), &[number.value, (wanted - less).value]);
        b.barrier();
        let verdict = b.load(shared, &verdict(None));
        vec![(leading * THREADS + number.with(verdict[0])).value, verdict[1]]
    });
    (number.with(found[0]), number.with(found[1]))
}
