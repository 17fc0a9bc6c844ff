//! Runs one kernel with given options, in allocations of exactly each buffer's size.

use std::ffi::{CStr, c_char};

use libloading::Library;
use parking_lot::Mutex;
use rexla_cuda::CudaDevice;
use rexla_dev::{Tensor, is_simulated};
use rexla_ir::Kernel;
use rexla_ptx::{Gpu, Options};
use rexla_runtime::Device;

use crate::harness;

/// The simulator reports traffic for the whole process.
static TURN: Mutex<()> = Mutex::new(());

pub struct Card {
    device: CudaDevice,
    pub gpu: Gpu,
    simulator: Option<Library>,
}

impl Card {
    /// Skips the test if there is no GPU.
    pub fn open() -> Self {
        let device = CudaDevice::open(&harness::driver(), 0).unwrap();
        let simulator = is_simulated().then(|| {
            type Set = unsafe extern "C" fn(*const c_char, *const c_char) -> u32;
            // SAFETY: the library is the simulator, the signature is its own, and the texts end in NUL.
            unsafe {
                let library = Library::new("libcuda.so.1").unwrap();
                let set = library.get::<Set>(b"rexla_sim_set").unwrap();
                assert_eq!(set(c"REXLA_SIM_TRAFFIC".as_ptr(), c"keep".as_ptr()), 0);
                library
            }
        });
        Self { gpu: device.gpu(), device, simulator }
    }

    /// Skips the test unless there is a GPU of at least this compute capability.
    pub fn at_least(major: u32, minor: u32) -> Self {
        let card = Self::open();
        harness::require(card.gpu.capability >= (major, minor), &format!("sm_{major}{minor}"));
        card
    }

    /// The bytes of the buffers after the inputs, and on the simulator its report of the traffic.
    pub fn launch(
        &self,
        kernel: &Kernel,
        inputs: &[Tensor],
        options: Options,
    ) -> (Vec<u8>, Option<String>) {
        let (device, _turn) = (&self.device, TURN.lock());
        let fail = |error: rexla_runtime::Error| -> ! { panic!("{options:?}: {error}\n{kernel}") };
        let program = device.load_with(kernel, options).unwrap_or_else(|error| fail(error));
        let sizes = kernel.buffers.iter().map(|it| it.elements as u64 * it.dtype.bytes() as u64);
        let sizes: Vec<u64> =
            sizes.chain(Some(program.scratch_bytes()).filter(|&it| it > 0)).collect();
        let regions: Vec<_> =
            sizes.iter().map(|&bytes| device.reserve(bytes).unwrap().unwrap()).collect();
        let mut results = Vec::new();
        // SAFETY: each region has its buffer's size, and is used by nothing else.
        unsafe {
            for (&region, input) in regions.iter().zip(inputs) {
                device.write(region, &input.to_bytes()).unwrap();
            }
            program.launch(&regions).unwrap_or_else(|error| fail(error));
            for at in inputs.len()..kernel.buffers.len() {
                let start = results.len();
                results.resize(start + sizes[at] as usize, 0);
                device.read(regions[at], &mut results[start..]).unwrap_or_else(|error| fail(error));
            }
            regions.iter().zip(&sizes).for_each(|(&region, &bytes)| device.release(region, bytes));
        }
        (results, self.traffic())
    }

    /// What the simulator has counted since the last call.
    fn traffic(&self) -> Option<String> {
        type Traffic = unsafe extern "C" fn(*mut u8, usize) -> usize;
        let mut text = vec![0; 1 << 23];
        // SAFETY: the signature is the simulator's, and the buffer has the size given.
        let length = unsafe {
            let traffic = self.simulator.as_ref()?.get::<Traffic>(b"rexla_sim_traffic").unwrap();
            traffic(text.as_mut_ptr(), text.len())
        };
        assert!(length < text.len());
        Some(CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy().into_owned())
    }
}
