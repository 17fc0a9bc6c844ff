//! Borrowed blocks of a row-major matrix: LAPACK's pointer and leading dimension, with Rust's
//! aliasing rules.
//!
//! Each of a view's rows is `columns` initialised elements, `stride` after the one before. No two
//! rows overlap, and while a [`MatMut`] lives nothing else reaches its elements.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::{array, slice};

use rexla_host::view::View;

pub(crate) struct MatRef<'a, T> {
    start: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a [T]>,
}

pub(crate) struct MatMut<'a, T>(MatRef<'a, T>);

// SAFETY: a view is a set of slices, and these bounds suit both shared and exclusive ones.
unsafe impl<T: Send + Sync> Send for MatRef<'_, T> {}
// SAFETY: a shared view only reads.
unsafe impl<T: Sync> Sync for MatRef<'_, T> {}

impl<T> Copy for MatRef<'_, T> {}

impl<T> Clone for MatRef<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

#[inline(always)]
fn within(range: impl RangeBounds<usize>, extent: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last + 1,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => extent,
    };
    assert!(start <= end && end <= extent);
    start..end
}

impl<'a, T> MatRef<'a, T> {
    pub fn new(elements: &'a [T], columns: usize) -> Self {
        Self::from_raw(elements.as_ptr().cast_mut(), elements.len(), columns)
    }

    fn from_raw(start: *mut T, length: usize, columns: usize) -> Self {
        Self { start, rows: length / columns, columns, stride: columns, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn rows(self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [T] {
        // SAFETY: the row is the view's.
        unsafe { slice::from_raw_parts(self.start_of(row), self.columns) }
    }

    /// As rows of real numbers of the type `Part`.
    #[inline(always)]
    pub fn raw<Part>(self) -> View {
        View::new(self.start.cast(), self.stride * size_of::<T>(), size_of::<Part>())
    }

    #[inline(always)]
    fn start_of(self, row: usize) -> *mut T {
        assert!(row < self.rows);
        self.start.wrapping_add(row * self.stride)
    }

    #[inline(always)]
    pub fn submatrix(
        self,
        rows: impl RangeBounds<usize>,
        columns: impl RangeBounds<usize>,
    ) -> Self {
        let (rows, columns) = (within(rows, self.rows), within(columns, self.columns));
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        Self { start, rows: rows.len(), columns: columns.len(), ..self }
    }
}

impl<'a, T> MatMut<'a, T> {
    pub fn new(elements: &'a mut [T], columns: usize) -> Self {
        Self(MatRef::from_raw(elements.as_mut_ptr(), elements.len(), columns))
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.0.columns
    }

    #[inline(always)]
    pub fn view(&self) -> MatRef<'_, T> {
        self.0
    }

    /// A shorter borrow of the same elements.
    #[inline(always)]
    pub fn reborrow(&mut self) -> MatMut<'_, T> {
        MatMut(self.0)
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        let [row] = self.rows_mut([row]);
        row
    }

    /// Several rows at once, whose numbers must increase.
    #[inline(always)]
    pub fn rows_mut<const N: usize>(&mut self, rows: [usize; N]) -> [&mut [T]; N] {
        assert!(rows.is_sorted_by(|a, b| a < b));
        // SAFETY: the rows are the view's, which stays borrowed, and no two are the same.
        array::from_fn(|at| unsafe {
            slice::from_raw_parts_mut(self.0.start_of(rows[at]), self.0.columns)
        })
    }

    #[inline(always)]
    pub fn submatrix(
        &mut self,
        rows: impl RangeBounds<usize>,
        columns: impl RangeBounds<usize>,
    ) -> MatMut<'_, T> {
        MatMut(self.0.submatrix(rows, columns))
    }

    pub fn split_rows(self, at: usize) -> (Self, Self) {
        (Self(self.0.submatrix(..at, ..)), Self(self.0.submatrix(at.., ..)))
    }

    pub fn split_columns(self, at: usize) -> (Self, Self) {
        (Self(self.0.submatrix(.., ..at)), Self(self.0.submatrix(.., at..)))
    }

    /// `[A11, A12, A21, A22]`, where `A11` is `at` by `at`.
    pub fn quadrants(self, at: usize) -> [Self; 4] {
        let (top, bottom) = self.split_rows(at);
        let (top, bottom) = (top.split_columns(at), bottom.split_columns(at));
        [top.0, top.1, bottom.0, bottom.1]
    }

    /// Blocks of rows, each with the number of its first.
    pub fn row_blocks(self, height: usize) -> impl Iterator<Item = (usize, Self)> {
        let all = self.0;
        let block = move |at| (at, Self(all.submatrix(at..all.rows.min(at + height), ..)));
        (0..all.rows).step_by(height).map(block)
    }

    /// Blocks of columns, each with the number of its first.
    pub fn column_blocks(self, width: usize) -> impl Iterator<Item = (usize, Self)> {
        let all = self.0;
        let block = move |at| (at, Self(all.submatrix(.., at..all.columns.min(at + width))));
        (0..all.columns).step_by(width).map(block)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn no_view_reaches_outside_its_parent_or_twice_to_one_row() {
        let misuses: [fn(MatMut<u8>); 5] = [
            |mut a| _ = a.row(2),
            |mut a| _ = a.submatrix(1..3, ..),
            |mut a| _ = a.submatrix(.., 4..),
            |mut a| _ = a.submatrix(..1, 1..).row(1),
            |mut a| _ = a.rows_mut([1, 1]),
        ];
        for misuse in misuses {
            assert!(catch_unwind(|| misuse(MatMut::new(&mut [0; 7], 3))).is_err());
        }
        assert_eq!(MatRef::new(&[1, 2, 3, 4, 5, 6], 3).submatrix(1.., 1..=2).row(0), [5, 6]);
    }
}
