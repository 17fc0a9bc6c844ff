//! The shape of plans: what is fused, shared, counted and updated in place. Values are checked
//! against the naive evaluator in `rexla-dev`.

use rexla_compile::{Target, compile, peak_bytes};
use rexla_ir::kernel::{Role, Skeleton};
use rexla_ir::plan::Step;
use rexla_ir::{Kernel, Plan, syntax};

fn plan_for(target: &Target, text: &str) -> Plan {
    compile(&syntax::parse(text).unwrap(), target).unwrap()
}

fn plan(text: &str) -> Plan {
    plan_for(&Target::CPU, text)
}

fn skeletons(plan: &Plan) -> Vec<Skeleton> {
    let launched = plan.steps().filter_map(|step| match step {
        Step::Launch { kernel, .. } => Some(plan.kernels[*kernel].kernel.skeleton),
        _ => None,
    });
    launched.collect()
}

fn only_kernel(text: &str) -> Kernel {
    let plan = plan(text);
    assert_eq!(plan.launches(), [1]);
    Kernel::clone(&plan.kernels[0].kernel)
}

fn is_affine(kernel: &Kernel) -> bool {
    kernel.indices().all(|index| (0..kernel.axes.len()).all(|axis| index.stride(axis).is_some()))
}

/// A graph whose `%0` is a parameter of type `ty` and whose `%{i + 1}` comes from `step(i)`.
fn chain(ty: &str, length: usize, step: impl Fn(usize) -> String) -> String {
    let lines: String = (0..length).map(|i| step(i) + "\n").collect();
    format!("graph main(%0: {ty}) {{\n{lines}return %{length}\n}}")
}

#[test]
fn an_elementwise_kernel_has_one_axis_whatever_the_rank() {
    let kernel = only_kernel(
        "graph main(%a: f32[3,1,5,7], %b: f32[3,1,5,7]) {
           %c = add %a, %b
           %d = reshape %c : f32[7,15]
           %e = exp %d
           return %e
         }",
    );
    assert_eq!(kernel.axes.iter().map(|axis| axis.extent).collect::<Vec<_>>(), [105]);
}

#[test]
fn reshapes_and_bitcasts_launch_nothing() {
    let plan = plan(
        "graph main(%a: f32[1,6,4]) {
           %b = transpose %a axes=[1,0,2]
           %c = bitcast %b : u32[6,1,4]
           %d = reshape %c : u32[24]
           return %d
         }",
    );
    assert_eq!((plan.kernels.len(), peak_bytes(&plan)), (0, 0));
}

#[test]
fn merging_heads_leaves_no_division_in_the_product() {
    let kernel = only_kernel(
        "graph main(%heads: f32[2,3,50,8], %w: f32[24,40]) {
           %t = transpose %heads axes=[0,2,1,3]
           %x = reshape %t : f32[2,50,24]
           %y = dot %x, %w left=[2] right=[0]
           return %y
         }",
    );
    assert!(is_affine(&kernel), "{kernel}");
    assert_eq!(
        [Role::Left, Role::Right, Role::Inner].map(|role| kernel.extent(role)),
        [100, 40, 24]
    );
}

#[test]
fn a_slice_of_a_product_computes_only_its_rows() {
    let kernel = only_kernel(
        "graph main(%x: f32[100,16], %w: f32[16,500]) {
           %y = dot %x, %w left=[1] right=[0]
           %last = slice %y starts=[98,0] : f32[2,500]
           return %last
         }",
    );
    assert_eq!([Role::Left, Role::Right].map(|role| kernel.extent(role)), [2, 500]);
}

#[test]
fn a_grouped_convolution_is_a_batch_of_products() {
    let kernel = only_kernel(
        "graph main(%x: f32[2,12,9,9], %w: f32[8,3,3,3]) {
           %y = conv %x, %w feature_groups=4 low=[1,1] high=[1,1]
           %z = tanh %y
           return %z
         }",
    );
    assert!(is_affine(&kernel), "{kernel}");
    assert_eq!([Role::Outer, Role::Inner].map(|role| kernel.extent(role)), [4, 27]);
}

#[test]
fn group_norm_finds_its_rows_through_a_reshape() {
    let kernel = only_kernel(
        "graph main(%x: f32[64,96]) {
           %groups = reshape %x : f32[64,4,24]
           %sum = sum %groups axes=[2]
           %spread = broadcast %sum axes=[0,1] : f32[64,4,24]
           %flat = reshape %spread : f32[64,96]
           %y = subtract %x, %flat
           return %y
         }",
    );
    assert_eq!((kernel.skeleton, kernel.extent(Role::Inner)), (Skeleton::Rows, 24));
}

#[test]
fn work_under_a_large_broadcast_is_done_once() {
    let text = |rows: usize| {
        format!(
            "graph main(%x: f32[{rows},64], %scale: f32[64]) {{
               %e = exp %scale
               %y = multiply %x, %e
               return %y
             }}"
        )
    };
    assert_eq!(plan(&text(2)).kernels.len(), 1);
    assert_eq!(plan(&text(2000)).kernels.len(), 2);
}

#[test]
fn a_long_sum_has_two_stages_even_if_its_length_is_prime() {
    let text = "graph main(%x: bf16[1000003]) {
                  %e = exp %x
                  %sum = sum %e
                  return %sum
                }";
    for target in [Target::CPU, Target::GPU] {
        let plan = plan_for(&target, text);
        assert_eq!(skeletons(&plan), [Skeleton::Reduce; 2]);
        assert!(peak_bytes(&plan) < 1000);
    }
}

#[test]
fn a_long_sum_of_a_few_columns_has_two_stages_on_a_cpu() {
    let sum = |dims| format!("graph main(%x: f32{dims}) {{\n%y = sum %x axes=[0]\nreturn %y\n}}");
    for (dims, stages) in [("[50021,20]", 2), ("[5003,20]", 1), ("[50021,512]", 1)] {
        assert_eq!(skeletons(&plan(&sum(dims))).len(), stages, "{dims}");
    }
}

#[test]
fn identical_layers_share_a_kernel_and_two_buffers() {
    let plan = plan(&chain("f32[64,64]", 20, |i| {
        format!("%d{i} = dot %{i}, %{i} left=[1] right=[0]\n%{} = tanh %d{i}", i + 1)
    }));
    assert_eq!((plan.launches(), peak_bytes(&plan)), (vec![20], 2 * 64 * 64 * 4));
}

#[test]
fn the_parts_of_a_long_concatenation_share_a_kernel() {
    let parameters: Vec<_> = (0..200).map(|i| format!("%{i}: f32[4,8]")).collect();
    let operands: Vec<_> = (0..200).map(|i| format!("%{i}")).collect();
    let (parameters, operands) = (parameters.join(", "), operands.join(", "));
    let text =
        format!("graph main({parameters}) {{\n%c = concatenate {operands} axis=1\nreturn %c\n}}");
    assert_eq!(plan(&text).launches(), [200]);
}

#[test]
fn kernels_keep_to_their_budgets() {
    let text = chain("f32[8]", 5000, |i| {
        format!("%p{i} = parameter : f32[8]\n%{} = add %{i}, %p{i}", i + 1)
    });
    let plan = plan(&text);
    let widest = plan.kernels.iter().map(|fused| fused.kernel.buffers.len()).max();
    assert_eq!(widest, Some(Target::CPU.max_inputs + 1));
}

#[test]
fn a_deep_graph_compiles_on_a_small_stack() {
    let text = chain("f32[6,10]", 30_000, |i| match i % 3 {
        0 => format!("%{} = transpose %{i}", i + 1),
        1 => format!("%{} = reshape %{i} : f32[6,10]", i + 1),
        _ => format!("%{} = sin %{i}", i + 1),
    });
    let thread = std::thread::Builder::new().stack_size(128 << 10);
    let plan = thread.spawn(move || plan(&text)).unwrap().join().unwrap();
    let sines =
        plan.kernels.iter().zip(plan.launches()).map(|(fused, launches)| {
            launches * fused.ops.iter().filter(|&&op| op == "sin").count()
        });
    assert_eq!(sines.sum::<usize>(), 10_000);
}

/// A loop that fills each row of its state from the row before.
fn recurrence(dtype: &str, start: i64, test: &str, limit: i64, step: i64) -> Plan {
    plan(&format!(
        "graph test(%i: {dtype}[], %rows: f32[1000,100]) {{
           %limit = const value={limit} : {dtype}[]
           %go = {test} %i, %limit
           return %go
         }}
         graph body(%i: {dtype}[], %rows: f32[1000,100]) {{
           %step = const value={step} : {dtype}[]
           %next = add %i, %step
           %row = dynamic_slice %rows, %i, %i : f32[1,100]
           %new = exp %row
           %updated = update_slice %rows, %new, %next, %i
           return %next, %updated
         }}
         graph main(%rows: f32[1000,100]) {{
           %start = const value={start} : {dtype}[]
           %loop = while %start, %rows test=@test body=@body
           %result = result %loop index=1
           return %result
         }}"
    ))
}

#[test]
fn a_loop_copies_its_input_once_and_then_updates_in_place() {
    let peak = peak_bytes(&recurrence("s32", 0, "less", 999, 1));
    assert!((400_000..401_000).contains(&peak), "{peak}");
}

#[test]
fn only_loops_that_surely_end_are_counted() {
    let iterations = |dtype, start, test, limit, step| {
        recurrence(dtype, start, test, limit, step).steps().find_map(|step| match step {
            Step::Repeat { iterations, .. } => Some(*iterations),
            _ => None,
        })
    };
    assert_eq!(iterations("s32", 0, "less", 100, 3), Some(34));
    assert_eq!(iterations("s32", 0, "less_equal", 99, 3), Some(34));
    assert_eq!(iterations("s64", 50, "greater", -50, -2), Some(50));
    assert_eq!(iterations("s32", 7, "less", 7, 1), Some(0));
    assert_eq!(iterations("u8", 0, "less_equal", 255, 1), None);
    assert_eq!(iterations("s32", 0, "less", 10, -1), None);
}

#[test]
fn a_short_loop_is_unrolled_if_its_iterations_fuse() {
    let series = |iterations: i64| {
        plan(&format!(
            "graph test(%i: s32[], %terms: f32[20], %x: f32[5000]) {{
               %limit = const value={iterations} : s32[]
               %go = less %i, %limit
               return %go
             }}
             graph body(%i: s32[], %terms: f32[20], %x: f32[5000]) {{
               %one = const value=1 : s32[]
               %next = add %i, %one
               %term = dynamic_slice %terms, %i : f32[1]
               %y = multiply %x, %term
               return %next, %terms, %y
             }}
             graph main(%terms: f32[20], %x: f32[5000]) {{
               %zero = const value=0 : s32[]
               %loop = while %zero, %terms, %x test=@test body=@body
               %y = result %loop index=2
               return %y
             }}"
        ))
    };
    let has_loop = |plan: Plan| plan.blocks.len() > 1;
    assert!(series(0).kernels.is_empty());
    assert_eq!((series(8).launches(), has_loop(series(8))), (vec![1], false));
    assert!(has_loop(series(9)));
    assert!(has_loop(recurrence("s32", 0, "less", 3, 1)));
}

#[test]
fn parts_that_share_their_work_are_stored_by_one_point() {
    let kernel = only_kernel(
        "graph main(%x: f32[50000]) {
           %e = exp %x
           %a = sin %e
           %b = cos %e
           %c = concatenate %a, %b axis=0
           %y = tanh %c
           return %y
         }",
    );
    assert_eq!((kernel.extent(Role::Outer), kernel.stores.len()), (50_000, 2));
    assert_eq!(kernel.to_string().matches("exp").count(), 1, "{kernel}");
}

#[test]
fn parts_that_share_their_work_are_stored_before_they_are_cropped() {
    let plan = plan(
        "graph main(%x: f32[9000]) {
           %e = exp %x
           %a = sin %e
           %b = cos %e
           %both = concatenate %a, %b axis=0
           %most = slice %both starts=[0] strides=[1] : f32[17999]
           %y = negate %most
           return %y
         }",
    );
    assert_eq!(plan.launches(), [1, 1]);
    assert!(plan.kernels.iter().all(|fused| is_affine(&fused.kernel)));
}

#[test]
fn a_concatenation_that_is_only_cut_up_again_is_not_stored() {
    for other in ["%b = exp %x", "%b = const value=7 : f32[5000]"] {
        let kernel = only_kernel(&format!(
            "graph main(%x: f32[5000]) {{
               %a = sin %x
               {other}
               %c = concatenate %a, %b axis=0
               %front = slice %c : f32[5000]
               %back = slice %c starts=[5000] : f32[5000]
               %y = add %front, %back
               return %y
             }}"
        ));
        assert_eq!(kernel.extent(Role::Outer), 5000);
    }
}

#[test]
fn parts_that_share_their_work_stay_together_for_separate_readers() {
    let plan = plan(
        "graph main(%x: f32[8]) {
           %e = exp %x
           %t = tanh %e
           %a = add %e, %t
           %b = multiply %e, %t
           %c = concatenate %a, %b axis=0
           %front = slice %c : f32[8]
           %back = slice %c starts=[8] : f32[8]
           return %front, %back
         }",
    );
    assert_eq!(plan.launches(), [1, 1, 1]);
}

#[test]
fn an_update_waits_for_the_other_readers_of_its_buffer() {
    let plan = plan(
        "graph main(%x: f32[10000], %patch: f32[2], %at: s32[]) {
           %e = exp %x
           %patched = update_slice %e, %patch, %at
           %total = sum %e
           return %patched, %total
         }",
    );
    assert_eq!(peak_bytes(&plan), 40_004);
}

#[test]
fn host_calls_stay_in_order_even_if_unused() {
    let plan = plan(
        "graph main(%x: f32[4]) {
           %e = exp %x
           %first = host_call %e id=1
           %second = host_call %x id=2
           %again = host_call %x id=2
           return %x
         }",
    );
    let calls = plan.steps().filter_map(|step| match step {
        Step::HostCall { id, .. } => Some(*id),
        _ => None,
    });
    assert_eq!(calls.collect::<Vec<_>>(), [1, 2, 2]);
}

#[test]
fn padding_far_outside_a_slice_of_a_huge_tensor_overflows_no_index() {
    let plan = plan(
        "graph main(%x: u8[2,1099511627776], %fill: u8[]) {
           %column = slice %x starts=[0,0] : u8[2,1]
           %y = pad %column, %fill low=[1099511627776,0] high=[0,0]
           return %y
         }",
    );
    assert_eq!(skeletons(&plan), [Skeleton::Map; 2]);
}

#[test]
fn the_gradients_of_slices_add_up_in_one_kernel() {
    only_kernel(
        "graph main(%a: f32[32,64], %b: f32[32,64]) {
           %zeros = const value=0 : f32[]
           %all = broadcast %zeros : f32[32,128]
           %first = const value=0 : s64[]
           %past = const value=99 : s64[]
           %left = update_slice %all, %a, %first, %first
           %right = update_slice %all, %b, %past, %past
           %sum = add %left, %right
           return %sum
         }",
    );
}

#[test]
fn a_convolution_reads_an_image_that_it_can_copy() {
    let upsampled = "%wide = broadcast %x axes=[0,1,2,4] : f32[2,8,20,2,20,2]
                     %image = reshape %wide : f32[2,8,40,40]";
    let padded = |fill| {
        format!(
            "%fill = const value={fill} : f32[]\n%image = pad %x, %fill low=[0,0,9,9] high=[0,0,9,9]"
        )
    };
    let stored = [Skeleton::Map, Skeleton::Contract];
    for (image, wanted) in
        [(upsampled, &stored[..]), (&padded(1), &stored), (&padded(0), &stored[1..])]
    {
        let plan = plan(&format!(
            "graph main(%x: f32[2,8,20,20], %w: f32[16,8,3,3]) {{
               {image}
               %y = conv %image, %w low=[1,1] high=[1,1]
               return %y
             }}"
        ));
        assert_eq!(skeletons(&plan), wanted, "{image}");
        assert!(plan.kernels.iter().all(|fused| is_affine(&fused.kernel)));
    }
}

#[test]
fn a_dynamic_slice_of_an_iota_stores_only_the_slice() {
    let plan = plan(
        "graph main(%at: s32[]) {
           %all = iota axis=0 : f32[1000000]
           %y = dynamic_slice %all, %at : f32[10]
           return %y
         }",
    );
    assert!(peak_bytes(&plan) <= 1024);
}

#[test]
fn an_update_along_leading_axes_moves_nothing() {
    let launches = |axis| {
        let text = format!(
            "graph main(%x: f32[3,3], %at: s32[2,1], %rows: f32[2,3]) {{
               %y = indexed_put %x, %at, %rows axes=[{axis}]
               return %y
             }}"
        );
        skeletons(&plan(&text)).len()
    };
    // One kernel flattens the indices. Along another axis, the tensor is transposed and back.
    assert_eq!([0, 1].map(launches), [1, 3]);
}
