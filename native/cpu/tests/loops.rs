//! Generated loops against the interpreter, which `baseline` always uses: random chains over every
//! type that a loop holds give the same bits, and so do regions.
//! And a small launch takes nothing from the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use fastrand::Rng;
use rexla_cpu::{CpuDevice, Level, Options};
use rexla_dev::data::Values;
use rexla_dev::{Case, Interpreter, Subject};
use rexla_ir::{Literal, Number};
use rexla_runtime::{Client, CodeCache, Device, RegionBudget, Target};

const FLOAT_UNARY: &str =
    "negate abs floor ceil round sqrt rsqrt exp sigmoid tanh erf log log1p expm1";
const FLOAT_BINARY: &str = "add subtract multiply divide min max";
const INTEGER_UNARY: &str = "negate bitwise_not abs";
const INTEGER_BINARY: &str =
    "add subtract multiply min max bitwise_and bitwise_or bitwise_xor left_shift right_shift";
const COMPARISONS: &str = "equal not_equal less less_equal greater greater_equal";
const TYPES: &str = "f32 f64 bf16 f16 s8 u8 s16 u16 s32 u32 s64 u64";

fn device(level: Level, threads: usize) -> CpuDevice {
    CpuDevice::new(Options { level: Some(level), threads: Some(threads) }).unwrap()
}

fn pick(rng: &mut Rng, words: &'static str) -> &'static str {
    rng.choice(words.split(' ').collect::<Vec<_>>()).unwrap()
}

/// Each value is a result if `shows_all`, so that no fault is masked. Otherwise values stay in
/// registers, and are read so much later that some must be spilled.
fn chain(rng: &mut Rng, t: &str, [rows, columns]: [usize; 2], shows_all: bool) -> String {
    let full = format!("[{rows},{columns}]");
    let (unary, binary) = match t.contains('f') {
        true => (FLOAT_UNARY, FLOAT_BINARY),
        false => (INTEGER_UNARY, INTEGER_BINARY),
    };
    let mut text = format!(
        "graph main(%v0: {t}{full}, %v1: {t}{full}, %row: {t}[{rows},1], %column: {t}[{columns}],\
         %one: {t}[], %flag: u8{full}) {{
         %zero = const value=0 : {t}[]; %three = const value=3 : {t}[]; %many = const value=70 : {t}[];"
    );
    let count = if shows_all { 20 } else { 40 };
    for at in 2..count {
        let [a, b, c] =
            [(); 3].map(|()| format!("%v{}", rng.usize(..if shows_all { at.min(3) } else { at })));
        let small = pick(rng, "%row %column %one %zero %three %many");
        let [op, test, other] = [binary, COMPARISONS, TYPES].map(|words| pick(rng, words));
        text += &match rng.u8(..10) {
            0 | 1 => format!("%v{at} = {} {a};", pick(rng, unary)),
            2 | 3 => format!("%v{at} = {op} {a}, {b};"),
            4 => format!("%v{at} = {op} {a}, {small};"),
            5 => format!("%v{at} = {op} {small}, {a};"),
            6 => format!("%v{at} = select %flag, {small}, {a};"),
            7 => format!("%t{at} = {test} {a}, {b}; %v{at} = convert %t{at} : {t}{full};"),
            8 => format!(
                "%t{at} = convert {a} : {other}{full}; %v{at} = convert %t{at} : {t}{full};"
            ),
            _ => format!(
                "%t{at} = {test} {a}, {small}; %u{at} = less {b}, {c};
                 %w{at} = {} %t{at}, %u{at}; %v{at} = select %w{at}, {b}, {c};",
                pick(rng, "bitwise_and bitwise_or bitwise_xor")
            ),
        };
    }
    let mut results: Vec<String> = (2..count).map(|at| format!("%v{at}")).collect();
    if !shows_all {
        // A NaN would swallow a sum, so each value gets the lanes in which it is the lesser.
        let mut last = "%v0".to_string();
        for (at, value) in results.iter().enumerate().rev() {
            text +=
                &format!("%l{at} = less {value}, {last}; %m{at} = select %l{at}, {value}, {last};");
            text += &format!("%s{at} = subtract %v1, %m{at};");
            last = format!("%s{at}");
        }
        results = vec![last];
    }
    format!("{text}return {}\n}}", results.join(", ")).replace(';', "\n")
}

/// A counted loop whose state is `%v0` to `%v5` and the scalar `%one`. The next state is drawn from
/// a chain's values, the old state and a constant.
fn looped(rng: &mut Rng, t: &str, points: usize) -> String {
    let state: Vec<String> = (0..6).map(|at| format!("%v{at}: {t}[{points}]")).collect();
    let state = format!("{}, %one: {t}[], %flag: u8[{points}]", state.join(", "));
    let ops = if t.contains('f') { FLOAT_BINARY } else { INTEGER_BINARY };
    let mut body = format!(
        "%step = const value=1 : s32[]; %j = add %i, %step; %three = const value=3 : {t}[];
         %count = convert %i : {t}[]; %other = {} %one, %three; %v6 = broadcast %three axes=[] : {t}[{points}];",
        pick(rng, ops)
    );
    let count = rng.usize(8..24);
    for at in 7..count {
        let [a, b] = [(); 2].map(|()| format!("%v{}", rng.usize(..at)));
        body += &match rng.u8(..16) {
            0 => format!("%v{at} = add {a}, %count;"),
            1 => format!(
                "%v{at} = {} {a};",
                if t.contains('f') { pick(rng, "tanh sin") } else { "abs" }
            ),
            2 | 3 => format!("%v{at} = select %flag, {a}, {b};"),
            4 | 5 => format!("%v{at} = {} {a}, %one;", pick(rng, ops)),
            _ => format!("%v{at} = {} {a}, {b};", pick(rng, ops)),
        };
    }
    let next: Vec<String> = (0..6).map(|_| format!("%v{}", rng.usize(..count))).collect();
    let wanted = (0..8).filter(|&at| at == 1 || rng.bool());
    let (results, names): (String, Vec<_>) =
        wanted.map(|at| (format!("%r{at} = result %loop index={at};"), format!("%r{at}"))).unzip();
    format!(
        "graph test(%i: s32[], {state}) {{
           %limit = const value={} : s32[]; %go = less %i, %limit; return %go;
         }}
         graph body(%i: s32[], {state}) {{
           {body} return %j, {}, %other, %flag;
         }}
         graph main({state}) {{
           %zero = const value=0 : s32[]
           %loop = while %zero, %v0, %v1, %v2, %v3, %v4, %v5, %one, %flag test=@test body=@body
           {results} return {};
         }}",
        rng.u8(9..30),
        next.join(", "),
        names.join(", ")
    )
    .replace(';', "\n")
}

fn subject(level: Level, threads: usize, target: Target) -> Subject {
    let client = Client::with_target(target, Arc::new(device(level, threads)));
    Subject { name: level.name().into(), client }
}

fn fastest() -> Level {
    *Level::available().last().unwrap()
}

fn assert_same_bits(text: &str, values: Values, subjects: [&Subject; 2]) {
    let is_nan = |x: &Literal| matches!(x.number(), Number::Float(x) if x.is_nan());
    let case = Case::parse(text, values).unwrap_or_else(|it| panic!("{it}\n{text}"));
    let [wanted, found] = subjects.map(|it| it.run(&case).unwrap().outputs);
    for (at, (wanted, found)) in wanted.iter().zip(&found).enumerate() {
        for (x, y) in wanted.elements.iter().zip(&found.elements) {
            assert!(x == y || is_nan(x) && is_nan(y), "result {at}: {y:?}, not {x:?}\n{text}");
        }
    }
}

#[test]
fn random_chains_give_the_bits_of_the_interpreter() {
    let subjects = [subject(Level::Baseline, 1, Target::CPU), subject(fastest(), 2, Target::CPU)];
    let mut rng = Rng::with_seed(7);
    for t in TYPES.split(' ').chain(["f32"; 4]) {
        for dims in [[1, 1], [1, 1077], [9, 48], [41, 5], [7, 77], [3, 160]] {
            for shows_all in [true, false] {
                let text = chain(&mut rng, t, dims, shows_all);
                assert_same_bits(&text, Values::Special, subjects.each_ref());
            }
        }
    }
}

#[test]
fn regions_and_unrolled_loops_give_the_bits_of_a_launch_for_each_op() {
    let plain = subject(Level::Baseline, 1, Target::CPU.unfused());
    let regions = Target::CPU.regions.map(|budget| RegionBudget { fuel: 1, ..budget });
    let in_rounds = Target { regions, max_nodes: 64, ..Target::CPU };
    let client = Client::with_target(Target::CPU, Arc::new(Interpreter::default()));
    let checking = Subject { name: "interpreter".into(), client };
    let looping = [subject(fastest(), 2, Target::CPU), subject(fastest(), 1, in_rounds), checking];
    let mut rng = Rng::with_seed(8);
    for t in TYPES.split(' ').chain(["f16", "u4", "f32", "f32"]) {
        for points in [1, 5, 16, 48, 77, 600] {
            let text = looped(&mut rng, t, points);
            looping.iter().for_each(|it| assert_same_bits(&text, Values::Ordinary, [&plain, it]));
        }
    }
}

#[test]
fn a_small_map_of_one_op_is_right_at_every_length_and_place() {
    let subject = subject(fastest(), 1, Target::CPU);
    let bodies = [
        "%y = subtract %a, %b",
        "%y = subtract %one, %a",
        "%y = less %a, %one",
        "%y = select %flag, %one, %b",
        "%y = convert %a : s16[N]",
        "%r = reverse %a; %y = subtract %r, %b",
        "%s = negate %one; %y = broadcast %s : T[N]",
    ];
    for (t, length) in ["u8", "f32", "s64"].iter().flat_map(|t| [1, 15, 16, 49].map(|n| (t, n))) {
        for body in bodies {
            let head = "graph main(%a: T[N], %b: T[N], %one: T[], %flag: u8[N])";
            let text = format!("{head} {{;{body}; return %y;}}").replace(';', "\n");
            let text = text.replace('T', t).replace('N', &length.to_string());
            let case = Case::parse(&text, Values::Special).unwrap();
            assert_eq!(subject.check(&case, &case.expected().unwrap()), Ok(()), "{text}");
        }
    }
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Asking for workers allocates, so this also shows that none is woken.
#[test]
fn small_kernels_launch_without_the_heap() {
    let device = device(fastest(), 2);
    let scalar = "graph main(%x: f32[]) {\n%y = add %x, %x\nreturn %y\n}";
    let rows = [
        include_str!("../../dev/graphs/softmax.graph"),
        include_str!("../../dev/graphs/layer_norm.graph"),
    ];
    for text in rows.into_iter().chain([scalar]) {
        let module = rexla_ir::syntax::parse(text).unwrap();
        let kernel =
            rexla_compile::compile(&module, &Target::CPU).unwrap().kernels[0].kernel.clone();
        let reserve = |it: &rexla_ir::kernel::Buffer| device.reserve(4 * it.elements as u64);
        let buffers: Vec<_> =
            kernel.buffers.iter().map(|it| reserve(it).unwrap().unwrap()).collect();
        let programs = device.load(&[kernel], &CodeCache::Off).unwrap();
        let [_, later] = [(); 2].map(|()| {
            let before = ALLOCATIONS.get();
            // SAFETY: each buffer has the kernel's size for it, and is this test's own.
            unsafe { programs[0].launch(&buffers) }.unwrap();
            ALLOCATIONS.get() - before
        });
        assert_eq!(later, 0, "{text}");
    }
}
