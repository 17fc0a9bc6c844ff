//! The user's own kernels. Each is checked against the card and its own signature as it loads.
//!
//! Rexla has no other form of such a kernel, so it stays off the ladder of fallbacks: it is not timed,
//! replaced or banned, and what the driver refuses is the caller's error.

mod signature;

use std::ffi::c_int;
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
};
use rexla_ir::custom::{Custom, LaunchShape, Parameter};
use rexla_ptx::Argument;
use rexla_runtime::{Address, CodeCache, Error, Program, Result, on_large_stack};

use self::signature::{Signature, signatures};
use crate::cause::{Cause, Problem};
use crate::launch::Launch;
use crate::loader::Loader;
use crate::module::Module;

/// The same on every card since compute capability 3.0.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];

/// A kernel must opt in to more shared memory than this.
const DEFAULT_SHARED_BYTES: u64 = 48 << 10;

#[derive(Clone)]
pub(crate) struct CustomKernel {
    custom: Arc<Custom>,
    pub launch: Arc<Launch>,
}

impl CustomKernel {
    pub fn load(loader: &Loader, custom: &Arc<Custom>, cache: &CodeCache) -> Result<Self> {
        let Some(shape) = custom.format.shape() else {
            return Err(refusal(custom, "is in a library, and a GPU needs PTX or a cubin"));
        };
        let known = custom.ptx().map(signatures).unwrap_or_default();
        let module = on_large_stack(|| loader.custom_module(custom, cache))?
            .map_err(|problem| explain(problem, custom, &known))?;
        let signature = known.iter().find(|signature| signature.name == custom.entry);
        check_parameters(custom, signature, &module)?;
        check_shape(custom, shape, signature, &module)?;
        grant_shared_memory(custom, shape, &module)?;
        module.context.reserve_local_memory(&module)?;
        let argument = |parameter: &Parameter| match *parameter {
            Parameter::Buffer(at) => Argument::Within(at, custom.offset(at)),
            Parameter::Value(ref bytes) => Argument::Bytes(bytes.clone()),
        };
        let launch = Launch::new(module, shape, custom.parameters.iter().map(argument).collect());
        Ok(Self { custom: custom.clone(), launch: Arc::new(launch) })
    }
}

impl Program for CustomKernel {
    fn is_queued(&self) -> bool {
        true
    }

    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        // SAFETY: the caller vouches for the buffers, and the user for what the kernel does with them.
        unsafe { self.launch.enqueue(buffers) }.map_err(|error| match error {
            Error::Device(why) => Error::Device(format!(
                "the custom call {} was not launched: {why}",
                self.custom.entry
            )),
            other => other,
        })
    }
}

fn refusal(custom: &Custom, why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the custom call {} {why}", custom.entry))
}

/// Puts a failure to load in the user's terms, unless the machine is at fault.
fn explain(problem: Problem, custom: &Custom, known: &[Signature]) -> Error {
    let format = custom.format.name();
    match problem.cause {
        Cause::Unexplained if problem.detail.contains("CUDA_ERROR_NOT_FOUND") => {
            let names: Vec<_> = known.iter().map(|signature| signature.name).collect();
            let hint = match names.is_empty() {
                true => "In C++ it needs extern \"C\"".into(),
                false => format!("There are: {}", names.join(", ")),
            };
            refusal(custom, format!("is not an entry point of its {format}. {hint}"))
        }
        Cause::CodeRefused | Cause::Unexplained => {
            refusal(custom, format!("has {format} that the driver refuses: {}", problem.detail))
        }
        _ => problem.into(),
    }
}

/// The driver would read as many parameters as the kernel has, and as many bytes of each.
fn check_parameters(custom: &Custom, signature: Option<&Signature>, module: &Module) -> Result<()> {
    let declared = signature.map(|it| it.sizes.clone()).filter(|sizes| !sizes.is_empty());
    let wanted = declared.unwrap_or_else(|| module.parameter_sizes());
    let size = |parameter: &Parameter| match parameter {
        Parameter::Buffer(_) => size_of::<Address>(),
        Parameter::Value(bytes) => bytes.len(),
    };
    let given: Vec<usize> = custom.parameters.iter().map(size).collect();
    if wanted.is_empty() || wanted == given {
        return Ok(());
    }
    let (takes, gets) = (wanted.len(), given.len());
    let why =
        format!("takes {takes} parameters of {wanted:?} bytes, and is given {gets} of {given:?}");
    Err(refusal(custom, why))
}

fn check_shape(
    custom: &Custom,
    LaunchShape { grid, block, .. }: LaunchShape,
    signature: Option<&Signature>,
    module: &Module,
) -> Result<()> {
    for (name, extents, most) in [("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)] {
        if extents.iter().zip(most).any(|(&extent, most)| extent > most) {
            let why = format!("has the {name} {extents:?}, and a card allows up to {most:?}");
            return Err(refusal(custom, why));
        }
    }
    if let Some(required) = signature.and_then(|it| it.block).filter(|it| *it != block) {
        let why = format!("has the block {block:?}, and its .reqntid requires {required:?}");
        return Err(refusal(custom, why));
    }
    let threads: u32 = block.iter().product();
    let most = module.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    if threads > most {
        let why = format!("has {threads} threads in a block, and this kernel can have {most}");
        return Err(refusal(custom, why));
    }
    Ok(())
}

fn grant_shared_memory(custom: &Custom, shape: LaunchShape, module: &Module) -> Result<()> {
    let (card, dynamic) = (&module.context.card, shape.shared_bytes);
    let fixed = module.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
    let room = card.gpu.shared_bytes.saturating_sub(fixed);
    if dynamic > room {
        let why = format!(
            "asks for {dynamic} bytes of shared memory beside its static {fixed}, and a block of the \
             {} has {}",
            card.name, card.gpu.shared_bytes
        );
        return Err(refusal(custom, why));
    }
    if u64::from(fixed) + u64::from(dynamic) > DEFAULT_SHARED_BYTES {
        // SAFETY: the function is loaded. Launches of other sizes share it, so it gets all the room.
        unsafe {
            module.context.enter()?.cuFuncSetAttribute(
                module.function.0,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                room as c_int,
            )
        }?;
    }
    Ok(())
}
