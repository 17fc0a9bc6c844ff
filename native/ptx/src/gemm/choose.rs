//! GEMM heuristics: whether to use the tensor cores, how to load the operands, and which tilings to
//! autotune among. An analytic cost model ranks the tilings, so that few need compiling.
//!
//! The model's rates are derived from NVIDIA's descriptions of the chips. Its other factors are
//! guessed.

use rexla_ir::kernel::{Role, Skeleton};
use rexla_ir::{DType, Kernel, Precision};
use rexla_schedule::{Conv, Gemm, Staged};

use super::schedule::Tiling;
use super::{MAX_SCRATCH_BYTES, Schedule, mma, split_k, wgmma};
use crate::builder::VECTOR_BYTES;
use crate::gpu::Isa;
use crate::index::padded;
use crate::tensor::{Generation, Major, Path, Source, Transfer, epilogue_values};
use crate::{Family, Gpu, cost};

/// Derived: without tensor cores, a smaller GEMM still takes no longer than a launch.
const MIN_MULTIPLICATIONS: i64 = 1 << 20;
/// The K of one 16-bit `mma`.
const MIN_DEPTH: i64 = 16;

/// From this size on, and with sides this long, a GEMM uses TF32 and `wgmma`. The size is guessed.
/// The sides are the rows of one instruction.
const LARGE_MULTIPLICATIONS: i64 = 1 << 26;
const MIN_TF32_SIDE: i64 = 16;
const MIN_WGMMA_SIDE: i64 = 64;

/// Packing pays if each packed element is used this often, in a GEMM that outweighs a launch.
/// Guessed.
const MIN_PACKED_USES: i64 = 512;
const PACKED_MULTIPLICATIONS: i64 = 1 << 29;

/// The same for transposing a convolution's buffers, which saves more. Guessed.
const MIN_TRANSPOSED_USES: i64 = 64;

/// The multiplications for each multiprocessor from which a phase split pays, on the tensor cores and
/// off them. Derived: either takes an H100 about 10 µs, as the further launches do.
const PHASED_MULTIPLICATIONS: i64 = 1 << 25;
pub const PHASED_FMA_MULTIPLICATIONS: i64 = 1 << 21;

/// The most variants to autotune, and how far behind the best their estimates may be. Guessed.
const MAX_VARIANTS: usize = 3;
const MAX_SLOWDOWN: f64 = 1.3;

/// The latency of loading a K tile, and the cycles of a tile's prologue and epilogue. Guessed.
const LATENCY_CYCLES: f64 = 800.0;
const TILE_CYCLES: f64 = 1500.0;

/// The schedules worth timing, best first. They differ only in their tiling.
pub fn schedules(kernel: &Kernel, gpu: &Gpu) -> Vec<Schedule> {
    // The whole kernel decides the type, so that a split changes no precision.
    let Some(element) = element(&Gemm::new(kernel), gpu) else {
        return Vec::new();
    };
    let phases = worthwhile_phases(kernel, gpu, PHASED_MULTIPLICATIONS)
        .map(|conv| conv.phases())
        .unwrap_or_default();
    let gemms = phases.iter().filter(|phase| phase.skeleton == Skeleton::Contract);
    let longest = gemms.max_by_key(|phase| phase.extent(Role::Inner));
    let (kernel, phased) = (longest.unwrap_or(kernel), longest.is_some());
    let (kernel, transposed) = lay_out(kernel, element);
    let gemm = Gemm::new(&kernel);
    let transfers =
        [0, 1].map(|side| Source::of_gemm(&gemm, side, element).transfer(Isa::AMPERE.runs_on(gpu)));
    let (generation, tiling) = (Generation::Mma, Tiling::default());
    let (packed, swapped, splits) = ([false; 2], false, 1);
    let plain = Schedule {
        generation,
        element,
        transfers,
        transposed,
        phased,
        packed,
        swapped,
        splits,
        tiling,
    };
    let hopper = for_hopper(&gemm, gpu, plain).map(|it| wgmma::tilings(it, gpu));
    let tiled =
        hopper.filter(|all| !all.is_empty()).unwrap_or_else(|| mma::tilings(&gemm, plain, gpu));

    let timed = |splits: i64| {
        let gemm = &gemm;
        tiled
            .iter()
            .map(move |&it| Schedule { splits, ..it })
            .map(move |it| (cycles(gemm, gpu, &it), it))
    };
    let splits =
        split_k::choose(&gemm, gpu, |splits| timed(splits).map(|it| it.0).fold(f64::MAX, f64::min));
    let mut ranked: Vec<_> = timed(splits).collect();
    ranked.sort_by(|x, y| x.0.total_cmp(&y.0));
    let plausible = ranked.iter().take_while(|it| it.0 <= MAX_SLOWDOWN * ranked[0].0);
    plausible.take(MAX_VARIANTS).map(|it| it.1).collect()
}

/// A convolution with a dilated input, if splitting it into phases saves more than their launches cost.
pub fn worthwhile_phases<'a>(kernel: &'a Kernel, gpu: &Gpu, min_work: i64) -> Option<Conv<'a>> {
    let gemm = Gemm::new(kernel);
    let is_large = gemm.multiplications() >= min_work * i64::from(gpu.multiprocessors);
    Conv::dilated(gemm).filter(|_| is_large)
}

/// The kernel with its `Inner` axes ordered so that the operands load in the widest vectors. The
/// compiler's order follows only the largest operand, which in a convolution may be either.
pub fn order_depth(kernel: &Kernel, element: DType) -> Kernel {
    let load_cost = |kernel: &Kernel| -> i64 {
        let gemm = Gemm::new(kernel);
        let transfers = [0, 1].map(|side| Source::of_gemm(&gemm, side, element).transfer(true));
        // The operand with the longer side is the more worth copying well.
        let steps =
            transfers.map(|it| 8 / it.width * if it.path == Path::Registers { 2 } else { 1 });
        steps[0] * gemm.sides[0] + steps[1] * gemm.sides[1]
    };
    let inner = kernel.axes_with(Role::Inner).iter().rev();
    let orders = inner.map(|axis| Gemm::new(kernel).with_fastest_depth(axis));
    orders.min_by_key(load_cost).unwrap_or_else(|| kernel.clone())
}

/// The type in which the tensor cores would take the operands.
fn element(gemm: &Gemm, gpu: &Gpu) -> Option<DType> {
    let work = gemm.multiplications();
    if gpu.max_family == Family::Fma || gemm.accumulator() != DType::F32 || gemm.depth < MIN_DEPTH {
        return None;
    }
    if let Some(narrow) = gemm.narrow_type() {
        let isa = if narrow == DType::F16 { Isa::TURING } else { Isa::AMPERE };
        return (isa.runs_on(gpu) && work >= MIN_MULTIPLICATIONS).then_some(narrow);
    }
    let is_large =
        work >= LARGE_MULTIPLICATIONS && gemm.sides.iter().all(|&side| side >= MIN_TF32_SIDE);
    let may_round = gemm.precision == Precision::Default;
    (is_large && may_round && Isa::AMPERE.runs_on(gpu)).then_some(DType::F32)
}

/// The kernel with its depth in order, and whether it reads transposed buffers for the sake of vectors.
fn lay_out(kernel: &Kernel, element: DType) -> (Kernel, bool) {
    let has_vectors = |kernel: &Kernel| {
        let transfers =
            [0, 1].map(|side| Source::of_gemm(&Gemm::new(kernel), side, element).transfer(true));
        transfers
            .iter()
            .all(|it| it.path == Path::CpAsync && it.width * element.bytes() as i64 == VECTOR_BYTES)
    };
    let (plain, work) = (order_depth(kernel, element), Gemm::new(kernel).multiplications());
    if work >= PACKED_MULTIPLICATIONS
        && !has_vectors(&plain)
        && let Some(Staged { kernel: transposed, .. }) = Gemm::new(kernel).with_channels_last()
    {
        let limit = (work / MIN_TRANSPOSED_USES).min(MAX_SCRATCH_BYTES / element.bytes() as i64);
        let added = &transposed.buffers[kernel.buffers.len()..];
        let has_window = kernel.axes_with(Role::Inner).iter().count() > 1;
        let transposed = order_depth(&transposed, element);
        if has_window && added.iter().all(|it| it.elements <= limit) && has_vectors(&transposed) {
            return (transposed, true);
        }
    }
    (plain, false)
}

/// The schedule for `wgmma`, if it applies. A single producer warpgroup keeps up only with TMA or
/// 16-byte `cp.async`. For TF32 the instruction's right operand must also be K-major, and only TMA
/// can round it on the way.
fn for_hopper(gemm: &Gemm, gpu: &Gpu, plain: Schedule) -> Option<Schedule> {
    let (element, work) = (plain.element, gemm.multiplications());
    let is_large =
        work >= LARGE_MULTIPLICATIONS && gemm.sides.iter().all(|&side| side >= MIN_WGMMA_SIDE);
    if !is_large || !Isa::HOPPER.runs_on(gpu) {
        return None;
    }
    let width = VECTOR_BYTES / element.bytes() as i64;
    // The operand's transfer, and how many elements must be packed for it.
    let transfer = |side: usize, is_strict: bool| {
        let source = Source::of_gemm(gemm, side, element);
        let major = if is_strict { Major::K } else { plain.transfers[side].major };
        let [tma, cp_async] =
            [Path::Tma, Path::CpAsync].map(|path| Transfer { path, major, width });
        if source.allows(tma) {
            return Some((tma, 0));
        }
        if !is_strict && source.allows(cp_async) {
            return Some((cp_async, 0));
        }
        let elements = (gemm.batches() * gemm.sides[side]).saturating_mul(gemm.depth);
        let pays = gemm.sides[1 - side] >= MIN_PACKED_USES && work >= PACKED_MULTIPLICATIONS;
        let fits = elements <= MAX_SCRATCH_BYTES / element.bytes() as i64;
        // Quantised weights are never written out as floats.
        (pays && fits && gemm.can_pack(side) && source.quantized().is_none())
            .then_some((tma, elements))
    };
    let is_tf32 = element == DType::F32;
    let oriented = |swapped: bool| {
        let chosen = [transfer(0, is_tf32 && swapped)?, transfer(1, is_tf32 && !swapped)?];
        let (transfers, packed) = (chosen.map(|it| it.0), chosen.map(|it| it.1 > 0));
        Some((
            chosen[0].1 + chosen[1].1,
            Schedule { generation: Generation::Wgmma, transfers, packed, swapped, ..plain },
        ))
    };
    [false, true].into_iter().filter_map(oriented).min_by_key(|it| it.0).map(|it| it.1)
}

/// An estimate of the cycles that the GEMM's own launch takes.
fn cycles(gemm: &Gemm, gpu: &Gpu, schedule: &Schedule) -> f64 {
    let Tiling { block, depth, stages, resident, .. } = schedule.tiling;
    let waves = split_k::waves(gemm.tiles(block) * schedule.splits, gpu);
    let together = waves.min(resident);
    let (size, results) = (schedule.element.bytes() as f64, (block[0] * block[1]) as f64);

    // What a multiprocessor does in a cycle: 16-bit multiply-adds, and bytes from the L2 cache.
    let (rate, bandwidth) = match (schedule.generation, gpu.capability) {
        (Generation::Wgmma, _) => (2048.0, 56.0),
        (_, (9 | 10, _)) => (1300.0, 56.0),
        (_, (8, 0)) => (1024.0, 36.0),
        _ => (384.0, 20.0),
    };
    let warps = schedule.tiling.warp_tile_count()
        * if schedule.generation == Generation::Wgmma { 4 } else { 1 };
    // Each of the four warp schedulers needs a warp, and a second one to hide its latency.
    let stall_factor = match warps * together {
        8.. => 1.0,
        few => 1.2 * 4.0 / few.min(4) as f64,
    };
    let [rows, columns] = schedule.orient(schedule.tiling.warp_tile());
    let read = match schedule.generation {
        Generation::Mma => rows + columns,
        Generation::Wgmma => rows + rows / 64 * columns,
    };
    let shared = (schedule.tiling.warp_tile_count() * read) as f64 * size / 128.0;
    let fetched = (block[0] + block[1]) as f64 * size / bandwidth;
    let instructions = |side: usize| match schedule.transfers[side] {
        Transfer { path: Path::Tma, .. } => 0.0,
        Transfer { path: Path::CpAsync, width, .. } => block[side] as f64 * 6.0 / width as f64,
        Transfer { width, .. } => block[side] as f64 * (10.0 / width as f64 + 1.0),
    };
    let busy = (results * size / 2.0 / rate * stall_factor).max(shared).max(fetched)
        + (shared + fetched) / 16.0
        + (instructions(0) + instructions(1)) / 128.0;
    let ahead = if schedule.uses(Path::Registers) { 1 } else { stages - 1 };
    let term = busy.max(LATENCY_CYCLES / (ahead * depth * together) as f64);

    let terms = padded(gemm.terms_in(schedule.splits), depth);
    let each = if schedule.splits > 1 {
        0
    } else {
        cost::operations(gemm.kernel, epilogue_values(gemm.kernel))
    };
    let ending = TILE_CYCLES + results * (8 + each / 2) as f64 / 128.0;
    waves as f64 * (terms as f64 * term + ending / together as f64)
}
