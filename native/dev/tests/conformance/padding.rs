//! Attention over a padded KV cache: what is skipped changes no bit, and is not read.

use std::ops::Range;

use rexla_dev::data::Values;
use rexla_dev::scalar::{float, to_f64};
use rexla_dev::{Case, Subject, Tensor};
use rexla_ir::DType;

use crate::{case, fast_devices};

const KEYS: i64 = 1130;

/// So low that a key has no weight, and too high to count as padding, so that every key is read.
const UNRECOGNIZED: [(DType, &str); 3] =
    [(DType::F32, "-1e8"), (DType::BF16, "-1e8"), (DType::F16, "-8000")];

/// The two ways to write a mask.
const ADDED: &str = "%bias = select %sees, %zero, %fill; %l = add %scaled, %bias";
const SELECTED: &str = "%l = select %sees, %scaled, %fill";

/// Two sequences, each with one head of keys that `group` heads of queries share.
#[derive(Clone, Copy, Debug)]
struct Step {
    dtype: DType,
    group: i64,
    queries: i64,
    mask: &'static str,
    fill: &'static str,
    scale: f64,
}

const STEP: Step = Step {
    dtype: DType::F32,
    group: 3,
    queries: 1,
    mask: ADDED,
    fill: "-3.4028235e38",
    scale: 0.25,
};

impl Step {
    /// `sees` takes a sequence, a query and a key.
    fn case(&self, sees: &dyn Fn(i64, i64, i64) -> bool) -> Case {
        let Self { dtype, group, queries, mask, fill, scale } = *self;
        let (all, batch) =
            (format!("{dtype}[2,{group},{queries},{KEYS}]"), "left_batch=[0] right_batch=[0]");
        let text = format!(
            "graph main(%q: {dtype}[2,{group},{queries},16], %k: {dtype}[2,{KEYS},16], %v: {dtype}[2,{KEYS},16], %flags: f32[2,1,{queries},{KEYS}]) {{
               %s = dot %q, %k left=[3] right=[2] {batch}
               %scale = const value={scale} : {dtype}[]; %scaled = multiply %s, %scale
               %zero = const value=0 : {dtype}[]; %fill = const value={fill} : {dtype}[]
               %sees = nonzero %flags; {mask}
               %m = reduce_max %l axes=[3]; %mb = broadcast %m axes=[0,1,2] : {all}
               %d = subtract %l, %mb; %e = exp %d
               %t = sum %e axes=[3]; %tb = broadcast %t axes=[0,1,2] : {all}; %p = divide %e, %tb
               %y = dot %p, %v left=[3] right=[1] {batch}
               return %y
             }}"
        );
        let mut case = case(&text.replace(';', "\n"), Values::Ordinary);
        for (flag, at) in case.inputs[3].elements.iter_mut().zip(0..) {
            let holds = sees(at / KEYS / queries, at / KEYS % queries, at % KEYS);
            *flag = float(DType::F32, u8::from(holds).into());
        }
        case
    }

    /// Fails unless the result has the bits that reading every key gives.
    fn check(&self, device: &Subject, sees: &dyn Fn(i64, i64, i64) -> bool) -> Tensor {
        let (_, fill) = UNRECOGNIZED.into_iter().find(|it| it.0 == self.dtype).unwrap();
        let [found, expected] =
            [*self, Self { fill, ..*self }].map(|it| run(device, &it.case(sees)));
        assert!(found == expected, "{}: {self:?}", device.name);
        found
    }
}

fn run(device: &Subject, case: &Case) -> Tensor {
    device.run(case).unwrap().outputs.remove(0)
}

/// Makes these keys and their values NaN in both sequences.
fn poison(case: &mut Case, keys: impl Fn(i64) -> bool) {
    for operand in &mut case.inputs[1..3] {
        let own = operand.elements.iter_mut().zip(0..).filter(|(_, at)| keys(at / 16 % KEYS));
        own.for_each(|(element, _)| *element = float(element.dtype, f64::NAN));
    }
}

#[test]
fn decoding_reads_no_padding_on_either_side_and_keeps_its_bits() {
    let steps = [
        STEP,
        Step { group: 1, fill: "-inf", scale: -0.25, ..STEP },
        Step { group: 2, queries: 4, mask: SELECTED, fill: "-1e9", ..STEP },
        Step { dtype: DType::BF16, fill: "-3.3895314e38", ..STEP },
        Step { dtype: DType::F16, fill: "-65504", ..STEP },
    ];
    let filled: [Range<i64>; 5] = [0..33, 1090..KEYS, 500..790, 1129..KEYS, 255..257];
    for device in fast_devices() {
        for (step, filled) in steps.iter().flat_map(|step| filled.iter().map(move |it| (step, it)))
        {
            // Each query sees another part.
            let sees = |sequence: i64, query: i64, key: i64| {
                (filled.start + query.min(filled.end - filled.start - 1)..filled.end).contains(&key)
                    && (key % 7 != sequence + 3 || key == filled.end - 1)
            };
            let expected = step.check(&device, &sees);
            let mut case = step.case(&sees);
            poison(&mut case, |key| !(filled.start - 32..filled.end + 16).contains(&key));
            assert!(run(&device, &case) == expected, "{}: {step:?}, {filled:?}", device.name);
        }
    }
}

#[test]
fn holes_large_groups_and_prompts_keep_their_bits() {
    for device in fast_devices() {
        STEP.check(&device, &|_, _, key| !(20..=1100).contains(&key));
        STEP.check(&device, &|sequence, _, key| key / 100 == 2 + 8 * sequence);
        for step in [Step { group: 16, ..STEP }, Step { group: 20, queries: 3, ..STEP }] {
            step.check(&device, &|_, query, key| (700..760 + query).contains(&key));
        }
        let prompt = Step { group: 1, queries: 70, ..STEP };
        for padding in [300, 1000] {
            prompt.check(&device, &|_, query, key| (padding..=padding + query).contains(&key));
        }
    }
}

#[test]
fn a_row_that_is_masked_throughout_is_the_mean_of_all_values_or_nan() {
    for device in fast_devices() {
        for (queries, fill) in [(2, STEP.fill), (2, "-inf"), (70, STEP.fill)] {
            let step = Step { group: 1, queries, fill, ..STEP };
            let case = step.case(&|_, query, key| query > 0 && key > 1100);
            let (found, values) = (run(&device, &case), &case.inputs[2].elements);
            for (feature, &found) in found.elements[..16].iter().enumerate() {
                let column = values.iter().skip(feature).step_by(16).take(KEYS as usize);
                let (mean, found) =
                    (column.map(|&x| to_f64(x)).sum::<f64>() / KEYS as f64, to_f64(found));
                let is_right =
                    if fill == "-inf" { found.is_nan() } else { (found - mean).abs() < 1e-5 };
                assert!(is_right, "{}: {step:?}: {found}, and the mean is {mean}", device.name);
            }
        }
    }
}

#[test]
fn a_score_can_still_beat_an_added_fill_that_is_not_the_lowest() {
    for device in fast_devices() {
        let mut case = Step { fill: "-1e9", ..STEP }.case(&|_, _, key| key > 1100);
        case.inputs[0].elements.fill(float(DType::F32, 1.0));
        case.inputs[1].elements[..16].fill(float(DType::F32, 1e12));
        let found = run(&device, &case);
        for (&found, &value) in found.elements.iter().zip(&case.inputs[2].elements[..16]) {
            assert!((to_f64(found) - to_f64(value)).abs() < 1e-5, "{}", device.name);
        }
    }
}
