//! Index maps: which element of a tensor a kernel wants at each point of its domain, and what that
//! asks of the tensor's operands. This is the whole meaning of the movement ops.

use rexla_ir::graph::{Conv, Dot, Padding};
use rexla_ir::index::AxisSet;
use rexla_ir::{Bound, Graph, Index, Node, NodeId, Op};

/// An element of a tensor, as a function of a kernel's axes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Access {
    pub coordinates: Vec<Index>,
    /// Where one of these fails, the value is not used and the coordinates may be out of range.
    pub bounds: Vec<Bound>,
}

impl Access {
    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        self.coordinates.iter().chain(self.bounds.iter().map(|bound| &bound.index))
    }

    pub fn indices_mut(&mut self) -> impl Iterator<Item = &mut Index> {
        self.coordinates.iter_mut().chain(self.bounds.iter_mut().map(|bound| &mut bound.index))
    }

    pub fn axes(&self) -> AxisSet {
        self.indices().fold(AxisSet::EMPTY, |all, index| all | index.axes())
    }
}

/// One operand element that a node needs.
pub(crate) struct Read {
    pub node: NodeId,
    pub access: Access,
    /// The bounds that the reading node added: it uses the element only where these hold.
    pub guard: Access,
}

/// The elements that `node` needs for the element `at`. `inner` holds a position along each axis
/// that the node reduces. The operand of a gather or dynamic slice is not listed, since its position
/// depends on data; nor are parts of a pad or a concatenation that `at` never reaches.
pub(crate) fn reads(graph: &Graph, node: &Node, at: &Access, inner: &[Index]) -> Vec<Read> {
    let reader = Reader { graph, node, at };
    let here = &at.coordinates;
    let moved = |coordinates: Vec<Index>| vec![reader.read(0, coordinates)];
    match &node.op {
        Op::Unary(_)
        | Op::Binary(_)
        | Op::Compare(_)
        | Op::Select
        | Op::Convert(_)
        | Op::Bitcast(_) => {
            (0..node.args.len()).map(|arg| reader.read(arg, here.clone())).collect()
        }
        Op::Reshape(dims) => moved(Index::linearize(here, dims).delinearize(reader.dims(0))),
        Op::Transpose(axes) => moved(place(&[(axes, here)])),
        Op::Broadcast { axes, .. } => moved(axes.iter().map(|&axis| here[axis].clone()).collect()),
        Op::Slice { starts, strides, .. } => {
            moved((0..here.len()).map(|i| here[i].clone() * strides[i] + starts[i]).collect())
        }
        Op::Reverse(axes) => {
            let mut coordinates = here.clone();
            for &axis in axes {
                coordinates[axis] = here[axis].clone() * -1 + (node.ty.dims[axis] - 1);
            }
            moved(coordinates)
        }
        Op::Window { strides, dilations, .. } => {
            let (positions, offsets) = here.split_at(strides.len());
            moved(slide(positions, offsets, strides, dilations))
        }
        Op::Pad(padding) => {
            let (coordinates, guard) = unpad(here, reader.dims(0), padding);
            let is_reached = guard.iter().all(|bound| bound.decided() != Some(false));
            let inside = is_reached.then(|| reader.guarded(0, coordinates, guard));
            inside.into_iter().chain([reader.read(1, Vec::new())]).collect()
        }
        Op::Concat(axis) => reader.concat(*axis),
        Op::DynamicSlice(dims) => {
            starts(graph, node, dims).map(|(_, id)| Read::scalar(id)).collect()
        }
        Op::Gather(axes) => {
            let leading = &here[..reader.dims(1).len() - 1];
            let position = |at: usize| [leading, &[Index::from(at as i64)]].concat();
            (0..axes.len()).map(|at| reader.read(1, position(at))).collect()
        }
        Op::Reduce(_, axes) => {
            let kept: Vec<_> = (0..reader.dims(0).len()).filter(|i| !axes.contains(i)).collect();
            moved(place(&[(&kept, here), (axes, inner)]))
        }
        Op::Dot(dot) => reader.dot(dot, inner),
        Op::Conv(conv) => reader.conv(conv, inner),
        Op::Iota { .. }
        | Op::Parameter(_)
        | Op::Const(..)
        | Op::Parts
        | Op::FromParts
        | Op::TakeAlongAxis(_)
        | Op::IndexedUpdate { .. }
        | Op::WindowScatter(_)
        | Op::Routine(_)
        | Op::Custom(_)
        | Op::UpdateSlice
        | Op::While { .. }
        | Op::Cond { .. }
        | Op::HostCall { .. }
        | Op::Result(_) => Vec::new(),
    }
}

/// As [`reads`], for a concatenation of equal parts: every part is read at the same element, so what
/// they share is computed once, and the guards alone choose between them.
pub(crate) fn reads_in_step(graph: &Graph, node: &Node, axis: usize, at: &Access) -> Vec<Read> {
    let reader = Reader { graph, node, at };
    let length = reader.dims(0)[axis];
    let mut coordinates = at.coordinates.clone();
    coordinates[axis] = at.coordinates[axis].modulo(length);
    let part = |arg: usize| {
        let chosen =
            Bound { index: at.coordinates[axis].quotient(length) + -(arg as i64), limit: 1 };
        (chosen.decided() != Some(false)).then(|| Read {
            guard: Access { coordinates: Vec::new(), bounds: vec![chosen] },
            ..reader.read(arg, coordinates.clone())
        })
    };
    (0..node.args.len()).filter_map(part).collect()
}

/// The extents that a reduction, dot or convolution sums over, in the order that [`reads`] expects.
pub(crate) fn inner_dims(graph: &Graph, node: &Node) -> Vec<i64> {
    let dims = |arg: usize| &graph.ty(node.args[arg]).dims;
    match &node.op {
        Op::Reduce(_, axes) => axes.iter().map(|&axis| dims(0)[axis]).collect(),
        Op::Dot(dot) => dot.contract[0].iter().map(|&axis| dims(0)[axis]).collect(),
        Op::Conv(_) => dims(1)[1..].to_vec(),
        _ => Vec::new(),
    }
}

/// The axes along which a dynamic slice or update of the extents `part` can move, with their starts.
pub(crate) fn starts<'a>(
    graph: &'a Graph,
    node: &'a Node,
    part: &'a [i64],
) -> impl Iterator<Item = (usize, NodeId)> + 'a {
    let whole = &graph.ty(node.args[0]).dims;
    let starts = node.args[node.args.len() - part.len()..].iter().copied();
    starts.enumerate().filter(|&(axis, _)| part[axis] < whole[axis])
}

impl Read {
    pub fn whole(node: NodeId, access: Access) -> Self {
        Self { node, access, guard: Access::default() }
    }

    pub fn scalar(node: NodeId) -> Self {
        Self::whole(node, Access::default())
    }
}

struct Reader<'a> {
    graph: &'a Graph,
    node: &'a Node,
    at: &'a Access,
}

impl Reader<'_> {
    fn dims(&self, arg: usize) -> &[i64] {
        &self.graph.ty(self.node.args[arg]).dims
    }

    fn read(&self, arg: usize, coordinates: Vec<Index>) -> Read {
        self.guarded(arg, coordinates, Vec::new())
    }

    /// Puts the access in the one form that equal accesses share.
    fn guarded(&self, arg: usize, mut coordinates: Vec<Index>, mut guard: Vec<Bound>) -> Read {
        let dims = self.dims(arg);
        for (coordinate, _) in coordinates.iter_mut().zip(dims).filter(|(_, dim)| **dim == 1) {
            *coordinate = Index::default();
        }
        guard.retain(|bound| bound.decided() != Some(true));
        let mut bounds = Vec::new();
        if dims.iter().any(|&dim| dim > 1) {
            bounds.extend(self.at.bounds.iter().chain(&guard).cloned());
            bounds.sort();
            bounds.dedup();
        }
        let guard = Access { coordinates: Vec::new(), bounds: guard };
        Read { node: self.node.args[arg], access: Access { coordinates, bounds }, guard }
    }

    fn concat(&self, axis: usize) -> Vec<Read> {
        let mut parts = Vec::new();
        let mut position = self.at.coordinates[axis].clone();
        for arg in 0..self.node.args.len() {
            let inside = Bound { index: position.clone(), limit: self.dims(arg)[axis] };
            position = position + -inside.limit;
            if inside.decided() != Some(false) {
                let mut coordinates = self.at.coordinates.clone();
                coordinates[axis] = inside.index.clone();
                parts.push(self.guarded(arg, coordinates, vec![inside]));
            }
        }
        parts
    }

    fn dot(&self, dot: &Dot, inner: &[Index]) -> Vec<Read> {
        let (batch, mut rest) = self.at.coordinates.split_at(dot.batch[0].len());
        let operand = |side: usize| {
            let free = dot.free_axes(side, self.dims(side).len());
            let own;
            (own, rest) = rest.split_at(free.len());
            let parts = [(&dot.batch[side][..], batch), (&free, own), (&dot.contract[side], inner)];
            self.read(side, place(&parts))
        };
        [0, 1].map(operand).into()
    }

    fn conv(&self, conv: &Conv, inner: &[Index]) -> Vec<Read> {
        let ([image, feature, positions @ ..], [channel, offsets @ ..]) =
            (&self.at.coordinates[..], inner)
        else {
            unreachable!("a convolution has a batch, a feature and a channel axis")
        };
        let (images, features) = (self.node.ty.dims[0], self.node.ty.dims[1]);
        let group = |groups: i64| feature.quotient(features / groups);
        let image = group(conv.batch_groups) * images + image.clone();
        let input_channel = group(conv.feature_groups) * self.dims(1)[1] + channel.clone();
        let padded = slide(positions, offsets, &conv.strides, &conv.kernel_dilations);
        let (space, guard) = unpad(&padded, &self.dims(0)[2..], &conv.padding);
        let input = [image, input_channel].into_iter().chain(space).collect();
        let kernel = [std::slice::from_ref(feature), inner].concat();
        vec![self.guarded(0, input, guard), self.read(1, kernel)]
    }
}

/// The coordinates that have `values[i]` along `axes[i]`, for lists that cover each axis once.
fn place(parts: &[(&[usize], &[Index])]) -> Vec<Index> {
    let mut coordinates = vec![Index::default(); parts.iter().map(|part| part.0.len()).sum()];
    for (&axis, value) in parts.iter().flat_map(|(axes, values)| axes.iter().zip(*values)) {
        coordinates[axis] = value.clone();
    }
    coordinates
}

fn slide(positions: &[Index], offsets: &[Index], strides: &[i64], gaps: &[i64]) -> Vec<Index> {
    let along = |i: usize| positions[i].clone() * strides[i] + offsets[i].clone() * gaps[i];
    (0..positions.len()).map(along).collect()
}

/// The coordinates before padding, and the bounds under which they name a real element.
fn unpad(padded: &[Index], dims: &[i64], padding: &[Padding]) -> (Vec<Index>, Vec<Bound>) {
    let mut guard = Vec::new();
    let along = |((at, &dim), pad): ((&Index, &i64), &Padding)| {
        let (position, step) = (at.clone() + -pad.low, pad.interior + 1);
        if pad.low > 0 || pad.high > 0 {
            guard.push(Bound { index: position.clone(), limit: (dim - 1) * step + 1 });
        }
        guard.push(Bound { index: position.modulo(step), limit: 1 });
        position.quotient(step)
    };
    (padded.iter().zip(dims).zip(padding).map(along).collect(), guard)
}
