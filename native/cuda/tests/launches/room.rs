//! The memory that the driver needs for itself, on a card that is nearly full.

use std::sync::Arc;

use parking_lot::Mutex;
use rexla_runtime::{Buffer, Client, CodeCache, Error};

use crate::child::{count, set};
use crate::{GRAPHS_ON, alone, chain, chained, compile, counting, enqueue, run, upload};

const MIB: u64 = 1 << 20;

/// Lets another process take all of the card but `bytes`.
fn leave(client: &Client, bytes: u64) {
    let own = count("live.bytes") + count("live.driver_bytes");
    set(
        "REXLA_SIM_TAKEN",
        &(client.device().memory_info().unwrap().total - own - bytes).to_string(),
    );
}

/// A buffer with a region of its own, of 8 MiB if it is the first.
fn ballast(client: &Client) -> Buffer {
    client.synchronize().unwrap();
    client.upload(&vec![0; 8 << 20]).unwrap()
}

fn try_compile(client: &Client, text: &str) -> Result<(), Error> {
    let module = Arc::new(rexla_ir::syntax::parse(text).unwrap());
    client.compile_with(&module, &CodeCache::Off).map(drop)
}

#[test]
fn buffers_leave_headroom_and_never_pass_the_free_memory() {
    alone(&[("REXLA_SIM_OVERCOMMIT", "0"), ("REXLA_SIM_OVERCOMMIT", "1")], |subject| {
        let client = &subject.client;
        leave(client, 32 * MIB);
        let too_much = client.grant_memory(33 * MIB, true);
        assert!(matches!(too_much, Err(Error::OutOfMemory { .. })), "{too_much:?}");

        let piece = vec![0; 256 << 10];
        let held: Vec<_> = (0..200).map_while(|_| client.upload(&piece).ok()).collect();
        assert_eq!(held.len() as u64, 4 * 31);
        compile(client, "graph main(%x: u32[8]) {\n%y = add %x, %x\nreturn %y\n}");
        assert_eq!(count("overcommitted_allocations"), 0);
    });
}

#[test]
fn a_preallocation_may_take_the_headroom() {
    alone(GRAPHS_ON, |subject| {
        leave(&subject.client, 32 * MIB);
        assert_eq!(subject.client.grant_memory(32 * MIB, true), Ok(()));
    });
}

#[test]
fn an_integrated_card_is_not_held_to_its_free_memory() {
    let child = |_: &str| {
        let client = crate::child::subject(None).unwrap().client;
        leave(&client, MIB);
        assert_eq!(ballast(&client).bytes(), 8 * MIB);
    };
    let settings = [("REXLA_SIM_OVERCOMMIT", "1"), ("REXLA_SIM_ATTRIBUTES", "18=1")];
    crate::child::split(child, || drop(crate::child::spawn("", &settings)));
}

#[test]
fn a_module_takes_idle_regions_or_fails_as_out_of_memory() {
    alone(GRAPHS_ON, |subject| {
        let (client, held) = (&subject.client, ballast(&subject.client));
        leave(client, 0);
        let error = try_compile(client, &chain(1)).unwrap_err();
        let explained = matches!(error, Error::OutOfMemory { in_use, .. } if in_use == 8 * MIB);
        assert!(explained && error.to_string().contains("driver has no room"), "{error}");
        drop(held);
        assert_eq!(try_compile(client, &chain(1)), Ok(()));
        assert_eq!(client.memory_statistics().reserved, 0);
    });
}

#[test]
fn so_does_a_trial_and_its_kernel_is_not_blamed() {
    let text = "graph main(%a: bf16[256,256]) {\n%b = dot %a, %a left=[1] right=[0]\nreturn %b\n}";
    alone(&[("REXLA_SIM_PROFILE", "a100")], |subject| {
        let client = &subject.client;
        set("REXLA_SIM_FAIL", "cuMemAlloc:1:2:always");
        assert!(matches!(try_compile(client, text), Err(Error::OutOfMemory { .. })));
        set("REXLA_SIM_FAIL", "");
        drop(ballast(client));
        set("REXLA_SIM_FAIL", "cuMemAlloc:1:2");
        let [launches] = counting(["launches"], || try_compile(client, text).unwrap());
        assert!(launches > 0 && client.memory_statistics().reserved == 0);
    });
}

#[test]
fn local_memory_is_taken_at_the_load_so_that_no_launch_needs_any() {
    alone(&[("REXLA_SIM_SPILL", ".entry:1040")], |subject| {
        let client = &subject.client;
        let (input, held) = (upload(client, [1; 8]), ballast(client));
        leave(client, 256 << 10);
        assert!(matches!(try_compile(client, &chain(1)), Err(Error::OutOfMemory { .. })));
        drop(held);
        let code = compile(client, &chain(1));
        leave(client, 0);
        assert_eq!(run(&code, &[&input]).unwrap().to_vec(), Ok(chained([1; 8], 1)));
    });
}

#[test]
fn a_graph_that_the_cards_thread_builds_takes_idle_regions() {
    alone(GRAPHS_ON, |subject| {
        let client = &subject.client;
        let (code, input) = (compile(client, &chain(3)), upload(client, [1; 8]));
        // The second run makes an arena, and its graph is another executable's.
        let other = compile(client, &chain(4));
        [&other, &other, &code].iter().for_each(|code| drop(run(code, &[&input]).unwrap()));
        drop(ballast(client));
        leave(client, 0);
        let replay =
            || assert_eq!(enqueue(&code, &input).unwrap().to_vec(), Ok(chained([1; 8], 3)));
        assert_eq!(counting(["graph_launches"], replay), [1]);
    });
}

#[test]
fn a_graph_that_finds_no_room_is_built_when_there_is_some() {
    alone(GRAPHS_ON, |subject| {
        let client = &subject.client;
        let (code, input) = (compile(client, &chain(2)), upload(client, [1; 8]));
        let replay = || assert_eq!(run(&code, &[&input]).unwrap().to_vec(), Ok(chained([1; 8], 2)));
        set("REXLA_SIM_FAIL", "cuGraphInstantiateWithFlags:1:2:always");
        let names = ["calls.cuGraphCreate", "graph_launches"];
        assert_eq!(counting(names, || (0..5).for_each(|_| replay())), [1, 0]);
        set("REXLA_SIM_FAIL", "");
        (0..4096).for_each(|_| drop(run(&code, &[&input]).unwrap()));
        assert_eq!(counting(names, replay), [0, 1]);
    });
}

#[test]
fn a_queued_launch_has_garbage_collected_and_keeps_the_regions_that_it_uses() {
    static GARBAGE: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());
    alone(GRAPHS_ON, |subject| {
        rexla_runtime::collect_with(|| GARBAGE.lock().clear());
        let client = &subject.client;
        let text = "graph main(%x: u8[8388608]) {
            %y = slice %x strides=[8] : u8[2]\n%z = add %y, %y\nreturn %z\n}";
        let (code, _small) = (compile(client, text), upload(client, [1; 8]));
        let (input, dead) = (client.upload(&vec![3; 8 << 20]).unwrap(), ballast(client));
        set("REXLA_SIM_FAIL", "cuLaunchKernel:1:2,cuLaunchKernel:2:2");
        let mut garbage = GARBAGE.lock();
        let output = enqueue(&code, &input).unwrap();
        garbage.extend([input, dead]);
        drop(garbage);
        assert_eq!(output.to_vec(), Ok(vec![6, 6]));
        assert_eq!(client.memory_statistics().reserved, 10 * MIB);

        set("REXLA_SIM_FAIL", "cuLaunchKernel:1:2:always");
        let error = enqueue(&code, &ballast(client)).unwrap().to_vec().unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { requested: 0, in_use: 1.., .. }), "{error}");
    });
}
