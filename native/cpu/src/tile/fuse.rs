//! Replaces runs of arithmetic by loops, and says what the code of each loop is to do.
//!
//! A run is neighbours of one span and one width of lanes. Loads and other instructions that need
//! nothing of a run move ahead of it, so they do not cut it. Only the values that something outside
//! the run reads are written to memory.

use rexla_ir::Kernel;
use smallvec::SmallVec;

use super::{Instruction, Program, Request, Shape, SlotId, Span, Step, lower};
use crate::Level;
use crate::emit::{self, Body, Carry, Term};
use crate::simd::CHUNK;

/// Gives the body of each loop, by its number.
pub(super) fn fuse(program: &mut Program, level: Level) -> Vec<Body> {
    let mut readers = count_readers(program, &program.instructions);
    let mut constants = vec![None; program.slots.len()];
    for instruction in &program.instructions {
        if let Step::Const(bits) = instruction.step {
            constants[instruction.slot] = Some(bits);
        }
    }
    let (mut bodies, mut fused) = (Vec::new(), Vec::new());
    let mut terms = vec![None; program.slots.len()];
    let slots = |is_wanted: fn(&Step) -> bool| -> Vec<SlotId> {
        program.instructions.iter().filter(|it| is_wanted(&it.step)).map(|it| it.slot).collect()
    };
    let mut hints = slots(|step| matches!(step, Step::Hint { .. }));
    // Results that a loop can write straight to rows that are not whole chunks.
    let mut ragged = slots(|step| matches!(step, Step::Aim { .. }));
    let Shape { rows, columns, .. } = program.shape;
    let has_ragged_rows = rows.length > 1 && columns.length > CHUNK && columns.length % CHUNK != 0;
    ragged.retain(|&slot| has_ragged_rows && readers[slot] == 1);
    let mut exact = Vec::new();
    let runs = runs(std::mem::take(&mut program.instructions), program, level);
    // The longest loop over the whole tile has the most time to hide prefetches in.
    let over_tile =
        runs.iter().enumerate().filter(|(_, (run, lanes))| lanes.is_some() && !run[0].hoisted);
    let longest = over_tile.max_by_key(|(_, (run, _))| run.len()).map(|(at, _)| at);
    for (at, (run, lane_bytes)) in runs.into_iter().enumerate() {
        let hints = if Some(at) == longest { std::mem::take(&mut hints) } else { Vec::new() };
        let is_exact = run.iter().any(|it| ragged.contains(&it.slot));
        let is_long = match &run[..] {
            [Instruction { step: Step::Apply(operation, _), .. }] => {
                emit::is_function(*operation) || is_exact || !hints.is_empty()
            }
            run => run.len() > 1,
        };
        let Some(lane_bytes) = lane_bytes.filter(|_| is_long) else {
            fused.extend(run);
            continue;
        };
        run.iter().flat_map(Instruction::reads).for_each(|slot| readers[slot] -= 1);
        let mut body = Body { lane_bytes, ..Body::default() };
        let mut streams = Vec::new();
        let mut stream = |slot, is_written| {
            streams.push((slot, is_written));
            streams.len() - 1
        };
        terms.fill(None);
        for Instruction { step, slot, .. } in &run {
            let Step::Apply(operation, operands) = step else {
                unreachable!("a run is arithmetic")
            };
            let term = |&operand: &SlotId| {
                *terms[operand].get_or_insert_with(|| {
                    let source = program.slots[operand];
                    let term = constants[operand].map(Term::Const).unwrap_or_else(|| Term::Read {
                        stream: stream(operand, false),
                        repeats: source.repeats(),
                    });
                    body.terms.push((term, source.bytes, None));
                    body.terms.len() - 1
                })
            };
            let operands: SmallVec<_> = operands.iter().map(term).collect();
            let written = (readers[*slot] > 0).then(|| stream(*slot, true));
            terms[*slot] = Some(body.terms.len());
            body.terms.push((
                Term::Apply(*operation, operands),
                program.slots[*slot].bytes,
                written,
            ));
        }
        for slot in hints {
            body.terms.push((Term::Prefetch(stream(slot, false)), program.slots[slot].bytes, None));
        }
        exact.extend(run.iter().map(|it| it.slot).filter(|slot| ragged.contains(slot)));
        body.streams = streams.len();
        let step = Step::Loop { number: bodies.len(), streams, is_exact };
        fused.push(Instruction { step, slot: run[0].slot, hoisted: run[0].hoisted });
        bodies.push(body);
    }
    // A loop has its own copy of each constant.
    fused.retain(|it| !matches!(it.step, Step::Const(_)) || readers[it.slot] > 0);
    for Instruction { step, slot, .. } in &mut fused {
        if let Step::Aim { is_exact, .. } = step {
            *is_exact = exact.contains(slot);
        }
    }
    program.instructions = fused;
    bodies
}

/// A whole trip of a `Loop` kernel as the body of one loop, if that can hold it. Its streams are
/// those of the values that `request` is given, and its results are the next state.
pub(crate) fn recurrence(kernel: &Kernel, shape: Shape, request: &Request) -> Option<Body> {
    let (program, recurrence) = (lower::lower(kernel, shape, request), kernel.recurrence.as_ref()?);
    // Given values take the first slots, and each instruction then adds one.
    let given = (0..request.given.len()).map(|stream| Some(Term::Read { stream, repeats: false }));
    let mut widths: Vec<usize> = program.slots.iter().map(|slot| slot.bytes.max(4)).collect();
    let mut terms: Vec<Option<Term>> = given.collect();
    terms.resize(program.slots.len(), None);
    for Instruction { step, slot, .. } in &program.instructions {
        terms[*slot] = Some(match *step {
            Step::Const(bits) => Term::Const(bits),
            // Here a function gains more from staying in registers than from wider ones.
            Step::Apply(operation, ref operands) => {
                widths.push(emit::lane_bytes(Level::Avx2, operation)?);
                Term::Apply(operation, operands.clone())
            }
            _ => return None,
        });
    }
    let terms =
        terms.into_iter().zip(&program.slots).map(|(term, it)| Some((term?, it.bytes, None)));
    let carried = recurrence.carried.iter().zip(&program.results);
    let carried = carried
        .map(|([load, _], &next)| Some(Carry { stream: program.values[load.index()]?, next }));
    widths.dedup();
    Some(Body {
        lane_bytes: <[usize; 1]>::try_from(widths).ok()?[0],
        terms: terms.collect::<Option<_>>()?,
        streams: request.given.len(),
        carried: carried.collect::<Option<_>>()?,
        trips: recurrence.trips,
    })
}

/// How often each slot is read, by instructions or by the caller.
fn count_readers(program: &Program, instructions: &[Instruction]) -> Vec<usize> {
    let mut readers = vec![0; program.slots.len()];
    let read = instructions.iter().flat_map(|instruction| instruction.needs(program));
    read.chain(program.results.iter().copied()).for_each(|slot| readers[slot] += 1);
    readers
}

/// The instructions in a new order, as runs with the width of their lanes, and between them others.
fn runs(
    instructions: Vec<Instruction>,
    program: &Program,
    level: Level,
) -> Vec<(Vec<Instruction>, Option<usize>)> {
    let (mut runs, mut others, mut run) = (Vec::new(), Vec::new(), Vec::<Instruction>::new());
    let (mut open, mut is_in_run) = (None, vec![false; program.slots.len()]);
    for instruction in instructions {
        let slot = program.slots[instruction.slot];
        let key = match instruction.step {
            Step::Apply(operation, _) => emit::lane_bytes(level, operation),
            _ => None,
        };
        // What is hoisted runs again when its own axes move.
        let key =
            key.map(|bytes| (bytes, slot.span, (slot.span != Span::Full).then_some(slot.axes)));
        let ends_run = match key {
            Some(_) => key != open,
            None => {
                run.first().is_some_and(|first| first.hoisted != instruction.hoisted)
                    || instruction.needs(program).iter().any(|&slot| is_in_run[slot])
            }
        };
        if ends_run {
            run.iter().for_each(|done| is_in_run[done.slot] = false);
            runs.push((std::mem::take(&mut others), None));
            runs.push((std::mem::take(&mut run), open.map(|(bytes, ..)| bytes)));
            open = key;
        }
        if key.is_some() {
            is_in_run[instruction.slot] = true;
            run.push(instruction);
        } else {
            others.push(instruction);
        }
    }
    runs.extend([(others, None), (run, open.map(|(bytes, ..)| bytes))]);
    runs
}
