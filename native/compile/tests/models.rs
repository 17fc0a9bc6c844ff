//! The fusion that models count on: attention, sliced products, and an optimiser's updates.

use rexla_compile::{Target, compile, peak_bytes};
use rexla_ir::kernel::{Role, Scalar, Skeleton};
use rexla_ir::{DType, Plan, syntax};

fn plan(target: &Target, parameters: &str, statements: &str, results: &str) -> Plan {
    let text = format!(
        "graph main({parameters}) {{\n{}\nreturn {results}\n}}",
        statements.replace(';', "\n")
    );
    compile(&syntax::parse(&text).unwrap(), target).unwrap()
}

fn skeletons(plan: &Plan) -> Vec<Skeleton> {
    plan.kernels.iter().map(|fused| fused.kernel.skeleton).collect()
}

#[test]
fn a_gpu_sorts_nothing_for_the_gradient_of_a_pool_or_for_a_small_histogram() {
    let pool = "%zero = const value=0 : f32[]
                %y = window_scatter_max %x, %dy, %zero sizes=[1,3,3] strides=[1,2,2] low=[0,1,1] high=[0,1,1]";
    let pool = plan(&Target::GPU, "%x: f32[64,112,112], %dy: f32[64,56,56]", pool, "%y");
    let histogram = "%y = indexed_add %bins, %at, %ones axes=[0]";
    let parameters = "%bins: s32[40], %at: s32[100000,1], %ones: s32[100000]";
    for plan in [pool, plan(&Target::GPU, parameters, histogram, "%y")] {
        assert!(plan.routines.is_empty() && plan.kernels.len() <= 3);
    }
}

/// Causal attention of 2 x 3 heads as Bumblebee writes it, whose weights are `%p` and result `%y`.
fn attention(dtype: &str, queries: i64, head: i64, results: &str) -> Plan {
    let keys = format!("{dtype}[2,500,3,{head}]");
    let statements = format!(
        "%qt = transpose %q axes=[0,2,1,3]; %kt = transpose %k axes=[0,2,1,3];
         %vt = transpose %v axes=[0,2,1,3];
         %s = dot %qt, %kt left=[3] right=[3] left_batch=[0,1] right_batch=[0,1];
         %scale = const value=0.125 : {dtype}[]; %scaled = multiply %scale, %s;
         %row = iota axis=0 : s32[{queries},500]; %column = iota axis=1 : s32[{queries},500];
         %seen = greater_equal %row, %column;
         %zero = const value=0 : {dtype}[]; %fill = const value=-60000 : {dtype}[];
         %bias = select %seen, %zero, %fill; %x = add %scaled, %bias;
         %m = reduce_max %x axes=[3]; %mk = reshape %m : {dtype}[2,3,{queries},1];
         %d = subtract %x, %mk; %e = exp %d;
         %t = sum %e axes=[3]; %tk = reshape %t : {dtype}[2,3,{queries},1];
         %one = const value=1 : {dtype}[]; %r = divide %one, %tk; %p = multiply %r, %e;
         %o = dot %p, %vt left=[3] right=[2] left_batch=[0,1] right_batch=[0,1];
         %y = transpose %o axes=[0,2,1,3]"
    );
    plan(
        &Target::GPU,
        &format!("%q: {dtype}[2,{queries},3,{head}], %k: {keys}, %v: {keys}"),
        &statements,
        results,
    )
}

#[test]
fn attention_is_one_kernel_that_stores_neither_scores_nor_mask() {
    for (dtype, width) in [("f32", 4), ("bf16", 2), ("f16", 2)] {
        let plan = attention(dtype, 400, 64, "%y");
        assert_eq!(skeletons(&plan), [Skeleton::Attention]);
        let kernel = &plan.kernels[0].kernel;
        let roles = [Role::Outer, Role::Left, Role::Right, Role::Inner, Role::Depth];
        assert_eq!(roles.map(|role| kernel.extent(role)), [6, 400, 64, 500, 64]);
        assert_eq!(peak_bytes(&plan), 6 * 400 * 64 * width);
        assert_eq!(kernel.bytes_read(), 6 * (400 + 500 + 500) * 64 * width);
        assert_eq!(kernel.flops(), 6 * 400 * 500 * (4 * 64 + 2));
    }
    assert_eq!(skeletons(&attention("f32", 1, 64, "%y")).last(), Some(&Skeleton::Attention));
}

#[test]
fn only_the_result_of_attention_is_rounded_to_bf16() {
    let plan = attention("bf16", 400, 64, "%y");
    let values = plan.kernels[0].kernel.values.iter();
    let rounded = values
        .filter(|value| value.dtype == DType::BF16 && matches!(value.scalar, Scalar::Convert(_)));
    assert_eq!(rounded.count(), 1);
}

#[test]
fn what_does_not_fit_attention_stays_two_products() {
    for plan in [
        attention("f32", 400, 64, "%y, %p"),
        attention("f64", 400, 64, "%y"),
        attention("f32", 400, 257, "%y"),
    ] {
        let products = skeletons(&plan).into_iter().filter(|&it| it == Skeleton::Contract);
        assert_eq!(products.count(), 2);
    }
}

#[test]
fn a_slice_is_pushed_through_a_product_and_its_bias() {
    let logits = "%all = dot %x, %w left=[2] right=[1]; %biased = add %all, %b";
    let parameters = "%x: f32[2,40,64], %w: f32[5000,64], %b: f32[5000], %at: s32[]";
    for last in ["slice %biased starts=[0,39,0]", "dynamic_slice %biased, %at, %at, %at"] {
        let statements =
            format!("{logits}; %last = {last} : f32[2,1,5000]; %y = reduce_max %last axes=[2]");
        let plan = plan(&Target::CPU, parameters, &statements, "%y");
        assert!(peak_bytes(&plan) <= 2 * 5001 * 4, "{last}");
    }
}

#[test]
fn a_product_stores_the_transpose_that_several_kernels_read() {
    let statements = "%g = dot %a, %b left=[0] right=[0]; %t = transpose %g axes=[1,0];
                      %m = add %t, %w; %n = multiply %t, %w";
    let plan = plan(
        &Target::CPU,
        "%a: f32[9,200], %b: f32[9,300], %w: f32[300,200]",
        statements,
        "%m, %n",
    );
    assert_eq!(skeletons(&plan), [Skeleton::Contract, Skeleton::Map]);
    assert_eq!(plan.kernels[1].kernel.axes.len(), 1);
}

#[test]
fn a_residual_is_added_by_the_product_and_not_by_the_norm() {
    let statements = "%d = dot %x, %w left=[1] right=[0]; %biased = add %d, %b; %y = add %biased, %x;
                      %m = reduce_max %y axes=[1]; %kept = reshape %m : f32[50,1]; %z = divide %y, %kept";
    let plan = plan(&Target::CPU, "%x: f32[50,90], %w: f32[90,90], %b: f32[90]", statements, "%z");
    assert_eq!(plan.kernels[0].ops, ["dot", "add", "add"]);
}

/// Momentum on tensors of these sizes: two results for each, of which one needs the other.
fn optimiser(target: &Target, sizes: &[i64]) -> Plan {
    let each = |text: &str, separator: &str| {
        let filled = sizes
            .iter()
            .enumerate()
            .map(|(at, size)| text.replace('#', &at.to_string()).replace('@', &size.to_string()));
        filled.collect::<Vec<_>>().join(separator)
    };
    let statements = "%s# = multiply %m#, %rate; %n# = add %s#, %g#; %q# = subtract %p#, %n#";
    let parameters =
        format!("%rate: f32[], {}", each("%p#: f32[@], %m#: f32[@], %g#: f32[@]", ", "));
    plan(target, &parameters, &each(statements, ";"), &each("%q#, %n#", ", "))
}

#[test]
fn the_updates_of_one_tensor_are_one_pass_over_it() {
    let plan = optimiser(&Target::CPU, &[1000, 1000, 77]);
    assert_eq!(plan.launches(), [2, 1]);
    let kernel = &plan.kernels[0].kernel;
    assert_eq!((kernel.bytes_read(), kernel.bytes_written()), (3 * 4000 + 4, 2 * 4000));
}

#[test]
fn small_updates_share_a_launch_on_a_gpu_and_large_ones_do_not() {
    let plan = optimiser(&Target::GPU, &[10, 1 << 22, 64, 64, 4000, 3]);
    assert_eq!(skeletons(&plan), [Skeleton::Map, Skeleton::Bundle]);
    assert_eq!(plan.kernels[1].kernel.axes.len(), 5);
    let many = optimiser(&Target::GPU, &[100; 320]);
    assert!(many.launches().iter().sum::<usize>() <= 11, "{:?}", many.launches());
}

#[test]
fn the_sums_of_a_norms_gradient_share_one_pass() {
    let parameters = "%dy: f32[4000,96], %x: f32[4000,96]";
    let statements =
        "%shift = sum %dy axes=[0]; %both = multiply %dy, %x; %scale = sum %both axes=[0];
        %later = multiply %dy, %scale; %last = sum %later axes=[0]";
    for target in [Target::CPU, Target::GPU] {
        let together = plan(&target, parameters, statements, "%shift, %scale");
        assert_eq!(skeletons(&together), [Skeleton::Reduce]);
        assert_eq!(together.kernels[0].kernel.bytes_read(), 2 * 4000 * 96 * 4);
        // A sum that needs another cannot join it.
        assert_eq!(
            skeletons(&plan(&target, parameters, statements, "%shift, %scale, %last")).len(),
            2
        );
    }
}

#[test]
fn only_a_conversion_that_keeps_every_integer_is_skipped() {
    for (middle, conversions) in [("s32", 1), ("u32", 2)] {
        let statements = format!("%wide = convert %x : {middle}[9]; %y = convert %wide : f32[9]");
        let plan = plan(&Target::CPU, "%x: s8[9]", &statements, "%y");
        assert_eq!(plan.kernels[0].ops, vec!["convert"; conversions]);
    }
}
