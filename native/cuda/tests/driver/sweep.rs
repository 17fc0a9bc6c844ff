//! Fails each driver call of a workload in turn: opening, compiling, running, reading and freeing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rexla_cuda::{CudaDevice, Driver};
use rexla_runtime::{Client, CodeCache, Device, Progress, Run};

use crate::child::{Scratch, count, counters, set, spawn, split, subject, workload};
use crate::device::gather_bytes;

/// Names the workload. They are apart because a sweep takes the square of a workload's time.
const WORKLOAD: &str = "REXLA_TEST_WORKLOAD";

fn work(scratch: &Scratch) -> Result<(), String> {
    match std::env::var(WORKLOAD).unwrap().as_str() {
        "compile" => compile(scratch),
        "cards" => cards().map_err(|error| error.to_string()),
        _ => {
            let client = subject(None)?.client;
            let outcome = replay(&client).map_err(|error| error.to_string());
            // Its calls are counted, so they are not left to the card's thread.
            while client.memory_statistics().reserved > 0 {
                client.release_stale_memory();
            }
            outcome
        }
    }
}

/// Launches kernels, replays them as a graph, queues that with new addresses, and shares the result.
fn replay(client: &Client) -> rexla_runtime::Result<()> {
    let scans: String =
        (0..4).map(|n| format!("%x{} = cumulative %x{n} op=sum\n", n + 1)).collect();
    let text = format!("graph main(%x0: u32[2]) {{\n{scans}return %x4\n}}");
    let code = client.compile(&rexla_ir::syntax::parse(&text).unwrap().into())?;
    let mut value = client.upload(bytemuck::cast_slice(&[1u32, 0]))?;
    for _ in 0..2 {
        let progress = Run::new(code.clone(), vec![value])?.advance(Duration::MAX)?;
        let Progress::Done(mut outputs) = progress else { panic!("the run did not end") };
        value = outputs.remove(0);
    }
    // It is not queued if the arena was refused, or CUDA has been lost.
    let queued = Run::enqueue(&code, vec![value.clone()]);
    let (value, sum) = queued.map_or((value, 8), |mut outputs| (outputs.remove(0), 12));
    assert_eq!(value.to_vec()?, bytemuck::cast_slice::<u32, u8>(&[1, sum]));
    value.export(0)?;

    let other = subject(None).map_err(rexla_runtime::Error::Device)?.client;
    // SAFETY: `value` outlives the buffer, and is not the other client's.
    let borrowed = unsafe { other.borrow(value.pointer()?, 8) }?;
    assert_eq!(borrowed.to_vec()?, other.import(&value)?.to_vec()?);
    Ok(())
}

/// Takes local memory for a kernel, and copies from one card to the other.
fn cards() -> Result<(), Box<dyn std::error::Error>> {
    let driver = Driver::load()?;
    let [one, other] = [CudaDevice::open(&driver, 0)?, CudaDevice::open(&driver, 1)?];
    one.load(&[gather_bytes(2, 1)], &CodeCache::Off)?;
    let [one, other] = [one, other].map(|card| Client::new(Arc::new(card)));
    assert_eq!(other.import(&one.upload(&[1, 2])?)?.to_vec()?, [1, 2]);
    Ok(())
}

/// Checks the results too. The second device finds on disk what the first one compiled.
fn compile(scratch: &Scratch) -> Result<(), String> {
    let folder = scratch.0.join("cache");
    workload().check(&[subject(Some(&folder))?])?;
    let second = subject(Some(&folder))?;
    second.client.compile(&workload().module).map_err(|error| error.to_string())?;
    // Too large for the staging ring.
    let data = vec![7; 600_000];
    // The second finds the card busy with the first.
    let upload = || second.client.upload(&data);
    let read = upload().and_then(|_first| upload()?.to_vec());
    assert!(read.map_err(|error| error.to_string())? == data);
    Ok(())
}

fn child(case: &str) {
    let scratch = Scratch::new();
    let outcome = work(&scratch);
    if case.is_empty() {
        outcome.unwrap();
        let calls = counters().into_iter().filter(|(name, _)| name.starts_with("calls."));
        return calls.for_each(|(name, count)| println!("\n{name} {count}"));
    }
    assert_eq!(count("injected"), 1);
    let (code, sticky) = (case.split(':').nth(2).unwrap(), case.ends_with("sticky"));
    if let Err(error) = outcome {
        let named = error.contains(&format!("CUDA error {code}"));
        assert!(named || (code == "2" && error.contains("out of memory")), "{error}");
        assert!(sticky || !error.contains("restart"), "{error}");
    }
    if sticky {
        let error = work(&scratch).unwrap_err();
        return assert!(error.contains("restart the VM"), "{error}");
    }

    set("REXLA_SIM_FAIL", "");
    work(&scratch).unwrap();
    let live = |kind| count(&format!("live.{kind}"));
    let (driver, started) = (Driver::load().unwrap(), Instant::now());
    let open = |ordinal| CudaDevice::open(&driver, ordinal).unwrap();
    let devices: Vec<_> = (0..driver.device_count()).map(open).collect();
    // Graphs and modules go at the next load, and a card's thread may be the last to let go of them.
    let left = loop {
        devices.iter().for_each(|device| drop(device.load(&[], &CodeCache::Off).unwrap()));
        let left = ["allocations", "modules", "links", "graphs", "graph_execs"].map(live);
        if left == [0; 5] || started.elapsed() > Duration::from_secs(30) {
            break left;
        }
        std::thread::sleep(Duration::from_millis(1));
    };
    assert_eq!(left, [0; 5]);
    assert_eq!(live("contexts"), devices.len() as u64);
    // The context keeps the ring, a piece for reads, a stream, memory and two events for each
    // direction of large transfers, and an event for each thread that has waited at once.
    assert!(live("streams") <= 3 && live("pinned_allocations") <= 4 && live("events") <= 6);
}

fn sweep(failure: &str) {
    split(child, || {
        for (workload, waits) in [("compile", 2), ("replay", 3), ("cards", 1)] {
            // Allocations of their own make many more calls, and rule out graphs and the queue.
            let [plain, workload] = [("REXLA_CUDA_EXACT_ALLOCATIONS", "0"), (WORKLOAD, workload)];
            let mut settings = vec![plain, workload];
            if workload.1 == "cards" {
                let linked = [("REXLA_SIM_DEVICES", "2"), ("REXLA_SIM_PEERS", "1")];
                settings.extend(linked.into_iter().chain([("REXLA_SIM_SPILL", ".entry:2048")]));
            }
            let printed = spawn("", &settings);
            let calls =
                printed.lines().filter_map(|line| line.strip_prefix("calls.")?.split_once(' '));
            let mut cases = 0;
            for (entry, count) in calls {
                for nth in 1..=count.parse().unwrap() {
                    let case = format!("{entry}:{nth}:{failure}");
                    spawn(&case, &[&settings[..], &[("REXLA_SIM_FAIL", &case)]].concat());
                    cases += 1;
                }
            }
            println!("{cases} calls failed in turn");
            assert!(cases > 100, "{printed}");
            assert_eq!(workload.1 == "replay", printed.contains("calls.cuGraphLaunch 2"));
            assert!(printed.contains(&format!("calls.cuStreamWaitEvent {waits}")), "{printed}");
            for entry in ["cuCtxSetLimit 1", "cuCtxEnablePeerAccess 2"] {
                assert_eq!(workload.1 == "cards", printed.contains(entry));
            }
        }
    });
}

#[test]
fn an_ordinary_error_at_any_call_does_no_lasting_harm() {
    sweep("2");
}

#[test]
fn an_unknown_error_at_any_call_does_no_lasting_harm() {
    sweep("54321");
}

#[test]
fn a_fault_at_any_call_asks_for_a_restart() {
    sweep("700:sticky");
}

#[test]
fn an_unknown_fault_at_any_call_asks_for_a_restart() {
    sweep("799:sticky");
}
