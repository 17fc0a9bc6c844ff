//! The schedule of a tensor-core GEMM: all that decides its PTX, but for the kernel itself.
//!
//! The [`Tiling`] does not change the order of any sum, so autotuning may vary it and nothing else.

use std::fmt;

use rexla_ir::{DType, Kernel};
use rexla_schedule::{Gemm, Staged};

use super::choose::order_depth;
use super::split_k;
use crate::gpu::Isa;
use crate::tensor::{Generation, LINE_BYTES, Major, Path, Source, Tile, Transfer};
use crate::{Error, Gpu};

/// Pairs are for the left operand, then the right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    pub generation: Generation,
    pub element: DType,
    pub transfers: [Transfer; 2],
    /// Whether the buffers of a convolution are first transposed to have their channels last.
    pub transposed: bool,
    /// Whether a convolution with a dilated input is split into phases, to which the rest applies.
    pub phased: bool,
    /// Whether an operand is first written to scratch memory, from which TMA loads it.
    pub packed: [bool; 2],
    /// Whether the instructions take the right operand as their left, and so give the transpose.
    pub swapped: bool,
    /// The split-K factor.
    pub splits: i64,
    pub tiling: Tiling,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub block: [i64; 2],
    /// The warps (`mma`) or consumer warpgroups (`wgmma`) that share the block tile, along M and N.
    pub warp_grid: [i64; 2],
    /// The length of a K tile, and the K tiles in the pipeline.
    pub depth: i64,
    pub stages: i64,
    /// The blocks that fit on a multiprocessor.
    pub resident: i64,
    /// The size of a persistent kernel's grid. Only for `wgmma`.
    pub persistent_blocks: i64,
}

impl Tiling {
    /// The warp tile, or for `wgmma` the warpgroup tile.
    pub fn warp_tile(&self) -> [i64; 2] {
        [0, 1].map(|side| self.block[side] / self.warp_grid[side])
    }

    pub fn warp_tile_count(&self) -> i64 {
        self.warp_grid[0] * self.warp_grid[1]
    }

    pub fn stage_bytes(&self, element: DType) -> i64 {
        (self.block[0] + self.block[1]) * self.depth * element.bytes() as i64
    }
}

impl Schedule {
    pub fn isa(&self) -> Isa {
        self.generation.isa(self.element, &self.transfers)
    }

    pub fn uses(&self, path: Path) -> bool {
        self.transfers.iter().any(|transfer| transfer.path == path)
    }

    /// Both operands' tiles, from the start of shared memory on.
    pub fn tiles(&self, stages: i64) -> [Tile; 2] {
        let Tiling { block, depth, .. } = self.tiling;
        let tile = |side: usize, start| {
            let (element, major) = (self.element, self.transfers[side].major);
            Tile { element, major, extents: [block[side], depth], start, stages }
        };
        [tile(0, 0), tile(1, tile(0, 0).end())]
    }

    /// From the GEMM's left and right to the instructions', or back.
    pub fn orient<T>(&self, [left, right]: [T; 2]) -> [T; 2] {
        if self.swapped { [right, left] } else { [left, right] }
    }

    /// The kernel as the loaders expect it, and the maps that must run before it. Fails if the
    /// schedule was made for another kind of kernel or card, with which it would give wrong
    /// results.
    pub fn prepare(&self, kernel: &Kernel, gpu: &Gpu) -> Result<Staged, Error> {
        let refuse = |what: &str| Err(Error(format!("the variant {self} does not fit {what}")));
        let gemm = Gemm::new(kernel);
        if !self.isa().runs_on(gpu) {
            return refuse("this card and driver");
        }
        let is_typed = self.element == DType::F32 || gemm.narrow_type() == Some(self.element);
        if !is_typed || gemm.accumulator() != DType::F32 {
            return refuse("the product's types");
        }
        let laid_out = match self.transposed {
            true => gemm.with_channels_last(),
            false => Some(Staged { before: Vec::new(), kernel: kernel.clone() }),
        };
        let Some(Staged { mut before, kernel }) = laid_out else {
            return refuse("the operands' layouts");
        };
        let mut kernel = order_depth(&kernel, self.element);
        let gemm = Gemm::new(&kernel);
        let is_loadable = |side: usize| match self.packed[side] {
            true => gemm.can_pack(side),
            false => Source::of_gemm(&gemm, side, self.element).allows(self.transfers[side]),
        };
        if !(0..2).all(is_loadable) || (self.splits > 1 && !split_k::is_possible(&gemm)) {
            return refuse("the operands' layouts");
        }
        for side in (0..2).filter(|&side| self.packed[side]) {
            let gemm = Gemm::new(&kernel);
            let source = Source::of_gemm(&gemm, side, self.element);
            let lines = self.transfers[side].major.orient(source.spans.each_ref());
            let packed = gemm.pack(source.value, lines, LINE_BYTES / self.element.bytes() as i64);
            before.extend(packed.before);
            kernel = packed.kernel;
        }
        Ok(Staged { before, kernel })
    }
}

/// For example `wgmma-bf16-128x256x64-2x1-4stages-tma.k-tma.n`.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tiling { block: [m, n], warp_grid: [down, along], depth, stages, .. } = self.tiling;
        let generation = self.generation.name(self.element);
        write!(f, "{generation}-{m}x{n}x{depth}-{down}x{along}-{stages}stages")?;
        for (side, Transfer { path, major, width }) in self.transfers.into_iter().enumerate() {
            match path {
                Path::Tma if self.packed[side] => write!(f, "-packed")?,
                Path::Tma => write!(f, "-tma")?,
                Path::CpAsync => write!(f, "-copy{width}")?,
                Path::Registers => write!(f, "-load{width}")?,
            }
            write!(f, ".{}", if major == Major::K { 'k' } else { ['m', 'n'][side] })?;
        }
        if self.transposed {
            write!(f, "-transposed")?;
        }
        if self.phased {
            write!(f, "-phased")?;
        }
        if self.swapped {
            write!(f, "-swapped")?;
        }
        if self.splits > 1 {
            write!(f, "-split{}", self.splits)?;
        }
        Ok(())
    }
}
