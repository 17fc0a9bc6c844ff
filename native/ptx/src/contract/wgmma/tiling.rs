//! The tilings of `wgmma` that fit a card, and how each shares out registers and shared memory.

use rexla_ir::DType;

use crate::Gpu;
use crate::builder::{WARPGROUP, WARPGROUP_REGISTERS, WARPGROUP_WARPS};
use crate::contract::schedule::{Schedule, Tiling};
use crate::tensor::{LINE_BYTES, PIECE, Path};

/// Tiles as the instruction sees them, and their multiplying warpgroups along each side.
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

const FEWEST_STAGES: i64 = 3;
const MOST_STAGES: i64 = 6;

/// What a feeding thread keeps where the others need more: if it copies vectors, and if only boxes.
const COPYING_REGISTERS: i64 = 88;
const BOXING_REGISTERS: i64 = 40;

/// `schedule` with each tiling that fits the card.
pub fn tilings(schedule: Schedule, gpu: &Gpu) -> Vec<Schedule> {
    let fit = |(block, teams): ([i64; 2], [i64; 2])| {
        let resident = if teams == [1, 1] { 2 } else { 1 };
        let mut tiling = Tiling {
            block: schedule.orient(block),
            teams: schedule.orient(teams),
            depth: LINE_BYTES / schedule.element.bytes() as i64,
            stages: 0,
            resident,
            workers: resident * i64::from(gpu.multiprocessors.max(1)),
        };
        let room = gpu.shared_bytes_each(resident) - piece_bytes(&tiling) - 2 * MOST_STAGES * 8;
        tiling.stages = (room / tiling.stage_bytes(schedule.element)).min(MOST_STAGES);
        let schedule = Schedule { tiling, ..schedule };
        (tiling.stages >= FEWEST_STAGES && registers(&schedule)[2] >= needed(&schedule))
            .then_some(schedule)
    };
    SHAPES.into_iter().filter_map(fit).collect()
}

/// The registers of a multiplying thread: its sums, a slab's fragments of TF32, and the rest.
fn needed(schedule: &Schedule) -> i64 {
    let [rows, columns] = schedule.orient(schedule.tiling.patch());
    let fragments = if schedule.element == DType::F32 { rows * LINE_BYTES / 4 } else { 0 };
    (rows * columns + fragments) / WARPGROUP + 32
}

/// The registers that each thread starts with, and then those of a feeding and of a multiplying one.
/// Only the largest patches need more than an even share.
pub fn registers(schedule: &Schedule) -> [i64; 3] {
    let teams = schedule.tiling.team_count();
    let share = WARPGROUP_REGISTERS / (schedule.tiling.resident * (teams + 1)) / 8 * 8;
    if schedule.tiling.patch().iter().product::<i64>() / WARPGROUP < 128 {
        return [share; 3];
    }
    let kept = if schedule.uses(Path::Copies) { COPYING_REGISTERS } else { BOXING_REGISTERS };
    [share, kept, (share + (share - kept) / teams) / 8 * 8]
}

/// The shared memory through which the results pass.
pub fn piece_bytes(tiling: &Tiling) -> i64 {
    tiling.team_count() * WARPGROUP_WARPS * PIECE * 4
}
