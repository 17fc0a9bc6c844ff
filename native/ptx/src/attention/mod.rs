//! Fused attention in the manner of FlashAttention: a block takes a tile of queries through the
//! keys with an online softmax, so the matrix of scores never reaches global memory.
//!
//! A few queries go to `decode`. For more, `choose` picks a [`Schedule`] for the tensor cores,
//! which `mma` or `wgmma` emits, and without one `fma` does. If the blocks would be too few for the
//! card, the keys are split among more (split-KV), and a second launch merges the splits in a fixed
//! order.
//!
//! Under a mask, two launches of `masking` come first, and find the tiles that can be skipped.
//! A decoding step needs no launch for that: each block finds its own `padding`.
//! `chain` has the kernels of the gradient, and `training` what those and this one agree on.

mod block;
pub mod chain;
mod choose;
mod decode;
mod fma;
mod fragments;
mod logit;
mod mainloop;
mod masking;
mod mma;
mod padding;
mod partials;
mod probe;
mod problem;
mod schedule;
mod scores;
mod simt;
mod softmax;
mod statistics;
mod strips;
mod training;
mod wgmma;

use rexla_ir::Kernel;
use rexla_schedule::Attention;

pub use self::choose::schedules;
pub use self::probe::probe;
use self::problem::Problem;
pub use self::schedule::Schedule;
pub use self::training::SharedScores;
use crate::body::Body;
use crate::builder::Builder;
use crate::tensor::Generation;
use crate::variant::{Kind, Variant};
use crate::{Emitted, Error, Family, Gpu, Options};

pub fn emit(kernel: &Kernel, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    let kernel = &Attention::new(kernel).with_groups_as_rows();
    let mut problem = Problem::new(kernel);
    let schedule = match options.variant {
        _ if options.portable => None,
        Some(Variant(Kind::Attention(schedule))) => Some(schedule.verify(&problem, gpu)?),
        _ => schedules(kernel, gpu).into_iter().next(),
    };
    let decodes = problem.rows <= decode::MAX_ROWS && !problem.is_training();
    let family = schedule.map_or(Family::Fma, |it| it.generation.family());
    problem.skips = !decodes
        && problem.decoding_padding().is_none()
        && problem.masked_logit_rises().is_some()
        && masking::pays(kernel, family, options);
    let builder = Builder::new(*gpu, options);
    let body = Body::new(&builder, kernel);
    let (partition, name) = match &schedule {
        Some(it) if it.generation == Generation::Mma => (mma::emit(&body, &problem, it), "mma"),
        Some(it) => (wgmma::emit(&body, &problem, it), "wgmma"),
        None if decodes => (decode::emit(&body, &problem), "decode"),
        None => (fma::emit(&body, &problem), "fma"),
    };
    let mut emitted =
        Emitted::from(builder.finish(format!("rexla_attention_{name}"), partition.grid(&problem))?);
    if partition.splits > 1 {
        let builder = Builder::new(*gpu, options);
        let grid = partials::join(&Body::new(&builder, kernel), &problem, partition.splits);
        emitted.launches.push(builder.finish("rexla_attention_join".into(), grid)?);
        emitted.scratch_bytes = problem.partials_bytes(&partition) as u64;
    }
    if let Some(tiles) = problem.empty_tiles(&partition) {
        tiles.prepend(&mut emitted, gpu, options, |it| masking::of_attention(&problem, it))?;
    }
    Ok(emitted)
}
