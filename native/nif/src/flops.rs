//! The floating-point operations of a routine, by the textbook count for its problem.
//!
//! That makes rates comparable with those of other libraries, whatever the algorithm really does.

use rexla_ir::routine::{Call, Routine};

pub fn of_routine(call: &Call) -> u64 {
    let first = &call.args[0];
    let elements = |operand: usize| call.args[operand].elements() as f64;
    let from_last = |at: usize| first.dims.iter().rev().nth(at).map_or(1.0, |&it| it as f64);
    let (rows, columns) = (from_last(1), from_last(0));
    let (long, short) = (rows.max(columns), rows.min(columns));
    // One complex multiplication and addition is four real ones of each.
    let matrices =
        elements(0) / (rows * columns) * if first.dtype.is_complex() { 4.0 } else { 1.0 };
    let count = match call.routine {
        _ if first.dtype.is_int() => 0.0,
        Routine::Argsort { .. } | Routine::Scatter { add: false } => 0.0,
        Routine::Scan { .. } => elements(0),
        Routine::Scatter { add: true } => elements(2),
        Routine::Fft { .. } => 5.0 * elements(0) * columns.log2(),
        Routine::TriangularSolve { .. } => {
            matrices * rows * rows * call.args[1].dims.last().map_or(1.0, |&it| it as f64)
        }
        Routine::Cholesky => matrices * rows.powi(3) / 3.0,
        Routine::Lu => matrices * rows.powi(3) * 2.0 / 3.0,
        // Householder's reflections, and as much again to form `q`.
        Routine::Qr { .. } => matrices * 4.0 * short * short * (long - short / 3.0),
        Routine::Eigh => matrices * 9.0 * rows.powi(3),
        Routine::Svd { .. } => matrices * short * short * (14.0 * long + 8.0 * short),
    };
    count.round() as u64
}
