//! The devices and targets under test, and one checked run on any of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rexla_ir::TensorType;
use rexla_runtime::{
    Buffer, Client, Device, Error, Executable, Progress, RegionBudget, Result, Run, Target,
};

use crate::case::host_results;
use crate::evaluate::Element;
use crate::{Call, Case, Interpreter, Outcome, Tensor};

/// Budgets and thresholds that small graphs exceed, so that they take the paths of large ones.
/// Routines are expanded, as for a GPU.
const TINY: Target = Target {
    max_inputs: 4,
    max_nodes: 6,
    small_kernel: 4,
    parallel_rows: 8,
    max_serial_row: 8,
    results_in_step: 2,
    has_routines: false,
    has_attention: false,
    has_gemm_chains: false,
    min_chain_side: 2,
    two_sided_chains: None,
    max_phases: 2,
    has_narrow_phases: false,
    bundled_map: 0,
    fused_gemv_weights: None,
    has_host_scalars: true,
    select_work: 64,
    memory: 0,
    regions: None,
};

/// After this, a run is taken to be in a loop that was compiled never to end.
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Subject {
    pub name: String,
    pub client: Client,
}

type Named = (String, Arc<dyn Device>);

/// Each device that `REXLA_FUZZ_DEVICES` names, by default all there are, with its own target.
pub fn devices() -> Vec<Subject> {
    open().into_iter().map(|(name, device)| Subject { name, client: Client::new(device) }).collect()
}

/// Each of [`devices`] fused, unfused and with tiny budgets. The interpreter comes first, and also
/// runs what is compiled for a GPU. Each CPU level runs each target once, on 1 thread or on 3, and
/// in stress mode both fused and unfused.
pub fn subjects() -> Vec<Subject> {
    let mut subjects = Vec::new();
    for (name, device) in open() {
        let own = device.target();
        // Regions are suspended after nearly every iteration, and call most kernels if they can.
        let regions = own.regions.map(|budget| RegionBudget {
            inlined_work: if budget.has_calls { 32 } else { budget.inlined_work },
            fuel: 64,
            ..budget
        });
        let tiny = Target { regions, ..TINY };
        let mut targets = vec![("unfused", own.unfused()), ("fused", own), ("tiny budgets", tiny)];
        if name.starts_with("cpu") {
            targets.retain(|&(_, target)| (target == tiny) == name.ends_with("x1"));
        }
        targets.extend((name == "interpreter").then_some(("fused for a GPU", Target::GPU)));
        subjects.extend(targets.into_iter().map(|(label, target)| Subject {
            name: format!("{name}, {label}"),
            client: Client::with_target(target, device.clone()),
        }));
    }
    subjects
}

/// The GPU, if there is one, made to index in 64 bits as it does for huge tensors.
pub fn gpu_with_wide_indices() -> Option<Subject> {
    let (name, device) = gpu(true)?;
    Some(Subject { name: format!("{name}, wide indices"), client: Client::new(device) })
}

pub fn is_simulated() -> bool {
    std::env::var_os("REXLA_SIM_PROFILE").is_some()
}

fn open() -> Vec<Named> {
    let asked = std::env::var("REXLA_FUZZ_DEVICES").ok();
    let kinds = asked.as_deref().unwrap_or("interpreter,cpu,cuda").split(',');
    let of_kind = |kind: &str| {
        let found: Vec<Named> = match kind {
            "interpreter" => vec![(kind.into(), Arc::new(Interpreter::default()))],
            "cpu" => cpus(),
            "cuda" => gpu(false).into_iter().collect(),
            _ => panic!("REXLA_FUZZ_DEVICES takes interpreter, cpu and cuda, not `{kind}`"),
        };
        let simulated = kind == "cuda" && is_simulated();
        let needed = asked.is_some() || simulated;
        assert!(!found.is_empty() || !needed, "{kind} is asked for, but there is no such device");
        found
    };
    kinds.flat_map(of_kind).collect()
}

fn cpus() -> Vec<Named> {
    #[cfg(not(feature = "cpu"))]
    return Vec::new();
    #[cfg(feature = "cpu")]
    {
        use rexla_cpu::{CpuDevice, Level, Options};
        let open = |level: Level, threads| -> Named {
            let options = Options { level: Some(level), threads: Some(threads) };
            let device = CpuDevice::new(options).expect("an available level opens");
            (format!("cpu {} x{threads}", level.name()), Arc::new(device))
        };
        let stressed = |level: Level| -> Named {
            let options = Options { level: Some(level), threads: Some(3) };
            let device = CpuDevice::stressed(options).expect("an available level opens");
            (format!("cpu {} stressed", level.name()), Arc::new(device))
        };
        Level::available()
            .into_iter()
            .flat_map(|level| [stressed(level), open(level, 1), open(level, 3)])
            .collect()
    }
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn gpu(wide_indices: bool) -> Option<Named> {
    #[cfg(not(feature = "cuda"))]
    return None;
    #[cfg(feature = "cuda")]
    match rexla_cuda::Driver::load() {
        Ok(driver) => {
            let device = rexla_cuda::CudaDevice::open(&driver, 0).expect("the first GPU opens");
            let device = if wide_indices { device.with_wide_indices() } else { device };
            Some(("cuda".into(), Arc::new(device)))
        }
        Err(rexla_cuda::Unavailable::NoDriver) => None,
        Err(cause) => panic!("there is a CUDA driver, but it cannot be used: {cause}"),
    }
}

impl Subject {
    /// Fails if the case gives an error, a panic, or an outcome that `expected` does not allow.
    pub fn check(
        &self,
        case: &Case,
        expected: &Outcome<Element>,
    ) -> std::result::Result<(), String> {
        admit(expected, || self.run(case))
    }

    /// Runs the case to its end. Fails if that changes an input or leaves memory in use.
    pub fn run(&self, case: &Case) -> Result<Outcome> {
        let executable = self.client.compile(&case.module)?;
        let before = self.client.memory_statistics().in_use;
        let inputs = self.upload(&case.inputs)?;
        let outcome = self.execute(executable, inputs.clone())?;
        for (at, (buffer, input)) in inputs.into_iter().zip(&case.inputs).enumerate() {
            if buffer.to_vec()? != input.to_bytes() {
                return Err(Error::Device(format!("the run changed input {at}")));
            }
        }
        match self.client.memory_statistics().in_use {
            after if after == before => Ok(outcome),
            after => Err(Error::Device(format!("memory in use went from {before} to {after}"))),
        }
    }

    pub fn upload(&self, tensors: &[Tensor]) -> Result<Vec<Buffer>> {
        upload(&self.client, tensors)
    }

    fn execute(&self, executable: Arc<Executable>, inputs: Vec<Buffer>) -> Result<Outcome> {
        let types: Vec<_> = executable.plan().outputs.iter().map(|out| out.ty.clone()).collect();
        let mut run = Run::new(executable, inputs)?;
        let (outputs, calls) = drive(&self.client, |results, budget| {
            results.map_or(Ok(()), |results| run.answer(results))?;
            run.advance(budget)
        })?;
        Ok(Outcome { outputs: download(&types, &outputs)?, calls })
    }
}

pub(crate) fn admit(
    expected: &Outcome<Element>,
    run: impl FnOnce() -> Result<Outcome>,
) -> std::result::Result<(), String> {
    match catch_unwind(AssertUnwindSafe(run)) {
        Ok(found) => expected.admit(&found.map_err(|error| error.to_string())?),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            Err(format!("panicked: {text}"))
        }
    }
}

/// Takes a run to its end, and gives its outputs and host calls. `advance` first passes on the results
/// of the call before, which are on `client`.
pub(crate) fn drive(
    client: &Client,
    mut advance: impl FnMut(Option<Vec<Buffer>>, Duration) -> Result<Progress>,
) -> Result<(Vec<Buffer>, Vec<Call>)> {
    // Arguments are read last, so that a run which writes to one after handing it out is seen.
    let (mut calls, mut results, started) = (Vec::new(), None, Instant::now());
    let outputs = loop {
        match advance(results, TIMEOUT)? {
            Progress::Done(outputs) => break outputs,
            Progress::Call { id, args, signature } if started.elapsed() < TIMEOUT => {
                results = Some(upload(client, &host_results(calls.len(), &signature.results))?);
                calls.push((id, signature.args, args));
            }
            _ => return Err(Error::Device("the run does not end".into())),
        }
    };
    let calls =
        calls.iter().map(|(id, types, args)| Ok(Call { id: *id, args: download(types, args)? }));
    Ok((outputs, calls.collect::<Result<_>>()?))
}

fn upload(client: &Client, tensors: &[Tensor]) -> Result<Vec<Buffer>> {
    tensors.iter().map(|tensor| client.upload(&tensor.to_bytes())).collect()
}

pub(crate) fn download(types: &[TensorType], buffers: &[Buffer]) -> Result<Vec<Tensor>> {
    let read = |(ty, buffer): (&TensorType, &Buffer)| {
        let bytes = buffer.to_vec()?;
        if ty.dtype.bits() < 8 && bytes.iter().any(|byte| byte >> ty.dtype.bits() != 0) {
            return Err(Error::Device(format!("a {ty} has bits set beyond its width")));
        }
        Ok(Tensor::from_bytes(ty, &bytes))
    };
    types.iter().zip(buffers).map(read).collect()
}
