//! The factorisations that iterate end on any matrix.
//!
//! Both divide and conquer, and find each root by a search. Banded matrices go through the first
//! reduction unchanged, so they aim at that search: with clusters, exact ties, and parts whose squares
//! vanish.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rexla_ir::syntax;
use rexla_runtime::{Client, Progress, Run};

use crate::fuzz::seeds;
use crate::numbers::pick;

const ORDER: usize = 130;

/// One matrix takes a ten-thousandth of this.
const NEVER: Duration = Duration::from_secs(100);

fn matrix(rng: &mut Rng) -> Vec<f64> {
    let scales = [0.0, 1.0, 1e-8, 1e-16, 1e-80, 1e-150, 1e-160, 1e-300, 3e-308, 1e-320, 5e-324];
    let (band, run) = (pick(rng, &[1, 1, 1, ORDER]), pick(rng, &[1, 2, 8, 33, 65]));
    let (noise, decay) =
        (pick(rng, &[0.0, 1e-15, 1e-8, 1.0]), pick(rng, &[1.0f64, 1.0, 0.1, 0.003]));
    let (few, whole) =
        ([1.0, pick(rng, &scales), pick(rng, &scales)], pick(rng, &[1.0, 1.0, 8e307]));
    let (mut a, mut scale) = (vec![0.0; ORDER * ORDER], [1.0; 2]);
    for i in 0..ORDER {
        if i % run == 0 {
            scale = [pick(rng, &few), pick(rng, &few)];
        }
        for j in i..ORDER.min(i + band + 1) {
            let size = scale[usize::from(i != j)] * decay.powi(i as i32) * whole;
            a[i * ORDER + j] = size * (1.0 + noise * rng.f64());
        }
    }
    if rng.u8(..16) == 0 {
        a[rng.usize(..ORDER) * (ORDER + 1)] = pick(rng, &[f64::NAN, f64::INFINITY]);
    }
    a
}

fn factor(client: &Client, statements: &str, a: &[f64]) -> Vec<f64> {
    let text = format!("graph main(%a: f64[{ORDER},{ORDER}]) {{\n{statements}\nreturn %values\n}}");
    let executable = client.compile(&Arc::new(syntax::parse(&text).unwrap())).unwrap();
    let bytes: Vec<u8> = a.iter().flat_map(|x| x.to_le_bytes()).collect();
    let mut run = Run::new(executable, vec![client.upload(&bytes).unwrap()]).unwrap();
    let Ok(Progress::Done(results)) = run.advance(Duration::MAX) else { panic!("no results") };
    let mut values = [[0; 8]; ORDER];
    results[0].read(0, values.as_flattened_mut()).unwrap();
    values.map(f64::from_le_bytes).into()
}

#[test]
fn the_search_for_eigenvalues_and_singular_values_ends() {
    let (done, answers) = mpsc::channel();
    thread::spawn(move || {
        let client = crate::client();
        for seed in seeds(60) {
            let a = matrix(&mut Rng::with_seed(seed));
            let values = [
                "%t = transpose %a\n%f = eigh %t\n%values = result %f index=0",
                "%f = svd %a\n%values = result %f index=1",
            ]
            .map(|statements| factor(&client, statements, &a).iter().any(|x| x.is_nan()));
            done.send((values, a.iter().any(|x| !x.is_finite()))).unwrap();
        }
    });
    for seed in seeds(60) {
        let answer = answers.recv_timeout(NEVER);
        let ([eigh_is_nan, svd_is_nan], is_spoilt) =
            answer.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!([eigh_is_nan, svd_is_nan], [is_spoilt; 2], "seed {seed}");
    }
}
