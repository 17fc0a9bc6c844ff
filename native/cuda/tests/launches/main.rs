//! The queue, graphs, staged transfers and shared memory, by the simulator's counters.

#![allow(unexpected_cfgs, reason = "`inventory` names systems that some compilers do not know")]

#[macro_use]
extern crate rexla_test_macro;

#[path = "../common/harness.rs"]
mod harness;

#[allow(dead_code, reason = "the driver's tests use the rest")]
#[path = "../driver/child.rs"]
mod child;
mod control;
mod custom;
mod graphs;
mod mesh;
mod queue;
mod room;
mod transfers;
mod waits;

use std::sync::Arc;
use std::time::Duration;

use rexla_dev::Subject;
use rexla_runtime::{Buffer, Client, CodeCache, Executable, Progress, Result, Run};

fn main() {
    harness::main();
}

/// Runs `test` in a process of its own for each of `settings`, with buffers carved from regions.
fn alone(settings: &[(&str, &str)], test: impl FnOnce(Subject)) {
    let plain = ("REXLA_CUDA_EXACT_ALLOCATIONS", "0");
    child::split(
        |_| test(child::subject(None).unwrap()),
        || settings.iter().for_each(|&setting| drop(child::spawn("", &[plain, setting]))),
    );
}

const GRAPHS_ON: &[(&str, &str)] = &[("REXLA_CUDA_GRAPHS", "on")];

/// Each link is two kernels that do not fuse: it adds `%one`, then takes the running sum.
fn links(count: usize) -> String {
    let link = |n| format!("%a{n} = add %x{n}, %one\n%x{} = cumulative %a{n} op=sum\n", n + 1);
    format!("%one = const value=1 : u32[8]\n{}", (0..count).map(link).collect::<String>())
}

fn chain(count: usize) -> String {
    format!("graph main(%x0: u32[8]) {{\n{}return %x{count}\n}}", links(count))
}

/// What that many links make of `words`.
fn chained(mut words: [u32; 8], count: usize) -> Vec<u8> {
    for _ in 0..count {
        let mut sum = 0u32;
        for word in &mut words {
            sum = sum.wrapping_add(*word).wrapping_add(1);
            *word = sum;
        }
    }
    bytemuck::cast_slice(&words).to_vec()
}

fn compile(client: &Client, text: &str) -> Arc<Executable> {
    let module = Arc::new(rexla_ir::syntax::parse(text).unwrap());
    client.compile_with(&module, &CodeCache::Off).unwrap()
}

fn upload(client: &Client, words: [u32; 8]) -> Buffer {
    client.upload(bytemuck::cast_slice(&words)).unwrap()
}

/// The first output of a run on the calling thread.
fn run(code: &Arc<Executable>, inputs: &[&Buffer]) -> Result<Buffer> {
    let inputs = inputs.iter().copied().cloned().collect();
    match Run::new(code.clone(), inputs)?.advance(Duration::MAX)? {
        Progress::Done(mut outputs) => Ok(outputs.remove(0)),
        _ => panic!("the run did not end"),
    }
}

/// The first output of a queued run.
fn enqueue(code: &Arc<Executable>, input: &Buffer) -> Option<Buffer> {
    Run::enqueue(code, vec![input.clone()]).map(|mut outputs| outputs.remove(0))
}

/// How far each counter moves during `work`.
fn counting<const N: usize>(names: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let read = || {
        let all = child::counters();
        names.map(|name| all.iter().find(|(found, _)| found == name).map_or(0, |found| found.1))
    };
    let before = read();
    work();
    let after = read();
    std::array::from_fn(|at| after[at] - before[at])
}
