//! Every code and every rounding boundary of the 8-bit floats and the 2- and 4-bit integers.
//!
//! The reference here shares nothing with `rexla_ir::Minifloat`, on which the compiler and the
//! evaluator both rest. `edges` holds every op on the small integers to every pair of their values.

use rexla_dev::data::Values;
use rexla_dev::evaluate::Element;
use rexla_dev::scalar::{self, float, to_f64};
use rexla_dev::{Outcome, Subject, Tensor, devices};
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, TensorType, UnaryOp};

use crate::{assert_none, case, graph};

const FLOATS: [DType; 2] = [DType::F8, DType::F8E4M3];
const SMALL: [DType; 6] = [DType::F8, DType::F8E4M3, DType::S2, DType::S4, DType::U2, DType::U4];

/// The magnitudes by their codes, walking up from 0 in steps that double with each binade. The last
/// is what overflow gives: 448, or 65536, which stands for infinity.
fn ladder(dtype: DType) -> Vec<f64> {
    let (mut step, per_binade, last) =
        if dtype == DType::F8 { (1.0 / 65536.0, 4.0, 65536.0) } else { (1.0 / 512.0, 8.0, 448.0) };
    let next = |&x: &f64| {
        step *= if x >= 2.0 * per_binade * step { 2.0 } else { 1.0 };
        (x < last).then_some(x + step)
    };
    std::iter::successors(Some(0.0), next).collect()
}

struct Reference {
    ladders: [Vec<f64>; 2],
}

impl Reference {
    fn new() -> Self {
        Self { ladders: FLOATS.map(ladder) }
    }

    fn ladder(&self, dtype: DType) -> Option<&[f64]> {
        FLOATS.iter().position(|&other| other == dtype).map(|at| &self.ladders[at][..])
    }

    fn value(&self, x: Literal) -> f64 {
        let Some(ladder) = self.ladder(x.dtype) else { return to_f64(x) };
        let magnitude = match ladder.get(x.bits as usize % 128) {
            Some(65536.0) => f64::INFINITY,
            other => other.copied().unwrap_or(f64::NAN),
        };
        if x.bits < 128 { magnitude } else { -magnitude }
    }

    fn convert(&self, x: Literal, dtype: DType) -> Literal {
        let value = self.value(x);
        let bits = if let Some(ladder) = self.ladder(dtype) {
            let above =
                ladder.partition_point(|&rung| rung < value.abs()).clamp(1, ladder.len() - 1);
            let middle = (ladder[above - 1] + ladder[above]) / 2.0;
            let is_lower = value.abs() < middle || (value.abs() == middle && above % 2 == 1);
            let code = if value.is_nan() { 127 } else { above - usize::from(is_lower) };
            code as u64 + 128 * u64::from(value.is_sign_negative())
        } else if dtype.bits() < 8 {
            let count = 1 << dtype.bits();
            let least = if dtype.is_signed_int() { -count / 2 } else { 0 };
            let whole = x.as_int().unwrap_or((value as i128).clamp(least, least + count - 1));
            whole.rem_euclid(count) as u64
        } else {
            return if x.dtype.is_int() { x.convert(dtype) } else { float(dtype, value) };
        };
        Literal { dtype, bits }
    }
}

fn codes(dtype: DType) -> Vec<Literal> {
    (0..1 << dtype.bits()).map(|bits| Literal { dtype, bits }).collect()
}

/// Holds the evaluator and each device to the `results` of some statements on vectors.
fn check(
    devices: &[Subject],
    inputs: &[&[Literal]],
    results: impl Iterator<Item = (String, Vec<Literal>)>,
) -> Vec<String> {
    let vector =
        |x: &[Literal]| Tensor::cycling(&TensorType::new(x[0].dtype, &[x.len() as i64]), x);
    let (statements, outputs): (Vec<_>, Vec<_>) = results.map(|(s, x)| (s, vector(&x))).unzip();
    let types: Vec<_> = inputs.iter().map(|x| vector(x).ty.to_string()).collect();
    let text = graph(&types, &statements);
    let mut case = case(&text, Values::Small);
    case.inputs = inputs.iter().map(|x| vector(x)).collect();
    let wanted = outputs.iter().map(|x| x.map(Element::Exact)).collect();
    let wanted = Outcome { outputs: wanted, calls: Vec::new() };
    let evaluated = case.expected().unwrap().outputs.into_iter();
    let outputs = evaluated.map(|x| x.map(|x| x.exact().unwrap())).collect();
    let verdicts = devices.iter().map(|device| (&device.name[..], device.check(&case, &wanted)));
    (verdicts.chain([("the evaluator", wanted.admit(&Outcome { outputs, calls: Vec::new() }))]))
        .filter_map(|(name, verdict)| Some(format!("{name}: {}\n{text}", verdict.err()?)))
        .collect()
}

fn check_conversions(devices: &[Subject], from: &[Literal], to: &[DType]) -> Vec<String> {
    let reference = Reference::new();
    let results = to.iter().map(|&dtype| {
        let statement = format!("convert %a : {dtype}[{}]", from.len());
        (statement, from.iter().map(|&x| reference.convert(x, dtype)).collect())
    });
    check(devices, &[from], results)
}

#[test]
fn the_ladders_have_the_published_rungs() {
    let [e5m2, e4m3] = FLOATS.map(ladder);
    assert_eq!([e5m2[4], e5m2[0x3c], e5m2[0x7b]], [1.0 / 16384.0, 1.0, 57344.0]);
    assert_eq!([e4m3[8], e4m3[0x38], e4m3[0x7e]], [1.0 / 64.0, 1.0, 448.0]);
    assert_eq!([e5m2.len(), e4m3.len()], [0x7d, 0x7f]);
}

#[test]
fn every_code_converts_to_every_type() {
    let (devices, all) = (devices(), [DType::NATIVE, &SMALL].concat());
    assert_none(SMALL.into_iter().flat_map(|from| check_conversions(&devices, &codes(from), &all)));
}

/// The values of each type on and beside each code, each tie and each small integer.
#[test]
fn every_boundary_rounds_once_from_every_type() {
    let devices = devices();
    let rungs = FLOATS.map(ladder).concat();
    let ties = rungs.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0);
    let magnitudes = ties.chain(rungs.clone()).chain((0..=17).map(f64::from));
    let marks: Vec<_> = magnitudes.chain([464.0, 480.0]).flat_map(|x| [x, -x]).collect();
    assert_none(DType::NATIVE.iter().flat_map(|&dtype| {
        let near = marks.iter().flat_map(|&mark| {
            let bits = float(dtype, mark).bits;
            [bits.wrapping_sub(1), bits, bits.wrapping_add(1)]
        });
        let near = near.map(|bits| Literal::from_bytes(dtype, &bits.to_le_bytes()));
        let from = match dtype.bits() {
            8 => codes(dtype),
            _ => near.chain(rexla_dev::data::edges(dtype)).collect(),
        };
        check_conversions(&devices, &from, &SMALL)
    }));
}

#[test]
fn unary_ops_on_every_code() {
    let (devices, reference) = (devices(), &Reference::new());
    assert_none(FLOATS.into_iter().flat_map(|dtype| {
        let all = codes(dtype);
        let results = UnaryOp::ALL.iter().filter(|op| op.accepts(dtype)).map(|&op| {
            let wide = |&x| scalar::unary(op, reference.convert(x, DType::F32));
            (format!("{op} %a"), all.iter().map(|x| reference.convert(wide(x), dtype)).collect())
        });
        check(&devices, &[&all], results)
    }));
}

#[test]
fn binary_ops_on_every_pair_of_codes() {
    let (devices, reference) = (crate::fast_devices(), &Reference::new());
    assert_none(FLOATS.into_iter().flat_map(|dtype| {
        let all = codes(dtype);
        let (a, b): (Vec<_>, Vec<_>) =
            all.iter().flat_map(|&a| all.iter().map(move |&b| (a, b))).unzip();
        let wide = |&x: &Literal| reference.convert(x, DType::F32);
        let pairs = || a.iter().map(wide).zip(b.iter().map(wide));
        let binary = BinaryOp::ALL.iter().filter(|op| op.accepts(dtype)).map(|&op| {
            let results = pairs().map(|(a, b)| reference.convert(scalar::binary(op, a, b), dtype));
            (format!("{op} %a, %b"), results.collect())
        });
        let comparisons = CompareOp::ALL.iter().map(|&op| {
            (format!("{op} %a, %b"), pairs().map(|(a, b)| scalar::compare(op, a, b)).collect())
        });
        check(&devices, &[&a, &b], binary.chain(comparisons))
    }));
}
