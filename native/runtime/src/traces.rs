//! Finds the stretch that a run does next, by following its loops and branches ahead of its work.
//!
//! A trace is the steps that a run will do before it next waits, calls the host or decides on a loop.
//! It goes through every branch whose flag the host already has, and from a loop's body on into its
//! test. So a decoder's step is one stretch, whatever its layers ask about their position. Each trace
//! becomes a [`Stretch`] when a run first takes it, and all runs of the executable share that.

use std::sync::Arc;

use parking_lot::Mutex;
use rexla_ir::plan::Step;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Executable;
use crate::cursor::{Cursor, Position};
use crate::stretch::{self, Stretch};

/// A device starts on a stretch only when all of it has been recorded.
const MAX_STEPS: usize = 4096;

/// Independent branches have exponentially many ways through. At most this many traces of several
/// segments start at one step, and all together are at most this many times as long as the plan.
/// Further ones are cut at their first branch. A guess, with room for the forced tokens of a decoder.
const MAX_VARIANTS: usize = 32;

/// Consecutive steps of one block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Segment {
    start: Position,
    steps: usize,
}

type Trace = SmallVec<[Segment; 8]>;

fn positions(trace: &[Segment]) -> impl Iterator<Item = Position> {
    trace.iter().flat_map(|&Segment { start, steps }| {
        (start.step..start.step + steps).map(move |step| Position { step, ..start })
    })
}

fn length(trace: &[Segment]) -> usize {
    trace.iter().map(|segment| segment.steps).sum()
}

pub(crate) struct Traces {
    /// For each step of each block, how many steps from there on can be recorded.
    straight: Vec<Vec<u32>>,
    /// The stretch that is the whole plan, if there is one.
    pub whole: Option<Arc<Stretch>>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The stretch that each trace starts with.
    stretches: FxHashMap<Trace, Arc<Stretch>>,
    /// Of the traces with several segments: how many start at each step, and the steps left for more.
    variants: FxHashMap<Position, usize>,
    room: usize,
}

impl Traces {
    pub fn new(code: &Executable) -> Self {
        let plan = &code.plan;
        let straight = |block: &Vec<Step>| {
            let mut counts = vec![0; block.len() + 1];
            for (at, step) in block.iter().enumerate().rev() {
                counts[at] = if stretch::can_hold(code, step) { counts[at + 1] + 1 } else { 0 };
            }
            counts
        };
        let known = Known { room: MAX_VARIANTS * plan.steps().count(), ..Known::default() };
        let straight = plan.blocks.iter().map(straight).collect();
        let mut traces = Self { straight, whole: None, known: Mutex::new(known) };
        let steps = plan.blocks[plan.entry()].len();
        if traces.straight[plan.entry()][0] as usize == steps {
            traces.whole = traces.next(code, &mut Cursor::new(plan)).filter(|it| it.len() == steps);
        }
        traces
    }

    /// Moves `cursor` past the stretch that is due, and gives that. If there is none, the cursor is
    /// left at a step that the run must do by itself.
    pub fn next(&self, code: &Executable, cursor: &mut Cursor) -> Option<Arc<Stretch>> {
        let start = cursor.clone();
        let trace = self.walk(code, cursor, MAX_STEPS);
        let stretch = (!trace.is_empty()).then(|| self.known.lock().stretch(code, &trace))?;
        if stretch.len() < length(&trace) {
            *cursor = start;
            self.walk(code, cursor, stretch.len());
        }
        Some(stretch)
    }

    fn walk(&self, code: &Executable, cursor: &mut Cursor, mut room: usize) -> Trace {
        let (mut trace, mut has_looped) = (Trace::new(), false);
        while let Some(step) = cursor.step(&code.plan).filter(|_| room > 0) {
            let start = cursor.position();
            match step {
                _ if let steps @ 1.. =
                    room.min(self.straight[start.block][start.step] as usize) =>
                {
                    trace.push(Segment { start, steps });
                    cursor.skip(steps);
                    room -= steps;
                    continue;
                }
                // Every iteration is then the same stretch, the first and the last included.
                _ if cursor.decides_loop(step) => {
                    if !trace.is_empty() || std::mem::replace(&mut has_looped, true) {
                        break;
                    }
                }
                Step::Compute { .. } | Step::Cond { .. } | Step::While { .. } => {}
                _ => break,
            }
            cursor.follow(code, step);
        }
        trace
    }
}

impl Known {
    fn stretch(&mut self, code: &Executable, trace: &[Segment]) -> Arc<Stretch> {
        if let Some(known) = self.stretches.get(trace) {
            return known.clone();
        }
        let is_joined = trace.len() > 1;
        if is_joined {
            let variants = self.variants.entry(trace[0].start).or_default();
            if *variants == MAX_VARIANTS || self.room == 0 {
                return self.stretch(code, &trace[..1]);
            }
            *variants += 1;
        }
        let stretch = Stretch::new(code, positions(trace), is_joined);
        self.room =
            self.room.saturating_sub(if is_joined { stretch.len().max(trace.len()) } else { 0 });
        // Traces that differ only after the stretch has been cut share it, and so its graph.
        let taken = prefix(trace, stretch.len());
        let stretch = self.stretches.entry(taken).or_insert_with(|| Arc::new(stretch)).clone();
        self.stretches.insert(trace.into(), stretch.clone());
        stretch
    }
}

fn prefix(trace: &[Segment], mut steps: usize) -> Trace {
    let cut = |&segment: &Segment| {
        let taken = steps.min(segment.steps);
        steps -= taken;
        (taken > 0).then_some(Segment { steps: taken, ..segment })
    };
    trace.iter().map_while(cut).collect()
}
