//! Stable argsort and top-k: which method a row gets, and how threads share the rows.

mod entry;
mod radix;
mod select;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rexla_host::{Need, PIECE, Result, Workers, rows_per_piece};
use rexla_ir::{DType, TensorType};

use crate::last_extent;
use entry::{Entry, GLANCE, Key};
use radix::sort;
use select::select_part;

/// Selection is used when a row is at least this many times as long as the count.
const SELECTIVE: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Sort {
    rows: usize,
    length: usize,
    count: usize,
    /// Those of the keys, and of the positions.
    types: [DType; 2],
}

impl Sort {
    pub fn new(keys: &TensorType, positions: &TensorType) -> Self {
        let (length, count) = (last_extent(keys), last_extent(positions));
        Self {
            rows: keys.elements() as usize / length,
            length,
            count,
            types: [keys.dtype, positions.dtype],
        }
    }

    pub fn run(
        self,
        input: &[u8],
        output: &mut [u8],
        lent: &mut [u8],
        workers: Workers,
    ) -> Result<()> {
        let (narrow, wide) = (|at| at as i32, |at| at as i64);
        match self.types {
            [DType::U32, DType::S32] => {
                self.rows::<u32, u64, _>(input, output, lent, narrow, workers)
            }
            [DType::U32, _] => self.rows::<u32, u128, _>(input, output, lent, wide, workers),
            [_, DType::S32] => self.rows::<u64, u128, _>(input, output, lent, narrow, workers),
            _ => self.rows::<u64, u128, _>(input, output, lent, wide, workers),
        }
    }

    pub fn need(self, threads: usize) -> Need {
        let [across, within] = self.sharing(threads);
        let entries = match self.selection(within) {
            Some((parts, room)) => parts * room,
            None => 2 * self.length,
        };
        let pieces = self.rows.div_ceil(rows_per_piece(self.length));
        let entry_bytes = 2 * self.types[0].bytes().max(self.types[1].bytes());
        Need { threads: across.min(pieces), bytes: entries * entry_bytes }
    }

    /// Threads share the rows or, if those are few and long, each row in turn. Gives the threads
    /// across the rows, and those within one.
    fn sharing(self, threads: usize) -> [usize; 2] {
        let within = threads.min(self.length / PIECE);
        if self.rows < within { [1, within] } else { [threads, 1] }
    }

    /// If selection is used: the parts of a row, and the candidates that each has room for.
    fn selection(self, threads: usize) -> Option<(usize, usize)> {
        let room = 2 * self.count + GLANCE;
        let parts = threads.min(self.length / room).max(1);
        (self.count <= self.length / SELECTIVE).then_some((parts, room))
    }

    fn rows<K: Key, E: Entry, P: Pod + Send>(
        self,
        input: &[u8],
        output: &mut [u8],
        lent: &mut [u8],
        position: impl Fn(usize) -> P + Sync,
        workers: Workers,
    ) -> Result<()> {
        let Self { length, count, .. } = self;
        let (keys, output): (&[K], &mut [P]) = (cast_slice(input), cast_slice_mut(output));
        let [across, within] =
            self.sharing(workers.threads).map(|threads| Workers { threads, ..workers });
        let shares = self.need(workers.threads).divide(lent);
        let rows = rows_per_piece(length);
        let pieces = keys.chunks(rows * length).zip(output.chunks_mut(rows * count));
        let start = || shares.next();
        across.each_with(pieces, start, |kept, (keys, output)| {
            for (keys, output) in keys.chunks(length).zip(output.chunks_mut(count)) {
                let least: &[E] = match self.selection(within.threads) {
                    Some((parts, room)) => {
                        self.select(keys, kept.take(parts * room)?, room, within)
                    }
                    None => sort(keys, kept, within)?,
                };
                output.iter_mut().zip(least).for_each(|(to, from)| *to = position(from.position()));
            }
            Ok(())
        })
    }

    /// The row's `count` least entries, in order.
    fn select<'a, K: Key, E: Entry>(
        self,
        keys: &[K],
        candidates: &'a mut [E],
        room: usize,
        workers: Workers,
    ) -> &'a [E] {
        let Self { length, count, .. } = self;
        let parts = candidates.len() / room;
        workers.each(candidates.chunks_mut(room).enumerate(), |(part, candidates)| {
            let start = part * (length / parts);
            let end = if part + 1 == parts { length } else { start + length / parts };
            select_part(&keys[start..end], start, count, candidates);
        });
        for part in 1..parts {
            candidates.copy_within(part * room..part * room + count, part * count);
        }
        if parts > 1 {
            candidates[..parts * count].select_nth_unstable(count - 1);
        }
        candidates[..count].sort_unstable();
        &candidates[..count]
    }
}
