//! The loops around tile programs: how a kernel's domain is cut into tasks, and each task into
//! tiles. Tasks write disjoint elements, and no sum is split between two of them.

mod grid;
mod layout;
mod map;
mod partials;
mod passes;
mod product;
mod recurrence;
mod reduce;
mod transpose;

use rexla_ir::Kernel;
use rexla_ir::kernel::Skeleton;
use rexla_runtime::{Address, Error, Result};
use rexla_schedule::{Attention, Window};

use crate::Level;
use crate::pool::Tasks;
use crate::scratch::Scratch;

/// Operands smaller than this are likely to be in the second cache already.
const CACHED_BYTES: usize = 512 << 10;

/// The most taps that are unrolled, and the most values that their copies of the body may add up to.
/// Guessed.
const UNROLLED_TAPS: i64 = 16;
const UNROLLED_VALUES: usize = 512;

/// A window of one axis that is longer than this is faster to transpose and fold. Guessed.
const UNROLLED_ROW: i64 = 4;

/// A position along each of a kernel's axes.
type Point = smallvec::SmallVec<[i64; 8]>;

/// What a schedule is made for.
#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub level: Level,
    /// Guides how finely a kernel is cut, and changes no result.
    pub threads: usize,
    /// Divides each size that was chosen to suit a cache. It is 1 except in stress mode.
    pub shrink: usize,
}

impl Config {
    fn sized(self, size: usize) -> usize {
        (size / self.shrink).max(1)
    }

    /// Whether a kernel reads more than `caches` times what is likely to be in cache already.
    fn overflows_cache(self, kernel: &Kernel, caches: u64) -> bool {
        kernel.bytes_read() >= caches * self.sized(CACHED_BYTES) as u64
    }
}

pub(crate) enum Schedule {
    Map(Box<map::Map>),
    Transpose(Box<transpose::Transpose>),
    Batch(Box<product::Batch>),
    Loop(Box<recurrence::Loop>),
    Reduce(Box<reduce::Reduce>),
    Product(Box<product::Product>),
    Phases(Box<product::Phases>),
    Window(Box<product::Window>),
    Attention(Box<product::Attention>),
}

impl Schedule {
    /// `kernel` has been verified.
    pub fn new(kernel: &Kernel, config: Config) -> Result<Self> {
        Ok(match kernel.skeleton {
            _ if let Some(map) = unrolled(kernel) => Self::new(&map, config)?,
            Skeleton::Map if let Some(it) = transpose::Transpose::new(kernel, config) => {
                Self::Transpose(it.into())
            }
            Skeleton::Map => Self::Map(map::Map::new(kernel, config).into()),
            Skeleton::Loop => Self::Loop(recurrence::Loop::new(kernel, config).into()),
            Skeleton::Contract if let Some(batch) = product::Batch::new(kernel, config) => {
                Self::Batch(batch.into())
            }
            Skeleton::Contract if let Some(window) = product::Window::new(kernel, config) => {
                Self::Window(window.into())
            }
            Skeleton::Contract if let Some(it) = product::Phases::new(kernel, config) => {
                Self::Phases(it.into())
            }
            Skeleton::Contract if let Some(it) = product::Product::new(kernel, config) => {
                Self::Product(it.into())
            }
            Skeleton::Reduce | Skeleton::Rows | Skeleton::Contract => {
                Self::Reduce(reduce::Reduce::new(kernel, config).into())
            }
            Skeleton::Attention => {
                let grouped = Attention::new(kernel).with_groups_as_rows();
                Self::Attention(product::Attention::new(&grouped, config).into())
            }
            other @ Skeleton::Bundle => {
                return Err(Error::Invalid(format!("the CPU's target asks for no {other} kernel")));
            }
        })
    }

    pub fn tasks(&self) -> usize {
        match self {
            Self::Map(map) => map.tasks(),
            Self::Transpose(transpose) => transpose.tasks(),
            Self::Batch(batch) => batch.tasks(),
            Self::Loop(trips) => trips.tasks(),
            Self::Reduce(reduce) => reduce.tasks(),
            Self::Product(product) => product.tasks(),
            Self::Phases(phases) => phases.tasks(),
            Self::Window(window) => window.tasks(),
            Self::Attention(attention) => attention.tasks(),
        }
    }

    /// # Safety
    /// The processor has the level, the buffers are as [`rexla_runtime::Program::launch`] needs
    /// them, and no other thread runs the same tasks.
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_in(buffers, tasks, &mut Scratch::default()) }
    }

    /// The same in given scratch memory.
    ///
    /// # Safety
    /// As for [`Schedule::run`].
    pub unsafe fn run_in(
        &self,
        buffers: &[Address],
        tasks: Tasks,
        scratch: &mut Scratch,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Map(map) => map.run(buffers, tasks, scratch),
                Self::Transpose(transpose) => transpose.run(buffers, tasks, scratch),
                Self::Batch(batch) => batch.run(buffers, tasks, scratch),
                Self::Loop(trips) => trips.run(buffers, tasks, scratch),
                Self::Reduce(reduce) => reduce.run(buffers, tasks, scratch),
                Self::Product(product) => product.run(buffers, &mut { tasks }, scratch),
                Self::Phases(phases) => phases.run(buffers, tasks, scratch),
                Self::Window(window) => window.run(buffers, tasks, scratch),
                Self::Attention(attention) => attention.run(buffers, tasks, scratch),
            }
        }
    }
}

/// A small window's reduction as a map, if that is faster. Its own tiles would be tiny; a map has full
/// ones, and joins its terms in registers.
fn unrolled(kernel: &Kernel) -> Option<Kernel> {
    let window = Window::of(kernel)?;
    let most = match (kernel.skeleton, window.taps.axes.len()) {
        (Skeleton::Reduce | Skeleton::Rows, 2..) => UNROLLED_TAPS,
        (Skeleton::Reduce, _) => UNROLLED_ROW,
        _ => return None,
    };
    let taps = window.taps.extent();
    (taps <= most && taps as usize * kernel.values.len() <= UNROLLED_VALUES)
        .then(|| window.unrolled())
}
