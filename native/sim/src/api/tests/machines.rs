//! Failures on demand, counters, linking, and the broken machines that the simulator plays.

use std::fs;

use super::*;
use crate::api::control::*;
use crate::api::lookup::*;

pub(super) fn set(name: &CStr, value: &CStr) {
    assert_eq!(call!(rexla_sim_set(name.as_ptr(), value.as_ptr())), 0);
}

pub(super) fn counter(name: &str) -> i64 {
    let name = CString::new(name).unwrap();
    call!(rexla_sim_get(name.as_ptr()))
}

fn allocate(bytes: u64) -> u32 {
    call!(cuMemAlloc_v2(Out(&mut 0), bytes))
}

fn load(image: &[u8]) -> u32 {
    call!(cuModuleLoadData(Out(&mut 0), image.as_ptr().cast()))
}

fn text(header: (&str, &str), body: &str) -> Vec<u8> {
    (module(header, body) + "\0").into_bytes()
}

#[test]
fn the_nth_call_fails_once_or_always_or_loses_the_context() {
    alone(&[("REXLA_SIM_FAIL", "cuMemAlloc_v2:2:12345")], || {
        make_current();
        assert_eq!([1; 3].map(allocate), [0, 12345, 0]);
        let counters = ["calls", "calls.cuMemAlloc", "injected", "live.bytes", "calls.cuMemFree"];
        assert_eq!(counters.map(counter), [6, 3, 1, 2, 0]);
        assert_eq!(counter("calls.cuNothing"), -1);
        set(c"REXLA_SIM_FAIL", c"cuMemAlloc:2:2:always");
        assert_eq!(([1; 3].map(allocate), call!(cuCtxSynchronize())), ([0, 2, 2], 0));
        set(c"REXLA_SIM_FAIL", c"*:2:700:sticky");
        assert_eq!(([1; 2].map(allocate), call!(cuCtxSynchronize())), ([0, 700], 700));
        assert_eq!((call!(rexla_sim_reset()), allocate(1), counter("calls")), (0, 0, 1));
        set(c"REXLA_SIM_LOSE", c"702");
        assert_eq!(allocate(1), 702);
        for wrong in [c"cuNothing:1:1", c"*:0:1", c"*:1:0", c"*:1:1:twice"] {
            assert_eq!(call!(rexla_sim_set(c"REXLA_SIM_FAIL".as_ptr(), wrong.as_ptr())), 1);
        }
    });
}

#[test]
fn live_resources_are_counted_until_the_context_goes() {
    alone(&[], || {
        make_current();
        let _: (u64, usize, usize) =
            (get!(cuMemHostAlloc(5, 0)), get!(cuStreamCreate(0)), get!(cuEventCreate(0)));
        assert_eq!((allocate(7), load(&text(HOPPER, ""))), (0, 0));
        let live = || {
            ["contexts", "allocations", "bytes", "pinned_bytes", "modules", "streams", "events"]
                .map(|name| counter(&format!("live.{name}")))
        };
        assert_eq!(live(), [1, 1, 7, 5, 1, 1, 1]);
        assert_eq!((call!(cuDevicePrimaryCtxRelease(0)), live()), (0, [0; 7]));
        assert_eq!(counter("peak_bytes"), 7);
    });
}

#[test]
fn a_folder_takes_settings_and_shows_counters() {
    let folder = env::temp_dir().join("rexla-sim-control");
    let parent = env::var("REXLA_SIM_CONTROL");
    let folder = parent.unwrap_or(format!("{}-{}", folder.display(), std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    alone(&[("REXLA_SIM_CONTROL", &folder)], || {
        make_current();
        fs::write(format!("{folder}/settings"), "reset\nREXLA_SIM_FAIL=*:1:2\n").unwrap();
        assert_eq!([8; 2].map(allocate), [2, 0]);
        let counters = fs::read_to_string(format!("{folder}/counters")).unwrap();
        assert!(counters.contains("\ncalls 2\n") && counters.contains("live.bytes 8\n"));
    });
    let _ = fs::remove_dir_all(folder);
}

#[test]
fn broken_machines() {
    let retain = || (call!(cuInit(0)), call!(cuDevicePrimaryCtxRetain(Out(&mut 0), 0)));
    alone(&[("REXLA_SIM_FAIL", "*:1:34:always")], || assert_eq!(retain(), (34, 34)));
    alone(&[("REXLA_SIM_TAKEN", "85899000000")], || assert_eq!(retain(), (0, 2)));
    alone(&[("REXLA_SIM_ATTRIBUTES", "17=1,20=2")], || {
        assert_eq!((retain(), get!(cuDeviceGetAttribute(17, 0))), ((0, 999), 1));
    });
    alone(&[("REXLA_SIM_CUDA", "11.2"), ("REXLA_SIM_CAPABILITY", "3.5")], || {
        make_current();
        assert_eq!([get!(cuDriverGetVersion()), get!(cuDeviceGetAttribute(75, 0))], [11020, 3]);
        let headers = [("7.2", "sm_35"), ("7.3", "sm_35"), ("7.2", "sm_50")];
        assert_eq!(headers.map(|header| load(&text(header, ""))), [0, 222, 218]);
    });
    alone(&[("REXLA_SIM_MEMORY", "1000")], || {
        make_current();
        set(c"REXLA_SIM_TAKEN", c"900");
        assert_eq!([101, 100].map(allocate), [2, 0]);
    });
}

#[test]
fn the_jit_refuses_and_miscompiles_by_rule() {
    alone(&[("REXLA_SIM_REFUSE", ">sm_75,popc")], || {
        make_current();
        let (old, count) = (("7.0", "sm_75"), "popc.b32 %r0, %t;");
        let images = [text(old, ""), text(HOPPER, ""), text(old, count)];
        assert_eq!(images.each_ref().map(|image| load(image)), [0, 218, 218]);
        set(c"REXLA_SIM_REFUSE", c"");
        set(c"REXLA_SIM_REWRITE", c"popc=>frobnicate");
        assert_eq!(images.each_ref().map(|image| load(image)), [0, 0, 218]);
    });
}

#[test]
fn compilations_in_flight_and_their_stacks_are_recorded() {
    alone(&[("REXLA_SIM_JIT_OVERLAP", "3")], || {
        let compile = || (make_current(), assert_eq!(load(&text(HOPPER, "")), 0));
        let threads =
            [4, 1, 2].map(|mib| thread::Builder::new().stack_size(mib << 20).spawn(compile));
        for thread in threads {
            thread.unwrap().join().unwrap();
        }
        assert_eq!(["jit_peak", "jit_smallest_stack"].map(counter), [3, 1 << 20]);
    });
}

#[test]
fn a_cubin_loads_without_the_jit_unless_damaged_or_foreign() {
    alone(&[], || {
        make_current();
        let (mut log, options, mut link) = ([0u8; 99], [5, 6], 0);
        let mut values = [log.as_mut_ptr() as usize, log.len()];
        assert_eq!(
            call!(cuLinkCreate_v2(2, options.as_ptr(), values.as_mut_ptr(), Out(&mut link))),
            0
        );
        let add = |ptx: &[u8]| {
            call!(cuLinkAddData_v2(link, 1, ptx.as_ptr(), ptx.len(), null(), 0, null(), null_mut()))
        };
        assert_eq!(add(&text(HOPPER, "frobnicate;")), 218);
        assert!(log.starts_with(b"PTX line 7"));
        assert_eq!([add(module(HOPPER, "").as_bytes()), add(&text(HOPPER, ""))], [218, 0]);
        let (mut start, mut size) = (null(), 0);
        assert_eq!(call!(cuLinkComplete(link, Out(&mut start), Out(&mut size))), 0);
        // SAFETY: the state owns `size` bytes until it is destroyed.
        let cubin = unsafe { std::slice::from_raw_parts(start, size) }.to_vec();
        assert_eq!((counter("live.links"), call!(cuLinkDestroy(link))), (1, 0));
        set(c"REXLA_SIM_JIT_ERROR", c"221");
        assert_eq!([load(&cubin), load(&text(HOPPER, ""))], [0, 221]);
        assert_eq!(["cubin_loads", "jit_compilations", "live.links"].map(counter), [1, 3, 0]);
        for at in [5, 41, 48, 64, size - 1] {
            let mut damaged = cubin.clone();
            damaged[at] ^= 1;
            assert_eq!(load(&damaged), 200);
        }
        assert_eq!(load(&crate::driver::cubin::pack(b"", &profile("a100").profile)), 209);
    });
}

#[repr(align(64))]
struct Map([u8; 128]);

/// Encodes a map of halves with 100 rows.
fn encode(address: u64, stride: u64, extents: [u32; 2], swizzle: u32) -> u32 {
    let (mut map, sizes) = (Map([0; 128]), [64, 100]);
    let (sizes, extents, steps) = (sizes.as_ptr(), extents.as_ptr(), [1, 1].as_ptr());
    let out = Out(&mut map.0);
    call!(cuTensorMapEncodeTiled(
        out, 6, 2, address, sizes, &stride, extents, steps, 0, swizzle, 0, 0
    ))
}

#[test]
fn tensor_maps_are_checked() {
    make_current();
    assert_eq!([encode(16, 128, [64, 256], 3), encode(16, 128, [128, 1], 0)], [0; 2]);
    let wrong = [
        encode(8, 128, [64, 8], 3),
        encode(16, 136, [64, 8], 3),
        encode(16, 1 << 40, [64, 8], 3),
        encode(16, 128, [64, 257], 3),
        encode(16, 128, [4, 8], 0),
        encode(16, 128, [64, 8], 2),
        encode(16, 128, [64, 8], 4),
    ];
    assert_eq!(wrong, [1; 7]);
}

#[test]
fn an_old_driver_lacks_new_entry_points() {
    let find = |name: &CStr, version| {
        let mut address = null();
        (call!(cuGetProcAddress(name.as_ptr(), Out(&mut address), version, 0)), address)
    };
    alone(&[("REXLA_SIM_PROFILE", "h800")], || {
        make_current();
        assert_eq!(find(c"cuTensorMapEncodeTiled", 12000), (500, null()));
        assert_eq!(encode(16, 128, [64, 8], 3), 801);
        assert_eq!(find(c"cuMemAlloc", 11040), (0, cuMemAlloc_v2 as *const ()));
    });
    alone(&[], || {
        assert_eq!(find(c"cuTensorMapEncodeTiled", 11080), (500, null()));
        assert_eq!(find(c"cuGetProcAddress", 11080), (0, cuGetProcAddress as *const ()));
        assert_eq!(find(c"cuGetProcAddress", 12000), (0, cuGetProcAddress_v2 as *const ()));
    });
}
