//! Why CUDA does not work, and what to do about it. Errors and the doctor share these words.

use std::fmt;

macro_rules! causes {
    ($($cause:ident $name:literal: $meaning:literal, $remedy:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Cause {
            $($cause,)*
        }

        impl Cause {
            /// A name for programs to match on. It never changes.
            pub fn name(self) -> &'static str {
                match self { $(Self::$cause => $name,)* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Self::$cause => $meaning,)* }
            }

            pub fn remedy(self) -> &'static str {
                match self { $(Self::$cause => $remedy,)* }
            }
        }
    };
}

causes! {
    NoDriver "no_driver":
        "no NVIDIA driver is installed",
        "to use a GPU, install driver 470 or newer, or start the container with `--gpus all`; the \
         CUDA toolkit is not needed";
    StubLibrary "stub_library":
        "the library that was loaded is the CUDA toolkit's stub and not the driver",
        "take the toolkit's stubs folder off LD_LIBRARY_PATH, and remove any libcuda.so.1 that \
         links into it";
    DamagedLibrary "damaged_library":
        "the driver's library is damaged or incomplete",
        "install the NVIDIA driver again";
    DriverTooOld "driver_too_old":
        "the driver is too old",
        "update it to 470 or newer";
    CardTooOld "card_too_old":
        "the card is too old",
        "use a card of compute capability 5.0 or newer, or the CPU";
    ModuleMismatch "module_mismatch":
        "the driver's library does not match its kernel module",
        "reboot if the driver was just updated; in a container, use the host's library and not one \
         installed in the image";
    CompatUnsupported "compat_unsupported":
        "the forward-compatibility library in use does not support this card",
        "take cuda-compat off the library path";
    NoJitLibrary "no_jit_library":
        "the driver's PTX compiler, libnvidia-ptxjitcompiler, is missing",
        "a container must mount it, as the NVIDIA Container Toolkit does when \
         NVIDIA_DRIVER_CAPABILITIES includes `compute`; on a host, install the driver again";
    JitDisabled "jit_disabled":
        "the driver's PTX compiler is turned off",
        "unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT before the VM starts";
    HiddenCards "hidden_cards":
        "no card is visible, and CUDA_VISIBLE_DEVICES is set",
        "unset it, or list cards that `nvidia-smi -L` shows, before the VM starts";
    NoCard "no_card":
        "no card is visible",
        "check that `nvidia-smi` shows one and, in a container, that it was given one";
    MemoryTaken "memory_taken":
        "the card has too little free memory",
        "stop what holds it (`nvidia-smi` lists the processes) or use another card";
    CardBusy "card_busy":
        "the card is held by another process, or its compute mode forbids use",
        "stop that process, or set the mode with `nvidia-smi -c DEFAULT`";
    MpsUnreachable "mps_unreachable":
        "the Multi-Process Service does not answer",
        "restart nvidia-cuda-mps-control, or stop it to run without it; a container needs the \
         host's CUDA_MPS_PIPE_DIRECTORY and `--ipc=host`";
    MpsNotReady "mps_not_ready":
        "the Multi-Process Service takes no new clients now",
        "try again once it has started, or once the clients that a fault hit or that another user \
         runs have exited; its server.log says which";
    MpsFull "mps_full":
        "the Multi-Process Service has as many clients or connections as the card allows",
        "stop one of its clients, or lower their CUDA_DEVICE_MAX_CONNECTIONS";
    MpsTerminated "mps_terminated":
        "the Multi-Process Service has ended this client, so the GPU is lost to this process",
        "restart the VM to use it again; the service's server.log says why";
    SystemNotReady "system_not_ready":
        "a service that the driver needs is not running",
        "start nvidia-fabricmanager, in the same version as the driver";
    CodeRefused "code_refused":
        "the driver refused Rexla's code",
        "report this as a bug in Rexla, with the output of `mix rexla.doctor`";
    ContextLost "context_lost":
        "the GPU is lost to this process",
        "restart the VM to use it again";
    KernelHung "kernel_hung":
        "a kernel did not finish, so the GPU is lost to this process",
        "restart the VM to use it again";
    Unexplained "driver_error":
        "the driver failed",
        "if it goes on, look for NVRM lines in the kernel's log; after a suspend, reloading the \
         nvidia_uvm module often helps";
}

impl Cause {
    /// Whether no later call of the process can succeed.
    pub(crate) fn loses_cuda(self) -> bool {
        matches!(self, Self::ContextLost | Self::KernelHung | Self::MpsTerminated)
    }

    /// The cause of a driver that sees no card.
    pub(crate) fn of_no_card() -> Self {
        match std::env::var_os("CUDA_VISIBLE_DEVICES") {
            Some(_) => Self::HiddenCards,
            None => Self::NoCard,
        }
    }
}

/// A cause, and the evidence for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub cause: Cause,
    pub detail: String,
}

impl Problem {
    pub(crate) fn new(cause: Cause, detail: impl ToString) -> Self {
        Self { cause, detail: detail.to_string() }
    }

    /// For a failure that freeing buffers would not cure, even if it is for lack of memory.
    pub(crate) fn into_device_error(self) -> rexla_runtime::Error {
        rexla_runtime::Error::Device(self.to_string())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. Remedy: {}", self.cause.meaning(), self.detail, self.cause.remedy())
    }
}

impl From<Problem> for rexla_runtime::Error {
    fn from(problem: Problem) -> Self {
        match problem.cause {
            Cause::MemoryTaken => {
                tracing::debug!("{}", problem.detail);
                Self::DRIVER_OUT_OF_MEMORY
            }
            _ => problem.into_device_error(),
        }
    }
}

/// Why there is no [`Driver`](crate::Driver).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unavailable {
    /// None is installed, which is normal on a machine with no NVIDIA card.
    NoDriver,
    /// One is installed and does not work.
    Unusable(Problem),
}

impl Unavailable {
    pub fn problem(&self) -> Problem {
        match self {
            Self::NoDriver => {
                Problem::new(Cause::NoDriver, format!("{} not found", crate::library::NAMES[0]))
            }
            Self::Unusable(problem) => problem.clone(),
        }
    }
}

impl From<Problem> for Unavailable {
    fn from(problem: Problem) -> Self {
        Self::Unusable(problem)
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.problem().fmt(f)
    }
}

impl std::error::Error for Unavailable {}
