//! The kernels that memory bounds, and the routines: on an H100, and in turn on one other chip.

#[path = "../../../cuda/examples/traffic/workloads.rs"]
mod workloads;

use rexla_ptx::Gpu;

use self::workloads::{Bound, Workload, streams};
use crate::{A100, Case, H100, MAXWELL, RTX5090};

const SCALE: i64 = 16;

pub fn cases() -> Vec<Case> {
    let case = |Workload { name, parameters, statements, bound }: &Workload, gpu: Gpu| {
        // A scan down columns gives each thread one of them.
        let is_scalar = matches!(bound, Bound::Unaligned | Bound::Table | Bound::Other)
            || name.starts_with("scan of axis 0");
        let words = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let name = format!("stream-{}", words.collect::<Vec<_>>().join("-"));
        Case::new(
            &name,
            gpu,
            parameters,
            statements,
            if is_scalar || gpu == MAXWELL { "" } else { "LDG.128" },
        )
    };
    let pairs = streams(SCALE).into_iter().zip([MAXWELL, A100, RTX5090].into_iter().cycle());
    pairs.flat_map(|(workload, other)| [H100, other].map(|gpu| case(&workload, gpu))).collect()
}
