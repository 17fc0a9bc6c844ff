//! Kernels that hang, fault, are refused or get too few registers, by rule.

use super::machines::{counter, set};
use super::*;

fn kernel(text: &str) -> usize {
    let text = CString::new(text).unwrap();
    let loaded = get!(cuModuleLoadData(text.as_ptr()));
    get!(cuModuleGetFunction(loaded, c"k".as_ptr()))
}

fn launch(kernel: usize, threads: u32) -> u32 {
    let buffer = 0u64;
    let list = [(&raw const buffer).cast()];
    call!(cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, 0, list.as_ptr(), null()))
}

fn plain_and_marked() -> [usize; 2] {
    make_current();
    ["", "popc.b32 %r0, %t;"].map(|body| kernel(&module(HOPPER, body)))
}

fn queries() -> [u32; 3] {
    [(); 3].map(|()| call!(cuStreamQuery(0)))
}

#[test]
fn a_kernel_hangs_until_the_setting_is_taken_back() {
    alone(&[("REXLA_SIM_HANG", "popc")], || {
        let [plain, marked] = plain_and_marked();
        assert_eq!((launch(plain, 1), queries()), (0, [600, 600, 0]));
        assert_eq!((launch(marked, 1), queries()), (0, [600; 3]));
        let waiter = thread::spawn(|| (make_current(), call!(cuCtxSynchronize())).1);
        while counter("blocked_calls") == 0 {
            thread::yield_now();
        }
        assert_eq!((queries(), waiter.is_finished()), ([600; 3], false));
        set(c"REXLA_SIM_HANG", c"");
        assert_eq!((waiter.join().unwrap(), counter("kernels_run")), (0, 2));
    });
}

#[test]
fn a_kernel_is_refused_or_faults() {
    alone(&[("REXLA_SIM_REFUSE_LAUNCH", "popc:701"), ("REXLA_SIM_FAULT", "popc")], || {
        let [plain, marked] = plain_and_marked();
        assert_eq!([launch(plain, 1), launch(marked, 1), call!(cuCtxSynchronize())], [0, 701, 0]);
        set(c"REXLA_SIM_REFUSE_LAUNCH", c"");
        assert_eq!([launch(marked, 1), call!(cuCtxSynchronize()), launch(plain, 1)], [0, 700, 700]);
    });
}

#[test]
fn a_kernel_with_too_few_registers_for_setmaxnreg_hangs() {
    alone(&[], || {
        let [plain, _] = plain_and_marked();
        let body = "setp.lt.u32 %p0, %t, 256; @%p0 setmaxnreg.inc.sync.aligned.u32 232;
            @!%p0 setmaxnreg.dec.sync.aligned.u32 40;";
        let text = module(HOPPER, body).replace("buffer) {", "buffer) .maxntid 384 {");
        let enough = kernel(&text);
        set(c"REXLA_SIM_REGISTERS", c"setmaxnreg:160");
        let short = kernel(&text);
        assert_eq!(
            [plain, enough, short].map(|it| get!(cuFuncGetAttribute(4, it))),
            [32, 168, 160]
        );
        assert_eq!((launch(enough, 384), queries()), (0, [600, 600, 0]));
        assert_eq!((launch(short, 384), queries()), (0, [600; 3]));
    });
}

#[test]
fn a_read_into_pageable_memory_holds_up_other_threads_launches() {
    alone(&[("REXLA_SIM_HANG", "popc")], || {
        let ([plain, marked], buffer) = (plain_and_marked(), get!(cuMemAlloc_v2(1)));
        assert_eq!(launch(marked, 1), 0);
        let blocked = |calls, call: Box<dyn Fn() -> u32 + Send>| {
            let thread = thread::spawn(move || (make_current(), call()).1);
            while counter("blocked_calls") < calls {
                assert!(!thread.is_finished());
            }
            thread
        };
        let reader = blocked(1, Box::new(move || call!(cuMemcpyDtoH_v2(&mut 0, buffer, 1))));
        let launcher = blocked(2, Box::new(move || launch(plain, 1)));
        set(c"REXLA_SIM_HANG", c"");
        assert_eq!([reader, launcher].map(|thread| thread.join().unwrap()), [0; 2]);
    });
}

#[test]
fn code_and_local_memory_take_the_cards_memory() {
    alone(&[("REXLA_SIM_SPILL", "popc:1025"), ("REXLA_SIM_MEMORY", "100000")], || {
        let [plain, marked] = plain_and_marked();
        assert_eq!(
            (counter("live.driver_bytes"), launch(plain, 1), launch(marked, 1)),
            (8192, 0, 2)
        );
    });
    alone(&[("REXLA_SIM_SPILL", "popc:1025")], || {
        assert_eq!(launch(plain_and_marked()[1], 1), 0);
        assert_eq!(counter("live.driver_bytes"), 8192 + 132 * 2048);
    });
}

#[test]
fn a_call_during_the_exit_handler_ends_the_process() {
    if env::var("REXLA_SIM_TEST_CASE").is_err() {
        let output = rerun("exit").env("REXLA_SIM_EXIT_MS", "60000").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("exit handler"));
        return assert_eq!(output.status.code(), Some(70));
    }
    make_current();
    thread::spawn(|| while call!(cuInit(0)) == 0 {});
}
