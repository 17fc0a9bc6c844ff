//! Decides whether a [`Relayout`] pays, and with which lanes.
//!
//! It changes the order of a sum, so the choice depends on nothing but the kernel and the level.

use rexla_ir::Kernel;
use rexla_schedule::Relayout;

use super::{Config, Schedule, estimate};
use crate::Level;

/// More lanes than this gain nothing. Guessed: a reduction's tile is then full.
const ENOUGH_LANES: i64 = 512;

/// The packed operands may have this many elements for each four bytes that the kernel reads or
/// writes, and some more. Guessed.
const MAX_EXPANSION: i64 = 4;
const FREE_ELEMENTS: i64 = 1 << 20;

/// The estimates are rough, and scratch memory has its own price.
const MIN_GAIN: f64 = 1.5;

/// The kernels to run in place of `schedule`, if any are faster.
pub(crate) fn best(kernel: &Kernel, schedule: &Schedule, level: Level) -> Option<Vec<Kernel>> {
    let config = Config { level, threads: 1, shrink: 1 };
    if !Relayout::suits(kernel) {
        return None;
    }
    let limit = estimate::of_schedule(kernel, schedule, config)? / MIN_GAIN;
    let view = (limit > estimate::floor(kernel)).then(|| Relayout::of(kernel))??;
    let priced = choices(kernel, &view).into_iter().map(|lanes| {
        let stages = view.with_lanes(&lanes);
        (stages.iter().map(|stage| estimate::of_tiles(stage, config)).sum::<f64>(), stages)
    });
    priced.filter(|it| it.0 < limit).min_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1)
}

/// Lanes that are worth pricing. Each axis leads in turn, and is joined by those that add the least
/// to the packed operands.
pub(crate) fn choices(kernel: &Kernel, view: &Relayout) -> Vec<Vec<usize>> {
    let elements = (kernel.bytes_read() + kernel.bytes_written()) as i64 / 4;
    let room = MAX_EXPANSION * elements + FREE_ELEMENTS;
    let extent = |lanes: &[usize]| lanes.iter().map(|&it| kernel.axes[it].extent).product::<i64>();
    let mut found = Vec::new();
    for lead in 0..kernel.axes.len() {
        let mut next = Some(vec![lead]);
        while let Some(lanes) = next.filter(|lanes| view.packed_elements(lanes) <= room) {
            let others = view.side(lead).iter().rev().filter(|axis| !lanes.contains(axis));
            let longer = others.map(|axis| {
                let mut longer = [&lanes[..], &[axis]].concat();
                longer[1..].sort_unstable();
                longer
            });
            next = longer
                .min_by_key(|it| view.packed_elements(it))
                .filter(|_| extent(&lanes) < ENOUGH_LANES);
            // Lanes that can grow for nothing are not worth pricing.
            if next
                .as_ref()
                .is_none_or(|it| view.packed_elements(it) > view.packed_elements(&lanes))
            {
                found.push(lanes);
            }
        }
    }
    found
}
