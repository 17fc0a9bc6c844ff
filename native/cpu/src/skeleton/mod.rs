//! Schedules: the loop nests around tile programs and microkernels, which cut a kernel's domain
//! into tasks and each task into tiles. Tasks write disjoint elements and no sum is split between
//! two, so threads need no synchronisation and change no result.

mod config;
mod estimate;
mod grid;
mod layout;
mod map;
mod map_axes;
mod matrix;
mod partials;
mod passes;
mod product;
mod reduce;
pub(crate) mod relayout;
pub(crate) mod split_k;

use rexla_ir::Kernel;
use rexla_ir::kernel::Skeleton;
use rexla_runtime::{Address, Error, Result};
use rexla_schedule::{Attention, Window};

pub(crate) use config::Config;

use crate::arena::Arena;
use crate::pool::Tasks;
use crate::tile::SingleOp;

/// The most taps that are unrolled, and the most values that their copies of the body may add up to.
/// Guessed.
const MAX_UNROLLED_TAPS: i64 = 16;
const MAX_UNROLLED_VALUES: usize = 512;

/// A contiguous row that is longer than this is faster to transpose and reduce. Guessed.
const MAX_UNROLLED_ROW: i64 = 4;

pub(crate) enum Schedule {
    SingleOp(Box<SingleOp>),
    Map(Box<map::Map>),
    BatchedGemm(Box<product::BatchedGemm>),
    Reduce(Box<reduce::Reduce>),
    BlockedGemm(Box<product::BlockedGemm>),
    Depthwise(Box<product::Depthwise>),
    Attention(Box<product::Attention>),
    GemmChain(Box<product::GemmChain>),
}

impl Schedule {
    /// `kernel` has been verified.
    pub fn new(kernel: &Kernel, config: Config) -> Result<Self> {
        Ok(match kernel.skeleton {
            _ if let Some(map) = unrolled(kernel) => Self::new(&map, config)?,
            Skeleton::Map if let Some(it) = map::single_op(kernel, config) => {
                Self::SingleOp(it.into())
            }
            Skeleton::Map => Self::Map(map::Map::new(kernel, config).into()),
            Skeleton::Contract if let Some(batched) = product::BatchedGemm::new(kernel, config) => {
                Self::BatchedGemm(batched.into())
            }
            Skeleton::Contract if let Some(it) = product::Depthwise::new(kernel, config) => {
                Self::Depthwise(it.into())
            }
            Skeleton::Contract if let Some(it) = product::BlockedGemm::new(kernel, config) => {
                Self::BlockedGemm(it.into())
            }
            Skeleton::Reduce | Skeleton::Rows | Skeleton::Contract => {
                Self::Reduce(reduce::Reduce::new(kernel, config).into())
            }
            Skeleton::Attention => {
                let grouped = Attention::new(kernel).with_groups_as_rows();
                Self::Attention(product::Attention::new(&grouped, config).into())
            }
            Skeleton::GemmChain => Self::GemmChain(product::GemmChain::new(kernel, config).into()),
            other @ (Skeleton::Bundle | Skeleton::Gemv) => {
                return Err(Error::Invalid(format!("the CPU's target asks for no {other} kernel")));
            }
        })
    }

    /// For a stage of a relayout, whose product is laid out for a reduction's tiles.
    pub fn without_gemm(kernel: &Kernel, config: Config) -> Result<Self> {
        match kernel.skeleton {
            Skeleton::Map => Self::new(kernel, config),
            _ => Ok(Self::Reduce(reduce::Reduce::new(kernel, config).into())),
        }
    }

    pub fn tasks(&self) -> usize {
        match self {
            Self::SingleOp(_) => 1,
            Self::Map(map) => map.tasks(),
            Self::BatchedGemm(batched) => batched.tasks(),
            Self::Reduce(reduce) => reduce.tasks(),
            Self::BlockedGemm(product) => product.tasks(),
            Self::Depthwise(depthwise) => depthwise.tasks(),
            Self::Attention(attention) => attention.tasks(),
            Self::GemmChain(chain) => chain.tasks(),
        }
    }

    /// # Safety
    /// The processor has the level, the buffers are as [`rexla_runtime::Program::launch`] needs
    /// them, and no other thread runs the same tasks.
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_in(buffers, tasks, &mut Arena::default()) }
    }

    /// The same in given scratch memory.
    ///
    /// # Safety
    /// As for [`Schedule::run`].
    pub unsafe fn run_in(
        &self,
        buffers: &[Address],
        tasks: Tasks,
        scratch: &mut Arena,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::SingleOp(op) => {
                    tasks.for_each(|_| op.run(buffers));
                    Ok(())
                }
                Self::Map(map) => map.run(buffers, tasks, scratch),
                Self::BatchedGemm(batched) => batched.run(buffers, tasks, scratch),
                Self::Reduce(reduce) => reduce.run(buffers, tasks, scratch),
                Self::BlockedGemm(product) => product.run(buffers, tasks, scratch),
                Self::Depthwise(depthwise) => depthwise.run(buffers, tasks, scratch),
                Self::Attention(attention) => attention.run(buffers, tasks, scratch),
                Self::GemmChain(chain) => chain.run(buffers, tasks, scratch),
            }
        }
    }
}

/// A small window's reduction as a map, if that is faster. Its own tiles would be tiny; a map has
/// full ones, and combines its terms in registers.
fn unrolled(kernel: &Kernel) -> Option<Kernel> {
    let window = Window::of(kernel)?;
    let is_row = |axis| kernel.load_indices().any(|index| index.stride(axis) == Some(1));
    let max = match (kernel.skeleton, &window.taps.axes[..]) {
        (Skeleton::Reduce, &[axis]) if is_row(axis) => MAX_UNROLLED_ROW,
        (Skeleton::Rows, &[axis]) if is_row(axis) => return None,
        (Skeleton::Reduce | Skeleton::Rows, _) => MAX_UNROLLED_TAPS,
        _ => return None,
    };
    let taps = window.taps.extent();
    (taps <= max && taps as usize * kernel.values.len() <= MAX_UNROLLED_VALUES)
        .then(|| window.unrolled())
}

#[cfg(test)]
mod tests {
    use rexla_host::Level;
    use rexla_runtime::Target;

    use super::*;

    #[test]
    fn large_kernels_have_a_task_for_each_of_64_threads() {
        let conv = "%i = transpose %x axes=[0,3,1,2]; %k = transpose %w axes=[3,2,0,1];
            %c = conv %i, %k low=[1,1] high=[1,1]";
        let conv =
            |groups| format!("{conv} feature_groups={groups}; %y = transpose %c axes=[0,2,3,1]");
        let softmax = |of: &str, dims: &str| {
            format!(
                "%m = reduce_max {of} axes=[1]; %n = broadcast %m axes=[0] : f32[{dims}]; %d = subtract {of}, %n
                 %e = exp %d; %t = sum %e axes=[1]; %u = broadcast %t axes=[0] : f32[{dims}]; %p = divide %e, %u"
            )
        };
        let attention = format!(
            "%s = dot %x, %x left=[1] right=[1]; {}; %y = dot %p, %x left=[1] right=[0]",
            softmax("%s", "4096,4096")
        );
        let product = "%y = dot %x, %w left=[1] right=[0]";
        let mut few = Vec::new();
        for (parameters, body) in [
            ("%x: f32[2048,2048]", "%y = tanh %x"),
            ("%x: f32[2048,2048]", "%y = transpose %x"),
            ("%x: f32[2048,2048]", &format!("{}; %y = negate %p", softmax("%x", "2048,2048"))),
            ("%x: f32[4096,4096]", "%y = sum %x axes=[1]"),
            ("%x: f32[4096,4096]", "%y = sum %x axes=[0]"),
            ("%x: f32[4096,4096]", "%y = sum %x axes=[0,1]"),
            ("%x: f32[1024,1024], %w: f32[1024,1024]", product),
            ("%x: f32[8,2048], %w: f32[2048,2048]", product),
            ("%x: f32[1,4096], %w: f32[4096,4096]", product),
            ("%x: f32[4096,4096], %w: f32[4096]", product),
            ("%x: f32[8,56,56,64], %w: f32[3,3,64,64]", &conv(1)),
            ("%x: f32[8,56,56,144], %w: f32[3,3,1,144]", &conv(144)),
            ("%x: f32[4096,64]", &attention),
        ] {
            let text =
                format!("graph main({parameters}) {{\n{}\nreturn %y\n}}", body.replace(';', "\n"));
            let plan =
                rexla_compile::compile(&rexla_ir::syntax::parse(&text).unwrap(), &Target::CPU)
                    .unwrap();
            let config = Config { level: Level::best(), threads: 64, shrink: 1 };
            let tasks = Schedule::new(&plan.kernels[0].kernel, config).unwrap().tasks();
            few.extend((tasks < 64).then(|| format!("{tasks} for {parameters}: {body}")));
        }
        assert_eq!(few, [""; 0]);
    }

    #[test]
    fn only_a_small_map_of_one_operation_skips_the_interpreter() {
        let is_single_op = |dims: &str, last: &str| {
            let body = format!("%y = add %x, %x\n%z = exp %y\nreturn {last}");
            let text = format!("graph main(%x: f32[{dims}]) {{\n{body}\n}}");
            let module = rexla_ir::syntax::parse(&text).unwrap();
            let plan = rexla_compile::compile(&module, &Target::CPU).unwrap();
            let config = Config { level: Level::best(), threads: 1, shrink: 1 };
            matches!(Schedule::new(&plan.kernels[0].kernel, config), Ok(Schedule::SingleOp(_)))
        };
        assert!(["", "5", "7,30", "8192"].iter().all(|dims| is_single_op(dims, "%y")));
        assert!(!is_single_op("8193", "%y") && !is_single_op("5", "%z"));
    }
}
