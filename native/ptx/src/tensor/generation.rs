//! The two generations of tensor-core instructions.

use rexla_ir::DType;

use super::{Path, Transfer};
use crate::Family;
use crate::gpu::Isa;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Generation {
    Mma,
    Wgmma,
}

impl Generation {
    /// What a kernel with these operands asks of the card.
    pub fn isa(self, element: DType, transfers: &[Transfer]) -> Isa {
        let copies = transfers.iter().any(|transfer| transfer.path == Path::CpAsync);
        match self {
            Self::Wgmma => Isa::HOPPER,
            Self::Mma if element == DType::F16 && !copies => Isa::TURING,
            Self::Mma => Isa::AMPERE,
        }
    }

    pub fn family(self) -> Family {
        match self {
            Self::Mma => Family::Mma,
            Self::Wgmma => Family::Wgmma,
        }
    }

    /// Its part of a variant's name, such as `mma-tf32`.
    pub fn name(self, element: DType) -> String {
        let element = if element == DType::F32 { "tf32" } else { element.name() };
        format!("{}-{element}", self.family())
    }
}
