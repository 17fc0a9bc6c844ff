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

use rexla_compile::{Target, compile};
use rexla_cuda::CudaDevice;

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
    for (x, most) in [("f32[100,20,32]", 1), ("f32[256,256]", 55)] {
        let (name, parameters) = ("QR".into(), format!("%x: {x}"));
        let statements = "%f = qr %x; %y = result %f index=0".into();
        let workload = Workload { name, parameters, statements, bound: Bound::Other };
        let launches = simulator.count(&workload).launches;
        faults.extend((launches > most).then(|| format!("a QR of {x} takes {launches} launches")));
    }
    faults.extend(miscounted_multiplications(&simulator));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// The emitter's count of multiplications stands in for the simulator's on networks that are too large
/// to simulate. So the two must be equal, in each family and with padding on every side.
fn miscounted_multiplications(simulator: &Simulator) -> Vec<String> {
    let gpu = CudaDevice::open(&harness::driver(), 0).unwrap().gpu();
    let cases = [
        ("%a: f32[2,5,9,9], %b: f32[24,5,3,3]", "conv %a, %b low=[1,1] high=[1,1]"),
        ("%a: bf16[2,3,30,30], %b: bf16[40,3,7,7]", "conv %a, %b strides=[2,2]"),
        ("%a: bf16[136,4104], %b: bf16[152,4104]", "dot %a, %b left=[1] right=[1]"),
        ("%a: f32[520,264], %b: f32[520,264]", "dot %a, %b left=[1] right=[1]"),
    ];
    let check = |(parameters, op): (&str, &str)| {
        let (name, statements) = (op.into(), format!("%y = {op}"));
        let text = format!("graph main({parameters}) {{\n{statements}\nreturn %y\n}}");
        let plan = compile(&rexla_ir::syntax::parse(&text).unwrap(), &Target::GPU).unwrap();
        let launches =
            plan.kernels.iter().flat_map(|it| rexla_ptx::emit(&it.kernel, &gpu).unwrap().launches);
        let emitted: u64 = launches.map(|launch| launch.tile_multiplications).sum();
        let workload =
            Workload { name, parameters: parameters.into(), statements, bound: Bound::Other };
        let executed = simulator.count(&workload).multiplications;
        (executed != emitted as f64)
            .then(|| format!("{op} of {parameters} multiplies {executed} times, not {emitted}"))
    };
    cases.into_iter().filter_map(check).collect()
}
