//! Compiles a PTX image into programs. It takes no lock, so threads may do so at once.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::{fs, io, process};

use super::{complain, new_handle};
use crate::config::Config;
use crate::decode::decode;
use crate::exec::program::Program;
use crate::heap::{Allocation, Origin};
use crate::profile::MAX_CONSTANT;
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

pub fn compile(image: &[u8], config: &Config) -> Checked<Compiled> {
    if config.jit_disabled {
        return Err(Refusal {
            status: Status::JIT_COMPILATION_DISABLED,
            line: 1,
            reason: "CUDA_DISABLE_PTX_JIT is set".into(),
        });
    }
    let module = parse(image, config.profile)?;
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
    for kernel in module.functions.iter().filter(|function| function.is_kernel) {
        compiled.kernels.push(decode(kernel, &flatten(&module, kernel, &globals)?, module.isa)?);
    }
    if let Some(folder) = &config.dump
        && let Err(error) = dump(image, &folder.join(config.profile.name))
    {
        complain(format_args!("cannot write to REXLA_SIM_DUMP ({}): {error}", folder.display()));
    }
    Ok(compiled)
}

/// Names the file by its FNV-1a hash, and renames it into place so that no reader sees a part.
fn dump(image: &[u8], folder: &Path) -> io::Result<()> {
    let hash = image.iter().fold(0xCBF2_9CE4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3)
    });
    fs::create_dir_all(folder)?;
    let partial = folder.join(format!(".{}-{}", process::id(), new_handle()));
    fs::write(&partial, image)?;
    fs::rename(partial, folder.join(format!("{hash:016x}.ptx")))
}
