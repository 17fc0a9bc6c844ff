//! Attention over 4,096 tokens, its gradient, and decoding from a cache of as many.

#[path = "../../../cuda/tests/attention/backward.rs"]
mod backward;
#[path = "../../../cuda/tests/attention/heads.rs"]
mod heads;

use rexla_ir::DType::{BF16, F16, F32};
use rexla_ptx::Gpu;

use self::heads::{Heads, Mask};
use crate::{A100, Case, EARLY_H100, H100, RTX5090, T4};

const TOKENS: i64 = 4096;

const WGMMA: &str = "HGMMA UTMALDG MUFU.EX2 STG.128";
const MMA: &str = "HMMA LDGSTS.128 MUFU.EX2 STG.128";
const TURING: &str = "HMMA LDG.128 MUFU.EX2 STG.128";
const FMA: &str = "FFMA LDG.128 LDS.128 STG.128";
const DECODE: &str = "LDG.128 MUFU.EX2";

pub fn cases() -> Vec<Case> {
    let new = |dtype, tokens, head, mask| Heads {
        batch: 4,
        heads: 8,
        ..Heads::new(dtype, tokens, head, mask)
    };
    let mut cases = Vec::new();
    for (head, mask) in [64, 128].into_iter().flat_map(|it| [(it, Mask::None), (it, Mask::Causal)])
    {
        let [bf16, f16, tf32] = [BF16, F16, F32].map(|it| new(it, [TOKENS; 2], head, mask));
        let exact = Heads { precision: "highest", ..tf32 };
        cases.extend([case(H100, bf16, WGMMA), case(EARLY_H100, f16, WGMMA)]);
        cases.extend([case(A100, bf16, MMA), case(RTX5090, f16, MMA), case(H100, tf32, MMA)]);
        cases.extend([case(T4, f16, TURING), case(H100, exact, FMA), case(T4, exact, FMA)]);
    }
    for (head, mask) in [(80, Mask::Bias), (256, Mask::Capped)] {
        let ragged = Heads { group: 2, ..new(BF16, [1001; 2], head, mask) };
        cases.extend([case(EARLY_H100, ragged, WGMMA), case(A100, ragged, MMA)]);
    }
    for (dtype, head, group) in [(BF16, 64, 1), (BF16, 128, 4), (F16, 128, 8), (F32, 64, 3)] {
        let heads = Heads { group, ..new(dtype, [1, TOKENS - 1], head, Mask::Causal) };
        cases.extend([H100, T4].map(|gpu| case(gpu, heads, DECODE)));
    }
    for (head, mask, has_dropout) in [(64, Mask::Causal, true), (128, Mask::None, false)] {
        let [bf16, tf32] =
            [BF16, F32].map(|it| Heads { has_dropout, ..new(it, [TOKENS; 2], head, mask) });
        let exact = Heads { precision: "highest", ..tf32 };
        cases.extend([gradient(H100, bf16, MMA), gradient(A100, tf32, MMA)]);
        cases.extend([gradient(H100, exact, FMA), gradient(T4, bf16, FMA)]);
    }
    for (dtype, head) in [(F16, 80), (BF16, 128), (BF16, 256)] {
        cases.push(gradient(RTX5090, new(dtype, [1001; 2], head, Mask::Causal), MMA));
    }
    cases
}

fn gradient(gpu: Gpu, heads: Heads, wanted: &'static str) -> Case {
    let Heads { dtype, precision, depth, mask, .. } = heads;
    let name = format!("attention-gradient-{dtype}-{precision}-head{depth}-{mask:?}");
    Case::of_graph(&name.to_lowercase(), gpu, heads.with_gradient("%y, %dq, %dk, %dv"), wanted)
}

fn case(gpu: Gpu, heads: Heads, wanted: &'static str) -> Case {
    let Heads { dtype, precision, queries, group, depth, mask, .. } = heads;
    let name = format!("attention-{dtype}-{precision}-{queries}x{group}-head{depth}-{mask:?}");
    Case::new(&name.to_lowercase(), gpu, &heads.parameters(), &heads.statements(), wanted)
}
