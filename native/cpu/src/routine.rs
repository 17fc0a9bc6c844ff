//! Runs a routine directly on the device's buffers, with the device's threads and SIMD level.

use std::slice;
use std::sync::Arc;

use rexla_ir::routine::Call;
use rexla_routines::{Drain, Level, Prepared, Workers};
use rexla_runtime::{Address, Error, Program, Result, host};
use smallvec::SmallVec;

use crate::address::pointer;
use crate::pool::{Pool, WORK_PER_THREAD};

/// Threads that share a matrix pass cache lines between their cores, so each needs more work than
/// in a kernel. Guessed.
const GRAIN: usize = 4 * WORK_PER_THREAD as usize;

struct CpuRoutine {
    prepared: Prepared,
    threads: usize,
    pool: Arc<Pool>,
    is_stressed: bool,
}

pub(crate) fn load(
    call: &Call,
    level: Level,
    pool: &Arc<Pool>,
    is_stressed: bool,
) -> Result<Box<dyn Program>> {
    let prepared = Prepared::new(call, level).map_err(failure)?;
    let work_per_thread = if is_stressed { 1 } else { WORK_PER_THREAD };
    let threads = (call.work() / work_per_thread).clamp(1, pool.threads() as u64) as usize;
    Ok(Box::new(CpuRoutine { prepared, threads, pool: pool.clone(), is_stressed }))
}

fn failure(error: rexla_routines::Error) -> Error {
    match error {
        rexla_routines::Error::OutOfMemory { bytes } => host::shortage(bytes as u64),
        rexla_routines::Error::Invalid(message) => Error::Device(message),
    }
}

impl Program for CpuRoutine {
    fn scratch_bytes(&self) -> u64 {
        self.prepared.scratch_bytes(self.threads) as u64
    }

    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        // The heap may promise more than the machine has, and the process would be killed for it.
        host::admit(self.prepared.heap_bytes(self.threads) as u64)?;
        let (buffers, scratch) = match (buffers, self.scratch_bytes() as usize) {
            ([rest @ .., at], bytes @ 1..) => {
                // SAFETY: the last address is that of the scratch memory, which is this launch's own.
                (rest, unsafe { slice::from_raw_parts_mut(pointer(*at), bytes) })
            }
            _ => (buffers, &mut [][..]),
        };
        let [inputs, results] = self.prepared.split(buffers).map_err(failure)?;
        let inputs: SmallVec<[&[u8]; 2]> = inputs
            // SAFETY: the caller vouches for the size, and nothing is writing an input.
            .map(|(&at, bytes)| unsafe { slice::from_raw_parts(pointer(at), bytes) })
            .collect();
        let mut results: SmallVec<[&mut [u8]; 3]> = results
            // SAFETY: the caller vouches for the size, and nothing else is using a result. Regions
            // start zeroed or poisoned, so even bytes that were never written have a value.
            .map(|(&at, bytes)| unsafe { slice::from_raw_parts_mut(pointer(at), bytes) })
            .collect();
        let run = |count, drain: &Drain| {
            self.pool.run(count, count, &|tasks| drain(&|| tasks.goes_on()));
        };
        let grain = if self.is_stressed { 1 } else { GRAIN };
        let workers = Workers { threads: self.threads, run: &run, grain };
        self.prepared.run_in(&inputs, &mut results, scratch, workers).map_err(failure)
    }
}
