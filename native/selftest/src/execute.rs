//! Runs a program to its end on the calling thread.

use std::sync::Arc;
use std::time::Duration;

use rexla_runtime::{Buffer, Client, Error, Executable, Progress, Result, Run};

pub fn upload(client: &Client, inputs: &[Vec<u8>]) -> Result<Vec<Buffer>> {
    inputs.iter().map(|input| client.upload(input)).collect()
}

pub fn download(buffers: &[Buffer]) -> Result<Vec<Vec<u8>>> {
    buffers.iter().map(Buffer::to_vec).collect()
}

pub fn run(code: &Arc<Executable>, inputs: &[Buffer]) -> Result<Vec<Buffer>> {
    match Run::new(code.clone(), inputs.into())?.advance(Duration::MAX)? {
        Progress::Done(outputs) => Ok(outputs),
        _ => Err(Error::Device("the run stopped before its end".into())),
    }
}

/// As a user's call does, leaves the run to the card's thread if it can.
pub fn enqueue(code: &Arc<Executable>, inputs: &[Buffer]) -> Result<Vec<Buffer>> {
    Run::enqueue(code, inputs.into()).map_or_else(|| run(code, inputs), Ok)
}
