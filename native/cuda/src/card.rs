//! What the driver says of a card. Asking needs no context, and so takes none of its memory.

use std::ffi::c_int;

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_CLOCK_RATE, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use rexla_ptx::{Family, Gpu};

use crate::api::{Api, text_in};
use crate::cause::Problem;

/// The default on Windows, and shorter than that of an X server.
const WATCHDOG_MILLISECONDS: u64 = 2000;

#[derive(Clone, Debug)]
pub struct Card {
    pub(crate) device: CUdevice,
    pub name: String,
    pub gpu: Gpu,
    /// In bytes.
    pub total_memory: u64,
}

impl Card {
    pub(crate) fn query(api: &Api, cuda: (u32, u32), ordinal: usize) -> Result<Self, Problem> {
        api.usable()?;
        let (mut device, mut memory) = (0, 0);
        let mut name = [0u8; 256];
        // SAFETY: each pointer is valid for a write, and `name` for the length given.
        unsafe {
            api.cuDeviceGet(&mut device, ordinal as c_int)?;
            api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device)?;
            api.cuDeviceTotalMem_v2(&mut memory, device)?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is valid for a write.
            unsafe { api.cuDeviceGetAttribute(&mut value, attribute, device) }
                .map(|()| value as u32)
        };
        let gpu = Gpu {
            capability: (
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            cuda,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            // A card with nothing to opt in to may answer 0.
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                .max(48 << 10),
            max_family: Family::Wgmma,
            watchdog_cycles: match attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? {
                0 => None,
                // The rate is in kHz.
                _ => Some(
                    u64::from(attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?) * WATCHDOG_MILLISECONDS,
                ),
            },
        };
        Ok(Self { device, name: text_in(&name), gpu, total_memory: memory as u64 })
    }
}
