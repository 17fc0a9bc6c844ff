//! The limits on memory traffic, by the simulator's counts. Those cover the whole process, so this
//! test has one to itself.

#![allow(unexpected_cfgs, reason = "`inventory` names systems that some compilers do not know")]

#[macro_use]
extern crate rexla_test_macro;

#[path = "common/harness.rs"]
mod harness;

#[path = "../examples/traffic/count.rs"]
mod count;
#[path = "../examples/traffic/workloads.rs"]
mod workloads;

use self::count::{Simulator, products};
use self::workloads::{Bound, Workload, streams};

const SCALE: i64 = 2;

fn main() {
    harness::main();
}

#[test]
fn kernels_move_few_bytes_in_whole_sectors_and_products_have_no_bank_conflicts() {
    let Some(simulator) = Simulator::open() else { harness::skip("the simulator") };
    let mut faults = Vec::new();
    for workload in streams(SCALE).iter().filter(|workload| workload.bound != Bound::Other) {
        let counts = simulator.count(workload);
        let misses = counts.misses(workload.bound);
        faults.extend(misses.iter().map(|miss| format!("{}: {miss}: {counts:?}", workload.name)));
    }
    for workload in products(SCALE) {
        let counts = simulator.count(&workload);
        faults.extend(
            (counts.loop_conflicts > 0.0).then(|| format!("{}: {counts:?}", workload.name)),
        );
    }
    let (name, parameters) = ("Cholesky".into(), "%x: f32[1024,1024]".into());
    let statements = "%y = cholesky %x".into();
    let launches =
        simulator.count(&Workload { name, parameters, statements, bound: Bound::Other }).launches;
    faults.extend(
        (launches > 100).then(|| format!("a Cholesky of 1,024 rows takes {launches} launches")),
    );
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
