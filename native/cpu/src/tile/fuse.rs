//! Loop fusion for the JIT: replaces each run of arithmetic by one instruction, and builds the body
//! of its loop. Only the values that something outside the run reads are written to memory.

use rexla_ir::DType;

use super::runs::{self, Run};
use super::{Instruction, JitOperand, SlotId, Step, TileProgram};
use crate::Level;
use crate::emit::{Body, Statement, Term};
use crate::simd::Operation;

/// Returns the body of each loop, by its number.
pub(super) fn fuse(program: &mut TileProgram, level: Level) -> Vec<Body> {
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
        let Some(lane_bytes) = run.lane_bytes.filter(|_| run.is_worth_compiling()) else {
            fused.extend(run.instructions);
            continue;
        };
        run.instructions.iter().flat_map(Instruction::reads).for_each(|slot| readers[slot] -= 1);
        let (statements, streams) = statements(&run, program, (&constants, &widened), &readers);
        let body = Body { lane_bytes, statements, streams: streams.len() };
        let step = Step::Jit { number: bodies.len(), streams, is_exact: run.is_exact };
        fused.push(Instruction { step, ..run.instructions[0] });
        bodies.push(body);
    }
    // A loop has its own copy of each constant.
    fused.retain(|it| !matches!(it.step, Step::Const(_)) || readers[it.slot] > 0);
    program.instructions = fused;
    bodies
}

/// The statements of a run's loop, and the slot of each of its streams. `readers` leaves out the
/// reads by this run and by earlier loops.
fn statements(
    run: &Run,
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
