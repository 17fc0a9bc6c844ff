//! Prints the simulator's counts of memory traffic. See docs/internals/gpu-kernels.md.
//!
//! An argument keeps only the workloads whose names contain it.

mod count;
mod workloads;

use std::process::ExitCode;

use self::count::{Counts, Simulator, products};

const SCALE: i64 = 16;

fn main() -> ExitCode {
    let Some(simulator) = Simulator::open() else {
        eprintln!("these are the simulator's counts: run this under scripts/with-gpu");
        return ExitCode::FAILURE;
    };
    let filter = std::env::args().nth(1).unwrap_or_default();
    println!(
        "Simulated counts, not measurements. Bytes are multiples of the operands and results.\n"
    );
    println!(
        "| workload | launches | blocks | asked | L2 | DRAM | sector use | conflicts in loops | misses |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- | --- | --- |");
    let mut status = ExitCode::SUCCESS;
    let all = workloads::streams(SCALE).into_iter().chain(products(SCALE));
    for workload in all.filter(|workload| workload.name.contains(&filter)) {
        let counts = simulator.count(&workload);
        let Counts { launches, blocks, asked, l2, dram, sector_use, loop_conflicts, .. } = counts;
        let misses = counts.misses(workload.bound).join(", ");
        println!(
            "| {} | {launches} | {blocks} | {asked:.2} | {l2:.2} | {dram:.2} | {:.0}% | {loop_conflicts} | {misses} |",
            workload.name,
            100.0 * sector_use,
        );
        if !misses.is_empty() {
            status = ExitCode::FAILURE;
        }
    }
    status
}
