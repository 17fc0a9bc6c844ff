//! Each tiling that some shape selects, on the probe by which a device would check it.

use std::collections::BTreeMap;

use rexla_dev::data::Values;
use rexla_dev::scalar::{float, to_f64};
use rexla_ir::DType;
use rexla_ptx::{Options, variants};

use crate::common::Card;
use crate::matrices::product;
use crate::reference::Problem;
use crate::widths;

#[test]
fn every_tiling_passes_its_probe() {
    let card = Card::at_least(7, 5);
    let sides = [24, 64, 128, 1024, 1025, 16384];
    let mut tilings = BTreeMap::new();
    for t in widths(&card.gpu) {
        for (nth, (m, n)) in sides.into_iter().flat_map(|m| sides.map(|n| (m, n))).enumerate() {
            let kernel = product(t, [1, m, n, 4096], ["kn", "kk", "mn", "mk", "kn"][nth % 5]);
            for variant in variants(&kernel, &card.gpu) {
                let name = variant.to_string();
                let words: Vec<&str> = name.split('-').collect();
                let tile = words[2].rsplit_once('x').unwrap().0;
                tilings.entry([words[0], words[1], tile, words[3]].join(" ")).or_insert(variant);
            }
        }
    }
    assert!(tilings.len() >= 8, "{:?}", tilings.keys());
    for probe in tilings.values().map(|variant| variant.probe()) {
        probe.kernel.verify().unwrap();
        let mut problem = Problem::new(&probe.kernel, Values::Ordinary);
        for input in &mut problem.inputs {
            *input = input.map(|it| float(it.dtype, to_f64(it) / 2.0));
        }
        let found =
            card.check(&problem, Options { variant: Some(probe.variant), ..Options::default() });
        let wanted = card.run(&problem, Options { portable: true, ..Options::default() });
        let floats = |bytes: &[u8]| -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
        };
        let mut errors =
            floats(&found).into_iter().zip(floats(&wanted)).map(|(x, y)| f64::from(x - y).abs());
        assert!(errors.all(|error| error <= probe.tolerance), "{}", probe.variant);
        // A misplaced term would show.
        assert!(probe.tolerance < 1.0, "{}: {}", probe.variant, probe.tolerance);
    }
}

#[test]
fn the_tiles_of_fused_multiply_adds_in_every_layout() {
    let card = Card::open();
    for (nth, side) in [125, 60, 29, 13].into_iter().enumerate() {
        for layout in ["kn", "mk"] {
            // Enough batches that the largest tile which fits is chosen.
            let kernel =
                product(DType::F32, [48, side + 3, side + 3 * (nth as i64 % 2), 20], layout);
            card.check(
                &Problem::new(&kernel, Values::Ordinary),
                Options { portable: true, ..Options::default() },
            );
        }
    }
}
