//! The first-use check: an operation's generated loop must give the interpreter's bits on a small input
//! before a kernel may use it. So an encoding that no test has run on this processor cannot give a wrong
//! result, and only costs speed.

use std::sync::LazyLock;

use parking_lot::RwLock;
use rexla_ir::{DType, Literal, Number, ReduceOp};
use rustc_hash::FxHashMap;

use super::{Body, JitCode, Statement, Stream, Term};
use crate::Level;
use crate::arena::Arena;
use crate::simd::{
    self, CACHE_LINE, CHUNK, Direction, ElementwiseArgs, Operation, ReduceArgs, View,
};

/// Enough for an unrolled step and a single one, at any width.
const LANES: usize = 5 * CHUNK;

const SAMPLES: [f64; 13] =
    [0.0, -0.0, 1.0, -1.5, 2.5, 0.3, -7.0, 31.0, 70.0, -3e9, 1e-40, f64::INFINITY, f64::NAN];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Subject {
    Operation(Operation),
    Sum(DType),
}

pub(super) fn is_proven(level: Level, operation: Operation, lane_bytes: usize) -> bool {
    verdict(level, Subject::Operation(operation), || agrees(level, [operation; 2], lane_bytes))
}

pub(super) fn is_sum_proven(level: Level, dtype: DType) -> bool {
    verdict(level, Subject::Sum(dtype), || sum_agrees(level, dtype, ReduceOp::Sum))
}

fn verdict(level: Level, subject: Subject, check: impl FnOnce() -> Option<bool>) -> bool {
    static VERDICTS: LazyLock<RwLock<FxHashMap<(Level, Subject), bool>>> =
        LazyLock::new(RwLock::default);
    if let Some(&verdict) = VERDICTS.read().get(&(level, subject)) {
        return verdict;
    }
    // Without memory for the check, there is no verdict to remember.
    let Some(verdict) = check() else { return false };
    if !verdict {
        tracing::warn!(
            "the {} code for {subject:?} failed its check, and is not used",
            level.name()
        );
    }
    VERDICTS.write().insert((level, subject), verdict);
    verdict
}

/// Whether a generated sum gives what the interpreter does for `op`, on rows of every length that
/// takes another path through its loops.
fn sum_agrees(level: Level, dtype: DType, op: ReduceOp) -> Option<bool> {
    let (bytes, longest) = (dtype.bytes(), 2 * LANES);
    let read = Term::Read { stream: 0, repeats: false, is_widened: false };
    let statements = [read, Term::Sum { terms: 0, stream: 1, dtype }].map(|term| Statement {
        term,
        bytes,
        written: None,
    });
    let code = JitCode::new(
        level,
        &[Body { lane_bytes: bytes, streams: 3, statements: statements.into() }],
    )?;
    let mut scratch = Arena::default();
    let mut row = || scratch.take(longest * bytes).ok().map(|it| View::new(it, 0, bytes));
    let (terms, partial, total) = (row()?, row()?, row()?);
    let workspace = scratch.take(code.workspace).ok()?.cast::<Stream>();
    // SAFETY: the caller has the level, each row has the lanes, and the workspace has a place for each.
    unsafe {
        for lane in 0..longest {
            let sample = Literal::new(dtype, Number::Float(1000.0 / (lane as f64 - 50.3)));
            terms.at(0, lane).copy_from(sample.to_bytes().as_ptr(), bytes);
        }
        let reduced = |view: View, lanes| {
            let (direction, out, operands) = (Direction::Across, total.start, [view; 2]);
            let args = ReduceArgs { direction, out, operands, rows: 1, lanes };
            simd::reduce_fn(level, Some(op), dtype)(&args);
            Literal::from_bytes(dtype, std::slice::from_raw_parts(out, bytes))
        };
        Some((1..=longest).all(|lanes| {
            let [from, to] = [terms, partial].map(|it| Stream { start: it.start, row_stride: 0 });
            workspace.cast::<[Stream; 3]>().write([from, to, Stream::tail_mask(lanes, bytes)]);
            code.call(0, workspace, 1, lanes.next_multiple_of(CACHE_LINE / bytes));
            reduced(partial, CACHE_LINE / bytes) == reduced(terms, lanes)
        }))
    }
}

/// Whether the generated loop of the first operation gives what the interpreter does for the second.
fn agrees(
    level: Level,
    [generated, interpreted]: [Operation; 2],
    lane_bytes: usize,
) -> Option<bool> {
    let (operands, result) = match generated {
        Operation::Unary(_, dtype) => (vec![dtype], dtype),
        Operation::Binary(_, dtype) => (vec![dtype; 2], dtype),
        Operation::Compare(_, dtype) => (vec![dtype; 2], DType::U8),
        Operation::Select(dtype) => (vec![DType::U8, dtype, dtype], dtype),
        Operation::Convert { from, to } => (vec![from], to),
    };
    let read = |(stream, dtype): (usize, &DType)| Statement {
        term: Term::Read { stream, repeats: false, is_widened: false },
        bytes: dtype.bytes(),
        written: None,
    };
    let mut statements: Vec<_> = operands.iter().enumerate().map(read).collect();
    let term = Term::Apply(generated, (0..operands.len()).collect());
    statements.push(Statement { term, bytes: result.bytes(), written: Some(operands.len()) });
    let code = JitCode::new(level, &[Body { lane_bytes, streams: statements.len(), statements }])?;

    let mut scratch = Arena::default();
    let mut row = |dtype: DType| {
        scratch.take(LANES * dtype.bytes()).ok().map(|it| View::new(it, 0, dtype.bytes()))
    };
    let inputs: Vec<View> = operands.iter().map(|&dtype| row(dtype)).collect::<Option<_>>()?;
    let (found, wanted) = (row(result)?, row(result)?);
    let workspace = scratch.take(code.workspace).ok()?.cast::<Stream>();
    // SAFETY: the caller has the level, each row has the lanes, and the workspace has a place for each.
    unsafe {
        let element = |view: View, lane| {
            std::slice::from_raw_parts_mut(view.at(0, lane), view.lane_stride as usize)
        };
        for (number, (&view, &dtype)) in inputs.iter().zip(&operands).enumerate() {
            for lane in 0..LANES {
                let sample = SAMPLES[(lane + number * (lane / SAMPLES.len())) % SAMPLES.len()];
                element(view, lane)
                    .copy_from_slice(&Literal::new(dtype, Number::Float(sample)).to_bytes());
            }
        }
        for (at, view) in inputs.iter().chain([&found]).enumerate() {
            workspace.add(at).write(Stream { start: view.start, row_stride: 0 });
        }
        code.call(0, workspace, 1, LANES);
        let operands = std::array::from_fn(|at| inputs[at.min(inputs.len() - 1)]);
        simd::elementwise_fn(level, interpreted)(&ElementwiseArgs {
            out: wanted,
            operands,
            rows: 1,
            chunks: LANES / CHUNK,
        });
        Some((0..LANES).all(|lane| {
            let both = [found, wanted].map(|view| Literal::from_bytes(result, element(view, lane)));
            both[0] == both[1]
                || both.iter().all(|it| matches!(it.number(), Number::Float(x) if x.is_nan()))
        }))
    }
}

#[cfg(test)]
mod tests {
    use rexla_ir::{BinaryOp, CompareOp, UnaryOp};

    use super::*;
    use crate::emit::{is_enabled, select};

    #[test]
    fn every_supported_operation_passes_and_another_operation_does_not() {
        for level in Level::available().into_iter().filter(|&level| is_enabled(level)) {
            let mut all = Vec::new();
            for &dtype in DType::NATIVE {
                all.push(Operation::Select(dtype));
                let is_direct = |to: DType| {
                    [dtype, to].contains(&DType::F32)
                        || !(dtype.is_narrow_float() || to.is_narrow_float())
                };
                let others =
                    DType::NATIVE.iter().copied().filter(|&to| to != dtype && is_direct(to));
                all.extend(others.map(|to| Operation::Convert { from: dtype, to }));
                if !dtype.is_narrow_float() {
                    all.extend(
                        UnaryOp::ALL
                            .iter()
                            .filter(|op| op.accepts(dtype))
                            .map(|&op| Operation::Unary(op, dtype)),
                    );
                    all.extend(
                        BinaryOp::ALL
                            .iter()
                            .filter(|op| op.accepts(dtype))
                            .map(|&op| Operation::Binary(op, dtype)),
                    );
                    let comparisons = [
                        CompareOp::Equal,
                        CompareOp::NotEqual,
                        CompareOp::Less,
                        CompareOp::LessEqual,
                    ];
                    all.extend(comparisons.map(|op| Operation::Compare(op, dtype)));
                }
            }
            for operation in all {
                let verdict =
                    select::lane_bytes(operation).and_then(|it| agrees(level, [operation; 2], it));
                assert_ne!(verdict, Some(false), "{level:?}: {operation:?}");
            }
            let pair = [BinaryOp::Min, BinaryOp::Max].map(|op| Operation::Binary(op, DType::F32));
            assert_eq!(agrees(level, pair, 4), Some(false));
            for dtype in [DType::F32, DType::F64, DType::S32, DType::U64] {
                let verdicts =
                    [ReduceOp::Sum, ReduceOp::Max].map(|op| sum_agrees(level, dtype, op));
                assert_eq!(verdicts, [Some(true), Some(false)], "{level:?}: {dtype}");
            }
        }
    }
}
