//! Block-level radix ranking: the stable order by one digit of a tile of keys in registers.
//!
//! Keys are warp-striped: each warp holds a segment of the tile, 32 neighbours at a time, so loads
//! coalesce. A key's rank counts its digit in earlier warps, earlier steps of its warp and lower
//! lanes, which ballots find without atomics.

use rexla_ir::DType;

use super::DIGIT_BITS;
use crate::builder::{Pred, WARP};
use crate::routine::number::Int;
use crate::routine::prefix::{COUNTING_BYTES, count_before};
use crate::routine::{THREADS, Thread};

pub const WARPS: i64 = THREADS / WARP;

/// Shared memory holds what [`count_before`] needs, a counter for each warp and digit, an offset for
/// each digit, and the tile. These are in bytes.
const COUNTERS: i64 = COUNTING_BYTES;
pub const OFFSETS: i64 = COUNTERS + 4 * WARPS * THREADS;
const EXCHANGE: i64 = OFFSETS + 8 * THREADS;

#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub thread: Thread<'a>,
    /// Keys for each thread.
    pub items: i64,
}

/// A tile's order by one digit.
pub struct Ranking<'a> {
    /// Where each of the thread's keys goes.
    pub ranks: Vec<Int<'a>>,
    /// For the digit that is the thread's number: its first rank, and its keys.
    pub start: Int<'a>,
    pub count: Int<'a>,
}

impl<'a> Tile<'a> {
    /// Where in the tile each of the thread's keys is.
    pub fn places(self) -> Vec<Int<'a>> {
        let (warp, lane) = self.thread.number.split(WARP);
        (0..self.items).map(|item| warp * (self.items * WARP) + lane + item * WARP).collect()
    }

    /// The lanes of the warp in which `condition` holds.
    pub fn lanes_where(self, condition: Pred) -> Int<'a> {
        self.thread.number.with(self.thread.b.ballot(condition))
    }

    /// How many of `lanes` are below the thread's own.
    pub fn below(self, lanes: Int<'a>) -> Int<'a> {
        (lanes & lanes.with(self.thread.b.special("%lanemask_lt"))).ones()
    }

    /// Every thread of the block must get here, with a barrier since the last time.
    pub fn rank(self, digits: &[Int<'a>]) -> Ranking<'a> {
        let Thread { b, number, .. } = self.thread;
        let counters = b.shared_array(DType::S32, OFFSETS / 4);
        let (warp, lane) = number.split(WARP);
        let own = warp * THREADS + COUNTERS / 4;
        for first in (0..THREADS).step_by(WARP as usize) {
            (own + lane + first).write(counters, None, number.like(0));
        }
        b.sync_warp();

        let in_warp = |&digit: &Int<'a>| {
            let agree_in = |bit: i64| {
                let is_set = (digit & (1 << bit)).ne(0);
                self.lanes_where(is_set) ^ number.like(0).or_unless(is_set, -1)
            };
            let peers = (1..DIGIT_BITS).fold(agree_in(0), |peers, bit| peers & agree_in(bit));
            let earlier = (own + digit).read(counters, None);
            b.sync_warp();
            (own + digit).write(counters, self.below(peers).eq(0), earlier + peers.ones());
            b.sync_warp();
            earlier + self.below(peers)
        };
        let ranks: Vec<Int> = digits.iter().map(in_warp).collect();
        b.barrier();

        // Each thread turns the counts of one digit into the first rank of each warp.
        let cell = |warp: i64| number + (warp * THREADS + COUNTERS / 4);
        let counts: Vec<Int> = (0..WARPS).map(|warp| cell(warp).read(counters, None)).collect();
        let count = counts[1..].iter().fold(counts[0], |sum, &count| sum + count);
        let start = count_before(self.thread, count, 0);
        counts.iter().zip(0..).fold(start, |first, (&count, warp)| {
            cell(warp).write(counters, None, first);
            first + count
        });
        b.barrier();
        let rank = |(rank, &digit): (Int<'a>, &Int<'a>)| rank + (own + digit).read(counters, None);
        Ranking { ranks: ranks.into_iter().zip(digits).map(rank).collect(), start, count }
    }

    /// Moves each of `values` to its rank, and gives the thread those that arrive at its places.
    pub fn exchange(self, values: &[Int<'a>], ranks: &[Int<'a>]) -> Vec<Int<'a>> {
        let (b, dtype) = (self.thread.b, values[0].dtype());
        let first = EXCHANGE / dtype.bytes() as i64;
        let shared = b.shared_array(dtype, first + self.items * THREADS);
        for (&value, &rank) in values.iter().zip(ranks) {
            (rank + first).write(shared, None, value);
        }
        b.barrier();
        let moved = self.places().into_iter().map(|at| (at + first).read(shared, None)).collect();
        b.barrier();
        moved
    }
}
