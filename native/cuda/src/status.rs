//! The cause that the code of a failed driver call points to.

use cudarc::driver::sys::CUcomputemode::*;
use cudarc::driver::sys::CUresult::*;

use crate::cause::{Cause, Problem};

/// `CUDA_ERROR_DEVICE_UNAVAILABLE`, which is newer than CUDA 11.4.
const DEVICE_UNAVAILABLE: u32 = 46;
/// `CUDA_ERROR_MPS_CLIENT_TERMINATED`, which is too.
const MPS_CLIENT_TERMINATED: u32 = 810;

const CAUSES: &[(Cause, &[u32])] = &[
    (Cause::MemoryTaken, &[CUDA_ERROR_OUT_OF_MEMORY as u32]),
    (Cause::StubLibrary, &[CUDA_ERROR_STUB_LIBRARY as u32]),
    (Cause::CardBusy, &[DEVICE_UNAVAILABLE]),
    (Cause::MpsTerminated, &[MPS_CLIENT_TERMINATED]),
    (Cause::NoJitLibrary, &[CUDA_ERROR_JIT_COMPILER_NOT_FOUND as u32]),
    (Cause::JitDisabled, &[CUDA_ERROR_JIT_COMPILATION_DISABLED as u32]),
    (Cause::SystemNotReady, &[CUDA_ERROR_SYSTEM_NOT_READY as u32]),
    (Cause::ModuleMismatch, &[CUDA_ERROR_SYSTEM_DRIVER_MISMATCH as u32]),
    (Cause::CompatUnsupported, &[CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE as u32]),
    (
        Cause::CodeRefused,
        &[
            CUDA_ERROR_INVALID_IMAGE as u32,
            CUDA_ERROR_NO_BINARY_FOR_GPU as u32,
            CUDA_ERROR_INVALID_PTX as u32,
            CUDA_ERROR_UNSUPPORTED_PTX_VERSION as u32,
            CUDA_ERROR_INVALID_SOURCE as u32,
        ],
    ),
    (
        Cause::ContextLost,
        &[
            CUDA_ERROR_ECC_UNCORRECTABLE as u32,
            CUDA_ERROR_NVLINK_UNCORRECTABLE as u32,
            CUDA_ERROR_ILLEGAL_ADDRESS as u32,
            CUDA_ERROR_LAUNCH_TIMEOUT as u32,
            CUDA_ERROR_CONTEXT_IS_DESTROYED as u32,
            CUDA_ERROR_ASSERT as u32,
            CUDA_ERROR_HARDWARE_STACK_ERROR as u32,
            CUDA_ERROR_ILLEGAL_INSTRUCTION as u32,
            CUDA_ERROR_MISALIGNED_ADDRESS as u32,
            CUDA_ERROR_INVALID_ADDRESS_SPACE as u32,
            CUDA_ERROR_INVALID_PC as u32,
            CUDA_ERROR_LAUNCH_FAILED as u32,
            CUDA_ERROR_EXTERNAL_DEVICE as u32,
        ],
    ),
];

/// The causes of codes that a running client may also get for good, when its server has died.
const CAUSES_UNLESS_LOST: &[(Cause, &[u32])] = &[
    (
        Cause::MpsUnreachable,
        &[CUDA_ERROR_MPS_CONNECTION_FAILED as u32, CUDA_ERROR_MPS_RPC_FAILURE as u32],
    ),
    (Cause::MpsNotReady, &[CUDA_ERROR_MPS_SERVER_NOT_READY as u32]),
    (
        Cause::MpsFull,
        &[CUDA_ERROR_MPS_MAX_CLIENTS_REACHED as u32, CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED as u32],
    ),
];

/// What a query of a stream may answer when nothing has faulted.
const INNOCENT: [u32; 3] = [
    CUDA_ERROR_NOT_INITIALIZED as u32,
    CUDA_ERROR_INVALID_CONTEXT as u32,
    CUDA_ERROR_NOT_READY as u32,
];

impl Problem {
    /// `name` is the driver's own for the code. `probe` makes a harmless call and gives its code: a
    /// fault that is not known here shows by failing that too.
    pub(crate) fn of_call(
        call: &str,
        code: u32,
        name: Option<String>,
        probe: impl FnOnce() -> u32,
    ) -> Self {
        let starting = call == "cuInit";
        let look_up = |table: &[(Cause, &[u32])]| {
            table.iter().find(|(_, codes)| codes.contains(&code)).map(|entry| entry.0)
        };
        let cause = match look_up(CAUSES) {
            Some(cause) => cause,
            None if code == CUDA_ERROR_NO_DEVICE as u32 => Cause::of_no_card(),
            // The answer to a list that names a card twice.
            None if starting && code == CUDA_ERROR_INVALID_DEVICE as u32 => Cause::of_no_card(),
            None if !starting && !INNOCENT.contains(&code) && probe() == code => Cause::ContextLost,
            None => look_up(CAUSES_UNLESS_LOST).unwrap_or(Cause::Unexplained),
        };
        let mut detail = format!("{call} failed with CUDA error {code}");
        detail.extend(name.map(|name| format!(" ({name})")));
        if code == CUDA_ERROR_LAUNCH_TIMEOUT as u32 {
            detail +=
                ", as a kernel ran for longer than is allowed on a card that drives a display";
        }
        Self { cause, detail }
    }

    /// A refused context, in the light of the card's `CUcomputemode`. The driver's code does not
    /// tell: it is 999 for a prohibited card, and was 101 for an exclusive one that is taken.
    pub(crate) fn in_compute_mode(self, mode: u32) -> Self {
        let mode = match mode {
            _ if !matches!(self.cause, Cause::Unexplained | Cause::CardBusy) => return self,
            _ if mode == CU_COMPUTEMODE_PROHIBITED as u32 => "PROHIBITED",
            _ if mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS as u32 => "EXCLUSIVE_PROCESS",
            _ => return self,
        };
        Self::new(Cause::CardBusy, format!("its mode is {mode}, and {}", self.detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(call: &str, code: u32, probed: u32) -> String {
        Problem::of_call(call, code, None, || probed).to_string()
    }

    #[test]
    fn an_unknown_code_is_named_with_its_call() {
        assert!(message("cuInit", 12345, 0).contains("cuInit failed with CUDA error 12345."));
    }

    #[test]
    fn only_a_fault_asks_for_a_restart() {
        let restarts = |call, code, probed| message(call, code, probed).contains("restart the VM");
        for code in [214, 700, 702, 710, 714, 715, 716, 717, 718, 719] {
            assert!(restarts("cuLaunchKernel", code, 0), "{code}");
        }
        for code in [1, 2, 218, 701, 799] {
            assert!(!restarts("cuLaunchKernel", code, 0), "{code}");
        }
        assert!(restarts("cuLaunchKernel", 799, 799));
        assert!(!restarts("cuInit", 999, 999));
        assert!(!restarts("cuCtxSetCurrent", 201, 201));
    }

    #[test]
    fn set_up_faults_are_explained() {
        for (code, word) in [(34, "stub"), (100, "visible"), (221, "mount"), (803, "not match")] {
            assert!(message("cuInit", code, 3).contains(word), "{code}");
        }
    }
}
