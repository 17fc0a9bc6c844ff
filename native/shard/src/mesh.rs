//! A grid of devices, and how a tensor is cut along it.

use rexla_ir::graph::Axes;
use rexla_ir::{Dims, Error, TensorType};

use crate::Result;

/// Far above what one machine holds.
const MAX_DEVICES: i64 = 1 << 10;

/// Devices are numbered in row-major order. A list of the mesh's axes numbers the devices along them
/// in the same way, so its order matters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mesh(Dims);

impl Mesh {
    pub fn new(extents: &[i64]) -> Result<Self> {
        let devices = extents.iter().fold(1i64, |all, &extent| all.saturating_mul(extent.max(0)));
        if !(1..=MAX_DEVICES).contains(&devices) {
            return Err(Error(format!("a mesh has 1 to {MAX_DEVICES} devices, not {extents:?}")));
        }
        Ok(Self(extents.into()))
    }

    pub fn devices(&self) -> usize {
        self.0.iter().product::<i64>() as usize
    }

    /// The number of devices along `axes`.
    pub fn count(&self, axes: &[usize]) -> i64 {
        axes.iter().map(|&axis| self.0[axis]).product()
    }

    /// The distance between the numbers of two neighbours along `axis`.
    pub(crate) fn stride(&self, axis: usize) -> i64 {
        self.0[axis + 1..].iter().product()
    }

    /// A device's number among those along `axes`.
    pub fn index(&self, device: usize, axes: &[usize]) -> usize {
        let coordinate = |axis: usize| device as i64 / self.stride(axis) % self.0[axis];
        axes.iter().fold(0, |index, &axis| index * self.0[axis] + coordinate(axis)) as usize
    }

    /// The devices that differ from this one only along `axes`, in the order of their [`Mesh::index`].
    pub fn group(&self, device: usize, axes: &[usize]) -> Vec<usize> {
        axes.iter().fold(vec![device], |group, &axis| {
            let (own, stride) = (self.index(device, &[axis]), self.stride(axis) as usize);
            let along = |&member: &usize| {
                (0..self.0[axis] as usize).map(move |at| member - own * stride + at * stride)
            };
            group.iter().flat_map(along).collect()
        })
    }

    /// The longest start of `axes` that cuts `extent` into equal shards.
    pub(crate) fn dividing<'a>(&self, axes: &'a [usize], extent: i64) -> &'a [usize] {
        let divides = |&end: &usize| extent % self.count(&axes[..end]) == 0;
        &axes[..(1..=axes.len()).take_while(divides).count()]
    }

    /// Checks a sharding from outside, and leaves out the axes that have one device.
    pub(crate) fn admit(&self, sharding: &Sharding, ty: &TensorType) -> Result<Sharding> {
        let named: Axes = sharding.0.iter().flatten().copied().collect();
        let is_new =
            |(at, axis): (usize, &usize)| *axis < self.0.len() && !named[..at].contains(axis);
        let fits = sharding.0.len() == ty.rank()
            && named.iter().enumerate().all(is_new)
            && sharding.dividing(self, &ty.dims) == *sharding;
        if !fits {
            let (sharding, mesh) = (&sharding.0, &self.0);
            return Err(Error(format!("cannot shard a {ty} as {sharding:?} on the mesh {mesh:?}")));
        }
        let needed = |axes: &Axes| axes.iter().copied().filter(|&axis| self.0[axis] > 1).collect();
        Ok(Sharding(sharding.0.iter().map(needed).collect()))
    }
}

/// For each axis of a tensor, the axes of the mesh that cut it into equal shards. Along the mesh's other
/// axes the tensor is replicated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sharding(pub Vec<Axes>);

impl Sharding {
    pub fn replicated(rank: usize) -> Self {
        Self(vec![Axes::new(); rank])
    }

    /// The extents of a shard of a tensor with the extents `dims`.
    pub fn shard(&self, mesh: &Mesh, dims: &[i64]) -> Dims {
        dims.iter().zip(&self.0).map(|(dim, axes)| dim / mesh.count(axes)).collect()
    }

    pub(crate) fn uses(&self, axis: usize) -> bool {
        self.0.iter().any(|axes| axes.contains(&axis))
    }

    /// Without the mesh's axes that would cut `dims` unevenly.
    pub(crate) fn dividing(&self, mesh: &Mesh, dims: &[i64]) -> Self {
        Self(self.0.iter().zip(dims).map(|(axes, &dim)| mesh.dividing(axes, dim).into()).collect())
    }

    /// Cuts the axis `at` further towards `wanted`, as far as the mesh's axes are unused and `allowed`.
    /// Gives those that it has added.
    pub(crate) fn extend_axis(
        &mut self,
        at: usize,
        wanted: &[usize],
        allowed: impl Fn(usize) -> bool,
    ) -> Axes {
        let missing = wanted.strip_prefix(&self.0[at][..]).unwrap_or_default().iter().copied();
        let added: Axes = missing.take_while(|&axis| !self.uses(axis) && allowed(axis)).collect();
        self.0[at].extend_from_slice(&added);
        added
    }

    /// [`Sharding::extend_axis`] for each axis.
    pub(crate) fn extend(&mut self, wanted: &Self, allowed: impl Fn(usize) -> bool) {
        for (at, axes) in wanted.0.iter().enumerate() {
            self.extend_axis(at, axes, &allowed);
        }
    }

    /// Whether each device's shard holds its shard by `other`.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| other.starts_with(own))
    }

    /// Keeps the cuts that `other` has too, so that both are slices of what is left.
    pub(crate) fn meet(&mut self, other: &Self) {
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            own.truncate(common_prefix(own, other));
        }
    }
}

pub(crate) fn common_prefix(a: &[usize], b: &[usize]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
