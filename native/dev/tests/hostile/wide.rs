//! Long texts of one kind of thing cost in proportion to their length.

use rexla_compile::{Target, compile, peak_bytes};
use rexla_ir::limits::{MAX_ELEMENTS, MAX_NESTING};
use rexla_ir::syntax;

use crate::{heap, trial};

/// Each line of `count`, with `$` for its number and `^` for the one before.
fn repeated(count: usize, line: &str) -> String {
    let numbered =
        |at: usize| line.replace('$', &at.to_string()).replace('^', &(at - 1).to_string());
    (1..=count).map(numbered).collect()
}

/// Statements to repeat, from `%v0: f32[2,3]` on.
const CHAINS: &[&str] = &[
    "%v$ = add %v^, %v^\n",
    "%t$ = transpose %v^\n%v$ = reshape %t$ : f32[2,3]\n",
    "%p$ = pad %v^, %z low=[0,1] interior=[0,1]\n%v$ = slice %p$ starts=[0,1] strides=[1,2] : f32[2,3]\n",
    "%c$ = concatenate %v^, %v^ axis=0\n%v$ = slice %c$ starts=[1,0] : f32[2,3]\n",
    "%w$ = window %v^ sizes=[2,3]\n%s$ = sum %w$\n%v$ = add %v^, %s$\n",
    "%v$ = update_slice %v^, %one, %i, %i\n",
    "%k$ = const value=$ : f32[]\n%v$ = add %v0, %k$\n",
    "%h$ = host_call %v^ id=0 results=[f32[2,3]]\n%v$ = result %h$ index=0\n",
];

fn turnover(text: &str) -> usize {
    let stages = || {
        let module = syntax::parse(text).unwrap();
        [Target::CPU, Target::GPU].map(|target| peak_bytes(&compile(&module, &target).unwrap()))
    };
    heap::measure(1 << 30, stages).1.turnover
}

#[test]
fn four_times_the_text_takes_about_four_times_the_heap() {
    let endings: [fn(usize) -> String; 3] = [
        |count| format!("return %v{count}"),
        |count| format!("return %v0{}", repeated(count, ", %v$")),
        |count| format!("%y = concatenate %v0{} axis=0\nreturn %y", repeated(count, ", %v$")),
    ];
    for (chain, ending) in CHAINS.iter().flat_map(|chain| endings.map(|ending| (chain, ending))) {
        let [short, long] = [150, 600].map(|count| {
            let header = "graph main(%v0: f32[2,3], %one: f32[1,1], %z: f32[], %i: s32[])";
            turnover(&format!("{header} {{\n{}{}\n}}", repeated(count, chain), ending(count)))
        });
        assert!(long < 6 * short, "{short} and then {long} bytes for\n{chain}{}", ending(2));
    }
}

#[test]
fn the_sizes_of_many_huge_tensors_do_not_overflow() {
    let parameters = repeated(5000, &format!("%p$ = parameter : f64[{MAX_ELEMENTS}]\n"));
    let statements = repeated(5000, "%v$ = negate %p$\n%w$ = abs %p$\n");
    let outputs = repeated(5000, ", %v$, %w$");
    let text = format!("graph main() {{\n{parameters}{statements}return %p1{outputs}\n}}");
    let plan = compile(&syntax::parse(&text).unwrap(), &Target::CPU).unwrap();
    assert_eq!(peak_bytes(&plan), u64::MAX);
}

#[test]
fn loops_nested_to_the_limit_do_not_unroll_without_bound() {
    let level = "graph g$(%i: s32[], %x: f32[2]) {
        %zero = const value=0 : s32[]
        %one = const value=1 : s32[]
        %loop = while %zero, %x test=@test body=@g^
        %y = result %loop index=1
        %j = add %i, %one
        return %j, %y
    }\n";
    let text = "graph test(%i: s32[], %x: f32[2]) {
        %iterations = const value=8 : s32[]
        %go = less %i, %iterations
        return %go
    }
    graph g0(%i: s32[], %x: f32[2]) {
        %one = const value=1 : s32[]
        %j = add %i, %one
        %y = sin %x
        return %j, %y
    }\n"
    .to_owned()
        + &repeated(MAX_NESTING, level);
    let reached = trial::Trial(&text).run().map_err(|fault| (fault.kind, fault.detail));
    assert_eq!(reached, Ok(trial::Reached::Ran));
}
