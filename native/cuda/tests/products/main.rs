//! Products and convolutions on a card, real or simulated.
//!
//! The schedules of large problems are run on small ragged ones of the same layout, and compared with
//! sums in `f64`. Each profile of the simulator tests the families that it selects.

#![allow(unexpected_cfgs, reason = "`inventory` names systems that some compilers do not know")]

#[macro_use]
extern crate rexla_test_macro;

#[path = "../common/harness.rs"]
mod harness;

#[path = "../common/mod.rs"]
mod common;
mod convolutions;
mod matrices;
mod reference;
mod tilings;

use rexla_dev::data::Values;
use rexla_ir::{DType, Kernel};
use rexla_ptx::{Gpu, Options, Variant};

use crate::common::{Card, kernel};
use crate::reference::Problem;

fn main() {
    harness::main();
}

/// The types that the card's tensor cores take, and `f32` if they take none.
fn types(gpu: &Gpu) -> &'static [DType] {
    match gpu.capability {
        (8.., _) => &[DType::BF16, DType::F16, DType::F32],
        (7, 5..) => &[DType::F16],
        _ => &[DType::F32],
    }
}

/// The same without a second 16-bit type, which differs from the first in one word of the text.
fn widths(gpu: &Gpu) -> impl Iterator<Item = DType> {
    let all = types(gpu);
    all.iter().copied().filter(|&dtype| dtype != DType::F16 || all.len() == 1)
}

/// What a variant's name must hold, with Hopper's instructions and with asynchronous copies.
#[derive(Clone, Copy)]
struct Expected<'a> {
    hopper: &'a str,
    ampere: &'a str,
}

impl Expected<'_> {
    fn check(self, gpu: &Gpu, variants: &[Variant]) {
        let words = match gpu.capability {
            (9, 0) if gpu.cuda >= (12, 0) => self.hopper,
            (8.., _) => self.ampere,
            (7, 5..) => "mma f16 2stages",
            _ => return assert_eq!(variants, []),
        };
        let name = variants.first().expect("the product runs on tensor cores").to_string();
        let is_named = |word: &str| name.split('-').any(|part| part.starts_with(word));
        assert!(words.split_whitespace().all(is_named), "{name} is not {words}");
    }
}

impl Card {
    /// [`Card::run`], and fails if a result is outside the documented bound.
    fn check(&self, problem: &Problem, options: Options) -> Vec<u8> {
        let results = self.run(problem, options);
        let name = options.variant.map_or("fma".into(), |variant| variant.to_string());
        if let Err(fault) = problem.admit(&results, &name) {
            panic!("{name}: {fault}\n{}", problem.kernel);
        }
        results
    }

    /// The bytes of the last buffer. On the simulator, fails if the product has a bank conflict.
    fn run(&self, Problem { kernel, inputs, .. }: &Problem, options: Options) -> Vec<u8> {
        let (results, report) = self.launch(kernel, inputs, options);
        if let Some(report) = report {
            let entries =
                ["contract", "mma", "wgmma"].map(|it| format!("launch kernel=rexla_{it} "));
            let launch = report.lines().find(|line| entries.iter().any(|it| line.starts_with(it)));
            let is_clean =
                launch.expect("a product ran").split(' ').any(|it| it == "bank_conflicts=0");
            let lines = report.lines().filter(|line| !line.contains("bank_conflicts=0"));
            assert!(is_clean, "{options:?}:\n{}\n{kernel}", lines.collect::<Vec<_>>().join("\n"));
        }
        results
    }

    /// Runs `small` as each variant of `large` would, on two multiprocessors so that a block which
    /// can take several tiles does.
    fn check_like(&self, large: &Kernel, small: &Kernel, values: Values, expected: Expected) {
        let gpu = Gpu { multiprocessors: 2, ..self.gpu };
        self.check_all(&rexla_ptx::variants(large, &gpu), small, values, expected);
    }

    /// The first variant must be right, and the others must give its bits.
    fn check_all(&self, variants: &[Variant], kernel: &Kernel, values: Values, expected: Expected) {
        expected.check(&self.gpu, variants);
        let problem = Problem::new(kernel, values);
        let first = Options { variant: variants.first().copied(), ..Options::default() };
        let results = self.check(&problem, first);
        for (nth, &variant) in variants.iter().enumerate().skip(1) {
            let options =
                Options { variant: Some(variant), wide_indices: nth == 2, ..Options::default() };
            assert!(
                self.run(&problem, options) == results,
                "{variant} differs from {}\n{kernel}",
                variants[0]
            );
        }
    }
}
