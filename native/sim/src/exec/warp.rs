//! The interpreter loop of one warp, with divergence and reconvergence.
//!
//! Lanes that have diverged form paths. The path furthest behind runs first, and paths merge when
//! they meet. That alone would not gather a warp whose join point comes before one of its arms, so
//! collectives and barriers also park a path until the others arrive. Every live lane is in
//! exactly one path.

use std::sync::atomic::{Ordering, fence};

use super::access::Memory;
use super::copies::Copies;
use super::fault::{Step, fault, require_defined};
use super::groups::{Flight, Groups};
use super::local::Local;
use super::program::{Action, Barrier, Exchange, Program};
use super::registers::Registers;
use super::scene::Scene;
use super::transfer::Direction;
use super::{ALL_LANES, LANES};
use crate::status::Status;

/// Backward branches in one turn. Turns end so that a warp which spins lets the others run.
const TURN: u32 = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Nothing,
    /// For more lanes of this warp to reach the same collective.
    Lanes,
    /// For the other warps of the warpgroup to reach the same `wgmma`.
    Warpgroup,
    /// After a failed wait for the mbarrier at this address, until trying again may help.
    Phase(u64),
    /// For other warps to give registers back.
    Registers,
    Barrier {
        id: usize,
        count: Option<u32>,
    },
}

#[derive(Clone, Copy)]
pub struct Path {
    pub pc: usize,
    pub mask: u32,
    pub wait: Wait,
}

pub struct Warp {
    pub index: usize,
    pub registers: Registers,
    pub paths: Vec<Path>,
    /// The lanes that the block has threads for.
    pub present: u32,
    /// The lanes that have not exited.
    pub live: u32,
    pub executed: u64,
    pub copies: Copies,
    /// The bulk stores of each lane.
    pub stores: [Groups; LANES],
    pub flight: Flight,
    /// The registers that each thread holds, if the kernel's directives settle that.
    pub register_budget: Option<u32>,
    local: Local,
    turn_left: u32,
    clock: u64,
}

impl Warp {
    pub fn new(index: usize, threads: usize, program: &Program) -> Warp {
        Warp {
            index,
            registers: Registers::new(program.rows),
            paths: Vec::new(),
            present: ALL_LANES >> ((index + 1) * LANES).saturating_sub(threads),
            live: 0,
            executed: 0,
            copies: Copies::default(),
            stores: Default::default(),
            flight: Flight::default(),
            register_budget: None,
            local: Local::new(program.layout.local_bytes as usize),
            turn_left: 0,
            clock: 0,
        }
    }

    pub fn restart(&mut self, program: &Program) {
        (self.copies, self.stores, self.flight) = Default::default();
        self.register_budget = program.registers();
        self.registers.forget();
        self.local.reset();
        self.live = self.present;
        self.paths.clear();
        self.add(0, self.live, Wait::Nothing);
    }

    pub fn can_run(&self) -> bool {
        self.paths.iter().any(|path| path.wait == Wait::Nothing)
    }

    fn add(&mut self, pc: usize, mask: u32, wait: Wait) {
        match self.paths.iter_mut().find(|path| (path.pc, path.wait) == (pc, wait)) {
            Some(path) => path.mask |= mask,
            None if mask != 0 => self.paths.push(Path { pc, mask, wait }),
            None => {}
        }
    }

    /// The runnable path that is furthest behind.
    fn hindmost(&self) -> Option<usize> {
        (0..self.paths.len())
            .filter(|&index| self.paths[index].wait == Wait::Nothing)
            .min_by_key(|&index| self.paths[index].pc)
    }

    /// Lets the paths that `waits` picks run again, `advance` ops further on.
    pub fn wake(&mut self, advance: usize, waits: impl Fn(&Path) -> bool) {
        while let Some(index) = self.paths.iter().position(&waits) {
            let path = self.paths.swap_remove(index);
            self.add(path.pc + advance, path.mask, Wait::Nothing);
        }
    }

    /// Runs until every path waits or has exited, or the turn is over.
    pub fn take_turn(&mut self, scene: &mut Scene) -> Step {
        self.turn_left = TURN;
        while self.turn_left > 0
            && let Some(index) = self.hindmost()
        {
            let Path { mut pc, mask, .. } = self.paths.swap_remove(index);
            if let Err(mut fault) = self.follow(&mut pc, mask, scene) {
                fault.line = scene.launch.program.ops[pc].line;
                fault.thread += self.index * LANES;
                return Err(fault);
            }
        }
        Ok(())
    }

    /// Runs one path until it splits, waits, exits or catches up with another.
    fn follow(&mut self, pc: &mut usize, active: u32, scene: &mut Scene) -> Step {
        let ops = &scene.launch.program.ops;
        let next_path = self.hindmost().map_or(usize::MAX, |index| self.paths[index].pc);
        while *pc < next_path {
            let op = &ops[*pc];
            self.executed += 1;
            if let Some(observer) = &mut scene.observer {
                observer.execute(*pc);
            }
            let mut mask = active;
            if let Some((guard, negated)) = op.guard {
                require_defined(self.registers.defined(guard), active, "a guard")?;
                mask &= self.registers.predicate(guard) ^ if negated { ALL_LANES } else { 0 };
                if mask == 0 {
                    *pc += 1;
                    continue;
                }
            }
            if !op.watched.is_empty() {
                self.flight.touch(&op.watched)?;
            }
            if let Action::Alu(alu) = &op.action {
                alu.run(&mut self.registers, mask);
                *pc += 1;
                continue;
            }
            let mut memory = Memory { scene, local: &mut self.local, warp: self.index };
            match &op.action {
                Action::Load(access) => {
                    memory.run(access, Direction::Load, &mut self.registers, mask)?
                }
                Action::Store(access) => {
                    memory.run(access, Direction::Store, &mut self.registers, mask)?
                }
                Action::Atomic(access, atomic) => {
                    memory.run(access, Direction::Update(atomic), &mut self.registers, mask)?
                }
                &Action::Branch(target) if mask == active && self.turn_left > 1 => {
                    self.turn_left -= u32::from(target <= *pc);
                    *pc = target;
                    continue;
                }
                Action::WholeWarp(op) if mask == ALL_LANES => match self.run_whole(op, scene)? {
                    Wait::Nothing => {}
                    wait => {
                        self.add(*pc, mask, wait);
                        return Ok(());
                    }
                },
                Action::Asynchronous(op) => {
                    if let (failed @ 1.., address) = self.run_asynchronous(op, mask, scene)? {
                        self.add(*pc + 1, active & !failed, Wait::Nothing);
                        self.add(*pc + 1, failed, Wait::Phase(address));
                        return Ok(());
                    }
                }
                Action::Fence => fence(Ordering::SeqCst),
                Action::Clock(target) => {
                    self.clock += 1000;
                    self.registers.assign(*target, mask, &[self.clock; LANES]);
                }
                Action::Ticks(target) => {
                    self.registers.assign(*target, mask, &[scene.ticks; LANES])
                }
                action => {
                    self.add(*pc + 1, active & !mask, Wait::Nothing);
                    return self.divert(action, *pc, mask, scene);
                }
            }
            *pc += 1;
        }
        self.add(*pc, active, Wait::Nothing);
        Ok(())
    }

    /// Runs an op that decides where the lanes of `mask` go next.
    fn divert(&mut self, action: &Action, pc: usize, mask: u32, scene: &mut Scene) -> Step {
        match action {
            &Action::Branch(target) => {
                self.turn_left -= u32::from(target <= pc);
                self.add(target, mask, Wait::Nothing);
            }
            Action::Exit => {
                self.live &= !mask;
                self.wake(0, |path| path.wait == Wait::Lanes);
            }
            Action::Barrier(barrier) => {
                let wait = self.barrier_operands(barrier, mask)?;
                self.add(pc, mask, wait);
            }
            Action::Collective(collective) => {
                let mask = mask | self.unpark(pc);
                if collective.expected(&self.registers, mask)? & self.live & !mask != 0 {
                    self.add(pc, mask, Wait::Lanes);
                    return Ok(());
                }
                match collective.exchange {
                    Exchange::Sync => scene.shared.order.synchronise_lanes(self.index, mask),
                    _ => collective.run(&mut self.registers, mask),
                }
                self.add(pc + 1, mask, Wait::Nothing);
            }
            Action::WholeWarp(_) => match mask | self.unpark(pc) {
                ALL_LANES => self.add(pc, ALL_LANES, Wait::Nothing),
                mask if self.live == ALL_LANES => self.add(pc, mask, Wait::Lanes),
                mask => {
                    let what = "an aligned instruction in a warp of under 32 live threads".into();
                    return fault(Status::LAUNCH_FAILED, mask.trailing_zeros() as usize, what);
                }
            },
            Action::Trap => {
                return fault(Status::LAUNCH_FAILED, mask.trailing_zeros() as usize, "trap".into());
            }
            _ => unreachable!("`follow` runs the ops that keep a path together"),
        }
        Ok(())
    }

    /// Takes the lanes that wait at `pc` for more of their warp.
    fn unpark(&mut self, pc: usize) -> u32 {
        let index = self.paths.iter().position(|path| (path.pc, path.wait) == (pc, Wait::Lanes));
        index.map_or(0, |index| self.paths.swap_remove(index).mask)
    }

    fn barrier_operands(&self, barrier: &Barrier, mask: u32) -> Step<Wait> {
        let lane = mask.trailing_zeros() as usize;
        let vote = barrier.reduction.as_ref().map(|reduction| reduction.vote);
        for slot in [Some(barrier.id), barrier.count, vote].into_iter().flatten() {
            require_defined(self.registers.defined(slot), mask, "a barrier's operand")?;
        }
        let id = self.registers.words(barrier.id.row)[lane] as usize;
        let count = barrier.count.map(|slot| self.registers.words(slot.row)[lane]);
        if id > 15 || count.is_some_and(|count| count == 0 || !count.is_multiple_of(32)) {
            return fault(
                Status::ILLEGAL_INSTRUCTION,
                lane,
                format!("illegal number or thread count for barrier {id}"),
            );
        }
        Ok(Wait::Barrier { id, count })
    }
}
