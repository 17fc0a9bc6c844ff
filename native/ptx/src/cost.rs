//! The unrolling budget. The driver compiles at run time, at some 30 µs an instruction, so a light
//! body is unrolled for the sake of wide accesses and a heavy one is not.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, Value, ValueId};
use rexla_ir::{BinaryOp, Kernel, UnaryOp};

use crate::index::power_below;

/// Instructions that unrolling may fill. Guessed.
const MAX_INSTRUCTIONS: i64 = 2048;

/// Registers that unrolled loads may fill. Guessed, to avoid spills.
const MAX_LOADED_WORDS: i64 = 96;

/// How often one thread may unroll `values`: a power of two.
pub fn max_unroll(kernel: &Kernel, values: impl IntoIterator<Item = ValueId>) -> i64 {
    let (mut size, mut words) = (0, 0);
    for value in values.into_iter().map(|id| kernel.value(id)) {
        size += operation(value) + indexing(value);
        if matches!(&value.scalar, Scalar::Load { index, .. } if index.as_constant().is_none()) {
            words += value.dtype.bytes().div_ceil(4) as i64;
        }
    }
    power_below((MAX_INSTRUCTIONS / size.max(1)).min(MAX_LOADED_WORDS / words.max(1)))
}

/// Whether one thread may unroll `values` at points that share their indices and loads, as the fields of a
/// word do. The loads fill so many registers.
pub fn fits_packed(kernel: &Kernel, values: Vec<ValueId>, points: i64, registers: i64) -> bool {
    points * operations(kernel, values) <= 2 * MAX_INSTRUCTIONS && registers <= MAX_LOADED_WORDS
}

/// A rough count of the instructions of `values` at one point, indices aside.
pub fn operations(kernel: &Kernel, values: impl IntoIterator<Item = ValueId>) -> i64 {
    values.into_iter().map(|id| operation(kernel.value(id))).sum()
}

/// Whether one thread should hold the body for a thread tile of points. Each of the thread tile's
/// sides is some axes and a number of points along them, and a value is copied only for the sides
/// that change it.
pub fn fits_thread(kernel: &Kernel, thread_tile: &[(AxisSet, i64)]) -> bool {
    let (instructions, loaded_bytes) = weigh(kernel, thread_tile);
    instructions <= MAX_INSTRUCTIONS && loaded_bytes <= 4 * MAX_LOADED_WORDS
}

/// As [`holds`], for a thread tile whose loads overlap and so are counted by the caller.
pub fn fits_code_size(kernel: &Kernel, thread_tile: &[(AxisSet, i64)]) -> bool {
    weigh(kernel, thread_tile).0 <= 2 * MAX_INSTRUCTIONS
}

fn weigh(kernel: &Kernel, thread_tile: &[(AxisSet, i64)]) -> (i64, i64) {
    let dependence = kernel.dependence();
    let (mut instructions, mut loaded_bytes) = (0, 0);
    for (value, &own) in kernel.values.iter().zip(&dependence) {
        let operands = value.scalar.operands().into_iter();
        let axes = operands.fold(own, |axes, operand| axes | dependence[operand.index()]);
        let sides = thread_tile.iter().filter(|(side, _)| side.intersects(axes));
        let copies: i64 = sides.map(|(_, points)| points).product();
        // The elements of a vector share most of an index.
        instructions += copies * (operation(value) + indexing(value) / 4);
        if matches!(value.scalar, Scalar::Load { .. }) && !axes.is_empty() {
            loaded_bytes += copies * value.dtype.bytes() as i64;
        }
    }
    (instructions, loaded_bytes)
}

fn indexing(value: &Value) -> i64 {
    value.scalar.indices().map(|index| 1 + index.size() as i64).sum()
}

/// A guessed count of instructions, with slow paths included.
fn operation(value: &Value) -> i64 {
    let words = value.dtype.bytes().div_ceil(4) as i64;
    let own = match value.scalar {
        Scalar::Const(_) => 0,
        Scalar::Unary(UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Tan | UnaryOp::ErfInv, _) => 200,
        Scalar::Unary(UnaryOp::Exp, _) => 24,
        Scalar::Unary(op, _) if op > UnaryOp::Round => 60,
        Scalar::Binary(BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Remainder, ..) => 200,
        Scalar::Unary(UnaryOp::Sqrt | UnaryOp::Round, _) | Scalar::Binary(BinaryOp::Divide, ..) => {
            16
        }
        _ => 2,
    };
    own * words
}
