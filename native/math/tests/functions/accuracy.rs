//! The error bounds. Each test prints the worst error it saw, for `--nocapture`.

use std::env;

use fastrand::Rng;

use crate::catalogue::{DOUBLE, FUNCTIONS, Function, SINGLE, Width};

pub const SINGLE_BOUND: f64 = 2.0;
const DOUBLE_BOUND: f64 = 4.0;
const SAMPLES: usize = 50_000;

/// The greatest error, with its operands.
pub type Worst = (f64, (f64, f64));

fn worst(errors: impl Iterator<Item = Worst>) -> Worst {
    errors.max_by(|a, b| a.0.total_cmp(&b.0)).expect("a function has no test cases")
}

fn against_reference(width: Width, function: &Function, (x, y): (f64, f64)) -> Worst {
    (width.error((width.evaluate)(function, x, y), (function.reference)(x, y)), (x, y))
}

fn sampled(width: Width, function: &Function, count: usize) -> Worst {
    let mut rng = Rng::with_seed(1);
    worst(
        (0..count).map(|_| against_reference(width, function, width.operands(function, &mut rng))),
    )
}

pub fn check<'a>(
    functions: impl IntoIterator<Item = &'a Function>,
    bound: f64,
    measure: impl Fn(&Function) -> Worst,
) {
    let mut failed = Vec::new();
    for function in functions {
        let (error, (x, y)) = measure(function);
        let second = if function.binary { format!(", {y:e}") } else { String::new() };
        let line = format!("{:8} {error:.3} ULP at {x:e}{second}", function.name);
        println!("{line}");
        if error > if function.is_exact() { 0.0 } else { bound } {
            failed.push(line);
        }
    }
    assert!(failed.is_empty(), "over the bound:\n{}", failed.join("\n"));
}

/// `REXLA_MATH_PAIRS` is the number of samples for each binary function.
#[test]
fn f32_samples_are_within_the_bound() {
    let pairs = env::var("REXLA_MATH_PAIRS").map_or(SAMPLES, |text| text.parse().unwrap());
    check(FUNCTIONS, SINGLE_BOUND, |function| {
        sampled(SINGLE, function, if function.binary { pairs } else { SAMPLES })
    });
}

/// The reference has an error of its own here, so this finds gaps between the cases of the precise
/// table and does not measure the bound.
#[test]
fn f64_samples_agree_with_libm() {
    check(FUNCTIONS, DOUBLE_BOUND, |function| sampled(DOUBLE, function, SAMPLES));
}

/// `REXLA_MATH_TABLE` names a larger table from `tools/reference.py` to use instead.
#[test]
fn f64_table_is_within_the_bound() {
    let table = match env::var("REXLA_MATH_TABLE") {
        Ok(path) => std::fs::read_to_string(path).expect("REXLA_MATH_TABLE names no text file"),
        Err(_) => include_str!("reference.txt").to_owned(),
    };
    check(FUNCTIONS.iter().filter(|function| !function.is_exact()), DOUBLE_BOUND, |function| {
        let rows = table.lines().filter_map(|l| l.strip_prefix(function.name)?.strip_prefix(' '));
        worst(rows.map(|row| {
            let fields: Vec<f64> = row.split(' ').map(|field| field.parse().unwrap()).collect();
            let [.., y, nearest, excess] = fields[..] else { panic!("short row: {row}") };
            let got = (function.double)(fields[0], y);
            (((got - nearest) / DOUBLE.ulp(nearest) - excess).abs(), (fields[0], y))
        }))
    });
}

/// The floats nearest to multiples of pi/2 lose the most to cancellation.
#[test]
fn f32_angles_near_quarter_turns_are_within_the_bound() {
    let closest_of_all = 16_367_173.0 * 2f64.powi(72);
    let circular = FUNCTIONS.iter().filter(|f| matches!(f.name, "sin" | "cos" | "tan"));
    check(circular, SINGLE_BOUND, |function| {
        let turns =
            (1..200_000).map(|n| (SINGLE.round)(f64::from(n) * std::f64::consts::FRAC_PI_2));
        worst(turns.chain([closest_of_all]).map(|x| against_reference(SINGLE, function, (x, 0.0))))
    });
}

#[test]
fn the_f64_angle_nearest_a_quarter_turn_is_within_the_bound() {
    let x = libm::ldexp(6_381_956_970_095_103.0, 797);
    let circular = FUNCTIONS.iter().filter(|f| matches!(f.name, "sin" | "cos" | "tan"));
    check(circular, DOUBLE_BOUND, |function| against_reference(DOUBLE, function, (x, 0.0)));
}
