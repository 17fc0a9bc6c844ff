//! A split reduction's partial results, which pass through scratch memory from one launch to the
//! next. Atomics would save a launch, but make the order of a sum vary between runs.

use rexla_ir::kernel::ValueId;
use rexla_ir::{Index, Kernel};

use super::layout::Layout;
use super::sweep::operation;
use super::team::pairwise;
use crate::Argument;
use crate::body::{Body, Point};
use crate::builder::{Array, Guard, Place, Val};

/// For each reduction, `[slices, groups, rows]` in scratch memory. A result's number counts through
/// the last two.
pub struct Slices<'a> {
    body: &'a Body<'a>,
    layout: &'a Layout,
}

impl<'a> Slices<'a> {
    pub fn new(body: &'a Body<'a>, layout: &'a Layout) -> Self {
        Self { body, layout }
    }

    /// The scratch memory for a kernel's reductions before the value `end`.
    pub fn bytes_before(kernel: &Kernel, layout: &Layout, end: usize) -> u64 {
        let cells = (layout.slices * layout.groups() * layout.rows()) as u64;
        let reductions = kernel.values[..end].iter().filter(|value| value.scalar.is_reduction());
        reductions.map(|value| (cells * value.dtype.bytes() as u64).next_multiple_of(256)).sum()
    }

    pub fn write(&self, id: ValueId, slice: &Index, results: &[(Index, Guard, Val)]) {
        let place = |(result, guard, _): &(Index, Guard, Val)| (self.cell(slice, result), *guard);
        let values: Vec<Val> = results.iter().map(|result| result.2).collect();
        self.body.b.store(self.array(id), &results.iter().map(place).collect::<Vec<_>>(), &values);
    }

    /// Gives `rows`, whose results are numbered from `first` on, the totals of `reductions`.
    pub fn read(&self, reductions: &[ValueId], first: &Index, rows: &mut [Point]) {
        let (b, slices) = (self.body.b, self.layout.slices);
        let of_row = |row: i64| {
            (0..slices).map(move |slice| (self.cell(&slice.into(), &(first.clone() + row)), None))
        };
        let places: Vec<Place> = (0..rows.len() as i64).flat_map(of_row).collect();
        for &id in reductions {
            let op = operation(self.body.kernel, id).combiner();
            let partials = b.load(self.array(id), &places);
            for (row, partials) in rows.iter_mut().zip(partials.chunks(slices as usize)) {
                row.reduced.push((id, pairwise(b, op, partials)));
            }
        }
    }

    fn cell(&self, slice: &Index, result: &Index) -> Index {
        slice.clone() * (self.layout.groups() * self.layout.rows()) + result.clone()
    }

    fn array(&self, id: ValueId) -> Array {
        let start = Self::bytes_before(self.body.kernel, self.layout, id.index());
        self.body.b.buffer_parameter(Argument::Scratch(start), self.body.kernel.value(id).dtype)
    }
}
