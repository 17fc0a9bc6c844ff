//! The phase split of a strided convolution's gradient, which a small card makes for small kernels.

use rexla_dev::Case;
use rexla_dev::data::Values;
use rexla_ir::{Literal, Number};

use crate::child::{count, spawn, split, subject};

#[test]
fn a_dilated_input_runs_in_phases_whatever_the_weights() {
    let child = |_: &str| {
        for (window, options, phases) in [
            (3, "interior=[1,1] low=[1,1] high=[2,2]", 4),
            (4, "interior=[2,1] low=[2,0] high=[1,3]", 6),
            (1, "interior=[1,1] high=[1,1]", 4),
        ] {
            let channels = if window == 1 { 96 } else { 16 };
            let text = format!(
                "graph main(%x: f32[2,{channels},11,12], %w: f32[24,{channels},{window},{window}]) {{
                   %y = conv %x, %w {options}
                   return %y
                 }}"
            );
            let mut case = Case::parse(&text, Values::Small).unwrap();
            // It makes NaN of the zeros that it meets, in its own phase and in the others.
            let weight = &mut case.inputs[1].elements[channels * window * window + 5];
            *weight = Literal::new(weight.dtype, Number::Float(f64::INFINITY));
            let before = count("kernels_run");
            case.check(&[subject(None).unwrap()]).unwrap_or_else(|error| panic!("{error}\n{text}"));
            assert_eq!(count("kernels_run") - before, 1 + phases, "{text}");
        }
    };
    split(child, || {
        drop(spawn("", &[("REXLA_SIM_PROFILE", "p100"), ("REXLA_SIM_ATTRIBUTES", "16=1")]))
    });
}
