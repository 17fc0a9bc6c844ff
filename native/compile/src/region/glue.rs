//! The kernels that a region needs besides those of its plan.

use rexla_ir::formula::Formula;
use rexla_ir::kernel::{Axis, Buffer, Role, Scalar, Skeleton, Store, ValueId, renumber_values};
use rexla_ir::routine::Call;
use rexla_ir::{BinaryOp, CompareOp, DType, Index, Kernel};

use crate::kernel::{Body, stored_as};

/// A map over `points` that reads `inputs` and writes one more buffer of `elements`. `function` gets
/// the position of a point, and gives the index and the value to store.
fn map(
    points: i64,
    inputs: &[(DType, i64)],
    elements: i64,
    function: impl FnOnce(&mut Body, Index) -> (Index, ValueId),
) -> Kernel {
    let mut body = Body::default();
    let (index, value) = function(&mut body, Index::axis(0, points));
    let buffer = |dtype, elements, written| Buffer { dtype: stored_as(dtype), elements, written };
    let read = inputs.iter().map(|&(dtype, elements)| buffer(dtype, elements, false));
    let mut kernel = Kernel {
        skeleton: Skeleton::Map,
        axes: Vec::from_iter((points > 1).then_some(Axis { extent: points, role: Role::Outer })),
        buffers: read.chain([buffer(body.dtype(value), elements, true)]).collect(),
        values: body.finish(),
        stores: vec![Store { buffer: inputs.len(), index, value }],
    };
    renumber_values(&mut kernel);
    kernel
}

fn load(body: &mut Body, dtype: DType, buffer: usize, index: Index) -> ValueId {
    body.push(dtype, Scalar::Load { buffer, index, bounds: Vec::new() })
}

pub(super) fn copy(dtype: DType, elements: i64) -> Kernel {
    map(elements, &[(dtype, elements)], elements, |body, at| (at.clone(), load(body, dtype, 0, at)))
}

/// A function of scalars of these types.
pub(super) fn scalar(
    types: &[DType],
    function: impl FnOnce(&mut Body, &[ValueId]) -> ValueId,
) -> Kernel {
    let inputs: Vec<_> = types.iter().map(|&dtype| (dtype, 1)).collect();
    map(1, &inputs, 1, |body, first| {
        let operand = |(at, &dtype): (usize, &DType)| load(body, dtype, at, first.clone());
        let operands: Vec<ValueId> = types.iter().enumerate().map(operand).collect();
        (first, function(body, &operands))
    })
}

pub(super) fn formula(body: &mut Body, formula: &Formula, operands: &[ValueId]) -> ValueId {
    match *formula {
        Formula::Const(literal) => body.constant(literal),
        Formula::Copy(_) => operands[0],
        Formula::Convert(dtype, _) => body.convert(operands[0], dtype),
        Formula::Unary(op, _) => body.unary(op, operands[0]),
        Formula::Binary(op, _) => body.binary(op, operands[0], operands[1]),
        Formula::Compare(op, _) => body.compare(op, operands[0], operands[1]),
        Formula::Select(_) => body.select(operands[0], operands[1], operands[2]),
    }
}

/// One update of a real scatter, as two kernels, since none reads what it writes. The first takes
/// the positions, the updates and the table, and gives the row as it should be. The second takes the
/// positions and that row, and writes the table.
pub(super) fn scatter(call: &Call, add: bool, update: i64) -> [Kernel; 2] {
    let (dtype, rows, width) = (call.args[0].dtype, call.args[0].dims[0], call.args[0].dims[1]);
    let count = call.args[1].elements();
    let (positions, table) = ((DType::S64, count), (dtype, rows * width));
    let row = map(width, &[positions, (dtype, count * width), table], width, |body, at| {
        let position = load(body, DType::S64, 0, update.into());
        let new = load(body, dtype, 1, at.clone() + update * width);
        let index = body.position(position, rows) * width + at.clone();
        let old = load(body, dtype, 2, index);
        let new = if add { body.binary(BinaryOp::Add, old, new) } else { new };
        let (unsigned, limit) = (body.bitcast(position, DType::U64), body.int(DType::U64, rows));
        let is_inside = body.compare(CompareOp::Less, unsigned, limit);
        (at, body.select(is_inside, new, old))
    });
    let write = map(width, &[positions, (dtype, width)], rows * width, |body, at| {
        let position = load(body, DType::S64, 0, update.into());
        (body.position(position, rows) * width + at.clone(), load(body, dtype, 1, at))
    });
    [row, write]
}
