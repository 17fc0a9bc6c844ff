//! What reads and uploads wait for, while the simulator holds a kernel up.

use std::sync::Arc;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use rexla_runtime::{Buffer, Client, Executable};

use crate::child::set;
use crate::{GRAPHS_ON, alone, compile, counting, run};

const CHUNK: usize = 4 << 20;

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

/// Takes every 2^19th byte and applies `op` to it and itself. The PTX has the op's name.
fn sampler(client: &Client, bytes: usize, op: &str) -> Arc<Executable> {
    let slice = format!("%y = slice %x strides=[{}] : u8[{}]", 1 << 19, bytes.div_ceil(1 << 19));
    compile(
        client,
        &format!("graph main(%x: u8[{bytes}]) {{\n{slice}\n%z = {op} %y\nreturn %z\n}}"),
    )
}

fn ones_sampled(data: &[u8]) -> Vec<u8> {
    data.iter().step_by(1 << 19).map(|byte| byte.count_ones() as u8).collect()
}

/// Does `start`, then waits until some thread polls the card.
fn until_polled<T>(start: impl FnOnce() -> T) -> T {
    let polls = || crate::child::count("calls.cuEventQuery");
    let (before, started) = (polls(), start());
    while polls() < before + 10 {
        sleep(Duration::from_millis(1));
    }
    started
}

#[test]
fn a_read_stalls_no_other_thread_and_waits_for_no_later_work() {
    alone(GRAPHS_ON, |subject| {
        let client = &subject.client;
        for bytes in [1, 3 * CHUNK + 1] {
            let data = noise(1, bytes);
            let [earlier, later] = ["population_count", "count_leading_zeros"];
            let [earlier, later] = [earlier, later].map(|op| sampler(client, bytes, op));
            let buffer = client.upload(&data).unwrap();
            client.synchronize().unwrap();
            set("REXLA_SIM_HANG", "popc");
            run(&earlier, &[&buffer]).unwrap();
            scope(|scope| {
                let reader = until_polled(|| scope.spawn(|| buffer.to_vec().unwrap()));
                let others = [client.upload(&[1]).unwrap(), client.upload(&data).unwrap()];
                run(&later, &[&others[1]]).unwrap();
                assert!(!reader.is_finished());
                set("REXLA_SIM_HANG", "clz");
                assert!(reader.join().unwrap() == data);
            });
            set("REXLA_SIM_HANG", "");
        }
        assert_eq!(crate::child::count("blocked_calls"), 0);
    });
}

#[test]
fn a_long_wait_sleeps() {
    alone(GRAPHS_ON, |subject| {
        let client = &subject.client;
        let (code, input) = (sampler(client, 1, "population_count"), client.upload(&[7]).unwrap());
        client.synchronize().unwrap();
        set("REXLA_SIM_HANG", "popc");
        let output = run(&code, &[&input]).unwrap();
        scope(|scope| {
            let reader = until_polled(|| scope.spawn(|| output.to_vec()));
            sleep(Duration::from_millis(100));
            // From now on each sleep lasts a millisecond or more, however busy the machine is.
            let started = Instant::now();
            let [polls] = counting(["calls.cuEventQuery"], || sleep(Duration::from_millis(50)));
            assert!(u128::from(polls) <= started.elapsed().as_millis() + 3, "{polls}");
            set("REXLA_SIM_HANG", "");
            assert_eq!(reader.join().unwrap(), Ok(vec![3]));
        });
    });
}

#[test]
fn an_upload_crosses_the_bus_while_a_kernel_still_reads_its_block() {
    alone(&[("REXLA_SIM_EAGER_COPIES", "0"), ("REXLA_SIM_EAGER_COPIES", "1")], |subject| {
        let (client, bytes) = (&subject.client, 5 * CHUNK);
        let (code, [old, new]) =
            (sampler(client, bytes, "population_count"), [1, 2].map(|seed| noise(seed, bytes)));
        let input = client.upload(&old).unwrap();
        let block = input.pointer().unwrap();
        set("REXLA_SIM_HANG", "popc");
        let output = run(&code, &[&input]).unwrap();
        drop(input);
        // It has more chunks than the host has pieces, so it returns only if some have crossed.
        let next = client.upload(&new).unwrap();
        set("REXLA_SIM_HANG", "");
        assert_eq!((output.to_vec(), next.pointer()), (Ok(ones_sampled(&old)), Ok(block)));
        assert!(next.to_vec().unwrap() == new);

        let held = crate::child::count("live.bytes") - client.memory_statistics().reserved;
        (0..2).for_each(|_| client.release_stale_memory());
        let left = crate::child::count("live.bytes") - client.memory_statistics().reserved;
        assert!(held > 0 && left == 0, "{held} {left}");
    });
}

/// On a card of 512 MiB the ring has two slots, so each upload goes round it.
#[test]
fn uploads_between_kernels_are_right_in_either_order_of_the_streams() {
    alone(&[("REXLA_SIM_MEMORY", "536870912")], |subject| {
        let (client, bytes) = (&subject.client, 3 * CHUNK + 5);
        let code = sampler(client, bytes, "population_count");
        let all = [1, 2, 3].map(|seed| noise(seed, bytes));
        for eager in ["0", "1"] {
            set("REXLA_SIM_EAGER_COPIES", eager);
            let step = |data: &Vec<u8>| run(&code, &[&client.upload(data).unwrap()]).unwrap();
            let mut outputs: Vec<Buffer> = Vec::new();
            let [relayed] =
                counting(["calls.cuMemcpyDtoDAsync"], || outputs.extend(all.iter().map(step)));
            assert_eq!(relayed, 8, "all but the first, which finds the card idle");
            for (output, data) in outputs.iter().zip(&all) {
                assert_eq!(output.to_vec(), Ok(ones_sampled(data)));
            }
        }
    });
}
