//! Kernels that do not finish, and threads that have not when the process exits.

use std::time::Duration;

use rexla_runtime::{CodeCache, Device};

use crate::child::{count, set, spawn, split};
use crate::device::{Region, gather_bytes};
use crate::open;

#[test]
fn a_bounded_wait_gives_the_card_up_and_nothing_blocks_afterwards() {
    let child = |_: &str| {
        let device = open();
        let [from, to] = [(); 2].map(|()| Region::new(&device, 2).unwrap());
        from.write(0, &[1, 2]);
        to.gather(&from, 1);
        assert_eq!(device.synchronize_within(Duration::from_secs(200)), Ok(()));

        set("REXLA_SIM_HANG", ".entry");
        to.gather(&from, 1);
        std::thread::scope(|scope| {
            let unbounded = scope.spawn(|| device.synchronize());
            let error = device.synchronize_within(Duration::from_millis(50)).unwrap_err();
            let text = error.to_string();
            assert!(text.contains("did not finish") && text.contains("restart the VM"), "{text}");
            assert_eq!(unbounded.join().unwrap(), Err(error.clone()));
            assert_eq!(device.reserve(1), Err(error.clone()));
            assert_eq!(device.load(&[gather_bytes(2, 2)], &CodeCache::Off).err(), Some(error));
        });
        drop((from, to));
        drop(device);
        assert_eq!(count("blocked_calls"), 0);
    };
    split(child, || drop(spawn("", &[])));
}

/// The simulator ends the process with a failure if its exit handler meets a call.
#[test]
fn no_thread_is_in_the_driver_when_it_exits() {
    let child = |case: &str| {
        let device: &'static _ = Box::leak(Box::new(open()));
        let [from, to] = [(); 2].map(|()| Region::new(device, 2).unwrap());
        from.write(0, &[1, 2]);
        let programs = device.load(&[gather_bytes(2, 1)], &CodeCache::Off).unwrap();
        // With a kernel that hangs, the stream fills up and a launch blocks inside the driver.
        let (counter, least) = if case == "stuck" { ("blocked_calls", 1) } else { ("launches", 9) };
        std::thread::spawn(move || {
            // SAFETY: both regions have the sizes that the kernel declares.
            while unsafe { programs[0].launch(&[from.address, to.address]) }.is_ok() {}
            drop((from, to));
        });
        while count(counter) < least {
            std::thread::yield_now();
        }
    };
    split(child, || {
        spawn("busy", &[("REXLA_SIM_EXIT_MS", "50")]);
        spawn("stuck", &[("REXLA_SIM_HANG", ".entry")]);
    });
}
