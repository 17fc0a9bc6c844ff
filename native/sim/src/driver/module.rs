//! Turns PTX or a cubin into programs. It takes no context's lock, so threads may do so at once.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::{fs, io, process};

use super::{complain, cubin, new_handle};
use crate::config::Config;
use crate::decode::decode;
use crate::exec::program::Program;
use crate::heap::{Allocation, Origin};
use crate::profile::MAX_CONSTANT;
use crate::ptx::ast::Module;
use crate::ptx::flat::{Place, Storage};
use crate::ptx::flatten::flatten;
use crate::ptx::parse::parse;
use crate::ptx::types::Space;
use crate::ptx::{Checked, Refusal, refuse};
use crate::status::Status;

/// A module that belongs to no context yet.
pub struct Compiled {
    pub kernels: Vec<Program>,
    pub variables: Vec<Allocation>,
    pub constant_bytes: u64,
}

/// The JIT. Gives the PTX as it was compiled too, which a test may have had rewritten.
pub fn compile<'a>(image: &'a [u8], config: &Config) -> Checked<(Compiled, Cow<'a, [u8]>)> {
    let _in_flight = config.monitor.compiling();
    let whole = |status, reason: &str| Err(Refusal { status, line: 1, reason: reason.into() });
    if config.jit_disabled {
        return whole(Status::JIT_COMPILATION_DISABLED, "CUDA_DISABLE_PTX_JIT is set");
    }
    let (text, state) = (String::from_utf8_lossy(image), config.monitor.lock());
    if let Some(status) = state.rules.jit_error {
        return whole(status, "REXLA_SIM_JIT_ERROR is set");
    }
    if let Some(word) = state.rules.refused_words.iter().find(|word| text.contains(*word)) {
        return refuse(1, format!("REXLA_SIM_REFUSE forbids {word}"));
    }
    let highest_target = state.rules.highest_target;
    let ptx = match &state.rules.rewrite {
        Some((from, to)) => Cow::Owned(text.replace(from, to).into_bytes()),
        None => Cow::Borrowed(image),
    };
    drop(state);
    let module = parse(&ptx, &config.profile)?;
    if let Some(sm) = highest_target.filter(|&sm| module.isa.sm > sm) {
        return refuse(1, format!("REXLA_SIM_REFUSE forbids a target above sm_{sm}"));
    }
    let compiled = build(&module, &ptx, config)?;
    if let Some(folder) = &config.dump
        && let Err(error) = dump(image, &folder.join(config.profile.name))
    {
        complain(format_args!("cannot write to REXLA_SIM_DUMP ({}): {error}", folder.display()));
    }
    Ok((compiled, ptx))
}

/// Loads a cubin, which needs no JIT and has no PTX version.
pub fn restore(image: &[u8], config: &Config) -> Checked<Compiled> {
    let ptx = cubin::unpack(image, &config.profile).map_err(|status| Refusal {
        status,
        line: 1,
        reason: "the cubin is damaged, or is for another card or a newer driver".into(),
    })?;
    let mut profile = config.profile;
    profile.ptx = u32::MAX;
    let compiled = build(&parse(&ptx, &profile)?, &ptx, config)?;
    config.monitor.lock().totals.cubin_loads += 1;
    Ok(compiled)
}

fn build(module: &Module, ptx: &[u8], config: &Config) -> Checked<Compiled> {
    let mut names = HashSet::new();
    let variables = module.variables.iter().map(|variable| (variable.name, variable.line));
    for (name, line) in
        variables.chain(module.functions.iter().map(|function| (function.name, function.line)))
    {
        if !names.insert(name) {
            return refuse(line, format!("{name} is defined twice"));
        }
    }
    let mut compiled = Compiled { kernels: Vec::new(), variables: Vec::new(), constant_bytes: 0 };
    let mut globals = HashMap::new();
    for variable in module.variables.iter().filter(|variable| variable.space != Space::Shared) {
        let origin = if variable.space == Space::Const { Origin::Constant } else { Origin::Global };
        compiled.constant_bytes += if origin == Origin::Constant { variable.size } else { 0 };
        if compiled.constant_bytes > MAX_CONSTANT {
            return refuse(
                variable.line,
                format!("the module has over {MAX_CONSTANT} bytes of constant memory"),
            );
        }
        let Some(allocation) = Allocation::new(variable.size, origin) else {
            return Err(Refusal {
                status: Status::OUT_OF_MEMORY,
                line: variable.line,
                reason: "out of host memory".into(),
            });
        };
        allocation
            .span(allocation.address, variable.initial.len())
            .expect("the parser checked the size")
            .write(&variable.initial);
        globals.insert(
            variable.name,
            Place { space: variable.space, address: allocation.address, storage: Storage::Own },
        );
        compiled.variables.push(allocation);
    }
    let text = Arc::<str>::from(String::from_utf8_lossy(ptx));
    let rule = config.monitor.lock().rules.registers.clone();
    let granted_registers = rule.filter(|(word, _)| text.contains(word)).map(|rule| rule.1);
    for kernel in module.functions.iter().filter(|function| function.is_kernel) {
        let program = decode(kernel, &flatten(module, kernel, &globals)?, module.isa)?;
        compiled.kernels.push(Program { text: text.clone(), granted_registers, ..program });
    }
    Ok(compiled)
}

/// Names the file by its hash, and renames it into place so that no reader sees a part.
fn dump(image: &[u8], folder: &Path) -> io::Result<()> {
    let hash = cubin::hash(image);
    fs::create_dir_all(folder)?;
    let partial = folder.join(format!(".{}-{}", process::id(), new_handle()));
    fs::write(&partial, image)?;
    fs::rename(partial, folder.join(format!("{hash:016x}.ptx")))
}
