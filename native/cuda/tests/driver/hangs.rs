//! Kernels that do not finish.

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
