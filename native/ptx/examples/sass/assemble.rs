//! Runs NVIDIA's assembler and disassembler on one module.

use std::path::{Path, PathBuf};
use std::process::Command;

use object::{Object, ObjectSection};
use rexla_ptx::{Gpu, Launch};

pub struct Tools {
    nvdisasm: String,
    /// The version of CUDA and the path of each `ptxas`, oldest first.
    assemblers: Vec<((u32, u32), String)>,
}

pub struct Code {
    pub registers: u32,
    cubin: PathBuf,
}

impl Tools {
    /// Each assembler is `VERSION=PATH`.
    pub fn new(nvdisasm: &str, assemblers: &[String]) -> Self {
        let parse = |text: &String| {
            let (version, path) = text.split_once('=')?;
            let mut parts = version.split('.').map(|part| part.parse().ok());
            Some(((parts.next()??, parts.next()??), path.to_owned()))
        };
        let assemblers = assemblers.iter().map(|text| parse(text).expect("VERSION=PATH")).collect();
        Self { nvdisasm: nvdisasm.into(), assemblers }
    }

    /// Fails on a warning, a spill, or a remark that speed is lost.
    pub fn assemble(&self, launch: &Launch, gpu: &Gpu, file: &Path) -> Result<Code, String> {
        let (cubin, log) = self.run_ptxas(&launch.text, gpu, file)?;
        let is_fault = |line: &&str| {
            let spills = line.contains("spill") && !line.contains(" 0 bytes spill stores");
            spills
                || ["Performance Loss", "serialized", "ignored", "injected"]
                    .iter()
                    .any(|it| line.contains(it))
        };
        if let Some(line) = log.lines().find(is_fault) {
            return Err(line.trim().into());
        }
        let registers = number_after(&log, "Used ").ok_or("ptxas gave no count of registers")?;
        // Warpgroups trade what the launch gives them, and would wait for ever for more.
        if launch.registers.is_some_and(|assumed| assumed != registers) {
            return Err(format!("trades registers, but starts with {registers}"));
        }
        Ok(Code { registers, cubin })
    }

    /// The machine code of each text. They become one module, since starting `ptxas` takes longer
    /// than a small kernel does.
    pub fn assemble_together(
        &self,
        texts: &[String],
        gpu: &Gpu,
        file: &Path,
    ) -> Result<Vec<Vec<u8>>, String> {
        const ENTRY: &str = ".visible .entry ";
        let parts: Option<Vec<_>> = texts.iter().map(|text| text.split_once(ENTRY)).collect();
        let parts = parts.ok_or("a text has no entry")?;
        // Versions have one digit, so the last header asks for the most.
        let mut module = parts.iter().map(|part| part.0).max().unwrap_or_default().to_owned();
        for (nth, (_, entry)) in parts.iter().enumerate() {
            let (_, rest) = entry.split_once('(').ok_or("an entry has no parameters")?;
            module += &format!("{ENTRY}k{nth}({rest}");
        }
        let (cubin, _) = self.run_ptxas(&module, gpu, file)?;
        let bytes = std::fs::read(cubin).map_err(|error| error.to_string())?;
        let elf = object::File::parse(&*bytes).map_err(|error| error.to_string())?;
        let code = |nth| Some(elf.section_by_name(&format!(".text.k{nth}"))?.data().ok()?.to_vec());
        (0..texts.len()).map(code).collect::<Option<_>>().ok_or("a kernel has no code".into())
    }

    /// The file of machine code, and the log.
    fn run_ptxas(&self, text: &str, gpu: &Gpu, file: &Path) -> Result<(PathBuf, String), String> {
        let found = self.assemblers.iter().find(|(cuda, _)| *cuda >= gpu.cuda);
        let (_, ptxas) = found.ok_or("no ptxas is new enough")?;
        let chip = format!("sm_{}{}", gpu.capability.0, gpu.capability.1);
        let chip = if text.contains(&format!(".target {chip}a")) { chip + "a" } else { chip };
        let cubin = file.with_extension("cubin");
        std::fs::write(file, text).map_err(|error| error.to_string())?;
        let mut command = Command::new(ptxas);
        command
            .args(["--verbose", "--warning-as-error", "--gpu-name", &chip, "-o"])
            .args([&cubin, file]);
        Ok((cubin, run(&mut command)?))
    }

    /// Leaves the SASS beside the code.
    pub fn opcodes(&self, Code { cubin, .. }: &Code) -> Result<Vec<String>, String> {
        let sass = run(Command::new(&self.nvdisasm).arg("--print-code").arg(cubin))?;
        std::fs::write(cubin.with_extension("sass"), &sass).map_err(|error| error.to_string())?;
        Ok(sass.lines().filter_map(opcode).collect())
    }
}

/// All that the command prints.
fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}

fn number_after(text: &str, prefix: &str) -> Option<u32> {
    text.split_once(prefix)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// An instruction is its address in a comment, perhaps a guard, and the opcode.
fn opcode(line: &str) -> Option<String> {
    let (_, instruction) = line.trim_start().strip_prefix("/*")?.split_once("*/")?;
    let word = instruction.split_whitespace().find(|word| !word.starts_with('@'))?;
    Some(word.trim_end_matches(';').into())
}
