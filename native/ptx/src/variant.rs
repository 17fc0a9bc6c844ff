//! The tensor-core schedules that a device can autotune among, and the probe that checks one on its
//! card.

use std::fmt;

use rexla_ir::Kernel;
use rexla_ir::kernel::Skeleton;

use crate::attention::chain;
use crate::{Family, Gpu, attention, gemm};

/// One specialised schedule, for [`crate::Options::variant`]. Its text is a stable name, which is
/// unique among one kernel's variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant(pub(crate) Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Gemm(gemm::Schedule),
    Attention(attention::Schedule),
    Chain(chain::Schedule),
}

/// A small ragged problem that takes the same paths through the emitter as a variant does.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    /// It reads floats, and writes every element of `f32` buffers.
    pub kernel: Kernel,
    /// The variant to emit it with. Many kernels share one, so a verdict can be kept by its name.
    pub variant: Variant,
    /// The most that a result may differ from the portable schedule's, for inputs in `-1..=1`.
    pub tolerance: f64,
}

/// The variants worth timing, best first by estimate. They all give the same bits. If there is none,
/// the kernel's schedule uses nothing that needs a check.
pub fn variants(kernel: &Kernel, gpu: &Gpu) -> Vec<Variant> {
    if gpu.verify().is_err() || kernel.verify().is_err() {
        return Vec::new();
    }
    match kernel.skeleton {
        Skeleton::Contract if gemm::is_worth_tiling(kernel) => {
            gemm::schedules(kernel, gpu).into_iter().map(|it| Variant(Kind::Gemm(it))).collect()
        }
        Skeleton::Attention => attention::schedules(kernel, gpu)
            .into_iter()
            .map(|it| Variant(Kind::Attention(it)))
            .collect(),
        Skeleton::GemmChain => {
            chain::schedules(kernel, gpu).into_iter().map(|it| Variant(Kind::Chain(it))).collect()
        }
        _ => Vec::new(),
    }
}

impl Variant {
    pub fn family(&self) -> Family {
        match self.0 {
            Kind::Gemm(schedule) => schedule.generation.family(),
            Kind::Attention(schedule) => schedule.generation.family(),
            Kind::Chain(_) => Family::Mma,
        }
    }

    pub fn probe(&self) -> Probe {
        match self.0 {
            Kind::Gemm(schedule) => gemm::probe(schedule),
            Kind::Attention(schedule) => attention::probe(schedule),
            Kind::Chain(schedule) => chain::probe(schedule),
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Gemm(schedule) => schedule.fmt(f),
            Kind::Attention(schedule) => schedule.fmt(f),
            Kind::Chain(schedule) => schedule.fmt(f),
        }
    }
}
