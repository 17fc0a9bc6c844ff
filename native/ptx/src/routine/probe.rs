//! The small problems on which a device checks a routine's kernels before it relies on them.
//!
//! A probe has the modules of the call that it stands for, so the check covers the machine code that
//! will run, and the driver compiles nothing more. Only a very long FFT has a shorter stand-in.

use rexla_ir::routine::Call;
use rexla_ir::{Routine, TensorType};

use super::{fft, has_wide_positions, linalg};
use crate::Options;

/// A small ragged call that takes the same paths through the emitter as another does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutineProbe {
    pub call: Call,
    /// The options to emit it with.
    pub options: Options,
}

/// `None` if `call` has no kernels, or is a sort, a scan or a scatter, which are not checked.
pub fn routine_probe(call: &Call, options: Options) -> Option<RoutineProbe> {
    let (routine, a) = (call.routine, &call.args[0]);
    if !routine.has_gpu_kernels(a) {
        return None;
    }
    let last = |ty: &TensorType| ty.dims[ty.rank() - 1];
    let typed = |dims: &[i64]| TensorType::new(a.dtype, dims);
    let args = match routine {
        Routine::Fft { .. } => vec![typed(&fft::probe_dims(call.results[0].dtype, last(a)))],
        Routine::Cholesky | Routine::Lu => vec![typed(&linalg::probe_dims(routine, last(a)))],
        Routine::TriangularSolve { .. } => {
            let dims @ [batch, n, _] = linalg::probe_dims(routine, last(a));
            // A single right-hand side has a module of its own.
            let sides = if last(&call.args[1]) == 1 { 1 } else { n + 2 };
            vec![typed(&dims), typed(&[batch, n, sides])]
        }
        Routine::Qr { .. } => {
            let (m, n) = (a.dims[a.rank() - 2], last(a));
            let [batch, long, _] = linalg::probe_dims(routine, m.max(n));
            // At most three panels, the last of them ragged.
            let short = (long - 1).min(71);
            vec![typed(&if m < n { [batch, short, long] } else { [batch, long, short] })]
        }
        Routine::Argsort { .. } | Routine::Scan { .. } | Routine::Scatter { .. } => return None,
        Routine::Eigh | Routine::Svd { .. } => return None,
    };
    let results = routine.result_types(&Vec::from_iter(&args)).expect("only the extents differ");
    let options = Options { wide_positions: has_wide_positions(call, options), ..options };
    Some(RoutineProbe { call: Call { routine, args, results }, options })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rexla_ir::DType;

    use super::*;
    use crate::{Gpu, emit_routine};

    fn assert_same_modules(routine: Routine, dtype: DType, dims: &[&[i64]]) {
        let args: Vec<_> = dims.iter().map(|dims| TensorType::new(dtype, dims)).collect();
        let results = routine.result_types(&Vec::from_iter(&args)).unwrap();
        let modules = |call: &Call, options| -> BTreeSet<String> {
            let emitted = emit_routine(call, &Gpu::typical((9, 0), (13, 0)), options);
            emitted.unwrap().unwrap().launches.into_iter().map(|it| it.text.to_string()).collect()
        };
        let (call, options) = (Call { routine, args, results }, Options::default());
        let probe = routine_probe(&call, options).unwrap();
        assert!(modules(&call, options) == modules(&probe.call, probe.options), "{call:?}");
    }

    #[test]
    fn a_probe_has_the_modules_of_its_call() {
        // The larger batch needs 64-bit indices.
        for (dtype, batch) in [(DType::F32, 1), (DType::F64, 1 << 30)] {
            for n in [1, 4, 5, 16, 17, 32, 33, 300] {
                let a = &[batch, n, n][..];
                assert_same_modules(Routine::Cholesky, dtype, &[a]);
                assert_same_modules(Routine::Lu, dtype, &[a]);
                for (complete, dims) in [(true, [batch, n, 1]), (false, [batch, 2, n])] {
                    assert_same_modules(Routine::Qr { complete }, dtype, &[&dims]);
                }
                for (lower, sides) in [(true, 1), (false, 2)] {
                    let routine = Routine::TriangularSolve { lower };
                    assert_same_modules(routine, dtype, &[a, &[batch, n, sides]]);
                }
            }
        }
        for (dtype, inverse) in [(DType::F32, false), (DType::C128, true)] {
            for n in [2, 400, 4096, 48_000, 1 << 20] {
                assert_same_modules(Routine::Fft { inverse }, dtype, &[&[7, n]]);
            }
        }
    }
}
