//! The ladder of fallbacks on an H100: whatever stops a family costs one rung, and nothing hangs.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rexla_cuda::{CudaDevice, DiskCache, Driver};
use rexla_dev::data::Values;
use rexla_dev::scalar::to_f64;
use rexla_dev::{Case, Subject};
use rexla_ir::{Literal, Number};
use rexla_runtime::{Client, CodeCache, Device};

use crate::child::{Scratch, count, set, spawn, split};

const H100: (&str, &str) = ("REXLA_SIM_PROFILE", "h100");

/// Words that only one family's kernels have.
const WGMMA: &str = "rexla_wgmma";
const MMA: &str = "rexla_mma";

/// No stage is then ever announced as full.
const DEADLOCK: &str = "mbarrier.arrive.expect_tx=>// ";

/// The smallest product that takes `wgmma`.
const SHAPE: [usize; 3] = [128, 128, 4096];

fn product([m, n, k]: [usize; 3]) -> Case {
    let text = format!(
        "graph main(%a: f16[{m},{k}], %b: f16[{n},{k}]) {{
           %y = dot %a, %b left=[1] right=[1]
           return %y
         }}"
    );
    Case::parse(&text, Values::Small).unwrap()
}

pub struct Vm {
    device: Arc<CudaDevice>,
    subject: Subject,
}

impl Vm {
    pub fn start(folder: Option<&str>) -> Self {
        let cache = folder.map(|it| DiskCache { folder: it.into(), max_bytes: 1 << 24 });
        let device = Arc::new(CudaDevice::open_with(&Driver::load().unwrap(), 0, cache).unwrap());
        let subject = Subject { name: "cuda".into(), client: Client::new(device.clone()) };
        Self { device, subject }
    }

    /// Panics on a wrong result. The sums of small integers are exact in any family.
    pub fn multiply(&self, [m, n, k]: [usize; 3]) -> Result<(), String> {
        let case = product([m, n, k]);
        let found = self.subject.run(&case).map_err(|error| error.to_string())?.outputs.remove(0);
        let [a, b] = [0, 1].map(|side| case.inputs[side].map(to_f64).elements);
        for (at, found) in found.elements.into_iter().enumerate() {
            let terms = a[at / n * k..][..k].iter().zip(&b[at % n * k..]);
            let sum = terms.fold(0.0, |sum, (a, b)| sum + a * b);
            assert_eq!(found, Literal::new(found.dtype, Number::Float(sum)), "element {at}");
        }
        Ok(())
    }

    /// Panics unless the one fallback so far has all these words.
    fn assert_fallback(&self, words: &[&str]) {
        let fallbacks = self.device.fallbacks();
        let fits = |one: &String| words.iter().all(|word| one.contains(word));
        assert!(fallbacks.len() == 1 && fits(&fallbacks[0]), "{fallbacks:?}");
    }
}

/// Runs the calling test's child as several VMs in turn, which share a disk cache.
fn one_after_another(steps: &[&str]) {
    let scratch = Scratch::new();
    for step in steps {
        spawn(&format!("{step} {}", scratch.0.join("cache").display()), &[H100]);
    }
}

#[test]
fn a_refusal_at_any_stage_moves_one_rung_down() {
    let child = |case: &str| {
        let (vm, (name, value)) = (Vm::start(None), case.split_once(' ').unwrap());
        set(name, value);
        vm.multiply(SHAPE).unwrap();
        vm.assert_fallback(&["a wgmma kernel cannot", "slower mma one"]);
    };
    split(child, || {
        for case in [
            "REXLA_SIM_REFUSE wgmma",
            "REXLA_SIM_FAIL cuFuncSetAttribute:1:1",
            "REXLA_SIM_FAIL cuTensorMapEncodeTiled:1:1:always",
            // The check's reference, the check itself, and the real kernel.
            "REXLA_SIM_FAIL cuLaunchKernel:1:701",
            "REXLA_SIM_FAIL cuLaunchKernel:2:701",
            "REXLA_SIM_FAIL cuLaunchKernel:4:701",
            "REXLA_SIM_FAIL cuLaunchKernel:5:701",
            "REXLA_SIM_FAIL cuTensorMapEncodeTiled:3:1:always",
            "REXLA_SIM_REWRITE .f32.f16.f16 {%=>.f32.bf16.bf16 {%",
        ] {
            spawn(case, &[H100]);
        }
        spawn("REXLA_SIM_FAIL cuEventElapsedTime:1:999", &[H100]);
    });
}

#[test]
fn a_refusal_while_timing_moves_one_rung_down() {
    let child = |_: &str| {
        let (scratch, before) = (Scratch::new(), count("launches"));
        let folder = scratch.0.join("cache");
        // With every check on record, the first launch is one that is timed.
        let warm = Vm::start(folder.to_str());
        warm.multiply([136, 136, 96]).unwrap();
        assert!(warm.device.fallbacks().is_empty() && count("launches") > before + 10);
        let vm = Vm::start(folder.to_str());
        set("REXLA_SIM_FAIL", "cuLaunchKernel:1:701");
        vm.multiply([144, 136, 96]).unwrap();
        vm.assert_fallback(&["a mma kernel cannot", "slower fma one", "701"]);
    };
    split(child, || drop(spawn("", &[H100, ("REXLA_CUDA_TUNING", "all")])));
}

#[test]
fn with_both_families_refused_fma_is_left() {
    let child = |_: &str| {
        let vm = Vm::start(None);
        set("REXLA_SIM_REFUSE_LAUNCH", "mma:701");
        vm.multiply(SHAPE).unwrap();
        vm.assert_fallback(&["a wgmma kernel cannot", "slower fma one"]);
    };
    split(child, || drop(spawn("", &[H100])));
}

#[test]
fn a_graph_of_refused_kernels_runs_their_fallbacks() {
    let child = |_: &str| {
        let products: String = (0..4)
            .map(|at| format!("%x{} = dot %x{at}, %w left=[1] right=[0]\n", at + 1))
            .collect();
        let text =
            format!("graph main(%x0: f16[128,128], %w: f16[128,128]) {{\n{products}return %x4\n}}");
        let mut case = Case::parse(&text, Values::Small).unwrap();
        // A shift of the columns, which keeps every sum exact.
        for (at, one) in case.inputs[1].elements.iter_mut().enumerate() {
            *one =
                Literal::new(one.dtype, Number::Float(f64::from(at % 128 == (at / 128 + 1) % 128)));
        }
        let vm = Vm::start(None);
        let wanted = vm.subject.run(&case).unwrap();
        assert_eq!(wanted.outputs[0].elements[4], case.inputs[0].elements[0]);
        (0..2).for_each(|_| assert_eq!(vm.subject.run(&case).unwrap(), wanted));
        assert!(count("graph_launches") > 0 && vm.device.fallbacks().is_empty());

        let other = Vm::start(None);
        let _loaded = other.subject.client.compile(&case.module).unwrap();
        set("REXLA_SIM_REFUSE_LAUNCH", &format!("{MMA}:701"));
        (0..3).for_each(|_| assert_eq!(other.subject.run(&case).unwrap(), wanted));
        other.assert_fallback(&["slower fma one"]);
    };
    split(child, || drop(spawn("", &[H100, ("REXLA_CUDA_EXACT_ALLOCATIONS", "0")])));
}

#[test]
fn a_kernel_with_too_few_registers_is_never_launched() {
    let child = |_: &str| {
        let vm = Vm::start(None);
        set("REXLA_SIM_REGISTERS", "setmaxnreg:96");
        vm.multiply([256, 512, 512]).unwrap();
        vm.assert_fallback(&["slower mma one", "96 registers a thread"]);
    };
    // One multiprocessor makes the largest tile the best.
    split(child, || drop(spawn("", &[H100, ("REXLA_SIM_ATTRIBUTES", "16=1")])));
}

#[test]
fn a_setting_caps_the_family() {
    let child = |faulting: &str| {
        let device = CudaDevice::open(&Driver::load().unwrap(), 0);
        if faulting.is_empty() {
            let refusal = device.err().unwrap().to_string();
            return assert!(refusal.contains("wgmma, mma or fma, got: \"tf32\""), "{refusal}");
        }
        let vm = Vm::start(None);
        set("REXLA_SIM_FAULT", faulting);
        vm.multiply(SHAPE).unwrap();
        assert!(vm.device.fallbacks().is_empty());
    };
    split(child, || {
        for (cap, faulting) in [("wgmma", MMA), ("mma", WGMMA), ("fma", "mma"), ("tf32", "")] {
            spawn(faulting, &[H100, ("REXLA_CUDA_MATMUL", cap)]);
        }
    });
}

/// In a later VM: `wgmma` is not tried again, for any shape, and `mma` is used.
fn assert_banned(folder: &str, reason: &str) {
    let vm = Vm::start(Some(folder));
    set("REXLA_SIM_FAULT", WGMMA);
    vm.multiply([256, 128, 2048]).unwrap();
    vm.assert_fallback(&["slower mma one", reason]);
}

#[test]
fn a_deadlock_in_the_check_costs_neither_the_call_nor_the_gpu() {
    let child = |case: &str| match case.split_once(' ').unwrap() {
        ("first", folder) => {
            let vm = Vm::start(Some(folder));
            set("REXLA_SIM_REWRITE", DEADLOCK);
            vm.multiply(SHAPE).unwrap();
            vm.assert_fallback(&["slower mma one", "deadlocked in its check"]);
        }
        (_, folder) => assert_banned(folder, "deadlocked in its check"),
    };
    split(child, || one_after_another(&["first", "next"]));
}

#[test]
fn a_ban_is_not_shipped_in_a_program_s_file() {
    let child = |_: &str| {
        let scratch = Scratch::new();
        let (folder, file) = (scratch.0.join("cache"), CodeCache::File(scratch.0.join("file")));
        let vm = Vm::start(folder.to_str());
        set("REXLA_SIM_REWRITE", DEADLOCK);
        vm.multiply(SHAPE).unwrap();
        set("REXLA_SIM_REWRITE", "");
        let plan = vm.subject.client.compile(&product(SHAPE).module).unwrap();
        let kernels = [plan.plan().kernels[0].kernel.clone()];
        vm.device.load(&kernels, &file).unwrap();
        let elsewhere = Vm::start(None);
        elsewhere.device.load(&kernels, &file).unwrap();
        assert_eq!(elsewhere.device.fallbacks(), [""; 0]);
    };
    split(child, || drop(spawn("", &[H100])));
}

#[test]
fn a_deadlock_after_the_check_raises_and_bans_the_family() {
    let child = |case: &str| match case.split_once(' ').unwrap() {
        ("first", folder) => {
            let vm = Vm::start(Some(folder));
            vm.multiply(SHAPE).unwrap();
            // This shape has the same probe, and a kernel of its own.
            set("REXLA_SIM_REWRITE", DEADLOCK);
            let error = vm.multiply([128, 136, 4096]).unwrap_err();
            assert!(
                error.contains("restart") && error.contains("REXLA_CUDA_MATMUL=mma"),
                "{error}"
            );
        }
        (_, folder) => assert_banned(folder, "lost an earlier VM its GPU"),
    };
    split(child, || one_after_another(&["first", "next"]));
}

#[test]
fn a_hang_ends_in_an_error_and_bans_the_family() {
    let child = |case: &str| match case.split_once(' ').unwrap() {
        ("first", folder) => {
            let vm = Vm::start(Some(folder));
            set("REXLA_SIM_HANG", WGMMA);
            let error = vm.multiply(SHAPE).unwrap_err();
            assert!(error.contains("did not finish") && error.contains("wgmma"), "{error}");
        }
        (_, folder) => assert_banned(folder, "was still busy"),
    };
    split(child, || one_after_another(&["first", "next"]));
}

/// Starts a product whose check hangs, and returns once the attempt is on disk.
fn begin_to_hang(folder: &str) {
    let vm = Vm::start(Some(folder));
    set("REXLA_SIM_HANG", WGMMA);
    std::thread::spawn(move || vm.multiply(SHAPE));
    let is_attempt = |path: &Path| {
        path.extension().is_some_and(|it| it == "rexla-attempt")
            && path.metadata().is_ok_and(|it| it.len() > 0)
    };
    let entries = || std::fs::read_dir(folder).into_iter().flatten().flatten();
    while !entries().any(|entry| is_attempt(&entry.path())) {
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_vm_that_ends_in_a_hang_bans_the_family() {
    let child = |case: &str| match case.split_once(' ').unwrap() {
        ("ended", folder) => begin_to_hang(folder),
        (_, folder) => assert_banned(folder, "a VM ended while"),
    };
    split(child, || one_after_another(&["ended", "next"]));
}

#[test]
fn a_vm_that_exits_during_a_sound_kernel_bans_nothing() {
    let child = |case: &str| match case.split_once(' ').unwrap() {
        ("ended", folder) => {
            begin_to_hang(folder);
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                set("REXLA_SIM_HANG", "");
            });
        }
        (_, folder) => {
            let vm = Vm::start(Some(folder));
            vm.multiply(SHAPE).unwrap();
            assert_eq!(vm.device.fallbacks(), [""; 0]);
        }
    };
    split(child, || one_after_another(&["ended", "next"]));
}
