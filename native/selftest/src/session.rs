//! Runs one family's cases on a card and on the CPU.
//!
//! Each family gets a device of its own, so that what one had to fall back from is not hidden from
//! the next, and so that the user's clients keep their memory and caches as they were.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use rexla_cpu::CpuDevice;
use rexla_cuda::{CudaDevice, Driver};
use rexla_ir::{Module, Plan};
use rexla_ptx::Options;
use rexla_runtime::{Client, CodeCache, Device, Error, Executable, Result, on_large_stacks};

use crate::case::{Case, Size};
use crate::compare::difference;
use crate::data;
use crate::execute::{download, enqueue, run, upload};
use crate::families::Family;
use crate::guarded::Guarded;

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// A result differs from the CPU's, or a kernel wrote where it must not.
    Wrong(String),
    Failed(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Session {
    /// Empty if the card does not have the family.
    pub cases: Vec<Case>,
    device: Arc<CudaDevice>,
    options: Options,
    earlier_graph_refusals: u64,
    guards: Arc<Guarded>,
    guarded: Client,
    pooled: Client,
    cpu: Client,
}

/// Inputs, and the CPU's results for them.
struct Sample {
    inputs: Vec<Vec<u8>>,
    expected: Vec<Vec<u8>>,
}

impl Session {
    pub fn open(driver: &Arc<Driver>, ordinal: usize, family: &Family, size: Size) -> Result<Self> {
        let device = CudaDevice::open(driver, ordinal)?.with_family_cap(family.cap());
        let mut cases = family.cases_for(&device.gpu());
        cases.retain(|case| size == Size::Full || !case.is_large);
        let device = if family.wide_indices { device.with_wide_indices() } else { device };
        let options = Options { wide_indices: family.wide_indices, ..Options::default() };
        let device = Arc::new(device);
        let guards = Arc::new(Guarded::new(device.clone()));
        let cpu = Client::new(Arc::new(CpuDevice::new(rexla_cpu::Options::default())?));
        let (guarded, pooled) = (Client::new(guards.clone()), Client::new(device.clone()));
        let (earlier_graph_refusals, _) = device.graph_refusals();
        Ok(Self { cases, device, options, earlier_graph_refusals, guards, guarded, pooled, cpu })
    }

    /// Has the driver compile all cases in parallel, which takes most of the time on a card. Gives the
    /// entry points of their kernels. A case that fails here fails again in [`Session::check`].
    pub fn compile(&self) -> Result<BTreeSet<String>> {
        let (next, entries) = (AtomicUsize::new(0), parking_lot::Mutex::new(BTreeSet::new()));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        on_large_stacks(cores.min(self.cases.len()), || {
            while let Some(case) = self.cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                if let Ok(code) = case.module().and_then(|it| compile(&self.pooled, &it)) {
                    let own = self.entries(code.plan());
                    entries.lock().extend(own);
                }
            }
            Ok(())
        })?;
        Ok(entries.into_inner())
    }

    pub fn check(&self, case: &Case) -> std::result::Result<(), Fault> {
        let (module, with_ballast) = (case.module()?, case.module_with_ballast()?);
        let reference = compile(&self.cpu, &with_ballast)?;
        let samples = [self.sample(case, &reference, 1)?, self.sample(case, &reference, 2)?];
        self.check_guarded(case, &module, &samples[0])?;
        self.check_replayed(case, &with_ballast, &samples)
    }

    /// Why the card has run any kernel in another form than the one that was meant for it.
    pub fn fallbacks(&self) -> Vec<String> {
        let (count, why) = self.device.graph_refusals();
        let graphs =
            (count > self.earlier_graph_refusals).then(|| format!("a graph failed: {why}"));
        self.device.fallbacks().into_iter().chain(graphs).collect()
    }

    /// Whether a fault has made the card unusable for this process.
    pub fn is_lost(&self) -> bool {
        self.device.synchronize().is_err()
    }

    fn sample(&self, case: &Case, reference: &Arc<Executable>, seed: u64) -> Result<Sample> {
        let (mut rng, types) = (Rng::with_seed(seed), reference.plan().inputs.iter().enumerate());
        let inputs: Vec<_> =
            types.map(|(at, input)| data::tensor(&mut rng, &input.ty, case.fill(at))).collect();
        let expected = download(&run(reference, &upload(&self.cpu, &inputs)?)?)?;
        Ok(Sample { inputs, expected })
    }

    /// Kernel by kernel, with each buffer between guards.
    fn check_guarded(
        &self,
        case: &Case,
        module: &Arc<Module>,
        sample: &Sample,
    ) -> std::result::Result<(), Fault> {
        let code = compile(&self.guarded, module)?;
        let given = &sample.inputs[..code.plan().inputs.len()];
        let inputs = upload(&self.guarded, given)?;
        let found = download(&run(&code, &inputs)?)?;
        if let Some(overrun) = self.guards.take_overrun()? {
            return Err(Fault::Wrong(overrun));
        }
        if download(&inputs)? != given {
            return Err(Fault::Wrong("an input was overwritten".into()));
        }
        compare(case, code.plan(), &found, sample, "")
    }

    /// As a user's calls run. The second call builds a graph, and the third updates it: its buffers
    /// are elsewhere, since all earlier ones are still held.
    fn check_replayed(
        &self,
        case: &Case,
        module: &Arc<Module>,
        [first, second]: &[Sample; 2],
    ) -> std::result::Result<(), Fault> {
        let (code, mut held) = (compile(&self.pooled, module)?, Vec::new());
        for (call, sample) in [(1, first), (2, first), (3, second)] {
            let inputs = upload(&self.pooled, &sample.inputs)?;
            let outputs = enqueue(&code, &inputs)?;
            let when = format!("in call {call} with graphs, ");
            compare(case, code.plan(), &download(&outputs)?, sample, &when)?;
            held.push((inputs, outputs));
        }
        Ok(())
    }

    fn entries(&self, plan: &Plan) -> Vec<String> {
        let (gpu, options) = (&self.device.gpu(), self.options);
        let kernels = plan.kernels.iter().map(|it| rexla_ptx::emit_with(&it.kernel, gpu, options));
        let routines = plan.own_routines().map(|it| rexla_ptx::emit_routine(it, gpu, options));
        let emitted = kernels.flatten().chain(routines.flatten().flatten());
        emitted.flat_map(|it| it.launches).map(|launch| launch.entry).collect()
    }
}

fn compile(client: &Client, module: &Arc<Module>) -> Result<Arc<Executable>> {
    client.compile_with(module, &CodeCache::Off)
}

fn compare(
    case: &Case,
    plan: &Plan,
    found: &[Vec<u8>],
    sample: &Sample,
    when: &str,
) -> std::result::Result<(), Fault> {
    let statements = case.results().chain(["the last kernel"]);
    for (at, (output, statement)) in plan.outputs.iter().zip(statements).enumerate() {
        let (dtype, expected) = (output.ty.dtype, &sample.expected[at]);
        if let Some(difference) = difference(dtype, case.tolerance, &found[at], expected) {
            return Err(Fault::Wrong(format!("{when}`{statement}`: {difference}")));
        }
    }
    Ok(())
}
