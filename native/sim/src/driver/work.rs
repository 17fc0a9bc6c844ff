//! The items of a stream's queue, and what each does when its turn comes.

use std::sync::{Arc, OnceLock};

use super::complain;
use super::context::Context;
use super::sharing::Remote;
use super::stream::Point;
use crate::exec::grid::Launch;
use crate::exec::traffic::Traffic;
use crate::monitor::rules::Reporting;
use crate::status::{Outcome, Status};

/// The clock's price list. It makes times repeatable and is no model of a card.
const NANOSECONDS_AN_ITEM: u64 = 1000;
const BYTES_A_NANOSECOND: usize = 16;

pub enum Work {
    Launch(Launch),
    /// Pageable host memory, copied when the call was made.
    Write {
        target: u64,
        bytes: Vec<u8>,
    },
    Copy {
        target: u64,
        source: u64,
        length: usize,
    },
    Fill {
        target: u64,
        pattern: [u8; 4],
        length: usize,
    },
    Peer {
        target: Remote,
        source: Remote,
        length: usize,
    },
    Stamp(Arc<OnceLock<u64>>),
    Wait(Point),
    /// What is left of a kernel that will never finish.
    Deadlock,
}

impl Context {
    /// Whether the work at the head of a stream cannot finish now.
    pub(super) fn hangs(&self, work: &Work) -> bool {
        match work {
            Work::Launch(launch) => {
                let word = &self.config.monitor.lock().rules.hanging;
                word.as_ref().is_some_and(|word| launch.program.text.contains(word))
            }
            work => matches!(work, Work::Deadlock),
        }
    }

    pub(super) fn perform(&mut self, work: Work) -> Outcome {
        let span = |address, length| {
            self.heap.span(address, length).expect("freeing memory waits for all work")
        };
        let moving = |length: usize| NANOSECONDS_AN_ITEM + (length / BYTES_A_NANOSECOND) as u64;
        self.clock += match work {
            Work::Write { target, bytes } => {
                span(target, bytes.len()).write(&bytes);
                moving(bytes.len())
            }
            Work::Copy { target, source, length } => {
                span(target, length).copy_from(span(source, length));
                moving(length)
            }
            Work::Fill { target, pattern, length } => {
                span(target, length).fill(pattern);
                moving(length)
            }
            Work::Peer { target, source, length } => {
                let (Some(to), Some(from)) =
                    (target.allocation.upgrade(), source.allocation.upgrade())
                else {
                    let report = "a peer copy runs after its memory was freed".into();
                    return Err(self.lose(Status::ILLEGAL_ADDRESS, report));
                };
                let ends = to.span(target.address, length).zip(from.span(source.address, length));
                let (to, from) = ends.expect("the call checked both ends");
                to.copy_from(from);
                moving(length)
            }
            Work::Stamp(time) => {
                time.get_or_init(|| self.clock);
                0
            }
            Work::Wait(_) => 0,
            Work::Deadlock => return Err(Status::BLOCKED),
            Work::Launch(launch) => NANOSECONDS_AN_ITEM + self.run(&launch)?,
        };
        Ok(())
    }

    /// Reports a fault and makes it stick.
    fn lose(&self, status: Status, report: String) -> Status {
        complain(&report);
        let status = if self.config.profile.is_future() { Status::FUTURE_FAULT } else { status };
        self.sticky.get_or_init(|| (status, report)).0
    }

    /// Whether the card has a watchdog, and these ops take over two seconds at one a cycle on each
    /// multiprocessor.
    fn outlasts_watchdog(&self, ops: u64) -> bool {
        const CLOCK_KHZ: i32 = 13;
        const MULTIPROCESSORS: i32 = 16;
        const HAS_WATCHDOG: i32 = 17;
        let get = |attribute| u64::from(self.config.attribute(attribute, 0).unwrap_or(0));
        get(HAS_WATCHDOG) != 0 && ops > 2000 * get(CLOCK_KHZ) * get(MULTIPROCESSORS)
    }

    /// Runs a kernel, and gives the number of ops that its warps executed.
    fn run(&self, launch: &Launch) -> Outcome<u64> {
        let mut state = self.config.monitor.lock();
        state.totals.kernels_run += 1;
        let (reporting, finds_races) = (state.rules.traffic, state.rules.global_races);
        let (program, faulting) = (&launch.program, state.rules.faulting.clone());
        drop(state);
        if let Some(word) = faulting.filter(|word| program.text.contains(word)) {
            let report = format!("REXLA_SIM_FAULT names {word}: kernel {}", program.name);
            return Err(self.lose(Status::ILLEGAL_ADDRESS, report));
        }
        let mut traffic = (reporting.is_some() || finds_races).then(|| Traffic::new(finds_races));
        let executed = launch.run(&self.heap, traffic.as_mut()).map_err(|report| {
            // A kernel's own deadlock is reported as its bug. This one is the assembler's doing.
            if program.granted_registers.is_some() && report.fault.what.starts_with("deadlock") {
                complain(report);
                return Status::BLOCKED;
            }
            self.lose(report.fault.status, report.to_string())
        })?;
        if self.outlasts_watchdog(executed) {
            let report = format!("kernel {} outlasts the display's watchdog", program.name);
            return Err(self.lose(Status::LAUNCH_TIMEOUT, report));
        }
        if let (Some(traffic), Some(reporting)) = (traffic, reporting) {
            let report = traffic.report(launch, reporting != Reporting::Print);
            if reporting != Reporting::Keep {
                complain(&report);
            }
            let (totals, kept) = (traffic.totals(launch), reporting == Reporting::Keep);
            self.config.monitor.lock().add_traffic(totals, kept.then_some(report));
        }
        Ok(executed)
    }
}
