//! Custom calls: code that the user gives, which Rexla runs and never looks into.
//!
//! A call is pure, so equal ones are merged and an unused one is dropped. It holds the code itself
//! and no path, so whatever is cached by graph is cached by content.

use std::fmt::{self, Display, Formatter};

use crate::error::{Result, ensure};
use crate::limits::MAX_ELEMENTS;
use crate::{DType, TensorType};

/// Guards keep the alignment that every buffer has.
const GUARD_ALIGNMENT: u64 = 256;

/// What a kernel is taken to do for each element, on the scale of [`crate::Kernel::work`]. Guessed.
const WORK_PER_ELEMENT: u64 = 100;

const ELF_MAGIC: &[u8] = b"\x7FELF";

/// Its buffers are the operands and then the results. Scratch memory is a result that nothing uses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Custom {
    pub format: Format,
    pub code: Vec<u8>,
    /// The kernel's or the function's name in `code`.
    pub entry: String,
    pub operands: Vec<TensorType>,
    pub results: Vec<TensorType>,
    /// The positions of the results that start as zeros. The others start undefined.
    pub zeroed: Vec<usize>,
    pub parameters: Vec<Parameter>,
    pub guard: Option<Guard>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Ptx(LaunchShape),
    Cubin(LaunchShape),
    /// A shared library for the host.
    Library,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LaunchShape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Parameter {
    /// The address of the buffer at this position.
    Buffer(usize),
    /// Bytes that are passed by value.
    Value(Vec<u8>),
}

/// For checking the code: each result is given as bytes, with a margin on both sides. The margins,
/// and the results that would start undefined, start as `poison`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    pub bytes: u64,
    pub poison: u8,
}

impl Format {
    /// The attribute that holds the code in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ptx(_) => "ptx",
            Self::Cubin(_) => "cubin",
            Self::Library => "library",
        }
    }

    pub fn shape(self) -> Option<LaunchShape> {
        match self {
            Self::Ptx(shape) | Self::Cubin(shape) => Some(shape),
            Self::Library => None,
        }
    }
}

impl Custom {
    /// The type of the buffer that holds a result.
    pub fn result_type(&self, position: usize) -> Option<TensorType> {
        let ty = self.results.get(position)?;
        Some(match self.guard {
            Some(guard) => TensorType::new(DType::U8, &[(ty.bytes() + 2 * guard.bytes) as i64]),
            None => ty.clone(),
        })
    }

    pub fn result_types(&self) -> impl Iterator<Item = TensorType> {
        (0..).map_while(|position| self.result_type(position))
    }

    /// How far into a buffer the address lies that the code is given.
    pub fn offset(&self, buffer: usize) -> u64 {
        self.guard.filter(|_| buffer >= self.operands.len()).map_or(0, |guard| guard.bytes)
    }

    /// On the scale of [`crate::Kernel::work`]. A host function holds a thread for as long as it likes.
    pub fn work(&self) -> u64 {
        let largest = self.operands.iter().chain(&self.results).map(TensorType::elements).max();
        match self.format {
            Format::Library => u64::MAX,
            _ => largest.unwrap_or(1) as u64 * WORK_PER_ELEMENT,
        }
    }

    /// Checks all that is the same on every device.
    pub(crate) fn verify(&self, operands: &[&TensorType]) -> Result<()> {
        let Self { entry, code, results, .. } = self;
        let is_name = !entry.is_empty() && entry.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_name, "{entry:?} is not the name of an entry point");
        ensure!(
            self.operands.iter().eq(operands.iter().copied()),
            "{entry} cannot take the operands ({})",
            TensorType::list(operands)
        );
        ensure!(!results.is_empty(), "{entry} needs a result");
        results.iter().try_for_each(TensorType::verify)?;
        for at in &self.zeroed {
            ensure!(*at < results.len(), "{entry} has no result {at} to zero");
        }
        for parameter in &self.parameters {
            match parameter {
                Parameter::Buffer(at) => {
                    ensure!(*at < operands.len() + results.len(), "{entry} has no buffer {at}");
                }
                Parameter::Value(bytes) => {
                    ensure!(!bytes.is_empty(), "a parameter of {entry} has no bytes");
                }
            }
        }
        if let Some(Guard { bytes, .. }) = self.guard {
            ensure!(
                bytes % GUARD_ALIGNMENT == 0 && bytes <= MAX_ELEMENTS as u64,
                "a guard of {bytes} bytes is too large, or no multiple of {GUARD_ALIGNMENT}"
            );
            self.result_types().try_for_each(|ty| ty.verify())?;
        }
        if let Some(LaunchShape { grid, block, .. }) = self.format.shape() {
            let is_empty = grid.contains(&0) || block.contains(&0);
            ensure!(
                !is_empty,
                "{entry} has an extent of 0 in its grid {grid:?} or block {block:?}"
            );
        }
        let is_elf = code.starts_with(ELF_MAGIC);
        match self.format {
            Format::Ptx(_) => ensure!(self.ptx().is_some(), "the PTX of {entry} is not text"),
            Format::Cubin(_) => ensure!(is_elf, "the cubin of {entry} is not an ELF file"),
            Format::Library => {}
        }
        let format = self.format.name();
        ensure!(
            !is_elf || is_whole_elf(code) == Some(true),
            "the {format} of {entry} is cut short"
        );
        Ok(())
    }

    /// The code if it is PTX, without the NUL that NVRTC ends it with.
    pub fn ptx(&self) -> Option<&str> {
        let Format::Ptx(_) = self.format else { return None };
        let text = str::from_utf8(&self.code).ok()?.trim_end_matches('\0');
        (!text.contains('\0')).then_some(text)
    }
}

/// Whether both tables of a 64-bit ELF file, one of which comes last, lie inside it. Neither the driver
/// nor the system's loader checks that, and they crash on a file that is still being written.
fn is_whole_elf(image: &[u8]) -> Option<bool> {
    let field = |at: usize, size: usize| {
        Some(image.get(at..at + size)?.iter().rev().fold(0, |sum, &it| sum << 8 | u64::from(it)))
    };
    let end = |offset: usize, entry_size: usize| {
        field(offset, 8)?.checked_add(field(entry_size, 2)? * field(entry_size + 2, 2)?)
    };
    let segments = if field(56, 2)? > 0 { end(32, 54)? } else { 0 };
    Some(segments.max(end(40, 58)?) <= image.len() as u64)
}

impl Display for Custom {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let list = |types: &[TensorType]| TensorType::list(&Vec::from_iter(types));
        let (operands, results) = (list(&self.operands), list(&self.results));
        write!(f, "{} ({operands}) -> ({results}), from {}", self.entry, self.format.name())?;
        self.format.shape().map_or(Ok(()), |LaunchShape { grid, block, shared_bytes }| {
            write!(f, ", grid {grid:?}, block {block:?}, {shared_bytes} bytes of shared memory")
        })
    }
}
