//! The block tile and thread tile of the SIMT GEMM, chosen by a count of instructions.

use rexla_ir::DType;
use rexla_schedule::Gemm;

use crate::index::power_above;

/// The K indices that neighbouring threads of a loader cover. Derived: a sector of `f32`, and with
/// the padding of a K tile's lines, a transposing store then has no bank conflicts.
pub const MIN_DEPTH: i64 = 8;

/// Fewer blocks take just as long. Derived from an H100's 132 multiprocessors.
const BUSY_BLOCKS: i64 = 128;

/// Sizes along the left axes, then the right. All are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub block: [i64; 2],
    /// The results in one thread's registers.
    pub thread: [i64; 2],
}

/// Each has at least 4 by 8 threads, which is how a warp is laid out. Guessed.
const TILES: [Tile; 12] = [
    Tile { block: [128, 128], thread: [8, 8] },
    Tile { block: [128, 64], thread: [8, 4] },
    Tile { block: [64, 128], thread: [4, 8] },
    Tile { block: [64, 64], thread: [4, 4] },
    Tile { block: [64, 32], thread: [4, 4] },
    Tile { block: [32, 64], thread: [4, 4] },
    Tile { block: [32, 32], thread: [2, 4] },
    Tile { block: [64, 16], thread: [4, 2] },
    Tile { block: [16, 64], thread: [2, 4] },
    Tile { block: [32, 16], thread: [2, 2] },
    Tile { block: [16, 32], thread: [2, 2] },
    Tile { block: [16, 16], thread: [2, 2] },
];

impl Tile {
    /// For so many `copies` of the GEMM. `sums` is the accumulators that each result needs.
    pub fn choose(gemm: &Gemm, copies: i64, sums: i64) -> Self {
        let dtype = gemm.accumulator();
        // A 64-bit integer multiply-add is several instructions and needs temporaries.
        let words = match dtype {
            DType::S64 | DType::U64 => 4,
            _ => dtype.bytes() as i64 / 4,
        };
        let fitting = TILES.into_iter().filter(|tile| tile.results() * words * sums <= 64);
        let time = |tile: &Self| {
            let blocks = (gemm.tiles(tile.block) * copies).max(BUSY_BLOCKS);
            i128::from(blocks) * i128::from(tile.instructions())
        };
        fitting.min_by_key(time).expect("the smallest tile always fits")
    }

    pub fn results(self) -> i64 {
        self.thread[0] * self.thread[1]
    }

    /// Threads along each side.
    pub fn threads(self) -> [i64; 2] {
        [0, 1].map(|side| self.block[side] / self.thread[side])
    }

    pub fn thread_count(self) -> i64 {
        self.threads().iter().product()
    }

    /// The K indices between two barriers. A small tile has little work to hide a load
    /// behind, so it goes deeper.
    pub fn depth(self, k_extent: i64) -> i64 {
        let deepest = match self.results() {
            8.. => 2 * MIN_DEPTH,
            _ => 4 * MIN_DEPTH,
        };
        power_above(k_extent).clamp(MIN_DEPTH, deepest)
    }

    /// An estimate for one block and K index: multiply-adds, shared loads and global loads.
    pub fn instructions(self) -> i64 {
        let per_thread = self.results() + 2 * (self.thread[0] + self.thread[1]);
        self.thread_count() * per_thread + 8 * (self.block[0] + self.block[1])
    }
}
