//! The kernels of a differentiated attention: the forward one with its statistics, and the two chains.

use rexla_dev::scalar::{float, to_f64};
use rexla_ir::DType::{self, BF16, F16, F32};
use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_ptx::Options;
use rexla_runtime::Target;

use crate::heads::{Heads, Mask};
use crate::{Card, PORTABLE, Problem, with};

pub const ALL: &str = "%y, %dq, %dk, %dv";

/// Those that have scores.
pub fn kernels(heads: Heads, returned: &str) -> Vec<Kernel> {
    let module = rexla_ir::syntax::parse(&heads.with_gradient(returned)).unwrap();
    let plan = rexla_compile::compile(&module, &Target::GPU).unwrap();
    let all = plan.kernels.iter().map(|it| Kernel::clone(&it.kernel));
    let found: Vec<_> = all.filter(|kernel| kernel.skeleton.has_scores()).collect();
    assert!(found.len() >= 2, "{heads:?} is not fused");
    found
}

/// Random inputs, but with each query's statistics at least 1, as a total is.
pub fn problem(kernel: &Kernel, heads: Heads) -> Problem<'_> {
    let mut problem = Problem::new(kernel);
    let rows = heads.batch * heads.heads * heads.group * heads.queries;
    for input in problem.inputs.iter_mut().filter(|it| it.ty.elements() == rows) {
        *input = input.map(|x| float(x.dtype, to_f64(x).abs() + 1.0));
    }
    problem
}

/// Each kernel with each of the variants that it would have among many tokens.
pub fn on_tensor_cores(card: &Card, heads: Heads, returned: &str) -> Vec<(Kernel, Vec<Options>)> {
    let large = kernels(Heads { queries: 4096, keys: 4096, batch: 8, ..heads }, returned);
    let pairs = kernels(heads, returned).into_iter().zip(large).map(|(kernel, large)| {
        let variants = rexla_ptx::variants(&large, &card.gpu);
        assert!(!variants.is_empty(), "{heads:?} does not run on tensor cores");
        (kernel, variants.into_iter().map(with).collect())
    });
    pairs.collect()
}

fn assorted(dtype: DType) -> [(Heads, &'static str); 6] {
    let new = |head, mask| Heads { heads: 1, ..Heads::new(dtype, [40, 72], head, mask) };
    [
        (Heads { batch: 2, has_dropout: true, ..new(64, Mask::Causal) }, ALL),
        (Heads { group: 2, ..new(128, Mask::None) }, ALL),
        (Heads { queries: 136, keys: 40, ..new(80, Mask::Causal) }, "%dk, %dv, %dx"),
        (new(256, Mask::Causal), ALL),
        (Heads { queries: 37, keys: 75, ..new(19, Mask::None) }, ALL),
        (Heads { transposed: true, ..new(48, Mask::None) }, "%y, %dq, %dv, %dx"),
    ]
}

#[test]
fn multiply_adds_are_right() {
    let card = Card::open();
    for (nth, (heads, returned)) in assorted(F32).into_iter().enumerate() {
        let heads = Heads { dtype: [F32, BF16, F16][nth % 3], ..heads };
        for kernel in kernels(heads, returned) {
            let options = Options { wide_indices: nth == 1, ..PORTABLE };
            card.check(&problem(&kernel, heads), options);
        }
    }
}

#[test]
fn tensor_cores_are_right_and_every_variant_gives_the_same_bits() {
    let card = Card::at_least(8, 0);
    for (heads, returned) in [F32, BF16, F16].into_iter().flat_map(assorted) {
        for (kernel, variants) in on_tensor_cores(&card, heads, returned) {
            let problem = problem(&kernel, heads);
            let (first, _) = card.check(&problem, variants[0]);
            assert!(card.forms(&kernel, variants[0]).ends_with("mma"));
            for &options in &variants[1..] {
                assert!(card.launch(&kernel, &problem.inputs, options).0 == first, "{options:?}");
            }
        }
    }
}

#[test]
fn a_chain_of_16_bit_operands_multiplies_them_as_they_are() {
    let card = Card::at_least(8, 0);
    for dtype in [BF16, F16] {
        let heads = Heads::new(dtype, [72, 40], 48, Mask::Causal);
        let chain = |heads: Heads| {
            // A cotangent that was widened from the layer's type.
            let wide = format!("f32[{},2,{},48]", heads.batch, heads.queries);
            let narrow = wide.replace("f32", dtype.name());
            let text = heads.with_gradient(ALL).replace(
                &format!("%g: {wide}) {{"),
                &format!("%narrow: {narrow}) {{\n%g = convert %narrow : {wide}"),
            );
            let plan =
                rexla_compile::compile(&rexla_ir::syntax::parse(&text).unwrap(), &Target::GPU);
            let mut all = plan.unwrap().kernels.into_iter().map(|it| Kernel::clone(&it.kernel));
            all.find(|it| it.skeleton.has_scores() && it.extent(Role::Left) == heads.keys).unwrap()
        };
        let large = chain(Heads { queries: 4096, keys: 2048, ..heads });
        let variant = rexla_ptx::variants(&large, &card.gpu)[0];
        assert!(variant.to_string().contains(&format!("mma-{dtype}")), "{variant}");
        assert!(!variant.to_string().contains("-f32"), "{variant}");
        card.check(&problem(&chain(heads), heads), with(variant));
    }
}

#[test]
fn statistics_survive_the_merge_of_splits() {
    let card = Card::open();
    let few = |dtype, keys| Heads {
        heads: 1,
        has_dropout: true,
        ..Heads::new(dtype, [33, keys], 32, Mask::Causal)
    };
    let forward = |heads| kernels(heads, ALL).remove(0);
    let kernel = forward(few(F32, 1096));
    assert_eq!(card.forms(&kernel, PORTABLE), "fma join");
    card.check(&Problem::new(&kernel), PORTABLE);
    if card.gpu.capability >= (8, 0) {
        let options = with(rexla_ptx::variants(&forward(few(BF16, 1 << 15)), &card.gpu)[0]);
        let kernel = forward(few(BF16, 1096));
        assert_eq!(card.forms(&kernel, options), "mma join");
        card.check(&Problem::new(&kernel), options);
    }
}
