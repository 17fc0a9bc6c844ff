//! Elementwise kernels, in which no thread needs another's results: a `Map`, or a `Bundle` of them.

mod bundle;
mod linear;
mod transposed;

use rexla_ir::kernel::{Role, Skeleton};

use self::linear::Linear;
use self::transposed::Transposed;
use crate::body::Body;
use crate::builder::Grid;

pub fn emit(body: &Body) -> Grid {
    let (b, kernel) = (body.b, body.kernel);
    if kernel.skeleton == Skeleton::Bundle {
        return bundle::emit(body);
    }
    if let Some(transposed) = Transposed::choose(kernel) {
        return transposed.emit(body);
    }
    let linear = Linear::new(kernel, kernel.axes_with(Role::Outer), kernel.stores.iter().collect());
    let points = kernel.extent(Role::Outer);
    linear.emit(body, b.block_number(), b.scalar_parameter(points));
    Grid { blocks: linear.blocks(points), threads: linear::THREADS }
}
