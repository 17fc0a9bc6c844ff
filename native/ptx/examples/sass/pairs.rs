//! Catches an assembler that drops or confuses an op, with no card: kernels that differ in one op
//! and give different values must not have the same machine code.

#[path = "../../../cuda/tests/common/expression.rs"]
mod expression;

use std::collections::HashMap;
use std::path::Path;

use rexla_compile::{Target, compile};
use rexla_dev::scalar;
use rexla_ir::BinaryOp::{
    Add, And, Divide, Max, Min, Multiply, Or, ShiftLeft, ShiftRight, Subtract, Xor,
};
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, UnaryOp};
use rexla_ptx::Gpu;

use self::expression::{Expression, Op, samples};
use crate::assemble::Tools;

/// Each assembler, for Hopper and for the other chips on which it has rewrites of its own.
const GPUS: [Gpu; 9] = [
    Gpu::typical((5, 2), (11, 8)),
    Gpu::typical((9, 0), (11, 8)),
    Gpu::typical((8, 0), (12, 4)),
    Gpu::typical((9, 0), (12, 4)),
    Gpu::typical((9, 0), (12, 8)),
    Gpu::typical((10, 0), (12, 8)),
    Gpu::typical((9, 0), (13, 0)),
    Gpu::typical((10, 0), (13, 0)),
    Gpu::typical((12, 0), (13, 0)),
];

const TYPES: [DType; 5] = [DType::S32, DType::U32, DType::S64, DType::U64, DType::F64];

/// The kernels of one type, for one card.
pub struct Family {
    pub name: String,
    gpu: Gpu,
    dtype: DType,
}

pub fn families() -> Vec<Family> {
    let family = |gpu: Gpu, dtype| {
        let ((major, minor), cuda) = (gpu.capability, gpu.cuda);
        let name = format!("pairs-{dtype}-sm{major}{minor}-cuda{}.{}", cuda.0, cuda.1);
        Family { name, gpu, dtype }
    };
    GPUS.into_iter().flat_map(|gpu| TYPES.map(|dtype| family(gpu, dtype))).collect()
}

fn binary(op: BinaryOp, x: &Expression, y: &Expression) -> Expression {
    Expression::new(Op::Binary(op), x.dtype, [x.clone(), y.clone()])
}

/// What one instruction can hold of a neighbouring op: a sign, a complement or a magnitude.
fn modified(x: &Expression) -> Vec<Expression> {
    let constant = |value| Expression::new(Op::Const(Literal::int(x.dtype, value)), x.dtype, []);
    let ops = [UnaryOp::Negate, UnaryOp::Not, UnaryOp::Abs].into_iter();
    let unary = ops.filter(|op| op.accepts(x.dtype));
    unary
        .map(|op| Expression::new(Op::Unary(op), x.dtype, [x.clone()]))
        .chain([x.clone(), binary(Subtract, &constant(0), x), binary(Multiply, x, &constant(-1))])
        .collect()
}

/// The shapes that the assembler makes one instruction of. Each is here with every choice of its ops.
fn expressions(dtype: DType) -> Vec<Expression> {
    let [a, b, c] = [0, 1, 2].map(|at| Expression::new(Op::Operand(at), dtype, []));
    let constant = |value| Expression::new(Op::Const(Literal::int(dtype, value)), dtype, []);
    let pairs = |ops: &[BinaryOp]| -> Vec<_> {
        let ops: Vec<_> = ops.iter().copied().filter(|op| op.accepts(dtype)).collect();
        ops.iter().flat_map(|&f| ops.iter().map(move |&g| (f, g))).collect()
    };
    let mut all = Vec::new();
    // Three operands.
    for (f, g) in [pairs(&[Min, Max, Add, Subtract]), pairs(&[And, Xor])].concat() {
        all.extend(modified(&b).iter().map(|b| binary(f, &binary(g, &a, b), &c)));
        all.extend(modified(&c).iter().map(|c| binary(f, &binary(g, &a, &b), c)));
    }
    for (f, g) in pairs(&[Min, Max]) {
        // Clamps, with and without a sum inside.
        for (x, low, high) in [(&a, 0, 9), (&a, 9, 0), (&a, 0, -9), (&a, -9, 0), (&a, -9, 9)] {
            for x in [x.clone(), binary(Add, x, &b), binary(Subtract, x, &b)] {
                all.push(binary(f, &binary(g, &x, &constant(low)), &constant(high)));
            }
        }
        for b in modified(&b) {
            all.push(binary(f, &binary(g, &a, &b), &constant(0)));
            all.push(binary(f, &binary(g, &a, &constant(0)), &b));
            all.push(binary(f, &binary(g, &b, &constant(0)), &a));
            all.push(binary(f, &binary(g, &b, &constant(0)), &constant(9)));
            all.push(binary(f, &binary(g, &b, &constant(9)), &constant(0)));
        }
        // Negations that only the assembler's own algebra finds.
        for zero in [binary(Subtract, &a, &a), binary(Multiply, &a, &constant(0))] {
            all.push(binary(f, &binary(g, &a, &binary(Subtract, &zero, &b)), &c));
        }
    }
    // What the assembler may believe of a sign.
    let less = |x: &Expression, y: &Expression| {
        Expression::new(Op::Compare(CompareOp::Less), DType::U8, [x.clone(), y.clone()])
    };
    let select = |condition, yes, no| Expression::new(Op::Select, dtype, [condition, yes, no]);
    for x in modified(&a) {
        all.push(select(less(&x, &constant(0)), constant(7), x.clone()));
        all.extend((x != a).then_some(x));
    }
    let truth = less(&a, &less(&b, &c).converted(dtype));
    all.extend(modified(&truth.clone().converted(dtype)));
    all.push(select(truth, constant(-1), constant(0)));
    // A conversion that may read a part of a register.
    if dtype.is_int() {
        for narrow in [DType::S8, DType::U8, DType::S16, DType::U16] {
            let wide = [DType::S32, DType::U32, DType::S64, DType::U64];
            let widened = wide.map(|wide| a.clone().converted(narrow).converted(wide));
            for float in [DType::F32, DType::F64] {
                all.extend(widened.clone().map(|x| x.converted(float).converted(dtype)));
            }
        }
    }
    // Rotations, and what looks like one.
    if dtype.is_int() {
        let rest = i64::from(dtype.bits()) - 8;
        let lows =
            [binary(ShiftRight, &a, &constant(rest)), binary(Divide, &a, &constant(1 << rest))];
        for high in [binary(ShiftLeft, &a, &constant(8)), binary(Multiply, &a, &constant(256))] {
            for (low, f) in lows.iter().flat_map(|low| [Or, Xor, Add, Subtract].map(|f| (low, f))) {
                let negated = Expression::new(Op::Unary(UnaryOp::Negate), dtype, [low.clone()]);
                all.extend([
                    binary(f, &high, low),
                    binary(f, &high, &negated),
                    binary(f, low, &high),
                ]);
            }
        }
    }
    all
}

/// In the order of their first use, which is that of a kernel's parameters.
fn operands_of(x: &Expression) -> Vec<usize> {
    let mut all = if let Op::Operand(at) = x.op { vec![at] } else { Vec::new() };
    for at in x.args.iter().flat_map(operands_of) {
        all.extend((!all.contains(&at)).then_some(at));
    }
    all
}

impl Family {
    /// Prints a line, and returns the faults.
    pub fn check(&self, tools: &Tools, folder: &Path) -> Vec<String> {
        let all = expressions(self.dtype);
        let file = folder.join(format!("{}.ptx", self.name));
        let texts: Vec<String> = all.iter().map(|x| self.ptx(x)).collect();
        let codes = match tools.assemble_together(&texts, &self.gpu, &file) {
            Ok(codes) => codes,
            Err(fault) => return vec![format!("{}: {fault}", file.display())],
        };
        let operands = samples(self.dtype, 512);
        let differ = |x: &Expression, y: &Expression| {
            let mut points = (0..operands[0].len()).map(|at| operands.each_ref().map(|it| it[at]));
            points.any(|point| !scalar::same(x.evaluate(point), y.evaluate(point)))
        };
        let (mut seen, mut faults) = (HashMap::new(), Vec::new());
        for (x, code) in all.iter().zip(&codes) {
            let first = *seen.entry((code, operands_of(x))).or_insert(x);
            if first != x && differ(first, x) {
                faults.push(format!("{}: {x} has the machine code of {first}", self.name));
            }
        }
        println!("{}: {} kernels, {} machine codes", self.name, all.len(), seen.len());
        faults
    }

    fn ptx(&self, x: &Expression) -> String {
        let text = Expression::graph(std::slice::from_ref(x), self.dtype, "");
        let module = rexla_ir::syntax::parse(&text).expect("the graph is well formed");
        let plan = compile(&module, &Target::GPU).expect("the graph compiles");
        let emitted = rexla_ptx::emit(&plan.kernels[0].kernel, &self.gpu);
        emitted.expect("the card is supported").launches[0].text.to_string()
    }
}
