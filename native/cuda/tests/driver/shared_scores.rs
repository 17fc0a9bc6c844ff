//! The kernels of a differentiated attention compute the same scores, on whichever rung they end.

#[path = "../attention/backward.rs"]
mod backward;
#[allow(dead_code, reason = "the tests of attention use the rest")]
#[path = "../attention/heads.rs"]
mod heads;

use std::collections::BTreeSet;
use std::sync::Arc;

use rexla_dev::data::Values;
use rexla_dev::scalar::{float, to_f64};
use rexla_dev::{Case, Subject};
use rexla_ir::DType::{BF16, F32};
use rexla_runtime::Client;

use self::heads::{Heads, Mask};
use crate::child::{set, spawn, split, traffic};

/// Each query gives all its weight to one key. With a cotangent of ones, a feature of `dV` then adds up
/// to the number of queries, unless the backward pass finds another greatest logit than the forward.
#[test]
fn huge_scores_keep_their_weights_even_if_one_kernel_falls_back() {
    let child = |case: &str| {
        let words: Vec<&str> = case.split(' ').collect();
        let (dtype, family) = (if words[0] == "f32" { F32 } else { BF16 }, words[1]);
        let heads = Heads { heads: 1, ..Heads::new(dtype, [523, 509], 128, Mask::None) };
        let mut case = Case::parse(&heads.with_gradient("%dv, %y"), Values::Ordinary).unwrap();
        case.inputs[0] = case.inputs[0].map(|x| float(dtype, to_f64(x) * 1e9));
        case.inputs[3] = case.inputs[3].map(|_| float(F32, 1.0));
        let subject = Subject { name: "cuda".into(), client: Client::new(Arc::new(crate::open())) };
        if let [name, value] = words[2..] {
            set(name, value);
        }
        let executable = subject.client.compile(&case.module).unwrap();
        set("REXLA_SIM_TRAFFIC", "keep");
        let dv = subject.run(&case).unwrap().outputs.remove(0);
        drop(executable);

        let total: f64 = dv.elements.iter().step_by(128).map(|&x| to_f64(x)).sum();
        // Logits in `bf16` tie, and their shares are rounded.
        assert!((total - 523.0).abs() < 0.5, "{total}");
        let report = traffic();
        let names = report.split(' ').filter_map(|it| it.strip_prefix("kernel=rexla_"));
        let last: BTreeSet<&str> = names.filter(|it| it.ends_with("ma")).collect();
        let wanted = ["attention", "chain"].map(|it| format!("{it}_{family}"));
        assert!(last.iter().eq(&wanted), "{last:?}");
    };
    split(child, || {
        for case in [
            "f32 mma",
            "bf16 mma",
            "f32 fma REXLA_SIM_REFUSE rexla_attention_mma",
            // Only the chain multiplies in TF32, so only its check fails.
            "bf16 fma REXLA_SIM_REWRITE cvt.rna.tf32.f32=>abs.f32",
        ] {
            spawn(case, &[("REXLA_SIM_PROFILE", "a100")]);
        }
    });
}
