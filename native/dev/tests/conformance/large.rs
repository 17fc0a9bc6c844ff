//! Work that is too large for the evaluator: the accuracy of long sums, products that fill every
//! level of blocking, and the same bits on any number of threads.

use std::collections::HashMap;

use rexla_dev::data::Values;
use rexla_dev::evaluate::Element;
use rexla_dev::scalar::{float, to_f64};
use rexla_dev::{Outcome, Subject, Tensor, devices, gpu_with_wide_indices, is_simulated};
use rexla_ir::{DType, Literal, TensorType};

use crate::{assert_none, case, fast_devices, graph};

fn returning(output: Tensor<Element>) -> Outcome<Element> {
    Outcome { outputs: vec![output], calls: Vec::new() }
}

/// Equal terms round the same way at each step, so that a running sum of 2^16 of them is wrong in
/// the fourth digit. In blocks of up to a thousand the error stays under 1e-5.
#[test]
fn long_sums_are_blocked_or_pairwise() {
    let devices = devices();
    let sums: [(&[&str], &str, i64); 6] = [
        (&["f32[1048579]"], "sum %a", 1048579),
        (&["f32[17,65539]"], "sum %a axes=[1]", 65539),
        (&["f32[65539,17]"], "sum %a axes=[0]", 65539),
        (&["f32[524291]", "f32[524291]"], "dot %a, %b left=[0] right=[0]", 524291),
        (&["f32[65539]", "f32[65539,17]"], "dot %a, %b left=[0] right=[0]", 65539),
        (
            &["f32[4,65539]", "f32[65539,5]"],
            "dot %a, %b left=[1] right=[0] precision=highest",
            65539,
        ),
    ];
    assert_none(sums.into_iter().flat_map(|(types, statement, terms)| {
        let mut case = case(&graph(types, &[statement]), Values::Small);
        for (input, value) in case.inputs.iter_mut().zip([0.1, 1.0]) {
            input.elements.fill(float(DType::F32, value));
        }
        let [low, high] =
            [1.0 - 1e-5, 1.0 + 1e-5].map(|x| float(DType::F32, 0.1 * terms as f64 * x));
        let entry = case.module.entry();
        let wanted = returning(Tensor::cycling(
            entry.ty(entry.outputs()[0]),
            &[Element::Between(low, high)],
        ));
        devices.iter().filter_map(move |device| {
            let error = device.check(&case, &wanted).err()?;
            Some(format!("{}: `{statement}` of {types:?}: {error}", device.name))
        })
    }));
}

#[test]
fn large_products_are_exact_on_small_integers() {
    let devices = fast_devices();
    assert_none([(261, 531, 275), (1061, 67, 139), (53, 97, 4133)].into_iter().flat_map(
        |(m, k, n)| {
            let types = [format!("f32[{m},{k}]"), format!("f32[{k},{n}]")];
            let case = case(&graph(&types, &["dot %a, %b left=[1] right=[0]"]), Values::Small);
            let [a, b] = [0, 1].map(|side| case.inputs[side].map(|x| to_f64(x) as i64).elements);
            let wanted = returning(Tensor::from_fn(&TensorType::new(DType::F32, &[m, n]), |at| {
                let terms =
                    (0..k).map(|i| a[(at[0] * k + i) as usize] * b[(i * n + at[1]) as usize]);
                Element::Exact(Literal::int(DType::F32, terms.sum()))
            }));
            devices.iter().filter_map(move |device| {
                Some(format!("{}: {types:?}: {}", device.name, device.check(&case, &wanted).err()?))
            })
        },
    ));
}

#[test]
fn inexact_sums_repeat_across_runs_and_thread_counts() {
    let devices = fast_devices();
    let softmax = ["exp %a", "sum %0 axes=[1]", "reshape %1 : f32[131,1]", "divide %0, %2"];
    let texts = [
        graph(&["f32[600011]"], &["sum %a"]),
        graph(&["f32[200003]"], &["sum %a"]),
        graph(&["f32[523,1031]"], &["sum %a axes=[0]", "sum %a axes=[1]"]),
        graph(&["f32[40009,17]"], &["sum %a axes=[0]"]),
        graph(&["f32[131,2053]"], &softmax),
        graph(&["f32[131,1100]", "f32[1100,150]"], &["dot %a, %b left=[1] right=[0]"]),
        graph(&["f32[2053]", "f32[2053,517]"], &["dot %a, %b left=[0] right=[0]"]),
        graph(&["f32[517,2053]", "f32[2053]"], &["dot %a, %b left=[1] right=[0]"]),
        graph(&["f32[2,35,23,21]", "f32[19,35,3,3]"], &["conv %a, %b low=[1,1] high=[1,1]"]),
    ];
    assert_none(texts.iter().flat_map(|text| {
        let case = case(text, Values::Ordinary);
        let mut firsts = HashMap::new();
        devices.iter().chain(&devices).filter_map(move |device| {
            let found = device.run(&case).unwrap();
            let kind = device.name.split(" x").next();
            let differs = *firsts.entry(kind).or_insert_with(|| found.clone()) != found;
            differs.then(|| format!("{} gives other bits than before for\n{text}", device.name))
        })
    }));
}

/// Each graph slices five elements, at positions past 2^32, from a tensor that is never stored.
#[test]
fn indices_past_32_bits_do_not_wrap() {
    const START: i64 = (1 << 32) - 2;
    const STEP: i64 = 1_000_000_007;
    let positions = [0, 1, 2, 3, 4].map(|i| START + i * STEP);
    let counting = "%flat = iota : s64[17179869184]";
    let repeating = "%wide = broadcast %seven axes=[1] : s64[65537,7,65539]
        %turned = transpose %wide axes=[2,1,0]
        %flat = reshape %turned : s64[30066606101]";
    let padded = "%fill = const value=-1 : s64[]
        %flat = pad %seven, %fill low=[4294967294] interior=[2000000013]";
    let sources = [
        (counting, positions),
        (repeating, positions.map(|at| 10 + at / 65537 % 7)),
        (padded, [10, -1, 11, -1, 12]),
    ];
    let devices = devices();
    assert_none(sources.into_iter().filter_map(|(source, wanted)| {
        let text = format!(
            "# input 0: 10 11 12 13 14 15 16
            graph main(%seven: s64[7]) {{
                {source}
                %y = slice %flat starts=[{START}] strides=[{STEP}] : s64[5]
                return %y
            }}"
        );
        let wanted = wanted.map(|x| Element::Exact(Literal::int(DType::S64, x)));
        let wanted = returning(Tensor::cycling(&TensorType::new(DType::S64, &[5]), &wanted));
        devices.iter().find_map(|device| {
            let error = device.check(&case(&text, Values::Small), &wanted).err()?;
            Some(format!("{}: {error}\n{text}", device.name))
        })
    }));
}

/// Sums 0, 1, 2 and so on, which are never stored.
fn sum_positions(device: &Subject, dims: &[i64]) {
    let (ty, count) = (TensorType::new(DType::U64, dims), i128::from(dims.iter().product::<i64>()));
    let text = format!("graph main() {{\n %all = iota : {ty}\n %y = sum %all\n return %y\n}}");
    let found = device.run(&case(&text, Values::Small)).unwrap().outputs[0].elements[0];
    assert_eq!(found.as_int(), Some(count * (count - 1) / 2), "{ty} on {}", device.name);
}

/// Only the fastest CPU and a real GPU have the time for all of it.
#[test]
fn a_sum_of_more_than_2_to_the_32_elements_is_right() {
    let devices = devices();
    let cpu = devices.iter().rfind(|device| device.name.starts_with("cpu"));
    let is_real = |device: &&Subject| device.name == "cuda" && !is_simulated();
    for device in cpu.into_iter().chain(devices.iter().find(is_real)) {
        sum_positions(device, &[(1 << 32) + 15]);
    }
    for device in devices.iter().chain(&gpu_with_wide_indices()) {
        sum_positions(device, &[(1 << 18) + 3]);
        sum_positions(device, &[257, 1031]);
    }
}
