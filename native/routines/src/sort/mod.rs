//! Stable argsort and top-k: chooses among a full sort, a rank sort and a selection, and how threads
//! share the rows.

mod dominant;
mod entry;
mod full;
mod network;
mod quicksort;
mod rank;
mod select;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rexla_host::interrupt::{checkpoint, zip_paced};
use rexla_host::{Level, Result, ScratchSize, TASK_ELEMENTS, Workers, rows_per_task};
use rexla_ir::{DType, TensorType};

use crate::last_extent;
use entry::{BLOCK, Entry, Key};
use select::select_part;

/// Shorter rows are faster to rank than to select from, however few keys are wanted. Guessed.
const MIN_SELECTED_LENGTH: usize = 48;

/// Selection is used when a row is at least this many times as long as the count. Guessed.
const MIN_SELECTION_RATIO: usize = 16;

/// A key costs about as much as this many elements of a simple loop. Guessed.
const COST: usize = 4;

/// The most entries that are sorted with no checkpoint. Guessed: some tens of milliseconds.
const MAX_UNINTERRUPTED_SORT: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Sort {
    rows: usize,
    length: usize,
    count: usize,
    key: DType,
    position: DType,
    level: Level,
}

impl Sort {
    pub fn new(keys: &TensorType, positions: &TensorType, level: Level) -> Self {
        let (length, count) = (last_extent(keys), last_extent(positions));
        Self {
            rows: keys.elements() as usize / length,
            length,
            count,
            key: keys.dtype,
            position: positions.dtype,
            level,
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
        match [self.key, self.position] {
            [DType::U32, DType::S32] => {
                self.rows::<u32, u64, _>(input, output, lent, narrow, workers)
            }
            [DType::U32, _] => self.rows::<u32, u128, _>(input, output, lent, wide, workers),
            [_, DType::S32] => self.rows::<u64, u128, _>(input, output, lent, narrow, workers),
            _ => self.rows::<u64, u128, _>(input, output, lent, wide, workers),
        }
    }

    pub fn scratch_size(self, threads: usize) -> ScratchSize {
        let [across, within] = self.split_threads(threads);
        let bytes = match self.selection(within) {
            Some((parts, capacity)) => {
                parts * capacity * 2 * self.key.bytes().max(self.position.bytes())
            }
            None => 2 * self.length * size_of::<f64>(),
        };
        let tasks = self.rows.div_ceil(self.rows_per_task());
        ScratchSize { threads: across.min(tasks), bytes }
    }

    fn rows_per_task(self) -> usize {
        rows_per_task(COST * self.length)
    }

    /// Threads share the rows or, if those are few and long, each row in turn. Gives the threads
    /// across the rows, and those within one.
    fn split_threads(self, threads: usize) -> [usize; 2] {
        let within = threads.min(self.length / TASK_ELEMENTS);
        if self.rows < within { [1, within] } else { [threads, 1] }
    }

    /// If selection is used: the parts of a row, and the candidates that each can hold.
    fn selection(self, threads: usize) -> Option<(usize, usize)> {
        let capacity = 2 * self.count + BLOCK;
        let parts = threads.min(self.length / capacity).max(1);
        (self.count <= self.length / MIN_SELECTION_RATIO).then_some((parts, capacity))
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
            self.split_threads(workers.threads).map(|threads| Workers { threads, ..workers });
        let share = self.scratch_size(workers.threads).divide(lent);
        let rows = self.rows_per_task();
        let tasks = keys.chunks(rows * length).zip(output.chunks_mut(rows * count));
        across.each_with(tasks, share, |scratch, (keys, output)| {
            let selects = length >= MIN_SELECTED_LENGTH && self.selection(1).is_some();
            if !selects && rank::suits::<K>(keys.len() / length, length) {
                rank::sort_rows(self.level, keys, [length, count], output, &position);
                return Ok(());
            }
            for (keys, output) in keys.chunks(length).zip(output.chunks_mut(count)) {
                let Some((parts, capacity)) = self.selection(within.threads) else {
                    let scratch = scratch.resize(2 * length)?;
                    let entries: &mut [E] = cast_slice_mut(scratch);
                    if !dominant::sort_row(self.level, keys, entries, output, &position) {
                        full::sort_row(self.level, keys, scratch, output, &position, within);
                    }
                    continue;
                };
                let smallest: &[E] =
                    self.select(keys, scratch.resize(parts * capacity)?, capacity, within);
                zip_paced(output, smallest, |to, from| *to = position(from.position()));
            }
            Ok(())
        })
    }

    /// The row's `count` smallest entries, in order.
    fn select<'a, K: Key, E: Entry>(
        self,
        keys: &[K],
        candidates: &'a mut [E],
        capacity: usize,
        workers: Workers,
    ) -> &'a [E] {
        let Self { length, count, .. } = self;
        let parts = candidates.len() / capacity;
        workers.each(candidates.chunks_mut(capacity).enumerate(), |(part, candidates)| {
            let start = part * (length / parts);
            let end = if part + 1 == parts { length } else { start + length / parts };
            select_part(self.level, &keys[start..end], start, count, candidates);
        });
        for part in 1..parts {
            candidates.copy_within(part * capacity..part * capacity + count, part * count);
        }
        if parts > 1 {
            candidates[..parts * count].select_nth_unstable(count - 1);
        }
        sort_entries(&mut candidates[..count]);
        &candidates[..count]
    }
}

/// Halves a long list at its median, so that there is a place for checkpoints.
fn sort_entries<E: Entry>(entries: &mut [E]) {
    if entries.len() <= MAX_UNINTERRUPTED_SORT {
        return entries.sort_unstable();
    }
    let (low, _, high) = entries.select_nth_unstable(entries.len() / 2);
    for half in [low, high] {
        checkpoint();
        sort_entries(half);
    }
}
