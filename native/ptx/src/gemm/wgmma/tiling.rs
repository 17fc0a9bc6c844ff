//! The `wgmma` tilings that fit a card, with their budgets of registers and shared memory.

use rexla_ir::DType;

use crate::Gpu;
use crate::builder::{RegisterSplit, WARPGROUP, WARPGROUP_WARPS};
use crate::gemm::schedule::{Schedule, Tiling};
use crate::tensor::{LINE_BYTES, Path, SUBTILE};

/// Block tiles as the instruction sees them, and their consumer warpgroups along M and N. Guessed.
const SHAPES: [([i64; 2], [i64; 2]); 9] = [
    ([128, 256], [2, 1]),
    ([256, 128], [2, 1]),
    ([128, 128], [1, 1]),
    ([128, 128], [2, 1]),
    ([256, 64], [2, 1]),
    ([64, 256], [1, 2]),
    ([128, 64], [1, 1]),
    ([64, 128], [1, 1]),
    ([64, 64], [1, 1]),
];

/// The depth of the pipeline. Guessed.
const MIN_STAGES: i64 = 3;
const MAX_STAGES: i64 = 6;

/// The registers that a producer keeps, by how it loads. Guessed; `check-sass` finds any spill.
const CP_ASYNC_REGISTERS: i64 = 88;
const TMA_REGISTERS: i64 = 40;

/// `schedule` with each tiling that fits the card.
pub fn tilings(schedule: Schedule, gpu: &Gpu) -> Vec<Schedule> {
    let fit = |(block, warp_grid): ([i64; 2], [i64; 2])| {
        let resident = if warp_grid == [1, 1] { 2 } else { 1 };
        let mut tiling = Tiling {
            block: schedule.orient(block),
            warp_grid: schedule.orient(warp_grid),
            depth: LINE_BYTES / schedule.element.bytes() as i64,
            stages: 0,
            resident,
            persistent_blocks: resident * i64::from(gpu.multiprocessors.max(1)),
        };
        let room = gpu.shared_bytes_each(resident) - epilogue_bytes(&tiling) - 2 * MAX_STAGES * 8;
        tiling.stages = (room / tiling.stage_bytes(schedule.element)).min(MAX_STAGES);
        let schedule = Schedule { tiling, ..schedule };
        (tiling.stages >= MIN_STAGES && registers(&schedule).consumer >= needed(&schedule))
            .then_some(schedule)
    };
    SHAPES.into_iter().filter_map(fit).collect()
}

/// The registers of a consumer thread: its sums, a K tile's fragments of TF32, and the rest.
fn needed(schedule: &Schedule) -> i64 {
    let [rows, columns] = schedule.orient(schedule.tiling.warp_tile());
    let fragments = if schedule.element == DType::F32 { rows * LINE_BYTES / 4 } else { 0 };
    (rows * columns + fragments) / WARPGROUP + 32
}

/// Only the largest warpgroup tiles need more than an even share of the registers.
pub fn registers(schedule: &Schedule) -> RegisterSplit {
    let tiling = schedule.tiling;
    let producer = if schedule.uses(Path::CpAsync) { CP_ASYNC_REGISTERS } else { TMA_REGISTERS };
    let split = RegisterSplit::new(tiling.resident, tiling.warp_tile_count(), producer);
    if tiling.warp_tile().iter().product::<i64>() / WARPGROUP < 128 {
        return RegisterSplit { producer: split.initial, consumer: split.initial, ..split };
    }
    split
}

/// The shared memory of the epilogue: a subtile for each consumer warp.
pub fn epilogue_bytes(tiling: &Tiling) -> i64 {
    tiling.warp_tile_count() * WARPGROUP_WARPS * SUBTILE * 4
}
