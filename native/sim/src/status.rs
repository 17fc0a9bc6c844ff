//! The driver's result codes, with their names and descriptions.

use std::ffi::CStr;

/// A `CUresult` other than success. It is open: any code can be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

pub type Outcome<T = ()> = Result<T, Status>;

impl Status {
    /// The call must wait for work that cannot run yet. No caller sees it: a query turns it into
    /// `NOT_READY`, and any other call is made again. So a call waits before it changes anything.
    pub const BLOCKED: Status = Status(0);
}

macro_rules! statuses {
    ($($code:literal $name:ident $text:literal)*) => {
        // Some codes are only ever injected by number.
        #[allow(dead_code)]
        impl Status {
            $(pub const $name: Status = Status($code);)*
        }

        const TABLE: &[(u32, &str, &CStr)] = &[
            (0, "CUDA_SUCCESS\0", c"no error"),
            $(($code, concat!("CUDA_ERROR_", stringify!($name), "\0"), $text),)*
        ];
    };
}

statuses! {
    1 INVALID_VALUE c"invalid argument"
    2 OUT_OF_MEMORY c"out of memory"
    3 NOT_INITIALIZED c"initialization error"
    4 DEINITIALIZED c"driver shutting down"
    34 STUB_LIBRARY c"CUDA driver is a stub library"
    46 DEVICE_UNAVAILABLE c"device is busy or unavailable"
    100 NO_DEVICE c"no CUDA-capable device is detected"
    101 INVALID_DEVICE c"invalid device ordinal"
    200 INVALID_IMAGE c"device kernel image is invalid"
    201 INVALID_CONTEXT c"invalid device context"
    205 MAP_FAILED c"mapping of buffer object failed"
    209 NO_BINARY_FOR_GPU c"no kernel image suits the device"
    214 ECC_UNCORRECTABLE c"uncorrectable ECC error"
    217 PEER_ACCESS_UNSUPPORTED c"peer access is not supported between these two devices"
    218 INVALID_PTX c"a PTX JIT compilation failed"
    221 JIT_COMPILER_NOT_FOUND c"PTX JIT compiler library not found"
    222 UNSUPPORTED_PTX_VERSION c"the PTX is newer than the driver"
    223 JIT_COMPILATION_DISABLED c"PTX JIT compilation was disabled"
    304 OPERATING_SYSTEM c"an operating system call failed"
    400 INVALID_HANDLE c"invalid resource handle"
    500 NOT_FOUND c"named symbol not found"
    600 NOT_READY c"device not ready"
    700 ILLEGAL_ADDRESS c"an illegal memory access was encountered"
    701 LAUNCH_OUT_OF_RESOURCES c"too many resources requested for launch"
    702 LAUNCH_TIMEOUT c"the launch timed out"
    704 PEER_ACCESS_ALREADY_ENABLED c"peer access is already enabled"
    709 CONTEXT_IS_DESTROYED c"context is destroyed"
    710 ASSERT c"device-side assert triggered"
    714 HARDWARE_STACK_ERROR c"hardware stack error"
    715 ILLEGAL_INSTRUCTION c"an illegal instruction was encountered"
    716 MISALIGNED_ADDRESS c"misaligned address"
    717 INVALID_ADDRESS_SPACE c"operation not supported on this address space"
    718 INVALID_PC c"invalid program counter"
    719 LAUNCH_FAILED c"unspecified launch failure"
    799 FUTURE_FAULT c"a kernel fault that no released driver reports"
    801 NOT_SUPPORTED c"operation not supported"
    802 SYSTEM_NOT_READY c"system not yet initialized"
    803 SYSTEM_DRIVER_MISMATCH c"the kernel module does not match the driver library"
    804 COMPAT_NOT_SUPPORTED_ON_DEVICE c"forward compatibility is not supported on this device"
    805 MPS_CONNECTION_FAILED c"the MPS client could not connect"
    806 MPS_RPC_FAILURE c"a call to the MPS server failed"
    807 MPS_SERVER_NOT_READY c"the MPS server takes no new clients"
    808 MPS_MAX_CLIENTS_REACHED c"there are too many MPS clients"
    809 MPS_MAX_CONNECTIONS_REACHED c"there are too many MPS connections"
    810 MPS_CLIENT_TERMINATED c"the MPS server ended this client"
    999 UNKNOWN c"unknown error"
}

/// The name and the description of a code, if the driver knows it.
pub fn describe(code: u32) -> Option<(&'static CStr, &'static CStr)> {
    let (_, name, text) = TABLE.iter().find(|entry| entry.0 == code)?;
    Some((CStr::from_bytes_with_nul(name.as_bytes()).ok()?, text))
}

/// Fails with `status` unless `condition` holds.
pub fn require(condition: bool, status: Status) -> Outcome {
    if condition { Ok(()) } else { Err(status) }
}
