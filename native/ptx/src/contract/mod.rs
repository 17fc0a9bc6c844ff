//! Products and convolutions: a block computes a tile of the results from slabs of both operands.
//!
//! `choose` picks a [`Schedule`] for the tensor cores, which `mma` or `wgmma` writes. Without one,
//! `fma` does. Around that launch, `channels` and `derive` make ordinary kernels that lay an operand
//! out anew before it, or join the parts of a split sum after it.

mod channels;
mod choose;
mod derive;
mod fma;
mod mma;
mod probe;
mod product;
mod schedule;
mod split;
mod wgmma;

use rexla_ir::Kernel;
use rexla_ir::kernel::{Buffer, Role};

pub use self::choose::schedules;
pub use self::probe::probe;
use self::product::Product;
pub use self::schedule::Schedule;
use crate::body::Body;
use crate::builder::Builder;
use crate::tensor::Generation;
use crate::variant::{Kind, Variant};
use crate::{Argument, Emitted, Error, Gpu, Options, emit_with};

/// A product with a side this short is bound by memory, and runs as a reduction.
const LONGEST_UNTILED_SIDE: i64 = 8;

/// The most working memory for one packed operand, or for the parts of a sum.
const MOST_SCRATCH_BYTES: i64 = 512 << 20;

/// As for a kernel's own buffers.
const SCRATCH_ALIGNMENT: u64 = 256;

pub fn is_worth_tiling(kernel: &Kernel) -> bool {
    kernel.extent(Role::Left).min(kernel.extent(Role::Right)) > LONGEST_UNTILED_SIDE
}

pub fn emit(original: &Kernel, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    let schedule = match options.variant {
        _ if options.portable => None,
        Some(Variant(Kind::Product(schedule))) => Some(schedule),
        _ => schedules(original, gpu).into_iter().next(),
    };
    let plain = Options { variant: None, ..options };
    let (mut kernel, mut stages) = (original.clone(), Vec::new());
    if let Some(schedule) = &schedule {
        let maps;
        (kernel, maps) = schedule.prepare(original, gpu)?;
        stages = maps.iter().map(|map| emit_with(map, gpu, plain)).collect::<Result<_, _>>()?;
    }
    let parts = match &schedule {
        Some(schedule) => schedule.parts,
        None if options.portable => 1,
        None => fma::parts(&Product::new(&kernel, 1), gpu),
    };
    let join = (parts > 1).then(|| derive::split(&mut kernel, parts));

    let builder = Builder::new(*gpu, options);
    let (body, product) = (Body::new(&builder, &kernel), Product::new(&kernel, parts));
    let (grid, name) = match &schedule {
        None => (fma::emit(&body, &product), "contract"),
        Some(it) if it.generation == Generation::Mma => (mma::emit(&body, &product, it), "mma"),
        Some(it) => (wgmma::emit(&body, &product, it), "wgmma"),
    };
    stages.push(builder.finish(format!("rexla_{name}"), grid)?.into());
    if let Some(join) = join {
        stages.push(emit_with(&join, gpu, plain)?);
    }
    Ok(chain(stages, original.buffers.len(), &kernel.buffers))
}

/// Runs `stages` in order, with those of `buffers` past the first `real` in working memory.
fn chain(stages: Vec<Emitted>, real: usize, buffers: &[Buffer]) -> Emitted {
    let (mut starts, mut end) = (Vec::new(), 0u64);
    for buffer in &buffers[real..] {
        starts.push(end.next_multiple_of(SCRATCH_ALIGNMENT));
        end = starts[starts.len() - 1] + buffer.elements as u64 * buffer.dtype.bytes() as u64;
    }
    let own = end.next_multiple_of(SCRATCH_ALIGNMENT);
    let needs = stages.iter().filter(|stage| stage.scratch_bytes > 0);
    let scratch_bytes = needs.map(|stage| own + stage.scratch_bytes).fold(end, u64::max);
    let mut launches: Vec<_> = stages.into_iter().flat_map(|stage| stage.launches).collect();
    for argument in launches.iter_mut().flat_map(|launch| &mut launch.arguments) {
        let argument = match argument {
            Argument::TensorMap(map) => &mut map.base,
            other => other,
        };
        match *argument {
            Argument::Buffer(at) if at >= real => *argument = Argument::Scratch(starts[at - real]),
            Argument::Scratch(offset) => *argument = Argument::Scratch(own + offset),
            _ => {}
        }
    }
    Emitted { launches, scratch_bytes }
}
