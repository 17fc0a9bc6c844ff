//! The families of kernels, and the cases that reach each.
//!
//! Shapes are ragged, so that every tile, vector and block has a partial last one.

pub(crate) mod attention;
mod control;
mod maps;
mod products;
mod reductions;
mod routines;

// Here a family is any kind of kernel, and a unit is what a product multiplies with.
use rexla_ptx::{Family as Unit, Gpu};

use crate::case::Case;

/// The unit roundoff of `f32`.
const U32: f64 = f32::EPSILON as f64 / 2.0;

/// The same for the real part of a type of 32 or 64 bits.
fn roundoff(dtype: &str) -> f64 {
    if matches!(dtype, "f64" | "c128") { f64::EPSILON / 2.0 } else { U32 }
}

/// The float types of up to 32 bits that `unit` takes on this card.
fn types(unit: Unit, gpu: &Gpu) -> &'static [&'static str] {
    match (unit, gpu.capability) {
        _ if unit > gpu.max_family => &[],
        (Unit::Fma, _) | (Unit::Mma, (8.., _)) => &["f32", "bf16", "f16"],
        (Unit::Mma, (7, 5..)) => &["f16"],
        (Unit::Wgmma, (9, 0)) if gpu.cuda >= (12, 0) => &["f32", "bf16", "f16"],
        _ => &[],
    }
}

#[derive(Clone, Copy)]
enum Cases {
    Any(fn() -> Vec<Case>),
    /// Those for one unit and one type of operand.
    On(Unit, fn(Unit, &'static str) -> Vec<Case>),
}

pub struct Family {
    pub name: &'static str,
    pub(crate) wide_indices: bool,
    cases: Cases,
}

impl Family {
    const fn new(name: &'static str, cases: fn() -> Vec<Case>) -> Self {
        Self { name, wide_indices: false, cases: Cases::Any(cases) }
    }

    const fn on(
        name: &'static str,
        unit: Unit,
        cases: fn(Unit, &'static str) -> Vec<Case>,
    ) -> Self {
        Self { name, wide_indices: false, cases: Cases::On(unit, cases) }
    }

    /// The fastest unit that its device may use.
    pub(crate) fn cap(&self) -> Unit {
        match self.cases {
            Cases::Any(_) => Unit::Fma,
            Cases::On(unit, _) => unit,
        }
    }

    pub(crate) fn cases_for(&self, gpu: &Gpu) -> Vec<Case> {
        match self.cases {
            Cases::Any(cases) => cases(),
            Cases::On(unit, cases) => {
                types(unit, gpu).iter().flat_map(|t| cases(unit, t)).collect()
            }
        }
    }
}

/// The newest instructions come last: they are the likeliest to lose the card, which ends the run.
pub const FAMILIES: &[Family] = &[
    Family::new("arithmetic", maps::arithmetic),
    Family::new("functions", maps::functions),
    Family::new("conversions", maps::conversions),
    Family::new("movement", maps::movement),
    Family::new("gather", maps::gather),
    Family::new("transpose", maps::transpose),
    Family::new("bundle", maps::bundle),
    Family::new("reduce_rows", reductions::rows),
    Family::new("reduce_columns", reductions::columns),
    Family::new("reduce_passes", reductions::passes),
    Family::new("reduce_slices", reductions::slices),
    Family::new("window", reductions::windows),
    Family::new("gemv", products::gemv),
    Family::new("fused_gemv", products::fused_gemv),
    Family::new("sort", routines::sort),
    Family::new("top_k", routines::top_k),
    Family::new("scan", routines::scan),
    Family::new("scatter", routines::scatter),
    Family::new("fft", routines::fft),
    Family::new("linear_algebra", routines::linear_algebra),
    Family::new("control_flow", control::control_flow),
    Family::new("attention_decode", attention::decode),
    Family { wide_indices: true, ..Family::new("wide_indices", one_of_each) },
    Family::on("gemm_fma", Unit::Fma, products::gemm),
    Family::on("split_k_fma", Unit::Fma, products::split_k),
    Family::on("conv_fma", Unit::Fma, products::conv),
    Family::on("attention_fma", Unit::Fma, attention::tiled),
    Family::on("gemm_mma", Unit::Mma, products::gemm),
    Family::on("split_k_mma", Unit::Mma, products::split_k),
    Family::on("conv_mma", Unit::Mma, products::conv),
    Family::on("attention_mma", Unit::Mma, attention::tiled),
    Family::on("gemm_wgmma", Unit::Wgmma, products::gemm),
    Family::on("split_k_wgmma", Unit::Wgmma, products::split_k),
    Family::on("conv_wgmma", Unit::Wgmma, products::conv),
    Family::on("attention_wgmma", Unit::Wgmma, attention::tiled),
];

/// For the 64-bit index arithmetic that only tensors of gigabytes would otherwise get.
fn one_of_each() -> Vec<Case> {
    let all = [
        maps::movement(),
        maps::gather(),
        maps::transpose(),
        reductions::rows(),
        reductions::columns(),
        routines::sort(),
        routines::scan(),
        products::gemm(Unit::Fma, "f32"),
    ];
    all.into_iter().flat_map(|cases| cases.into_iter().take(1)).collect()
}
