//! Every elementwise op and conversion over the edge values of every real type.

use rexla_dev::data::{self, Values};
use rexla_dev::scalar::float;
use rexla_dev::{Case, Subject, Tensor, devices};
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, UnaryOp};

use crate::{assert_none, case, graph};

/// Runs `statements` on vectors of `inputs`. A failure names its statement and operands.
fn check(devices: &[Subject], inputs: &[Vec<Literal>], statements: &[String]) -> Vec<String> {
    let types: Vec<_> = inputs.iter().map(|x| format!("{}[{}]", x[0].dtype, x.len())).collect();
    let text = graph(&types, statements);
    let mut case = case(&text, Values::Small);
    case.inputs.iter_mut().zip(inputs).for_each(|(input, values)| input.elements = values.clone());
    let expected = case.expected().unwrap();
    let on = |(device, case): (&Subject, &Case)| match device.run(case) {
        Err(error) => vec![format!("{} on {types:?}: {error}", device.name)],
        Ok(found) => {
            let wrong = |(at, found): (usize, &Tensor)| {
                let wanted = &expected.outputs[at].elements;
                let i = (0..wanted.len()).find(|&i| !wanted[i].admits(found.elements[i]))?;
                let operands: Vec<_> = inputs.iter().map(|x| x[i].number().to_string()).collect();
                let (name, statement, found) =
                    (&device.name, &statements[at], found.elements[i].number());
                Some(format!(
                    "{name}: `{statement}` of {types:?} {operands:?} is {found}, not {}",
                    wanted[i]
                ))
            };
            found.outputs.iter().enumerate().filter_map(wrong).collect()
        }
    };
    // The code of a region is the same at each level and on any number of threads.
    let compiling = devices.iter().rev().find(|it| it.client.device().target().regions.is_some());
    let looped = [1, 8].map(|width| in_a_loop(&text, &case, width));
    let in_regions =
        compiling.into_iter().flat_map(|it| looped.iter().flatten().map(move |case| (it, case)));
    devices.iter().map(|device| (device, &case)).chain(in_regions).flat_map(on).collect()
}

/// The elementwise `case`, whose graph is `text`, as a loop that does `width` elements at a time. So
/// its ops are in a region, as scalars or as vectors.
fn in_a_loop(text: &str, case: &Case, width: i64) -> Option<Case> {
    let entry = case.module.entry();
    let (takes, gives) = (entry.types(entry.parameters()), entry.types(entry.outputs()));
    let length = Some(takes[0].elements()).filter(|&length| length > width)?;
    let list = |count: usize, item: &dyn Fn(usize) -> String| Vec::from_iter((0..count).map(item));
    let (ins, outs) = (takes.len(), gives.len());
    let names = |prefix: &str, count| list(count, &|at| format!("%{prefix}{at}")).join(", ");
    let given = list(ins, &|at| format!("%x{at}: {}", takes[at])).join(", ");
    let state = list(outs, &|at| format!("%y{at}: {}", gives[at])).join(", ");
    let parts = list(ins, &|at| {
        format!("%p{at} = dynamic_slice %x{at}, %i : {}[{width}];", takes[at].dtype)
    });
    // A constant is among the results, and has no axis.
    let updates = list(outs, &|at| match gives[at].rank() {
        0 => format!("%z{at} = result %all index={at};"),
        _ => format!("%r{at} = result %all index={at}; %z{at} = update_slice %y{at}, %r{at}, %i;"),
    });
    let zeros = list(outs, &|at| format!("%y{at} = const value=0 : {};", gives[at]));
    let results = list(outs, &|at| format!("%z{at} = result %loop index={};", 1 + ins + at));
    let [parts, updates, zeros, results] = [parts, updates, zeros, results].map(|it| it.concat());
    let [xs, ps, ys, zs] =
        [("x", ins), ("p", ins), ("y", outs), ("z", outs)].map(|it| names(it.0, it.1));
    let text = format!(
        "{}
        graph test(%i: s32[], {given}, {state}) {{; %end = const value={length} : s32[]
          %go = less %i, %end; return %go;}}
        graph body(%i: s32[], {given}, {state}) {{; {parts} %always = const value=1 : u8[]
          %all = cond %always, {ps} then=@ops else=@ops; {updates} %step = const value={width} : s32[]
          %next = add %i, %step; return %next, {xs}, {zs};}}
        graph main({given}) {{; {zeros} %zero = const value=0 : s32[]
          %loop = while %zero, {xs}, {ys} test=@test body=@body; {results} return {zs};}}",
        text.replace("graph main", "graph ops").replace(&format!("[{length}]"), &format!("[{width}]"))
    );
    Some(Case {
        inputs: case.inputs.clone(),
        ..crate::case(&text.replace(';', "\n"), Values::Small)
    })
}

fn real_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_complex())
}

fn for_each_type(test: impl Fn(&[Subject], DType) -> Vec<String>) {
    let devices = devices();
    assert_none(real_types().flat_map(|dtype| test(&devices, dtype)));
}

fn binary_ops(dtype: DType) -> impl Iterator<Item = &'static str> {
    let binary = BinaryOp::ALL.iter().filter(move |op| op.accepts(dtype)).map(|op| op.name());
    binary.chain(CompareOp::ALL.iter().map(|op| op.name()))
}

/// The edge values, then seeded ones of every magnitude.
fn samples(dtype: DType) -> Vec<Literal> {
    let ty = rexla_ir::TensorType::new(dtype, &[1000]);
    let seeded = data::tensor(&mut fastrand::Rng::with_seed(1), &ty, Values::Special);
    [data::edges(dtype), seeded.elements].concat()
}

#[test]
fn unary_ops() {
    for_each_type(|devices, dtype| {
        let ops = UnaryOp::ALL.iter().filter(|op| op.accepts(dtype));
        check(devices, &[samples(dtype)], &ops.map(|op| format!("{op} %a")).collect::<Vec<_>>())
    });
}

#[test]
fn binary_ops_on_every_pair() {
    for_each_type(|devices, dtype| {
        let edges = data::edges(dtype);
        let pairs = edges.iter().flat_map(|&a| edges.iter().map(move |&b| (a, b)));
        let inputs: [Vec<_>; 2] = pairs.unzip().into();
        let statements: Vec<_> = binary_ops(dtype).map(|op| format!("{op} %a, %b")).collect();
        check(devices, &inputs, &statements)
    });
}

/// Compilers and devices rewrite these: a division as a multiplication, a power as a product.
#[test]
fn binary_ops_with_a_constant() {
    for_each_type(|devices, dtype| {
        let constants = match dtype.is_float() {
            true => ["0", "-0.0", "1", "-1", "2", "3", "0.5", "-0.5"],
            false => ["0", "1", "-1", "2", "7", "8", "64", "-8"],
        };
        let with = |constant| {
            let both =
                binary_ops(dtype).flat_map(|op| [format!("{op} %a, %0"), format!("{op} %0, %a")]);
            let first = format!("const value={constant} : {dtype}[]");
            let statements: Vec<_> = [first].into_iter().chain(both).collect();
            let failures = check(devices, &[data::edges(dtype)], &statements).into_iter();
            failures.map(move |failure| format!("{failure}, where %0 is {constant}"))
        };
        constants.into_iter().flat_map(with).collect()
    });
}

#[test]
fn tests_of_divisibility() {
    for_each_type(|devices, dtype| {
        let with = |divisor| {
            let constant = |value| format!("const value={value} : {dtype}[]");
            let tests = ["remainder %a, %0", "equal %2, %1", "not_equal %2, %1", "less %2, %1"];
            let statements: Vec<_> =
                [divisor, 0].map(constant).into_iter().chain(tests.map(String::from)).collect();
            check(devices, &[data::edges(dtype)], &statements)
        };
        [1, 2, 6, 64, 128].into_iter().flat_map(with).collect()
    });
}

#[test]
fn conversions_between_every_pair_of_types() {
    for_each_type(|devices, from| {
        let samples = samples(from);
        let to = |op, dtype| format!("{op} %a : {dtype}[{}]", samples.len());
        let alike = real_types().filter(|dtype| dtype.bits() == from.bits());
        let converts = real_types().map(|dtype| to("convert", dtype));
        let statements: Vec<_> = converts.chain(alike.map(|dtype| to("bitcast", dtype))).collect();
        check(devices, std::slice::from_ref(&samples), &statements)
    });
}

/// Every 16-bit float, and the `f32` values on and beside each tie between two of them.
#[test]
fn narrow_floats_widen_and_round() {
    let devices = devices();
    assert_none([DType::F16, DType::BF16].into_iter().flat_map(|dtype| {
        let all: Vec<_> = (0..1 << 16).map(|bits| Literal { dtype, bits }).collect();
        let wide = |x: &Literal| f64::from(f32::from_bits(x.convert(DType::F32).bits as u32));
        let ties = all.windows(2).map(|pair| ((wide(&pair[0]) + wide(&pair[1])) / 2.0) as f32);
        let near = ties.filter(|tie| tie.is_finite()).flat_map(|x| [x.next_down(), x, x.next_up()]);
        let near: Vec<_> =
            near.map(|x| Literal { dtype: DType::F32, bits: x.to_bits().into() }).collect();
        let narrow = format!("convert %a : {dtype}[{}]", near.len());
        let widen = format!("convert %a : f32[{}]", all.len());
        [check(&devices, &[all], &[widen]), check(&devices, &[near], &[narrow])].concat()
    }));
}

/// Each device has the bits of the scalar functions, and so the CPU and the GPU have each other's.
#[test]
fn functions_have_the_same_bits_at_ordinary_arguments() {
    let (devices, mut rng) = (devices(), fastrand::Rng::with_seed(2));
    assert_none([DType::F32, DType::F64].into_iter().flat_map(|dtype| {
        let mut sample = |_| {
            let size = (rng.f64() * 4.0 - 2.0) * 2f64.powi(rng.i32(-10..10));
            let size = if rng.u8(..4) == 0 { 1.0 + size / 1024.0 } else { size };
            float(dtype, size)
        };
        let inputs = [(); 2].map(|()| (0..4096).map(&mut sample).collect::<Vec<_>>());
        let unary =
            UnaryOp::ALL.iter().filter(|&&op| op >= UnaryOp::Sqrt).map(|op| format!("{op} %a"));
        let binary = ["abs %a", "pow %0, %b", "atan2 %a, %b", "remainder %a, %b"].map(String::from);
        check(&devices, &inputs, &binary.into_iter().chain(unary).collect::<Vec<_>>())
    }));
}
