//! Checks the kernels of an FFT or of linear algebra on the user's card, against the host's routine.
//!
//! As in `check`, the memory is NaN wherever there is no operand. The matrices are well conditioned,
//! so that two right algorithms agree to a few roundings and choose the same pivots.

use std::collections::BTreeSet;

use bytemuck::cast_slice_mut;
use fastrand::Rng;
use rexla_ir::routine::Call;
use rexla_ir::{DType, Literal, Number, Routine, TensorType};
use rexla_ptx::RoutineProbe;
use rexla_runtime::{Error, Result, Watch};

use super::check::POISON;
use super::choice::verdict;
use super::trial::{Layout, Trial};
use super::{Job, Loader, Order, Rung, Source};
use crate::cause::Cause;
use crate::context::Context;
use crate::launch::Launches;
use crate::store::Session;

/// The most that a result may differ from the host's, in epsilons of its tensor's largest element.
/// Guessed: far over the rounding errors of a probe, and under a typical term of its sums.
const TOLERANCE: f64 = 64.0;

impl Loader {
    /// The problem that checks `source`, if it is a routine that has one.
    pub(super) fn routine_probe(&self, source: &Source) -> Option<RoutineProbe> {
        let Source::Routine(call) = source else { return None };
        rexla_ptx::routine_probe(call, self.options)
    }

    /// Refuses the probe's kernels on `rung` unless they pass their check, now or on record.
    pub(super) fn check_routine(
        &self,
        RoutineProbe { call, options }: &RoutineProbe,
        rung: Rung,
        session: &Session,
    ) -> Result<()> {
        let sources = [Source::Routine(call.clone())];
        let job = Job { source: &sources[0], ceiling: rung, options: *options };
        let emitted = self.emit(job)?.expect("a probe has kernels");
        // Paths that share their modules, as the two triangles do, differ in the call.
        let texts: BTreeSet<&str> = emitted.launches.iter().map(|it| &it.text[..]).collect();
        let content = format!("{}\n{call:?}\n{}", self.context.card.name, String::from_iter(texts));
        let [key, ban_key] =
            ["routine verdict", "routine ban"].map(|kind| self.store.key(kind, content.as_bytes()));
        let ban = || self.recall(ban_key, &session.folder_only());
        if let Some(fault) = self.recall(key, session).or_else(ban) {
            return verdict(fault);
        }

        let order = Order { sources: &sources, watch: &Watch::default() };
        let launches = self.attempt(&[job], order, session)?.remove(0)?;
        let name = format!("{} of {}", call.routine.name(), call.args[0].dtype);
        // After this wait, a fault is most likely the check's.
        self.context.synchronize()?;
        let outcome = run(&self.context, call, &launches.expect("a probe has kernels"));
        if let Err(lost) = self.context.usable()
            && lost.cause == Cause::ContextLost
        {
            let reason =
                format!("the check of {name} lost an earlier VM its GPU ({})", lost.detail);
            self.remember(ban_key, &reason, &session.folder_only());
            return Err(Error::Device(format!(
                "{lost}. This happened in the check of {name}. The next VM avoids those kernels if \
                 it has the same disk cache"
            )));
        }
        // A refusal by the driver may pass, so it is not remembered.
        let blame = |fault| format!("{name} failed its check: {fault}");
        let fault = outcome?.map(blame).unwrap_or_default();
        self.remember(key, &fault, session);
        verdict(fault)
    }
}

/// What is wrong with `launches`, which run `call`, if anything is.
fn run(context: &Context, call: &Call, launches: &Launches) -> Result<Option<String>> {
    let sizes = call.args.iter().chain(&call.results).map(|ty| ty.bytes() as usize);
    let layout = Layout::of_sizes(sizes, &[launches]);
    let (inputs, written) = layout.buffers.split_at(call.args.len());
    // In words, so that the host's routine finds its operands aligned.
    let mut words = vec![u64::from_ne_bytes([POISON; 8]); layout.bytes / size_of::<u64>()];
    let memory: &mut [u8] = cast_slice_mut(&mut words);
    for ((numbers, ty), place) in operands(call).into_iter().zip(&call.args).zip(inputs) {
        let part = ty.dtype.real();
        for (bytes, number) in memory[place.clone()].chunks_mut(part.bytes()).zip(numbers) {
            bytes.copy_from_slice(&Literal::new(part, Number::Float(number)).to_bytes());
        }
    }
    let trial = Trial::new(context, &layout)?;
    trial.fill(memory)?;
    trial.launch(launches, 1)?;
    let found = trial.contents()?;

    let operands: Vec<&[u8]> = inputs.iter().map(|place| &memory[place.clone()]).collect();
    let wanted = crate::routine::evaluate(call, &operands)?;
    for ((ty, wanted), place) in call.results.iter().zip(&wanted).zip(written) {
        if let Some(fault) = compare(ty, wanted, &found[place.clone()]) {
            return Ok(Some(fault));
        }
    }
    for place in written {
        memory[place.clone()].copy_from_slice(&found[place.clone()]);
    }
    Ok((*memory != found).then(|| "it writes outside its results".into()))
}

/// The real numbers of each operand, which are the same every time.
fn operands(call: &Call) -> Vec<Vec<f64>> {
    let mut rng = Rng::with_seed(1);
    let mut random = |ty: &TensorType| -> Vec<f64> {
        let parts = ty.bytes() as usize / ty.dtype.real().bytes();
        (0..parts).map(|_| rng.f64() * 2.0 - 1.0).collect()
    };
    let mut operands: Vec<_> = call.args.iter().map(&mut random).collect();
    if matches!(call.routine, Routine::Fft { .. }) {
        return operands;
    }
    let [m, n] = call.args[0].dims.last_chunk().expect("a matrix").map(|extent| extent as usize);
    let spread = 0.5 / (m.max(n) as f64).sqrt();
    for matrix in operands[0].chunks_mut(m * n) {
        // The diagonal's magnitudes are in 1..2, and the rest has a spectral norm of about 0.6. The two
        // triangles differ, so reading the wrong one shows.
        for (at, x) in matrix.iter_mut().enumerate() {
            *x = match at / n == at % n {
                true if call.routine == Routine::Cholesky => 1.0 + x.abs(),
                true => x.signum() + *x,
                false => *x * spread,
            };
        }
        if call.routine == Routine::Lu {
            let mut rows: Vec<Vec<f64>> = matrix.chunks(n).map(<[f64]>::to_vec).collect();
            rng.shuffle(&mut rows);
            matrix.copy_from_slice(&rows.concat());
        }
    }
    operands
}

fn compare(ty: &TensorType, wanted: &[u8], found: &[u8]) -> Option<String> {
    let part = ty.dtype.real();
    let number = |bytes: &[u8]| match Literal::from_bytes(part, bytes).number() {
        Number::Float(x) => x,
        Number::Int(x) => x as f64,
    };
    let [wanted, found] = [wanted, found].map(|bytes| bytes.chunks(part.bytes()).map(number));
    let epsilon = match part {
        DType::F32 => f32::EPSILON.into(),
        DType::F64 => f64::EPSILON,
        _ => 0.0,
    };
    let bound = TOLERANCE * epsilon * wanted.clone().map(f64::abs).fold(0.0, f64::max);
    let agrees = |(wanted, found): (f64, f64)| (wanted - found).abs() <= bound;
    let (at, (wanted, found)) = wanted.zip(found).enumerate().find(|&(_, pair)| !agrees(pair))?;
    Some(format!("number {at} of a test problem's {ty} is {found}, not {wanted}"))
}
