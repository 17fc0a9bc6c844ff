//! How often a body may be copied. The driver compiles at run time, at some 30 µs an instruction,
//! so a light body is unrolled for the sake of wide accesses and a heavy one is not.

use rexla_ir::kernel::{Scalar, Value, ValueId};
use rexla_ir::{BinaryOp, Kernel, UnaryOp};

use crate::index::power_below;

/// Instructions that unrolling may fill.
const INSTRUCTIONS: i64 = 2048;

/// Registers that unrolled loads may fill.
const LOADED_WORDS: i64 = 96;

/// The most copies of `values` that one thread should hold: a power of two.
pub fn copies(kernel: &Kernel, values: impl IntoIterator<Item = ValueId>) -> i64 {
    let (mut size, mut words) = (0, 0);
    for value in values.into_iter().map(|id| kernel.value(id)) {
        size += instructions(value);
        if matches!(&value.scalar, Scalar::Load { index, .. } if index.as_constant().is_none()) {
            words += value.dtype.bytes().div_ceil(4) as i64;
        }
    }
    power_below((INSTRUCTIONS / size.max(1)).min(LOADED_WORDS / words.max(1)))
}

/// A rough count, with slow paths included.
fn instructions(value: &Value) -> i64 {
    let words = value.dtype.bytes().div_ceil(4) as i64;
    let indexing: usize = value.scalar.indices().map(|index| 1 + index.size()).sum();
    let own = match value.scalar {
        Scalar::Const(_) => 0,
        Scalar::Unary(UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Tan | UnaryOp::ErfInv, _) => 200,
        Scalar::Unary(op, _) if op > UnaryOp::Round => 60,
        Scalar::Binary(BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Remainder, ..) => 200,
        Scalar::Unary(UnaryOp::Sqrt | UnaryOp::Round, _) | Scalar::Binary(BinaryOp::Divide, ..) => {
            16
        }
        _ => 2,
    };
    own * words + indexing as i64
}
