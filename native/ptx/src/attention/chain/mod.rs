//! Back-to-back GEMMs, which are the backward pass of FlashAttention-2: a block takes a tile of rows
//! through all the columns, computes their scores again, and adds up the weights made of those.
//!
//! Every sum is over the columns, so each result has one owner and no atomics are needed. The rows are
//! the queries in the kernel for `dQ`, and the keys in the one for `dK` and `dV`.

mod block;
mod choose;
mod fma;
mod mma;
mod probe;
mod problem;
mod schedule;
mod staging;

use rexla_ir::Kernel;

pub use self::choose::schedules;
pub use self::probe::probe;
use self::problem::Problem;
pub use self::schedule::Schedule;
use super::masking;
use crate::body::Body;
use crate::builder::Builder;
use crate::variant::{Kind, Variant};
use crate::{Emitted, Error, Family, Gpu, Options};

pub fn emit(kernel: &Kernel, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    let mut problem = Problem::new(kernel);
    if problem.sums.iter().any(|sum| sum.is_transposed) {
        return Err(Error("a GEMM chain on the GPU can sum only over its columns".into()));
    }
    let schedule = match options.variant {
        _ if options.portable => None,
        Some(Variant(Kind::Chain(schedule))) => Some(schedule.verify(&problem, gpu)?),
        _ => schedules(kernel, gpu).into_iter().next(),
    };
    let family = if schedule.is_some() { Family::Mma } else { Family::Fma };
    problem.skipped = problem.skippable_mask().filter(|_| masking::pays(kernel, family, options));
    let builder = Builder::new(*gpu, options);
    let body = Body::new(&builder, kernel);
    let (staging, name) = match &schedule {
        Some(schedule) => (mma::emit(&body, &problem, schedule), "mma"),
        None => (fma::emit(&body, &problem), "fma"),
    };
    let launch = builder.finish(format!("rexla_chain_{name}"), staging.grid(&problem))?;
    let mut emitted = Emitted::from(launch);
    if let (Some(tiles), Some(mask)) = (problem.empty_tiles(&staging), problem.skipped) {
        tiles.prepend(&mut emitted, gpu, options, |it| masking::of_chain(&problem, mask, it))?;
    }
    Ok(emitted)
}
