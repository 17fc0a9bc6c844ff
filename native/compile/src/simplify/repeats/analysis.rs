//! A forward dataflow analysis that finds where a tensor is known to repeat its elements.

use rexla_ir::index::gcd;
use rexla_ir::{Graph, Node, NodeId, Op, Routine};
use smallvec::SmallVec;

/// In row-major order, each run of `stride` elements comes `count` times in a row. A reshape keeps that,
/// and it covers a broadcast axis, a tiled one and one whose slices are each repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Repeat {
    pub stride: i64,
    pub count: i64,
}

/// What is known of one tensor. Each lies within one of its axes.
pub(super) type Repeats = SmallVec<[Repeat; 2]>;

impl Repeat {
    fn of_axis(dims: &[i64], axis: usize) -> Self {
        Self { stride: dims[axis + 1..].iter().product(), count: dims[axis] }
    }

    fn period(self) -> i64 {
        self.stride * self.count
    }

    /// The repeat that both imply.
    fn common(self, other: Self) -> Option<Self> {
        let stride = (self.stride / gcd(self.stride, other.stride)).checked_mul(other.stride)?;
        let period = gcd(self.period(), other.period());
        (period > stride && period % stride == 0).then(|| Self { stride, count: period / stride })
    }

    /// The axis that it lies within.
    pub fn axis(self, dims: &[i64]) -> Option<usize> {
        (0..dims.len()).find(|&axis| self.common(Self::of_axis(dims, axis)) == Some(self))
    }

    /// The same along an axis of another shape, which `rename` gives and which must be as long.
    pub fn moved(
        self,
        [from, to]: [&[i64]; 2],
        rename: impl Fn(usize) -> Option<usize>,
    ) -> Option<Self> {
        let axis = self.axis(from)?;
        let [old, new] = [Self::of_axis(from, axis), Self::of_axis(to, rename(axis)?)];
        (old.count == new.count)
            .then(|| Self { stride: self.stride / old.stride * new.stride, ..self })
    }
}

pub(super) fn common(first: &[Repeat], second: &[Repeat]) -> Repeats {
    first.iter().flat_map(|a| second.iter().filter_map(|&b| a.common(b))).collect()
}

/// The repeats of every node, given those of the parameters.
pub(super) fn of_graph(graph: &Graph, parameters: &[Repeats]) -> Vec<Repeats> {
    let mut known: Vec<Repeats> = Vec::with_capacity(graph.node_count());
    for (_, node) in graph.nodes() {
        known.push(match node.op {
            Op::Parameter(at) => parameters[at].clone(),
            _ => of_node(graph, node, &known),
        });
    }
    known
}

/// `known` has the repeats of the nodes before this one.
pub(super) fn of_node(graph: &Graph, node: &Node, known: &[Repeats]) -> Repeats {
    let dims = &node.ty.dims[..];
    let renamed = |arg: NodeId, rename: &dyn Fn(usize) -> Option<usize>| -> Repeats {
        let shapes = [&graph.ty(arg).dims[..], dims];
        known[arg.index()].iter().filter_map(|it| it.moved(shapes, rename)).collect()
    };
    let in_all = |args: &[NodeId]| {
        let each = args.iter().map(|&arg| renamed(arg, &Some));
        each.reduce(|a, b| common(&a, &b)).unwrap_or_default()
    };
    let whole_axes = |is_wanted: &dyn Fn(usize) -> bool| -> Repeats {
        let axes = (0..dims.len()).filter(|&axis| dims[axis] > 1 && is_wanted(axis));
        axes.map(|axis| Repeat::of_axis(dims, axis)).collect()
    };
    match &node.op {
        op if op.is_elementwise() => in_all(&node.args),
        Op::Concat(_) => in_all(&node.args),
        Op::UpdateSlice => in_all(&node.args[..2]),
        Op::Slice { .. } | Op::DynamicSlice(_) => in_all(&node.args[..1]),
        Op::Routine(Routine::Scatter { .. }) => {
            common(&in_all(&[node.args[0], node.args[2]]), &whole_axes(&|axis| axis == 1))
        }
        Op::Pad(edges) => {
            renamed(node.args[0], &|axis| (edges[axis] == Default::default()).then_some(axis))
        }
        Op::Transpose(axes) => {
            renamed(node.args[0], &|axis| axes.iter().position(|&it| it == axis))
        }
        Op::Reshape(_) => common(&joined(&known[node.args[0].index()]), &whole_axes(&|_| true)),
        Op::Iota { axis, .. } => whole_axes(&|other| other != *axis),
        Op::Broadcast { axes, .. } => {
            let own = &graph.ty(node.args[0]).dims;
            let mut all =
                whole_axes(&|axis| axes.iter().zip(own).all(|(&it, &dim)| it != axis || dim == 1));
            all.extend(renamed(node.args[0], &|axis| Some(axes[axis])));
            all
        }
        Op::Gather(axes) => {
            let leading = graph.ty(node.args[1]).rank() - 1;
            renamed(node.args[0], &|axis| {
                axes.binary_search(&axis).err().map(|gathered| leading + axis - gathered)
            })
        }
        _ => Repeats::new(),
    }
}

/// With neighbours made one, whatever axes they lie in.
fn joined(repeats: &Repeats) -> Repeats {
    let mut all = repeats.clone();
    all.sort_unstable_by_key(|it| it.stride);
    all.dedup_by(|outer, inner| {
        let adjoins = inner.period() == outer.stride;
        inner.count *= if adjoins { outer.count } else { 1 };
        adjoins
    });
    all
}
