//! The executor's own scalar operations, on every type's edge values, against the evaluator's.

use rexla_dev::{data, scalar};
use rexla_ir::formula::{Formula, Register};
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, Op, TensorType, UnaryOp};

#[test]
fn the_host_computes_what_a_kernel_would() {
    let mut checked = 0;
    let mut check = |op: Op, args: &[Literal], expected: &dyn Fn() -> Literal| {
        let Some(formula) = Formula::of(&op, args[0].dtype, |at| Register(at as u32)) else {
            return;
        };
        let (found, expected) = (formula.evaluate(args), expected());
        assert!(scalar::same(found, expected), "{op:?} of {args:?}: {found:?}, not {expected:?}");
        checked += 1;
    };
    for &dtype in DType::ALL.iter().filter(|&&it| Register::holds(&TensorType::scalar(it))) {
        let edges = data::edges(dtype);
        for &a in &edges {
            for &op in UnaryOp::ALL.iter().filter(|op| op.accepts(dtype)) {
                check(Op::Unary(op), &[a], &|| scalar::unary(op, a));
            }
            for &b in &edges {
                for &op in BinaryOp::ALL.iter().filter(|op| op.accepts(dtype)) {
                    check(Op::Binary(op), &[a, b], &|| scalar::binary(op, a, b));
                }
                for &op in CompareOp::ALL {
                    check(Op::Compare(op), &[a, b], &|| scalar::compare(op, a, b));
                }
            }
        }
    }
    assert!(checked > 10_000, "{checked}");
}
