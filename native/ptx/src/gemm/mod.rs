//! Tiled GEMMs and implicit-GEMM convolutions. A block computes one tile of the result, and walks
//! along K (the *depth*) a K tile at a time, so that each element in shared memory is used many
//! times.
//!
//! `choose` picks a [`Schedule`] for the tensor cores, which `mma` or `wgmma` emits. Without one,
//! `fma` does. The rewrites of `rexla_schedule` add launches around that: a phase split, a layout
//! change or packing before it, and the reduction of a split-K after it.

mod choose;
mod fma;
mod mma;
mod probe;
mod raster;
mod schedule;
mod split_k;
mod wgmma;

use rexla_ir::Kernel;
use rexla_ir::kernel::{Buffer, Role};
use rexla_schedule::{Conv, Gemm, SplitK, Staged};

pub use self::choose::schedules;
pub use self::probe::probe;
pub use self::schedule::Schedule;
use crate::body::Body;
use crate::builder::Builder;
use crate::index::padded;
use crate::tensor::Generation;
use crate::variant::{Kind, Variant};
use crate::{Argument, Emitted, Error, Gpu, Launch, Options, emit_with};

/// With M or N this short, a GEMM is a memory-bound GEMV and runs as a reduction. Guessed.
const MAX_UNTILED_SIDE: i64 = 8;

/// The most scratch memory for one packed operand, or for split-K's partial sums. Guessed.
const MAX_SCRATCH_BYTES: i64 = 512 << 20;

/// As for a kernel's own buffers.
const SCRATCH_ALIGNMENT: u64 = 256;

pub fn is_worth_tiling(kernel: &Kernel) -> bool {
    kernel.extent(Role::Left).min(kernel.extent(Role::Right)) > MAX_UNTILED_SIDE
}

pub fn emit(kernel: &Kernel, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    let schedule = match options.variant {
        _ if options.portable => None,
        Some(Variant(Kind::Gemm(schedule))) => Some(schedule),
        _ => schedules(kernel, gpu).into_iter().next(),
    };
    let conv = match schedule {
        Some(schedule) => Conv::dilated(Gemm::new(kernel)).filter(|_| schedule.phased),
        None => choose::worthwhile_phases(kernel, gpu, choose::PHASED_FMA_MULTIPLICATIONS)
            .filter(|_| !options.portable),
    };
    let options = Options { variant: None, ..options };
    let Some((skipped, phases)) = conv.map(|conv| conv.exact_phases()) else {
        return emit_whole(kernel, gpu, options, schedule);
    };
    // A phase of zeros, or of one tap, may not suit the schedule of the longest.
    let phase = |phase| {
        emit_whole(phase, gpu, options, schedule.filter(|it| it.prepare(phase, gpu).is_ok()))
    };
    let stages =
        skipped.iter().map(|it| emit_with(it, gpu, options)).chain(phases.iter().map(phase));
    Ok(chain(stages.collect::<Result<_, _>>()?, kernel.buffers.len(), &phases[0].buffers))
}

fn emit_whole(
    original: &Kernel,
    gpu: &Gpu,
    options: Options,
    schedule: Option<Schedule>,
) -> Result<Emitted, Error> {
    let Staged { before, kernel } = match &schedule {
        Some(schedule) => schedule.prepare(original, gpu)?,
        None => Staged { before: Vec::new(), kernel: original.clone() },
    };
    let whole = Gemm::new(&kernel);
    let splits = match &schedule {
        Some(schedule) => schedule.splits,
        None if options.portable => 1,
        None => fma::splits(&whole, gpu),
    };
    let split = (splits > 1).then(|| whole.split_k(splits));
    let gemm = split.as_ref().map_or(whole, SplitK::partial);
    crate::verify(gemm.kernel)?;

    let builder = Builder::new(*gpu, options);
    let body = Body::new(&builder, gemm.kernel);
    let (grid, name) = match &schedule {
        None => (fma::emit(&body, &gemm), "contract"),
        Some(it) if it.generation == Generation::Mma => (mma::emit(&body, &gemm, it), "mma"),
        Some(it) => (wgmma::emit(&body, &gemm, it), "wgmma"),
    };
    let (block, depth) =
        schedule.map_or_else(|| fma::tile_extents(&gemm), |it| (it.tiling.block, it.tiling.depth));
    let factors = [gemm.tiles(block), block[0], block[1], padded(gemm.terms(), depth)];
    let tile_multiplications = factors.into_iter().fold(1, i64::saturating_mul) as u64;
    let own = builder.finish(format!("rexla_{name}"), grid);
    let own = own.map(|launch| Emitted::from(Launch { tile_multiplications, ..launch }));
    let plain = |kernel| emit_with(kernel, gpu, options);
    let stages =
        before.iter().map(plain).chain([own]).chain(split.iter().map(|it| plain(&it.join)));
    Ok(chain(stages.collect::<Result<_, _>>()?, original.buffers.len(), &gemm.kernel.buffers))
}

/// Runs `stages` in order, with those of `buffers` past the first `real` in scratch memory.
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
