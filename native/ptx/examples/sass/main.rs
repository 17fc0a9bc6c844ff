//! The work of `scripts/check-sass`: assembles tuned kernels, and checks their machine code.
//!
//! Each module lists cases. Every variant of a case's kernels must assemble with no warning and no
//! spill, and the first must hold the instructions that the case asks for. Disassembling takes four
//! times as long as assembling. The PTX and the SASS stay in a folder. `pairs` checks the assembler
//! itself.

mod assemble;
mod attention;
mod pairs;
mod products;
mod quantized;
mod streams;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;

use rexla_compile::{Target, compile};
use rexla_ir::plan::Plan;
use rexla_ptx::{Emitted, Gpu, Options};

use crate::assemble::Tools;

/// The disassembler no longer knows it, so it is checked only for spills.
pub const MAXWELL: Gpu = Gpu::typical((5, 0), (11, 8));
pub const T4: Gpu = Gpu::typical((7, 5), (12, 4));
pub const A100: Gpu = Gpu::typical((8, 0), (12, 4));
pub const H800: Gpu = Gpu::typical((9, 0), (11, 8));
pub const H100: Gpu = Gpu::typical((9, 0), (13, 0));
/// With the oldest of the checked assemblers that has Hopper's instructions.
pub const EARLY_H100: Gpu = Gpu { cuda: (12, 4), ..H100 };
pub const RTX5090: Gpu = Gpu::typical((12, 0), (12, 8));

/// The names of some variants, and the launches of a graph with them.
type Way = (String, Vec<Emitted>);

/// A name, and a check that returns its faults.
type Job = (String, Box<dyn Fn(&Tools, &Path) -> Vec<String> + Sync>);

pub struct Case {
    name: String,
    gpu: Gpu,
    graph: String,
    wanted: &'static str,
}

impl Case {
    /// A graph whose statements, parted by `;`, end with `%y`. `wanted` lists opcodes, each with
    /// some of its modifiers, as in `HMMA LDG.128`; each must be in one of the launches.
    pub fn new(
        name: &str,
        gpu: Gpu,
        parameters: &str,
        statements: &str,
        wanted: &'static str,
    ) -> Self {
        let graph = format!(
            "graph main({parameters}) {{\n{}\nreturn %y\n}}",
            statements.replace(';', "\n")
        );
        Self::of_graph(name, gpu, graph, wanted)
    }

    pub fn of_graph(name: &str, gpu: Gpu, graph: String, wanted: &'static str) -> Self {
        let ((major, minor), cuda) = (gpu.capability, gpu.cuda);
        Self {
            name: format!("{name}-sm{major}{minor}-cuda{}.{}", cuda.0, cuda.1),
            gpu,
            graph,
            wanted,
        }
    }

    /// Each way to run the graph: with the first variant of each kernel, the second, and so on.
    fn emit(&self) -> Result<Vec<Way>, Box<dyn std::error::Error>> {
        let plan: Plan = compile(&rexla_ir::syntax::parse(&self.graph)?, &Target::GPU)?;
        let variants: Vec<_> =
            plan.kernels.iter().map(|it| rexla_ptx::variants(&it.kernel, &self.gpu)).collect();
        let mut ways = Vec::new();
        for nth in 0..variants.iter().map(Vec::len).fold(1, usize::max) {
            let (mut name, mut all) = (String::new(), Vec::new());
            for (entry, variants) in plan.kernels.iter().zip(&variants) {
                let variant = variants.get(nth).or(variants.first()).copied();
                name.extend(variant.map(|variant| format!(" {variant}")));
                let options = Options { variant, ..Options::default() };
                all.push(rexla_ptx::emit_with(&entry.kernel, &self.gpu, options)?);
            }
            for call in plan.own_routines() {
                all.extend(rexla_ptx::emit_routine(call, &self.gpu, Options::default())?);
            }
            ways.push((name, all));
        }
        Ok(ways)
    }

    /// Prints a line for each way, and returns the faults.
    fn check(&self, tools: &Tools, folder: &Path) -> Vec<String> {
        let ways = match self.emit() {
            Ok(ways) => ways,
            Err(error) => return vec![format!("{}: {error}", self.name)],
        };
        let mut faults = Vec::new();
        for (nth, (variant, emitted)) in ways.into_iter().enumerate() {
            let wanted = if nth == 0 { self.wanted } else { "" };
            let (mut opcodes, mut registers) = (BTreeSet::new(), Vec::new());
            let mut texts = BTreeSet::new();
            let launches = emitted.iter().flat_map(|it| &it.launches);
            for (at, launch) in launches.filter(|it| texts.insert(&it.text)).enumerate() {
                let file = folder.join(format!("{}.{nth}.{at}.ptx", self.name));
                let checked = tools.assemble(launch, &self.gpu, &file).and_then(|code| {
                    registers.push(code.registers);
                    opcodes.extend(if !wanted.is_empty() {
                        tools.opcodes(&code)?
                    } else {
                        Vec::new()
                    });
                    Ok(())
                });
                faults.extend(
                    checked.err().map(|fault| format!("{}:{variant} {fault}", file.display())),
                );
            }
            println!("{}:{variant} registers {registers:?}", self.name);
            let wanted = wanted.split_whitespace();
            let missing = wanted.filter(|it| !opcodes.iter().any(|op| is_a(op, it)));
            faults.extend(missing.map(|wanted| format!("{}:{variant} has no {wanted}", self.name)));
        }
        faults
    }
}

fn is_a(opcode: &str, wanted: &str) -> bool {
    let (mut has, mut wants) = (opcode.split('.'), wanted.split('.'));
    has.next() == wants.next() && wants.all(|wanted| has.clone().any(|modifier| modifier == wanted))
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [folder, filter, nvdisasm, assemblers @ ..] = &arguments[..] else {
        eprintln!("run scripts/check-sass");
        return ExitCode::FAILURE;
    };
    let (folder, tools) = (Path::new(folder), Tools::new(nvdisasm, assemblers));
    std::fs::create_dir_all(folder).expect("the folder can be made");

    let lists = [products::cases(), quantized::cases(), streams::cases(), attention::cases()];
    let tuned = lists.into_iter().flatten().map(|it| -> Job {
        (it.name.clone(), Box::new(move |tools, folder| it.check(tools, folder)))
    });
    let pairs = pairs::families().into_iter().map(|it| -> Job {
        (it.name.clone(), Box::new(move |tools, folder| it.check(tools, folder)))
    });
    let cases: Vec<Job> = tuned.chain(pairs).filter(|(name, _)| name.contains(filter)).collect();
    let (waiting, faults) = (Mutex::new(cases.iter()), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((_, check)) = { waiting.lock().unwrap().next() } {
                    let found = check(&tools, folder);
                    faults.lock().unwrap().extend(found);
                }
            });
        }
    });
    let faults = faults.into_inner().unwrap();
    faults.iter().for_each(|fault| eprintln!("{fault}"));
    eprintln!("{} cases, {} faults", cases.len(), faults.len());
    if faults.is_empty() && !cases.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
