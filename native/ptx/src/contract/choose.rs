//! Whether a product runs on the tensor cores, how its operands get there, and which tilings to try.
//!
//! The estimates only rank. Their constants are rough figures from NVIDIA's descriptions of the chips.

use rexla_ir::kernel::Role;
use rexla_ir::{DType, Kernel, Precision};
use rexla_schedule::{Conv, Gemm, Staged};

use super::schedule::Tiling;
use super::{MOST_SCRATCH_BYTES, Schedule, mma, split, wgmma};
use crate::builder::VECTOR_BYTES;
use crate::gpu::Isa;
use crate::index::padded;
use crate::tensor::{Feed, Generation, Major, Path, Source, epilogue};
use crate::{Family, Gpu, cost};

/// Smaller products take no longer than a launch without tensor cores.
const FEWEST_MULTIPLICATIONS: i64 = 1 << 20;
const SHALLOWEST: i64 = 16;

/// What makes a product large, for TF32 and for Hopper's instructions.
const LARGE: i64 = 1 << 26;
const SHORTEST_TF32_SIDE: i64 = 16;
const SHORTEST_WGMMA_SIDE: i64 = 64;

/// Packing pays if each packed element is used this often, in a product that outweighs a launch.
const PACKED_USES: i64 = 512;
const PACKED_MULTIPLICATIONS: i64 = 1 << 29;

/// The same for transposing a convolution's buffers, which saves more.
const TRANSPOSED_USES: i64 = 64;

/// The multiplications for each multiprocessor from which a phase split pays, on the tensor cores and
/// off them. Derived: either takes an H100 about 10 µs, as the further launches do.
const PHASED_MULTIPLICATIONS: i64 = 1 << 25;
pub const PHASED_FMA_MULTIPLICATIONS: i64 = 1 << 21;

/// The most variants, and how much slower than the best one they may be estimated.
const VARIANTS: usize = 3;
const PLAUSIBLE: f64 = 1.3;

/// The cycles from asking for a slab to having it, and of starting and ending a tile.
const LATENCY: f64 = 800.0;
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
    let longest = phases.iter().max_by_key(|phase| phase.extent(Role::Inner));
    let (kernel, phased) = (longest.unwrap_or(kernel), longest.is_some());
    let (kernel, transposed) = lay_out(kernel, element);
    let gemm = Gemm::new(&kernel);
    let feeds =
        [0, 1].map(|side| Source::of_gemm(&gemm, side, element).feed(Isa::AMPERE.runs_on(gpu)));
    let (generation, tiling) = (Generation::Mma, Tiling::default());
    let (packed, swapped, parts) = ([false; 2], false, 1);
    let plain =
        Schedule { generation, element, feeds, transposed, phased, packed, swapped, parts, tiling };
    let hopper = for_hopper(&gemm, gpu, plain).map(|it| wgmma::tilings(it, gpu));
    let tiled =
        hopper.filter(|all| !all.is_empty()).unwrap_or_else(|| mma::tilings(&gemm, plain, gpu));

    let timed = |parts: i64| {
        let gemm = &gemm;
        tiled
            .iter()
            .map(move |&it| Schedule { parts, ..it })
            .map(move |it| (cycles(gemm, gpu, &it), it))
    };
    let parts =
        split::choose(&gemm, gpu, |parts| timed(parts).map(|it| it.0).fold(f64::MAX, f64::min));
    let mut ranked: Vec<_> = timed(parts).collect();
    ranked.sort_by(|x, y| x.0.total_cmp(&y.0));
    let plausible = ranked.iter().take_while(|it| it.0 <= PLAUSIBLE * ranked[0].0);
    plausible.take(VARIANTS).map(|it| it.1).collect()
}

/// A convolution with a dilated input, if splitting it into phases saves more than their launches cost.
pub fn worthwhile_phases<'a>(kernel: &'a Kernel, gpu: &Gpu, least: i64) -> Option<Conv<'a>> {
    let gemm = Gemm::new(kernel);
    let is_large = gemm.multiplications() >= least * i64::from(gpu.multiprocessors);
    Conv::dilated(gemm).filter(|_| is_large)
}

/// The kernel with the `Inner` axis last along which its operands copy best. The compiler's order
/// follows only the largest operand, which in a convolution may be either.
pub fn order_depth(kernel: &Kernel, element: DType) -> Kernel {
    let slowness = |kernel: &Kernel| -> i64 {
        let gemm = Gemm::new(kernel);
        let feeds = [0, 1].map(|side| Source::of_gemm(&gemm, side, element).feed(true));
        // The operand with the longer side is the more worth copying well.
        let steps = feeds.map(|it| 8 / it.lanes * if it.path == Path::Registers { 2 } else { 1 });
        steps[0] * gemm.sides[0] + steps[1] * gemm.sides[1]
    };
    let inner = kernel.axes_with(Role::Inner).iter().rev();
    let orders = inner.map(|axis| Gemm::new(kernel).with_fastest_depth(axis));
    orders.min_by_key(slowness).unwrap_or_else(|| kernel.clone())
}

/// The type in which the tensor cores would take the operands.
fn element(gemm: &Gemm, gpu: &Gpu) -> Option<DType> {
    let work = gemm.multiplications();
    if gpu.max_family == Family::Fma || gemm.accumulator() != DType::F32 || gemm.depth < SHALLOWEST
    {
        return None;
    }
    if let Some(narrow) = gemm.narrow_type() {
        let isa = if narrow == DType::F16 { Isa::TURING } else { Isa::AMPERE };
        return (isa.runs_on(gpu) && work >= FEWEST_MULTIPLICATIONS).then_some(narrow);
    }
    let is_large = work >= LARGE && gemm.sides.iter().all(|&side| side >= SHORTEST_TF32_SIDE);
    let may_round = gemm.precision == Precision::Default;
    (is_large && may_round && Isa::AMPERE.runs_on(gpu)).then_some(DType::F32)
}

/// The kernel with its depth in order, and whether it reads transposed buffers for the sake of vectors.
fn lay_out(kernel: &Kernel, element: DType) -> (Kernel, bool) {
    let has_vectors = |kernel: &Kernel| {
        let feeds =
            [0, 1].map(|side| Source::of_gemm(&Gemm::new(kernel), side, element).feed(true));
        feeds
            .iter()
            .all(|it| it.path == Path::Copies && it.lanes * element.bytes() as i64 == VECTOR_BYTES)
    };
    let (plain, work) = (order_depth(kernel, element), Gemm::new(kernel).multiplications());
    if work >= PACKED_MULTIPLICATIONS
        && !has_vectors(&plain)
        && let Some(Staged { kernel: transposed, .. }) = Gemm::new(kernel).with_channels_last()
    {
        let most = (work / TRANSPOSED_USES).min(MOST_SCRATCH_BYTES / element.bytes() as i64);
        let copies = &transposed.buffers[kernel.buffers.len()..];
        let has_window = kernel.axes_with(Role::Inner).iter().count() > 1;
        let transposed = order_depth(&transposed, element);
        if has_window && copies.iter().all(|it| it.elements <= most) && has_vectors(&transposed) {
            return (transposed, true);
        }
    }
    (plain, false)
}

/// One warpgroup feeds `wgmma`, which it can do only in boxes or whole vectors. Of TF32, the
/// instruction's right operand must also lie along the depth, and only a box can round it.
fn for_hopper(gemm: &Gemm, gpu: &Gpu, plain: Schedule) -> Option<Schedule> {
    let (element, work) = (plain.element, gemm.multiplications());
    let is_large = work >= LARGE && gemm.sides.iter().all(|&side| side >= SHORTEST_WGMMA_SIDE);
    if !is_large || !Isa::HOPPER.runs_on(gpu) {
        return None;
    }
    let lanes = VECTOR_BYTES / element.bytes() as i64;
    // A feed, and the elements that must be packed for it.
    let feed = |side: usize, is_strict: bool| {
        let source = Source::of_gemm(gemm, side, element);
        let major = if is_strict { Major::Depth } else { plain.feeds[side].major };
        let [boxes, copies] = [Path::Boxes, Path::Copies].map(|path| Feed { path, major, lanes });
        if source.allows(boxes) {
            return Some((boxes, 0));
        }
        if !is_strict && source.allows(copies) {
            return Some((copies, 0));
        }
        let elements = (gemm.batches() * gemm.sides[side]).saturating_mul(gemm.depth);
        let pays = gemm.sides[1 - side] >= PACKED_USES && work >= PACKED_MULTIPLICATIONS;
        let fits = elements <= MOST_SCRATCH_BYTES / element.bytes() as i64;
        (pays && fits && gemm.can_pack(side)).then_some((boxes, elements))
    };
    let is_tf32 = element == DType::F32;
    let oriented = |swapped: bool| {
        let fed = [feed(0, is_tf32 && swapped)?, feed(1, is_tf32 && !swapped)?];
        let (feeds, packed) = (fed.map(|it| it.0), fed.map(|it| it.1 > 0));
        Some((
            fed[0].1 + fed[1].1,
            Schedule { generation: Generation::Wgmma, feeds, packed, swapped, ..plain },
        ))
    };
    [false, true].into_iter().filter_map(oriented).min_by_key(|it| it.0).map(|it| it.1)
}

/// An estimate of the cycles that the product's own launch takes.
fn cycles(gemm: &Gemm, gpu: &Gpu, schedule: &Schedule) -> f64 {
    let Tiling { block, depth, stages, resident, .. } = schedule.tiling;
    let rounds = split::rounds(gemm.tiles(block) * schedule.parts, gpu);
    let together = rounds.min(resident);
    let (size, results) = (schedule.element.bytes() as f64, (block[0] * block[1]) as f64);

    // What a multiprocessor does in a cycle: 16-bit multiply-adds, and bytes from the L2 cache.
    let (rate, bandwidth) = match (schedule.generation, gpu.capability) {
        (Generation::Wgmma, _) => (2048.0, 56.0),
        (_, (9 | 10, _)) => (1300.0, 56.0),
        (_, (8, 0)) => (1024.0, 36.0),
        _ => (384.0, 20.0),
    };
    let warps =
        schedule.tiling.team_count() * if schedule.generation == Generation::Wgmma { 4 } else { 1 };
    // Each of four schedulers needs a warp, and a second one to cover for its waits.
    let idleness = match warps * together {
        8.. => 1.0,
        few => 1.2 * 4.0 / few.min(4) as f64,
    };
    let [rows, columns] = schedule.orient(schedule.tiling.patch());
    let read = match schedule.generation {
        Generation::Mma => rows + columns,
        Generation::Wgmma => rows + rows / 64 * columns,
    };
    let shared = (schedule.tiling.team_count() * read) as f64 * size / 128.0;
    let fetched = (block[0] + block[1]) as f64 * size / bandwidth;
    let instructions = |side: usize| match schedule.feeds[side] {
        Feed { path: Path::Boxes, .. } => 0.0,
        Feed { path: Path::Copies, lanes, .. } => block[side] as f64 * 6.0 / lanes as f64,
        Feed { lanes, .. } => block[side] as f64 * (10.0 / lanes as f64 + 1.0),
    };
    let busy = (results * size / 2.0 / rate * idleness).max(shared).max(fetched)
        + (shared + fetched) / 16.0
        + (instructions(0) + instructions(1)) / 128.0;
    let ahead = if schedule.uses(Path::Registers) { 1 } else { stages - 1 };
    let term = busy.max(LATENCY / (ahead * depth * together) as f64);

    let terms = padded(gemm.terms_in(schedule.parts), depth);
    let each =
        if schedule.parts > 1 { 0 } else { cost::operations(gemm.kernel, epilogue(gemm.kernel)) };
    let ending = TILE_CYCLES + results * (8 + each / 2) as f64 / 128.0;
    rounds as f64 * (terms as f64 * term + ending / together as f64)
}
