//! Graphs of 100,000 nodes, in the shapes that programs give them.

use std::time::Duration;

use rexla_ir::Module;
use rexla_runtime::Target;

/// Makes the text of a graph from a number of repeats.
type Shape = fn(usize) -> String;

const SHAPES: [(&str, Shape); 7] = [
    ("chain", chain),
    ("wide", wide),
    ("fan", fan),
    ("updates", updates),
    ("layers", layers),
    ("gradient", gradient),
    ("loop", looped),
];

/// `text` for each number, with that for `#` and the next one for `+`. A `;` ends a statement.
fn each(numbers: impl Iterator<Item = usize>, text: &str) -> String {
    let one = |i: usize| text.replace('#', &i.to_string()).replace('+', &(i + 1).to_string());
    numbers.map(one).collect()
}

fn main_graph(parameters: &str, body: &str, outputs: &str) -> String {
    format!("graph main({parameters}) {{;{body} return {outputs};}};")
}

fn chain(n: usize) -> String {
    let step = "%c# = const value=#.5 : f32[]; %s# = multiply %x#, %c#; %t# = tanh %s#
        %x+ = add %t#, %x#;";
    main_graph("%x0: f32[64,64]", &each(0..n, step), &format!("%x{n}"))
}

/// An optimizer's step, over many parameters.
fn wide(n: usize) -> String {
    let step = "%w# = parameter : f32[32,32]; %m# = parameter : f32[32,32]
        %g# = parameter : f32[32,32]; %d# = multiply %m#, %rate; %n# = add %d#, %g#
        %s# = multiply %n#, %rate; %v# = subtract %w#, %s#;";
    main_graph("%rate: f32[]", &each(0..n, step), &(each(0..n, "%v#, %n#, ") + "%rate"))
}

/// One value with many users, whose results are stacked.
fn fan(n: usize) -> String {
    let row = "%r# = slice %e starts=[#,0] : f32[1,16]; %p# = multiply %r#, %first
        %s# = sum %p# axes=[1];";
    let body = format!(
        "%e = exp %x; %first = slice %x : f32[1,16]; {} %y = concatenate {} %s0 axis=0;",
        each(0..n, row),
        each(0..n, "%s#, ")
    );
    main_graph(&format!("%x: f32[{n},16]"), &body, "%y")
}

/// A recurrence that was unrolled while it was traced.
fn updates(n: usize) -> String {
    let step = "%i# = const value=# : s32[]; %j# = add %i#, %start
        %r# = dynamic_slice %x#, %i#, %start : f32[1,16]; %t# = sin %r#
        %x+ = update_slice %x#, %t#, %j#, %start;";
    main_graph(&format!("%x0: f32[{n},16], %start: s32[]"), &each(0..n, step), &format!("%x{n}"))
}

/// A transformer's block.
const LAYER: &str = "%u# = parameter : f32[64,64]; %w# = parameter : f32[64,64]
    %squares# = multiply %x#, %x#; %total# = sum %squares# axes=[1]; %scale# = rsqrt %total#
    %scales# = broadcast %scale# axes=[0] : f32[16,64]; %normal# = multiply %x#, %scales#
    %q# = dot %normal#, %u# left=[1] right=[0]; %split# = reshape %q# : f32[16,4,16]
    %heads# = transpose %split# axes=[1,0,2]
    %scores# = dot %heads#, %heads# left=[2] right=[2] left_batch=[0] right_batch=[0]
    %top# = reduce_max %scores# axes=[2]; %tops# = reshape %top# : f32[4,16,1]
    %shifted# = subtract %scores#, %tops#; %e# = exp %shifted#; %z# = sum %e# axes=[2]
    %zs# = reshape %z# : f32[4,16,1]; %p# = divide %e#, %zs#
    %mixed# = dot %p#, %heads# left=[2] right=[1] left_batch=[0] right_batch=[0]
    %back# = transpose %mixed# axes=[1,0,2]; %merged# = reshape %back# : f32[16,64]
    %h# = dot %merged#, %w# left=[1] right=[0]; %gate# = sigmoid %h#
    %out# = multiply %h#, %gate#; %x+ = add %x#, %out#;";

fn layers(n: usize) -> String {
    main_graph("%x0: f32[16,64]", &each(0..n, LAYER), &format!("%x{n}"))
}

/// Dense layers and then their gradients, which keep every activation alive.
fn gradient(n: usize) -> String {
    let forward = "%w# = parameter : f32[32,32]; %h# = dot %x#, %w# left=[1] right=[0]
        %x+ = tanh %h#;";
    let backward = "%s# = multiply %x+, %x+; %t# = multiply %s#, %d+; %e# = subtract %d+, %t#
        %g# = dot %x#, %e# left=[0] right=[0]; %v# = subtract %w#, %g#
        %d# = dot %e#, %w# left=[1] right=[1];";
    let body = each(0..n, forward) + &each((0..n).rev(), backward);
    let parameters = format!("%x0: f32[8,32], %d{n}: f32[8,32]");
    main_graph(&parameters, &body, &(each(0..n, "%v#, ") + "%d0"))
}

/// Layers in a loop that carries their weights, as in text generation.
fn looped(n: usize) -> String {
    let declared = each(0..n, "%u# = parameter : f32[64,64]; %w# = parameter : f32[64,64];");
    let (weights, layers) = (each(0..n, ", %u#, %w#"), each(0..n, LAYER));
    format!(
        "graph test(%x0: f32[16,64]) {{; {declared} %go = any %x0; return %go;}}
        graph body(%x0: f32[16,64]) {{; {layers} return %x{n}{weights};}}
        graph main(%x0: f32[16,64]) {{; {declared} %loop = while %x0{weights} test=@test body=@body
        %y = result %loop index=0; return %y;}};"
    )
}

fn parse(text: &str) -> Module {
    rexla_ir::syntax::parse(&text.replace(';', "\n")).unwrap()
}

/// The text of at least `nodes` nodes, and of hardly more.
fn with_nodes(shape: Shape, nodes: usize) -> String {
    let [ten, twenty] = [10, 20].map(|repeats| parse(&shape(repeats)).nodes().count());
    shape((10 * nodes).div_ceil(twenty - ten))
}

#[test]
fn a_graph_of_100_000_nodes_compiles() {
    let module = parse(&with_nodes(layers, 100_000));
    assert!(module.nodes().count() >= 100_000);
    let [one, many] = [&parse(&layers(1)), &module].map(|module| {
        let plan = rexla_compile::compile(module, &Target::CPU).unwrap();
        (plan.kernels.len(), plan.launches().iter().sum::<usize>(), plan.inputs.len() / 2)
    });
    assert_eq!(many, (one.0, one.1 * many.2, many.2), "each layer runs the same kernels");
}

/// The least processor time of some calls, which other work on the machine disturbs least.
fn best_time<T>(calls: usize, work: impl Fn() -> T) -> f64 {
    let now = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid for the call to write.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) }, 0);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32).as_secs_f64()
    };
    let once = |_| {
        let started = now();
        std::hint::black_box(work());
        now() - started
    };
    (0..calls).map(once).fold(f64::INFINITY, f64::min)
}

/// From the text to a plan. Each stage has a ratio too, to show which one grows.
#[test]
#[ignore = "a benchmark; run it with --release and --nocapture"]
fn compile_time_grows_with_the_nodes() {
    println!("shape    target  10,000 nodes  100,000 nodes  ratio  of parsing  of planning");
    let mut failures = Vec::new();
    for (name, shape) in SHAPES {
        let texts = [10_000, 100_000].map(|nodes| with_nodes(shape, nodes));
        let modules = texts.each_ref().map(|text| parse(text));
        let parsing = texts.each_ref().map(|text| best_time(3, || parse(text)));
        for (device, target) in [("CPU", Target::CPU), ("GPU", Target::GPU)] {
            let plan = |module| best_time(3, || rexla_compile::compile(module, &target).unwrap());
            let planning = modules.each_ref().map(plan);
            let [small, large] = [0, 1].map(|size| (parsing[size] + planning[size]) * 1e3);
            let [all, a, b] = [[small, large], parsing, planning].map(|[few, many]| many / few);
            let line = format!(
                "{name:8} {device:6} {small:10.1} ms {large:11.1} ms {all:6.1} {a:11.1} {b:12.1}"
            );
            println!("{line}");
            failures.extend((all > 15.0).then_some(line));
        }
    }
    crate::assert_none(failures);
}
