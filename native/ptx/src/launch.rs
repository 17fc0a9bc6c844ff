//! What the emitter gives a device: PTX modules, and how to launch each.

use std::sync::Arc;

use rexla_ir::DType;

/// The launches that run one kernel or routine, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Emitted {
    pub launches: Vec<Launch>,
    /// The scratch memory that the launches share. Its contents are undefined at the start.
    pub scratch_bytes: u64,
}

impl From<Launch> for Emitted {
    fn from(launch: Launch) -> Self {
        Self { launches: vec![launch], scratch_bytes: 0 }
    }
}

/// A module with one entry point, and its grid.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// A routine's thousands of launches share a few.
    pub text: Arc<str>,
    pub entry: String,
    /// Blocks along x, the only dimension in use. Only a kernel with hundreds of gigabytes of results
    /// has more than a launch allows.
    pub blocks: u64,
    /// The most blocks that may be launched at once. If that is not all of them, the launch is made
    /// several times, with [`Argument::FirstBlock`].
    pub max_blocks: u64,
    /// Threads in a block, along x.
    pub threads: u32,
    /// The registers that each thread must start with, if the kernel uses `setmaxnreg`. With fewer it
    /// waits for ever, and no timeout can end that.
    pub registers: Option<u32>,
    /// Dynamic shared memory. Over 48 KiB the function must opt in before it is launched.
    pub shared_bytes: u32,
    pub arguments: Vec<Argument>,
    /// The multiplications of a tiled GEMM, with those on the padding of its tiles. Otherwise 0.
    pub tile_multiplications: u64,
}

/// The value of one of an entry point's parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    /// The address of the kernel's or the routine's buffer at this position.
    Buffer(usize),
    /// The address of this byte of the scratch memory.
    Scratch(u64),
    Scalar(u64),
    /// For a user's kernel: the address of a buffer plus an offset.
    Within(usize, u64),
    /// For a user's kernel: a value of any size.
    Bytes(Vec<u8>),
    /// The number of blocks in the earlier parts of a launch that is cut up.
    FirstBlock,
    /// The 128-byte TMA descriptor (`CUtensorMap`), which the driver encodes.
    TensorMap(Box<TensorMap>),
}

/// A strided tensor that TMA copies to shared memory in boxes, with zeros past its edges. The lines
/// of a box have 128 bytes, and are swizzled. Each list starts with the contiguous dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMap {
    /// A `Buffer` or a `Scratch`.
    pub base: Argument,
    /// The bytes from there to the first element.
    pub offset: u64,
    /// A 16-bit float, or `f32`, which is rounded to TF32 as it is copied if `rounds`.
    pub dtype: DType,
    pub rounds: bool,
    pub extents: Vec<u64>,
    /// For each dimension but the first.
    pub stride_bytes: Vec<u64>,
    pub box_extents: Vec<u32>,
}
