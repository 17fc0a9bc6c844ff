//! Runs a routine on the host: waits for its operands, reads them back, and uploads the results.

use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use bytemuck::{cast_slice, cast_slice_mut};
use rexla_ir::routine::Call;
use rexla_routines::{Prepared, Workers};
use rexla_runtime::{Address, Error, Program, Result, host};

use crate::context::Context;

/// A thread is worth starting for this much of [`Call::work`], some hundreds of microseconds. Guessed.
const WORK_PER_THREAD: u64 = 1 << 22;

struct HostRoutine {
    prepared: Prepared,
    threads: usize,
    context: Arc<Context>,
}

pub(crate) fn load(call: &Call, context: &Arc<Context>) -> Result<Box<dyn Program>> {
    let prepared = Prepared::new(call, rexla_routines::Level::best()).map_err(failure)?;
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let threads = (call.work() / WORK_PER_THREAD).clamp(1, cores as u64) as usize;
    Ok(Box::new(HostRoutine { prepared, threads, context: context.clone() }))
}

/// The results of `call` for operands that are on the host already, and aligned.
pub(crate) fn evaluate(call: &Call, inputs: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
    let prepared = Prepared::new(call, rexla_routines::Level::best()).map_err(failure)?;
    let results = call.results.iter().map(|ty| Mirror::new((&0, ty.bytes() as usize)));
    let mut results = results.collect::<Result<Vec<_>>>()?;
    let mut to: Vec<&mut [u8]> = results.iter_mut().map(Mirror::data_mut).collect();
    prepared.run(inputs, &mut to, Workers::spawned(1)).map_err(failure)?;
    Ok(results.iter().map(|mirror| mirror.data().to_vec()).collect())
}

fn failure(error: rexla_routines::Error) -> Error {
    match error {
        rexla_routines::Error::OutOfMemory { bytes } => host::shortage(bytes as u64),
        rexla_routines::Error::Invalid(message) => Error::Device(message),
    }
}

/// A buffer's copy on the host, in words so that it is aligned for any element.
struct Mirror {
    address: Address,
    bytes: usize,
    words: Vec<u64>,
}

impl Mirror {
    fn new((&address, bytes): (&Address, usize)) -> Result<Self> {
        let words = rexla_routines::zeros(bytes.div_ceil(size_of::<u64>())).map_err(failure)?;
        Ok(Self { address, bytes, words })
    }

    fn data(&self) -> &[u8] {
        &cast_slice(&self.words)[..self.bytes]
    }

    fn data_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[..self.bytes]
    }
}

impl Program for HostRoutine {
    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        let [inputs, results] = self.prepared.split(buffers).map_err(failure)?;
        let [inputs, results] = [inputs, results].map(Vec::from_iter);
        // The heap may promise more than the machine has, and the process would be killed for it.
        let mirrors = inputs.iter().chain(&results).map(|&(_, bytes)| bytes);
        let working =
            [self.prepared.scratch_bytes(self.threads), self.prepared.heap_bytes(self.threads)];
        host::admit(mirrors.chain(working).fold(0, usize::saturating_add) as u64)?;
        let mut inputs = inputs.into_iter().map(Mirror::new).collect::<Result<Vec<_>>>()?;
        let mut results = results.into_iter().map(Mirror::new).collect::<Result<Vec<_>>>()?;
        let call = self.prepared.call();
        let in_place = call.args.len() - call.inputs().len();
        for mirror in inputs.iter_mut().chain(&mut results[..in_place]) {
            // SAFETY: the caller vouches for the buffer, which holds an operand.
            unsafe { self.context.read(mirror.address, mirror.data_mut()) }?;
        }
        let from: Vec<&[u8]> = inputs.iter().map(Mirror::data).collect();
        let mut to: Vec<&mut [u8]> = results.iter_mut().map(Mirror::data_mut).collect();
        let workers = Workers::spawned(self.threads);
        self.prepared.run(&from, &mut to, workers).map_err(failure)?;
        results.iter().try_for_each(|mirror| {
            // SAFETY: the caller vouches for the buffer, and nothing else is using a result.
            unsafe { self.context.staging.write(&self.context, mirror.address, mirror.data()) }
        })
    }
}
