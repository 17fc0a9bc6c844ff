//! GEMM chain heuristics: the block sizes to autotune among on the tensor cores.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;

use super::problem::Problem;
use super::schedule::{Products, Schedule, head};
use super::staging::Staging;
use crate::Gpu;
use crate::attention::choose::{MAX_THREAD_REGISTERS, staging_registers};
use crate::attention::training::SharedScores;
use crate::index::div_ceil;

/// The registers for a thread's sums. Wider heads are split among blocks. Guessed.
const MAX_SUM_REGISTERS: i64 = 128;

/// What a thread needs for addresses and for the work on the scores. Guessed; `check-sass` finds any
/// spill.
const SPARE: i64 = 88;

/// The most variants to autotune. Guessed.
const MAX_VARIANTS: usize = 2;

/// The schedules worth timing, best first. They differ in the rows of a block.
pub fn schedules(kernel: &Kernel, gpu: &Gpu) -> Vec<Schedule> {
    let problem = &Problem::new(kernel);
    if !SharedScores::of(kernel).is_some_and(|it| it.suit_tensor_cores(problem.may_round, gpu)) {
        return Vec::new();
    }
    let products = Products::new(problem);
    let parts = div_ceil(problem.sums.len() as i64 * head(problem, 1) / 2, MAX_SUM_REGISTERS);
    let head = head(problem, parts);
    let loops = [(64, true), (32, true), (16, true), (32, false), (16, false)];
    let of_warps = |warps: i64| {
        let rows = 16 * warps;
        let all = loops.into_iter().map(|(columns, prefetches)| Schedule {
            products,
            staging: Staging { warps, rows, columns, head, parts, prefetches },
        });
        all.into_iter().find(|schedule| fits(problem, gpu, schedule))
    };
    // A block is too tall if half of it would do, or if shorter ones would fill more of the card.
    let is_useful = |Schedule { staging, .. }: &Schedule| {
        let fills =
            staging.rows <= 64 || staging.grid(problem).blocks >= gpu.multiprocessors.into();
        staging.warps == 1 || (staging.rows / 2 < problem.rows && fills)
    };
    [8, 4, 2, 1].into_iter().filter_map(of_warps).filter(is_useful).take(MAX_VARIANTS).collect()
}

/// Whether the card has the shared memory for it, and by an estimate the registers. The least
/// iteration is taken even if it spills, since the forward pass is on the tensor cores.
fn fits(problem: &Problem, gpu: &Gpu, Schedule { products, staging }: &Schedule) -> bool {
    let (Staging { warps, columns, head, parts, prefetches, .. }, routes) =
        (*staging, products.routes());
    let tiles = staging.tiles(problem, &routes);
    let streamed = (0..tiles.len()).filter(|&at| problem.operands[at].roles[0] == Role::Inner);
    let staged: i64 =
        streamed.map(|at| staging_registers(&tiles[at], routes[at].transfer, warps)).sum();
    let [scores, sums] = [problem.scores.len(), problem.sums.len()].map(|count| count as i64);
    // Beside each score there are a mask's value or a column's statistics.
    let held = sums * head / parts / 2 + (scores.max(sums) + 1) * columns / 2;
    let is_light = held + if prefetches { staged } else { 0 } + SPARE <= MAX_THREAD_REGISTERS
        && columns / 2 <= problem.max_unroll;
    staging.end(problem, &routes) <= gpu.shared_bytes.into()
        && (is_light || (columns == 16 && !prefetches))
}
