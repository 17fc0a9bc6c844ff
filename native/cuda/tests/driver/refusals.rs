//! Drivers that do not work, or do not take every kernel, as the simulator plays them.

use rexla_cuda::{CudaDevice, Driver, Survey};
use rexla_runtime::{CodeCache, Device};

use crate::child::{count, counters, set, spawn, split, subject, workload};
use crate::device::{Region, gather_bytes};

#[test]
fn each_failure_names_its_cause() {
    // Opens the device and reads outside a buffer.
    let attempt = || -> Result<(), Box<dyn std::error::Error>> {
        let device = CudaDevice::open(&Driver::load()?, 0)?;
        let [from, to] = [(); 2].map(|()| Region::new(&device, 2).unwrap());
        // SAFETY: the overrun is in simulated memory, and the simulator stops it.
        unsafe {
            device.write(from.address, &[1, 2])?;
            device.load(&[gather_bytes(2, 3)], &CodeCache::Off)?[0]
                .launch(&[from.address, to.address])?;
        }
        Ok(device.synchronize()?)
    };
    let child = |case: &str| {
        let (cause, words) = case.split_once(' ').unwrap();
        let message = attempt().unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        let survey = Survey::take();
        let problem = survey.problem.or_else(|| survey.cards[0].problem.clone());
        assert_eq!(problem.unwrap().cause.name(), cause);
    };
    split(child, || {
        for (variable, value, case) in [
            ("REXLA_SIM_FAIL", "*:1:34:always", "stub_library LD_LIBRARY_PATH"),
            ("REXLA_SIM_INIT_ERROR", "803", "module_mismatch kernel module"),
            ("REXLA_SIM_INIT_ERROR", "804", "compat_unsupported cuda-compat"),
            ("REXLA_SIM_INIT_ERROR", "802", "system_not_ready fabricmanager"),
            ("REXLA_SIM_INIT_ERROR", "46", "card_busy another process"),
            ("REXLA_SIM_ATTRIBUTES", "20=2", "card_busy its mode is PROHIBITED"),
            ("REXLA_SIM_INIT_ERROR", "805", "mps_unreachable nvidia-cuda-mps-control"),
            ("REXLA_SIM_FAIL", "cuDevicePrimaryCtxRetain:1:806:always", "mps_unreachable answer"),
            ("REXLA_SIM_FAIL", "cuDevicePrimaryCtxRetain:1:807:always", "mps_not_ready server.log"),
            ("REXLA_SIM_FAIL", "cuDevicePrimaryCtxRetain:1:808:always", "mps_full stop one"),
            ("REXLA_SIM_FAIL", "cuDevicePrimaryCtxRetain:1:809:always", "mps_full stop one"),
            ("REXLA_SIM_FAIL", "cuLaunchKernel:1:806:sticky", "context_lost MPS_RPC_FAILURE"),
            ("REXLA_SIM_FAIL", "cuLaunchKernel:1:810", "mps_terminated restart the VM"),
            ("REXLA_SIM_INIT_ERROR", "54321", "driver_error cuInit failed with CUDA error 54321"),
            ("REXLA_SIM_CUDA", "11.2", "driver_too_old CUDA 11.2"),
            ("REXLA_SIM_CAPABILITY", "3.5", "card_too_old capability 3.5"),
            ("REXLA_SIM_JIT_ERROR", "221", "no_jit_library libnvidia-ptxjitcompiler"),
            ("REXLA_SIM_JIT_ERROR", "218", "code_refused CUDA error 218"),
            ("REXLA_SIM_TAKEN", "999000000000", "memory_taken too little free memory"),
            ("CUDA_VISIBLE_DEVICES", "-1", "hidden_cards CUDA_VISIBLE_DEVICES"),
            ("CUDA_DISABLE_PTX_JIT", "1", "jit_disabled unset CUDA_DISABLE_PTX_JIT"),
            ("REXLA_SIM_PROFILE", "a100", "context_lost restart the VM"),
            ("REXLA_SIM_PROFILE", "future", "context_lost restart the VM"),
        ] {
            spawn(case, &[(variable, value)]);
        }
        // A driver for CUDA 11.4 calls the card invalid, and a newer one unavailable.
        for profile in ["v100", "h100"] {
            let held = [("REXLA_SIM_ATTRIBUTES", "20=3"), ("REXLA_SIM_TAKEN", "1")];
            let case = "card_busy its mode is EXCLUSIVE_PROCESS";
            spawn(case, &[held[0], held[1], ("REXLA_SIM_PROFILE", profile)]);
        }
    });
}

#[test]
fn a_refused_kernel_runs_in_its_portable_form() {
    let child = |_: &str| {
        let compilations = |refused| {
            let (subject, before) = (subject(None).unwrap(), count("jit_compilations"));
            set("REXLA_SIM_REFUSE", refused);
            workload().check(&[subject]).map(|_| count("jit_compilations") - before)
        };
        assert!(compilations("").unwrap() < compilations(">sm_50").unwrap());
        let error = compilations(".entry").unwrap_err();
        assert!(
            error.contains("CUDA error 218") && error.contains("its log for rexla_"),
            "{error}"
        );
    };
    split(child, || drop(spawn("", &[("REXLA_SIM_PROFILE", "h100")])));
}

#[test]
fn a_driver_with_no_linker_still_runs_kernels() {
    let child = |_: &str| {
        workload().check(&[subject(None).unwrap()]).unwrap();
        assert_eq!(count("cubin_loads"), 0);
    };
    split(child, || drop(spawn("", &[("REXLA_SIM_FAIL", "cuLinkCreate:1:801:always")])));
}

/// Only libraries compile in parallel on a real driver.
#[test]
fn whole_kernels_load_as_libraries_where_that_works() {
    let child = |case: &str| {
        set("REXLA_SIM_FAIL", &format!("cuLinkCreate:1:801:always{case}"));
        workload().check(&[subject(None).unwrap()]).unwrap();
        let as_libraries = case.is_empty() && std::env::var("REXLA_SIM_PROFILE").unwrap() == "h100";
        let as_modules = counters().iter().any(|(name, _)| name == "calls.cuModuleLoadDataEx");
        assert_ne!(as_modules, as_libraries);
    };
    split(child, || {
        for (profile, case) in
            [("h100", ""), ("h100", ",cuLibraryGetModule:1:999:always"), ("h800", "")]
        {
            spawn(case, &[("REXLA_SIM_PROFILE", profile)]);
        }
    });
}

#[test]
fn a_survey_leaves_nothing_open() {
    let child = |_: &str| {
        let survey = Survey::take();
        assert_eq!(survey.cards.len(), 2);
        assert!(
            survey.cards.iter().all(|card| card.problem.is_none() && card.free_memory > Some(0))
        );
        for kind in ["contexts", "streams", "modules", "links", "pinned_allocations"] {
            assert_eq!(count(&format!("live.{kind}")), 0, "{kind}");
        }
    };
    split(child, || drop(spawn("", &[("REXLA_SIM_DEVICES", "2")])));
}
