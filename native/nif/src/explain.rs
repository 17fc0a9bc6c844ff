//! What a program would compile to: its kernels, its steps and its PTX. Nothing is loaded on a device.

use rexla_ir::formula::Register;
use rexla_ir::plan::{CompiledLoop, FusedKernel, OpaqueCall, Slot, Step, Tensor};
use rexla_ir::{Plan, Routine, TensorType};
use rexla_ptx::{Gpu, Options, emit, emit_region, emit_routine};
use rexla_runtime::{Target, routine_text};
use rustler::{Encoder, Env, NifMap, Term};

use crate::client::client;
use crate::compile::ExecutableResource;
use crate::failure::{invalid, on_large_stack};
use crate::reply::reply;
use crate::{atoms, flops, terms};

#[derive(NifMap)]
struct KernelSummary {
    skeleton: String,
    ops: Vec<String>,
    launches: usize,
    launches_in_loops: usize,
    bytes_read: u64,
    bytes_written: u64,
    flops: u64,
    text: String,
}

impl KernelSummary {
    fn of_kernel(fused: &FusedKernel) -> Self {
        Self {
            skeleton: fused.kernel.skeleton.to_string(),
            ops: fused.ops.iter().map(|op| op.to_string()).collect(),
            launches: 0,
            launches_in_loops: 0,
            bytes_read: fused.kernel.bytes_read(),
            bytes_written: fused.kernel.bytes_written(),
            flops: fused.kernel.flops(),
            text: fused.kernel.to_string(),
        }
    }

    fn of_routine(call: &OpaqueCall) -> Self {
        let (skeleton, written) = match call {
            // A scatter changes its table in place, and only where its updates go.
            OpaqueCall::Routine(call) if matches!(call.routine, Routine::Scatter { .. }) => {
                ("routine", &call.args[2..])
            }
            OpaqueCall::Routine(call) => ("routine", &call.results[..]),
            OpaqueCall::Custom(custom) => ("custom", &custom.results[..]),
        };
        Self {
            skeleton: skeleton.into(),
            ops: vec![call.name().into()],
            launches: 0,
            launches_in_loops: 0,
            bytes_read: call.inputs().iter().map(TensorType::bytes).sum(),
            bytes_written: written.iter().map(TensorType::bytes).sum(),
            flops: call.as_routine().map_or(0, flops::of_routine),
            text: routine_text(call),
        }
    }

    /// How much it moves and computes depends on its iterations.
    fn of_region(compiled: &CompiledLoop) -> Self {
        Self {
            skeleton: "region".into(),
            ops: compiled.ops.iter().map(|op| op.to_string()).collect(),
            launches: 1,
            launches_in_loops: 0,
            bytes_read: 0,
            bytes_written: 0,
            flops: 0,
            text: compiled.region.to_string(),
        }
    }

    /// The kernels, then the routines, and then the regions.
    fn all(plan: &Plan) -> Vec<Self> {
        let kernels = plan.kernels.iter().map(Self::of_kernel);
        let all = kernels.chain(plan.routines.iter().map(Self::of_routine));
        let counted = |(summary, (launches, launches_in_loops))| Self {
            launches,
            launches_in_loops,
            ..summary
        };
        all.zip(plan.launches().into_iter().zip(plan.launches_in_loops()))
            .map(counted)
            .chain(plan.loops.iter().map(Self::of_region))
            .collect()
    }
}

/// How values flow through a plan. The entry is the last block.
#[derive(NifMap)]
struct Flow<'a> {
    blocks: Vec<Vec<Term<'a>>>,
    inputs: Term<'a>,
    outputs: Term<'a>,
    /// The slots that kernels and routines write.
    results: Term<'a>,
    /// `{slot, origin}`, for the last slot that a launch writes.
    origins: Vec<(u32, u32)>,
}

impl<'a> Flow<'a> {
    fn new(env: Env<'a>, plan: &Plan) -> Self {
        let block = |steps: &Vec<Step>| steps.iter().filter_map(|it| step(env, plan, it)).collect();
        Self {
            blocks: plan.blocks.iter().map(block).collect(),
            inputs: tensors(env, &plan.inputs),
            outputs: tensors(env, &plan.outputs),
            results: tensors(env, &plan.results),
            origins: plan.origins.iter().map(|(slot, origin)| (slot.0, origin.0)).collect(),
        }
    }
}

/// `None` for a step that moves no value. Registers are numbered after the slots.
fn step<'a>(env: Env<'a>, plan: &Plan, step: &Step) -> Option<Term<'a>> {
    let launch = |position: usize, slots: &[Slot], is_written: &dyn Fn(usize) -> bool| {
        let those = |written: bool| -> Vec<u32> {
            (0..slots.len()).filter(|&at| is_written(at) == written).map(|at| slots[at].0).collect()
        };
        (atoms::launch(), position, those(false), those(true)).encode(env)
    };
    let register = |register: &Register| plan.slots + register.index();
    Some(match *step {
        Step::Launch { kernel, ref slots } => {
            launch(kernel, slots, &|at| plan.kernels[kernel].kernel.buffers[at].written)
        }
        Step::Routine { routine, ref slots } => {
            let inputs = plan.routines[routine].inputs().len();
            launch(plan.kernels.len() + routine, slots, &|at| at >= inputs)
        }
        Step::Allocate { slot, .. } => (atoms::allocate(), slot.0).encode(env),
        Step::Constant { slot, constant } => {
            (atoms::constant(), slot.0, plan.constants[constant].len()).encode(env)
        }
        Step::Share { from, to } => (atoms::share(), from.0, to.0).encode(env),
        Step::Read { slot, to, .. } => (atoms::share(), slot.0, register(&to)).encode(env),
        Step::Compute { to, formula } => {
            let operands: Vec<usize> = formula.operands().iter().map(register).collect();
            (atoms::compute(), operands, register(&to)).encode(env)
        }
        Step::While { test, flag, body } => {
            (atoms::while_(), test, register(&flag), body).encode(env)
        }
        Step::Repeat { iterations, body } => (atoms::repeat(), iterations, body).encode(env),
        Step::Cond { flag, then, otherwise } => {
            (atoms::cond(), register(&flag), then, otherwise).encode(env)
        }
        Step::HostCall { id, ref args, ref results } => {
            (atoms::host_call(), id, tensors(env, args), tensors(env, results)).encode(env)
        }
        Step::Release(_) | Step::Unshare { .. } => return None,
    })
}

/// A list of `{slot, {type, shape}}`.
fn tensors<'a>(env: Env<'a>, list: &[Tensor]) -> Term<'a> {
    let pair = |Tensor { slot, ty }: &Tensor| (slot.0, terms::encode_type(env, ty));
    list.iter().map(pair).collect::<Vec<_>>().encode(env)
}

/// Gives the kernels, routines among them, the plan's peak bytes, the bytes that its loops copy, and
/// its [`Flow`].
fn describe<'a>(env: Env<'a>, plan: &Plan) -> crate::failure::Result<Term<'a>> {
    let (kernels, peak, copied) = on_large_stack(|| {
        let (peak, copied) =
            (rexla_compile::peak_bytes(plan), rexla_compile::bytes_copied_in_loops(plan));
        Ok((KernelSummary::all(plan), peak, copied))
    })?;
    Ok((kernels, peak, copied, plan.recomputed, Flow::new(env, plan)).encode(env))
}

#[rustler::nif(schedule = "DirtyIo")]
fn explain<'a>(env: Env<'a>, owner: Term<'a>, program: Term<'a>) -> Term<'a> {
    reply(env, || {
        let (client, module) = (client(owner)?, terms::module(program)?);
        describe(env, &on_large_stack(|| Ok(client.0.plan(&module)?))?)
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn explain_compiled<'a>(env: Env<'a>, executable: Term<'a>) -> Term<'a> {
    reply(env, || {
        let code: &ExecutableResource = terms::borrowed(executable, "an executable")?;
        describe(env, code.executable().plan())
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn to_ptx<'a>(env: Env<'a>, program: Term<'a>, capability: Term<'a>, cuda: Term<'a>) -> Term<'a> {
    reply(env, || {
        let version = |term| terms::decode(term, "a version such as {8, 0}");
        let gpu = Gpu::typical(version(capability)?, version(cuda)?);
        let module = terms::module(program)?;
        on_large_stack(|| {
            let plan = rexla_compile::compile(&module, &Target::GPU)?;
            let kernels = plan.kernels.iter().map(|fused| emit(&fused.kernel, &gpu).map(Some));
            let routines =
                plan.own_routines().map(|call| emit_routine(call, &gpu, Options::default()));
            let regions = plan
                .loops
                .iter()
                .map(|it| emit_region(&it.region, &gpu, Options::default()).map(Some));
            let emitted =
                kernels.chain(routines).chain(regions).collect::<std::result::Result<Vec<_>, _>>();
            let emitted = emitted.map_err(|error| invalid(error.to_string()))?;
            let launches = emitted.into_iter().flatten().flat_map(|one| one.launches);
            Ok(launches.map(|launch| launch.text.to_string()).collect::<Vec<_>>())
        })
    })
}
