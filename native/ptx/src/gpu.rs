//! The card and driver that a module is written for, and what each instruction asks of them.

use crate::{Error, Family};

const MIN_CAPABILITY: (u32, u32) = (5, 0);
const MIN_CUDA: (u32, u32) = (11, 4);
/// The shared memory that the system keeps for each block.
const RESERVED_BYTES: i64 = 1 << 10;

/// A card and its driver. Both may be newer than any that is known here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gpu {
    /// The compute capability, as (major, minor).
    pub capability: (u32, u32),
    /// The CUDA version that the driver implements, as (major, minor).
    pub cuda: (u32, u32),
    pub multiprocessors: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: u32,
    /// Faster families are not used, even if the card has them.
    pub max_family: Family,
    /// The cycles after which the system ends a launch, if it does.
    pub watchdog_cycles: Option<u64>,
}

impl Gpu {
    /// A card of this capability, for writing PTX where there is none to ask.
    pub const fn typical(capability: (u32, u32), cuda: (u32, u32)) -> Self {
        let (multiprocessors, shared_kib) = match capability {
            (..7, _) => (28, 48),
            (7, ..5) => (80, 96),
            (7, _) => (40, 64),
            (8, 0) => (108, 163),
            (9 | 10, _) => (132, 227),
            _ => (80, 99),
        };
        Self {
            capability,
            cuda,
            multiprocessors,
            shared_bytes: shared_kib << 10,
            max_family: Family::Wgmma,
            watchdog_cycles: None,
        }
    }

    /// The shared memory that each of so many blocks on one multiprocessor can use.
    pub(crate) fn shared_bytes_each(&self, blocks: i64) -> i64 {
        (i64::from(self.shared_bytes) + RESERVED_BYTES) / blocks - RESERVED_BYTES
    }

    /// Refuses a card or a driver that is too old.
    pub fn verify(&self) -> Result<(), Error> {
        at_least("the card has compute capability", self.capability, MIN_CAPABILITY)?;
        Self::verify_driver(self.cuda)
    }

    /// Refuses a driver that is too old for any card.
    pub fn verify_driver(cuda: (u32, u32)) -> Result<(), Error> {
        at_least("the driver supports CUDA", cuda, MIN_CUDA)
    }
}

fn at_least(what: &str, found: (u32, u32), oldest: (u32, u32)) -> Result<(), Error> {
    if found >= oldest {
        return Ok(());
    }
    let [found, oldest] = [found, oldest].map(|(major, minor)| format!("{major}.{minor}"));
    Err(Error(format!("{what} {found}, which is too old: Rexla needs {oldest} or newer")))
}

/// The lowest PTX version and target that a set of instructions needs. Every card runs the PTX of
/// older ones, but for [`Isa::HOPPER`]. Every driver that knows a card knows the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Isa {
    pub version: (u32, u32),
    pub target: (u32, u32),
}

impl Isa {
    pub const BASE: Self = Self { version: (4, 0), target: MIN_CAPABILITY };
    /// `lop3`.
    pub const LOOKUP_LOGIC: Self = Self { version: (4, 3), ..Self::BASE };
    /// `shfl.sync`.
    pub const SHUFFLE: Self = Self { version: (6, 0), ..Self::BASE };
    /// `min.NaN`, `max.NaN` and `cvt.rn.bf16.f32`; `cp.async`, and `mma` on `bf16` and TF32.
    pub const AMPERE: Self = Self { version: (7, 0), target: (8, 0) };
    /// `ldmatrix`, and `mma` on `f16`.
    pub const TURING: Self = Self { version: (6, 5), target: (7, 5) };
    /// `wgmma` and TMA, as `sm_90a`.
    pub const HOPPER: Self = Self { version: (8, 0), target: (9, 0) };

    pub fn runs_on(self, gpu: &Gpu) -> bool {
        if self == Self::HOPPER {
            let is_allowed = gpu.max_family == Family::Wgmma;
            return is_allowed && gpu.capability == self.target && gpu.cuda >= (12, 0);
        }
        self.target <= gpu.capability
    }

    pub fn join(self, other: Self) -> Self {
        Self { version: self.version.max(other.version), target: self.target.max(other.target) }
    }
}
