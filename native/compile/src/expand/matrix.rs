//! A batch of matrices, `[batch, rows, columns]`. A column or a row keeps all three axes.
//!
//! Extents are fixed, so a step of a factorization passes over the whole matrix and selects the part
//! that it changes. What it computes elsewhere is dropped, NaN included. Products are multiplications
//! and sums, which no device trades for speed.

use rexla_ir::{DType, UnaryOp};

use super::tensor::Tensor;

impl<'s> Tensor<'s> {
    /// Each element's row and column, in the type of a loop's counter.
    pub fn coordinates(self) -> [Self; 2] {
        [1, 2].map(|axis| self.scope.iota(DType::S64, &self.dims::<3>(), axis))
    }

    pub fn row(self, at: Self) -> Self {
        self.at(1, at)
    }

    pub fn column(self, at: Self) -> Self {
        self.at(2, at)
    }

    /// Elements by row and column, which may differ from one matrix to the next.
    pub fn elements(self, row: Self, column: Self) -> Self {
        let [batch, rows, columns] = self.dims();
        let within = row * columns + column;
        let [_, height, width] = within.dims();
        self.take(
            self.scope.iota(DType::S64, &[batch, height, width], 0) * (rows * columns) + within,
        )
    }

    /// The element at row and column `k`, once for each element of `like`.
    pub fn diagonal(self, k: Self, like: Self) -> Self {
        let k = k.broadcast(&like.dims::<3>());
        self.elements(k, k)
    }

    pub fn abs(self) -> Self {
        self.unary(UnaryOp::Abs)
    }
}
