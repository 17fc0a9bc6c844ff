//! The JIT: compiles a run of elementwise operations to one SIMD loop, so that intermediate values
//! stay in registers and do not go through L1.
//!
//! `select` is instruction selection, into the SSA form of `nodes`. `allocate` unrolls and
//! allocates registers, with `sums` for accumulators. `x86` and `neon` are the assemblers, and `pages`
//! makes their output executable. `check` proves each operation on first use.
//!
//! A loop gives the bits that the loops of `simd` give, NaN payloads aside: it rounds where they
//! do, and takes its functions from `rexla-math` too. So it never matters to a result which of them
//! ran.

mod allocate;
mod assembler;
mod check;
#[cfg(test)]
mod disassembly_tests;
mod neon;
mod nodes;
mod pages;
mod select;
mod sums;
mod x86;

use std::sync::LazyLock;

use rexla_ir::DType;
use smallvec::SmallVec;

pub(crate) use select::is_transcendental;

use crate::Level;
use crate::simd::{CACHE_LINE, Operation};
use assembler::Assembler;
pub(crate) use pages::Pages;

/// Whether the user lets code be generated.
pub(crate) fn is_wanted() -> bool {
    static WANTED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("REXLA_CPU_INTERPRET").is_none_or(|value| value != "1"));
    *WANTED
}

/// Whether loops are generated for a level.
pub(crate) fn is_enabled(level: Level) -> bool {
    level != Level::Baseline && is_wanted()
}

/// The lane width at which the JIT does the operation, or `None` to leave it to the interpreter.
pub(crate) fn lane_bytes(level: Level, operation: Operation) -> Option<usize> {
    select::lane_bytes(operation).filter(|&bytes| check::is_proven(level, operation, bytes))
}

/// How many sums of a type one loop can hold. Derived: each takes two cache lines of registers, and
/// together they take at most eight.
pub(crate) fn max_sums(level: Level, dtype: DType) -> usize {
    let fits = assembler(level).machine().vector_bytes / 16;
    if dtype.bytes() >= 4 && check::is_sum_proven(level, dtype) { fits } else { 0 }
}

fn assembler(level: Level) -> Box<dyn Assembler> {
    match level {
        Level::Neon => Box::new(neon::Neon::default()),
        _ => Box::new(x86::X86::new(level.has_avx512())),
    }
}

/// A cache line of a loop's constants, each of which fills a vector.
#[repr(C, align(64))]
struct Constant([u64; 8]);

/// One value of a [`Body`].
#[derive(Clone, Debug)]
pub(crate) enum Term {
    Const(u64),
    /// The lanes of a stream, or if `repeats` the chunk of equal lanes that starts each of its rows.
    Read {
        stream: usize,
        repeats: bool,
        /// Whether it is an `f32` that was widened from a `bf16`.
        is_widened: bool,
    },
    /// Prefetches a stream, which need not be valid. It has no value.
    Prefetch(usize),
    /// Adds up each row of an earlier statement, into a cache line of partial sums in a stream. The order
    /// is that of [`crate::simd::reduce_fn`], which gives the same bits from those as from the terms.
    /// It has no value.
    Sum {
        terms: usize,
        stream: usize,
        dtype: DType,
    },
    /// Its operands are earlier statements.
    Apply(Operation, SmallVec<[usize; 3]>),
}

#[derive(Clone, Debug)]
pub(crate) struct Statement {
    pub term: Term,
    /// The size of an element.
    pub bytes: usize,
    /// The stream that it is stored to, if anything outside the loop reads it.
    pub written: Option<usize>,
}

/// What a loop does to each lane.
#[derive(Clone, Debug)]
pub(crate) struct Body {
    /// The [`lane_bytes`] of all its operations.
    pub lane_bytes: usize,
    pub statements: Vec<Statement>,
    /// With a [`Term::Sum`], the last is [`Stream::tail_mask`].
    pub streams: usize,
}

/// An operand or a result of a loop: contiguous rows in memory. Generated code knows this layout.
#[repr(C)]
pub(crate) struct Stream {
    pub start: *mut u8,
    /// In bytes.
    pub row_stride: isize,
}

impl Stream {
    /// For rows of `lanes` elements of `bytes`, a stream whose last cache line has all bits set in those
    /// lanes and none in the padding. A loop reads no other part of it.
    pub fn tail_mask(lanes: usize, bytes: usize) -> Self {
        static MASK: [[u8; CACHE_LINE]; 2] = [[u8::MAX; CACHE_LINE], [0; CACHE_LINE]];
        let edge = MASK.as_flattened().as_ptr().wrapping_add(CACHE_LINE);
        Self { start: edge.wrapping_sub(lanes * bytes).cast_mut(), row_stride: 0 }
    }
}

/// The machine code of some bodies.
pub(crate) struct JitCode {
    pages: Pages,
    /// Where each loop starts, and its constants.
    entries: Vec<(usize, Vec<Constant>)>,
    /// The bytes of scratch that a call needs in place of a stack: its [`Stream`]s, and then spill
    /// slots.
    pub workspace: usize,
}

impl JitCode {
    /// `None` if the system gives no executable memory.
    pub fn new(level: Level, bodies: &[Body]) -> Option<Self> {
        let assembler: &mut dyn Assembler = &mut *assembler(level);
        let (machine, mut workspace) = (assembler.machine(), 0);
        let entry = |body: &Body| {
            let (start, nodes) = (assembler.code().len(), select::nodes(machine, body));
            workspace = workspace.max(allocate::function(assembler, &nodes, body));
            let words = machine.vector_bytes / size_of::<u64>();
            let line = |own: &[u64]| {
                Constant(std::array::from_fn(|at| own[(at / words).min(own.len() - 1)]))
            };
            (start, nodes.constants.chunks(8 / words).map(line).collect())
        };
        let entries = bodies.iter().map(entry).collect();
        Some(Self { pages: Pages::new(assembler.code())?, entries, workspace })
    }

    /// Runs a loop over `rows` rows of `lanes`, and leaves the workspace undefined.
    ///
    /// # Safety
    /// The processor has the level. There is a row, and `lanes` is at least a chunk, or with a sum whole
    /// cache lines. The workspace has its size and starts with the body's streams, which are valid for
    /// those lanes. One that is written is apart from all others.
    pub unsafe fn call(&self, number: usize, workspace: *mut Stream, rows: usize, lanes: usize) {
        // The code takes its arguments as System V does, on Windows too.
        #[cfg(target_arch = "x86_64")]
        type Function = unsafe extern "sysv64" fn(*mut Stream, *const Constant, usize, usize);
        #[cfg(not(target_arch = "x86_64"))]
        type Function = unsafe extern "C" fn(*mut Stream, *const Constant, usize, usize);
        let (start, constants) = &self.entries[number];
        // SAFETY: a function of this signature starts there, and the rest is the caller's promise.
        unsafe {
            let function: Function = std::mem::transmute(self.pages.start().add(*start));
            function(workspace, constants.as_ptr(), rows, lanes)
        }
    }
}
