//! What a GPU's plan reads back, and which branches become selects.

use rexla_compile::{Target, bytes_copied_in_loops, compile};
use rexla_ir::plan::Step;
use rexla_ir::{Plan, syntax};

fn plan(text: &str, target: &Target) -> Plan {
    compile(&syntax::parse(&text.replace(';', "\n")).unwrap(), target).unwrap()
}

/// The reads in the entry, and those in loops and branches.
fn reads(plan: &Plan) -> [usize; 2] {
    let count =
        |block: &Vec<Step>| block.iter().filter(|it| matches!(it, Step::Read { .. })).count();
    let (entry, inner) = plan.blocks.split_last().unwrap();
    [count(entry), inner.iter().map(count).sum()]
}

fn branches(plan: &Plan) -> usize {
    plan.steps().filter(|step| matches!(step, Step::Cond { .. })).count()
}

/// Two sides that no select replaces.
const SIDES: &str = "graph scan(%x: f32[8]) {; %y = cumulative %x op=sum; return %y;}
    graph keep(%x: f32[8]) {; return %x;};";

/// Takes `%x` through a branch on each of `flags`, to `%y`.
fn guarded(flags: &[&str]) -> String {
    let mut text = String::from("%v0 = negate %x;");
    for (n, flag) in flags.iter().enumerate() {
        text += &format!("%c{n} = cond {flag}, %v{n} then=@scan else=@keep;");
        text += &format!("%v{} = result %c{n} index=0;", n + 1);
    }
    text + &format!("%y = negate %v{};", flags.len())
}

const NUMBERS: &str = "%one = const value=1 : s32[]; %two = const value=2 : s32[];";

/// A loop over the scalars `%i` and `%k` and over `%x`, whose `body` computes `%l` and `%y`, the next
/// `%k` and `%x`. `%i` counts, and `test` computes `%go`.
fn looped(test: &str, body: &str) -> Plan {
    let state = "%i: s32[], %k: s32[], %x: f32[8]";
    let text = format!(
        "{SIDES} graph test({state}) {{; {NUMBERS} {test}; return %go;}}
        graph body({state}) {{; {NUMBERS} %j = add %i, %one; {body}; return %j, %l, %y;}}
        graph main(%k: s32[], %x: f32[8]) {{; {NUMBERS}
          %loop = while %one, %k, %x test=@test body=@body; %y = result %loop index=2; return %y;}}"
    );
    plan(&text, &Target::GPU)
}

const SAME: &str = "%l = reshape %k : s32[];";
const ON_THE_DEVICE: &str = "%go = any %x";

#[test]
fn a_flag_is_read_once_however_many_branches_use_it() {
    let text = format!(
        "{SIDES} graph main(%x: f32[8]) {{; %f = any %x; {} return %y;}}",
        guarded(&["%f"; 3])
    );
    for target in [Target::CPU, Target::GPU] {
        let plan = plan(&text, &target);
        assert_eq!((branches(&plan), reads(&plan)), (3, [1, 0]));
    }
}

#[test]
fn flags_that_follow_from_one_scalar_share_its_read_even_in_an_inner_branch() {
    let text = format!(
        "{SIDES} graph inner(%n: s32[], %x: f32[8]) {{; {NUMBERS}
          %f = equal %n, %two; {} return %y;}}
        graph outer(%n: s32[], %x: f32[8]) {{; return %x;}}
        graph main(%z: f32[8]) {{; {NUMBERS} %n = argmax %z : s32[]
          %f = equal %n, %one; %g = greater %n, %two
          %c = cond %f, %n, %z then=@outer else=@inner; %x = result %c index=0; {} return %y;}}",
        guarded(&["%f"]),
        guarded(&["%g"])
    );
    assert_eq!(reads(&plan(&text, &Target::GPU)), [1, 0]);
}

#[test]
fn a_branch_on_a_counter_reads_nothing() {
    let body = format!("{SAME} %f = equal %i, %two; %g = remainder %j, %two; %h = nonzero %g;");
    let plan = looped(ON_THE_DEVICE, &(body + &guarded(&["%f", "%h"])));
    assert_eq!((branches(&plan), reads(&plan)), (2, [0, 1]));
}

#[test]
fn a_bound_that_comes_as_an_argument_is_read_before_the_loop_and_its_test_launches_nothing() {
    let plan = looped("%go = less %i, %k", &format!("{SAME} {}", guarded(&[])));
    assert_eq!(reads(&plan), [1, 0]);
    assert!(plan.kernels.iter().all(|fused| !fused.ops.contains(&"less")));
}

#[test]
fn state_that_depends_on_a_tensor_is_read_in_each_iteration() {
    let body = format!("%l = argmax %x : s32[]; %f = less %i, %k; {}", guarded(&["%f"]));
    assert_eq!(reads(&looped(ON_THE_DEVICE, &body)), [0, 2]);
}

#[test]
fn a_test_that_needs_the_device_anyway_reads_nothing_ahead_of_its_loop() {
    let test = "%a = less %i, %k; %b = any %x; %go = logical_and %a, %b";
    assert_eq!(reads(&looped(test, &format!("{SAME} {}", guarded(&[])))), [0, 1]);
}

/// A branch between `%x` and the `%y` that `work` makes of it.
fn either(ty: &str, work: &str, target: &Target) -> Plan {
    let text = format!(
        "graph then(%x: {ty}) {{; {work}; return %y;}}
        graph else(%x: {ty}) {{; return %x;}}
        graph main(%f: u8[], %x: {ty}) {{
          %c = cond %f, %x then=@then else=@else; %y = result %c index=0; return %y;}}"
    );
    plan(&text, target)
}

#[test]
fn a_cheap_branch_is_one_kernel_on_a_gpu() {
    let work = "%r = reverse %x; %e = exp %r; %y = add %e, %x";
    let plan = either("f32[1000]", work, &Target::GPU);
    assert_eq!((plan.blocks.len(), plan.launches()), (1, vec![1]));
    assert_eq!(branches(&either("f32[1000]", work, &Target::CPU)), 1);
}

#[test]
fn cheap_branches_within_each_other_become_selects_unless_their_flag_is_read_anyway() {
    let text = |more: &str| {
        format!(
            "{SIDES} graph minus(%x: f32[8]) {{; %y = negate %x; return %y;}}
            graph inner(%g: u8[], %x: f32[8]) {{
              %c = cond %g, %x then=@minus else=@keep; %y = result %c index=0; return %y;}}
            graph outer(%g: u8[], %x: f32[8]) {{; %y = abs %x; return %y;}}
            graph main(%f: u8[], %g: u8[], %z: f32[8]) {{
              %c = cond %f, %g, %z then=@outer else=@inner; %x = result %c index=0; {more} return %y;}}"
        )
    };
    let alone = plan(&text(&guarded(&[])), &Target::GPU);
    assert_eq!((branches(&alone), reads(&alone)), (0, [0, 0]));
    let beside_another = plan(&text(&guarded(&["%f"])), &Target::GPU);
    assert_eq!((branches(&beside_another), reads(&beside_another)), (2, [1, 0]));
}

#[test]
fn a_branch_that_is_costly_or_calls_the_host_stays() {
    for (ty, work) in [
        ("f32[1000000]", "%y = negate %x"),
        ("f32[60000]", "%y = exp %x"),
        ("f32[4,4]", "%y = dot %x, %x left=[1] right=[0]"),
        ("f32[4]", "%call = host_call id=0; %y = negate %x"),
    ] {
        assert_eq!(branches(&either(ty, work, &Target::GPU)), 1, "{work} of {ty}");
    }
}

#[test]
fn a_guarded_update_stays_in_place() {
    let state = "%x: f32[8], %i: s32[]";
    let text = format!(
        "graph put({state}) {{; %part = const value=[0,0] : f32[2]
          %y = update_slice %x, %part, %i; return %y;}}
        graph keep({state}) {{; return %x;}}
        graph test({state}) {{; %go = any %x; return %go;}}
        graph body({state}) {{; {NUMBERS} %j = add %i, %one; %f = greater %i, %two
          %c = cond %f, %x, %i then=@put else=@keep; %y = result %c index=0; return %y, %j;}}
        graph main({state}) {{; %loop = while %x, %i test=@test body=@body
          %y = result %loop index=0; return %y;}}"
    );
    let plan = plan(&text, &Target::GPU);
    assert_eq!((branches(&plan), bytes_copied_in_loops(&plan)), (1, 0));
    assert!(plan.kernels.iter().all(|fused| !fused.ops.contains(&"select")));
}
