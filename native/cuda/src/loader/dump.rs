//! Writes the PTX of a program's kernels to files, before the driver sees it.

use std::ptr;

use rexla_ptx::Emitted;
use rexla_runtime::Result;

use super::{Job, Order, Source};

/// A file for each launch of each job, but for those that only check a schedule.
pub(super) fn write(order: Order, jobs: &[Job], emitted: &[Option<Emitted>]) -> Result<()> {
    if !order.watch.is_dumping() {
        return Ok(());
    }
    // The schedules of one kernel follow one another, best first by estimate.
    let mut previous = None;
    for (&(source, options), emitted) in jobs.iter().zip(emitted) {
        let position = order.sources.iter().position(|&known| is_same(known, source));
        let (Some(position), Some(Emitted { launches, .. })) = (position, emitted) else {
            continue;
        };
        let rank = previous.filter(|&(last, _)| last == position).map_or(0, |(_, rank)| rank + 1);
        previous = Some((position, rank));
        let form = match rank {
            _ if options.portable => "-portable".into(),
            0 => String::new(),
            rank => format!("-schedule-{rank}"),
        };
        for (at, launch) in launches.iter().enumerate() {
            let part = if launches.len() > 1 { format!("-launch-{at}") } else { String::new() };
            order.watch.dump(&format!("kernel-{position}{form}{part}.ptx"), &launch.text)?;
        }
    }
    Ok(())
}

fn is_same(one: Source, other: Source) -> bool {
    match (one, other) {
        (Source::Kernel(one), Source::Kernel(other)) => ptr::eq(one, other),
        (Source::Routine(one), Source::Routine(other)) => ptr::eq(one, other),
        _ => false,
    }
}
