//! The doctor's full check: it passes, it runs what it claims to, and it sees each kind of fault.

#![allow(unexpected_cfgs, reason = "`inventory` names systems that some compilers do not know")]

#[macro_use]
extern crate rexla_test_macro;

#[path = "common/harness.rs"]
mod harness;

#[allow(dead_code, reason = "the driver's tests use the rest")]
#[path = "driver/child.rs"]
mod child;

use std::collections::BTreeSet;

use rexla_selftest::{FAMILIES, Fault, Session, Size, measurements};

/// Clamps every product to `0..=1`. The portable kernel of a first-use check gets it too.
const CLAMP: &str = "fma.rn.f32=>fma.rn.sat.f32";
const NO_EXPONENTIAL: &str = "ex2.approx.ftz.f32=>abs.f32";

/// First-use checks have `f32` results, so they cannot see this.
const TRUNCATE: &str = "cvt.rn.bf16x2.f32=>cvt.rz.bf16x2.f32";

/// Each family, the kernels that it must launch, and a miscompile that must make a result wrong.
const EXPECTED: [(&str, &str, &str); FAMILIES.len()] = [
    ("arithmetic", "map", "sub.rn.f32=>sub.rz.f32"),
    ("functions", "map", "fma.rn.f64=>fma.rz.f64"),
    ("conversions", "map", "cvt.rn.f16.f32=>cvt.rz.f16.f32"),
    ("movement", "map", "ld.global.nc.u16=>ld.global.nc.u8"),
    ("gather", "map", "max.s32=>min.s32"),
    ("transpose", "map", "ld.shared.u64=>ld.shared.u32"),
    ("bundle", "bundle", "mul.rn.f32=>mul.rz.f32"),
    ("reduce_rows", "reduce", "shfl.sync.bfly=>shfl.sync.up"),
    ("reduce_columns", "reduce", "add.rn.f64=>sub.rn.f64"),
    ("reduce_passes", "rows", "max.f64=>min.f64"),
    ("reduce_slices", "reduce rows", "add.rn.f64=>sub.rn.f64"),
    ("window", "contract reduce", CLAMP),
    ("gemv", "contract", CLAMP),
    ("fused_gemv", "gemv", CLAMP),
    ("sort", "sort_tiny sort_short sort_count sort_move", "shr.u64=>shl.b64"),
    ("top_k", "sort_select", "shr.u64=>shl.b64"),
    ("scan", "scan", "add.rn.f32=>sub.rn.f32"),
    ("scatter", "scatter", "add.rn.f32=>sub.rn.f32"),
    // First-use checks cover the kernels of these two, but not the ops of their expansions.
    ("fft", "fft", "sub.rn.f32=>add.rn.f32"),
    ("linear_algebra", "cholesky qr project map reduce rows", "sqrt.rn.f32=>abs.f32"),
    ("control_flow", "map", "xor.b32=>or.b32"),
    ("attention_decode", "attention_decode attention_join", NO_EXPONENTIAL),
    ("wide_indices", "map reduce contract sort_short", CLAMP),
    ("gemm_fma", "contract", CLAMP),
    ("split_k_fma", "contract reduce", CLAMP),
    ("conv_fma", "contract", CLAMP),
    ("attention_fma", "attention_fma attention_join chain_fma", NO_EXPONENTIAL),
    ("gemm_mma", "mma", TRUNCATE),
    ("split_k_mma", "mma reduce", TRUNCATE),
    ("conv_mma", "mma", TRUNCATE),
    ("attention_mma", "attention_mma attention_join", "cvt.rn.f16.f32=>cvt.rn.relu.f16.f32"),
    ("gemm_wgmma", "wgmma", TRUNCATE),
    ("split_k_wgmma", "wgmma reduce", TRUNCATE),
    ("conv_wgmma", "wgmma", TRUNCATE),
    ("attention_wgmma", "attention_wgmma attention_join", "cvt.rn.f16.f32=>cvt.rn.relu.f16.f32"),
];

fn main() {
    harness::main();
}

fn open(name: &str) -> Session {
    let family = FAMILIES.iter().find(|family| family.name == name).unwrap();
    Session::open(&harness::driver(), 0, family, Size::Quick).unwrap()
}

/// Runs `test` in a process of its own for each case, with buffers carved from regions as a user's are.
fn alone(cases: &[&str], test: impl FnOnce(&str)) {
    let plain = [("REXLA_CUDA_EXACT_ALLOCATIONS", "0")];
    child::split(test, || cases.iter().for_each(|case| drop(child::spawn(case, &plain))));
}

fn first_fault(session: &Session) -> Option<Fault> {
    session.cases.iter().find_map(|case| session.check(case).err())
}

/// The kernels that have run since the call before, without their common prefix.
fn launched() -> Vec<String> {
    let report = child::traffic();
    let names = report.lines().filter_map(|line| line.strip_prefix("launch kernel=rexla_"));
    names.map(|rest| rest.split(' ').next().unwrap().into()).collect()
}

#[test]
fn each_family_passes_and_launches_the_kernels_that_it_claims() {
    alone(&[""], |_| {
        let gpu = rexla_cuda::CudaDevice::open(&harness::driver(), 0).unwrap().gpu();
        child::set("REXLA_SIM_TRAFFIC", "keep");
        for (family, (name, kernels, _)) in FAMILIES.iter().zip(EXPECTED) {
            assert_eq!(family.name, name);
            let (session, unit) = (open(name), name.rsplit('_').next().unwrap());
            let is_absent = match unit {
                "mma" => gpu.capability < (7, 5),
                "wgmma" => gpu.capability != (9, 0) || gpu.cuda < (12, 0),
                _ => false,
            };
            assert_eq!(session.cases.is_empty(), is_absent, "{name}");
            let (claimed, mut all) = (session.compile().unwrap(), BTreeSet::new());
            for case in &session.cases {
                launched();
                let graphs = child::count("graph_launches");
                assert_eq!(session.check(case), Ok(()), "{name} {}", case.name());
                assert!(child::count("graph_launches") >= graphs + 2, "{name} {}", case.name());
                let own = launched();
                // No case may drop to another unit because it is too small for this one.
                if ["fma", "mma", "wgmma"].contains(&unit) {
                    let first = kernels.split(' ').next().unwrap();
                    assert!(own.iter().any(|it| it == first), "{name} {}: {own:?}", case.name());
                }
                all.extend(own);
            }
            let claimed = claimed.iter().map(|entry| entry.trim_start_matches("rexla_"));
            for kernel in claimed.chain(kernels.split(' ').filter(|_| !is_absent)) {
                assert!(all.contains(kernel), "{name} did not launch {kernel}, only {all:?}");
            }
            assert_eq!(session.fallbacks(), [""; 0], "{name}");
        }
    });
}

#[test]
fn a_planted_miscompile_is_caught_in_each_family() {
    alone(&EXPECTED.map(|it| it.0), |name| {
        let session = open(name);
        child::set("REXLA_SIM_REWRITE", EXPECTED.iter().find(|it| it.0 == name).unwrap().2);
        match first_fault(&session) {
            // The run with graphs has other kernels too, so it would prove less.
            Some(Fault::Wrong(text)) => assert!(!text.contains("graphs"), "{text}"),
            other => assert!(session.cases.is_empty(), "{other:?}"),
        }
    });
}

#[test]
fn a_miscompile_that_the_first_use_check_catches_is_reported_as_a_fallback() {
    let names = EXPECTED.map(|it| it.0).into_iter().filter(|name| name.ends_with("mma"));
    alone(&names.collect::<Vec<_>>(), |name| {
        let (session, unit) = (open(name), name.rsplit('_').next().unwrap());
        let rewrite = match unit {
            "mma" => ".row.col.f32.f16.f16=>.row.col.f32.bf16.bf16",
            _ => "k16.f32.f16.f16=>k16.f32.bf16.bf16",
        };
        child::set("REXLA_SIM_REWRITE", rewrite);
        if let Some(case) = session.cases.iter().find(|case| case.name().starts_with("(f16")) {
            assert_eq!(session.check(case), Ok(()));
            let fallbacks = session.fallbacks();
            assert!(fallbacks.iter().any(|why| why.contains(unit)), "{fallbacks:?}");
        } else {
            assert!(session.cases.is_empty());
        }
    });
}

#[test]
fn a_routine_that_fails_its_first_use_check_is_reported_as_a_fallback() {
    alone(&["fft", "linear_algebra"], |name| {
        let session = open(name);
        // No expanded case is in double precision.
        child::set("REXLA_SIM_REWRITE", "sub.rn.f64=>add.rn.f64");
        assert_eq!(first_fault(&session), None);
        let fallbacks = session.fallbacks();
        assert!(fallbacks.iter().any(|why| why.contains("runs on the host")), "{fallbacks:?}");
    });
}

#[test]
fn a_write_past_a_buffer_is_caught_although_the_results_are_right() {
    alone(&[""], |_| {
        let session = open("conversions");
        child::set("REXLA_SIM_REWRITE", "setp.lt.s64=>setp.le.s64");
        let fault = first_fault(&session);
        assert!(
            matches!(&fault, Some(Fault::Wrong(text)) if text.contains("written after a buffer")),
            "{fault:?}"
        );
    });
}

#[test]
fn a_driver_that_refuses_graphs_is_reported() {
    alone(&[""], |_| {
        let session = open("bundle");
        child::set("REXLA_SIM_FAIL", "cuGraphInstantiateWithFlags:1:801:always");
        assert_eq!(first_fault(&session), None);
        assert!(session.fallbacks().iter().any(|why| why.contains("graph")));
    });
}

#[test]
fn each_measurement_has_a_figure() {
    for measurement in measurements(Size::Quick) {
        let figure = measurement.take(&harness::driver(), 0).unwrap();
        assert!(figure.is_finite() && figure > 0.0, "{}: {figure}", measurement.name);
    }
}

/// They are too much for the simulator to run, but must not rot.
#[test]
fn the_large_cases_compile() {
    for family in FAMILIES {
        let mut session = Session::open(&harness::driver(), 0, family, Size::Full).unwrap();
        session.cases.retain(|case| case.is_large);
        for case in std::mem::take(&mut session.cases) {
            session.cases = vec![case];
            assert!(!session.compile().unwrap().is_empty(), "{}", session.cases[0].name());
        }
    }
}
