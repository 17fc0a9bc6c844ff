//! Regions as native code, by Cranelift, on x86-64 and 64-bit Arm.
//!
//! `function` follows a region's blocks. `nest` and `reduce` write the loops of an inlined kernel, with
//! four lanes along the axes that `vectorize` picks, and `evaluate` and `access` its body at one
//! point. `ops` and `math` have the operations, with the bits of every other device, and `jit` turns
//! it all into code.
//!
//! No address leaves its buffer: an index whose range does not prove that is clamped.

/// Appends an instruction. Its operands are evaluated first, so they may append others.
macro_rules! ins {
    (@ $asm:expr, $op:ident, [$($done:ident)*]) => { $asm.builder().ins().$op($($done),*) };
    (@ $asm:expr, $op:ident, [$($done:ident)*] $next:expr, $($rest:expr,)*) => {{
        let operand = $next;
        ins!(@ $asm, $op, [$($done)* operand] $($rest,)*)
    }};
    ($asm:expr, $op:ident($($operand:expr),* $(,)?)) => { ins!(@ $asm, $op, [] $($operand,)*) };
}

mod access;
mod evaluate;
mod function;
mod jit;
mod lanes;
mod math;
mod nest;
mod ops;
mod reduce;
mod vectorize;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::{slice, thread};

use rexla_ir::region::{Region, Statement};
use rexla_runtime::{Address, Callee, Error, Program, Result};

use crate::Level;
use crate::address::check_buffers;
use crate::emit::{self, Pages};

/// Whether regions are compiled at a level. Without FMA, Cranelift would call the C library.
pub(crate) fn is_enabled(level: Level) -> bool {
    level != Level::Baseline && emit::is_wanted()
}

pub(crate) struct RegionCode {
    pages: Pages,
    arguments: usize,
}

impl RegionCode {
    /// `None` if the system gives no executable memory.
    pub fn new(region: &Region) -> Result<Option<Self>> {
        for statement in region.statements() {
            if let Statement::Inline { kernel, .. } = statement {
                // The code indexes memory on the strength of a kernel's promises.
                kernel.verify()?;
            }
        }
        Ok(function::compile(region)?.map(|pages| Self { pages, arguments: region.arguments() }))
    }
}

/// What generated code hands back to [`call`].
struct Context<'a> {
    callee: &'a Callee<'a>,
    /// Generated code has no unwind tables, so a panic waits here until that has returned.
    outcome: thread::Result<Result<()>>,
}

/// Launches a program for generated code, which returns at once if this gives 0.
///
/// # Safety
/// There are `count` addresses.
unsafe extern "C" fn call(
    context: &mut Context,
    program: usize,
    addresses: *const Address,
    count: usize,
) -> u32 {
    // SAFETY: the caller's promise.
    let addresses = unsafe { slice::from_raw_parts(addresses, count) };
    context.outcome = catch_unwind(AssertUnwindSafe(|| (context.callee)(program, addresses)));
    matches!(context.outcome, Ok(Ok(()))).into()
}

impl Program for RegionCode {
    unsafe fn launch(&self, arguments: &[Address]) -> Result<()> {
        let refuse = |_, _: &[Address]| Err(Error::Invalid("the region calls a program".into()));
        // SAFETY: the contract is the same.
        unsafe { self.launch_calling(arguments, &refuse) }
    }

    unsafe fn launch_calling(&self, arguments: &[Address], callee: &Callee) -> Result<()> {
        check_buffers(self.arguments, arguments)?;
        let mut context = Context { callee, outcome: Ok(Ok(())) };
        // SAFETY: the code is a function of this signature, and the caller vouches for the arguments.
        unsafe {
            let function: unsafe extern "C" fn(*const Address, &mut Context) =
                std::mem::transmute(self.pages.start());
            function(arguments.as_ptr(), &mut context);
        }
        context.outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}
