//! Loop fusion for the JIT: replaces each run of arithmetic by one instruction, and builds the body
//! of its loop. Only the values that something outside the run reads are written to memory.

use rexla_ir::DType;

use super::runs::{self, Run};
use super::{Instruction, JitOperand, RowEnd, Slot, SlotId, Span, Step, TileProgram};
use crate::Level;
use crate::emit::{self, Body, Statement, Term};
use crate::simd::{CHUNK, Operation};

/// A shorter row of terms that are stored anyway is faster to add up from there. Measured on Zen 5.
const MIN_STORED_SUM_LANES: usize = 16 * CHUNK;

/// Returns the body of each loop, by its number. `sums` is [`super::Request::sums`].
pub(super) fn fuse(program: &mut TileProgram, level: Level, sums: &[(usize, DType)]) -> Vec<Body> {
    let mut readers = count_readers(program);
    let mut constants = vec![None; program.slots.len()];
    let mut widened = vec![false; program.slots.len()];
    for &Instruction { ref step, slot, .. } in &program.instructions {
        match *step {
            Step::Const(bits) => constants[slot] = Some(bits),
            Step::Apply(Operation::Convert { from: DType::BF16, .. }, _) => widened[slot] = true,
            Step::Broadcast(source) => widened[slot] = widened[source],
            _ => {}
        }
    }
    let mut runs = runs::find(std::mem::take(&mut program.instructions), program, level);
    runs::place_prefetches(&mut runs);
    runs::mark_exact(&mut runs, program.shape, &readers);
    let (mut bodies, mut fused) = (Vec::new(), Vec::new());
    for run in runs {
        let sums = take_sums(&run, program, level, sums);
        let is_compiled = run.is_worth_compiling() || !sums.is_empty();
        let Some(lane_bytes) = run.lane_bytes.filter(|_| is_compiled) else {
            fused.extend(run.instructions);
            continue;
        };
        run.instructions.iter().flat_map(Instruction::reads).for_each(|slot| readers[slot] -= 1);
        sums.iter().for_each(|sum| readers[sum.terms] -= 1);
        let (statements, streams) =
            statements(&run, &sums, program, (&constants, &widened), &readers);
        let body =
            Body { lane_bytes, statements, streams: streams.len() + usize::from(!sums.is_empty()) };
        let row_end = match run.is_exact {
            true => RowEnd::Exact,
            false if sums.is_empty() => RowEnd::Padded,
            false => RowEnd::Masked(lane_bytes),
        };
        let step = Step::Jit { number: bodies.len(), streams, row_end };
        fused.push(Instruction { step, ..run.instructions[0] });
        bodies.push(body);
    }
    // A loop has its own copy of each constant.
    fused.retain(|it| !matches!(it.step, Step::Const(_)) || readers[it.slot] > 0);
    program.instructions = fused;
    bodies
}

/// A result whose rows a loop adds up.
struct Sum {
    terms: SlotId,
    /// What the caller reads in its place.
    partial: SlotId,
    dtype: DType,
}

/// Gives a run as many as it can hold of the wanted sums whose terms it computes.
fn take_sums(
    run: &Run,
    program: &mut TileProgram,
    level: Level,
    wanted: &[(usize, DType)],
) -> Vec<Sum> {
    let mut sums = Vec::new();
    if run.is_exact || program.shape.dense || program.shape.columns.length <= CHUNK {
        return sums;
    }
    for &(result, dtype) in wanted {
        let (terms, partial) = (program.results[result], program.slots.len());
        let is_own = run.instructions.iter().any(|it| it.slot == terms && !it.hoisted);
        let is_stored = program.results.iter().filter(|&&it| it == terms).count() > 1;
        let pays = !is_stored || program.shape.columns.length >= MIN_STORED_SUM_LANES;
        if is_own
            && pays
            && run.lane_bytes == Some(dtype.bytes())
            && sums.len() < emit::max_sums(level, dtype)
        {
            program.slots.push(Slot { span: Span::PartialSums, ..program.slots[terms] });
            program.results[result] = partial;
            sums.push(Sum { terms, partial, dtype });
        }
    }
    sums
}

/// The statements of a run's loop, and the slot of each of its streams. `readers` leaves out the
/// reads by this run and by earlier loops.
fn statements(
    run: &Run,
    sums: &[Sum],
    program: &TileProgram,
    (constants, widened): (&[Option<u64>], &[bool]),
    readers: &[usize],
) -> (Vec<Statement>, Vec<JitOperand>) {
    let (mut statements, mut streams) = (Vec::new(), Vec::new());
    let mut stream = |slot, is_written| {
        streams.push(JitOperand { slot, is_written });
        streams.len() - 1
    };
    let mut push = |slot: SlotId, term, written| {
        statements.push(Statement { term, bytes: program.slots[slot].bytes, written });
        statements.len() - 1
    };
    let mut defined = vec![None; program.slots.len()];
    for &Instruction { ref step, slot, .. } in &run.instructions {
        let Step::Apply(operation, operands) = step else { unreachable!("a run is arithmetic") };
        let define = |&operand: &SlotId| {
            *defined[operand].get_or_insert_with(|| {
                let repeats = program.slots[operand].repeats();
                let read = || Term::Read {
                    stream: stream(operand, false),
                    repeats,
                    is_widened: widened[operand],
                };
                push(operand, constants[operand].map_or_else(read, Term::Const), None)
            })
        };
        let term = Term::Apply(*operation, operands.iter().map(define).collect());
        defined[slot] = Some(push(slot, term, (readers[slot] > 0).then(|| stream(slot, true))));
    }
    for &Sum { terms, partial, dtype } in sums {
        let terms = defined[terms].expect("the run computes the terms");
        push(partial, Term::Sum { terms, stream: stream(partial, true), dtype }, None);
    }
    for &slot in &run.prefetches {
        push(slot, Term::Prefetch(stream(slot, false)), None);
    }
    (statements, streams)
}

/// How often each slot is read, by instructions or by the caller.
fn count_readers(program: &TileProgram) -> Vec<usize> {
    let mut readers = vec![0; program.slots.len()];
    let read = program.instructions.iter().flat_map(|instruction| instruction.needs(program));
    read.chain(program.results.iter().copied()).for_each(|slot| readers[slot] += 1);
    readers
}
