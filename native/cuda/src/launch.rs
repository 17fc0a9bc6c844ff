//! The launches of one kernel, routine or custom call.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{from_mut, null_mut, without_provenance_mut};
use std::sync::Arc;

use cudarc::driver::sys::CUDA_KERNEL_NODE_PARAMS;
use cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_NUM_REGS,
};
use rexla_ir::custom::LaunchShape;
use rexla_ptx::{Argument, Emitted};
use rexla_runtime::{Address, Error, Program, Result};
use smallvec::SmallVec;

use crate::api::{Api, TensorMap};
use crate::cause::Problem;
use crate::module::Module;

/// Values of `CUtensorMapDataType`.
const UINT16: c_uint = 1;
const UINT32: c_uint = 2;
const TFLOAT32: c_uint = 11;

/// Values of the other enums of `cuTensorMapEncodeTiled`.
const INTERLEAVE_NONE: c_uint = 0;
const SWIZZLE_128B: c_uint = 3;
const L2_PROMOTION_128B: c_uint = 2;
const FILL_WITH_ZEROS: c_uint = 0;

pub(crate) struct Launches {
    pub launches: Vec<Arc<Launch>>,
    scratch_bytes: u64,
}

/// A module with one grid and its arguments. Kernels of many sizes share a module.
pub(crate) struct Launch {
    module: Arc<Module>,
    grid: [u64; 3],
    block: [u32; 3],
    shared_bytes: u32,
    arguments: Vec<Argument>,
}

impl Launches {
    /// `module` compiles or finds the module of a launch.
    pub fn new(
        emitted: Emitted,
        module: impl Fn(&rexla_ptx::Launch) -> Result<Arc<Module>>,
    ) -> Result<Self> {
        let mut launches = Vec::new();
        for launch in emitted.launches {
            let module = module(&launch)?;
            prepare(&module, &launch)?;
            module.context.reserve_local_memory(&module)?;
            let rexla_ptx::Launch { blocks, threads, shared_bytes, .. } = launch;
            // Blocks are numbered in 32 bits, so a larger grid stays whole and is refused.
            let each = if i32::try_from(blocks).is_ok() { launch.max_blocks } else { blocks };
            for first in (0..blocks.max(1)).step_by(each.max(1) as usize) {
                let fill = |argument: &Argument| match argument {
                    Argument::FirstBlock => Argument::Scalar(first),
                    other => other.clone(),
                };
                let arguments = launch.arguments.iter().map(fill).collect();
                launches.push(Arc::new(Launch {
                    module: module.clone(),
                    grid: [each.min(blocks - first), 1, 1],
                    block: [threads, 1, 1],
                    shared_bytes,
                    arguments,
                }));
            }
        }
        Ok(Self { launches, scratch_bytes: emitted.scratch_bytes })
    }
}

/// Gives the function its shared memory, and refuses it if it would wait for registers for ever.
fn prepare(module: &Module, launch: &rexla_ptx::Launch) -> Result<()> {
    if let Some(assumed) = launch.registers {
        let given = module.attribute(CU_FUNC_ATTRIBUTE_NUM_REGS)?;
        if given != assumed {
            return Err(Error::Device(format!(
                "the driver gave {} {given} registers a thread, and its setmaxnreg assumes {assumed}",
                launch.entry
            )));
        }
    }
    if launch.shared_bytes > 0 {
        // SAFETY: the function is loaded. Launches that share a text share this size too.
        unsafe {
            module.context.enter()?.cuFuncSetAttribute(
                module.function.0,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                launch.shared_bytes as c_int,
            )
        }?;
    }
    Ok(())
}

impl Program for Launches {
    fn scratch_bytes(&self) -> u64 {
        self.scratch_bytes
    }

    fn is_queued(&self) -> bool {
        // The refusal of a larger grid should reach the caller at once.
        self.launches.iter().all(|launch| i32::try_from(launch.grid[0]).is_ok())
    }

    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        self.launches.iter().try_for_each(|launch| unsafe { launch.enqueue(buffers) })
    }
}

impl Launch {
    pub fn new(module: Arc<Module>, shape: LaunchShape, arguments: Vec<Argument>) -> Self {
        let LaunchShape { grid, block, shared_bytes } = shape;
        Self { module, grid: grid.map(u64::from), block, shared_bytes, arguments }
    }

    /// # Safety
    /// As for [`Program::launch`].
    pub unsafe fn enqueue(&self, buffers: &[Address]) -> Result<()> {
        let stream = self.module.context.stream.0;
        // SAFETY: the call is whole, and the caller vouches for the buffers.
        self.with_call(buffers, |api, call| unsafe {
            api.cuLaunchKernel(
                call.func,
                call.gridDimX,
                call.gridDimY,
                call.gridDimZ,
                call.blockDimX,
                call.blockDimY,
                call.blockDimZ,
                call.sharedMemBytes,
                stream,
                call.kernelParams,
                call.extra,
            )
        })
    }

    /// Whether it would be given other values for these two lists of buffers.
    pub fn differs(&self, one: &[Address], other: &[Address]) -> bool {
        one != other && self.arguments.iter().any(|it| value(it, one) != value(it, other))
    }

    /// Describes the launch to `give`. Each parameter has a value of its size until that returns.
    pub fn with_call(
        &self,
        buffers: &[Address],
        give: impl FnOnce(&Api, &CUDA_KERNEL_NODE_PARAMS) -> std::result::Result<(), Problem>,
    ) -> Result<()> {
        let Module { context, function, .. } = &*self.module;
        // Not refused earlier, since the results of such a kernel run out of memory before this.
        let blocks = i32::try_from(self.grid[0]).map_err(|_| {
            Error::Invalid(format!("a kernel of {} blocks is too large to launch", self.grid[0]))
        })?;
        let api = context.enter()?;
        let mut values: SmallVec<[u64; 16]> = SmallVec::new();
        let mut maps: SmallVec<[TensorMap; 2]> = SmallVec::new();
        for argument in &self.arguments {
            values.push(value(argument, buffers));
            if let Argument::TensorMap(map) = argument {
                maps.push(encode(api, map, value(argument, buffers))?);
            }
        }
        let mut maps = maps.iter_mut();
        let pointer = |(argument, value): (&Argument, &mut u64)| match argument {
            Argument::TensorMap(_) => maps.next().map_or(null_mut(), |map| from_mut(map).cast()),
            Argument::Bytes(bytes) => bytes.as_ptr().cast_mut().cast(),
            _ => from_mut(value).cast(),
        };
        let mut parameters: SmallVec<[*mut c_void; 16]> =
            self.arguments.iter().zip(&mut values).map(pointer).collect();
        let call = CUDA_KERNEL_NODE_PARAMS {
            func: function.0,
            gridDimX: blocks as c_uint,
            gridDimY: self.grid[1] as c_uint,
            gridDimZ: self.grid[2] as c_uint,
            blockDimX: self.block[0],
            blockDimY: self.block[1],
            blockDimZ: self.block[2],
            sharedMemBytes: self.shared_bytes,
            kernelParams: parameters.as_mut_ptr(),
            extra: null_mut(),
        };
        Ok(give(api, &call)?)
    }
}

/// For a tensor map, the address of its first element. Bytes never change, and count as 0.
fn value(argument: &Argument, buffers: &[Address]) -> u64 {
    match *argument {
        Argument::Buffer(at) => buffers[at],
        Argument::Scratch(offset) => buffers[buffers.len() - 1] + offset,
        Argument::Scalar(value) => value,
        Argument::Within(at, offset) => buffers[at] + offset,
        Argument::Bytes(_) => 0,
        Argument::FirstBlock => unreachable!("each launch has been given its own"),
        Argument::TensorMap(ref map) => value(&map.base, buffers) + map.offset,
    }
}

/// A map holds its tensor's address, so each launch makes its own. The card takes no part in that.
fn encode(api: &Api, map: &rexla_ptx::TensorMap, address: Address) -> Result<TensorMap> {
    let data_type = match map.dtype.bytes() {
        2 => UINT16,
        _ if map.rounds => TFLOAT32,
        _ => UINT32,
    };
    let mut encoded = TensorMap::default();
    let steps: SmallVec<[u32; 5]> = map.extents.iter().map(|_| 1).collect();
    // SAFETY: the emitter gives each list an entry for each dimension, and the strides one fewer.
    unsafe {
        api.cuTensorMapEncodeTiled(
            &mut encoded,
            data_type,
            map.extents.len() as c_uint,
            without_provenance_mut(address as usize),
            map.extents.as_ptr(),
            map.stride_bytes.as_ptr(),
            map.box_extents.as_ptr(),
            steps.as_ptr(),
            INTERLEAVE_NONE,
            SWIZZLE_128B,
            L2_PROMOTION_128B,
            FILL_WITH_ZEROS,
        )
    }?;
    Ok(encoded)
}
