//! Register tiling for stencils: depthwise convolutions and pooling, whose windows overlap.
//!
//! A thread takes a tile of neighbouring results and the whole of their windows. The builder merges
//! equal loads, so an element that several windows of the tile share is loaded once.

use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::Skeleton;
use rexla_schedule::{Span, Window};

use super::layout::{Layout, Side};
use crate::access::Accesses;
use crate::cost;
use crate::index::power_dividing;

/// A body with more loads is left to the general layout. Guessed.
const MAX_LOADS: usize = 8;

/// Registers for a thread tile's loads and results. Small blocks keep several on a multiprocessor.
/// Guessed.
const LOADED_BYTES: i64 = 4 * 136;
const ACCUMULATOR_WORDS: i64 = 32;
const THREADS: i64 = 128;

/// Thread tiles do not grow at the cost of having fewer threads than this. Guessed.
const MIN_THREADS: i64 = 1 << 12;

/// `plain` has a GEMM's short side, and then all the other axes that are not reduced.
pub fn choose(kernel: &Kernel, plain: &Layout) -> Option<Layout> {
    let loads = Accesses::loads(kernel, kernel.value_ids()).moving_along(plain.inner.axis_set());
    let window = Window::of(kernel)?.taps.extent();
    if kernel.skeleton == Skeleton::Rows || loads.count() > MAX_LOADS {
        return None;
    }
    let single_axis = |&axis: &usize| Side { span: Span::new(kernel, AxisSet::of(axis)), run: 1 };
    let outer = &plain.sides[1].span.axes;
    let sides = plain.sides[..1].iter().cloned().chain(outer.iter().map(single_axis)).collect();
    let mut layout = Layout { sides, teams: THREADS, unroll: window, ..plain.clone() };

    let mut sliding = (1..layout.sides.len()).filter_map(|at| {
        let moving = loads.clone().moving_along(layout.sides[at].span.axis_set());
        Some(loaded(&moving, &doubled(&layout, at)?) < 2 * loaded(&moving, &layout))
    });
    sliding.find(|overlaps| *overlaps)?;

    let fits = |layout: &Layout| {
        loaded(&loads, layout) <= LOADED_BYTES
            && layout.accumulator_words(kernel) <= ACCUMULATOR_WORDS
            && cost::fits_code_size(kernel, &layout.thread_tile(layout.unroll))
    };
    let last = layout.sides.len() - 1;
    let fastest = &layout.sides[last].span;
    layout.sides[last].run =
        Accesses::all(kernel).vector_width(fastest, power_dividing(fastest.extent()));
    // A large window is a loop over its lines.
    if !fits(&layout) {
        layout.unroll = *plain.inner.dims.last()?;
    }
    while !fits(&layout) {
        layout.sides[last].run = Some(layout.sides[last].run / 2).filter(|&run| run > 0)?;
    }
    // A longer run along the fastest axis would leave gaps between threads.
    while let Some(grown) = (1..last)
        .filter_map(|at| doubled(&layout, at))
        .filter(|grown| grown.groups() >= MIN_THREADS && fits(grown))
        .min_by_key(|grown| loaded(&loads, grown))
    {
        layout = grown;
    }
    Some(layout)
}

fn doubled(layout: &Layout, side: usize) -> Option<Layout> {
    let mut layout = layout.clone();
    layout.sides[side].run *= 2;
    (layout.sides[side].run <= layout.sides[side].span.extent()).then_some(layout)
}

/// What a thread loads in one iteration.
fn loaded(loads: &Accesses, layout: &Layout) -> i64 {
    let sides = layout.sides.iter().map(|side| (&side.span, side.run));
    loads.distinct_bytes(&sides.chain([(&layout.inner, layout.unroll)]).collect::<Vec<_>>())
}
