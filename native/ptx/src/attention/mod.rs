//! Attention by online softmax: a block takes some queries through the keys, and stores no score.
//!
//! A few queries go to `decode`. For more, `choose` picks a [`Schedule`] for the tensor cores, which
//! `mma` or `wgmma` writes, and without one `fma` does. If the blocks would be too few for the card,
//! the keys are cut into parts, and a second launch joins those in a fixed order.

mod block;
mod choose;
mod decode;
mod fma;

mod logit;
mod mma;
mod partials;
mod probe;
mod problem;
mod schedule;
mod softmax;
mod strips;
mod sweep;
mod wgmma;

use rexla_ir::Kernel;
use rexla_schedule::Attention;

pub use self::choose::schedules;
pub use self::probe::probe;
use self::problem::Problem;
pub use self::schedule::Schedule;
use crate::body::Body;
use crate::builder::Builder;
use crate::tensor::Generation;
use crate::variant::{Kind, Variant};
use crate::{Emitted, Error, Gpu, Options};

pub fn emit(kernel: &Kernel, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    let kernel = &Attention::new(kernel).with_groups_as_rows();
    let problem = Problem::new(kernel);
    let schedule = match options.variant {
        _ if options.portable => None,
        Some(Variant(Kind::Attention(schedule))) => Some(schedule.verify(&problem, gpu)?),
        _ => schedules(kernel, gpu).into_iter().next(),
    };
    let builder = Builder::new(*gpu, options);
    let body = Body::new(&builder, kernel);
    let (cut, name) = match &schedule {
        Some(it) if it.generation == Generation::Mma => (mma::emit(&body, &problem, it), "mma"),
        Some(it) => (wgmma::emit(&body, &problem, it), "wgmma"),
        None if problem.rows <= decode::MOST_ROWS => (decode::emit(&body, &problem), "decode"),
        None => (fma::emit(&body, &problem), "fma"),
    };
    let mut emitted =
        Emitted::from(builder.finish(format!("rexla_attention_{name}"), cut.grid(&problem))?);
    if cut.parts > 1 {
        let builder = Builder::new(*gpu, options);
        let grid = partials::join(&Body::new(&builder, kernel), &problem, cut.parts);
        emitted.launches.push(builder.finish("rexla_attention_join".into(), grid)?);
        emitted.scratch_bytes = partials::bytes(&problem, cut.parts * problem.all_rows()) as u64;
    }
    Ok(emitted)
}
