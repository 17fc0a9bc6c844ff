//! Builds one function with Cranelift, and makes it executable.
//!
//! The code has no relocations: it calls other functions through their addresses.

use std::cell::{Cell, RefCell, RefMut};
use std::sync::LazyLock;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    AbiParam, Block, Function, InstBuilder, Signature, Type, UserFuncName, Value,
};
use cranelift_codegen::isa::{CallConv, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use rexla_runtime::{Error, Result};

use crate::emit::Pages;

/// `None` for a processor that Cranelift does not know.
static ISA: LazyLock<Option<OwnedTargetIsa>> = LazyLock::new(|| {
    let mut flags = settings::builder();
    let verifies = if cfg!(debug_assertions) { "true" } else { "false" };
    let chosen = [
        ("opt_level", "speed"),
        ("enable_verifier", verifies),
        ("unwind_info", "false"),
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
    ];
    chosen.into_iter().for_each(|(name, value)| flags.set(name, value).expect("a known setting"));
    cranelift_native::builder().ok()?.finish(settings::Flags::new(flags)).ok()
});

/// How a function is called: as in C, or in any way that Cranelift has for vectors.
#[derive(Clone, Copy)]
pub(super) enum Convention {
    C,
    Generated,
}

fn signature(convention: Convention, takes: &[Type], gives: Option<Type>) -> Signature {
    let convention = match (convention, &*ISA) {
        (Convention::C, Some(isa)) => isa.default_call_conv(),
        _ => CallConv::Tail,
    };
    let mut signature = Signature::new(convention);
    signature.params.extend(takes.iter().copied().map(AbiParam::new));
    signature.returns.extend(gives.map(AbiParam::new));
    signature
}

/// The function that `body` writes, given its parameters. `None` if it cannot be made executable.
pub(super) fn compile(
    convention: Convention,
    (takes, gives): (&[Type], Option<Type>),
    body: impl FnOnce(&Assembler, &[Value]),
) -> Result<Option<Pages>> {
    let Some(isa) = &*ISA else { return Ok(None) };
    let signature = signature(convention, takes, gives);
    let mut function = Function::with_name_signature(UserFuncName::default(), signature);
    let mut scratch = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(&mut function, &mut scratch);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    builder.seal_block(entry);
    let parameters = builder.block_params(entry).to_vec();
    let assembler = Assembler {
        builder: RefCell::new(builder),
        lacks_code: Cell::new(false),
        inlined: Cell::new(0),
    };
    body(&assembler, &parameters);
    if assembler.lacks_code.get() {
        return Ok(None);
    }
    let mut builder = assembler.builder.into_inner();
    builder.seal_all_blocks();
    builder.finalize(isa.frontend_config());

    let fault = |cause| Error::Device(format!("a fault in Rexla stopped Cranelift: {cause}"));
    let mut context = Context::for_function(function);
    let compiled = context.compile(&**isa, &mut ControlPlane::default());
    let compiled = compiled.map_err(|error| fault(format!("{:?}", error.inner)))?;
    if !compiled.buffer.relocs().is_empty() {
        return Err(fault("the code calls the C library".into()));
    }
    Ok(Pages::new(compiled.code_buffer()))
}

pub(super) struct Assembler<'f> {
    builder: RefCell<FunctionBuilder<'f>>,
    /// Whether a function that this one calls could not be made executable.
    pub lacks_code: Cell<bool>,
    /// How many long math functions it has inlined.
    pub inlined: Cell<usize>,
}

impl<'f> Assembler<'f> {
    pub fn builder(&self) -> RefMut<'_, FunctionBuilder<'f>> {
        self.builder.borrow_mut()
    }

    pub fn type_of(&self, value: Value) -> Type {
        self.builder().func.dfg.value_type(value)
    }

    pub fn word(&self, value: i64) -> Value {
        ins!(self, iconst(I64, value))
    }

    pub fn block(&self) -> Block {
        self.builder().create_block()
    }

    /// Goes on in a block to which nothing further will jump.
    pub fn enter(&self, block: Block) {
        self.builder().switch_to_block(block);
        self.builder().seal_block(block);
    }

    pub fn variable(&self, first: Value) -> Variable {
        let ty = self.type_of(first);
        let variable = self.builder().declare_var(ty);
        self.set(variable, first);
        variable
    }

    pub fn get(&self, variable: Variable) -> Value {
        self.builder().use_var(variable)
    }

    pub fn set(&self, variable: Variable, value: Value) {
        self.builder().def_var(variable, value);
    }

    /// Runs `rare` if `condition` is not 0.
    pub fn only_if(&self, condition: Value, rare: impl FnOnce()) {
        self.either(condition, rare, || ());
    }

    pub fn either(&self, condition: Value, rare: impl FnOnce(), usual: impl FnOnce()) {
        let [yes, no, end] = [(); 3].map(|()| self.block());
        self.builder().set_cold_block(yes);
        ins!(self, brif(condition, yes, &[], no, &[]));
        self.enter(yes);
        rare();
        ins!(self, jump(end, &[]));
        self.enter(no);
        usual();
        ins!(self, jump(end, &[]));
        self.enter(end);
    }

    /// Runs `body` once, and again for as long as it gives something other than 0.
    pub fn repeat(&self, body: impl FnOnce() -> Value) {
        let [top, end] = [(); 2].map(|()| self.block());
        ins!(self, jump(top, &[]));
        self.builder().switch_to_block(top);
        ins!(self, brif(body(), top, &[], end, &[]));
        self.builder().seal_block(top);
        self.enter(end);
    }

    /// Runs `body` for each multiple of `step` below `limit`, which is positive.
    pub fn count(&self, limit: i64, step: i64, body: impl FnOnce(Value)) {
        let counter = self.variable(self.word(0));
        self.repeat(|| {
            let at = self.get(counter);
            body(at);
            let next = ins!(self, iadd(at, self.word(step)));
            self.set(counter, next);
            ins!(self, icmp(IntCC::UnsignedLessThan, next, self.word(limit)))
        });
    }

    /// Calls the function at `address`, which outlives this one.
    pub fn call(&self, how: Convention, address: *const (), args: &[Value], gives: Type) -> Value {
        let takes: Vec<Type> = args.iter().map(|&arg| self.type_of(arg)).collect();
        let signature = self.builder().import_signature(signature(how, &takes, Some(gives)));
        let call = ins!(self, call_indirect(signature, self.word(address as i64), args));
        self.builder().inst_results(call)[0]
    }
}
