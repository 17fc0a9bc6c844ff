//! Times graph files on the CPU, with seeded random inputs:
//! `cargo run --release -p rexla-cpu --example time FILE... [threads=N] [ms=N] [integers=N] [brief]`.
//!
//! Each figure is the best of the runs that fit in `ms`. On one thread, the default, it is processor
//! time, and on more it is the time on the clock. `brief` leaves out the lines for single kernels.
//! Integer inputs are below `integers`, by default 1,000.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rexla_cpu::{CpuDevice, Options};
use rexla_ir::plan::Step;
use rexla_ir::{Literal, Number, Plan, TensorType};
use rexla_runtime::{Address, Client, CodeCache, Device, Program, Progress, Run};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Elements after which an input repeats. It is prime, so that rows differ.
const PERIOD: usize = 1_000_003;

struct Stopwatch {
    clock: libc::clockid_t,
    budget: f64,
}

impl Stopwatch {
    fn now(&self) -> f64 {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes only `time`.
        unsafe { libc::clock_gettime(self.clock, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
    }

    /// Seconds for one call. Short calls are timed in batches, since reading the clock is slow.
    fn best(&self, share: f64, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
        let (began, mut best, mut batch, mut rounds) = (self.now(), f64::MAX, 1, 0);
        while rounds < 3 || self.now() - began < self.budget * share {
            let start = self.now();
            (0..batch).try_for_each(|_| call())?;
            match self.now() - start {
                ..200e-6 => batch *= 2,
                taken => (best, rounds) = (best.min(taken / f64::from(batch)), rounds + 1),
            }
        }
        Ok(best)
    }
}

/// Floats from -1 to 1, and integers below `integers` or as many of those as the type holds.
fn random(rng: &mut Rng, ty: &TensorType, integers: usize) -> Vec<u8> {
    let (dtype, bytes) = (ty.dtype.real(), ty.bytes() as usize);
    let mut data = Vec::with_capacity(bytes);
    while data.len() < bytes.min(PERIOD * dtype.bytes()) {
        let number = match dtype.is_float() {
            true => Number::Float(rng.f64() * 2.0 - 1.0),
            false => Number::Int(rng.i128(0..integers as i128)),
        };
        data.extend(&Literal::new(dtype, number).bits.to_le_bytes()[..dtype.bytes()]);
    }
    while data.len() < bytes {
        data.extend_from_within(..data.len().min(bytes - data.len()));
    }
    data
}

/// Times each kernel alone, on buffers of its own, so what fits in a cache is found there.
fn time_kernels(device: &CpuDevice, plan: &Plan, watch: &Stopwatch, integers: usize) -> Result<()> {
    let mut rng = Rng::with_seed(2);
    for (fused, launches) in plan.kernels.iter().zip(plan.launches()) {
        let kernel = &fused.kernel;
        let programs = device.load(std::slice::from_ref(kernel), &CodeCache::Off)?;
        let program: &dyn Program = &*programs[0];
        let (mut buffers, mut sizes): (Vec<Address>, _) = (Vec::new(), Vec::new());
        let types = kernel.buffers.iter().map(|it| TensorType::new(it.dtype, &[it.elements]));
        let scratch = (program.scratch_bytes() > 0).then(|| vec![0; program.scratch_bytes() as _]);
        for data in types.map(|ty| random(&mut rng, &ty, integers)).chain(scratch) {
            let start = device.reserve(data.len() as u64 + 4096)?.ok_or("out of memory")?;
            // Buffers that all began on a page would compete for the same sets of the cache.
            let at = start + (buffers.len() as u64 * 5 % 16) * 256;
            // SAFETY: the region has room for the data after the offset, and is this loop's own.
            unsafe { device.write(at, &data)? };
            buffers.push(at);
            sizes.push((start, data.len() as u64 + 4096));
        }
        // SAFETY: each buffer has the kernel's size for it, and nothing else uses them.
        let launch = || Ok(unsafe { program.launch(&buffers) }?);
        let seconds = watch.best((4.0 / plan.kernels.len() as f64).min(1.0), launch)?;
        // SAFETY: the regions came from `reserve`, and their last launch has ended.
        sizes.into_iter().for_each(|(start, bytes)| unsafe { device.release(start, bytes) });
        let extents: Vec<i64> = kernel.axes.iter().map(|axis| axis.extent).collect();
        println!(
            "{:12.3} µs {:7.1} GB/s {:7.1} GFLOP/s {launches:4} x {} {extents:?}: {:.80}",
            seconds * 1e6,
            (kernel.bytes_read() + kernel.bytes_written()) as f64 / seconds / 1e9,
            kernel.flops() as f64 / seconds / 1e9,
            kernel.skeleton,
            fused.ops.join(" "),
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let number = |key: &str, default: usize| {
        arguments.iter().find_map(|it| it.strip_prefix(key)).map_or(Ok(default), str::parse)
    };
    let (threads, integers) = (number("threads=", 1)?, number("integers=", 1000)?.max(1));
    let clock = if threads == 1 { libc::CLOCK_THREAD_CPUTIME_ID } else { libc::CLOCK_MONOTONIC };
    let watch = Stopwatch { clock, budget: number("ms=", 100)? as f64 * 1e-3 };
    let device = Arc::new(CpuDevice::new(Options { level: None, threads: Some(threads) })?);
    for file in arguments.iter().filter(|argument| argument.ends_with(".graph")) {
        let client = Client::new(device.clone());
        let module = Arc::new(rexla_ir::syntax::parse(&std::fs::read_to_string(file)?)?);
        let start = watch.now();
        let executable = client.compile(&module)?;
        let (compiling, plan) = (watch.now() - start, executable.plan());
        if !has("brief") {
            time_kernels(&device, plan, &watch, integers)?;
        }
        let mut rng = Rng::with_seed(1);
        let inputs =
            plan.inputs.iter().map(|input| client.upload(&random(&mut rng, &input.ty, integers)));
        let inputs = inputs.collect::<rexla_runtime::Result<Vec<_>>>()?;
        let seconds = watch.best(1.0, || {
            let mut run = Run::new(executable.clone(), inputs.clone())?;
            match run.advance(Duration::from_secs(3600))? {
                Progress::Done(_) => Ok(()),
                _ => Err("the graph calls the host, or does not end".into()),
            }
        })?;
        let routines = plan.steps().filter(|step| matches!(step, Step::Routine { .. })).count();
        println!(
            "{:12.3} µs for {file}, with {routines} routines; compiled in {:.0} µs",
            seconds * 1e6,
            compiling * 1e6
        );
    }
    Ok(())
}
