//! Every `f32` input of each unary function, on the CPU device at its best SIMD level.

use std::sync::Arc;
use std::time::Duration;

use rexla_cpu::{CpuDevice, Options};
use rexla_runtime::{Client, Progress, Run};

use crate::accuracy::{SINGLE_BOUND, Worst, check};
use crate::catalogue::{FUNCTIONS, Function, SINGLE};
use crate::runs::{RUN, Runs, TOLERANCE, float};

/// The results of one launch stay in the cache until they are compared.
const BATCH: usize = 32 * RUN;

/// [`crate::catalogue::Width::error`] without branches, as bits that are ordered as the errors are.
#[inline(always)]
fn error_bits(got: [u8; 4], exact: f64) -> u32 {
    let (got, nearest) = (f32::from_le_bytes(got), exact as f32);
    let binade = (nearest.to_bits() - u32::from(f64::from(nearest).abs() > exact.abs())) >> 23;
    let per_ulp = f64::from_bits(u64::from(1023 + 150 - (binade & 0xff).max(1)) << 52);
    let error = ((f64::from(got) - exact) * per_ulp) as f32;
    let same = (got.to_bits() == nearest.to_bits()) | (got.is_nan() & nearest.is_nan());
    let comparable = nearest.is_finite() & ((got.to_bits() ^ nearest.to_bits()) >> 31 == 0);
    let otherwise = if same { 0.0 } else { f32::INFINITY };
    if comparable { error.abs() } else { otherwise }.to_bits()
}

/// Raises `worst`, an error's bits and its input's, to the worst of a batch.
#[inline(always)]
fn compare(runs: &mut Runs, first: u32, results: &[u8], worst: &mut (u32, u32)) {
    let mut exact = [0.0; RUN];
    for (at, got) in results.as_chunks::<4>().0.as_chunks::<RUN>().0.iter().enumerate() {
        let first = first + (at * RUN) as u32;
        runs.fill(first, &mut exact);
        let mut greatest = 0;
        for offset in 0..RUN {
            greatest = greatest.max(error_bits(got[offset], exact[offset]));
        }
        if greatest > worst.0 {
            let offset = (0..RUN).find(|&at| error_bits(got[at], exact[at]) == greatest).unwrap();
            *worst = (greatest, first + offset as u32);
        }
    }
}

fn compare_in_vectors(runs: &mut Runs, first: u32, results: &[u8], worst: &mut (u32, u32)) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(runs: &mut Runs, first: u32, results: &[u8], worst: &mut (u32, u32)) {
            compare(runs, first, results, worst);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { wide(runs, first, results, worst) };
    }
    compare(runs, first, results, worst);
}

fn sweep(client: &Client, function: &Function) -> Worst {
    let text = format!(
        "graph main(%first: u32[]) {{
            %offsets = iota : u32[{BATCH}]
            %bits = add %offsets, %first
            %x = bitcast %bits : f32[{BATCH}]
            %y = {} %x
            return %y
        }}",
        function.name
    );
    let executable = client.compile(&Arc::new(rexla_ir::syntax::parse(&text).unwrap())).unwrap();
    let (mut runs, mut worst) = (Runs::new(function), (0, 0));
    for first in (0..=u32::MAX).step_by(BATCH) {
        let input = client.upload(&first.to_le_bytes()).unwrap();
        let mut run = Run::new(executable.clone(), vec![input]).unwrap();
        let Progress::Done(outputs) = run.advance(Duration::from_secs(3600)).unwrap() else {
            panic!("the run does not end")
        };
        compare_in_vectors(&mut runs, first, outputs[0].host_bytes().unwrap(), &mut worst);
    }
    let (error, x) = (f64::from(f32::from_bits(worst.0)), float(worst.1, 0));
    let plain = SINGLE.error((SINGLE.evaluate)(function, x, 0.0), (function.reference)(x, 0.0));
    let agree = error > SINGLE_BOUND || (error - plain).abs() <= 2.0 * TOLERANCE;
    assert!(agree, "{}({x:e}) errs by {error}, but as a scalar by {plain}", function.name);
    // An exact function is still allowed the rounding of its fitted reference.
    (if error <= TOLERANCE { plain } else { error }, (x, 0.0))
}

/// `REXLA_MATH_ONLY` is a comma-separated list of functions.
#[test]
#[ignore = "takes some minutes; run it with --release"]
fn every_f32_is_within_the_bound() {
    let device = CpuDevice::new(Options { level: None, threads: Some(1) }).unwrap();
    println!("at the level {}", device.level().name());
    let client = Client::new(Arc::new(device));
    let only = std::env::var("REXLA_MATH_ONLY").ok();
    let chosen = |f: &&Function| only.as_ref().is_none_or(|o| o.split(',').any(|n| n == f.name));
    let unary = FUNCTIONS.iter().filter(|function| !function.binary);
    check(unary.filter(chosen), SINGLE_BOUND, |function| sweep(&client, function));
}

#[test]
fn errors_without_branches_are_the_plain_ones() {
    let edges = crate::special_values::edges(SINGLE);
    for exact in edges.iter().flat_map(|x| [1.0 - 1e-9, 1.0, 1.0 + 1e-9].map(|scale| x * scale)) {
        for &got in &edges {
            let found = f32::from_bits(error_bits((got as f32).to_le_bytes(), exact));
            let found = if found.is_nan() { f32::INFINITY } else { found };
            assert_eq!(found, SINGLE.error(got, exact) as f32, "{got:e} for {exact:e}");
        }
    }
}
