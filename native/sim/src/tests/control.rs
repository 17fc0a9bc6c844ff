//! Divergence, barriers, calls and warp collectives, in programs that must run with no fault.

use super::{HOPPER, NULL_STREAM, Rig, module, profile, run};

fn each(threads: u32, value: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..threads).map(value).collect()
}

#[test]
fn a_loop_with_divergent_trip_counts_reconverges() {
    let body = "mov.u32 %r0, 0; mov.u32 %r1, 0;
        again: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra again;
        activemask.b32 %r2; popc.b32 %r2, %r2; add.u32 %r0, %r0, %r2; st.global.u32 [%own], %r0;";
    assert_eq!(run(body, 40), each(40, |t| t * (t + 1) / 2 + if t < 32 { 32 } else { 8 }));
}

#[test]
fn lanes_gather_at_a_join_that_comes_before_one_of_its_arms() {
    for join in ["", "bar.sync 0;"] {
        let body = format!(
            "mov.u32 %r0, %t; setp.lt.u32 %p0, %t, 16; @%p0 bra arm;
            join: {join} shfl.sync.bfly.b32 %r1, %r0, 16, 31, -1; st.global.u32 [%own], %r1; ret;
            arm: add.u32 %r0, %r0, 100; bra join;"
        );
        assert_eq!(run(&body, 32), each(32, |t| if t < 16 { t + 16 } else { t + 84 }));
    }
}

#[test]
fn collectives_leave_out_lanes_that_have_exited() {
    let body = "setp.ge.u32 %p0, %t, 4; @%p0 bra leave;
        redux.sync.add.u32 %r0, %t, -1; and.b32 %r1, %t, 1; match.any.sync.b32 %r1, %r1, -1;
        mad.lo.u32 %r0, %r0, 100, %r1; st.global.u32 [%own], %r0; leave: ret;";
    assert_eq!(run(body, 32)[..4], [605, 610, 605, 610]);
}

#[test]
fn an_unaligned_barrier_lets_threads_exit_first() {
    let body = "setp.ge.u32 %p0, %t, 40; @%p0 ret; barrier.red.popc.u32 %r0, 0, !%p0; st.global.u32 [%own], %r0;";
    assert_eq!(run(body, 96)[..40], [40; 40]);
}

#[test]
fn a_named_barrier_hands_shared_memory_from_one_warp_to_another() {
    let body = ".shared .u32 word; setp.lt.u32 %p0, %t, 32; @%p0 bra consume;
        st.shared.u32 [word], 42; bar.arrive 1, 64; ret;
        consume: bar.sync 1, 64; ld.shared.u32 %r0, [word]; st.global.u32 [%own], %r0;";
    assert_eq!(run(body, 64)[..32], [42; 32]);
}

#[test]
fn a_warp_that_spins_lets_the_others_run() {
    let body = ".shared .u32 flag; st.shared.u32 [flag], 0; bar.sync 0;
        setp.eq.u32 %p0, %t, 32; @%p0 st.volatile.shared.u32 [flag], 5;
        spin: ld.volatile.shared.u32 %r0, [flag]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin; st.global.u32 [%own], %r0;";
    assert_eq!(run(body, 64), [5; 64]);
}

#[test]
fn a_guarded_call_passes_registers_and_returns_early() {
    let callee = ".func (.reg .u32 y) clip(.reg .u32 x) { .reg .pred p; mov.u32 y, x; setp.lt.u32 p, x, 3; @p ret; mov.u32 y, 3; ret; }";
    let body = "mov.u32 %r0, 99; setp.ne.u32 %p0, %t, 1; @%p0 call (%r0), clip, (%t); st.global.u32 [%own], %r0;";
    let words = Rig::new(profile("h100")).run(&(module(HOPPER, body) + callee), 6);
    assert_eq!(words.unwrap(), [0, 99, 2, 3, 3, 3]);
}

#[test]
fn an_uninitialised_value_that_is_dropped_is_no_fault() {
    let body = "setp.lt.u32 %p0, %t, 2; @%p0 mov.u32 %r0, 7; add.u32 %r1, %r0, 1;
        setp.eq.u32 %p1, %r1, 8; and.pred %p1, %p1, %p0; selp.u32 %r2, %r1, 0, %p1; st.global.u32 [%own], %r2;";
    assert_eq!(run(body, 4), [8, 8, 0, 0]);
}

#[test]
fn every_thread_of_a_three_dimensional_launch_runs_once() {
    let mut body = String::from("mov.u32 %r0, 0; mov.u32 %r3, 0;");
    for (index, extent) in [("ctaid", "nctaid"), ("tid", "ntid")] {
        for axis in ["z", "y", "x"] {
            body += &format!(
                "mov.u32 %r1, %{index}.{axis}; mov.u32 %r2, %{extent}.{axis}; mad.lo.u32 %r0, %r0, %r2, %r1;"
            );
        }
    }
    body += "mad.wide.u32 %l0, %r0, 4, %out; mov.u32 %r1, %laneid; st.global.u32 [%l0], %r1;";
    let (rig, threads) = (Rig::new(profile("h100")), 7 * 5 * 4 * 60);
    let buffer = rig.allocate(4 * u64::from(threads));
    rig.launch(rig.kernel(&module(HOPPER, &body)), ([7, 5, 4], [5, 4, 3], 0), buffer).unwrap();
    assert_eq!(
        rig.words(buffer, threads as usize, NULL_STREAM).unwrap(),
        each(threads, |t| t % 60 % 32)
    );
}
