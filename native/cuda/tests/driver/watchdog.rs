//! On a card that drives a display, long kernels are cut into launches that its watchdog allows.

use rexla_dev::Case;
use rexla_dev::data::Values;

use crate::child::{count, spawn, split, subject};
use crate::ladder::Vm;

/// A watchdog, and two multiprocessors at 10 kHz: a launch may execute 40,000 ops.
const SLOW_CARD: (&str, &str) = ("REXLA_SIM_ATTRIBUTES", "17=1,16=2,13=10");

const GRAPHS: [(&str, &str); 8] = [
    (
        "%q: f32[40,40,16], %k: f32[40,24,16], %v: f32[40,24,16]",
        "%s = dot %q, %k left=[2] right=[2] left_batch=[0] right_batch=[0]
         %m = reduce_max %s axes=[2]
         %ms = broadcast %m axes=[0,1] : f32[40,40,24]
         %d = subtract %s, %ms
         %e = exp %d
         %t = sum %e axes=[2]
         %ts = broadcast %t axes=[0,1] : f32[40,40,24]
         %p = divide %e, %ts
         %y = dot %p, %v left=[2] right=[1] left_batch=[0] right_batch=[0]",
    ),
    ("%x: f32[400000]", "%y = exp %x"),
    ("%x: f64[600,500]", "%y = transpose %x axes=[1,0]"),
    ("%x: s32[1500,300]", "%y = sum %x axes=[1]"),
    ("%x: s32[200,4096]", "%y = sum %x axes=[0]"),
    ("%a: f32[200,64], %b: f32[64,200]", "%y = dot %a, %b left=[1] right=[0]"),
    ("%a: f16[700,32], %b: f16[32,600]", "%y = dot %a, %b left=[1] right=[0]"),
    ("%x: f32[4,8,32,32], %w: f32[16,8,3,3]", "%y = conv %x, %w low=[1,1] high=[1,1]"),
];

#[test]
fn long_kernels_are_cut_and_give_the_same_results() {
    let child = |_: &str| {
        for (parameters, statement) in GRAPHS {
            let text = format!("graph main({parameters}) {{\n{statement}\nreturn %y\n}}");
            let (case, before) = (Case::parse(&text, Values::Small).unwrap(), count("kernels_run"));
            case.check(&[subject(None).unwrap()]).unwrap_or_else(|error| panic!("{error}\n{text}"));
            assert!(count("kernels_run") > before + 3, "{text}");
        }
    };
    split(child, || drop(spawn("", &[("REXLA_SIM_PROFILE", "t4"), SLOW_CARD])));
}

/// Its blocks usually stay for the whole product.
#[test]
fn a_wgmma_kernel_is_cut_too() {
    let child = |_: &str| {
        let vm = Vm::start(None);
        vm.multiply([1024, 1024, 64]).unwrap();
        assert!(count("calls.cuTensorMapEncodeTiled") > 20 && count("kernels_run") > 10);
    };
    let slow = ("REXLA_SIM_ATTRIBUTES", "17=1,16=2,13=50");
    split(child, || drop(spawn("", &[("REXLA_SIM_PROFILE", "h100"), slow])));
}

/// A sum is never split for the watchdog, since that would change its order.
#[test]
fn a_block_that_outlasts_the_watchdog_alone_is_named_as_the_cause() {
    let child = |_: &str| {
        let text = "graph main(%x: f32[60000]) {\n%e = sin %x\n%y = sum %e axes=[0]\nreturn %y\n}";
        let error = subject(None).unwrap().run(&Case::parse(text, Values::Small).unwrap());
        assert!(error.unwrap_err().to_string().contains("a card that drives a display"));
    };
    let slower = ("REXLA_SIM_ATTRIBUTES", "17=1,16=2,13=1");
    split(child, || drop(spawn("", &[("REXLA_SIM_PROFILE", "t4"), slower])));
}
