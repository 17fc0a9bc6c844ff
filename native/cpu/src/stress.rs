//! Stress mode, in which small kernels show the faults of large ones on busy threads.
//!
//! A result must not depend on what memory held before, on the size of a tile, or on which tasks a
//! worker has run so far. Here new memory is poisoned, tiles are tiny, and tasks are dealt in a
//! random order to workers that start afresh. All choices follow from the kernel, so a failure
//! repeats.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use fastrand::Rng;
use rexla_ir::Kernel;
use rexla_runtime::{ALIGNMENT, Address, Program, Result};
use rexla_schedule::Relayout;

use crate::arena::Arena;
use crate::pool::Tasks;
use crate::program::Stages;
use crate::skeleton::{Config, Schedule, relayout, split_k};
use crate::{Level, phases};

/// Bytes that make NaN and -1, and bytes that make huge numbers and wild indices. Some reductions
/// would hide either kind alone.
pub(crate) const POISONS: [u8; 2] = [0xff, 0x7f];

/// What tile sizes are divided by. Guessed.
const SHRINKS: [usize; 3] = [4, 16, 32];

/// Poisoned memory. It comes from the heap and has exactly its size, so that a memory checker sees
/// its edges. `None` if memory runs out.
pub(crate) fn allocate(bytes: usize, poison: u8) -> Option<NonNull<u8>> {
    // SAFETY: the size is not 0.
    let start = NonNull::new(unsafe { alloc::alloc(layout(bytes)?) })?;
    // SAFETY: the memory has this size, and is not shared yet.
    unsafe { start.write_bytes(poison, bytes) };
    Some(start)
}

/// # Safety
/// The memory came from [`allocate`] with this size, and is not used again.
pub(crate) unsafe fn free(start: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { alloc::dealloc(start, layout(bytes).expect("it was allocated")) }
}

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1), ALIGNMENT as usize).ok()
}

/// `0..tasks` in an order that depends on `rng` alone.
fn shuffled(tasks: usize, rng: &mut Rng) -> Vec<usize> {
    let mut order: Vec<usize> = (0..tasks).collect();
    rng.shuffle(&mut order);
    order
}

/// Every kernel that has phases is split, whether or not it pays.
pub(crate) fn load(kernel: &Kernel, level: Level, threads: usize) -> Result<Box<dyn Program>> {
    phases::load(kernel, 0, |it| load_whole(it, level, threads))
}

/// Half of the kernels that have a relayout take one, whether or not it pays.
fn load_whole(kernel: &Kernel, level: Level, threads: usize) -> Result<Box<dyn Program>> {
    let load = |kernel: &Kernel, schedule: fn(&Kernel, Config) -> Result<Schedule>| {
        let mut rng = Rng::with_seed(kernel.work());
        let config = Config { level, threads, shrink: SHRINKS[rng.usize(..SHRINKS.len())] };
        let schedule = schedule(kernel, config)?;
        Ok(StressedProgram { schedule, buffers: kernel.buffers.len(), seed: rng.u64(..) })
    };
    if let Some(stages) = split_k::best(kernel) {
        return Ok(Box::new(Stages::new(kernel, &stages, |it| load(it, Schedule::new))?));
    }
    let mut rng = Rng::with_seed(kernel.work() ^ kernel.bytes_read());
    let view = Relayout::of(kernel).filter(|_| rng.bool());
    let stages =
        view.and_then(|view| Some(view.with_lanes(&rng.choice(relayout::choices(kernel, &view))?)));
    Ok(match stages {
        Some(stages) => {
            Box::new(Stages::new(kernel, &stages, |it| load(it, Schedule::without_gemm))?)
        }
        None => Box::new(load(kernel, Schedule::new)?),
    })
}

struct StressedProgram {
    schedule: Schedule,
    buffers: usize,
    seed: u64,
}

impl Program for StressedProgram {
    /// The workers take turns on the calling thread. A task that writes over another's result still
    /// shows, whenever it comes second.
    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        crate::address::check_buffers(self.buffers, buffers)?;
        let mut rng = Rng::with_seed(self.seed);
        let order = shuffled(self.schedule.tasks(), &mut rng);
        let mut rest = &order[..];
        while !rest.is_empty() {
            // A lone task shows what it needs from an earlier one, and a run what it wrongly keeps.
            let max = [1, 4, 32][rng.usize(..3)].min(rest.len());
            let (share, later) = rest.split_at(rng.usize(max.div_ceil(2)..=max));
            let mut scratch = Arena::poisoned(POISONS[rng.usize(..POISONS.len())]);
            // SAFETY: the caller vouches for the buffers, each task is in one share, and the device
            // has checked the level.
            unsafe { self.schedule.run_in(buffers, Tasks::listed(share), &mut scratch)? };
            rest = later;
        }
        Ok(())
    }
}
