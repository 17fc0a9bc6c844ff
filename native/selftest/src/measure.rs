//! A few rates by the host's clock, to tell a card that works slowly from one that works.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rexla_cuda::{CudaDevice, Driver};
use rexla_runtime::{Client, CodeCache, Result};

use crate::case::{Case, Size};
use crate::data::{self, Fill};
use crate::execute::enqueue;
use crate::families::attention::Heads;

/// Calls are doubled until a sample lasts this long, so that its one wait counts for little.
const SAMPLE: Duration = Duration::from_millis(100);
const SAMPLES: usize = 3;

/// Inputs repeat after this many elements. They are random, as zeros would let a card clock higher.
const PATTERN: i64 = 1 << 16;

pub struct Measurement {
    pub name: String,
    pub unit: &'static str,
    /// The bytes or operations of one call, in the unit. `None` for a time.
    amount: Option<f64>,
    work: Work,
    size: Size,
}

enum Work {
    Upload(usize),
    Download(usize),
    /// Calls that follow each other with no wait.
    Calls(Case),
    /// Calls whose result is read each time.
    RoundTrips(Case),
}

pub fn measurements(size: Size) -> Vec<Measurement> {
    // A copy and a GEMV pass over 256 MiB, which no card's L2 cache holds.
    let side: i64 = if size == Size::Full { 4096 } else { 32 };
    let (elements, wide, deep) = (4 * side * side, 4 * side, 2 * side);
    let new = |name, unit, amount, work| Measurement { name, unit, amount, work, size };
    let bytes = |name, count: i64, work| new(name, "GB/s", Some(count as f64 / 1e9), work);
    let flops =
        |name, count: i64, case| new(name, "TFLOP/s", Some(count as f64 / 1e12), Work::Calls(case));
    let negate = |count| Case::bitwise(format!("%x: f32[{count}]"), "%y = negate %x");
    let dot = |t: &str, [m, k, n]: [i64; 3], precision: &str| {
        let statement = format!("%y = dot %a, %b left=[1] right=[0] precision={precision}");
        Case::bitwise(format!("%a: {t}[{m},{k}], %b: {t}[{k},{n}]"), &statement)
    };
    let gemm = |t, precision| {
        let name = format!("GEMM {t} {side}x{side}x{side}, {precision} precision");
        flops(name, 2 * side.pow(3), dot(t, [side; 3], precision))
    };
    let heads = Heads { heads: 16, ..Heads::new("f16", [side, side], 128) };
    vec![
        bytes("copy on the card".into(), 8 * elements, Work::Calls(negate(elements))),
        bytes("copy to the card".into(), elements, Work::Upload(elements as usize)),
        bytes("copy from the card".into(), elements, Work::Download(elements as usize)),
        gemm("f16", "default"),
        gemm("f32", "default"),
        gemm("f32", "highest"),
        bytes(
            format!("GEMV f16 1x{deep}x{wide}"),
            2 * deep * wide,
            Work::Calls(dot("f16", [1, deep, wide], "default")),
        ),
        flops(
            format!("attention f16, {side} tokens, 16 heads of 128"),
            4 * 16 * 128 * side * side,
            heads.case(),
        ),
        new("launch, queued".into(), "us", None, Work::Calls(negate(16))),
        new("launch and read".into(), "us", None, Work::RoundTrips(negate(16))),
    ]
}

impl Measurement {
    /// The figure, in [`Measurement::unit`], on a device like the user's but for the disk cache.
    pub fn take(&self, driver: &Arc<Driver>, ordinal: usize) -> Result<f64> {
        let client = Client::new(Arc::new(CudaDevice::open(driver, ordinal)?));
        let seconds = match &self.work {
            Work::Upload(bytes) => {
                let data = vec![1; *bytes];
                self.time(&client, || client.upload(&data).map(drop))
            }
            Work::Download(bytes) => {
                let mut data = vec![1; *bytes];
                let buffer = client.upload(&data)?;
                self.time(&client, || buffer.read(0, &mut data))
            }
            Work::Calls(case) | Work::RoundTrips(case) => {
                let code = client.compile_with(&case.module()?, &CodeCache::Off)?;
                let inputs = code.plan().inputs.iter().map(|it| client.upload(&noise(&it.ty)));
                let inputs = inputs.collect::<Result<Vec<_>>>()?;
                self.time(&client, || match (enqueue(&code, &inputs)?, &self.work) {
                    (outputs, Work::RoundTrips(_)) => outputs[0].to_vec().map(drop),
                    _ => Ok(()),
                })
            }
        }?;
        Ok(self.amount.map_or(seconds * 1e6, |amount| amount / seconds))
    }

    /// The seconds of a call, in the best sample. Finding the number of calls is the warm-up.
    fn time(&self, client: &Client, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
        let mut sample = |calls: u32| -> Result<Duration> {
            let started = Instant::now();
            (0..calls).try_for_each(|_| call())?;
            client.synchronize().map(|()| started.elapsed())
        };
        sample(1)?;
        let mut calls = 1;
        while self.size == Size::Full && sample(calls)? < SAMPLE {
            calls *= 2;
        }
        let best =
            (0..SAMPLES).try_fold(Duration::MAX, |best, _| sample(calls).map(|it| it.min(best)));
        Ok(best?.as_secs_f64() / f64::from(calls))
    }
}

fn noise(ty: &rexla_ir::TensorType) -> Vec<u8> {
    let pattern = rexla_ir::TensorType::new(ty.dtype, &[PATTERN]);
    let pattern = data::tensor(&mut fastrand::Rng::with_seed(1), &pattern, Fill::Digits(24));
    let mut all = pattern.repeat((ty.bytes() as usize).div_ceil(pattern.len()));
    all.truncate(ty.bytes() as usize);
    all
}
