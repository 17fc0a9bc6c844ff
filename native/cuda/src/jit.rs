//! PTX to a module, through the driver's compiler. Everything here needs a large stack.
//!
//! Only the driver's linker hands out machine code, so a module is linked whether or not it will be
//! cached, and is the same either way. But the linker compiles as for separate compilation, where a
//! division or a root is a real call. If that looks costly, or the linker fails, the text is
//! compiled whole instead. Then there is no machine code to keep.

use std::ffi::c_uint;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, CU_FUNC_ATTRIBUTE_NUM_REGS,
};
use cudarc::driver::sys::{CUjit_option, CUjitInputType};
use rexla_ir::Kernel;
use rexla_ir::kernel::Skeleton;
use rexla_ptx::Launch;

use crate::cause::{Cause, Problem};
use crate::context::Context;
use crate::module::Module;
use crate::store::Value;

/// How the names of the compiler's own subroutines begin.
const SUBROUTINE: &[u8] = b"__cuda_sm";

/// With more registers a thread, a multiprocessor holds under half of the threads that it could.
/// Derived.
const MANY_REGISTERS: u32 = 64;

#[derive(Clone)]
pub(crate) struct Compiled {
    pub module: Arc<Module>,
    /// What [`restore`] needs: machine code, or no bytes for a text that is better compiled whole.
    pub saved: Option<Value>,
}

/// A module's text, and the entry point that is wanted of it.
#[derive(Clone, Copy)]
pub(crate) struct Ptx<'a> {
    pub text: &'a str,
    pub entry: &'a str,
}

impl<'a> From<&'a Launch> for Ptx<'a> {
    fn from(launch: &'a Launch) -> Self {
        Self { text: &launch.text, entry: &launch.entry }
    }
}

pub(crate) fn compile(
    context: &Arc<Context>,
    Ptx { text, entry }: Ptx,
) -> Result<Compiled, Problem> {
    let started = Instant::now();
    let whole = || Module::compile(context, text, entry);
    let linked = || {
        let load = |cubin: Value| Ok((Module::load(context, &cubin, entry)?, cubin));
        optional(link(context, text).and_then(load))
    };
    // The linker ignores `setmaxnreg`, without which the largest tiles spill.
    let (module, saved) = match (!text.contains("setmaxnreg")).then(linked).flatten().transpose()? {
        Some((linked, cubin)) => match lighter(&linked, &cubin, whole) {
            Some(whole) => (whole, Some(Value::default())),
            None => (linked, Some(cubin)),
        },
        None => (whole()?, None),
    };
    tracing::debug!("compiled {entry}, {} bytes of PTX, in {:?}", text.len(), started.elapsed());
    Ok(Compiled { module: Arc::new(module), saved })
}

/// The module that an earlier [`compile`] of the same text made.
pub(crate) fn restore(
    context: &Arc<Context>,
    Ptx { text, entry }: Ptx,
    saved: Value,
) -> Result<Compiled, Problem> {
    let module = match saved.is_empty() {
        true => Module::compile(context, text, entry),
        false => Module::load(context, &saved, entry),
    }?;
    Ok(Compiled { module: Arc::new(module), saved: Some(saved) })
}

/// Compiles an empty kernel, to find a compiler that is missing or turned off.
pub(crate) fn check(context: &Arc<Context>) -> Result<(), Problem> {
    let (axes, buffers, values, stores) = Default::default();
    let kernel = Kernel { skeleton: Skeleton::Map, axes, buffers, values, stores };
    let emitted = rexla_ptx::emit(&kernel, &context.card.gpu)
        .map_err(|error| Problem::new(Cause::CodeRefused, error))?;
    emitted.launches.iter().try_for_each(|launch| compile(context, launch.into()).map(drop))
}

/// `None` if a way to get a module has failed and another may work. Lack of memory would stop that too.
pub(crate) fn optional<T>(outcome: Result<T, Problem>) -> Option<Result<T, Problem>> {
    match outcome {
        Err(problem) if problem.cause != Cause::MemoryTaken => {
            tracing::debug!("a module is compiled another way, as {}", problem.detail);
            None
        }
        outcome => Some(outcome),
    }
}

fn link(context: &Context, ptx: &str) -> Result<Value, Problem> {
    let api = context.enter()?;
    let mut text = [ptx.as_bytes(), &[0]].concat();
    // Never read: the whole compilation that follows a failure has a log of its own.
    let mut log = [0u8; 256];
    // The driver writes to these until the link is destroyed.
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(log.len())];
    let (mut link, mut cubin, mut bytes) = (null_mut(), null_mut(), 0);
    // SAFETY: each option has its value, and all of them outlive the link. The text ends in NUL. The
    // machine code belongs to the link, and is copied before that is destroyed.
    unsafe {
        let count = options.len() as c_uint;
        api.cuLinkCreate_v2(count, options.as_mut_ptr(), values.as_mut_ptr(), &mut link)?;
        let (kind, name) = (CUjitInputType::CU_JIT_INPUT_PTX, c"rexla".as_ptr());
        let (data, length) = (text.as_mut_ptr().cast(), text.len());
        let linked = api
            .cuLinkAddData_v2(link, kind, data, length, name, 0, null_mut(), null_mut())
            .and_then(|()| api.cuLinkComplete(link, &mut cubin, &mut bytes))
            .and_then(|()| match cubin.is_null() || bytes == 0 {
                true => Err(Problem::new(Cause::Unexplained, "the linker gave no code")),
                false => Ok(Value::from(std::slice::from_raw_parts(cubin.cast(), bytes))),
            });
        context.clean_up(|api| api.cuLinkDestroy(link));
        linked
    }
}

/// The module compiled whole, if the linked one gives reason to try that and it is clearly better.
fn lighter(
    linked: &Module,
    cubin: &[u8],
    whole: impl Fn() -> Result<Module, Problem>,
) -> Option<Module> {
    let footprint = Footprint::of(linked)?;
    let whole = footprint.is_suspect(cubin).then(whole)?.ok()?;
    Footprint::of(&whole)?.beats(footprint).then_some(whole)
}

/// What one thread takes.
#[derive(Clone, Copy)]
struct Footprint {
    registers: u32,
    local_bytes: u32,
}

impl Footprint {
    fn of(module: &Module) -> Option<Self> {
        Some(Self {
            registers: module.attribute(CU_FUNC_ATTRIBUTE_NUM_REGS).ok()?,
            local_bytes: module.attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES).ok()?,
        })
    }

    fn is_suspect(self, cubin: &[u8]) -> bool {
        let calls = || cubin.windows(SUBROUTINE.len()).any(|bytes| bytes == SUBROUTINE);
        self.local_bytes > 0 || (self.registers > MANY_REGISTERS && calls())
    }

    fn beats(self, other: Self) -> bool {
        self.local_bytes < other.local_bytes
            || (self.local_bytes == other.local_bytes && self.registers * 5 <= other.registers * 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn footprint(registers: u32, local_bytes: u32) -> Footprint {
        Footprint { registers, local_bytes }
    }

    #[test]
    fn only_spills_or_calls_with_many_registers_cost_a_second_compilation() {
        let (plain, calling) = (b".text.rexla_map", b".text.__cuda_sm20_div_u64");
        assert!(footprint(32, 8).is_suspect(plain));
        assert!(footprint(120, 0).is_suspect(calling));
        assert!(!footprint(200, 0).is_suspect(plain));
        assert!(!footprint(38, 0).is_suspect(calling));
    }

    #[test]
    fn machine_code_is_given_up_only_for_a_clear_gain() {
        assert!(footprint(75, 0).beats(footprint(120, 0)));
        assert!(footprint(255, 0).beats(footprint(128, 16)));
        assert!(!footprint(112, 0).beats(footprint(120, 0)));
        assert!(!footprint(64, 32).beats(footprint(128, 16)));
    }
}
