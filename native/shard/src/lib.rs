//! SPMD partitioning: a module over whole tensors becomes one that each device of a mesh runs on its
//! own shards.
//!
//! `rule` says along which axes an op can be split. `propagate` walks forwards and picks a `split` for
//! each op, `sums` keeps partial sums from being sent early, and `refine` walks backwards and splits
//! further what is only needed in shards. `search` keeps the cheapest of a few such runs. `emit` then
//! writes each op's `local` form, with `reshard`'s collectives wherever two layouts differ.
//!
//! All devices run the same program, so values that are replicated keep the same bits on each. A
//! collective is a host call, which the runtime answers with copies between the devices.

#![forbid(unsafe_code)]

mod batches;
mod emit;
mod layout;
mod local;
mod mesh;
mod order;
mod propagate;
mod refine;
mod reshard;
mod rule;
mod scope;
mod search;
mod split;
mod sums;

use rexla_ir::graph::Axes;
use rexla_ir::{Error, Module};

use layout::Layout;
pub use mesh::{Mesh, Sharding};
use propagate::Propagator;

type Result<T> = std::result::Result<T, Error>;

/// What a group of devices does to each argument of a call, of which each device has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    /// Each device gets the arguments of all, along a new first axis.
    AllGather,
    /// The first axis of the argument has a row for each device, which gets that row from all.
    AllToAll,
    /// An all-gather, whose rows the program then reduces.
    AllReduce,
    /// An all-to-all, whose rows the program then reduces.
    ReduceScatter,
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllGather => "all-gather",
            Self::AllToAll => "all-to-all",
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
        }
    }

    /// Whether a device gets only its own row of each argument.
    pub fn scatters(self) -> bool {
        matches!(self, Self::AllToAll | Self::ReduceScatter)
    }
}

/// What a host call of a partitioned module stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    /// The caller's callback with this id. Its arguments and results are replicated.
    Host(u32),
    /// A collective in each [group](Mesh::group) of devices along these axes of the mesh.
    Collective(Collective, Axes),
}

pub struct Partition {
    pub mesh: Mesh,
    /// It takes a device's shards, and last the device's position in the mesh as an `s64` scalar.
    pub module: Module,
    /// By the ids of the module's host calls.
    pub calls: Vec<Call>,
    pub outputs: Vec<Sharding>,
}

/// Takes a sharding for each input, and for each output one or `None`. An output with none is split as
/// the inputs' axes that it stems from are, where its extents allow.
pub fn partition(
    module: &Module,
    mesh: Mesh,
    inputs: &[Sharding],
    outputs: &[Option<Sharding>],
) -> Result<Partition> {
    let graph = module.entry();
    if (inputs.len(), outputs.len()) != (graph.parameters().len(), graph.outputs().len()) {
        return Err(Error("each input and each output needs a sharding".into()));
    }
    let inputs =
        graph.parameters().iter().zip(inputs).map(|(&id, it)| mesh.admit(it, graph.ty(id)));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let propagate = |followed: &[Sharding]| Propagator::new(module, &mesh).entry(&inputs, followed);
    let plain = propagate(&inputs);
    let outputs = graph.outputs().iter().zip(outputs).map(|(&id, asked)| match asked {
        Some(sharding) => mesh.admit(sharding, graph.ty(id)),
        None => Ok(plain.node(id).value.natural.dividing(&mesh, &graph.ty(id).dims)),
    });
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    let others =
        search::alternatives(graph, &inputs).into_iter().map(|followed| propagate(&followed));
    let priced = [plain].into_iter().chain(others).map(|mut layouts| {
        layouts.outputs = outputs.iter().cloned().map(Layout::of).collect();
        refine::refine(&mesh, &mut layouts);
        (search::cost(&mesh, &layouts), layouts)
    });
    let (_, layouts) = priced.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is the plain one");
    let (module, calls) = emit::emit(&mesh, &layouts)?;
    Ok(Partition { mesh, module, calls, outputs })
}
