//! Scalar expressions over three operands, with their exact values. They probe NVIDIA's assembler,
//! whose faults lie in its rewrites of a few neighbouring instructions.

use std::fmt;
use std::rc::Rc;

use rexla_dev::scalar;
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, UnaryOp};

pub const OPERANDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Operand(usize),
    Const(Literal),
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    Select,
    Convert,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Expression {
    pub op: Op,
    pub dtype: DType,
    pub args: Rc<[Expression]>,
}

impl Expression {
    pub fn new(op: Op, dtype: DType, args: impl Into<Rc<[Self]>>) -> Self {
        Self { op, dtype, args: args.into() }
    }

    pub fn converted(self, dtype: DType) -> Self {
        if self.dtype == dtype { self } else { Self::new(Op::Convert, dtype, [self]) }
    }

    pub fn evaluate(&self, operands: [Literal; OPERANDS]) -> Literal {
        let arg = |at: usize| self.args[at].evaluate(operands);
        match self.op {
            Op::Operand(at) => operands[at],
            Op::Const(literal) => literal,
            Op::Unary(op) => scalar::unary(op, arg(0)),
            Op::Binary(op) => scalar::binary(op, arg(0), arg(1)),
            Op::Compare(op) => scalar::compare(op, arg(0), arg(1)),
            Op::Select => arg(if arg(0).bits != 0 { 1 } else { 2 }),
            Op::Convert => arg(0).convert(self.dtype),
        }
    }

    /// The text of a graph that returns each of `results`, for operands of `dtype[dims]`.
    pub fn graph(results: &[Self], dtype: DType, dims: &str) -> String {
        let mut lines = Vec::new();
        let results: Vec<_> = results.iter().map(|it| it.write(dims, &mut lines)).collect();
        let parameters: Vec<_> =
            (0..OPERANDS).map(|at| format!("%p{at}: {dtype}[{dims}]")).collect();
        let [parameters, results] = [parameters, results].map(|names| names.join(", "));
        format!("graph main({parameters}) {{\n{}return {results}\n}}\n", lines.concat())
    }

    fn write(&self, dims: &str, lines: &mut Vec<String>) -> String {
        let args: Vec<_> = self.args.iter().map(|arg| arg.write(dims, lines)).collect();
        let statement = match self.op {
            Op::Operand(at) => return format!("%p{at}"),
            Op::Const(literal) => format!("const value={}", literal.number()),
            _ => format!("{} {}", self.name(), args.join(", ")),
        };
        lines.push(format!("%{} = {statement} : {}[{dims}]\n", lines.len(), self.dtype));
        format!("%{}", lines.len() - 1)
    }

    fn name(&self) -> &'static str {
        match self.op {
            Op::Operand(at) => ["a", "b", "c"][at],
            Op::Const(_) => "const",
            Op::Unary(op) => op.name(),
            Op::Binary(op) => op.name(),
            Op::Compare(op) => op.name(),
            Op::Select => "select",
            Op::Convert => "convert",
        }
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let args: Vec<_> = self.args.iter().map(Self::to_string).collect();
        match self.op {
            Op::Operand(_) => f.write_str(self.name()),
            Op::Const(literal) => write!(f, "{}", literal.number()),
            Op::Convert => write!(f, "{}({})", self.dtype, args[0]),
            _ => write!(f, "{}({})", self.name(), args.join(", ")),
        }
    }
}

/// Operands of `dtype`: edge values, small ones and random bits, mixed by seed.
pub fn samples(dtype: DType, count: i64) -> [Vec<Literal>; OPERANDS] {
    let (mut rng, ty) = (fastrand::Rng::with_seed(1), rexla_ir::TensorType::new(dtype, &[count]));
    let values = rexla_dev::data::Values::Special;
    [(); OPERANDS].map(|()| rexla_dev::data::tensor(&mut rng, &ty, values).elements)
}
