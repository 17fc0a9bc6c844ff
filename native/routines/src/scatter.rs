//! Scatter, which puts or adds rows in place. Each thread owns a range of the target's rows, so it
//! needs no atomics, and each row takes its updates in the order of the list. Only for sums of
//! integers, whose order makes no difference, may threads share the list instead.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rexla_host::interrupt::{CHECKPOINT_ELEMENTS, paced};
use rexla_host::{TASK_ELEMENTS, Workers};
use rexla_ir::{DType, TensorType};

use crate::{last_extent, unsupported};

/// Every thread reads every position, which pays only for rows this wide. Guessed.
const MIN_PARALLEL_ROW_BYTES: usize = 128;

/// The largest target that each thread adds to a copy of. Guessed: it stays in cache.
const MAX_PRIVATE_BYTES: usize = 128 << 10;

struct Scatter<'a> {
    width: usize,
    positions: &'a [i64],
    updates: &'a [u8],
    target: &'a mut [u8],
    workers: Workers<'a>,
}

pub(crate) fn run(
    add: bool,
    ty: &TensorType,
    positions: &[u8],
    updates: &[u8],
    target: &mut [u8],
    workers: Workers,
) {
    let (width, positions) = (last_extent(ty), cast_slice(positions));
    let scatter = Scatter { width, positions, updates, target, workers };
    if !add {
        return match ty.dtype.bytes() {
            1 => scatter.put::<1>(),
            2 => scatter.put::<2>(),
            4 => scatter.put::<4>(),
            8 => scatter.put::<8>(),
            _ => scatter.put::<16>(),
        };
    }
    match ty.dtype {
        DType::S32 | DType::U32 => scatter.count(u32::wrapping_add),
        DType::S64 | DType::U64 => scatter.count(u64::wrapping_add),
        DType::F32 => scatter.join(|a: f32, b| a + b),
        DType::F64 => scatter.join(|a: f64, b| a + b),
        other => unsupported(other),
    }
}

impl Scatter<'_> {
    fn put<const BYTES: usize>(self)
    where
        [u8; BYTES]: Pod,
    {
        self.join(|_, update: [u8; BYTES]| update)
    }

    /// Adds integers. With many updates to a small target, as in a histogram, each thread adds a part
    /// of them to a private one.
    fn count<T: Pod + Send + Sync>(self, add: impl Fn(T, T) -> T + Sync + Copy) {
        let Self { width, positions, updates, workers, .. } = self;
        let length = self.target.len() / size_of::<T>();
        let parts = workers.threads.min(positions.len() * width / TASK_ELEMENTS.max(4 * length));
        if parts < 2 || self.target.len() > MAX_PRIVATE_BYTES {
            return self.join(add);
        }
        let share = positions.len().div_ceil(parts);
        let mut totals = vec![vec![T::zeroed(); length]; parts];
        let lists = positions.chunks(share).zip(updates.chunks(share * width * size_of::<T>()));
        let alone = Workers { threads: 1, ..workers };
        workers.each(lists.zip(&mut totals), |((positions, updates), total)| {
            let target = cast_slice_mut(total);
            Scatter { width, positions, updates, target, workers: alone }.join(add);
        });
        let target: &mut [T] = cast_slice_mut(self.target);
        for total in totals {
            target.iter_mut().zip(total).for_each(|(old, part)| *old = add(*old, part));
        }
    }

    fn join<T: Pod + Send + Sync>(self, join: impl Fn(T, T) -> T + Sync) {
        let Self { width, positions, workers, .. } = self;
        let (updates, target): (&[T], &mut [T]) =
            (cast_slice(self.updates), cast_slice_mut(self.target));
        // As in a histogram. A loop over each row would take several times as long as its one step.
        if width == 1 {
            let pieces =
                positions.chunks(CHECKPOINT_ELEMENTS).zip(updates.chunks(CHECKPOINT_ELEMENTS));
            for (positions, updates) in paced(pieces, CHECKPOINT_ELEMENTS) {
                for (&position, &update) in positions.iter().zip(updates) {
                    if let Some(old) =
                        usize::try_from(position).ok().and_then(|at| target.get_mut(at))
                    {
                        *old = join(*old, update);
                    }
                }
            }
            return;
        }
        let parts =
            if width * size_of::<T>() >= MIN_PARALLEL_ROW_BYTES { workers.threads } else { 1 };
        let share = (target.len() / width).div_ceil(parts);
        workers.each(target.chunks_mut(share * width).enumerate(), |(part, target)| {
            let (first, rows) = ((part * share) as u64, (target.len() / width) as u64);
            let count = (CHECKPOINT_ELEMENTS / width).max(1);
            let pieces = positions.chunks(count).zip(updates.chunks(count * width));
            for (positions, updates) in paced(pieces, CHECKPOINT_ELEMENTS) {
                for (&position, update) in positions.iter().zip(updates.chunks_exact(width)) {
                    // A position before this part, or a negative one, wraps to far beyond it.
                    let row = (position as u64).wrapping_sub(first);
                    if row < rows {
                        let row = &mut target[row as usize * width..][..width];
                        row.iter_mut().zip(update).for_each(|(old, &new)| *old = join(*old, new));
                    }
                }
            }
        })
    }
}
