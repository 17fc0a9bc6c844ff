//! Attention on a card, real or simulated.
//!
//! The schedules of large problems are run on small ragged ones with the same heads, and compared with
//! results in `f64`. Each profile of the simulator tests the forms that it selects.

#![allow(unexpected_cfgs, reason = "`inventory` names systems that some compilers do not know")]

#[macro_use]
extern crate rexla_test_macro;

#[path = "../common/harness.rs"]
mod harness;

mod backward;
mod chain_reference;
#[path = "../common/mod.rs"]
mod common;
mod emitting;
mod gradients;
mod heads;
mod masks;
mod reference;
mod shapes;
mod skipping;
mod traffic;

use rexla_ir::kernel::Skeleton;
use rexla_ir::{DType, Kernel};
use rexla_ptx::{Gpu, Options, Variant};

use crate::common::Card;
use crate::heads::Heads;
use crate::reference::Problem;

fn main() {
    harness::main();
}

const PORTABLE: Options = Options {
    portable: true,
    wide_indices: false,
    wide_positions: false,
    always_skips: false,
    variant: None,
    exits_on_deadlock: false,
};

fn kernel(heads: Heads) -> Kernel {
    common::kernel(&heads.parameters(), &heads.statements())
}

/// The types that the card's tensor cores take.
fn tensor_types(gpu: &Gpu) -> &'static [DType] {
    match gpu.capability {
        (8.., _) => &[DType::BF16, DType::F16, DType::F32],
        (7, 5..) => &[DType::F16],
        _ => &[],
    }
}

fn with(variant: Variant) -> Options {
    Options { variant: Some(variant), ..Options::default() }
}

impl Card {
    /// The variants for heads like these, of 4,096 keys and enough queries to fill any card.
    fn variants_like(&self, heads: Heads) -> Vec<Variant> {
        let large = Heads { queries: 4096, keys: 4096, batch: 8, ..heads };
        let variants = rexla_ptx::variants(&kernel(large), &self.gpu);
        assert!(!variants.is_empty(), "{heads:?} does not run on tensor cores");
        variants
    }

    /// The results, which must be within the documented bound, and the launches' traffic.
    fn check(&self, problem: &Problem, options: Options) -> (Vec<u8>, Option<String>) {
        let first = || rexla_ptx::variants(problem.kernel, &self.gpu).first().copied();
        let variant = options.variant.or_else(first).filter(|_| !options.portable);
        let name = variant.map_or("fma".into(), |variant| variant.to_string());
        let outcome = self.launch(problem.kernel, &problem.inputs, options);
        let verdict = match problem.kernel.skeleton {
            Skeleton::GemmChain => problem.admit_chain(&outcome.0, &name),
            _ => problem.admit(&outcome.0, &name),
        };
        if let Err(fault) = verdict {
            panic!("{name}: {fault}\n{}", problem.kernel);
        }
        outcome
    }

    /// The names of the launches, without their common start.
    fn forms(&self, kernel: &Kernel, options: Options) -> String {
        let launches = rexla_ptx::emit_with(kernel, &self.gpu, options).unwrap().launches;
        let names = launches.iter().map(|it| it.entry.trim_start_matches("rexla_attention_"));
        names.collect::<Vec<_>>().join(" ")
    }
}
