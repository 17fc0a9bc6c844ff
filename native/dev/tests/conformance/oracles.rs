//! The checks themselves can fail: the evaluator's ranges are narrow, and the interpreter refuses
//! kernels that break a promise.

use std::sync::Arc;

use rexla_dev::data::Values;
use rexla_dev::evaluate::Element;
use rexla_dev::scalar::{float, to_f64};
use rexla_dev::{Interpreter, Outcome, Tensor};
use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_runtime::Device;

use crate::{case, graph};

#[test]
fn an_inexact_sum_admits_every_order_and_little_else() {
    let case = case(&graph(&["f32[100]"], &["abs %a", "sum %0", "log %1"]), Values::Ordinary);
    let expected = case.expected().unwrap().outputs;
    let (sum, log) = (expected[1].elements[0], expected[2].elements[0]);
    let mut terms = case.inputs[0].map(|x| to_f64(x).abs() as f32).elements;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        rng.shuffle(&mut terms);
        let total = f64::from(terms.iter().sum::<f32>());
        for (element, value) in [(sum, total), (log, total.ln())] {
            let admitted =
                [1.0 - 2e-5, 1.0, 1.0 + 2e-5].map(|x| element.admits(float(DType::F32, value * x)));
            assert_eq!(admitted, [false, true, false], "{value} against {element}");
        }
    }
}

#[test]
fn inexact_complex_results_have_narrow_ranges() {
    let inputs = "# input 0: 3 4 1 -2 0.5 1 2 0\n# input 1: 1 2";
    let statements = ["abs %a", "divide %a, %b", "fft %a inverse=false", "fft %a inverse=true"];
    let case = case(&(graph(&["c64[4]", "c64[4]"], &statements) + inputs), Values::Small);
    let outputs = case.expected().unwrap().outputs;
    for (output, at, value) in [(0, 0, 5.0), (1, 0, 2.2), (1, 1, -0.4), (2, 3, 4.0), (3, 3, 0.5)] {
        let element = outputs[output].elements[at];
        let admitted = [-2e-5, 0.0, 2e-5].map(|x| element.admits(float(DType::F32, value + x)));
        assert_eq!(admitted, [false, true, false], "{value} against {element}");
    }
}

#[test]
fn what_devices_may_vary_is_not_checked() {
    let statements = ["sum %a", "const value=1 : f32[]", "less %0, %1", "bitcast %b : u32[]"];
    let inputs = "# input 0: 1e8 1.5 -1e8\n# input 1: nan";
    let case = case(&(graph(&["f32[3]", "f32[]"], &statements) + inputs), Values::Small);
    let outputs = case.expected().unwrap().outputs;
    assert_eq!([outputs[2].elements[0], outputs[3].elements[0]], [Element::Unknown; 2]);
}

#[test]
fn a_zero_of_the_wrong_sign_is_a_difference() {
    let case = case(&(graph(&["f32[2]"], &["negate %a"]) + "# input 0: 1 0"), Values::Small);
    let elements = [-1.0, 0.0].map(|x| float(DType::F32, x));
    let found =
        Outcome { outputs: vec![Tensor::cycling(&case.inputs[0].ty, &elements)], calls: vec![] };
    let error = case.expected().unwrap().admit(&found).unwrap_err();
    assert_eq!(error, "output 0 at [1] is 0.0, not -0.0 (1 of f32[2] wrong)");
}

/// Runs `b1[store] = b0[load]` over four points, with only the first `written` bytes of `b0` set.
fn copy(load: Index, store: Index, written: usize, in_place: bool) -> Result<[u8; 4], String> {
    let buffer = |written| Buffer { dtype: DType::U8, elements: 4, written };
    let scalar = Scalar::Load { buffer: 0, index: load, bounds: Vec::new() };
    let kernel = Kernel {
        skeleton: Skeleton::Map,
        axes: vec![Axis { extent: 4, role: Role::Outer }],
        buffers: vec![buffer(false), buffer(true)],
        values: vec![Value { dtype: DType::U8, scalar }],
        stores: vec![Store { buffer: 1, index: store, value: ValueId(0) }],
    };
    let device = Interpreter::default();
    let [from, to] = [(); 2].map(|()| device.reserve(4).unwrap().unwrap());
    let mut result = [0; 4];
    // SAFETY: the interpreter's addresses are only names, and it checks every access.
    let outcome = device.load(&[Arc::new(kernel)], &rexla_runtime::CodeCache::Off).and_then(
        |programs| unsafe {
            device.write(from, &[1, 2, 3, 4][..written])?;
            programs[0].launch(&[from, if in_place { from } else { to }])?;
            device.read(to, &mut result)
        },
    );
    outcome.map(|()| result).map_err(|error| error.to_string())
}

#[test]
fn the_interpreter_refuses_broken_kernels() {
    let i = || Index::axis(0, 4);
    assert_eq!(copy(i() * -1 + 3, i(), 4, false), Ok([4, 3, 2, 1]));
    for (result, cause) in [
        (copy(i() + 1, i(), 4, false), "b0[4] is outside its 4 elements"),
        (copy(i(), i() + 1, 4, false), "does not fit its buffer"),
        (copy(i(), i().quotient(2), 4, false), "b1[0] is stored twice"),
        (copy(i(), i(), 3, false), "read before it is written"),
        (copy(i(), i(), 4, true), "overlaps another buffer"),
    ] {
        assert!(result.as_ref().is_err_and(|error| error.contains(cause)), "{result:?}");
    }
}
