//! A failed driver call, and its likely cause in plain words.

use std::fmt;

use cudarc::driver::sys::CUresult::{self, *};

/// The known codes after which every CUDA call in the process fails.
const FATAL: &[CUresult] = &[
    CUDA_ERROR_ECC_UNCORRECTABLE,
    CUDA_ERROR_NVLINK_UNCORRECTABLE,
    CUDA_ERROR_ILLEGAL_ADDRESS,
    CUDA_ERROR_LAUNCH_TIMEOUT,
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_ASSERT,
    CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUDA_ERROR_MISALIGNED_ADDRESS,
    CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUDA_ERROR_INVALID_PC,
    CUDA_ERROR_LAUNCH_FAILED,
    CUDA_ERROR_EXTERNAL_DEVICE,
];

/// `CUDA_ERROR_DEVICE_UNAVAILABLE`, which is newer than CUDA 11.4.
const DEVICE_UNAVAILABLE: u32 = 46;

const CAUSES: &[(u32, &str)] = &[
    (CUDA_ERROR_OUT_OF_MEMORY as u32, "the card has too little free memory"),
    (
        CUDA_ERROR_STUB_LIBRARY as u32,
        "the library that was loaded is the CUDA toolkit's stub and not the driver; take the stubs \
         folder off the library path",
    ),
    (DEVICE_UNAVAILABLE, "the card is held by another process, or its compute mode forbids use"),
    (
        CUDA_ERROR_NO_DEVICE as u32,
        "no card is visible; check CUDA_VISIBLE_DEVICES and, in a container, that it was given one",
    ),
    (
        CUDA_ERROR_JIT_COMPILER_NOT_FOUND as u32,
        "the driver's PTX compiler, libnvidia-ptxjitcompiler, is missing; a container must mount it",
    ),
    (CUDA_ERROR_UNSUPPORTED_PTX_VERSION as u32, "the driver is too old for this PTX"),
    (
        CUDA_ERROR_JIT_COMPILATION_DISABLED as u32,
        "the driver's PTX compiler is turned off; unset CUDA_DISABLE_PTX_JIT",
    ),
    (
        CUDA_ERROR_LAUNCH_TIMEOUT as u32,
        "a kernel ran for longer than is allowed on a card that drives a display",
    ),
    (CUDA_ERROR_SYSTEM_NOT_READY as u32, "a service such as the fabric manager is not running"),
    (
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH as u32,
        "the driver's library does not match its kernel module; reboot if it was just updated",
    ),
    (
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE as u32,
        "the forward-compatibility library in use does not support this card; take cuda-compat off \
         the library path",
    ),
    (
        CUDA_ERROR_UNKNOWN as u32,
        "the driver gives no cause; after a suspend, reloading the nvidia_uvm module often helps",
    ),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub call: &'static str,
    pub code: u32,
    /// The driver's own name for the code, if it has one.
    pub name: Option<String>,
    /// Whether a harmless call right after it failed with the same code, as it does after a fault.
    pub persists: bool,
}

impl Failure {
    pub fn is(&self, code: CUresult) -> bool {
        self.code == code as u32
    }

    fn loses_context(&self) -> bool {
        FATAL.iter().any(|&code| self.is(code)) || self.persists
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed with CUDA error {}", self.call, self.code)?;
        if let Some(name) = &self.name {
            write!(f, " ({name})")?;
        }
        if let Some((_, cause)) = CAUSES.iter().find(|(code, _)| *code == self.code) {
            write!(f, ": {cause}")?;
        }
        if self.loses_context() {
            f.write_str(". The GPU is lost to this process: restart the VM to use it again")?;
        }
        Ok(())
    }
}

impl From<Failure> for rexla_runtime::Error {
    fn from(failure: Failure) -> Self {
        Self::Device(failure.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(code: u32) -> String {
        Failure { call: "cuInit", code, name: None, persists: false }.to_string()
    }

    #[test]
    fn an_unknown_code_is_named_with_its_call() {
        assert_eq!(message(12345), "cuInit failed with CUDA error 12345");
    }

    #[test]
    fn only_a_fault_asks_for_a_restart() {
        for code in [214, 700, 702, 710, 714, 715, 716, 717, 718, 719] {
            assert!(message(code).contains("restart the VM"), "{code}");
        }
        for code in [1, 2, 218, 701] {
            assert!(!message(code).contains("restart"), "{code}");
        }
    }

    #[test]
    fn set_up_faults_are_explained() {
        for (code, word) in [(34, "stub"), (100, "visible"), (221, "mount"), (803, "not match")] {
            assert!(message(code).contains(word), "{code}");
        }
    }
}
