//! Writes the PTX of a program's kernels to files, before the driver sees it.

use std::ptr;

use rexla_ptx::Emitted;
use rexla_runtime::Result;

use super::{Job, Order, Rung};

/// A file for each launch of each job, but for those that only check a schedule.
pub(super) fn write(
    order: Order,
    top: Rung,
    jobs: &[Job],
    emitted: &[Option<Emitted>],
) -> Result<()> {
    if !order.watch.is_dumping() {
        return Ok(());
    }
    // The schedules of one kernel follow one another, best first by estimate.
    let mut previous = None;
    for (&Job { source, ceiling, .. }, emitted) in jobs.iter().zip(emitted) {
        let position = order.sources.iter().position(|known| ptr::eq(known, source));
        let (Some(position), Some(Emitted { launches, .. })) = (position, emitted) else {
            continue;
        };
        let rank = previous.filter(|&(last, _)| last == position).map_or(0, |(_, rank)| rank + 1);
        previous = Some((position, rank));
        let mut form = if ceiling == top { String::new() } else { format!("-{ceiling}") };
        form.extend((rank > 0).then(|| format!("-schedule-{rank}")));
        for (at, launch) in launches.iter().enumerate() {
            let part = if launches.len() > 1 { format!("-launch-{at}") } else { String::new() };
            order.watch.dump(&format!("kernel-{position}{form}{part}.ptx"), &launch.text)?;
        }
    }
    Ok(())
}
