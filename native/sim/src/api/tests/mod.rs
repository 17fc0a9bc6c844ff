//! The C entry points, as a client calls them. Tests that would disturb the process's one
//! driver run `alone`.

use std::ffi::{CStr, CString};
use std::process::Command;
use std::ptr::{null, null_mut};
use std::{env, thread};

use super::device::*;
use super::memory::*;
use super::module::*;
use super::stream::*;
use super::{CONFIG, Out, guard};
use crate::tests::{HOPPER, module, profile};

/// Calls an entry point and gives its code.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the tests pass pointers that are null or valid, as `cuda.h` asks.
        unsafe { $name($($argument),*) }
    };
}

/// Calls an entry point that must succeed, and gives what it wrote to its first argument.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        assert_eq!(call!($name(Out(&raw mut result) $(, $argument)*)), 0);
        result
    }};
}

mod kernels;
mod machines;
mod sharing;

/// Runs the calling test again in a process of its own, with these settings, and there runs `body`.
/// A test may do so several times, each with other settings.
fn alone(settings: &[(&str, &str)], body: impl FnOnce()) {
    let key = format!("{settings:?}");
    match env::var("REXLA_SIM_TEST_CASE") {
        Ok(case) if case == key => {
            body();
            println!("case done");
        }
        Ok(_) => {}
        Err(_) => {
            let output = rerun(&key).envs(settings.iter().copied()).output().unwrap();
            let text =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(output.status.success() && text.contains("case done"), "{key}: {text}");
        }
    }
}

fn rerun(case: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env("REXLA_SIM_TEST_CASE", case).env("REXLA_SIM_PROFILE", "h100");
    command
}

fn make_current() {
    if env::var("REXLA_SIM_TEST_CASE").is_err() {
        CONFIG.get_or_init(|| Ok(profile("h100")));
    }
    assert_eq!(call!(cuInit(0)), 0);
    let context = get!(cuDevicePrimaryCtxRetain(0));
    assert_eq!(call!(cuCtxSetCurrent(context)), 0);
}

#[test]
fn a_panic_becomes_an_error_code() {
    assert_eq!(guard(|| panic!("a bug")), 999);
}

#[test]
fn the_current_context_belongs_to_a_thread() {
    make_current();
    assert_eq!(call!(cuCtxSynchronize()), 0);
    assert_eq!(
        thread::spawn(|| (get!(cuCtxGetCurrent()), call!(cuCtxSynchronize()))).join().unwrap(),
        (0, 201)
    );
    assert_eq!(call!(cuCtxSetCurrent(12345)), 201);
}

#[test]
fn devices_and_errors_describe_themselves() {
    make_current();
    let (mut name, mut text) = ([1; 7], null());
    assert_eq!((call!(cuDeviceGetName(name.as_mut_ptr(), 7, 0)), &name), (0, b"NVIDIA\0"));
    assert_eq!([get!(cuDeviceGetAttribute(75, 0)), get!(cuDeviceGetAttribute(16, 0))], [9, 132]);
    assert_eq!(call!(cuDeviceGetAttribute(Out(&mut 0), 9999, 0)), 1);
    assert_eq!(call!(cuDeviceGet(Out(&mut 0), 1)), 101);
    assert_eq!(call!(cuDeviceGetCount(Out(null_mut()))), 1);
    assert_eq!(call!(cuGetErrorName(2, Out(&raw mut text))), 0);
    // SAFETY: the name is a static C string.
    assert_eq!(unsafe { CStr::from_ptr(text) }, c"CUDA_ERROR_OUT_OF_MEMORY");
    assert_eq!((call!(cuGetErrorString(12345, Out(&raw mut text))), text), (1, null()));
}

#[test]
fn a_refused_module_fills_the_error_log() {
    make_current();
    let (text, mut log) = (CString::new(module(HOPPER, "frobnicate;")).unwrap(), [1u8; 200]);
    let mut values = [log.len(), log.as_mut_ptr() as usize];
    assert_eq!(
        call!(cuModuleLoadDataEx(
            Out(&mut 0),
            text.as_ptr(),
            2,
            [6, 5].as_ptr(),
            values.as_mut_ptr()
        )),
        218
    );
    let log = CStr::from_bytes_until_nul(&log).unwrap().to_str().unwrap();
    assert!(log.starts_with("PTX line 7: frobnicate") && log.len() == values[0], "{log}");
}

#[test]
fn threads_load_and_launch_at_once_with_either_kind_of_arguments() {
    let work = |value: u32| {
        make_current();
        let text =
            CString::new(module(HOPPER, &format!("st.global.u32 [%own], {value};"))).unwrap();
        let (loaded, buffer) = (get!(cuModuleLoadData(text.as_ptr())), get!(cuMemAlloc_v2(4)));
        assert_eq!(call!(cuModuleGetFunction(Out(&mut 0), loaded, c"absent".as_ptr())), 500);
        let (kernel, size, mut result) =
            (get!(cuModuleGetFunction(loaded, c"k".as_ptr())), 8usize, 0u32);
        let (list, packed) = (
            [(&raw const buffer).cast()],
            [1, &raw const buffer as usize, 2, &raw const size as usize, 0],
        );
        let launch =
            |each, extra| call!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, each, extra));
        assert_eq!(launch(null(), null()), 1);
        assert_eq!(
            if value.is_multiple_of(2) {
                launch(list.as_ptr(), null())
            } else {
                launch(null(), packed.as_ptr())
            },
            0
        );
        assert_eq!(call!(cuModuleUnload(loaded)), 0);
        assert_eq!(launch(list.as_ptr(), null()), 400);
        assert_eq!(
            (call!(cuMemcpyDtoH_v2((&raw mut result).cast(), buffer, 4)), result),
            (0, value)
        );
    };
    thread::scope(|scope| (0..4).for_each(|value| drop(scope.spawn(move || work(value)))));
    // Unloading waits for every stream, so this cannot be a test that runs beside the above.
    pinned_copies_wait_for_the_stream_and_pageable_ones_do_not();
}

fn pinned_copies_wait_for_the_stream_and_pageable_ones_do_not() {
    let (pinned, buffer) = {
        make_current();
        (get!(cuMemHostAlloc(2, 0)) as *mut u8, get!(cuMemAlloc_v2(2)))
    };
    let (stream, mut pageable) = (get!(cuStreamCreate(1)), [1u8, 0]);
    // SAFETY: the pinned allocation has two bytes.
    let (set, second) =
        (|value| unsafe { pinned.write(value) }, || unsafe { pinned.add(1).read() });
    set(1);
    assert_eq!(call!(cuMemcpyHtoDAsync_v2(buffer, pinned, 1, stream)), 0);
    assert_eq!(call!(cuMemcpyHtoDAsync_v2(buffer + 1, pageable.as_ptr(), 1, stream)), 0);
    assert_eq!(call!(cuMemcpyDtoHAsync_v2(pinned.wrapping_add(1), buffer, 1, stream)), 0);
    set(2);
    pageable[0] = 2;
    assert_eq!(second(), 0);
    assert_eq!(call!(cuMemcpyDtoHAsync_v2(pageable.as_mut_ptr(), buffer, 2, stream)), 0);
    assert_eq!((pageable, second()), ([2, 1], 2));
}
