//! The first-use checks of the FFT and of linear algebra: a miscompiled routine runs on the host.

use std::sync::Arc;

use rexla_cuda::{CudaDevice, DiskCache, Driver};
use rexla_dev::data::Values;
use rexla_dev::scalar::to_f64;
use rexla_dev::{Case, Subject, Tensor};
use rexla_ir::{Literal, Number};
use rexla_runtime::Client;

use crate::child::{Scratch, count, set, spawn, split};

const H100: (&str, &str) = ("REXLA_SIM_PROFILE", "h100");

/// Miscompilations of every kernel that has the instruction.
const WRONG_DIVISION: &str = "div.rn.f32=>mul.rn.f32";
const WRONG_SUBTRACTION: &str = "sub.rn.f32=>add.rn.f32";

struct Vm {
    device: Arc<CudaDevice>,
    subject: Subject,
}

impl Vm {
    fn start(folder: Option<&str>) -> Self {
        let cache = folder.map(|it| DiskCache { folder: it.into(), max_bytes: 1 << 24 });
        let device = Arc::new(CudaDevice::open_with(&Driver::load().unwrap(), 0, cache).unwrap());
        let subject = Subject { name: "cuda".into(), client: Client::new(device.clone()) };
        Self { device, subject }
    }

    /// Runs a routine on a matrix of `n` rows, and panics unless the result meets its definition.
    fn run(&self, routine: &str, t: &str, n: usize) -> Result<(), String> {
        // `a` is `l` times its transpose. The diagonal of `l` is all 2, and LU swaps no rows.
        let l = |i: usize, j: usize| match i.checked_sub(j) {
            Some(0) => 2.0,
            Some(_) => ((i + 2 * j) % 3) as f64 / 64.0,
            None => 0.0,
        };
        let a = |i, j| (0..n).map(|k| l(i, k) * l(j, k)).sum::<f64>();
        let cosines = |i, k| {
            let angle = |j| std::f64::consts::TAU * (j * k) as f64 / n as f64;
            (0..n).map(|j| a(i, j) * angle(j).cos()).sum()
        };
        let (statements, wanted): (_, &dyn Fn(usize, usize) -> f64) = match routine {
            "cholesky" => ("%y = cholesky %a", &l),
            "triangular_solve" => ("%y = triangular_solve %l, %a lower=true", &|i, j| l(j, i)),
            "lu" => ("%f = lu %a\n%y = result %f index=2", &|i, j| 2.0 * l(j, i)),
            // A triangle with a positive diagonal is its own `r`.
            "qr" => {
                ("%u = transpose %l axes=[1,0]\n%f = qr %u\n%y = result %f index=1", &|i, j| {
                    l(j, i)
                })
            }
            _ => ("%f = fft %a\n%y = real %f", &cosines),
        };
        let ty = format!("{t}[{n},{n}]");
        let text = format!("graph main(%a: {ty}, %l: {ty}) {{\n{statements}\nreturn %y\n}}");
        let mut case = Case::parse(&text, Values::Small).unwrap();
        for (input, element) in case.inputs.iter_mut().zip([&a as &dyn Fn(_, _) -> _, &l]) {
            let (ty, dtype) = (input.ty.clone(), input.ty.dtype);
            let number = |at: &[i64]| Number::Float(element(at[0] as usize, at[1] as usize));
            *input = Tensor::from_fn(&ty, |at| Literal::new(dtype, number(at)));
        }
        let found = self.subject.run(&case).map_err(|error| error.to_string())?.outputs.remove(0);
        for (at, found) in found.map(to_f64).elements.into_iter().enumerate() {
            let wanted = wanted(at / n, at % n);
            assert!((found - wanted).abs() < 1e-5, "{routine} of {ty}: {found} for {wanted}");
        }
        Ok(())
    }

    /// The launches that running a routine takes.
    fn launches(&self, routine: &str, n: usize) -> u64 {
        let before = count("launches");
        self.run(routine, "f32", n).unwrap();
        count("launches") - before
    }

    fn assert_on_host(&self, cause: &str) {
        let fallbacks = self.device.fallbacks();
        let fits = |it: &String| it.contains("runs on the host") && it.contains(cause);
        assert!(fallbacks.len() == 1 && fits(&fallbacks[0]), "{fallbacks:?}");
    }
}

#[test]
fn sound_routines_pass_their_checks() {
    let child = |_: &str| {
        let vm = Vm::start(None);
        for routine in ["fft", "cholesky", "lu", "qr", "triangular_solve"] {
            for (t, n) in [("f32", 3), ("f64", 12), ("f32", 40), ("f64", 40)] {
                vm.run(routine, t, n).unwrap();
            }
        }
        // Loading is enough for those that are too large to run here.
        for (x, statements) in [
            ("f32[1,4194304]", "%y = fft %x"),
            ("f64[5,10000]", "%y = fft %x inverse=true"),
            ("f32[2048,2048]", "%f = lu %x\n%y = result %f index=2"),
            ("f64[2048,1024]", "%f = qr %x complete=true\n%y = result %f index=0"),
            ("f32[40000,300,300]", "%y = cholesky %x"),
        ] {
            let text = format!("graph main(%x: {x}) {{\n{statements}\nreturn %y\n}}");
            let (module, before) = (rexla_ir::syntax::parse(&text).unwrap(), count("launches"));
            vm.subject.client.compile(&Arc::new(module)).unwrap();
            assert!(count("launches") > before, "{text} is not checked");
        }
        assert_eq!(vm.device.fallbacks(), [""; 0]);
    };
    split(child, || drop(spawn("", &[H100])));
}

#[test]
fn a_miscompiled_routine_runs_on_the_host() {
    let child = |case: &str| {
        let [routine, n, rewrite] = case.split(' ').collect::<Vec<_>>()[..] else { panic!() };
        let (vm, n) = (Vm::start(None), n.parse().unwrap());
        set("REXLA_SIM_REWRITE", rewrite);
        vm.run(routine, "f32", n).unwrap();
        // The other type has other kernels, and stays on the card.
        vm.run(routine, "f64", n).unwrap();
        vm.assert_on_host(&format!("{routine} of f32 failed its check"));
    };
    split(child, || {
        for (case, rewrite) in [
            ("fft 40", WRONG_SUBTRACTION),
            ("cholesky 5", WRONG_DIVISION),
            ("lu 5", WRONG_DIVISION),
            ("lu 40", "abs.f32=>neg.f32"),
            ("qr 5", WRONG_DIVISION),
            ("triangular_solve 5", WRONG_DIVISION),
            // In these, only the trailing update subtracts.
            ("qr 40", WRONG_SUBTRACTION),
            ("cholesky 40", WRONG_SUBTRACTION),
            ("triangular_solve 40", WRONG_SUBTRACTION),
        ] {
            spawn(&format!("{case} {rewrite}"), &[H100]);
        }
    });
}

#[test]
fn a_routine_that_the_driver_refuses_runs_on_the_host() {
    let child = |_: &str| {
        let vm = Vm::start(None);
        set("REXLA_SIM_REFUSE_LAUNCH", "rexla_cholesky:701");
        assert_eq!(vm.launches("cholesky", 5), 0);
        vm.assert_on_host("701");
        // A refusal is no verdict.
        set("REXLA_SIM_REFUSE_LAUNCH", "");
        assert_eq!(vm.launches("cholesky", 6), 2);
    };
    split(child, || drop(spawn("", &[H100])));
}

#[test]
fn verdicts_and_faults_are_remembered_by_the_next_vm() {
    let child = |case: &str| {
        let (step, folder) = case.split_once(' ').unwrap();
        let vm = Vm::start(Some(folder));
        if step == "first" {
            // Both sizes have one probe.
            assert_eq!([5, 6].map(|n| vm.launches("cholesky", n)), [2, 1]);
            set("REXLA_SIM_REWRITE", WRONG_DIVISION);
            vm.run("lu", "f32", 5).unwrap();
            set("REXLA_SIM_FAULT", "rexla_substitute");
            let error = vm.run("triangular_solve", "f32", 5).unwrap_err();
            return assert!(error.contains("in the check of triangular_solve of f32"), "{error}");
        }
        assert_eq!([vm.launches("cholesky", 7), vm.launches("triangular_solve", 7)], [1, 0]);
        vm.assert_on_host("lost an earlier VM its GPU");
        assert_eq!(vm.launches("lu", 7), 0);
        assert!(vm.device.fallbacks()[1].contains("lu of f32 failed its check"));
    };
    split(child, || {
        let scratch = Scratch::new();
        for step in ["first", "second"] {
            spawn(&format!("{step} {}", scratch.0.join("cache").display()), &[H100]);
        }
    });
}
