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
        assert_eq!((launch(plain, 1), queries()), (0, [600, 0, 0]));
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
        assert_eq!((launch(enough, 384), queries()), (0, [600, 0, 0]));
        assert_eq!((launch(short, 384), queries()), (0, [600; 3]));
    });
}
