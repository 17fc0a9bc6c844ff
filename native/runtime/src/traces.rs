//! Trace formation: finds the segment that a run does next, by following its loops and branches
//! ahead of its work.
//!
//! A trace is the steps that a run will do before it next waits, calls the host or decides on a loop.
//! It goes through every branch whose flag the host already has, and from a loop's body on into its
//! test. So a decoder's step is one segment, whatever its layers ask about their position. Each trace
//! becomes a [`Segment`] when a run first takes it, and all runs of the executable share that.

use std::sync::Arc;

use parking_lot::Mutex;
use rexla_ir::plan::Step;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Executable;
use crate::cursor::{Cursor, Position};
use crate::segment::{self, Segment};

/// A device starts on a segment only when all of it has been recorded. Guessed.
const MAX_STEPS: usize = 4096;

/// Independent branches have exponentially many ways through. At most this many traces of several
/// spans start at one step, and all together are at most this many times as long as the plan.
/// Further ones are cut at their first branch. A guess, with room for the forced tokens of a decoder.
const MAX_VARIANTS: usize = 32;

/// Consecutive steps of one block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Span {
    start: Position,
    steps: usize,
}

type Trace = SmallVec<[Span; 8]>;

fn positions(trace: &[Span]) -> impl Iterator<Item = Position> {
    trace.iter().flat_map(|&Span { start, steps }| {
        (start.step..start.step + steps).map(move |step| Position { step, ..start })
    })
}

fn length(trace: &[Span]) -> usize {
    trace.iter().map(|span| span.steps).sum()
}

pub(crate) struct Traces {
    /// For each step of each block, how many steps from there on can be recorded.
    straight: Vec<Vec<u32>>,
    /// The segment that is the whole plan, if there is one.
    pub whole: Option<Arc<Segment>>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The segment that each trace starts with.
    segments: FxHashMap<Trace, Arc<Segment>>,
    /// Of the traces with several spans: how many start at each step, and the steps left for more.
    variants: FxHashMap<Position, usize>,
    steps_left: usize,
}

impl Traces {
    pub fn new(code: &Executable) -> Self {
        let plan = &code.plan;
        let straight = |block: &Vec<Step>| {
            let mut counts = vec![0; block.len() + 1];
            for (at, step) in block.iter().enumerate().rev() {
                counts[at] = if segment::can_hold(code, step) { counts[at + 1] + 1 } else { 0 };
            }
            counts
        };
        let known = Known { steps_left: MAX_VARIANTS * plan.steps().count(), ..Known::default() };
        let straight = plan.blocks.iter().map(straight).collect();
        let mut traces = Self { straight, whole: None, known: Mutex::new(known) };
        let steps = plan.blocks[plan.entry()].len();
        if traces.straight[plan.entry()][0] as usize == steps {
            traces.whole = traces.next(code, &mut Cursor::new(plan)).filter(|it| it.len() == steps);
        }
        traces
    }

    /// Moves `cursor` past the segment that is due, and gives that. If there is none, the cursor is
    /// left at a step that the run must do by itself.
    pub fn next(&self, code: &Executable, cursor: &mut Cursor) -> Option<Arc<Segment>> {
        let start = cursor.clone();
        let trace = self.walk(code, cursor, MAX_STEPS);
        let segment = (!trace.is_empty()).then(|| self.known.lock().segment(code, &trace))?;
        if segment.len() < length(&trace) {
            *cursor = start;
            self.walk(code, cursor, segment.len());
        }
        Some(segment)
    }

    fn walk(&self, code: &Executable, cursor: &mut Cursor, mut budget: usize) -> Trace {
        let (mut trace, mut has_looped) = (Trace::new(), false);
        while let Some(step) = cursor.step(&code.plan).filter(|_| budget > 0) {
            let start = cursor.position();
            match step {
                _ if let steps @ 1.. =
                    budget.min(self.straight[start.block][start.step] as usize) =>
                {
                    trace.push(Span { start, steps });
                    cursor.skip(steps);
                    budget -= steps;
                    continue;
                }
                _ if code.region(step).is_some() => break,
                // Every iteration is then the same segment, the first and the last included.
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
    fn segment(&mut self, code: &Executable, trace: &[Span]) -> Arc<Segment> {
        if let Some(known) = self.segments.get(trace) {
            return known.clone();
        }
        let is_joined = trace.len() > 1;
        if is_joined {
            let variants = self.variants.entry(trace[0].start).or_default();
            if *variants == MAX_VARIANTS || self.steps_left == 0 {
                return self.segment(code, &trace[..1]);
            }
            *variants += 1;
        }
        let segment = Segment::new(code, positions(trace), is_joined);
        self.steps_left = self.steps_left.saturating_sub(if is_joined {
            segment.len().max(trace.len())
        } else {
            0
        });
        // Traces that differ only after the segment has been cut share it, and so its graph.
        let taken = prefix(trace, segment.len());
        let segment = self.segments.entry(taken).or_insert_with(|| Arc::new(segment)).clone();
        self.segments.insert(trace.into(), segment.clone());
        segment
    }
}

fn prefix(trace: &[Span], mut steps: usize) -> Trace {
    let cut = |&span: &Span| {
        let taken = steps.min(span.steps);
        steps -= taken;
        (taken > 0).then_some(Span { steps: taken, ..span })
    };
    trace.iter().map_while(cut).collect()
}
