//! Runs a workload on the simulator, and adds up what the simulator counted.

use std::ffi::{CStr, c_char, c_uint};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use libloading::Library;
use rexla_cuda::{CudaDevice, Driver};
use rexla_ir::{DType, TensorType};
use rexla_runtime::{Client, Progress, Run};

use crate::workloads::{Bound, Workload};

const SECTOR_BYTES: f64 = 32.0;

/// What memory-bound kernels may move over the minimum, and must use of each sector.
const MAX_TRAFFIC: f64 = 1.1;
const MIN_SECTOR_USE: f64 = 0.9;

pub struct Simulator {
    library: Library,
    client: Client,
}

#[derive(Debug, Default)]
pub struct Counts {
    pub launches: u32,
    /// In the first launch.
    pub blocks: f64,
    /// Bytes over those of the operands and results: that threads ask for, that pass an ideal cache
    /// in each block, and that pass an ideal cache in each launch.
    pub asked: f64,
    pub l2: f64,
    pub dram: f64,
    /// The share of the bytes of each request's sectors that it asks for.
    pub sector_use: f64,
    /// Bank conflicts of instructions that run more than once for each warp.
    pub loop_conflicts: f64,
    /// Those of the tensor cores' instructions, and of FMAs.
    pub multiplications: f64,
}

/// Products that are bound by arithmetic, in each layout of their operands.
pub fn products(scale: i64) -> Vec<Workload> {
    let side = 128 * scale;
    let kinds = [("bf16", "default"), ("f32", "default"), ("f32", "highest")];
    let product = |(t, precision): (&str, &str), axes @ [left, right]: [usize; 2]| {
        let [a, b] =
            axes.map(|axis| [format!("{t}[256,{side}]"), format!("{t}[{side},256]")][axis].clone());
        Workload {
            name: format!("dot {a} {b} along {left},{right} {precision}"),
            parameters: format!("%a: {a}, %b: {b}"),
            statements: format!(
                "%y = dot %a, %b left=[{left}] right=[{right}] precision={precision}"
            ),
            bound: Bound::Other,
        }
    };
    let layouts = [[1, 0], [1, 1], [0, 0], [0, 1]];
    kinds.into_iter().flat_map(|kind| layouts.map(|axes| product(kind, axes))).collect()
}

impl Simulator {
    /// `None` outside `scripts/with-gpu`. Its counts cover the whole process.
    pub fn open() -> Option<Self> {
        std::env::var_os("REXLA_SIM_PROFILE")?;
        let device = CudaDevice::open(&Driver::load().unwrap(), 0).unwrap();
        // SAFETY: the driver has loaded this library already.
        let library = unsafe { Library::new("libcuda.so.1") }.unwrap();
        Some(Self { library, client: Client::new(Arc::new(device)) })
    }

    pub fn count(&self, workload: &Workload) -> Counts {
        let Workload { parameters, statements, .. } = workload;
        let body = statements.replace(';', "\n");
        let text = format!("graph main({parameters}) {{\n{body}\nreturn %y\n}}");
        let module = Arc::new(rexla_ir::syntax::parse(&text).unwrap());
        let types = module.entry().types(module.entry().parameters());
        let inputs = types.iter().map(|ty| self.client.upload(&data(ty)).unwrap()).collect();
        let executable = self.client.compile(&module).unwrap();
        let results = executable.plan().outputs.iter().map(|output| &output.ty);
        let minimum: u64 = types.iter().chain(results).map(TensorType::bytes).sum();

        // Loading may have run kernels of its own, to check the specialised ones.
        self.client.device().synchronize().unwrap();
        self.set_traffic(c"keep");
        let progress = Run::new(executable, inputs).unwrap().advance(Duration::from_secs(3600));
        assert!(matches!(progress.unwrap(), Progress::Done(_)));
        self.client.device().synchronize().unwrap();
        let report = self.report();
        self.set_traffic(c"");
        Counts::new(&report, minimum as f64)
    }

    fn set_traffic(&self, mode: &CStr) {
        type Set = unsafe extern "C" fn(*const c_char, *const c_char) -> c_uint;
        // SAFETY: the simulator documents this signature, and both strings end in NUL.
        let status = unsafe {
            self.library.get::<Set>(b"rexla_sim_set").unwrap()(
                c"REXLA_SIM_TRAFFIC".as_ptr(),
                mode.as_ptr(),
            )
        };
        assert_eq!(status, 0);
    }

    fn report(&self) -> String {
        type Report = unsafe extern "C" fn(*mut u8, usize) -> usize;
        // SAFETY: the simulator documents this signature.
        let report = unsafe { self.library.get::<Report>(b"rexla_sim_traffic") }.unwrap();
        let mut text = vec![0; 1];
        loop {
            // SAFETY: the buffer has the capacity given.
            let length = unsafe { report(text.as_mut_ptr(), text.len()) };
            if length < text.len() {
                return String::from_utf8_lossy(&text[..length]).into();
            }
            text.resize(length + 1, 0);
        }
    }
}

/// Finite floats, keys that differ in every digit, and positions below 256.
fn data(ty: &TensorType) -> Vec<u8> {
    let mut rng = Rng::with_seed(1);
    let byte = |at: u64| match ty.dtype {
        DType::S64 if !at.is_multiple_of(8) => 0,
        dtype if dtype.is_float() => rng.u8(0x30..0x40),
        _ => rng.u8(..),
    };
    (0..ty.bytes()).map(byte).collect()
}

/// What one warp multiplies when it executes an instruction.
fn multiplications(opcode: &str) -> f64 {
    // From a modifier such as `m16n8k16`.
    let volume = || {
        let shape = opcode.split('.').find(|it| it.starts_with("m16n") || it.starts_with("m64n"));
        let extents = shape.expect(opcode)[1..].split(['n', 'k']);
        extents.map(|extent| extent.parse::<f64>().unwrap()).product::<f64>()
    };
    match opcode.split('.').collect::<Vec<_>>()[..] {
        ["fma", ..] => 32.0,
        ["mma", ..] => volume(),
        // Four warps share it.
        ["wgmma", "mma_async", ..] => volume() / 4.0,
        _ => 0.0,
    }
}

impl Counts {
    fn new(report: &str, minimum: f64) -> Self {
        let (mut counts, mut sectors, mut warps) = (Self::default(), 0.0, 0.0);
        for line in report.lines() {
            let field = |name: &str| -> f64 {
                let mut pairs = line.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|pair| pair.0 == name).expect(name).1.parse().unwrap()
            };
            let both =
                |name: &str| field(&format!("{name}_read")) + field(&format!("{name}_written"));
            if line.starts_with("launch") {
                if counts.launches == 0 {
                    counts.blocks = field("blocks");
                }
                warps = field("blocks") * field("threads") / 32.0;
                counts.launches += 1;
                counts.asked += both("bytes") / minimum;
                counts.l2 += both("l2_sectors") * SECTOR_BYTES / minimum;
                counts.dram += both("dram_sectors") * SECTOR_BYTES / minimum;
                sectors += both("sectors");
                continue;
            }
            if field("executions") > warps {
                counts.loop_conflicts += field("bank_conflicts");
            }
            let opcode = line.split(' ').find_map(|pair| pair.strip_prefix("opcode="));
            counts.multiplications += field("executions") * multiplications(opcode.unwrap());
        }
        assert!(counts.launches > 0, "the simulator reported no launch");
        Self { sector_use: counts.asked * minimum / (sectors * SECTOR_BYTES), ..counts }
    }

    /// The limits for `bound` that these counts miss.
    pub fn misses(&self, bound: Bound) -> Vec<&'static str> {
        let bound = match (bound, std::env::var("REXLA_SIM_PROFILE").as_deref()) {
            (Bound::Kept, Ok("h100" | "h800")) => Bound::Once,
            (Bound::Unaligned, _) => Bound::Once,
            (Bound::Kept, _) => Bound::Cached,
            _ => bound,
        };
        let limits = [
            (bound != Bound::Other && self.dram > MAX_TRAFFIC, "bytes moved"),
            (bound == Bound::Once && self.asked > MAX_TRAFFIC, "bytes asked for"),
            (
                matches!(bound, Bound::Once | Bound::Cached) && self.sector_use < MIN_SECTOR_USE,
                "sector use",
            ),
        ];
        limits.into_iter().filter_map(|(is_missed, name)| is_missed.then_some(name)).collect()
    }
}
