//! The schedule of tensor-core attention: all that decides its PTX, but for the kernel itself.
//!
//! `warps` and `strips` do not change the order of any sum, so autotuning may vary only those.

use std::fmt;

use rexla_ir::DType;

use super::problem::{Partition, Problem};
use super::{mainloop, wgmma};
use crate::builder::{WARP, WARPGROUP};
use crate::gpu::Isa;
use crate::index::padded;
use crate::tensor::{Generation, Tile, Transfer};
use crate::{Error, Gpu};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    pub generation: Generation,
    pub element: DType,
    pub transfers: [Transfer; 3],
    /// The head's sizes with their padding.
    pub depth: i64,
    pub features: i64,
    /// The keys of one iteration.
    pub keys: i64,
    pub splits: i64,
    /// The warps that multiply, and the strips of 16 rows that each has.
    pub warps: i64,
    pub strips: i64,
}

/// The depth and the features of `problem`, padded for a family's tiles. Those of `wgmma` and of TF32
/// are whole lines.
pub fn head(generation: Generation, problem: &Problem, element: DType) -> [i64; 2] {
    let unit = match (generation, element) {
        (Generation::Wgmma, _) => 64,
        (Generation::Mma, DType::F32) => 32,
        (Generation::Mma, _) => 16,
    };
    [problem.depth, problem.features].map(|extent| padded(extent, unit))
}

impl Schedule {
    pub fn isa(&self) -> Isa {
        self.generation.isa(self.element, &self.transfers)
    }

    pub fn rows(&self) -> i64 {
        self.warps * self.strips * 16
    }

    pub fn stages(&self) -> i64 {
        if self.generation == Generation::Wgmma { wgmma::STAGES } else { 1 }
    }

    pub fn partition(&self, problem: &Problem) -> Partition {
        let producers = if self.generation == Generation::Wgmma { WARPGROUP } else { 0 };
        problem.partition(self.warps * WARP + producers, [self.rows(), self.keys], self.splits)
    }

    pub fn tiles(&self) -> [Tile; 3] {
        let extents = [self.rows(), self.keys, self.depth, self.features];
        mainloop::tiles(self.element, self.transfers, extents, self.stages())
    }

    /// Fails if it was made for another kind of kernel or card, with which it would give wrong results.
    pub fn verify(self, problem: &Problem, gpu: &Gpu) -> Result<Self, Error> {
        let refuse = |what: &str| Err(Error(format!("the variant {self} does not fit {what}")));
        if !self.isa().runs_on(gpu) {
            return refuse("this card and driver");
        }
        if self.element != DType::F32 && problem.narrow_type() != Some(self.element) {
            return refuse("the operands' types");
        }
        if self.generation == Generation::Wgmma && problem.is_training() {
            return refuse("attention with a factor or statistics");
        }
        if head(self.generation, problem, self.element) != [self.depth, self.features] {
            return refuse("the size of the heads");
        }
        let sources = problem.sources(self.element);
        if !sources.iter().zip(self.transfers).all(|(source, transfer)| source.allows(transfer)) {
            return refuse("the operands' layouts");
        }
        Ok(self)
    }
}

/// For example `attention-wgmma-bf16-128x128-head64x64-8warps-copy8.k-tma.k-tma.n`. As for a GEMM,
/// `k` is what an operand's GEMM contracts, and `m` or `n` its other side.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { depth, features, keys, warps, .. } = self;
        let generation = self.generation.name(self.element);
        let rows = self.rows();
        write!(f, "attention-{generation}-{rows}x{keys}-head{depth}x{features}-{warps}warps")?;
        for (transfer, side) in self.transfers.into_iter().zip(['m', 'n', 'n']) {
            write!(f, "-{}", transfer.name(side))?;
        }
        if self.splits > 1 {
            write!(f, "-split{}", self.splits)?;
        }
        Ok(())
    }
}
