//! Takes one text through every stage, and says how it went wrong.
//!
//! The parser may refuse anything. A later stage may refuse only by naming a limit. No stage may
//! panic, overflow, or use the heap out of proportion to the text.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};
use std::time::Duration;

use rexla_compile::{Target, compile, peak_bytes};
use rexla_ir::{Graph, Module, Op, Plan, syntax};
use rexla_ptx::{Gpu, Options, emit, emit_routine};
use rexla_runtime::{Client, Progress, Run};

use crate::heap;

/// What a stage may take from the heap in all: this much, and as much again for each `TEXT_UNIT`.
const TURNOVER: usize = 768 << 20;
const TEXT_UNIT: usize = 16 << 10;

/// A stage that holds this much ends the tests, before it exhausts the machine.
const ROOM: usize = 2 << 30;

/// A plan is run if it takes no more memory than this, and no launch more work.
const RUNNABLE: u64 = 1 << 22;

pub struct Fault {
    /// The same for all texts that fail in the same way.
    pub kind: String,
    pub detail: String,
}

type Result<T> = std::result::Result<T, Fault>;

/// How far a text came without a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reached {
    Refused,
    Parsed,
    Loaded,
    Ran,
}

thread_local! {
    /// While a stage runs: where it has panicked, and why.
    static PANIC: Cell<Option<[String; 2]>> = const { Cell::new(None) };
}

pub struct Trial<'a>(pub &'a str);

impl Trial<'_> {
    pub fn parse(&self) -> Result<Option<Module>> {
        self.stage("parse", || Ok::<_, String>(syntax::parse(self.0).ok())).map(Option::flatten)
    }

    pub fn run(&self) -> Result<Reached> {
        let Some(module) = self.parse()? else { return Ok(Reached::Refused) };
        self.stage("print", || match syntax::parse(&module.to_string()) {
            Ok(again) if again == module => Ok(()),
            Ok(again) => Err(format!("parses back as\n{again}")),
            Err(error) => Err(error.0),
        })?;
        if let Some(plan) = self.stage("compile for the GPU", || compile(&module, &Target::GPU))? {
            self.stage("peak", || Ok::<_, String>(peak_bytes(&plan)))?;
            for gpu in [Gpu::typical((5, 0), (11, 4)), Gpu::typical((9, 0), (12, 8))] {
                for fused in &plan.kernels {
                    self.stage("emit", || emit(&fused.kernel, &gpu))?;
                }
                for call in plan.own_routines() {
                    self.stage("emit", || emit_routine(call, &gpu, Options::default()))?;
                }
            }
        }
        let is_custom = |graph: &Graph| graph.nodes().any(|it| matches!(it.1.op, Op::Custom(_)));
        if module.graphs().iter().any(is_custom) {
            // Its bytes are no code, so the CPU would refuse them.
            self.stage("compile for the CPU", || compile(&module, &Target::CPU))?;
            return Ok(Reached::Parsed);
        }
        let (client, module) = (crate::client(), Arc::new(module));
        let Some(executable) = self.stage("load on the CPU", || client.compile(&module))? else {
            return Ok(Reached::Parsed);
        };
        if self.stage("peak", || Ok::<_, String>(is_small(executable.plan())))? != Some(true) {
            return Ok(Reached::Loaded);
        }
        self.stage("run", || run(&client, &module)).map(|_| Reached::Ran)
    }

    /// `None` if the stage names a limit.
    fn stage<T, E: ToString>(
        &self,
        name: &str,
        body: impl FnOnce() -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        record_panics();
        PANIC.set(Some(Default::default()));
        let (outcome, usage) = heap::measure(ROOM, || panic::catch_unwind(AssertUnwindSafe(body)));
        let [place, message] = PANIC.take().unwrap_or_default();
        let fault = |kind: &str, detail| Err(Fault { kind: format!("{name}: {kind}"), detail });
        match outcome.map(|outcome| outcome.map_err(|error| error.to_string())) {
            Err(_) => fault(&format!("panic at {place}"), message),
            Ok(Err(error)) if !error.contains("the limit of") => fault("error", error),
            Ok(_) if usage.turnover > TURNOVER * (1 + self.0.len() / TEXT_UNIT) => {
                fault("out of proportion", format!("{usage:?}"))
            }
            Ok(outcome) => Ok(outcome.ok()),
        }
    }
}

fn record_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let ordinary = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if PANIC.take().is_none() {
                return ordinary(info);
            }
            let place = info.location().map(ToString::to_string).unwrap_or_default();
            PANIC.set(Some([place, info.payload_as_str().unwrap_or_default().into()]));
        }));
    });
}

fn is_small(plan: &Plan) -> bool {
    let kernels = plan.kernels.iter().map(|fused| fused.kernel.work());
    let inputs = plan.inputs.iter().map(|input| input.ty.bytes());
    (kernels.chain(plan.routines.iter().map(|call| call.work())).chain(inputs))
        .chain([peak_bytes(plan)])
        .all(|amount| amount <= RUNNABLE)
}

/// Runs on arbitrary bits, as far as a host call or some dozens of launches: a loop need not end.
pub fn run(client: &Client, module: &Arc<Module>) -> rexla_runtime::Result<()> {
    let executable = client.compile(module)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let inputs = executable.plan().inputs.iter().map(|input| {
        let mut bytes = vec![0; input.ty.bytes() as usize];
        if input.ty.dtype.bits() >= 8 {
            rng.fill(&mut bytes);
        }
        client.upload(&bytes)
    });
    let mut run = Run::new(executable.clone(), inputs.collect::<rexla_runtime::Result<_>>()?)?;
    for _ in 0..40 {
        if !matches!(run.advance(Duration::ZERO)?, Progress::Yield) {
            break;
        }
    }
    Ok(())
}
