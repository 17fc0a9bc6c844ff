//! Random scalar expressions, many to a kernel. On a card this searches for faults of the driver's
//! assembler, which the simulator cannot have.

use fastrand::Rng;
use rexla_dev::data::Values;
use rexla_dev::fuzz::setting;
use rexla_dev::{Case, Subject, is_simulated, scalar};
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, Number, UnaryOp};

use crate::expression::{Expression, OPERANDS, Op, samples};

const POINTS: i64 = 256;
const RESULTS: usize = 24;
const MAX_FAILURES: usize = 40;

/// The types that have a register of their own width are drawn most.
const TYPES: [DType; 20] = {
    use DType::*;
    [
        S32, S32, S32, U32, U32, U32, S64, S64, U64, U64, S8, U8, S16, U16, F16, BF16, F32, F32,
        F64, F64,
    ]
};

struct Generator {
    rng: Rng,
    operands: DType,
    /// A shift count. Rotations and masks need constants that belong together.
    count: u32,
    made: Vec<Expression>,
}

impl Generator {
    fn expression(&mut self, dtype: DType, depth: u32) -> Expression {
        if depth == 0 || self.rng.u8(..8) == 0 {
            return self.leaf(dtype);
        }
        let (op, types) = match self.rng.u8(..16) {
            0..3 => {
                let ops = UnaryOp::ALL.iter().filter(|op| op.accepts(dtype) && !op.is_costly());
                let op = **self.pick(&ops.collect::<Vec<_>>());
                (Op::Unary(if self.rng.bool() { op } else { UnaryOp::Negate }), vec![dtype])
            }
            3 => (Op::Convert, vec![*self.pick(&TYPES)]),
            4 => {
                let condition = self.comparison(dtype, depth);
                let [yes, no] = [(); 2].map(|()| self.expression(dtype, depth - 1));
                return Expression::new(Op::Select, dtype, [condition, yes, no]);
            }
            5 => return self.comparison(dtype, depth).converted(dtype),
            6..9 => (Op::Binary(*self.pick(&[BinaryOp::Min, BinaryOp::Max])), vec![dtype; 2]),
            _ => {
                let is_plain =
                    |op: &&BinaryOp| dtype.is_int() && **op != BinaryOp::Pow || !op.is_costly();
                let ops = BinaryOp::ALL.iter().filter(|op| op.accepts(dtype)).filter(is_plain);
                (Op::Binary(**self.pick(&ops.collect::<Vec<_>>())), vec![dtype; 2])
            }
        };
        let mut args: Vec<_> = types.iter().map(|&it| self.expression(it, depth - 1)).collect();
        // Nearly any other count would shift all bits out.
        if matches!(op, Op::Binary(BinaryOp::ShiftLeft | BinaryOp::ShiftRight))
            && self.rng.u8(..4) > 0
        {
            args[1] = self.shift_count(dtype);
        }
        self.made.push(Expression::new(op, dtype, args));
        self.made[self.made.len() - 1].clone()
    }

    fn comparison(&mut self, dtype: DType, depth: u32) -> Expression {
        let args = [(); 2].map(|()| self.expression(dtype, depth - 1));
        Expression::new(Op::Compare(*self.pick(CompareOp::ALL)), DType::U8, args)
    }

    fn leaf(&mut self, dtype: DType) -> Expression {
        let earlier: Vec<_> = self.made.iter().filter(|it| it.dtype == dtype).cloned().collect();
        match self.rng.u8(..8) {
            0 if !earlier.is_empty() => self.pick(&earlier).clone(),
            1 | 2 => {
                let top = 1 << (dtype.bits() - 1);
                let mask = (1 << (self.count % dtype.bits())) - 1;
                let values = [0, 0, 1, -1, -1, 2, 3, -7, 255, 1000, mask, mask + 1, top - 1, top];
                constant(dtype, *self.pick(&values))
            }
            _ => {
                let at = self.rng.usize(..OPERANDS);
                Expression::new(Op::Operand(at), self.operands, []).converted(dtype)
            }
        }
    }

    fn shift_count(&mut self, dtype: DType) -> Expression {
        let (count, bits) = (self.count % dtype.bits(), dtype.bits());
        constant(
            dtype,
            (*self.pick(&[count, count, bits - count, bits - count, 1, bits - 1])).into(),
        )
    }

    fn pick<'a, T>(&mut self, all: &'a [T]) -> &'a T {
        &all[self.rng.usize(..all.len())]
    }
}

fn constant(dtype: DType, value: i128) -> Expression {
    Expression::new(Op::Const(Literal::new(dtype, Number::Int(value))), dtype, [])
}

/// The first of `results` that is wrong when all are computed together, and how.
fn fault(card: &Subject, dtype: DType, results: &[Expression]) -> Option<(usize, String)> {
    let text = Expression::graph(results, dtype, &POINTS.to_string());
    let mut case = Case::parse(&text, Values::Small).unwrap_or_else(|it| panic!("{it}\n{text}"));
    let operands = samples(dtype, POINTS);
    case.inputs.iter_mut().zip(&operands).for_each(|(to, from)| to.elements.clone_from(from));
    let outputs = card.run(&case).unwrap_or_else(|error| panic!("{error}\n{text}")).outputs;
    results.iter().zip(outputs).enumerate().find_map(|(nth, (result, output))| {
        output.elements.iter().enumerate().find_map(|(at, &found)| {
            let operands = operands.each_ref().map(|all| all[at]);
            let wanted = result.evaluate(operands);
            (!scalar::same(found, wanted)).then(|| {
                let [a, b, c] = operands.map(Literal::number);
                let (found, wanted) = (found.number(), wanted.number());
                (nth, format!("{dtype} {result} of {a}, {b}, {c} is {found}, not {wanted}"))
            })
        })
    })
}

/// The expressions that have one op fewer.
fn simpler(x: &Expression, operands: DType) -> Vec<Expression> {
    let mut all: Vec<_> = x.args.iter().filter(|arg| arg.dtype == x.dtype).cloned().collect();
    if x.args.iter().any(|arg| !matches!(arg.op, Op::Operand(_))) || x.args.len() > 1 {
        let operand = |at| Expression::new(Op::Operand(at), operands, []).converted(x.dtype);
        all.extend((0..OPERANDS).map(operand));
    }
    for (at, arg) in x.args.iter().enumerate() {
        all.extend(simpler(arg, operands).into_iter().map(|new| {
            let mut args = x.args.to_vec();
            args[at] = new;
            Expression::new(x.op, x.dtype, args)
        }));
    }
    all
}

fn check(card: &Subject, seed: u64) -> Option<String> {
    let mut rng = Rng::with_seed(seed);
    let (dtype, count) = (TYPES[rng.usize(..TYPES.len())], rng.u32(1..64));
    let mut generator = Generator { rng, operands: dtype, count, made: Vec::new() };
    let results: Vec<_> =
        (0..RESULTS as u32).map(|nth| generator.expression(dtype, 2 + nth % 3)).collect();

    let (nth, mut message) = fault(card, dtype, &results)?;
    let mut candidates = vec![results[nth].clone()];
    let mut context = " beside the other results";
    while let Some((x, (_, found))) = candidates
        .into_iter()
        .find_map(|x| fault(card, dtype, std::slice::from_ref(&x)).map(|found| (x, found)))
    {
        (candidates, message, context) = (simpler(&x, dtype), found, "");
    }
    Some(format!("seed {seed}: {message}{context}"))
}

/// Each was wrong on an H100 with driver 580.
#[test]
fn the_assemblers_known_faults_are_avoided() {
    for (dtype, statements) in [
        ("s32", "%n = negate %b; %m = min %a, %n; %y = min %m, %c"),
        ("u32", "%n = negate %b; %m = max %a, %n; %y = max %m, %c"),
        ("s32", "%m = abs %a; %y = sign %m"),
        ("s64", "%m = abs %a; %y = sign %m"),
        ("s8", "%w = convert %a : u32[4096]; %y = convert %w : f32[4096]"),
        (
            "f64",
            "%p = less %b, %c; %x = convert %p : f64[4096]; %q = less %a, %x; \
             %z = convert %q : f64[4096]; %y = negate %z",
        ),
    ] {
        let parameters = ["a", "b", "c"].map(|name| format!("%{name}: {dtype}[4096]")).join(", ");
        crate::check(&crate::case(&parameters, statements, Values::Special));
    }
}

#[test]
fn random_expressions_have_their_exact_values() {
    let [card, _] = crate::subjects();
    let first = setting("REXLA_FUZZ_SEED", 0);
    let count = setting("REXLA_FUZZ_GRAPHS", if is_simulated() { 20 } else { 300 });
    let failures = (first..first + count).filter_map(|seed| check(&card, seed));
    let failures = failures.inspect(|failure| eprintln!("{failure}")).take(MAX_FAILURES);
    assert_eq!(failures.count(), 0);
}
