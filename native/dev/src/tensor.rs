//! A row-major tensor in host memory, addressed by points.

use rexla_ir::{Dims, Literal, TensorType};

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor<T = Literal> {
    pub ty: TensorType,
    pub elements: Vec<T>,
}

/// Every point of a tensor with the extents `dims`, in row-major order.
pub fn points(dims: &[i64]) -> impl Iterator<Item = Dims> {
    (0..dims.iter().product()).map(|position| point_at(position, dims))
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
        Self { ty: ty.clone(), elements: points(&ty.dims).map(|point| element(&point)).collect() }
    }

    /// Repeats `values` until the tensor is full.
    pub fn cycling(ty: &TensorType, values: &[T]) -> Self {
        let elements = values.iter().copied().cycle().take(ty.elements() as usize).collect();
        Self { ty: ty.clone(), elements }
    }

    /// The element at `point`, or `None` outside the tensor.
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
        let elements = bytes.chunks(ty.dtype.bytes()).map(|at| Literal::from_bytes(ty.dtype, at));
        Self { ty: ty.clone(), elements: elements.collect() }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.elements.iter().flat_map(|element| element.to_bytes()).collect()
    }
}
