//! A row-major tensor in host memory, addressed by points.
//!
//! A complex number is two elements, as if along a last axis: its real and its imaginary part.

use rexla_ir::{Dims, Literal, TensorType};

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor<T = Literal> {
    pub ty: TensorType,
    pub elements: Vec<T>,
}

/// Every point of a tensor with the extents `dims`, in row-major order.
pub fn points(dims: &[i64]) -> impl Iterator<Item = Dims> {
    std::iter::successors(Some(Dims::from_elem(0, dims.len())), |point| {
        let mut next = Dims::from_slice(point);
        advance(&mut next, dims).then_some(next)
    })
}

/// Moves to the next point, or from the last back to the first, which gives `false`.
pub fn advance(point: &mut [i64], dims: &[i64]) -> bool {
    point.iter_mut().zip(dims).rev().any(|(coordinate, &dim)| {
        *coordinate = if *coordinate + 1 < dim { *coordinate + 1 } else { 0 };
        *coordinate > 0
    })
}

/// The extents that a tensor's elements have.
pub fn stored_dims(ty: &TensorType) -> Dims {
    ty.dims.iter().copied().chain(ty.dtype.is_complex().then_some(2)).collect()
}

pub fn point_at(mut position: i64, dims: &[i64]) -> Dims {
    let mut point = Dims::from_slice(dims);
    for coordinate in point.iter_mut().rev() {
        (position, *coordinate) = (position / *coordinate, position % *coordinate);
    }
    point
}

impl<T: Copy> Tensor<T> {
    pub fn from_fn(ty: &TensorType, mut element: impl FnMut(&[i64]) -> T) -> Self {
        let dims = stored_dims(ty);
        let mut point = Dims::from_elem(0, dims.len());
        let elements = (0..dims.iter().product()).map(|_: i64| {
            let value = element(&point);
            advance(&mut point, &dims);
            value
        });
        Self { ty: ty.clone(), elements: elements.collect() }
    }

    /// Repeats `values` until the tensor is full.
    pub fn cycling(ty: &TensorType, values: &[T]) -> Self {
        let count = stored_dims(ty).iter().product::<i64>() as usize;
        let elements = values.iter().copied().cycle().take(count).collect();
        Self { ty: ty.clone(), elements }
    }

    /// A real tensor's element at `point`, or `None` outside the tensor.
    pub fn get(&self, point: &[i64]) -> Option<T> {
        assert_eq!(point.len(), self.ty.rank());
        let mut position = 0;
        for (&coordinate, &dim) in point.iter().zip(&self.ty.dims) {
            if !(0..dim).contains(&coordinate) {
                return None;
            }
            position = position * dim + coordinate;
        }
        Some(self.elements[position as usize])
    }

    pub fn at(&self, point: &[i64]) -> T {
        self.get(point).unwrap_or_else(|| panic!("{point:?} is outside {}", self.ty))
    }

    pub fn map<U>(&self, change: impl FnMut(T) -> U) -> Tensor<U> {
        Tensor {
            ty: self.ty.clone(),
            elements: self.elements.iter().copied().map(change).collect(),
        }
    }
}

impl Tensor {
    pub fn from_bytes(ty: &TensorType, bytes: &[u8]) -> Self {
        let dtype = ty.dtype.real();
        let elements = bytes.chunks(dtype.bytes()).map(|at| Literal::from_bytes(dtype, at));
        Self { ty: ty.clone(), elements: elements.collect() }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.ty.bytes() as usize);
        for element in &self.elements {
            bytes.extend_from_slice(&element.bits.to_le_bytes()[..element.dtype.bytes()]);
        }
        bytes
    }
}
