//! Checks a specialised schedule on the user's card, against the portable one.
//!
//! Both run a small ragged problem in memory that is NaN wherever there is no operand. So a read
//! outside an operand spoils a result, as does a result that is never written.

use std::time::Duration;

use rexla_ir::{Literal, Number};
use rexla_ptx::Probe;
use rexla_runtime::Result;

use super::trial::{Layout, Trial};
use crate::context::Context;
use crate::launch::Launches;

/// All bits set is a NaN in every float type.
pub(super) const POISON: u8 = 0xFF;

/// What is wrong with the specialised program, if anything is, and the time that it took.
/// `supervise` makes its launches and waits for them.
pub(super) fn run(
    context: &Context,
    probe: &Probe,
    [specialised, portable]: [&Launches; 2],
    supervise: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<Duration>,
) -> Result<(Option<String>, Duration)> {
    let layout = Layout::new(&probe.kernel, &[specialised, portable]);
    let before = operands(probe, &layout);
    let trial = Trial::new(context, &layout)?;
    trial.fill(&before)?;
    trial.launch(portable, 1)?;
    let wanted = trial.contents()?;
    trial.fill(&before)?;
    let time = supervise(&|| trial.launch(specialised, 1))?;
    Ok((compare(probe, &layout, &before, &wanted, &trial.contents()?), time))
}

/// The memory before a run: the same numbers in `-1..1` every time, with poison around them.
fn operands(probe: &Probe, layout: &Layout) -> Vec<u8> {
    let (mut memory, mut rng) = (vec![POISON; layout.bytes], fastrand::Rng::with_seed(1));
    let buffers = probe.kernel.buffers.iter().zip(&layout.buffers);
    for (buffer, place) in buffers.filter(|(buffer, _)| !buffer.written) {
        for element in memory[place.clone()].chunks_mut(buffer.dtype.bytes()) {
            let number = Number::Float(rng.f64() * 2.0 - 1.0);
            element.copy_from_slice(&Literal::new(buffer.dtype, number).to_bytes());
        }
    }
    memory
}

fn compare(
    probe: &Probe,
    layout: &Layout,
    before: &[u8],
    wanted: &[u8],
    found: &[u8],
) -> Option<String> {
    let mut unchanged = 0;
    for (at, place) in layout.buffers.iter().enumerate() {
        let buffer = probe.kernel.buffers.get(at);
        if buffer.is_some_and(|buffer| !buffer.written) {
            continue;
        }
        if before[unchanged..place.start] != found[unchanged..place.start] {
            break;
        }
        unchanged = place.end;
        let numbers = |memory: &[u8]| {
            let elements = memory[place.clone()].as_chunks().0.iter();
            elements.map(|&bytes| f64::from(f32::from_le_bytes(bytes))).collect::<Vec<_>>()
        };
        let pairs = numbers(wanted).into_iter().zip(numbers(found)).filter(|_| buffer.is_some());
        let agrees = |(wanted, found): (f64, f64)| (wanted - found).abs() <= probe.tolerance;
        if let Some((at, (wanted, found))) = pairs.enumerate().find(|&(_, pair)| !agrees(pair)) {
            return Some(format!("result {at} of a test problem is {found}, not {wanted}"));
        }
    }
    (before[unchanged..] != found[unchanged..]).then(|| "it writes outside its results".into())
}
