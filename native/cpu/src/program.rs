//! A loaded kernel: a schedule whose tasks the pool shares out, or several of those in turn.

use std::sync::Arc;

use parking_lot::Mutex;
use rexla_ir::Kernel;
use rexla_runtime::{ALIGNMENT, Address, Program, Result};
use smallvec::SmallVec;

use crate::address::check_buffers;
use crate::pool::{Pool, Tasks, WORK_PER_THREAD};
use crate::skeleton::{Config, Schedule, relayout, split_k};
use crate::{Level, phases};

/// The most [`Kernel::work`] that a thread claims at once. Guessed: some milliseconds of a GEMM.
const MAX_CLAIMED_WORK: u64 = 1 << 28;

pub(crate) fn load(kernel: &Kernel, level: Level, pool: &Arc<Pool>) -> Result<Box<dyn Program>> {
    phases::load(kernel, phases::MIN_PHASE_MULTIPLICATIONS, |it| load_whole(it, level, pool))
}

fn load_whole(kernel: &Kernel, level: Level, pool: &Arc<Pool>) -> Result<Box<dyn Program>> {
    let launch = |kernel: &Kernel, schedule: fn(&Kernel, Config) -> Result<Schedule>| {
        let threads = (kernel.work().max(kernel.bytes_read()) / WORK_PER_THREAD)
            .clamp(1, pool.threads() as u64) as usize;
        Ok(Launch {
            schedule: schedule(kernel, Config { level, threads, shrink: 1 })?,
            buffers: kernel.buffers.len(),
            threads,
            min_claims: kernel.work().div_ceil(MAX_CLAIMED_WORK).max(1) as usize,
            pool: pool.clone(),
        })
    };
    if let Some(stages) = split_k::best(kernel) {
        return Ok(Box::new(Stages::new(kernel, &stages, |it| launch(it, Schedule::new))?));
    }
    let whole = launch(kernel, Schedule::new)?;
    Ok(match relayout::best(kernel, &whole.schedule, level) {
        Some(stages) => {
            Box::new(Stages::new(kernel, &stages, |it| launch(it, Schedule::without_gemm))?)
        }
        None => Box::new(whole),
    })
}

struct Launch {
    schedule: Schedule,
    buffers: usize,
    threads: usize,
    min_claims: usize,
    pool: Arc<Pool>,
}

impl Program for Launch {
    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        check_buffers(self.buffers, buffers)?;
        if self.threads == 1 {
            // SAFETY: the caller vouches for the buffers, and `CpuDevice::new` has checked the level.
            return unsafe { self.schedule.run(buffers, Tasks::all(self.schedule.tasks())) };
        }
        let (outcome, count) = (Mutex::new(Ok(())), self.schedule.tasks());
        self.pool.run_in_claims(self.threads, count, count.div_ceil(self.min_claims), &|tasks| {
            // SAFETY: the caller vouches for the buffers, the pool hands out each task once, and
            // `CpuDevice::new` has checked the level.
            if let Err(error) = unsafe { self.schedule.run(buffers, tasks) } {
                *outcome.lock() = Err(error);
            }
        });
        outcome.into_inner()
    }
}

/// The kernels that a rewrite gave, whose further buffers lie in the launch's scratch memory.
pub(crate) struct Stages<P> {
    /// Each with the number of its buffers.
    programs: Vec<(P, usize)>,
    own_buffers: usize,
    offsets: Vec<u64>,
    bytes: u64,
}

impl<P> Stages<P> {
    /// The last of `stages` has all of the buffers.
    pub fn new(
        kernel: &Kernel,
        stages: &[Kernel],
        load: impl Fn(&Kernel) -> Result<P>,
    ) -> Result<Self> {
        let (own_buffers, mut offsets, mut bytes) = (kernel.buffers.len(), Vec::new(), 0);
        for buffer in &stages[stages.len() - 1].buffers[own_buffers..] {
            offsets.push(bytes);
            bytes +=
                (buffer.elements as u64 * buffer.dtype.bytes() as u64).next_multiple_of(ALIGNMENT);
        }
        let programs = stages.iter().map(|stage| {
            stage.verify()?;
            Ok((load(stage)?, stage.buffers.len()))
        });
        Ok(Self { programs: programs.collect::<Result<_>>()?, own_buffers, offsets, bytes })
    }
}

impl<P: Program> Program for Stages<P> {
    fn scratch_bytes(&self) -> u64 {
        self.bytes
    }

    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        check_buffers(self.own_buffers + usize::from(self.bytes > 0), buffers)?;
        let mut all = SmallVec::<[Address; 16]>::from_slice(&buffers[..self.own_buffers]);
        all.extend(self.offsets.iter().map(|offset| buffers[self.own_buffers] + offset));
        // SAFETY: the caller vouches for the kernel's buffers and the scratch memory, in which each
        // stage reads only what an earlier one wrote.
        self.programs
            .iter()
            .try_for_each(|(program, count)| unsafe { program.launch(&all[..*count]) })
    }
}
