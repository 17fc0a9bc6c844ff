//! Launch limits, memory, and the order in which queued work runs.

use super::{HOPPER, NULL_STREAM, Rig, config, module, profile};
use crate::driver::Handle;
use crate::heap::Origin;
use crate::status::Status;

const UNWRITTEN: u32 = u32::MAX;

impl Rig {
    fn stream(&self, blocking: bool) -> Handle {
        self.with(|context| Ok(context.create_stream(blocking))).unwrap()
    }

    fn set(&self, buffer: u64, value: u32, stream: Handle) {
        self.with(|context| context.fill(buffer, value.to_le_bytes(), 4, 1, stream)).unwrap();
    }

    fn word(&self, buffer: u64, stream: Handle) -> u32 {
        self.words(buffer, 1, stream).unwrap()[0]
    }
}

#[test]
fn launch_limits() {
    let rig = Rig::new(profile("h100"));
    let bounded = |directive: &str| {
        rig.kernel(&module(HOPPER, "").replace("buffer) {", &format!("buffer) {directive} {{")))
    };
    let (free, at_most, exactly) =
        (bounded(""), bounded(".maxntid 64, 2 .minnctapersm 2"), bounded(".reqntid 32, 2"));
    for (kernel, shape, legal) in [
        (free, ([i32::MAX as u32, 65535, 65535], [16, 1, 64], 49152), true),
        (free, ([0, 1, 1], [1; 3], 0), false),
        (free, ([1 << 31, 1, 1], [1; 3], 0), false),
        (free, ([1, 65536, 1], [1; 3], 0), false),
        (free, ([1; 3], [1, 1, 65], 0), false),
        (free, ([1; 3], [33, 32, 1], 0), false),
        (free, ([1; 3], [1; 3], 49153), false),
        (at_most, ([1; 3], [128, 1, 1], 0), true),
        (at_most, ([1; 3], [129, 1, 1], 0), false),
        (exactly, ([1; 3], [32, 2, 1], 0), true),
        (exactly, ([1; 3], [64, 1, 1], 0), false),
    ] {
        assert_eq!(
            rig.launch(kernel, shape, 0).err(),
            (!legal).then_some(Status::INVALID_VALUE),
            "{shape:?}"
        );
    }
}

#[test]
fn shared_memory_past_48_kib_needs_an_opt_in_within_the_cards_limit() {
    for (card, limit) in
        [("m2000", 48 << 10), ("t4", 64 << 10), ("rtx5090", 99 << 10), ("h100", 227 << 10)]
    {
        let rig = Rig::new(profile(card));
        let body = format!("st.shared.u32 [pool+{}], 1;", limit - 4);
        let kernel = rig
            .kernel(&(module(("6.0", "sm_50"), &body) + ".extern .shared .align 16 .b8 pool[];"));
        let opt_in = |bytes| rig.with(|context| context.set_function_attribute(kernel, 8, bytes));
        let run = |bytes| {
            rig.launch(kernel, ([1; 3], [1; 3], bytes), 0)
                .and_then(|()| rig.with(|context| context.synchronise()))
        };
        assert_eq!((opt_in(limit + 1), opt_in(limit)), (Err(Status::INVALID_VALUE), Ok(())));
        assert_eq!(
            (run(limit as u32), run(limit as u32 - 4)),
            (Ok(()), Err(Status::ILLEGAL_ADDRESS))
        );
    }
}

#[test]
fn memory_runs_out_and_comes_back() {
    let rig =
        Rig::new(config(&[("REXLA_SIM_PROFILE", "t4"), ("REXLA_SIM_MEMORY", "1000")]).unwrap());
    let first = rig.allocate(600);
    assert_eq!(
        rig.with(|context| context.allocate(401, Origin::Device)),
        Err(Status::OUT_OF_MEMORY)
    );
    assert_eq!(rig.with(|context| context.allocate(0, Origin::Device)), Err(Status::INVALID_VALUE));
    assert_eq!(
        rig.with(|context| context.upload(first + 597, &[0; 4], None)),
        Err(Status::INVALID_VALUE)
    );
    assert_eq!(
        rig.with(|context| context.free(first + 4, Origin::Device)),
        Err(Status::INVALID_VALUE)
    );
    assert_eq!(rig.with(|context| context.free(first, Origin::Device)), Ok(()));
    assert_eq!(rig.with(|context| context.free(first, Origin::Device)), Err(Status::INVALID_VALUE));
    assert_eq!(rig.with(|context| Ok(context.free_bytes())), Ok(1000));
}

#[test]
fn a_card_larger_than_the_host_can_be_allocated() {
    let rig = Rig::new(profile("a100"));
    let last = rig.allocate(79 << 30) + (79 << 30) - 4;
    rig.set(last, 5, NULL_STREAM);
    assert_eq!(rig.word(last, NULL_STREAM), 5);
}

#[test]
fn a_stream_sees_another_streams_work_only_through_an_event() {
    let rig = Rig::new(profile("t4"));
    let (buffer, producer, consumer) = (rig.allocate(4), rig.stream(false), rig.stream(false));
    let event = rig.with(|context| Ok(context.create_event(true))).unwrap();
    rig.set(buffer, 1, producer);
    rig.with(|context| context.record_event(event, producer)).unwrap();
    rig.set(buffer, 2, producer);
    assert_eq!([rig.word(buffer, consumer), rig.word(buffer, NULL_STREAM)], [UNWRITTEN; 2]);
    assert_eq!(
        rig.with(|context| context.elapsed_milliseconds(event, event)),
        Err(Status::NOT_READY)
    );
    rig.with(|context| context.wait_for_event(consumer, event)).unwrap();
    assert_eq!(rig.word(buffer, consumer), 1);
    assert_eq!(rig.with(|context| context.elapsed_milliseconds(event, event)), Ok(0.0));
    let query = || rig.with(|context| context.query_stream(producer));
    assert_eq!([(); 3].map(|()| query()), [Err(Status::NOT_READY), Err(Status::NOT_READY), Ok(())]);
    assert_eq!(rig.word(buffer, consumer), 2);
}

#[test]
fn the_null_stream_orders_only_blocking_streams() {
    let rig = Rig::new(profile("t4"));
    let (buffer, blocking, free) = (rig.allocate(4), rig.stream(true), rig.stream(false));
    rig.with(|context| context.upload(buffer, &[1, 0, 0, 0], None)).unwrap();
    assert_eq!([rig.word(buffer, free), rig.word(buffer, blocking)], [UNWRITTEN, 1]);
    rig.set(buffer, 2, blocking);
    rig.with(|context| context.destroy_stream(blocking)).unwrap();
    assert_eq!(rig.word(buffer, NULL_STREAM), 2);
    assert_eq!(rig.words(buffer, 1, blocking), Err(Status::INVALID_HANDLE));
}

#[test]
fn a_device_copy_carries_what_is_uninitialised() {
    let rig = Rig::new(profile("h100"));
    let (source, target) = (rig.allocate(4), rig.allocate(4));
    rig.set(target, 1, NULL_STREAM);
    rig.with(|context| context.copy(target, source, 4, None)).unwrap();
    rig.launch(rig.kernel(&module(HOPPER, "ld.u32 %r0, [%out];")), ([1; 3], [1; 3], 0), target)
        .unwrap();
    assert_eq!(rig.with(|context| context.synchronise()), Err(Status::LAUNCH_FAILED));
}

#[test]
fn cards_have_their_own_memory_and_the_last_release_destroys_it() {
    let rig = Rig::new(config(&[("REXLA_SIM_PROFILE", "t4"), ("REXLA_SIM_DEVICES", "2")]).unwrap());
    let (buffer, second) = (rig.allocate(4), rig.driver.retain(1).unwrap());
    assert_eq!(rig.driver.retain(2), Err(Status::INVALID_DEVICE));
    assert_eq!(
        rig.driver.within(second, |context| context.upload(buffer, &[0], None)),
        Err(Status::INVALID_VALUE)
    );
    rig.driver.release(0).unwrap();
    assert_eq!(rig.words(buffer, 1, NULL_STREAM), Err(Status::CONTEXT_IS_DESTROYED));
    rig.driver.retain(0).unwrap();
    assert_eq!(rig.words(buffer, 1, NULL_STREAM), Err(Status::INVALID_VALUE));
}

#[test]
fn elapsed_time_is_a_function_of_the_work_done() {
    let rig = Rig::new(profile("h100"));
    let kernel = rig.kernel(&module(HOPPER, ""));
    let time = |blocks| {
        let [start, end] = [(); 2].map(|()| rig.with(|it| Ok(it.create_event(true))).unwrap());
        rig.with(|context| context.record_event(start, NULL_STREAM)).unwrap();
        rig.launch(kernel, ([blocks, 1, 1], [64, 1, 1], 0), 0).unwrap();
        rig.with(|context| context.record_event(end, NULL_STREAM)).unwrap();
        rig.with(|it| it.synchronise().and_then(|()| it.elapsed_milliseconds(start, end))).unwrap()
    };
    assert!(time(999) == time(999) && time(999) > time(998) && time(1) > 0.0);
}
