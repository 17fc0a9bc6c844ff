//! What loops and branches are left with: their state, their invariant work and their copies.

use rexla_compile::{Target, bytes_copied_in_loops, compile};
use rexla_ir::plan::Step;
use rexla_ir::{Plan, syntax};

fn plan(text: &str) -> Plan {
    compile(&syntax::parse(text).unwrap(), &Target::CPU).unwrap()
}

/// A loop of unknown length over `%i`, `%x` and the unchanging `%w`, which returns the last `%x`.
/// `body` computes `%y`, the next `%x`.
fn looped(x: &str, w: &str, body: &str) -> Plan {
    let state = format!("%i: s32[], %x: {x}, %w: {w}");
    plan(&format!(
        "graph test({state}) {{
           %zero = const value=0 : s32[]
           %go = greater %i, %zero
           return %go
         }}
         graph body({state}) {{
           %one = const value=1 : s32[]
           %j = subtract %i, %one
           {}
           return %j, %y, %w
         }}
         graph main({state}) {{
           %loop = while %i, %x, %w test=@test body=@body
           %last = result %loop index=1
           return %last
         }}",
        body.replace(';', "\n")
    ))
}

/// The ops that are computed before the loop, and those in it, but for the counter's.
fn ops(plan: &Plan) -> [String; 2] {
    let inside = plan.launches_in_loops();
    [false, true].map(|wanted| {
        let kernels = plan.kernels.iter().zip(&inside).filter(|(_, count)| (**count > 0) == wanted);
        let ops = kernels.flat_map(|(fused, _)| &fused.ops).copied();
        ops.filter(|op| !["greater", "subtract"].contains(op)).collect::<Vec<_>>().join(" ")
    })
}

#[test]
fn a_table_is_built_once() {
    let body = "%n = iota : f32[300,64]; %table = cos %n; %at = reshape %i : s32[1];
                %row = gather %table, %at axes=[0]; %y = multiply %x, %row";
    assert_eq!(ops(&looped("f32[64]", "f32[]", body)), ["iota cos", "gather multiply"]);
}

#[test]
fn a_table_of_positions_is_built_once_in_any_shape() {
    let body = "%n = iota axis=0 : f32[6400]; %table = reshape %n : f32[100,64]; %at = reshape %i : s32[1];
                %row = gather %table, %at axes=[0]; %y = multiply %x, %row";
    assert_eq!(ops(&looped("f32[64]", "f32[]", body)), ["iota", "gather multiply"]);
}

#[test]
fn an_invariant_product_is_computed_once() {
    let body = "%square = dot %w, %w left=[1] right=[0]; %y = dot %square, %x left=[1] right=[0]";
    let plan = looped("f32[90]", "f32[90,90]", body);
    assert_eq!(ops(&plan), ["dot", "dot"]);
}

#[test]
fn weights_are_neither_copied_nor_widened_ahead_of_the_loop() {
    let body = "%t = transpose %w axes=[1,0]; %wide = convert %t : f32[9,9];
                %y = dot %wide, %x left=[1] right=[0]";
    assert_eq!(ops(&looped("f32[9]", "s8[9,9]", body)), ["", "transpose convert dot"]);
    let body = "%wide = convert %w : f32[9,9]; %s = const value=0.5 : f32[];
                %scaled = multiply %wide, %s; %y = dot %scaled, %x left=[1] right=[0]";
    assert_eq!(ops(&looped("f32[9]", "s8[9,9]", body)), ["", "convert multiply dot"]);
}

#[test]
fn a_fused_outer_product_is_not_stored_for_being_invariant() {
    let body =
        "%rows = broadcast %w axes=[0] : f32[9000,9000]; %all = add %rows, %w; %e = exp %all;
                %terms = multiply %e, %x; %y = sum %terms axes=[1]";
    assert_eq!(ops(&looped("f32[9000]", "f32[9000]", body))[0], "");
}

#[test]
fn state_that_passes_through_costs_an_iteration_no_step() {
    let steps = |w: &str, body| {
        let plan = looped("f32[4]", w, body);
        plan.blocks[..plan.entry()].iter().map(Vec::len).sum::<usize>()
    };
    assert_eq!(steps("f32[4]", "%y = add %x, %w"), steps("f32[]", "%y = add %x, %x"));
}

#[test]
fn state_that_nothing_needs_is_not_computed() {
    let plan = plan(
        "graph test(%i: s32[], %a: f32[5], %b: f32[5]) {
           %zero = const value=0 : s32[]
           %go = greater %i, %zero
           return %go
         }
         graph body(%i: s32[], %a: f32[5], %b: f32[5]) {
           %one = const value=1 : s32[]
           %j = subtract %i, %one
           %c = sin %a
           %both = add %a, %b
           %d = exp %both
           return %j, %c, %d
         }
         graph main(%i: s32[], %a: f32[5]) {
           %loop = while %i, %a, %a test=@test body=@body
           %last = result %loop index=1
           return %last
         }",
    );
    assert_eq!(ops(&plan), ["", "sin"]);
}

#[test]
fn an_update_of_the_state_is_in_place_and_one_of_what_passes_through_is_not() {
    let part = "%part = const value=[1,2] : f32[2]";
    let own = looped("f32[100]", "f32[]", &format!("{part}; %y = update_slice %x, %part, %i"));
    assert_eq!(bytes_copied_in_loops(&own), 0);
    let lent = looped("f32[100]", "f32[100]", &format!("{part}; %y = update_slice %w, %part, %i"));
    assert_eq!(bytes_copied_in_loops(&lent), 400);
}

/// A loop of `iterations` over `%x`, to which each iteration adds the `%t` of `term`.
fn counted(iterations: u64, term: &str, target: &Target) -> Plan {
    let state = "%i: s32[], %x: f32[16], %w: f32[16]";
    let text = format!(
        "graph test({state}) {{
           %limit = const value={iterations} : s32[]
           %go = less %i, %limit
           return %go
         }}
         graph body({state}) {{
           %one = const value=1 : s32[]
           %j = add %i, %one
           {term}
           %scaled = multiply %x, %w
           %y = add %scaled, %t
           return %j, %y, %w
         }}
         graph main(%x: f32[16], %w: f32[16]) {{
           %zero = const value=0 : s32[]
           %loop = while %zero, %x, %w test=@test body=@body
           %last = result %loop index=1
           return %last
         }}"
    );
    compile(&syntax::parse(&text).unwrap(), target).unwrap()
}

const TERMS: [&str; 2] = ["%t = add %w, %w", "%t = convert %i : f32[]"];

#[test]
fn a_long_counted_loop_of_elementwise_iterations_does_many_in_a_launch() {
    for term in TERMS {
        let plan = counted(10_007, term, &Target { regions: None, ..Target::GPU });
        assert!(plan.steps().any(|step| matches!(step, Step::Repeat { iterations: 100..250, .. })));
        let launches: usize = plan.launches_in_loops().iter().sum();
        assert!(launches <= 3, "{term}: {launches}");
    }
}

#[test]
fn a_small_loop_is_one_region_that_is_suspended_only_if_it_is_long() {
    for (term, target) in TERMS.into_iter().zip([Target::CPU, Target::GPU]) {
        let is_bounded = |iterations| {
            let plan = counted(iterations, term, &target);
            Vec::from_iter(plan.loops.iter().map(|compiled| compiled.region.is_bounded))
        };
        assert_eq!((is_bounded(1_007), is_bounded(2_000_000_000)), (vec![true], vec![false]));
    }
}

const BRANCHES: &str = "
    graph then(%a: f32[5], %b: f32[5]) {
      %c = sin %a
      %d = exp %b
      return %c, %c, %d, %b
    }
    graph else(%a: f32[5], %b: f32[5]) {
      return %a, %a, %b, %b
    }";

#[test]
fn a_branch_computes_only_what_differs_and_is_used() {
    let plan = plan(&format!(
        "{BRANCHES}
         graph main(%flag: u8[], %a: f32[5], %b: f32[5]) {{
           %both = cond %flag, %a, %b then=@then else=@else
           %first = result %both index=0
           %second = result %both index=1
           %same = result %both index=3
           return %first, %second, %same
         }}"
    ));
    assert_eq!(ops(&plan), ["sin", ""]);
    let shares = plan.blocks[1].iter().filter(|step| matches!(step, Step::Share { .. }));
    assert_eq!(shares.count(), 1);
}

#[test]
fn a_branch_on_constants_is_gone() {
    let plan = plan(&format!(
        "{BRANCHES}
         graph main(%a: f32[5], %b: f32[5]) {{
           %one = const value=1 : s32[]
           %two = const value=2 : s32[]
           %flag = less %one, %two
           %both = cond %flag, %a, %b then=@then else=@else
           %third = result %both index=2
           return %third
         }}"
    ));
    assert_eq!((plan.blocks.len(), ops(&plan)), (1, ["exp".into(), String::new()]));
}

#[test]
fn a_read_of_an_old_element_does_not_make_an_update_copy() {
    let read = |name, from, at| format!("%{name} = dynamic_slice %{from}, %{at} : TYPE[1]");
    let start = format!(
        "%seven = const value=7 : s32[]; %far = add %i, %seven; {}; {}",
        read("near", "x", "i"),
        read("other", "x", "far")
    );
    let swap = "%half = update_slice %x, %other, %i; %y = update_slice %half, %near, %far".into();
    let old_and_new = format!(
        "%half = update_slice %x, %other, %i; {}; %sum = add %near, %new
         %y = update_slice %half, %sum, %far",
        read("new", "half", "far")
    );
    let guarded = "%put = update_slice %x, %other, %i; %go = greater %i, %seven
                   %y = select %go, %put, %x";
    for (ty, body) in [("f32", swap), ("f32", old_and_new), ("c64", guarded.into())] {
        let body = format!("{start}; {body}").replace("TYPE", ty);
        let plan = looped(&format!("{ty}[999]"), "f32[]", &body);
        let written = plan.kernels.iter().map(|it| it.kernel.bytes_written()).max();
        assert_eq!((bytes_copied_in_loops(&plan), written <= Some(8)), (0, true), "{body}");
    }
}

#[test]
fn a_recurrent_layer_multiplies_its_inputs_and_transposes_its_weights_before_the_loop() {
    let recurrent = |steps: i64| {
        let state =
            "%i: s32[], %h: f32[32,200], %xs: f32[40,32,90], %w: f32[90,200], %u: f32[200,200]";
        plan(&format!(
            "graph test({state}) {{
               %steps = const value={steps} : s32[]
               %go = less %i, %steps
               return %go
             }}
             graph body({state}) {{
               %zero = const value=0 : s32[]
               %one = const value=1 : s32[]
               %j = add %i, %one
               %slice = dynamic_slice %xs, %i, %zero, %zero : f32[1,32,90]
               %x = reshape %slice : f32[32,90]
               %input = dot %x, %w left=[1] right=[0]
               %carried = dot %h, %u left=[1] right=[1]
               %next = add %input, %carried
               return %j, %next, %xs, %w, %u
             }}
             graph main(%h: f32[32,200], %xs: f32[40,32,90], %w: f32[90,200], %u: f32[200,200]) {{
               %i = const value=0 : s32[]
               %loop = while %i, %h, %xs, %w, %u test=@test body=@body
               %last = result %loop index=1
               return %last
             }}"
        ))
    };
    let count = |plan: &Plan, op| ops(plan).map(|ops| ops.matches(op).count());
    let whole = recurrent(40);
    assert_eq!((count(&whole, "dot"), count(&whole, "transpose")[0]), ([1, 1], 1));
    // A shorter loop would not need all of the product.
    assert_eq!(count(&recurrent(39), "dot"), [0, 2]);
}
