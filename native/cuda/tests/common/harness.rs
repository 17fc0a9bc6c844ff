//! The harness of the tests that need a GPU. Rust's own cannot skip a test at run time, so one that
//! found no card would have to pass.

#![allow(dead_code, reason = "each test binary has needs of its own")]

use std::panic::resume_unwind;

use libtest_mimic::{Arguments, Completion, Trial};
use rexla_cuda::{Driver, Unavailable};
use rexla_dev::is_simulated;

/// What `#[test]` registers.
pub struct Test {
    pub path: &'static str,
    pub run: fn(),
}

inventory::collect!(Test);

struct Skipped(String);

pub fn main() {
    let mut trials: Vec<Trial> = inventory::iter::<Test>().map(trial).collect();
    assert!(!trials.is_empty(), "the crate lacks `#[macro_use] extern crate rexla_test_macro;`");
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn trial(test: &'static Test) -> Trial {
    let (_crate, name) = test.path.split_once("::").unwrap();
    Trial::ignorable_test(name, move || {
        // As with Rust's harness, a test finds its name as that of its thread.
        let thread = std::thread::Builder::new().name(name.into()).spawn(test.run)?;
        let Err(payload) = thread.join() else { return Ok(Completion::Completed) };
        let Skipped(need) = *payload.downcast().unwrap_or_else(|panic| resume_unwind(panic));
        match std::env::var_os("REXLA_TEST_NO_SKIPS") {
            Some(_) => Err(format!("needs {need}, and REXLA_TEST_NO_SKIPS is set").into()),
            None => Ok(Completion::ignored_with(format!("needs {need}"))),
        }
    })
}

/// Ends the test, which is reported as ignored for want of `need`. Call it on the test's own thread.
pub fn skip(need: &str) -> ! {
    resume_unwind(Box::new(Skipped(need.into())))
}

pub fn require(is_met: bool, need: &str) {
    if !is_met {
        skip(need);
    }
}

pub fn require_simulator() {
    require(is_simulated(), "the simulator");
}

/// Skips the test on a machine with no driver. One that is there but does not work is a failure.
pub fn driver() -> std::sync::Arc<Driver> {
    match Driver::load() {
        Ok(driver) => driver,
        Err(Unavailable::NoDriver) if !is_simulated() => skip("a GPU"),
        Err(error) => panic!("{error}"),
    }
}
