//! Runs the warps of one block in turn, and releases its barriers.
//!
//! `bar.sync` without a thread count must be reached by every thread of the block, at the same
//! instruction. That is CUDA C's rule for `__syncthreads`, and stricter than a card, which lets
//! threads exit early. The unaligned `barrier.sync` allows both.

use std::sync::atomic::{AtomicBool, Ordering};

use super::fault::{Fault, Step};
use super::grid::{Launch, coordinates};
use super::groups::Groups;
use super::order::Clock;
use super::program::{Action, Barrier, Preset, WholeWarp};
use super::scene::Scene;
use super::shared::Shared;
use super::traffic::Observer;
use super::warp::{Path, Wait, Warp};
use super::{ALL_LANES, LANES, lanes};
use crate::heap::Heap;
use crate::status::Status;

/// How often threads may retry their mbarriers, with nothing else left to run and no phase ending,
/// before that counts as a deadlock.
const IDLE_RETRIES: u32 = 4096;

/// How long a deadlocked block that reads the timer gets to end by itself: over a minute.
const DEADLOCK_TICKS: u64 = 16;

/// The state of a block. A worker reuses one for all the blocks that it runs.
pub struct Block<'a> {
    launch: &'a Launch,
    warps: Vec<Warp>,
    pub scene: Scene<'a>,
    /// For each barrier, the warps that have arrived, whether or not they wait there.
    arrived: [u32; 16],
    /// For each barrier, what those warps had done and seen.
    released: [Clock; 16],
}

impl<'a> Block<'a> {
    pub fn new(launch: &'a Launch, heap: &'a Heap, observed: bool) -> Block<'a> {
        let (program, threads) = (&launch.program, launch.threads());
        let mut warps: Vec<_> =
            (0..threads.div_ceil(LANES)).map(|index| Warp::new(index, threads, program)).collect();
        for warp in &mut warps {
            for &(slot, preset) in &program.presets {
                let values =
                    std::array::from_fn(|lane| preset_value(preset, launch, warp.index, lane));
                warp.registers.write(slot, ALL_LANES, &values);
            }
        }
        let (dynamic, smallest) =
            (launch.dynamic_shared as usize, program.smallest_shared_access());
        let scene = Scene {
            launch,
            heap,
            shared: Shared::new(&program.layout, dynamic, smallest, warps.len()),
            mbarriers: Default::default(),
            observer: observed.then(|| Box::new(Observer::new(program.ops.len()))),
            spare_registers: 0,
            signalled: false,
            ticks: 0,
            recent: None,
        };
        Block { launch, warps, scene, arrived: [0; 16], released: Default::default() }
    }

    /// Runs the block at `position` to its end, or until `abandoned` is set.
    pub fn run(&mut self, position: [u32; 3], abandoned: &AtomicBool) -> Step {
        let mut deadlock = Ok(());
        // What goes wrong after a timeout, such as its trap, says less than the deadlock does.
        self.run_past(&mut deadlock, position, abandoned).or_else(|fault| deadlock.and(Err(fault)))
    }

    /// Keeps in `deadlock` the first one, if the kernel may time out of it.
    fn run_past(
        &mut self,
        deadlock: &mut Step,
        position: [u32; 3],
        abandoned: &AtomicBool,
    ) -> Step {
        self.scene.shared.reset();
        (self.scene.mbarriers, self.scene.spare_registers, self.arrived) = Default::default();
        for warp in &mut self.warps {
            warp.restart(&self.launch.program);
            for &(slot, preset) in &self.launch.program.presets {
                warp.registers.define(slot, ALL_LANES, ALL_LANES);
                if let Preset::Block(axis) = preset {
                    warp.registers.set_words(slot.row, ALL_LANES, &[position[axis]; LANES]);
                }
            }
        }
        let (mut retries, last_tick) = (0, self.scene.ticks + DEADLOCK_TICKS);
        while self.warps.iter().any(|warp| warp.live != 0) {
            if abandoned.load(Ordering::Relaxed) {
                return Ok(());
            }
            let idle = !self.warps.iter().any(Warp::can_run);
            if std::mem::take(&mut self.scene.signalled) {
                retries = 0;
                self.retry();
            } else if idle {
                retries += 1;
                if retries > IDLE_RETRIES && self.scene.ticks < last_tick && self.reads_timer() {
                    *deadlock = std::mem::replace(deadlock, Ok(())).and_then(|()| self.stuck());
                    (retries, self.scene.ticks) = (IDLE_RETRIES - 1, self.scene.ticks + 1);
                }
                if retries > IDLE_RETRIES || !self.retry() {
                    return self.stuck();
                }
            }
            for index in 0..self.warps.len() {
                if self.warps[index].can_run() {
                    self.warps[index].take_turn(&mut self.scene)?;
                    self.arrive(index)?;
                    self.meet(index)?;
                }
            }
            self.release_whole_block()?;
        }
        match self.warps.iter().find(|warp| warp.stores.iter().any(Groups::is_busy)) {
            Some(warp) => {
                let end =
                    Path { pc: self.launch.program.ops.len() - 1, mask: 1, wait: Wait::Nothing };
                self.fail(
                    warp,
                    &end,
                    "the block ends before a bulk store has been waited for".into(),
                )
            }
            None => Ok(()),
        }
    }

    fn reads_timer(&self) -> bool {
        self.launch.program.ops.iter().any(|op| matches!(op.action, Action::Ticks(_)))
    }

    /// Wakes the paths that wait for an mbarrier or for registers, and says if there were any.
    fn retry(&mut self) -> bool {
        let polls = |path: &Path| matches!(path.wait, Wait::Phase(_) | Wait::Registers);
        let any = self.warps.iter().any(|warp| warp.paths.iter().any(polls));
        self.warps.iter_mut().for_each(|warp| warp.wake(0, polls));
        any
    }

    /// Reports the wait that is most likely to be the cause of the others.
    fn stuck(&self) -> Step {
        let paths = self.warps.iter().flat_map(|warp| warp.paths.iter().map(move |it| (warp, it)));
        let rank = |wait| match wait {
            Wait::Registers => 0,
            Wait::Phase(_) => 1,
            Wait::Lanes => 2,
            Wait::Warpgroup => 3,
            Wait::Barrier { .. } | Wait::Nothing => 4,
        };
        let (warp, path) = paths.min_by_key(|(_, path)| rank(path.wait)).expect("a warp is live");
        let why = match path.wait {
            Wait::Registers => {
                return self.fail(warp, path, "deadlock (setmaxnreg.inc gets no registers)".into());
            }
            Wait::Phase(address) => {
                let state = self.scene.mbarriers.describe(address).unwrap_or_default();
                let wait = Path { pc: path.pc - 1, ..*path };
                return self.fail(warp, &wait, format!("deadlock ({state})"));
            }
            Wait::Lanes => "lanes in the member mask never reach this instruction",
            Wait::Warpgroup => "the rest of the warpgroup never reaches this wgmma",
            Wait::Barrier { .. } | Wait::Nothing => "threads that it waits for never arrive",
        };
        self.divergent(warp, path, why)
    }

    /// Runs a `wgmma`, if this warp was the last of its warpgroup to reach it.
    fn meet(&mut self, index: usize) -> Step {
        let (first, ops) = (index / 4 * 4, &self.launch.program.ops);
        let at = |warp: &Warp| Some(warp.paths.first().filter(|it| it.wait == Wait::Warpgroup)?.pc);
        let (Some(pc), Some(warps)) =
            (at(&self.warps[index]), self.warps.get_mut(first..first + 4))
        else {
            return Ok(());
        };
        if let Action::WholeWarp(op) = &ops[pc].action
            && let WholeWarp::Wgmma(wgmma) = &**op
            && warps.iter().all(|warp| at(warp) == Some(pc))
        {
            wgmma.run(warps, &mut self.scene.shared).map_err(|mut fault| {
                (fault.line, fault.thread) = (ops[pc].line, first * LANES);
                fault
            })?;
            warps.iter_mut().for_each(|warp| warp.wake(1, |path| path.wait == Wait::Warpgroup));
        }
        Ok(())
    }

    /// The ops of all the blocks so far, and one for each nanosecond of their deadlocks.
    pub fn executed(&self) -> u64 {
        self.warps.iter().map(|warp| warp.executed).sum::<u64>() + (self.scene.ticks << 32)
    }

    fn divergent(&self, warp: &Warp, path: &Path, why: &str) -> Step {
        self.fail(warp, path, format!("divergent barrier ({why})"))
    }

    fn fail(&self, warp: &Warp, path: &Path, what: String) -> Step {
        Err(Box::new(Fault {
            status: Status::LAUNCH_FAILED,
            what,
            thread: warp.index * LANES + path.mask.trailing_zeros() as usize,
            line: self.launch.program.ops[path.pc].line,
        }))
    }

    fn barrier(&self, path: &Path) -> &'a Barrier {
        match &self.launch.program.ops[path.pc].action {
            Action::Barrier(barrier) => barrier,
            _ => unreachable!("the path waits at a barrier"),
        }
    }

    /// Counts a warp in, if all of its live lanes are at one barrier.
    fn arrive(&mut self, index: usize) -> Step {
        let warp = &self.warps[index];
        let Some(&first @ Path { wait: Wait::Barrier { id, count }, .. }) = warp.paths.first()
        else {
            return Ok(());
        };
        if warp.paths.iter().any(|path| path.wait != first.wait) {
            return Ok(());
        }
        let barrier = self.barrier(&first);
        if barrier.aligned && first.mask != warp.present {
            return self.divergent(warp, &first, "only part of the warp reaches it");
        }
        if self.arrived[id] >> index & 1 == 1 {
            return self.divergent(warp, &first, "the warp arrives twice before it is released");
        }
        self.arrived[id] |= 1 << index;
        if count.is_some() {
            self.scene.shared.order.release(index, warp.live, &mut self.released[id]);
        }
        if !barrier.waits {
            self.warps[index].wake(1, |path| path.wait == first.wait);
        }
        if count.is_some_and(|count| self.arrived[id].count_ones() * LANES as u32 >= count) {
            for warp in lanes(self.arrived[id]).map(|index| &self.warps[index]) {
                // A warp that only arrived learns nothing.
                if warp.paths.iter().any(|path| path.wait == first.wait) {
                    self.scene.shared.order.acquire(warp.index, &self.released[id]);
                }
            }
            self.release(id, first.wait);
        }
        Ok(())
    }

    /// Releases a barrier that has no thread count, if every live warp has arrived.
    fn release_whole_block(&mut self) -> Step {
        let Some(warp) = self.warps.iter().find(|warp| warp.live != 0) else { return Ok(()) };
        let first = warp.paths[0];
        let Wait::Barrier { id, count: None } = first.wait else { return Ok(()) };
        if self
            .warps
            .iter()
            .any(|other| other.live != 0 && self.arrived[id] >> other.index & 1 == 0)
        {
            return Ok(());
        }
        if self.barrier(&first).aligned {
            for other in &self.warps {
                match other.paths.first() {
                    None => {
                        return self.divergent(
                            warp,
                            &first,
                            "other threads exit without reaching it",
                        );
                    }
                    Some(path) if path.pc != first.pc => {
                        return self.divergent(
                            warp,
                            &first,
                            "other threads wait at a different one",
                        );
                    }
                    Some(_) => {}
                }
            }
        }
        self.scene.shared.synchronise();
        self.release(id, first.wait);
        Ok(())
    }

    fn release(&mut self, id: usize, wait: Wait) {
        let arrived = std::mem::take(&mut self.arrived[id]);
        let mut voters = Vec::new();
        let (mut votes, mut threads) = (0, 0);
        for warp in lanes(arrived).map(|index| &self.warps[index]) {
            for path in warp.paths.iter().filter(|path| path.wait == wait) {
                if let Some(reduction) = &self.barrier(path).reduction {
                    votes += (warp.registers.predicate(reduction.vote) & path.mask).count_ones();
                    threads += path.mask.count_ones();
                    voters.push((warp.index, path.mask, reduction));
                }
            }
        }
        for (index, mask, reduction) in voters {
            self.warps[index].registers.assign(
                reduction.target,
                mask,
                &[(reduction.result)(votes, threads).into(); LANES],
            );
        }
        for index in lanes(arrived) {
            self.warps[index].wake(1, |path| path.wait == wait);
        }
    }
}

fn preset_value(preset: Preset, launch: &Launch, warp: usize, lane: usize) -> u64 {
    match preset {
        Preset::Constant(bits) => bits,
        Preset::Thread(axis) => {
            coordinates((warp * LANES + lane) as u64, launch.block)[axis].into()
        }
        Preset::BlockSize(axis) => launch.block[axis].into(),
        // `Block::run` sets it for each block.
        Preset::Block(_) => 0,
        Preset::GridSize(axis) => launch.grid[axis].into(),
        Preset::Lane => lane as u64,
        Preset::Warp => warp as u64,
        Preset::LaneMask([below, at, above]) => {
            let own = 1u64 << lane;
            (u64::from(below) * (own - 1))
                | (u64::from(at) * own)
                | (u64::from(above) * !(2 * own - 1))
        }
        Preset::DynamicShared => launch.dynamic_shared.into(),
    }
}
