//! Programs that are partitioned over a mesh, and the start of their runs.
//!
//! A partition is compiled and explained as any program is, once for each device.

use std::sync::Arc;

use rexla_ir::graph::Axes;
use rexla_runtime::MeshRun;
use rexla_shard::{Call, Mesh, Partition, Sharding};
use rustler::{Env, Resource, ResourceArc, Term};

use crate::advance::{SHORT_SLICE, drive};
use crate::failure::{Result, on_large_stack};
use crate::reply::reply;
use crate::run::{AnyRun, Code, start};
use crate::source::Source;
use crate::{reaper, terms};

/// Emptied only by the destructor.
pub struct PartitionResource(Option<Arc<Partition>>);

#[rustler::resource_impl]
impl Resource for PartitionResource {}

impl Drop for PartitionResource {
    fn drop(&mut self) {
        reaper::discard(self.0.take());
    }
}

/// The partition that `term` is, if it is one.
pub fn partition<'a>(term: Term<'a>) -> Option<&'a Arc<Partition>> {
    term.try_get_resource::<PartitionResource>()?.0.as_ref()
}

fn decode<'a>(term: Term<'a>) -> Result<&'a Arc<Partition>> {
    partition(term).ok_or_else(|| terms::refuse(term, "a partition"))
}

fn sharding(term: Term) -> Result<Sharding> {
    let axes = |list| terms::list(list, "a list of axes", terms::size).map(Axes::from_vec);
    terms::list(term, "a sharding", axes).map(Sharding)
}

/// Gives the partition, and the sharding of each output. A sharding is a list of the mesh's axes for each
/// axis of a tensor, and that of an output may be `nil`.
#[rustler::nif(schedule = "DirtyIo")]
fn mesh_partition<'a>(
    env: Env<'a>,
    program: Term<'a>,
    extents: Term<'a>,
    inputs: Term<'a>,
    outputs: Term<'a>,
) -> Term<'a> {
    reply(env, || {
        let extents = terms::list(extents, "a list", |it| terms::decode(it, "an extent"))?;
        let (module, mesh) = (terms::module(program)?, Mesh::new(&extents)?);
        let inputs = terms::list(inputs, "a list", sharding)?;
        let outputs =
            terms::list(outputs, "a list", |it| terms::optional(it).map(sharding).transpose())?;
        let partition =
            on_large_stack(|| Ok(rexla_shard::partition(&module, mesh, &inputs, &outputs)?))?;
        let lists = |sharding: &Sharding| sharding.0.iter().map(|axes| axes.to_vec()).collect();
        let outputs: Vec<Vec<Vec<usize>>> = partition.outputs.iter().map(lists).collect();
        Ok((ResourceArc::new(PartitionResource(Some(Arc::new(partition)))), outputs))
    })
}

/// Gives `{id, name, axes}` for each host call that is a collective along those axes of the mesh.
#[rustler::nif(schedule = "DirtyIo")]
fn mesh_collectives<'a>(env: Env<'a>, program: Term<'a>) -> Term<'a> {
    reply(env, || {
        let describe = |(id, call): (usize, &Call)| match call {
            Call::Collective(collective, axes) => Some((id, collective.name(), axes.to_vec())),
            Call::Host(_) => None,
        };
        Ok(decode(program)?.calls.iter().enumerate().filter_map(describe).collect::<Vec<_>>())
    })
}

/// Takes `{executable, arguments}` for each device, and answers as `advance` does. If placing an argument
/// fails, nothing has changed.
#[rustler::nif(schedule = "DirtyIo")]
fn mesh_start<'a>(env: Env<'a>, program: Term<'a>, devices: Term<'a>) -> Term<'a> {
    reply(env, || {
        let partition = decode(program)?;
        let place = |device: Term<'a>| {
            let (code, sources): (Term, Term) = terms::decode(device, "{executable, arguments}")?;
            let code: Code = terms::resource(code, "an executable")?;
            let sources = terms::list(sources, "a list", Source::argument)?;
            let buffers = sources.iter().map(|source| source.place(&code.client.0));
            Ok((buffers.collect::<Result<Vec<_>>>()?, code, sources))
        };
        let placed = terms::list(devices, "a list", place)?;
        let first = placed.first().ok_or_else(|| terms::refuse(devices, "a device"))?.1.clone();
        let runs =
            placed.into_iter().map(|(buffers, code, sources)| start(&code, buffers, sources));
        let run = MeshRun::new(partition.clone(), runs.collect::<Result<_>>()?)?;
        drive(env, first, AnyRun::Mesh(run), SHORT_SLICE)
    })
}
