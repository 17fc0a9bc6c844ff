//! Several devices of one kind, and one checked run of a case that is cut up over them.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rexla_ir::graph::Axes;
use rexla_ir::{Dims, Module, TensorType};
use rexla_runtime::{Buffer, Client, Error, Executable, MeshRun, Result, Run};
use rexla_shard::{Mesh, Partition, Sharding};

use crate::evaluate::Element;
use crate::subject::{admit, download, drive};
use crate::{Case, Outcome, Tensor, scalar};

const HOST_DEVICES: usize = 12;
const MESHES: &[&[i64]] = &[
    &[1],
    &[2],
    &[2],
    &[2, 1],
    &[3],
    &[4],
    &[2, 2],
    &[2, 2],
    &[2, 1, 2],
    &[2, 3],
    &[2, 2, 2],
    &[4, 3],
];

pub struct Cluster {
    pub name: String,
    pub clients: Vec<Client>,
}

/// The host as many devices, and the GPUs if there are several, as far as `REXLA_FUZZ_DEVICES` allows.
pub fn clusters() -> Vec<Cluster> {
    let mut clusters = Vec::new();
    let devices = crate::devices();
    if let Some(host) = devices.iter().rfind(|it| it.client.device().is_host()) {
        let clients = (0..HOST_DEVICES).map(|_| host.client.sibling()).collect();
        clusters.push(Cluster { name: host.name.clone(), clients });
    }
    #[cfg(feature = "cuda")]
    if devices.iter().any(|it| it.name == "cuda") {
        let driver = rexla_cuda::Driver::load().expect("it has loaded before");
        let open = |at| Client::new(Arc::new(rexla_cuda::CudaDevice::open(&driver, at).unwrap()));
        let clients: Vec<_> = (0..driver.device_count()).map(open).collect();
        clusters.extend((clients.len() > 1).then(|| Cluster { name: "cuda".into(), clients }));
    }
    clusters
}

/// A mesh, and the shardings of a module's inputs and of some outputs.
#[derive(Debug)]
pub struct Placement {
    pub mesh: Mesh,
    pub inputs: Vec<Sharding>,
    pub outputs: Vec<Option<Sharding>>,
}

impl Placement {
    /// A tensor's sharding depends on the seed and its extents alone, so it lasts while a case shrinks.
    pub fn random(seed: u64, module: &Module, devices: usize) -> Self {
        let fits = |extents: &&&[i64]| extents.iter().product::<i64>() <= devices as i64;
        let meshes: Vec<_> = MESHES.iter().filter(fits).collect();
        let extents = meshes[Rng::with_seed(seed).usize(..meshes.len())];
        let sharding = |salt: u64, ty: &TensorType| {
            let mix = |all: u64, &dim: &i64| all.wrapping_mul(31).wrapping_add(dim as u64);
            let mut rng = Rng::with_seed(ty.dims.iter().fold(seed ^ salt ^ ty.dtype as u64, mix));
            let (mut sharding, mut shard) = (Sharding::replicated(ty.rank()), ty.dims.clone());
            let mut axes: Axes = (0..extents.len()).collect();
            rng.shuffle(&mut axes);
            for axis in axes {
                let even: Axes =
                    (0..ty.rank()).filter(|&at| shard[at] % extents[axis] == 0).collect();
                if let Some(at) = rng.choice(even).filter(|_| rng.u8(..8) > 0) {
                    shard[at] /= extents[axis];
                    sharding.0[at].push(axis);
                }
            }
            (sharding, rng.bool())
        };
        let graph = module.entry();
        let asked = |ty| Some(sharding(1 << 40, ty)).filter(|it| it.1).map(|it| it.0);
        Self {
            mesh: Mesh::new(extents).expect("the meshes are valid"),
            inputs: graph.parameters().iter().map(|&id| sharding(0, graph.ty(id)).0).collect(),
            outputs: graph.outputs().iter().map(|&id| asked(graph.ty(id))).collect(),
        }
    }

    pub fn partition(&self, module: &Module) -> Result<Partition> {
        Ok(rexla_shard::partition(module, self.mesh.clone(), &self.inputs, &self.outputs)?)
    }

    /// Where a device's shard starts, with a 0 for the parts of a complex number.
    fn origin(&self, device: usize, sharding: &Sharding, shard: &[i64]) -> Dims {
        let start = |(axes, dim): (&Axes, &i64)| self.mesh.index(device, axes) as i64 * dim;
        sharding.0.iter().zip(shard).map(start).chain([0]).collect()
    }

    fn cut(&self, whole: &Tensor, sharding: &Sharding, device: usize) -> Tensor {
        let ty = TensorType::new(whole.ty.dtype, &sharding.shard(&self.mesh, &whole.ty.dims));
        let origin = self.origin(device, sharding, &ty.dims);
        Tensor::from_fn(&ty, |point| whole.elements[position(&whole.ty, point, &origin)])
    }

    /// Fails unless the devices that hold one shard agree on it.
    fn join(&self, ty: &TensorType, sharding: &Sharding, shards: &[&Tensor]) -> Result<Tensor> {
        let mut whole = Tensor::cycling(ty, &[None]);
        for (device, shard) in shards.iter().enumerate() {
            let origin = self.origin(device, sharding, &shard.ty.dims);
            let places = Tensor::from_fn(&shard.ty, |point| position(ty, point, &origin));
            for (&at, &element) in places.elements.iter().zip(&shard.elements) {
                if !scalar::same(*whole.elements[at].get_or_insert(element), element) {
                    return Err(Error::Device(format!(
                        "device {device} has another replica of a {ty}"
                    )));
                }
            }
        }
        Ok(whole.map(|element| element.expect("the shards cover the tensor")))
    }
}

fn position(ty: &TensorType, point: &[i64], origin: &[i64]) -> usize {
    let coordinates = point.iter().zip(origin).map(|(at, start)| at + start);
    coordinates.zip(crate::tensor::stored_dims(ty)).fold(0, |all, (at, dim)| all * dim + at)
        as usize
}

impl Cluster {
    /// As [`Subject::check`](crate::Subject::check).
    pub fn check(
        &self,
        case: &Case,
        placement: &Placement,
        expected: &Outcome<Element>,
    ) -> std::result::Result<(), String> {
        admit(expected, || self.run(case, placement))
    }

    /// Runs the case to its end, and joins the shards. Fails if that leaves memory in use.
    pub fn run(&self, case: &Case, placement: &Placement) -> Result<Outcome> {
        let partition = Arc::new(placement.partition(&case.module)?);
        let (module, clients) =
            (Arc::new(partition.module.clone()), &self.clients[..partition.mesh.devices()]);
        let executables =
            clients.iter().map(|it| it.compile(&module)).collect::<Result<Vec<_>>>()?;
        let in_use = || clients.iter().map(|it| it.memory_statistics().in_use).collect::<Vec<_>>();
        let before = in_use();
        let start = |(device, (client, executable)): (usize, (&Client, &Arc<Executable>))| {
            let shards = case.inputs.iter().zip(&placement.inputs);
            let shards = shards.map(|(whole, it)| placement.cut(whole, it, device).to_bytes());
            let bytes = shards.chain([(device as i64).to_le_bytes().to_vec()]);
            Run::new(executable.clone(), bytes.map(|it| client.upload(&it)).collect::<Result<_>>()?)
        };
        let runs = clients.iter().zip(&executables).enumerate().map(start);
        let mut run = MeshRun::new(partition.clone(), runs.collect::<Result<_>>()?)?;
        let advance = |results: Option<Vec<Buffer>>, budget: Duration| {
            results.map_or(Ok(()), |results| run.answer(results))?;
            run.advance_or_stall(budget)
        };
        let (buffers, calls) = drive(&clients[0], advance)?;
        let (whole, local) = (case.module.entry(), module.entry());
        let types = local.types(local.outputs());
        let shards = download(&vec![types.clone(); clients.len()].concat(), &buffers)?;
        let join = |(at, &id)| {
            let own: Vec<_> = shards.iter().skip(at).step_by(types.len()).collect();
            placement.join(whole.ty(id), &partition.outputs[at], &own)
        };
        let outputs = whole.outputs().iter().enumerate().map(join).collect::<Result<_>>()?;
        drop(buffers);
        match in_use() {
            after if after == before => Ok(Outcome { outputs, calls }),
            after => Err(Error::Device(format!("memory in use went from {before:?} to {after:?}"))),
        }
    }
}
